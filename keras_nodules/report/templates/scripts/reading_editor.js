// One reader's reading of the scan, with undo. `reading.marks` has one annotation per finding, and then the added ones.
//
// A store persists it: offline_store.js, or the reading room's server_store.js. It has these methods:
//   load(editor), save(reading), getBlockingMessage(reading), hasUnsavedChanges(reading), loadPatch(finding),
//   and, if it can segment, measure(points).

import { matchAnnotations } from "scripts/annotations.js";
import { showMessage } from "scripts/message.js";

export class ReadingEditor extends EventTarget {
  reading = null;
  measuring = new Set(); // The annotations for which a measurement is running.
  #undoStack = [];

  constructor(store) {
    super();
    this.store = store;
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  // Calls `listener` with the reading after it or its save status has changed.
  onChange(listener) {
    this.addEventListener("change", () => this.reading && listener(this.reading));
  }

  notify() {
    this.dispatchEvent(new Event("change"));
  }

  // null blocks editing while another reading loads.
  setReading(reading) {
    this.reading = reading && Object.assign(reading, { marks: matchAnnotations(reading.marks) });
    this.#undoStack = [];
    this.measuring.clear();
    this.notify();
  }

  // Applies `mutate` to the reading and saves it. Returns false, and shows the reason, if editing is blocked.
  update(mutate) {
    const blockingMessage = this.reading ? this.store.getBlockingMessage(this.reading) : "Your decisions have not been loaded yet.";
    showMessage(blockingMessage);
    if (!blockingMessage) {
      mutate(this.reading);
      this.store.save(this.reading);
    }
    this.notify();
    return !blockingMessage;
  }

  // Undo restores only the assigned fields, so it keeps a measurement that has arrived since.
  assign(annotation, fields) {
    const previousFields = Object.fromEntries(Object.keys(fields).map((key) => [key, annotation[key] ?? null]));
    return this.#edit(annotation, () => Object.assign(annotation, fields), () => Object.assign(annotation, previousFields));
  }

  add(annotation) {
    return this.#edit(annotation, ({ marks }) => marks.push(annotation), (reading) => withdraw(reading, annotation));
  }

  remove(annotation) {
    const index = this.reading?.marks.indexOf(annotation);
    return this.#edit(annotation, (reading) => withdraw(reading, annotation), ({ marks }) => marks.splice(index, 0, annotation));
  }

  // Reverts the last edit, and returns its annotation.
  undo() {
    const entry = this.#undoStack.at(-1);
    if (!entry) return showMessage("There is nothing to undo.");
    if (this.update((reading) => this.#undoStack.pop().revert(reading))) return entry.annotation;
  }

  #edit(annotation, apply, revert) {
    return this.update((reading) => {
      apply(reading);
      this.#undoStack.push({ annotation, revert });
    });
  }
}

function withdraw(reading, annotation) {
  reading.marks = reading.marks.filter((other) => other !== annotation);
}
