// The SVG elements over an image. A marker is { position_mm, diameter_mm, mask, label, className, isPinned }.

import { computeDistance } from "scripts/vectors.js";

const RING_GAP_MM = 3; // Must equal RING_GAP_MM in report/images.py.
const UNMEASURED_RING_MM = 4;
const RULER_DEPTH_MM = 0.6;

export const getRingRadius = ({ diameter_mm }) => (diameter_mm ?? UNMEASURED_RING_MM) / 2 + RING_GAP_MM;

export function createSvgElement(name, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

// A marker is drawn only near its slices, unless it is pinned: it is then unlabelled, and dashed when out of plane.
export function drawMarker(marker, view) {
  const { position_mm, diameter_mm, mask, label, className = "", isPinned } = marker;
  const [x, y, depth] = view.toViewCoordinates(position_mm);
  const radius = getRingRadius(marker);
  const contour = mask ? view.getContour(mask) : "";
  if (!isPinned && !contour && Math.abs(depth) > radius + view.slabMm / 2) return [];
  const planeClass = !contour && Math.abs(depth) > Math.max(diameter_mm / 2, 1) ? "out-of-plane" : "";
  const elements = [createSvgElement("circle", { cx: x, cy: y, r: radius, class: `${className} ${planeClass}` })];
  if (contour) elements.push(createSvgElement("path", { d: contour }));
  if (!isPinned) elements.push(drawLabel(label, x + radius + 1, y, className, view));
  return elements;
}

// Draws the line between `endpoints` with its length, if it lies in the current slice of `view`.
export function drawRuler(endpoints, view) {
  const points = endpoints.map((position) => view.toViewCoordinates(position));
  if (points.some(([, , depth]) => Math.abs(depth) > RULER_DEPTH_MM + view.slabMm / 2)) return [];
  const [[x1, y1], [x2, y2]] = points;
  const length = computeDistance(...endpoints);
  // The label is above a round lesion of that diameter, if the image has room there.
  const labelY = Math.max((y1 + y2 - length) / 2 - 2 * RING_GAP_MM, view.frames.height / 8);
  const label = drawLabel(`${length.toFixed(1)} mm`, Math.min(x1, x2), labelY, "ruler", view);
  return [createSvgElement("line", { x1, y1, x2, y2, class: "ruler" }), label];
}

export function drawLabel(text, x, y, className, { frames, labelScale = 1 }) {
  return createSvgElement("text", { x, y, "font-size": (labelScale * frames.width) / 28, class: className }, text);
}
