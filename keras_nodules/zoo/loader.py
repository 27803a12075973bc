"""Resolves any reference to a model to its card or its network."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_nodules.errors import UsageError
from keras_nodules.storage import PathLike, hash_file, resolve_path
from keras_nodules.zoo import introspection, model_directory, registry, serialization
from keras_nodules.zoo.cards import Card

if TYPE_CHECKING:
    import keras

type Model = PathLike | keras.Model
"""A zoo name, a training run's directory, a `.keras` file, or a network in memory."""

# The stored or derived card of each network, and the hash of the weights that it describes.
_network_cards = weakref.WeakKeyDictionary[Any, tuple[Card, str]]()
_FIELDS_KEPT_AFTER_TRAINING = ("architecture", "task", "tasks", "input", "credit", "seen")


def is_keras_model(model: object) -> bool:
    """Returns whether `model` is a `keras.Model`, without importing Keras."""
    return any(cls.__name__ == "Model" and cls.__module__.startswith("keras.") for cls in type(model).__mro__)


def is_keras_file(model: object) -> bool:
    """Checks whether a reference to a model is the path of a `.keras` file.

    Args:
        model: A name or a path.

    Returns:
        Whether it has that suffix and the file exists.

    Raises:
        UsageError: If `model` is neither a string nor a path.
    """
    if not isinstance(model, str) and not hasattr(model, "is_file"):
        raise UsageError(f"the model must be a name, a path or a keras.Model; received {type(model).__name__}")
    return str(model).lower().endswith(".keras") and resolve_path(str(model)).is_file()


def card(model: Model, *, task: str | None = None) -> Card:
    """Returns a model's card: its architecture, training data and validation metrics.

    A `.keras` file or a network in memory has no stored card, so its card is derived from its layers. A network from
    `load` keeps its stored card while its weights are unchanged, and its list of training series after that. A
    derived card has the threshold 0.5, and `has_seen` is None for a series that it does not list.

    Args:
        model: A zoo name, a training run's directory, a `.keras` file or a `keras.Model`.
        task: If given, a task that the model must support.

    Returns:
        The card.

    Raises:
        UsageError: If `model` is unknown, or does not support `task`.
        InputError: If its files are invalid.

    Example:
        >>> zoo.card("mp_acnn2").figures["auc"]
    """
    if is_keras_model(model):
        model_card = _derive_network_card(model)
    elif is_keras_file(model):
        model_card = _derive_file_card(str(model), hash_file(resolve_path(model)))
    else:
        model_card = model_directory.read_card(model_directory.get_model_directory(model))
    if task and task not in model_card.tasks:
        examples = ", ".join(model_directory.names(task))
        received = model_card.architecture if is_keras_model(model) else model
        raise UsageError(f"the model must be for {task}, such as {examples}; received '{received}'")
    return model_card


def load(model: Model, *, include_top: bool = True, custom_objects: Mapping[str, Any] | None = None) -> keras.Model:
    """Loads a trained network. A directory's SHA-256 is verified, and no module that a file names is imported.

    Args:
        model: A zoo name, a training run's directory, a `.keras` file or a `keras.Model`.
        include_top: If False, only the backbone is returned.
        custom_objects: Custom layers by name. Not needed if their module is imported.

    Returns:
        A trainable `keras.Model`. Its `predict`, `fit` and `evaluate` reject arrays of another shape or unit.

    Raises:
        UsageError: If `model` is unknown, or `include_top` is False and it declares no features.
        InputError: If its files are invalid, or need a custom object that is not available.

    Example:
        >>> backbone = zoo.load("mp_acnn2", include_top=False)
    """
    from keras_nodules import backend  # noqa: F401, I001 - must be imported before Keras.
    import keras

    from keras_nodules.zoo.input_checks import add_input_checks

    with keras.saving.custom_object_scope(dict(custom_objects)) if custom_objects else contextlib.nullcontext():
        if is_keras_model(model) or is_keras_file(model):
            network = model if is_keras_model(model) else serialization.load_keras_file(resolve_path(model))
            network = introspection.ensure_functional(network)
            network = network if include_top else introspection.get_backbone(network)
            return network if is_keras_model(model) else add_input_checks(network)
        directory = model_directory.get_model_directory(model)
        model_card = model_directory.read_card(directory)
        network = model_directory.restore_network(model_card, directory, include_top=include_top)
    for variable in network.weights:  # Tagged individually, because a user can reuse them in any other model.
        variable.source_card = model_card
    if include_top:
        _network_cards[network] = model_card, introspection.hash_weights(network)
    return add_input_checks(network)


def get_training_series_hashes(network: keras.Model) -> list[str]:
    """Returns the sorted union of `Card.seen` over the directories that weights of `network` were loaded from."""
    cards = {id(card): card for variable in network.weights if (card := getattr(variable, "source_card", None))}
    return sorted(set().union(*(card.seen for card in cards.values())))


def _derive_network_card(model: keras.Model) -> Card:
    network = introspection.ensure_functional(model)
    stored_card, stored_hash = _network_cards.get(model, (None, ""))
    sha256 = introspection.hash_weights(network)
    if stored_card and sha256 == stored_hash:
        return stored_card
    if stored_card:
        fields = {name: getattr(stored_card, name) for name in _FIELDS_KEPT_AFTER_TRAINING}
        return introspection.add_network_metadata(
            network, Card(**fields, sha256=sha256, has_unknown_training_data=True)
        )
    name, tasks = registry.sanitize_name(network.name), introspection.get_supported_tasks(network)
    # A zoo network that plain Keras saved keeps its architecture's name, which identifies its training task.
    shipped_card = card(name) if name in model_directory.names() else None
    task = shipped_card.task if shipped_card and shipped_card.task in tasks else tasks[0]
    tasks = sorted(tasks, key=lambda supported_task: supported_task != task)
    seen = get_training_series_hashes(network)
    new_card = Card(architecture=name, task=task, tasks=tasks, sha256=sha256, seen=seen, has_unknown_training_data=True)
    _network_cards[model] = introspection.add_network_metadata(network, new_card), sha256
    return _network_cards[model][0]


@functools.lru_cache(maxsize=8)
def _derive_file_card(path: str, sha256: str) -> Card:
    name = registry.sanitize_name(Path(path).stem)
    return dataclasses.replace(_derive_network_card(load(path)), architecture=name, sha256=sha256)
