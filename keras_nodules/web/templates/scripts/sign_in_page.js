// The entry point of the sign-in page.

import { clearOtherTabs } from "scripts/sign_out.js";

if (location.hash === "#signed-out") {
  clearOtherTabs();
  history.replaceState(null, "", "/");
}
// The server never receives a link's fragment, but a redirect inherits it from the form's action.
document.querySelector("form").action += location.hash;
