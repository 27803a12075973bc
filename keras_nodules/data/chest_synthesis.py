"""Synthetic disease and anatomy for `lesion_net`, pasted into labelled chest crops on the 3 mm grid."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from keras_nodules.ct.morphology import (
    compute_equivalent_diameter,
    compute_squared_distance,
    dilate,
    erode,
    get_bounding_box,
)
from keras_nodules.ct.scan import Box
from keras_nodules.zoo.recipes import LESION_CLASSES, LESION_GRID_MM

BACKGROUND, LUNG, LESION, OPACITY = range(len(LESION_CLASSES))
MIN_LESION_MM = 12  # Smaller ones are the nodule detector's, and carry no loss.
_DIAMETER_RANGE_MM = (15, 115)
_BONE_HU = 150
_AIRWAY_HU = -500


@dataclasses.dataclass(eq=False)
class ChestCrop:
    """A training sample, which this module's functions modify in place. Arrays are (z, y, x).

    Attributes:
        voxels: float32 HU.
        labels: An index into `LESION_CLASSES` for each voxel.
        weights: Each voxel's weight in the loss; 0 where the label is unknown.
        lungs: Boolean masks of the right and the left lung before any disease was added.
        center: The index of the centroid of both whole lungs, which may lie outside the crop.
    """

    voxels: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    lungs: Sequence[np.ndarray]
    center: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class NoduleShape:
    """A real nodule's signed distance field at 1 mm, positive inside, with its centroid and equivalent diameter."""

    distance_mm: np.ndarray
    center: np.ndarray
    diameter_mm: float


def compute_lesion_weight(diameter_mm: float) -> float:
    """Returns the loss weight of a lesion's voxels, which keeps the largest lesions from outweighing all others."""
    return float(np.clip((60 / diameter_mm) ** 1.5, 1, 6))


