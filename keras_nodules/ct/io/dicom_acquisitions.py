"""Groups the slices of one series into acquisitions. Slabs of one acquisition are joined; acquisitions never are."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from keras_nodules.ct.io.dicom_headers import Frame

POSITION_TOLERANCE_MM = 0.01
MAX_LATERAL_OFFSET_MM = 0.5
MAX_GAP_RATIO = 1.5  # relative to the expected slice spacing

_PLANE_TOLERANCE_MM = 1e-3  # between the steps from pixel to pixel
_MAX_OVERLAP_MM = 30  # Slabs that overlap by more, or by over half of either, are separate acquisitions.
_MIN_RUN_LENGTH = 4  # Shuffled numbers give shorter runs.


@dataclasses.dataclass(frozen=True)
class _Slab:
    """Consecutively acquired slices, sorted by descending offset along the slice normal."""

    acquisition_index: int
    frames: list[Frame]
    offsets: np.ndarray


def compute_slice_offsets(frames: Sequence[Frame], plane: np.ndarray) -> np.ndarray:
    """Projects slice positions onto the slice normal.

    Args:
        frames: The slices.
        plane: The row and column steps that define the normal.

    Returns:
        The offset of each slice in millimetres.
    """
    normal = np.cross(plane[1], plane[0])
    return np.array([frame.position for frame in frames]) @ (normal / np.linalg.norm(normal))


def split_acquisitions(frames: Sequence[Frame], read_pixels: Callable[[Frame], np.ndarray]) -> list[list[Frame]]:
    """Splits the slices of one series into acquisitions.

    Args:
        frames: The slices, in any order.
        read_pixels: Decodes a slice. Called only to deduplicate slices with one position and acquisition number.

    Returns:
        The slices of each acquisition, sorted by ascending offset.
    """
    acquisitions = []
    for stack in _group_by_plane(frames):
        plane = stack[0].plane
        groups = [
            run
            for energy_group in _group_by_energy(stack)
            for group in _group_by_acquisition_number(energy_group)
            for run in _split_monotonic_runs(_deduplicate_frames(group, read_pixels))
        ]
        slabs = []
        for index, group in enumerate(groups):
            offsets = compute_slice_offsets(group, plane)
            order = np.argsort(-offsets)
            slabs.append(_Slab(index, [group[k] for k in order], offsets[order]))
        acquisitions += [_join_slabs(chain) for chain in _group_contiguous_slabs(slabs)]
    return acquisitions


def _group_by_plane(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Groups slices by size, spacing and orientation."""
    stacks: list[list[Frame]] = []
    for frame in frames:
        for stack in stacks:
            if (
                frame.pixels.shape == stack[0].pixels.shape
                and abs(frame.plane - stack[0].plane).max() < _PLANE_TOLERANCE_MM
            ):
                stack.append(frame)
                break
        else:
            stacks.append([frame])
    return stacks


def _group_by_energy(frames: list[Frame]) -> list[list[Frame]]:
    """Splits only if each energy has evenly spaced slices: a measured tube voltage varies within one acquisition."""
    groups = [[frame for frame in frames if frame.energy == energy] for energy in sorted({f.energy for f in frames})]
    offsets = (np.unique(compute_slice_offsets(group, group[0].plane).round(2)) for group in groups)
    return groups if all(map(_is_evenly_spaced, offsets)) else [frames]


def _is_evenly_spaced(offsets: np.ndarray) -> bool:
    """Returns whether `offsets` are at least `_MIN_RUN_LENGTH` consecutive slices without a gap."""
    steps = np.abs(np.diff(offsets))
    return len(offsets) >= _MIN_RUN_LENGTH and steps.max() <= MAX_GAP_RATIO * np.median(steps)


def _group_by_acquisition_number(frames: list[Frame]) -> list[list[Frame]]:
    groups = collections.defaultdict(list)
    for frame in frames:
        groups[frame.acquisition].append(frame)
    if 2 * sum(len(group) == 1 for group in groups.values()) > len(frames):  # The scanner numbers every slice.
        return [frames]
    return [groups[number] for number in sorted(groups)]


def _deduplicate_frames(frames: list[Frame], read_pixels: Callable[[Frame], np.ndarray]) -> list[Frame]:
    """Returns the slices sorted by position, without duplicates."""
    offsets = compute_slice_offsets(frames, frames[0].plane)
    order = np.argsort(offsets, kind="stable")
    unique: list[Frame] = []
    for indices in np.split(order, np.flatnonzero(np.diff(offsets[order]) >= POSITION_TOLERANCE_MM) + 1):
        colocated = [frames[k] for k in indices]
        unique += (
            {hashlib.sha256(read_pixels(frame).data).digest(): frame for frame in colocated}.values()
            if colocated[1:]
            else colocated
        )
    return unique


def _split_monotonic_runs(frames: list[Frame]) -> list[list[Frame]]:
    """Splits where the table reversed, only if times and instance numbers show it clearly: they are often wrong."""
    ordered = sorted(frames, key=lambda frame: (frame.acquisition, frame.acquisition_order))
    offsets = compute_slice_offsets(ordered, ordered[0].plane)
    starts = [0]
    for k in range(2, len(ordered)):
        if k - starts[-1] > 1 and (offsets[k] - offsets[k - 1]) * (offsets[k - 1] - offsets[k - 2]) <= 0:
            starts.append(k)
    if all(map(_is_evenly_spaced, np.split(offsets, starts[1:]))):
        return [ordered[start:stop] for start, stop in itertools.pairwise([*starts, len(ordered)])]
    return [frames]


def _group_contiguous_slabs(slabs: list[_Slab]) -> list[list[_Slab]]:
    """Appends each slab, from the top down, to the contiguous chain that is nearest in acquisition order."""
    chains: list[list[_Slab]] = []
    for slab in sorted(slabs, key=lambda slab: -slab.offsets[0]):
        if contiguous := [chain for chain in chains if _is_contiguous(chain[-1], slab)]:
            min(
                contiguous,
                key=lambda chain: (
                    len(chain[-1].frames) < 2,
                    abs(chain[-1].acquisition_index - slab.acquisition_index),
                ),
            ).append(slab)
        else:
            chains.append([slab])
    return sorted(chains, key=lambda chain: min(slab.acquisition_index for slab in chain))


def _is_contiguous(upper: _Slab, lower: _Slab) -> bool:
    length, overlap = np.ptp(upper.offsets), lower.offsets[0] - upper.offsets[-1]
    if overlap > min(_MAX_OVERLAP_MM, length / 2, np.ptp(lower.offsets) / 2) + POSITION_TOLERANCE_MM:
        return False
    if lower.offsets[-1] > upper.offsets[-1] - POSITION_TOLERANCE_MM:
        return False
    if length < POSITION_TOLERANCE_MM:
        return True
    top, bottom = upper.frames[0].position, upper.frames[-1].position
    return np.abs(bottom + (top - bottom) * overlap / length - lower.frames[0].position).max() <= MAX_LATERAL_OFFSET_MM


def _join_slabs(chain: list[_Slab]) -> list[Frame]:
    """Concatenates slabs, keeping the upper slab's slices where they overlap."""
    frames = list(chain[0].frames)
    for upper, lower in itertools.pairwise(chain):
        frames += itertools.compress(lower.frames, lower.offsets < upper.offsets[-1] - POSITION_TOLERANCE_MM)
    return frames[::-1]
