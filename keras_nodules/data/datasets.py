"""`dataset`: a task's batches for Keras's `compile` and `fit`."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from keras_nodules.data import pipeline
from keras_nodules.data.samplers import SAMPLERS
from keras_nodules.data.shards import Shards
from keras_nodules.data.tfrecord import do_not_convert
from keras_nodules.errors import UsageError
from keras_nodules.storage import PathLike
from keras_nodules.zoo import PATCH_SIZE
from keras_nodules.zoo.recipes import Augmentation


@do_not_convert
def dataset(
    shards: PathLike | Sequence[PathLike],
    *,
    task: str = "candidates",
    subsets: Collection[int] | None = None,
    batch_size: int = 32,
    training: bool = False,
    size: int = PATCH_SIZE,
    augmentation: Augmentation | None = None,
    seed: int = 0,
) -> tf.data.Dataset:
    """Builds a dataset for `fit` from the shards that `prepare` wrote.

    Args:
        shards: One or more directories of shards.
        task: `candidates`, `malignancy`, `detection`, `measurement`, `lesions`, or the name of another registered task.
        subsets: The subsets to read. None reads all.
        batch_size: The number of samples per batch.
        training: Balance the classes, shuffle and augment. An epoch is then twice the size of the larger class, and
            is resampled every time. Patients who also have a scan outside `subsets` are dropped.
        size: The side of a patch, in voxels.
        augmentation: The transforms for `training`. The default is `Augmentation()`.
        seed: The random seed.

    Returns:
        Batches of (patches, labels). Patches are float32 HU of shape (n, size, size, size, 1). Labels are (n, 1),
        but for three tasks. For `detection` they are a dict: `nodules` and `excluded` as rows of z, y, x, diameter in
        the patch (a diameter of 0 marks an unused row), and the mask of `valid` voxels, which excludes padding and, in
        a scan that is not fully read, everything but its reviewed findings. For `measurement` they are a dict of
        `nodules`, with the central one first, its `ratings`, and the `mask`. For `lesions`, voxels are 3 mm wide, and
        the dict has each voxel's class in `labels` and its loss weight in `weights`.

    Raises:
        UsageError: `task` is unknown, or none of `subsets` exists.
        InputError: There are no shards, or no points of a required class.

    Example:
        >>> model.fit(data.dataset("shards", subsets=[0, 2], training=True), epochs=3)
    """
    if task not in SAMPLERS:
        raise UsageError(f"task must be one of {', '.join(SAMPLERS)}; received {task!r}")
    sampler, selected_shards = SAMPLERS[task], Shards.open(shards).select(subsets, training=training)
    pools = sampler.build_pools(selected_shards, training=training, seed=seed)
    if training:
        sample_count = 2 * max(len(pool.points) for pool in pools)
        samples = sampler.stream_training_samples(
            selected_shards, pools, size=size, augmentation=augmentation or Augmentation(), seed=seed
        ).take(sample_count)
    else:
        sample_count = sum(len(pool.points) for pool in pools)
        samples = sampler.stream_validation_samples(selected_shards, pools, size=size)
    samples = sampler.add_labels(samples, selected_shards).apply(tf.data.experimental.assert_cardinality(sample_count))
    return pipeline.batch_samples(samples, sampler.get_targets, batch_size)
