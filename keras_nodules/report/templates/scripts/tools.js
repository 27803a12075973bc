// What a click or a drag in an image does: select a finding, add a nodule, or draw the ruler.

import { addNodule } from "scripts/additions.js";
import { bindKey } from "scripts/keyboard.js";
import { showMessage } from "scripts/message.js";
import { showRuler } from "scripts/slice_view.js";
import { computeMidpoint } from "scripts/vectors.js";

const INSTRUCTIONS = {
  add: "Click the centre of the missed nodule, or drag across its long axis. Esc cancels.",
  ruler: "Drag across a lesion in any image. Esc cancels.",
};

export class Tools {
  rulerEndpoints = null;

  constructor(page) {
    this.page = page;
    for (const [tool, key] of [["add", "m"], ["ruler", "l"]]) {
      const button = document.getElementById(tool);
      button.addEventListener("click", () => this.#setTool(document.body.dataset.tool === tool ? "" : tool));
      bindKey(key, () => button.click());
    }
    bindKey("escape", () => {
      this.#setTool("");
      this.#setRuler(null);
    });
    document.addEventListener("pick", ({ detail: { view, position } }) => this.#applyTool(view, [position]));
    document.addEventListener("draw", ({ detail: { view, endpoints, isFinal } }) => {
      if (!isFinal) return showRuler(endpoints);
      this.#setRuler(endpoints);
      this.#applyTool(view, endpoints);
    });
  }

  #setTool(tool) {
    document.body.dataset.tool = tool;
    for (const name of Object.keys(INSTRUCTIONS)) document.getElementById(name).ariaPressed = name === tool;
    showMessage(INSTRUCTIONS[tool] ?? "");
  }

  #setRuler(endpoints) {
    this.rulerEndpoints = endpoints;
    document.body.classList.toggle("has-ruler", Boolean(endpoints));
    showRuler(endpoints);
  }

  #applyTool(view, points) {
    const { cards, selection } = this.page;
    const isAdding = document.body.dataset.tool === "add";
    if (isAdding || points.length > 1) this.#setTool("");
    if (isAdding) return addNodule(this.page, points, view);
    const card = view.findMarker(computeMidpoint(points[0], points.at(-1)))?.card ?? cards.findByElement(view.figure);
    if (card) selection.selectFromView(card, view);
  }
}
