"""The options of inference on a cohort."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from keras_nodules import cad, zoo
from keras_nodules.cad import recommendations
from keras_nodules.cohort.identifiers import validate_identifier_columns
from keras_nodules.store.results import get_settings
from keras_nodules.zoo import runtime

if TYPE_CHECKING:
    from keras_nodules.serving import Server


@dataclasses.dataclass(frozen=True)
class Options:
    """The models, the operating point and the other options that determine a result.

    Attributes:
        detector: The detection model: a zoo name, a training run's directory or a `.keras` file.
        reducer: The false-positive reduction model, or None.
        malignancy: The malignancy model, or None.
        meter: The measurement model, or None.
        threshold: The minimum probability of a finding. By default, the one in the model card.
        false_alarms: Instead of `threshold`: the number of false positives per validation scan.
        lung_mask: Whether to restrict detection to the lungs.
        guideline: The key of `clinical.GUIDELINES` that gives each scan's next step.
        identifiers: Whether the outputs identify each scan's patient and study.
        server: Runs the networks instead of this process.
        identifier_columns: The manifest columns that `identifiers` adds besides `patient`, `accession` and `date`.
        segmenter: The model for large lesions and opacities.
    """

    detector: zoo.Model = zoo.DEFAULT_DETECTOR
    reducer: zoo.Model | None = zoo.DEFAULT_REDUCER
    malignancy: zoo.Model | None = zoo.DEFAULT_MALIGNANCY_MODEL
    meter: zoo.Model | None = zoo.DEFAULT_MEASUREMENT_MODEL
    threshold: float | None = None
    false_alarms: float | None = None
    lung_mask: bool = True
    guideline: str = "lung-rads"
    identifiers: bool = False
    server: Server | None = None
    identifier_columns: tuple[str, ...] = ()
    segmenter: zoo.Model = zoo.DEFAULT_SEGMENTER

    def __post_init__(self) -> None:
        validate_identifier_columns(self.identifier_columns, self.identifiers)

    @functools.cached_property
    def cascade_config(self) -> cad.Cascade:
        """The cascade's cards and threshold without its networks, so that invalid options are rejected quickly."""
        recommendations.validate_guideline(self.guideline)
        return cad.load(**self._cascade_arguments, predictor_factory=lambda _: None)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The values that the results in one directory must share, unless the user overwrites them."""
        cards = self.cascade_config.cards.items()
        models = {role: {"name": card.architecture, "sha256": card.weights_hash} for role, card in cards}
        findings = cad.Findings("", (), self.cascade_config.threshold, models=models, guideline=self.guideline)
        return get_settings(findings) | {"lung_mask": self.lung_mask}

    def load_cascade(self) -> cad.Cascade:
        """Returns the cascade. The first call loads its networks."""
        return self._cascade

    @functools.cached_property
    def _cascade(self) -> cad.Cascade:
        runtime.start_tensorflow()
        return (self.server or cad).load(**self._cascade_arguments)

    @property
    def _cascade_arguments(self) -> dict[str, Any]:
        names = ("detector", "reducer", "malignancy", "meter", "segmenter", "threshold", "false_alarms")
        return {name: getattr(self, name) for name in names}
