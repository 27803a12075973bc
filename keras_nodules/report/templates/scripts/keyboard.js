// Keyboard shortcuts. They are disabled while a text field has focus, and Enter or Esc leaves the field.

const TEXT_FIELD = "textarea, form select, input:not([type=range], [type=checkbox])";
const handlers = new Map();

// `key` is a lower-case key name, with the prefix "ctrl+" for Control or Command.
export function bindKey(key, handler) {
  handlers.set(key, handler);
}

// Moves the focus from a control to its section, where the shortcuts apply.
export function releaseFocus(control) {
  control.blur();
  control.closest("[tabindex]")?.focus({ preventScroll: true });
}

addEventListener("keydown", (event) => {
  const { target, key = "" } = event;
  if (target.matches(TEXT_FIELD)) {
    if (key === "Escape" && "savedValue" in target.dataset) target.value = target.dataset.savedValue;
    if (key === "Escape" || (key === "Enter" && !target.form)) releaseFocus(target);
    return;
  }
  const handler = handlers.get((event.ctrlKey || event.metaKey ? "ctrl+" : "") + key.toLowerCase());
  if (!handler || event.altKey) return;
  event.preventDefault();
  handler();
});
