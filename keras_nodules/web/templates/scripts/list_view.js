// Shows the server's rows for the current query. A change is deferred while the reader points at the table.

import { sendRequest } from "scripts/api.js";
import { showMessage } from "scripts/message.js";
import { clearPage } from "scripts/sign_out.js";

export class ListView {
  #container = document.getElementById("scan-list");
  #updateButton = document.getElementById("update-list");
  #controls;
  #renderedHtml;
  #renderedQuery;
  #requestCount = 0;
  #isStale = false;

  constructor(controls) {
    this.#controls = controls;
    this.#updateButton.addEventListener("click", () => {
      this.#renderedQuery = undefined;
      this.refresh();
    });
  }

  // The query is a request body, so that a patient's id reaches neither the history nor a proxy's log.
  async refresh() {
    const requestNumber = ++this.#requestCount;
    try {
      const response = await sendRequest("/worklist", { method: "POST", body: new URLSearchParams(this.#controls.query) });
      const html = await response.text();
      if (requestNumber !== this.#requestCount) return;
      if (this.#isStale) showMessage("");
      this.#isStale = false;
      const isInUse = this.#container.querySelector("tbody:hover, tbody :focus-visible");
      const isSameQuery = JSON.stringify(this.#controls.query) === this.#renderedQuery;
      const isDeferred = isInUse && isSameQuery && html !== this.#renderedHtml;
      this.#updateButton.hidden = !isDeferred;
      if (!isDeferred) this.#render(html);
    } catch (error) {
      if (error.status === 401) return clearPage();
      this.#isStale = true;
      showMessage(`This list is out of date: ${error.message}.`);
    }
  }

  #render(html) {
    if (html !== this.#renderedHtml) {
      const focusedSort = this.#container.querySelector("[name=sort]:focus")?.value;
      this.#container.innerHTML = this.#renderedHtml = html;
      this.#container.querySelector(`[name=sort][value="${focusedSort}"]`)?.focus({ preventScroll: true });
    }
    this.#controls.showRange(Number(document.getElementById("scans").dataset.matchCount));
    this.#renderedQuery = JSON.stringify(this.#controls.query);
  }
}
