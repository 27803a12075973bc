"""Recomputes the metrics and thresholds of a trained model on other validation scans."""

import dataclasses
import logging
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from keras_nodules import cad, metrics, storage, tasks, zoo
from keras_nodules.data import Shards
from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import PathLike
from keras_nodules.training import validation
from keras_nodules.zoo import markdown_card, model_directory, serialization

_logger = logging.getLogger(__name__)


def calibrate(
    model: zoo.Model,
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    subsets: Collection[int] | None = None,
    partner: str | None = None,
    overwrite: bool = False,
) -> zoo.Card:
    """Copies a model to `output`, with metrics and thresholds computed on `data`.

    Scans that the model trained on are excluded. A warning is logged if the scores cannot be calibrated.

    Args:
        model: A zoo name, a run directory, a `.keras` file or a Keras model.
        data: One or more shard directories.
        output: The directory of the copy.
        subsets: The subsets to evaluate on. None selects all.
        partner: The other model of the cascade: a reducer's detector, or a detector's reducer. None selects the
            default of `scan`.
        overwrite: Whether to replace a copy of another model in `output`.

    Returns:
        The model card of the copy.

    Raises:
        UsageError: If `partner` is set for a model that is neither a detector nor a reducer.
        InputError: If `data` has no nodules outside the model's training scans.

    Example:
        >>> card = training.calibrate("nodule_sieve", "my_shards", "my_sieve")
    """
    card, shards = zoo.card(model), Shards.open(data).select(subsets)
    if partner:
        if not (paired_role := tasks.get_task(card.task).paired_role):
            raise UsageError(f"partner requires a detector or a reducer as model; received model='{model}'")
        cad.load_cards(**{paired_role: partner})
    unseen_scans = [shard for shard in shards if not zoo.has_seen(card, shard.series)]
    validation_shards = dataclasses.replace(shards, scans=unseen_scans)
    if not len(validation_shards.get_nodule_points()):
        raise InputError(shards.name, "data must have nodules in scans that the model has not trained on; found none")
    filenames = [zoo.CARD_FILENAME, zoo.WEIGHTS_FILENAME, zoo.BOOSTER_FILENAME, *(card.members or ())]
    settings = {"model": card.weights_hash[:12]}
    with (
        storage.acquire_output(
            output, "calibrate", filenames, settings=settings, overwrite=overwrite
        ) as output_directory,
        tempfile.TemporaryDirectory() as temporary_directory,
        serialization.custom_layer_scope(network := zoo.load(model)),
    ):
        staging_directory = Path(temporary_directory)
        if zoo.is_keras_model(model) or zoo.is_keras_file(model):  # Evaluate the weights at their stored precision.
            card = dataclasses.replace(card, stores_layers=True, members=None)
            card = model_directory.save_weights(network, card, staging_directory)
            network = model_directory.restore_network(card, staging_directory)
        else:
            model_directory.copy_model(zoo.get_model_directory(model), staging_directory)
        card = validation.add_validation_metrics(network, card, validation_shards, {}, [partner] if partner else [])
        model_directory.write_card(card, staging_directory)
        model_directory.copy_model(staging_directory, output_directory)
        markdown_card.write_markdown_card(card, output_directory)
    if cause := _get_uncalibrated_cause(card):
        _logger.warning("the scores of %s are NOT calibrated, so they are not probabilities: %s", output, cause)
    return card


def _get_uncalibrated_cause(card: zoo.Card) -> str:
    """Returns why `card` has no score calibration for `scan`, or "" if it has one."""
    if not (paired_role := tasks.get_task(card.task).paired_role):
        return "only those of a detector or a reducer can be; the copy has new metrics"
    if card.cascade is None:
        return f"the {paired_role} trained on scans in data; pass other subsets or another partner"
    if metrics.Calibration(**card.cascade.get("calibration", {})) == metrics.Calibration():
        false_positive_count = len(card.cascade.get("false_alarm_scores", ()))
        return (
            "that needs ten detected nodules, and ten false positives in fully read scans that score lower on average;"
            f" data has {card.cascade['nodules']} nodules and {false_positive_count} false positives"
        )
    return ""
