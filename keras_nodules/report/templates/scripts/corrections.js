// Changes a finding's axes and type, from typed values or the ruler, and has it segmented again.

import { replaceAxes, replaceType } from "scripts/annotations.js";
import { requestMeasurement } from "scripts/measurement.js";
import { showMessage } from "scripts/message.js";
import { getRingRadius } from "scripts/overlay.js";
import { computeDistance, computeMidpoint } from "scripts/vectors.js";

const MIN_SIZE_MM = 1;
const MAX_SIZE_MM = 300;

// Returns `finding` with the field `name` set to `value`. Throws a RangeError if the sizes are inconsistent.
function correctFinding(finding, name, value) {
  if (name === "type") return replaceType(finding, value);
  const size = value === "" ? null : Math.round(10 * value) / 10;
  const long_mm = finding.long_mm ?? finding.diameter_mm;
  const maxSize = name === "long_mm" ? MAX_SIZE_MM : long_mm;
  if ((size !== null || name === "long_mm") && !(size >= MIN_SIZE_MM && size <= maxSize)) {
    throw new RangeError(`That size must be ${MIN_SIZE_MM} to ${maxSize ?? "the long axis in"} mm.`);
  }
  if (name === "core_mm") return { ...finding, core_mm: size };
  if (name === "short_mm") return replaceAxes(finding, long_mm, size);
  return replaceAxes(finding, size, finding.short_mm <= size ? finding.short_mm : null);
}

export function installCorrections(page) {
  const { editor, cards, tools } = page;

  function applyCorrection({ annotation, finding: currentFinding }, name, value) {
    try {
      const finding = correctFinding(currentFinding, name, value);
      editor.assign(annotation, { finding, diameter_mm: finding.diameter_mm, verdict: annotation.verdict || "accepted" });
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
      showMessage(error.message);
      editor.notify();
    }
  }

  function applyRuler(card, action) {
    const endpoints = tools.rulerEndpoints;
    const length = computeDistance(...endpoints);
    if (computeDistance(computeMidpoint(...endpoints), card.finding.position_mm) > length / 2 + getRingRadius(card.finding)) {
      return showMessage(`The ruler is not on finding ${card.label}.`);
    }
    if (action === "segment") requestMeasurement(page, card.annotation, endpoints);
    else applyCorrection(card, action, length);
  }

  document.addEventListener("change", ({ target }) => {
    if (!target.closest(".correction-controls") || target.value === target.dataset.savedValue) return;
    applyCorrection(cards.findByElement(target), target.name, target.value);
  });
  document.addEventListener("click", ({ target }) => {
    if (!target.matches(".correction-controls button")) return;
    const card = cards.findByElement(target);
    if (target.name === "reset") editor.assign(card.annotation, { finding: null, diameter_mm: card.modelFinding.diameter_mm });
    else applyRuler(card, target.value);
  });
}
