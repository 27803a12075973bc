"""What `scan` stores and exports. The networks are stubs, so that these tests are quick."""

import errno
import os
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import cad, cohort, metrics, report, zoo
from keras_nodules.assessment import Annotation, Reading, hash_findings
from keras_nodules.cad import lobes, roles
from keras_nodules.errors import InputError, UsageError
from keras_nodules.jobs import executors
from keras_nodules.report import formats
from keras_nodules.store import Store, open_store
from keras_nodules.tables.scan_inputs import ScanInput

OPTIONS = {"threshold": 0.5, "lung_mask": False}


def build_image(seed):
    return sitk.GetImageFromArray(np.random.default_rng(seed).integers(-1024, -200, (40, 40, 40), np.int16))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


def read_scans_table(directory):
    return pd.read_csv(directory / "scans.csv", index_col="seriesuid", dtype=str)


@pytest.fixture(autouse=True)
def detected_ids(monkeypatch, tmp_path):
    """The ids of the scans on which the detector has run."""
    scan_ids = []

    def detect_candidates(_, scan, lungs):
        scan_ids.append(scan.id)
        return np.array([[20, 20, 20, 6, 0.9], [10, 10, 10, 4, 0.6]])

    monkeypatch.setattr(cad.Cascade, "detect_candidates", detect_candidates)
    monkeypatch.setattr(roles, "get_calibration", lambda *_: metrics.Calibration())
    monkeypatch.setattr(cohort.Options, "load_cascade", lambda self: self.cascade_config)
    monkeypatch.setattr(executors, "run_with_reader_processes", executors.run_in_process)
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        sitk.WriteImage(build_image(seed), f"{name}.mha")
    return scan_ids


@pytest.fixture
def run_scan(run_command):
    def run(*arguments, output="out", threshold=0.5):
        return run_command("scan", *arguments, f"--output={output}", f"--threshold={threshold}", "--nolung_mask")

    return run


@pytest.fixture
def output(run_scan, tmp_path):
    """A results directory with the scan `a`."""
    assert run_scan("a.mha")[0] == 0
    return tmp_path / "out"


def test_scan_accumulates_results_and_processes_no_scan_twice(run_scan, output, detected_ids):
    previous_reports = read_files(output / "reports")
    assert run_scan("b.mha")[0] == run_scan("b.mha", "a.mha")[0] == 0
    assert (detected_ids, list(read_scans_table(output).index)) == (["a", "b"], ["a", "b"])
    assert previous_reports.items() < read_files(output / "reports").items()
    assert pd.read_csv(output / "findings.csv")["seriesuid"].tolist() == list("aabb")


@pytest.mark.parametrize("path", ["no/such/path", "gone.nii.gz", "a.mha"])
def test_failed_input_changes_no_finished_result(run_scan, output, tmp_path, path):
    previous_files = read_files(output)
    (tmp_path / "a.mha").write_bytes(b"damaged")
    assert (run_scan(path)[0], read_files(output)) == (1, previous_files)


def test_unexpected_exception_fails_only_its_scan(run_scan, tmp_path, monkeypatch):
    detect_candidates = cad.Cascade.detect_candidates
    monkeypatch.setattr(
        cad.Cascade, "detect_candidates", lambda *arguments: {"b": detect_candidates(*arguments)}[arguments[1].id]
    )
    assert run_scan("a.mha", "b.mha")[0] == 1
    table = read_scans_table(tmp_path / "out")
    assert table["status"].to_dict() == {"a": "failed", "b": "ok"}
    assert table.loc["a", "reason"] == "processing failed (KeyError)"


def test_non_finite_prediction_fails_its_scan_and_not_the_export(run_scan, output, monkeypatch):
    monkeypatch.setattr(cad.Cascade, "detect_candidates", lambda *_: np.array([[20, 20, 20, np.nan, 0.1]]))
    assert run_scan("b.mha")[0] == 1
    assert read_scans_table(output)["status"].to_dict() == {"a": "ok", "b": "failed"}


