"""The segmentation mask of a finding."""

import base64
import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_nodules import ct


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """A binary mask in a bounding box around a finding.

    Attributes:
        voxels: Booleans, indexed (z, y, x).
        grid: The world geometry of `voxels`.
    """

    voxels: np.ndarray = dataclasses.field(repr=False)
    grid: ct.Grid

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self.grid == other.grid and np.array_equal(self.voxels, other.voxels)

    def __hash__(self) -> int:
        return hash((self.grid, self.voxels.shape))

    @property
    def volume_mm3(self) -> float:
        """The volume of the foreground voxels."""
        return float(np.count_nonzero(self.voxels) * self.grid.spacing**3)

    def positions(self) -> np.ndarray:
        """Returns the LPS centres of the foreground voxels, of shape (n, 3)."""
        return self.grid.to_world(np.argwhere(self.voxels))

    def contains(self, positions_mm: ArrayLike) -> np.ndarray:
        """Tests positions against the mask.

        Args:
            positions_mm: LPS positions, of shape (n, 3).

        Returns:
            For each position, whether its nearest voxel is foreground.
        """
        is_inside, indices = self.grid.find_nearest_voxels(positions_mm, self.voxels.shape)
        is_inside[is_inside] = self.voxels[tuple(indices.T)]
        return is_inside

    def trim(self) -> Mask:
        """Returns a copy that is cropped to the bounding box of the foreground."""
        indices = np.argwhere(self.voxels)
        start, stop = indices.min(axis=0), indices.max(axis=0) + 1
        return Mask(self.voxels[tuple(map(slice, start, stop))].copy(), self.grid.shift_origin(start))

    def to_dict(self) -> dict[str, Any]:
        """Returns the mask as `findings.json` stores it, with bit-packed, compressed and base64-encoded voxels."""
        bits = base64.b64encode(zlib.compress(np.packbits(self.voxels).tobytes())).decode()
        return {"origin": self.grid.origin, "spacing": self.grid.spacing, "shape": self.voxels.shape, "bits": bits}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Deserializes a mask.

        Args:
            record: The result of `to_dict`.

        Returns:
            The mask.

        Raises:
            ValueError: The `bits` are corrupt, or too few for the `shape`.
        """
        try:
            packed_bits = np.frombuffer(zlib.decompress(base64.b64decode(record["bits"])), np.uint8)
        except zlib.error as error:
            raise ValueError("the mask's bits are not valid zlib data") from error
        voxels = np.unpackbits(packed_bits)[: math.prod(record["shape"])].reshape(record["shape"])
        return cls(voxels.astype(bool), ct.Grid(record["origin"], record["spacing"]))
