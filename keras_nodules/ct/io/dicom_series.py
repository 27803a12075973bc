"""Assembles the files of one DICOM series into volumes. Slices are sorted by position, never by name or number."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pydicom
from numpy.lib.stride_tricks import sliding_window_view

from keras_nodules.ct.io import dicom_acquisitions, dicom_headers, validation
from keras_nodules.ct.io.archives import File, Storage
from keras_nodules.ct.io.dicom_headers import Frame, Header
from keras_nodules.ct.source import (
    Instance,
    InvalidImageError,
    Layout,
    Source,
    Stack,
    UnsupportedImageError,
    convert_image_errors,
)

_MIN_SPACING_RUN = 5  # This many consecutive wide gaps are a change of slice spacing. Fewer are missing slices.


@dataclasses.dataclass(frozen=True, eq=False)
class Series(Source):
    """A scan that consists of DICOM slices.

    Attributes:
        layout: The stored geometry.
        frames: The slices, sorted along the slice normal.
        derived: Whether all the usable files of the series have the ImageType DERIVED.
    """

    layout: Layout = dataclasses.field(repr=False)
    frames: Sequence[Frame] = dataclasses.field(repr=False)
    derived: bool = False

    @contextlib.contextmanager
    def open(self) -> Iterator[Stack]:
        with Storage() as storage:
            yield Stack(self.layout, lambda k: _read_frame_hu(storage, self.frames[k]))

    def list_files(self) -> list[Path]:
        return sorted({frame.pixels.file.path for frame in self.frames})

    def list_instances(self) -> list[Instance]:
        return [frame.instance for frame in self.frames]

    def read_dicom_header(self) -> pydicom.Dataset:
        with convert_image_errors(self.path), Storage() as storage, storage.open(self.frames[0].pixels.file) as stream:
            return dicom_headers.read_dataset(stream)


@dataclasses.dataclass(frozen=True, eq=False)
class RejectedSeries:
    """A series, or a part of one, that cannot be used.

    Attributes:
        id: The series UID, with a suffix if the series has several acquisitions.
        path: Its file or directory.
        error: The reason for the rejection.
        frames: Its slices, if their positions are known.
    """

    id: str
    path: str
    error: InvalidImageError
    frames: Sequence[Frame] = ()


def get_common_path(files: Sequence[File]) -> str:
    """Returns the path of the only one of `files`, or of their deepest common directory."""
    return os.path.commonpath([str(file) for file in files]) or "."


def assemble_volumes(
    storage: Storage, headers: Sequence[Header], unreadable_files: Sequence[File]
) -> list[Series | RejectedSeries]:
    """Assembles and validates the volumes of one series.

    Args:
        storage: Opens the files.
        headers: The headers that share a series UID.
        unreadable_files: Unreadable files in the same directories, which may be slices of this series.

    Returns:
        A `Series` for each valid acquisition, and a `RejectedSeries` for everything else.
    """
    first, path = headers[0], get_common_path([header.file for header in headers])
    uid = first.identifiers.series_uid
    if error := _find_series_error(headers, unreadable_files):
        return [RejectedSeries(uid, path, error)]
    rejected_frames: dict[tuple[type[InvalidImageError], str], list[Frame]] = collections.defaultdict(list)
    for header in headers:
        if header.error:
            rejected_frames[type(header.error), str(header.error)] += header.frames
    results: list[Series | RejectedSeries] = [
        RejectedSeries(uid, path, error_type(cause), frames) for (error_type, cause), frames in rejected_frames.items()
    ]

    usable = [header for header in headers if not header.error]
    try:
        acquisitions = dicom_acquisitions.split_acquisitions(
            [frame for header in usable for frame in header.frames], functools.partial(_read_frame_hu, storage)
        )
    except InvalidImageError as decode_error:
        return [RejectedSeries(uid, path, decode_error)]
    multi_slice = [
        acquisition
        for acquisition in acquisitions
        if np.ptp(dicom_acquisitions.compute_slice_offsets(acquisition, acquisition[0].plane))
        >= dicom_acquisitions.POSITION_TOLERANCE_MM
    ]
    if single_slices := [acquisition[0] for acquisition in acquisitions if acquisition not in multi_slice]:
        cause = (
            validation.SINGLE_SLICE_MESSAGE
            if len(single_slices) == 1
            else f"{len(single_slices)} single slices, not a volume"
        )
        results.append(RejectedSeries(uid, path, UnsupportedImageError(cause), single_slices))
    derived = all(header.derived for header in usable)
    for number, acquisition in enumerate(multi_slice, 1):
        scan_id = f"{uid}-{number}" if len(multi_slice) > 1 else uid
        try:
            _check_single_acquisition(acquisition)
            _check_rescale(acquisition)
            results.append(
                Series(scan_id, path, _build_layout(acquisition), acquisition, derived, identifiers=first.identifiers)
            )
        except InvalidImageError as rejection:
            results.append(RejectedSeries(scan_id, path, rejection, acquisition))
    return results


def _find_series_error(headers: Sequence[Header], unreadable_files: Sequence[File]) -> InvalidImageError | None:
    """Returns an error that invalidates the whole series, which would otherwise be read with missing slices."""
    if len({header.study_key for header in headers}) > 1:
        return InvalidImageError("two scans with one id: files of different patients or studies share this series UID")
    for header in headers:
        if type(header.error) is InvalidImageError:
            return _add_file_context(header.error, header.file) if len(headers) > 1 else header.error
    if unreadable_files and not all(header.error for header in headers):
        subject = (
            "a file in its directory is"
            if len(unreadable_files) == 1
            else f"{len(unreadable_files):,} files in its directory are"
        )
        return InvalidImageError(f"incomplete: {subject} empty, truncated or damaged", unreadable_files[0].name)
    return None


def _read_frame_hu(storage: Storage, frame: Frame) -> np.ndarray:
    try:
        return frame.pixels.read_hu(storage)
    except InvalidImageError as error:
        raise _add_file_context(error, frame.pixels.file) from error


def _add_file_context(error: InvalidImageError, file: File) -> InvalidImageError:
    return InvalidImageError(f"one of its files: {error}", file.name)


def _check_single_acquisition(frames: list[Frame]) -> None:
    colocated = np.flatnonzero(
        np.diff(dicom_acquisitions.compute_slice_offsets(frames, frames[0].plane))
        < dicom_acquisitions.POSITION_TOLERANCE_MM
    )
    if len(colocated):
        names = " and ".join(frame.pixels.file.name for frame in frames[colocated[0] : colocated[0] + 2])
        raise InvalidImageError("two acquisitions are mixed: two different slices lie at one position", names)
    run_lengths = [len(list(run)) for _, run in itertools.groupby(frame.acquisition_order[1:] for frame in frames)]
    if len(run_lengths) > _MIN_SPACING_RUN and np.median(run_lengths) == 2:
        raise InvalidImageError("two acquisitions are mixed: neighbouring slices have the same number")


def _check_rescale(frames: list[Frame]) -> None:
    rescales = {(frame.pixels.slope, frame.pixels.intercept) for frame in frames if frame.has_rescale}
    incomplete = [
        frame
        for frame in frames
        if not frame.has_rescale and (frame.pixels.slope, frame.pixels.intercept) not in rescales
    ]
    if rescales and incomplete:
        cause = (
            f"{len(incomplete)} of its {len(frames)} slices lack the rescale slope or intercept that the others have"
        )
        raise InvalidImageError(cause, incomplete[0].pixels.file.name)


def _build_layout(frames: list[Frame]) -> Layout:
    positions = np.array([frame.position for frame in frames])
    offsets = dicom_acquisitions.compute_slice_offsets(frames, frames[0].plane)
    gaps = np.diff(offsets)
    expected_gaps = _compute_expected_gaps(gaps)
    validation.check_spacing(expected_gaps.max())
    step = (positions[-1] - positions[0]) / len(gaps)  # not along the normal if the gantry was tilted
    wide_gaps = np.flatnonzero(gaps > dicom_acquisitions.MAX_GAP_RATIO * expected_gaps)
    if len(wide_gaps):
        axis = np.abs(step).argmax()
        low, high = sorted(positions[wide_gaps[0] : wide_gaps[0] + 2, axis])
        missing_count = round(gaps[wide_gaps[0]] / expected_gaps[wide_gaps[0]]) - 1
        gap_note = f" (the first of {len(wide_gaps)} gaps)" if len(wide_gaps) > 1 else ""
        raise InvalidImageError(
            f"missing slices: {missing_count} between {'xyz'[axis]} = {low:g} and {high:g} mm{gap_note}"
        )
    if thickness := max(frame.thickness for frame in frames):
        validation.check_slice_gap(thickness, expected_gaps.max())
    levels = (offsets - offsets[0]) / gaps.mean()
    if np.abs(positions[0] + levels[:, None] * step - positions).max() > dicom_acquisitions.MAX_LATERAL_OFFSET_MM:
        raise InvalidImageError("its slices are shifted against each other, and do not stack to a volume")
    layout = Layout((len(frames), *frames[0].pixels.shape), positions[0], np.array([step, *frames[0].plane]), levels)
    validation.check_layout(layout)
    return layout


def _compute_expected_gaps(gaps: np.ndarray) -> np.ndarray:
    """Returns the expected spacing at each gap: the median, or more within a run of wider gaps."""
    narrowest = sliding_window_view(np.pad(gaps, _MIN_SPACING_RUN - 1), _MIN_SPACING_RUN).min(axis=1)
    return np.maximum(
        sliding_window_view(narrowest, _MIN_SPACING_RUN).max(axis=1), np.quantile(gaps, 0.5, method="lower")
    )
