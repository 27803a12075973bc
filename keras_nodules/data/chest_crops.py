"""Whole-scan shards -> labelled, augmented chest crops on the 3 mm grid, for `lesion_net`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from keras_nodules import ct
from keras_nodules.ct.morphology import average_blocks, compute_equivalent_diameter, dilate, get_bounding_box
from keras_nodules.data import chest_synthesis as synthesis
from keras_nodules.data import tfrecord
from keras_nodules.data.chest_synthesis import BACKGROUND, LESION, LUNG, ChestCrop, NoduleShape
from keras_nodules.data.shards import Shards
from keras_nodules.errors import InputError
from keras_nodules.zoo.recipes import LESION_GRID_MM

_SOURCE_MM = 2  # Interpolating means over 2 mm blurs about as much as the means over 3 mm that inference takes.
_CONTEXT_MM = 120
_MIN_SHAPE_MM = 9
_MAX_SHAPE_COUNT = 512
_MIN_VOLUME_RATIO = 0.55  # A lung this much smaller than the other has a collapse, fluid or a tumour beside it.
_PHANTOM_SIZE_MM = (270, 210, 230)
_SOLID_HU = -400
_RIGHT_LUNG, _LEFT_LUNG, _REAL_LESION, _UNLABELLED = range(1, 5)


@dataclasses.dataclass(frozen=True, eq=False)
class Chest:
    """A whole scan at 2 mm.

    Attributes:
        voxels: int16 HU.
        regions: For each voxel 0, or the code of a lung, an annotated lesion or an unlabelled finding.
        lung_indices: A sample of the lungs' voxels, as (n, 3) indices.
    """

    voxels: np.ndarray
    regions: np.ndarray
    lung_indices: np.ndarray

    @classmethod
    def from_scan(cls, scan: ct.Scan, nodules: np.ndarray, excluded: np.ndarray) -> Self:
        """Labels the lungs by `ct.lungs`, and the solid part of each annotated nodule of 12 mm or more as a lesion.

        Smaller nodules, excluded findings, the rim of each lesion and the side of a shrunken lung carry no loss.

        Args:
            scan: A whole scan at 1 mm.
            nodules: Its annotations, as rows of x, y, z and diameter.
            excluded: Its excluded findings, likewise.
        """
        lungs = ct.lungs(scan)
        scan = scan.crop(lungs.box(scan, _CONTEXT_MM))
        voxels = average_blocks(scan.voxels, _SOURCE_MM).astype(np.int16)
        grid = scan.grid.shift_origin([(_SOURCE_MM - 1) / 2] * 3, spacing=_SOURCE_MM)
        assert lungs.left is not None
        sides = lungs.unwidened.astype(np.uint8) + lungs.left
        offset = lungs.grid.to_index(grid.origin)[0]
        regions = ndimage.affine_transform(sides, [_SOURCE_MM / lungs.grid.spacing] * 3, offset, voxels.shape, order=0)
        lung_indices = np.argwhere(regions)[::101]
        volumes = {code: np.count_nonzero(regions == code) for code in (_RIGHT_LUNG, _LEFT_LUNG)}
        smaller, larger = sorted(volumes, key=volumes.__getitem__)
        if volumes[smaller] < _MIN_VOLUME_RATIO * volumes[larger]:
            column = int(np.nonzero(regions == larger)[2].mean())
            columns = slice(column) if smaller == _RIGHT_LUNG else slice(column, None)
            np.copyto(regions[..., columns], _UNLABELLED, where=~dilate(regions == larger, 5)[..., columns])
        for row in np.concatenate([excluded, nodules]):
            box, distance_mm = _compute_distances(grid, voxels.shape, row[:3], row[3] / 2 + 4)
            regions[box][distance_mm < row[3] / 2 + 4] = _UNLABELLED
        for row in nodules[nodules[:, 3] >= synthesis.MIN_LESION_MM]:
            box, distance_mm = _compute_distances(grid, voxels.shape, row[:3], row[3] / 2)
            regions[box][(distance_mm < row[3] / 2) & (voxels[box] > _SOLID_HU)] = _REAL_LESION
        return cls(voxels, regions, lung_indices)


def read_chests(shards: Shards) -> list[Chest]:
    """Returns every whole scan of `shards`.

    Raises:
        InputError: `shards` holds only crops.
    """
    if not (
        chests := [
            Chest.from_scan(shard.read_scan(), shard.nodules, shard.excluded) for shard in shards if shard.is_whole_scan
        ]
    ):
        raise InputError(shards.name, "task=lesions needs whole scans; received only crops")
    return chests


def build_phantom_chest(seed: int) -> Chest:
    """Returns a phantom without nodules. Its wide, uniform mediastinum would otherwise pass for an opacity."""
    image, nodules = ct.phantom(seed, size_mm=_PHANTOM_SIZE_MM, nodules=[])
    return Chest.from_scan(ct.read(image), nodules, nodules)


def read_nodule_shapes(shards: Shards) -> list[NoduleShape]:
    """Returns the shapes of the solid nodules of 9 mm or more that come as crops with a mask."""
    crops = [shard for shard in shards if not shard.is_whole_scan and (shard.nodules[:, 3] >= _MIN_SHAPE_MM).any()]
    shapes = []
    for shard in crops[:_MAX_SHAPE_COUNT]:
        block = tfrecord.read_block(shard.local_path, 0, with_mask=True)
        mask = (block["mask"].numpy() > 0) & (block["voxels"].numpy() > _SOLID_HU)
        if (diameter_mm := compute_equivalent_diameter(mask.sum())) >= _MIN_SHAPE_MM:
            mask = np.pad(mask[get_bounding_box(mask)], 6)
            inside, outside = (ndimage.distance_transform_edt(part) for part in (mask, ~mask))
            distance_mm = ndimage.gaussian_filter(np.where(mask, inside - 0.5, 0.5 - outside), 0.6, output=np.float32)
            shapes.append(NoduleShape(distance_mm, np.array(ndimage.center_of_mass(mask)), diameter_mm))
    return shapes


def generate_crops(
    chests: Sequence[Chest], shapes: Sequence[NoduleShape], *, size: int, seed: int
) -> Iterator[ChestCrop]:
    """Yields training samples without end.

    Args:
        chests: The scans to crop.
        shapes: Real nodules to enlarge and paste.
        size: The side of a crop in voxels of 3 mm.
        seed: Fixes the sequence.
    """
    rng = np.random.default_rng(seed)
    while True:
        crop = _sample_crop(chests[int(rng.integers(len(chests)))], size, rng)
        _vary_densities(crop, rng)
        if rng.random() < 0.25:
            synthesis.add_opacity(crop, rng)
        if rng.random() < 0.3:
            synthesis.add_mediastinal_lesion(crop, shapes, rng)
        for _ in range(rng.integers(0, 2 + size // 20)):
            synthesis.add_lesion(crop, shapes, rng)
        if rng.random() < 0.2:
            synthesis.add_arms(crop, rng)
        if rng.random() < 0.06:
            synthesis.add_breast_implants(crop, rng)
        _simulate_scanner(crop, rng)
        yield crop


def _compute_distances(
    grid: ct.Grid, shape: Sequence[int], position_mm: np.ndarray, radius_mm: float
) -> tuple[tuple[slice, ...], np.ndarray]:
    """Returns the box around a sphere, and each of its voxels' distance in millimetres from the centre."""
    center, reach = grid.to_index(position_mm)[0], radius_mm / grid.spacing + 1
    start, stop = np.clip([center - reach, center + reach + 1], 0, shape).astype(int)
    z, y, x = np.ix_(*map(np.subtract, map(np.arange, start, stop), center))
    return tuple(map(slice, start, stop)), grid.spacing * np.sqrt(z**2 + y**2 + x**2)


