"""The points that each task trains on, and their targets.

This is the part of a task that needs no network. `tasks.Task` extends `Sampler` with the loss, signatures and metrics.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_nodules.data import chest_crops, pipeline
from keras_nodules.data.pipeline import Pool
from keras_nodules.data.regions import Region
from keras_nodules.data.shards import Shards
from keras_nodules.data.tfrecord import Shard
from keras_nodules.errors import InputError
from keras_nodules.zoo.recipes import Augmentation


class Sampler:
    """Samples nodules against non-nodules, with a binary target.

    Attributes:
        needs_valid_mask: Whether the targets include the mask of voxels that are neither padding nor unreviewed.
    """

    needs_valid_mask: ClassVar[bool] = False

    def build_pools(self, shards: Shards, *, training: bool, seed: int = 0) -> list[Pool]:
        """Selects the points to sample.

        Args:
            shards: The shards to sample.
            training: Whether the points are for training, which takes more random negatives.
            seed: The seed of the random negatives.

        Returns:
            The positives, then the negatives: the candidates of class 0 or, if there are none, random points.
        """
        negatives = shards.get_candidate_points(0)
        if not len(negatives):
            negatives = shards.sample_background_points(256 if training else 64, seed=seed)
        positives = np.concatenate([shards.get_nodule_points(), shards.get_candidate_points(1)])
        return [Pool(positives, 1), Pool(negatives, 0)]

    def stream_training_samples(
        self, shards: Shards, pools: Sequence[Pool], *, size: int, augmentation: Augmentation, seed: int
    ) -> tf.data.Dataset:
        """Returns an infinite dataset of augmented samples of `size` voxels a side, drawn from `pools` by weight."""
        return pipeline.stream_balanced_samples(
            shards, pools, size=size, augmentation=augmentation, seed=seed, with_valid_mask=self.needs_valid_mask
        )

    def stream_validation_samples(self, shards: Shards, pools: Sequence[Pool], *, size: int) -> tf.data.Dataset:
        """Returns a deterministic dataset with one sample of `size` voxels a side for each point of `pools`."""
        return pipeline.stream_all_samples(shards, pools, size=size)

    def add_labels(self, samples: tf.data.Dataset, shards: Shards) -> tf.data.Dataset:
        """Returns `samples`, drawn from `shards`, with any further labels that `get_targets` needs."""
        return samples

    def get_targets(self, batch: Region) -> Any:
        """Returns the `y_true` of a batch of samples: by default its labels, of shape (n, label size)."""
        return tf.reshape(batch["label"], [-1, batch["label"].shape[1:].num_elements()])


class DetectionSampler(Sampler):
    """Samples crops, with the findings in each as the targets."""

    needs_valid_mask = True

    def get_targets(self, batch: Region) -> dict[str, tf.Tensor]:
        """Returns the `nodules`, the `excluded` findings and the `valid` mask of `batch`."""
        return {name: batch[name] for name in ("nodules", "excluded", "valid")}


class MalignancySampler(Sampler):
    """Samples malignant against benign nodules."""

    def build_pools(self, shards: Shards, *, training: bool, seed: int = 0) -> list[Pool]:
        """Returns the malignant nodules of `shards` as the positives, then the benign ones as the negatives."""
        pools = [Pool(shards.get_rated_points(malignant=bool(label)), label) for label in (1, 0)]
        if missing := [pool.label for pool in pools if training and not len(pool.points)]:
            conditions = ["0, or malignancy below 3", "1, or malignancy above 3"]
            cause = f"no training nodule has the annotation column malignant {conditions[missing[0]]}"
            raise InputError(shards.name, f"{cause}; add that column to the annotations, and run `prepare` again")
        return pools


class MulticlassSampler(Sampler):
    """Samples nodules against non-nodules, with each nodule's malignancy level and box."""

    def add_labels(self, samples: tf.data.Dataset, shards: Shards) -> tf.data.Dataset:
        """Expands each label to ten values: whether it is a nodule, weighted soft labels for five levels, and its box.

        A mean rating between two levels is interpolated between them, and an unrated nodule has zero for all five.

        Args:
            samples: A dataset of samples.
            shards: Sets the class weights, so that benign and malignant nodules have the same total weight.

        Returns:
            The samples with the expanded `label`.
        """
        counts = np.array([max(len(shards.get_rated_points(malignant=malignant)), 1) for malignant in (False, True)])
        benign_weight, malignant_weight = counts.mean() / counts
        weights = np.array([benign_weight, benign_weight, 1, malignant_weight, malignant_weight], np.float32)

        def expand_label(sample: Region) -> Region:
            is_nodule, rating = sample["label"], sample["ratings"][0]
            levels = tf.where(tf.math.is_nan(rating), 0.0, tf.nn.relu(1 - tf.abs(tf.range(1.0, 6.0) - rating)))
            box = sample["nodules"][0] - ([(sample["patch"].shape[0] - 1) / 2] * 3 + [0])
            return sample | {"label": tf.concat([[is_nodule], is_nodule * levels * weights, is_nodule * box], 0)}

        return samples.map(expand_label)


