"""Atomic writes: a file has either its previous or its complete new content, and an error names the file."""

import contextlib
import errno
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_nodules.storage.paths import PathLike, resolve_path

_WRITE_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EISDIR)


class _WriteError(OSError):
    """Already names the right file, so an outer `translate_write_errors` does not wrap it again."""


@contextlib.contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Converts any library's error for a full or read-only disk to an `OSError`.

    Args:
        path: The file or directory that the block writes.

    Raises:
        OSError: The block could not write. Its `filename` is `path`.
    """
    try:
        yield
    except Exception as error:
        for code in _WRITE_ERROR_CODES:
            # Matched by message, because TensorFlow and ITK raise their own exception types without an errno.
            if os.strerror(code) in str(error) and not isinstance(error, _WriteError | ValueError):
                raise _WriteError(code, f"cannot be written: {os.strerror(code)}", str(path)) from error
        raise


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Replaces a file with a temporary file if the block succeeds.

    Args:
        path: A local path or a URL. Missing parent directories are created.

    Yields:
        The temporary local path to write, which has the same suffix as `path`.

    Raises:
        OSError: `path` cannot be written.
    """
    target = resolve_path(path)
    with translate_write_errors(target):
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = target.with_name(f".partial-{secrets.token_hex(4)}-{target.name}")
            try:
                yield temporary_path
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)
            return
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory, target.name)
            try:  # An upload to an object store is atomic, so no rename is needed.
                target.fs.put_file(str(Path(directory, target.name)), target.path)
            except Exception as error:
                raise _WriteError(errno.EIO, f"cannot be written: {error}", str(target)) from error


def write_bytes(path: PathLike, content: bytes, *, private: bool = False) -> None:
    """Writes `content` atomically to `path`, a local path or a URL. Only its owner can read a `private` file."""
    with write_atomically(path) as temporary_path:
        temporary_path.touch(0o600 if private else 0o666)
        temporary_path.write_bytes(content)


def write_json(path: PathLike, value: Any) -> None:
    """Writes `value` atomically to `path` as indented JSON. NaN and infinity raise a `ValueError`."""
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())
