"""The offline index page."""

import dataclasses

import bs4
import pytest

from keras_nodules import assessment, cad, report
from keras_nodules.report import Outcome
from keras_nodules.store import ScanMetadata, open_store
from tests.report.browsing import (
    find_all,
    find_element,
    get_text,
)
from tests.report.page_helpers import MARKUP, REVIEW_REASON


@pytest.mark.slow
def test_index_labels_scans_orders_by_priority_and_sorts_by_column(browser, findings, tmp_path):
    def build_outcome(scan_id, category, malignancy, review=(), **identifiers):
        finding = dataclasses.replace(findings[0], lung_rads=category, malignancy=malignancy)
        return Outcome.from_findings(cad.Findings(scan_id, (finding,), 0.5, review), identifiers)

    def list_scan_labels():
        return [cell.text.splitlines()[0] for cell in find_all(browser, "#scans tbody th")]

    uid = "1.3.6.1.4.1.14519.5.2.1.6279.6001.179049373636438705059720603192"
    outcomes = [
        Outcome.from_findings(cad.Findings("clean", (), 0.5)),
        build_outcome("low", "2", 0.0),
        build_outcome("high", "2", 0.9),
    ]
    outcomes += [
        build_outcome("truncated", "2", 0.1, (REVIEW_REASON,)),
        build_outcome(uid, "4A", 0.8),
        build_outcome("three", "3", 0.3),
    ]
    outcomes += [
        build_outcome(
            "1.2", "4B", 0.2, (REVIEW_REASON,), patient_id="P7", study_date="2026-03-01", accession_number="A1"
        )
    ]
    report.write_cohort([*outcomes, Outcome("scout", "skipped"), Outcome(MARKUP, "failed", MARKUP)], tmp_path)
    browser.get((tmp_path / "index.html").as_uri())
    assert list_scan_labels() == [
        "P7",
        "Scan …20603192",
        MARKUP,
        "truncated",
        "three",
        "high",
        "low",
        "clean",
    ]
    first = find_element(browser, "#scans tbody tr").text
    assert all(expected in first for expected in ["Urgent", "2026-03-01", "4B", REVIEW_REASON, "accession number: A1"])
    assert "ok" not in get_text(browser, "main").split()
    assert "scout" in get_text(browser, "#skipped")
    malignancy = find_all(browser, "thead button")[-1]
    malignancy.click()
    assert list_scan_labels()[:3] == ["high", "Scan …20603192", "three"]
    malignancy.click()
    assert list_scan_labels()[:3] == [MARKUP, "clean", "low"]
    find_all(browser, "thead button")[1].click()
    assert list_scan_labels()[1:5] == ["clean", "high", "low", "P7"]
    find_element(browser, "[name=group] [value=urgent]").click()
    assert list_scan_labels() == ["P7", "Scan …20603192"]
    find_element(browser, "[name=search]").send_keys("a1")
    assert list_scan_labels() == ["P7"]
    find_element(browser, "[name=today]").click()
    assert get_text(browser, "[name=range]") == "No scans matching the filters"


def test_index_lists_finished_scans_last_and_dates_only_with_identifiers(findings, tmp_path):
    store = open_store(tmp_path)
    store.save_result(findings, metadata=ScanMetadata(header_date="2026-03-01"))
    store.save_result(cad.Findings("clean", (), 0.5, seen=None), identifiers={"patient_id": "P7"})
    findings_hash = assessment.hash_findings(findings)
    for reader, decision in [("Ann", "accepted"), ("Bob", "rejected")]:
        annotations = (assessment.Annotation(findings[0].position_mm, 10, decision),)
        store.save_reading(assessment.Reading("1.2.3", reader, annotations, False, True, findings_hash))
    report.export_tables(store)
    page = bs4.BeautifulSoup((tmp_path / "index.html").read_bytes(), "html.parser")
    assert page.h2.text == "2 scans: 1 no findings, 1 finished (readers disagree on 1)"
    cells = page.select("#scans tbody tr:last-child :is(.priority, .category, .disagreements)")
    assert [cell.text for cell in cells] == ["Finished", "4A", "1", "1 disagreement"]
    assert "2026-03-01" not in str(page)
