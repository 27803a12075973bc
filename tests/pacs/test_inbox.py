import errno
import io
import os
import zipfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import strategies

from keras_nodules import ct, pacs
from keras_nodules.errors import InputError
from keras_nodules.pacs import directory_watcher
from keras_nodules.pacs import inbox as inbox_module
from keras_nodules.pacs.log_messages import format_scan_id
from tests.pacs.peers import encode_dataset


@pytest.fixture
def build_files(dicom, noise):
    def build_series_files(image=noise, **tags):
        return [(f"Doe/{k}", [encode_dataset(dataset)]) for k, dataset in enumerate(dicom.build_slices(image, **tags))]

    return build_series_files


@pytest.fixture
def read_next_scan(queue, inbox):
    """Reads the next series of the queue, and marks it as done."""

    def read_scan():
        series = queue.dequeue_series()
        [source], _ = inbox.list_sources(series)
        queue.finish_series(series["key"], "done")
        return ct.read(source)

    return read_scan


def build_archive(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            archive.writestr(name, b"".join(content))
    return [buffer.getvalue()]


def read_files(directory):
    return [(path.name, [path.read_bytes()]) for path in sorted(directory.iterdir())]


def poll_and_copy(watcher):
    new_files = watcher.poll_directory()
    for fingerprint, paths in new_files.items():
        watcher.copy_files(fingerprint, paths)
    return len(new_files)


def test_series_is_queued_again_only_for_new_files(inbox, queue, build_files, read_next_scan, noise):
    assert inbox.add_files(build_files()[:8]) == pacs.Receipt(stored_count=8)
    assert len(read_next_scan().voxels) == 8
    assert inbox.add_files(build_files()[:8]) == pacs.Receipt(duplicate_count=8)
    assert queue.dequeue_series() is None
    assert inbox.add_files([("study.ZIP", build_archive(build_files()))]) == pacs.Receipt(4, 8)
    np.testing.assert_array_equal(read_next_scan().voxels, sitk.GetArrayFromImage(noise))


def test_changed_instance_replaces_previous_version(inbox, queue, build_files):
    inbox.add_files(build_files())
    assert inbox.add_files(build_files(PatientName="Roe^Jane")).stored_count == 12
    assert [entry.file_count for entry in queue.list_pending()] == [12]


def test_slices_with_equal_instance_uids_are_all_stored(inbox, build_files, read_next_scan):
    inbox.add_files(build_files(SOPInstanceUID="1.1"))
    assert len(read_next_scan().voxels) == 12


@pytest.mark.parametrize("tags", [{"PatientID": "8"}, {"PatientID": "8", "SOPInstanceUID": "1.9"}])
def test_corrected_patient_id_replaces_series_and_is_logged(inbox, build_files, read_next_scan, caplog, tags):
    inbox.add_files(build_files())
    assert inbox.add_files(build_files(**tags)) == pacs.Receipt(stored_count=12)
    assert read_next_scan().identifiers.patient_id == "8"
    assert (len(list(inbox.directory.iterdir())), len(list(inbox.directory.rglob("*.dcm")))) == (1, 12)
    assert caplog.text.count("1.2.3: sent again with another PatientID") == 1


def test_other_patients_images_cannot_replace_series(inbox, build_files, read_next_scan, noise):
    inbox.add_files(build_files())
    receipt = inbox.add_files(build_files(noise + 1, PatientID="8"))
    assert len(receipt.rejected) == 12
    assert "belongs to other images of another patient" in receipt.rejected[0][1]
    assert read_next_scan().identifiers.patient_id == "7"


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_received_text_never_becomes_a_path(inbox, build_files, tmp_path):
    instance = build_files(SeriesInstanceUID="../../../out", SOPInstanceUID="../../../../out")[0]
    files = [instance, ("../../out.nii", [b"x"]), (f"{tmp_path}/out.mha", [b"x"]), ("..\\..\\out.nrrd", [b"x"])]
    assert inbox.add_files([*files, ("a.zip", build_archive(files))]).stored_count == 4
    assert [path for path in tmp_path.rglob("*") if "out" in path.name] == []


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    strategies.text(strategies.sampled_from("./\\a \0\udc80"), max_size=5),
    strategies.sampled_from(["", ".zip", ".nii.gz", ".mhd", ".raw", ".dcm"]),
    strategies.sampled_from([b"", b"PK\3\4", b"\0" * 128 + b"DICM", b"\x08\x00\x05\x00"]),
    strategies.binary(max_size=40),
)
def test_receipt_accounts_for_any_file(inbox, stem, suffix, prefix, content):
    receipt = inbox.add_files([(stem + suffix, [prefix, content])])
    assert receipt.stored_count + receipt.duplicate_count + len(receipt.rejected) == 1
    assert list(inbox.scratch_directory.iterdir()) == []


def test_file_is_private_and_synced_before_acknowledgement(inbox, build_files, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino) or fsync(descriptor))
    inbox.add_files(build_files()[:1])
    [path] = inbox.directory.rglob("*.dcm")
    assert {entry.stat().st_ino for entry in (path, *path.parents[:3])} <= synced
    assert path.stat().st_mode & 0o777 == 0o600


