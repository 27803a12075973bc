"""Makes the measurements of two scans comparable when their slices differ."""

import contextlib
import dataclasses

import numpy as np

from keras_nodules import clinical, ct
from keras_nodules.cad.findings import Finding
from keras_nodules.errors import InputError

_MIN_SLICE_RATIO = 1.3  # Slices that differ by a smaller factor give the same measurements.
_MAX_THIN_SLICE_MM = 1.5  # Resampling to 1 mm hides differences below this spacing.
_CONTEXT_MM = 32  # Around a finding: the measurement model's patch, and the lung that gives the background HU.


def is_thicker(scan: ct.Scan, other: ct.Scan) -> bool:
    """Returns whether the slices of `scan` are so much thicker than those of `other` that measurements differ."""
    return scan.slice_mm > max(_MAX_THIN_SLICE_MM, _MIN_SLICE_RATIO * other.slice_mm)


def describe_differences(prior_scan: ct.Scan, scan: ct.Scan) -> str:
    """Returns a sentence each if the slices and the reconstruction kernels of `prior_scan` and `scan` differ."""
    sentences = []
    if is_thicker(prior_scan, scan) or is_thicker(scan, prior_scan):
        # In a thin scan, `slice_mm` may be the pixel size.
        prior_mm, current_mm = (
            timepoint.slice_mm if timepoint.slice_mm > _MAX_THIN_SLICE_MM else timepoint.layout.spacing[0]
            for timepoint in (prior_scan, scan)
        )
        sentences.append(f"The slices differ ({prior_mm:.3g} mm, then {current_mm:.3g} mm).")
    prior_kernel, kernel = _read_kernel(prior_scan), _read_kernel(scan)
    if prior_kernel and kernel and prior_kernel != kernel:
        sentences.append(f"The kernels differ ({prior_kernel}, then {kernel}).")
    return " ".join(sentences)


def match_slices(scan: ct.Scan, finding: Finding, thick_scan: ct.Scan, displacement: np.ndarray) -> ct.Scan:
    """Simulates the thicker slices of another scan around a finding.

    Args:
        scan: The finding's scan.
        finding: The finding.
        thick_scan: The scan whose slices are simulated.
        displacement: The local displacement from `scan` to `thick_scan`, in mm.

    Returns:
        The region around `finding`, averaged over slices at the positions of those of `thick_scan` and resampled to
        1 mm. It is `scan` itself unless `is_thicker(thick_scan, scan)`.
    """
    if not is_thicker(thick_scan, scan):
        return scan
    centre, radius_mm = scan.grid.to_index(finding.position_mm)[0], finding.diameter_mm + _CONTEXT_MM
    start, stop = np.clip([centre - radius_mm, centre + radius_mm + 1], 0, scan.voxels.shape).astype(int)
    region = scan.crop(tuple(map(slice, start, stop)))
    layout, slice_mm = thick_scan.layout, thick_scan.slice_mm
    axis = 2 - int(np.abs(layout.steps[layout.spacing.argmax()]).argmax())
    indices = np.arange(region.voxels.shape[axis])
    first_centre = region.grid.to_index(layout.origin - displacement)[0, axis] % slice_mm
    centres = np.arange(first_centre - slice_mm, len(indices) + slice_mm, slice_mm)
    distances = np.abs(np.clip(centres, 0, indices[-1])[:, None] - indices)
    averaging = np.clip((slice_mm + 1) / 2 - distances, 0, 1)
    interpolation = np.clip(1 - np.abs(indices[:, None] - centres) / slice_mm, 0, 1)
    weights = interpolation @ (averaging / averaging.sum(axis=1, keepdims=True))
    voxels = np.moveaxis(np.tensordot(weights, region.voxels, (1, axis)), 0, axis)
    return dataclasses.replace(region, voxels=np.rint(voxels).astype(np.int16), slice_mm=slice_mm)


def adjust_nodule(nodule: clinical.Nodule, source: clinical.Nodule, target: clinical.Nodule) -> clinical.Nodule:
    """Converts measurements from one slice spacing to another.

    Args:
        nodule: The measurements at the first spacing.
        source: The same nodule at the first spacing, on any date.
        target: `source` at the second spacing.

    Returns:
        `nodule`, changed by the differences between `source` and `target`.
    """
    offset_mm = target.size_mm - source.size_mm
    size_mm = clinical.round_to_tenth(max(nodule.size_mm + offset_mm, 1))
    solid_mm = nodule.solid_mm + target.solid_mm - source.solid_mm
    return clinical.Nodule(
        size_mm,
        tuple(dict.fromkeys([*nodule.types, *(name for name in target.types if name not in source.types)])),
        clinical.round_to_tenth(min(max(solid_mm, 0), size_mm)),
        nodule.long_mm and clinical.round_to_tenth(max(nodule.long_mm + offset_mm, size_mm)),
        round(nodule.get_volume() * target.get_volume() / source.get_volume(), 2),
    )


def _read_kernel(scan: ct.Scan) -> str:
    """Returns the ConvolutionKernel, which an enhanced file nests, or "" if it is missing or the files are gone."""
    with contextlib.suppress(InputError):
        for element in scan.source.read_dicom_header().iterall() if scan.source else ():
            if element.keyword == "ConvolutionKernel" and element.value:
                return " ".join(np.atleast_1d(element.value))
    return ""
