"""Rule-based lung segmentation on HU at 3 mm, which excludes ambient air, the table, the airways and bowel gas.

Lung is air that contains vessels, or air that the body encloses and that is denser than gas. No rule assumes the
table's position or the patient's orientation on it.
"""

import numpy as np
from scipy import ndimage

from keras_nodules.ct.morphology import close, dilate, erode, get_bounding_box, grow_regions
from keras_nodules.ct.scan import AIR

COARSE_SPACING_MM = 3  # A 3 mm box filter has a standard deviation of 0.87 mm, so it also smooths.
COARSE_VOXEL_ML = COARSE_SPACING_MM**3 / 1000

PLEURA_HU = -300  # a boundary voxel below this is mostly lung
_AIR_HU = -480  # midway between lung and chest wall
DENSE_HU = -600  # above aerated lung, even in expiration
_GROUND_GLASS_HU = (DENSE_HU, -220)  # diseased lung; fat is denser, even with streak artefacts
_MAX_DENSE_VOXEL_FRACTION = 0.4  # expiration gives up to 0.29
_MIN_OPACIFIED_LUNG_ML = 300  # more than the contents of the bowel that resemble lung
_GAS_HU = -940
_VESSEL_CONTRAST_HU = 80  # a vessel is this much denser than what lies 6 mm above and below it
_MIN_VESSEL_FRACTION = 0.013  # 0.03 or more in lung, and under 0.01 in gas and foam, even with noise
_MAX_AIRWAY_MM2 = 700
_MIN_CORE_ML = 15
_MAX_MEDIASTINUM_RATIO = 0.6  # of the sagittal area between two lungs to that through the smaller one
_CLOSING_RADIUS_MM = 6  # radius of the closing that includes vessels

_IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def segment_padding(coarse: np.ndarray) -> np.ndarray:
    """Segments the padding around the field of view: low, noise-free regions that touch a slice's border.

    Args:
        coarse: HU (z, y, x) at 3 mm.

    Returns:
        A mask with the shape of `coarse`.
    """
    constant = (coarse == np.roll(coarse, 1, axis=1)) & (coarse == np.roll(coarse, 1, axis=2))
    blank = (coarse <= AIR) | (constant & (coarse < _GAS_HU))
    labels, _ = ndimage.label(np.pad(blank, ((0, 0), (1, 1), (1, 1)), constant_values=True), _IN_PLANE)
    return labels[:, 1:-1, 1:-1] == labels[:, :1, :1]


def segment_body(coarse: np.ndarray) -> np.ndarray:
    """Segments soft tissue and bone, eroded by one voxel to remove blankets and the table's shell.

    Args:
        coarse: HU (z, y, x) at 3 mm.

    Returns:
        A mask with the shape of `coarse`.
    """
    eroded = erode(coarse > _GROUND_GLASS_HU[1], 1)
    labels, _ = ndimage.label(eroded)
    sizes = np.bincount(labels[eroded], minlength=1)
    return (sizes > 0.2 * sizes.max())[labels]  # a small field of view can disconnect heart and spine


def count_enclosing_directions(body_mask: np.ndarray) -> np.ndarray:
    """Counts the in-plane directions in which the body encloses each voxel.

    Args:
        body_mask: The result of `segment_body`.

    Returns:
        uint8 counts from 0 to 4, with the shape of `body_mask`.
    """
    enclosure_counts = np.zeros(body_mask.shape, np.uint8)
    for axis in (1, 2):
        enclosure_counts += np.logical_or.accumulate(body_mask, axis)
        enclosure_counts += np.flip(np.logical_or.accumulate(np.flip(body_mask, axis), axis), axis)
    return enclosure_counts


