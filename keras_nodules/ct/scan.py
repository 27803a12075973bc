"""A scan on the 1 mm grid, and the conversion between its voxels and world positions."""

import dataclasses
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from keras_nodules.ct.source import Identifiers, Layout, Source, format_scan_name
from keras_nodules.errors import InputError, UsageError

AIR = -1024
METAL_HU = 2500  # above cortical bone, and below 3071, where 12-bit images saturate

Box = tuple[slice, ...]


def _to_coordinate_array(values: ArrayLike) -> np.ndarray:
    rows = np.asarray(values, np.float64)
    if rows.size and (rows.ndim > 2 or rows.shape[-1:] != (3,)):
        raise UsageError(f"positions and indices must have shape (n, 3); received {rows.shape}")
    return rows.reshape(-1, 3)


@dataclasses.dataclass(frozen=True)
class Grid:
    """An isotropic voxel grid along the LPS axes.

    Attributes:
        origin: The centre of voxel 0, as (x, y, z) in millimetres.
        spacing: The voxel size in millimetres.
    """

    origin: tuple[float, float, float]
    spacing: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "origin", tuple(float(value) for value in self.origin))

    def to_index(self, positions_mm: ArrayLike) -> np.ndarray:
        """Converts world positions to voxel indices.

        Args:
            positions_mm: (n, 3) positions (x, y, z).

        Returns:
            (n, 3) fractional indices (z, y, x).

        Raises:
            UsageError: `positions_mm` has another shape.
        """
        return ((_to_coordinate_array(positions_mm) - self.origin) / self.spacing)[:, ::-1]

    def to_world(self, indices: ArrayLike) -> np.ndarray:
        """Converts voxel indices to world positions.

        Args:
            indices: (n, 3) indices (z, y, x).

        Returns:
            (n, 3) positions (x, y, z) in millimetres.

        Raises:
            UsageError: `indices` has another shape.
        """
        return _to_coordinate_array(indices)[:, ::-1] * self.spacing + self.origin

    def shift_origin(self, index: ArrayLike, *, spacing: float | None = None) -> Grid:
        """Creates a grid whose voxel 0 lies at `index` of this grid.

        Args:
            index: The (z, y, x) index of the new origin.
            spacing: The new voxel size. Defaults to this grid's.

        Returns:
            The new grid.
        """
        return Grid(tuple(self.to_world(index)[0]), spacing or self.spacing)

    def find_nearest_voxels(self, positions_mm: ArrayLike, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Finds the nearest voxel of each position that lies inside an array on this grid.

        Args:
            positions_mm: (n, 3) positions (x, y, z).
            shape: The shape of the array.

        Returns:
            (n,) booleans that are True inside the array, and the (m, 3) integer indices of those positions.
        """
        indices = np.floor(self.to_index(positions_mm) + 0.5)
        inside = ((indices >= 0) & (indices < shape)).all(axis=1)
        return inside, indices[inside].astype(np.intp)


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """A CT volume resampled to an isotropic grid: 1 mm, unless another spacing was requested.

    Attributes:
        voxels: Hounsfield units as int16 (z, y, x).
        grid: The world geometry of `voxels`.
        id: The series UID or the file's stem.
        path: The source file or directory, for messages.
        slice_mm: The largest voxel spacing before resampling.
        source: The source that it was read from, or None for an in-memory image.
        stored: The geometry before resampling, or None if it was created from an array.
    """

    voxels: np.ndarray = dataclasses.field(repr=False)
    grid: Grid
    id: str = ""
    path: str = ""
    slice_mm: float = 1.0
    source: Source | None = dataclasses.field(default=None, repr=False)
    stored: Layout | None = dataclasses.field(default=None, repr=False)

    @property
    def name(self) -> str:
        """The scan's name in messages."""
        return format_scan_name(self.path, self.id) if self.path else self.id or "the scan"

    @property
    def identifiers(self) -> Identifiers:
        """The DICOM identifiers; all blank unless the source is DICOM."""
        return self.source.identifiers if self.source else Identifiers()

    @property
    def layout(self) -> Layout:
        """The geometry before resampling or, for a scan created from an array, that of the array."""
        if self.stored:
            return self.stored
        depth, height, width = self.voxels.shape
        steps = np.eye(3)[::-1] * self.grid.spacing
        return Layout((depth, height, width), np.array(self.grid.origin), steps, np.arange(depth))

    def require_millimetres(self) -> None:
        """Checks that the grid spacing is 1 mm.

        Raises:
            UsageError: The scan has another spacing.
        """
        if self.grid.spacing != 1:
            raise UsageError(f"scan must be read at 1 mm; received spacing_mm={self.grid.spacing:g}")

    def get_bounds(self) -> np.ndarray:
        """Returns the (2, 3) world positions of the first and the last voxel."""
        return self.grid.to_world([(0, 0, 0), np.array(self.voxels.shape) - 1])

    def contains(self, positions_mm: ArrayLike) -> np.ndarray:
        """Tests which positions lie inside the scan.

        Args:
            positions_mm: (n, 3) positions (x, y, z).

        Returns:
            (n,) booleans.
        """
        return self.grid.find_nearest_voxels(positions_mm, self.voxels.shape)[0]

    def get_patch_corners(self, positions_mm: ArrayLike, size: int = 48) -> np.ndarray:
        """Computes where the patch around each position starts.

        Args:
            positions_mm: (n, 3) patch centres (x, y, z).
            size: The side length of a patch in voxels.

        Returns:
            The (n, 3) index (z, y, x) of each patch's first voxel. It may lie outside the scan.
        """
        return np.floor(self.grid.to_index(positions_mm) - (size - 1) / 2 + 0.5).astype(int)

    def crop(self, box: Box) -> Self:
        """Crops the scan without copying its voxels or changing their world positions.

        Args:
            box: Three slices (z, y, x) without a step.

        Returns:
            A scan whose voxels are a view of this scan's.

        Raises:
            UsageError: `box` has another form, or selects no voxel.
        """
        if len(box) != 3 or any(axis_slice.step not in (None, 1) for axis_slice in box) or not self.voxels[box].size:
            raise UsageError(f"box must be three slices without a step that overlap the scan; received {box}")
        corner = [axis_slice.indices(size)[0] for axis_slice, size in zip(box, self.voxels.shape, strict=True)]
        return dataclasses.replace(self, voxels=self.voxels[box], grid=self.grid.shift_origin(corner))


def patches(scan: Scan, positions_mm: ArrayLike, size: int = 48) -> np.ndarray:
    """Extracts a cubic patch around each position.

    Voxels are copied, not interpolated, so each position is within half a voxel of its patch's centre. Voxels outside
    the scan are `AIR`.

    Args:
        scan: The scan.
        positions_mm: (n, 3) patch centres (x, y, z).
        size: The side length in voxels.

    Returns:
        float32 HU of shape (n, size, size, size, 1).

    Raises:
        UsageError: `size` is below 1.
        InputError: A position is outside the scan.

    Example:
        >>> image, nodules = ct.phantom()
        >>> ct.patches(ct.read(image), nodules[:, :3]).shape
        (3, 48, 48, 48, 1)
    """
    if size < 1:
        raise UsageError(f"size must be at least 1; received {size}")
    positions = _to_coordinate_array(positions_mm)
    outside = positions[~scan.contains(positions)]
    if len(outside):
        coordinates = ", ".join(f"{value:.1f}" for value in outside[0])
        raise InputError(scan.name, f"the position ({coordinates}) mm is outside the scan")
    batch = np.full((len(positions), size, size, size, 1), AIR, np.float32)
    for patch, corner in zip(batch, scan.get_patch_corners(positions, size), strict=True):
        start, stop = np.maximum(corner, 0), np.minimum(corner + size, scan.voxels.shape)
        patch[..., 0][tuple(map(slice, start - corner, stop - corner))] = scan.voxels[tuple(map(slice, start, stop))]
    return batch
