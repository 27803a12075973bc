import functools
import socket
import subprocess
import tempfile
import threading

import numpy as np
import pydicom
import pynetdicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pynetdicom import _config

from keras_nodules import ct, pacs
from keras_nodules.errors import UsageError
from keras_nodules.pacs import inbox as inbox_module
from keras_nodules.pacs import storage_scp
from keras_nodules.pacs.dicom_worker import DicomWorker
from keras_nodules.pacs.supervisor import SupervisedProcess
from tests.pacs.peers import send_datasets, wait_until


@pytest.fixture
def start_server(output, inbox, monkeypatch):
    """Opens a port in this process, and afterwards undoes what that changes."""
    for name in ("STORE_RECV_CHUNKED_DATASET", "LOG_HANDLER_LEVEL"):
        monkeypatch.setattr(_config, name, getattr(_config, name))
    monkeypatch.setattr(tempfile, "tempdir", tempfile.tempdir)
    servers = []

    def start(*senders):
        settings = pacs.Settings(output=output, port=0, senders=tuple(map(pacs.Sender.parse, senders)))
        servers.append(storage_scp.StorageScp(inbox, settings))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def test_dcmtk_echoes_and_stores(start_server, run_dcmtk, dicom, noise, inbox, tmp_path):
    port, paths = start_server().port, dicom.write_series(tmp_path / "series", dicom.build_slices(noise))
    assert run_dcmtk("echoscu", port).returncode == 0
    assert "Called AE Title Not Recognized" in run_dcmtk("echoscu", port, called="OTHER").stderr
    for path in paths[:4]:
        subprocess.run(["dcmcjpeg", path, path], check=True)
    assert run_dcmtk("storescu", port, *paths[:4], options=["--propose-lossless"]).returncode == 0
    assert run_dcmtk("storescu", port, *paths[4:8], options=["--propose-implicit"]).returncode == 0
    assert run_dcmtk("storescu", port, *paths[8:], options=["--propose-deflated", "--combine"]).returncode == 0
    syntaxes = {pydicom.dcmread(path).file_meta.TransferSyntaxUID for path in inbox.directory.rglob("*.dcm")}
    assert syntaxes == {uid.JPEGLosslessSV1, uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian}
    np.testing.assert_array_equal(ct.read(inbox.directory).voxels, sitk.GetArrayFromImage(noise))


@pytest.mark.parametrize(
    ("senders", "allowed"),
    [
        (["SCANNER@127.0.0.1"], True),
        (["OTHER@127.0.0.1", "127.0.0.0/8"], True),
        (["OTHER@127.0.0.1", "SCANNER@127.0.0.2"], False),
        (["127.0.0.2"], False),
    ],
)
def test_only_listed_senders_are_accepted(start_server, dicom, noise, queue, senders, allowed):
    assert list(send_datasets(start_server(*senders).port, dicom.build_slices(noise)[:1])) == [0] * allowed
    assert len(queue.list_pending()) == allowed


def test_only_stored_objects_are_acknowledged(start_server, dicom, noise, queue, monkeypatch):
    server, (first, second, private, *_) = start_server(), dicom.build_slices(noise)
    del second.SeriesInstanceUID
    private.SOPClassUID, private.SeriesInstanceUID = "1.3.12.2.1107.5.9.1", "1.9"
    assert list(send_datasets(server.port, [second, private])) == [0xC000, 0]
    monkeypatch.setattr(inbox_module, "RESERVE_BYTES", 2**70)
    assert list(send_datasets(server.port, [first])) == [0xA700]
    assert [entry.id for entry in queue.list_pending()] == ["1.9"]


def test_transfer_past_size_limit_is_aborted(start_server, dicom, inbox, queue, monkeypatch):
    server = start_server()
    monkeypatch.setattr(inbox_module, "MAX_FILE_BYTES", 200_000)
    assert list(send_datasets(server.port, dicom.build_slices(sitk.Image(256, 256, 3, sitk.sitkInt16)))) == [0] * 3
    assert list(
        send_datasets(server.port, dicom.build_slices(sitk.Image(2048, 2048, 1, sitk.sitkInt16), series="1.9"))
    ) == [None]
    assert [entry.id for entry in queue.list_pending()] == ["1.2.3"]
    monkeypatch.setattr(storage_scp, "NETWORK_TIMEOUT_S", 0)
    server.remove_stale_transfers()
    assert [path for path in inbox.scratch_directory.rglob("*") if path.is_file()] == []


