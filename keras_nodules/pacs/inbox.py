"""Stores received files. A file is on disk, and its series in the queue, before its sender gets a response."""

import collections
import contextlib
import dataclasses
import errno
import functools
import hashlib
import logging
import os
import shutil
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from keras_nodules import ct
from keras_nodules.ct.io import dicom_headers, discovery, itk_images, library_errors, validation
from keras_nodules.ct.io.archives import File, Storage
from keras_nodules.ct.io.dicom_series import Series
from keras_nodules.ct.io.dicom_tags import DAMAGED_DICOM_MESSAGE, Tags
from keras_nodules.ct.source import InvalidImageError
from keras_nodules.pacs.log_messages import format_scan_id
from keras_nodules.storage import hash_file
from keras_nodules.store import Store, hash_identifier
from keras_nodules.store.records import SERVICE_DIRECTORY

MAX_UPLOAD_BYTES = 4 * 2**30
MAX_UPLOAD_FILES = 10_000
MAX_FILE_BYTES = 2 * 2**30
MAX_SERIES_FILES = 20_000
RESERVE_BYTES = 256 * 2**20  # Kept free, so that readings and results can be stored when the inbox is full.
DISK_FULL_MESSAGE = "the disk is nearly full"
_IMAGE_STUDY = "images"  # The study of every image file.
_MAX_NAME_BYTES = 200
_CHUNK_BYTES = 2**20
_KEYWORDS = ("SeriesInstanceUID", "StudyInstanceUID", "PatientID", "SOPInstanceUID", "ImagePositionPatient")

