"""Measures `compare` on real scans that differ only in their reconstruction, so that every change is an error.

    python benchmarks/reconstructions.py --reslice=lidc.csv --series=follow_up.csv --cubes=lidc [--cache=DIR]

Each thin validation scan (subsets 1 and 6) of --reslice is paired with itself at thicker slices, and the series of
--series are paired within each date. Every pair is compared in both directions. --cubes holds cubes.csv and
cubes_annotations.csv: validation nodules are resliced, and compared with themselves and with twice their volume.
"""

import argparse
import collections
import itertools
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

import follow_up
import numpy as np
import pandas as pd
import simulated_pairs

from keras_nodules import cad, clinical, ct
from keras_nodules.cad import changes, characterization, growth, matching
from keras_nodules.tables import scan_inputs

MAX_THIN_SLICE_MM = 1.5
SLICES_MM = (2.5, 5.0)
CUBE_COUNT = 100
CUBE_SLICES_MM = [(1.0, 1.25), (5.0, 1.0), (1.0, 5.0), (5.0, 5.0)]  # Prior, current.
INTERVAL_DAYS = 60  # Too short for a downgrade, which could cancel a rise in category.
_MARGIN_MM = 40
_POSITION_ERROR_MM = 0.5  # The standard deviation along each axis, of a detection and of the registration.

type ProcessedScan = tuple[ct.Scan, ct.Lungs, cad.Findings]


def process_scan(path: str, slice_mm: float | None, cascade: cad.Cascade, cache: Path) -> ProcessedScan:
    """Returns the chest, lungs and findings of the scan at `path`, resliced to `slice_mm` unless that is None."""
    cache_path = cache / f"{Path(path).name}-{slice_mm}.pkl"
    if not cache_path.exists():
        scan = ct.read(path)
        if slice_mm:
            scan = simulated_pairs.reslice(scan.voxels, scan.grid, slice_mm, 0, np.random.default_rng(0))
        lungs = ct.lungs(scan)
        findings = cascade.build_findings(scan, lungs, cascade.detect_candidates(scan, lungs))
        cache_path.write_bytes(pickle.dumps((scan.crop(lungs.box(scan, _MARGIN_MM)), lungs, findings)))
    return pickle.loads(cache_path.read_bytes())


def iter_pairs(
    options: argparse.Namespace, cascade: cad.Cascade, cache: Path
) -> Iterator[tuple[str, ProcessedScan, ProcessedScan]]:
    """Yields the group, prior and current scan of each pair."""
    for item in scan_inputs.discover_scans(options.reslice)[0]:
        if item.subset in follow_up.VALIDATION_SUBSETS:
            original = process_scan(item.path, None, cascade, cache)
            for slice_mm in SLICES_MM if original[0].slice_mm <= MAX_THIN_SLICE_MM else ():
                resliced = process_scan(item.path, slice_mm, cascade, cache)
                yield "resliced scans", original, resliced
                yield "resliced scans", resliced, original
    paths_by_date = collections.defaultdict(list)
    for item in scan_inputs.discover_scans(options.series)[0]:
        paths_by_date[item.patient, item.resolve_source().headers.study_date].append(item.path)
    for paths in paths_by_date.values():
        for prior, current in itertools.permutations([process_scan(path, None, cascade, cache) for path in paths], 2):
            yield "series of one date", prior, current


def compare_scans(options: argparse.Namespace, cascade: cad.Cascade, cache: Path) -> Iterator[dict]:
    """Yields a row for each nodule of each pair."""
    for group, (prior_scan, _, prior), (scan, lungs, findings) in iter_pairs(options, cascade, cache):
        result = changes.compare(prior_scan, prior, scan, findings, cascade, days=INTERVAL_DAYS, lungs=lungs)
        print(result, flush=True)
        for nodule in result:
            row = {"change": nodule.change, "has_risen": follow_up.has_category_increased(nodule)}
            yield row | {"group": f"{group}, {nodule.confidence}"}


def compare_cubes(directory: Path, cascade: cad.Cascade) -> Iterator[dict]:
    """Yields a row for each validation nodule, pair of slice spacings, and volume scale."""
    meter, rng = cascade.meter, np.random.default_rng(0)
    assert meter is not None

    def acquire_finding(voxels: np.ndarray, slice_mm: float) -> tuple[ct.Scan, cad.Finding]:
        start = int(rng.integers(5))  # Varies the positions of the slices.
        grid = cube.grid.shift_origin((start, 0, 0))
        scan = simulated_pairs.reslice(voxels[start:], grid, slice_mm, rng.uniform(10, 30), rng)
        point = cad.Finding(tuple(position_mm + rng.normal(0, _POSITION_ERROR_MM, 3)), 0, 1)
        return scan, characterization.characterize_findings([point], scan, {"meter": meter}, {})[0]

    for row in follow_up.read_cube_rows(directory, training=False).head(CUBE_COUNT).itertuples():
        cube, position_mm = ct.read(row.path), np.array([row.coordX, row.coordY, row.coordZ])
        original, doubled = cube.voxels.astype(np.float32), cube.voxels.astype(np.float32)
        source_patch = simulated_pairs.build_source_patch(cube, ct.read_mask(row.mask, cube), row.diameter_mm)
        simulated_pairs.paste_nodule(doubled, cube.grid.to_index(position_mm)[0], source_patch, 2 ** (1 / 3))
        for prior_mm, current_mm in CUBE_SLICES_MM:
            prior_scan, prior = acquire_finding(original, prior_mm)
            visits = (clinical.Visit(INTERVAL_DAYS, prior.to_nodule(), prior.lung_rads or "1"),)
            for name, voxels in [("unchanged", original), ("doubled", doubled)]:
                scan, current = acquire_finding(voxels, current_mm)
                match = matching.Match(prior, current, rng.normal(0, _POSITION_ERROR_MM, 3), "")
                change, _, history = growth.measure_change(match, prior_scan, scan, visits, meter)
                category = clinical.compute_follow_up_category(current.to_nodule(), history, change)
                has_risen = clinical.CATEGORIES.index(category) > clinical.CATEGORIES.index(visits[0].category)
                yield {
                    "group": f"{name} cubes, {prior_mm:g} to {current_mm:g} mm",
                    "change": change,
                    "has_risen": has_risen,
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reslice", action="append", default=[], help="a manifest of scans to reslice")
    parser.add_argument("--series", action="append", default=[], help="a manifest with several series per date")
    parser.add_argument("--cubes", type=Path, help="the directory of the nodule cubes")
    parser.add_argument("--cache", type=Path, help="a directory that caches inference; empty it when a model changes")
    options, cascade = parser.parse_args(), cad.load()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (cache := options.cache or Path(temporary_directory)).mkdir(exist_ok=True)
        rows = [
            *compare_scans(options, cascade, cache),
            *(compare_cubes(options.cubes, cascade) if options.cubes else ()),
        ]
    table = pd.DataFrame(rows).replace({"change": {"": "indeterminate"}})
    summary = pd.crosstab(table["group"], table["change"])
    print(summary.join(table.groupby("group")["has_risen"].agg(rose_in_category="sum", total="size")).to_string())


if __name__ == "__main__":
    main()
