"""DICOM Segmentation objects (PS3.3 C.8.20): binary, fractional or label map, on any regular grid."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pydicom

from keras_nodules import ct
from keras_nodules.errors import InputError
from keras_nodules.importers import cases, dicom_objects
from keras_nodules.importers.cases import CaseReader
from keras_nodules.importers.segments import DEFAULT_LABELS, Segment

if TYPE_CHECKING:
    from highdicom.seg import Segmentation

_SOP_CLASSES = (pydicom.uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")  # The second is for label maps.


def list_cases(inputs: Sequence[Path], *, labels: Sequence[str] = DEFAULT_LABELS) -> Iterator[CaseReader]:
    """Returns a reader for each series of `inputs` that has a SEG. `labels` selects segments by label or type."""
    return dicom_objects.list_cases(inputs, _SOP_CLASSES, _list_segments, labels)


def _list_segments(path: Path) -> dicom_objects.SegmentLoaders:
    from highdicom.seg import segread

    segmentation = segread(path)
    return [
        (
            [description.segment_label, description.segmented_property_type.meaning],
            functools.partial(_resample_segment, path, segmentation, description.segment_number),
        )
        for description in map(segmentation.get_segment_description, segmentation.segment_numbers)
    ]


def _resample_segment(path: Path, segmentation: Segmentation, number: int, layout: ct.Layout) -> Segment:
    """Gives each voxel of the scan the value of the nearest voxel of the segmentation."""
    name = segmentation.get_segment_description(number).segment_label
    volume = segmentation.get_volume(segment_numbers=[number])
    mask = volume.array[..., 0] >= 0.5
    if not len(foreground := np.argwhere(mask)):
        return Segment(name, foreground)
    if not cases.compute_inside_mask(layout, volume.map_indices_to_reference(foreground)).all():
        raise InputError(path, f"the segment {name} lies outside the referenced series")
    corners = np.array(list(itertools.product(*zip(foreground.min(0) - 1, foreground.max(0) + 1, strict=True))))
    scan_corners = np.column_stack(layout.locate(volume.map_indices_to_reference(corners)))
    start, stop = np.clip([scan_corners.min(axis=0), scan_corners.max(axis=0) + 1], 0, layout.shape).astype(int)
    indices = np.argwhere(np.ones(stop - start, bool)) + start
    nearest = np.floor(volume.map_reference_to_indices(layout.to_world(indices)) + 0.5).astype(int)
    is_covered = ((nearest >= 0) & (nearest < mask.shape)).all(axis=1)
    return Segment(name, indices[is_covered][mask[*nearest[is_covered].T]])
