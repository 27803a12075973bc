// The entry point of the reading room's worklist.

import { sendRequest } from "scripts/api.js";
import { onFilesSelected } from "scripts/file_selection.js";
import { ListControls } from "scripts/list_controls.js";
import { ListView } from "scripts/list_view.js";
import { showMessage } from "scripts/message.js";
import { getReaderName, hashParameters, onReaderChange, readerField } from "scripts/reader_name.js";
import { UploadQueue } from "scripts/upload_queue.js";

const POLL_INTERVAL_MS = 3000;

const controls = new ListControls();
const listView = new ListView(controls);
const uploadQueue = new UploadQueue();

// A scan's page does not know the query, so "Next scan" opens the worklist, which redirects.
async function openNextScan(after) {
  try {
    const response = await sendRequest("/worklist/next", { method: "POST", body: new URLSearchParams({ ...controls.query, after }) });
    const { url } = await response.json();
    if (url) location.replace(url);
    else showMessage("No other scan in this list is left for you to read.");
  } catch (error) {
    showMessage(`The next scan cannot be opened: ${error.message}.`);
  }
}

async function pollList() {
  if (!document.hidden) await listView.refresh();
  setTimeout(pollList, POLL_INTERVAL_MS);
}

document.getElementById("download-decisions").addEventListener("click", (event) => {
  event.currentTarget.search = new URLSearchParams({ reader: getReaderName() });
  showMessage(getReaderName() ? "" : "Type your name first.");
  if (getReaderName()) return;
  event.preventDefault();
  readerField.focus();
});
controls.addEventListener("change", () => listView.refresh());
uploadQueue.addEventListener("complete", () => listView.refresh());
onReaderChange(() => listView.refresh());
onFilesSelected((pendingFiles) => uploadQueue.enqueue(pendingFiles));
if (hashParameters.has("after")) openNextScan(hashParameters.get("after"));
listView.refresh();
setTimeout(pollList, POLL_INTERVAL_MS);
