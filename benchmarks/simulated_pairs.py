"""Simulates two timepoints of a real scan, which differ in breathing, pose, table position, noise and slices.

Real nodules are pasted into both, with known changes.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from keras_nodules import ct

BREATH_MM = 25
VOLUME_SCALES = {"stable": (1, 1), "grown": (1, 2), "shrunk": (2, 1), "new": (0, 1), "gone": (1, 0)}  # Prior, current.
_PASTED_CHANGES = ["stable"] * 10 + ["grown"] * 6 + ["shrunk"] * 2 + ["new"] * 3 + ["gone"] * 3
_MARGIN_MM = 30  # Keeps the lungs inside the crop at the other breathing phase.
_BOX_MM = np.array([[-15.0], [15.0]])  # The extent around a pasted nodule that both scans must contain.


@dataclasses.dataclass(frozen=True)
class SourcePatch:
    """A real nodule's cube, and its mask with a soft edge."""

    voxels: np.ndarray
    alpha: np.ndarray
    diameter_mm: float


@dataclasses.dataclass(frozen=True)
class TrueChange:
    """A nodule's change and positions. `is_pasted` is False for the scan's own nodules, which deform with the lung."""

    change: str
    prior_position_mm: np.ndarray
    current_position_mm: np.ndarray
    diameter_mm: float
    is_pasted: bool = True


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two timepoints of one chest."""

    prior: ct.Scan
    current: ct.Scan
    ground_truth: list[TrueChange]


def build_source_patch(cube: ct.Scan, mask: np.ndarray, diameter_mm: float) -> SourcePatch:
    alpha = ndimage.gaussian_filter(ndimage.binary_dilation(mask).astype(np.float32), 0.6)
    return SourcePatch(cube.voxels.astype(np.float32), alpha, diameter_mm)


def simulate_pair(
    scan: ct.Scan, annotations: np.ndarray, source_patches: Sequence[SourcePatch], rng: np.random.Generator
) -> Pair:
    """Returns a simulated pair. `annotations` has a row of x, y, z and diameter for each nodule in `scan`."""
    lungs = ct.lungs(scan)
    scan = scan.crop(lungs.box(scan, _MARGIN_MM))
    to_prior, table_shift, breath_sign = _simulate_motion(scan, lungs, rng)
    image = sitk.GetImageFromArray(scan.voxels)
    image.SetOrigin(scan.grid.origin)
    moved = sitk.GetArrayFromImage(sitk.Resample(image, to_prior, sitk.sitkLinear, ct.AIR, sitk.sitkFloat32))
    moved -= breath_sign * 0.15 * np.clip(moved + 1000, 0, 200) * np.clip(-moved / 500, 0, 1)  # More air, less density.
    volumes = [scan.voxels.astype(np.float32), moved]

    def map_to_current(position: np.ndarray) -> np.ndarray:
        estimate = position
        for _ in range(30):
            estimate = estimate + 0.7 * (position - to_prior.TransformPoint(estimate.tolist()))
        return estimate

    def is_imaged(position: np.ndarray) -> bool:
        return bool(scan.contains(np.vstack([position + _BOX_MM, map_to_current(position) + _BOX_MM])).all())

    ground_truth = [
        TrueChange("stable", row[:3], map_to_current(row[:3]) + table_shift, row[3], is_pasted=False)
        for row in annotations
    ]
    depth = ndimage.distance_transform_edt(lungs.unwidened) * lungs.grid.spacing
    voxels = rng.permutation(np.argwhere(depth > 0))
    centres, depths = lungs.grid.to_world(voxels) + rng.uniform(-1, 1, voxels.shape), depth[*voxels.T]
    candidates = zip(centres, depths, strict=True)
    for change, patch_index in zip(
        _PASTED_CHANGES, rng.choice(len(source_patches), len(_PASTED_CHANGES), replace=False), strict=True
    ):
        nodule = source_patches[patch_index]
        radius = nodule.diameter_mm / 2 * max(VOLUME_SCALES[change]) ** (1 / 3)
        for centre, depth_mm in candidates:
            is_separate = all(
                np.linalg.norm(centre - other.prior_position_mm) > radius + other.diameter_mm + 4
                for other in ground_truth
            )
            if is_separate and depth_mm > radius + 1.5 and _is_aerated(scan, centre) and is_imaged(centre):
                for volume, position, scale in zip(
                    volumes, (centre, map_to_current(centre)), VOLUME_SCALES[change], strict=True
                ):
                    if scale:
                        paste_nodule(volume, scan.grid.to_index(position)[0], nodule, scale ** (1 / 3))
                ground_truth.append(
                    TrueChange(change, centre, map_to_current(centre) + table_shift, nodule.diameter_mm)
                )
                break
    slices = rng.permutation(np.array([1.0, rng.choice([1.25, 2.0, 2.5])]))
    grids = scan.grid, ct.Grid(tuple(scan.grid.origin + table_shift))
    prior, current = (_simulate_acquisition(*volume, rng) for volume in zip(volumes, grids, slices, strict=True))
    return Pair(prior, current, ground_truth)


def _simulate_motion(
    scan: ct.Scan, lungs: ct.Lungs, rng: np.random.Generator
) -> tuple[sitk.Transform, np.ndarray, int]:
    """Returns the current-to-prior transform without the table shift, that shift, and 1 for a deeper breath or -1.

    The field is a power law plus sinusoids, with sliding along the ribs, so it is unlike the registration's spline.
    """
    grid, shape = scan.grid.shift_origin((0, 0, 0), spacing=4), np.array(scan.voxels.shape) // 4 + 2
    nodes = grid.to_world(np.indices(shape).reshape(3, -1).T)
    inside = ct.Lungs(lungs.unwidened, lungs.grid).contains(nodes)
    low, high = nodes[inside].min(axis=0), nodes[inside].max(axis=0)
    x, y, z = ((nodes - low) / (high - low)).T
    under_lung = np.logical_or.accumulate(inside.reshape(shape)[::-1], axis=0)[::-1]
    sliding = ndimage.gaussian_filter(ndimage.maximum_filter(under_lung, 3).astype(float), 0.8).ravel()
    breath_sign = int(rng.choice([-1, 1]))
    # The back of the diaphragm moves most, and its two halves unequally.
    descent = np.clip((1 - z) / 0.8, 0, 1) ** 1.5 * (0.7 + 0.3 * np.clip(y, 0, 1)) * (0.9 + 0.1 * np.tanh(8 * x - 4))
    field = breath_sign * np.column_stack([6 * (0.5 - x), 7 * (1 - y), BREATH_MM * descent * sliding])
    for _ in range(4):
        field += rng.normal(0, 0.8, 3) * np.sin(nodes @ rng.normal(0, 0.035, 3) + rng.uniform(0, 7))[:, None]
    breath = sitk.GetImageFromArray(field.reshape(*shape, 3), isVector=True)
    breath.SetOrigin(grid.origin)
    breath.SetSpacing([grid.spacing] * 3)
    pose = sitk.Euler3DTransform(((low + high) / 2).tolist(), *np.radians(rng.uniform(-1, 1, 3) * (4, 4, 7)))
    table_shift = rng.uniform(-1, 1, 3) * (40, 150, 500)
    return sitk.CompositeTransform([pose, sitk.DisplacementFieldTransform(breath)]), table_shift, breath_sign


def _is_aerated(scan: ct.Scan, position: np.ndarray) -> bool:
    """Returns whether `position` is mostly air, so that nothing resembles a nodule there when none is pasted."""
    return bool(ct.patches(scan, position, 5).mean() < -650)


def paste_nodule(voxels: np.ndarray, index: np.ndarray, nodule: SourcePatch, zoom: float) -> None:
    """Pastes `nodule` into `voxels` in place, centred on `index` and with its diameter scaled by `zoom`."""
    half = int(nodule.diameter_mm * zoom) + 5
    start, stop = np.clip([index - half, index + half + 1], 0, voxels.shape).astype(int)
    offset = np.array(ndimage.center_of_mass(nodule.alpha)) + (start - index) / zoom
    tissue, alpha = (
        ndimage.affine_transform(values, [1 / zoom] * 3, offset, tuple(stop - start), order=order, mode="nearest")
        for values, order in [(nodule.voxels, 3), (nodule.alpha, 1)]
    )
    target = voxels[tuple(map(slice, start, stop))]
    target += alpha * np.maximum(tissue - target, 0)


def _simulate_acquisition(voxels: np.ndarray, grid: ct.Grid, slice_mm: float, rng: np.random.Generator) -> ct.Scan:
    return reslice(voxels, grid, slice_mm, rng.uniform(10, 40), rng)


def reslice(voxels: np.ndarray, grid: ct.Grid, slice_mm: float, noise_hu: float, rng: np.random.Generator) -> ct.Scan:
    """Averages `voxels` into slices of `slice_mm`, adds white noise of `noise_hu`, and resamples with `ct.read`."""
    edges = np.arange(0, len(voxels) + 1e-6, slice_mm)
    slice_weights = np.diff(np.clip(edges[:, None] - np.arange(len(voxels)), 0, 1), axis=0) / slice_mm
    slices = np.stack([np.tensordot(row[row > 0].astype(np.float32), voxels[row > 0], 1) for row in slice_weights])
    slices += rng.standard_normal(slices.shape, np.float32) * noise_hu
    image = sitk.GetImageFromArray(np.maximum(slices, ct.AIR).round().astype(np.int16))
    image.SetOrigin(np.add(grid.origin, (0, 0, (slice_mm - 1) / 2)).tolist())
    image.SetSpacing((1, 1, slice_mm))
    return ct.read(image)
