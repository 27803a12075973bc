"""Inter-reader agreement: Cohen's kappa for each pair of readers, and Conger's kappa over all."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nodules.metrics import consensus, evaluation_output
from keras_nodules.metrics.evaluation import FORMAT_VERSION
from keras_nodules.storage import PathLike


def evaluate_agreement(paths: Sequence[PathLike], output: PathLike, *, overwrite: bool = False) -> dict[str, Any]:
    """Computes the agreement of the readers' blinded decisions and ratings, and writes metrics.json.

    Args:
        paths: Feedback files, directories of them, or results directories.
        output: The output directory.
        overwrite: Whether to replace a result of other files or settings.

    Returns:
        The content of metrics.json.

    Raises:
        InputError: If the feedback is empty or invalid.
        UsageError: If `output` holds another result.
    """
    rows = consensus.load_feedback(paths, blind=True)
    readers = sorted(set(rows["reader"]))
    by_reader, findings = consensus.aggregate_by_reader(rows), consensus.compute_consensus(rows)
    decisions, ratings = (by_reader[name].unstack().reindex(columns=readers) for name in ("accepted", "malignancy"))
    warnings = []
    if unnamed_readers := sorted(set(readers) & set(rows[".name"])):
        warnings.append(f"rows without a reader count as one additional reader per file: {', '.join(unnamed_readers)}")
    is_contradictory = decisions % 1 > 0
    if count := int(is_contradictory.to_numpy().sum()):
        warnings.append(f"{count:,} findings are left out, because one reader both accepted and rejected them")
    counts = {"scans": rows["seriesuid"].nunique(), "findings": len(findings)} | consensus.count_outcomes(findings)
    metrics: dict[str, Any] = {
        "readers": readers,
        "counts": counts,
        "verdicts": compute_kappas(decisions.mask(is_contradictory)),
        "ratings": compute_kappas(ratings),
    }
    result = {
        "format_version": FORMAT_VERSION,
        "task": "agreement",
        "kappa": metrics["verdicts"]["kappa"],
        "warnings": warnings,
        "agreement": metrics,
        "inputs": {"feedback": evaluation_output.get_display_names(paths)},
    }
    evaluation_output.write_result(output, result, {"feedback": paths}, overwrite=overwrite)
    return result


def compute_kappas(answers: pd.DataFrame) -> dict[str, Any]:
    """Computes kappa with quadratic weights, which for answers of 0 and 1 equals unweighted kappa.

    Args:
        answers: One column per reader and one row per finding. A pair is compared where neither value is NaN.

    Returns:
        Over all readers: `kappa`, the reason if it is `undefined`, and the counts of `findings`, `comparisons` and
        `agreed` comparisons. `pairs` has the same keys for each pair of `readers`.
    """
    by_pair = {pair: answers[list(pair)].dropna().to_numpy(float) for pair in itertools.combinations(answers, 2)}
    pairs = [{"readers": list(pair)} | _compute_pooled_kappa([values], len(values)) for pair, values in by_pair.items()]
    return _compute_pooled_kappa(list(by_pair.values()), int((answers.count(axis=1) > 1).sum())) | {"pairs": pairs}


def _compute_pooled_kappa(pairs: list[np.ndarray], finding_count: int) -> dict[str, Any]:
    """Kappa is one minus the observed squared disagreement over that expected of independent readers."""
    answers = np.concatenate([np.empty((0, 2)), *pairs])
    differences = answers[:, 0] - answers[:, 1]
    expected = sum(len(pair) * (pair.var(0).sum() + np.ptp(pair.mean(0)) ** 2) for pair in pairs if len(pair))
    conditions = {
        "there is only one reader": not pairs,
        "no finding in common": not finding_count,
        "only one finding in common": finding_count == 1,
        "the answers never vary": np.isclose(expected, 0),
    }
    undefined_reason = next((reason for reason, applies in conditions.items() if applies), None)
    return {
        "kappa": None if undefined_reason else float(1 - np.sum(differences**2) / expected),
        "undefined": undefined_reason,
        "findings": finding_count,
        "comparisons": len(answers),
        "agreed": int(np.sum(differences == 0)),
    }
