"""Runs training end to end: splits the data, builds and trains the model, and writes its zoo directory."""

import contextlib
import dataclasses
import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nodules import __version__, clinical, storage, zoo
from keras_nodules.data import Shards, tfrecord
from keras_nodules.errors import UsageError
from keras_nodules.storage import AnyPath, PathLike
from keras_nodules.training import boosting, checkpoints, config, history, optimizers, strategies, validation
from keras_nodules.training.checkpoints import Checkpoints
from keras_nodules.training.config import Options
from keras_nodules.training.model_spec import ModelSpec, Trainable, resolve_model_spec
from keras_nodules.training.trainer import Trainer
from keras_nodules.zoo import introspection, markdown_card, model_directory, serialization
from keras_nodules.zoo.recipes import Fit, Recipe

DEFAULT_VALIDATION_SUBSETS = (1, 6)  # The shipped models were not trained on these.
_OUTPUT_NAMES = (
    zoo.CARD_FILENAME,
    zoo.WEIGHTS_FILENAME,
    zoo.BOOSTER_FILENAME,
    checkpoints.DIRECTORY_NAME,
    history.LOG_DIRECTORY_NAME,
    history.PLOT_FILENAME,
)

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Run:
    """The resolved inputs of a training run."""

    spec: ModelSpec
    recipe: Recipe
    options: Options
    output: AnyPath
    strategy: tf.distribute.Strategy
    training_shards: Shards
    validation_shards: Shards
    clinical_features: boosting.ClinicalFeatures
    pretraining_series_hashes: frozenset[str]


def train(
    model: Trainable,
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    options: Options | None = None,
    **changes: Any,
) -> zoo.Card | None:
    """Trains a model, and writes a directory that `zoo.load` opens. Repeating a call resumes from its checkpoint.

    Args:
        model: An architecture name; a builder, or its name as `module:builder`; a Keras model or `.keras` file, of
            which a copy is trained from its current weights; or None, with the option `init`.
        data: One or more shard directories.
        output: The run directory, as a path or an object store URL.
        options: The training options. None selects the defaults.
        **changes: Fields of `Options`, which take precedence over `options`.

    Returns:
        The model card, or None on a worker that is not the chief.

    Raises:
        UsageError: If the options are invalid, or differ from those of the checkpoint in `output`.
        InputError: If a shard or the checkpoint is corrupt, or the loss is not finite.

    Example:
        >>> card = training.train("baseline_cnn", "shards", "my_run", steps=100, batch_size=8)
        >>> model = zoo.load("my_run")
    """
    options, output_directory = (options or Options()).replace(**changes), storage.resolve_path(output)
    spec = resolve_model_spec(model, options)
    recipe = _resolve_recipe(spec, options, output_directory)
    strategy, shards = strategies.build_strategy(options.strategy), Shards.open(data)
    teacher_hashes = zoo.card(options.teacher).seen if options.teacher else ()
    pretraining_hashes = spec.get_training_series_hashes(recipe.model_args).union(teacher_hashes)
    training_shards, validation_shards = _split_shards(shards, options, pretraining_hashes)
    run = _Run(
        spec=spec,
        recipe=recipe,
        options=options,
        output=output_directory,
        strategy=strategy,
        training_shards=training_shards,
        validation_shards=validation_shards,
        clinical_features=_read_clinical_features(options, shards) if options.clinical or options.vitals else {},
        pretraining_series_hashes=pretraining_hashes,
    )
    devices = strategies.describe_devices(strategy)
    _logger.info("training %s for %s on %s", spec.architecture.name, spec.task.name, devices)
    names = [*_OUTPUT_NAMES, *spec.architecture.members]
    has_checkpoint = bool(checkpoints.read_settings(output_directory))
    output_lock = storage.acquire_output(output_directory, "train", names, is_legacy_file=lambda _: has_checkpoint)
    try:
        with output_lock if strategies.is_chief(strategy) else contextlib.nullcontext():
            return _execute_run(run)
    except tf.errors.DataLossError as error:
        raise tfrecord.build_corruption_error(training_shards.name) from error


