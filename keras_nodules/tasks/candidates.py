"""The false-positive reduction task."""

import dataclasses
from typing import ClassVar

import numpy as np

from keras_nodules import metrics
from keras_nodules.data import pipeline
from keras_nodules.data.pipeline import Pool
from keras_nodules.data.shards import Shards
from keras_nodules.data.tfrecord import Shard
from keras_nodules.tasks import validation_nodules
from keras_nodules.tasks.base import EvaluationPredictor, Metrics, Task, register
from keras_nodules.zoo import recipes

_SHIFT_MM = 2


@register
class Candidates(Task):
    """Classifies whether the centre of a patch is a nodule."""

    name = "candidates"
    supported_tasks: ClassVar[tuple[str, ...]] = ("candidates",)
    recipe = recipes.build_reducer_recipe(1500)
    supported_stages = (recipes.Propose, recipes.Rescore, recipes.DensityFilter, recipes.ConfidentLearning)
    paired_role = "detector"

    def compute_metrics(self, predictor: EvaluationPredictor, shards: Shards) -> Metrics:
        """Evaluates the classification of nodules against negatives.

        Args:
            predictor: The patch model.
            shards: The validation shards.

        Returns:
            The classification metrics, the AUC with every point shifted by 2 mm, and both scores of each duplicate
            nodule. Empty if a class has no points.
        """
        pools = self.build_pools(shards, training=False)
        unique_rows = validation_nodules.select_unique_nodules(shards)
        pools[0] = Pool(shards.collect_points(lambda shard: shard.nodules[unique_rows[shard]]), 1)
        if not all(len(pool.points) for pool in pools):
            return {}

        def score_pools(pools: list[Pool]) -> np.ndarray:
            scores_by_pool = pipeline.map_patches(
                lambda patches: predictor.predict_patches(patches, "")["probability"][:, 0], shards, pools
            )
            return np.concatenate(scores_by_pool)

        labels = np.concatenate([np.full(len(pool.points), pool.label) for pool in pools])
        scores, shifted_scores = score_pools(pools), score_pools(list(map(_shift_points, pools)))
        duplicate_scores = [
            [predictor.score_points(shard, shard.nodules[[row]])[0] for shard, row in pair]
            for pair in validation_nodules.find_duplicate_nodules(shards)
        ]
        return metrics.classification(labels, scores) | {
            "auc_moved_2mm": metrics.compute_auc(labels, shifted_scores),
            "scores_in_scan_and_in_crop": np.round(np.array(duplicate_scores, float), 3).tolist(),
        }

    def predict_scan(self, predictor: EvaluationPredictor, shard: Shard) -> dict[str, np.ndarray]:
        """Returns the position, the probability from `predictor` and the class of each candidate of `shard`."""
        candidates = shard.candidates
        probabilities = predictor.score_points(shard, candidates)
        return {"points": candidates[:, :3], "probability": probabilities, "class": candidates[:, 3]}


def _shift_points(pool: Pool) -> Pool:
    directions = np.random.default_rng(0).normal(size=(len(pool.points), 3))
    shifts = _SHIFT_MM * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return dataclasses.replace(pool, points=pool.points + np.pad(shifts, [(0, 0), (1, 0)]))
