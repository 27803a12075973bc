// The entry point of a scan's page as a file, with its CSV download.

import { formatCsv } from "scripts/feedback_csv.js";
import { localStore } from "scripts/local_store.js";
import { showMessage } from "scripts/message.js";
import { getStorageKey, OfflineStore } from "scripts/offline_store.js";
import { getReaderName, readerField } from "scripts/reader_name.js";
import { scanMetadata } from "scripts/scan_metadata.js";
import { createScanPage } from "scripts/scan_page.js";

const store = new OfflineStore();
const { editor, cards } = createScanPage(store);
const confirmation = document.getElementById("download-confirmation");
let downloadedCsv;

function downloadCsv() {
  const { reading } = editor;
  showMessage(reading.reader ? "" : "Type your name first.");
  if (!reading.reader) return readerField.focus();
  const link = document.createElement("a");
  const readerSlug = reading.reader.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 40);
  link.href = URL.createObjectURL(new Blob([formatCsv(reading, new Date().toISOString())], { type: "text/csv" }));
  link.download = `${scanMetadata.name}_feedback_${readerSlug}.csv`;
  link.click();
  // A page cannot detect a blocked download, so the reader confirms it.
  downloadedCsv = formatCsv(reading);
  confirmation.hidden = false;
}

function confirmDownload() {
  editor.update((reading) => (reading.filed = downloadedCsv));
  confirmation.hidden = true;
  document.querySelector("#reading [rel=next]").focus();
}

function renderSaveStatus(reading) {
  const unsavedText = store.isAvailable ? "Stored in this browser, not yet saved as a file." : "Browser storage is unavailable: save the file.";
  const savedText = reading.filed ? "Saved as a file." : "";
  document.getElementById("save-status").value = store.hasUnsavedChanges(reading) ? unsavedText : savedText;
}

document.getElementById("download").addEventListener("click", downloadCsv);
confirmation.querySelector("button").addEventListener("click", confirmDownload);
localStore.onChange(() => getStorageKey(getReaderName()), () => store.load(editor));
editor.onChange(renderSaveStatus);
store.patches = cards.modelCards.map((card) => card.embeddedPatch);
store.load(editor);
