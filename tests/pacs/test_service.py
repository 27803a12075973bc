"""The whole service, with its models. Each start takes seconds, so each test follows one through several steps."""

import contextlib
import io
import itertools
import logging
import re
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from keras_nodules import cad, cohort, ct, pacs, report
from keras_nodules.errors import InputError
from keras_nodules.pacs import crashes, inference_worker, storage_scu
from keras_nodules.pacs.delivery import Deliveries
from keras_nodules.pacs.outbox import Outbox
from keras_nodules.pacs.queue import Queue
from keras_nodules.store import Store, hash_identifier, open_store
from tests.pacs.peers import encode_dataset, send_datasets, wait_until
from tests.pacs.test_delivery import get_source_series, list_predecessors, save_reading

pytestmark = pytest.mark.slow
POSITION_MM = (-27, 2, 5)


@pytest.fixture(scope="module")
def options():
    return cohort.Options()


@pytest.fixture(scope="module")
def build_chest(dicom):
    """Returns the slices of a small phantom with one nodule."""

    def build_slices(series, date="20240101", diameter_mm=12, slice_mm=2, **tags):
        image = ct.phantom(0, size_mm=(128, 96, 96), nodules=[(*POSITION_MM, diameter_mm)])[0][:, :, ::slice_mm]
        study_tags = {"StudyInstanceUID": f"2.{date}", "FrameOfReferenceUID": f"3.{date}", "StudyDate": date}
        return dicom.build_slices(image, series=series, SliceThickness=slice_mm, **study_tags | tags)

    return build_slices


@pytest.fixture
def run_worker(output, inbox, outbox, archive, options, monkeypatch):
    """Receives datasets, runs the inference worker in this process until it is idle, and sends the outbox."""
    # pytest has its own use for faulthandler.
    monkeypatch.setattr(inference_worker, "_exit_on_timeout", contextlib.nullcontext)
    archive.start()

    def process_datasets(datasets=(), study_timeout_s=0):
        assert not inbox.add_files(("", [encode_dataset(dataset)]) for dataset in datasets).rejected
        timeouts = {"series_timeout_s": 0, "study_timeout_s": study_timeout_s}
        settings = pacs.Settings(
            output=output, options=options, destination=archive.peer, send_objects=("sr", "seg"), **timeouts
        )
        worker = inference_worker.InferenceWorker(settings)
        while not worker.run_step():
            pass
        storage_scu.send_due_objects(outbox, archive.peer, settings)

    return process_datasets


def get_category(document):
    return document.ContentSequence[-1].ContentSequence[0].ConceptCodeSequence[0].CodeValue


def test_round_trip_with_orthanc(output, orthanc, build_chest, dicom, noise, tmp_path, capfd, caplog):
    caplog.set_level(logging.INFO, "keras_nodules")
    slices, drop = build_chest("1.1"), tmp_path / "drop"
    scout = dicom.build_slices(noise, series="1.2", StudyInstanceUID="2.20240101", ImageType=["ORIGINAL", "LOCALIZER"])
    drop.mkdir()
    peers = {"destination": orthanc.peer, "archive": orthanc.peer}
    settings = pacs.Settings(output=output, ae_title="ROOM", port=0, watch=drop, study_timeout_s=3, **peers)
    with pacs.Service(settings) as service:
        with pytest.raises(InputError, match="another `serve`"), pacs.Service(settings):
            pass
        store = service.store
        orthanc.start("ROOM", service.port)
        orthanc.import_study(build_chest("1.3", "20230101", 8, StudyDescription="CT CHEST"))
        study_id = orthanc.import_study([*slices, scout[0]])
        orthanc.send_request("/modalities/room/store", study_id)
        wait_until(lambda: store.query("SELECT 1 FROM versions"))

        # The prior is retrieved before the first version is sent, and gets no report of its own.
        [first_report] = wait_until(lambda: orthanc.list_instances("SR"))
        assert (get_category(first_report), store.get_scan("1.1").comparison.prior_id) == ("4B", "1.3")
        [segmentation], [document], key_images = map(orthanc.list_instances, ("SEG", "DOC", "OT"))
        assert {item.StudyInstanceUID for item in [first_report, segmentation, document, *key_images]} == {"2.20240101"}
        assert segmentation.pixel_array.any()
        assert (len(key_images), document.EncapsulatedDocument[:5]) == (2, b"%PDF-")
        assert np.linalg.norm(np.subtract(store.get_scan("1.1").findings[0].position_mm, POSITION_MM)) < 3

        # The whole study again, now with our own objects in it, and then a reading that rejects the finding.
        orthanc.send_request("/modalities/room/store", study_id)
        wait_until(lambda: len(service.list_skipped()) == 5)
        save_reading(store, "1.1", "rejected")
        _, verified_report = wait_until(lambda: (reports := orthanc.list_instances("SR"))[1:] and reports)
        assert (verified_report.VerificationFlag, get_category(verified_report)) == ("VERIFIED", "1")
        assert verified_report.VerifyingObserverSequence[0].VerifyingObserverName == "Ann^"
        assert list_predecessors(verified_report) == [first_report.SOPInstanceUID]
        assert [item.VerificationFlag for item in orthanc.list_instances("DOC")] == ["UNVERIFIED", "VERIFIED"]
        assert (len(orthanc.list_instances("OT")), len(orthanc.list_instances("SEG"))) == (3, 1)

        assert service.measure("1.1", [np.add(POSITION_MM, 1)]).diameter_mm == pytest.approx(12, abs=2)
        with pytest.raises(InputError, match="outside"):
            service.measure("1.1", [(999, 0, 0)])

        # A table saved from a spreadsheet, and then an upload and a watched file that are named after the patient.
        wait_until(lambda: store.get_property("exported_revision") == store.revision)
        (output / "findings.csv").write_text("my notes")
        image = ct.phantom(1, size_mm=(128, 96, 96), nodules=[(*POSITION_MM, 10)])[0]
        sitk.WriteImage(image, drop / "Doe_Jane.nii.gz")
        assert service.add_files([("Doe_John.mha", io.BytesIO(b"broken"))]).stored_count == 1
        wait_until(lambda: len(pd.read_csv(output / "scans.csv")) == 4)
        statuses = dict(pd.read_csv(output / "scans.csv", dtype=str)[["seriesuid", "status"]].to_numpy())
        assert statuses == {"1.1": "ok", "1.3": "ok", "Doe_Jane": "ok", "Doe_John": "failed"}
        assert (output / "findings.edited-1.csv").read_text() == "my notes"
        assert service.is_healthy
        assert (service.get_problem(), service.get_outbox_status()) == ("", pacs.OutboxStatus(str(orthanc.peer)))
    log = capfd.readouterr().err
    assert "1.1: 1 finding" in log
    assert "Doe" not in log
    assert (output / ".pacs").stat().st_mode & 0o777 == 0o700


