"""Pairs DICOM annotation objects with the CT series that they reference."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import pydicom
from pydicom.misc import is_dicom

from keras_nodules import ct
from keras_nodules.errors import InputError
from keras_nodules.importers import cases, segments
from keras_nodules.importers.cases import Case, CaseReader
from keras_nodules.importers.segments import Segment
from keras_nodules.tables.scan_inputs import ScanInput, discover_scans

type SegmentLoaders = list[tuple[Sequence[str], Callable[[ct.Layout], Segment]]]
"""For each segment of a file: its names, and a function that rasterizes it on a scan's stored grid."""


def list_cases(
    inputs: Sequence[Path],
    sop_classes: Collection[str],
    list_segments: Callable[[Path], SegmentLoaders],
    labels: Sequence[str],
) -> Iterator[CaseReader]:
    """Lists the series that annotation objects reference.

    Args:
        inputs: Files and directories with the objects and their CT series, and manifests.
        sop_classes: The SOP class UIDs of the objects.
        list_segments: Reads one object.
        labels: The patterns of the segments to convert.

    Yields:
        A reader for each series, which combines all of its objects.

    Raises:
        InputError: An object's header cannot be parsed.
    """
    paths_by_series = collections.defaultdict(list)
    for path in cases.iter_files(inputs):
        with _convert_parsing_errors(path):
            if is_dicom(path) or path.suffix.lower() == ".dcm":  # Some planning systems write no preamble.
                header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
                if header.get("SOPClassUID") in sop_classes:
                    paths_by_series[_get_referenced_series(header)].append(path)
    scans, skipped = discover_scans(inputs)
    scans = [scan.resolve_source() for scan in scans]

    def read_case(series_uid: str, paths: list[Path]) -> Case:
        scan = _select_scan(scans, skipped, series_uid, paths[0])
        layout, selected, skipped_names = cases.read_layout(scan.source), [], []
        for path in paths:
            with _convert_parsing_errors(path):
                for names, load_segment in list_segments(path):
                    if segments.is_selected(names, labels):
                        selected.append(load_segment(layout))
                    else:
                        skipped_names.append(names[0])
        if not selected:
            raise segments.build_selection_error(paths[0], skipped_names, labels)
        if not any(len(segment.indices) for segment in selected):
            raise InputError(paths[0], f"{', '.join(segment.name for segment in selected)} contains no voxel")
        return segments.build_case(scan, layout, selected)

    for series_uid, paths in paths_by_series.items():
        yield functools.partial(read_case, series_uid, paths)


def _get_referenced_series(header: pydicom.Dataset) -> str:
    """Returns the first series UID in an RTSTRUCT's or a SEG's references, or ""."""
    series = list(header.get("ReferencedSeriesSequence", []))
    for frame in header.get("ReferencedFrameOfReferenceSequence", []):
        for study in frame.get("RTReferencedStudySequence", []):
            series[:0] = study.get("RTReferencedSeriesSequence", [])
    return str(series[0].SeriesInstanceUID) if series else ""


def _select_scan(scans: list[ScanInput], skipped: list[ct.Skipped], series_uid: str, path: Path) -> ScanInput:
    if not series_uid:
        raise InputError(path, "it references no series, so its scan is unknown")
    matches = [scan for scan in scans if series_uid in (scan.id, scan.series_uid)]
    if len(matches) == 1:
        return matches[0]
    reason = next((entry.reason for entry in skipped if entry.id == series_uid), "it is not among the inputs")
    cause = f"it consists of {len(matches)} scans" if matches else reason
    raise InputError(path, f"its series {series_uid} cannot be used: {cause}")


@contextlib.contextmanager
def _convert_parsing_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # pydicom parses lazily, and has no common exception type for a damaged element.
        raise InputError(path, "the DICOM object is damaged or unsupported", error) from error
