"""Adds a cohort of scans to a results directory."""

import contextlib
import datetime
import itertools
import json
import logging
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path

from keras_nodules import cad, clinical, ct, jobs, report
from keras_nodules.cohort import identifiers, inference
from keras_nodules.cohort.follow_up import update_follow_up
from keras_nodules.cohort.options import Options
from keras_nodules.cohort.scan_loader import ScanLoader, index_scans
from keras_nodules.errors import InputError, UsageError
from keras_nodules.report import table_export
from keras_nodules.storage import PathLike
from keras_nodules.store import Outcome, Store
from keras_nodules.tables import results_database, scan_inputs
from keras_nodules.tables.scan_inputs import ScanInput

type RunOutcomes = dict[str, Outcome | None]
type ResultCallback = Callable[[cad.Findings | InputError], object]

_log = logging.getLogger(__name__)


def search(
    paths: Sequence[PathLike],
    output: PathLike,
    options: Options,
    *,
    clinical: PathLike | None = None,
    vitals: PathLike | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    on_result: ResultCallback = lambda _: None,
) -> list[Outcome]:
    """Does all that the `scan` command does: inference, comparison with priors, and the exports.

    Args:
        paths: DICOM directories, image files, directories that contain those, and manifests.
        output: The results directory.
        options: The models and options.
        clinical: A CSV file of clinical features.
        vitals: A CSV file of wearable readings.
        overwrite: Whether to proceed although the directory has results of other models or settings.
        scheduler: The address of a Dask scheduler whose workers run inference.
        on_result: Receives each scan's findings or error as soon as it is known.

    Returns:
        The outcome of each input in this run.

    Raises:
        UsageError: The options are invalid, or incompatible with the results in `output`.
        InputError: A manifest or a clinical file is invalid, or another run is writing to `output`.

    Example:
        >>> outcomes = cohort.search(["path/to/scans"], "results", cohort.Options(threshold=0.5))
    """
    searcher = Searcher(output, options, overwrite=overwrite, scheduler=scheduler, on_result=on_result)
    outcomes = searcher.add_paths(paths, clinical, vitals)
    return [outcome or searcher.store.require_scan(scan_id).outcome for scan_id, outcome in outcomes.items()]


def read_patients(
    clinical_path: PathLike | None,
    vitals_path: PathLike | None,
    scans: Sequence[ScanInput],
    skipped: Sequence[ct.Skipped] = (),
) -> dict[str, clinical.Patient]:
    """Returns the clinical features by scan id. A row's `patient` is the manifest's, or else DICOM's PatientID."""
    if not clinical_path and not vitals_path:
        return {}
    patient_ids = {item.id: "" for item in skipped if item.id}
    patient_ids |= {item.id: item.patient or item.resolve_source().patient for item in scans}
    return clinical.read(clinical_path, vitals_path, patient_ids)


