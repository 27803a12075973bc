"""Converts pools of points to samples and batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nodules.data import regions
from keras_nodules.data.augmentation import NO_AUGMENTATION, augment_patch
from keras_nodules.data.copy_paste import SourcePatches
from keras_nodules.data.regions import Region
from keras_nodules.data.shards import Points, Shards
from keras_nodules.data.tfrecord import do_not_convert
from keras_nodules.errors import InputError
from keras_nodules.zoo import PATCH_SIZE
from keras_nodules.zoo.recipes import Augmentation

_FIELD_OF_VIEW_COUNT = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """Points of one class.

    Attributes:
        points: Rows of shard index, x, y, z.
        label: The class, 0 or 1.
        weight: The pool's relative frequency in a balanced stream.
        with_masks: Whether its samples include the nodule mask.
    """

    points: Points
    label: int
    weight: float = 1.0
    with_masks: bool = False


@do_not_convert
def stream_balanced_samples(
    shards: Shards,
    pools: Sequence[Pool],
    *,
    size: int,
    augmentation: Augmentation,
    seed: int,
    with_valid_mask: bool = True,
) -> tf.data.Dataset:
    """Streams augmented samples from each pool in proportion to its weight.

    Args:
        shards: The shards that the pools index.
        pools: The pools to sample.
        size: The side of a patch, in voxels.
        augmentation: The probabilities and ranges of the transforms.
        seed: The random seed.
        with_valid_mask: Whether samples include `valid`, which only a detector needs.

    Returns:
        An infinite dataset of the dicts of `augment_patch`, with `label`, `row` and `ratings` added.

    Raises:
        InputError: The pools have no positives or no negatives.
    """
    pools = [pool for pool in pools if len(pool.points) and pool.weight]
    for label, class_name in enumerate(["negatives", "positives"]):
        if all(pool.label != label for pool in pools):
            raise InputError(shards.name, f"the training subsets contain no {class_name} for this task")
    radius = augmentation.compute_radius(size)
    streams = [_stream_pool(shards, pool, radius, seed + index) for index, pool in enumerate(pools)]
    stream = regions.interleave_by_weight(streams, [pool.weight for pool in pools])
    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return _extract_samples(shards, pools, stream, seeds, size, augmentation, with_valid_mask=with_valid_mask)


@do_not_convert
def stream_all_samples(shards: Shards, pools: Sequence[Pool], *, size: int = PATCH_SIZE) -> tf.data.Dataset:
    """Streams each point once, pool by pool, without augmentation.

    Args:
        shards: The shards that the pools index.
        pools: The pools to read.
        size: The side of a patch, in voxels.

    Returns:
        A finite dataset of samples. A sample's `row` is the index of its point in its pool.

    Raises:
        InputError: Every pool is empty.
    """
    pools = [pool for pool in pools if len(pool.points)]
    if not pools:
        raise InputError(shards.name, "the selected subsets contain no labelled points for this task")
    stream, *other_streams = [_stream_pool(shards, pool, NO_AUGMENTATION.compute_radius(size)) for pool in pools]
    for other_stream in other_streams:
        stream = stream.concatenate(other_stream)
    seeds = tf.data.Dataset.random(0)
    return _extract_samples(shards, pools, stream, seeds, size, NO_AUGMENTATION, with_valid_mask=True)


def batch_samples(
    samples: tf.data.Dataset, get_targets: Callable[[Region], Any], batch_size: int, *, drop_remainder: bool = False
) -> tf.data.Dataset:
    """Batches and prefetches samples.

    Args:
        samples: A dataset of samples.
        get_targets: Returns the targets of a batch of samples.
        batch_size: The number of samples per batch.
        drop_remainder: Whether to drop a smaller last batch.

    Returns:
        A dataset of (patches, targets).
    """
    batches = samples.batch(batch_size, drop_remainder=drop_remainder)
    return batches.map(lambda batch: (batch["patch"], get_targets(batch))).prefetch(2)


@do_not_convert
def map_patches(function: Callable[[tf.Tensor], np.ndarray], shards: Shards, pools: Sequence[Pool]) -> list[np.ndarray]:
    """Applies a function to the unaugmented patch of every point.

    Args:
        function: Maps a batch of patches to an array with a row for each.
        shards: The shards that the pools index.
        pools: Pools with distinct labels.

    Returns:
        For each pool, the function's values in the order of its points.
    """
    batches = stream_all_samples(shards, pools).batch(32).prefetch(2)
    columns = [(function(batch["patch"]), batch["label"].numpy(), batch["row"].numpy()) for batch in batches]
    values, labels, rows = map(np.concatenate, zip(*columns, strict=True))
    return [values[labels == pool.label][np.argsort(rows[labels == pool.label])] for pool in pools]


def _stream_pool(shards: Shards, pool: Pool, radius: float, seed: int | None = None) -> tf.data.Dataset:
    stream = regions.stream_regions(shards, pool.points, radius=radius, seed=seed, with_masks=pool.with_masks)
    return stream.map(lambda region: region | {"label": tf.constant(pool.label)})


def _sample_fields_of_view(shards: Shards, pools: Sequence[Pool]) -> tf.Tensor:
    """Returns, for each label, a sample of the other class's fields of view.

    A patch is cropped to the intersection of its own field of view and one of these. Padding then has the same
    distribution in both classes, even when positives are small crops and negatives come from whole scans.
    """
    rng = np.random.default_rng(0)
    extents = np.full((2, _FIELD_OF_VIEW_COUNT, 2, 3), 1e4, np.float32)
    for label in {pool.label for pool in pools}:
        class_pools = [pool for pool in pools if pool.label == label]
        weights = np.concatenate([np.full(len(pool.points), pool.weight / len(pool.points)) for pool in class_pools])
        points = np.concatenate([pool.points for pool in class_pools])
        sampled_points = rng.choice(points, _FIELD_OF_VIEW_COUNT, p=weights / weights.sum())
        extents[1 - label] = regions.compute_extents(shards, sampled_points)
    return tf.constant(extents)


def _extract_samples(
    shards: Shards,
    pools: Sequence[Pool],
    stream: tf.data.Dataset,
    seeds: tf.data.Dataset,
    size: int,
    augmentation: Augmentation,
    *,
    with_valid_mask: bool,
) -> tf.data.Dataset:
    fields_of_view = _sample_fields_of_view(shards, pools)
    source_patches = SourcePatches.from_shards(shards) if augmentation.plant else None

    def extract_sample(region: Region, seed: tf.Tensor) -> Region:
        extents = fields_of_view[region["label"], tf.cast(seed % _FIELD_OF_VIEW_COUNT, tf.int32)]
        region = regions.crop_region(region, extents)
        if source_patches:
            region = source_patches.paste_nodule(region, tf.stack([seed, 0]), augmentation.plant)
        sample = augment_patch(
            region,
            tf.stack([seed, seed]),
            size=size,
            hu_step=shards.hu_step,
            config=augmentation,
            with_valid_mask=with_valid_mask,
        )
        return sample | {
            "label": tf.cast(region["label"], tf.float32),
            "row": region["row"],
            "ratings": region["ratings"],
        }

    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1  # Patches are processed in parallel, and are too small to split.
    return tf.data.Dataset.zip(stream, seeds).map(extract_sample, tf.data.AUTOTUNE).with_options(options)
