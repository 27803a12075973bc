"""XGBoost's trees as tensor operations, so that a network and its trees are one model."""

import json
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_nodules.errors import UsageError


@keras.saving.register_keras_serializable("keras_nodules")
class BoostedTrees(keras.layers.Layer):
    """Evaluates an XGBoost model without XGBoost: maps (n, k) features, NaN if missing, to (n, 1) probabilities.

    Args:
        booster: The JSON text of a `binary:logistic` model, as XGBoost saves it.

    Raises:
        UsageError: If `booster` has another type or objective, or categorical splits.
    """

    def __init__(self, booster: str, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.booster = booster
        learner = json.loads(booster)["learner"]
        booster_type = learner["gradient_booster"]["name"], learner["objective"]["name"]
        if booster_type != ("gbtree", "binary:logistic"):
            raise UsageError(f"booster must be gbtree with binary:logistic; received {' with '.join(booster_type)}")
        trees = learner["gradient_booster"]["model"]["trees"]
        if any(any(tree["split_type"]) for tree in trees):
            raise UsageError("booster must have numeric splits only; received categorical splits")
        prior = float(learner["learner_model_param"]["base_score"].strip("[]"))
        self._bias = float(np.log(prior / (1 - prior)))

        def concatenate_field(name: str) -> np.ndarray:
            return np.concatenate([tree[name] for tree in trees])

        sizes = [len(tree["left_children"]) for tree in trees]
        self._roots = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        self._features = concatenate_field("split_indices").astype(np.int32)
        # A split's threshold, or a leaf's value.
        self._node_values = concatenate_field("split_conditions").astype(np.float32)
        self._missing_goes_left = concatenate_field("default_left").astype(bool)
        # A leaf is its own child, so that all trees can take the same number of steps.
        children = np.stack([concatenate_field("left_children"), concatenate_field("right_children")])
        children = np.where(children < 0, np.arange(sum(sizes)), children + np.repeat(self._roots, sizes))
        self._left, self._right = children.astype(np.int32)
        self._depth, level = 1, np.unique(children[:, self._roots])
        while (children[0, level] != level).any():
            self._depth, level = self._depth + 1, np.unique(children[:, level])

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape[0], 1

    def call(self, features: KerasTensor) -> KerasTensor:
        nodes = ops.zeros_like(features[:, :1], "int32") + ops.convert_to_tensor(self._roots)
        for _ in range(self._depth):
            values = ops.take_along_axis(features, ops.take(self._features, nodes), axis=1)
            is_below = values < ops.take(self._node_values, nodes)
            goes_left = ops.where(ops.isnan(values), ops.take(self._missing_goes_left, nodes), is_below)
            nodes = ops.where(goes_left, ops.take(self._left, nodes), ops.take(self._right, nodes))
        return ops.sigmoid(ops.sum(ops.take(self._node_values, nodes), axis=1, keepdims=True) + self._bias)
