"""The worklist's HTML and its CSV downloads, through HTTP."""

import dataclasses
import datetime

import bs4
import pytest

from keras_nodules import pacs, report, tables
from keras_nodules.cad.changes import Changes
from keras_nodules.store import ScanMetadata
from tests.web.conftest import save_reading


def read_list(client, selector="#scans tbody tr", **form):
    """Returns the text of each element of the list that matches `selector`."""
    response = client.post("/worklist", data=form)
    response.raise_for_status()
    return [
        " ".join(element.text.split()) for element in bs4.BeautifulSoup(response.text, "html.parser").select(selector)
    ]


def build_queue_entry(state, reason="", scan_id="1.2.3"):
    return pacs.QueueEntry(scan_id, state, reason, 70, datetime.datetime.now(datetime.UTC))


def test_worklist_shows_readers_conclusions_only_after_finishing(start_server, create_client, service, findings):
    service.store.save_result(findings)
    base_url = start_server()
    ann, bob, anonymous = (create_client(base_url, reader) for reader in ["Änn", "Bob", None])
    assert read_list(bob, "#scans h2") == ["1 scan: 1 urgent"]
    save_reading(service.store, findings, "änn", ["rejected", "rejected"])
    assert read_list(bob, "#scans h2, .priority") == ["1 scan: 1 finished", "Finished"]
    assert read_list(ann, "[data-label=Model], [data-label=Reader], .readers") == ["4A", "1", "Finished"]
    assert read_list(bob, "[data-label=Model], [data-label=Reader], .readers") == [
        "4A",
        "\N{EN DASH}",
        "New änn: finished",
    ]
    reader_next_step = service.store.get_scan("1.2.3").conclusion.reader.next_step
    assert [reader_next_step in read_list(client)[0] for client in (ann, bob, anonymous)] == [True, False, False]
    save_reading(service.store, findings, "Bob", ["accepted", "rejected"])
    assert read_list(ann, "#scans h2, .disagreements") == [
        "1 scan: 1 finished (readers disagree on 1)",
        "1 disagreement",
    ]
    assert read_list(anonymous, "#scans h2, .disagreements") == ["1 scan: 1 finished"]


def test_worklist_says_why_a_result_may_change(start_server, create_client, service, findings):
    for scan_id, date in [("prior", "2026-01-01"), ("1.2.3", "2026-04-01")]:
        metadata = ScanMetadata(header_patient="patient", header_date=date)
        service.store.save_result(dataclasses.replace(findings, scan_id=scan_id), metadata=metadata)
    client = create_client(start_server())
    (warning,) = read_list(client, ".warning")
    assert warning.startswith("Being compared")
    service.store.save_comparison("1.2.3", Changes("prior", findings, 90, 0.1, (), ("the lungs do not match",)))
    service.store.finish_follow_up("1.2.3")
    (row,) = read_list(client, date="2026-04-01")
    assert all(text in row for text in ["Review: the lungs do not match", "90 days before", "2026-04-01"])
    assert not read_list(client, ".warning")
    service.queue_entries = [build_queue_entry("receiving")]
    assert "being processed again" in read_list(client, ".warning")[0]
    assert read_list(client, "#queue div") == ["Receiving: Scan 1.2.3, 70 files"]
    service.queue_entries = [build_queue_entry("failed", "a slice is missing")]
    assert "could not be processed again: a slice is missing" in read_list(client, ".warning")[0]


def test_worklist_shows_the_services_problems_as_text(start_server, create_client, service):
    service.problem, service.queue_entries = "<b>Loading</b>", [build_queue_entry("skipped", "<i>a scout</i>", "scout")]
    service.outbox_status = pacs.OutboxStatus("PACS@host:104", 2, "timed out", 1, "SEG is not accepted")
    client = create_client(start_server())
    problem, rejection, pending, skipped = read_list(client, ".alert, .caution, #skipped td")
    assert (problem, skipped) == ("<b>Loading</b>", "<i>a scout</i>")
    assert "rejected 1 report object: SEG is not accepted" in rejection
    assert all(text in pending for text in ["2 report objects", "timed out"])


def test_links_have_no_scan_id(start_server, create_client, service, findings):
    service.store.save_result(dataclasses.replace(findings, scan_id="Doe_Jane"))
    client = create_client(start_server(), "Ann")
    url = client.post("/worklist/next", data={"after": ""}).json()["url"]
    assert "Doe" not in url
    assert f'href="{url}"' in client.get("/").text


@pytest.mark.parametrize("form", [{"date": "1 March"}, {"group": "other"}, {"sort": "position"}])
def test_invalid_query_is_rejected_by_name(form, start_server, create_client):
    response = create_client(start_server()).post("/worklist", data=form)
    assert (response.status_code, response.text.split()[0]) == (400, *form)


def test_findings_download_equals_the_exported_table(start_server, create_client, service, findings):
    client = create_client(start_server())
    assert len(client.get("/findings.csv").text.splitlines()) == 1
    service.store.save_result(findings, identifiers={"patient_id": "=P7"})
    response = client.get("/findings.csv")
    report.export_tables(service.store)
    assert response.content == (service.output / "findings.csv").read_bytes()
    assert response.text.count("'=P7") == 2


def test_decisions_download_is_blind_feedback(start_server, create_client, service, findings, tmp_path):
    def download(reader):
        (tmp_path / "decisions.csv").write_bytes(client.get("/decisions.csv", params={"reader": reader}).content)
        table = tables.read_feedback(tmp_path / "decisions.csv")
        return {(row.seriesuid, row.reader, row.verdict) for row in table.itertuples()}

    client = create_client(start_server())
    assert client.get("/decisions.csv").status_code == 400
    assert client.get("/decisions.csv?reader=Bob").text.startswith("seriesuid,coordX")
    other_findings = dataclasses.replace(findings, scan_id="other")
    for result in (findings, other_findings):
        service.store.save_result(result)
        save_reading(service.store, result, "=Änn", ["accepted"] * 2)
        save_reading(service.store, result, "Bob", ["rejected"] * 2, finished=result is findings)
    shared_rows = {("1.2.3", "=Änn", "accepted"), ("1.2.3", "Bob", "rejected")}
    assert download("=ÄNN") == shared_rows | {("other", "=Änn", "accepted")}
    assert download("Bob") == shared_rows | {("other", "Bob", "rejected")}
