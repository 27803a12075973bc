// Arithmetic on 3-vectors. Positions are LPS millimetres.

export const add = (a, b) => a.map((value, axis) => value + b[axis]);
export const subtract = (a, b) => a.map((value, axis) => value - b[axis]);
export const scale = (vector, factor) => vector.map((value) => value * factor);
export const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
export const cross = (a, b) => [1, 2, 0].map((i) => a[i] * b[(i + 1) % 3] - a[(i + 1) % 3] * b[i]);
export const computeDistance = (a, b) => Math.hypot(...subtract(a, b));
export const computeMidpoint = (a, b) => scale(add(a, b), 0.5);
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Returns the index of the slice origin whose plane, with the given `normal`, is nearest to `position`.
export function findNearestSlice(origins, normal, position) {
  const distances = origins.map((origin) => Math.abs(dot(subtract(position, origin), normal)));
  return distances.indexOf(Math.min(...distances));
}
