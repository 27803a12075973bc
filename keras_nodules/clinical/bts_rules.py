"""The British Thoracic Society's guideline of 2015, which uses volume, doubling time and the Brock risk."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from keras_nodules.clinical.brock_model import brock
from keras_nodules.clinical.nodule import (
    DAYS_PER_YEAR,
    EARLY_VISIT_DAYS,
    REPEATABILITY,
    Nodule,
    Recommendation,
    Visit,
    compute_doubling_days,
    select_most_urgent,
)

_MIN_VOLUME_MM3, _BROCK_VOLUME_MM3 = 80, 300
_MIN_SUBSOLID_MM, _SUBSOLID_GROWTH_MM = 5, 2
_HIGH_RISK = 0.1
_FAST_DOUBLING_DAYS, _SLOW_DOUBLING_DAYS = 400, 600
_THREE_MONTHS_DAYS, _TWELVE_MONTHS_DAYS = 91 - EARLY_VISIT_DAYS, DAYS_PER_YEAR - EARLY_VISIT_DAYS
# From the least to the most urgent.
_RECOMMENDATIONS = {
    "none": "Discharge: no follow-up.",
    "stable": "The volume is stable after a year: discharge.",
    "slow growth": "The volume doubling time is over 600 days: consider discharge, or continue CT surveillance.",
    "persistent subsolid": "CT at 1, 2 and 4 years from the first scan.",
    "twelve months": "CT at 12 months from the first scan.",
    "indeterminate growth": "The volume doubling time is 400-600 days: consider biopsy or further CT surveillance.",
    "three months": "CT at 3 months.",
    "subsolid at risk": "The Brock risk may reach 10%: if so, choose between CT surveillance, biopsy and resection; "
    "if not, CT at 1, 2 and 4 years from the first scan.",
    "unknown risk": "The Brock risk may reach 10%: if so, PET/CT; if not, CT at 3 months.",
    "high risk": "The Brock risk is 10% or more: PET/CT, then the Herder model.",
    "subsolid growth": "A subsolid nodule or its solid part has grown: consider resection or non-surgical treatment.",
    "fast growth": "The volume doubling time is 400 days or less: diagnostic work-up.",
}


def recommend_bts(
    nodule: Nodule,
    visits: Sequence[Visit] = (),
    clinical_features: Mapping[str, float] | None = None,
    *,
    upper_lobe: bool | None = None,
) -> Recommendation:
    """Selects the next step for one nodule.

    The Brock risk is that of a solitary nodule, so that a further nodule never makes the step less urgent.

    Args:
        nodule: The measurements on the current scan. Without `volume_mm3`, it is a sphere of `size_mm`.
        visits: The prior scans that show the nodule, oldest first.
        clinical_features: The values of `Patient.reported`, for the Brock risk.
        upper_lobe: Whether the nodule is in an upper lobe, or None if unknown.

    Returns:
        The most urgent recommendation over the nodule's possible types.

    Example:
        >>> recommend_bts(Nodule(6.2, volume_mm3=120)).text
        'CT at 3 months.'
    """
    keys = ["none"]
    for nodule_type in () if nodule.is_benign_calcification else nodule.types:
        is_solid = nodule_type in ("solid", "calcified")
        typed_nodule = dataclasses.replace(nodule, types=("solid" if is_solid else nodule_type,))
        risk = brock(typed_nodule, clinical_features or {}, upper_lobe=upper_lobe)
        # The model excludes nodules over 30 mm.
        is_high, may_be_high = (risk.low >= _HIGH_RISK, risk.high >= _HIGH_RISK) if risk else (True, True)
        if is_solid:
            risk_key = "high risk" if is_high else "unknown risk" if may_be_high else "three months"
            keys += _classify_solid(nodule, visits, risk_key)
        else:
            keys.append(_classify_subsolid(typed_nodule, visits, may_be_high))
    return select_most_urgent(_RECOMMENDATIONS, keys)


def _classify_solid(nodule: Nodule, visits: Sequence[Visit], risk_key: str) -> list[str]:
    """Returns keys of `_RECOMMENDATIONS`. `risk_key` is the key that the Brock risk gives a large nodule."""
    volume_mm3, observed_days = nodule.get_volume(), visits[0].days_ago if visits else 0
    doubling_days = min(
        (
            compute_doubling_days(visit.nodule.get_volume(), volume_mm3, visit.days_ago)
            for visit in visits
            if volume_mm3 >= REPEATABILITY * visit.nodule.get_volume()
        ),
        default=math.inf,
    )
    if volume_mm3 < _MIN_VOLUME_MM3:
        return ["three months"] * (doubling_days <= _FAST_DOUBLING_DAYS)
    if doubling_days <= _FAST_DOUBLING_DAYS:
        return ["fast growth"]
    if observed_days >= _TWELVE_MONTHS_DAYS:
        keys = ["stable" if doubling_days == math.inf else "slow growth"]
    else:
        keys = ["twelve months" if observed_days >= _THREE_MONTHS_DAYS else "three months"]
        if volume_mm3 >= _BROCK_VOLUME_MM3 and risk_key != "three months":
            keys.append(risk_key)
    return keys + ["indeterminate growth"] * (doubling_days <= _SLOW_DOUBLING_DAYS)


def _classify_subsolid(nodule: Nodule, visits: Sequence[Visit], may_be_high_risk: bool) -> str:
    """Returns a key of `_RECOMMENDATIONS`."""
    if nodule.size_mm < _MIN_SUBSOLID_MM:
        return "none"
    if any(
        max(nodule.compute_growth_mm(visit.nodule), nodule.compute_solid_growth_mm(visit.nodule)) >= _SUBSOLID_GROWTH_MM
        for visit in visits
    ):
        return "subsolid growth"
    if not visits or visits[0].days_ago < _THREE_MONTHS_DAYS:
        return "three months"
    return "subsolid at risk" if may_be_high_risk else "persistent subsolid"
