"""Selects named segments, and converts their voxels to nodules and a label map."""

import dataclasses
import fnmatch
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import ndimage

from keras_nodules import ct, tables
from keras_nodules.ct.morphology import compute_equivalent_diameter
from keras_nodules.errors import InputError
from keras_nodules.importers.cases import MIN_NODULE_DIAMETER_MM, Case, Volume
from keras_nodules.tables.scan_inputs import ScanInput

# `gtv*` is anchored, because treatment plans name the healthy lung `Lungs-GTV`.
DEFAULT_LABELS = ("gtv*", "mass*", "finding*", "*nodule*", "*tumor*", "*tumour*", "*lesion*", "*cancer*", "*neoplasm*")


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """A named set of voxels.

    Attributes:
        name: The name of the ROI, segment or class.
        indices: The (n, 3) stored indices (k, j, i) of its voxels.
    """

    name: str
    indices: np.ndarray


def is_selected(names: Iterable[str], labels: Sequence[str]) -> bool:
    """Returns whether any of a segment's `names` equals, or matches as a glob, one of `labels`, ignoring case."""
    return any(
        name == label or fnmatch.fnmatchcase(name, label)
        for name in map(str.casefold, names)
        for label in map(str.casefold, labels)
    )


def build_selection_error(path: object, names: Collection[str], labels: Sequence[str]) -> InputError:
    """Returns the error for the file `path`, in which none of the segment `names` matches `labels`."""
    return InputError(path, f"no label matches --labels={','.join(labels)}; it has {', '.join(names) or 'none'}")


def build_case(scan: ScanInput, layout: ct.Layout, segments: Iterable[Segment]) -> Case:
    """Converts each connected component of each segment to a nodule.

    Components of different segments whose centres hit each other, such as two readers' contours, become their union.

    Args:
        scan: The scan.
        layout: The geometry of the segments' indices.
        segments: The selected segments.

    Returns:
        The case, with each nodule's centroid, volume-equivalent diameter and `label`.
    """
    lesions: list[_Lesion] = []
    for segment in segments:
        earlier_spheres = [lesion.sphere for lesion in lesions]
        for voxels in _split_components(segment.indices, layout.shape):
            lesion = _Lesion(segment.name, voxels, layout)
            (index,) = tables.match_hits(lesion.sphere[:3], earlier_spheres)
            if index >= 0 and tables.match_hits(earlier_spheres[index][:3], lesion.sphere) >= 0:
                lesions[index] = _Lesion(lesions[index].name, np.union1d(lesions[index].voxels, voxels), layout)
            else:
                lesions.append(lesion)
    nodules = [lesion for lesion in lesions if lesion.sphere[3] >= MIN_NODULE_DIAMETER_MM]
    label_map = np.zeros(layout.shape, np.uint16)
    for label, nodule in enumerate(nodules, 1):
        label_map.flat[nodule.voxels] = label
    spheres = pd.DataFrame([lesion.sphere for lesion in lesions], columns=tables.SPHERE, dtype=float)
    is_nodule = spheres["diameter_mm"] >= MIN_NODULE_DIAMETER_MM
    annotations = spheres[is_nodule].assign(label=[nodule.name for nodule in nodules])
    return Case(scan, annotations, spheres[~is_nodule], mask=Volume(label_map, layout))


@dataclasses.dataclass(frozen=True, eq=False)
class _Lesion:
    name: str
    voxels: np.ndarray  # Flat indices.
    layout: ct.Layout

    @functools.cached_property
    def sphere(self) -> np.ndarray:
        """The centroid and the volume-equivalent diameter. Slices may be unevenly spaced."""
        indices = np.column_stack(np.unravel_index(self.voxels, self.layout.shape))
        volumes = np.gradient(self.layout.levels)[indices[:, 0]] * abs(np.linalg.det(self.layout.steps))
        centroid = np.average(self.layout.to_world(indices), axis=0, weights=volumes)
        return np.append(centroid, compute_equivalent_diameter(volumes.sum()))


def _split_components(indices: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yields the flat indices of each 26-connected component."""
    if not len(indices):
        return
    corner = indices.min(axis=0)
    mask = np.zeros(np.ptp(indices, axis=0) + 1, bool)
    mask[*(indices - corner).T] = True
    components = ndimage.label(mask, np.ones((3, 3, 3)))[0]
    for component in ndimage.value_indices(components, ignore_value=0).values():
        yield np.ravel_multi_index(tuple(component + corner[:, None]), shape)
