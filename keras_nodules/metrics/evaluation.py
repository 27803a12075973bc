"""Evaluates predictions files, and compares each later file with the first, the baseline."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from keras_nodules import storage, tables
from keras_nodules.errors import InputError, UsageError
from keras_nodules.metrics import comparison, error_page, evaluation_output, plots
from keras_nodules.metrics.error_analysis import ErrorAnalysis
from keras_nodules.metrics.scoring import EvaluationResult, GroundTruth, compute_coverage, score_predictions
from keras_nodules.storage import PathLike
from keras_nodules.tables.validation import BINARY, validate_columns

FORMAT_VERSION = 1
TASKS = ("detection", "candidates", "malignancy")

_LIDC_ID_PREFIXES = ("1.3.6.1.4.1.14519.5.2.1.6279.6001.", "LIDC-IDRI-")  # LUNA16 is a subset of LIDC-IDRI.


def evaluate_predictions(
    predictions: PathLike | list[PathLike],
    output: PathLike,
    *,
    annotations: PathLike | None = None,
    excluded: PathLike | None = None,
    seriesuids: PathLike | None = None,
    scans: Sequence[PathLike] | error_page.ScanReader = (),
    task: str | None = None,
    threshold: float = 0.5,
    resamples: int = 1000,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Evaluates predictions, and writes metrics.json, the plots and the error analysis.

    Args:
        predictions: One or more predictions files, or output directories of `scan` or `crossvalidate`. Each later one
            is compared with the first. A `crossvalidate` directory in first position supplies the default
            `annotations`, `excluded`, `seriesuids` and `task`.
        output: The output directory.
        annotations: The table of nodules. Optional only for `candidates` with a `class` column.
        excluded: The table of excluded findings.
        seriesuids: The list of scans that count. By default, every scan with a prediction or a nodule.
        scans: The scans for the images of errors.html, as paths or as a function that reads one by id.
        task: One of `TASKS`. By default, `detection`.
        threshold: The lowest score that is a positive prediction.
        resamples: Number of bootstrap resamples.
        seed: The random seed.
        overwrite: Whether to replace a result of other files or settings.

    Returns:
        The content of metrics.json.

    Raises:
        UsageError: If `task` is unknown, `annotations` is missing, or `output` holds another result.
        InputError: If a table is invalid, or the predictions cover no scan with a nodule.

    Example:
        >>> evaluate_predictions("out/candidates.csv", "scores", annotations="annotations.csv")["cpm"]
    """
    sources = predictions if isinstance(predictions, list) else [predictions]
    paths = list(map(_find_predictions_file, sources))
    if (directory := Path(sources[0])).is_dir() and (directory / "seriesuids.csv").exists():
        task = task or json.loads((directory / evaluation_output.METRICS_FILENAME).read_bytes())["task"]
        if annotations is None:
            annotations, excluded = directory / "annotations.csv", excluded or directory / "excluded.csv"
        seriesuids = seriesuids or directory / "seriesuids.csv"
    if (task := task or "detection") not in TASKS:
        raise UsageError(f"task must be one of {', '.join(TASKS)}; received {task!r}")
    prediction_tables = [tables.read_predictions(path) for path in paths]
    if annotations is None and (task != "candidates" or any("class" not in table for table in prediction_tables)):
        raise UsageError("--annotations is needed, except for --task=candidates with a class column in the predictions")
    nodules = None if annotations is None else tables.read_annotations(annotations)
    if task == "malignancy" and nodules is not None and nodules.filter(["malignant", "malignancy"]).count().sum() == 0:
        raise InputError(
            annotations, "--task=malignancy needs values in a column malignant (0 or 1) or malignancy (1-5)"
        )
    excluded_findings = None if excluded is None else tables.read_excluded(excluded)
    scan_list = None if seriesuids is None else tables.read_scan_list(seriesuids)
    ground_truth = GroundTruth(
        task, nodules, excluded_findings, threshold, resamples, seed, _list_crops(scan_list, seriesuids)
    )
    read_scan = scans if callable(scans) else error_page.build_scan_reader(scans) if scans else None

    # All files are scored on the same scans, so that their bootstrap resamples are paired.
    all_tables = [table for table in (*prediction_tables, nodules) if table is not None]
    all_ids = {scan_id for table in all_tables for scan_id in table["seriesuid"].unique()}
    results = []
    for path, table in zip(paths, prediction_tables, strict=True):
        coverage = compute_coverage(table["seriesuid"].unique(), all_ids, scan_list)
        if not coverage.covered:
            raise InputError(path, "has no prediction" + " for a listed scan" * bool(seriesuids), seriesuids or "")
        if nodules is not None and not nodules["seriesuid"].isin(coverage.covered).any():
            raise InputError(annotations, "has no nodule in a scan with predictions; do their ids agree?", path)
        results.append(score_predictions(path, table, coverage, ground_truth))

    names, warnings = evaluation_output.get_display_names(paths), []
    comparisons = [
        {"predictions": name} | result.metrics | comparison.compare_with_baseline(result, results[0], ground_truth)
        for name, result in zip(names[1:], results[1:], strict=True)
    ]
    if ground_truth.has_froc and scan_list is None:
        warnings.append(
            f"without --seriesuids, FP/scan divides by the {len(all_ids):,} scans that have a prediction or a "
            "nodule, and scans without annotations count as nodule-free; pass --seriesuids to define the scans"
        )
    if ground_truth.has_froc and excluded is None and any(scan_id.startswith(_LIDC_ID_PREFIXES) for scan_id in all_ids):
        warnings.append(
            "without --excluded, predictions on LUNA16's excluded findings count as false positives, so the CPM is too "
            "low to compare with published results; pass --excluded=annotations_excluded.csv"
        )
    for name, result in zip(names, results, strict=True):
        warnings += [f"{name}: {warning}" if comparisons else warning for warning in result.warnings]
    analyses = {name: result.errors for name, result in zip(names, results, strict=True)}
    page, page_warnings = error_page.render_page(analyses, threshold, read_scan)

    reference_paths = {"annotations": annotations, "excluded": excluded, "seriesuids": seriesuids}
    summary = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "warnings": warnings + page_warnings,
        **results[0].metrics,
        **({"comparisons": comparisons} if comparisons else {}),
        "inputs": {"predictions": names[0]}
        | {flag: path and Path(path).name for flag, path in reference_paths.items()},
        "resamples": resamples,
        "seed": seed,
    }
    texts, table_writers = {"errors.html": page}, _build_table_writers(analyses)
    if comparisons:
        texts["comparison.md"] = comparison.format_markdown(summary)
        table_writers["comparison.csv"] = functools.partial(tables.write, comparison.build_comparison_table(summary))
    text_writers = {name: functools.partial(storage.write_bytes, content=text.encode()) for name, text in texts.items()}
    evaluation_output.write_result(
        output,
        summary,
        {"predictions": paths} | {flag: [path] if path else [] for flag, path in reference_paths.items()},
        settings={"threshold": threshold, "resamples": resamples, "seed": seed},
        file_writers={**_build_plot_writers(names, results, ground_truth), **table_writers, **text_writers},
        overwrite=overwrite,
    )
    return summary


