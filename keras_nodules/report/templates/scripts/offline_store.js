// The store of a page that was opened as a file: it keeps each reader's reading in localStorage.
// Two stored keys belong to it: `filed` is the CSV that was last downloaded, and `stamp` the findings' fingerprint.

import { MATCH_DISTANCE_MM, matchAnnotations } from "scripts/annotations.js";
import { formatCsv } from "scripts/feedback_csv.js";
import { localStore } from "scripts/local_store.js";
import { getReaderName } from "scripts/reader_name.js";
import { scanMetadata } from "scripts/scan_metadata.js";
import { computeDistance, subtract } from "scripts/vectors.js";

const LEGACY_UNMEASURED_NOTE = "Not measured: type its diameter."; // Release 0.3.0 stored it with a diameter of 10 mm.

export const getStorageKey = (readerName) => `${scanMetadata.name}/${readerName.toLowerCase()}`;

export class OfflineStore {
  isAvailable = true;
  patches = []; // The page's only voxels.

  // Decisions that were made before a name was entered are assigned to that reader.
  load(editor) {
    const reader = getReaderName();
    const stored = localStore.get(getStorageKey(reader)) ?? { marks: [], fully_read: false };
    for (const annotation of stored.marks) {
      if (annotation.note === LEGACY_UNMEASURED_NOTE) Object.assign(annotation, { diameter_mm: null, note: "" });
    }
    const anonymousReading = reader && editor.reading?.reader === "" && this.hasUnsavedChanges(editor.reading) && editor.reading;
    // New findings reset `fully_read`, because the scan may now have more slices than were read.
    const { fingerprint } = scanMetadata;
    editor.setReading({ ...stored, reader, fully_read: stored.fully_read && stored.stamp === fingerprint, stamp: fingerprint });
    if (!anonymousReading) return;
    editor.update((reading) => {
      const newAnnotations = anonymousReading.marks.filter((annotation) => annotation.verdict);
      const isRetained = ({ position_mm }) =>
        newAnnotations.every((other) => computeDistance(other.position_mm, position_mm) > MATCH_DISTANCE_MM);
      reading.marks = matchAnnotations([...newAnnotations, ...reading.marks.filter(isRetained)]);
      reading.fully_read ||= anonymousReading.fully_read;
    });
    localStore.set(getStorageKey(""), null);
  }

  save(reading) {
    this.isAvailable = localStore.set(getStorageKey(reading.reader), reading);
  }

  getBlockingMessage() {
    return "";
  }

  hasUnsavedChanges(reading) {
    const isStarted = reading.filed || reading.fully_read || reading.marks.some((annotation) => annotation.verdict);
    return Boolean(isStarted) && formatCsv(reading) !== reading.filed;
  }

  // Returns the embedded patch in which the finding is farthest from an edge.
  async loadPatch({ position_mm }) {
    const getMargin = ({ size, geometry }) => size / 2 - Math.max(...subtract(position_mm, geometry.position_mm).map(Math.abs));
    const [patch] = this.patches.filter((item) => getMargin(item) > 0).sort((a, b) => getMargin(b) - getMargin(a));
    if (!patch) throw new Error("this file has voxels only around the model's findings");
    return patch;
  }
}