def _resolve_recipe(spec: ModelSpec, options: Options, output: AnyPath) -> Recipe:
    """Returns the validated recipe with overrides, or the stored one if the run in `output` had the same request."""
    recipe = config.apply_overrides(spec.get_recipe(options), options)
    if isinstance(options.recipe, str) and (settings := checkpoints.read_settings(output)):
        recipe = config.restore_recipe(recipe, settings, options)
    _validate_recipe(recipe, spec, options)
    return recipe


def _execute_run(run: _Run) -> zoo.Card | None:
    """Trains, evaluates and writes the model. Returns its card on the chief, and None on other workers."""
    is_chief, card = strategies.is_chief(run.strategy), _create_card(run)
    settings = _get_recorded_options(run.options) | {
        "teacher": card.teacher,
        "architecture": card.architecture,
        "task": card.task,
        "model_args": card.model_args,
        "recipe": config.serialize_recipe(run.recipe),
        "request": config.serialize_request(run.options),
        "init": (card.init or {}).get("sha256"),
        "data": run.training_shards.digest,
    }
    run_checkpoints = Checkpoints(run.output, settings, is_writable=is_chief)
    train_model = _train_composite_model if run.spec.architecture.members else _train_network
    # Staging evaluates the weights at their stored precision, and keeps an existing model intact until then.
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        network, card = train_model(run, card, run_checkpoints, staging_directory)
        if network is None or not is_chief:
            return None
        with serialization.custom_layer_scope(network):
            stored_network = model_directory.restore_network(card, staging_directory)
            card = validation.add_validation_metrics(
                stored_network, card, run.validation_shards, run.clinical_features, _get_paired_models(run)
            )
        model_directory.write_card(card, staging_directory)
        model_directory.copy_model(staging_directory, run.output)
    markdown_card.write_markdown_card(card, run.output)
    return card


def _get_recorded_options(options: Options) -> dict[str, Any]:
    """Returns the options that both the model card and the checkpoint settings store."""
    return {name: getattr(options, name) for name in ("seed", "freeze", "mixed_precision")}


def _create_card(run: _Run) -> zoo.Card:
    """Returns a model card with the fields that are known before training."""
    spec, options, initial_card = run.spec, run.options, run.spec.initial_card
    feature_names = list(next(iter(run.clinical_features.values()), ()))
    teacher_card = zoo.card(options.teacher) if options.teacher else None
    recipe_name = options.recipe if isinstance(options.recipe, str) else "custom"
    series_hashes = {zoo.hash_series_uid(shard.series) for shard in run.training_shards}
    init_fields = ("sha256", "credit", "threshold")
    return zoo.Card(
        architecture=spec.architecture.name,
        about=spec.architecture.about,
        task=spec.task.name,
        tasks=list(spec.task.supported_tasks),
        input={"clinical": feature_names} if feature_names else {},
        model_args=dict(run.recipe.model_args),
        recipe=config.serialize_recipe(run.recipe) | _get_recorded_options(options) | {"name": recipe_name},
        init={name: getattr(initial_card, name) for name in init_fields} if initial_card else None,
        teacher={"name": teacher_card.architecture, "sha256": teacher_card.weights_hash} if teacher_card else None,
        training_data=validation.summarize_shards(run.training_shards),
        labels=_describe_labels(run) if "malignancy" in spec.task.supported_tasks else None,
        credit=options.credit,
        keras_nodules=__version__,
        seen=sorted(run.pretraining_series_hashes | series_hashes),
        has_unknown_training_data=_has_unknown_training_data([initial_card, teacher_card]),
    )


def _has_unknown_training_data(cards: Sequence[zoo.Card | None]) -> bool | None:
    return any(card and card.has_unknown_training_data for card in cards) or None


def _describe_labels(run: _Run) -> str:
    """Returns the `labels` option, or else a description of the annotation column that the labels come from."""
    is_binary = any(np.isfinite(shard.labels.get("malignant", ())).any() for shard in run.training_shards)
    default = "a prediction of the label 'malignant'" if is_binary else "readers' suspicion, not pathology"
    return run.options.labels or default


