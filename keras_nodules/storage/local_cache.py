"""Local copies of remote files, because TensorFlow opens only local files. They are deleted when the process exits."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from keras_nodules.storage.atomic import write_atomically, write_bytes
from keras_nodules.storage.hashing import hash_text
from keras_nodules.storage.paths import PathLike, resolve_path


def fetch_local_copy(path: PathLike) -> Path:
    """Downloads a remote file, unless its current content is cached.

    Args:
        path: A local path or a URL.

    Returns:
        A local file with the content of `path`: `path` itself if that is local.
    """
    source = resolve_path(path)
    if isinstance(source, Path):
        return source
    local_copy = _get_cache_directory(f"{source} {source.fs.ukey(source.path)}") / source.name
    if not local_copy.exists():
        with write_atomically(local_copy) as temporary_path:
            source.fs.get_file(source.path, str(temporary_path))
    return local_copy


def get_staging_directory(directory: PathLike) -> Path:
    """Returns the local directory that `upload_staged_files` copies to `directory`: itself, if it is local."""
    target = resolve_path(directory)
    return target if isinstance(target, Path) else _get_cache_directory(str(target))


def upload_staged_files(directory: PathLike) -> None:
    """Copies the files in `get_staging_directory(directory)` to `directory`, if that is a URL."""
    target, staging_directory = resolve_path(directory), get_staging_directory(directory)
    if not isinstance(target, Path):
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            write_bytes(target / path.relative_to(staging_directory).as_posix(), path.read_bytes())


def _get_cache_directory(cache_key: str) -> Path:
    return _get_cache_root() / hash_text(cache_key)[:24]


@functools.cache
def _get_cache_root() -> Path:
    directory = tempfile.mkdtemp(prefix="keras_nodules-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
