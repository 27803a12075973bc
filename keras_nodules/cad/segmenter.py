"""Runs a model for the task `lesions` on a part of a scan."""

import dataclasses
from collections.abc import Callable

import numpy as np

from keras_nodules import ct
from keras_nodules.ct.morphology import average_blocks
from keras_nodules.ct.scan import Box
from keras_nodules.zoo.recipes import LESION_CLASSES, LESION_GRID_MM, LESION_STRIDE


@dataclasses.dataclass(frozen=True, eq=False)
class Segmentation:
    """Class probabilities on a 3 mm grid.

    Attributes:
        probabilities: Of shape (z, y, x, 4), in the order of `LESION_CLASSES`.
        grid: The position of `probabilities`.
    """

    probabilities: np.ndarray = dataclasses.field(repr=False)
    grid: ct.Grid

    def get_probabilities(self, class_name: str) -> np.ndarray:
        """Returns each voxel's probability of `class_name`: `background`, `lung`, `lesion` or `opacity`."""
        return self.probabilities[..., LESION_CLASSES.index(class_name)]


@dataclasses.dataclass(frozen=True)
class Segmenter:
    """A model that segments lungs, large lesions and opacities.

    Attributes:
        predict: Maps (z, y, x) HU at 3 mm, with sides that are multiples of 16, to (z, y, x, 4) probabilities.
    """

    predict: Callable[[np.ndarray], np.ndarray]

    def segment(self, scan: ct.Scan, box: Box) -> Segmentation:
        """Segments a part of a scan.

        Args:
            scan: The scan, at 1 mm.
            box: The slices of `scan.voxels` to segment. They are widened to a multiple of the model's stride.

        Returns:
            The probabilities for at least `box`.
        """
        starts, stops = np.array([(side.start, side.stop) for side in box]).T
        sizes = stops - starts + (starts - stops) % (LESION_STRIDE * LESION_GRID_MM)
        starts = np.clip((starts + stops - sizes) // 2, 0, np.maximum(scan.voxels.shape - sizes, 0))
        region = scan.crop(tuple(map(slice, starts.tolist(), (starts + sizes).tolist())))
        volume = np.rint(average_blocks(region.voxels, LESION_GRID_MM)).astype(np.int16)
        padded = np.pad(volume, [(0, -size % LESION_STRIDE) for size in volume.shape], constant_values=ct.AIR)
        grid = region.grid.shift_origin([(LESION_GRID_MM - 1) / 2] * 3, spacing=LESION_GRID_MM)
        return Segmentation(self.predict(padded)[tuple(map(slice, volume.shape))], grid)
