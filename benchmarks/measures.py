"""Compares the measurements with LIDC's readers, and with themselves on a simulated second scan.

    python benchmarks/measures.py DATA [--fit]

DATA holds lidc/ and luna16/. It reports the validation subsets. With --fit it evaluates a grid of logit thresholds on
the training subsets instead, and prints the best.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import SimpleITK as sitk
from scipy import ndimage
from timing import time_call

from keras_nodules import cad, ct, tables
from keras_nodules.cad import characterization, measurement

VALIDATION_SUBSETS = (1, 6)
SLICES_MM = (1.0, 1.5, 2.0, 2.5)
NOISE_HU = 50
LIMITS_MM = (6, 8, 15)
MIN_SOLID_TEXTURE = 3.67  # The readers' texture scale from 1 to 5, divided into thirds.
SIZE_ERROR_METRIC, VOLUME_RATIO_METRIC = "mean of the axes: median error", "solid: median volume over the readers'"

type Measurer = Callable[..., dict[str, Any]]
"""Measures one nodule from cached model outputs, with optional logit thresholds."""


def load_nodules(data_directory: Path) -> pd.DataFrame:
    """Returns the cubes with their nodule's ratings, and the readers' axes where they are known."""
    cubes = pd.read_csv(data_directory / "lidc/cubes.csv").merge(
        pd.read_csv(data_directory / "lidc/cubes_annotations.csv")
    )
    axes = pd.read_csv(data_directory / "luna16/nodule_axes.csv").rename(columns={"seriesuid": "source_seriesuid"})
    rounded = dict.fromkeys(tables.POSITION, 2)
    return cubes.round(rounded).merge(axes.round(rounded), how="left", on=["source_seriesuid", *tables.POSITION])


def simulate_rescan(scan: ct.Scan, slice_mm: float, rng: np.random.Generator) -> ct.Scan:
    """Returns `scan` shifted by up to half a voxel, averaged into slices at a random offset, and with added noise."""
    shift, offset_mm = rng.uniform(-0.5, 0.5, 3), rng.uniform(0, slice_mm)
    voxels = ndimage.shift(scan.voxels.astype(np.float32), shift, order=1, mode="nearest")
    source_z, target_z = np.arange(len(voxels)), np.arange(offset_mm, len(voxels) - 1, slice_mm)[:, None]
    overlaps = np.clip(
        np.minimum(target_z + slice_mm / 2, source_z + 0.5) - np.maximum(target_z - slice_mm / 2, source_z - 0.5),
        0,
        None,
    )
    voxels = np.tensordot(overlaps / overlaps.sum(axis=1, keepdims=True), voxels, 1)
    image = sitk.GetImageFromArray(voxels + rng.normal(0, NOISE_HU, voxels.shape))
    image.SetSpacing((1, 1, slice_mm))
    image.SetOrigin(scan.grid.to_world((offset_mm, 0, 0) - shift)[0].tolist())
    return ct.read(image)


@functools.cache
def load_measurement_model() -> cad.PatchModel:
    return cad.view("nodule_meter")


def build_measurer(scan: ct.Scan, position: np.ndarray) -> Measurer:
    outputs = load_measurement_model().predict(ct.patches(scan, position))
    return functools.partial(
        measurement.measure_nodule, scan, position, {name: rows[0] for name, rows in outputs.items()}
    )


def compute_agreement(
    table: pd.DataFrame, measurers: list[Measurer], thresholds: measurement.LogitThresholds
) -> dict[str, float]:
    predicted = pd.DataFrame([measure(thresholds) for measure in measurers], table.index)
    size, reader_size = ((source["long_mm"] + source["short_mm"]) / 2 for source in (predicted, table))
    has_axes, is_solid = reader_size.notna(), table["texture"] >= MIN_SOLID_TEXTURE
    errors = (size - reader_size)[has_axes]
    bands = np.digitize(size[has_axes], LIMITS_MM) - np.digitize(reader_size[has_axes], LIMITS_MM)
    volumes = predicted["volume_mm3"] / (table["diameter_mm"] ** 3 * np.pi / 6)
    return {
        "nodules with axes": len(errors),
        SIZE_ERROR_METRIC: errors.abs().median(),
        "  90th percentile": errors.abs().quantile(0.9),
        "  mean bias": errors.mean(),
        "  median bias": errors.median(),
        "  fraction below the readers' size band": np.mean(bands < 0),
        "  fraction above it": np.mean(bands > 0),
        **{f"{name}: median bias": (predicted[name] - table[name]).median() for name in ("long_mm", "short_mm")},
        "solid: median density": predicted["density_hu"][is_solid].median(),
        VOLUME_RATIO_METRIC: volumes[is_solid].median(),
    }


def compute_repeatability(table: pd.DataFrame) -> dict[str, float]:
    """Rescans each solid nodule from 6 mm at each thickness, with a position error of up to 1 mm on each axis."""
    rng, relative_changes = np.random.default_rng(0), []
    for scan, position in table.query("diameter_mm >= 6 and texture >= @MIN_SOLID_TEXTURE")[
        ["scan", "position"]
    ].to_numpy():
        rescan_measurers = [
            build_measurer(simulate_rescan(scan, mm, rng), position + rng.uniform(-1, 1, 3)) for mm in SLICES_MM
        ]
        baseline_volume, *rescan_volumes = (
            measure()["volume_mm3"] for measure in [build_measurer(scan, position), *rescan_measurers]
        )
        relative_changes.append(np.divide(rescan_volumes, baseline_volume) - 1)
    is_repeatable = np.abs(relative_changes) <= 0.15
    by_slice = {f"  at {mm:g} mm": fraction for mm, fraction in zip(SLICES_MM, is_repeatable.mean(axis=0), strict=True)}
    return {"solid nodules from 6 mm": len(is_repeatable), "volume repeats within 15%": is_repeatable.mean()} | by_slice


def fit_thresholds(table: pd.DataFrame, measurers: list[Measurer]) -> measurement.LogitThresholds:
    """Returns the `contour_logit` that best matches the readers' sizes, then the `volume_logit` for their volumes."""

    def compute_metric(name: str, contour_logit: float, volume_logit: float) -> float:
        return compute_agreement(table, measurers, measurement.LogitThresholds(contour_logit, volume_logit))[name]

    contour_logit = min(
        (-0.4, -0.2, 0.0, 0.2), key=lambda contour_logit: compute_metric(SIZE_ERROR_METRIC, contour_logit, 0)
    )
    volume_logit = min(
        (-0.5, -1.0, -1.5, -2.0),
        key=lambda volume_logit: abs(compute_metric(VOLUME_RATIO_METRIC, contour_logit, volume_logit) - 1),
    )
    return measurement.LogitThresholds(contour_logit, volume_logit)