class Searcher:
    """Adds scans to one results directory with one set of options. `search` and `compare` are built on it.

    Args:
        output: The results directory.
        options: The models and options.
        overwrite: Whether to proceed although the directory has results of other models or settings.
        scheduler: The address of a Dask scheduler whose workers run inference.
        on_result: Receives each scan's findings or error as soon as it is known.

    Attributes:
        store: The results. `open_output` creates or migrates them.

    Example:
        >>> cohort.Searcher("results", cohort.Options(), on_result=print).add_paths(["path/to/scans"])
    """

    def __init__(
        self,
        output: PathLike,
        options: Options,
        *,
        overwrite: bool = False,
        scheduler: str | None = None,
        on_result: ResultCallback = lambda _: None,
    ) -> None:
        self.store, self.options = Store(output), options
        self._overwrite, self._scheduler, self._on_result = overwrite, scheduler, on_result
        self._loader = ScanLoader(self.store)

    def add_paths(
        self, paths: Sequence[PathLike], clinical_path: PathLike | None = None, vitals_path: PathLike | None = None
    ) -> RunOutcomes:
        """Does what `search` does, without loading the results back into memory.

        Args:
            paths: DICOM directories, image files, directories that contain those, and manifests.
            clinical_path: A CSV file of clinical features.
            vitals_path: A CSV file of wearable readings.

        Returns:
            By id, the outcome of each input that failed or was skipped, and None for a scan with a current result.
        """
        if "malignancy" not in self.options.cascade_config.cards and (clinical_path or vitals_path):
            raise UsageError("--clinical and --vitals need a malignancy model; received --malignancy=none")
        scans, skipped = scan_inputs.discover_scans(paths, absolute=bool(self._scheduler), with_dates=True)
        skipped = [item for item in skipped if item.failed or not _is_results_file(Path(item.path), self.store)]
        patients = read_patients(clinical_path, vitals_path, scans, skipped)
        if not any(Path(path).exists() for path in paths) and self.store.path.exists():
            return dict(self._report_skipped(skipped, scans))  # A mistyped path must not add a row to the cohort.
        with self.start_run(scans, has_patients=bool(patients)):
            skipped_outcomes = self.add_skipped(skipped, scans)
            return self.add_scans(scans, patients) | skipped_outcomes

    def open_output(
        self, scan_ids: Sequence[str] = (), *, has_patients: bool = False, has_comparisons: bool = False
    ) -> Store:
        """Creates or migrates the results, and checks that the run may write to them.

        Args:
            scan_ids: The scans that the run will process.
            has_patients: Whether the run has clinical features.
            has_comparisons: Whether the run always writes the list of comparisons.

        Returns:
            `store`.

        Raises:
            UsageError: The run would replace a file of the user's or, without `overwrite`, results of other settings.
        """
        settings = self.options.settings  # It validates the options, also with `overwrite`.
        store = report.open_output(
            self.store.directory,
            {} if self._overwrite else settings,
            has_clinical=has_patients,
            has_comparisons=has_comparisons,
        )
        with store.keep_open():
            for record in () if self._overwrite else filter(None, map(store.get_scan, scan_ids)):
                inference.require_replaceable(store, record, self.options, has_patient=has_patients)
        return store

    @contextlib.contextmanager
    def start_run(
        self, scans: Sequence[ScanInput], *, has_patients: bool = False, has_comparisons: bool = False
    ) -> Iterator[None]:
        """Checks and locks the directory for adding `scans`, and exports the tables when the block ends.

        The keyword arguments are those of `open_output`.
        """
        identifiers.require_identifier_columns(self.options.identifier_columns, scans)
        scan_ids = [item.id for item in scans]
        self.open_output(has_patients=has_patients, has_comparisons=has_comparisons)
        with self.store.lock(), self.store.keep_open():
            # With the lock, so that no other run can store results of other settings after the check.
            self.open_output(scan_ids, has_patients=has_patients, has_comparisons=has_comparisons)
            try:
                index_scans(self.store)
                yield
            finally:
                report.export_tables(self.store, with_comparisons=has_comparisons)

    def add_skipped(self, skipped: Sequence[ct.Skipped], scans: Sequence[ScanInput]) -> dict[str, Outcome]:
        """Lists the `skipped` inputs under ids that differ from those of `scans`, and returns their outcomes."""
        outcomes = self._report_skipped(skipped, scans)
        with self.store.transaction():
            # No later outcome could replace the previous run's inputs without an id.
            for row in self.store.query("SELECT id FROM scans WHERE id GLOB '(no id *)' AND study ISNULL"):
                self.store.delete_scan(row["id"])
            for outcome in outcomes.values():
                self.store.save_status(outcome.id, outcome.status, outcome.reason, outcome.identifiers)
        return outcomes

    def add_scans(
        self, scans: Sequence[ScanInput], patients: Mapping[str, clinical.Patient], *, defer_follow_up: bool = False
    ) -> RunOutcomes:
        """Processes the scans that have no current result. Call it inside `start_run`.

        Args:
            scans: The scans.
            patients: The clinical features by scan id.
            defer_follow_up: Whether the caller will call `update_conclusions` itself.

        Returns:
            By id, the outcome of each scan that failed, and None for the others.
        """
        store, outcomes = self.store, dict[str, Outcome | None].fromkeys(item.id for item in scans)
        job = inference.InferenceJob(self.options, store.directory, patients, is_remote=bool(self._scheduler))
        cache_keys = {item.id: jobs.compute_cache_key(job, item) for item in scans}
        cached_ids = [
            item.id
            for item in scans
            if inference.reuse_result(store, job, item, cache_keys[item.id], overwrite=self._overwrite)
        ]
        pending_ids = outcomes.keys() - cached_ids
        pending_scans = [item for item in scans if item.id in pending_ids]
        self._list_pending(pending_scans)

        def report_results(scan_ids: Sequence[str]) -> None:
            errors = {} if defer_follow_up else self.update_conclusions(outcomes)
            for record in map(store.require_scan, scan_ids):
                if error := errors.get(record.id):
                    outcomes[record.id] = Outcome(record.id, "failed", error.cause, identifiers=record.identifiers)
                elif record.conclusion:
                    self._on_result(record.conclusion.findings)

        report_results(cached_ids)
        for result in jobs.run_job(
            job, _sort_by_timepoint(pending_scans), name="scan", cached_count=len(cached_ids), scheduler=self._scheduler
        ):
            outcome = inference.save_inference(store, job, result, cache_keys[result.item.id], self._loader)
            if result.error:
                outcomes[outcome.id] = outcome
                self._on_result(result.error)
            else:
                report_results([outcome.id])
        failed_records = (store.require_scan(scan_id) for scan_id, outcome in outcomes.items() if outcome)
        self._warn_of_kept_results(sum(record.findings is not None for record in failed_records))
        return outcomes

    def update_conclusions(self, scan_ids: Container[str]) -> dict[str, InputError]:
        """Updates all stale comparisons and reports.

        Args:
            scan_ids: The scans of this run. A failed export is an error for those, and a warning for any other.

        Returns:
            The export errors by scan id.
        """
        update_follow_up(self.store, self.options, self._loader)
        errors = report.export_scans(self.store, self._loader.load)
        for scan_id, error in errors.items():
            problem = InputError(None, f"scan {scan_id} has stale reports: {error.cause}", error.detail)
            self._on_result(problem) if scan_id in scan_ids else _log.warning(problem)
        return errors

    def _report_skipped(self, skipped: Sequence[ct.Skipped], scans: Sequence[ScanInput]) -> dict[str, Outcome]:
        # A path cannot stand in for a missing id, since directories are often named after patients.
        placeholder_ids = (f"(no id {number})" for number in itertools.count(1))
        outcomes, reserved_ids = dict[str, Outcome](), {"", *(item.id for item in scans)}
        for item in skipped:
            self._on_result(item.error) if item.failed else _log.info(item)
            scan_id = scan_inputs.sanitize_id(item.id)
            scan_id = next(placeholder_ids) if scan_id in reserved_ids or scan_id in outcomes else scan_id
            values = identifiers.get_identifiers(self.options, item.identifiers)
            outcomes[scan_id] = Outcome(scan_id, "failed" if item.failed else "skipped", item.reason, None, values)
        return outcomes

    def _list_pending(self, scans: Sequence[ScanInput]) -> None:
        """Lists `scans` as `not run`, so that the tables of a killed run show what it has left undone."""
        with self.store.transaction():
            for item in scans:
                values = identifiers.get_identifiers(self.options, item.headers, item.columns)
                self.store.save_status(item.id, "not run", identifiers=values)
        if len(scans) > 1:
            report.export_tables(self.store)

    def _warn_of_kept_results(self, failed_count: int) -> None:
        if failed_count:
            _log.warning("%d of the scans that failed keep the results of an earlier run", failed_count)
        settings = self.options.settings
        rows = self.store.query("SELECT settings, count(*) FROM results GROUP BY settings")
        if other_count := sum(count for text, count in rows if settings | json.loads(text) != settings):
            _log.warning("%d scans in %s keep results of other models or settings", other_count, self.store.directory)
        [(uncompared_count,)] = self.store.query("SELECT count(*) FROM scans WHERE follow_up_problem != ''")
        if uncompared_count:
            _log.warning(
                "%d scans could not be compared with their priors; index.html gives the causes", uncompared_count
            )


def _sort_by_timepoint(scans: Sequence[ScanInput]) -> list[ScanInput]:
    """Groups each patient's scans by ascending date, so that no comparison is repeated and the prior is in memory."""
    first_indices: dict[str, int] = {}
    sort_keys = {
        item.id: (
            first_indices.setdefault(item.patient.casefold(), index) if item.patient else index,
            item.date or item.headers.study_date or datetime.date.min,
        )
        for index, item in enumerate(scans)
    }
    return sorted(scans, key=lambda item: sort_keys[item.id])


def _is_results_file(path: Path, store: Store) -> bool:
    """Detects the directory's own files, which may lie among the scans."""
    names = (*table_export.list_filenames(), results_database.READINGS_FILE_NAME, store.path.name)
    return path.absolute().parent == store.directory and path.name.startswith(names)