def _sample_crop(chest: Chest, size: int, rng: np.random.Generator) -> ChestCrop:
    """Cuts a crop under a random affine and elastic transform. There is no flip, since the heart has a side."""
    centroid = chest.lung_indices.mean(axis=0)
    anchor = chest.lung_indices[rng.integers(len(chest.lung_indices))]
    middle = centroid + rng.uniform(0.2, 1.1) * (anchor - centroid) + rng.normal(0, [20, 8, 12]) / _SOURCE_MM
    scales = np.exp(rng.normal(0, 0.08) + rng.normal(0, [0.12, 0.07, 0.05]))
    rotation = Rotation.from_rotvec(rng.normal(0, [0.14, 0.08, 0.08])).as_matrix()
    matrix = rotation * scales * LESION_GRID_MM / _SOURCE_MM
    shape, offsets = (size,) * 3, np.ix_(*[np.arange(size, dtype=np.float32) - (size - 1) / 2] * 3)
    # The finer field bends the aorta and humps the diaphragm, as age does.
    coarse_amplitude, fine_amplitude = (rng.uniform([1, 0], [10, 3.5]) / _SOURCE_MM).tolist()
    indices = np.empty((3, *shape), np.float32)
    for axis, row in enumerate(matrix.tolist()):
        indices[axis] = coarse_amplitude * synthesis.sample_smooth_noise(shape, 70, rng)
        indices[axis] += fine_amplitude * synthesis.sample_smooth_noise(shape, 30, rng)
        indices[axis] += row[0] * offsets[0] + row[1] * offsets[1] + float(middle[axis]) + row[2] * offsets[2]
    voxels = ndimage.map_coordinates(chest.voxels, indices, np.float32, order=1, cval=ct.AIR)
    regions = ndimage.map_coordinates(chest.regions, indices, order=0)
    labels = np.array([BACKGROUND, LUNG, LUNG, LESION, BACKGROUND], np.uint8)[regions]
    weights = np.array([1, 1, 1, synthesis.compute_lesion_weight(20), 0], np.float32)[regions]
    center = np.linalg.solve(matrix, centroid - middle) + (size - 1) / 2
    return ChestCrop(voxels, labels, weights, [regions == _RIGHT_LUNG, regions == _LEFT_LUNG], center)


