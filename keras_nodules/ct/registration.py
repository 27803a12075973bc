"""Deformable registration of the lungs between two scans.

SimpleITK estimates the table translation and warps the images. Respiratory motion is a thin-plate spline through blocks
that are matched from coarse to fine: first on lung shape, then on vessels only, since the ribs slide past the lungs.
"""

import dataclasses
import functools

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import interpolate, ndimage

from keras_nodules.ct import block_matching
from keras_nodules.ct.lung_mask import Lungs
from keras_nodules.ct.scan import AIR, Scan, patches

MIN_QUALITY = 0.25
"""The minimum `quality` of a usable registration. Scans of different patients score far lower."""

_CORNER_SIGNS = np.array([[-1], [1]])  # the outward directions at a box's two corners
_MIN_BLOCK_COUNT = 12
_FIELD_SPACING_MM = 15
_WALL_HU = -400
_WALL_MM = 7  # Dense structures of this thickness are not small vessels.
_VESSEL_HU = 100  # Contrast is capped, so that one large vessel does not dominate a block.
_INLIER_TOLERANCE_MM = 3
_NEARBY_BLOCKS, _NEARBY_MM = 6, 35
_LOCAL_SPACING_MM, _LOCAL_BLOCK_SIZE, _LOCAL_MAX_SHIFT = 1.5, 23, 4
_MIN_LOCAL_CORRELATION = 0.35
_TOLERANCE_MM, _REFINED_TOLERANCE_MM = 8.0, 4.0


@dataclasses.dataclass(frozen=True)
class _Level:
    """One level of block matching. `block_size` and `max_shift` are in voxels of `spacing_mm`."""

    spacing_mm: int
    use_vessels: bool
    block_count: int
    block_size: int
    max_shift: int
    smoothing: float


_LEVELS = (
    _Level(6, False, 150, 9, 7, 100),
    _Level(6, False, 200, 7, 4, 40),
    _Level(3, True, 250, 11, 4, 20),
    _Level(3, True, 500, 9, 3, 5),
)


@dataclasses.dataclass(frozen=True)
class MappedPoint:
    """A position mapped from one scan to the other.

    Attributes:
        position_mm: The (x, y, z) position in the target scan.
        is_imaged: Whether the whole nodule is inside the field of view of both scans.
        is_reliable: Whether the surrounding vessels, or at least the nearest blocks, were matched.
        tolerance_mm: The largest expected error of a reliable position.
    """

    position_mm: tuple[float, float, float]
    is_imaged: bool
    is_reliable: bool
    tolerance_mm: float


