"""Copy-paste augmentation: real nodules are pasted at the points of negatives.

Positives come from hundreds of patients and most negatives from a few, so a network can learn to identify the patient
instead. A pasted nodule makes a positive of the same lung, vessel or pleura that is otherwise a negative.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np
import tensorflow as tf
from scipy import ndimage

from keras_nodules.data.regions import Region, stream_regions
from keras_nodules.data.shards import Shards

SOURCE_SIZE = 29  # The side of a source patch: a nodule of about 20 mm, plus its border.
_MAX_SOURCE_COUNT = 1024  # Each takes 100 kB.
_CONTROL_OFFSET = 10  # Along each axis, from a nodule to the lung of its control patch. It fits in a 50 mm crop.
_LUNG_HU, _TISSUE_HU = -850.0, 50.0
_MAX_AERATED_HU, _MAX_CONTROL_HU = -500, -650
_MIN_AERATED_FRACTION = 0.7  # Of a nodule's surroundings. A nodule on the chest wall would be pasted with a cut face.
_MIN_VISIBLE_FRACTION = 0.65  # Of a source patch's density. A nodule that is hidden in tissue is not a positive.


@dataclasses.dataclass(frozen=True)
class SourcePatches:
    """The nodules that can be pasted.

    Attributes:
        densities: HU above lung, feathered around the mask, of shape (n, 2, SOURCE_SIZE, SOURCE_SIZE, SOURCE_SIZE): the
            nodule, and its control patch, which is lung of the same scan under the same mask.
        targets: Rows of diameter and `Shard.get_ratings`.
    """

    densities: tf.Tensor
    targets: tf.Tensor

    @classmethod
    def from_shards(cls, shards: Shards) -> Self | None:
        """Returns the nodules of `shards` that have a mask and mostly aerated surroundings, or None if none has."""
        sources = list(itertools.islice(_iter_sources(shards), _MAX_SOURCE_COUNT))
        if not sources:
            return None
        densities, targets = zip(*sources, strict=True)
        return cls(tf.constant(np.stack(densities)), tf.constant(np.stack(targets), tf.float32))

    def paste_nodule(self, region: Region, seed: tf.Tensor, probability: float) -> Region:
        """Randomly pastes a nodule or a control patch at the centre of a negative.

        Args:
            region: The target region, with its `label`. Positives and regions centred on a nodule are not changed.
            seed: A stateless random seed of shape (2,).
            probability: The probability of a nodule. A control patch is equally probable, so that blending artifacts
                do not predict the label.

        Returns:
            The region, with a positive `label` and updated `nodules` and `ratings` if a visible nodule was pasted.
        """
        paste_draw, source_draw, *flip_draws = tf.unstack(tf.random.stateless_uniform([4], seed))
        margin_before = tf.cast(tf.round(region["centre"]), tf.int32) - SOURCE_SIZE // 2
        margin_after = tf.shape(region["voxels"]) - margin_before - SOURCE_SIZE

        def blend_source() -> Region:
            index, is_nodule = tf.cast(source_draw * len(self.targets), tf.int32), paste_draw < probability
            pair = tf.cast(self.densities[index], tf.float32)
            # Flips of y and x only: both source and target have their thick slices along z.
            pair = tf.reverse(pair, tf.boolean_mask([2, 3], tf.stack(flip_draws) < 0.5))
            # The blending weight is zero outside the region, as it is in tissue.
            overhang = tf.maximum(-tf.stack([margin_before, margin_after], axis=1), 0)
            start, size = tf.maximum(margin_before, 0), SOURCE_SIZE - tf.reduce_sum(overhang, axis=1)
            target_patch = tf.cast(tf.slice(region["voxels"], start, size), tf.float32)
            aeration = tf.pad(tf.clip_by_value((_TISSUE_HU - target_patch) / (_TISSUE_HU - _LUNG_HU), 0, 1), overhang)
            is_visible = tf.reduce_sum(pair[0] * aeration) > _MIN_VISIBLE_FRACTION * tf.reduce_sum(pair[0])
            added_hu = tf.where(is_nodule, pair[0], pair[1]) * aeration * tf.cast(is_visible, tf.float32)
            added_hu = tf.cast(tf.round(tf.slice(added_hu, overhang[:, 0], size)), tf.int16)
            added_hu = tf.pad(added_hu, tf.stack([start, tf.maximum(margin_after, 0)], axis=1))
            nodule_row = tf.pad(self.targets[index, None, :1], [[0, 0], [3, 0]])
            targets = {
                "label": tf.ones_like(region["label"]),
                "nodules": tf.concat([nodule_row, region["nodules"][:-1]], axis=0),
                "ratings": self.targets[index, 1:],
            }
            targets = {name: tf.where(is_nodule & is_visible, value, region[name]) for name, value in targets.items()}
            return region | targets | {"voxels": region["voxels"] + added_hu}

        # The negatives of some tasks are nodules themselves.
        is_background = (region["label"] == 0) & (tf.norm(region["nodules"][0, :3]) >= region["nodules"][0, 3] / 2)
        return tf.cond(is_background & (paste_draw < 2 * probability), blend_source, lambda: region)


def _iter_sources(shards: Shards) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    radius = SOURCE_SIZE // 2 + _CONTROL_OFFSET + 1
    regions = stream_regions(shards, shards.get_nodule_points(), radius=radius, with_masks=True)
    for region in regions.as_numpy_iterator():
        pair = _extract_source(region["voxels"], region["mask"] > 0, np.round(region["centre"]).astype(int))
        if pair is not None:
            yield pair, np.r_[region["nodules"][0, 3], region["ratings"]]


def _extract_source(voxels: np.ndarray, mask: np.ndarray, centre: np.ndarray) -> np.ndarray | None:
    """Returns the nodule at `centre` and its control patch, or None if the nodule is unsuitable."""

    def crop_cube(volume: np.ndarray, point: np.ndarray) -> np.ndarray:
        return volume[tuple(slice(max(index - SOURCE_SIZE // 2, 0), index + SOURCE_SIZE // 2 + 1) for index in point)]

    cube, components = crop_cube(voxels, centre), ndimage.label(crop_cube(mask, centre))[0]
    if cube.shape != (SOURCE_SIZE,) * 3 or not (nodule_component := components[(SOURCE_SIZE // 2,) * 3]):
        return None
    distance = ndimage.distance_transform_edt(components != nodule_component)
    weight, shell = np.clip((2.5 - distance) / 1.5, 0, 1), cube[(distance > 2) & (distance <= 4)]
    touches_border = weight.sum() > weight[1:-1, 1:-1, 1:-1].sum() + 1e-3
    if touches_border or np.mean(shell < _MAX_AERATED_HU) < _MIN_AERATED_FRACTION:
        return None
    lung_hu = np.median(shell[shell < _MAX_AERATED_HU])
    offsets = itertools.product((-_CONTROL_OFFSET, _CONTROL_OFFSET), repeat=3)
    corners = (crop_cube(voxels, centre + offset) for offset in offsets)
    control_patches = [(corner - lung_hu) * weight for corner in corners if corner.shape == cube.shape]
    nodule = (cube - lung_hu) * weight
    control_patch = min(control_patches, key=lambda patch: np.abs(patch).sum(), default=nodule)
    # Even the most aerated corner may contain a vessel or part of the nodule, so its density is capped.
    control_patch = np.minimum(control_patch, (_MAX_CONTROL_HU - lung_hu).clip(0) * weight)
    return np.round([nodule, control_patch]).astype(np.int16)
