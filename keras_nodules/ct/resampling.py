"""Trilinear resampling from slices as stored to a grid along the LPS axes."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import SimpleITK as sitk

from keras_nodules.ct.scan import Grid
from keras_nodules.ct.source import Layout, Stack

# Header values are rounded, so positions within this distance are treated as equal.
_TOLERANCE_MM = 0.02
_MAX_BLOCK_RATIO = 0.75  # of the target spacing; a larger block would blur more than an ordinary scanner's pixel


def compute_covering_grid(layout: Layout, spacing: float = 1.0) -> tuple[Grid, tuple[int, ...]]:
    """Computes the LPS-aligned grid that covers a stored volume.

    Args:
        layout: The stored geometry.
        spacing: The voxel size in millimetres.

    Returns:
        The grid and its (z, y, x) shape. The origin is the minimum corner, so it is independent of storage order.
    """
    low, high = layout.get_bounds()
    return Grid(tuple(low), spacing), tuple(
        int((extent + _TOLERANCE_MM) / spacing) + 1 for extent in (high - low)[::-1]
    )


def resample(stack: Stack, grid: Grid, shape: tuple[int, ...], *, outside: int) -> np.ndarray:
    """Resamples stored slices to a grid with trilinear interpolation, after averaging voxels that are much finer.

    Args:
        stack: The stored slices, which must be float32.
        grid: The target grid.
        shape: The (z, y, x) shape of the result.
        outside: The fill value outside the stored volume.

    Returns:
        The values, rounded to int16.
    """
    stack = _average_fine_voxels(stack, _MAX_BLOCK_RATIO * grid.spacing)
    layout = stack.layout
    edges = np.abs(layout.steps) * (np.array(layout.shape) - 1)[:, None]
    world_axes = edges.argmax(axis=1)
    if len(set(world_axes)) == 3 and (edges.sum(axis=1) - edges.max(axis=1)).max() < _TOLERANCE_MM:
        return _resample_axis_aligned(stack, world_axes, grid, shape, outside)
    return _resample_oblique(stack, grid, shape, outside)


def _average_fine_voxels(stack: Stack, max_block_mm: float) -> Stack:
    """Averages blocks of up to `max_block_mm`. Interpolation alone would skip most fine voxels and keep their noise."""
    layout = stack.layout
    factors = np.clip(max_block_mm / layout.max_steps_mm, 1, np.array(layout.shape) // 2 + 0.5).astype(int).clip(1)
    if (factors == 1).all():
        return stack
    # The stored indices of each block along each axis. An incomplete block repeats its last index.
    slices, rows, columns = (
        np.minimum(np.arange(0, size, factor)[:, None] + np.arange(factor), size - 1)
        for size, factor in zip(layout.shape, factors, strict=True)
    )

    def read_averaged_slice(k: int) -> np.ndarray:
        plane = functools.reduce(np.add, map(stack.read_slice, slices[k].tolist()))
        return plane.take(rows.T, 0).sum(axis=0).take(columns.T, 1).sum(axis=1) / np.float32(factors.prod())

    binned = Layout(
        (layout.shape[0], len(rows), len(columns)),
        layout.origin + (factors[1:] - 1) / 2 @ layout.steps[1:],
        layout.steps * np.array([1, *factors[1:]])[:, None],
        layout.levels,
    )
    return Stack(binned.replace_levels(layout.levels[slices].mean(axis=1)), read_averaged_slice)


def _compute_interpolation_weights(stored_mm: np.ndarray, target_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stored index at or before each of `target_mm`, and the weight of the next index."""
    index = np.interp(target_mm, stored_mm, np.arange(len(stored_mm)))
    nearest = np.rint(index).astype(int)
    if np.abs(stored_mm[nearest] - target_mm).max() < _TOLERANCE_MM:
        index = nearest
    return index.astype(int), (index % 1).astype(np.float32)


