// Persists the reader's name across pages. Firefox isolates localStorage per local file, so links also carry the name.

import { localStore } from "scripts/local_store.js";

export const hashParameters = new URLSearchParams(location.hash.slice(1));
export const readerField = document.querySelector("[name=reader]");
let readerName;

export const getReaderName = () => readerName;

export function setReaderName(name) {
  readerName = name.trim();
  localStore.set("reader", readerName);
  if (readerField) readerField.value = readerName;
  for (const link of document.querySelectorAll("a.navigation-link")) {
    const parameters = new URLSearchParams();
    if (link.rel === "next") parameters.set("after", location.pathname.split("/").at(-1));
    if (readerName && location.protocol === "file:") parameters.set("reader", readerName);
    link.href = link.href.split("#")[0] + (parameters.size ? `#${parameters}` : "");
  }
}

// Calls `listener` after the reader has typed another name.
export function onReaderChange(listener) {
  readerField?.addEventListener("change", () => listener());
}

if (hashParameters.has("reader") || hashParameters.has("after")) history.replaceState(null, "", location.href.split("#")[0]);
setReaderName(hashParameters.get("reader") ?? localStore.get("reader") ?? "");
onReaderChange(() => setReaderName(readerField.value));
readerField?.addEventListener("keydown", ({ key }) => key === "Enter" && readerField.blur());
