"""Lung-RADS v2022, as far as size, type and growth determine it: at baseline, for new nodules and at follow-up."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

from keras_nodules.clinical.nodule import DAYS_PER_YEAR, EARLY_VISIT_DAYS, TYPES, Nodule, Visit
from keras_nodules.errors import UsageError

CATEGORIES = ("0", "1", "2", "3", "4A", "4B")  # Category 0, incomplete, applies only to a scan.
NEXT_STEPS = {
    "0": "Incomplete: have the scan read, or complete it, before any interval is set.",
    "1": "Low-dose CT in 12 months.",
    "2": "Low-dose CT in 12 months.",
    "3": "Low-dose CT in 6 months.",
    "4A": "Low-dose CT in 3 months. PET/CT is an option for a solid nodule or solid part of 8 mm or more.",
    "4B": "Diagnostic work-up: chest CT, PET/CT, tissue sampling or referral.",
}
_GROWTH_MM = 1.5
# A stable nodule's next category and the days required: six or three months.
_DOWNGRADES = {"3": ("2", 182 - EARLY_VISIT_DAYS), "4A": ("3", 91 - EARLY_VISIT_DAYS)}


def lung_rads(diameter_mm: float, types: Iterable[str], core_mm: float = 0) -> str:
    """Computes a nodule's provisional category at baseline.

    Args:
        diameter_mm: The mean of the long and short axes.
        types: The nodule's possible types, from `TYPES`.
        core_mm: The mean diameter of the solid component. It applies only to a part-solid nodule.

    Returns:
        The highest category over `types`.

    Raises:
        UsageError: `types` is empty or has an unknown type, or a diameter is negative or not finite.

    Example:
        >>> lung_rads(9.2, ["non-solid", "part-solid"], core_mm=6.4)
        '4A'
    """
    possible_types = list(types)
    if not possible_types or not set(possible_types) <= set(TYPES):
        raise UsageError(f"types must be a list of one or more of {', '.join(TYPES)}; received {types!r}")
    if not (0 <= diameter_mm < math.inf and 0 <= core_mm < math.inf):
        raise UsageError(f"diameter_mm and core_mm must be finite and at least 0; received {diameter_mm} and {core_mm}")
    diameter_mm, core_mm = round_to_tenth(diameter_mm), round_to_tenth(min(core_mm, diameter_mm))
    return _get_highest(_classify_by_size(nodule_type, diameter_mm, core_mm) for nodule_type in possible_types)


def lung_rads_new(nodule: Nodule) -> str:
    """Computes the category of a nodule that is absent from the prior scan.

    Args:
        nodule: The measurements on the current scan.

    Returns:
        The highest category over the nodule's possible types.

    Example:
        >>> lung_rads_new(Nodule(8.0))
        '4B'
    """
    size_mm, core_mm = round_to_tenth(nodule.size_mm), round_to_tenth(nodule.core_mm)
    categories_by_type = {
        "solid": ("2", "3", "4A", "4B")[bisect.bisect((4, 6, 8), size_mm)],
        "part-solid": "3" if size_mm < 6 else _classify_growing_component(core_mm),
    }
    categories = [categories_by_type[name] for name in _get_growth_types(nodule) if name in categories_by_type]
    return _get_highest([_compute_baseline_category(nodule), *categories])


def compute_follow_up_category(nodule: Nodule, visits: Sequence[Visit], change: str = "stable") -> str:
    """Computes the category of a nodule that prior scans show.

    Args:
        nodule: The measurements on the current scan.
        visits: The prior scans that show the nodule, oldest first.
        change: The volume change since the last visit: `grown`, `stable`, `shrunk`, or "" if it is indeterminate. Only
            a stable or shrunk nodule is downgraded. Unless it has grown, it keeps its category if it crosses a size
            limit by no more than measurements vary.

    Returns:
        The category.
    """
    last_visit, baseline_category = visits[-1], _compute_baseline_category(nodule)
    upgrades = _list_growth_categories(nodule, visits) if change else []
    # Without volume growth, a difference of up to `_GROWTH_MM` is measurement noise.
    difference_mm = max(nodule.size_mm - last_visit.nodule.size_mm, nodule.solid_mm - last_visit.nodule.solid_mm)
    if has_crossed_limit(last_visit.nodule, nodule) and (change == "grown" or round(difference_mm, 1) > _GROWTH_MM):
        upgrades.append(baseline_category)
    if upgrades or change in ("grown", ""):
        return _get_highest([last_visit.category, *upgrades])
    if change == "shrunk" and last_visit.category == "4B":
        return _get_highest(["3", baseline_category])
    *_, first_in_category = itertools.takewhile(lambda visit: visit.category == last_visit.category, reversed(visits))
    lower_category, required_days = _DOWNGRADES.get(last_visit.category, (last_visit.category, 0))
    return lower_category if first_in_category.days_ago >= required_days else last_visit.category


def has_crossed_limit(prior: Nodule, current: Nodule) -> bool:
    """Returns whether the size and type of `current` give a higher category at baseline than those of `prior`."""
    return CATEGORIES.index(_compute_baseline_category(current)) > CATEGORIES.index(_compute_baseline_category(prior))


def select_decisive_type(diameter_mm: float, types: Iterable[str], core_mm: float = 0) -> str:
    """Returns the first of `types` that gives the highest category. The arguments are those of `lung_rads`."""
    return max(types, key=lambda nodule_type: CATEGORIES.index(lung_rads(diameter_mm, [nodule_type], core_mm)))


def compute_scan_category(categories: Iterable[str | None], *, incomplete: bool) -> str | None:
    """Computes a scan's category.

    Args:
        categories: The category of each finding, or None where it has none.
        incomplete: Whether the scan needs review.

    Returns:
        The highest category, or None if there is none. An incomplete scan is "0" unless a finding is 4A or higher.
    """
    highest = max(filter(None, categories), key=CATEGORIES.index, default=None)
    return "0" if incomplete and highest not in ("4A", "4B") else highest


def round_to_tenth(size_mm: float) -> float:
    """Returns `size_mm` to one decimal, as the standard reports it. Halves round up despite floating-point error."""
    return math.floor(size_mm * 10 + 0.500001) / 10


def _get_highest(categories: Iterable[str]) -> str:
    return max(categories, key=CATEGORIES.index)


def _classify_by_size(nodule_type: str, diameter_mm: float, core_mm: float) -> str:
    if nodule_type == "non-solid":
        return "2" if diameter_mm < 30 else "3"
    if nodule_type == "part-solid":
        return "2" if diameter_mm < 6 else ("3", "4A", "4B")[bisect.bisect((6, 8), core_mm)]
    # Cancers can calcify and the pattern is not assessed, so calcification never lowers a size-based 4A or 4B.
    if nodule_type == "calcified" and diameter_mm < 8:
        return "1"
    return ("2", "3", "4A", "4B")[bisect.bisect((6, 8, 15), diameter_mm)]


def _compute_baseline_category(nodule: Nodule) -> str:
    return lung_rads(nodule.size_mm, nodule.types, nodule.core_mm)


def _get_growth_types(nodule: Nodule) -> set[str]:
    """Returns the types of a new or growing nodule. Benign calcification is neither, so calcified counts as solid."""
    return {"solid" if nodule_type == "calcified" else nodule_type for nodule_type in nodule.types}


def _classify_growing_component(core_mm: float) -> str:
    return "4A" if core_mm < 4 else "4B"


def _list_growth_categories(nodule: Nodule, visits: Sequence[Visit]) -> list[str]:
    """Returns the category for each kind of growth that `nodule` shows."""
    categories, growth_types = [], _get_growth_types(nodule)
    references = _select_reference_visits(visits)
    if growth_types != {"non-solid"} and any(_has_grown(visit.nodule, nodule) for visit in references):
        smallest = min(references, key=lambda visit: visit.nodule.size_mm)
        if smallest.days_ago > DAYS_PER_YEAR and smallest.nodule.size_mm < visits[-1].nodule.size_mm:
            categories.append("4B")  # Slow growth over several screening rounds.
        elif "solid" in growth_types:
            categories.append("4A" if round_to_tenth(nodule.size_mm) < 8 else "4B")
    if any(_has_component_grown(visit.nodule, nodule) for visit in references):
        categories.append(_classify_growing_component(round_to_tenth(nodule.core_mm)))
    return categories


def _select_reference_visits(visits: Sequence[Visit]) -> list[Visit]:
    """Returns the visits from the last one that showed growth, so that growth which has stopped counts only once."""
    references: list[Visit] = []
    for visit in visits:
        if any(
            _has_grown(reference.nodule, visit.nodule) or _has_component_grown(reference.nodule, visit.nodule)
            for reference in references
        ):
            references = []
        references.append(visit)
    return references


def _has_grown(prior: Nodule, current: Nodule) -> bool:
    return current.compute_growth_mm(prior) > _GROWTH_MM


def _has_component_grown(prior: Nodule, current: Nodule) -> bool:
    """Returns whether `current` is part-solid, with a solid component that is new or has grown."""
    min_growth_mm = 0 if prior.types == ("non-solid",) else _GROWTH_MM
    return current.compute_solid_growth_mm(prior) > min_growth_mm