def time_characterization() -> float:
    """Returns the seconds that the default models take to characterize ten nodules of 5 to 23 mm."""
    positions = [(side * 55, 0, z) for side in (-1, 1) for z in range(-60, 61, 30)]
    image, nodules = ct.phantom(nodules=[(*position, 5 + 2 * index) for index, position in enumerate(positions)])
    scan, cascade = ct.read(image), cad.load()
    findings = [cad.Finding((x, y, z), diameter, 1.0) for x, y, z, diameter in nodules]
    models = {role: getattr(cascade, role) for role in ("reducer", "meter", "malignancy")}
    return time_call(
        functools.partial(characterization.characterize_findings, findings, scan, models, {}, ct.lungs(scan)), 5
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    table = load_nodules(options.data)
    table = table[table["subset"].isin(VALIDATION_SUBSETS) != options.fit]
    scans = [ct.read(options.data / "lidc" / path) for path in table["path"]]
    table = table.assign(scan=scans, position=list(table[tables.POSITION].to_numpy()))
    measurers = list(map(build_measurer, scans, table["position"]))
    if options.fit:
        print(fit_thresholds(table, measurers))
        return
    metrics = (
        compute_agreement(table, measurers, measurement.DEFAULT_THRESHOLDS)
        | compute_repeatability(table)
        | {"seconds for ten findings": time_characterization()}
    )
    for name, value in metrics.items():
        print(f"{name:<40}{value:8.3g}")


if __name__ == "__main__":
    main()
