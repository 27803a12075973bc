// Collects the files that a reader selects, or drops on the page.

// Calls `listener` with a promise of the files of each selection.
export function onFilesSelected(listener) {
  for (const field of document.querySelectorAll("#upload input")) {
    field.previousElementSibling.addEventListener("click", () => field.click());
    field.addEventListener("change", () => {
      listener(Promise.resolve([...field.files]));
      field.value = "";
    });
  }
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      if (type === "drop") listener(listDroppedFiles(event.dataTransfer));
    });
  }
}

// The items are readable only during the event, so this must not await anything before it has their entries.
async function listDroppedFiles({ items }) {
  const pendingLists = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? listEntryFiles(entry) : [item.getAsFile()];
    });
  return (await Promise.all(pendingLists)).flat();
}

async function listEntryFiles(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const directoryReader = entry.createReader();
  const lists = [];
  // Chromium returns at most 100 entries per call.
  for (;;) {
    const entries = await new Promise((resolve, reject) => directoryReader.readEntries(resolve, reject));
    if (!entries.length) return lists.flat();
    lists.push(...(await Promise.all(entries.map(listEntryFiles))));
  }
}
