"""The Fleischner Society's guideline of 2017, for incidental nodules."""

import math
from collections.abc import Mapping, Sequence

from keras_nodules.clinical.nodule import Nodule, Recommendation, Visit, select_most_urgent

_GROWTH_MM = 2
NO_FOLLOW_UP = "No routine follow-up."
# From the least to the most urgent.
_RECOMMENDATIONS = {
    "none": NO_FOLLOW_UP,
    "small solid": "No routine follow-up. At high risk, CT at 12 months is an option.",
    "non-solid": "CT at 6-12 months; if it persists, every two years up to five years.",
    "solid": "CT at 6-12 months, then at 18-24 months (optional at low risk).",
    "multiple small subsolid": "CT at 3-6 months; if they are stable, consider CT at two and four years.",
    "multiple solid": "CT at 3-6 months, then at 18-24 months (optional at low risk).",
    "part-solid": "CT at 3-6 months; if it persists and its solid part stays under 6 mm, yearly up to five years.",
    "multiple subsolid": "CT at 3-6 months, then as the most suspicious nodule requires.",
    "large solid component": "CT at 3-6 months. A solid part of 6 mm or more that persists is highly suspicious.",
    "large solid": "Consider CT at 3 months, PET/CT or tissue sampling.",
    "grown": f"A nodule has grown by {_GROWTH_MM} mm or more: consider PET/CT or tissue sampling.",
    "suspicious solid component": "A solid part has grown or exceeds 8 mm: PET/CT, biopsy or resection.",
}


def fleischner(nodules: Sequence[Nodule], *, clinical_features: Mapping[str, float] | None = None) -> str:
    """Selects the recommended next step for a scan without a prior.

    Args:
        nodules: All nodules of the scan.
        clinical_features: The values of `Patient.reported`. Age or a known cancer can exclude the patient.

    Returns:
        The most urgent recommendation over the nodules and their possible types, or why the guideline does not apply.

    Example:
        >>> fleischner([Nodule(8.0)])
        'CT at 6-12 months, then at 18-24 months (optional at low risk).'
    """
    if exclusion := get_fleischner_exclusion(clinical_features or {}):
        return exclusion
    recommendations = [recommend_fleischner(nodule, nodules) for nodule in nodules]
    return max(recommendations).text if recommendations else NO_FOLLOW_UP


def get_fleischner_exclusion(clinical_features: Mapping[str, float]) -> str:
    """Returns why the guideline does not apply to a patient with `clinical_features`, or "" if it applies."""
    if clinical_features.get("age", math.inf) < 35:
        return "The guideline does not apply under the age of 35."
    if clinical_features.get("cancer_history") or clinical_features.get("other_cancer"):
        return "The guideline does not apply to a patient with a known cancer."
    return ""


def recommend_fleischner(nodule: Nodule, nodules: Sequence[Nodule], visits: Sequence[Visit] = ()) -> Recommendation:
    """Selects the next step for one nodule. Other nodules can only make it more urgent.

    Args:
        nodule: The measurements on the current scan.
        nodules: All nodules of the scan, including `nodule`.
        visits: The prior scans that show `nodule`.

    Returns:
        The most urgent recommendation over the nodule's possible types.
    """
    keys = ["none"]
    if not nodule.is_benign_calcification:
        types = [other.types[0] for other in nodules if not other.is_benign_calcification]
        subsolid_count = types.count("part-solid") + types.count("non-solid")
        keys += [_classify_nodule(nodule, name, len(types) - subsolid_count, subsolid_count) for name in nodule.types]
    if any(nodule.compute_growth_mm(visit.nodule) >= _GROWTH_MM for visit in visits):
        keys.append("grown")
    if any(nodule.compute_solid_growth_mm(visit.nodule) >= _GROWTH_MM for visit in visits):
        keys.append("suspicious solid component")
    return select_most_urgent(_RECOMMENDATIONS, keys)


def _classify_nodule(nodule: Nodule, nodule_type: str, solid_count: int, subsolid_count: int) -> str:
    """Returns a key of `_RECOMMENDATIONS`."""
    size_mm, core_mm = _round_half_up(nodule.size_mm), _round_half_up(nodule.core_mm)
    if nodule_type in ("solid", "calcified"):
        if size_mm < 6:
            return "small solid"
        return "large solid" if size_mm > 8 else "multiple solid" if solid_count > 1 else "solid"
    if size_mm < 6:
        return "multiple small subsolid" if subsolid_count > 1 else "none"
    if nodule_type == "part-solid" and core_mm >= 6:
        return "suspicious solid component" if core_mm > 8 else "large solid component"
    return "multiple subsolid" if subsolid_count > 1 else nodule_type


def _round_half_up(size_mm: float) -> int:
    return math.floor(size_mm + 0.5)