def test_kills_lose_and_duplicate_nothing(output, archive, build_chest):
    """One kill while slices arrive, one during inference, and one while results wait for a destination that is down."""
    slices, store = build_chest("1.1"), Store(output)
    queue, outbox = Queue(store, 0), Outbox(store)
    flags = [f"--output={output}", "--port=0", "--dicom_port=0", f"--send_to={archive.peer}", "--study_timeout=1"]

    @contextlib.contextmanager
    def run_service():
        command = [sys.executable, "-c", "from keras_nodules import cli; cli.console()", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                line = process.stdout.readline() and process.stdout.readline()
                children = psutil.Process(process.pid).children()
                yield process, int(re.fullmatch(r"DICOM: .*:(\d+)\n", line)[1])
            finally:
                process.kill()
        wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))

    with run_service() as (process, port):
        acknowledged_count = 0
        for status in send_datasets(port, slices):
            acknowledged_count += status == 0
            if acknowledged_count == 10:
                threading.Timer(0.01, process.kill).start()
    with run_service() as (process, port):
        assert set(send_datasets(port, slices[acknowledged_count:])) <= {0}
        wait_until(lambda: [entry.state for entry in queue.list_pending()] in (["processing"], []))
    with run_service() as (process, port):
        wait_until(lambda: outbox.get_status().problem)
        assert set(send_datasets(port, slices)) == {0}
        assert queue.list_pending() == []
    archive.start()
    outbox.prepare_directory()
    storage_scu.send_due_objects(outbox, archive.peer, pacs.Settings(output=output))
    assert sorted(dataset.Modality for dataset in archive.received) == ["DOC", "OT", "OT", "SEG", "SR"]
    instances = cohort.ScanLoader(store).get_source("1.1").list_instances()
    assert [instance.uid for instance in instances] == [dataset.SOPInstanceUID for dataset in slices]
    assert [len(outcome.findings) for outcome in report.Results(output).outcomes()] == [1]


def test_worker_interrupted_at_any_write_sends_one_version(
    output, inbox, run_worker, build_chest, archive, monkeypatch
):
    class KilledError(BaseException):
        pass

    def interrupt_after_countdown(write):
        def write_or_raise(*arguments):
            if next(countdown) <= 0:
                raise KilledError
            return write(*arguments)

        return write_or_raise

    inbox.add_files(("", [encode_dataset(dataset)]) for dataset in build_chest("1.1"))
    monkeypatch.setattr(Path, "replace", interrupt_after_countdown(Path.replace))
    monkeypatch.setattr(Store, "execute", interrupt_after_countdown(Store.execute))
    monkeypatch.setattr(cad.Cascade, "detect_candidates", lambda *_: np.array([[*POSITION_MM, 12, 0.99]]))
    for write_count in itertools.count(step=2):
        countdown = itertools.count(write_count, -1)
        with contextlib.suppress(KilledError):
            run_worker()
            break
    assert write_count > 10
    paths = [report.get_report_path(output, "1.1", suffix) for suffix in (".seg.dcm", ".sr.dcm")]
    expected_uids = [pydicom.dcmread(path).SOPInstanceUID for path in paths]
    assert list(dict.fromkeys(dataset.SOPInstanceUID for dataset in archive.received)) == expected_uids


