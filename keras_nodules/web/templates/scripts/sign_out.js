// Removes the patients' data from every tab of this browser when the reader signs out in one of them.

const channel = new BroadcastChannel("keras_nodules/sign-out");

// The content is removed first, since a reload can fail or be cancelled.
export function clearPage() {
  // Callbacks that are still pending will find their elements gone.
  for (const type of ["error", "unhandledrejection"]) addEventListener(type, (event) => event.preventDefault());
  document.title = "Reading room";
  document.body.replaceChildren("You are signed out.");
  sessionStorage.clear();
  location.reload();
}

export function clearOtherTabs() {
  sessionStorage.clear();
  channel.postMessage(null);
}

export function clearPageOnSignOut() {
  channel.addEventListener("message", clearPage);
}