class MeasurementSampler(Sampler):
    """Samples nodules with their masks, diameters and ratings."""

    def build_pools(self, shards: Shards, *, training: bool, seed: int = 0) -> list[Pool]:
        """Returns the rare nodules of `shards` as class 1 and the others as class 0, so that training balances them."""
        if assumed_ids := [shard.id for shard in shards if np.any(shard.labels.get("diameter_assumed", 0) == 1)]:
            cause = f"measurement needs a measured diameter_mm, but the scan {assumed_ids[0]} has diameter_assumed=1"
            raise InputError(shards.name, cause)
        is_rare = np.concatenate([np.empty(0, bool), *map(_is_rare_nodule, shards)])
        return [Pool(shards.get_nodule_points()[is_rare == label], label, with_masks=True) for label in (1, 0)]

    def get_targets(self, batch: Region) -> dict[str, tf.Tensor]:
        """Returns the `nodules`, the `ratings` and the `mask` of `batch`."""
        return {name: batch[name] for name in ("nodules", "ratings", "mask")}


class LesionSampler(Sampler):
    """Samples chest crops on the 3 mm grid, with synthetic disease and a class for each voxel."""

    def build_pools(self, shards: Shards, *, training: bool, seed: int = 0) -> list[Pool]:
        """Returns a point for each whole scan in each class. Crops are drawn anywhere, so these only size an epoch."""
        points = shards.collect_points(lambda shard: shard.blocks[-1:] if shard.is_whole_scan else shard.blocks[:0])
        return [Pool(points, 1), Pool(points, 0)]

    def stream_training_samples(
        self, shards: Shards, pools: Sequence[Pool], *, size: int, augmentation: Augmentation, seed: int
    ) -> tf.data.Dataset:
        """Returns the samples of `chest_crops.generate_crops`, which has its own augmentation."""
        chests, shapes = chest_crops.read_chests(shards), chest_crops.read_nodule_shapes(shards)
        chests.append(chest_crops.build_phantom_chest(seed))
        epochs = itertools.count()

        def generate_samples() -> Iterator[dict[str, np.ndarray]]:
            for crop in chest_crops.generate_crops(chests, shapes, size=size, seed=seed + next(epochs)):
                yield {"patch": crop.voxels[..., None], "labels": crop.labels, "weights": crop.weights}

        shape = [size] * 3
        specs = {"patch": tf.TensorSpec([*shape, 1]), "labels": tf.TensorSpec(shape, tf.uint8)}
        return tf.data.Dataset.from_generator(
            generate_samples, output_signature=specs | {"weights": tf.TensorSpec(shape)}
        )

    def stream_validation_samples(self, shards: Shards, pools: Sequence[Pool], *, size: int) -> tf.data.Dataset:
        """Returns the first training samples of seed 0, one for each point of `pools`."""
        samples = self.stream_training_samples(shards, pools, size=size, augmentation=Augmentation(), seed=0)
        return samples.take(sum(len(pool.points) for pool in pools)).cache()

    def get_targets(self, batch: Region) -> dict[str, tf.Tensor]:
        """Returns the `labels` and the loss `weights` of the voxels of `batch`."""
        return {name: batch[name] for name in ("labels", "weights")}


SAMPLERS: dict[str, Sampler] = {
    "candidates": Sampler(),
    "detection": DetectionSampler(),
    "malignancy": MalignancySampler(),
    "levels": MulticlassSampler(),
    "measurement": MeasurementSampler(),
    "lesions": LesionSampler(),
}
"""The samplers by task name. `tasks.register` adds each task that it registers."""


def _is_rare_nodule(shard: Shard) -> np.ndarray:
    """Returns, for each nodule, whether it is over 10 mm, subsolid or calcified."""
    return (shard.nodules[:, 3] > 10) | (shard.get_ratings()[:, 1:3] < (4, 5)).any(axis=1)