def _add_initial_metrics(run: _Run, card: zoo.Card, initial_network: keras.Model) -> zoo.Card:
    """Returns `card` with the metrics of the initial weights on the run's validation shards."""
    input_spec = run.spec.initial_card.input if run.spec.initial_card else card.input
    initial_card = validation.add_validation_metrics(
        initial_network,
        dataclasses.replace(card, input=input_spec),
        run.validation_shards,
        run.clinical_features,
        _get_paired_models(run),
    )
    if initial_card.figures:
        _logger.info("validation metrics before fine-tuning: %s", initial_card.format_metrics())
    return dataclasses.replace(card, figures_before=initial_card.figures)


def _train_network(
    run: _Run, card: zoo.Card, run_checkpoints: Checkpoints, staging_directory: Path
) -> tuple[keras.Model, zoo.Card]:
    """Builds and trains a single network, and saves its weights to `staging_directory`."""
    recipe, options, architecture = run.recipe, run.options, run.spec.architecture
    initial_network = None if run.spec.initial_model is None else zoo.load(run.spec.initial_model)
    keras.utils.set_random_seed(options.seed)
    with run.strategy.scope():
        with serialization.precision_scope(mixed=options.mixed_precision):
            network = architecture.build(**recipe.model_args)
        if not architecture.is_builtin:
            serialization.validate_network(network, run.spec.task.supported_tasks[0])
            run_checkpoints.require_architecture(serialization.compute_architecture_hash(network))
        if initial_network is not None:
            network.set_weights(initial_network.get_weights())
        backbone_layers = introspection.get_backbone(network).layers if options.freeze else []
        frozen_layers = [layer for layer in backbone_layers if layer.trainable]
        for layer in frozen_layers:
            layer.trainable = False
        optimizer = optimizers.build_optimizer(
            recipe.optimizer, recipe.weight_decay, loss_scaling=options.mixed_precision
        )
        optimizer.build(network.trainable_variables)
    if initial_network is not None and run_checkpoints.is_writable:
        card = _add_initial_metrics(run, card, initial_network)
    card = introspection.add_network_metadata(network, card)
    split = (run.training_shards, run.validation_shards)
    trainer = Trainer(network, card, optimizer, recipe, split, run_checkpoints, run.strategy, options)
    trainer.run_stages()
    for layer in frozen_layers:  # `trainable` is serialized, so they would stay frozen in every later run.
        layer.trainable = True
    card = dataclasses.replace(
        card,
        recipe={**(card.recipe or {}), "steps": trainer.completed_steps},
        stores_layers=not architecture.is_builtin or None,
    )
    return network, model_directory.save_weights(network, card, staging_directory)


def _train_composite_model(
    run: _Run, card: zoo.Card, run_checkpoints: Checkpoints, staging_directory: Path
) -> tuple[keras.Model | None, zoo.Card]:
    """Builds a fusion or a boosted model from its members, and saves it to `staging_directory`.

    A boosted model first trains its first member, holding out some patients for the trees.
    """
    architecture, trees, options = run.spec.architecture, run.recipe.trees, run.options
    names, pretrained_members = architecture.members, _get_pretrained_members(run)
    trains_all_members = not pretrained_members or _has_training_options(options)
    names_to_train = names[:1] if trees else names if trains_all_members else ()
    run_checkpoints.save_arrays("variables", {})
    shards = run.training_shards
    partitions = shards.split_by_patient(trees.held_back, seed=options.seed) if trees else (shards,)
    for name in names_to_train:
        _execute_run(_create_member_run(run, name, pretrained_members.get(name), partitions[0]))
    if not run_checkpoints.is_writable:
        return None, card
    for name in names:  # Zoo members are copied too, so that the run does not depend on the installed weights.
        source = run.output / name if name in names_to_train else pretrained_members[name]
        model_directory.copy_model(source, staging_directory / name)
    if run.spec.initial_model is not None:
        card = _add_initial_metrics(run, card, zoo.load(run.spec.initial_model))
    card = _add_members(card, [zoo.card(staging_directory / name) for name in names], is_trained=bool(trees))
    model_args: dict[str, Any] = {"members": [zoo.load(staging_directory / name) for name in names]}
    if trees:
        model_args["clinical"] = card.clinical_feature_names
        extractor = architecture.build(**model_args, include_top=False)
        model_args["booster"] = boosting.fit_booster(
            trees, extractor, card, partitions, run.clinical_features, options.seed
        )
    network = architecture.build(**model_args)
    card = introspection.add_network_metadata(network, card)
    booster = model_args.get("booster", "")
    return network, model_directory.save_weights(network, card, staging_directory, booster=booster)


