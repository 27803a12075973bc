"""Computes one predictions file's metrics, with a warning for each condition that could bias them."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nodules import tables
from keras_nodules.errors import InputError
from keras_nodules.metrics import error_analysis
from keras_nodules.metrics.average_precision import PrecisionRecall, compute_precision_recall
from keras_nodules.metrics.classification_metrics import classification, compute_auc
from keras_nodules.metrics.detection import FROC_RATES, IGNORED, Froc, froc, iter_hit_pairs, label_candidates
from keras_nodules.metrics.estimated_froc import EstimatedFroc
from keras_nodules.storage import PathLike

_PROCESSED_STATUSES = ("ok", "review")
_POSITIVE_CLASSES = {"candidates": "candidates are nodules", "malignancy": "rated nodules with a score are malignant"}

type _LabelledSamples = tuple[pd.DataFrame, dict[str, Any]]  # The samples, and their additional keys in metrics.json.


@dataclasses.dataclass(frozen=True)
class GroundTruth:
    """The reference data and settings that all predictions files of an evaluation share.

    Attributes:
        task: `detection`, `candidates` or `malignancy`.
        nodules: The annotations, or None if the predictions have a `class` column instead.
        excluded: The excluded findings.
        threshold: The lowest score that is a positive prediction.
        resamples: Number of bootstrap resamples.
        seed: The random seed.
        crop_ids: The crops and partly read scans, whose nodules count, but not their false positives.
    """

    task: str
    nodules: pd.DataFrame | None
    excluded: pd.DataFrame | None
    threshold: float
    resamples: int
    seed: int
    crop_ids: Collection[str] = ()

    @property
    def has_froc(self) -> bool:
        """Whether the evaluation includes a FROC curve."""
        return self.nodules is not None and self.task != "malignancy"

    def compute_curve(self, predictions: pd.DataFrame, scan_ids: Sequence[str]) -> Froc | None:
        """Returns the FROC curve of `predictions` on `scan_ids`: an estimate if some are crops, and None if all are."""
        is_whole_scan = ~pd.Index(scan_ids).isin(self.crop_ids)
        if not is_whole_scan.any():
            return None
        curve = froc(predictions, self.nodules, self.excluded, seriesuids=scan_ids)
        return curve if is_whole_scan.all() else EstimatedFroc.from_froc(curve, is_whole_scan)


@dataclasses.dataclass(frozen=True)
class Coverage:
    """The scans that an evaluation counts, and which of them a predictions file covers.

    Attributes:
        scans: The ids of the counted scans.
        uncovered: Counted scans with neither predictions nor a status that shows they were processed.
        unlisted: Scans with predictions that are not counted.
    """

    scans: list[str]
    uncovered: list[str]
    unlisted: list[str]

    @property
    def covered(self) -> list[str]:
        """The counted scans that are not `uncovered`."""
        return sorted(set(self.scans) - set(self.uncovered))


@dataclasses.dataclass
class EvaluationResult:
    """One predictions file's metrics, and the data for its plots and comparisons.

    Attributes:
        metrics: Its entries in metrics.json.
        warnings: Conditions that could bias the metrics.
        curve: Its FROC curve.
        precision_recall: Its precision-recall curve, if the predictions have diameters.
        errors: The outcome of each nodule and false positive.
        samples: A classifier's `label` and `score`, with the `seriesuid` and position of each sample.
    """

    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    curve: Froc | None = None
    precision_recall: PrecisionRecall | None = None
    errors: error_analysis.ErrorAnalysis = dataclasses.field(init=False)
    samples: pd.DataFrame | None = None


def compute_coverage(predicted_ids: Iterable[str], all_ids: set[str], scan_list: pd.DataFrame | None) -> Coverage:
    """Determines which scans count, and which of them have predictions.

    Args:
        predicted_ids: The scans that have predictions in this file.
        all_ids: The scans that have a nodule, or predictions in any file.
        scan_list: The scans to count, from `tables.read_scan_list`. If None, `all_ids` count.

    Returns:
        The coverage.
    """
    covered_ids, counted_ids = set(predicted_ids), all_ids
    if scan_list is not None:
        ids = scan_list["seriesuid"]
        status = scan_list.get("status", pd.Series("", scan_list.index)).str.lower()
        # Scouts and redundant reconstructions are listed as skipped, and would lower the false positives per scan.
        counted_ids = set(ids[(status != "skipped") | ids.isin(all_ids)])
        covered_ids |= set(ids[status.isin(_PROCESSED_STATUSES)])
    return Coverage(sorted(counted_ids), sorted(counted_ids - covered_ids), sorted(covered_ids - counted_ids))


def score_predictions(
    path: PathLike, predictions: pd.DataFrame, coverage: Coverage, ground_truth: GroundTruth
) -> EvaluationResult:
    """Computes the metrics of one predictions file.

    Args:
        path: The file's path, for error messages.
        predictions: Its rows.
        coverage: The scans that count.
        ground_truth: The reference data and settings.

    Returns:
        The metrics and warnings.

    Raises:
        InputError: If the task needs an AUC and the samples have only one class, or needs a FROC and has only crops.
    """
    result = EvaluationResult(warnings=_list_coverage_warnings(coverage))
    predictions = predictions[predictions["seriesuid"].isin(coverage.scans)]
    if ground_truth.task != "detection":
        _add_classification_metrics(result, path, predictions, coverage, ground_truth)
    if ground_truth.has_froc:
        _add_froc_metrics(result, predictions, coverage, ground_truth)
    _add_exposure_metrics(result, predictions, coverage, ground_truth)
    result.metrics["scans_without_predictions"] = coverage.uncovered
    return result


def _add_classification_metrics(
    result: EvaluationResult, path: PathLike, predictions: pd.DataFrame, coverage: Coverage, ground_truth: GroundTruth
) -> None:
    nodules, threshold = ground_truth.nodules, ground_truth.threshold
    if ground_truth.task == "malignancy" and nodules is not None:
        samples, details = _build_malignancy_samples(predictions, nodules[nodules["seriesuid"].isin(coverage.scans)])
    else:
        samples, details = _build_candidate_samples(predictions, nodules, ground_truth.excluded)
    labels, scores = samples["label"], samples["score"]
    if labels.nunique() < 2:
        received = f"{labels.sum()} of {len(labels)} {_POSITIVE_CLASSES[ground_truth.task]}"
        raise InputError(path, f"an AUC needs both classes, but {received}")
    metrics = classification(
        labels, scores, threshold=threshold, resamples=ground_truth.resamples, seed=ground_truth.seed
    )
    metrics["counts"] |= details.pop("counts")
    result.samples = samples
    rated_nodules = nodules if ground_truth.task == "malignancy" else None
    result.errors = error_analysis.analyze_classifications(samples, rated_nodules, threshold)
    result.metrics |= {"auc": metrics["auc"], "classification": metrics | details}
    if not scores.between(0, 1).all():
        result.warnings.append(
            f"the scores are not all between 0 and 1: check that --threshold={threshold:g} is on their scale"
        )


def _add_froc_metrics(
    result: EvaluationResult, predictions: pd.DataFrame, coverage: Coverage, ground_truth: GroundTruth
) -> None:
    curve = result.curve = ground_truth.compute_curve(predictions, coverage.scans)
    if curve is None or (nodules := ground_truth.nodules) is None:
        cause = "a CPM needs a whole, fully read scan, and all scans are crops or partly read"
        if ground_truth.task == "detection":
            raise InputError(None, cause)
        result.warnings.append(cause)
        return
    nodules = nodules[nodules["seriesuid"].isin(coverage.scans)]
    result.errors = error_analysis.analyze_detections(curve, predictions, nodules, ground_truth.threshold)
    metrics = curve.summary(resamples=ground_truth.resamples, seed=ground_truth.seed)
    metrics["at_threshold"] = curve.compute_operating_point(ground_truth.threshold)
    result.warnings += _list_curve_warnings(curve)
    if coverage.uncovered and (covered_curve := ground_truth.compute_curve(predictions, coverage.covered)):
        metrics["cpm_of_covered_scans"] = covered_curve.cpm
        result.warnings.append(
            f"the CPM of {curve.cpm:.3f} includes the scans without predictions, whose "
            f"{curve.counts['nodules'] - covered_curve.counts['nodules']:,} nodules count as missed; on the other "
            f"{covered_curve.counts['scans']:,} scans it is {covered_curve.cpm:.3f}. If the model never processed "
            "them, pass a --seriesuids list without them"
        )
    result.metrics |= {"cpm": curve.cpm, "froc": metrics}
    diameters = _get_numeric_column(
        predictions.filter(["diameter_mm"]).add_prefix("predicted_"), "predicted_diameter_mm"
    )
    # Crops would add nodules without their scans' false positives, and inflate the precision.
    if (diameters > 0).all() and not isinstance(curve, EstimatedFroc):
        result.precision_recall = compute_precision_recall(
            predictions.assign(diameter_mm=diameters), nodules, ground_truth.excluded, seriesuids=coverage.scans
        )
        summary = result.precision_recall.summarize(resamples=ground_truth.resamples, seed=ground_truth.seed)
        result.metrics |= {"average_precision": summary["average_precision"], "precision_recall": summary}


def _add_exposure_metrics(
    result: EvaluationResult, predictions: pd.DataFrame, coverage: Coverage, ground_truth: GroundTruth
) -> None:
    """Adds separate metrics for the training scans, which have 1 in the `seen` column, and for the other scans."""
    flags = tables.numeric_columns(predictions[predictions.columns.intersection(["seen"])]).get("seen")
    training_ids = set() if flags is None else set(predictions.loc[flags == 1, "seriesuid"])
    if not training_ids:
        return
    nodules, by_exposure = ground_truth.nodules, result.metrics.setdefault("by_exposure", {})
    for name, scan_ids in {"unseen": sorted(set(coverage.scans) - training_ids), "seen": sorted(training_ids)}.items():
        metrics: dict[str, float] = {"scans": len(scan_ids)}
        by_exposure[name] = metrics
        if result.samples is not None:
            samples = result.samples[result.samples["seriesuid"].isin(scan_ids)]
            if samples["label"].nunique() == 2:
                metrics["auc"] = compute_auc(samples["label"], samples["score"])
        has_nodules = ground_truth.has_froc and nodules is not None and nodules["seriesuid"].isin(scan_ids).any()
        if has_nodules and (curve := ground_truth.compute_curve(predictions, scan_ids)):
            metrics["cpm"] = curve.cpm
    result.warnings.append(
        f"the model trained on {len(training_ids):,} of these scans: report only the metrics of the unseen scans"
    )


def _build_candidate_samples(
    predictions: pd.DataFrame, nodules: pd.DataFrame | None, excluded: pd.DataFrame | None
) -> _LabelledSamples:
    labels = label_candidates(predictions, nodules, excluded)
    samples, is_ignored = predictions.assign(label=labels, score=predictions["probability"]), labels == IGNORED
    label_source = "class column" if "class" in predictions else "hit rule"
    return samples[~is_ignored], {"labels_from": label_source, "counts": {"on_excluded": int(is_ignored.sum())}}


def _build_malignancy_samples(predictions: pd.DataFrame, nodules: pd.DataFrame) -> _LabelledSamples:
    """Gives each malignant or benign nodule the malignancy score of its most probable prediction."""
    # `scan` writes scores from 0 to 1 in `malignancy`. `score` writes them in `probability`, and may copy the
    # readers' ratings, from 1 to 5, into `malignancy`.
    scores, score_column = predictions["probability"].to_numpy(), "probability"
    if "malignancy" in predictions and not (malignancy := _get_numeric_column(predictions, "malignancy")).gt(1).any():
        scores, score_column = malignancy.to_numpy(), "malignancy"
    nodule_scores = np.full(len(nodules), np.nan)
    for prediction_rows, nodule_rows in iter_hit_pairs(predictions, nodules):
        order = np.argsort(predictions["probability"].to_numpy()[prediction_rows], kind="stable")
        nodule_scores[nodule_rows[order]] = scores[prediction_rows[order]]
    malignant = _get_numeric_column(nodules, "malignant")
    margin = (malignant - 0.5).fillna(_get_numeric_column(nodules, "malignancy") - 3)
    samples = nodules[["seriesuid", *tables.POSITION]].assign(label=margin > 0, score=nodule_scores)[margin.abs() > 0]
    counts = {
        "without_score": int(samples["score"].isna().sum()),
        "by_rating": int(malignant[samples.index].isna().sum()),
    }
    return samples.dropna(), {"labels_from": "annotations", "scores_from": score_column, "counts": counts}


def _get_numeric_column(table: pd.DataFrame, name: str) -> pd.Series:
    return tables.numeric_columns(table).get(name, pd.Series(np.nan, table.index))


def _list_coverage_warnings(coverage: Coverage) -> list[str]:
    warnings = []
    if unlisted := coverage.unlisted:
        warnings.append(f"predictions for {len(unlisted):,} unlisted scans are left out: {_format_ids(unlisted)}")
    if coverage.uncovered:
        warnings.append(
            f"the predictions cover only {len(coverage.covered):,} of {len(coverage.scans):,} scans; "
            f"there are none for {_format_ids(coverage.uncovered)}"
        )
    return warnings


def _list_curve_warnings(curve: Froc) -> list[str]:
    warnings = []
    if not curve.counts["hits"] and curve.counts["marks"]:
        warnings.append("no prediction hits a nodule: positions must be LPS millimetres, not voxel or RAS coordinates")
    if (max_rate := curve.max_false_positives_per_scan) < FROC_RATES[-1]:
        warnings.append(
            f"the curve ends at {max_rate:.3g} FP/scan, before {FROC_RATES[-1]:g}, and is extrapolated as constant; "
            "include the low-scoring predictions, or the CPM may be too low"
        )
    return warnings


def _format_ids(ids: list[str]) -> str:
    return repr(ids[0]) + (f" and {len(ids) - 1:,} more" if len(ids) > 1 else "")
