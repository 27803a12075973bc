"""Series selection, prior selection and `compare`. Inference and registration are stubs that read the headers."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_nodules import cad, clinical, cohort, ct, report
from keras_nodules.assessment import Annotation, Reading, hash_findings
from keras_nodules.cad import changes
from keras_nodules.cohort import comparison, inference
from keras_nodules.errors import InputError
from keras_nodules.jobs import executors
from keras_nodules.report import formats, html_writer
from keras_nodules.store import ScanMetadata, open_store
from keras_nodules.tables import scan_inputs

OPTIONS = cohort.Options()
POSITION = (4.0, 4.0, 30.0)
# By name: the StudyDate, the nodule's diameter, the slice spacing, the height of the lungs, and the orientation.
SERIES = {
    "first": ("20240101", 7, 2, 60, "LPS"),
    "second": ("20240331", 9, 2, 60, "LPS"),
    "abdomen": ("20240601", None, 2, 20, "LPS"),
    "last/thin": ("20240927", 13, 2.5, 60, "LPS"),
    "last/thick": ("20240927", 12, 5, 60, "LPS"),
    "last/coronal": ("20240927", 11, 1, 60, "LIP"),
    "last/partial": ("20240927", None, 1, 20, "LPS"),
}
UIDS = {name: f"1.{index}" for index, name in enumerate(SERIES, 1)}
NAMES = {uid: name for name, uid in UIDS.items()}


def get_series(scan):
    return SERIES[NAMES[scan.identifiers.series_uid]]


def compute_findings(job, item, scan, lungs):
    config = job.options.cascade_config
    models = {role: {"name": card.architecture, "sha256": card.weights_hash} for role, card in config.cards.items()}
    diameter_mm = get_series(scan)[1]
    category = diameter_mm and clinical.lung_rads(diameter_mm, ["solid"])
    nodules = (cad.Finding(POSITION, diameter_mm, 0.9, type="solid", lung_rads=category),) if diameter_mm else ()
    return cad.Findings(scan.id, nodules, config.threshold, () if diameter_mm else ("truncated",), models), {}


def compare_scans(prior_scan, prior, scan, findings, cascade, *, days, earlier, lungs):
    nodules = []
    for finding in findings:
        if not prior:
            nodules.append(cad.Change("", None, finding, None, 1, None, scan.id, None, (), "not imaged"))
            continue
        previous = earlier.nodules[0] if earlier else None
        history = (
            [dataclasses.replace(visit, days_ago=visit.days_ago + days) for visit in previous.history]
            if previous
            else []
        )
        history.append(clinical.Visit(days, prior[0].to_nodule(), (previous or prior[0]).lung_rads))
        uid = previous.tracking_uid if previous else prior.scan_id
        nodules.append(cad.Change("grown", prior[0], finding, None, 1, 1, uid, None, tuple(history), ""))
    return changes.apply_changes(cad.Changes(prior.scan_id, findings, days, 1.0, tuple(nodules), ()), findings)


@pytest.fixture(scope="module", autouse=True)
def install_stubs():
    def segment_lungs(scan):
        return ct.Lungs(np.ones((get_series(scan)[3], 8, 8), bool), scan.grid)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inference.InferenceJob, "_compute_findings", compute_findings)
        patch.setattr(cohort.Options, "load_cascade", lambda _: None)
        patch.setattr(changes, "compare", compare_scans)
        patch.setattr(ct, "lungs", segment_lungs)
        patch.setattr(executors, "run_with_reader_processes", executors.run_in_process)
        patch.setattr(html_writer, "build_scan_images", lambda *_: None)
        patch.setattr(report.comparison, "build_images", lambda *_: None)
        for suffix in formats.FORMATS.keys() - {".mrk.json"}:
            patch.setitem(formats.FORMATS, suffix, lambda *_: None)
        yield


def write_series(dicom, directory, name, **tags):
    date, _, spacing_mm, height_mm, orientation = SERIES[name]
    voxels = np.random.default_rng(0).integers(-1000, 0, (int(height_mm / spacing_mm), 8, 8), np.int16)
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((1, 1, spacing_mm))
    tags = {"StudyDate": date, "StudyInstanceUID": f"2.{date}"} | tags
    dicom.write_series(
        directory / name, dicom.build_slices(sitk.DICOMOrient(image, orientation), series=UIDS[name], **tags)
    )
    return directory / name


@pytest.fixture(scope="module")
def scans(tmp_path_factory, dicom):
    directory = tmp_path_factory.mktemp("scans")
    for name in SERIES:
        write_series(dicom, directory, name)
    return directory


def get_priors(output):
    rows = open_store(output).list_worklist(secondary=None, compared=True)
    return {NAMES.get(row.id, row.id): NAMES.get(row.prior_id, row.prior_id) for row in rows}


def describe_results(store):
    """Returns the conclusions and the exports, without the row order."""
    report.export_tables(store)
    tables = {path.name: sorted(path.read_text().splitlines()) for path in store.directory.glob("*.csv")}
    paths = [*store.directory.glob("reports/*"), *store.directory.glob("changes/**/*")]
    files = {path.relative_to(store.directory): path.is_file() and path.read_bytes() for path in paths}
    return {row.id: row for row in store.list_worklist(secondary=None)}, tables, files


def replay_events(events, scans, output):
    store, options, loader = open_store(output), OPTIONS, cohort.ScanLoader(open_store(output))
    with store.keep_open():
        for kind, name in events:
            if kind == "read":
                findings_hash = hash_findings([cad.Finding(POSITION, 1, 1)])
                annotations = (Annotation(POSITION, 8, "accepted"),)
                store.save_reading(Reading(UIDS[name], "Ann", annotations, True, True, findings_hash))
            else:
                (item,), _ = scan_inputs.discover_scans([scans / name])
                if kind == "rerun":
                    store.execute("UPDATE results SET cache = '{}' WHERE scan_id = ?", item.id)
                assert cohort.process_scan(store, item, options, loader=loader).findings is not None
            if kind != "process without follow-up":
                cohort.update_follow_up(store, options, loader)
                assert not report.export_scans(store, loader.load)
        cohort.update_follow_up(store, options, loader)
        report.export_scans(store, loader.load)
        return describe_results(store)


REQUIRED_EVENTS = [("process", name) for name in SERIES] + [("read", "second"), ("read", "last/thin")]
OPTIONAL_EVENTS = st.tuples(st.sampled_from(["rerun", "process without follow-up"]), st.sampled_from(list(SERIES)))


@pytest.fixture(scope="module")
def chronological_results(scans, tmp_path_factory):
    return replay_events(REQUIRED_EVENTS, scans, tmp_path_factory.mktemp("results"))


def test_primary_is_the_thinnest_complete_axial_series_and_its_prior_covers_the_findings(chronological_results):
    rows = {NAMES[uid]: row for uid, row in chronological_results[0].items()}
    assert {name for name, row in rows.items() if row.is_primary} == {"first", "second", "abdomen", "last/thin"}
    priors = {name: NAMES[row.prior_id] for name, row in rows.items() if row.prior_id}
    assert priors == {"second": "first", "abdomen": "second", "last/thin": "second"}
    assert (rows["last/thin"].lung_rads, rows["last/thin"].reader_lung_rads) == ("4B", "4B")


@settings(max_examples=8)
@given(st.lists(OPTIONAL_EVENTS, max_size=4).flatmap(lambda events: st.permutations(REQUIRED_EVENTS + events)))
def test_any_order_of_scans_reruns_and_readings_gives_the_same_results(
    scans, chronological_results, tmp_path_factory, events
):
    assert replay_events(events, scans, tmp_path_factory.mktemp("results")) == chronological_results


def test_scan_with_identifiers_keeps_the_comparison_even_without_the_priors_files(dicom, tmp_path, run_command):
    prior, current = (write_series(dicom, tmp_path, name, StudyDate="") for name in ("first", "second"))
    output = tmp_path / "results"
    assert run_command("compare", prior, current, "--days=90", f"--output={output}")[0] == 0
    expected = report.Results(output).outcomes()[1].findings
    shutil.rmtree(prior)
    assert run_command("scan", current, "--identifiers", f"--output={output}")[0] == 0
    outcome = report.read(output / "findings.json")[1]
    assert (outcome.findings, outcome.identifiers["patient_id"]) == (expected, "7")
    assert (expected.lung_rads, expected[0].tracking_uid) == ("4B", UIDS["first"])


def test_compare_takes_a_study_with_several_series(scans, tmp_path, run_command):
    status, printed, _ = run_command("compare", scans / "first", scans / "last", f"--output={tmp_path}")
    assert (status, printed.count("days after"), get_priors(tmp_path)) == (0, 1, {"last/thin": "first"})
    assert pd.read_csv(tmp_path / "scans.csv", dtype=str).query("primary == '1'")["seriesuid"].tolist() == [
        "1.1",
        "1.4",
    ]


def test_pinned_pair_holds_until_a_cohort_is_compared(scans, tmp_path, run_command):
    assert run_command("compare", scans / "first", scans / "last/thin", f"--output={tmp_path}")[0] == 0
    assert run_command("scan", scans / "second", f"--output={tmp_path}")[0] == 0
    assert get_priors(tmp_path) == {"second": "first", "last/thin": "first"}
    assert run_command("compare", scans, f"--output={tmp_path}")[0] == 0
    assert get_priors(tmp_path)["last/thin"] == "second"


def test_cohort_continues_the_history_of_a_pinned_pair(dicom, tmp_path, run_command):
    paths = [write_series(dicom, tmp_path, name, StudyDate="") for name in ("first", "second", "last/thin")]
    output = tmp_path / "results"
    assert run_command("compare", *paths[:2], "--days=90", f"--output={output}")[0] == 0
    rows = f"1.2,{paths[1]},P,2025-01-01\n1.4,{paths[2]},P,2025-06-01\n"
    (tmp_path / "list.csv").write_text(f"seriesuid,path,patient,date\n{rows}")
    assert run_command("compare", tmp_path / "list.csv", f"--output={output}")[0] == 0
    assert pd.read_csv(output / "changes.csv", dtype=str)["tracking_uid"].tolist() == [UIDS["first"]] * 2


def test_manifest_separates_patients_with_equal_headers(scans, tmp_path, run_command):
    rows = f"a,{scans / 'last/thin'},P\nb,{scans / 'last/thick'},Q\nc,{scans / 'first'},R\n"
    (tmp_path / "list.csv").write_text(f"seriesuid,path,patient\n{rows}")
    assert run_command("scan", tmp_path / "list.csv", f"--output={tmp_path / 'results'}")[0] == 0
    assert [row.prior_id for row in open_store(tmp_path / "results").list_worklist()] == [None] * 3


def test_pinned_pair_in_reverse_order_replaces_the_previous_pair(scans, tmp_path, run_command):
    for prior, current in [("first", "second"), ("second", "first"), ("first", "second")]:
        assert run_command("compare", scans / prior, scans / current, "--days=9", f"--output={tmp_path}")[0] == 0
        assert get_priors(tmp_path) == {current: prior}


def test_two_series_of_a_study_can_be_pinned_as_timepoints(scans, tmp_path, run_command):
    assert run_command("compare", scans / "last/thin", scans / "last/thick", "--days=9", f"--output={tmp_path}")[0] == 0
    assert (get_priors(tmp_path), len(open_store(tmp_path).list_worklist())) == ({"last/thick": "last/thin"}, 2)


def test_corrected_patient_id_moves_a_scan_out_of_its_comparisons(dicom, scans, tmp_path, run_command):
    output = f"--output={tmp_path / 'results'}"
    assert run_command("scan", scans / "first", scans / "second", scans / "last/thin", output)[0] == 0
    status, _, errors = run_command("scan", write_series(dicom, tmp_path, "second", PatientID="8"), output)
    assert (status, "another patient" in errors) == (0, True)
    assert get_priors(tmp_path / "results") == {"last/thin": "first"}
    assert not list(tmp_path.glob("results/changes/1.2_*/*"))


def test_patients_with_equal_ids_and_different_birth_dates_are_not_compared(dicom, scans, tmp_path, run_command):
    current = write_series(dicom, tmp_path, "second", PatientBirthDate="19500412")
    assert run_command("scan", scans / "first", current, f"--output={tmp_path / 'results'}")[0] == 0
    assert get_priors(tmp_path / "results") == {}


def test_unreadable_prior_is_reported_and_retried(dicom, scans, tmp_path, run_command):
    prior, output = write_series(dicom, tmp_path, "first"), tmp_path / "results"
    assert run_command("scan", prior, f"--output={output}")[0] == 0
    prior.rename(tmp_path / "moved")
    assert "1 scans could not be compared" in run_command("scan", scans / "second", f"--output={output}")[2]
    assert "its prior cannot be read" in (output / "index.html").read_text()
    (tmp_path / "moved").rename(prior)
    assert run_command("scan", scans / "second", f"--output={output}")[0] == 0
    assert get_priors(output) == {"second": "first"}


def test_migrated_scan_becomes_a_prior_once_its_headers_are_indexed(scans, tmp_path, run_command):
    assert run_command("scan", scans / "first", f"--output={tmp_path}")[0] == 0
    store = open_store(tmp_path)
    migrated = ScanMetadata(origin=store.get_scan(UIDS["first"]).metadata.origin, needs_indexing=True)
    store.execute("UPDATE scans SET metadata = ?", migrated.to_json())
    assert run_command("scan", scans / "second", f"--output={tmp_path}")[0] == 0
    assert (get_priors(tmp_path), cohort.index_scans(store)) == ({"second": "first"}, 0)


@pytest.mark.parametrize("column", ["date", "study_date", "Scan Date"])
def test_manifest_dates_and_patients_in_any_case_override_the_headers(dicom, scans, tmp_path, run_command, column):
    other = write_series(dicom, tmp_path, "second", PatientID="8")
    rows = f"a,{scans / 'first'},P7,2025-01-01\nb,{other},p7,31 Jan 2025\n"
    (tmp_path / "list.csv").write_text(f"seriesuid,path,patient,{column}\n{rows}")
    status, printed, _ = run_command("compare", tmp_path / "list.csv", f"--output={tmp_path / 'results'}")
    assert (status, "b, 30 days after a" in printed) == (0, True)


def test_scan_whose_prior_fails_is_still_processed(scans, tmp_path, run_command):
    (tmp_path / "broken.nii").write_bytes(b"damaged")
    output = tmp_path / "results"
    status, _, errors = run_command(
        "compare", tmp_path / "broken.nii", scans / "second", "--days=9", f"--output={output}"
    )
    assert (status, "processed but not compared" in errors) == (1, True)
    assert [outcome.status for outcome in report.Results(output).outcomes()] == ["failed", "ok"]
    assert pd.read_csv(output / "changes.csv").empty


@pytest.mark.parametrize(
    ("tags", "flags", "message"),
    [
        ({"StudyDate": "20240101"}, [], "the same date; give --days"),
        ({"StudyDate": "20230101"}, [], "dated after the current one; give --days"),
        ({"StudyDate": ""}, [], "no date; give --days"),
        ({}, ["--days=0"], "above 0"),
        ({"PatientID": "8"}, [], "different PatientIDs"),
    ],
)
def test_compare_rejects_an_invalid_pair_before_writing(dicom, scans, tmp_path, run_command, tags, flags, message):
    paths = scans / "first", write_series(dicom, tmp_path, "second", **tags)
    status, _, errors = run_command("compare", *paths, *flags, f"--output={tmp_path / 'results'}")
    assert (status, message in errors, (tmp_path / "results").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("P,01/02/2025", "line 3: .*either way round"),
        ("P,0225-01-01", "line 3: .*a year from 1900"),
        ("P,", "line 3: scan b needs a date"),
        ("P,2024-01-01", "no patient in it has two scans"),
        ("Q,2025-01-01", "no patient in it has two scans"),
    ],
)
def test_discover_inputs_rejects_a_manifest_that_does_not_order_the_scans(tmp_path, cells, message):
    (tmp_path / "list.csv").write_text(f"seriesuid,path,patient,date\na,a.nii,P,2024-01-01\nb,b.nii,{cells}")
    with pytest.raises(InputError, match=message):
        comparison.discover_inputs([tmp_path / "list.csv"], None)


def test_discover_inputs_separates_equal_ids_and_rejects_several_studies(scans, tmp_path):
    shutil.copytree(scans / "first", tmp_path / "copy")
    inputs = comparison.discover_inputs([scans / "first", tmp_path / "copy"], 5)
    assert [item.id for item in inputs.scans] == ["1.1-prior", "1.1"]
    with pytest.raises(InputError, match="4 studies"):
        comparison.discover_inputs([scans, tmp_path / "copy"], 5)
