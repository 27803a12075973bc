"""Resamples the findings' segmentation masks to the scan's native grid."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from keras_nodules import ct
from keras_nodules.cad.masks import Mask
from keras_nodules.ct.source import Layout

if TYPE_CHECKING:
    from keras_nodules.cad.findings import Finding

_PADDING_VOXELS = 3  # The margin around a mask into which smoothing can extend it.


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """The mask of a finding on the scan's native grid.

    Attributes:
        number: The finding's number, from 1.
        voxels: The (n, 3) voxel indices, as (k, j, i).
    """

    number: int
    voxels: np.ndarray


def build_segments(findings: Sequence[Finding], layout: Layout) -> list[Segment]:
    """Resamples the masks of findings to disjoint segments that preserve each finding's volume.

    Args:
        findings: The findings. Those without a mask are omitted.
        layout: The target grid.

    Returns:
        The segments, ordered by finding number.
    """
    masks = [(number, finding.mask, finding.volume_mm3) for number, finding in enumerate(findings, 1) if finding.mask]
    slice_gaps = np.gradient(layout.levels) if layout.shape[0] > 1 else np.ones(1)
    voxel_mm3_by_slice = slice_gaps * abs(np.linalg.det(layout.steps))
    segments, assigned_indices = [], np.empty(0, np.intp)
    # Smaller masks are assigned first, so that a large neighbour cannot take all their voxels.
    for number, mask, volume_mm3 in sorted(masks, key=lambda row: row[1].volume_mm3):
        voxels = _rank_voxels(mask, layout)
        voxels = voxels[~np.isin(np.ravel_multi_index(tuple(voxels.T), layout.shape), assigned_indices)]
        voxel_mm3 = voxel_mm3_by_slice[voxels[:, 0]]
        voxel_count = np.searchsorted(np.cumsum(voxel_mm3) - voxel_mm3 / 2, volume_mm3 or mask.volume_mm3)
        voxels = voxels[: max(1, voxel_count)]
        assigned_indices = np.append(assigned_indices, np.ravel_multi_index(tuple(voxels.T), layout.shape))
        segments.append(Segment(number, voxels))
    return sorted(segments, key=lambda segment: segment.number)


def _rank_voxels(mask: Mask, layout: Layout) -> np.ndarray:
    """Returns the indices of the `layout` voxels in and next to `mask`, by descending value of the smoothed mask."""
    padded = np.pad(mask.voxels, _PADDING_VOXELS).astype(np.float32)
    smoothed = ndimage.gaussian_filter(padded, 0.7, radius=_PADDING_VOXELS - 1)
    grid = mask.grid.shift_origin([-_PADDING_VOXELS] * 3)
    corners_mm = grid.to_world(list(itertools.product(*((0, size - 1) for size in smoothed.shape))))
    corners = np.column_stack(layout.locate(corners_mm))
    start = np.maximum(np.floor(corners.min(axis=0)).astype(int), 0)
    stop = np.minimum(np.ceil(corners.max(axis=0)).astype(int) + 1, layout.shape)
    voxels = np.argwhere(np.ones(np.maximum(stop - start, 0), bool)) + start
    values = ndimage.map_coordinates(smoothed, grid.to_index(layout.to_world(voxels)).T, order=1)
    return voxels[values > 0][np.argsort(-values[values > 0], kind="stable")]


def build_label_map(findings: Sequence[Finding], scan: ct.Scan) -> sitk.Image:
    """Returns an image on the native grid of `scan`, in which each voxel holds its finding's number, or 0."""
    layout = _select_image_layout(scan)
    labels = np.zeros(layout.shape, np.min_scalar_type(len(findings)))
    for segment in build_segments(findings, layout):
        labels[tuple(segment.voxels.T)] = segment.number
    image = sitk.GetImageFromArray(labels)
    image.SetOrigin(layout.origin.tolist())
    image.SetSpacing(layout.spacing[::-1].tolist())
    image.SetDirection((layout.steps / layout.spacing[:, None])[::-1].T.ravel().tolist())
    return image


def has_uniform_spacing(layout: Layout) -> bool:
    """Returns whether every slice of `layout` is within a tenth of the spacing of its position on a regular grid."""
    return np.allclose(layout.levels, np.arange(layout.shape[0]), rtol=0, atol=0.1)


def _select_image_layout(scan: ct.Scan) -> Layout:
    """Uses the 1 mm grid for non-uniform spacing, which NIfTI cannot store, and for gantry tilt, which ITK rejects."""
    layout = scan.layout
    directions = layout.steps / layout.spacing[:, None]
    is_orthogonal = np.allclose(directions @ directions.T, np.eye(3), rtol=0, atol=1e-4)
    return layout if has_uniform_spacing(layout) and is_orthogonal else ct.Scan(scan.voxels, scan.grid).layout
