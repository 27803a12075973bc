"""Resamples a region to a patch, with random changes of geometry and image quality."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_nodules import ct
from keras_nodules.data.regions import Region, crop_region
from keras_nodules.zoo.recipes import Augmentation

_NOISE_BUFFER_SIZE = 2**19
NO_AUGMENTATION = Augmentation(flip=False, swap=0, shift=0, warp=0, degrade=0)


class _StatelessRandom:
    """Random draws that depend only on a seed, so that parallel calls are reproducible."""

    def __init__(self, seed: tf.Tensor) -> None:
        self._draws = iter(tf.unstack(tf.random.stateless_uniform([40], seed)))

    def draw_uniform(self, low: float, high: float) -> tf.Tensor:
        return low + (high - low) * next(self._draws)

    def draw_vector(self, limit: float) -> tf.Tensor:
        return tf.stack([self.draw_uniform(-limit, limit) for _ in range(3)])

    def draw_bernoulli(self, probability: float) -> tf.Tensor:
        return next(self._draws) < probability

    def apply_randomly(
        self, probability: float, transform: Callable[[tf.Tensor], tf.Tensor], value: tf.Tensor
    ) -> tf.Tensor:
        if not probability:
            return value
        return tf.cond(self.draw_bernoulli(probability), lambda: transform(value), lambda: value)


def augment_patch(
    region: Region, seed: tf.Tensor, *, size: int, hu_step: int, config: Augmentation, with_valid_mask: bool = True
) -> Region:
    """Extracts a randomly augmented patch from a region.

    Args:
        region: The voxels and findings around a point.
        seed: A stateless random seed of shape (2,).
        size: The side of the patch, in voxels.
        hu_step: The step to which the region's values are quantized first.
        config: The probabilities and ranges of the transforms.
        with_valid_mask: Whether to compute `valid`.

    Returns:
        The `patch`; the mask of its `valid` voxels, which are neither padding nor unreviewed; and, where the region has
        them, its `mask`, and its `nodules` and `excluded` as rows of z, y, x, diameter in patch coordinates.
    """
    rng = _StatelessRandom(seed)
    # The last axis of `input_axes` is the axis of rotation.
    is_warped = rng.draw_bernoulli(config.warp)
    input_axes = tf.where(is_warped, tf.argsort(rng.draw_vector(1)), tf.range(3))
    output_axes = tf.where(
        rng.draw_bernoulli(config.swap), tf.argsort(rng.draw_vector(1)), tf.math.invert_permutation(input_axes)
    )
    angle = tf.where(is_warped, rng.draw_uniform(-config.rotation, config.rotation) * math.pi / 180, 0.0)
    spacing = tf.where(is_warped, config.scale ** rng.draw_uniform(-1, 1), 1.0)
    signs = tf.where(rng.draw_vector(float(config.flip)) < 0, -1.0, 1.0)
    cos, sin = tf.cos(angle), tf.sin(angle)
    rotation = tf.stack([[cos, -sin, 0.0], [sin, cos, 0.0], [0.0, 0.0, 1.0]]) * signs
    # Most patches need only part of their region, and the cost of every later step is per voxel.
    extents = tf.reduce_sum(tf.abs(rotation), axis=1) * (spacing * size / 2) + (config.shift + 2)
    extents = tf.math.ceil(extents / 4) * 4  # Few distinct shapes, because oneDNN creates a matmul primitive for each.
    region = crop_region(region, tf.gather(extents, tf.math.invert_permutation(input_axes)))
    if config.cut:
        z_extent = tf.where(rng.draw_bernoulli(config.cut), rng.draw_uniform(1, 16), 1e4)
        truncated, unbounded = [z_extent, 1e4, 1e4], [1e4] * 3
        region = crop_region(region, tf.where(rng.draw_bernoulli(0.5), [truncated, unbounded], [unbounded, truncated]))

    # In units of `hu_step` above air, so that zero is padding.
    voxels = tf.round(tf.cast(region["voxels"] - ct.AIR, tf.float32) * (1 / hu_step))
    voxels = _simulate_acquisition(voxels, rng, config, hu_step)

    half_size = (size - 1) / 2
    point = tf.gather(region["centre"], input_axes)
    # Aligned to the voxel grid as in `ct.patches`, so that an unwarped patch is an exact copy.
    centre = tf.floor(point + rng.draw_vector(config.shift) - half_size + 0.5) + half_size

    offsets = (tf.range(size, dtype=tf.float32) - half_size) * spacing
    row_offsets, column_offsets = tf.repeat(offsets, size), tf.tile(offsets, [size])
    plane_indices = [
        centre[axis] + row_offsets * rotation[axis, 0] + column_offsets * rotation[axis, 1] for axis in (0, 1)
    ]
    line_indices = centre[2] + offsets * rotation[2, 2]
    patch, *inside_masks = _resample_volume(
        _transpose_volume(voxels, input_axes), plane_indices, line_indices, hu_step, interpolate=is_warped
    )
    plane_mask, line_mask = (tf.transpose(inside_mask, output_axes) for inside_mask in inside_masks)
    volumes = {"patch": _transpose_volume(patch, output_axes) + ct.AIR}
    if with_valid_mask:
        volumes["valid"] = plane_mask & line_mask
    if "mask" in region:
        mask = tf.transpose(tf.cast(region["mask"] > 0, tf.float32), input_axes)
        mask = _resample_volume(mask, plane_indices, line_indices, 1, interpolate=is_warped)[0]
        volumes["mask"] = tf.transpose(mask, output_axes)
    sample = {name: tf.reshape(volume, [size, size, size, 1]) for name, volume in volumes.items()}
    for name in filter(region.__contains__, ("nodules", "excluded", "reviewed")):
        positions = tf.gather(region[name][:, :3], input_axes, axis=1) + point - centre
        positions = positions @ rotation / spacing + half_size
        sample[name] = tf.concat([tf.gather(positions, output_axes, axis=1), region[name][:, 3:] / spacing], axis=1)
    if (reviewed_regions := sample.pop("reviewed", None)) is not None and with_valid_mask:
        sample["valid"] &= _build_sphere_mask(reviewed_regions, size)
    return sample


def _simulate_acquisition(voxels: tf.Tensor, rng: _StatelessRandom, config: Augmentation, hu_step: int) -> tf.Tensor:
    """Varies inspiration, contrast, slice thickness, kernel and dose. Values are in units of `hu_step` above air."""
    if config.haze:
        lung_shift = rng.draw_uniform(-config.haze / 2, config.haze)
        voxels = voxels * (1 + lung_shift / ct.AIR) + lung_shift / hu_step
    if config.contrast:
        gain, lung, tissue = rng.draw_uniform(0, config.contrast), 150 / hu_step, 1050 / hu_step
        voxels = rng.apply_randomly(
            config.degrade, lambda value: value + (tf.clip_by_value(value, lung, tissue) - lung) * (gain / 900), voxels
        )
    thickness, phase = rng.draw_uniform(1.5, config.slice_mm), rng.draw_uniform(0, 1)
    voxels = rng.apply_randomly(config.degrade, lambda value: _simulate_thick_slices(value, thickness, phase), voxels)
    if config.sharpen:
        amount = rng.draw_uniform(0, config.sharpen)
        voxels = rng.apply_randomly(config.degrade, lambda value: _sharpen_slices(value, amount), voxels)
    sigma, offset = rng.draw_uniform(0, config.noise / hu_step), rng.draw_uniform(0, 1)
    voxels = rng.apply_randomly(
        config.degrade, lambda value: value + sigma * _sample_noise(tf.shape(value), offset), voxels
    )
    if config.low_dose:
        slice_sigma = rng.draw_uniform(0, config.low_dose / hu_step)
        slice_spacing, slice_offset = rng.draw_uniform(1, config.slice_mm), rng.draw_uniform(0, 1)

        def add_slice_noise(value: tf.Tensor) -> tf.Tensor:
            return value + slice_sigma * _sample_slice_noise(tf.shape(value), slice_offset, slice_spacing, phase)

        voxels = rng.apply_randomly(config.degrade, add_slice_noise, voxels)
    return voxels


def _transpose_volume(volume: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    """Transposes as integers to bypass oneDNN, whose set-up takes longer than so small an operation."""
    return tf.bitcast(tf.transpose(tf.bitcast(volume, tf.int32), axes), tf.float32)


def _build_sphere_mask(spheres: tf.Tensor, size: int) -> tf.Tensor:
    """Returns which voxels of a patch are inside any of `spheres`, rows of z, y, x, diameter."""
    spheres = tf.boolean_mask(spheres, spheres[:, 3] > 0)
    z, y, x = tf.unstack((tf.range(size, dtype=tf.float32) - spheres[:, :3, None]) ** 2, axis=1)
    squared_radii = (spheres[:, 3:] / 2) ** 2 - z  # Of the cross-section in each slice.
    is_inside = x[:, None, None, :] < (squared_radii[:, :, None] - y[:, None, :])[..., None]
    return tf.reduce_any(is_inside, axis=0)[..., None]


def _resample_volume(
    volume: tf.Tensor, plane_indices: list[tf.Tensor], line_indices: tf.Tensor, gain: float, *, interpolate: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Samples trilinearly at n x n indices on the first two axes and n on the last, and returns both in-bounds masks.

    Treating the last axis separately allows gathering whole rows, which is several times faster than single voxels.
    The indices are flat vectors, because TensorFlow is slow to broadcast along a short axis.
    """
    shape, size = tf.shape(volume), line_indices.shape[0]
    max_indices = tf.cast(shape, tf.float32) - 1
    requested = [*plane_indices, line_indices]
    clipped = [tf.clip_by_value(indices, 0.0, max_indices[axis]) for axis, indices in enumerate(requested)]
    is_inside = [tf.abs(indices - nearest) <= 0.5 for indices, nearest in zip(requested, clipped, strict=True)]
    plane_mask, line_mask = is_inside[0] & is_inside[1], is_inside[2]
    line_weights = _compute_linear_weights(tf.range(max_indices[2] + 1)[:, None] - clipped[2])
    rows = tf.reshape(volume, [-1, shape[2]]) @ tf.where(line_mask, gain * line_weights, 0.0)

    def gather_corner(*offsets: int) -> tf.Tensor:
        weights, flat_indices = tf.cast(plane_mask, tf.float32), 0
        for axis, offset in enumerate(offsets):
            indices = tf.floor(clipped[axis]) + offset
            weights *= _compute_linear_weights(clipped[axis] - indices)
            flat_indices = flat_indices * shape[axis] + tf.cast(tf.minimum(indices, max_indices[axis]), tf.int32)
        return tf.gather(rows, flat_indices) * weights[:, None]

    def interpolate_corners() -> tf.Tensor:
        return tf.add_n([gather_corner(first, second) for first in (0, 1) for second in (0, 1)])

    patch = tf.cond(interpolate, interpolate_corners, lambda: gather_corner(0, 0))
    return tf.reshape(patch, [size] * 3), tf.reshape(plane_mask, [size, size, 1]), line_mask[None, None]


