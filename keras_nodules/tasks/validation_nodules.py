"""The nodules of a validation set. A nodule that is in a whole scan and in a crop of it counts once, in the crop."""

import collections

import numpy as np

from keras_nodules import tables
from keras_nodules.data.shards import Shards
from keras_nodules.data.tfrecord import Shard
from keras_nodules.tasks.base import EvaluationPredictor, concatenate_outputs

type NoduleReference = tuple[Shard, int]
"""A shard, and a row of its `nodules`."""


def find_duplicate_nodules(shards: Shards) -> list[tuple[NoduleReference, NoduleReference]]:
    """Finds the nodules that are stored twice. Different scores for the two indicate overfitting to crops.

    Args:
        shards: The validation shards.

    Returns:
        Pairs of the nodule in its whole scan and the nodule in its crop.
    """
    scans_by_series = collections.defaultdict(list)
    for shard in shards:
        if shard.lungs is not None:
            scans_by_series[shard.series].append(shard)
    return [
        ((scan, scan_row), (crop, crop_row))
        for crop in shards
        if crop.lungs is None
        for scan in scans_by_series[crop.series]
        for crop_row, scan_row in enumerate(tables.match_hits(crop.nodules[:, :3], scan.nodules).tolist())
        if scan_row >= 0
    ]


def select_unique_nodules(shards: Shards) -> dict[Shard, list[int]]:
    """Returns, for each of `shards`, the rows of its nodules, except those that a crop duplicates."""
    duplicates = {in_scan for in_scan, _ in find_duplicate_nodules(shards)}
    return {shard: [row for row in range(len(shard.nodules)) if (shard, row) not in duplicates] for shard in shards}


def predict_nodules(predictor: EvaluationPredictor, shards: Shards) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Runs a patch model on each unique nodule.

    Args:
        predictor: The patch model.
        shards: The validation shards, with at least one nodule.

    Returns:
        The targets, as rows of diameter and `Shard.get_ratings`, and the model's outputs by name.
    """
    shard_rows = [(shard, rows) for shard, rows in select_unique_nodules(shards).items() if rows]
    targets = np.concatenate([np.c_[shard.nodules[:, 3], shard.get_ratings()][rows] for shard, rows in shard_rows])
    outputs = [predictor.predict_at_points(shard, shard.nodules[rows]) for shard, rows in shard_rows]
    return targets, concatenate_outputs(outputs)
