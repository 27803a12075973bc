// The search, filters, sort order and page of a worklist. They persist, so that "Next scan" can follow them.

import { localStore, sessionStore } from "scripts/local_store.js";

const EMPTY_FILTERS = { search: "", date: "", group: "" };
const FILTERS_KEY = `filters ${new URL(".", location.href).pathname}`;

export const getSortName = (sort) => sort.replace(/^-/, "");

// Dispatches "change" when `query` has changed.
export class ListControls extends EventTarget {
  #form = document.getElementById("list-controls");
  pageSize = Number(this.#form.dataset.pageSize);
  query = { ...EMPTY_FILTERS, page: 0, ...sessionStore.get(FILTERS_KEY), sort: localStore.get("sort") ?? "priority" };

  constructor() {
    super();
    const buttons = this.#form.elements;
    this.#showFilters();
    this.#form.addEventListener("submit", (event) => event.preventDefault());
    for (const type of ["input", "change"]) {
      this.#form.addEventListener(type, ({ target: { name, value } }) => {
        if (value !== this.query[name]) this.#updateQuery({ [name]: value });
      });
    }
    buttons.today.addEventListener("click", () => this.#setFilters({ date: formatToday() }));
    buttons.clear.addEventListener("click", () => this.#setFilters(EMPTY_FILTERS));
    buttons.previous.addEventListener("click", () => this.#updateQuery({ page: this.query.page - 1 }));
    buttons.next.addEventListener("click", () => this.#updateQuery({ page: this.query.page + 1 }));
    document.getElementById("scan-list").addEventListener("click", ({ target }) => {
      if (target.name !== "sort") return;
      const { sort } = this.query;
      const reversedSort = sort.startsWith("-") ? getSortName(sort) : `-${sort}`;
      this.#updateQuery({ sort: getSortName(target.value) === getSortName(sort) ? reversedSort : target.value });
    });
  }

  // The heading of the column that `query` sorts by, if the table has that column.
  get sortHeading() {
    const buttons = [...document.querySelectorAll("#scans [name=sort]")];
    return buttons.find(({ value }) => getSortName(value) === getSortName(this.query.sort))?.parentElement;
  }

  // Updates the pager and the headings for `matchCount` rows, and returns the index of the page's first row.
  showRange(matchCount) {
    const { previous, next, range } = this.#form.elements;
    const lastPage = Math.max(0, Math.ceil(matchCount / this.pageSize) - 1);
    const page = (this.query.page = Math.max(0, Math.min(this.query.page, lastPage)));
    const start = page * this.pageSize;
    const counts = [start + 1, Math.min(start + this.pageSize, matchCount), matchCount];
    const [first, last, total] = counts.map((count) => count.toLocaleString("en"));
    const isFiltered = Object.keys(EMPTY_FILTERS).some((name) => this.query[name]);
    const rangeText = matchCount ? `${first} to ${last} of ${total}` : "No scans";
    range.value = isFiltered ? `${rangeText} matching the filters` : rangeText;
    previous.disabled = page === 0;
    next.disabled = page === lastPage;
    this.#form.classList.toggle("filtered", isFiltered);
    document.querySelector("#scans [aria-sort]")?.removeAttribute("aria-sort");
    this.sortHeading?.setAttribute("aria-sort", this.query.sort.startsWith("-") ? "descending" : "ascending");
    return start;
  }

  #showFilters() {
    for (const name in EMPTY_FILTERS) this.#form.elements[name].value = this.query[name];
  }

  #setFilters(filters) {
    this.#updateQuery(filters);
    this.#showFilters();
  }

  #updateQuery(changes) {
    const { sort, ...filters } = Object.assign(this.query, { page: 0 }, changes);
    localStore.set("sort", sort);
    sessionStore.set(FILTERS_KEY, filters);
    scrollTo({ top: 0 });
    this.dispatchEvent(new Event("change"));
  }
}

function formatToday() {
  const now = new Date();
  return new Date(now - now.getTimezoneOffset() * 60_000).toISOString().slice(0, 10);
}