def _has_training_options(options: Options) -> bool:
    """Returns whether `options` ask for gradient steps, which a fusion applies to its members."""
    names = {*config.Overrides.__dataclass_fields__, "init", "steps", "patience"}
    if options.members:  # `crossvalidate` passes these together with the members that it has trained with them.
        names -= {"steps", "batch_size", "patience"}
    return bool(options.get_non_default_values(names))


def _get_pretrained_members(run: _Run) -> dict[str, AnyPath]:
    """Returns the directory of each member that does not train from scratch: from `members`, `init` or the zoo."""
    options, names = run.options, run.spec.architecture.members
    replaceable_names = names[1:] if run.recipe.trees else names
    if options.init:
        initial_directory = zoo.get_model_directory(options.init)
        members = {name: model_directory.get_member_directory(initial_directory, name) for name in names}
    elif options.members or (run.recipe.member_recipe and not run.recipe.trees):
        members = {}
    else:
        members = {name: zoo.get_model_directory(name) for name in replaceable_names}
    members |= zip(replaceable_names, map(zoo.get_model_directory, options.members or ()), strict=False)
    for name, member in members.items():
        if (member_card := zoo.card(member)).architecture != name or not member_card.recipe:
            raise UsageError(f"members must be runs of {', '.join(replaceable_names)}; received '{member}'")
        if any(zoo.has_seen(member_card, shard.series) for shard in run.validation_shards):
            raise UsageError(f"the member {name} trained on the validation scans; pass other validation_subsets")
    return members


def _create_member_run(run: _Run, name: str, initial_model: AnyPath | None, shards: Shards) -> _Run:
    """Returns the run that trains one member on `shards`: from scratch, or by fine-tuning `initial_model`."""
    options, output = run.options.replace(init=initial_model, members=None), run.output / name
    spec = resolve_model_spec(name, options)
    if run.recipe.trees:
        recipe = dataclasses.replace(run.recipe, trees=None)
    else:
        recipe = _resolve_recipe(spec, options.replace(recipe=run.recipe.member_recipe or "short"), output)
    series_hashes = run.pretraining_series_hashes.union(spec.initial_card.seen if spec.initial_card else ())
    return dataclasses.replace(
        run,
        spec=spec,
        recipe=recipe,
        output=output,
        training_shards=shards,
        clinical_features={},
        pretraining_series_hashes=series_hashes,
    )


def _add_members(card: zoo.Card, member_cards: Sequence[zoo.Card], *, is_trained: bool) -> zoo.Card:
    """Records the members in `card`. A composite that is not itself trained has only its members' training data."""
    return dataclasses.replace(
        card,
        members={member.architecture: member.weights_hash for member in member_cards},
        training_data=card.training_data if is_trained else member_cards[0].training_data,
        seen=sorted(set(card.seen if is_trained else ()).union(*(member.seen for member in member_cards))),
        has_unknown_training_data=_has_unknown_training_data([card, *member_cards]),
    )


def _get_paired_models(run: _Run) -> list[str]:
    """Returns the detectors on whose false positives a reducer trains. It is evaluated in a cascade with the first."""
    return run.recipe.proposal_detectors if run.spec.task.paired_role == "detector" else []


