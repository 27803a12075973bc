"""Model cards: a model's architecture, training data and validation metrics. docs/formats.md describes card.json."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any, Self

from keras_nodules.errors import InputError
from keras_nodules.storage import check_format_version, hash_text
from keras_nodules.zoo.recipes import PATCH_SIZE

FORMAT_VERSION = 2
MAX_FALSE_POSITIVES_PER_SCAN = 8  # A card stores the scores of this many false positives per validation scan.
type Metadata = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The geometry of a detector's output map, and the constraints on tiling a scan for it. Lengths are in voxels.

    Attributes:
        cell: Side of a map cell.
        stride: A tile's origin, and a volume's sides minus their margins, must be multiples of it.
        halo: Maximum distance from which a voxel affects a detection. A multiple of `stride`.
        margin: Border that the map omits at each face.
        anchors: Anchor sizes, if a cell has several.
    """

    cell: int
    stride: int
    halo: int
    margin: int = 0
    anchors: tuple[float, ...] = ()

    @property
    def supports_refinement(self) -> bool:
        """Whether a patch yields the same central cell as a whole scan, which requires a network without padding."""
        return not self.anchors and self.cell % 2 == 0 and 0 < self.margin < (PATCH_SIZE - self.cell) // 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Card:
    """A model card. The field names are the keys of card.json.

    Attributes:
        format_version: The version of the card.json format.
        architecture: The builder's registered name.
        about: A one-line description.
        task: The task that the model was trained for.
        tasks: The tasks that it supports at inference.
        input: The shape, axes, spacing and unit of its input, and the names of any `clinical` features.
        tiling: A detector's map geometry.
        model_args: Keyword arguments for the builder.
        parameters: The parameter count.
        stores_layers: Whether the weights file includes the network's configuration, as for a custom network.
        sha256: SHA-256 of the weights or trees file. A fusion has neither.
        members: For a fusion or boosted trees, the SHA-256 of each member, by name.
        recipe: The optimizer, seed, step count and stages of training.
        init: The initial weights of fine-tuning.
        teacher: The name and SHA-256 of the distillation teacher.
        training_data: Subsets, counts and hash of the training data.
        validation_data: The same for the validation data.
        labels: What the labels of a malignancy model mean, as a noun phrase.
        credit: The data's source and licence.
        use: The intended use.
        keras_nodules: The package version that wrote the card.
        threshold: The default score threshold.
        figures: The validation metrics.
        figures_before: The metrics of `init` on the same validation data.
        cascade: Metrics and threshold of a detector and a reducer together, with the paired model's hash.
        seen: The `hash_series_uid` of each training series.
        has_unknown_training_data: Whether the weights may also have trained on series that `seen` does not list.
    """

    format_version: int = FORMAT_VERSION
    architecture: str
    about: str = ""
    task: str
    tasks: list[str]
    input: Metadata = dataclasses.field(default_factory=dict)
    tiling: Tiling | None = None
    model_args: Metadata = dataclasses.field(default_factory=dict)
    parameters: int = 0
    stores_layers: bool | None = None
    sha256: str | None = None
    members: Mapping[str, str] | None = None
    recipe: Metadata | None = None
    init: Metadata | None = None
    teacher: Metadata | None = None
    training_data: Metadata | None = None
    validation_data: Metadata | None = None
    labels: str | None = None
    credit: str = ""
    use: str = "Research only. Not a medical device."
    keras_nodules: str | None = None
    threshold: float = 0.5
    figures: Metadata = dataclasses.field(default_factory=dict)
    figures_before: Metadata | None = None
    cascade: Metadata | None = None
    seen: list[str] = dataclasses.field(default_factory=list, repr=False)
    has_unknown_training_data: bool | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of card.json: a copy of the fields that are not None."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, content: bytes, path: object) -> Self:
        """Parses card.json of this or an earlier format version. Unknown keys are ignored.

        Args:
            content: The file's content.
            path: The file's path, for error messages.

        Returns:
            The card.

        Raises:
            InputError: If `content` is not a model card, or has a newer format version.
        """
        try:
            fields = json.loads(content)
            check_format_version(path, fields["format_version"], FORMAT_VERSION)
            if fields["format_version"] == 1:
                fields = _migrate_version_1(fields)
            if tiling := fields.get("tiling"):
                fields["tiling"] = Tiling(**tiling | {"anchors": tuple(tiling.get("anchors", ()))})
            return cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise InputError(path, f"not a valid model card ({error})") from error

    @property
    def weights_hash(self) -> str:
        """A SHA-256 that covers all of the model's weights, including those of its members."""
        if not self.members:
            return self.sha256 or ""
        return hash_text("".join([*self.members.values(), self.sha256 or ""]))

    @property
    def is_builtin(self) -> bool:
        """Whether this package trained the model, on a network from a built-in builder."""
        return bool(self.recipe) and not self.stores_layers

    @property
    def clinical_feature_names(self) -> list[str]:
        """The names of the clinical features that the model takes in addition to its patch."""
        return self.input.get("clinical", [])

    def format_metrics(self) -> str:
        """Returns the main validation metrics as one line of text."""
        parts = _format_main_metrics(self.figures)
        if "cpm" in (cascade := self.cascade or {}):
            pairing = f"behind {cascade['detector']}" if "detector" in cascade else f"with {cascade['reducer']}"
            detector_cpm = (
                f", which alone has {cascade['cpm_of_detector']:.3f}," if "cpm_of_detector" in cascade else ""
            )
            parts.append(_format_estimated_cpm(cascade, f" {pairing}{detector_cpm}"))
        return "; ".join(parts) or "no validation metrics"


