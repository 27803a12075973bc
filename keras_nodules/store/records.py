"""The types in which the database returns a scan."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pydicom
import SimpleITK as sitk

from keras_nodules import __version__, assessment, ct, storage
from keras_nodules.cad import Changes, Findings
from keras_nodules.ct.io.dicom_tags import DAMAGED_DICOM_MESSAGE
from keras_nodules.ct.io.library_errors import convert_pydicom_errors
from keras_nodules.ct.source import Layout, convert_image_errors
from keras_nodules.jobs import source_index
from keras_nodules.store import serialization

SERVICE_DIRECTORY = ".pacs"
_READER_VERSION = f"{__version__} {sitk.__version__}"


def hash_identifier(*parts: object) -> str:
    """Returns a stable hash that stands for identifying or untrusted text, in the database or in a path."""
    return storage.hash_text(ascii(parts))[:32]


def get_scan_key(scan_id: str) -> str:
    """Returns the hash that stands for `scan_id` in URLs, since an id may be a file name that names a patient."""
    return storage.hash_json(scan_id)[:16]


def get_instance_reference(dataset: pydicom.Dataset) -> dict[str, str]:
    """Returns the UIDs, by keyword, with which another DICOM object references `dataset`."""
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
    return {keyword: str(getattr(dataset, keyword)) for keyword in keywords}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of processing one scan.

    Attributes:
        id: The scan's id.
        status: `ok`, `review`, `failed`, `skipped` or `not run`.
        reason: The explanation of a status other than `ok`.
        findings: None unless the status is `ok` or `review`.
        identifiers: The patient and study identifiers by column name. Empty unless they were requested.
    """

    id: str
    status: str
    reason: str = ""
    findings: Findings | None = None
    identifiers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_findings(cls, findings: Findings, identifiers: Mapping[str, str] | None = None) -> Outcome:
        """Returns the outcome of a processed scan, with the status `review` if `findings.review` has reasons."""
        status = "review" if findings.review else "ok"
        return cls(findings.scan_id, status, "; ".join(findings.review), findings, identifiers or {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScanMetadata:
    """What prior selection, series selection and loading need to know of a scan. The field names are stored keys.

    Attributes:
        manifest_patient: The hash of the manifest's case-folded `patient`.
        manifest_date: The manifest's date, as ISO 8601.
        header_patient: The hash of PatientID and birth date, since two hospitals can issue the same id.
        header_study: The hash of PatientID and StudyInstanceUID.
        header_date: The StudyDate, as ISO 8601.
        is_axial: Whether the stored slices are axial.
        slice_mm: The largest distance between neighbouring stored voxels.
        slice_count: The number of stored slices.
        lung_height_mm: The craniocaudal extent of the imaged lungs, or 0 if they were not segmented.
        lung_volume_ml: The volume of the imaged lungs, or 0 if they were not segmented.
        inbox_path: The files of a scan that the service received, relative to the results directory.
        origin: The fields of the scan's `source_index.Origin`.
        reader_version: The versions of the software that resampled the voxels of `origin`.
        needs_indexing: Whether the scan was migrated, and its headers have not been read since.
    """

    manifest_patient: str | None = None
    manifest_date: str | None = None
    header_patient: str | None = None
    header_study: str | None = None
    header_date: str | None = None
    is_axial: bool = True
    slice_mm: float | None = None
    slice_count: int | None = None
    lung_height_mm: float = 0.0
    lung_volume_ml: float = 0.0
    inbox_path: str | None = None
    origin: Mapping[str, Any] | None = None
    reader_version: str | None = None
    needs_indexing: bool = False

    @classmethod
    def from_scan(cls, scan: ct.Scan, directory: Path, lungs: ct.Lungs | None = None) -> Self:
        """Returns the metadata of `scan`, with its `lungs` if they are known, for the results `directory`."""
        fields: dict[str, Any] = {"reader_version": _READER_VERSION}
        if scan.source:
            fields["origin"] = dataclasses.asdict(source_index.Origin.from_scan(scan))
            path, directory = Path(source_index.get_address(scan)[0]), directory.resolve()
            if path.is_relative_to(directory / SERVICE_DIRECTORY):
                fields["inbox_path"] = path.relative_to(directory).as_posix()
        if lungs:
            fields["lung_height_mm"] = float(lungs.unwidened.any(axis=(1, 2)).sum() * lungs.grid.spacing)
            fields["lung_volume_ml"] = float(lungs.unwidened.sum() * lungs.grid.spacing**3 / 1000)
        return cls(**fields).add_headers(scan.source, scan.layout)

    @property
    def date(self) -> datetime.date | None:
        """The manifest's date, or else the StudyDate."""
        text = self.manifest_date or self.header_date
        return datetime.date.fromisoformat(text) if text else None

    @property
    def study(self) -> str | None:
        """A hash that the series of one study share. None if nothing relates this scan to others."""
        if self.header_study or (self.manifest_patient and self.date):
            return hash_identifier(self.header_study, self.manifest_patient, str(self.date))
        return None

    def add_headers(self, source: ct.Source | None, layout: Layout) -> Self:
        """Returns a copy with the patient, study and date from the headers of `source`, and with `layout`."""
        fields: dict[str, Any] = {"slice_mm": layout.slice_mm, "slice_count": int(layout.shape[0])}
        fields["is_axial"] = bool(np.abs(np.cross(*layout.steps[1:])).argmax() == 2)
        if source:
            headers = source.identifiers
            with convert_image_errors(source.path), convert_pydicom_errors(DAMAGED_DICOM_MESSAGE):
                birth_date = str(source.read_dicom_header().get("PatientBirthDate") or "")
            fields["header_patient"] = hash_identifier(headers.patient_id, birth_date) if headers.patient_id else None
            fields["header_study"] = headers.study_uid and hash_identifier(headers.patient_id, headers.study_uid)
            fields["header_date"] = headers.study_date and headers.study_date.isoformat()
        return dataclasses.replace(self, needs_indexing=False, **fields)

    def add_manifest(self, patient: str, date: datetime.date | None) -> Self:
        """Returns a copy with a manifest's `patient`, in any letter case, and `date`."""
        patient_hash = hash_identifier(patient.casefold()) if patient else None
        return dataclasses.replace(self, manifest_patient=patient_hash, manifest_date=str(date) if date else None)

    def matches_scan(self, scan: ct.Scan) -> bool:
        """Returns whether `scan` can be the stored one. Its voxels count only with the same `reader_version`."""
        if self.origin and self.reader_version == _READER_VERSION:
            return self.origin["voxels"] == source_index.Origin.from_scan(scan).voxels
        return self.slice_count in (None, scan.layout.shape[0])

    def to_json(self) -> str:
        """Returns the fields as JSON."""
        return json.dumps(vars(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScanRecord:
    """The stored observations of one scan.

    Attributes:
        id: The scan's id.
        status: `ok`, `review`, `failed`, `skipped` or `not run`.
        reason: The explanation of a status other than `ok`.
        identifiers: The patient and study identifiers by column name. Empty unless they were requested.
        metadata: The patient, study and geometry.
        findings: The result of inference alone. `conclusion.findings` has the comparison applied.
        settings: The models and options that produced `findings`.
        comparison: The stored comparison with the prior scan. `conclusion.changes` has its categories.
        readings: Each reader's latest reading.
        is_primary: Whether the scan is the series that stands for its study.
        follow_up_due: Whether its prior must be selected again.
        follow_up_problem: Why it was not compared with a prior that it has, or "".
        exported_hash: The `content_hash` at the last export of its reports.
        export_problem: Why that export left some reports out of date, or "".
    """

    id: str
    status: str
    reason: str = ""
    identifiers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    metadata: ScanMetadata = dataclasses.field(default_factory=ScanMetadata)
    findings: Findings | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    comparison: Changes | None = None
    readings: tuple[assessment.Reading, ...] = ()
    is_primary: bool = False
    follow_up_due: bool = False
    follow_up_problem: str = ""
    exported_hash: str = ""
    export_problem: str = ""

    @property
    def key(self) -> str:
        """The hash that stands for the scan in URLs."""
        return get_scan_key(self.id)

    @property
    def reading(self) -> assessment.Reading | None:
        """The latest reading that is finished for the present findings."""
        if (findings := self.findings) is None:
            return None
        finished_readings = (reading for reading in self.readings if reading.is_finished_for(findings))
        return max(finished_readings, key=lambda reading: reading.revision, default=None)

    @functools.cached_property
    def conclusion(self) -> assessment.Conclusion | None:
        """The category, recommendation and priority, or None without a result."""
        return None if self.findings is None else assessment.assess_scan(self.findings, self.comparison, self.reading)

    @property
    def outcome(self) -> Outcome:
        """The scan as findings.json lists it."""
        findings = self.conclusion.findings if self.conclusion else None
        return Outcome(self.id, self.status, self.reason, findings, self.identifiers)

    @functools.cached_property
    def content_hash(self) -> str:
        """A hash of all that the scan's reports show, or "" without a result."""
        if (conclusion := self.conclusion) is None:
            return ""
        reader = conclusion.reader and conclusion.reading and conclusion.reading.reader
        content = [
            [self.identifiers, self.metadata.header_patient, self.metadata.slice_count],
            [serialization.to_dict(conclusion.findings), conclusion.next_step],
            conclusion.changes and serialization.serialize_changes(conclusion.changes),
            conclusion.reader and [reader, serialization.to_dict(conclusion.reader.findings)],
        ]
        return storage.hash_json(content, sort_keys=True)