def _blend(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    result = second - first
    result *= weight
    result += first
    return result


def _interpolate_slices(
    read_slice: Callable[[int], np.ndarray], lower_indices: np.ndarray, weights: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields interpolated slices, reading each stored slice once."""
    read_slice = functools.lru_cache(maxsize=2)(read_slice)
    for k, weight in zip(lower_indices.tolist(), weights, strict=True):
        yield _blend(read_slice(k), read_slice(k + 1), weight) if weight else read_slice(k)


def _resample_axis_aligned(
    stack: Stack, world_axes: np.ndarray, grid: Grid, shape: tuple[int, ...], outside: int
) -> np.ndarray:
    """Interpolates separably, one slice at a time: several times faster than ITK, with little memory."""
    layout = stack.layout
    voxels = np.full(shape, outside, np.int16)
    target = voxels.transpose(2 - world_axes)  # a view in storage order
    taps = []
    for axis, world_axis in enumerate(world_axes):
        step = layout.steps[axis, world_axis]
        stored_mm = (np.arange(layout.shape[axis]) if axis else layout.levels) * abs(step)
        target_mm = (
            grid.origin[world_axis] + np.arange(target.shape[axis]) * grid.spacing - layout.origin[world_axis]
        ) * np.sign(step)
        covered = np.flatnonzero(np.abs(target_mm - stored_mm[-1] / 2) <= (stored_mm[-1] + abs(step)) / 2)
        if not len(covered):
            return voxels
        covered_box = (slice(None),) * axis + (slice(covered[0], covered[-1] + 1),)
        target = target[covered_box][(slice(None),) * axis + (slice(None, None, int(np.sign(step))),)]
        taps.append(_compute_interpolation_weights(stored_mm, np.sort(target_mm[covered])))

    def read_resized_slice(k: int) -> np.ndarray:
        plane = stack.read_slice(k)
        for axis, (lower_indices, weights) in enumerate(taps[1:]):
            first = plane.take(lower_indices, axis)
            if weights.any():
                first = _blend(
                    first, plane.take(lower_indices + 1, axis, mode="clip"), np.expand_dims(weights, 1 - axis)
                )
            plane = first
        return plane

    for output_slice, plane in zip(target, _interpolate_slices(read_resized_slice, *taps[0]), strict=True):
        output_slice[:] = np.rint(plane)
    return voxels


def _resample_oblique(stack: Stack, grid: Grid, shape: tuple[int, ...], outside: int) -> np.ndarray:
    layout = stack.layout
    # ITK needs uniform slice spacing, so variable spacing is first interpolated to that of the thin part.
    count = round(layout.levels[-1] / max(np.quantile(np.diff(layout.levels), 0.1), 0.25)) + 1
    stored_mm = layout.levels * layout.spacing[0]
    target_mm, step = np.linspace(0, stored_mm[-1], count, retstep=True)
    uniform_taps = _compute_interpolation_weights(stored_mm, target_mm)
    # Filled through a paste, not from an array, so that the stored voxels are in memory once.
    image = sitk.Image((layout.shape[2], layout.shape[1], count), sitk.sitkInt16)
    for k, plane in enumerate(_interpolate_slices(stack.read_slice, *uniform_taps)):
        image[:, :, k] = sitk.GetImageFromArray(np.rint(plane).astype(np.int16))
    image.SetOrigin(layout.origin.tolist())
    image.SetSpacing([*layout.spacing[:0:-1].tolist(), float(step)])
    image.SetDirection((layout.steps / layout.spacing[:, None])[::-1].T.ravel().round(12).tolist())
    resampler = sitk.ResampleImageFilter()  # trilinear, and along the LPS axes, by default
    resampler.SetSize(shape[::-1])
    resampler.SetOutputOrigin(grid.origin)
    resampler.SetOutputSpacing([grid.spacing] * 3)
    resampler.SetDefaultPixelValue(outside)
    resampler.SetOutputPixelType(sitk.sitkFloat32)  # ITK would truncate to an integer type, not round
    resampled = resampler.Execute(image)
    return np.rint(sitk.GetArrayViewFromImage(resampled), out=np.empty(shape, np.int16), casting="unsafe")
