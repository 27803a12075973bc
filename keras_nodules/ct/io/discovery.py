"""Discovers the scans in a file, a zip archive or a directory tree, and skips redundant series."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from keras_nodules.ct.io import dicom_headers, dicom_series, itk_images
from keras_nodules.ct.io.archives import File, Storage, walk_files
from keras_nodules.ct.io.dicom_headers import Frame, Header
from keras_nodules.ct.io.dicom_series import RejectedSeries, Series
from keras_nodules.ct.source import (
    Identifiers,
    InvalidImageError,
    NotAScanError,
    Skipped,
    Source,
    UnsupportedImageError,
)
from keras_nodules.storage import PathLike

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_NUMBERED_NAME = re.compile(r"[^.]*\d[^.]*|.*\.\d+")  # slice names without a suffix: IM0001, CT.1.2.840.7
_MAX_REASONS = 3


_COVERAGE_MARGIN_MM = 10  # A thick slice reaches past the thin ones that it was made from.
_COARSE_SPACING_MM = 4
_MAX_SAMPLED_SLICES = 40
_LUNG_HU, _TISSUE_HU = (-950, -400), -200
_MIN_LUNG_AREA_MM2 = 2000  # per slice; more than the partial volume around bowel gas


@dataclasses.dataclass(frozen=True)
class _UnreadableFile:
    """A DICOM file without a readable series UID. It may belong to any series in its directory."""

    file: File
    error: InvalidImageError


def find(path: PathLike) -> tuple[list[Source], list[Skipped]]:
    """Lists the scans under a path, and the files and series that are skipped.

    No volume is read, so `read` can still reject a source for its values or for a damaged image file.

    Args:
        path: A file, a zip archive or a directory.

    Returns:
        The sources, which `read` accepts, and the skipped entries with their reasons.

    Raises:
        InputError: `path` contains no scan.

    Example:
        >>> sources, skipped = ct.find("path/to/study")
        >>> scans = [ct.read(source) for source in sources]
    """
    sources, skipped = discover_scans(path)
    if not sources:
        raise skipped[0].error
    return sources, skipped


def discover_scans(path: PathLike) -> tuple[list[Source], list[Skipped]]:
    """Lists scans like `find`, but returns a failure instead of raising it.

    Args:
        path: A file, a zip archive or a directory.

    Returns:
        The sources and the skipped entries. Without a source, there is exactly one failed entry with the cause.
    """
    sources, skipped = list_entries(path)
    return sources, skipped if sources else [_create_no_scan_failure(path, skipped)]


def list_entries(path: PathLike) -> tuple[list[Source], list[Skipped]]:
    """Lists scans like `find`, but a path without a scan is not a failure in itself.

    Args:
        path: A file, a zip archive or a directory.

    Returns:
        The sources and the skipped entries. Both may be empty.
    """
    with Storage() as storage:
        decode_cache: dict = {}
        files = [
            entry for file in walk_files(Path(path)) for entry in _identify_file(storage, File(file), decode_cache)
        ]
        discovered = [entry for entry in files if isinstance(entry, Source | Skipped)]
        discovered += _assemble_series(
            storage, [entry for entry in files if isinstance(entry, Header | _UnreadableFile)]
        )
    sources_by_id = collections.defaultdict(list)
    for entry in discovered:
        if isinstance(entry, Source):
            sources_by_id[entry.id].append(entry)
    sources = [group[0] for group in sources_by_id.values() if len(group) == 1]
    skipped = [entry for entry in discovered if isinstance(entry, Skipped)]
    for first, *duplicates in sources_by_id.values():
        skipped += [
            Skipped(f"{first.path} and {duplicate.path}", duplicate.id, "two scans with one id", True)
            for duplicate in duplicates
        ]
    return sources, skipped


def _identify_file(
    storage: Storage, file: File, decode_cache: dict
) -> Iterator[Source | Skipped | Header | _UnreadableFile]:
    name = file.name.lower()
    stem = itk_images.get_image_stem(file.name)
    try:
        if name.endswith(".zip") and not file.member:
            for member in storage.list_members(file.path):
                yield from _identify_file(storage, member, decode_cache)
            return
        with storage.open(file) as stream:
            prefix = stream.read(132)
        if stem:
            yield itk_images.ImageFile(stem, str(file), file)
        elif header_candidates := itk_images.list_header_candidates(file):
            if not any(map(storage.exists, header_candidates)):
                raise NotAScanError("voxel data without a .mhd or .nhdr header of the same name")
        elif dicom_headers.is_dicom(prefix):
            yield _read_header(storage, file, decode_cache)
        elif name.endswith(_DICOM_SUFFIXES) or (not any(prefix[:128]) and _NUMBERED_NAME.fullmatch(name)):
            yield _UnreadableFile(file, InvalidImageError("empty, truncated, or not a DICOM file"))
        elif name.endswith(_ARCHIVE_SUFFIXES):
            raise NotAScanError("an archive that must be unpacked first")
        else:
            raise NotAScanError("not DICOM, MetaImage, NIfTI or NRRD")
    except InvalidImageError as error:
        yield _create_skipped_entry(str(file), stem, error)


def _read_header(storage: Storage, file: File, decode_cache: dict) -> Header | _UnreadableFile:
    try:
        header = dicom_headers.parse_header(storage, file, decode_cache)
    except InvalidImageError as error:
        return _UnreadableFile(file, error)
    lacks_series_uid = type(header.error) is InvalidImageError and not header.identifiers.series_uid
    return _UnreadableFile(file, header.error) if header.error and lacks_series_uid else header


def _assemble_series(storage: Storage, files: list[Header | _UnreadableFile]) -> Iterator[Source | Skipped]:
    groups, unreadable_by_directory, studies = (collections.defaultdict[object, list](list) for _ in range(3))
    for entry in files:
        if isinstance(entry, Header):
            groups[entry.identifiers.series_uid or entry.file].append(entry)
        else:
            unreadable_by_directory[entry.file.directory].append(entry)
    reported: set[File] = set()
    for group in groups.values():
        directories = (
            dict.fromkeys(header.file.directory for header in group if header.frames and not header.error)
            if unreadable_by_directory
            else {}
        )
        reported.update(directories)
        unreadable_files = [
            entry.file for directory in directories for entry in unreadable_by_directory.get(directory, [])
        ]
        volumes = dicom_series.assemble_volumes(storage, group, unreadable_files)
        studies[group[0].study_key] += [(volume, group[0].identifiers) for volume in volumes]
    for directory, unreadable_entries in unreadable_by_directory.items():
        if directory not in reported:
            yield _create_skipped_entry(
                dicom_series.get_common_path([entry.file for entry in unreadable_entries]),
                "",
                unreadable_entries[0].error,
            )
    for study in studies.values():
        yield from _select_study_volumes(storage, study)


def _select_study_volumes(
    storage: Storage, volumes: list[tuple[Series | RejectedSeries, Identifiers]]
) -> Iterator[Source | Skipped]:
    """A PET, a projection or a thick reconstruction fails only if no usable series covers its lungs."""
    usable = [volume for volume, _ in volumes if isinstance(volume, Series)]
    for volume, identifiers in volumes:
        if isinstance(volume, RejectedSeries):
            entry = _create_skipped_entry(volume.path, volume.id, volume.error)
            is_redundant = entry.unsuitable and _is_covered(storage, volume.frames, usable)
            yield dataclasses.replace(entry, failed=entry.failed and not is_redundant, identifiers=identifiers)
        elif _is_redundant_reformat(storage, volume, usable):
            reason = "a derived series; the original slices are used"
            yield Skipped(volume.path, volume.id, reason, failed=False, identifiers=identifiers)
        else:
            yield volume


def _create_skipped_entry(path: str, scan_id: str, error: InvalidImageError) -> Skipped:
    failed, unsuitable = not isinstance(error, NotAScanError), isinstance(error, UnsupportedImageError)
    return Skipped(path, scan_id, str(error), failed, error.detail, unsuitable)


def _create_no_scan_failure(path: PathLike, skipped: list[Skipped]) -> Skipped:
    causes = [entry for entry in skipped if entry.failed] or skipped
    if len(causes) == 1 and (causes[0].failed or Path(causes[0].path) == Path(path)):
        return dataclasses.replace(causes[0], failed=True)
    reasons = list(dict.fromkeys(entry.reason for entry in causes))
    shown = reasons[:_MAX_REASONS] + ["..."] * (len(reasons) > _MAX_REASONS)
    reason = "no CT scan found" + (f" ({'; '.join(shown)})" if shown else "")
    studies = {
        dataclasses.replace(entry.identifiers, series_uid="", series_description="")
        for entry in skipped
        if entry.identifiers.series_uid
    }
    return Skipped(
        str(path), "", reason, failed=True, identifiers=studies.pop() if len(studies) == 1 else Identifiers()
    )


def _is_covered(storage: Storage, frames: Sequence[Frame], usable_series: Sequence[Series]) -> bool:
    """Returns whether `usable_series` is not empty, and `frames` show no lung outside it.

    Positions are not sufficient: thick slices that extend past the thin ones may show the chest or only the pelvis.
    """
    if not usable_series:
        return False
    boxes = np.array([series.layout.get_bounds() for series in usable_series]) + np.array(
        [[-_COVERAGE_MARGIN_MM], [_COVERAGE_MARGIN_MM]]
    )
    uncovered = [frame for frame in frames if _mask_outside_boxes(frame, boxes, np.array(frame.pixels.shape) - 1).any()]
    uncovered.sort(key=lambda frame: frame.position @ np.cross(*frames[0].plane))
    try:
        return not any(
            _has_uncovered_lung(storage, frame, boxes)
            for frame in uncovered[:: len(uncovered) // _MAX_SAMPLED_SLICES + 1]
        )
    except InvalidImageError:
        return False


def _is_redundant_reformat(storage: Storage, series: Series, study: Sequence[Series]) -> bool:
    """Returns whether `series` is derived, and original slices that are no thicker cover its lungs."""
    max_slice_mm = series.layout.slice_mm * 1.01
    originals = [other for other in study if not other.derived and other.layout.slice_mm <= max_slice_mm]
    return series.derived and _is_covered(storage, series.frames, originals)


def _mask_outside_boxes(frame: Frame, boxes: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """Returns which of the frame's pixels, sampled at `strides`, lie in none of `boxes`."""
    rows, columns = (np.arange(0, size, max(1, step)) for size, step in zip(frame.pixels.shape, strides, strict=True))
    points = (frame.position + rows[:, None, None] * frame.plane[0] + columns[:, None] * frame.plane[1])[:, :, None]
    return ~((points >= boxes[:, 0]) & (points <= boxes[:, 1])).all(axis=-1).any(axis=-1)


def _has_uncovered_lung(storage: Storage, frame: Frame, boxes: np.ndarray) -> bool:
    spacing = np.linalg.norm(frame.plane, axis=1)
    strides = np.clip(np.rint(_COARSE_SPACING_MM / spacing), 1, frame.pixels.shape).astype(int)
    plane = ndimage.uniform_filter(frame.pixels.read_hu(storage), strides)[:: strides[0], :: strides[1]]
    # Tissue on both sides along a row or a column, as the field of view may cut the chest wall. The table's shell
    # encloses foam as light as lung, but is too thin to survive the erosion.
    tissue = ndimage.binary_erosion(plane > _TISSUE_HU)
    enclosed = _fill_column_spans(tissue) | _fill_column_spans(tissue.T).T
    lung = ndimage.binary_erosion(enclosed & (plane > _LUNG_HU[0]) & (plane < _LUNG_HU[1]))
    return (lung & _mask_outside_boxes(frame, boxes, strides)).sum() * (spacing * strides).prod() > _MIN_LUNG_AREA_MM2


def _fill_column_spans(mask: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(mask) & np.maximum.accumulate(mask[::-1])[::-1]