@dataclasses.dataclass(frozen=True, eq=False)
class Registration:
    """A callable mapping from positions in `source` to positions in `target`.

    Attributes:
        source: The scan that positions are mapped from.
        target: The scan that positions are mapped to.
        points: The (n, 3) block centres in `source`.
        matches: The corresponding positions in `target`.
        inliers: Whether each block's unregularised match agrees with the spline.
        smoothing: The smoothing parameter of the spline.
    """

    source: Scan
    target: Scan
    points: np.ndarray
    matches: np.ndarray
    inliers: np.ndarray
    smoothing: float = 0.0

    @property
    def quality(self) -> float:
        """The fraction of inliers among the lung blocks that both scans show."""
        return float(self.inliers.mean())

    @functools.cached_property
    def _spline(self) -> interpolate.RBFInterpolator:
        return _fit_spline(self.points, self.matches, self.smoothing)

    def __call__(self, positions_mm: ArrayLike) -> np.ndarray:
        """Returns the (n, 3) positions in `target` of `positions_mm` in `source`."""
        return self._spline(np.reshape(positions_mm, (-1, 3)))

    def invert(self) -> Registration:
        """Returns the registration from `target` to `source`."""
        return Registration(self.target, self.source, self.matches, self.points, self.inliers, self.smoothing)

    def map_point(self, position_mm: ArrayLike, diameter_mm: float) -> MappedPoint:
        """Maps a nodule's position, and refines it by matching the surrounding vessels.

        Args:
            position_mm: The nodule's (x, y, z) centre in `source`.
            diameter_mm: Its diameter. The nodule is masked out during matching, since it may have changed.

        Returns:
            The position in `target`, with its reliability.
        """
        position = np.asarray(position_mm, float)
        mapped = self(position)[0]
        surface_offsets = np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]) * diameter_mm / 2
        is_imaged = bool(
            _is_imaged(self.source, position + surface_offsets).all()
            and _is_imaged(self.target, mapped + surface_offsets).all()
        )
        distances = np.linalg.norm(self.points - position, axis=1)
        nearby = np.argsort(distances)[:_NEARBY_BLOCKS]
        is_reliable = np.mean(self.inliers[nearby] & (distances[nearby] < _NEARBY_MM + diameter_mm / 2)) >= 0.5
        tolerance_mm = _TOLERANCE_MM
        if is_imaged and self.quality >= MIN_QUALITY:
            shift, correlation = self._estimate_local_shift(position, diameter_mm)
            if (
                correlation >= _MIN_LOCAL_CORRELATION
                and np.abs(shift).max() < (_LOCAL_MAX_SHIFT - 0.5) * _LOCAL_SPACING_MM
            ):
                mapped, is_reliable, tolerance_mm = self(position + shift)[0], True, _REFINED_TOLERANCE_MM
        x, y, z = mapped.tolist()
        is_imaged = is_imaged and bool(self.target.contains(mapped)[0])
        return MappedPoint((x, y, z), is_imaged, bool(is_reliable) and self.quality >= MIN_QUALITY, tolerance_mm)

    def _estimate_local_shift(self, position: np.ndarray, diameter_mm: float) -> tuple[np.ndarray, float]:
        block_size = _LOCAL_BLOCK_SIZE + 2 * int(min(diameter_mm, 30) / 4 / _LOCAL_SPACING_MM)
        half = block_size // 2 + _LOCAL_MAX_SHIFT
        reference = _create_reference_image(position - half * _LOCAL_SPACING_MM, _LOCAL_SPACING_MM, [2 * half + 1] * 3)
        corners = position + 1.5 * half * _LOCAL_SPACING_MM * _CORNER_SIGNS
        source_image, target_image = (
            _crop_to_itk_image(self.source, corners),
            _crop_to_itk_image(self.target, corners - position + self(position)),
        )
        fixed, moving = (
            _resample_image(source_image, reference, sitk.Transform()),
            _resample_image(target_image, reference, self._build_transform(reference)),
        )
        fixed, moving = (
            _compute_vessel_features(fixed, _LOCAL_SPACING_MM),
            _compute_vessel_features(moving, _LOCAL_SPACING_MM),
        )
        fixed[np.linalg.norm(np.indices(fixed.shape) - half, axis=0) * _LOCAL_SPACING_MM < diameter_mm / 2 + 2] = 0
        shifts, correlations = block_matching.find_peaks(
            block_matching.compute_correlations(fixed, moving, np.full((1, 3), half), block_size, _LOCAL_MAX_SHIFT)
        )
        return shifts[0, ::-1] * _LOCAL_SPACING_MM, float(correlations[0])

    def _build_transform(self, reference: sitk.Image) -> sitk.Transform:
        """Returns the spline as a SimpleITK displacement field that covers `reference`."""
        counts = np.multiply(reference.GetSize(), reference.GetSpacing()) // _FIELD_SPACING_MM + 2
        nodes = (
            np.moveaxis(np.indices(counts[::-1].astype(int))[::-1], 0, -1) * _FIELD_SPACING_MM + reference.GetOrigin()
        )
        field = sitk.GetImageFromArray(self(nodes).reshape(nodes.shape) - nodes, isVector=True)
        field.SetOrigin(reference.GetOrigin())
        field.SetSpacing([_FIELD_SPACING_MM] * 3)
        return sitk.DisplacementFieldTransform(field)


