// The buttons and shortcuts that accept, reject, rate and remove, and undo.

import { bindKey } from "scripts/keyboard.js";
import { showMessage } from "scripts/message.js";

export function installDecisions({ editor, cards, selection }) {
  // `key` is "verdict" or "malignancy". A rating accepts a finding that has no decision.
  function setDecision({ annotation, modelFinding }, key, value) {
    if (key === "malignancy") return editor.assign(annotation, { malignancy: Number(value), verdict: annotation.verdict || "accepted" });
    if (!modelFinding && !value) return showMessage("To withdraw a nodule, choose Remove.");
    editor.assign(annotation, value ? { verdict: value } : { verdict: "", malignancy: null });
  }

  function bindDecision(shortcut, key, value) {
    bindKey(shortcut, () => {
      const card = selection.getCard();
      if (!card) return showMessage("Choose a finding first: scroll to it, or press N.");
      setDecision(card, key, value);
    });
  }

  function undo() {
    const annotation = editor.undo();
    const card = annotation && cards.findByAnnotation(annotation);
    if (card) selection.focus(card);
  }

  document.addEventListener("click", ({ target }) => {
    const button = target.closest(".decision-controls button");
    const card = button && cards.findByElement(button);
    if (card && button.name === "remove") editor.remove(card.annotation);
    else if (card) setDecision(card, button.name, button.value);
  });
  document.getElementById("undo").addEventListener("click", undo);
  bindKey("ctrl+z", undo);
  bindDecision("a", "verdict", "accepted");
  bindDecision("r", "verdict", "rejected");
  bindDecision("u", "verdict", "");
  for (const rating of "12345") bindDecision(rating, "malignancy", rating);
}
