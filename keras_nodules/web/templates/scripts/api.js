// Sends requests to the reading room. With accounts, it also replaces the name field with the sign-out button.

import { getReaderName, readerField, setReaderName } from "scripts/reader_name.js";
import { clearPageOnSignOut } from "scripts/sign_out.js";

export const getReaderHeader = (readerName = getReaderName()) => ["X-Reader", encodeURIComponent(readerName)];

// Throws an Error with the server's message and its `status`, which is 0 if there was no response.
export async function sendRequest(path, { json, readerName, ...options } = {}) {
  const headers = [getReaderHeader(readerName), ...(json ? [["Content-Type", "application/json"]] : [])];
  const response = await fetch(path, { headers, body: JSON.stringify(json), ...options }).catch(() => null);
  if (response?.ok) return response;
  const status = response?.status ?? 0;
  const message = describeFailure(status, response?.headers.get("Content-Type"), await response?.text());
  throw Object.assign(new Error(message), { status });
}

// The reading room's errors are plain text. Any other body, such as a proxy's error page, is not shown.
export function describeFailure(status, contentType, body) {
  if (contentType?.startsWith("text/plain")) return body;
  return status ? `the server responded with status ${status}` : "the reading room does not respond";
}

const accountName = document.querySelector("meta[name=account]").content;
if (accountName) {
  setReaderName(accountName);
  const form = Object.assign(document.createElement("form"), { method: "post", action: "/sign-out", className: "control" });
  form.append(`${accountName} `, Object.assign(document.createElement("button"), { textContent: "Sign out" }));
  if (readerField) readerField.parentElement.replaceWith(form);
  else document.querySelector("header").append(form);
  clearPageOnSignOut();
}