def test_failing_report_format_fails_the_run_and_is_retried(run_scan, tmp_path, monkeypatch, detected_ids):
    monkeypatch.setitem(formats.FORMATS, ".txt", lambda subject, path: path.write_text({"b": "b"}[subject.record.id]))
    status, _, errors = run_scan("a.mha", "b.mha")
    assert (status, "the .txt report failed (KeyError)" in errors) == (1, True)
    monkeypatch.setitem(formats.FORMATS, ".txt", lambda _, path: path.write_text("repaired"))
    assert run_scan("a.mha", "b.mha")[0] == 0
    texts = [report.get_report_path(tmp_path / "out", scan_id, ".txt").read_text() for scan_id in "ab"]
    assert (texts, detected_ids) == (["repaired", "b"], ["a", "b"])


@pytest.mark.parametrize("name", ["scans.csv", "candidates.csv", "findings.json", "index.html", "results.sqlite"])
def test_scan_rejects_an_output_with_a_users_file_of_the_same_name(run_scan, tmp_path, name):
    (tmp_path / name).write_text("seriesuid,path\na,a.mha\n")
    previous_files = read_files(tmp_path)
    status, _, errors = run_scan("a.mha", "--overwrite", output=".")
    assert (status, name in errors, read_files(tmp_path)) == (2, True, previous_files)


def test_users_clinical_table_is_neither_deleted_nor_replaced(run_scan, output):
    (output / "clinical.csv").write_text("seriesuid,age\nb,70\n")
    assert (run_scan("b.mha")[0], run_scan("b.mha", f"--clinical={output / 'clinical.csv'}")[0]) == (0, 2)
    assert (output / "clinical.csv").read_text() == "seriesuid,age\nb,70\n"


def test_edited_exports_are_kept_under_another_name(run_scan, output):
    markups_path = report.get_report_path(output, "a", ".mrk.json")
    for threshold, text in [(0.7, "first edit"), (0.5, "second edit")]:
        for path in (markups_path, output / "findings.csv"):
            path.write_text(text)
        status, _, errors = run_scan("a.mha", "--overwrite", threshold=threshold)
        assert (status, "findings.csv was edited" in errors) == (0, True)
    assert {path.name: path.read_text() for path in output.glob("**/*.edited-*")} == {
        name.format(number): text
        for name in ("findings.edited-{}.csv", markups_path.name.replace(".mrk", ".edited-{}.mrk"))
        for number, text in [(1, "first edit"), (2, "second edit")]
    }
    assert len(pd.read_csv(output / "findings.csv")) == 2


def test_deleted_exports_are_written_again_without_inference(run_scan, output, detected_ids):
    exports = {path: content for path, content in read_files(output).items() if path.suffix != ".sqlite"}
    for path in exports:
        path.unlink()
    assert (run_scan("a.mha")[0], detected_ids) == (0, ["a"])
    assert exports.items() < read_files(output).items()


def test_another_threshold_needs_overwrite_and_no_new_detection(run_scan, output, detected_ids):
    run_scan("b.mha")
    previous_files = read_files(output)
    status, _, errors = run_scan("a.mha", threshold=0.7)
    assert (status, "threshold 0.5, and this run has 0.7" in errors, read_files(output)) == (2, True, previous_files)
    status, _, errors = run_scan("a.mha", "--overwrite", threshold=0.7)
    assert (status, "1 scans in" in errors, detected_ids) == (0, True, ["a", "b"])
    assert read_scans_table(output)["findings"].to_dict() == {"a": "1", "b": "2"}
    assert run_scan("b.mha", threshold=0.7)[0] == 2
    run_scan("a.mha", output="fresh", threshold=0.7)
    assert report.Results(output).outcomes()[:1] == report.Results("fresh").outcomes()


def test_false_alarms_selects_the_threshold_without_new_detection(output, detected_ids, run_command, monkeypatch):
    monkeypatch.setattr(roles, "get_threshold", lambda _, __, false_alarms: 1 - false_alarms / 10)
    assert run_command("scan", "a.mha", "--output=out", "--nolung_mask", "--false_alarms=2", "--overwrite")[0] == 0
    assert read_scans_table(output).loc["a", ["threshold", "findings"]].tolist() == ["0.8", "1"]
    assert detected_ids == ["a"]


def test_other_models_need_overwrite(run_scan, output):
    status, _, errors = run_scan("b.mha", "--reducer=none")
    assert (status, f"reducer {zoo.DEFAULT_REDUCER}" in errors) == (2, True)


