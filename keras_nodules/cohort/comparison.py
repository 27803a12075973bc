"""The `compare` command: validates that its inputs are successive scans, and reports their comparisons."""

import collections
import dataclasses
import datetime
from collections.abc import Callable, Collection, Sequence

from keras_nodules import cad, ct, tables
from keras_nodules.cad import changes
from keras_nodules.cohort.options import Options
from keras_nodules.cohort.runner import Searcher, read_patients
from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import PathLike
from keras_nodules.store import Store
from keras_nodules.store.results import select_primary
from keras_nodules.tables import scan_inputs
from keras_nodules.tables.scan_inputs import ScanInput


@dataclasses.dataclass(frozen=True)
class ComparisonInputs:
    """The validated arguments of `compare`.

    Attributes:
        scans: All scans to process.
        skipped: The inputs that are no scans.
        current_ids: The scans that have an earlier one among `scans`.
        days: For a prior and a current study, the interval between them. None for a cohort.
    """

    scans: list[ScanInput]
    skipped: list[ct.Skipped]
    current_ids: set[str]
    days: float | None = None


def compare(
    paths: Sequence[PathLike],
    output: PathLike,
    options: Options,
    *,
    days: float | None = None,
    clinical: PathLike | None = None,
    vitals: PathLike | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    on_result: Callable[[cad.Changes | InputError], object] = lambda _: None,
) -> list[cad.Changes | InputError]:
    """Does all that the `compare` command does.

    Args:
        paths: A prior and a current study, or one manifest or directory whose scans have patients and dates.
        output: The results directory.
        options: The models and options.
        days: The interval between a prior and a current study, instead of the one between their dates.
        clinical: A CSV file of clinical features.
        vitals: A CSV file of wearable readings.
        overwrite: Whether to proceed although the directory has results of other models or settings.
        scheduler: The address of a Dask scheduler whose workers run inference.
        on_result: Receives each error as it occurs, and then each comparison.

    Returns:
        The values that `on_result` received.

    Raises:
        UsageError: The arguments are invalid, or incompatible with the results in `output`.
        InputError: The scans cannot be put in order, or another run is writing to `output`.

    Example:
        >>> (changes,) = cohort.compare(["path/to/2024", "path/to/2025"], "results", cohort.Options())
    """
    if "meter" not in options.cascade_config.cards or not options.lung_mask:
        raise UsageError("a comparison needs the lungs and a meter; received --nolung_mask or --meter=none")
    inputs = discover_inputs(paths, days, absolute=bool(scheduler))
    patients = read_patients(clinical, vitals, inputs.scans, inputs.skipped)
    results: list[cad.Changes | InputError] = []

    def add_result(result: cad.Findings | cad.Changes | InputError) -> None:
        if not isinstance(result, cad.Findings):
            results.append(result)
            on_result(result)

    searcher = Searcher(output, options, overwrite=overwrite, scheduler=scheduler, on_result=add_result)
    store = searcher.store
    with searcher.start_run(inputs.scans, has_patients=bool(patients), has_comparisons=True):
        searcher.add_skipped(inputs.skipped, inputs.scans)
        if inputs.days is None:
            for scan_id in inputs.current_ids:  # A patient's first scan here keeps a prior from an earlier command.
                store.pin_prior(scan_id, None)
        outcomes = searcher.add_scans(inputs.scans, patients, defer_follow_up=inputs.days is not None)
        processed_ids = [scan_id for scan_id, failure in outcomes.items() if not failure]
        current_ids = [scan_id for scan_id in processed_ids if scan_id in inputs.current_ids]
        if inputs.days is None:
            current_ids = [scan_id for scan_id in current_ids if store.require_scan(scan_id).is_primary]
        else:
            current_ids = _select_primary_id(store, current_ids)
            prior_ids = _select_primary_id(store, set(processed_ids) - inputs.current_ids)
            for current_id, prior_id in zip(current_ids, prior_ids, strict=False):
                store.pin_prior(current_id, (prior_id, inputs.days))
            searcher.update_conclusions(outcomes)
        for record in map(store.require_scan, current_ids):
            if record.conclusion and record.conclusion.changes and not record.follow_up_problem:
                add_result(record.conclusion.changes)
            else:
                cause = record.follow_up_problem or "its prior failed"
                add_result(InputError(None, f"scan {record.id} was processed but not compared, since {cause}"))
    return results


