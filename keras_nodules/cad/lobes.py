"""Assigns each finding to a lobe, from a mask that lungmask or TotalSegmentator wrote."""

import dataclasses
from pathlib import Path
from typing import cast

import numpy as np

from keras_nodules import ct
from keras_nodules.cad.findings import Finding, Findings
from keras_nodules.ct.io.reader import open_stack
from keras_nodules.errors import InputError
from keras_nodules.storage import PathLike

# In the label order of both programs.
_LOBES = (("left", "upper"), ("left", "lower"), ("right", "upper"), ("right", "middle"), ("right", "lower"))
_FIRST_LABELS = (1, 10, 13)  # In lungmask, TotalSegmentator 2 and TotalSegmentator 1.
_SAMPLING_STRIDE = 7  # over the voxels of the lung mask
_MAX_LOBE_DISTANCE_MM = 10  # Both programs exclude dense lesions from their lobes.
# The fraction of lobe samples that must lie in the lung that their label names. The smallest lobe has about 0.08.
_MIN_SIDE_AGREEMENT = 0.96


def named(findings: Findings, scan: ct.Scan, path: PathLike) -> Findings:
    """Assigns each finding to a lobe.

    Args:
        findings: The findings of `scan`.
        scan: The scan.
        path: A label map, or a directory with TotalSegmentator's file for each lobe.

    Returns:
        A copy of `findings` with each finding's `lobe` and that lobe's `side`. A finding that is more than 10 mm from
        every lobe is unchanged.

    Raises:
        InputError: `path` cannot be read, or is not a lobe mask of `scan`.
    """
    lungs = ct.lungs(scan)
    lung_positions = lungs.grid.to_world(np.argwhere(lungs.unwidened)[::_SAMPLING_STRIDE])
    spheres = [_build_sphere_offsets(finding) for finding in findings]
    position_groups = [lung_positions]
    position_groups += [np.add(sphere, finding.position_mm) for sphere, finding in zip(spheres, findings, strict=True)]
    all_labels = _sample_lobe_labels(Path(path), np.concatenate(position_groups))
    lung_labels, *finding_labels = np.split(all_labels, np.cumsum([*map(len, position_groups)])[:-1])
    # TotalSegmentator's labels 1 to 5 are abdominal organs, so the lobes are the label range with the most lung.
    first_label = max(_FIRST_LABELS, key=lambda label: np.count_nonzero(_to_lobe_indices(lung_labels, label) >= 0))
    lobe_indices = _to_lobe_indices(lung_labels, first_label)
    is_left = ct.Lungs(cast("np.ndarray", lungs.left), lungs.grid).contains(lung_positions[lobe_indices >= 0])
    if not len(is_left) or np.mean(is_left == (lobe_indices[lobe_indices >= 0] < 2)) < _MIN_SIDE_AGREEMENT:
        raise InputError(
            path,
            "the lobe mask does not label this scan's lobes as lungmask or TotalSegmentator do",
            "each lobe's label must lie in its own lung",
        )
    return findings.replace_findings(
        [
            _assign_lobe(finding, sphere, _to_lobe_indices(labels, first_label))
            for finding, sphere, labels in zip(findings, spheres, finding_labels, strict=True)
        ]
    )


def _to_lobe_indices(labels: np.ndarray, first_label: int) -> np.ndarray:
    """Returns indices into `_LOBES`, with -1 for other labels."""
    return np.where((labels >= first_label) & (labels < first_label + len(_LOBES)), labels - first_label, -1)


def _build_sphere_offsets(finding: Finding) -> np.ndarray:
    """Returns sample offsets from the finding's centre, up to `_MAX_LOBE_DISTANCE_MM` beyond its radius."""
    radius = finding.diameter_mm / 2 + _MAX_LOBE_DISTANCE_MM
    offsets = (np.argwhere(np.ones((21, 21, 21))) - 10) * (radius / 10)
    return offsets[np.linalg.norm(offsets, axis=1) <= radius]


def _assign_lobe(finding: Finding, offsets: np.ndarray, lobe_indices: np.ndarray) -> Finding:
    """Assigns the majority lobe inside the finding, or else that of the nearest labelled samples."""
    distances, lobe_indices = np.linalg.norm(offsets[lobe_indices >= 0], axis=1), lobe_indices[lobe_indices >= 0]
    if not len(lobe_indices):
        return finding
    is_near = distances <= max(finding.diameter_mm / 2, distances.min() + 1)
    side, lobe = _LOBES[np.bincount(lobe_indices[is_near]).argmax()]
    return dataclasses.replace(finding, side=side, lobe=lobe)


def _sample_lobe_labels(path: Path, positions_mm: np.ndarray) -> np.ndarray:
    """Returns the label at each position. The files of a directory get lungmask's labels."""
    lobe_paths = [path / f"lung_{lobe}_lobe_{side}.nii.gz" for side, lobe in _LOBES]
    if not any(lobe_path.exists() for lobe_path in lobe_paths):
        return _sample_label_map(path, positions_mm)
    labels = [(_sample_label_map(lobe_path, positions_mm) > 0) * label for label, lobe_path in enumerate(lobe_paths, 1)]
    return np.max(labels, axis=0)


def _sample_label_map(path: Path, positions_mm: np.ndarray) -> np.ndarray:
    """Returns the nearest voxel's label at each position, and 0 outside the image."""
    labels = np.zeros(len(positions_mm), int)
    try:
        with open_stack(path) as (stack, _):
            layout = stack.layout
            levels, *pixels = ((positions_mm - layout.origin) @ np.linalg.inv(layout.steps)).T
            indices = np.rint(np.column_stack([levels, *pixels])).astype(int)
            is_inside = ((indices >= 0) & (indices < layout.shape)).all(axis=1)
            indices[:, 0] = np.rint(np.interp(levels, layout.levels, np.arange(layout.shape[0])))
            for slice_index in np.unique(indices[is_inside, 0]):
                is_in_slice = is_inside & (indices[:, 0] == slice_index)
                _, rows, columns = indices[is_in_slice].T
                labels[is_in_slice] = np.nan_to_num(stack.read_slice(int(slice_index))[rows, columns])
    except InputError as error:
        raise InputError(path, f"the lobe mask cannot be used: {error.cause}", error.detail) from error
    return labels
