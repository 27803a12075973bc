"""Reads and writes model directories: the shipped ones, and those that training writes."""

from __future__ import annotations

import dataclasses
import importlib.resources
from pathlib import Path
from typing import TYPE_CHECKING

from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import AnyPath, PathLike, resolve_path, write_bytes, write_json
from keras_nodules.zoo import introspection, registry, serialization
from keras_nodules.zoo.cards import Card

if TYPE_CHECKING:
    import keras

CARD_FILENAME = "card.json"
WEIGHTS_FILENAME = "weights.npz"
BOOSTER_FILENAME = "booster.json"


def names(task: str | None = None) -> list[str]:
    """Lists the models that ship with trained weights.

    Args:
        task: If given, only models that support this task are listed.

    Returns:
        The zoo names, sorted.
    """
    root = _get_shipped_root()
    shipped_names = sorted(path.parent.name for path in root.glob(f"*/{CARD_FILENAME}"))
    return [name for name in shipped_names if task is None or task in read_card(root / name).tasks]


def get_model_directory(model: PathLike) -> AnyPath:
    """Resolves a zoo name or a training run to its directory.

    Args:
        model: A zoo name, a path or a URL. A name takes precedence: write `./mp_acnn2` for a directory of that name.

    Returns:
        The directory.

    Raises:
        UsageError: If `model` is neither a zoo name nor a directory.
    """
    if isinstance(model, str) and model in names():
        return _get_shipped_root() / model
    if not resolve_path(model).is_dir():
        expected = f"a training run's directory, a .keras file or one of {', '.join(names())}"
        raise UsageError(f"the model must be {expected}; received '{model}'")
    return resolve_path(model)


def get_member_directory(directory: AnyPath, name: str) -> AnyPath:
    """Returns the directory of a composite model's member: the subdirectory `name` or, if there is none, the zoo's."""
    return directory / name if (directory / name).is_dir() else get_model_directory(name)


def read_card(directory: AnyPath) -> Card:
    """Reads a model's card.

    Args:
        directory: The model directory.

    Returns:
        The card.

    Raises:
        InputError: If card.json is missing, invalid or of a newer format version.
    """
    if not (path := directory / CARD_FILENAME).exists():
        raise InputError(directory, f"no {CARD_FILENAME}; this is not a finished training run")
    return Card.from_json(path.read_bytes(), path)


def write_card(card: Card, output_directory: AnyPath) -> None:
    """Writes `card` as card.json in `output_directory`."""
    write_json(output_directory / CARD_FILENAME, card.to_dict())


def restore_network(card: Card, directory: AnyPath, *, include_top: bool = True) -> keras.Model:
    """Builds the network that a card describes, and loads its weights.

    Args:
        card: The model's card.
        directory: The directory with its weights, trees and members.
        include_top: If False, only the backbone is returned.

    Returns:
        The trained network.

    Raises:
        InputError: If a checksum differs from the card's, or the architecture or a custom layer is unknown.
    """
    from keras_nodules.zoo import weights  # Imports NumPy, which names and cards do not need.

    if card.members:
        options: dict = {"members": [_restore_member(directory, *member) for member in card.members.items()]}
        if card.sha256:
            booster = weights.read_verified_bytes(directory / BOOSTER_FILENAME, card.sha256).decode()
            options |= {"booster": booster, "clinical": card.clinical_feature_names}
        return _get_card_architecture(card, directory).build(**options, include_top=include_top)
    stored_weights = weights.read_weights(directory / WEIGHTS_FILENAME, card.sha256 or "")
    if stored_weights.network_config:
        network = serialization.deserialize_network(stored_weights.network_config, stored_weights.path)
    else:
        network = _get_card_architecture(card, directory).build(**card.model_args)
    stored_weights.assign_to(network)
    return network if include_top else introspection.get_backbone(network)


def save_weights(network: keras.Model, card: Card, output_directory: AnyPath, *, booster: str = "") -> Card:
    """Writes a model's weights or trees. Neither its members nor its card are written.

    Args:
        network: The trained network.
        card: Its card.
        output_directory: The model directory.
        booster: For boosted trees, XGBoost's JSON, which is written instead of weights.

    Returns:
        `card` with the `sha256` of the written file.

    Raises:
        InputError: If a variable is not finite.
    """
    from keras_nodules.zoo import weights

    sha256 = None
    if booster:
        sha256 = weights.write_and_hash(booster.encode(), output_directory / BOOSTER_FILENAME)
    elif not card.members:
        network_config = serialization.serialize_network(network) if card.stores_layers else ""
        sha256 = weights.write_weights(network, output_directory / WEIGHTS_FILENAME, network_config)
    return dataclasses.replace(card, sha256=sha256)


def copy_model(source_directory: AnyPath, output_directory: AnyPath) -> None:
    """Copies a model and the members in its directory, without checkpoints and logs.

    The card is written last, as the commit marker of the other files.

    Args:
        source_directory: The model directory to copy.
        output_directory: The destination.

    Raises:
        InputError: If `source_directory` has no valid card.
    """
    for member in read_card(source_directory).members or ():
        if (source_directory / member).is_dir():
            copy_model(source_directory / member, output_directory / member)
    for filename in (WEIGHTS_FILENAME, BOOSTER_FILENAME, CARD_FILENAME):
        if (source_directory / filename).exists():
            write_bytes(output_directory / filename, (source_directory / filename).read_bytes())


def _get_card_architecture(card: Card, directory: AnyPath) -> registry.Architecture:
    if card.architecture not in registry.get_architectures():
        cause = f"the architecture {card.architecture} needs a newer keras_nodules, or the module that registers it"
        raise InputError(directory, cause)
    return registry.get_architectures()[card.architecture]


def _restore_member(directory: AnyPath, name: str, sha256: str) -> keras.Model:
    member_directory = get_member_directory(directory, name)
    card = read_card(member_directory)
    if card.sha256 != sha256:
        raise InputError(directory, f"the weights of its member {name} have changed since training; train it again")
    return restore_network(card, member_directory)


def _get_shipped_root() -> Path:
    return Path(str(importlib.resources.files("keras_nodules.zoo_weights")))