def test_file_without_row_after_kill_is_not_a_duplicate(inbox, build_files, read_next_scan, monkeypatch):
    inbox.add_files(build_files()[:11])
    read_next_scan()
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *paths: replace(*paths) and 1 / 0)
        inbox.add_files(build_files()[11:])
    assert inbox.add_files(build_files()[11:]).stored_count == 1
    assert len(read_next_scan().voxels) == 12


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr", ".nii.gz", ".mha"])
def test_image_keeps_its_stem_and_replaces_no_other(inbox, read_next_scan, noise, tmp_path, suffix):
    (directory := tmp_path / "upload").mkdir()
    ids = []
    for image in (noise, noise + 1):
        sitk.WriteImage(image, directory / f"ct{suffix}")
        assert not inbox.add_files(read_files(directory)).rejected
        scan = read_next_scan()
        np.testing.assert_array_equal(scan.voxels, sitk.GetArrayFromImage(image))
        assert inbox.add_files(read_files(directory)).stored_count == 0
        ids.append(scan.id)
    assert ids[0] == "ct"
    assert ids[1].startswith("ct-")


@pytest.mark.parametrize("template", ["{}", "LIST 3D\n{}"])
def test_image_header_cannot_reference_file_outside_upload(inbox, read_next_scan, noise, tmp_path, template):
    sitk.WriteImage(noise, tmp_path / "other.mhd")
    header = (tmp_path / "other.mhd").read_text().replace("other.raw", template.format(tmp_path / "other.raw"))
    inbox.add_files([("ct.mha", [header.encode()])])
    with pytest.raises(InputError, match="data"):
        read_next_scan()


def test_rejections_name_their_cause(inbox, queue, build_files, monkeypatch):
    monkeypatch.setattr(inbox_module, "MAX_FILE_BYTES", 5000)
    monkeypatch.setattr(inbox_module, "MAX_SERIES_FILES", 11)
    invalid_files = {"a.txt": b"notes", "b.zip": b"PK", "c.mhd": b"", "d.nii": bytes(5001)}
    receipt = inbox.add_files([*((name, [content]) for name, content in invalid_files.items()), *build_files()])
    phrases = ["not DICOM", "damaged", "must come together", "past the limit", "limit of 11 files"]
    assert [phrase in cause for phrase, (_, cause) in zip(phrases, receipt.rejected, strict=True)] == [True] * 5
    assert [entry.file_count for entry in queue.list_pending()] == [11]


def test_full_disk_acknowledges_nothing(inbox, queue, build_files, monkeypatch):
    monkeypatch.setattr(inbox_module, "RESERVE_BYTES", 2**70)
    with pytest.raises(OSError, match="nearly full"):
        inbox.add_files([("study.zip", build_archive(build_files()))])
    assert queue.list_pending() == []


def test_watcher_copies_each_stable_file_once(store, queue, read_next_scan, dicom, noise, tmp_path, caplog):
    directory = tmp_path / "drop"
    last_path = dicom.write_series(directory / "Doe Jane", dicom.build_slices(noise))[-1]
    sitk.WriteImage(noise, directory / "ct.mhd")
    (directory / "Doe.txt").write_text("notes")
    content = last_path.read_bytes()
    last_path.write_bytes(content[:-200])
    watcher = directory_watcher.DirectoryWatcher(directory, store)
    assert [poll_and_copy(watcher) for _ in range(3)] == [0, 14, 0]
    last_path.write_bytes(content)  # The copy had only stalled.
    change_times = {path: path.stat().st_ctime_ns for path in directory.rglob("*")}
    watcher = directory_watcher.DirectoryWatcher(directory, store)
    assert [poll_and_copy(watcher) for _ in range(3)] == [0, 1, 0]
    for _ in range(2):
        np.testing.assert_array_equal(read_next_scan().voxels, sitk.GetArrayFromImage(noise))
    assert queue.dequeue_series() is None
    assert {path: path.stat().st_ctime_ns for path in directory.rglob("*")} == change_times
    assert "skipped 1 watched file" in caplog.text
    assert "Doe" not in caplog.text


def test_watcher_retries_file_after_read_error(store, queue, inbox, dicom, noise, tmp_path, monkeypatch, caplog):
    unreadable_path = dicom.write_series(tmp_path / "drop", dicom.build_slices(noise))[3]
    watcher, open_path = directory_watcher.DirectoryWatcher(tmp_path / "drop", store), Path.open

    def open_or_fail(path, *arguments):
        if path == unreadable_path:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return open_path(path, *arguments)

    monkeypatch.setattr(directory_watcher, "RETRY_DELAY_S", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_or_fail)
        assert [poll_and_copy(watcher) for _ in range(3)] == [0, 12, 1]
    assert [poll_and_copy(watcher) for _ in range(2)] == [1, 0]
    assert [entry.file_count for entry in queue.list_pending()] == [12]
    assert caplog.text.count("will be retried: Input/output error") == 1


def test_format_scan_id_shows_only_uids():
    assert format_scan_id("1.2.3-2") == "1.2.3-2"
    assert "Doe" not in format_scan_id("Doe_Jane")