def test_undecodable_transfer_syntaxes_are_rejected(start_server):
    entity, jpeg_xl, private_syntax = pynetdicom.AE(), "1.2.840.10008.1.2.4.110", "1.2.840.113619.5.2"
    for syntaxes in (jpeg_xl, private_syntax, [jpeg_xl, uid.JPEG2000, uid.JPEG2000Lossless], uid.RLELossless):
        entity.add_requested_context(uid.CTImageStorage, syntaxes)
    association = entity.associate("127.0.0.1", start_server().port, ae_title=pacs.AE_TITLE)
    association.release()
    assert [context.transfer_syntax for context in association.accepted_contexts] == [
        [uid.JPEG2000Lossless],
        [uid.RLELossless],
    ]
    assert [context.status for context in association.rejected_contexts] == ["Transfer Syntax(es) Not Supported"] * 2


@pytest.mark.parametrize("payload", [b"", b"GET / HTTP/1.0\r\n\r\n"])
def test_health_checks_do_not_use_up_associations(start_server, dicom, noise, payload):
    port = start_server().port
    for _ in range(2 * storage_scp.MAX_ASSOCIATIONS):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(payload)
    assert list(send_datasets(port, dicom.build_slices(noise)[:1])) == [0]


@pytest.mark.slow
def test_port_reopens_after_kill_with_acknowledged_files(output, inbox, queue, dicom, noise, find_free_ports, capfd):
    [port], slices, crashed = find_free_ports(1), dicom.build_slices(noise), threading.Event()
    with SupervisedProcess(
        "DICOM port", functools.partial(DicomWorker, pacs.Settings(output=output, port=port)), crashed.set
    ) as child:
        child.wait_until_ready()
        statuses = send_datasets(port, slices)
        assert [next(statuses) for _ in range(5)] == [0] * 5
        child._process.kill()
        wait_until(lambda: crashed.is_set() and child.is_ready)
        assert len(ct.read(inbox.directory).voxels) == 5
        assert list(send_datasets(port, slices)) == [0] * 12
    assert [entry.file_count for entry in queue.list_pending()] == [12]
    assert "Doe" not in capfd.readouterr().err


@pytest.mark.slow
def test_port_in_use_error_names_address(output, inbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = pacs.Settings(output=output, port=listener.getsockname()[1])
        child = SupervisedProcess("DICOM port", functools.partial(DicomWorker, settings))
        with child, pytest.raises(OSError, match=f"in use: '127.0.0.1:{settings.port}'"):
            child.wait_until_ready()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--dicom_host=0.0.0.0", "needs --senders"),
        ("--dicom_host=", "needs --senders"),
        ("--dicom_host=::", "needs --senders"),
        ("--senders=PACS", "must be an IP address"),
        ("--send_to=PACS@host", "TITLE@HOST:PORT"),
        ("--watch={}", "within each other"),
        ("--watch={}/missing", "must be a directory"),
        ("--pacs=PACS", "TITLE@HOST:PORT"),
        ("--send_objects=sr,png", "sr,seg,images,pdf"),
        ("--ae_title=A_TITLE_THAT_IS_TOO_LONG", "1 to 16 ASCII"),
    ],
)
def test_usage_error_creates_no_directory(run_command, output, flag, cause):
    status, _, errors = run_command(
        "serve", f"--output={output}", "--port=0", "--dicom_port=0", flag.format(output.parent)
    )
    assert (status, cause in errors, output.exists()) == (2, True, False)


def test_peer_and_sender_parse_addresses():
    assert pacs.Peer.parse("MY PACS@[::1]:104") == pacs.Peer("MY PACS", "::1", 104)
    assert pacs.Sender.parse("10.1.0.0/24").contains_address("::ffff:10.1.0.7")
    assert not pacs.Sender.parse("10.1.0.0/24").contains_address("::1")
    with pytest.raises(UsageError):
        pacs.Peer.parse("A_TITLE_THAT_IS_TOO_LONG@host:104")
