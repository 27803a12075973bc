"""The lung mask of a scan: the detection region, left and right labels, and reasons for review."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from keras_nodules.ct import coverage, lung_segmentation, metal_artifacts
from keras_nodules.ct.lung_segmentation import COARSE_SPACING_MM
from keras_nodules.ct.morphology import average_blocks, close, dilate, erode, fill_holes, get_bounding_box
from keras_nodules.ct.scan import Box, Grid, Scan
from keras_nodules.errors import InputError

_CLOSING_RADIUS_MM = 18  # radius of the closing that includes juxtapleural nodules
_MARGIN_MM = 6
_EDGE_HU = -250  # the threshold that matches manual lung contours


@dataclasses.dataclass(frozen=True, eq=False)
class Lungs:
    """The region in which nodules are detected. Only `lungs` sets the optional attributes.

    Attributes:
        mask: Booleans (z, y, x) on `grid`, closed and dilated to include juxtapleural and hilar nodules.
        grid: The world geometry of all the masks.
        tight: The lung segmentation before closing and dilation.
        left: The part of `tight` that is the patient's left lung.
        review: The reasons why the mask does not cover two complete, aerated lungs. Usually empty.
        padding_mask: The voxels outside the field of view if the lungs are truncated, otherwise None.
    """

    mask: np.ndarray = dataclasses.field(repr=False)
    grid: Grid
    tight: np.ndarray | None = dataclasses.field(default=None, repr=False)
    left: np.ndarray | None = dataclasses.field(default=None, repr=False)
    review: tuple[str, ...] = ()
    padding_mask: np.ndarray | None = dataclasses.field(default=None, repr=False)

    @property
    def unwidened(self) -> np.ndarray:
        """The lung segmentation before closing and dilation, or `mask` if there is none."""
        return self.mask if self.tight is None else self.tight

    def contains(self, positions_mm: ArrayLike) -> np.ndarray:
        """Tests which positions lie inside `mask`.

        Args:
            positions_mm: (n, 3) positions (x, y, z).

        Returns:
            (n,) booleans.
        """
        inside, indices = self.grid.find_nearest_voxels(positions_mm, self.mask.shape)
        inside[inside] = self.mask[tuple(indices.T)]
        return inside

    def is_at_truncation(self, scan: Scan, positions_mm: ArrayLike, radii_mm: ArrayLike) -> np.ndarray:
        """Tests which spheres reach the edge of the field of view.

        Args:
            scan: The scan that was segmented.
            positions_mm: (n, 3) sphere centres (x, y, z).
            radii_mm: (n,) sphere radii.

        Returns:
            (n,) booleans; all False if the lungs are not truncated.
        """
        positions = np.reshape(positions_mm, (-1, 3))
        touches_edge = np.zeros(len(positions), bool)
        if self.padding_mask is not None:
            for direction in np.vstack([np.eye(3), -np.eye(3)]):
                surface_points = positions + np.reshape(radii_mm, (-1, 1)) * direction
                touches_edge |= ~scan.contains(surface_points) | Lungs(self.padding_mask, self.grid).contains(
                    surface_points
                )
        return touches_edge

    def sides(self, positions_mm: ArrayLike) -> list[str]:
        """Assigns each position to the nearer lung.

        Args:
            positions_mm: (n, 3) positions (x, y, z).

        Returns:
            The patient's `left` or `right` for each position.
        """
        lung_indices = np.argwhere(self.unwidened).astype(np.float32)
        is_left = lung_indices[:, 2] > np.median(lung_indices[:, 2]) if self.left is None else self.left[self.unwidened]
        nearest = (np.square(lung_indices - index).sum(axis=1).argmin() for index in self.grid.to_index(positions_mm))
        return ["left" if is_left[voxel] else "right" for voxel in nearest]

    def zones(self, positions_mm: ArrayLike) -> list[str]:
        """Assigns each position to a third of the lungs' height. A zone is not a lobe.

        Args:
            positions_mm: (n, 3) positions (x, y, z).

        Returns:
            `upper`, `middle` or `lower` for each position.
        """
        z_range = get_bounding_box(self.unwidened)[0]
        borders = np.linspace(z_range.start - 0.5, z_range.stop - 0.5, 4)[1:3]
        return [("lower", "middle", "upper")[n] for n in np.digitize(self.grid.to_index(positions_mm)[:, 0], borders)]

    def box(self, scan: Scan, margin_mm: float = 0) -> Box:
        """Computes the bounding box of `mask` in a scan.

        Args:
            scan: The scan that the box indexes.
            margin_mm: The margin to add on every side.

        Returns:
            Three slices (z, y, x) of `scan.voxels`.
        """
        mask_box = get_bounding_box(self.mask)
        edges = self.grid.to_world(
            [[axis_slice.start - 0.5 for axis_slice in mask_box], [axis_slice.stop - 0.5 for axis_slice in mask_box]]
        )
        start, stop = np.ceil(scan.grid.to_index(edges + np.array([[-margin_mm], [margin_mm]]))).astype(int)
        return tuple(map(slice, *np.clip([start, stop], 0, scan.voxels.shape).tolist()))

    def on(self, scan: Scan, *, widened: bool = True) -> np.ndarray:
        """Resamples the mask to the grid of a scan.

        Args:
            scan: The target scan.
            widened: If False, uses the segmentation before closing and dilation, and refines its boundary by
                thresholding the scan's finer voxels.

        Returns:
            Booleans with the shape of `scan.voxels`.
        """
        if widened or self.tight is None:
            return self._upsample_mask(self.mask, scan)
        dilated = self._upsample_mask(dilate(self.tight, 1) & self.mask, scan)
        return self._upsample_mask(erode(self.tight, 1), scan) | (dilated & (scan.voxels < _EDGE_HU))

    def _upsample_mask(self, mask: np.ndarray, scan: Scan) -> np.ndarray:
        mask = np.pad(mask, 1)
        origin_index = self.grid.to_index(scan.grid.origin)[0]
        for axis in (2, 1, 0):
            index = origin_index[axis] + np.arange(scan.voxels.shape[axis]) * scan.grid.spacing / self.grid.spacing
            mask = mask.take(np.floor(index + 1.5).astype(int), axis, mode="clip")
        return mask


def lungs(scan: Scan) -> Lungs:
    """Segments the lungs on a 3 mm grid, and checks their coverage.

    Args:
        scan: A scan at 1 mm.

    Returns:
        The lung masks and the reasons for review.

    Raises:
        InputError: The scan shows no lungs.
        UsageError: The scan has another spacing.

    Example:
        >>> ct.lungs(ct.read(ct.phantom()[0])).sides([(50, 0, 0)])
        ['left']
    """
    scan.require_millimetres()
    coarse = average_blocks(scan.voxels, COARSE_SPACING_MM)
    padding_mask = lung_segmentation.segment_padding(coarse)
    body_mask = lung_segmentation.segment_body(coarse)
    right, left = lung_segmentation.segment_lungs(coarse, body_mask, ~padding_mask)
    if not (right | left).any():
        size = " x ".join(map(str, scan.voxels.shape[::-1]))
        raise InputError(scan.name, f"no lungs found in its {size} mm; it is not a chest CT, or only a small crop")

    box = get_bounding_box(right | left, margin=_MARGIN_MM // COARSE_SPACING_MM + 2)
    coarse, padding_mask, right, left = coarse[box], padding_mask[box], right[box], left[box]
    tight = right | left
    cavity = fill_holes(
        close(right, _CLOSING_RADIUS_MM / COARSE_SPACING_MM) | close(left, _CLOSING_RADIUS_MM / COARSE_SPACING_MM)
    )
    # Exclude the skin, which is within _MARGIN_MM of the lungs in a thin patient.
    outside = (
        (coarse < lung_segmentation.PLEURA_HU)
        & ~dilate(cavity, 1)
        & (lung_segmentation.count_enclosing_directions(body_mask)[box] < 4)
    )
    mask = cavity | (dilate(cavity, _MARGIN_MM / COARSE_SPACING_MM) & ~dilate(outside, 1.8))
    grid = scan.grid.shift_origin(
        [axis_slice.start * COARSE_SPACING_MM + (COARSE_SPACING_MM - 1) / 2 for axis_slice in box],
        spacing=COARSE_SPACING_MM,
    )
    lung_masks = {"right": right, "left": left}
    truncations = coverage.check_truncation(lung_masks, padding_mask)
    review = (
        *truncations,
        *coverage.check_aeration(lung_masks, coarse, is_complete=not truncations),
        *metal_artifacts.check_metal_streaks(scan, erode(tight, 1), grid),
    )
    return Lungs(mask, grid, tight, left, review, padding_mask if truncations else None)
