"""Sending, retrieval of priors and retention, with stored findings instead of inference."""

import dataclasses
import time

import hypothesis
import pytest
from hypothesis import strategies
from pydicom import uid

from keras_nodules import assessment, cad, ct, pacs
from keras_nodules.pacs import query_retrieve, retention, storage_scu
from keras_nodules.pacs.delivery import Deliveries
from keras_nodules.store import ScanMetadata
from tests.pacs.peers import RESULT_CLASSES, encode_dataset


@pytest.fixture
def settings(output, archive):
    return pacs.Settings(output=output, destination=archive.peer, send_objects=("sr",), study_timeout_s=0)


@pytest.fixture
def receive_series(store, inbox, queue, settings, dicom, noise):
    """Does what the inference worker does with a series, and gives it one nodule of `diameter_mm`."""

    def store_series(series_uid, diameter_mm=10, *, slice_count=12, review=(), **tags):
        for dataset in dicom.build_slices(noise, series=series_uid, **{"StudyDate": "20240101"} | tags)[:slice_count]:
            inbox.add_dicom([encode_dataset(dataset)])
        series = queue.dequeue_series()
        [source], _ = inbox.list_sources(series)
        findings = cad.Findings(series_uid, (cad.Finding((9, 9, 5), diameter_mm, 0.9),), 0.5, review)
        store.save_result(findings, metadata=ScanMetadata.from_scan(ct.read(source), store.directory))
        while record := store.get_next_follow_up():
            store.finish_follow_up(record.id)
        store.execute("UPDATE scans SET exported_hash = content_hash")
        queue.finish_series(series["key"], "done")
        Deliveries(store, settings).schedule_scan(series_uid, series["key"])
        return series

    return store_series


@pytest.fixture
def send_results(store, outbox, settings):
    """Builds and sends what is due, as if every retry delay had passed, and returns the outbox's status."""

    def run_delivery(**overrides):
        current_settings = dataclasses.replace(settings, **overrides)
        deliveries = Deliveries(store, current_settings)
        while delivery := deliveries.get_next_due():
            deliveries.enqueue_results(delivery)
        store.execute("UPDATE outbox SET due = 0")
        storage_scu.send_due_objects(outbox, settings.destination, current_settings)
        return outbox.get_status()

    return run_delivery


def save_reading(store, scan_id, verdict, *, finished=True):
    findings = store.get_scan(scan_id).findings
    revisions = [reading.revision for reading in store.list_readings(scan_id) if reading.is_by("Ann")]
    annotations = (assessment.Annotation(findings[0].position_mm, findings[0].diameter_mm, verdict),)
    fields = {
        "finished": finished,
        "findings_hash": assessment.hash_findings(findings),
        "revision": max([0, *revisions]),
    }
    store.save_reading(assessment.Reading(scan_id, "Ann", annotations, **fields))


def list_predecessors(report):
    return [
        instance.ReferencedSOPInstanceUID
        for study in report.get("PredecessorDocumentsSequence", [])
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    ]


def get_source_series(report):
    return report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0].SeriesInstanceUID


def test_object_stays_in_outbox_until_destination_stores_it(store, outbox, receive_series, archive, send_results):
    receive_series("1.1")
    for delay_s in (1, 2, 4):
        start = time.time()
        assert send_results().problem.startswith("no association with 127.0.0.1")
        [row] = store.query("SELECT * FROM outbox")
        assert start <= row["due"] - delay_s <= time.time()
    assert outbox.get_path(row["number"]).stat().st_mode & 0o777 == 0o600
    archive.start()
    archive.status = 0xA700
    assert send_results().problem.endswith("with status 0xa700")
    archive.status = 0xB000  # Stored, with a warning.
    assert send_results() == send_results() == pacs.OutboxStatus()
    assert archive.received == archive.received[:1] * 2
    assert not outbox.get_path(row["number"]).exists()


def test_rejected_class_blocks_nothing_and_waits_for_restart(outbox, receive_series, archive, send_results):
    archive.start([class_uid for class_uid in RESULT_CLASSES if class_uid != uid.EncapsulatedPDFStorage])
    receive_series("1.1")
    status = send_results(send_objects=("sr", "pdf"))
    assert (status.pending_count, status.rejected_count, outbox.list_due(10)) == (0, 1, [])
    assert "does not accept Encapsulated PDF Storage" in status.rejection
    outbox.prepare_directory()
    assert outbox.get_status().pending_count == 1
    assert send_results(send_objects=("sr",)) == pacs.OutboxStatus()
    assert [dataset.Modality for dataset in archive.received] == ["SR"]


def test_error_status_is_retried_a_limited_number_of_times(receive_series, archive, send_results, monkeypatch):
    monkeypatch.setattr(storage_scu, "MAX_ERROR_RESPONSES", 2)
    archive.start()
    archive.status = 0xC000
    receive_series("1.1")
    assert [send_results().rejected_count for _ in range(3)] == [0, 1, 1]
    assert len(archive.received) == 2


def test_study_is_sent_once_when_complete(inbox, receive_series, archive, send_results, dicom, noise):
    archive.start()
    receive_series("1.1", slice_count=8)
    assert (send_results(study_timeout_s=1000), archive.received) == (pacs.OutboxStatus(), [])
    inbox.add_dicom([encode_dataset(dicom.build_slices(noise, series="1.2", StudyDate="20240101")[0])])
    assert (send_results(), archive.received) == (pacs.OutboxStatus(), [])
    receive_series("1.2")
    send_results()
    assert list(map(get_source_series, archive.received)) == ["1.2"]


