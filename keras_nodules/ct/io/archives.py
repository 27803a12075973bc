"""Uniform access to files on disk and to members of zip archives."""

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from keras_nodules.ct.io import dicom_deflate, validation
from keras_nodules.ct.source import InvalidImageError

_MAX_OPEN_ARCHIVES = 8  # a directory can contain more archives than a process may have open files


@dataclasses.dataclass(frozen=True)
class File:
    """A file on disk, or a member of a zip archive.

    Attributes:
        path: The file or archive on disk.
        member: The name inside the archive, or "" for a plain file.
    """

    path: Path
    member: str = ""

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        """The base name of the file or member."""
        return PurePosixPath(self.member).name if self.member else self.path.name

    @property
    def directory(self) -> File:
        """The parent directory, inside the archive for a member."""
        return self.get_sibling("")

    def get_sibling(self, name: str) -> File:
        """Returns the file called `name` in the same directory."""
        if self.member:
            return File(self.path, str(PurePosixPath(self.member).parent / name))
        return File(self.path.parent / name)


class Storage(contextlib.ExitStack):
    """A context manager that opens files. It caches open archives: listing one is slower than reading a slice."""

    def __init__(self) -> None:
        super().__init__()
        self._archives: dict[Path, zipfile.ZipFile] = {}
        self._extracted_paths: dict[File, Path] = {}
        self._last_inflated: File | None = None

    @functools.cached_property
    def temporary_directory(self) -> Path:
        """A directory that is deleted when the context exits."""
        return Path(self.enter_context(tempfile.TemporaryDirectory()))

    def exists(self, file: File) -> bool:
        """Returns whether `file` exists on disk or in its archive."""
        return file.member in self._open_archive(file.path).namelist() if file.member else file.path.is_file()

    def list_members(self, path: Path) -> list[File]:
        """Lists the files in a zip archive, except hidden ones.

        Args:
            path: The archive.

        Returns:
            The members, sorted by name.

        Raises:
            InvalidImageError: The archive is damaged, encrypted, or exceeds the size or file count limit.
        """
        with _convert_read_errors():
            entries = self._open_archive(path).infolist()
        size = sum(entry.file_size for entry in entries)
        if size > validation.MAX_ARCHIVE_BYTES or len(entries) > validation.MAX_ARCHIVE_FILES:
            raise InvalidImageError(
                f"it unpacks to {len(entries):,} files and {size / 2**30:.1f} GiB, past the limit of "
                f"{validation.MAX_ARCHIVE_FILES:,} files and {validation.MAX_ARCHIVE_BYTES / 2**30:g} GiB; "
                "unpack it first"
            )
        if any(entry.flag_bits & 1 for entry in entries):
            raise InvalidImageError("the archive is encrypted; unpack it first")
        names = sorted(entry.filename for entry in entries if not entry.is_dir())
        return [File(path, name) for name in names if not any(map(_is_hidden, PurePosixPath(name).parts))]

    def get_size(self, file: File) -> int:
        """Returns the uncompressed size of `file` in bytes, or raises `InvalidImageError` if it is unreadable."""
        with _convert_read_errors():
            return (
                self._open_archive(file.path).getinfo(file.member).file_size
                if file.member
                else file.path.stat().st_size
            )

    @contextlib.contextmanager
    def open(self, file: File) -> Iterator[IO[bytes]]:
        """Opens a file for binary reading.

        Args:
            file: The file or archive member.

        Yields:
            The stream.

        Raises:
            InvalidImageError: The file is missing or unreadable, or its archive is damaged.
        """
        with (
            _convert_read_errors(),
            self._open_archive(file.path).open(file.member) if file.member else file.path.open("rb") as stream,
        ):
            yield stream

    def extract_to_disk(self, file: File, *companions: File) -> Path:
        """Provides a file system path for a file, extracting it if it is an archive member.

        Args:
            file: The file or archive member.
            *companions: Members to extract into the same directory.

        Returns:
            A path that is valid until the context exits.
        """
        if not file.member:
            return file.path
        if file not in self._extracted_paths:
            directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
            for member in (file, *companions):
                with self.open(member) as stream, (directory / member.name).open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
            self._extracted_paths[file] = directory / file.name
        return self._extracted_paths[file]

    def get_inflated_file(self, file: File) -> File:
        """Decompresses a DICOM file if it has the deflated transfer syntax.

        Args:
            file: A DICOM file.

        Returns:
            `file` itself, or a temporary copy that is valid until another file is inflated.

        Raises:
            InvalidImageError: The file is unreadable, or exceeds `MAX_INFLATED_BYTES`.
        """
        if file != self._last_inflated:
            with self.open(file) as stream:
                if not (preamble := dicom_deflate.read_preamble(stream)):
                    return file
                self._last_inflated = None
                dicom_deflate.inflate_file(preamble, stream, self.temporary_directory / "inflated.dcm")
            self._last_inflated = file
        return File(self.temporary_directory / "inflated.dcm")

    def _open_archive(self, path: Path) -> zipfile.ZipFile:
        if path not in self._archives:
            if len(self._archives) >= _MAX_OPEN_ARCHIVES:
                self._archives.pop(next(iter(self._archives))).close()
            self._archives[path] = self.enter_context(zipfile.ZipFile(path))
        return self._archives[path]


def walk_files(path: Path) -> Iterator[Path]:
    """Iterates over the files under a directory, except hidden ones.

    Args:
        path: A directory or a file. Symbolic links are followed, and each directory is visited once.

    Yields:
        The paths in sorted order.
    """
    visited = set()
    pending = [path]
    while pending:
        entry = pending.pop()
        if not entry.is_dir() or not os.access(entry, os.R_OK | os.X_OK):
            yield entry  # an unreadable directory fails on opening, and is reported like an unreadable file
        elif entry.resolve() not in visited:
            visited.add(entry.resolve())
            pending += sorted((child for child in entry.iterdir() if not _is_hidden(child.name)), reverse=True)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") and name != ".."


@contextlib.contextmanager
def _convert_read_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise InvalidImageError("a truncated, damaged or unsupported archive", error) from error
    except (FileNotFoundError, KeyError) as error:
        raise InvalidImageError("no such file or directory") from error
    except OSError as error:
        raise InvalidImageError(f"cannot be read ({error.strerror or type(error).__name__})") from error
