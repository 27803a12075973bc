"""Selects each scan's prior, and keeps their comparison up to date."""

import dataclasses
import functools
import logging
import math

from keras_nodules import cad, ct, jobs, storage
from keras_nodules.cad import changes
from keras_nodules.cohort.options import Options
from keras_nodules.cohort.scan_loader import ScanLoader
from keras_nodules.ct import registration
from keras_nodules.errors import InputError, UsageError
from keras_nodules.report import comparison
from keras_nodules.store import ScanRecord, Store

# Each attempt costs a registration. The latest scan that needs no review is tried as well, however old it is.
_MAX_RECENT_PRIORS = 3

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Prior:
    record: ScanRecord
    days: float


def update_follow_up(store: Store, options: Options, loader: ScanLoader | None = None) -> list[str]:
    """Compares each scan whose follow-up is due with its prior, earliest first.

    The prior is the pinned one, or else the patient's latest earlier primary series that covers the findings. The
    outcome depends only on the stored scans, and not on their order of arrival. If a comparison fails, the scan keeps
    the one that it has, and its `follow_up_problem` gives the cause.

    Args:
        store: The results, whose lock the caller holds.
        options: The models. They are loaded only if a comparison is needed.
        loader: Reads the scans.

    Returns:
        The ids of the scans whose comparison was replaced or deleted.

    Raises:
        OSError: A comparison cannot be stored.
    """
    loader, updated_ids = loader or ScanLoader(store), []
    while record := store.get_next_follow_up():
        problem = ""
        try:
            with jobs.attribute_errors(None, "the comparison", propagate=(OSError,)):
                if _update_comparison(store, record, options, loader):
                    updated_ids.append(record.id)
        except InputError as error:
            problem = error.cause
            _log.debug("scan %s was not compared with its prior: %s", record.key, error)
        store.finish_follow_up(record.id, problem)
    return list(dict.fromkeys(updated_ids))


def _update_comparison(store: Store, record: ScanRecord, options: Options, loader: ScanLoader) -> bool:
    """Returns whether the stored comparison was replaced."""
    priors = _list_priors(store, record)
    if not priors:
        store.save_comparison(record.id, None)
        return record.comparison is not None
    selection = storage.hash_json([(prior.record.id, prior.days, prior.record.metadata.origin) for prior in priors])
    rows = store.query("SELECT selection FROM comparisons WHERE scan_id = ? AND NOT is_stale", record.id)
    reusable = record.comparison if rows else None
    if rows and rows[0]["selection"] == selection:
        return False

    segment_lungs = functools.cache(lambda: ct.lungs(loader.load(record.id)))
    attempts, errors = [], []
    for prior in priors:
        try:
            if reusable and (reusable.prior_id, reusable.days) == (prior.record.id, prior.days):
                attempts.append(reusable)
            else:
                attempts.append(_compare_scans(prior, record, options, loader, segment_lungs()))
        except InputError as error:
            errors.append(error)
            continue
        if not _count_uncovered(attempts[-1], prior.record):
            break
    if not attempts:
        raise errors[0]
    records = {prior.record.id: prior.record for prior in priors}
    selected = min(attempts, key=lambda attempt: _count_uncovered(attempt, records[attempt.prior_id]))
    if selected is reusable:
        store.execute("UPDATE comparisons SET selection = ? WHERE scan_id = ?", "" if errors else selection, record.id)
    else:
        images = comparison.build_images(selected, loader.load(selected.prior_id), loader.load(record.id))
        store.save_comparison(record.id, selected, images, "" if errors else selection)
    return selected is not reusable


def _list_priors(store: Store, record: ScanRecord) -> list[_Prior]:
    """Returns the candidates for the prior of `record`, in the order in which they are tried."""
    if not _is_comparable(record):
        return []
    if pinned := store.get_pinned_prior(record.id):
        prior = store.get_scan(pinned[0])
        return [_Prior(prior, pinned[1])] if prior else []
    if not (record.is_primary and (date := record.metadata.date)):
        return []
    earlier_scans = store.list_earlier_scans(record.id)
    complete_scans = [scan for scan in earlier_scans if scan[1] == "ok"]
    return [
        _Prior(prior, (date - prior.metadata.date).days)
        for prior_id, _ in dict.fromkeys(earlier_scans[:_MAX_RECENT_PRIORS] + complete_scans[:1])
        if (prior := store.get_scan(prior_id))
        and prior.metadata.date
        and _is_comparable(prior)
        and record.id not in store.list_ancestors(prior_id)  # A pinned pair can contradict the dates.
    ]


def _is_comparable(record: ScanRecord) -> bool:
    return record.settings.get("meter", "none") != "none" and record.settings.get("lung_mask", True)


def _compare_scans(
    prior: _Prior, record: ScanRecord, options: Options, loader: ScanLoader, lungs: ct.Lungs
) -> cad.Changes:
    assert prior.record.conclusion is not None and prior.record.findings is not None and record.findings is not None
    scan = loader.load(record.id)
    try:
        prior_scan = loader.load(prior.record.id)
    except InputError as error:
        raise InputError(error.path, f"its prior cannot be read: {error.cause}", error.detail) from error
    try:
        return changes.compare(
            *(prior_scan, prior.record.findings, scan, record.findings, options.load_cascade()),
            days=prior.days,
            earlier=prior.record.conclusion.changes,
            lungs=lungs,
        )
    except UsageError as error:
        raise InputError(None, str(error)) from error


def _count_uncovered(attempt: cad.Changes, prior: ScanRecord) -> float:
    """Returns how many current findings have no known position in the prior. With 0, the prior covers them."""
    if attempt.quality < registration.MIN_QUALITY:
        return math.inf
    if not attempt.findings:  # Only a complete prior can show that a nodule is gone.
        return prior.status != "ok"
    return sum(bool(nodule.finding) and not (nodule.before or nodule.place) for nodule in attempt)