def segment_lungs(coarse: np.ndarray, body_mask: np.ndarray, field_of_view: np.ndarray) -> list[np.ndarray]:
    """Segments each lung, including its vessels.

    Args:
        coarse: HU (z, y, x) at 3 mm.
        body_mask: The result of `segment_body`.
        field_of_view: The voxels that are not padding.

    Returns:
        The masks of the right and the left lung. Either may be empty.
    """
    ground_glass = (coarse > _GROUND_GLASS_HU[0]) & (coarse < _GROUND_GLASS_HU[1])
    air = (coarse < _AIR_HU) | dilate(erode(ground_glass, 1), 1)  # thicker than any blurred edge
    lung_masks = _segment_lung_pair(air & field_of_view, coarse, body_mask, field_of_view)
    if all(lung.any() and not is_diffusely_opacified(lung, coarse) for lung in lung_masks):
        return lung_masks
    # Patchy opacity is as thin as an edge, so it has fragmented the lungs. This pass is less specific.
    air |= ground_glass | (ndimage.uniform_filter(coarse, 3) < PLEURA_HU)
    opacified_masks = _segment_lung_pair(air & field_of_view, coarse, body_mask, field_of_view)
    has_opacified_lung = any(
        lung.sum() * COARSE_VOXEL_ML > _MIN_OPACIFIED_LUNG_ML and is_diffusely_opacified(lung, coarse)
        for lung in opacified_masks
    )
    return opacified_masks if has_opacified_lung else lung_masks


def is_diffusely_opacified(lung: np.ndarray, coarse: np.ndarray) -> bool:
    """Tests whether more of a lung is above `DENSE_HU` than its vessels and its boundary explain.

    Args:
        lung: The mask of one lung.
        coarse: HU on the same grid.

    Returns:
        Whether the lung is opacified; False for an empty mask.
    """
    values = coarse[lung]
    return bool(np.count_nonzero(values > DENSE_HU) > _MAX_DENSE_VOXEL_FRACTION * len(values))


def _segment_lung_pair(
    air: np.ndarray, coarse: np.ndarray, body_mask: np.ndarray, field_of_view: np.ndarray
) -> list[np.ndarray]:
    """Returns the masks of the right and the left lung within the candidate voxels `air`."""
    cores = erode(air, 1.5)  # separates the lungs from the bronchi, and from gas behind a thin wall
    lung = _select_lung_cores(cores, coarse, count_enclosing_directions(body_mask))
    lung_masks = [np.zeros_like(lung), np.zeros_like(lung)]
    if lung.any():
        box = get_bounding_box(lung, margin=10)
        midline = (
            np.average(np.arange(body_mask.shape[2]), weights=body_mask[box[0]].sum(axis=(0, 1)) + 1e-9) - box[2].start
        )
        regions = grow_regions([*_split_lungs(lung[box], midline), cores[box] & ~lung[box]], air[box], steps=10)
        regions = grow_regions(regions, (coarse[box] < PLEURA_HU) & field_of_view[box], steps=1)
        for lung_mask, region in zip(lung_masks, regions, strict=False):
            lung_mask[box] = close(region, _CLOSING_RADIUS_MM / COARSE_SPACING_MM)
    return [lung_masks[0], lung_masks[1] & ~lung_masks[0]]


