"""The HTTP routes of one scan."""

import concurrent.futures
import dataclasses
import datetime
import re
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import assessment, cad, cohort, pacs, report
from keras_nodules.metrics import consensus
from keras_nodules.report import comparison
from tests.web.conftest import PASSWORD

MARK = {"position_mm": [31, 42, -51], "diameter_mm": 10, "verdict": "accepted", "malignancy": None, "note": ""}
TUMOUR = {"position_mm": [0, 20, -80], "diameter_mm": 80, "long_mm": 90, "short_mm": 70, "type": "solid"}


@pytest.fixture
def build_body(findings):
    def build_reading_body(*marks, **fields):
        body = {"marks": [MARK | mark for mark in marks or [{}]], "fully_read": False, "finished": False, "revision": 0}
        return body | {"findings_hash": assessment.hash_findings(findings)} | fields

    return build_reading_body


def test_conclusions_are_hidden_until_own_reading_is_finished(start_server, create_client, scan_path, build_body):
    base_url, path = start_server(), f"{scan_path}/reading"
    first, second = create_client(base_url, "<Änn>"), create_client(base_url, "NA")
    conclusion = first.put(path, json=build_body({"verdict": "rejected"}, finished=True)).json()["conclusion"]
    assert 'Reader &lt;Änn&gt;</b> <span class="category category-1">' in conclusion["summary_html"]
    assert conclusion["others"] == []
    draft = second.put(path, json=build_body()).json()
    assert draft["conclusion"] is second.get(path).json()["conclusion"] is None
    assert "Änn" not in second.get(scan_path).text
    conclusion = second.put(path, json=build_body(finished=True, revision=draft["revision"])).json()["conclusion"]
    assert [(other["reader"], other["marks"][0]["verdict"]) for other in conclusion["others"]] == [
        ("<Änn>", "rejected")
    ]
    assert [item["finding_index"] for item in conclusion["disagreements"]] == [0]


def test_corrections_set_category_and_training_labels(start_server, create_client, scan_path, build_body, service):
    unmeasured = {"position_mm": [-40, 40, -40], "diameter_mm": None}
    body = build_body({"diameter_mm": 80, "finding": TUMOUR}, unmeasured, finished=True)
    response = create_client(start_server(), "Ann").put(f"{scan_path}/reading", json=body).json()
    assert response["categories"] == [{"position_mm": MARK["position_mm"], "lung_rads": "4B"}]
    assert "solid mass, 90.0 x 70.0 mm" in response["conclusion"]["report_html"]
    labels = consensus.compute_consensus(consensus.load_feedback([service.output])).sort_values("coordX")
    expected = [[-40, 40, np.nan, np.nan], [0, 20, 80, 5]]
    np.testing.assert_array_equal(labels[["coordX", "coordY", "diameter_mm", "texture"]], expected)
    report.export_scans(service.store, cohort.ScanLoader(service.store).load)
    assert "Reader Ann" in report.get_report_path(service.output, "1.2.3").read_text()


def test_repeated_save_counts_once_and_stale_save_is_rejected(
    start_server, create_client, scan_path, build_body, service
):
    base_url = start_server()

    def save_reading(reader, verdict="accepted"):
        body = build_body({"verdict": verdict})
        return create_client(base_url, reader).put(f"{scan_path}/reading", json=body).status_code

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(save_reading, ["Ann", "Bob", "Cy", "Di"] * 4)) == {200}
    assert save_reading("Ann", "rejected") == 409
    assert sorted(reading.revision for reading in service.store.list_readings("1.2.3")) == [1, 2, 3, 4]


def test_changed_scan_cannot_be_finished(start_server, create_client, scan_path, build_body, service, findings, source):
    client, path = create_client(start_server(), "Ann"), f"{scan_path}/reading"
    service.queue_entries = [pacs.QueueEntry("1.2.3", "receiving", "", 70, datetime.datetime.now(datetime.UTC))]
    response = client.put(path, json=build_body(finished=True, fully_read=True)).json()
    assert (response["finished"], response["fully_read"], len(response["marks"])) == (False, False, 1)
    assert "has changed" in response["notice"]
    assert "being processed again" in client.get(scan_path).text
    service.queue_entries = []
    assert client.put(path, json=build_body(revision=1, finished=True)).json()["finished"]
    service.add_result(dataclasses.replace(findings, candidates=findings.candidates[1:]), source)
    assert not client.get(path).json()["finished"]


