"""A synthetic chest phantom, for the demo and for tests."""

from collections.abc import Iterator

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import ndimage

from keras_nodules.errors import UsageError

_GAS, _LUNG, _FAT, _TISSUE, _BONE = -1000, -860, -90, 40, 500
_NOISE_HU = 15

# Left-side anatomy as (x, y, z) from the image centre, in units of half the image size.
_LUNG_CENTRE, _LUNG_RADII = np.array([0.42, 0.0, -0.05]), np.array([0.33, 0.62, 0.82])
_HILUM = np.array([0.02, 0.0, 0.05])  # Outside the lung: a vessel that ended inside it would look like a nodule.
_HILAR_BIFURCATIONS = 2  # without a trunk, which would protrude from the pleura like a nodule
_CARINA, _BRONCHUS = np.array([0.0, 0.0, 0.3]), np.array([0.16, 0.0, 0.15])
_NODULES = [(-0.48, -0.2, 0.25, 18.0), (0.46, 0.28, -0.3, 12.0), (-0.44, 0.25, -0.4, 8.0)]


def phantom(
    seed: int = 0, *, size_mm: tuple[int, int, int] = (260, 190, 200), nodules: ArrayLike | None = None
) -> tuple[sitk.Image, np.ndarray]:
    """Generates a chest with two lungs, airways, branching vessels, noise and solid nodules, as int16 HU at 1 mm.

    The image's centre is the world's origin. The lungs' centres are at x = +-0.21 of its width, near y = z = 0.

    Args:
        seed: Determines the vessels, the noise, and the small shifts of the default nodules.
        size_mm: (x, y, z). The anatomy is scaled to fit; (128, 96, 96) is enough for `lungs`, and quick.
        nodules: Rows of (x, y, z, diameter) in millimetres. By default there are three, of 18, 12 and 8 mm.

    Returns:
        The image, and its nodules as (n, 4) rows of x, y, z and diameter.

    Raises:
        UsageError: `size_mm` is not three sizes of at least 32.

    Example:
        >>> image, nodules = ct.phantom(seed=0)
        >>> scan = ct.read(image)
    """
    if len(size_mm) != 3 or min(size_mm) < 32:
        raise UsageError(f"size_mm must be three sizes of at least 32; received {size_mm}")
    rng = np.random.default_rng(seed)
    half_size = (np.array(size_mm) - 1) / 2
    if nodules is None:
        nodules = np.array(_NODULES)
        nodules[:, :3] = (nodules[:, :3] + rng.uniform(-0.04, 0.04, (len(nodules), 3))) * half_size
    nodules = np.array(nodules, np.float64).reshape(-1, 4)

    voxels = _draw_body(half_size)
    for side in ([1, 1, 1], [-1, 1, 1]):
        centre, radii, hilum = _LUNG_CENTRE * side * half_size, _LUNG_RADII * half_size, _HILUM * side * half_size
        box, points = _get_region(half_size, centre - radii, centre + radii)
        depth = 1 - np.sqrt(sum(((p - c) / r) ** 2 for p, c, r in zip(points, centre, radii, strict=True)))
        _draw_shape(voxels[box], depth * radii.min(), _LUNG)
        ends = rng.uniform(-1, 1, (int(radii.prod() / 400), 3))
        ends = centre + ends[np.linalg.norm(ends, axis=1) < 0.95] * radii
        for start, end, radius in _generate_vessel_tree(hilum, ends, hilar_bifurcations=_HILAR_BIFURCATIONS):
            _draw_capsule(voxels, half_size, start, end, radius, _TISSUE)
    airway = half_size[0] * 0.055
    _draw_capsule(voxels, half_size, _CARINA * half_size, np.array([0, 0, half_size[2]]), airway, _GAS)
    for side in ([1, 1, 1], [-1, 1, 1]):
        _draw_capsule(voxels, half_size, _CARINA * half_size, _BRONCHUS * side * half_size, airway * 0.6, _GAS)
    for nodule in nodules:
        _draw_capsule(voxels, half_size, nodule[:3], nodule[:3], nodule[3] / 2, _TISSUE)

    voxels += rng.standard_normal(voxels.shape, np.float32) * (2.5 * _NOISE_HU)  # smoothing removes most of it
    voxels = ndimage.gaussian_filter(voxels, 0.55, radius=1)
    image = sitk.GetImageFromArray(np.maximum(np.rint(voxels), -1024).astype(np.int16))
    image.SetOrigin((-half_size).tolist())
    return image, nodules


