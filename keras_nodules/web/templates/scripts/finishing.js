// The button that finishes or reopens a reading, and the save status.

import { showMessage } from "scripts/message.js";

const formatLabels = (cards) => `finding${cards.length > 1 ? "s" : ""} ${cards.map((card) => card.label).join(", ")}`;

// Returns what the reader may have overlooked. An uncertain finding counts only if it is unfolded, or none is decided.
function listOmissions({ editor, cards }) {
  const hasDecision = cards.all.some(({ annotation }) => annotation.verdict);
  const undecided = cards.all.filter(({ annotation, section }) => {
    return !annotation.verdict && !(hasDecision && section.closest("details:not([open])"));
  });
  const unmeasured = cards.all.filter(({ annotation }) => annotation.verdict === "accepted" && !annotation.diameter_mm);
  return [
    editor.measuring.size && "A measurement is still running, and its result will be discarded.",
    undecided.length && `You have not decided on ${formatLabels(undecided)}. Your report lists only what you accept.`,
    unmeasured.length && `There is no size for ${formatLabels(unmeasured)}, so your report will be incomplete.`,
  ].filter(Boolean);
}

export function installFinishing(page) {
  const { editor } = page;
  const button = document.getElementById("finish");
  const saveStatus = document.getElementById("save-status");

  button.addEventListener("click", () => {
    const { reading } = editor;
    if (reading?.finished) {
      reading.finished = false;
      return editor.update(() => (reading.conclusion = null));
    }
    const omissions = reading?.reader ? listOmissions(page) : [];
    if (omissions.length && !confirm([...omissions, "Finish anyway?"].join("\n\n"))) return showMessage("");
    editor.update(() => (reading.finished = true));
  });

  editor.onChange(({ finished, saved }) => {
    const { saveError, isSending } = editor.store;
    const savedText = saved ? `${finished ? "Finished" : "Saved"} ${new Date(saved).toLocaleString()}` : "";
    saveStatus.value = saveError || (isSending ? "Saving…" : savedText);
    saveStatus.className = saveError ? "category category-4" : "note";
    button.textContent = finished ? "Reopen" : "Finish reading";
    button.classList.toggle("primary", !finished);
  });
}