type IncomingFile = tuple[str, Iterable[bytes]]
"""A file's name, and its content, which is read lazily."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Receipt:
    """The outcome of adding files.

    Attributes:
        stored_count: The number of new or changed files.
        duplicate_count: The number of files that had been received before, unchanged.
        rejected: The name, which may be a patient's, and the cause for each rejected file.
    """

    stored_count: int = 0
    duplicate_count: int = 0
    rejected: list[tuple[str, str]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _StagedFile:
    """A file that is synced to the scratch directory, with its row of `files`."""

    path: Path
    name: str
    sha256: str
    syntax: str | None = None
    pixel_hash: str | None = None


class Inbox:
    """The received files, in STUDY/SERIES/ directories. Every name is a hash, and never a sender's text.

    Args:
        store: The results database.

    Attributes:
        directory: The root of the study directories.
        scratch_directory: The directory for incomplete files, on the same file system.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.directory = store.directory / SERVICE_DIRECTORY / "inbox"
        self.scratch_directory = self.directory.with_name("scratch")

    def prepare_directories(self) -> None:
        """Creates the directories, and deletes the incomplete files of a killed run."""
        shutil.rmtree(self.scratch_directory, ignore_errors=True)
        self.scratch_directory.mkdir()
        self.directory.mkdir(exist_ok=True)
        for directory in self.directory.parents[:2]:
            sync_path(directory)

    def has_free_space(self) -> bool:
        """Returns whether more than `RESERVE_BYTES` are free."""
        return shutil.disk_usage(self.directory).free > RESERVE_BYTES

    def add_files(self, files: Iterable[IncomingFile]) -> Receipt:
        """Stores DICOM files, image files and zip archives of those. Only an I/O failure is raised, as `OSError`."""
        receipt = Receipt()
        self._add_files(files, receipt, unpack_archives=True)
        return receipt

    def add_dicom(self, content: Iterable[bytes]) -> bool:
        """Stores one DICOM file. A later version of an instance replaces the earlier one.

        Args:
            content: The file's chunks.

        Returns:
            Whether the file is new or changed.

        Raises:
            InvalidImageError: The file is rejected.
            OSError: It cannot be stored.
        """
        with self._stage_content(content, MAX_FILE_BYTES) as path:
            with path.open("rb") as stream:
                if not dicom_headers.is_dicom(stream.read(132)):
                    raise InvalidImageError("not DICOM, MetaImage, NIfTI, NRRD or a zip of those")
                stream.seek(0)
                header = dicom_headers.read_dataset(stream)
                pixel_hash = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
            with library_errors.convert_pydicom_errors(DAMAGED_DICOM_MESSAGE):
                series_uid, study_uid, patient_id, instance_uid, position = map(Tags(header).get_text, _KEYWORDS)
            if not 0 < len(series_uid) <= _MAX_NAME_BYTES:
                raise InvalidImageError("it has no valid SeriesInstanceUID")
            # The name includes the position, since some anonymizers give all slices one UID, or none.
            name, syntax = f"{hash_identifier(instance_uid, position)}.dcm", header.file_meta.get("TransferSyntaxUID")
            file = _StagedFile(path, name, _sync_and_hash(path), syntax and str(syntax), pixel_hash)
            with self._store.transaction():
                return self._commit_file(file, get_study_key(patient_id, study_uid), series_uid)

    def list_sources(self, series: sqlite3.Row) -> tuple[list[ct.Source], list[ct.Skipped]]:
        """Lists the scans of one series. As in `scan`, a reformat or a thick series is judged with its study.

        Args:
            series: A row of `series`.

        Returns:
            Its scans, and its entries that are skipped or have failed.
        """
        sources, skipped = discovery.list_entries(self.get_series_directory(series))
        if series["study"] == _IMAGE_STUDY:
            return [dataclasses.replace(source, id=series["id"]) for source in sources], skipped
        is_derived = any(isinstance(source, Series) and source.derived for source in sources)
        if not is_derived and not any(entry.unsuitable for entry in skipped):
            return sources, skipped
        ids = {source.id for source in sources} | {entry.id for entry in skipped}
        sources, skipped = discovery.list_entries(self.directory / series["study"])
        return [source for source in sources if source.id in ids], [entry for entry in skipped if entry.id in ids]

    def get_series_directory(self, series: sqlite3.Row) -> Path:
        """Returns the directory of a row of `series`."""
        return self.directory / series["study"] / series["key"]

    def delete_files(self, series: sqlite3.Row) -> None:
        """Deletes the files of a row of `series`, within the caller's transaction."""
        directory = self.get_series_directory(series)
        if directory.exists():
            shutil.rmtree(directory)
        with contextlib.suppress(OSError):  # The study has other series.
            directory.parent.rmdir()
        self._store.execute("DELETE FROM files WHERE series = ?", series["key"])

    def _add_files(self, files: Iterable[IncomingFile], receipt: Receipt, *, unpack_archives: bool) -> None:
        groups = collections.defaultdict(list)
        for index, (name, content) in enumerate(files):
            groups[get_pair_key(name) or index].append((name, content))
        for key, group in groups.items():
            name, content = group[0]
            try:
                if name.lower().endswith(".zip") and unpack_archives:
                    with self._stage_content(content, validation.MAX_ARCHIVE_BYTES) as path, Storage() as storage:
                        members = [(file.member, _read_member(storage, file)) for file in storage.list_members(path)]
                        self._add_files(members, receipt, unpack_archives=False)
                    continue
                is_image = isinstance(key, str) or itk_images.get_image_stem(_get_base_name(name))
                if self._add_image(group) if is_image else self.add_dicom(content):
                    receipt.stored_count += len(group)
                else:
                    receipt.duplicate_count += len(group)
            except InvalidImageError as error:
                receipt.rejected += [(name, str(error)) for name, _ in group]

    def _add_image(self, group: Sequence[IncomingFile]) -> bool:
        """Stores an image in a zip archive, so that a header finds its data file by a name that is not a path."""
        names = [_get_base_name(name) for name, _ in group]
        stems = [stem for name in names if (stem := itk_images.get_image_stem(name))]
        if get_pair_key(names[0]) and (len(stems), len(names)) != (1, 2):
            raise InvalidImageError(
                "a .mhd or .nhdr header and its data file must come together, and have the same name"
            )
        if not all(name.isprintable() and name[0] != "." and len(name.encode()) <= _MAX_NAME_BYTES for name in names):
            raise InvalidImageError(f"its name must be printable, not hidden, and at most {_MAX_NAME_BYTES} bytes long")
        with self._stage_content([], 0) as path:
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in sorted(group, key=lambda file: file[0]):
                    with archive.open(zipfile.ZipInfo(_get_base_name(name)), "w", force_zip64=True) as member:
                        self._copy_content(content, member, MAX_FILE_BYTES)
            file = _StagedFile(path, "image.zip", _sync_and_hash(path))
            with self._store.transaction():
                # Many files are called ct.nii.gz, and one must not replace the result of another.
                scan_id = stems[0] if self._is_id_available(stems[0], file.sha256) else f"{stems[0]}-{file.sha256[:8]}"
                return self._commit_file(file, _IMAGE_STUDY, scan_id)

    def _is_id_available(self, scan_id: str, sha256: str) -> bool:
        query = "SELECT state, sha256, study FROM series JOIN files ON series = key WHERE key = ? LIMIT 1"
        for row in self._store.query(query, hash_identifier(scan_id)):
            return row["sha256"] == sha256 or (row["state"] == "failed" and row["study"] == _IMAGE_STUDY)
        return not self._store.query("SELECT 1 FROM scans WHERE id = ?", scan_id)

    def _commit_file(self, file: _StagedFile, study: str, scan_id: str) -> bool:
        """Only a file with a row counts as received: one that a kill left without it was never acknowledged."""
        store, key, now = self._store, hash_identifier(scan_id), time.time()
        for series in store.query("SELECT * FROM series WHERE key = ? AND study != ?", key, study):
            if not self._is_same_image(key, file):
                raise InvalidImageError("its series UID belongs to other images of another patient or study")
            _log.warning("%s: sent again with another PatientID or study, which replaces it", format_scan_id(scan_id))
            self.delete_files(series)
        previous = store.query("SELECT sha256 FROM files WHERE series = ? AND name = ?", key, file.name)
        target = self.directory / study / key / file.name
        if previous and previous[0]["sha256"] == file.sha256 and target.exists():
            retry = "UPDATE series SET state = 'waiting', reason = '', arrived = ? WHERE key = ? AND state IN (?, ?)"
            store.execute(retry, now, key, "failed", "waiting")
            return False
        [(file_count,)] = store.query("SELECT count(*) FROM files WHERE series = ?", key)
        if file_count >= MAX_SERIES_FILES and not previous:
            raise InvalidImageError(f"its series is past the limit of {MAX_SERIES_FILES:,} files")
        target.parent.mkdir(parents=True, exist_ok=True)
        file.path.replace(target)
        for directory in target.parents[: 1 if file_count else 3]:
            sync_path(directory)
        values = key, file.name, file.sha256, file.syntax, file.pixel_hash
        store.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", *values)
        store.execute("REPLACE INTO series VALUES (?, ?, ?, 'waiting', '', ?)", key, scan_id, study, now)
        return True

    def _is_same_image(self, key: str, file: _StagedFile) -> bool:
        """Distinguishes a correction of the series `key` from another patient's series that reuses its UID.

        Pixels in different transfer syntaxes are not compared, so the SOPInstanceUID and position decide there.
        """
        query = """SELECT coalesce(max(pixel_hash IS ? OR name = ? AND syntax IS NOT ?), true)
            FROM files WHERE series = ?"""
        return self._store.query(query, file.pixel_hash, file.name, file.syntax, key)[0][0]

    @contextlib.contextmanager
    def _stage_content(self, content: Iterable[bytes], max_bytes: int) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch_directory) as directory:
            (path := Path(directory, "file")).touch(0o600)
            with path.open("wb") as stream:
                self._copy_content(content, stream, max_bytes)
            yield path

    def _copy_content(self, content: Iterable[bytes], target: IO[bytes], max_bytes: int) -> None:
        byte_count = 0
        for chunk in content:
            byte_count += len(chunk)
            if byte_count > max_bytes:
                raise InvalidImageError(f"it is past the limit of {max_bytes / 2**30:g} GiB")
            if not self.has_free_space():
                raise OSError(errno.ENOSPC, DISK_FULL_MESSAGE)
            target.write(chunk)


def get_study_key(patient_id: str, study_uid: str) -> str:
    """Returns the hash that stands for a study in the inbox. It equals `ScanMetadata.header_study`."""
    return hash_identifier(patient_id, study_uid)


def iter_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yields the rest of `stream` in chunks."""
    return iter(functools.partial(stream.read, _CHUNK_BYTES), b"")


def get_pair_key(name: str) -> str:
    """Returns the path stem that a .mhd or .nhdr header shares with its data file, and "" for any other file."""
    path = PurePosixPath(name)
    if headers := itk_images.list_header_candidates(File(Path(path.name))):
        return get_pair_key(str(path.with_name(headers[0].name)))
    return str(path.with_suffix("")) if path.suffix.lower() in (".mhd", ".nhdr") else ""


def sync_path(path: Path) -> None:
    """Flushes a file's content, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_member(storage: Storage, file: File) -> Iterator[bytes]:
    with storage.open(file) as stream:
        yield from iter_chunks(stream)


def _get_base_name(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).name


def _sync_and_hash(path: Path) -> str:
    sync_path(path)
    return hash_file(path)
