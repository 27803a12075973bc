"""The nodule detection task."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from keras_nodules import ct, layers, metrics, tables, zoo
from keras_nodules.data.samplers import DetectionSampler
from keras_nodules.data.shards import Shards
from keras_nodules.data.tfrecord import Shard
from keras_nodules.errors import UsageError
from keras_nodules.tasks import detection_losses, validation_nodules
from keras_nodules.tasks.base import (
    DEFAULT_SIGNATURE,
    EvaluationPredictor,
    Loss,
    Metrics,
    Signatures,
    Task,
    Tensors,
    build_air_volume,
    build_signature,
    register,
)
from keras_nodules.zoo import introspection, recipes

REFINE_SIGNATURE = "refine"
_MIN_SCORE = 1e-5
_FLIP_SIGNS = list(itertools.product((1, -1), repeat=3))

_log = logging.getLogger(__name__)


@register
class Detection(DetectionSampler, Task):
    """Locates the nodules in a volume."""

    name = "detection"
    supported_tasks = ("detection",)
    recipe = recipes.build_detector_recipe({32: 2000})
    supported_stages = (recipes.Propose,)
    supports_mixup = False
    paired_role = "reducer"

    def build_loss(self, network: keras.Model) -> Loss:
        """Returns the anchor loss if `network` has anchors, and otherwise the heatmap loss."""
        tiling = _require_tiling(introspection.get_network_metadata(network))
        loss = detection_losses.compute_anchor_loss if tiling.anchors else detection_losses.compute_heatmap_loss
        return functools.partial(loss, tiling=tiling)

    def build_signatures(
        self, network: keras.Model, intermediate_outputs: Mapping[str, Any] | None = None
    ) -> Signatures:
        """Returns the default signature of `network`, on volumes, and `refine`, on patches, if its tiling allows it."""
        tiling = _require_tiling(introspection.get_network_metadata(network))
        peaks = layers.Peaks(tiling.cell, tiling.margin, tiling.anchors)

        def detect_peaks(inputs: Tensors) -> Tensors:
            """Returns each volume's peaks by descending score, zero-padded to the longest list of the batch."""
            cells = peaks(network(inputs["volume"], training=False))
            rows = tf.reshape(cells, [tf.shape(cells)[0], -1, 5])
            count = tf.math.count_nonzero(rows[..., 4] > _MIN_SCORE, axis=1, dtype=tf.int32)
            scores, indices = tf.math.top_k(rows[..., 4], tf.maximum(tf.reduce_max(count), 1))
            detections = tf.where(scores[..., None] > _MIN_SCORE, tf.gather(rows, indices, batch_dims=1), 0.0)
            return {"detections": detections, "count": count}

        def refine_candidates(inputs: Tensors) -> Tensors:
            """Returns the prediction of one cell centred on each candidate, averaged over the eight flips."""
            border = (zoo.PATCH_SIZE - tiling.cell) // 2 - tiling.margin
            crops = inputs["patch"][:, border:-border, border:-border, border:-border]

            def predict_flipped(axis_signs: tf.Tensor) -> tf.Tensor:
                flipped_crops = tf.reverse(crops[..., 0], tf.where(axis_signs < 0)[:, 0] + 1)[..., None]
                channel_signs = tf.pad(tf.cast(axis_signs, tf.float32), [[1, 1]], constant_values=1)
                return network(tf.ensure_shape(flipped_crops, crops.shape), training=False) * channel_signs

            # A graph loop, so that the network is traced once and only one flip is in memory at a time.
            cells = tf.map_fn(
                predict_flipped, tf.constant(_FLIP_SIGNS), fn_output_signature=tf.float32, parallel_iterations=1
            )
            return {"detection": peaks(tf.reduce_mean(cells, axis=0))[:, 0, 0, 0] + (border, border, border, 0, 0)}

        signatures = {DEFAULT_SIGNATURE: build_signature(detect_peaks, volume=(None, None, None, None, 1))}
        if tiling.supports_refinement:
            signatures[REFINE_SIGNATURE] = build_signature(refine_candidates, patch=(None, *[zoo.PATCH_SIZE] * 3, 1))
        return signatures

    def build_warmup_requests(self, card: zoo.Card) -> dict[str, dict[str, np.ndarray]]:
        """Returns a small volume of air that fits the tiling of `card`, and a patch of air for `refine`."""
        tiling = _require_tiling(card)
        return {
            DEFAULT_SIGNATURE: {"volume": build_air_volume(2 * (tiling.margin + tiling.stride))},
            REFINE_SIGNATURE: {"patch": build_air_volume(zoo.PATCH_SIZE)},
        }

    def get_contract_fields(self, card: zoo.Card) -> dict[str, Any]:
        """Returns the tiling and threshold of `card`, and the column names of `detections`."""
        tiling = dataclasses.asdict(_require_tiling(card))
        return {name: tiling[name] for name in ("stride", "margin", "halo")} | {
            "threshold": card.threshold,
            "columns": {"detections": ["z", "y", "x", "diameter_mm", "probability"]},
        }

    def compute_scores(
        self, predictor: EvaluationPredictor, shards: Shards
    ) -> tuple[np.ndarray, list[np.ndarray], list[list[float]]]:
        """Runs detection on every shard, and matches the detections to the nodules.

        Args:
            predictor: The detector or cascade.
            shards: The validation shards.

        Returns:
            The score of each unique nodule, which is -inf if it was missed; the false-positive scores of each fully
            read scan; and both scores of each duplicate nodule.
        """
        nodule_scores, false_positive_scores = {}, {}
        predictions = self.predict_scans(predictor, tqdm(shards, "validate", unit="scan", leave=False, disable=None))
        for shard, detections in zip(shards, predictions, strict=True):
            positions, scores = detections["points"], detections["probability"]
            hits = tables.match_hits(positions, shard.nodules)
            nodule_scores[shard] = np.array(
                [scores[hits == row].max(initial=-np.inf) for row in range(len(shard.nodules))]
            )
            false_positive_scores[shard] = scores[(hits < 0) & (tables.match_hits(positions, shard.excluded) < 0)]
        whole_scans = [shard for shard in shards if shard.lungs is not None] or list(shards)
        unique_rows = validation_nodules.select_unique_nodules(shards)
        duplicates = validation_nodules.find_duplicate_nodules(shards)
        return (
            np.concatenate([nodule_scores[shard][rows] for shard, rows in unique_rows.items()]),
            [false_positive_scores[shard] for shard in whole_scans if shard.fully_read],
            [[max(nodule_scores[shard][row], 0) for shard, row in pair] for pair in duplicates],
        )

    def compute_metrics(self, predictor: EvaluationPredictor, shards: Shards) -> Metrics:
        """Evaluates detection.

        Args:
            predictor: The detector or cascade.
            shards: The validation shards.

        Returns:
            The `threshold` and the sensitivity at it. If any scan is fully read, the threshold is that for one false
            positive per scan, and the estimated CPM and the calibration are included.
        """
        nodule_scores, false_positive_scores, duplicate_scores = self.compute_scores(predictor, shards)
        if false_positive_scores:
            results = metrics.estimated_cpm(nodule_scores, false_positive_scores)
            results["threshold"] = metrics.threshold_at(false_positive_scores)
            stored_count = zoo.MAX_FALSE_POSITIVES_PER_SCAN * len(false_positive_scores) + 1
            results["false_alarm_scores"] = np.sort(np.concatenate(false_positive_scores))[::-1][:stored_count].tolist()
            results["calibration"] = dataclasses.asdict(metrics.Calibration.fit(nodule_scores, false_positive_scores))
        else:
            _log.warning("no validation scan is fully read: there is no CPM, and the threshold is not calibrated")
            results = {"nodules": len(nodule_scores), "threshold": predictor.threshold}
        return results | {
            "sensitivity_at_threshold": float(np.mean(nodule_scores >= results["threshold"])),
            "scores_in_scan_and_in_crop": np.round(duplicate_scores, 3).tolist(),
        }

    def predict_scans(self, predictor: EvaluationPredictor, shards: Iterable[Shard]) -> Iterator[dict[str, np.ndarray]]:
        """Yields the position, probability and diameter of each detection of `predictor` in each of `shards`."""
        rng = np.random.default_rng(0)
        for shard in shards:
            scan = shard.read_scan()
            if shard.lungs is None:
                # Crops are centred on their nodules, which would all have the same offset in the detector's grid.
                shift = rng.integers(predictor.stride, size=3)
                padded_voxels = np.pad(scan.voxels, np.c_[shift, 0 * shift], constant_values=ct.AIR)
                scan = ct.Scan(padded_voxels, scan.grid.shift_origin(-shift))
            detections = predictor.detect(scan, shard.lungs)
            yield {"points": detections[:, :3], "probability": detections[:, 4], "diameter_mm": detections[:, 3]}


def _require_tiling(metadata: introspection.NetworkMetadata | zoo.Card) -> zoo.Tiling:
    if metadata.tiling is None:
        raise UsageError("a detector must end in a layers.DetectionMap; received a model without one")
    return metadata.tiling
