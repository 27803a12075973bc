"""Runs patch models at positions in a scan, and fuses their scores."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from keras_nodules import ct
from keras_nodules.errors import UsageError
from keras_nodules.zoo import PATCH_SIZE

Classifier = Callable[[np.ndarray], np.ndarray]
"""Maps (n, 48, 48, 48, 1) patches of HU to (n,) probabilities."""

type ModelRunner = Callable[..., dict[str, np.ndarray]]
"""Maps a model's inputs, passed by keyword, to its named outputs."""

_BATCH_SIZE = 32
# For the detector and the reducer. The detector's logits have a wider range, and would dominate at equal weights.
_FUSION_WEIGHTS = (0.3, 0.7)


@dataclasses.dataclass(frozen=True)
class PatchModel:
    """A patch predictor with named inputs and outputs. It is also a `Classifier`.

    Attributes:
        run: Takes `patch` and, if `clinical_feature_names` is not empty, `clinical`.
        clinical_feature_names: The columns of the `clinical` input.
        digest: The hash of the model's weights.
        runners_by_meter_digest: For each embedded measurement model, a variant of `run` that takes that model's
            outputs as further inputs instead of computing them.
    """

    run: ModelRunner
    clinical_feature_names: Sequence[str] = ()
    digest: str = ""
    runners_by_meter_digest: Mapping[str, ModelRunner] = dataclasses.field(default_factory=dict)

    def predict(
        self,
        patches: np.ndarray,
        clinical_features: Sequence[Mapping[str, float]] = (),
        outputs_by_digest: Mapping[str, Mapping[str, np.ndarray]] | None = None,
    ) -> dict[str, np.ndarray]:
        """Runs the model on a batch.

        Args:
            patches: HU, of shape (n, 48, 48, 48, 1).
            clinical_features: The patient's features for each patch. A missing feature is passed as NaN.
            outputs_by_digest: Other models' outputs for `patches`, by their `digest`, to be reused where possible.

        Returns:
            The model's outputs by name, each with n rows.

        Raises:
            UsageError: `patches` has another shape.
        """
        if tuple(patches.shape[1:]) != (expected_shape := (PATCH_SIZE, PATCH_SIZE, PATCH_SIZE, 1)):
            raise UsageError(
                f"each patch must have the shape {expected_shape}, as from ct.patches; received {patches.shape[1:]}"
            )
        inputs = {"patch": patches}
        if self.clinical_feature_names:
            rows = [
                [features.get(name, math.nan) for name in self.clinical_feature_names]
                for features in clinical_features or [{}] * len(patches)
            ]
            inputs["clinical"] = np.array(rows, np.float32)
        for digest, outputs in (outputs_by_digest or {}).items():
            if digest in self.runners_by_meter_digest:
                return self.runners_by_meter_digest[digest](**inputs, **outputs)
        return self.run(**inputs)

    def __call__(self, patches: np.ndarray) -> np.ndarray:
        return self.predict(patches)["probability"][:, 0]


def get_malignancy(outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """Selects the malignancy score among a model's outputs.

    Args:
        outputs: The outputs of a malignancy model.

    Returns:
        The `malignancy` output of a model that also classifies candidates, and otherwise `probability`.
    """
    return outputs.get("malignancy", outputs["probability"])


def average_logits(predictions: Sequence[ArrayLike], weights: tuple[float, ...] | None = None) -> np.ndarray:
    """Averages probabilities in logit space.

    Args:
        predictions: Arrays of probabilities, all of one shape.
        weights: A weight for each array. Defaults to equal weights.

    Returns:
        The sigmoid of the weighted mean logit.
    """
    logits = special.logit(np.clip(np.asarray(predictions, float), 1e-7, 1 - 1e-7))
    return special.expit(np.average(logits, 0, weights))


def fuse_scores(detector_scores: ArrayLike, reducer_scores: ArrayLike) -> np.ndarray:
    """Combines the scores of the two stages.

    Args:
        detector_scores: The detector's scores.
        reducer_scores: The false-positive reduction model's scores for the same candidates.

    Returns:
        The cascade's uncalibrated scores.
    """
    return average_logits([detector_scores, reducer_scores], _FUSION_WEIGHTS)


def score(classifier: Classifier, scan: ct.Scan, positions_mm: ArrayLike) -> np.ndarray:
    """Classifies the patch at each position.

    Args:
        classifier: A `PatchModel`, or any function from patches to probabilities.
        scan: The scan, at 1 mm.
        positions_mm: LPS positions, of shape (n, 3).

    Returns:
        The (n,) probabilities.

    Raises:
        InputError: A position is outside the scan.
        UsageError: `classifier` returns a value that is not a probability.

    Example:
        >>> probabilities = cad.score(cad.view("mp_acnn2"), scan, [(56, 86, -116)])
    """
    scores = np.concatenate([np.empty(0), *map(classifier, iter_patch_batches(scan, positions_mm))])
    if (is_invalid := ~((scores >= 0) & (scores <= 1))).any():
        raise UsageError(f"the classifier must output probabilities from 0 to 1; received {scores[is_invalid][0]:.3g}")
    return scores


def iter_patch_batches(scan: ct.Scan, positions_mm: ArrayLike) -> Iterator[np.ndarray]:
    """Extracts patches lazily, so that memory does not grow with the number of positions.

    Args:
        scan: The scan, at 1 mm.
        positions_mm: LPS positions, of shape (n, 3).

    Returns:
        An iterator over batches of up to 32 patches.
    """
    scan.require_millimetres()
    positions = np.reshape(positions_mm, (-1, 3))
    return (ct.patches(scan, positions[start : start + _BATCH_SIZE]) for start in range(0, len(positions), _BATCH_SIZE))