def build_interpolation_matrix(size: int, node_count: int) -> np.ndarray:
    """Returns the (size, node_count) weights of a smooth interpolation between evenly spaced nodes."""
    offsets = np.linspace(0, node_count - 1, size)[:, None] - np.arange(node_count)
    weights = np.exp(-(offsets**2) / 0.6)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def sample_smooth_noise(shape: Sequence[int], scale_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Returns a random field of about unit variance that varies over distances of `scale_mm`."""
    node_counts = [int(size * LESION_GRID_MM / scale_mm) + 2 for size in shape]
    field = 1.7 * rng.standard_normal(node_counts, np.float32)
    for size, node_count in zip(shape, node_counts, strict=True):
        field = np.tensordot(field, build_interpolation_matrix(size, node_count), (0, 1))
    return field


def add_lesion(crop: ChestCrop, shapes: Sequence[NoduleShape], rng: np.random.Generator) -> None:
    """Adds one solid lesion: free in a lung, on the pleura, or against the mediastinum or a hilum.

    Args:
        crop: The sample to modify. It stays unchanged if the drawn lung is not in it.
        shapes: Real nodules, of which a third of the lesions are enlargements.
        rng: The source of all randomness.
    """
    lung = crop.lungs[int(rng.integers(2))]
    diameter_mm = float(np.exp(rng.uniform(*np.log(_DIAMETER_RANGE_MM))))
    if (center := _sample_lesion_center(crop, lung, diameter_mm, rng)) is None:
        return
    box, offsets_mm = _get_surroundings(crop, center, 0.85 * diameter_mm + 15)
    voxels, lung = crop.voxels[box], lung[box]
    distance_mm = _sample_lesion_shape(offsets_mm, diameter_mm, shapes, rng)

    near_lung = dilate(lung, 1)
    fraction = np.clip(0.5 + distance_mm / rng.uniform(3, 7), 0, 1)
    tissue_hu = _sample_tumour_density(distance_mm, diameter_mm, rng)
    # Half of the lesions stop at the pleura. The others invade fat and muscle, but neither bone nor an airway.
    invaded = np.zeros_like(lung)
    if rng.random() < 0.5:
        depth = rng.uniform(2, 3 + diameter_mm / 9)
        invaded = (compute_squared_distance(lung, depth) <= depth**2) & (voxels > _AIRWAY_HU) & (voxels < _BONE_HU)
    mask = (fraction > 0.5) & (lung | invaded)
    # A thin cap on the diaphragm or the heart would look like normal anatomy.
    is_thick = erode(mask & lung, max(1, 0.15 * diameter_mm / LESION_GRID_MM)).any()
    if not is_thick or LESION_GRID_MM * compute_equivalent_diameter(mask.sum()) < max(
        MIN_LESION_MM, 0.55 * diameter_mm
    ):
        return
    _add_lesion_margin(voxels, lung, distance_mm, offsets_mm, rng)
    max_replaced_hu = _BONE_HU if rng.random() < 0.6 else np.inf  # Enhanced vessels stay visible in some tumours.
    is_replaced = invaded | (lung & (voxels < max_replaced_hu))
    voxels += fraction * np.where(is_replaced, tissue_hu - voxels, near_lung * np.maximum(tissue_hu - voxels, 0))
    if diameter_mm > 25 and rng.random() < 0.15:
        wall_mm = rng.uniform(4, diameter_mm / 3) + 2.5 * sample_smooth_noise(voxels.shape, 12, rng)
        voxels += np.clip((distance_mm - wall_mm) / 3, 0, 1) * erode(mask & lung, 1) * (-950 - voxels)
    _label_lesion(crop, box, mask)


def add_mediastinal_lesion(crop: ChestCrop, shapes: Sequence[NoduleShape], rng: np.random.Generator) -> None:
    """Adds one lesion that grows in the fat of the mediastinum or a hilum, and displaces the anatomy around it.

    Args:
        crop: The sample to modify. It stays unchanged if the mediastinum is not in it.
        shapes: Real nodules, of which a third of the lesions are enlargements.
        rng: The source of all randomness.
    """
    samples = np.rint(crop.center + rng.normal([45, -5, 0], [22, 14, 18], (256, 3)) / LESION_GRID_MM).astype(int)
    samples = samples[((samples >= 0) & (samples < crop.voxels.shape)).all(axis=1)]
    at_samples = tuple(samples.T)
    is_fat = (crop.voxels[at_samples] > -300) & (crop.voxels[at_samples] < -10)
    samples = samples[is_fat & (crop.labels[at_samples] == BACKGROUND) & (crop.weights[at_samples] > 0)]
    if not len(samples):
        return
    diameter_mm = rng.uniform(26, 65)
    box, offsets_mm = _get_surroundings(crop, samples[0] + rng.uniform(-0.5, 0.5, 3), 1.1 * diameter_mm)
    # Pushing everything outwards by the volume of a sphere conserves the volume of the displaced tissue.
    radius_mm = np.maximum(np.sqrt(sum(np.square(offset) for offset in offsets_mm)), 1e-3)
    source_mm = np.cbrt(np.maximum(radius_mm**3 - (rng.uniform(0.3, 0.48) * diameter_mm) ** 3, 0))
    scale = 1 + (source_mm / radius_mm - 1) * np.clip(2.5 * (1.1 - radius_mm / diameter_mm), 0, 1)
    indices = np.stack([(scale * offset - offset.flat[0]) / LESION_GRID_MM for offset in offsets_mm])
    for array in (crop.voxels, crop.labels, crop.weights, *crop.lungs):
        array[box] = ndimage.map_coordinates(array[box], indices, order=int(array is crop.voxels), mode="nearest")

    voxels, distance_mm = crop.voxels[box], _sample_lesion_shape(offsets_mm, diameter_mm, shapes, rng)
    # Outside the displaced sphere, the lesion encases enhanced vessels, bone and airways.
    is_replaced = (source_mm < 2) | ((voxels > _AIRWAY_HU) & (voxels < 110)) | (crop.labels[box] == LUNG)
    fraction = is_replaced * np.clip(0.5 + np.maximum(distance_mm, 2 - source_mm) / 3, 0, 1)
    voxels += fraction * (_sample_tumour_density(distance_mm, diameter_mm, rng) - voxels)
    _label_lesion(crop, box, fraction > 0.5)


def add_opacity(crop: ChestCrop, rng: np.random.Generator) -> None:
    """Adds an effusion, a collapse, a consolidation or ground glass to one lung or to both."""
    sample_fraction, both_probability, tissue_range_hu = _OPACITIES[rng.integers(len(_OPACITIES))]
    sides = (0, 1) if rng.random() < both_probability else (int(rng.integers(2)),)
    for lung in (crop.lungs[side] for side in sides):
        if lung.sum() < 2000:
            continue
        box = get_bounding_box(lung, margin=1)
        voxels, lung = crop.voxels[box], lung[box]
        fraction = sample_fraction(lung, rng)
        tissue_hu = rng.uniform(*tissue_range_hu) + rng.uniform(0, 8) * sample_smooth_noise(lung.shape, 9, rng)
        is_replaced = lung & (voxels < _BONE_HU)
        voxels += fraction * np.where(
            is_replaced, tissue_hu - voxels, dilate(lung, 1) * np.maximum(tissue_hu - voxels, 0)
        )
        crop.labels[box][lung & (fraction > 0.45) & (crop.labels[box] != LESION)] = OPACITY


def add_arms(crop: ChestCrop, rng: np.random.Generator) -> None:
    """Adds a lowered arm, a cylinder of fat, muscle and bone, to the air on each side of the body."""
    body = crop.voxels > -300
    columns = np.flatnonzero(body.mean(axis=(0, 1)) > 0.1)
    if not len(columns):
        return
    is_free = ~dilate(crop.labels != BACKGROUND, 2)
    for column, sign in [(columns[0], -1), (columns[-1], 1)]:
        radius_mm = rng.uniform(25, 55)
        row = crop.center[1] + rng.uniform(-25, 20)
        center = np.array([len(body) / 2, row, column + sign * rng.uniform(0.2, 1.1) * radius_mm / LESION_GRID_MM])
        z, y, x = _compute_offsets(body.shape, center)
        axis_mm = np.hypot(y - rng.normal(0, 0.15) * z, x - rng.normal(0, 0.15) * z)
        edges_mm = np.array([0, 6, 8, 12, 14, 0.7 * radius_mm, 0.7 * radius_mm + 3, radius_mm, radius_mm + 3])
        arm_hu = np.interp(axis_mm, edges_mm, [0, 0, 900, 900, 50, 50, -100, -100, -1024])
        np.copyto(crop.voxels, arm_hu, casting="same_kind", where=is_free & ~body & (arm_hu > crop.voxels))


def add_breast_implants(crop: ChestCrop, rng: np.random.Generator) -> None:
    """Adds a large, smooth and homogeneous ellipsoid in front of each lung, which is no lesion."""
    is_free = ~dilate(crop.labels != BACKGROUND, 4)
    density_hu, radii_mm = rng.uniform(0, 130), rng.uniform([40, 18, 40], [65, 35, 65])
    for lung in (lung for lung in crop.lungs if lung.any()):
        _, rows, columns = np.nonzero(lung[::2])
        row = np.percentile(rows, 1) - (rng.uniform(15, 30) + radii_mm[1] / 2) / LESION_GRID_MM
        offsets_mm = _compute_offsets(lung.shape, np.array([crop.center[0], row, columns.mean()]))
        radius = np.sqrt(
            sum(np.square(offset / float(side)) for offset, side in zip(offsets_mm, radii_mm, strict=True))
        )
        implant_hu = np.interp(radius, [0.95, 1.05, 1.2, 1.3], [density_hu, -90, -90, -1024])
        np.copyto(
            crop.voxels, implant_hu, casting="same_kind", where=is_free & ((radius < 1) | (implant_hu > crop.voxels))
        )


def _label_lesion(crop: ChestCrop, box: Box, mask: np.ndarray) -> None:
    crop.labels[box][mask] = LESION
    crop.weights[box][mask] = compute_lesion_weight(LESION_GRID_MM * compute_equivalent_diameter(max(mask.sum(), 1)))


def _get_surroundings(crop: ChestCrop, center: np.ndarray, reach_mm: float) -> tuple[Box, list[np.ndarray]]:
    """Returns the box within `reach_mm` of the index `center`, and its voxels' offsets from that index."""
    reach = int(reach_mm / LESION_GRID_MM) + 1
    box = tuple(slice(max(int(index) - reach, 0), int(index) + reach + 1) for index in center)
    return box, _compute_offsets(crop.voxels[box].shape, center - [side.start for side in box])


def _compute_offsets(shape: Sequence[int], center: np.ndarray) -> list[np.ndarray]:
    """Returns each axis's offsets in millimetres from the index `center`, as arrays that broadcast to `shape`."""
    axes = [(np.arange(size) - index) * LESION_GRID_MM for size, index in zip(shape, center, strict=True)]
    return [axis.astype(np.float32) for axis in np.ix_(*axes)]


def _project(offsets: Sequence[np.ndarray], vector: np.ndarray) -> np.ndarray:
    z, y, x = (offset * float(component) for offset, component in zip(offsets, vector, strict=True))
    return z + y + x


def _sample_direction(rng: np.random.Generator) -> np.ndarray:
    vector = rng.standard_normal(3)
    return vector / np.linalg.norm(vector)


def _sample_lesion_center(
    crop: ChestCrop, lung: np.ndarray, diameter_mm: float, rng: np.random.Generator
) -> np.ndarray | None:
    """Returns a fractional index in aerated lung, or None if the crop has too little of it."""
    is_aerated = lung & (crop.labels != LESION) & (crop.voxels < -350)
    site = rng.choice(["anywhere", "pleural", "central"], p=[0.25, 0.3, 0.45])
    if site != "anywhere":
        is_aerated &= ~erode(lung, 1)
    indices = np.flatnonzero(is_aerated)
    if len(indices) < 200:
        return None
    points = np.column_stack(np.unravel_index(rng.choice(indices, 64), lung.shape))
    if site == "central":
        distances = np.linalg.norm((points - crop.center - [8, 0, 0]) * [0.5, 0.9, 1], axis=1)
        points = points[np.argsort(distances)[:10]]
    point = points[rng.integers(len(points))]
    if site != "anywhere":  # Move up to 0.8 radii towards the lung around the point.
        box = tuple(slice(max(index - 4, 0), index + 5) for index in point)
        inward = np.argwhere(lung[box]).mean(axis=0) + [side.start for side in box] - point
        shift = rng.uniform(0, 0.4) * diameter_mm / LESION_GRID_MM * inward / max(np.linalg.norm(inward), 0.5)
        point = point + shift
    return np.clip(point + rng.uniform(-0.5, 0.5, 3), 0, np.array(lung.shape) - 1)


def _sample_lesion_shape(
    offsets_mm: Sequence[np.ndarray], diameter_mm: float, shapes: Sequence[NoduleShape], rng: np.random.Generator
) -> np.ndarray:
    """Returns the approximate signed distance in millimetres to a lesion's surface, positive inside."""
    stretch = np.exp(np.clip(rng.normal(0, 0.2, 3), -0.4, 0.4))
    matrix = Rotation.random(rng=rng).as_matrix() * (stretch / np.cbrt(stretch.prod()))[:, None]
    points = np.stack([_project(offsets_mm, row) for row in matrix])
    if shapes and rng.random() < 1 / 3:
        shape = shapes[int(rng.integers(len(shapes)))]
        scale = diameter_mm / shape.diameter_mm
        indices = points / scale + shape.center[:, None, None, None]
        return scale * ndimage.map_coordinates(shape.distance_mm, indices, order=1, cval=-20)
    radius_mm = np.maximum(np.sqrt(np.square(points).sum(axis=0)), 1)
    distance_mm = diameter_mm / 2 - radius_mm
    irregularity = 1 if rng.random() < 0.6 else 2.2  # Lobulated, or branching and infiltrating.
    amplitudes = (irregularity * rng.uniform([0.02, 0], [0.13, 0.07])).tolist()
    for wavelength, amplitude in zip((0.6, 0.25), amplitudes, strict=True):
        noise = sample_smooth_noise(radius_mm.shape, max(wavelength * diameter_mm, 6), rng)
        distance_mm += amplitude * diameter_mm * noise * np.minimum(2 * radius_mm / diameter_mm, 1)
    return np.minimum(distance_mm, 0.85 * diameter_mm - radius_mm)


def _sample_tumour_density(distance_mm: np.ndarray, diameter_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Returns HU for every voxel: plain or enhanced tissue with texture, and sometimes a necrotic centre."""
    mean_hu = rng.uniform(10, 50) if rng.random() < 0.7 else rng.uniform(-15, 100)
    tissue_hu = mean_hu + rng.uniform(0, 12) * sample_smooth_noise(distance_mm.shape, rng.uniform(6, 20), rng)
    tissue_hu += rng.uniform(2, 14) * rng.standard_normal(distance_mm.shape, np.float32)
    if rng.random() < 0.3:
        tissue_hu += np.clip(distance_mm / diameter_mm * 6 - 0.7, 0, 1) * (rng.uniform(0, 20) - mean_hu)
    if rng.random() < 0.25:  # Entrapped air or air bronchograms.
        air = sample_smooth_noise(distance_mm.shape, 5, rng) - rng.uniform(1.2, 2.2)
        tissue_hu -= np.clip(air, 0, 1) * rng.uniform(200, 800)
    return tissue_hu


def _add_lesion_margin(
    voxels: np.ndarray,
    lung: np.ndarray,
    distance_mm: np.ndarray,
    offsets_mm: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> None:
    """Adds spicules and a ground-glass halo to the lung around a lesion, each to about half of the lesions."""
    fraction = np.zeros_like(voxels)
    if rng.random() < 0.5:
        patchiness = np.clip(0.6 + 0.5 * sample_smooth_noise(voxels.shape, rng.uniform(6, 25), rng), 0, 1.3)
        fraction += rng.uniform(0.1, 0.6) * patchiness * np.exp(np.minimum(distance_mm, 0) / rng.uniform(2, 6))
    if rng.random() < 0.5:
        is_near = (distance_mm < 0) & (distance_mm > -18) & lung
        points = np.column_stack([np.broadcast_to(offset, voxels.shape)[is_near] for offset in offsets_mm])
        directions = rng.standard_normal((rng.integers(4, 40), 3), np.float32)
        along = np.maximum(points @ (directions / np.linalg.norm(directions, axis=1, keepdims=True)).T, 0)
        squared_across = np.square(points).sum(axis=1, keepdims=True) - along**2
        taper = np.clip(1 + distance_mm[is_near, None] / rng.uniform(5, 18, len(directions)), 0, 1)
        fraction[is_near] += rng.uniform(0.3, 0.9) * (taper * np.exp(-squared_across / 6)).max(axis=1, initial=0)
    voxels += np.minimum(fraction, 0.9) * lung * np.maximum(-voxels, 0)


def _sample_effusion(lung: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A crescent along the back of the lung, thicker towards its base."""
    depth_mm = ndimage.uniform_filter(np.cumsum(lung[:, ::-1], axis=1, dtype=np.float32)[:, ::-1], 3) * LESION_GRID_MM
    z, y, _ = _compute_offsets(lung.shape, np.array(lung.shape) * [0.5, 1, 0])
    meniscus = rng.uniform(0.2, 0.7)
    level_mm = rng.uniform(15, 70) - rng.uniform(0, 0.2) * z
    return np.clip((level_mm - meniscus * depth_mm + (1 - meniscus) * y) / 3, 0, 1)


def _sample_lobe_distance(lung: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """The signed distance in millimetres to a fissure-like surface that cuts off about `fraction` of the lung."""
    height_mm = _project(_compute_offsets(lung.shape, np.zeros(3)), _sample_direction(rng))
    height_mm = height_mm + rng.uniform(1, 7) * sample_smooth_noise(lung.shape, 60, rng)
    return height_mm - np.quantile(height_mm[lung][::7], 1 - fraction)


def _sample_collapse(lung: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An airless lobe with a sharp, nearly flat border, or a whole airless lung."""
    fraction = 1.0 if rng.random() < 0.15 else rng.uniform(0.12, 0.6)
    return np.clip(0.5 + _sample_lobe_distance(lung, fraction, rng) / 3, 0, 1)


def _sample_consolidation(lung: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A patchy airless region that fades out on one side, and may end at a fissure on another."""
    distance_mm = _sample_lobe_distance(lung, rng.uniform(0.1, 0.6), rng)
    noise = sample_smooth_noise(lung.shape, 25, rng) + sample_smooth_noise(lung.shape, 7, rng)
    fraction = np.clip(0.4 + np.minimum(distance_mm / rng.uniform(20, 50), rng.uniform(0.4, 0.9)) + 0.22 * noise, 0, 1)
    if rng.random() < 0.5:
        fraction *= np.clip(0.5 + _sample_lobe_distance(lung, rng.uniform(0.4, 0.8), rng) / 3, 0, 1)
    return fraction


def _sample_ground_glass(lung: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Diffuse or geographic ground glass, through which vessels stay visible."""
    extent = np.clip(rng.uniform(0, 3) + sample_smooth_noise(lung.shape, rng.uniform(25, 70), rng), 0, 1)
    return extent * np.clip(rng.uniform(0.3, 0.8) + 0.06 * sample_smooth_noise(lung.shape, 12, rng), 0, 1)


# For each kind: its airless fraction, the probability that it is bilateral, and the range of its density in HU.
_OPACITIES = (
    (_sample_effusion, 0.4, (0, 25)),
    (_sample_collapse, 0.0, (20, 80)),
    (_sample_consolidation, 0.25, (10, 60)),
    (_sample_ground_glass, 0.8, (0, 30)),
)