def test_late_prior_updates_reports_and_sends_new_version(
    output, store, run_worker, build_chest, archive, dicom, run_command, tmp_path
):
    run_worker(build_chest("1.3", "20240101", 13))
    dicom.write_series(tmp_path / "earlier", build_chest("1.1", "20230101", 8))
    assert run_command("scan", tmp_path / "earlier", f"--output={output}")[0] == 0
    run_worker()
    first, second = archive.list_reports()
    assert (get_category(first), get_category(second), list_predecessors(second)) == (
        "4A",
        "4B",
        [first.SOPInstanceUID],
    )
    assert get_category(pydicom.dcmread(report.get_report_path(output, "1.3", ".sr.dcm"))) == "4B"
    tracking_uid = store.get_scan("1.3").conclusion.findings[0].tracking_uid
    assert tracking_uid.encode() in report.get_report_path(output, "1.1", ".sr.dcm").read_bytes()

    # A nearer prior arrives, and so does another patient with the same PatientID.
    run_worker([*build_chest("1.2", "20231201", 13), *build_chest("1.4", "20231215", PatientBirthDate="19500101")])
    priors = {record.id: record.comparison and record.comparison.prior_id for record in store.iter_scans()}
    assert priors == {"1.1": None, "1.2": "1.1", "1.3": "1.2", "1.4": None}
    assert sorted(map(get_source_series, archive.list_reports()[2:])) == ["1.2", "1.3", "1.4"]


def test_study_in_parts_shows_results_at_once_and_sends_one_version(store, run_worker, build_chest, archive):
    slices = build_chest("1.1")
    run_worker([*build_chest("1.2", slice_mm=3), *slices[:10], *slices[20:34]], study_timeout_s=1000)
    assert "missing slices" in store.get_scan("1.1").reason
    run_worker(slices[:34], study_timeout_s=1000)
    assert (store.get_scan("1.1").status, store.get_scan("1.2").is_primary, archive.received) == ("review", True, [])
    run_worker(slices)
    assert (store.get_scan("1.1").status, store.get_scan("1.2").is_primary) == ("ok", False)
    assert [dataset.Modality for dataset in archive.received] == ["SEG", "SR"]
    assert get_source_series(archive.received[1]) == "1.1"


def test_failing_series_block_nothing(store, run_worker, build_chest, dicom, noise, monkeypatch):
    store.execute("INSERT INTO tasks VALUES (?, false, ?)", hash_identifier("1.5"), crashes.MAX_CRASH_COUNT)
    dose_report = dicom.build_slices(noise, series="1.6", SOPClassUID=uid.SecondaryCaptureImageStorage)[0]
    del dose_report.ImagePositionPatient
    pet = dicom.build_slices(noise, series="1.8", StudyInstanceUID="2.20240101", Modality="PT")
    with monkeypatch.context() as patch:
        patch.setattr(cad.Cascade, "detect_candidates", lambda *_, **__: {}["Doe"])
        run_worker([dicom.build_slices(noise, series="1.5")[0], dose_report, *build_chest("1.7", "20200101"), *pet])
    reasons = {record.id: record.reason for record in store.iter_scans() if record.status == "failed"}
    assert reasons.pop("1.7").endswith("failed (KeyError)")
    assert reasons == {"1.5": crashes.CRASH_REASON, "1.8": "it is PET, not CT"}
    run_worker(build_chest("1.1"))
    assert [store.get_scan(scan_id).status for scan_id in ("1.1", "1.8")] == ["ok", "skipped"]


def test_worker_waits_for_run_lock_and_reports_deleted_files(store, inbox, queue, run_worker, build_chest, output):
    with store.lock(), pytest.raises(InputError, match="another run"):
        run_worker(build_chest("1.1"))
    assert "another run" in queue.get_blocking_error()
    run_worker(study_timeout_s=1000)
    inbox.delete_files(*store.query("SELECT * FROM series"))
    run_worker()
    assert (
        "1.1 were not sent: its files have been removed"
        in Deliveries(store, pacs.Settings(output=output)).get_problem()
    )


def test_reading_after_migration_names_report_of_earlier_release(tmp_path, dicom, build_chest):
    with tarfile.open(Path(__file__).parents[1] / "store" / "released" / "0.3.0.tar.xz") as fixture:
        fixture.extractall(tmp_path, filter="data")
    [directory] = [path.parent for path in tmp_path.rglob(".pacs")]
    sent_report = pydicom.dcmread(report.get_report_path(directory, "1.2", ".sr.dcm"))
    store = open_store(directory)
    # The fixture omits the received files.
    dicom.write_series(directory / store.get_scan("1.2").metadata.inbox_path, build_chest("1.2"))
    deliveries = Deliveries(store, pacs.Settings(output=directory, send_objects=("sr",), study_timeout_s=0))
    assert deliveries.get_next_due() is None
    save_reading(store, "1.2", "rejected")
    deliveries.enqueue_results(deliveries.get_next_due())
    new_report = pydicom.dcmread(Outbox(store).get_path(store.query("SELECT max(number) FROM outbox")[0][0]))
    assert list_predecessors(new_report) == [sent_report.SOPInstanceUID]
