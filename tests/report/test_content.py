"""The content of the one-page report, and the disagreements between readers."""

import dataclasses

from keras_nodules import assessment, cad
from keras_nodules.assessment import Annotation
from keras_nodules.report.content import build_report_content
from keras_nodules.store import ScanRecord


def build_reading(findings, reader, verdicts, *added):
    decisions = [
        Annotation(finding.position_mm, finding.diameter_mm, verdict)
        for finding, verdict in zip(findings, verdicts, strict=True)
    ]
    findings_hash = assessment.hash_findings(findings)
    return assessment.Reading(
        findings.scan_id, reader, (*decisions, *added), False, True, findings_hash, 1, "2026-03-04T05:06:07+00:00"
    )


def build_content(findings, *readings):
    identifiers = {"patient_id": "P7", "study_date": "2026-03-01", "accession_number": "A9"}
    record = ScanRecord(id=findings.scan_id, status="ok", identifiers=identifiers, findings=findings, readings=readings)
    return build_report_content(record)


def test_report_without_reading_is_preliminary(segmented_findings):
    content = build_content(segmented_findings)
    assert (content.lung_rads, [row[-1] for row in content.rows]) == ("4B", ["model", "model"])
    assert "preliminary" in content.format_text()


def test_report_lists_accepted_corrected_and_added_nodules(segmented_findings):
    added = cad.Finding((0.0, 0.0, -60.0), 7.0, 1.0, type="solid")
    addition = Annotation(added.position_mm, 7.0, "accepted", finding=added)
    reading = build_reading(segmented_findings, "Ann", ["accepted", "rejected"], addition)
    corrected = dataclasses.replace(segmented_findings[0], long_mm=5.0, short_mm=4.0)
    correction = dataclasses.replace(reading.annotations[0], finding=corrected)
    content = build_content(
        segmented_findings, dataclasses.replace(reading, annotations=(correction, *reading.annotations[1:]))
    )
    assert (content.lung_rads, content.model_lung_rads) == ("3", "4B")
    assert content.format_text().splitlines()[:2] == [
        "Examination: P7, 2026-03-01; accession number: A9; series: 1.2.3",
        "Reader: Ann, finished 2026-03-04 05:06 UTC",
    ]
    assert content.format_text().split("\n\n")[1].splitlines() == [
        "Finding 1: LPS 0, 0, -60 mm, solid nodule, 7.0 mm, Lung-RADS 3 (added).",
        "Finding 2: left upper zone, image 15, solid nodule, 5.0 x 4.0 mm, Lung-RADS 2 (model's finding 1, corrected).",
    ]


def test_unmeasured_nodule_has_no_size_and_makes_report_incomplete(segmented_findings):
    reading = build_reading(segmented_findings, "Ann", ["rejected"] * 2, Annotation((0, 0, -60), None, "accepted"))
    content = build_content(segmented_findings, reading)
    assert (content.lung_rads, [row[3] for row in content.rows]) == ("0", ["not measured"])


def test_list_disagreements_compares_finished_readings(segmented_findings):
    shared, nearby, other = (Annotation((x, 0, 0), 8, "accepted") for x in (0, 3, 40))
    readings = [
        build_reading(segmented_findings, "Ann", ["accepted", "accepted"], shared, other),
        build_reading(segmented_findings, "Bob", ["", "rejected"], nearby),
        dataclasses.replace(build_reading(segmented_findings, "Cy", ["rejected"] * 2), finished=False),
    ]
    disagreements = assessment.list_disagreements(segmented_findings, readings)
    assert [(item.finding_index, list(item.annotations)) for item in disagreements] == [
        (1, ["Ann", "Bob"]),
        (None, ["Ann"]),
    ]
