"""Measures the lung mask and the review reasons on whole scans.

    python benchmarks/lungs.py DATA_DIR [--subsets=1,6]

DATA_DIR holds lidc/ and clinic/ (each with scans.csv and lung_masks/) and luna16/. Times are CPU seconds.
"""

import argparse
import bz2
import collections
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from keras_nodules import ct, tables

LUNG_LABELS, AIRWAY_LABELS = (3, 4), (5,)  # LUNA16's labels
MAX_AIRWAYS_ML = 500  # LUNA16's mask of one scan labels a whole lung as airway


def read_scan(path: Path) -> ct.Scan:
    """Reads a scan that may be stored as .bz2 or .tar.xz."""
    if path.exists():
        return ct.read(path)
    with tempfile.TemporaryDirectory() as directory:
        if path.suffix == ".nii":
            Path(directory, path.name).write_bytes(bz2.decompress(Path(f"{path}.bz2").read_bytes()))
        else:
            with tarfile.open(f"{path}.tar.xz") as archive:
                archive.extractall(directory, filter="data")
        return ct.read(Path(directory, path.name))


def compute_dice(mask: np.ndarray, path: Path, scan: ct.Scan) -> float:
    """Returns the Dice score against LCTSC's contours, or LUNA16's lungs plus any implausibly large airway label."""
    if path.name.startswith("LIDC"):
        lungs, airways = (ct.read_mask(path, scan, labels=labels) for labels in (LUNG_LABELS, AIRWAY_LABELS))
        reference = lungs | airways if airways.sum() / 1000 > MAX_AIRWAYS_ML else lungs
    else:
        reference = ct.read_mask(path, scan)
    return float(2 * (mask & reference).sum() / (mask.sum() + reference.sum()))


def measure_leakage_ml(scan: ct.Scan, lungs: ct.Lungs) -> float:
    """Returns the mask's volume in ml outside the body, which is each slice's largest tissue component, filled."""
    voxel_count = 0
    for plane, mask in zip(scan.voxels[::3], lungs.on(scan)[::3], strict=True):
        if mask.any():
            labels, _ = ndimage.label(ndimage.binary_opening(plane > -400))
            voxel_count += (mask & ~ndimage.binary_fill_holes(labels == np.bincount(labels[labels > 0]).argmax())).sum()
    return 3 * voxel_count / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--subsets", help="use only these subsets, such as 1,6")
    options = parser.parse_args()
    points = {
        "nodules": pd.read_csv(options.data / "luna16" / "annotations.csv"),
        "excluded findings": pd.read_csv(options.data / "luna16" / "annotations_excluded.csv.gz"),
    }
    rows = []
    is_inside_by_table: dict[str, list[bool]] = collections.defaultdict(list)
    for directory in (options.data / "lidc", options.data / "clinic"):
        for entry in pd.read_csv(directory / "scans.csv").itertuples():
            if options.subsets and str(entry.subset) not in options.subsets.split(","):
                continue
            scan = read_scan(directory / entry.path)
            start_time = time.process_time()
            lungs = ct.lungs(scan)
            seconds = time.process_time() - start_time
            reference = directory / "lung_masks" / f"{entry.patient}.nii.gz"
            overlap = compute_dice(lungs.on(scan, widened=False), reference, scan) if reference.exists() else np.nan
            rows.append([entry.patient, entry.subset, overlap, measure_leakage_ml(scan, lungs), seconds])
            for reason in lungs.review:
                print(f"{entry.patient}: {reason}")
            for name, table in points.items():
                positions = table.loc[table.seriesuid == entry.seriesuid, list(tables.POSITION)]
                is_inside_by_table[f"{name} inside"] += lungs.contains(positions).tolist()

    columns = ["scan", "subset", "dice", "outside_ml", "lungs_s"]
    print(pd.DataFrame(rows, columns=columns).round(4).to_string(index=False, na_rep=""))
    for name, outcomes in is_inside_by_table.items():
        print(f"{name}: {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main()