def test_another_scan_with_the_same_id_replaces_nothing(run_scan, output, tmp_path):
    for name, seed in {"moved": 0, "other": 5}.items():
        (tmp_path / name).mkdir()
        sitk.WriteImage(build_image(seed), f"{name}/a.mha")
    assert run_scan("moved")[0] == 0
    previous_files = read_files(output)
    status, _, errors = run_scan("other")
    assert (status, "another scan's results" in errors, read_files(output)) == (1, True, previous_files)


def test_concurrent_run_is_rejected(run_scan, output):
    with Store(output).lock():
        status, _, errors = run_scan("b.mha")
    assert (status, "another run" in errors, list(read_scans_table(output).index)) == (1, True, ["a"])


def test_interrupted_run_keeps_finished_results_and_lists_the_rest(output):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cohort.search(["a.mha", "b.mha"], output, cohort.Options(**OPTIONS), on_result=interrupt)
    assert read_scans_table(output)["status"].to_dict() == {"a": "ok", "b": "not run"}


def test_database_is_restored_from_the_exports(run_scan, output):
    reading = open_store(output).save_reading(Reading("a", "Ann", (Annotation((20, 20, 20), 6, "accepted"),)))
    report.export_tables(Store(output))
    (output / "results.sqlite").unlink()
    assert [outcome.id for outcome in report.Results(output).outcomes()] == ["a"]
    assert (run_scan("b.mha", threshold=0.7)[0], run_scan("b.mha")[0]) == (2, 0)
    assert (list(read_scans_table(output).index), Store(output).list_readings("a")) == (["a", "b"], [reading])
    assert report.get_report_path(output, "a").name in (output / "index.html").read_text()


def test_emptying_a_directory_resets_it(run_scan, output):
    for path in output.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert (run_scan("b.mha", threshold=0.7)[0], list(read_scans_table(output).index)) == (0, ["b"])


def test_results_among_the_scans_are_not_read_as_scans(run_scan, tmp_path):
    assert run_scan(".")[0] == run_scan(".")[0] == 0
    assert list(read_scans_table(tmp_path / "out").index) == ["a", "b"]
    assert run_scan("out", output="other")[0] == 1


def test_full_disk_gives_one_line_and_the_next_run_finishes(run_scan, output, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    previous_reports = read_files(output / "reports")
    with monkeypatch.context() as patch:
        patch.setitem(formats.FORMATS, ".html", fail_to_write)
        status, _, errors = run_scan("a.mha", "--overwrite", threshold=0.7)
    assert (status, errors.count("\n"), f"{output / 'reports'}" in errors, "No space" in errors) == (1, 1, True, True)
    assert read_files(output / "reports") == previous_reports
    assert run_scan("a.mha", threshold=0.7)[0] == 0
    assert report.get_report_path(output, "a", ".mrk.json").read_text().count('"label"') == 1


def test_identifiers_include_only_allowed_and_requested_manifest_columns(run_scan, dicom, tmp_path):
    tags = {"AccessionNumber": "A1", "StudyDate": "20240131", "SeriesDescription": "=thin"}
    dicom.write_series(tmp_path / "Jane Doe", dicom.build_slices(build_image(0), **tags))
    (tmp_path / "list.csv").write_text(
        "seriesuid,path,patient,status,Accession No,Scan Date,subject_name,Nachname,born,pt_dob,report\n"
        "x,Jane Doe,007,new,B2,31/01/2024,Jane Doe,Jane,1950-04-12,1950-04-12,Jane/a.pdf\n"
    )
    run_scan("list.csv")
    assert "patient" not in read_scans_table(tmp_path / "out")
    assert run_scan("list.csv", "--identifiers", "--identifier_columns=status")[0] == 0
    expected = {"patient": "007", "accession": "B2", "date": "31/01/2024", "manifest_status": "new", "patient_id": "7"}
    expected |= {"accession_number": "A1", "study_uid": "1.2", "study_date": "2024-01-31"}
    expected |= {"series_description": "'=thin"}
    for name in ("scans", "findings", "candidates"):
        assert pd.read_csv(f"out/{name}.csv", dtype=str).iloc[0, -len(expected) :].to_dict() == expected
    source_index_paths = list((tmp_path / os.environ["KERAS_HOME"]).glob("keras_nodules_sources/*"))
    files = read_files(tmp_path / "out") | {path: path.read_bytes() for path in source_index_paths}
    private_paths = [path for path, content in files.items() if b"Jane" in content or b"1950-04" in content]
    assert {(path.suffix, path.stat().st_mode & 0o777) for path in private_paths} == {(".dcm", 0o600), (".json", 0o600)}
    assert not [path for path in private_paths if path.suffix == ".json" and path not in source_index_paths]
    assert run_scan("list.csv")[0] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--identifier_columns=site"], "needs --identifiers"),
        (["--identifiers", "--identifier_columns=pt_dob"], "name or birth date"),
        (["--identifiers", "--identifier_columns=path"], "must name a manifest column"),
    ],
)
def test_invalid_identifier_columns_are_rejected(run_scan, tmp_path, flags, message):
    (tmp_path / "list.csv").write_text("seriesuid,path,site,pt_dob\nx,a.mha,north,1950\n")
    status, _, errors = run_scan("list.csv", *flags)
    assert (status, message in errors, (tmp_path / "out").exists()) == (2, True, False)