def _select_lung_cores(cores: np.ndarray, coarse: np.ndarray, enclosure_counts: np.ndarray) -> np.ndarray:
    """Filters 2D components first, so that an open mouth or a tracheostomy does not join lung to ambient air."""
    cores = cores & (enclosure_counts > 0)
    neighbour_max = np.maximum(np.roll(coarse, 2, axis=0), np.roll(coarse, -2, axis=0))
    features = [enclosure_counts[cores], coarse[cores] > _GAS_HU, (coarse - neighbour_max)[cores] > _VESSEL_CONTRAST_HU]

    labels = ndimage.label(cores, _IN_PLANE)[0][cores]
    voxel_counts, (enclosure, dense_fraction, vessel_fraction) = _compute_label_statistics(labels, features)
    airway = (voxel_counts * COARSE_SPACING_MM**2 < _MAX_AIRWAY_MM2) & (dense_fraction < 0.5)
    ambient_air = (enclosure <= 3) & (dense_fraction < 0.4) & (vessel_fraction < 1.5 * _MIN_VESSEL_FRACTION)
    is_retained = ~(airway | ambient_air)[labels]
    cores[cores] = is_retained

    labels = ndimage.label(cores)[0][cores]
    levels = np.nonzero(cores)[0]
    voxel_counts, (enclosure, dense_fraction, vessel_fraction, level) = _compute_label_statistics(
        labels, [*(feature[is_retained] for feature in features), levels]
    )
    enclosed = (enclosure > 3.5) & ((vessel_fraction > _MIN_VESSEL_FRACTION) | (dense_fraction > 0.5))
    truncated = (vessel_fraction > _MIN_VESSEL_FRACTION) & (
        dense_fraction > np.where(enclosure > 1.4, 0.45, 0.9)
    )  # blanket folds resemble vessels
    lung = (enclosed | truncated) & (voxel_counts * COARSE_VOXEL_ML >= _MIN_CORE_ML)
    if lung.any():  # bowel and pillows can resemble lung, so compare each component with the largest
        largest = np.argmax(voxel_counts * lung)
        low, high = np.percentile(levels[labels == largest], [5, 100])
        lung &= (level >= low) & (level <= high) & (enclosure > enclosure[largest] - 1.7)
    cores[cores] = lung[labels]
    return cores


def _compute_label_statistics(labels: np.ndarray, features: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the voxel count of each label, and the mean of each feature per label."""
    voxel_counts = np.bincount(labels)
    return voxel_counts, [np.bincount(labels, feature) / np.maximum(voxel_counts, 1) for feature in features]


def _split_lungs(lung: np.ndarray, midline: float) -> list[np.ndarray]:
    """Returns the cores of the right and the left lung. Touching lungs are eroded until they separate."""
    z, _, x = np.nonzero(lung)
    eroded = lung
    for erosion_count in range(6):
        labels, _ = ndimage.label(eroded)
        x_indices = np.nonzero(eroded)[2]
        voxel_counts, (left_fraction, centre) = _compute_label_statistics(
            labels[eroded], [x_indices > midline, x_indices]
        )
        first, second = np.argsort(-voxel_counts, kind="stable")[:2]
        if erosion_count:
            is_separated = (
                voxel_counts[second] > voxel_counts[first] / 10 and abs(centre[first] - centre[second]) > np.ptp(x) / 3
            )
            midline = (centre[first] + centre[second]) / 2 if is_separated else midline
        else:
            is_separated = not 0.15 < left_fraction[first] < 0.85
        if is_separated:
            left = (centre > midline)[labels] & eroded
            return grow_regions([eroded & ~left, left], lung, steps=12 if erosion_count else 0)
        if not (eroded := erode(eroded, 1)).any():
            break
    if (column := _find_mediastinum_column(lung)) is not None:
        left = lung & (np.arange(lung.shape[2]) > column)
        return [lung & ~left, left]
    # One lung across the middle, as in an image of half a chest. Its apex is medial to its centroid.
    is_left = x[z >= np.percentile(z, 95)].mean() < x.mean()
    return [lung & ~is_left, lung & is_left]


def _find_mediastinum_column(lung: np.ndarray) -> int | None:
    """Returns the x index of the deepest minimum between two maxima of the sagittal area, or None for one lung."""
    areas = ndimage.uniform_filter1d(lung.sum(axis=(0, 1)), 3)
    lower_peaks = np.minimum(np.maximum.accumulate(areas), np.maximum.accumulate(areas[::-1])[::-1])
    column = int(np.argmax(lower_peaks - areas))
    is_bilateral = lower_peaks[column] > areas.max() / 4
    return column if is_bilateral and areas[column] < _MAX_MEDIASTINUM_RATIO * lower_peaks[column] else None
