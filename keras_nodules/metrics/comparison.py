"""Paired comparisons of predictions files with the first, the baseline, and the table that summarizes them."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from keras_nodules import tables
from keras_nodules.metrics import bootstrap
from keras_nodules.metrics.classification_metrics import auc_difference
from keras_nodules.metrics.detection import cpm_difference
from keras_nodules.metrics.formatting import COMPARED_METRICS, DISPLAY_NAMES
from keras_nodules.metrics.scoring import EvaluationResult, GroundTruth

_SAMPLE_KEY = ["seriesuid", *tables.POSITION, "label"]
_MARKDOWN_ESCAPES = {ord(character): f"\\{character}" for character in "\\`*_[]<>|&~$"}


def compare_with_baseline(
    result: EvaluationResult, baseline: EvaluationResult, ground_truth: GroundTruth
) -> dict[str, Any]:
    """Computes the paired difference of each metric that two results share.

    Args:
        result: A later file's result. Samples that cannot be paired add to its `warnings`.
        baseline: The first file's result.
        ground_truth: The bootstrap settings.

    Returns:
        The entries `<metric>_difference` of metrics.json.
    """
    differences, bootstrap_options = {}, {"resamples": ground_truth.resamples, "seed": ground_truth.seed}
    if result.curve and baseline.curve:
        differences["cpm_difference"] = cpm_difference(result.curve, baseline.curve, **bootstrap_options)
    if (curve := result.precision_recall) and (reference := baseline.precision_recall):
        differences["average_precision_difference"] = bootstrap.summarize_difference(
            curve.average_precision - reference.average_precision,
            curve.bootstrap_values(**bootstrap_options) - reference.bootstrap_values(**bootstrap_options),
            curve.scan_count,
        )
    if result.samples is not None and baseline.samples is not None:
        paired = _add_join_key(result.samples).merge(
            _add_join_key(baseline.samples), on=[*_SAMPLE_KEY, "occurrence"], suffixes=("", "_baseline")
        )
        overlap = (
            f"only {len(paired):,} of its {len(result.samples):,} samples are among the {len(baseline.samples):,} "
            "of the first file"
        )
        if paired["label"].nunique() < 2:
            result.warnings.append(f"{overlap}, so their AUCs cannot be compared")
            return differences
        if len(paired) < max(len(result.samples), len(baseline.samples)):
            result.warnings.append(f"{overlap}; the AUC difference uses only the shared samples")
        difference = auc_difference(paired["label"], paired["score"], paired["score_baseline"], **bootstrap_options)
        differences["auc_difference"] = difference | {"samples": len(paired)}
    return differences


def _add_join_key(samples: pd.DataFrame) -> pd.DataFrame:
    """Rounds positions to 0.01 mm, and numbers each `occurrence` of a repeated sample."""
    rounded = samples[[*_SAMPLE_KEY, "score"]].round(dict.fromkeys(tables.POSITION, 2))
    return rounded.assign(occurrence=rounded.groupby(_SAMPLE_KEY).cumcount())


def build_comparison_table(summary: dict[str, Any]) -> pd.DataFrame:
    """Returns comparison.csv, with a row per predictions file, from `summary`, the content of metrics.json."""
    rows = []
    for file in [summary | summary["inputs"], *summary["comparisons"]]:
        row = {"predictions": file["predictions"]}
        for name, (low, high) in _iter_intervals(file):
            row |= {name: file[name], f"{name}_low": low, f"{name}_high": high}
            if difference := file.get(prefix := f"{name}_difference"):
                (low, high), p_value = difference["interval"], difference["p_value"]
                row |= {prefix: difference["difference"], f"{prefix}_low": low, f"{prefix}_high": high}
                row[f"{name}_p_value"] = p_value
        rows.append(row)
    return pd.DataFrame(rows, columns=list(dict.fromkeys(name for row in reversed(rows) for name in row)))


def format_markdown(summary: dict[str, Any]) -> str:
    """Returns comparison.md, the table of `build_comparison_table` for a paper, from the content of metrics.json."""
    table = build_comparison_table(summary)
    columns = {"predictions": table["predictions"].str.translate(_MARKDOWN_ESCAPES).tolist()}

    def format_cells(template: str, *names: str) -> list[str]:
        values = table.reindex(columns=names)
        return ["" if row.isna().any() else template.format(*row) for _, row in values.iterrows()]

    for name in table.columns.intersection(COMPARED_METRICS):
        title, prefix = DISPLAY_NAMES[name], f"{name}_difference"
        qualifier = "estimated " * (name == "cpm" and "crops" in summary["froc"]["counts"])
        columns[f"{qualifier}{title}"] = format_cells("{:.3f} ({:.3f}-{:.3f})", name, f"{name}_low", f"{name}_high")
        columns[f"{title} difference"] = format_cells(
            "{:+.3f} ({:+.3f} to {:+.3f}), p = {:.3f}", prefix, f"{prefix}_low", f"{prefix}_high", f"{name}_p_value"
        )
    note = "In parentheses: 95% intervals. Differences are from the first row, by a paired bootstrap."
    return f"{pd.DataFrame(columns).to_markdown(index=False, disable_numparse=True)}\n\n{note}\n"


def _iter_intervals(metrics: dict[str, Any]) -> Iterator[tuple[str, list[float]]]:
    for name, section in {"cpm": "froc", "average_precision": "precision_recall"}.items():
        if section in metrics:
            yield name, metrics[section]["interval"]
    if "classification" in metrics:
        yield "auc", metrics["classification"]["intervals"]["auc"]
