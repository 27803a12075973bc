"""Compares cascades on the validation subsets, on the scans as they are and with noise added.

    python benchmarks/validation.py --data=shards --reducer=nodule_sieve --reducer=my_run [--reducer=none]

DETECTOR+REDUCER names another detector for one reducer. Each difference is against the first, with a paired 95%
interval. labels/README.md says what counts as a false positive in a scan that radiologists have not read.
"""

import argparse
import dataclasses
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from keras_nodules import cad, ct, data, metrics, storage, tables, tasks, zoo

VALIDATION_SUBSETS = (1, 6)
MAX_FALSE_POSITIVES_PER_SCAN = 8  # The CPM's highest operating point.

type Network = Callable[[np.ndarray], np.ndarray]
type Scores = tuple[np.ndarray, list[np.ndarray]]  # Of the nodules, and of the false positives in each scan.


@dataclasses.dataclass(frozen=True)
class Result:
    """A cascade's scores at one noise level, and the `threshold` that was selected without noise."""

    scores: Scores
    threshold: float

    def count_false_positives(self) -> np.ndarray:
        return np.array([np.sum(false_positive_scores >= self.threshold) for false_positive_scores in self.scores[1]])


def cache_outputs(network: Network, name: str, directory: Path) -> Network:
    """Returns `network` with its outputs cached on disk, keyed by `name` and the input."""

    def run_cached(voxels: np.ndarray) -> np.ndarray:
        path = directory / f"{name}-{storage.hash_bytes(np.ascontiguousarray(voxels).data)}.npy"
        if not path.exists():
            np.save(path, network(voxels))
        return np.load(path)

    return run_cached


def load_cached_cascade(detector: str, reducer: str, cache: Path) -> cad.Cascade:
    cascade = cad.load(detector, reducer, None, None)
    detector_stage, digests = cascade.detector, {role: card.weights_hash for role, card in cascade.cards.items()}
    steps = {name: step for name in ("predict", "refine") if (step := getattr(detector_stage, name))}
    steps = {name: cache_outputs(step, f"{name}-{digests['detector']}", cache) for name, step in steps.items()}
    reducer_stage = cascade.reducer and cache_outputs(cascade.reducer, digests["reducer"], cache)
    return dataclasses.replace(cascade, detector=dataclasses.replace(detector_stage, **steps), reducer=reducer_stage)


def add_noise(scan: ct.Scan, noise_hu: float, slice_mm: float) -> ct.Scan:
    """Adds white noise of `noise_hu` on slices `slice_mm` apart, interpolated as `ct.read` would resample them."""
    if not noise_hu:
        return scan
    slice_indices, weight = np.divmod(np.arange(len(scan.voxels), dtype=np.float32)[:, None, None] / slice_mm, 1)
    slice_indices = slice_indices.ravel().astype(int)
    random = np.random.default_rng(zlib.crc32(repr(scan.grid.origin).encode()))
    slices = noise_hu * random.standard_normal((slice_indices[-1] + 2, *scan.voxels.shape[1:]), np.float32)
    voxels = np.round(scan.voxels + slices[slice_indices] * (1 - weight) + slices[slice_indices + 1] * weight)
    return dataclasses.replace(scan, voxels=np.maximum(voxels, ct.AIR).astype(np.int16))


def evaluate_cascade(
    cascade: cad.Cascade, shards: data.Shards, noise_hu: float, slice_mm: float
) -> tuple[Scores, list[tuple]]:
    """Returns the scores, and the whole-scan candidates that affect a metric. Lungs are segmented without noise."""
    rows_by_scan = {}

    def detect_with_noise(scan: ct.Scan, lungs: ct.Lungs | None) -> np.ndarray:
        rows = cascade.detect_candidates(add_noise(scan, noise_hu, slice_mm), lungs)
        if lungs is not None:
            rows_by_scan[scan.id] = rows
        return rows

    nodule_scores, false_positive_scores, _ = tasks.Detection().compute_scores(
        tasks.EvaluationPredictor(detect=detect_with_noise, stride=cascade.detector.stride), shards
    )
    min_score = metrics.threshold_at(false_positive_scores, MAX_FALSE_POSITIVES_PER_SCAN + 1)
    return (nodule_scores, false_positive_scores), [
        (scan, *row[:4]) for scan, rows in rows_by_scan.items() for row in rows if row[4] >= min_score
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", action="append", required=True, help="a directory of shards")
    parser.add_argument("--detector", default=zoo.DEFAULT_DETECTOR)
    parser.add_argument("--reducer", action="append", required=True, help="a zoo name, a run directory, or none")
    parser.add_argument(
        "--noise", type=float, default=100, help="the noise's standard deviation in HU; 0 skips that test"
    )
    parser.add_argument("--slice_mm", type=float, default=2.5, help="the slice spacing of the noise")
    parser.add_argument(
        "--false_alarms", type=float, default=1, help="false positives per scan at the threshold, without noise"
    )
    parser.add_argument("--cache", type=Path, help="a directory that caches the networks' outputs")
    parser.add_argument(
        "--marks", type=Path, help="writes the candidates that affect a metric to this CSV, without scores"
    )
    options = parser.parse_args()
    shards = data.Shards.open(options.data).select(VALIDATION_SUBSETS)
    references, candidates = dict[float, Result](), set[tuple]()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (cache := options.cache or Path(temporary_directory)).mkdir(exist_ok=True)
        for reducer in options.reducer:
            print(reducer)
            detector, _, reducer = reducer.rpartition("+")
            cascade = load_cached_cascade(detector or options.detector, reducer, cache)
            for noise_hu in sorted({0, options.noise}):
                scores, high_scoring = evaluate_cascade(cascade, shards, noise_hu, options.slice_mm)
                if not noise_hu:
                    threshold = metrics.threshold_at(scores[1], options.false_alarms)
                result = Result(scores, threshold)
                print_result(noise_hu, result, references.setdefault(noise_hu, result))
                candidates.update(high_scoring)
    if options.marks:
        tables.write(pd.DataFrame(sorted(candidates), columns=["seriesuid", *tables.SPHERE]), options.marks)


def print_result(noise_hu: float, result: Result, reference: Result) -> None:
    estimate = metrics.estimated_cpm(*result.scores)
    cpm = "estimated CPM {cpm:.3f} ({interval[0]:.3f} to {interval[1]:.3f})".format(**estimate)
    sensitivity, false_positive_counts = np.mean(result.scores[0] >= result.threshold), result.count_false_positives()
    operating_point = f"{sensitivity:.1%}, with {false_positive_counts.mean():.2f} false positives per scan"
    if result is not reference:
        paired = metrics.estimated_cpm_difference(result.scores, reference.scores)
        cpm += ", {difference:+.3f} ({interval[0]:+.3f} to {interval[1]:+.3f})".format(**paired)
        count_differences = false_positive_counts - reference.count_false_positives()
        low, high = np.quantile(
            np.random.default_rng(0).choice(count_differences, (1000, len(count_differences))).mean(axis=1),
            [0.025, 0.975],
        )
        operating_point += f", {count_differences.mean():+.2f} ({low:+.2f} to {high:+.2f})"
    print(f"  {noise_hu:g} HU of noise, {estimate['nodules']} nodules and {estimate['scans']} scans: {cpm}")
    print(
        "    sensitivity at 1/8 to 8 false positives per scan:",
        *(f"{value:.1%}" for value in estimate["sensitivities"]),
    )
    print(f"    at the threshold {result.threshold:.3f}: {operating_point}", flush=True)


if __name__ == "__main__":
    main()