def hash_series_uid(series_uid: str) -> str:
    """Returns the first 16 hex digits of the SHA-256 of `series_uid`, as `Card.seen` stores it."""
    return hash_text(series_uid)[:16]


def has_seen(card: Card, series_uid: str) -> bool | None:
    """Checks whether a series was part of a model's training data.

    Args:
        card: The model's card.
        series_uid: The series instance UID.

    Returns:
        Whether the model, its initial weights, its teacher or any member trained on the series or on a crop of it.
        None if that is unknown, as for a `.keras` file.
    """
    return has_any_seen([card], [series_uid])


def has_any_seen(cards: Collection[Card], series_uids: Collection[str]) -> bool | None:
    """Returns whether any model of `cards` trained on any of `series_uids`, or None if that is unknown."""
    if any(hash_series_uid(series_uid) in card.seen for card in cards for series_uid in series_uids):
        return True
    return None if any(card.has_unknown_training_data for card in cards) else False


def _format_main_metrics(metrics: Metadata) -> list[str]:
    parts = []
    if "auc" in metrics:
        parts.append("AUC {:.3f} ({:.3f}-{:.3f})".format(metrics["auc"], *metrics["intervals"]["auc"]))
    if "malignancy" in metrics:
        parts += [f"malignancy {part}" for part in _format_main_metrics(metrics["malignancy"])]
    if "diameter_error_mm" in metrics:
        parts.append("median diameter error {median:.2f} mm".format_map(metrics["diameter_error_mm"]))
    if "dice" in metrics:
        parts.append("Dice {lesion:.2f} on synthetic lesions, {lung:.2f} on lungs".format_map(metrics["dice"]))
    if "cpm" in metrics:
        parts.append(_format_estimated_cpm(metrics))
    return parts


def _format_estimated_cpm(metrics: Metadata, qualifier: str = "") -> str:
    (low, high), scan_count = metrics["interval"], metrics["scans"]
    sample = f"{metrics['nodules']} nodules and {scan_count} scan{'s' * (scan_count != 1)}"
    return f"estimated CPM {metrics['cpm']:.3f} ({low:.2f}-{high:.2f}){qualifier} from {sample}"


def _migrate_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Adds `task` and `tiling`, which version 1 derived from its fixed list of architectures."""
    tilings = {
        "nodule_net": {"cell": 4, "stride": 4, "halo": 36, "margin": 18},
        "cmixnet_detector": {"cell": 4, "stride": 16, "halo": 96, "anchors": (5, 10, 20)},
        "mrpn": {"cell": 4, "stride": 16, "halo": 144, "anchors": (3, 5, 7, 10, 15, 23, 35)},
    }
    task, *other_tasks = fields["tasks"]
    new_fields = {"task": "levels" if other_tasks else task, "tiling": tilings.get(fields["architecture"])}
    return fields | new_fields | {"format_version": FORMAT_VERSION}
