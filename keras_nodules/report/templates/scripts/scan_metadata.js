// The scan's geometry and findings, which the page embeds, and conversions of positions from and to text.

import { add, cross, findNearestSlice, scale } from "scripts/vectors.js";

const BOUNDS_TOLERANCE_MM = 0.45; // The bounds are voxel centres on a 1 mm grid.

export const scanMetadata = JSON.parse(document.getElementById("scan-metadata").textContent);

export function isInsideScan(position) {
  const [low, high] = scanMetadata.bounds;
  return position.every((value, axis) => value >= low[axis] - BOUNDS_TOLERANCE_MM && value <= high[axis] + BOUNDS_TOLERANCE_MM);
}

export function getSliceLabel(position) {
  return scanMetadata.labels[findNearestSlice(scanMetadata.origins, cross(...scanMetadata.steps), position)];
}

export function formatPosition(position) {
  return `${getSliceLabel(position)}, LPS ${position.map((value) => value.toFixed(1)).join(", ")} mm`;
}

// Converts three coordinates in `system` ("LPS", "RAS" or "pixel") to LPS.
// Returns null if a pixel's slice number does not identify exactly one slice.
export function parsePosition(system, [first, second, third]) {
  if (system !== "pixel") return system === "RAS" ? [-first, -second, third] : [first, second, third];
  const origins = scanMetadata.origins.filter((_, index) => Number(scanMetadata.labels[index].split(" ")[1]) === third);
  const [down, right] = scanMetadata.steps;
  return origins.length === 1 ? add(origins[0], add(scale(right, first), scale(down, second))) : null;
}
