"""The Brock model (McWilliams et al. 2013, full, with spiculation): the risk that a nodule is a cancer."""

import dataclasses
from collections.abc import Mapping

from scipy import special

from keras_nodules.clinical.nodule import Nodule

BROCK_FEATURES = ("age", "sex", "family_history", "emphysema")
BROCK_EXPLANATION = (
    "The Brock risk is the probability that a nodule on a first screening CT proves to be lung cancer within two to "
    "four years. The model is validated; our measurements for it are provisional. "
    "The range spans what is unknown."
)
_COHORT_AGE_RANGE = (50, 75)
_TYPE_COEFFICIENTS = {"solid": 0.0, "part-solid": 0.377, "non-solid": -0.1276}
_BINARY_COEFFICIENTS = {
    "sex": 0.6011,
    "family history": 0.2961,
    "emphysema": 0.2953,
    "lobe": 0.6581,
    "spiculation": 0.7729,
}


@dataclasses.dataclass(frozen=True)
class Risk:
    """The range of a nodule's cancer probability over all values of the unknown inputs.

    Attributes:
        low: The minimum probability.
        high: The maximum probability.
        unknown: The names of the unknown inputs.
    """

    low: float
    high: float
    unknown: tuple[str, ...] = ()

    def __str__(self) -> str:
        low, high = (f"{100 * value:.{2 if value < 0.01 else 1}f}" for value in (self.low, self.high))
        return f"{high}%" if low == high else f"{low}-{high}%"


def brock(
    nodule: Nodule,
    clinical_features: Mapping[str, float],
    *,
    count: int = 1,
    upper_lobe: bool | None = None,
    spiculated: bool | None = None,
) -> Risk | None:
    """Computes the probability that a nodule is a cancer.

    Args:
        nodule: The nodule's measurements.
        clinical_features: Any of `BROCK_FEATURES`, encoded as in `Patient.reported`: `sex` is 1 for a woman.
        count: The number of nodules in the scan.
        upper_lobe: Whether the nodule is in an upper lobe, or None if unknown.
        spiculated: Whether the nodule is spiculated, or None if unknown.

    Returns:
        The range of probabilities, or None for a mass or a calcified nodule, which the model excludes.

    Example:
        >>> clinical_features = {"age": 65, "sex": 1, "family_history": 0, "emphysema": 1}
        >>> print(brock(Nodule(10), clinical_features, upper_lobe=True, spiculated=True))
        26.9%
    """
    type_terms = [_TYPE_COEFFICIENTS[name] for name in nodule.types if name in _TYPE_COEFFICIENTS]
    if not type_terms or not 0 < nodule.size_mm <= 30:
        return None
    ages = [clinical_features["age"]] if "age" in clinical_features else _COHORT_AGE_RANGE
    binary_inputs = {name.replace("_", " "): clinical_features.get(name) for name in BROCK_FEATURES[1:]}
    binary_inputs |= {"lobe": upper_lobe, "spiculation": spiculated}
    # For each input, its possible contributions to the logit.
    terms = {
        "age": [0.0287 * (age - 62) for age in ages],
        **{
            name: [0, _BINARY_COEFFICIENTS[name]] if value is None else [_BINARY_COEFFICIENTS[name] * value]
            for name, value in binary_inputs.items()
        },
        "type": type_terms,
        # Publications differ on whether the model's size is the mean diameter or the long axis.
        "size": [-5.3854 * ((mm / 10) ** -0.5 - 1.58113883) for mm in {nodule.size_mm, nodule.long_mm} if mm],
    }
    intercept = -6.7892 - 0.0824 * (count - 4)
    low, high = (float(special.expit(intercept + sum(map(bound, terms.values())))) for bound in (min, max))
    return Risk(low, high, tuple(name for name, values in terms.items() if len(values) > 1 and name != "size"))
