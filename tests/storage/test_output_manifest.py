import contextlib
import errno
import os
import subprocess
import sys

import pytest

from keras_nodules import storage
from keras_nodules.errors import InputError, UsageError


@pytest.fixture(params=["local", "url"])
def directory(request, tmp_path):
    return tmp_path if request.param == "local" else storage.resolve_path(f"memory://{tmp_path.name}")


def write_output(directory, content, writer="job", **options):
    with storage.acquire_output(directory, writer, ["a.csv", "logs"], **options) as output_directory:
        storage.write_bytes(output_directory / "a.csv", content)
        storage.write_bytes(output_directory / "logs" / content.decode(), content)


def test_acquire_output_replaces_tracked_files_unless_modified(directory):
    write_output(directory, b"one")
    write_output(directory, b"two")
    (directory / "a.csv").write_bytes(b"two, with notes")
    with pytest.raises(UsageError, match=r"a\.csv: this command did not write it"):
        write_output(directory, b"three", overwrite=True)
    assert (directory / "a.csv").read_bytes() == b"two, with notes"


@pytest.mark.parametrize("name", ["a.csv", "logs/user_file"])
def test_acquire_output_rejects_untracked_file_without_writing(directory, name):
    storage.write_bytes(directory / name, b"user data")
    initial_paths = set(directory.rglob("*"))
    with pytest.raises(UsageError):
        write_output(directory, b"one")
    assert set(directory.rglob("*")) == initial_paths


def test_acquire_output_rejects_file_of_another_writer(directory):
    write_output(directory, b"one")
    with pytest.raises(UsageError):
        write_output(directory, b"two", "other")


def test_acquire_output_replaces_legacy_file(directory):
    storage.write_bytes(directory / "a.csv", b"legacy,1")
    write_output(directory, b"one", is_legacy_file=lambda path: storage.has_header(path, b"legacy,"))
    assert (directory / "a.csv").read_bytes() == b"one"


def test_acquire_output_requires_overwrite_for_different_settings(directory):
    write_output(directory, b"one", settings={"size": (1, 2)})
    write_output(directory, b"two", settings={"size": (1, 2)})
    with pytest.raises(UsageError, match=r"size \[1, 2\], and this run has 3; .* --overwrite"):
        write_output(directory, b"three", settings={"size": 3})
    write_output(directory, b"four", settings={"size": 3}, overwrite=True)
    write_output(directory, b"five", settings={"size": 3})


def test_acquire_output_rejects_concurrent_run(tmp_path):
    with storage.acquire_output(tmp_path, "job", []), pytest.raises(InputError, match="another run"):
        write_output(tmp_path, b"one")
    write_output(tmp_path, b"one")


def test_killed_run_releases_lock_and_leaves_files_tracked(tmp_path):
    program = f"""
import os
from keras_nodules import storage
with storage.acquire_output({str(tmp_path)!r}, "job", ["a.csv"]) as directory:
    storage.write_bytes(directory / "a.csv", b"half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    write_output(tmp_path, b"whole")


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError("x; Disk quota exceeded")]
)
def test_write_atomically_on_full_disk_names_file_and_keeps_previous_content(error, tmp_path):
    storage.write_bytes(tmp_path / "a", b"old")
    with pytest.raises(OSError, match="cannot be written") as error_info, contextlib.ExitStack() as stack:
        stack.enter_context(storage.translate_write_errors(tmp_path))
        stack.enter_context(storage.write_atomically(tmp_path / "a")).write_bytes(b"ne")
        raise error
    assert error_info.value.filename == str(tmp_path / "a")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_fetch_local_copy_refreshes_when_source_changes(directory):
    for content in (b"one", b"other"):
        storage.write_bytes(directory / "shard", content)
        assert storage.fetch_local_copy(directory / "shard").read_bytes() == content


def test_upload_staged_files_copies_nested_files(directory):
    storage.write_bytes(storage.get_staging_directory(directory / "logs") / "train" / "events", b"one")
    storage.upload_staged_files(directory / "logs")
    assert (directory / "logs" / "train" / "events").read_bytes() == b"one"


def test_resolve_path_rejects_unknown_scheme():
    with pytest.raises(UsageError, match="nosuch://bucket"):
        storage.resolve_path("nosuch://bucket")
