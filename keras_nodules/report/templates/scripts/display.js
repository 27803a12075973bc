// The toolbar's display settings: the HU window and the visibility of overlays.

import { bindKey } from "scripts/keyboard.js";
import { clamp } from "scripts/vectors.js";

const windowSelect = document.getElementById("window");
const overlayCheckbox = document.getElementById("show-overlays");

// Returns a function from HU to a grey level.
export function createWindowFunction() {
  const [level, width] = windowSelect.value.split(" ").map(Number);
  return (hounsfield) => clamp(255 * ((hounsfield - level) / width + 0.5), 0, 255);
}

export function onWindowChange(listener) {
  windowSelect.addEventListener("change", listener);
}

export function selectNextOption(select) {
  select.selectedIndex = (select.selectedIndex + 1) % select.length;
  select.dispatchEvent(new Event("change"));
}

overlayCheckbox.addEventListener("change", () => document.body.classList.toggle("hide-overlays", !overlayCheckbox.checked));
bindKey("w", () => selectNextOption(windowSelect));
bindKey("o", () => overlayCheckbox.click());
