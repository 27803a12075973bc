"""The registry of architectures: the built-in ones, and any that a user's module registers."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keras_nodules.errors import UsageError
from keras_nodules.zoo.recipes import Recipe

if TYPE_CHECKING:
    import keras

type Builder = Callable[..., keras.Model]

_BUILTIN_PACKAGE = "keras_nodules.models"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network builder and its training recipes.

    Attributes:
        name: The registered name.
        builder: The function that returns an untrained network.
        task: The training task: a key of `tasks.TASKS`.
        about: A one-line description for the model card.
        recipes: Recipes by name. If none is named `short`, the task's default recipe is used for that name.
        members: For a fusion or boosted trees, the architectures whose trained networks the builder takes as `members`.
    """

    name: str
    builder: Builder
    task: str
    about: str = ""
    recipes: Mapping[str, Recipe] = dataclasses.field(default_factory=dict)
    members: tuple[str, ...] = ()

    @property
    def is_builtin(self) -> bool:
        """Whether the builder is part of this package, so that a run need not store the network's configuration."""
        return str(getattr(self.builder, "__module__", "")).startswith(f"{_BUILTIN_PACKAGE}.")

    def build(self, **options: Any) -> keras.Model:
        """Builds an untrained network.

        Args:
            **options: Keyword arguments for the builder.

        Returns:
            The network.

        Raises:
            UsageError: If `options` do not match the builder's signature.
        """
        signature = inspect.signature(self.builder)
        try:
            signature.bind(**options)
        except TypeError as error:
            expected = ", ".join(signature.parameters) or "no options"
            raise UsageError(
                f"the builder of {self.name} takes {expected}; received {', '.join(options) or 'none'}"
            ) from error
        return self.builder(**options)


_ARCHITECTURES: dict[str, Architecture] = {}


def register[B: Builder](
    *, task: str, name: str = "", about: str = "", members: Sequence[str] = (), **recipes: Recipe
) -> Callable[[B], B]:
    """Registers a builder, so that `zoo.build`, `train` and `crossvalidate` accept its name.

    Args:
        task: The training task, such as `candidates`.
        name: The architecture's name. Defaults to the builder's.
        about: A one-line description for the model card. Defaults to the first line of the builder's docstring.
        members: For a fusion or boosted trees, the architectures of the member networks.
        **recipes: Recipes, by the names that `--recipe` takes.

    Returns:
        A decorator that registers the builder and returns it unchanged.

    Raises:
        UsageError: From the decorator, if a custom builder takes the name of a built-in architecture.

    Example:
        >>> @zoo.register(task="candidates", short=Recipe([Fit(steps=500, learning_rate=(3e-3, 0))]))
        ... def my_net(width=1.0): ...
    """

    def add_architecture(builder: B) -> B:
        architecture = _create_architecture(builder, task, name, about)
        existing = None if architecture.is_builtin else get_architectures().get(architecture.name)
        if existing and existing.is_builtin:
            raise UsageError(f"name must differ from those of the built-in architectures; received {existing.name!r}")
        _ARCHITECTURES[architecture.name] = dataclasses.replace(architecture, recipes=recipes, members=tuple(members))
        return builder

    return add_architecture


def get_architectures() -> Mapping[str, Architecture]:
    """Returns all registered architectures by name. This imports Keras."""
    importlib.import_module(_BUILTIN_PACKAGE)
    return _ARCHITECTURES


def get_architecture(model: str | Builder, task: str | None = None) -> Architecture:
    """Resolves a name or a builder to an architecture.

    Args:
        model: A registered name, a builder, or `module:builder`.
        task: The training task. Required for an unregistered builder, and otherwise ignored.

    Returns:
        The registered architecture, or a new unregistered one.

    Raises:
        UsageError: If `model` is unknown or cannot be imported, or a required `task` is missing.
    """
    if isinstance(model, str) and ":" in model:
        try:
            model = pkgutil.resolve_name(model)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"model must be an importable module:builder ({error}); received {model!r}") from error
    for architecture in get_architectures().values():
        if model in (architecture.name, architecture.builder):
            return architecture
    if not callable(model):
        raise UsageError(f"model must be module:builder or one of {', '.join(_ARCHITECTURES)}; received {model!r}")
    if task is None:
        raise UsageError("task is required for an unregistered builder, for example candidates; received none")
    return _create_architecture(model, task)


def build(name: str, **options: Any) -> keras.Model:
    """Builds an untrained network.

    Args:
        name: A registered architecture's name.
        **options: Keyword arguments for its builder, such as `width` and `include_top`.

    Returns:
        The network.

    Raises:
        UsageError: If `name` is unknown, or `options` do not match the builder's signature.

    Example:
        >>> network = zoo.build("baseline_cnn", width=0.25)
    """
    return get_architecture(name).build(**options)


def sanitize_name(text: str) -> str:
    """Returns `text` as a name that is safe for a directory and in a TF Serving configuration."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_") or "model"


def _create_architecture(builder: Builder, task: str, name: str = "", about: str = "") -> Architecture:
    about = about or (inspect.getdoc(builder) or "").partition("\n")[0]
    return Architecture(sanitize_name(name or getattr(builder, "__name__", "")), builder, task, about)
