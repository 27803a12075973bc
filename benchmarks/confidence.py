"""Selects the probability that separates probable from uncertain findings, on the validation subsets.

    python benchmarks/confidence.py --data=shards --data=clinic [--cache=DIR]

It selects the lowest of `BOUNDARIES` that leaves at most `MAX_FALSE_POSITIVES_PER_SCAN` probable false positives.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import validation

from keras_nodules import cad, data, zoo

BOUNDARIES = (0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5)
MAX_FALSE_POSITIVES_PER_SCAN = 0.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", action="append", required=True, help="a directory of shards")
    parser.add_argument("--detector", default=zoo.DEFAULT_DETECTOR)
    parser.add_argument("--reducer", default=zoo.DEFAULT_REDUCER)
    parser.add_argument("--cache", type=Path, help="a directory that caches the networks' outputs")
    options = parser.parse_args()
    shards = data.Shards.open(options.data).select(validation.VALIDATION_SUBSETS)
    with tempfile.TemporaryDirectory() as temporary_directory:
        (cache := options.cache or Path(temporary_directory)).mkdir(exist_ok=True)
        cascade = validation.load_cached_cascade(options.detector, options.reducer, cache)
        (nodule_scores, false_positive_scores), _ = validation.evaluate_cascade(cascade, shards, 0, 1)
    nodules, false_positives = (
        np.array([cascade.calibration(max(score, 0)) for score in scores])
        for scores in (nodule_scores, np.concatenate(false_positive_scores))
    )
    print(f"{len(nodules)} nodules and {len(false_positive_scores)} scans; the threshold is {cascade.threshold:.3f}")
    rates = {boundary: np.sum(false_positives >= boundary) / len(false_positive_scores) for boundary in BOUNDARIES}
    for boundary, rate in rates.items():
        print(f"{boundary:.2f}: {np.mean(nodules >= boundary):.1%} of nodules, {rate:.2f} false positives per scan")
    selected = min((boundary for boundary, rate in rates.items() if rate <= MAX_FALSE_POSITIVES_PER_SCAN), default=None)
    print(f"selected: {selected}; PROBABLE_THRESHOLD: {cad.findings.PROBABLE_THRESHOLD}")


if __name__ == "__main__":
    main()
