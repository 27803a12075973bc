"""Coverage checks: the reasons for review when a scan does not show two complete, aerated lungs."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy import ndimage

from keras_nodules.ct.lung_segmentation import COARSE_SPACING_MM, COARSE_VOXEL_ML, DENSE_HU, is_diffusely_opacified
from keras_nodules.ct.morphology import close, compute_squared_distance, dilate, erode, fill_holes, get_bounding_box

_VOXEL_AREA_CM2 = COARSE_SPACING_MM**2 / 100
_MAX_AXIAL_TRUNCATION_CM2 = 5  # a smaller area removes only a few millimetres of an apex
_MAX_LATERAL_TRUNCATION_CM2 = 10
_WIDTH_MM = (70, 380)  # of both lungs, from a newborn to the largest adult
_MAX_HEIGHT_MM = 400
_MIN_VOLUME_RATIO = {"right": 0.75, "left": 0.55}  # to the other lung; typically 1.15 and 0.87
_MAX_APEX_OFFSET_MM = 21
_MAX_BASE_OFFSET_MM = 45
_MIN_RECESS_DEPTH_MM = 15  # below the dome of a diaphragm that is merely high
_PLEURAL_AIR_HU, _EMPHYSEMA_HU = -965, -930  # upper limits for the mean of a 9 mm cube
_MAX_PLEURAL_AIR_FRACTION = 0.12  # of one side; a large bulla gives 0.09
_MAX_ANTERIOR_BONE_RATIO = 1.5  # to posterior bone; up to 0.45 with contrast in the heart
_MAX_DENSE_FRACTION = 0.12  # expiration gives up to 0.06
_BONE_HU = 150
_MAX_RIB_DISTANCE_MM = 15  # a lung's surface is 4 to 7 mm from the nearest rib

LungPair = Mapping[str, np.ndarray]
"""The mask of each lung, under the keys `right` and `left`."""


def check_truncation(lungs: LungPair, padding_mask: np.ndarray) -> list[str]:
    """Checks whether the edge of the field of view truncates the lungs.

    Args:
        lungs: The lung masks, with a margin around the lungs except where the image ends.
        padding_mask: The voxels outside the field of view, on the same grid.

    Returns:
        One reason for review per truncated edge: top, base or side.
    """
    outside = np.pad(padding_mask, 1, constant_values=True)
    above, below = outside[2:, 1:-1, 1:-1], outside[:-2, 1:-1, 1:-1]
    beside = outside[1:-1, 2:, 1:-1] | outside[1:-1, :-2, 1:-1] | outside[1:-1, 1:-1, 2:] | outside[1:-1, 1:-1, :-2]
    edges = [
        (above & ~beside, _MAX_AXIAL_TRUNCATION_CM2, "the top of {} is outside the image, and was not examined"),
        (below & ~beside, _MAX_AXIAL_TRUNCATION_CM2, "the base of {} is outside the image, and was not examined"),
        (beside, _MAX_LATERAL_TRUNCATION_CM2, "the field of view truncates part of {}, which was not examined"),
    ]
    return [
        template.format(_format_sides(truncated_sides))
        for edge, limit, template in edges
        if (truncated_sides := [side for side, lung in lungs.items() if (lung & edge).sum() * _VOXEL_AREA_CM2 > limit])
    ]


def check_aeration(lungs: LungPair, coarse: np.ndarray, *, is_complete: bool) -> list[str]:
    """Checks for missing, non-aerated or opacified lung inside the image, and for a wrong orientation.

    Args:
        lungs: The lung masks.
        coarse: HU on the same 3 mm grid.
        is_complete: Whether the lungs are free of truncation. Sizes and levels are checked only then.

    Returns:
        The reasons for review.
    """
    missing_sides = [side for side, lung in lungs.items() if not lung.any()]
    reasons = [f"no {side} lung was found: it is non-aerated, resected or outside the image" for side in missing_sides]
    if is_complete and not missing_sides:
        reasons = list(_check_geometry(lungs, coarse)) or list(_check_volume_loss(lungs, coarse))
    reasons += [
        f"the {side} hemithorax has {volume_ml:.0f} ml of air without vessels: a pneumothorax or a giant bulla"
        for side, lung in lungs.items()
        if lung.any()
        and (volume_ml := _measure_pleural_air_ml(lung, coarse))
        > _MAX_PLEURAL_AIR_FRACTION * lung.sum() * COARSE_VOXEL_ML
    ]
    if opacified_sides := [
        side
        for side, lung in lungs.items()
        if lung.any()
        and (is_diffusely_opacified(lung, coarse) or _compute_dense_fraction(lung, coarse) > _MAX_DENSE_FRACTION)
    ]:
        reasons.append(
            f"much of {_format_sides(opacified_sides)} has ground-glass opacity or consolidation,"
            " which can hide nodules"
        )
    return reasons


def _format_sides(sides: list[str]) -> str:
    return "both lungs" if len(sides) == 2 else f"the {sides[0]} lung"


def _check_geometry(lungs: LungPair, coarse: np.ndarray) -> Iterator[str]:
    """Detects an image that was saved from a bare array, without its spacing and axis order."""
    both = lungs["right"] | lungs["left"]
    box = get_bounding_box(both)
    both = both[box]
    height, depth, width = (COARSE_SPACING_MM * size for size in both.shape)
    fifth = len(both) // 5 + 1
    lateral_extent = np.abs(np.arange(both.shape[2]) - (both.shape[2] - 1) / 2) * both.any(axis=1)
    if not (_WIDTH_MM[0] < width < _WIDTH_MM[1] and 0.58 * width < height < _MAX_HEIGHT_MM and depth < 1.2 * width):
        yield (
            f"the lungs are {width} mm wide, {depth} mm deep and {height} mm high, which is implausible:"
            " the image's voxel size or axes may be wrong, and so may every size and position"
        )
    elif lateral_extent[-fifth:].max() > 1.1 * lateral_extent[:fifth].max() + 1:
        yield "the lungs are widest at the top: the image may be upside down, or their bases non-aerated"
    elif _is_spine_anterior(coarse[box]):
        yield "the spine is anterior: the image may be rotated by 180 degrees, which swaps left and right"


def _is_spine_anterior(chest: np.ndarray) -> bool:
    """Compares the bone in the anterior and the posterior third of the midline, in HU cropped to the lungs.

    The spine is in every slice, unlike contrast in the heart, so the lower quartile of the slices is compared.
    """
    depth, width = (size // 3 for size in chest.shape[1:])
    bone = chest[:, :, width:-width] > _BONE_HU
    anterior, posterior = (np.percentile(part.sum(axis=(1, 2)), 25) for part in (bone[:, :depth], bone[:, -depth:]))
    return bool(anterior > _MAX_ANTERIOR_BONE_RATIO * posterior)


def _check_volume_loss(lungs: LungPair, coarse: np.ndarray) -> Iterator[str]:
    """Compares each lung with the other and with the ribs, since non-aerated lung resembles soft tissue."""
    z_ranges = {side: COARSE_SPACING_MM * np.percentile(np.nonzero(lung)[0], [2, 99.5]) for side, lung in lungs.items()}
    bone_distance = COARSE_SPACING_MM * np.sqrt(
        compute_squared_distance(coarse > _BONE_HU, _MAX_RIB_DISTANCE_MM / COARSE_SPACING_MM + 1)
    )
    for side, other in [("right", "left"), ("left", "right")]:
        volume_ml, other_volume_ml = (lungs[name].sum() * COARSE_VOXEL_ML for name in (side, other))
        base, apex = z_ranges[side] - z_ranges[other]
        if volume_ml < _MIN_VOLUME_RATIO[side] * other_volume_ml:
            extent = "most" if volume_ml < 0.35 * other_volume_ml else "part"
            volumes = f"it has {volume_ml:.0f} ml, the other {other_volume_ml:.0f}"
            yield f"{extent} of the {side} lung is non-aerated or resected: {volumes}"
        elif apex < -_MAX_APEX_OFFSET_MM:
            yield f"the top of the {side} lung is non-aerated or resected: it ends {-apex:.0f} mm below the {other}"
        elif base > _MAX_BASE_OFFSET_MM and _measure_recess_depth_mm(lungs[side]) < _MIN_RECESS_DEPTH_MM:
            yield f"the base of the {side} lung may be non-aerated: it ends {base:.0f} mm above the {other}"
        elif _has_posterior_gap(lungs[side], bone_distance, side):
            yield f"the {side} lung does not reach the posterior ribs: an effusion or non-aerated lung lies between"


def _measure_recess_depth_mm(lung: np.ndarray) -> float:
    """Returns how far the posterior third of `lung` extends below the dome of the diaphragm.

    An effusion or a non-aerated lower lobe fills this costophrenic recess, and a high diaphragm does not.
    """
    lung = lung[get_bounding_box(lung)]
    base_mm, heights = COARSE_SPACING_MM * lung.argmax(axis=0), lung.sum(axis=0)
    posterior = np.s_[-len(heights) // 3 :]
    dome_mm = np.percentile(base_mm[heights > heights.max() / 2], 75)
    return float(dome_mm - np.percentile(base_mm[posterior][heights[posterior] > 0], 10))


def _measure_pleural_air_ml(lung: np.ndarray, coarse: np.ndarray) -> float:
    """Returns the volume of the largest region of pure air in `lung`, whose mask includes any pneumothorax.

    Pleural air has a sharp boundary. Diffuse emphysema lies mostly above `_PLEURAL_AIR_HU`, and gives 0.
    """
    box = get_bounding_box(lung)
    smoothed = np.where(lung[box], ndimage.uniform_filter(coarse[box], 3), 0)
    air = smoothed < _PLEURAL_AIR_HU
    if 2 * np.count_nonzero(air) <= np.count_nonzero(smoothed < _EMPHYSEMA_HU):
        return 0
    air = dilate(air, 1.8)
    return float(np.bincount(ndimage.label(air)[0][air]).max() * COARSE_VOXEL_ML)


def _has_posterior_gap(lung: np.ndarray, bone_distance: np.ndarray, side: str) -> bool:
    """Returns whether only the posterior surface is far from bone. The lateral one shows that ribs are visible."""
    low, high = np.percentile(np.nonzero(lung)[0], [10, 70]).astype(int)
    levels = slice(low, high + 1)
    z, y, x = np.nonzero(lung[levels])
    gaps = []
    for outward in (y, x if side == "left" else lung.shape[2] - x):
        furthest = np.zeros(len(lung), int)
        np.maximum.at(furthest, z, outward)
        gaps.append(np.median(bone_distance[levels][z, y, x][outward == furthest[z]]))
    posterior_gap, lateral_gap = gaps
    return posterior_gap > _MAX_RIB_DISTANCE_MM > lateral_gap


def _compute_dense_fraction(lung: np.ndarray, coarse: np.ndarray) -> float:
    """Returns the fraction of `lung` above `DENSE_HU`, ignoring structures as thin as vessels."""
    box = get_bounding_box(lung, margin=1)
    filled = fill_holes(close(lung[box], 4))
    return dilate(erode(erode(filled, 1) & (coarse[box] > DENSE_HU), 1.5), 1.5).sum() / filled.sum()
