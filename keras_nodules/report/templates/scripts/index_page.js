// The entry point of the offline index. The file has every row, so the query is applied in the browser.

import { ListControls } from "scripts/list_controls.js";
import { showMessage } from "scripts/message.js";
import { hashParameters } from "scripts/reader_name.js";

const controls = new ListControls();
const collator = new Intl.Collator(undefined, { numeric: true });
const tableBody = document.querySelector("#scans tbody");
const rowsByPriority = [...tableBody.rows];

function listMatchingRows() {
  const { search, date, group, sort } = controls.query;
  const searchText = search.trim().toLowerCase();
  const column = controls.sortHeading?.cellIndex;
  const rows = rowsByPriority.filter(
    (row) =>
      row.querySelector("th").textContent.toLowerCase().includes(searchText) &&
      (!date || row.querySelector(".date")?.textContent === date) &&
      (!group || row.classList.contains(group)),
  );
  if (column === undefined) return rows;
  const getSortKey = ({ dataset, textContent }) => (dataset.order ? Number(dataset.order) : textContent.trim());
  const keys = new Map(rows.map((row) => [row, getSortKey(row.cells[column])]));
  const compareKeys = (first, second) => (typeof first === "number" ? first - second : collator.compare(first, second));
  const sign = sort.startsWith("-") ? -1 : 1;
  return rows.sort((first, second) => sign * compareKeys(keys.get(first), keys.get(second)));
}

// The rows of the other pages stay in the table, for printing.
function showRows() {
  const rows = listMatchingRows();
  const start = controls.showRange(rows.length);
  tableBody.replaceChildren();
  rows.forEach((row, index) => {
    row.classList.toggle("off-page", index < start || index >= start + controls.pageSize);
    tableBody.append(row);
  });
}

// A scan's page does not know the query, so "Next scan" opens the index, which redirects.
function openNextScan(fileName) {
  const links = [...tableBody.querySelectorAll("a.navigation-link")];
  const link = links[links.findIndex(({ pathname }) => pathname.endsWith(`/${fileName}`)) + 1];
  if (link) location.replace(link.href);
  else showMessage("That was the last scan.");
}

controls.addEventListener("change", showRows);
showRows();
if (hashParameters.has("after")) openNextScan(hashParameters.get("after"));