def _find_predictions_file(source: PathLike) -> PathLike:
    if not Path(source).is_dir():
        return source
    for name in ("predictions.csv", "candidates.csv"):
        if (path := Path(source, name)).exists():
            return path
    raise InputError(source, "the directory has neither predictions.csv nor candidates.csv")


def _list_crops(scan_list: pd.DataFrame | None, path: PathLike | None) -> Collection[str]:
    if scan_list is None or "whole_scan" not in scan_list:
        return ()
    is_whole_scan = validate_columns(scan_list[["whole_scan"]].copy(), str(path), {}, {"whole_scan": BINARY})
    return set(scan_list.loc[is_whole_scan["whole_scan"] == 0, "seriesuid"])


def _build_table_writers(analyses: Mapping[str, ErrorAnalysis]) -> dict[str, Callable[[Path], None]]:
    return {
        f"{table}.csv": functools.partial(
            tables.write,
            pd.concat(getattr(analysis, table).assign(predictions=name) for name, analysis in analyses.items()),
        )
        for table in ("nodules", "false_positives", "subgroups")
    }


def _build_plot_writers(
    names: Sequence[str], results: Sequence[EvaluationResult], ground_truth: GroundTruth
) -> dict[str, Callable[[Path], None]]:
    results_by_name = dict(zip(names if len(names) > 1 else [""], results, strict=True))
    writers: dict[str, Callable[[Path], None]] = {}
    if curves := {name: result.curve for name, result in results_by_name.items() if result.curve}:
        writers["froc.png"] = functools.partial(
            plots.plot_froc, curves, resamples=ground_truth.resamples, seed=ground_truth.seed
        )
    if samples := {name: result.samples for name, result in results_by_name.items() if result.samples is not None}:
        writers["roc.png"] = functools.partial(plots.plot_roc, samples)
    return writers
