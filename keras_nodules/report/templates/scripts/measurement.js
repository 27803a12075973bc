// Has the store segment an annotation. A late result does not take the focus from another finding.

import { showMessage } from "scripts/message.js";

const MAX_SIZE_RATIO = 1.5; // A larger lesion merely contains the other finding.

// `points` is a click, or both ends of a diameter. The result is dropped if the reader has given a size meanwhile.
export async function requestMeasurement({ editor, cards, selection }, annotation, points, { isInitial = false } = {}) {
  const blockingMessage = editor.store.getBlockingMessage(editor.reading);
  if (blockingMessage) return showMessage(blockingMessage);
  const previousFinding = annotation.finding;
  editor.measuring.add(annotation);
  editor.notify();
  const { finding, error } = await editor.store.measure(points).then((finding) => ({ finding }), (error) => ({ error }));
  editor.measuring.delete(annotation);
  editor.notify();
  const card = cards.findByAnnotation(annotation);
  if (!card || annotation.finding !== previousFinding || editor.reading?.finished) return;
  if (error) {
    const advice = annotation.diameter_mm ? "" : " Draw its diameter with the ruler, or remove it.";
    return showMessage(`Finding ${card.label} was not segmented: ${error.message}.${advice}`);
  }
  // A click just outside an outline is segmented as that finding.
  const isSameLesion = (other) => other.contains(finding.position_mm) && finding.diameter_mm <= MAX_SIZE_RATIO * other.finding.diameter_mm;
  const existingCard = isInitial && cards.all.find((other) => other !== card && isSameLesion(other));
  if (existingCard) {
    const wasSelected = selection.getCard() === card;
    editor.remove(annotation);
    if (wasSelected) selection.focus(existingCard);
    return showMessage(`The added nodule is finding ${existingCard.label}. Decide on it there.`);
  }
  // The annotation of a model's finding keeps its position, by which the two are matched.
  const position_mm = card.modelFinding ? annotation.position_mm : finding.position_mm;
  const fields = { finding, position_mm, diameter_mm: finding.diameter_mm, verdict: annotation.verdict || "accepted" };
  if (isInitial) editor.update(() => Object.assign(annotation, fields));
  else editor.assign(annotation, fields);
}