def _draw_body(half_size: np.ndarray) -> np.ndarray:
    """Returns a volume with fat, muscle and a spine, identical in every slice."""
    _, (x, y, z) = _get_region(half_size, -half_size, half_size)
    x, y = x[0] / half_size[0], y[0] / half_size[1]
    plane = np.full((y.size, x.size), _GAS, np.float32)
    radial_distance = (np.abs(x / 0.96) ** 2.6 + np.abs(y / 0.92) ** 2.6) ** (1 / 2.6)
    _draw_shape(plane, (1 - radial_distance) * half_size[1], _FAT)
    _draw_shape(plane, (0.93 - radial_distance) * half_size[1], _TISSUE)
    _draw_shape(plane, (0.1 - np.hypot(x, (y - 0.6) * half_size[1] / half_size[0])) * half_size[0], _BONE)
    return np.repeat(plane[None], z.size, axis=0)


def _generate_vessel_tree(
    start: np.ndarray, ends: np.ndarray, hilar_bifurcations: int
) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Yields (start, end, radius) segments sized by Murray's law. Each runs towards the centroid of its `ends`."""
    if not len(ends):
        return
    centroid = ends.mean(axis=0)
    bifurcation = centroid if len(ends) == 1 else start + 0.4 * (centroid - start) * (hilar_bifurcations < 1)
    yield start, bifurcation, 0.5 * len(ends) ** (1 / 3)
    if len(ends) > 1:
        order = np.argsort(ends[:, np.ptp(ends, axis=0).argmax()])
        for part in np.array_split(ends[order], 2):
            yield from _generate_vessel_tree(bifurcation, part, hilar_bifurcations - 1)


def _get_region(half_size: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[tuple[slice, ...], list[np.ndarray]]:
    """Returns the box around two corners, and its x, y and z coordinates as broadcastable arrays."""
    start, stop = np.clip([low + half_size - 1, high + half_size + 3], 0, 2 * half_size + 1).astype(int)
    coordinates = [(np.arange(start[axis], stop[axis]) - half_size[axis]).astype(np.float32) for axis in range(3)]
    return tuple(map(slice, start[::-1], stop[::-1])), list(np.ix_(*coordinates[::-1]))[::-1]


def _draw_capsule(
    voxels: np.ndarray, half_size: np.ndarray, start: np.ndarray, end: np.ndarray, radius: float, hu: int
) -> None:
    """Draws a cylinder with hemispherical ends, or a sphere if `start` equals `end`."""
    box, points = _get_region(half_size, np.minimum(start, end) - radius, np.maximum(start, end) + radius)
    axis = end - start
    offsets = [(p - s, a) for p, s, a in zip(points, start.tolist(), axis.tolist(), strict=True)]
    along = np.clip(sum(p * a for p, a in offsets) / max(float(axis @ axis), 1e-9), 0, 1)
    _draw_shape(voxels[box], radius - np.sqrt(sum((p - along * a) ** 2 for p, a in offsets)), hu)


def _draw_shape(voxels: np.ndarray, depth_mm: np.ndarray, hu: int) -> None:
    """Fills a shape given as a signed distance (positive inside), with partial volume at its surface."""
    voxels += np.clip(depth_mm + 0.5, 0, 1) * (hu - voxels)
