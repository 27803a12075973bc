"""The configuration of a run: its options, and its recipe with the overrides applied and in serialized form."""

import dataclasses
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from keras_nodules import zoo
from keras_nodules.errors import UsageError
from keras_nodules.storage import PathLike
from keras_nodules.zoo.recipes import (
    Augmentation,
    ConfidentLearning,
    DensityFilter,
    Fit,
    Propose,
    Recipe,
    Rescore,
    Stage,
    Trees,
)

_STAGE_CLASSES = {stage_class.__name__: stage_class for stage_class in (*get_args(Stage), Trees)}
_RECIPE_FIELDS = ("optimizer", "weight_decay", "warm_up", "member_recipe")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Overrides:
    """Changes to a recipe. None keeps the recipe's value.

    Attributes:
        model_args: Arguments of the model builder, merged into the recipe's.
        optimizer: `muon`, `adam` or `sgd`.
        learning_rate: The peak learning rate. The whole schedule is scaled to it.
        batch_size: The global batch size, over all devices.
        mixup: The alpha of Balanced-MixUp, or 0 to disable it.
        rounds: Iterative balanced training: 3 epochs on each of this many partitions of the negatives.
        detector: The detector whose false positives are added to the negatives, or `none`.
        density_filter: Whether to drop negatives that are denser than every positive.
        confident_learning: Whether to drop negatives that are probably mislabelled.
        hard_negatives: Whether to oversample the negatives that a patch model scores highest.
    """

    model_args: Mapping[str, Any] | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    mixup: float | None = None
    rounds: int | None = None
    detector: PathLike | None = None
    density_filter: bool | None = None
    confident_learning: bool | None = None
    hard_negatives: bool | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Overrides):
    """The options of `train`, including the fields of `Overrides`. Each is a flag of `keras-nodules train`.

    Attributes:
        task: The task of a custom model.
        recipe: A `Recipe`, or the name of one of the architecture's.
        steps: The total number of gradient steps. None keeps the recipe's.
        subsets: The training subsets. None selects all but the validation subsets.
        validation_subsets: None selects 1 and 6, or else the last subset. Empty disables validation.
        init: The trained model to fine-tune.
        teacher: The trained patch model to distil from.
        freeze: Whether to freeze the backbone of `init`.
        members: The runs that a composite model is built from. None selects the zoo's.
        clinical: A CSV of clinical features, for boosted trees.
        vitals: A CSV of wearable readings, for boosted trees.
        strategy: `one_device`, `mirrored` or `multi_worker`. None uses all local GPUs.
        mixed_precision: Whether to compute in float16 with loss scaling.
        xla: Whether to compile the gradient computation with XLA.
        patience: The number of validation checks without improvement after which training stops.
        seed: The seed of the initial weights, the sampling and the augmentation.
        credit: The source and licence of the data, for the model card.
        labels: What a malignancy model's labels mean, for its card and reports. By default, the label column is named.
    """

    task: str | None = None
    recipe: str | Recipe = "short"
    steps: int | None = None
    subsets: Collection[int] | None = None
    validation_subsets: Collection[int] | None = None
    init: zoo.Model | None = None
    teacher: zoo.Model | None = None
    freeze: bool = False
    members: Sequence[PathLike] | None = None
    clinical: PathLike | None = None
    vitals: PathLike | None = None
    strategy: str | None = None
    mixed_precision: bool = False
    xla: bool = False
    patience: int | None = None
    seed: int = 0
    credit: str = ""
    labels: str = ""

    def replace(self, **changes: Any) -> Self:
        """Copies the options.

        Args:
            **changes: New values, by field name.

        Returns:
            The copy, with `changes` applied.

        Raises:
            UsageError: If a keyword is not a field.
        """
        if unknown_names := changes.keys() - self.__dataclass_fields__:
            field_names = ", ".join(self.__dataclass_fields__)
            raise UsageError(f"the options are {field_names}; received {', '.join(unknown_names)}")
        return dataclasses.replace(self, **changes)

    def get_non_default_values(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """Selects the options that differ from their defaults.

        Args:
            names: The fields to consider. None considers all.

        Returns:
            Their values, by field name.
        """
        fields = [field for field in dataclasses.fields(self) if names is None or field.name in names]
        return {field.name: getattr(self, field.name) for field in fields if getattr(self, field.name) != field.default}


def scale_for_fine_tuning(recipe: Recipe) -> Recipe:
    """Adapts a recipe to pretrained weights.

    Args:
        recipe: A recipe for training from scratch.

    Returns:
        The recipe with each `Fit` stage at a fifth of its length and a tenth of its learning rate.
    """

    def scale_stage(fit: Fit) -> Fit:
        start_rate, end_rate = (round(rate / 10, 9) for rate in fit.learning_rate)
        steps, epochs = math.ceil(fit.steps / 5), math.ceil(fit.epochs / 5)
        return dataclasses.replace(fit, learning_rate=(start_rate, end_rate), steps=steps, epochs=epochs)

    stages = [scale_stage(stage) if isinstance(stage, Fit) else stage for stage in recipe.stages]
    return dataclasses.replace(recipe, stages=stages)


def apply_overrides(recipe: Recipe, overrides: Overrides) -> Recipe:
    """Applies overrides to a recipe. The operation is idempotent.

    Args:
        recipe: The recipe to change.
        overrides: The changes. Fields that are None are ignored.

    Returns:
        The changed recipe, or `recipe` itself if it has no `Fit` stage.
    """
    stages = list(recipe.stages)
    fits = [stage for stage in stages if isinstance(stage, Fit)]
    if not fits:
        return recipe
    peak_rate = max(rate for fit in fits for rate in fit.learning_rate)
    if overrides.rounds is not None:
        fit = dataclasses.replace(fits[-1], epochs=3, learning_rate=(peak_rate, peak_rate), negatives={"listed": 1.0})
        stages = stages[: stages.index(fits[0])] + fit.split_rounds(overrides.rounds)
    stages = _set_stage_enabled(stages, DensityFilter(), overrides.density_filter)
    stages = _set_stage_enabled(stages, ConfidentLearning(), overrides.confident_learning)
    stages = _set_stage_enabled(stages, Rescore(), overrides.hard_negatives)
    if overrides.detector is not None:
        proposals = [stage for stage in stages if isinstance(stage, Propose) and stage.detector]
        new_proposal = dataclasses.replace(proposals[0] if proposals else Propose(), detector=str(overrides.detector))
        stages = [stage for stage in stages if stage not in proposals]
        if overrides.detector != "none":
            stages.insert(0, new_proposal)

    def override_stage(fit: Fit) -> Fit:
        start_rate, end_rate = (rate * (overrides.learning_rate or peak_rate) / peak_rate for rate in fit.learning_rate)
        return dataclasses.replace(
            fit,
            learning_rate=(start_rate, end_rate) if overrides.learning_rate else fit.learning_rate,
            batch_size=overrides.batch_size or fit.batch_size,
            mixup=fit.mixup if overrides.mixup is None else overrides.mixup,
            negatives={"hard": 1.0, **fit.negatives} if overrides.hard_negatives else fit.negatives,
        )

    return dataclasses.replace(
        recipe,
        stages=[override_stage(stage) if isinstance(stage, Fit) else stage for stage in stages],
        optimizer=overrides.optimizer or recipe.optimizer,
        model_args={**recipe.model_args, **(overrides.model_args or {})},
    )


def serialize_request(options: Options) -> dict[str, Any]:
    """Serializes the options that select and override a recipe.

    Args:
        options: The options of a run.

    Returns:
        The `request` entry of the checkpoint settings.
    """
    request = options.get_non_default_values(Overrides.__dataclass_fields__)
    request["recipe"] = isinstance(options.recipe, str) and options.recipe
    if options.detector:
        request["detector"] = _get_basename(options.detector)
    return _to_json_types(request)


def restore_recipe(recipe: Recipe, settings: Mapping[str, Any], options: Options) -> Recipe:
    """Restores the recipe that a run started with, because a later release may redefine a named recipe.

    Args:
        recipe: The recipe that `options` select in this release.
        settings: The checkpoint settings.
        options: The options of the resuming call.

    Returns:
        The stored recipe if `options` match the stored request, and otherwise `recipe`.
    """
    stored_recipe = deserialize_recipe(settings["recipe"], settings["model_args"])
    if "request" in settings:
        is_same_request = settings["request"] == serialize_request(options)
    else:
        # Format 1 has no request. An architecture's recipes differ in their optimizer, and a conflicting override
        # changes the result, which `Checkpoints` then rejects.
        is_same_request = stored_recipe.optimizer == recipe.optimizer
    if not is_same_request:
        return recipe
    return dataclasses.replace(apply_overrides(stored_recipe, options), loss=recipe.loss, augment=recipe.augment)


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """Serializes a recipe for model cards and checkpoints.

    Args:
        recipe: The recipe. Its `model_args` are not serialized.

    Returns:
        A JSON-compatible dict. Each stage has only the fields that differ from the previous stage of its class.
        Directories and functions are reduced to their names.
    """
    stages, fields_by_class = [], dict[str, dict]()
    for stage in [*recipe.stages, *filter(None, [recipe.trees])]:
        class_name, fields = type(stage).__name__, _to_json_types(dataclasses.asdict(stage))
        if fields.get("detector"):
            fields["detector"] = _get_basename(fields["detector"])
        previous_fields = fields_by_class.get(class_name, {})
        changed_fields = {name: value for name, value in fields.items() if previous_fields.get(name, ...) != value}
        stages.append({"stage": class_name} | changed_fields)
        fields_by_class[class_name] = fields
    function_names = {
        name: getattr(function, "__name__", type(function).__name__)
        for name, function in [("loss", recipe.loss), ("augment", recipe.augment)]
        if function is not None
    }
    return {name: getattr(recipe, name) for name in _RECIPE_FIELDS} | function_names | {"stages": stages}


def deserialize_recipe(serialized: Mapping[str, Any], model_args: Mapping[str, Any]) -> Recipe:
    """Inverts `serialize_recipe`.

    Args:
        serialized: The stored recipe. A missing field gets its default.
        model_args: The arguments of the model builder.

    Returns:
        The recipe, without its `loss` and `augment` functions.
    """
    stages, fields_by_class = list[Any](), dict[str, dict]()
    for changed_fields in serialized["stages"]:
        class_name = changed_fields["stage"]
        fields_by_class[class_name] = stored_fields = fields_by_class.get(class_name, {}) | changed_fields
        fields: dict = {
            name: tuple(value) if isinstance(value, list) else value for name, value in stored_fields.items()
        }
        if "augmentation" in fields:
            fields["augmentation"] = Augmentation(**fields["augmentation"])
        stages.append(_STAGE_CLASSES[fields.pop("stage")](**fields))
    trees = stages.pop() if stages and isinstance(stages[-1], Trees) else None
    recipe_fields = {name: serialized[name] for name in _RECIPE_FIELDS if name in serialized}
    return Recipe(stages, model_args=model_args, trees=trees, **recipe_fields)


def normalize_serialized_recipe(serialized: Mapping[str, Any]) -> dict[str, Any]:
    """Makes a recipe that an earlier release stored comparable with the output of `serialize_recipe`.

    Args:
        serialized: The stored recipe.

    Returns:
        The same recipe as this release serializes it, with unknown keys preserved.
    """
    return dict(serialized) | serialize_recipe(deserialize_recipe(serialized, {}))


def _to_json_types(value: Any) -> Any:
    """Converts `value` to JSON types, rounding floats to 12 digits to remove the error of learning-rate scaling."""
    return json.loads(json.dumps(value, default=str), parse_float=lambda text: float(f"{float(text):.12g}"))


def _get_basename(model: object) -> str:
    return Path(os.path.abspath(str(model))).name  # noqa: PTH100


def _set_stage_enabled(stages: list[Stage], stage: Stage, enabled: bool | None) -> list[Stage]:
    """Inserts `stage` if its class is absent, or removes all stages of its class. None changes nothing."""
    other_stages = [other for other in stages if type(other) is not type(stage)]
    if not enabled or len(other_stages) < len(stages):
        return other_stages if enabled is False else stages
    fit_indices = [index for index, other in enumerate(stages) if isinstance(other, Fit)]
    if isinstance(stage, DensityFilter):
        return [*stages[: fit_indices[0]], stage, *stages[fit_indices[0] :]]
    # The other stages use the network's scores, so a `Fit` must precede and follow them. A single one is repeated.
    index = fit_indices[len(fit_indices) // 2]
    return [*stages[: index + (len(fit_indices) == 1)], stage, *stages[index:]]
