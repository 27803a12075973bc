// Pure functions of annotations. Their keys are those of assessment.Annotation, and are a stored format.
// `finding` holds the reader's measurements as a serialized cad.Finding. `diameter_mm` is null until there are any.

import { scanMetadata } from "scripts/scan_metadata.js";
import { computeDistance } from "scripts/vectors.js";

export const MATCH_DISTANCE_MM = 3.5; // Must equal _MATCH_DISTANCE_MM in assessment/readings.py.
const MASS_DIAMETER_MM = 30;

export const modelFindings = scanMetadata.findings;

export function createAnnotation(position_mm, diameter_mm, verdict) {
  return { position_mm, diameter_mm, verdict, malignancy: null, note: "", finding: null };
}

// Reprocessing can move, renumber or remove findings, so annotations are matched greedily by distance.
// Returns one annotation per finding, followed by the unmatched annotations that have a decision.
export function matchAnnotations(annotations) {
  const pairs = modelFindings.flatMap(({ position_mm }, index) =>
    annotations.map((annotation) => ({ index, annotation, distance: computeDistance(position_mm, annotation.position_mm) })),
  );
  const matches = [];
  for (const { index, annotation, distance } of pairs.sort((a, b) => a.distance - b.distance)) {
    const radius = Math.min(annotation.diameter_mm, modelFindings[index].diameter_mm) / 2;
    const isAvailable = !matches[index] && !matches.includes(annotation);
    if (isAvailable && distance <= Math.max(MATCH_DISTANCE_MM, radius)) matches[index] = annotation;
  }
  const findingAnnotations = modelFindings.map(({ position_mm, diameter_mm }, index) => {
    const { verdict = "", malignancy = null, finding = null } = matches[index] ?? {};
    return { ...createAnnotation(position_mm, finding?.diameter_mm ?? diameter_mm, verdict), malignancy, finding };
  });
  return [...findingAnnotations, ...annotations.filter((annotation) => annotation.verdict && !matches.includes(annotation))];
}

// Returns the measurements that apply to the annotation at `index` of a matched list.
export function getFinding({ finding, position_mm, diameter_mm }, index) {
  return finding ?? modelFindings[index] ?? { position_mm, diameter_mm, probability: 1 };
}

// Returns `finding` with the reader's axes. Without `short_mm`, `long_mm` is its diameter.
// The mask and the volume are dropped, since they contradict the new size.
export function replaceAxes({ mask, volume_mm3, ...finding }, long_mm, short_mm) {
  const diameter_mm = (long_mm + (short_mm ?? long_mm)) / 2;
  const axes = short_mm ? { long_mm, short_mm } : { long_mm: null, short_mm: null };
  const core_mm = finding.core_mm && Math.min(finding.core_mm, diameter_mm);
  const kind = diameter_mm > MASS_DIAMETER_MM ? "mass" : "nodule";
  return { type: "solid", ...finding, ...axes, diameter_mm, core_mm, kind };
}

export function replaceType(finding, type) {
  return { ...finding, type, other_types: [], core_mm: type === "part-solid" ? finding.core_mm : null };
}

export function formatDecision({ verdict, malignancy }) {
  return (verdict || "undecided") + (malignancy ? `, suspicion ${malignancy}` : "");
}

export function formatSize({ diameter_mm, long_mm, short_mm }) {
  if (long_mm) return `${long_mm.toFixed(1)} x ${short_mm.toFixed(1)} mm`;
  return diameter_mm ? `${diameter_mm.toFixed(1)} mm` : "not measured";
}

export function formatSite({ side, zone, lobe }) {
  return side ? `${side} ${lobe ? `${lobe} lobe` : zone ? `${zone} zone` : "lung"}` : "";
}

export const formatMeasurements = (finding) => [finding.type, formatSize(finding)].filter(Boolean).join(", ");
