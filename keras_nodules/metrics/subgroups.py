"""Sensitivity by size, by type and by each further annotation column."""

import numpy as np
import pandas as pd

from keras_nodules import tables
from keras_nodules.metrics import intervals
from keras_nodules.metrics.detection import FROC_RATES

# LIDC's texture rating, from 1 to 5, is divided into thirds. Its calcification rating is 6 if absent, and usually 3 if
# present, so a lower mean than the limit says that most readers reported calcification.
TEXTURE_LIMITS = {"solid": np.inf, "part-solid": 3.67, "non-solid": 2.33}
CALCIFICATION_LIMIT = 4.5
RESULT_COLUMNS = ["score", "rank", "detected", "false_positives_per_scan"]

_SIZE_EDGES_MM = [0, 6, 8, 15, 30, np.inf]  # Lung-RADS's limits for solid nodules, then masses.
_SIZE_NAMES = ["under 6 mm", "6 to 8 mm", "8 to 15 mm", "15 to 30 mm", "30 mm and over"]
_UNGROUPED_COLUMNS = [*tables.ID_COLUMNS, "source_seriesuid", *tables.SPHERE, "diameter_assumed", *RESULT_COLUMNS]
_MAX_NUMERIC_GROUPS, _MAX_TEXT_GROUPS = 6, 30
_COLUMNS = ["column", "group", "nodules", "detected", "sensitivity", "sensitivity_low", "sensitivity_high"]


def compute_subgroups(nodules: pd.DataFrame) -> pd.DataFrame:
    """Computes the sensitivity in each subgroup of nodules.

    Args:
        nodules: The annotation columns, `detected`, and optionally `false_positives_per_scan`.

    Returns:
        A row for each `group` of each `column`: its counts, its sensitivity with Wilson's 95% interval and, given
        `false_positives_per_scan`, its `cpm`.
    """
    rows = []
    for column, groups in _assign_groups(nodules).items():
        for group, members in nodules.groupby(groups, observed=True, dropna=False):
            sensitivity, name = members["detected"].mean(), "unknown" if pd.isna(group) else group
            interval = intervals.compute_wilson_interval(sensitivity, len(members))
            values = [column, name, len(members), members["detected"].sum(), sensitivity, *interval]
            rows.append(dict(zip(_COLUMNS, values, strict=True)))
            if "false_positives_per_scan" in members:
                rows[-1]["cpm"] = (members[["false_positives_per_scan"]].to_numpy() <= FROC_RATES).mean()
    return pd.DataFrame(rows)


def _assign_groups(nodules: pd.DataFrame) -> dict[str, pd.Series]:
    further_columns = nodules.drop(columns=_UNGROUPED_COLUMNS, errors="ignore")
    numbers, groups = tables.numeric_columns(nodules), {"all": pd.Series("all", nodules.index)}
    if "diameter_mm" in nodules:
        diameters = pd.to_numeric(nodules["diameter_mm"], errors="coerce")
        is_assumed = numbers.reindex(columns=["diameter_assumed"])["diameter_assumed"] == 1
        groups["size"] = pd.cut(diameters.mask(is_assumed), _SIZE_EDGES_MM, right=False, labels=_SIZE_NAMES)
    if "texture" in numbers:  # A `type` column replaces this below.
        types = groups["type"] = pd.Series(None, nodules.index, object)
        for name, limit in TEXTURE_LIMITS.items():
            types[numbers["texture"] < limit] = name
        types[numbers.reindex(columns=["calcification"])["calcification"] < CALCIFICATION_LIMIT] = "calcified"
    for column, cells in further_columns.items():
        name = f"{column} (column)" if column in ("all", "size") else str(column)
        if column in numbers:
            groups[name] = _bin_numbers(numbers[column])
        elif 0 < (texts := cells.replace("", None)).nunique() <= _MAX_TEXT_GROUPS:
            groups[name] = texts
    return groups


def _bin_numbers(values: pd.Series) -> pd.Series:
    """Returns a category for each distinct value or, if there are many, for each quartile."""
    if values.nunique() <= _MAX_NUMERIC_GROUPS:
        return values.astype("category").cat.rename_categories(lambda value: f"{value:.15g}")
    quartiles = np.searchsorted(values.quantile([0.25, 0.5, 0.75]), values)
    ranges = values.groupby(bins := pd.Series(quartiles, values.index).where(values.notna())).agg(["min", "max"])
    names = [f"{low:.10g}" + f" to {high:.10g}" * (high != low) for low, high in ranges.to_numpy().tolist()]
    return bins.astype("category").cat.rename_categories(names)
