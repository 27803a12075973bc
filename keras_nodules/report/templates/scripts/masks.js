// Segmentation masks, whose voxels are indexed (z, y, x).

import { dot, subtract } from "scripts/vectors.js";

// Interpolates the mask trilinearly, so that its contour is smooth.
export function isInsideMask({ origin, spacing, shape: [depth, height, width], voxels }, position) {
  const [x, y, z] = subtract(position, origin).map((offset) => offset / spacing);
  let sum = 0;
  for (let k = Math.max(0, Math.floor(z)); k < Math.min(depth, z + 1); k++) {
    for (let j = Math.max(0, Math.floor(y)); j < Math.min(height, y + 1); j++) {
      for (let i = Math.max(0, Math.floor(x)); i < Math.min(width, x + 1); i++) {
        const weight = (1 - Math.abs(z - k)) * (1 - Math.abs(y - j)) * (1 - Math.abs(x - i));
        sum += weight * voxels[(k * height + j) * width + i];
      }
    }
  }
  return sum >= 0.5;
}

// Returns the SVG path of the contour of `mask` in the current slice of `view`, or "" if they do not intersect.
export function traceContour(mask, view) {
  const extents = mask.shape.toReversed().map((count) => count * mask.spacing);
  const [x, y, depth] = view.toViewCoordinates(mask.origin.map((value, axis) => value + (extents[axis] - mask.spacing) / 2));
  const getHalfExtent = (direction) => dot(extents, direction.map(Math.abs)) / 2 + mask.spacing;
  if (Math.abs(depth) > getHalfExtent(view.normal)) return "";
  const halfSize = Math.max(getHalfExtent(view.frames.right), getHalfExtent(view.frames.down));
  const step = Math.max(0.2, halfSize / 60);
  let path = "";
  let previousRow = [];
  for (let v = y - halfSize; v <= y + halfSize + step; v += step) {
    const row = [];
    for (let u = x - halfSize; u <= x + halfSize + step; u += step) {
      const isInside = isInsideMask(mask, view.toWorld(u + step / 2, v + step / 2));
      if (isInside !== Boolean(row.at(-1))) path += `M${u} ${v}v${step}`;
      if (isInside !== Boolean(previousRow[row.length])) path += `M${u} ${v}h${step}`;
      row.push(isInside);
    }
    previousRow = row;
  }
  return path;
}
