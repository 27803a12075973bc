"""The malignancy classification task."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nodules import metrics, tables, zoo
from keras_nodules.data.regions import Region
from keras_nodules.data.samplers import MalignancySampler
from keras_nodules.data.shards import Shards
from keras_nodules.data.tfrecord import Shard
from keras_nodules.tasks import validation_nodules
from keras_nodules.tasks.base import EvaluationPredictor, Loss, Metrics, Task, Tensors, register
from keras_nodules.zoo import introspection, recipes

_CHARACTERISTICS_LOSS_WEIGHT = 0.05  # Of the squared error, in rating points.


@register
class Malignancy(MalignancySampler, Task):
    """Predicts whether readers rate a nodule as malignant."""

    name = "malignancy"
    supported_tasks = ("malignancy",)
    recipe = recipes.MALIGNANCY_RECIPE

    def adapt_to_network(self, network: keras.Model) -> Task:
        """Returns the variant that also trains the LIDC characteristics if `network` has a `traits` output."""
        has_characteristics = "traits" in introspection.get_network_metadata(network).outputs
        return _MalignancyWithCharacteristics() if has_characteristics else self

    def get_contract_fields(self, card: zoo.Card) -> dict[str, Any]:
        """Returns the default fields for `card`, with the column names of `traits` if the model has that output."""
        fields = super().get_contract_fields(card)
        fields["columns"] |= {"traits": list(tables.LIDC_CHARACTERISTICS)} if card.model_args.get("traits") else {}
        return fields

    def compute_metrics(self, predictor: EvaluationPredictor, shards: Shards) -> Metrics:
        """Evaluates the classification of malignant against benign nodules.

        Args:
            predictor: The patch model.
            shards: The validation shards.

        Returns:
            The classification metrics at the untuned threshold 0.5, and the rank correlations with the ratings, with
            the annotated diameter as the baseline. Empty if a class has no nodules.
        """
        targets, outputs = validation_nodules.predict_nodules(predictor, shards)
        diameters, ratings = targets[:, 0], targets[:, 1]
        has_label = np.abs(ratings - 3) > 0
        labels, scores = ratings[has_label] > 3, outputs.get(self.name, outputs["probability"])[:, 0]
        if labels.all() or not labels.any():
            return {}
        results = metrics.classification(labels, scores[has_label]) | {
            "auc_of_diameter": metrics.compute_auc(labels, diameters[has_label]),
            "rank_correlation": metrics.rank_correlation(ratings, scores),
            "rank_correlation_over_diameter": metrics.rank_correlation_difference(ratings, scores, diameters),
        }
        if "traits" in outputs:
            correlations = map(metrics.rank_correlation, targets[:, 2:].T, outputs["traits"].T)
            results["rank_correlation_of_traits"] = dict(zip(tables.LIDC_CHARACTERISTICS, correlations, strict=True))
        return results

    def predict_scan(self, predictor: EvaluationPredictor, shard: Shard) -> dict[str, np.ndarray]:
        """Returns the position of each nodule of `shard`, and its malignancy score from `predictor`."""
        return {"points": shard.nodules[:, :3], "probability": predictor.score_points(shard, shard.nodules, self.name)}


class _MalignancyWithCharacteristics(Malignancy):
    """The targets are the label, then the LIDC characteristics. A missing rating is NaN, and is masked in the loss."""

    def get_targets(self, batch: Region) -> tf.Tensor:
        return tf.concat([super().get_targets(batch), batch["ratings"][:, 1:]], 1)

    def build_training_model(self, network: keras.Model) -> keras.Model:
        return keras.Model(network.input, introspection.named_outputs(network))

    def build_loss(self, network: keras.Model) -> Loss:
        compute_label_loss = super().build_loss(network)

        def compute_loss(targets: tf.Tensor, outputs: Tensors) -> tf.Tensor:
            errors = tf.where(tf.math.is_nan(targets[:, 1:]), 0.0, outputs["traits"] - targets[:, 1:])
            label_loss = compute_label_loss(targets[:, :1], outputs)
            return label_loss + _CHARACTERISTICS_LOSS_WEIGHT * tf.reduce_sum(errors**2, 1)

        return compute_loss
