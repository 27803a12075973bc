import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import cad, ct, report, tables
from keras_nodules.errors import InputError, UsageError
from keras_nodules.report import Outcome, formats
from keras_nodules.store import open_store


def list_report_suffixes(output):
    return sorted(path.name.rpartition("_")[2].partition(".")[2] for path in (output / "reports").iterdir())


def test_to_dict_round_trips_findings(findings):
    flagged = dataclasses.replace(findings, review=("a mass",), seen=True)
    for original in (flagged, cad.Findings("", (), 0.5)):
        assert report.from_dict(json.loads(json.dumps(report.to_dict(original)))) == original
    content = report.to_dict(findings)
    assert (len(content["findings"]), len(content["other_candidates"])) == (2, 1)


def test_to_dict_round_trips_masks_masses_and_merged_candidates(segmented_findings):
    merged_candidate = cad.Finding(segmented_findings.masses[0].position_mm, 20, 0.999, merged=True)
    original = dataclasses.replace(
        segmented_findings, candidates=(merged_candidate, *segmented_findings.candidates), guideline="fleischner"
    )
    content = json.loads(json.dumps(report.to_dict(original)))
    assert report.from_dict(content) == original
    assert [(row["finding"], row["kind"]) for row in content["findings"]] == [(1, "nodule"), (2, "mass")]


def test_read_loads_findings_json_of_previous_release(tmp_path):
    path = Path(__file__).parent / "released" / "findings.json"
    (stored,), (outcome,) = json.loads(path.read_text())["scans"], report.read(path)
    reserialized = report.to_dict(outcome.findings)
    for key in ("findings", "other_candidates"):
        assert all(new.items() >= old.items() for old, new in zip(stored[key], reserialized[key], strict=True))
    assert reserialized["assessment"].items() >= stored["assessment"].items()
    assert (outcome.findings.lung_rads, outcome.findings[0].mean_mm) == ("4A", 8.0)
    report.write(outcome.findings, ct.phantom(3, size_mm=(128, 96, 96))[0], tmp_path)
    assert list_report_suffixes(tmp_path) == ["html", "mrk.json"]


def test_write_serializes_numpy_values(scan, tmp_path):
    finding = cad.Finding(np.float32([1, 2, -80]), *np.float32([5, 0.75]), malignancy=np.float32(0.25))
    report.write(cad.Findings("a", (finding,), np.float32(0.5)), scan, tmp_path)
    assert report.read(tmp_path / "findings.json")[0].findings[0] == cad.Finding((1, 2, -80), 5, 0.75, malignancy=0.25)


def test_write_cohort_lists_every_scan(findings, tmp_path):
    outcomes = [
        Outcome.from_findings(findings),
        Outcome("b", "failed", "truncated"),
        Outcome.from_findings(cad.Findings("c", (), 0.5)),
    ]
    report.write_cohort(outcomes, tmp_path)
    assert report.read(tmp_path / "findings.json") == outcomes
    content = json.loads((tmp_path / "findings.json").read_text())
    assert content["format_version"] == 2
    assert content["scans"][0]["models"] == {"detector": {"name": "nodule_net", "sha256": "ab" * 32}}
    assert tables.read_scan_list(tmp_path / "scans.csv")["status"].tolist() == ["ok", "failed", "ok"]
    assert len(tables.read_predictions(tmp_path / "candidates.csv")) == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 3, "scans": 7}', "format 3 needs a newer keras_nodules"),
        ('{"format_version": 1, "scans": [{}]}', "damaged"),
        ('{"format_ver', "damaged"),
        ("[]", "damaged"),
        (None, "cannot be read"),
    ],
)
def test_read_rejects_invalid_findings_json(text, cause, tmp_path):
    if text:
        (tmp_path / "findings.json").write_text(text)
    with pytest.raises(InputError, match=f"findings.json: {cause}"):
        report.read(tmp_path / "findings.json")


def test_write_scan_gives_each_id_a_unique_portable_filename(scan, tmp_path):
    ids = ["a", "A", "a/b", "a\\b", "a-b", "../a", "", ".", "con.1", "肺", "肝", "x" * 400, "x" * 401, "a\n", "-a"]
    all_findings = [cad.Findings(scan_id, (), 0.5) for scan_id in ids]
    pages = [report.write_scan(findings, scan, tmp_path) for findings in all_findings]
    report.write_cohort([Outcome.from_findings(findings) for findings in all_findings], tmp_path)
    assert set(pages) == set(tmp_path.glob("reports/*.html"))
    assert len({page.name.lower() for page in pages}) == len(ids)
    assert all(re.fullmatch(r"[A-Za-z0-9][\w-]{,90}\.html", page.name, re.ASCII) for page in pages)


