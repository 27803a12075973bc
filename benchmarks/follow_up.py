"""Measures `compare` on pairs that are simulated from real scans.

    python benchmarks/follow_up.py MANIFEST... --cubes=DIR [--pairs=1] [--scans=N] [--training]

The scans must be unpacked. It takes the manifests' validation scans (subsets 1 and 6), and pastes
validation nodules into them. DIR holds cubes.csv, cubes_annotations.csv and scans_annotations.csv.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import simulated_pairs

from keras_nodules import cad, clinical, ct, tables
from keras_nodules.cad import changes
from keras_nodules.ct import registration
from keras_nodules.report import comparison
from keras_nodules.tables import scan_inputs

VALIDATION_SUBSETS = (1, 6)
MAX_DIAMETER_MM = 20  # A nodule of this size is still no mass at twice its volume.
PERSISTENT_CHANGES = ["stable", "grown", "shrunk"]


def read_cube_rows(directory: Path, training: bool) -> pd.DataFrame:
    """Returns the manifest and annotation of up to 250 nodules, from the training or the validation subsets."""
    rows = tables.read_manifest(directory / "cubes.csv").merge(
        tables.read_annotations(directory / "cubes_annotations.csv")
    )
    is_selected = (rows["subset"].isin(VALIDATION_SUBSETS) != training) & (rows["diameter_mm"] <= MAX_DIAMETER_MM)
    return rows[is_selected].head(250)


def load_source_patches(directory: Path, training: bool) -> list[simulated_pairs.SourcePatch]:
    """Returns the nodules to paste."""
    cubes = ((ct.read(row.path), row) for row in read_cube_rows(directory, training).itertuples())
    return [
        simulated_pairs.build_source_patch(cube, ct.read_mask(row.mask, cube), row.diameter_mm) for cube, row in cubes
    ]


def is_hit(finding: cad.Finding | None, position_mm: np.ndarray, diameter_mm: float) -> bool:
    """Returns whether `finding` is within the nodule's radius at twice its volume, or its mask contains the centre."""
    if finding is None or finding.mask is None:
        return False
    is_near = np.linalg.norm(finding.position_mm - position_mm) < max(0.63 * diameter_mm, 3)
    return bool(is_near or finding.mask.contains(position_mm)[0])


def evaluate_pair(
    pair: simulated_pairs.Pair, result: changes.Changes, to_prior: registration.Registration
) -> Iterator[dict]:
    """Yields a row for each ground-truth nodule, then one for each other finding, which only breathing deforms."""
    others = list(result)
    for truth in pair.ground_truth:
        size, is_persistent = truth.diameter_mm, truth.change in PERSISTENT_CHANGES
        hit_counts = {
            nodule: is_hit(nodule.before, truth.prior_position_mm, size)
            + is_hit(nodule.after, truth.current_position_mm, size)
            for nodule in result
        }
        matches = sorted((nodule for nodule in result if hit_counts[nodule]), key=hit_counts.__getitem__, reverse=True)
        others = [nodule for nodule in others if nodule not in matches]
        is_correct = [hit_counts[nodule] == 2 and is_persistent for nodule in matches if nodule.before and nodule.after]
        row = {"truth": truth.change, "predicted": None, "matched": any(is_correct), "mismatched": not all(is_correct)}
        row["error_mm"] = np.linalg.norm(
            to_prior.map_point(truth.current_position_mm, size).position_mm - truth.prior_position_mm
        )
        yield row | (describe_change(matches[0]) if matches else {})
    yield from ({"truth": "other"} | describe_change(nodule) for nodule in others)


def describe_change(nodule: changes.Change) -> dict:
    timepoints = {"before": nodule.before, "after": nodule.after}
    sizes = {
        name: finding and f"{finding.type} {finding.size}, score {finding.probability:.2f}"
        for name, finding in timepoints.items()
    }
    return {
        "predicted": nodule.change,
        "percent": nodule.volume_change_percent,
        "category_increased": has_category_increased(nodule),
        **sizes,
    }


def has_category_increased(nodule: changes.Change) -> bool:
    rank = clinical.CATEGORIES.index
    return bool(nodule.history and nodule.lung_rads and rank(nodule.lung_rads) > rank(nodule.history[-1].category))


