"""Runs inference on one scan, and stores its result."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_nodules import __version__, cad, clinical, ct, jobs, storage, zoo
from keras_nodules.cad import lobes
from keras_nodules.cohort.identifiers import get_identifiers
from keras_nodules.cohort.options import Options
from keras_nodules.cohort.scan_loader import ScanLoader
from keras_nodules.ct.io import discovery
from keras_nodules.ct.source import Identifiers
from keras_nodules.errors import InputError, UsageError
from keras_nodules.jobs import source_index
from keras_nodules.report import html_writer, scan_files
from keras_nodules.report.formats import FORMATS
from keras_nodules.store import Outcome, ScanMetadata, ScanRecord, Store, exports, serialization
from keras_nodules.tables.scan_inputs import ScanInput


@dataclasses.dataclass(frozen=True)
class Inference:
    """The value of an `InferenceJob`.

    Attributes:
        record: The findings, identifiers and metadata.
        images: The images of the scan's page.
        cache: The detector's candidates, and the key under which they remain valid.
        address: The scan's entry for the source index.
        scan: The voxels, unless the job ran on a cluster.
        reports: If it did, the reports that it staged there instead.
    """

    record: ScanRecord
    images: Mapping[str, Any]
    cache: Mapping[str, Any]
    address: list[str]
    scan: ct.Scan | None = None
    reports: scan_files.StagedReports | None = None


@dataclasses.dataclass(frozen=True)
class InferenceJob(jobs.Job):
    """Computes a scan's findings and page images. It does not open the database, so a cluster can run it.

    Attributes:
        options: The models and options.
        directory: The results directory.
        patients: The clinical features by scan id.
        caches: The stored `cache` of each scan that has one, so that a new threshold needs no new detection.
        origins: The stored origin of each scan whose result must not be replaced by that of another scan.
        is_remote: Whether the job runs on a cluster.
        formats: The report formats. Unpickling them makes a cluster's workers import the user's own.
    """

    options: Options
    directory: Path
    patients: Mapping[str, clinical.Patient]
    caches: dict[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    origins: dict[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    is_remote: bool = False
    formats: tuple = dataclasses.field(default_factory=lambda: tuple(FORMATS.values()))

    def restrict_to_scan(self, item: ScanInput) -> Self:
        """Returns the job with only the values for `item`."""
        fields: dict[str, Any] = {name: getattr(self, name) for name in ("patients", "caches", "origins")}
        fields = {name: {item.id: values[item.id]} if item.id in values else {} for name, values in fields.items()}
        return dataclasses.replace(self, **fields)

    def get_settings(self, item: ScanInput) -> list:
        """Returns all options and manifest values that determine the stored result of `item`."""
        options = self.options
        manifest_values = [item.source_seriesuid, item.columns.get("patient"), str(item.date)]
        identifiers = options.identifiers and get_identifiers(options, Identifiers(), item.columns)
        inputs = repr(self.patients.get(item.id)), repr(options.cascade_config.calibration)
        return [options.settings, *inputs, *manifest_values, identifiers, list(FORMATS)]

    def set_up(self) -> None:
        """Loads the networks."""
        self.options.load_cascade()

    def __call__(self, item: ScanInput, scan: ct.Scan) -> Inference:
        """Runs the cascade on `scan`, the voxels of `item`."""
        options, origin = self.options, self.origins.get(item.id)
        if origin and not source_index.Origin.from_scan(scan).is_same_scan(source_index.Origin(**origin)):
            cause = "the output has another scan's results under this id; give it its own in a manifest, or --overwrite"
            raise InputError(item.path, cause)
        lungs = ct.lungs(scan) if options.lung_mask else None
        findings, cache = self._compute_findings(item, scan, lungs)
        # A blank cell in a manifest's patient column stands for the PatientID.
        patient = item.columns["patient"] or scan.identifiers.patient_id if "patient" in item.columns else ""
        record = ScanRecord(
            id=item.id,
            status=Outcome.from_findings(findings).status,
            identifiers=get_identifiers(options, scan.identifiers, item.columns),
            metadata=ScanMetadata.from_scan(scan, self.directory, lungs).add_manifest(patient, item.date),
            findings=serialization.from_dict(serialization.to_dict(findings)),
        )
        images = html_writer.build_scan_images(findings, scan)
        inference = Inference(record, images, cache, source_index.get_address(scan))
        if self.is_remote:
            reports = scan_files.stage_reports(self.directory, record, lambda: scan, images)
            return dataclasses.replace(inference, reports=reports)
        return dataclasses.replace(inference, scan=scan)

    def _compute_findings(
        self, item: ScanInput, scan: ct.Scan, lungs: ct.Lungs | None
    ) -> tuple[cad.Findings, dict[str, Any]]:
        options, cascade, cache = self.options, self.options.load_cascade(), self.caches.get(item.id, {})
        stages = [options.settings[name] for name in ("detector", "reducer", "lung_mask")]
        detection_key = storage.hash_json([__version__, stages, item.compute_fingerprint()])
        if cache.get("detection_key") == detection_key:
            candidate_rows = np.reshape(cache["candidates"], (-1, 5))
        else:
            candidate_rows = cascade.detect_candidates(scan, lungs)
        findings = cascade.build_findings(scan, lungs, candidate_rows, patient=self.patients.get(item.id))
        seen = zoo.has_any_seen(cascade.cards.values(), item.collect_ids(scan))
        findings = dataclasses.replace(findings, seen=seen, guideline=options.guideline)
        if item.lobes:
            findings = lobes.named(findings, scan, item.lobes)
        return findings, {"detection_key": detection_key, "candidates": candidate_rows.tolist()}


def process_scan(
    store: Store,
    item: ScanInput,
    options: Options,
    *,
    patient: clinical.Patient | None = None,
    overwrite: bool = False,
    loader: ScanLoader | None = None,
) -> Outcome:
    """Reads one scan in this process, runs inference and stores the result, unless the stored one is up to date.

    Call `update_follow_up` and `report.export_scans` afterwards.

    Args:
        store: The results, whose lock the caller holds.
        item: The scan.
        options: The models and options.
        patient: The scan's clinical features.
        overwrite: Whether to replace a result of other settings, or of another scan with this id.
        loader: Receives the voxels, so that the comparison and the reports need not read them again.

    Returns:
        The outcome. If its status is `failed`, an earlier result of the scan is kept.

    Raises:
        OSError: The result cannot be stored.

    Example:
        >>> with (store := open_store("results")).lock():
        ...     outcome = process_scan(store, ScanInput("a", "path/to/scan"), options, loader=loader)
        ...     update_follow_up(store, options, loader)
        ...     report.export_scans(store, loader.load)
    """
    if not overwrite and (record := store.get_scan(item.id)):
        try:
            require_replaceable(store, record, options, has_patient=patient is not None)
        except UsageError:
            return Outcome(item.id, "failed", "it has a result with other settings, which only --overwrite replaces")
    job = InferenceJob(options, store.directory, {item.id: patient} if patient else {})
    cache_key = jobs.compute_cache_key(job, item)
    if reuse_result(store, job, item, cache_key, overwrite=overwrite):
        return store.require_scan(item.id).outcome
    job.set_up()
    return save_inference(store, job, jobs.process_scan(job, item, item.read_scan), cache_key, loader)


def require_replaceable(store: Store, record: ScanRecord, options: Options, *, has_patient: bool) -> None:
    """Raises `UsageError` if a run with `options` would change the settings of `record`, or drop some of its data."""
    if record.findings is None:
        return
    storage.require_same_settings(store.directory, record.settings, options.settings)
    for flag, is_dropped in [
        ("--clinical or --vitals", record.findings.assessment and not has_patient),
        ("--identifiers", record.identifiers and not options.identifiers),
    ]:
        if is_dropped:
            raise UsageError(f"{store.directory}: its results were made with {flag}; give that again, or --overwrite")


def reuse_result(store: Store, job: InferenceJob, item: ScanInput, cache_key: str, *, overwrite: bool) -> bool:
    """Returns whether the stored result of `item` has `cache_key`. If not, gives `job` what it can reuse of it."""
    if not (record := store.get_scan(item.id)):
        return False
    cache = store.get_cache(item.id)
    if cache_key and cache.get("key") == cache_key:
        if record.export_problem or exports.has_missing_exports(store, item.id):
            store.execute("UPDATE scans SET exported_hash = '' WHERE id = ?", item.id)
        if record.follow_up_problem:
            store.execute("UPDATE scans SET follow_up_due = true WHERE id = ?", item.id)
        return True
    job.caches[item.id] = cache
    if record.metadata.origin and not overwrite:
        job.origins[item.id] = record.metadata.origin
    return False


def save_inference(
    store: Store, job: InferenceJob, result: jobs.Result, cache_key: str, loader: ScanLoader | None
) -> Outcome:
    """Stores the `result` of `job` under `cache_key`, gives its voxels to `loader`, and returns its outcome."""
    item = result.item
    if result.error:
        identifiers = get_identifiers(job.options, _read_identifiers(item), item.columns)
        store.save_status(item.id, "failed", result.error.cause, identifiers)
        return Outcome(item.id, "failed", result.error.cause, identifiers=identifiers)
    inference: Inference = result.value
    record = inference.record
    assert record.findings is not None
    source_index.store_address(inference.address)
    store.save_result(
        record.findings,
        identifiers=record.identifiers,
        metadata=record.metadata,
        images=inference.images,
        settings={"lung_mask": job.options.lung_mask},
        cache={**inference.cache, "key": cache_key},
    )
    if inference.scan and loader:
        loader.add(inference.scan)
    if inference.reports:  # If a comparison or a reading changes the conclusion, these are stale, and are replaced.
        scan_files.publish_reports(store, item.id, inference.reports)
    return Outcome.from_findings(record.findings, record.identifiers)


def _read_identifiers(item: ScanInput) -> Identifiers:
    """Returns the header identifiers of a scan that failed, unless its files are of several patients."""
    if not isinstance(item.source, str):
        return item.headers
    sources, skipped = discovery.list_entries(item.source)
    headers = [source.identifiers for source in sources] + [entry.identifiers for entry in skipped]
    headers = [identifiers for identifiers in headers if identifiers.series_uid]
    return headers[0] if len({identifiers.patient_id for identifiers in headers}) == 1 else Identifiers()
