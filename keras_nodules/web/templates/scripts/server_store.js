// The store of a served page. Saves are sent one at a time, and are retried until they arrive.

import { sendRequest } from "scripts/api.js";
import { decodePatch } from "scripts/detail_views.js";
import { showMessage } from "scripts/message.js";
import { getReaderName, readerField } from "scripts/reader_name.js";
import { scanMetadata } from "scripts/scan_metadata.js";

const RETRY_DELAY_MS = 2000;

const waitForRetry = () => new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
const requestJson = async (name, options) => (await sendRequest(`${location.pathname}/${name}`, options)).json();

export class ServerStore {
  isSending = false;
  saveError = "";
  #unsentReadings = new Set();
  #editor;

  async load(editor) {
    this.#editor = editor;
    const readerName = getReaderName();
    editor.setReading(readerName ? null : { reader: "", marks: [], fully_read: false });
    while (readerName && readerName === getReaderName()) {
      try {
        const unsentReading = [...this.#unsentReadings].find(({ reader }) => reader === readerName);
        const reading = unsentReading ?? (await requestJson("reading", { readerName }));
        return readerName === getReaderName() && editor.setReading(reading);
      } catch (error) {
        showMessage(`Your decisions cannot be loaded: ${error.message}.`);
        if (error.status === 400) return;
        await waitForRetry();
        showMessage("");
      }
    }
  }

  async save(changedReading) {
    this.#unsentReadings.add(changedReading);
    if (this.isSending) return;
    this.isSending = true;
    // Iteration also visits the readings that are added to the set meanwhile.
    for (const reading of this.#unsentReadings) {
      this.#unsentReadings.delete(reading);
      await this.#send(reading);
    }
    this.isSending = false;
    this.#editor.notify();
  }

  getBlockingMessage({ reader, finished }) {
    if (!reader) readerField.focus();
    return !reader ? "Type your name first." : finished ? "You have finished this scan. Reopen it to change anything." : "";
  }

  hasUnsavedChanges() {
    return this.isSending;
  }

  measure(points_mm) {
    return requestJson("measure", { method: "POST", json: { points_mm } });
  }

  async loadPatch(finding) {
    return decodePatch(await requestJson("patch", { method: "POST", json: finding }));
  }

  // The same content is sent again after a failure, since the request may have arrived and its response been lost.
  async #send(reading) {
    const { marks, fully_read, finished, revision } = reading;
    const json = structuredClone({ marks, fully_read, finished, revision, findings_hash: scanMetadata.findings_hash });
    for (;;) {
      try {
        const response = await requestJson("reading", { method: "PUT", readerName: reading.reader, json });
        const { revision, saved, categories, conclusion, notice } = response;
        this.saveError = "";
        Object.assign(reading, { revision, saved, categories, conclusion });
        if (!notice) return;
        Object.assign(reading, { finished: false, fully_read: false });
        return showMessage(notice);
      } catch (error) {
        if ([400, 409, 413].includes(error.status)) {
          this.saveError = "";
          this.#unsentReadings.delete(reading);
          await this.load(this.#editor);
          return showMessage(`Your last action was not saved: ${error.message}. This is the saved reading.`);
        }
        this.saveError = `NOT SAVED YET: ${error.message}. Keep this page open.`;
        this.#editor.notify();
        await waitForRetry();
      }
    }
  }
}
