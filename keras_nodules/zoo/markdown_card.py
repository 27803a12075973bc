"""Renders a model card as Markdown, with the front matter that the Hugging Face Hub reads."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from keras_nodules import storage
from keras_nodules.zoo.cards import Card

FILENAME = "README.md"
_FRONT_MATTER = "---\nlibrary_name: keras-nodules\ntags: [keras, medical-imaging, ct, lung-nodules]\n---"
_DATA_COLUMNS = ("subsets", "patients", "scans", "crops", "nodules")
_USAGE = """\
```python
from keras_nodules import zoo

model = zoo.load("path/to/this/directory")  # or hf://USER/REPOSITORY
```"""


def format_markdown(card: Card) -> str:
    """Renders a model card for readers. It contains no scan or patient id, and no path.

    Args:
        card: The model's card.

    Returns:
        A Markdown document.

    Example:
        >>> print(zoo.format_markdown(zoo.card("mp_acnn2")))
    """
    recipe, shape = card.recipe or {}, ", ".join(str(size or "any") for size in card.input.get("shape", ()))
    properties = {
        "tasks": ", ".join(card.tasks),
        "input": f"({shape}) in {card.input.get('unit')} at {card.input.get('mm')} mm; axes {card.input.get('axes')}",
        "clinical features": ", ".join(card.clinical_feature_names),
        "malignancy labels": card.labels,
        "parameters": f"{card.parameters:,}",
        "members": ", ".join(card.members or ()),
        "training": ", ".join(f"{name} {recipe[name]}" for name in ("optimizer", "steps", "seed") if name in recipe),
        "initial weights (SHA-256)": (card.init or {}).get("sha256"),
        "teacher": (card.teacher or {}).get("name"),
        "SHA-256": card.weights_hash,
        "keras-nodules": card.keras_nodules,
    }
    data_sets = {"training": card.training_data, "validation": card.validation_data}
    data_rows = [[name, *map(summary.get, _DATA_COLUMNS)] for name, summary in data_sets.items() if summary]
    sections = [
        _FRONT_MATTER,
        f"# {_escape(card.architecture)}",
        _escape(card.about),
        f"**{_escape(card.use)}**",
        _USAGE,
        _format_table(["property", "value"], [(name, value) for name, value in properties.items() if value]),
        "## Data",
        _format_table(["", *_DATA_COLUMNS], data_rows),
        _escape(card.credit),
        _escape((card.init or {}).get("credit", "")),
        "The initial weights trained on further, unknown scans." * bool(card.has_unknown_training_data),
        "## Validation",
        f"{_escape(card.format_metrics())}. Intervals are 95%, and `card.json` has all metrics.",
        _format_comparison(card.figures_before or {}, card.figures),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def write_markdown_card(card: Card, output_directory: storage.AnyPath) -> None:
    """Writes README.md in `output_directory`, unless a user has written or edited that file."""
    manifest = storage.OutputManifest(output_directory, "model_card")
    if not manifest.list_untracked([FILENAME]):
        with manifest.record_files([FILENAME]):
            storage.write_bytes(output_directory / FILENAME, format_markdown(card).encode())


def _format_comparison(initial_metrics: Mapping[str, Any], metrics: Mapping[str, Any]) -> str:
    names = [name for name in ("cpm", "auc") if name in initial_metrics and name in metrics]
    rows = [(name.upper(), f"{initial_metrics[name]:.3f}", f"{metrics[name]:.3f}") for name in names]
    return _format_table(["metric", "before fine-tuning", "after"], rows)


def _format_table(header: list[str], rows: list[Any]) -> str:
    def format_row(cells: Iterable[object]) -> str:
        return f"| {' | '.join(_escape(str(cell)) for cell in cells)} |"

    return "\n".join([format_row(header), "| --- " * len(header) + "|", *map(format_row, rows)]) if rows else ""


def _escape(text: str) -> str:
    """Keeps `text` on one line, and prevents it from becoming HTML, a link or a table cell boundary."""
    return re.sub(r"([\\`*<>\[\]|#])", r"\\\1", " ".join(text.split()))