def test_unsent_version_is_replaced_and_sent_version_is_named(outbox, receive_series, archive, send_results):
    receive_series("1.1", slice_count=8)
    assert send_results().pending_count == 1
    receive_series("1.2", slice_count=10)
    archive.start()
    send_results()
    receive_series("1.3")
    send_results()
    first, second = archive.received
    assert list(map(get_source_series, archive.received)) == ["1.2", "1.3"]
    assert (list_predecessors(first), list_predecessors(second)) == ([], [first.SOPInstanceUID])
    assert (first.SeriesNumber, second.SeriesNumber) == (9000, 9010)
    assert list(outbox.get_path(0).parent.iterdir()) == []


def test_corrected_patient_id_sends_new_version(receive_series, archive, send_results):
    archive.start()
    for patient_id in ("7", "8"):
        receive_series("1.1", PatientID=patient_id)
        send_results()
    assert [report.PatientID for report in archive.received] == ["7", "8"]
    assert list_predecessors(archive.received[1]) == [archive.received[0].SOPInstanceUID]


@hypothesis.settings(max_examples=8, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(strategies.lists(strategies.sampled_from(["accepted", "rejected", "reopened", "send"]), max_size=6))
def test_sent_reports_form_a_chain_that_ends_with_latest_reading(store, receive_series, archive, send_results, actions):
    if not archive.received:  # The examples continue one history.
        archive.start()
        receive_series("1.1")
        send_results()
    for action in [*actions, "accepted", "send", "reopened", "send", "accepted", "send"]:
        if action == "send":
            send_results()
        else:
            save_reading(store, "1.1", action.replace("reopened", ""), finished=action != "reopened")
    first, *later = reports = archive.received
    assert [list_predecessors(report) for report in later] == [[report.SOPInstanceUID] for report in reports[:-1]]
    assert (first.VerificationFlag, {report.VerificationFlag for report in later}) == ("UNVERIFIED", {"VERIFIED"})
    has_nodule = ["Finding 1" in str(report) for report in later]
    assert has_nodule[::-1] == [index % 2 == 0 for index in range(len(later))]  # No conclusion is sent twice in a row.


def test_retention_keeps_files_that_follow_up_needs(store, inbox, receive_series, archive, send_results):
    dates = {"1.1": "20200101", "1.2": "20210101", "1.3": "20220101"}
    series = {
        name: receive_series(
            name, StudyInstanceUID=f"{name}.0", StudyDate=date, review=("truncated",) * (name == "1.3")
        )
        for name, date in dates.items()
    }
    series["1.4"] = receive_series("1.4", slice_count=8, StudyInstanceUID="1.2.0", StudyDate="20210101")
    assert retention.delete_expired_series(store, 0) == 0  # Their deliveries are due.
    send_results()
    assert retention.delete_expired_series(store, 1) == 0
    assert [retention.delete_expired_series(store, 0) for _ in range(2)] == [2, 0]
    assert [name for name, row in series.items() if inbox.get_series_directory(row).exists()] == ["1.2", "1.3"]
    assert all(store.get_scan(name).findings for name in series)


def build_match(study_uid, date, description="", **tags):
    identifiers = {"PatientID": "7", "StudyInstanceUID": study_uid, "SeriesInstanceUID": f"{study_uid}.1"}
    return identifiers | {"StudyDate": date, "StudyDescription": description} | tags


@pytest.fixture
def retriever(store, archive, receive_series):
    query_retrieve.schedule_retrieval(store, receive_series("1.1", PatientBirthDate="19500101")["study"], "1.1")
    return query_retrieve.PriorRetriever(store, archive.peer, pacs.AE_TITLE)


def test_retriever_moves_earlier_chest_studies_until_a_complete_prior(retriever, archive, receive_series):
    archive.series = [
        build_match("2.1", "20200101", "CT Thorax"),
        build_match("2.2", "20210101", "CT chest/abdomen"),
        build_match("2.3", "20220101"),
        build_match("2.4", "20230101", "CT HEAD"),
        build_match("2.5", "20230201", PatientBirthDate="19990101"),
        build_match("2.6", "20230301", PatientID="70"),
        build_match("2.7", "20240101"),
    ]
    archive.start()
    for study_uid, date, review in [("2.3", "20220101", ("truncated",)), ("2.2", "20210101", ())]:
        assert retriever.retrieve_next()
        receive_series(f"{study_uid}.1", review=review, StudyInstanceUID=study_uid, StudyDate=date)
    assert [retriever.retrieve_next() for _ in range(2)] == [True, False]
    assert archive.moved == ["2.3.1", "2.2.1"]


def test_failed_retrieval_is_retried_and_does_not_block_sending(store, retriever, archive, settings):
    deliveries = Deliveries(store, dataclasses.replace(settings, archive=archive.peer))
    archive.series, archive.status = [build_match("2.1", "20200101")], 1
    archive.start()
    assert deliveries.get_next_due() is None
    assert retriever.retrieve_next()
    assert query_retrieve.get_retrieval_problem(store).endswith("C-MOVE to KERAS_NODULES with status 0xa801")
    assert deliveries.get_next_due()["scan_id"] == "1.1"
    archive.status = 0
    store.execute("UPDATE retrievals SET due = 0")
    assert [retriever.retrieve_next() for _ in range(3)] == [True, True, False]
    assert (archive.moved, query_retrieve.get_retrieval_problem(store)) == (["2.1.1"], "")
