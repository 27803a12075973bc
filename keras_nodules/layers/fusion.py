"""The layer with which MP-AFNet fuses its members' predictions."""

import keras
from keras import KerasTensor, ops


@keras.saving.register_keras_serializable("keras_nodules")
class MajorityMean(keras.layers.Layer):
    """Takes a list of (n, 1) probabilities, votes at 0.5, and returns the mean of those in the majority."""

    def call(self, probabilities: list[KerasTensor]) -> KerasTensor:
        scores = ops.concatenate(probabilities, axis=-1)
        votes = scores > 0.5
        majority_vote = 2 * ops.sum(ops.cast(votes, "int32"), axis=-1, keepdims=True) > len(probabilities)
        in_majority = ops.cast(ops.equal(votes, majority_vote), scores.dtype)
        return ops.sum(scores * in_majority, axis=-1, keepdims=True) / ops.sum(in_majority, axis=-1, keepdims=True)