def _sample_noise(shape: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Returns unit Gaussian noise from a fixed buffer, because generating it would dominate the cost of a patch."""
    buffer = tf.constant(np.random.default_rng(0).standard_normal(_NOISE_BUFFER_SIZE, np.float32))
    count, start = tf.reduce_prod(shape), tf.cast(offset * _NOISE_BUFFER_SIZE / 2, tf.int32)
    tiled_buffer = tf.tile(buffer, [(start + count) // _NOISE_BUFFER_SIZE + 1])
    return tf.reshape(tiled_buffer[start : start + count], shape)


def _sample_slice_noise(shape: tf.Tensor, offset: tf.Tensor, slice_spacing: tf.Tensor, phase: tf.Tensor) -> tf.Tensor:
    """Returns unit noise on slices `slice_spacing` mm apart, interpolated to 1 mm."""
    slice_indices = tf.cast(tf.range(shape[0] + 1), tf.float32)
    matrix = _compute_linear_weights(slice_indices[:-1, None] / slice_spacing + phase - slice_indices)
    return tf.reshape(matrix @ _sample_noise([shape[0] + 1, shape[1] * shape[2]], offset), shape)


def _sharpen_slices(volume: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Applies an unsharp mask along y and x."""
    padded = tf.pad(volume, [[0, 0], [1, 1], [1, 1]], "SYMMETRIC")
    neighbours = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
    return volume + amount * (4 * volume - neighbours)


def _simulate_thick_slices(volume: tf.Tensor, thickness: tf.Tensor, phase: tf.Tensor) -> tf.Tensor:
    """Averages slabs along z and interpolates back to 1 mm, as when a thick-slice scan is resampled."""
    depth = tf.shape(volume)[0]
    slice_indices = tf.cast(tf.range(depth), tf.float32)
    distance = tf.abs(slice_indices[:, None] - (slice_indices - phase) * thickness)
    slab_weights = tf.clip_by_value((thickness + 1) / 2 - distance, 0, 1)
    matrix = _compute_linear_weights(distance / thickness) @ tf.transpose(slab_weights)
    matrix /= tf.reduce_sum(matrix, axis=1, keepdims=True)
    return tf.reshape(matrix @ tf.reshape(volume, [depth, -1]), tf.shape(volume))


def _compute_linear_weights(distance: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(1 - tf.abs(distance))
