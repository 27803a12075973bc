// Orients the scan's stored slices in the radiological convention.

import { scanMetadata } from "scripts/scan_metadata.js";
import { add, cross, dot, scale } from "scripts/vectors.js";

// Describes the traversal of a stored axis in `direction`: its length and direction in mm, and its pixel offsets.
function orientAxis({ step, count, stride }, direction) {
  const sign = Math.sign(dot(step, direction));
  const firstIndex = sign > 0 ? 0 : count - 1;
  return {
    count,
    length: count * Math.hypot(...step),
    direction: scale(step, sign / Math.hypot(...step)),
    corner: scale(step, firstIndex - sign / 2),
    offset: firstIndex * stride,
    stride: sign * stride,
  };
}

// `planes` are those of report/images.py. Returns the displayed `plane`, its `horizontal` and `vertical` axes,
// the `frames` of a SliceView, and for each of their slices its stored index (`storedIndices`) and depth in mm.
export function computeVolumeGeometry(planes) {
  const { shape: [, rowCount, columnCount], steps, origins, labels } = scanMetadata;
  const normal = cross(...steps).map(Math.abs);
  const axis = normal.indexOf(Math.max(...normal));
  const plane = planes[2 - axis];
  const storedAxes = [
    { step: steps[0], count: rowCount, stride: columnCount },
    { step: steps[1], count: columnCount, stride: 1 },
  ];
  const getAlignment = ({ step }) => Math.abs(dot(step, plane.right)) / Math.hypot(...step);
  storedAxes.sort((a, b) => getAlignment(b) - getAlignment(a));
  const [horizontal, vertical] = [orientAxis(storedAxes[0], plane.right), orientAxis(storedAxes[1], plane.down)];
  const storedIndices = [...origins.keys()].sort((a, b) => origins[a][axis] - origins[b][axis]);
  const depths = storedIndices.map((index) => origins[index][axis]);
  const frames = {
    right: horizontal.direction,
    down: vertical.direction,
    width: horizontal.length,
    height: vertical.length,
    origins: storedIndices.map((index) => add(origins[index], add(horizontal.corner, vertical.corner))),
    captions: storedIndices.map((storedIndex, index) => `${labels[storedIndex]}, ${"xyz"[axis]} = ${depths[index].toFixed(1)} mm`),
    start: storedIndices.length >> 1,
  };
  return { plane, horizontal, vertical, storedIndices, depths, frames };
}
