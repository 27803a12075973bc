// Prints a finished reading's report alone, or copies its text.

import { showMessage } from "scripts/message.js";

async function copyText() {
  const field = document.getElementById("report-text");
  field.select();
  try {
    await navigator.clipboard.writeText(field.value);
    showMessage("The report has been copied.");
  } catch {
    showMessage("The text is selected: press Ctrl+C.");
  }
}

export function installReportActions() {
  document.addEventListener("click", ({ target }) => {
    if (target.id === "copy-report") copyText();
    if (target.id !== "print-report") return;
    document.body.classList.add("report-only");
    print();
  });
  addEventListener("afterprint", () => document.body.classList.remove("report-only"));
}
