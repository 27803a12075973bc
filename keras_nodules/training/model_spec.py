"""Resolves the `model` and `init` arguments of `train` to an architecture and its initial weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_nodules import tasks, zoo
from keras_nodules.errors import UsageError
from keras_nodules.training import config
from keras_nodules.training.config import Options
from keras_nodules.zoo import loader, registry, serialization
from keras_nodules.zoo.recipes import Recipe

type Trainable = str | registry.Builder | zoo.Model | None


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """The model that a run trains.

    Attributes:
        architecture: Builds the network.
        initial_model: The model that provides the initial weights, or None to train from scratch.
        initial_card: The card of `initial_model`.
    """

    architecture: zoo.Architecture
    initial_model: zoo.Model | None = None
    initial_card: zoo.Card | None = None

    @property
    def task(self) -> tasks.Task:
        """The task that the architecture is trained for."""
        return tasks.get_task(self.architecture.task)

    def get_training_series_hashes(self, model_args: Mapping[str, Any]) -> frozenset[str]:
        """Finds the series that the initial weights were trained on, including those of a backbone from the zoo.

        Args:
            model_args: The arguments of the model builder.

        Returns:
            The hashes of their UIDs.
        """
        if self.initial_card:
            return frozenset(self.initial_card.seen)
        if self.architecture.is_builtin or self.architecture.members:
            return frozenset()
        network = self.architecture.build(**model_args)
        return frozenset(loader.get_training_series_hashes(network) if zoo.is_keras_model(network) else ())

    def get_recipe(self, options: Options) -> Recipe:
        """Looks up `options.recipe`.

        Args:
            options: The training options.

        Returns:
            The recipe without overrides. With `options.init`, a named recipe is scaled for fine-tuning.

        Raises:
            UsageError: If the architecture has no recipe of that name.
        """
        if isinstance(recipe := options.recipe, str):
            recipes = {"short": self.task.recipe} | dict(self.architecture.recipes)
            if recipe not in recipes:
                raise UsageError(
                    f"recipe must be one of {', '.join(recipes)} for {self.architecture.name}; received {recipe!r}"
                )
            recipe = recipes[recipe] if options.init is None else config.scale_for_fine_tuning(recipes[recipe])
        return dataclasses.replace(recipe, model_args=self.initial_card.model_args) if self.initial_card else recipe


def resolve_model_spec(model: Trainable, options: Options) -> ModelSpec:
    """Determines the architecture and the initial weights of a run.

    Args:
        model: The `model` argument of `train`.
        options: The training options.

    Returns:
        The specification of the model.

    Raises:
        UsageError: If `model` conflicts with `init`, `model_args`, `freeze` or `task`.
    """
    has_weights = zoo.is_keras_model(model) or str(model).lower().endswith(".keras")
    if has_weights and options.init is not None:
        raise UsageError("model is a Keras model or .keras file, which has its own weights; omit init or model")
    initial_model = model if has_weights else options.init
    if initial_model is None:
        if model is None:
            raise UsageError("pass model to train from scratch, or init to fine-tune")
        if options.freeze:
            raise UsageError("freeze needs init, the trained model whose backbone is frozen")
        spec = ModelSpec(zoo.get_architecture(model, options.task))  # type: ignore[arg-type]
    else:
        card = zoo.card(initial_model)
        if card.members and zoo.is_keras_model(initial_model):
            raise UsageError(
                f"{card.architecture} combines several networks, so init must be its zoo name or its directory;"
                " received a keras.Model"
            )
        _validate_initial_card(card, None if has_weights else model, options)
        spec = ModelSpec(_get_initial_architecture(initial_model, card, options), initial_model, card)
    if options.task not in (None, spec.task.name, *spec.task.supported_tasks):
        raise UsageError(f"task must be {spec.task.name} for {spec.architecture.name}; received {options.task!r}")
    return spec


def _validate_initial_card(card: zoo.Card, model: Any, options: Options) -> None:
    """Rejects initial weights that conflict with `model` or `model_args`."""
    if model is not None and (name := zoo.get_architecture(model, card.task).name) != card.architecture:
        raise UsageError(f"model must be omitted or {card.architecture}, the architecture of init; received {name}")
    if options.model_args:
        raise UsageError(
            f"model_args must be omitted when fine-tuning, because the weights of {card.architecture} determine the "
            f"architecture; received {dict(options.model_args)}"
        )


def _get_initial_architecture(initial_model: zoo.Model, card: zoo.Card, options: Options) -> zoo.Architecture:
    """Returns the built-in architecture, whose builder supports mixed precision, or else one that clones the model."""
    registered = zoo.get_architectures().get(card.architecture)
    if registered and registered.is_builtin and card.is_builtin and not zoo.is_keras_model(initial_model):
        return registered

    def clone_initial_model(**_: Any) -> Any:
        return serialization.clone_network(zoo.load(initial_model), float32=not options.mixed_precision)

    task = options.task or card.task
    recipes = registered.recipes if registered and registered.task == task and not registered.members else {}
    return zoo.Architecture(card.architecture, clone_initial_model, task, card.about, recipes)
