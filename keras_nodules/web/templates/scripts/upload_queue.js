// Sends uploads one at a time, and lists the progress and the result of each.

import { describeFailure, getReaderHeader } from "scripts/api.js";

const MAX_LISTED_REJECTIONS = 10;

const formatFileCount = (count) => `${count.toLocaleString("en")} file${count === 1 ? "" : "s"}`;
const formatGibibytes = (byteCount) => `${Number((byteCount / 2 ** 30).toFixed(1))} GiB`;

// Dispatches "complete" after each upload.
export class UploadQueue extends EventTarget {
  #panel = document.getElementById("uploads");
  #lastUpload = Promise.resolve();

  constructor() {
    super();
    this.#panel.querySelector("button").addEventListener("click", () => {
      for (const item of this.#panel.querySelectorAll("li:not(:has(progress))")) item.remove();
      this.#panel.hidden = !this.#panel.querySelector("li");
    });
    addEventListener("beforeunload", (event) => {
      if (this.#panel.querySelector("progress")) event.preventDefault();
    });
  }

  // `pendingFiles` is a promise of a list of files.
  enqueue(pendingFiles) {
    const [item, label, output, progress] = ["li", "b", "output", "progress"].map((name) => document.createElement(name));
    item.append(label, output, progress);
    output.value = "Queued.";
    this.#panel.querySelector("ol").append(item);
    this.#panel.hidden = false;
    const previousUpload = this.#lastUpload;
    this.#lastUpload = (async () => {
      try {
        const files = await pendingFiles;
        label.textContent = files.length === 1 ? files[0].name : formatFileCount(files.length);
        validateFiles(files);
        await previousUpload;
        output.value = "Uploading.";
        const receipt = await sendFiles(files, progress);
        output.value = formatReceipt(receipt);
        item.classList.toggle("failed", receipt.rejected.length > 0);
      } catch (error) {
        output.value = `Not uploaded: ${error.message}.`;
        item.classList.add("failed");
      }
      progress.remove();
      this.dispatchEvent(new Event("complete"));
      await previousUpload;
    })();
  }
}

function validateFiles(files) {
  const { maxFiles, maxBytes } = document.getElementById("upload").dataset;
  const byteCount = files.reduce((sum, file) => sum + file.size, 0);
  if (!files.length) throw new Error("the selection has no files");
  if (files.length > maxFiles || byteCount > maxBytes) {
    const limits = `${formatFileCount(Number(maxFiles))} and ${formatGibibytes(maxBytes)}`;
    throw new Error(`an upload can have ${limits}; this has ${formatFileCount(files.length)} and ${formatGibibytes(byteCount)}`);
  }
}

// `fetch` cannot report the progress of an upload.
function sendFiles(files, progress) {
  const form = new FormData();
  for (const file of files) form.append("files", file);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / total);
    request.onloadend = () => {
      if (request.status === 200) return resolve(JSON.parse(request.responseText));
      reject(new Error(describeFailure(request.status, request.getResponseHeader("Content-Type"), request.responseText)));
    };
    request.open("POST", "/upload");
    request.setRequestHeader(...getReaderHeader());
    request.send(form);
  });
}

function formatReceipt({ stored_count, duplicate_count, rejected }) {
  const counts = [
    `${formatFileCount(stored_count)} stored`,
    duplicate_count && `${duplicate_count} received before`,
    rejected.length && `${rejected.length} rejected`,
  ];
  const causes = rejected.slice(0, MAX_LISTED_REJECTIONS).map(([name, cause]) => `${name}: ${cause}`);
  return [`${counts.filter(Boolean).join(", ")}.`, ...causes].join("\n");
}