def register(source: Scan, target: Scan, lungs: Lungs) -> Registration:
    """Registers the lungs of one scan to another scan.

    Args:
        source: A scan at 1 mm.
        target: Another scan of the same patient, at 1 mm.
        lungs: The lung masks of `source`.

    Returns:
        The mapping from `source` to `target`. Its `quality` is 0 if the scans overlap too little.

    Raises:
        UsageError: A scan has another spacing.

    Example:
        >>> to_prior = register(current, prior, ct.lungs(current))
        >>> to_prior.map_point(finding.position_mm, finding.diameter_mm).position_mm
    """
    source.require_millimetres()
    target.require_millimetres()
    lung_bounds = source.crop(lungs.box(source)).get_bounds()
    shift = _estimate_translation(source, target, lung_bounds)
    corners = lung_bounds[0] + np.vstack([np.zeros(3), 100 * np.eye(3)])
    registration = failed_registration = Registration(
        source, target, corners, corners + shift, np.zeros(len(corners), bool)
    )
    source_image, target_image = (
        _crop_to_itk_image(source, lung_bounds, 3),
        _crop_to_itk_image(target, lung_bounds + shift + 45 * _CORNER_SIGNS, 3),
    )
    images = {3: (source_image, target_image), 6: (_shrink_image(source_image, 2), _shrink_image(target_image, 2))}
    for level in _LEVELS:
        if not (refined := _refine_registration(registration, *images[level.spacing_mm], lungs, level)):
            return failed_registration
        registration = refined
    return registration


def _estimate_translation(source: Scan, target: Scan, lung_bounds: np.ndarray) -> np.ndarray:
    """Tests all translations, since headers do not record it and a scan may show only part of the lungs."""
    source_image, target_image = (
        _crop_to_itk_image(source, lung_bounds + 15 * _CORNER_SIGNS, 3, step=5),
        _crop_to_itk_image(target, target.get_bounds(), 3, step=5),
    )
    fixed, moving = (
        sitk.GetImageFromArray(sitk.GetArrayFromImage(image).clip(-1000, 100)) for image in (target_image, source_image)
    )
    overlap = np.prod(np.minimum(source_image.GetSize(), target_image.GetSize())) // 3
    scores = sitk.GetArrayFromImage(sitk.FFTNormalizedCorrelation(fixed, moving, int(overlap)))
    peak = np.unravel_index(scores.argmax(), scores.shape)[::-1] - np.array(source_image.GetSize()) + 1
    return target_image.GetOrigin() + peak * source_image.GetSpacing() - source_image.GetOrigin()


def _refine_registration(
    registration: Registration, source_image: sitk.Image, target_image: sitk.Image, lungs: Lungs, level: _Level
) -> Registration | None:
    fixed, moving = (
        sitk.GetArrayFromImage(source_image),
        _resample_image(target_image, source_image, registration._build_transform(source_image)),
    )
    fixed, moving = (
        _compute_vessel_features(image, level.spacing_mm) if level.use_vessels else _compute_shape_features(image)
        for image in (fixed, moving)
    )
    # A low-discrepancy (R3) sequence: every prefix of it is evenly distributed.
    centres = (np.outer(np.arange(level.block_count * 10), 1.2207440846 ** -np.arange(1, 4)) % 1 * fixed.shape).astype(
        int
    )
    points = centres[:, ::-1] * level.spacing_mm + source_image.GetOrigin()
    inside = np.flatnonzero(dataclasses.replace(lungs, mask=lungs.unwidened).contains(points))[: level.block_count]
    inside = inside[_is_imaged(registration.target, registration(points[inside]))]
    if len(inside) < _MIN_BLOCK_COUNT:
        return None
    centres, points = centres[inside], points[inside]
    scores = block_matching.compute_correlations(fixed, moving, centres, level.block_size, level.max_shift)
    unregularized_shifts = shifts = block_matching.find_peaks(scores)[0]
    # Increasing regularisation towards neighbouring shifts corrects ambiguous matches along a wall or a vessel.
    for penalty_weight in (0.003, 0.015, 0.06):
        shifts, correlations = block_matching.find_peaks(
            scores, _fit_spline(points, shifts, 4 * level.smoothing)(points), penalty_weight
        )
    smoothing = level.smoothing / np.clip(correlations, 0.05, 1) ** 2
    inliers = (
        np.linalg.norm(unregularized_shifts - _fit_spline(points, shifts, 4 * smoothing)(points), axis=1)
        * level.spacing_mm
        < _INLIER_TOLERANCE_MM
    )
    matches = registration(points + shifts[:, ::-1] * level.spacing_mm)
    return Registration(
        registration.source, registration.target, points, matches, inliers & (correlations > 0.4), smoothing
    )


