// Adds a missed nodule, from a click, a drawn diameter or typed coordinates.

import { createAnnotation, getFinding, replaceAxes } from "scripts/annotations.js";
import { requestMeasurement } from "scripts/measurement.js";
import { showMessage } from "scripts/message.js";
import { isInsideScan, parsePosition } from "scripts/scan_metadata.js";
import { computeDistance, computeMidpoint } from "scripts/vectors.js";

// `points` is a position, or both ends of a diameter. `view` is the image in which they were chosen, if any.
export function addNodule(page, points, view) {
  const { editor, cards, selection } = page;
  const position = computeMidpoint(points[0], points.at(-1));
  if (!isInsideScan(position)) return showMessage("That position is outside the scan.");
  const existingCard = cards.all.find((card) => card.contains(position));
  if (existingCard) {
    selection.selectFromView(existingCard, view);
    return showMessage(`That is finding ${existingCard.label}. Decide on it or correct it here.`);
  }
  const annotation = createAnnotation(position, null, "accepted");
  if (points.length > 1) {
    annotation.finding = replaceAxes(getFinding(annotation), Math.max(1, Math.round(10 * computeDistance(...points)) / 10));
    annotation.diameter_mm = annotation.finding.diameter_mm;
  }
  if (!editor.add(annotation)) return;
  selection.selectFromView(cards.findByAnnotation(annotation), view);
  if (editor.store.measure) requestMeasurement(page, annotation, points, { isInitial: true });
  else if (!annotation.finding) showMessage("It has no size yet. Type its axes, or measure it with the ruler.");
}

export function installPositionForm(page) {
  document.getElementById("position-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const { system, first, second, third } = event.target.elements;
    const position = parsePosition(system.value, [first, second, third].map((field) => field.valueAsNumber));
    if (position) addNodule(page, [position]);
    else showMessage("That number does not identify exactly one slice of this scan.");
  });
}
