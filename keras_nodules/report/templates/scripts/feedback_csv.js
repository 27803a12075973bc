// Formats a reading as the feedback CSV that `prepare` reads.

import { getFinding } from "scripts/annotations.js";
import { scanMetadata } from "scripts/scan_metadata.js";

const COLUMNS = "seriesuid,coordX,coordY,coordZ,diameter_mm,reader,verdict,malignancy,fully_read,saved,type".split(",");
// Escapes spreadsheet formulas as tables.write does. The table reader removes the escape.
const FORMULA_PATTERN = /^('*[=+\-@\s].*|.*\s)$/s;
const NUMBER_PATTERN = /^[-+]?(\d*[.,])?\d+([eE][-+]?\d+)?$/;

function formatCell(value) {
  const text = String(value ?? "");
  const escaped = FORMULA_PATTERN.test(text) && !NUMBER_PATTERN.test(text) ? `'${text}` : text;
  return /[",\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

export function formatCsv({ marks, reader, fully_read }, timestamp = "") {
  const buildRow = (sphere, decision, rating, type) => {
    return [scanMetadata.seriesuid, ...sphere, reader, decision, rating, fully_read ? "yes" : "no", timestamp, type];
  };
  // Two decimals: in decimal-comma locales, a spreadsheet reads a point before three digits as a thousands separator.
  const rows = marks.map((annotation, index) => {
    const { position_mm, diameter_mm } = getFinding(annotation, index);
    const sphere = [...position_mm, diameter_mm].map((value) => value?.toFixed(2));
    return buildRow(sphere, annotation.verdict, annotation.malignancy, annotation.finding?.type);
  });
  // Without annotations, one row still records `reader` and `fully_read`.
  if (!rows.length) rows.push(buildRow(["", "", "", ""]));
  return [COLUMNS, ...rows].map((cells) => cells.map(formatCell).join(",") + "\r\n").join("");
}
