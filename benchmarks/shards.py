"""Measures `prepare` on a generated cohort with LUNA16's 850 candidates per scan, and scales it to its 888 scans.

    python benchmarks/shards.py [--scans=100] [--scan=PATH]

Each scan is one chest under another id: a phantom, unless --scan names another. Peak memory needs Linux.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk
import timing

from keras_nodules import ct, tables

LUNA16_SCAN_COUNT, CANDIDATES_PER_SCAN = 888, 850


def measure_preparation(path: Path, count: int, directory: Path) -> None:
    """Prepares `count` copies of the scan at `path`, and prints the time, size and peak memory."""
    lungs, random = ct.lungs(ct.read(path)), np.random.default_rng(0)
    cells = random.choice(np.argwhere(lungs.unwidened), count * CANDIDATES_PER_SCAN)
    points = pd.DataFrame(lungs.grid.to_world(cells), columns=tables.POSITION)
    points.insert(0, "seriesuid", np.arange(len(points)) // CANDIDATES_PER_SCAN)
    files = {
        "scans": pd.DataFrame({"seriesuid": range(count), "path": path.absolute()}),
        "candidates": points,
        "annotations": points[:: CANDIDATES_PER_SCAN * 3 // 4].assign(
            diameter_mm=8
        ),  # LUNA16 has 1.3 nodules per scan.
    }
    for name, table in files.items():
        tables.write(table, directory / f"{name}.csv")
    flags = [f"--{name}={directory / name}.csv" for name in ("candidates", "annotations")]
    start = time.perf_counter()
    timing.run_python("-m", "keras_nodules.tools.prepare", directory / "scans.csv", *flags, f"--output={directory}")
    seconds = (time.perf_counter() - start) / count
    size = sum(shard.stat().st_size for shard in directory.glob("*.tfrecord")) / count
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{count} scans: {seconds:.2f} s and {size / 1e6:.1f} MB each; the largest process took {peak / 1e9:.2f} GB")
    print(f"  as LUNA16: {seconds * LUNA16_SCAN_COUNT / 60:.0f} minutes and {size * LUNA16_SCAN_COUNT / 1e9:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scans", type=int, default=100)
    parser.add_argument("--scan", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = options.scan or Path(directory, "phantom.mha")
        if not options.scan:
            sitk.WriteImage(ct.phantom(size_mm=(360, 300, 320))[0], path)
        for count in (options.scans // 10, options.scans):
            measure_preparation(path, count, Path(tempfile.mkdtemp(dir=directory)))


if __name__ == "__main__":
    main()
