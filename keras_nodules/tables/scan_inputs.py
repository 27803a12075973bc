"""Expands a command's SCANS argument: any mix of DICOM directories, image files, parent directories and manifests."""

import dataclasses
import datetime
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from keras_nodules import ct, tables
from keras_nodules.ct.io import discovery
from keras_nodules.ct.io.archives import walk_files
from keras_nodules.ct.source import Identifiers
from keras_nodules.errors import InputError
from keras_nodules.storage import PathLike
from keras_nodules.tables.csv_io import normalize_column_names

_SUBSET_DIRECTORY_PATTERN = re.compile(r"subset(\d+)", re.IGNORECASE)
_UID_PATTERN = re.compile(r"\d+(\.\d+){2,}")
_REPORT_PATH_PATTERN = re.compile(r"(^|/)reports/[^/]+_[0-9a-f]{12}\.[^/]+$")
_PATH_COLUMNS = ("path", "mask", "lobes")
# The accepted names of a manifest's date column, by precedence. Case, spaces and punctuation are ignored.
DATE_COLUMNS = ("date", "study_date", "scan_date", "exam_date", "examination_date", "ct_date", "acquisition_date")


@dataclasses.dataclass(frozen=True)
class ScanInput:
    """A scan that has not been read yet, with the values of its manifest row.

    Attributes:
        id: The scan id.
        source: The scan's files, or a manifest's path until `resolve_source` is called.
        patient: The manifest's `patient` or else, once the headers are read, DICOM's PatientID.
        subset: The manifest's `subset`, or the number of a LUNA16 `subsetN` directory.
        mask: The path of the nodule mask, or "".
        source_seriesuid: The series from which this scan was derived, or "".
        lobes: The path of the lobe mask, or "".
        columns: The manifest row's cells as text, except the id and the paths.
        date: The manifest's date, if `discover_scans` was asked to parse it.
        line: The line of the manifest row, for error messages.
    """

    id: str
    source: ct.Source | str
    patient: str = ""
    subset: int | None = None
    mask: str = ""
    source_seriesuid: str = ""
    lobes: str = ""
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    date: datetime.date | None = None
    line: int | None = None

    @property
    def path(self) -> str:
        """The scan's file or directory."""
        return self.source if isinstance(self.source, str) else self.source.path

    @property
    def headers(self) -> Identifiers:
        """The DICOM identifiers. They are empty for a manifest row until `resolve_source` is called."""
        return Identifiers() if isinstance(self.source, str) else self.source.identifiers

    @property
    def series_uid(self) -> str:
        """The series UID from the headers or, as in LUNA16, from the file name, or "". It may differ from `id`."""
        stem = "" if isinstance(self.source, str) else self.source.id
        return self.headers.series_uid or (stem if _UID_PATTERN.fullmatch(stem) else "")

    @property
    def is_partial_series(self) -> bool:
        """Whether the scan is one of several volumes in its DICOM series."""
        return not isinstance(self.source, str) and self.headers.series_uid not in ("", self.source.id)

    def collect_ids(self, scan: ct.Scan) -> set[str]:
        """Returns every id under which a model card may list `scan`, the result of `read_scan`, as training data."""
        ids = {self.id, self.source_seriesuid, scan.identifiers.series_uid, scan.source.id if scan.source else ""}
        return ids - {""}

    def resolve_source(self) -> ScanInput:
        """Reads the headers at a manifest row's path.

        Returns:
            A copy whose `source` is a `ct.Source`. It is the series whose UID is `id`, or else the path's only scan.
            Without either, the input is returned unchanged, and `read_scan` reports the error.
        """
        if not isinstance(self.source, str):
            return self
        sources, skipped = discovery.discover_scans(self.source)
        if named_sources := [source for source in sources if source.identifiers.series_uid and source.id == self.id]:
            sources = named_sources
        elif len(sources) != 1 or any(item.failed for item in skipped):
            return self
        return dataclasses.replace(self, source=sources[0], patient=self.patient or sources[0].identifiers.patient_id)

    def read_scan(self) -> ct.Scan:
        """Returns the scan from `ct.read`, with this input's `id`."""
        return dataclasses.replace(ct.read(self.resolve_source().source), id=self.id)

    def compute_fingerprint(self) -> list[tuple[str, int, int]]:
        """Returns the resolved path, size and ctime in nanoseconds of each file of the scan and of its masks."""
        if not isinstance(self.source, str):
            files = self.source.list_files()
        elif Path(self.source).is_dir():
            files = [file for file in walk_files(Path(self.source)) if file.exists()]
        else:
            files = [file for source in ct.find(self.source)[0] for file in source.list_files()]
        files += [file for path in (self.mask, self.lobes) if path for file in walk_files(Path(path))]
        stat_results = {str(file.resolve()): file.stat() for file in files}
        return [(path, stat_result.st_size, stat_result.st_ctime_ns) for path, stat_result in stat_results.items()]


