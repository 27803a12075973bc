// The page's one-line alert. An empty `text` hides it.

export function showMessage(text) {
  document.getElementById("message").value = text;
}