def _vary_densities(crop: ChestCrop, rng: np.random.Generator) -> None:
    """Simulates expiration, emphysema, less or more fat, and the enhancement of soft tissue."""
    is_lung = dilate(crop.labels == LUNG, 1)
    gain = rng.uniform(-0.08, 0.2) + 0.03 * synthesis.sample_smooth_noise(is_lung.shape, 70, rng)
    crop.voxels += gain * is_lung * np.maximum(-150 - crop.voxels, 0)
    knots_hu = np.array([-1100, -300, -100, 0, 45, 200, 3000])
    fat_shift_hu = rng.uniform(-15, 20) if rng.random() < 0.8 else rng.uniform(20, 75)  # Cachexia or oedema.
    shifts_hu = [0, 0, fat_shift_hu, rng.uniform(-8, 8), rng.uniform(-12, 25), rng.uniform(-60, 80), 0]
    crop.voxels[:] = np.interp(crop.voxels, knots_hu, knots_hu + shifts_hu)


def _simulate_scanner(crop: ChestCrop, rng: np.random.Generator) -> None:
    """Adds thick slices, noise, and the end of the scanned range."""
    if rng.random() < 0.4:
        ndimage.gaussian_filter1d(crop.voxels, rng.uniform(0.3, 0.8), axis=0, output=crop.voxels)
    crop.voxels += rng.exponential(7) * rng.standard_normal(crop.voxels.shape, np.float32)
    if rng.random() < 0.15:
        count = rng.integers(1, len(crop.voxels) // 3)
        outside = slice(count) if rng.random() < 0.5 else slice(-count, None)
        crop.voxels[outside], crop.labels[outside], crop.weights[outside] = ct.AIR, BACKGROUND, 1