def find_column(names: Iterable[str], accepted_names: Iterable[str]) -> str | None:
    """Returns the member of `names` that matches the first of `accepted_names`, ignoring case and punctuation."""
    names, accepted_names = list(names), list(accepted_names)
    spellings = dict(zip(normalize_column_names(names, accepted_names), names, strict=True))
    return next((spellings[name] for name in accepted_names if name in spellings), None)


def sanitize_id(scan_id: str) -> str:
    """Returns `scan_id` with the bytes of a file name that is not UTF-8 escaped, so that it can be stored as text."""
    return scan_id.encode(errors="backslashreplace").decode()


def discover_scans(
    paths: Iterable[PathLike], *, absolute: bool = False, with_dates: bool = False
) -> tuple[list[ScanInput], list[ct.Skipped]]:
    """Lists the scans that a command was given, without reading their voxels.

    Args:
        paths: DICOM directories, image files, directories that contain those, and manifests.
        absolute: Whether to make paths absolute, for workers with another working directory, such as on a cluster.
        with_dates: Whether to parse and validate the date column of a manifest.

    Returns:
        The scans, and the files or series that were skipped or could not be opened.

    Raises:
        InputError: A manifest is invalid, or two scans have the same id.
    """
    scans: list[ScanInput] = []
    skipped: list[ct.Skipped] = []
    for path in dict.fromkeys(str(Path(path).absolute() if absolute else path) for path in paths):
        if tables.FILE_NAME_PATTERN.search(path):
            scans += _read_manifest_inputs(path, with_dates)
            continue
        sources, skipped_in_path = discovery.discover_scans(path)
        sources = [source for source in sources if not _is_report(source.path, path)]
        skipped_in_path = [item for item in skipped_in_path if not _is_report(item.path, path)]
        if not sources and not any(item.failed for item in skipped_in_path):
            skipped_in_path = [ct.Skipped(path, "", "no CT scan found, only results", failed=True)]
        scans += [
            ScanInput(sanitize_id(source.id), source, source.identifiers.patient_id, _parse_luna16_subset(source.path))
            for source in sources
        ]
        skipped += skipped_in_path
    scans_by_id: dict[str, ScanInput] = {}
    for scan in scans:
        if scans_by_id.setdefault(scan.id, scan) is not scan:
            raise InputError(scan.path, f"its id {scan.id} is also that of another scan", scans_by_id[scan.id].path)
    return scans, skipped


def _read_manifest_inputs(manifest: str, with_dates: bool) -> list[ScanInput]:
    frame = tables.read_manifest(manifest)
    if frame.empty:
        raise InputError(manifest, "the manifest lists no scans")
    dates = {}
    if with_dates and (date_column := find_column(frame, DATE_COLUMNS)):
        dates = {line: day.date() for line, day in tables.parse_dates(frame[date_column], manifest).dropna().items()}
    return [
        ScanInput(
            row["seriesuid"],
            str(row["path"]),
            subset=_parse_luna16_subset(row["path"]) if pd.isna(row.get("subset")) else int(row["subset"]),
            **{name: str(row.get(name, "")) for name in ("patient", "mask", "source_seriesuid", "lobes")},
            columns={
                name: str(cell)
                for name, cell in row.items()
                if name not in ("seriesuid", *_PATH_COLUMNS) and pd.notna(cell)
            },
            date=dates.get(line),
            line=line,
        )
        for line, row in zip(frame.index, frame.to_dict("records"), strict=True)
    ]


def _is_report(path: str, input_path: str) -> bool:
    """Detects reports in a results directory among the scans, whose label maps would otherwise be read as scans."""
    return path != input_path and bool(_REPORT_PATH_PATTERN.search(Path(path).as_posix()))


def _parse_luna16_subset(path: PathLike) -> int | None:
    match = _SUBSET_DIRECTORY_PATTERN.fullmatch(Path(path).absolute().parent.name)
    return int(match[1]) if match else None
