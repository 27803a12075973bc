"""Tracks which files in an output directory a command wrote.

Each writer has a lock file and a manifest in the directory's `.keras_nodules/`. The manifest holds the SHA-256 of each
file that it wrote. Any other file, and a file that was modified since, is untracked: it belongs to the user and is
never replaced, not even with `overwrite`.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import lease
from keras_nodules.storage.atomic import translate_write_errors, write_json
from keras_nodules.storage.hashing import hash_file
from keras_nodules.storage.paths import AnyPath, PathLike, require_local_path, resolve_path
from keras_nodules.storage.versions import check_format_version

FORMAT_VERSION = 1
METADATA_DIRECTORY = ".keras_nodules"
_WILDCARD_DIGEST = "any"  # Stored for a directory, and for a file while it is being written.

type PathPredicate = Callable[[AnyPath], bool]


class OutputLockedError(InputError):
    """Another run holds the lock on the output."""


@dataclasses.dataclass(frozen=True)
class OutputManifest:
    """The files that one writer tracks in a directory. `acquire_output` combines `validate`, `lock` and `record_files`.

    Attributes:
        directory: The output directory.
        writer: The kind of output, such as `train`. It names the manifest and the lock file.
        is_legacy_file: Whether this writer wrote a path that the manifest lacks. Release 0.2.0 kept no manifest.
    """

    directory: AnyPath
    writer: str
    is_legacy_file: PathPredicate = lambda _: False

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the last successful run."""
        return self._read_manifest()["settings"]

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each tracked file, by its relative path."""
        return self._read_manifest()["files"]

    def list_untracked(self, names: Collection[str]) -> list[AnyPath]:
        """Finds the paths that this writer must not replace.

        Args:
            names: Paths relative to `directory`.

        Returns:
            Those that exist, are not empty, and were either not written by this writer or modified since.
        """
        digests = self.hashes

        def can_replace(name: str) -> bool:
            path = self.directory / name
            if not path.exists() or _is_empty(path):
                return True
            if name not in digests:
                return self.is_legacy_file(path)
            return digests[name] == _WILDCARD_DIGEST or digests[name] == _hash_path(path)

        return [self.directory / name for name in names if not can_replace(name)]

    def validate(self, names: Collection[str], settings: Mapping[str, Any] | None = None) -> None:
        """Checks that a run may write its files. It writes nothing.

        Args:
            names: The paths that the run writes, relative to `directory`.
            settings: The run's settings, or None to accept existing results with any settings.

        Raises:
            UsageError: One of `names` is untracked, or the existing results have different settings.
        """
        if untracked := self.list_untracked(names):
            raise UsageError(
                f"{untracked[0]}: this command did not write it, or it was changed since;"
                " move it, or use another output"
            )
        manifest = self._read_manifest()
        if settings and (not names or any((self.directory / name).exists() for name in manifest["files"])):
            require_same_settings(self.directory, manifest["settings"], settings)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Holds this writer's lock until the block or the process ends. In an object store, it is a lease.

        Raises:
            OutputLockedError: Another run holds the lock.
        """
        lock_path = self.directory / METADATA_DIRECTORY / f"{self.writer}.lock"
        if not isinstance(self.directory, Path):
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(lease.acquire_lease(lock_path))
                except lease.LeaseHeldError:
                    cause = f"another run is writing to this output, or was killed in the last {lease.LEASE_SECONDS} s"
                    raise OutputLockedError(self.directory, f"{cause}; wait until it ends") from None
                yield
            return
        import filelock  # Imported lazily: it loads asyncio, which would slow down `--help`.

        lock = filelock.FileLock(lock_path, timeout=0, thread_local=False)
        try:
            with translate_write_errors(self.directory):
                lock.acquire()
        except filelock.Timeout:
            cause = "another run is writing to this output; wait until it ends"
            raise OutputLockedError(self.directory, cause) from None
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def record_files(self, names: Collection[str], settings: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Tracks files with the content that they have when the block ends.

        Args:
            names: The paths that the block writes, relative to `directory`.
            settings: The run's settings. They are stored only if the block succeeds.
        """
        manifest = self._read_manifest()
        other_digests = {name: digest for name, digest in manifest["files"].items() if name not in names}
        # Also recorded before the block, so that the files of a killed run are tracked.
        write_json(self._path, manifest | {"files": other_digests | dict.fromkeys(names, _WILDCARD_DIGEST)})
        try:
            yield
            manifest["settings"] = settings or manifest["settings"]
        finally:
            digests = {name: _hash_path(self.directory / name) for name in names if (self.directory / name).exists()}
            with contextlib.suppress(OSError):  # A full disk must not mask the block's own exception.
                write_json(self._path, manifest | {"files": other_digests | digests})

    @property
    def _path(self) -> AnyPath:
        return self.directory / METADATA_DIRECTORY / f"{self.writer}.json"

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self._path.read_bytes())
        except FileNotFoundError, NotADirectoryError, ValueError:
            return {"format_version": FORMAT_VERSION, "files": {}, "settings": {}}
        check_format_version(self._path, manifest["format_version"], FORMAT_VERSION)
        return manifest


@contextlib.contextmanager
def acquire_output(
    directory: PathLike,
    writer: str,
    names: Collection[str],
    *,
    is_legacy_file: PathPredicate = lambda _: False,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Iterator[AnyPath]:
    """Validates and locks an output directory, and tracks the files that the block writes.

    Args:
        directory: A local path or a URL. It is not modified if validation fails.
        writer: The kind of output. Different writers can share a directory, but not a file.
        names: The files that the block may write, and subdirectories that are tracked as a whole.
        is_legacy_file: Whether this writer, in release 0.2.0, wrote one of `names` that the manifest lacks.
        settings: The JSON-serializable settings that determine the results. They must contain no paths.
        overwrite: Whether to replace results that have different settings.

    Yields:
        `directory` as a path object.

    Raises:
        UsageError: One of `names` is untracked, or the existing results have different settings.
        OutputLockedError: Another run holds the lock.

    Example:
        >>> with acquire_output("results", "evaluate", ["metrics.json"]) as directory:
        ...     write_json(directory / "metrics.json", {"cpm": 0.9})
    """
    manifest = OutputManifest(resolve_path(directory), writer, is_legacy_file)
    manifest.validate(names, None if overwrite else settings)
    with manifest.lock():
        manifest.validate(names, None if overwrite else settings)  # Another run may have finished since the first call.
        with manifest.record_files(names, settings):
            yield manifest.directory


@contextlib.contextmanager
def acquire_output_file(path: PathLike, writer: str, **options: Any) -> Iterator[Path]:
    """Applies `acquire_output` to an output that is one local file.

    Args:
        path: The output file.
        writer: The kind of output.
        **options: The keyword arguments of `acquire_output`.

    Yields:
        `path` as a `Path`.

    Raises:
        UsageError: `path` is a URL or a directory, or `acquire_output` rejects it.
    """
    file = require_local_path(path)
    if file.is_dir():
        raise UsageError(f"the output must be a file; received the directory '{path}'")
    with acquire_output(file.parent, f"{writer}-{file.name}", [file.name], **options):
        yield file


def require_same_settings(output: object, stored_settings: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Checks that a run has the same settings as existing results. A key that either side lacks is ignored.

    Args:
        output: The location of the results, for the error message.
        stored_settings: The settings of the existing results, as loaded from JSON.
        settings: The settings of this run.

    Raises:
        UsageError: A value differs.
    """
    for name, value in json.loads(json.dumps(settings)).items():
        if stored_settings.get(name, value) != value:
            raise UsageError(
                f"{output}: its results were made with {name} {stored_settings[name]}, and this run has {value};"
                " choose another output, or give --overwrite"
            )


def has_header(path: AnyPath, header: bytes) -> bool:
    """Returns whether `path` is a file whose first bytes are `header`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _is_empty(path: AnyPath) -> bool:
    return not any(path.iterdir()) if path.is_dir() else not path.stat().st_size


def _hash_path(path: AnyPath) -> str:
    return _WILDCARD_DIGEST if path.is_dir() else hash_file(path)
