"""DICOM RT Structure Sets (PS3.3 C.8.8.5 and C.8.8.6): named ROIs of planar contours in LPS millimetres."""

import collections
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pydicom

from keras_nodules import ct
from keras_nodules.errors import InputError
from keras_nodules.importers import cases, dicom_objects
from keras_nodules.importers.cases import CaseReader
from keras_nodules.importers.segments import DEFAULT_LABELS, Segment

_CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


def list_cases(inputs: Sequence[Path], *, labels: Sequence[str] = DEFAULT_LABELS) -> Iterator[CaseReader]:
    """Returns a reader for each series of `inputs` that has a structure set. `labels` selects ROIs by name."""
    return dicom_objects.list_cases(inputs, [pydicom.uid.RTStructureSetStorage], _list_rois, labels)


def _list_rois(path: Path) -> dicom_objects.SegmentLoaders:
    dataset = pydicom.dcmread(path, force=True)
    contours = {item.ReferencedROINumber: item.get("ContourSequence", []) for item in dataset.ROIContourSequence}
    names = {roi.ROINumber: str(roi.get("ROIName") or roi.ROINumber) for roi in dataset.StructureSetROISequence}
    return [
        ([name], functools.partial(_rasterize_roi, path, name, contours.get(number, [])))
        for number, name in names.items()
    ]


def _rasterize_roi(path: Path, name: str, contours: Sequence[pydicom.Dataset], layout: ct.Layout) -> Segment:
    """Selects the voxels whose centres are inside an odd number of one plane's contours, so holes stay empty."""
    from matplotlib.path import Path as Polygon

    masks_by_plane: dict[tuple[int, float], np.ndarray] = collections.defaultdict(
        lambda: np.zeros(layout.shape[1:], bool)
    )
    for contour in contours:
        if contour.ContourGeometricType not in _CLOSED_TYPES:
            continue
        points = np.reshape(np.array(contour.ContourData, float), (-1, 3))
        slice_indices, vertices = layout.locate(points)
        if np.ptp(slice_indices) or not cases.compute_inside_mask(layout, points.mean(axis=0)).all():
            raise InputError(path, f"a contour of {name} does not lie in a slice of the referenced series")
        start, stop = np.clip([vertices.min(axis=0), vertices.max(axis=0) + 1], 0, layout.shape[1:]).astype(int)
        pixels = np.argwhere(np.ones(stop - start, bool)) + start
        level = (points[0] - layout.origin) @ np.linalg.inv(layout.steps)[:, 0]
        masks_by_plane[slice_indices[0], round(level, 1)][*pixels.T] ^= Polygon(vertices).contains_points(pixels)
    indices = [np.insert(np.argwhere(mask), 0, k, axis=1) for (k, _), mask in masks_by_plane.items()]
    return Segment(name, np.concatenate([np.empty((0, 3), int), *indices]))
