"""Times all the reports of one scan with ten findings, in CPU seconds.

    python benchmarks/reports.py SCAN [--output=DIR]

Each run is a new process that has read the scan, as `keras-nodules scan` has by then.
The time of its first scan includes the imports.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from keras_nodules import cad, ct
from keras_nodules.cad.masks import Mask

RUN_COUNT = 5


def build_synthetic_findings(scan: ct.Scan) -> cad.Findings:
    """Returns ten findings with all fields set, and ninety candidates below the threshold."""
    rng = np.random.default_rng(0)
    low, high = scan.get_bounds()
    positions = [(x, y, z) for x, y, z in (low + rng.uniform(0.25, 0.75, (100, 3)) * (high - low)).tolist()]
    attention = rng.random((8, 8, 8))
    sphere = np.linalg.norm(np.indices((9, 9, 9)) - 4, axis=0) <= 4.5
    fields: dict[str, Any] = {"malignancy": 0.4, "volume_mm3": 380.0, "density_hu": -250.0, "attention": attention}
    fields |= {"type": "solid", "other_types": ("part-solid",), "core_mm": 5.0, "lung_rads": "4A"}
    fields |= {"long_mm": 10.1, "short_mm": 9.2, "side": "left", "zone": "upper", "image": 1}
    nodules = [
        cad.Finding(
            position, 9.0, 0.9, **fields, mask=Mask(sphere, scan.grid.shift_origin(scan.get_patch_corners(position, 9)))
        )
        for position in positions[:10]
    ]
    return cad.Findings(scan.id, (*nodules, *(cad.Finding(position, 4.0, 0.1) for position in positions[10:])), 0.5)


def time_reports(path: str, output: str) -> list[float]:
    """Returns the CPU seconds of writing all reports, for a first and a second scan."""
    scan = ct.read(path)
    findings = build_synthetic_findings(scan)
    times = [time.process_time()]
    from keras_nodules import report

    for _ in range(2):
        report.write_scan(findings, scan, output)
        report.write_cohort([report.Outcome.from_findings(findings)], output)
        times.append(time.process_time())
    return np.diff(times).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan", metavar="SCAN")
    parser.add_argument("--output", metavar="DIR", help="the output directory for the reports")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        output = options.output or temporary_directory
        runs = [pool.apply(time_reports, (options.scan, output)) for _ in range(RUN_COUNT)]
        for name, times in zip(["first scan, with imports", "each further scan"], zip(*runs, strict=True), strict=True):
            print(f"{name:<26}{statistics.median(times):5.2f} s  ({min(times):.2f} to {max(times):.2f})")
        for file in sorted(Path(output, "reports").iterdir()):
            print(f"{file.name.rpartition('_')[2].partition('.')[2]:<26}{file.stat().st_size / 1e6:5.2f} MB")


if __name__ == "__main__":
    main()
