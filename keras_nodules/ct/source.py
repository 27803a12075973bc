"""Types that all readers share: scan sources, stored geometry, skipped entries and image errors."""

import abc
import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import ArrayLike

from keras_nodules.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The geometry of stored voxels: (k, j, i) is at `origin + (levels[k], j, i) @ steps`, in LPS millimetres.

    Attributes:
        shape: The number of slices, rows and columns.
        origin: The (x, y, z) position of voxel (0, 0, 0).
        steps: A (3, 3) matrix whose rows are the displacements per slice, row and column.
        levels: The offset of each slice from the first, in units of `steps[0]`.
    """

    shape: tuple[int, int, int]
    origin: np.ndarray
    steps: np.ndarray
    levels: np.ndarray  # 0, 1, 2, ... when the slices are evenly spaced

    @property
    def spacing(self) -> np.ndarray:
        """The length of the step along each stored axis, in millimetres."""
        return np.linalg.norm(self.steps, axis=1)

    @property
    def max_steps_mm(self) -> np.ndarray:
        """The largest distance between neighbouring voxels along each stored axis."""
        return self.spacing * [np.diff(self.levels).max(initial=1), 1, 1]

    @property
    def slice_mm(self) -> float:
        """The largest distance between neighbouring voxels."""
        return round(float(self.max_steps_mm.max()), 6)

    def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the minimum and the maximum (x, y, z) over all voxel centres."""
        edges = self.steps * (np.array(self.shape) - 1)[:, None]
        return self.origin + np.minimum(edges, 0).sum(axis=0), self.origin + np.maximum(edges, 0).sum(axis=0)

    def replace_levels(self, levels: np.ndarray) -> Layout:
        """Creates the layout of other slices along the same axis.

        Args:
            levels: At least two ascending offsets from this layout's first slice, in units of `steps[0]`.

        Returns:
            A layout with one slice at each of `levels`.
        """
        step = np.diff(levels).mean()
        return Layout(
            (len(levels), *self.shape[1:]),
            self.origin + levels[0] * self.steps[0],
            self.steps * [[step], [1], [1]],
            (levels - levels[0]) / step,
        )

    def to_world(self, indices: ArrayLike) -> np.ndarray:
        """Converts stored voxel indices to world positions.

        Args:
            indices: (n, 3) integer indices (k, j, i).

        Returns:
            (n, 3) positions (x, y, z) in millimetres.
        """
        k, j, i = np.reshape(indices, (-1, 3)).T
        return self.origin + np.column_stack([self.levels[k], j, i]) @ self.steps

    def locate(self, positions_mm: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Projects positions onto their nearest stored slices.

        Args:
            positions_mm: (n, 3) positions (x, y, z).

        Returns:
            The (n,) slice indices k, and the (n, 2) fractional pixel indices (j, i) in those slices.
        """
        offsets = np.reshape(positions_mm, (-1, 3)) - self.origin
        slices = np.abs(offsets @ np.linalg.inv(self.steps)[:, :1] - self.levels).argmin(axis=1)
        return slices, (offsets - self.levels[slices, None] * self.steps[0]) @ np.linalg.pinv(self.steps[1:])


@dataclasses.dataclass(frozen=True)
class Instance:
    """The DICOM reference to one slice. A missing text value is "".

    Attributes:
        sop_class: The SOPClassUID.
        uid: The SOPInstanceUID.
        number: The InstanceNumber, which viewers show.
        frame: The 1-based frame number in an enhanced multi-frame file, otherwise None.
    """

    sop_class: str
    uid: str
    number: str
    frame: int | None


@dataclasses.dataclass(frozen=True)
class Identifiers:
    """The patient, study and series identifiers from DICOM headers. A missing text value is "".

    Attributes:
        patient_id: The PatientID.
        accession_number: The AccessionNumber.
        study_uid: The StudyInstanceUID.
        study_date: The StudyDate, or None if it is missing or invalid.
        series_description: The SeriesDescription.
        series_uid: The SeriesInstanceUID, without a suffix even if the series yields several scans.
    """

    patient_id: str = ""
    accession_number: str = ""
    study_uid: str = ""
    study_date: datetime.date | None = None
    series_description: str = ""
    series_uid: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """Stored slices, read one at a time so that a long series is never entirely in memory.

    Attributes:
        layout: The geometry of the slices.
        read_slice: Returns the 2D array of the slice with the given index.
    """

    layout: Layout
    read_slice: Callable[[int], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Source(abc.ABC):
    """A picklable reference to one scan, which `find` returns and `read` accepts.

    Attributes:
        id: The series UID, or the file's stem.
        path: The file or directory, for messages.
        identifiers: Populated by `find`, so access needs no I/O. All blank for an image file.
    """

    id: str
    path: str
    identifiers: Identifiers = dataclasses.field(default=Identifiers(), repr=False, kw_only=True)

    @abc.abstractmethod
    def open(self) -> contextlib.AbstractContextManager[Stack]:
        """Returns a context manager that yields the stored slices."""

    @abc.abstractmethod
    def list_files(self) -> list[Path]:
        """Returns the paths of the files on disk that contain the voxels."""

    def list_instances(self) -> list[Instance]:
        """Returns the DICOM reference of each slice, in slice order; empty for an image file."""
        return []

    def read_dicom_header(self) -> pydicom.Dataset:
        """Returns the first slice's header, with patient and study tags; empty for an image file."""
        return pydicom.Dataset()


@dataclasses.dataclass(frozen=True)
class Skipped:
    """A file or series that `find` did not use.

    Attributes:
        path: The file or directory.
        id: The series UID or file stem, or "" if unknown.
        reason: Why it was skipped.
        failed: True for an invalid or unsupported scan; False for scouts and other expected non-scan files.
        detail: Additional context, such as the name of the damaged file.
        unsuitable: True for a valid image of an unsupported kind. It fails unless another series covers its lungs.
        identifiers: The patient and study, if its DICOM headers could be read.
    """

    path: str
    id: str
    reason: str
    failed: bool
    detail: str = ""
    unsuitable: bool = False
    identifiers: Identifiers = dataclasses.field(default=Identifiers(), repr=False, compare=False)

    @property
    def error(self) -> InputError:
        """The equivalent `InputError`."""
        return InputError(format_scan_name(self.path, self.id), self.reason, self.detail)

    def __str__(self) -> str:
        return str(self.error)


class InvalidImageError(Exception):
    """An image is rejected. A caller that knows the path converts this to `InputError` or `Skipped`.

    Args:
        cause: The reason for the rejection.
        detail: Additional context, such as a file name.
    """

    def __init__(self, cause: str, detail: object = "") -> None:
        super().__init__(cause)
        self.detail = str(detail)


class UnsupportedImageError(InvalidImageError):
    """The image is valid, but of a kind that the models do not support."""


class NotAScanError(InvalidImageError):
    """The file is valid, but is not a scan: a scout or a dose report, for example."""


def format_scan_name(path: str, scan_id: str) -> str:
    """Formats a scan's name for messages.

    Args:
        path: The scan's file or directory. One directory can contain many series.
        scan_id: The series UID or file stem.

    Returns:
        `path`, followed by `scan_id` unless `path` contains it.
    """
    return path if scan_id in path else f"{path} (series {scan_id})"


@contextlib.contextmanager
def convert_image_errors(name: str) -> Iterator[None]:
    """Converts an `InvalidImageError` raised inside the block to an `InputError`.

    Args:
        name: The file or scan name for the message.

    Raises:
        InputError: The block raised `InvalidImageError`.
    """
    try:
        yield
    except InvalidImageError as error:
        raise InputError(name, str(error), error.detail) from error