def test_invalid_marks_are_rejected(start_server, create_client, scan_path, build_body, service):
    invalid_findings = [{"type": "round"}, {"short_mm": None}, {"long_mm": "9"}, {"mask": {"bits": ""}}]
    client = create_client(start_server(), "Ann")
    for mark in [
        {"verdict": "maybe"},
        {"malignancy": 6},
        {"diameter_mm": 0},
        {"position_mm": [1, 2]},
        {"position_mm": [1, 2, "3"]},
        *({"finding": TUMOUR | fields} for fields in invalid_findings),
    ]:
        assert client.put(f"{scan_path}/reading", json=build_body(mark)).status_code == 400, mark
    assert not service.store.list_readings("1.2.3")


def test_reader_header_must_match_account(start_server, create_client, scan_path, accounts_path):
    client = create_client(start_server(accounts=accounts_path), token=None)
    client.post("/sign-in", data={"name": "Ann", "password": PASSWORD})
    responses = [client.get(f"{scan_path}/reading", headers={"X-Reader": name}) for name in ("Ann", "Bob")]
    assert [response.status_code for response in responses] == [200, 403]


def test_comparison_names_patient_and_is_linked_both_ways(
    start_server, create_client, scan_path, service, findings, source
):
    current_path = service.add_result(current := dataclasses.replace(findings, scan_id="2", candidates=()), source)
    service.store.save_identifiers("2", {"patient_id": "P7", "study_date": "2026-03-01"})
    changes = cad.Changes("1.2.3", current, 90, 0.9, (), ())
    service.store.save_comparison("2", changes, [])
    client = create_client(start_server())
    page = client.get(f"{current_path}/comparison").text
    assert "<h1>P7, 2026-03-01, 90 days after" in page
    assert all(f'href="{path}"' in page for path in (scan_path, current_path))
    assert all(f'href="{current_path}/comparison"' in client.get(path).text for path in (scan_path, current_path))
    report.export_scans(service.store, cohort.ScanLoader(service.store).load)
    comparison_page = comparison.get_directory(service.output, "2") / comparison.PAGE_FILENAME
    current_page, prior_page = (report.get_report_path(service.output, scan_id) for scan_id in ("2", "1.2.3"))
    for path, targets in [(comparison_page, {current_page, prior_page}), (current_page, {comparison_page})]:
        assert "<h1>P7, 2026-03-01" in path.read_text()
        assert targets <= {(path.parent / url).resolve() for url in re.findall(r'href="(\.[^"]*)"', path.read_text())}


def test_slices_have_stored_values(start_server, create_client, scan_path, image):
    client = create_client(start_server())
    pixels = np.frombuffer(client.get(f"{scan_path}/slices/35/of/50").content, "<i2")
    np.testing.assert_array_equal(pixels, sitk.GetArrayFromImage(image)[35].ravel())
    assert [client.get(f"{scan_path}/slices/{suffix}").status_code for suffix in ("50/of/50", "0/of/49")] == [422, 422]
    assert client.get("/scans/0123").status_code == 404


def test_patient_name_reaches_no_url_error_or_log(start_server, create_client, service, findings, source, caplog):
    client, scan_id = create_client(start_server(), "Ann"), "Doe_Jane"
    path = service.add_result(dataclasses.replace(findings, scan_id=scan_id), source)
    shutil.rmtree(source.list_files()[0].parent)
    response = client.get(f"{path}/slices/0/of/50")
    assert response.status_code == 422
    service.measure = lambda *_: {}[scan_id]
    assert client.post(f"{path}/measure", json={"points_mm": [[0, 0, 0]]}).text == "the server failed (KeyError)"
    assert "KeyError" in caplog.text
    assert "Doe" not in path + response.text + caplog.text
