// Assembles a scan's page around a store. The offline and the served page both call `createScanPage`.

import { installPositionForm } from "scripts/additions.js";
import { modelFindings } from "scripts/annotations.js";
import { CardList } from "scripts/card_list.js";
import { installCorrections } from "scripts/corrections.js";
import { installDecisions } from "scripts/decisions.js";
import { bindKey } from "scripts/keyboard.js";
import { onReaderChange } from "scripts/reader_name.js";
import { ReadingEditor } from "scripts/reading_editor.js";
import { installReportActions } from "scripts/report_actions.js";
import { Selection } from "scripts/selection.js";
import { Tools } from "scripts/tools.js";

const fullyReadCheckbox = document.querySelector("[name=fully_read]");

function renderStatus({ marks, reader, fully_read, finished }, editor) {
  const findingCount = modelFindings.length;
  const decidedCount = marks.slice(0, findingCount).filter((annotation) => annotation.verdict).length;
  const addedCount = marks.length - findingCount;
  const counts = [findingCount && `${decidedCount} of ${findingCount} decided`, addedCount && `${addedCount} added`];
  document.getElementById("progress").value = counts.filter(Boolean).join(", ");
  document.getElementById("reader-name").textContent = reader && `, ${reader}`;
  fullyReadCheckbox.checked = fully_read;
  for (const control of document.querySelectorAll("fieldset, #add")) control.disabled = Boolean(finished);
  document.getElementById("undo").disabled = Boolean(finished) || !editor.canUndo;
}

// Returns the page's { editor, cards, selection, tools }. The caller adds its listeners, and then calls `store.load`.
export function createScanPage(store) {
  const editor = new ReadingEditor(store);
  const cards = new CardList(editor);
  const page = { editor, cards, selection: new Selection(cards) };
  page.tools = new Tools(page);
  installDecisions(page);
  installCorrections(page);
  installPositionForm(page);
  installReportActions();
  editor.onChange((reading) => renderStatus(reading, editor));
  bindKey("n", () => page.selection.move(1));
  bindKey("p", () => page.selection.move(-1));
  fullyReadCheckbox.addEventListener("change", () => editor.update((reading) => (reading.fully_read = fullyReadCheckbox.checked)));
  document.getElementById("toggle-uncertain")?.addEventListener("click", () => document.getElementById("uncertain").toggleAttribute("open"));
  onReaderChange(() => store.load(editor));
  addEventListener("pageshow", ({ persisted }) => persisted && store.load(editor));
  addEventListener("beforeunload", (event) => {
    if (editor.measuring.size || store.hasUnsavedChanges(editor.reading)) event.preventDefault();
  });
  return page;
}
