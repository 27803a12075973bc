"""Runs the recipe stages that mine or filter negatives. They use only training shards, and never drop a positive."""

import dataclasses
import logging

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from keras_nodules import cad, ct, zoo
from keras_nodules.cad import views
from keras_nodules.data import pipeline
from keras_nodules.data.pipeline import Pool
from keras_nodules.data.shards import Points, Shards, is_safe_negative
from keras_nodules.data.tfrecord import Shard
from keras_nodules.zoo.recipes import ConfidentLearning, DensityFilter, Propose, Rescore, Stage

NegativePools = dict[str, Points]
"""Negative points by pool name: `listed`, `hard` or `background`."""

_CROP_MARGIN = 10  # A point closer than this to a crop's face has more padding than context.

_logger = logging.getLogger(__name__)


def apply_stage(
    stage: Stage, network: keras.Model, card: zoo.Card, shards: Shards, positives: Points, negatives: NegativePools
) -> NegativePools:
    """Runs one mining or filtering stage.

    Args:
        stage: A `Propose`, `Rescore`, `DensityFilter` or `ConfidentLearning`.
        network: The network in training.
        card: Its model card.
        shards: The training shards.
        positives: The positive points.
        negatives: The pools before the stage.

    Returns:
        The pools after the stage.
    """
    if isinstance(stage, Propose):
        detector = cad.view(stage.detector) if stage.detector else views.build_keras_predictor(network, card)
        false_positives = mine_false_positives(dataclasses.replace(detector, refine=None), shards, stage)
        if stage.detector:
            return negatives | {"listed": np.concatenate([negatives["listed"], false_positives])}
        # Half of the previous hard negatives are kept, so that the network continues to reject them.
        return negatives | {"hard": np.concatenate([negatives["hard"][::2], false_positives])}
    pools = [Pool(positives, 1), Pool(negatives["listed"], 0)]
    if isinstance(stage, DensityFilter):
        drop_mask = find_dense_negatives(*pipeline.map_patches(compute_cell_densities, shards, pools))
    else:
        positive_scores, negative_scores = pipeline.map_patches(
            views.build_keras_predictor(network, card), shards, pools
        )
        if isinstance(stage, Rescore):
            top_indices = np.argsort(-negative_scores)[: round(stage.share * len(negative_scores))]
            return negatives | {"hard": negatives["listed"][top_indices]}
        if isinstance(stage, ConfidentLearning):
            drop_mask = find_mislabelled_negatives(positive_scores, negative_scores)
    _logger.info("%s drops %d of %d negatives", type(stage).__name__, drop_mask.sum(), len(drop_mask))
    return negatives | {"listed": negatives["listed"][~drop_mask]}


def mine_false_positives(detector: cad.Detector, shards: Shards, stage: Propose) -> Points:
    """Collects a detector's highest-scoring false positives in the reviewed regions of `shards`.

    Args:
        detector: The detector to run.
        shards: The training shards.
        stage: Sets the number of false positives per scan and per crop.

    Returns:
        Rows of shard index, x, y and z.
    """
    scan_rows, crop_rows = [np.empty((0, 5))], [np.empty((0, 5))]
    for shard_index, shard in enumerate(tqdm(shards, "mine", unit="scan", leave=False, disable=None)):
        if not len(shard.get_reviewed_regions()):
            continue
        rows = cad.detect(detector, shard.read_scan(), _get_detection_mask(shard), max_detections=2 * stage.per_scan)
        rows = rows[is_safe_negative(shard, rows[:, :3])][: stage.per_scan]
        scored_points = np.insert(rows[:, [0, 1, 2, 4]], 0, shard_index, axis=1)
        (crop_rows if shard.lungs is None else scan_rows).append(scored_points)
    crop_points = np.concatenate(crop_rows)
    top_crop_points = crop_points[np.argsort(-crop_points[:, 4])[: round(stage.per_crop * (len(crop_rows) - 1))]]
    return np.concatenate([*scan_rows, top_crop_points])[:, :4]


def _get_detection_mask(shard: Shard) -> ct.Lungs:
    """Returns the lung mask of a whole scan, or the interior of a crop."""
    if shard.lungs is not None:
        return shard.lungs
    margin = np.minimum(_CROP_MARGIN, shard.get_shape() // 4)
    return ct.Lungs(np.ones(shard.get_shape() - 2 * margin, bool), shard.get_grid().shift_origin(margin))


def compute_cell_densities(patches: tf.Tensor) -> np.ndarray:
    """Averages the central slice of each patch over a 6x6 grid.

    Args:
        patches: Cubic patches in HU.

    Returns:
        The mean HU of each cell, of shape (n, 6, 6).
    """
    side = patches.shape[1]
    return np.reshape(patches[:, side // 2], (-1, 6, side // 6, 6, side // 6)).mean(axis=(2, 4))


def find_dense_negatives(positive_densities: np.ndarray, negative_densities: np.ndarray) -> np.ndarray:
    """Finds the negatives that the density filter drops.

    Args:
        positive_densities: The cell densities of the positives.
        negative_densities: The cell densities of the negatives.

    Returns:
        A mask of the negatives with a cell that is denser than that cell in every positive.
    """
    return (negative_densities > positive_densities.max(axis=0)).any(axis=(1, 2))


def find_mislabelled_negatives(positive_scores: np.ndarray, negative_scores: np.ndarray) -> np.ndarray:
    """Finds the negatives that confident learning drops.

    The threshold of a class is the mean confidence of its own samples. A sample that exceeds both thresholds is
    assigned to the more probable class.

    Args:
        positive_scores: The predicted probabilities of the positives.
        negative_scores: The predicted probabilities of the negatives.

    Returns:
        A mask of the negatives in the off-diagonal cell of the confident joint.
    """
    is_confident_positive = negative_scores >= positive_scores.mean()
    is_confident_negative = negative_scores <= negative_scores.mean()
    return is_confident_positive & (~is_confident_negative | (negative_scores > 0.5))
