"""The task interface and registry. The defaults suit a network that outputs one probability per patch."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_nodules import ct, zoo
from keras_nodules.data.samplers import SAMPLERS, Sampler
from keras_nodules.data.shards import Shards
from keras_nodules.data.tfrecord import Shard
from keras_nodules.errors import UsageError
from keras_nodules.zoo import introspection
from keras_nodules.zoo.recipes import Recipe

DEFAULT_SIGNATURE = "serving_default"
type Tensors = dict[str, tf.Tensor]
type Loss = Callable[[Any, Any], tf.Tensor]
"""Maps (targets, outputs) to a loss per sample, so that a strategy can average over the global batch."""
type Signatures = Mapping[str, Any]
"""`tf.function`s by name, from named float32 inputs to named outputs. The first axis of every tensor is the batch."""
type Metrics = dict[str, Any]

_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class EvaluationPredictor:
    """A trained model, in the form in which a task evaluates it.

    Attributes:
        predict_patches: For a patch model, maps (patches, scan id) to the outputs by name.
        detect: For a detector or a cascade, maps (scan, lungs) to rows of x, y, z, diameter and score.
        stride: The detector's stride, in voxels.
        threshold: The threshold to keep if no validation scan can calibrate one.
        segment: For a lesion model, maps (z, y, x) HU at 3 mm to class probabilities.
    """

    predict_patches: Any = None
    detect: Any = None
    stride: int = 1
    threshold: float = 0.5
    segment: Any = None

    def predict_at_points(self, shard: Shard, points: np.ndarray) -> dict[str, np.ndarray]:
        """Runs the patch model at points of one scan.

        Args:
            shard: The scan.
            points: One or more rows that start with x, y, z.

        Returns:
            The outputs by name, with a row for each point.
        """
        scan = shard.read_scan()
        batches = (points[start : start + _BATCH_SIZE, :3] for start in range(0, len(points), _BATCH_SIZE))
        return concatenate_outputs([self.predict_patches(ct.patches(scan, batch), shard.id) for batch in batches])

    def score_points(self, shard: Shard, points: np.ndarray, output: str = "probability") -> np.ndarray:
        """Computes one scalar output of the patch model at points of one scan.

        Args:
            shard: The scan.
            points: Zero or more rows that start with x, y, z.
            output: The name of the output. If the model has no such output, its `probability` is used.

        Returns:
            A score for each point.
        """
        outputs = self.predict_at_points(shard, points) if len(points) else {"probability": np.empty((0, 1))}
        return outputs.get(output, outputs["probability"])[:, 0]


class Task(Sampler, abc.ABC):
    """A training objective.

    A subclass sets `name`, `supported_tasks` and `recipe`, and implements `compute_metrics`. To change its points or
    targets, it overrides `build_pools`, `add_labels` or `get_targets`, which it inherits from `Sampler`.

    Attributes:
        name: The key in `TASKS`, which model cards store.
        supported_tasks: What a trained model can be used for: `detection`, `candidates`, `malignancy`, `measurement`
            or `lesions`.
        recipe: The default for an architecture without a recipe.
        supported_stages: The stage classes, besides `Fit`, that its recipes may contain.
        supports_mixup: Whether the targets of two samples can be interpolated.
        paired_role: The role of the other model in a cascade, if this task's models are part of one.
    """

    name: ClassVar[str]
    supported_tasks: ClassVar[tuple[str, ...]]
    recipe: ClassVar[Recipe]
    supported_stages: ClassVar[tuple[type, ...]] = ()
    supports_mixup: ClassVar[bool] = True
    paired_role: ClassVar[str | None] = None

    def adapt_to_network(self, network: keras.Model) -> Task:
        """Returns the variant of this task that also trains any auxiliary outputs of `network`."""
        return self

    def build_training_model(self, network: keras.Model) -> keras.Model:
        """Returns a model that shares the weights of `network`, and has the outputs that the loss takes."""
        return network

    def build_loss(self, network: keras.Model) -> Loss:
        """Returns the per-sample loss function for `network`: by default, binary cross-entropy."""

        def compute_loss(targets: tf.Tensor, outputs: Any) -> tf.Tensor:
            tensors = keras.tree.flatten(outputs)
            return keras.losses.binary_crossentropy(targets, outputs["probability"] if tensors[1:] else tensors[0])

        return compute_loss

    def build_signatures(
        self, network: keras.Model, intermediate_outputs: Mapping[str, Any] | None = None
    ) -> Signatures:
        """Builds the inference functions that `cad` runs and an export contains.

        Args:
            network: The trained network.
            intermediate_outputs: Tensors of `network` by name, which a patch model's signature also returns.

        Returns:
            The functions by signature name. Each is traced on its first call.
        """
        attention = introspection.get_network_metadata(network).attention
        outputs = introspection.named_outputs(network) | dict(intermediate_outputs or {})
        model = keras.Model(network.inputs, outputs | ({} if attention is None else {"attention": attention}))
        shapes = {"patch": (None, *[zoo.PATCH_SIZE] * 3, 1)}
        shapes |= {"clinical": network.inputs[1].shape} if network.inputs[1:] else {}
        signature = build_signature(lambda inputs: model([inputs[name] for name in shapes], training=False), **shapes)
        return {DEFAULT_SIGNATURE: signature}

    def build_warmup_requests(self, card: zoo.Card) -> dict[str, dict[str, np.ndarray]]:
        """Returns a small valid input of air for each signature that the model of `card` can have, by name."""
        request = {"patch": build_air_volume(zoo.PATCH_SIZE)}
        if feature_names := card.clinical_feature_names:
            request["clinical"] = np.full((1, len(feature_names)), np.nan, np.float32)
        return {DEFAULT_SIGNATURE: request}

    def get_contract_fields(self, card: zoo.Card) -> dict[str, Any]:
        """Returns the task-specific fields of contract.json for `card`: what a client needs besides tensor shapes."""
        feature_names = card.clinical_feature_names
        return {"threshold": card.threshold, "columns": {"clinical": feature_names} if feature_names else {}}

    @abc.abstractmethod
    def compute_metrics(self, predictor: EvaluationPredictor, shards: Shards) -> Metrics:
        """Evaluates a trained model. docs/models.md gives the method.

        Args:
            predictor: The model.
            shards: The validation shards.

        Returns:
            The metrics for the model card. A `threshold` among them becomes the card's threshold.
        """

    def predict_scans(self, predictor: EvaluationPredictor, shards: Iterable[Shard]) -> Iterator[dict[str, np.ndarray]]:
        """Yields the result of `predict_scan` with `predictor` for each of `shards`."""
        return (self.predict_scan(predictor, shard) for shard in shards)

    def predict_scan(self, predictor: EvaluationPredictor, shard: Shard) -> dict[str, np.ndarray]:
        """Predicts on one test scan of a cross-validation.

        Args:
            predictor: The model of the scan's fold.
            shard: The scan.

        Returns:
            The `points`, their `probability`, and any other columns for `evaluate`.

        Raises:
            UsageError: The task does not support cross-validation, which is the default.
        """
        raise UsageError(f"a model for task={self.name} cannot be cross-validated")


TASKS: dict[str, Task] = {}


def register[T: type[Task]](task_class: T) -> T:
    """Registers a task under its `name`, for `train`, `zoo.register` and `data.dataset`.

    Args:
        task_class: A subclass of `Task` whose constructor takes no arguments.

    Returns:
        `task_class`, so that this function works as a decorator.

    Example:
        >>> @tasks.register
        ... class MyCandidates(tasks.Candidates):
        ...     name = "my_candidates"
    """
    TASKS[task_class.name] = SAMPLERS[task_class.name] = task_class()
    return task_class


def get_task(name: str) -> Task:
    """Looks up a registered task.

    Args:
        name: The task's name.

    Returns:
        The task's only instance.

    Raises:
        UsageError: No task has this name.
    """
    if name not in TASKS:
        raise UsageError(f"task must be one of {', '.join(TASKS)}; received {name!r}")
    return TASKS[name]


def build_signature(function: Callable[[Tensors], Tensors], **shapes: Sequence[int | None]) -> Any:
    """Returns `function` as a `tf.function` whose argument is a dict of float32 tensors with these `shapes`."""
    input_specs = {name: tf.TensorSpec(shape, name=name) for name, shape in shapes.items()}
    return tf.function(function, input_signature=[input_specs], autograph=False)


def build_air_volume(size: int) -> np.ndarray:
    """Returns a batch of one cube of air, with `size` voxels per side."""
    return np.full((1, size, size, size, 1), ct.AIR, np.float32)


def concatenate_outputs(batches: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Returns the named outputs of `batches`, concatenated along the first axis."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def compute_smooth_l1(errors: tf.Tensor, beta: float = 0.2) -> tf.Tensor:
    """Returns the element-wise smooth L1 loss of `errors`, which is quadratic below `beta` and linear above."""
    clipped_errors = tf.minimum(tf.abs(errors), beta)
    return clipped_errors**2 / (2 * beta) + tf.abs(errors) - clipped_errors
