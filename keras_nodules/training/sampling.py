"""Builds the training and validation batches of a `Fit` stage."""

import dataclasses
import itertools
import math

import numpy as np
import tensorflow as tf

from keras_nodules import tasks
from keras_nodules.data import augmentation, pipeline
from keras_nodules.data.pipeline import Pool
from keras_nodules.data.regions import Region
from keras_nodules.data.shards import Points, Shards
from keras_nodules.data.tfrecord import do_not_convert
from keras_nodules.training.negative_mining import NegativePools
from keras_nodules.zoo.recipes import Fit

_MAX_VALIDATION_SAMPLES = 512
_MOSAIC_CORE_SIZE = 16
_MAX_FINDINGS_PER_CROP = 4  # Only the nearest findings can overlap a crop's core.


def _select_listed_partition(fit: Fit, negatives: NegativePools) -> Points:
    """Returns the partition of the listed negatives that `fit.part` selects."""
    partition_index, partition_count = fit.part
    return np.random.default_rng(0).permutation(negatives["listed"])[partition_index::partition_count]


def count_steps(fit: Fit, positives: Points, negatives: NegativePools) -> int:
    """Computes the length of a stage.

    Args:
        fit: The stage.
        positives: The positive points.
        negatives: The negative points, by pool name.

    Returns:
        `fit.steps`, or the number of steps in `fit.epochs` epochs if that is set.
    """
    if not fit.epochs:
        return fit.steps
    if fit.by_positives:
        samples_per_epoch = len(positives) / fit.positives
    else:
        samples_per_epoch = len(_select_listed_partition(fit, negatives)) / (1 - fit.positives)
    return math.ceil(fit.epochs * samples_per_epoch / fit.batch_size)


@do_not_convert
def build_stage_dataset(
    fit: Fit,
    shards: Shards,
    task: tasks.Task,
    positives: Pool,
    negatives: NegativePools,
    *,
    seed: int,
    worker: tuple[int, int] = (0, 1),
) -> tf.data.Dataset:
    """Builds the training batches of a stage.

    Args:
        fit: The stage.
        shards: The shards that the points index.
        task: Provides the targets.
        positives: The pool of positives.
        negatives: The negative points, by pool name. The weight of an empty pool is redistributed to the others.
        seed: The seed for sampling and augmentation.
        worker: The index of this worker, and the worker count.

    Returns:
        An infinite dataset of (patches, targets) batches, drawn from this worker's partition of the points.
    """
    negatives = negatives | {"listed": _select_listed_partition(fit, negatives)}
    weights = {name: weight for name, weight in fit.negatives.items() if len(negatives[name])} or {"listed": 1}
    negative_scale = (1 - fit.positives) / sum(weights.values())
    pool_specs = [
        (positives.points, 1, fit.positives),
        *((negatives[name], 0, weight * negative_scale) for name, weight in weights.items()),
    ]
    pools = [
        Pool(_select_worker_partition(points, *worker), label, weight, positives.with_masks)
        for points, label, weight in pool_specs
    ]

    def stream_batches(pools: list[Pool], seed: int) -> tf.data.Dataset:
        samples = task.stream_training_samples(shards, pools, size=fit.size, augmentation=fit.augmentation, seed=seed)
        if fit.graded:
            samples = samples.map(lambda sample: sample | {"label": compute_soft_label(sample["ratings"][0])})
        samples = task.add_labels(samples, shards)
        if fit.mosaic:
            samples = samples.batch(8, drop_remainder=True).map(_build_mosaic)
        return pipeline.batch_samples(samples, task.get_targets, fit.batch_size, drop_remainder=True)

    if not fit.mixup:
        return stream_batches(pools, seed)
    unbalanced_pools = [dataclasses.replace(pool, weight=len(pool.points)) for pool in pools]
    balanced, unbalanced = stream_batches(pools, seed), stream_batches(unbalanced_pools, seed + len(pools))
    return apply_balanced_mixup(balanced, unbalanced, fit.mixup, seed)


