"""Converts axis-aligned boxes to spheres in LPS millimetres."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd

from keras_nodules import ct, tables
from keras_nodules.errors import InputError, UsageError
from keras_nodules.importers import cases

COORDINATE_SYSTEMS = ("lps", "ras", "voxel")
# MONAI's names for the order of a box's six numbers. Each function maps (n, 6) boxes to their centres and sizes.
BOX_MODES: dict[str, Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "cccwhd": lambda boxes: (boxes[:, :3], boxes[:, 3:]),
    "xyzwhd": lambda boxes: (boxes[:, :3] + boxes[:, 3:] / 2, boxes[:, 3:]),
    "xyzxyz": lambda boxes: ((boxes[:, :3] + boxes[:, 3:]) / 2, boxes[:, 3:] - boxes[:, :3]),
    "xxyyzz": lambda boxes: ((boxes[:, ::2] + boxes[:, 1::2]) / 2, boxes[:, 1::2] - boxes[:, ::2]),
}
_MAX_SIDE_MM = 200  # Larger than any lung tumour: such a side is a coordinate that was read as a size.


@dataclasses.dataclass(frozen=True)
class BoxFormat:
    """The convention of a file's boxes.

    Attributes:
        box_mode: A key of `BOX_MODES`.
        coordinates: `lps` or `ras` for millimetres, or `voxel` for the column, row and slice index as stored.

    Raises:
        UsageError: A value is unknown.
    """

    box_mode: str
    coordinates: str

    def __post_init__(self) -> None:
        for name, choices in [("box_mode", BOX_MODES), ("coordinates", COORDINATE_SYSTEMS)]:
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} must be one of {', '.join(choices)}; received {getattr(self, name)!r}")

    def to_spheres(
        self, boxes: np.ndarray, layout: ct.Layout, location: str, *, is_size_mm: bool = False
    ) -> pd.DataFrame:
        """Converts the boxes of one scan.

        Args:
            boxes: An (n, 6) array.
            layout: The scan's stored geometry.
            location: The file and the scan, for error messages.
            is_size_mm: Whether the sizes are millimetres even if the positions are voxel indices.

        Returns:
            A table with `tables.SPHERE`. A diameter is that of a sphere with the volume of the inscribed ellipsoid.

        Raises:
            InputError: A box has an implausible size, or its centre is outside the scan.
        """
        centres, sizes = BOX_MODES[self.box_mode](boxes)
        if self.coordinates == "ras":
            centres = centres * (-1, -1, 1)
        elif self.coordinates == "voxel":
            i, j, k = centres.T
            slice_indices = np.arange(layout.shape[0])
            levels = k + np.interp(k, slice_indices, layout.levels - slice_indices)
            centres = layout.origin + np.column_stack([levels, j, i]) @ layout.steps
            sizes = sizes if is_size_mm else sizes * layout.spacing[::-1]
        for is_valid, requirement in [
            (((sizes > 0) & (sizes <= _MAX_SIDE_MM)).all(axis=1), f"have sides above 0 and up to {_MAX_SIDE_MM} mm"),
            (cases.compute_inside_mask(layout, centres), "have its centre inside the scan"),
        ]:
            if not is_valid.all():
                box = ", ".join(f"{value:g}" for value in boxes[~is_valid][0])
                convention = f"{self.box_mode} with --coordinates={self.coordinates}"
                raise InputError(location, f"a box must {requirement}; found ({box}), read as {convention}")
        return pd.DataFrame(np.c_[centres, np.cbrt(sizes.prod(axis=1))], columns=tables.SPHERE)
