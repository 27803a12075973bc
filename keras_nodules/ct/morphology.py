"""Block averaging, and binary morphology with spherical structuring elements. Radii are in voxels.

At the radii that lungs need, SciPy's structuring elements and its distance transform take 10 to 100 times as long.
"""

import numpy as np
from scipy import ndimage

_MAX_SQUARED_DISTANCE = 10_000  # adding another squared radius does not overflow int16


def average_blocks(voxels: np.ndarray, size: int) -> np.ndarray:
    """Downsamples a volume by averaging cubic blocks.

    Args:
        voxels: A 3D array.
        size: The side length of a block. Incomplete blocks at the ends are included, so the whole array is covered.

    Returns:
        The float32 mean of each block.
    """
    padding = [(0, -length % size) for length in voxels.shape[1:]]
    means = []
    for start in range(0, len(voxels), size):
        plane = np.pad(voxels[start : start + size].mean(axis=0, dtype=np.float32), padding, mode="edge")
        rows = plane.reshape(-1, size, plane.shape[1]).sum(axis=1)
        means.append(sum(rows[:, offset::size] for offset in range(size)))
    return np.stack(means) / size**2


def compute_squared_distance(mask: np.ndarray, max_distance: float) -> np.ndarray:
    """Computes a truncated squared Euclidean distance transform.

    Args:
        mask: A 3D boolean array.
        max_distance: The distance up to which the result is exact. Beyond it, values only exceed its square.

    Returns:
        The int16 squared distance from each voxel to the nearest True voxel.
    """
    distance = np.where(mask, np.int16(0), np.int16(_MAX_SQUARED_DISTANCE))
    for _ in range(3):
        previous = np.ascontiguousarray(np.moveaxis(distance, 0, -1))  # three moves restore the axis order
        distance = previous.copy()
        for shift in range(1, int(max_distance) + 1):
            shifted = previous + np.int16(shift**2)
            np.minimum(distance[shift:], shifted[:-shift], out=distance[shift:])
            np.minimum(distance[:-shift], shifted[shift:], out=distance[:-shift])
    return distance


def dilate(mask: np.ndarray, radius: float) -> np.ndarray:
    """Dilates a mask with a sphere.

    Args:
        mask: A 3D boolean array.
        radius: The radius of the sphere.

    Returns:
        The dilated mask.
    """
    if radius != 1:
        return compute_squared_distance(mask, radius) <= radius**2
    dilated = mask.copy()  # fast path for the most common radius: 10 times faster
    for axis in range(3):
        target, source = np.moveaxis(dilated, axis, 0), np.moveaxis(mask, axis, 0)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return dilated


def erode(mask: np.ndarray, radius: float) -> np.ndarray:
    """Erodes a mask with a sphere. Voxels outside the array count as foreground.

    Args:
        mask: A 3D boolean array.
        radius: The radius of the sphere.

    Returns:
        The eroded mask.
    """
    return ~dilate(~mask, radius)


def close(mask: np.ndarray, radius: float) -> np.ndarray:
    """Applies a morphological closing with a sphere.

    Args:
        mask: A 3D boolean array.
        radius: The radius of the sphere.

    Returns:
        The closed mask.
    """
    margin, box, closed = int(radius) + 1, get_bounding_box(mask), np.zeros_like(mask)
    closed[box] = erode(dilate(np.pad(mask[box], margin), radius), radius)[(slice(margin, -margin),) * 3]
    return closed


def grow_regions(seeds: list[np.ndarray], allowed: np.ndarray, *, steps: int) -> list[np.ndarray]:
    """Grows several regions simultaneously, without overlap.

    Args:
        seeds: The initial mask of each region.
        allowed: The voxels that regions may grow into.
        steps: The number of one-voxel dilations.

    Returns:
        The mask of each region, in the order of `seeds`.
    """
    regions = [seed.copy() for seed in seeds]
    unassigned = allowed & ~np.logical_or.reduce(seeds)
    for _ in range(steps):
        for region in regions:
            added = dilate(region, 1) & unassigned
            region |= added
            unassigned ^= added
    return regions


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fills the background components that do not touch the array's border.

    Args:
        mask: A 3D boolean array.

    Returns:
        The filled mask.
    """
    labels, _ = ndimage.label(~np.pad(mask, 1))
    return labels[1:-1, 1:-1, 1:-1] != labels[0, 0, 0]


def get_bounding_box(mask: np.ndarray, *, margin: int = 0) -> tuple[slice, ...]:
    """Computes the bounding box of a mask.

    Args:
        mask: A 3D boolean array.
        margin: The number of voxels to add on every side.

    Returns:
        One slice per axis; empty slices for an empty mask.
    """
    occupied = [np.flatnonzero(mask.any(axis=other_axes)).tolist() for other_axes in ((1, 2), (0, 2), (0, 1))]
    return tuple(
        slice(max(indices[0] - margin, 0), indices[-1] + 1 + margin) if indices else slice(0, 0) for indices in occupied
    )


def compute_equivalent_diameter(volume: float) -> float:
    """Returns the diameter of a sphere of `volume`, in the corresponding unit of length."""
    return float(np.cbrt(6 / np.pi * volume))
