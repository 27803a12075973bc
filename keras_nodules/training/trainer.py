"""The training loop that all models share."""

import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from keras_nodules import tasks, zoo
from keras_nodules.data.shards import Shards
from keras_nodules.errors import InputError, UsageError
from keras_nodules.tasks.base import Loss
from keras_nodules.training import negative_mining, sampling
from keras_nodules.training.checkpoints import Checkpoints
from keras_nodules.training.config import Options
from keras_nodules.training.distillation import Distiller
from keras_nodules.training.history import History
from keras_nodules.zoo.recipes import DensityFilter, Fit, Propose, Recipe, Stage

CHECKPOINT_SECONDS = 60
_VALIDATION_CHECKS_PER_RUN = 20
_LOG_INTERVAL_STEPS = 25
_MIN_STEPS_BEFORE_MINING = 50  # After fewer updates, the network's scores for the negatives have barely changed.
_BACKGROUND_POINTS_PER_SCAN = 2048

_logger = logging.getLogger(__name__)


def build_train_step(
    strategy: tf.distribute.Strategy,
    model: keras.Model,
    optimizer: keras.optimizers.Optimizer,
    loss: Loss,
    *,
    xla: bool = False,
) -> Callable[[tuple[Any, Any]], tf.Tensor]:
    """Builds the function that applies one gradient update.

    Args:
        strategy: The strategy under which `model` and `optimizer` were built.
        model: The model to update. Its `losses` are added to `loss`.
        optimizer: A built optimizer.
        loss: Maps targets and outputs to the loss per sample, or to its mean.
        xla: Whether to compile the gradient computation with XLA.

    Returns:
        A function that takes a distributed (patches, targets) batch, and returns the global batch's mean loss.
    """

    def compute_gradients(patches: tf.Tensor, targets: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            sample_losses = tf.convert_to_tensor(loss(targets, model(patches, training=True)))
            # A `keras.losses.Loss` instance already returns the mean over this replica's samples.
            replica_loss = tf.nn.compute_average_loss(tf.reshape(sample_losses, [-1]))
            replica_loss += sum(tf.nn.scale_regularization_loss(tf.cast(term, tf.float32)) for term in model.losses)
            scaled_loss = optimizer.scale_loss(replica_loss)
        return replica_loss, tape.gradient(scaled_loss, model.trainable_variables)

    # `optimizer.apply` synchronizes the replicas, which XLA cannot compile.
    gradient_fn = tf.function(compute_gradients, autograph=False, jit_compile=True) if xla else compute_gradients

    def update_replica(patches: tf.Tensor, targets: Any) -> tf.Tensor:
        replica_loss, gradients = gradient_fn(patches, targets)
        if strategy.num_replicas_in_sync > 1:
            gradients = _synchronize_replicas(model, optimizer, gradients)
        optimizer.apply(gradients, model.trainable_variables)
        return replica_loss

    return tf.function(lambda batch: strategy.reduce("sum", strategy.run(update_replica, batch), None), autograph=False)


def _synchronize_replicas(
    model: keras.Model, optimizer: keras.optimizers.Optimizer, gradients: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Synchronizes moving statistics and gradient overflows, which Keras does not. Returns the gradients to apply."""
    context = tf.distribute.get_replica_context()
    # Batch normalization updates its moving statistics from the per-replica batch.
    moving_statistics = [weight for weight in model.non_trainable_weights if keras.backend.is_float_dtype(weight.dtype)]
    means = context.all_reduce("mean", list(map(tf.identity, moving_statistics))) if moving_statistics else []
    for weight, mean in zip(moving_statistics, means, strict=True):
        weight.assign(mean)
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return gradients
    # LossScaleOptimizer checks only one replica for overflow, so propagate it to all: 0 * inf is NaN.
    zeros_or_nans = [tf.reduce_sum(0 * gradient) for gradient in gradients if gradient is not None]
    overflow = context.all_reduce("sum", tf.add_n(zeros_or_nans))
    return [None if gradient is None else gradient + overflow for gradient in gradients]


class Trainer:
    """Runs the stages of a recipe on a network, resuming from its checkpoint.

    Args:
        network: The network to train, built under `strategy`.
        card: Its model card.
        optimizer: A built optimizer.
        recipe: The recipe, with overrides applied.
        split: The training shards and the validation shards.
        checkpoints: The checkpoint files of the run.
        strategy: The distribution strategy.
        options: The training options.

    Attributes:
        completed_steps: The number of gradient steps so far, including those before resuming.
    """

    def __init__(
        self,
        network: keras.Model,
        card: zoo.Card,
        optimizer: keras.optimizers.Optimizer,
        recipe: Recipe,
        split: tuple[Shards, Shards],
        checkpoints: Checkpoints,
        strategy: tf.distribute.Strategy,
        options: Options,
    ) -> None:
        self._network, self._card, self._optimizer, self._recipe = network, card, optimizer, recipe
        (self._training_shards, self._validation_shards), self._checkpoints = split, checkpoints
        self._strategy, self._options = strategy, options
        task = tasks.get_task(card.task)
        self._task = task if recipe.loss else task.adapt_to_network(network)
        self._loss = _with_float32_outputs(recipe.loss or self._task.build_loss(network))
        self._training_model = model = self._task.build_training_model(network)
        if options.teacher:
            with strategy.scope():
                model = Distiller(network, self._training_model, zoo.load(options.teacher))
        self._train_step = build_train_step(strategy, model, optimizer, self._loss, xla=options.xla)
        self._variables = [*network.variables, *optimizer.variables]
        self.completed_steps = checkpoints.restore_variables(self._variables)
        self._history = History(checkpoints, self.completed_steps)
        self._positives, negatives = self._task.build_pools(self._training_shards, training=True)
        background = self._training_shards.sample_background_points(_BACKGROUND_POINTS_PER_SCAN, seed=options.seed)
        self._negatives = {"listed": negatives.points, "hard": negatives.points[:0], "background": background}

    def run_stages(self) -> None:
        """Runs the remaining stages. If `options.steps` is set, all `Fit` stages are scaled to that total.

        Raises:
            UsageError: If `steps` is below `completed_steps`, or `batch_size` is not a multiple of the replica count.
            InputError: If the loss or the weights are not finite.
        """
        total_steps = self._options.steps
        if self.completed_steps:
            _logger.info("resuming at step %d", self.completed_steps)
        if total_steps is not None and total_steps < self.completed_steps:
            raise UsageError(
                f"steps must be at least {self.completed_steps}, the step of the checkpoint; received {total_steps}"
            )
        planned_ends = np.cumsum([self._count_steps(stage) for stage in self._recipe.stages])
        expected_steps = total_steps or planned_ends[-1]
        self._validation_interval = math.ceil(expected_steps / _VALIDATION_CHECKS_PER_RUN)
        start_step = last_mining_step = 0
        with tqdm(
            desc="train", total=expected_steps, initial=self.completed_steps, unit="step", disable=None
        ) as progress_bar:
            for stage_index, stage in enumerate(self._recipe.stages):
                if self._should_stop_early():
                    break
                if isinstance(stage, Fit):
                    if total_steps:
                        end_step = round(total_steps * planned_ends[stage_index] / planned_ends[-1])
                    else:  # Earlier stages may have changed the number of negatives, and so the epoch length.
                        end_step = start_step + self._count_steps(stage)
                    progress_bar.total = total_steps or end_step + planned_ends[-1] - planned_ends[stage_index]
                    self._run_fit_stage(stage, start_step, end_step, progress_bar)
                    start_step = end_step
                elif not _needs_trained_network(stage):
                    self._run_negatives_stage(stage, stage_index)
                elif start_step - last_mining_step >= _MIN_STEPS_BEFORE_MINING:
                    self._run_negatives_stage(stage, stage_index)
                    last_mining_step = start_step
                else:
                    _logger.info(
                        "skipping negative mining (recipe stage %s): it requires %d training steps since the start or "
                        "the previous mining stage, and only %d have run; increase steps to enable it",
                        type(stage).__name__,
                        _MIN_STEPS_BEFORE_MINING,
                        start_step - last_mining_step,
                    )
        self._history.plot_losses()
        if self._options.patience and self._checkpoints.is_writable:
            best_step = self._checkpoints.restore_variables(self._network.variables, "best")
            _logger.info(
                "stopped at step %d; restored the weights of step %d, which had the lowest validation loss",
                self.completed_steps,
                best_step,
            )

    def _should_stop_early(self) -> bool:
        return self._history.checks_since_best >= (self._options.patience or math.inf)

    def _count_steps(self, stage: Stage) -> int:
        return sampling.count_steps(stage, self._positives.points, self._negatives) if isinstance(stage, Fit) else 0

    def _run_negatives_stage(self, stage: Stage, stage_index: int) -> None:
        """Updates the negative pools, from the checkpoint if this stage has already run."""
        name = f"negatives-{stage_index}"
        if (negatives := self._checkpoints.load_arrays(name)) is None:
            negatives = negative_mining.apply_stage(
                stage, self._network, self._card, self._training_shards, self._positives.points, self._negatives
            )
            self._checkpoints.save_arrays(name, negatives)
        self._negatives = negatives

    def _run_fit_stage(self, fit: Fit, start_step: int, end_step: int, progress_bar: tqdm) -> None:
        remaining_steps = range(self.completed_steps, end_step)
        if not remaining_steps:
            return
        compute_validation_loss = self._build_validation_function(fit) if self._options.patience else None
        losses, last_save_time = [], time.monotonic()
        for step, batch in zip(remaining_steps, self._iter_batches(fit), strict=False):
            warm_up_factor = min((step + 1) / max(self._recipe.warm_up, 1), 1)
            learning_rate = warm_up_factor * fit.get_learning_rate((step - start_step) / (end_step - start_step))
            self._optimizer.learning_rate = learning_rate
            losses.append(float(self._train_step(batch)))
            self.completed_steps = step_count = step + 1
            if not math.isfinite(losses[-1]):
                raise InputError(
                    self._training_shards.name, f"the loss is not finite at step {step_count}; lower learning_rate"
                )
            progress_bar.set_postfix(loss=f"{statistics.fmean(losses[-50:]):.4f}", refresh=False)
            progress_bar.update()
            mean_loss = statistics.fmean(losses[-_LOG_INTERVAL_STEPS:])
            is_validation_step = step_count % self._validation_interval == 0 or step_count == progress_bar.total
            if compute_validation_loss and is_validation_step:
                self._history.add_row(step_count, mean_loss, compute_validation_loss(), learning_rate)
                if not self._history.checks_since_best:
                    self._checkpoints.save_variables(self._network.variables, step_count, "best")
            elif step_count % _LOG_INTERVAL_STEPS == 0 or step_count == end_step:
                self._history.add_row(step_count, mean_loss, math.nan, learning_rate)
            is_last_step = step_count == end_step or self._should_stop_early()
            if is_last_step or time.monotonic() - last_save_time > CHECKPOINT_SECONDS:
                self._history.save_rows()
                self._checkpoints.save_variables(self._variables, step_count)
                if progress_bar.disable:
                    _logger.info("step %d of %d, loss %.4f", step_count, progress_bar.total, statistics.fmean(losses))
                losses, last_save_time = [], time.monotonic()
            if is_last_step:
                return

    def _iter_batches(self, fit: Fit) -> Iterator[tuple[Any, Any]]:
        replica_count = self._strategy.num_replicas_in_sync
        if fit.batch_size % replica_count:
            raise UsageError(f"batch_size must be a multiple of the {replica_count} devices; received {fit.batch_size}")

        def build_worker_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            worker = context.input_pipeline_id, context.num_input_pipelines
            seed = int(np.random.default_rng([self._options.seed, self.completed_steps, worker[0]]).integers(2**30))
            replica_fit = dataclasses.replace(fit, batch_size=fit.batch_size // replica_count)
            dataset = sampling.build_stage_dataset(
                replica_fit,
                self._training_shards,
                self._task,
                self._positives,
                self._negatives,
                seed=seed,
                worker=worker,
            )
            return dataset.map(self._recipe.augment).prefetch(1) if self._recipe.augment else dataset

        return iter(self._strategy.distribute_datasets_from_function(build_worker_dataset))

    def _build_validation_function(self, fit: Fit) -> Callable[[], float]:
        """Returns a function that computes the loss on fixed, class-balanced validation batches."""
        batches = sampling.build_validation_batches(fit, self._validation_shards, self._task)
        compute_batch_loss = tf.function(
            lambda patches, targets: tf.reduce_mean(self._loss(targets, self._training_model(patches))), autograph=False
        )

        def compute_validation_loss() -> float:
            worker_loss = tf.constant(statistics.fmean(float(compute_batch_loss(*batch)) for batch in batches))
            # Averaged over workers, so that all of them stop at the same step.
            return float(self._strategy.reduce("mean", self._strategy.run(lambda: tf.identity(worker_loss)), None))

        return compute_validation_loss


def _with_float32_outputs(loss: Loss) -> Loss:
    """Wraps `loss` to cast the outputs, which a custom network returns as float16 under mixed precision."""
    return lambda targets, outputs: loss(
        targets, keras.tree.map_structure(lambda output: tf.cast(output, tf.float32), outputs)
    )


def _needs_trained_network(stage: Stage) -> bool:
    return not (isinstance(stage, DensityFilter) or (isinstance(stage, Propose) and stage.detector))