def test_markups_contain_findings_in_lps(findings, scan, tmp_path):
    page = report.write_scan(findings, scan, tmp_path)
    content = json.loads(page.with_suffix(".mrk.json").read_text())
    (markup,) = content["markups"]
    assert content["@schema"].endswith("markups-schema-v1.0.3.json#")
    assert (markup["type"], markup["coordinateSystem"]) == ("Fiducial", "LPS")
    assert [tuple(point["position"]) for point in markup["controlPoints"]] == [
        finding.position_mm for finding in findings
    ]
    assert "not pathology" in markup["controlPoints"][0]["description"]


def test_only_dicom_objects_contain_patient_name_and_no_file_contains_paths(
    segmented_findings, slices, read_dicom, tmp_path
):
    report.write(segmented_findings, read_dicom(slices), tmp_path / "out")
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        content = path.read_bytes()
        assert b"private-directory" not in content
        assert str(tmp_path).encode() not in content
        assert (b"Doe^Jane" in content) == (b"19500412" in content) == (path.suffix == ".dcm")


def test_write_scan_removes_dicom_objects_for_non_dicom_input(segmented_findings, slices, read_dicom, scan, tmp_path):
    report.write_scan(segmented_findings, read_dicom(slices), tmp_path)
    assert list_report_suffixes(tmp_path) == ["html", "mrk.json", "nii.gz", "seg.dcm", "sr.dcm"]
    report.write_scan(segmented_findings, scan, tmp_path)
    assert list_report_suffixes(tmp_path) == ["html", "mrk.json", "nii.gz"]


@pytest.mark.parametrize("new_state", ["same", "failed", "not run", "absent", "other findings"])
def test_write_cohort_removes_reports_only_if_findings_changed(new_state, findings, scan, tmp_path):
    page = report.write(findings, scan, tmp_path)
    page.with_name(f"{page.stem}_feedback_Ann.csv").touch()
    previous_reports = list_report_suffixes(tmp_path)
    outcomes = {
        "same": report.read(tmp_path / "findings.json"),
        "absent": [],
        "other findings": [Outcome.from_findings(dataclasses.replace(findings, review=("a mass",)))],
    }
    report.write_cohort(outcomes.get(new_state, [Outcome(findings.scan_id, new_state)]), tmp_path)
    is_retained = new_state != "other findings"
    assert list_report_suffixes(tmp_path) == (previous_reports if is_retained else ["csv"])
    assert (report.read(tmp_path / "findings.json") == outcomes["same"]) == is_retained
    assert (page.name in (tmp_path / "index.html").read_text(encoding="utf-8")) == is_retained


def test_interrupted_write_scan_keeps_previous_reports_until_the_next_export(findings, scan, tmp_path, monkeypatch):
    report.write_scan(findings, scan, tmp_path)
    previous_reports = {path: path.read_bytes() for path in tmp_path.glob("reports/*")}
    monkeypatch.setitem(formats.FORMATS, ".last", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        report.write_scan(dataclasses.replace(findings, threshold=0.9), scan, tmp_path, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("reports/*")} == previous_reports
    monkeypatch.undo()
    assert not report.export_scans(open_store(tmp_path), lambda _: scan)
    assert "0.90" in report.get_report_path(tmp_path, findings.scan_id).read_text(encoding="utf-8")


def test_write_accepts_paths_and_images_and_accumulates_results(findings, image, tmp_path):
    sitk.WriteImage(image, tmp_path / "1.2.3.nii")
    first = report.write(findings, tmp_path / "1.2.3.nii", tmp_path)
    for _ in range(2):
        second = report.write(cad.Findings("", (), 0.5, models=findings.models), image, tmp_path)
    assert set(tmp_path.glob("reports/*.html")) == {first, second}
    assert [outcome.id for outcome in report.read(tmp_path / "findings.json")] == ["1.2.3", "unnamed"]


def test_write_rejects_mismatched_scan_id(findings, image, tmp_path):
    with pytest.raises(UsageError, match="received other"):
        report.write(findings, dataclasses.replace(ct.read(image), id="other"), tmp_path)


@pytest.mark.slow
def test_import_does_not_load_tensorflow_or_highdicom():
    script = "import sys, keras_nodules.report; assert not {'tensorflow', 'keras', 'highdicom'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
