"""Measures the detection of large lesions on validation scans: real ones, false ones and synthetic ones.

    python benchmarks/masses.py MANIFEST... --annotations=FILE... [--synthetic] [--segmenter=MODEL]

Scans of subsets 1 and 6, and scans without a subset, are used. A lesion is real if it lies on a row of the annotations.
Dice is given where the manifest has a `mask`. Times are in seconds, of the processor and of the clock.
"""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from keras_nodules import cad, ct, tables, zoo
from keras_nodules.ct import morphology
from keras_nodules.zoo import runtime

DIAMETERS_MM = (20, 30, 45, 70, 100)
DEPTHS = {"free": 1.1, "on the pleura": 0.7, "half buried": 0.0}  # Of a lesion's centre in the lung, in radii.


def insert_lesion(scan: ct.Scan, centre: np.ndarray, radius: float, rng: np.random.Generator) -> ct.Scan:
    """Returns `scan` with a lobulated sphere of 35 HU. It shares no code with the generator that training uses."""
    centre_index = scan.grid.to_index(centre)[0]
    start, stop = np.clip([centre_index - 1.3 * radius, centre_index + 1.3 * radius], 0, scan.voxels.shape).astype(int)
    offsets = (np.moveaxis(np.indices(stop - start), 0, -1) + start - centre_index).astype(np.float32)
    distance = np.linalg.norm(offsets, axis=-1)
    frequencies, phases = rng.normal(0, 2, (3, 4)).astype(np.float32), rng.uniform(0, 7, 4).astype(np.float32)
    waves = np.cos(offsets / np.maximum(distance, 1)[..., None] @ frequencies + phases)
    voxels = scan.voxels.copy()
    region = voxels[tuple(map(slice, start, stop))]
    region[(distance < radius * (1 + 0.07 * waves.sum(axis=-1))) & (region < 35)] = 35
    return dataclasses.replace(scan, voxels=voxels)


def run_trials(segmenter: cad.Segmenter, scan: ct.Scan, lungs: ct.Lungs) -> Iterator[dict[str, object]]:
    """Yields the result for one lesion of each size and depth that fits, anywhere on the pleura or in the lung."""
    rng = np.random.default_rng(scan.voxels.shape)
    depth_mm = np.sqrt(morphology.compute_squared_distance(~lungs.unwidened, 20)) * lungs.grid.spacing
    for diameter_mm, (location, depth_in_radii) in itertools.product(DIAMETERS_MM, DEPTHS.items()):
        indices = np.argwhere(np.abs(depth_mm - max(3, depth_in_radii * diameter_mm / 2)) <= 1.5)
        for centre in lungs.grid.to_world(rng.permutation(indices)[:1]):
            diseased_scan = insert_lesion(scan, centre, diameter_mm / 2, rng)
            lesions = cad.detect_lesions(diseased_scan, ct.lungs(diseased_scan), segmenter).findings
            hit_count = sum(np.linalg.norm(lesion.position_mm - centre) < diameter_mm / 2 for lesion in lesions)
            yield {"location": location, "mm": diameter_mm, "detected_once": hit_count == 1}


def describe_lesion(lesion: cad.Finding, annotations: np.ndarray, contour: cad.Mask | None) -> dict[str, object]:
    """Returns a lesion's row of the table. `annotations` are its scan's rows of x, y, z and diameter."""
    distances = np.linalg.norm(annotations[:, :3] - lesion.position_mm, axis=1)
    is_real = bool((distances < np.maximum(annotations[:, 3], lesion.diameter_mm) / 2).any())
    row = {"kind": lesion.kind, "position": np.rint(lesion.position_mm), "mm": lesion.diameter_mm}
    row |= {"probability": lesion.probability, "is_real": is_real}
    if contour and lesion.mask:
        overlap = contour.contains(lesion.mask.positions()).sum()
        row["dice"] = 2 * overlap / (contour.volume_mm3 + lesion.mask.volume_mm3)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifests", type=Path, nargs="+", metavar="MANIFEST")
    parser.add_argument("--annotations", action="append", default=[], metavar="FILE", help="the real lesions")
    parser.add_argument("--synthetic", action="store_true", help="insert lesions into the scans that have a subset")
    parser.add_argument("--segmenter", default=zoo.DEFAULT_SEGMENTER, metavar="MODEL")
    options = parser.parse_args()
    runtime.start_tensorflow()
    segmenter = cad.view(options.segmenter)
    annotations = pd.concat(map(pd.read_csv, options.annotations))
    rows, times = [], []
    trials: list[dict[str, object]] = []
    for manifest in options.manifests:
        for entry in pd.read_csv(manifest).to_dict("records"):
            if entry.get("subset", 1) not in (1, 6):
                continue
            scan, name = ct.read(manifest.parent / entry["path"]), Path(entry["path"]).name
            lungs = ct.lungs(scan)
            start_times = np.array([time.process_time(), time.perf_counter()])
            lesions = cad.detect_lesions(scan, lungs, segmenter)
            times.append([time.process_time(), time.perf_counter()] - start_times)
            contour = None
            if "mask" in entry:
                contour = cad.Mask(ct.read_mask(manifest.parent / entry["mask"], scan), scan.grid)
            spheres = annotations.loc[annotations.seriesuid == entry["seriesuid"], [*tables.POSITION, "diameter_mm"]]
            rows += [
                {"scan": name} | describe_lesion(lesion, spheres.to_numpy(), contour) for lesion in lesions.findings
            ]
            print(f"{name}: {len(lesions.findings)} lesions", *lungs.review, *lesions.review, sep="; ", flush=True)
            if options.synthetic and "subset" in entry and not lungs.review:
                trials += run_trials(segmenter, scan, lungs)
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False, na_rep=""), table.groupby(["kind", "is_real"]).size(), sep="\n")
    print(f"{len(times)} scans; median seconds of the processor and of the clock: {np.median(times, axis=0).round(2)}")
    if trials:
        print(
            pd.DataFrame(trials)
            .pivot_table("detected_once", "location", "mm", ["sum", "count"], margins=True)
            .to_string()
        )


if __name__ == "__main__":
    main()