def test_failed_and_skipped_inputs_have_identifiers(run_scan, dicom, tmp_path):
    def write_series(directory, series, indices, **tags):
        slices = dicom.build_slices(build_image(0), series=series, StudyDate="20240131", **tags)
        dicom.write_series(tmp_path / directory, [slices[index] for index in indices])

    with_gap = [*range(15), *range(20, 40)]
    write_series("study", "1.1", range(40))
    write_series("study", "1.2", [0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series("study", "1.3", with_gap)
    write_series("listed", "1.4", with_gap)
    write_series("only_scout", "1.5", [0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    (tmp_path / "list.csv").write_text("seriesuid,path,patient\nx,listed,P7\n")
    assert run_scan("study", "list.csv", "only_scout", "--identifiers")[0] == 1
    table = read_scans_table(tmp_path / "out")
    assert sorted(table["status"]) == ["failed", "failed", "failed", "ok", "skipped"]
    assert set(zip(table["patient_id"], table["study_date"], strict=True)) == {("7", "2024-01-31")}
    assert table.loc["x", "patient"] == "P7"


def test_clinical_features_are_matched_by_dicom_patient_id(run_scan, dicom, tmp_path):
    dicom.write_series(tmp_path / "series", dicom.build_slices(build_image(0)))
    (tmp_path / "patients.csv").write_text("patient,age\n7,71\n")
    assert run_scan("series", "--clinical=patients.csv")[0] == 0
    assert report.Results("out").outcomes()[0].findings.assessment.reported == {"age": 71}
    assert pd.read_csv("out/clinical.csv").query("name == 'age'")["value"].tolist() == ["71"]
    assert (run_scan("series")[0], run_scan("series", "--overwrite")[0]) == (2, 0)
    assert not (tmp_path / "out/clinical.csv").exists()


def test_manifest_lobes_and_guideline_reach_the_findings(run_scan, tmp_path, monkeypatch):
    lobe_paths = []
    monkeypatch.setattr(lobes, "named", lambda findings, _, path: lobe_paths.append(path) or findings)
    (tmp_path / "list.csv").write_text("seriesuid,path,lobes\nx,a.mha,b.mha\n")
    assert run_scan("list.csv", "--guideline=fleischner", "--identifiers")[0] == 0
    (outcome,) = report.Results("out").outcomes()
    assert lobe_paths == [str(tmp_path / "b.mha")]
    assert (outcome.findings.guideline, outcome.identifiers) == ("fleischner", {})


def test_training_scan_is_seen_under_any_id(run_scan, dicom, tmp_path, monkeypatch):
    monkeypatch.setattr(zoo, "has_any_seen", lambda _, names: bool({"1.2.3", "a"} & set(names)))
    dicom.write_series(tmp_path / "series", dicom.build_slices(build_image(0)))
    (tmp_path / "list.csv").write_text("seriesuid,path\nx,series\ny,a.mha\nz,b.mha\n")
    run_scan("list.csv")
    assert read_scans_table(tmp_path / "out")["seen"].to_dict() == {"x": "1", "y": "1", "z": "0"}
    assert pd.read_csv("out/findings.csv")["seen"].tolist() == [1, 1, 1, 1, 0, 0]


def test_manifest_row_selects_its_series_from_a_directory_of_several(run_scan, dicom, tmp_path):
    for seed, series in enumerate(["1.1", "1.2"]):
        dicom.write_series(tmp_path / "export", dicom.build_slices(build_image(seed), series=series))
    (tmp_path / "list.csv").write_text("seriesuid,path\n1.2,export\nother,export\n")
    run_scan("list.csv")
    assert read_scans_table(tmp_path / "out")["status"].to_dict() == {"1.2": "ok", "other": "failed"}


def test_file_name_that_is_not_utf8_gets_a_storable_id(run_scan, tmp_path):
    directory = tmp_path / "latin1"
    directory.mkdir()
    (directory / os.fsdecode(b"M\xfcller.nii")).write_bytes(b"damaged")
    assert run_scan("latin1", "a.mha")[0] == 1
    assert read_scans_table(tmp_path / "out")["status"].to_dict() == {"M\\udcfcller": "failed", "a": "ok"}


def test_import_flag_adds_a_users_format(run_scan, output, tmp_path, monkeypatch):
    (tmp_path / "my_format.py").write_text(
        "from keras_nodules import report\n"
        "report.register('.txt')(lambda subject, path: path.write_text(str(len(subject.findings))))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert run_scan("a.mha", "--import=my_format")[0] == 0
    finally:
        formats.FORMATS.pop(".txt")
    assert report.get_report_path(output, "a", ".txt").read_text() == "2"


def test_process_scan_stores_a_result_before_any_export(output, tmp_path):
    store, options = open_store(output), cohort.Options(**OPTIONS)
    outcome = cohort.process_scan(store, ScanInput("b", "b.mha"), options)
    assert (report.Results(output).outcomes()[1], list(read_scans_table(output).index)) == (outcome, ["a"])
    assert cohort.process_scan(store, ScanInput("b", "gone.mha"), options).status == "failed"
    other_options = cohort.Options(**OPTIONS | {"threshold": 0.7})
    assert "--overwrite" in cohort.process_scan(store, ScanInput("b", "b.mha"), other_options).reason
    assert store.get_scan("b").outcome == outcome


def test_scan_loader_rejects_files_that_changed_or_moved(output, tmp_path):
    store = open_store(output)
    assert cohort.ScanLoader(store).load("a").path == str(tmp_path / "a.mha")
    sitk.WriteImage(build_image(9), "a.mha")
    with pytest.raises(InputError, match="have changed"):
        cohort.ScanLoader(store).load("a")
    (tmp_path / "a.mha").unlink()
    with pytest.raises(InputError, match="not known"):
        cohort.ScanLoader(store).get_source("a")


def test_finished_reading_reaches_the_table_and_updates_the_page_without_the_scan(output, tmp_path):
    store = open_store(output)
    findings_hash = hash_findings(store.get_scan("a").findings)
    store.save_reading(Reading("a", "Ann", (Annotation((5, 30, 30), 16, "accepted"),), True, True, findings_hash))
    (tmp_path / "a.mha").unlink()
    report.get_report_path(output, "a").unlink()
    assert list(report.export_scans(store, cohort.ScanLoader(store).load)) == ["a"]
    report.export_tables(store)
    assert read_scans_table(output).loc["a", "reader_lung_rads"] == "4B"
    assert report.get_report_path(output, "a").exists()


@pytest.mark.parametrize("scans", [[], ["out"]])
def test_prepare_finds_the_scans_with_readings_in_a_results_directory(scans, run_scan, output, run_command, tmp_path):
    run_scan("b.mha")
    (tmp_path / "a.mha").unlink()
    open_store(output).save_reading(Reading("b", "Ann", (Annotation((20, 20, 20), 6, "accepted"),)))
    assert run_command("prepare", *scans, "--feedback=out", "--output=shards")[0] == 0
    assert len(list(tmp_path.glob("shards/*.tfrecord"))) == 1


def test_options_can_be_pickled_after_validation():
    options = cohort.Options()
    assert options.settings == pickle.loads(pickle.dumps(options)).settings


def test_report_write_needs_overwrite_for_other_settings(output):
    findings = cad.Findings("c", (), 0.3)
    with pytest.raises(UsageError, match="--overwrite"):
        report.write(findings, build_image(2), output)
    report.write(findings, build_image(2), output, overwrite=True)
    assert list(read_scans_table(output).index) == ["a", "c"]


def test_directory_of_a_newer_release_is_rejected(run_scan, output):
    Store(output).execute("PRAGMA user_version = 99")
    status, _, errors = run_scan("b.mha")
    assert (status, "newer keras_nodules" in errors) == (1, True)