def build_validation_batches(fit: Fit, shards: Shards, task: tasks.Task) -> list:
    """Samples the batches on which early stopping computes the validation loss.

    Args:
        fit: The stage, which sets the shape of a batch.
        shards: The validation shards.
        task: Provides the sample pools and the targets.

    Returns:
        A deterministic list of class-balanced (patches, targets) batches, without augmentation.
    """
    positives, negatives = task.build_pools(shards, training=False)
    validation_fit = dataclasses.replace(
        fit, negatives={"listed": 1}, part=(0, 1), mixup=0, augmentation=augmentation.NO_AUGMENTATION
    )
    crop_count = min(_MAX_VALIDATION_SAMPLES, 2 * max(len(positives.points), len(negatives.points)))
    sample_count = crop_count / (8 if fit.mosaic else 1)
    dataset = build_stage_dataset(validation_fit, shards, task, positives, {"listed": negatives.points}, seed=0)
    return list(dataset.take(math.ceil(sample_count / fit.batch_size)))


def compute_soft_label(rating: tf.Tensor) -> tf.Tensor:
    """Converts a mean malignancy rating to a soft label.

    Args:
        rating: The readers' mean rating, from 1 to 5.

    Returns:
        0.5 at a rating of 3, 0.02 at 1, and 0.98 at 5.
    """
    return tf.sigmoid(2 * (rating - 3))


def _build_mosaic(crops: Region) -> Region:
    """Tiles eight detection crops into one of twice the side, in which only the centre of each crop is valid.

    A zero-padded network with a large receptive field would learn from small crops that nodules lie near borders,
    which does not hold in whole scans. In a mosaic, the distant context is another scan and carries no information.
    """
    side = crops["patch"].shape[1]
    core_mask = tf.constant(np.pad(np.ones([_MOSAIC_CORE_SIZE] * 3, bool), (side - _MOSAIC_CORE_SIZE) // 2)[..., None])
    mosaic = {
        name: tf.reshape(
            tf.transpose(tf.reshape(tiles, [2] * 3 + [side] * 3), [0, 3, 1, 4, 2, 5]), [2 * side] * 3 + [1]
        )
        for name, tiles in [("patch", crops["patch"]), ("valid", crops["valid"] & core_mask)]
    }
    corners = tf.constant([[[*corner, 0]] for corner in itertools.product((0, side), repeat=3)], tf.float32)
    for name in ("nodules", "excluded"):
        rows = crops[name][:, :_MAX_FINDINGS_PER_CROP]
        is_inside = tf.reduce_all((rows[..., :3] >= 0) & (rows[..., :3] < side), -1, keepdims=True)
        mosaic[name] = tf.reshape(tf.where(is_inside, rows + corners, 0.0), [-1, 4])
    return mosaic


def apply_balanced_mixup(
    balanced: tf.data.Dataset, unbalanced: tf.data.Dataset, alpha: float, seed: int
) -> tf.data.Dataset:
    """Applies Balanced-MixUp to two streams of batches.

    Args:
        balanced: Class-balanced batches.
        unbalanced: Batches with the natural class frequencies.
        alpha: The weight of each balanced sample is drawn from Beta(alpha, 1).
        seed: The seed of those weights.

    Returns:
        Batches whose patches and labels are convex combinations of the two streams.
    """

    def mix_batches(
        balanced_batch: tuple[tf.Tensor, ...], unbalanced_batch: tuple[tf.Tensor, ...], batch_seed: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        uniform = tf.random.stateless_uniform(tf.shape(balanced_batch[0])[:1], tf.stack([batch_seed, batch_seed]))
        sample_weights = uniform ** (1 / alpha)
        return tuple(
            start + tf.reshape(sample_weights, [-1] + [1] * (end.shape.rank - 1)) * (end - start)
            for start, end in zip(unbalanced_batch, balanced_batch, strict=True)
        )

    return tf.data.Dataset.zip(balanced, unbalanced, tf.data.Dataset.random(seed)).map(mix_batches)


def _select_worker_partition(points: Points, worker_index: int, worker_count: int) -> Points:
    """Returns an equal partition of `points` that spans few shards, or all points if there are fewer than workers."""
    if len(points) < worker_count:
        return points
    return np.array_split(points[np.argsort(points[:, 0], kind="stable")], worker_count)[worker_index]