def _fit_spline(points: np.ndarray, values: np.ndarray, smoothing: float | np.ndarray) -> interpolate.RBFInterpolator:
    """In three dimensions, the thin-plate spline has a linear kernel."""
    return interpolate.RBFInterpolator(points, values, smoothing=smoothing, kernel="linear", degree=1)


def _compute_shape_features(voxels: np.ndarray) -> np.ndarray:
    return np.clip(voxels, -1000, -200) + 600


def _compute_vessel_features(voxels: np.ndarray, spacing_mm: float) -> np.ndarray:
    """Returns the local contrast inside the lungs, which is independent of inspiration depth and the chest wall."""
    width = int(_WALL_MM / spacing_mm) | 1
    lung = ndimage.minimum_filter(~ndimage.minimum_filter(voxels > _WALL_HU, width), width + 2)
    weights, sums = (ndimage.uniform_filter(values, width + 2) for values in (lung.astype(np.float32), voxels * lung))
    return np.tanh((voxels - sums / np.maximum(weights, 1e-3)) / _VESSEL_HU) * lung * _VESSEL_HU


def _is_imaged(scan: Scan, positions_mm: np.ndarray) -> np.ndarray:
    """Returns which positions are inside the scan and not in the constant padding around its field of view."""
    inside = scan.contains(positions_mm)
    neighbourhoods = patches(scan, positions_mm[inside], 5).reshape(-1, 5**3)
    inside[inside] = (np.ptp(neighbourhoods, axis=1) > 0) | (neighbourhoods[:, 0] > AIR + 50)
    return inside


def _crop_to_itk_image(scan: Scan, corners_mm: np.ndarray, shrink: int = 1, step: int = 1) -> sitk.Image:
    """Crops `scan` to `corners_mm`, clipped to its bounds; takes every `step`-th voxel and bins by `shrink`."""
    last = np.array(scan.voxels.shape) - 1
    start, stop = np.clip(scan.grid.to_index(corners_mm), 0, last).astype(int)
    image = sitk.GetImageFromArray(scan.voxels[tuple(map(slice, start, stop + 1, [step] * 3))])
    image.SetOrigin(scan.grid.to_world(start)[0].tolist())
    image.SetSpacing([step] * 3)
    return sitk.Cast(_shrink_image(image, shrink), sitk.sitkFloat32)


def _shrink_image(image: sitk.Image, factor: int) -> sitk.Image:
    return sitk.BinShrink(image, [min(factor, size) for size in image.GetSize()])


def _create_reference_image(origin: np.ndarray, spacing_mm: float, size: list[int]) -> sitk.Image:
    reference = sitk.Image(size, sitk.sitkUInt8)
    reference.SetOrigin(origin.tolist())
    reference.SetSpacing([spacing_mm] * 3)
    return reference


def _resample_image(image: sitk.Image, reference: sitk.Image, transform: sitk.Transform) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.Resample(image, reference, transform, useNearestNeighborExtrapolator=True))
