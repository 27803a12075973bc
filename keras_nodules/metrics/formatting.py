"""Formats an evaluation's metrics as the tables that `evaluate` prints."""

import itertools
from fractions import Fraction
from typing import Any

DISPLAY_NAMES = {"cpm": "CPM", "average_precision": "AP", "auc": "AUC", "ppv": "PPV", "npv": "NPV"}
COMPARED_METRICS = ("cpm", "average_precision", "auc")


def format_result(result: dict[str, Any]) -> str:
    """Formats the content of metrics.json for a terminal.

    Args:
        result: The return value of `evaluate_predictions` or `evaluate_agreement`.

    Returns:
        Each predictions file's tables, followed by any comparisons with the first file.
    """
    if "comparisons" not in result:
        return _format_sections(result)
    files = [result | result["inputs"], *result["comparisons"]]
    return "\n\n".join(
        [
            *(f"{file['predictions']}\n{_format_sections(file)}" for file in files),
            "\n".join(_format_comparisons(*files)),
        ]
    )


def format_scan_counts(counts: dict[str, int]) -> str:
    """Returns the numbers of scans and of any crops in `counts`, the counts of a FROC curve, as a phrase."""
    return ("{scans:,} scans and {crops:,} crops" if "crops" in counts else "{scans:,} scans").format_map(counts)


def _format_comparisons(baseline: dict[str, Any], *others: dict[str, Any]) -> list[str]:
    lines = [
        f"Difference from the baseline {baseline['predictions']} (each file's metric minus the baseline's; paired "
        "bootstrap)",
        f"{'difference':>14}{'95% interval':>20}{'p':>8}",
    ]
    for other, name in itertools.product(others, COMPARED_METRICS):
        if difference := other.get(f"{name}_difference"):
            interval = "{:+.3f} to {:+.3f}".format(*difference["interval"])
            values = f"{difference['difference']:>+11.3f}{interval:>20}{difference['p_value']:>8.3f}"
            lines.append(f"{DISPLAY_NAMES[name]:<3}{values}  {other['predictions']}")
    return lines


def _format_sections(result: dict[str, Any]) -> str:
    formatters = {
        "classification": _format_classification,
        "froc": _format_froc,
        "precision_recall": _format_average_precision,
        "by_exposure": _format_exposure,
        "agreement": _format_agreement,
    }
    return "\n\n".join("\n".join(formatter(result[key])) for key, formatter in formatters.items() if key in result)


def _format_classification(metrics: dict[str, Any]) -> list[str]:
    title = "{positives:,} positives and {negatives:,} negatives by the {labels_from}; {on_excluded:,} candidates on "
    title += "excluded findings"
    if "scores_from" in metrics:
        title = "{positives:,} malignant and {negatives:,} benign nodules, scored by {scores_from}; {without_score:,} "
        title += "more have no score"
        title += "\nA malignancy rating is readers' suspicion, not pathology" * bool(metrics["counts"]["by_rating"])
    return [
        title.format_map(metrics | metrics["counts"]),
        "At threshold {threshold:g}: {true_positives:,} true and {false_positives:,} false positives, "
        "{true_negatives:,} true and {false_negatives:,} false negatives".format_map(metrics | metrics["counts"]),
        "",
        _format_row("", "value", "95% interval"),
        *(
            _format_metric(DISPLAY_NAMES.get(name, name), metrics[name], interval)
            for name, interval in metrics["intervals"].items()
        ),
    ]


def _format_froc(metrics: dict[str, Any]) -> list[str]:
    rates = (str(Fraction(rate)) for rate in metrics["false_positives_per_scan"])
    rows = map(_format_metric, rates, metrics["sensitivities"], metrics["sensitivity_intervals"])
    counts = metrics["counts"]
    return [
        "{nodules:,} nodules in {0}: {hits:,} hit, {missed:,} missed".format(format_scan_counts(counts), **counts),
        "{marks_after_cap:,} of {marks:,} predictions after the cap: {false_positives:,} false positives, "
        "{on_excluded:,} on excluded findings, {duplicates:,} duplicates".format_map(counts),
        "At threshold {threshold:g}: sensitivity {sensitivity:.3f} with {false_positives_per_scan:.2f} "
        "FP/scan".format_map(metrics["at_threshold"]),
        "",
        _format_row("FP/scan", "sensitivity", "95% interval") + f"{'threshold':>13}",
        *(
            f"{row}{'none' if threshold is None else format(threshold, '.6g'):>13}"
            for row, threshold in zip(rows, metrics["thresholds"], strict=True)
        ),
        _format_metric("CPM", metrics["cpm"], metrics["interval"])
        + "  estimated: only whole scans count for FP/scan" * ("crops" in counts),
    ]


def _format_average_precision(metrics: dict[str, Any]) -> list[str]:
    return [_format_metric(f"AP IoU {metrics['iou']:g}", metrics["average_precision"], metrics["interval"])]


def _format_exposure(groups: dict[str, dict]) -> list[str]:
    return [
        f"{group['scans']:,} scans {name} in training"
        + "".join(f", {key.upper()} {group[key]:.3f}" for key in ("auc", "cpm") if key in group)
        for name, group in groups.items()
    ]


def _format_agreement(metrics: dict[str, Any]) -> list[str]:
    lines = [
        "{findings:,} findings in {scans:,} scans: {accepted:,} accepted, {rejected:,} rejected, {disputed:,} "
        "disputed, {unreviewed:,} unreviewed".format_map(metrics["counts"])
    ]
    for name, title in [("verdicts", "kappa"), ("ratings", "weighted kappa")]:
        rows = [(" / ".join(pair["readers"]), pair) for pair in metrics[name]["pairs"]]
        rows.append(("all readers", metrics[name]))
        width = max(len(readers) for readers, _ in rows)
        lines += ["", f"{name:<{width}}{'findings':>10}{'agreed':>15}  {title}"]
        for readers, group in rows:
            agreed = "{agreed:,} of {comparisons:,}".format_map(group)
            kappa = f"undefined: {group['undefined']}" if group["undefined"] else f"{group['kappa']:.3f}"
            lines.append(f"{readers:<{width}}{group['findings']:>10,}{agreed:>15}  {kappa}")
    return lines


def _format_metric(name: str, value: float | None, interval: list[float]) -> str:
    if value is None:
        return _format_row(name, "undefined", "")
    return _format_row(name, f"{value:.3f}", f"{interval[0]:.3f}-{interval[1]:.3f}")


def _format_row(name: str, value: str, interval: str) -> str:
    return f"{name:<12}{value:>11}{interval:>15}".rstrip()