def _validate_recipe(recipe: Recipe, spec: ModelSpec, options: Options) -> None:
    """Rejects configurations that would otherwise fail only after training has started."""
    name, task = spec.architecture.name, spec.task
    expected_members = spec.architecture.members[1 if recipe.trees else 0 :]
    if options.members and len(options.members) != len(expected_members):
        raise UsageError(f"{name} takes {len(expected_members)} members; received {len(options.members)}")
    if (options.clinical or options.vitals) and not recipe.trees:
        raise UsageError(
            f"clinical and vitals require a model with boosted trees, such as cmixnet_gbm; received {name}"
        )
    if not recipe.model_args.get("include_top", True):
        raise UsageError("training requires the output layers, with include_top=True; received include_top=False")
    if options.teacher:
        if spec.architecture.members or task.supported_tasks[0] not in ("candidates", "malignancy"):
            raise UsageError(
                f"teacher requires a single network for candidates or malignancy; received {name}, for {task.name}"
            )
        if zoo.card(options.teacher, task=task.supported_tasks[0]).clinical_feature_names:
            raise UsageError(f"teacher must take only patches, and no clinical features; received '{options.teacher}'")
    for detector in recipe.proposal_detectors:
        zoo.card(detector, task="detection")
    for stage in recipe.stages:
        if isinstance(stage, Fit):
            method, is_supported = "mixup", task.supports_mixup or not stage.mixup
        else:
            method, is_supported = type(stage).__name__, isinstance(stage, task.supported_stages)
        if not is_supported:
            raise UsageError(f"a model for {task.name} cannot be trained with {method}")


def _split_shards(shards: Shards, options: Options, pretraining_hashes: frozenset[str]) -> tuple[Shards, Shards]:
    """Returns the training shards, and the validation shards that no pretrained weights were trained on."""
    subsets, validation_subsets = options.subsets, options.validation_subsets
    if validation_subsets is None:
        unused = [subset for subset in shards.subsets if subset not in (subsets or ())]
        validation_subsets = [subset for subset in unused if subset in DEFAULT_VALIDATION_SUBSETS] or unused[-1:]
        if subsets is None and len(validation_subsets) == len(shards.subsets):
            validation_subsets = list(validation_subsets)[1:]
    if subsets is None:
        subsets = [subset for subset in shards.subsets if subset not in validation_subsets]
    if set(subsets) & set(validation_subsets):
        raise UsageError(
            f"subsets and validation_subsets must not overlap; received {subsets} and {validation_subsets}"
        )
    training_shards, validation_shards = shards.select(subsets, training=True), shards.select(validation_subsets)
    unseen_scans = [shard for shard in validation_shards if zoo.hash_series_uid(shard.series) not in pretraining_hashes]
    if skipped_count := len(validation_shards) - len(unseen_scans):
        _logger.warning(
            "%d validation scans are skipped: the initial weights or the teacher trained on them", skipped_count
        )
        validation_shards = dataclasses.replace(validation_shards, scans=unseen_scans)
    if options.patience and not len(validation_shards.get_nodule_points()):
        raise UsageError("patience needs validation subsets with nodules; received none")
    _logger.info("training on %s", _format_shard_counts(training_shards))
    _logger.info("validating on %s", _format_shard_counts(validation_shards))
    return training_shards, validation_shards


def _format_shard_counts(shards: Shards) -> str:
    summary = validation.summarize_shards(shards)
    scans = f"{summary['scans']} whole scan{'s' * (summary['scans'] != 1)}"
    crops = f"{summary['crops']} crop{'s' * (summary['crops'] != 1)}"
    return f"{scans} and {crops} from subsets {shards.subsets}"


def _read_clinical_features(options: Options, shards: Shards) -> boosting.ClinicalFeatures:
    """Returns the clinical features by scan id, without those that are missing for every patient."""
    patients = clinical.read(options.clinical, options.vitals, {shard.id: shard.patient for shard in shards})
    rows = {scan_id: patient.features() for scan_id, patient in patients.items()}
    names = [name for name in clinical.FEATURES if any(not math.isnan(row[name]) for row in rows.values())]
    return {scan_id: {name: row[name] for name in names} for scan_id, row in rows.items()}