def print_summary(rows: pd.DataFrame) -> None:
    def print_fraction(name: str, is_counted: pd.Series) -> None:
        print(f"{name}: {is_counted.sum()} of {len(is_counted)} ({is_counted.mean():.1%})")

    truth_rows, detected_rows = rows[rows["truth"] != "other"], rows[rows["predicted"].notna()]
    print(pd.crosstab(rows["truth"], rows["predicted"].fillna("not found").replace("", "indeterminate")))
    error_rows = detected_rows[
        (detected_rows["predicted"] != detected_rows["truth"].replace("other", "stable"))
        | detected_rows["mismatched"].eq(True)
    ]
    print(error_rows[["truth", "predicted", "mismatched", "percent", "before", "after"]].round().to_string(index=False))
    print_fraction("detected at either timepoint", truth_rows["predicted"].notna())
    print_fraction(
        "of those at both timepoints, matched",
        detected_rows[detected_rows["truth"].isin(PERSISTENT_CHANGES)]["matched"].astype(bool),
    )
    print_fraction("matched to a wrong nodule", truth_rows["mismatched"].astype(bool))
    print(
        "position error: median {:.2f} mm, 95% {:.2f}, maximum {:.2f}".format(
            *truth_rows["error_mm"].quantile([0.5, 0.95, 1])
        )
    )
    print_fraction("a doubling classified as grown", detected_rows.query("truth == 'grown'")["predicted"] == "grown")
    ratios = 1 + detected_rows[detected_rows["truth"] == "grown"]["percent"].dropna() / 100
    print(f"a doubling: median ratio {ratios.median():.2f}, median error {(ratios / 2 - 1).abs().median():.1%}")
    print_fraction("a doubling within 15%", (ratios / 2 - 1).abs() <= 0.15)
    print_fraction(
        "unchanged nodules classified as grown",
        detected_rows[detected_rows["truth"] == "stable"]["predicted"] == "grown",
    )
    others = detected_rows[detected_rows["truth"] == "other"]["predicted"]
    print_fraction("the scans' other findings classified as grown or new", others.isin(["grown", "new"]))
    print_fraction(
        "of both groups, in a higher category",
        detected_rows[detected_rows["truth"].isin(["stable", "other"])]["category_increased"].astype(bool),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+")
    parser.add_argument("--cubes", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=1, help="the number of pairs per scan")
    parser.add_argument("--scans", type=int, help="use only the first N scans")
    parser.add_argument("--training", action="store_true", help="use the training subsets, for tuning")
    options = parser.parse_args()
    scans = [
        item
        for item in scan_inputs.discover_scans(options.manifests)[0]
        if (item.subset in VALIDATION_SUBSETS) != options.training
    ]
    annotations, source_patches = (
        tables.read_annotations(options.cubes / "scans_annotations.csv"),
        load_source_patches(options.cubes, options.training),
    )
    cascade, rows, timings = cad.load(), list[dict](), []
    for scan_index, item in enumerate(scans[: options.scans]):
        scan, spheres = item.read_scan(), annotations[annotations["seriesuid"] == item.id][tables.SPHERE].to_numpy()
        for repeat in range(options.pairs):
            pair = simulated_pairs.simulate_pair(
                scan, spheres, source_patches, np.random.default_rng([scan_index, repeat])
            )
            lungs, prior = ct.lungs(pair.current), cascade(pair.prior)
            findings = cascade.build_findings(pair.current, lungs, cascade.detect_candidates(pair.current, lungs))
            wall, cpu = time.perf_counter(), time.process_time()
            result = changes.compare(pair.prior, prior, pair.current, findings, cascade, days=180, lungs=lungs)
            with tempfile.TemporaryDirectory() as directory:
                comparison.write(result, pair.prior, pair.current, directory)
            timings.append((time.perf_counter() - wall, time.process_time() - cpu, len(result.nodules)))
            rows += evaluate_pair(pair, result, registration.register(pair.current, pair.prior, lungs))
            print(f"{item.patient}: quality {result.quality:.2f}; {result.summary}", flush=True)
    print_summary(pd.DataFrame(rows))
    for name, values in [("median", np.median(timings, axis=0)), ("maximum", np.max(timings, axis=0))]:
        print(
            "comparison and HTML page, without inference, {}: {:.2f} s ({:.2f} s of CPU), {:.0f} nodules".format(
                name, *values
            )
        )


if __name__ == "__main__":
    main()