def discover_inputs(paths: Sequence[PathLike], days: float | None, *, absolute: bool = False) -> ComparisonInputs:
    """Lists and validates the inputs of `compare` without reading their voxels.

    Args:
        paths: A prior and a current study, or one manifest or directory.
        days: The interval between two studies, instead of the one between their dates.
        absolute: Whether to make paths absolute, for a cluster's workers.

    Returns:
        The inputs.

    Raises:
        UsageError: The number of paths or the interval is invalid, or two studies are of different patients.
        InputError: A path has no scan or several studies, or a scan of a cohort has no patient or date.
    """
    if len(paths) == 2 and not any(tables.FILE_NAME_PATTERN.search(str(path)) for path in paths):
        priors, currents = (_discover_study(path, absolute) for path in paths)
        current_ids = {item.id for item in currents}
        # Image files often have the same stem, as in 2023/ct.nii and 2024/ct.nii.
        priors = [
            dataclasses.replace(item, id=f"{item.id}-prior") if item.id in current_ids else item for item in priors
        ]
        days = changes.compute_interval_days(priors[0].headers, currents[0].headers, days)
        return ComparisonInputs(priors + currents, [], current_ids, days)
    if len(paths) != 1:
        raise UsageError(f"name a prior and a current scan, or one manifest; received {len(paths)} paths")
    if days is not None:
        raise UsageError("--days is for a prior and a current scan; a manifest gives each scan its date")
    scans, skipped = scan_inputs.discover_scans(paths, absolute=absolute, with_dates=True)
    if not (current_ids := _find_follow_up_scans(scans, paths[0])):
        cause = "no patient in it has two scans of different dates"
        raise skipped[0].error if skipped and not scans else InputError(paths[0], cause)
    return ComparisonInputs(scans, skipped, current_ids)


def _discover_study(path: PathLike, absolute: bool) -> list[ScanInput]:
    scans, skipped = scan_inputs.discover_scans([path], absolute=absolute)
    if failures := [item for item in skipped if item.failed or not scans]:
        raise failures[0].error
    studies = {(item.headers.patient_id, item.headers.study_uid or item.id, item.headers.study_date) for item in scans}
    if len(studies) > 1:
        cause = f"it holds {len(studies)} studies; name the directory of one"
        raise InputError(path, cause, ", ".join(item.id for item in scans))
    return scans


def _find_follow_up_scans(scans: Sequence[ScanInput], path: PathLike) -> set[str]:
    dates_by_patient: dict[str, dict[str, datetime.date]] = collections.defaultdict(dict)
    for item in scans:
        resolved = item if item.patient and item.date else item.resolve_source()
        date = item.date or resolved.headers.study_date
        if not (resolved.patient and date):
            missing_value = "date" if resolved.patient else "patient"
            cause = f"scan {item.id} needs a {missing_value}, from a manifest or its DICOM headers"
            raise InputError(path, cause, line=item.line)
        dates_by_patient[resolved.patient.casefold()][item.id] = date
    return {scan_id for dates in dates_by_patient.values() for scan_id in dates if dates[scan_id] > min(dates.values())}


def _select_primary_id(store: Store, scan_ids: Collection[str]) -> list[str]:
    """Returns the id of the series that stands for `scan_ids` as a list, which is empty if they are."""
    return [select_primary(list(map(store.require_scan, scan_ids))).id] if scan_ids else []
