"""Follow-up, from the Python call to the command's files, on one phantom at three dates."""

import dataclasses

import numpy as np
import pandas as pd
import pydicom
import pytest

import keras_nodules
from keras_nodules import cad, cohort, ct, report, tables
from keras_nodules.cad import changes
from keras_nodules.errors import InputError
from keras_nodules.report import comparison
from tests.report import browsing
from tests.report.browsing import chromium  # noqa: F401

POSITIONS_MM = {"grown": (-55, -18, 20), "stable": (52, 22, -25), "shrunk": (-50, 24, -35), "new": (50, -20, 22)}
POSITIONS_MM["gone"] = (58, -14, -42)
DIAMETERS = [
    {"grown": 9, "stable": 10, "shrunk": 14, "gone": 9},
    {"grown": 12, "stable": 10, "shrunk": 10, "new": 9},
    {"grown": 15, "stable": 10, "shrunk": 10, "new": 9},
]
TABLE_OFFSETS_MM = np.array([(0, 0, 0), (10.5, -120, 480), (-5, 30, -300)])
DATES = ["20240101", "20240331", "20240927"]


def build_phantom(date, seed=0):
    nodules = [(*POSITIONS_MM[name], mm) for name, mm in DIAMETERS[date].items()]
    image = ct.phantom(seed, size_mm=(220, 160, 170), nodules=nodules)[0]
    image.SetOrigin((image.GetOrigin() + TABLE_OFFSETS_MM[date]).tolist())
    return image


def get_changes_by_name(result, date=1):
    """Returns the change at each of `POSITIONS_MM`."""
    return {
        name: item
        for item in result
        for name, expected_mm in POSITIONS_MM.items()
        for position, table in [
            (item.position_mm, TABLE_OFFSETS_MM[date]),
            (item.prior_position_mm, TABLE_OFFSETS_MM[date - 1]),
        ]
        if position and np.linalg.norm(position - table - expected_mm) < 3
    }


@pytest.fixture(scope="module")
def series(tmp_path_factory, dicom):
    directory = tmp_path_factory.mktemp("series")
    for date, day in enumerate(DATES):
        tags = {"StudyDate": day, "StudyInstanceUID": f"1.3.{date}", "FrameOfReferenceUID": f"1.4.{date}"}
        dicom.write_series(directory / str(date), dicom.build_slices(build_phantom(date), series=f"1.2.{date}", **tags))
    return directory


@pytest.fixture(scope="module")
def cascade():
    return cad.load()


@pytest.fixture(scope="module")
def timepoints(series, cascade):
    return [(scan := ct.read(series / str(date)), cascade(scan)) for date in range(3)]


@pytest.fixture(scope="module")
def result(timepoints, cascade):
    return changes.compare(*timepoints[0], *timepoints[1], cascade, days=90)


def replace_score(findings, name, date, score):
    """Returns `findings` with `score` for the nodule `name`, or without its candidates if `score` is 0."""
    expected_mm, candidates = POSITIONS_MM[name] + TABLE_OFFSETS_MM[date], []
    for item in findings.candidates:
        if np.linalg.norm(item.position_mm - expected_mm) > 8:
            candidates.append(item)
        elif score:
            candidates.append(cad.Finding(item.position_mm, item.diameter_mm, score))
    return dataclasses.replace(findings, candidates=tuple(candidates))


def test_compare_classifies_and_locates_each_change(result):
    rows = get_changes_by_name(result)
    assert {name: item.change for name, item in rows.items()} == {name: name for name in POSITIONS_MM}
    assert [rows[name].lung_rads for name in ("grown", "new", "stable", "gone")] == ["4B", "4B", "3", None]
    assert rows["grown"].doubling_days == pytest.approx(90 * np.log(2) / np.log((12 / 9) ** 3), rel=0.2)
    assert rows["shrunk"].doubling_days < 0
    assert rows["stable"].doubling_days is rows["new"].before is rows["gone"].after is None
    assert rows["gone"].position_mm == pytest.approx(POSITIONS_MM["gone"] + TABLE_OFFSETS_MM[1], abs=2)
    assert (result.lung_rads, result.review) == ("4B", ())
    assert "work-up" in str(result)


@pytest.mark.parametrize("score", [0.1, 0])
def test_subthreshold_nodule_is_neither_new_nor_gone(timepoints, cascade, score):
    (before, prior), (after, findings), score = *timepoints[:2], cascade.calibration(score)
    prior, findings = replace_score(prior, "grown", 0, score), replace_score(findings, "stable", 1, score)
    result = changes.compare(before, prior, after, findings, cascade, days=90)
    rows = get_changes_by_name(result)
    assert (rows["grown"].change, rows["grown"].prior_finding) == ("grown", None)
    assert (rows["stable"].change, rows["stable"].finding) == ("stable", None)
    later = get_changes_by_name(
        changes.compare(after, result.findings, *timepoints[2], cascade, days=180, earlier=result), 2
    )
    assert later["stable"].tracking_uid == rows["stable"].tracking_uid
    assert [visit.days_ago for visit in later["stable"].history] == [270, 180]
    assert later["stable"].lung_rads == "2"


def test_change_outside_field_of_view_is_indeterminate(timepoints, cascade, tmp_path):
    lower = timepoints[0][0].crop((slice(85), slice(None), slice(None)))
    prior = replace_score(timepoints[0][1], "grown", 0, 0)
    result = changes.compare(lower, prior, *timepoints[1], cascade, days=90)
    rows = get_changes_by_name(result)
    assert [rows[name].change for name in POSITIONS_MM] == ["", "stable", "shrunk", "", "gone"]
    assert "not wholly within both scans" in rows["new"].note
    assert (rows["new"].lung_rads, rows["new"].prior_position_mm) == ("4A", None)
    assert "could not be compared" in comparison.write(result, lower, timepoints[1][0], tmp_path).read_text()


def test_changes_between_different_patients_are_indeterminate(series):
    result = keras_nodules.compare(build_phantom(0, seed=1), series / "1", days=90, guideline="fleischner")
    assert {item.change for item in result} == {""}
    assert "could not be aligned" in result.review[0]
    assert result.next_step.startswith("Fleischner 2017, provisional.")


def test_compare_tracks_mass(cascade, tmp_path):
    scans = [ct.read(ct.phantom(0, size_mm=(220, 160, 170), nodules=[(-56, 10, -10, mm)])[0]) for mm in (36, 45)]
    result = keras_nodules.compare(*scans, days=100, cascade=cascade)
    [mass] = [item for item in result if item.after and item.after.kind == "mass"]
    assert (mass.change, mass.lung_rads, mass.doubling_days) == ("grown", "4B", pytest.approx(104, rel=0.25))
    assert "solid mass" in comparison.write(result, *scans, tmp_path).read_text()


def test_findings_include_follow_up_category(result, timepoints):
    stored, alone = report.from_dict(report.to_dict(result.findings)), timepoints[1][1]
    categories = {item.change: (before.lung_rads, item.lung_rads) for before, item in zip(alone, stored, strict=True)}
    assert categories["new"] == categories["grown"] == ("4A", "4B")
    assert (alone.lung_rads, stored.lung_rads, stored.next_step) == ("4A", "4B", result.next_step)
    assert sorted(stored.table()["change"]) == ["grown", "new", "shrunk", "stable"]


def test_fleischner_and_bts_use_growth(result):
    for guideline, expected_text in [("fleischner", "has grown"), ("bts", "400 days or less")]:
        findings = dataclasses.replace(result.findings, guideline=guideline)
        next_step = dataclasses.replace(result, findings=findings).next_step
        assert expected_text in next_step
        assert f"Decided by finding {get_changes_by_name(result)['grown'].finding} " in next_step


def test_comparison_round_trips_and_escapes_text(result, timepoints, tmp_path):
    result = dataclasses.replace(result, prior_id="=<b>1</b>")
    page = comparison.write(result, timepoints[0][0], timepoints[1][0], tmp_path).read_text()
    assert comparison.read(tmp_path) == result
    assert "<b>1</b>" not in page
    assert "'=<b>1</b>" in (tmp_path / "changes.csv").read_text()
    assert page.count('data-link-group="nodule-1"') == 2
    assert page.count("Volume over time") == len(result.nodules)
    (tmp_path / "changes.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="needs a newer"):
        comparison.read(tmp_path)


def test_timepoint_views_scroll_synchronously(result, timepoints, tmp_path, chromium):  # noqa: F811
    chromium.get(comparison.write(result, timepoints[0][0], timepoints[1][0], tmp_path).as_uri())
    sliders = browsing.find_all(chromium, ".plane[data-axis='0'] input")[:4]
    before = [int(slider.get_property("value")) for slider in sliders]
    sliders[0].send_keys(browsing.RIGHT * 3)
    assert np.subtract([int(slider.get_property("value")) for slider in sliders], before).tolist() == [3, 3, 0, 0]
    assert not chromium.get_log("browser")


def read_tracking_uids(path):
    return {str(element.value) for element in pydicom.dcmread(path).iterall() if element.keyword == "UID"}


@pytest.mark.slow
def test_compare_command_tracks_three_dates_and_resumes(series, tmp_path, run_command, monkeypatch):
    output, manifest = tmp_path / "results", tmp_path / "scans.csv"
    status, stdout, _ = run_command("compare", series / "0", series / "1", f"--output={output}")
    table = pd.read_csv(output / "changes.csv")
    assert (status, "90 days after" in stdout) == (0, True)
    assert set(table["change"]) == set(POSITIONS_MM)
    assert {*tables.POSITION, "prior_coordZ", "prior_diameter_mm", "doubling_days", "format_version"} < set(table)

    rows = [f"1.2.{date};{series / str(date)};P;{day}" for date, day in enumerate(["", "31.03.2024", "27 Sep 2024"])]
    manifest.write_text("\n".join(["seriesuid;path;Patient;Date", *rows[::-1]]))
    first = comparison.get_directory(output, "1.2.1") / "index.html"
    written = first.stat().st_mtime_ns
    assert run_command("compare", manifest, f"--output={output}")[0] == 0
    assert first.stat().st_mtime_ns == written
    table = pd.read_csv(output / "changes.csv")
    grown = table[table["change"] == "grown"]
    assert (grown["days"].tolist(), grown["tracking_uid"].nunique()) == ([90, 180], 1)
    for date in range(3):
        assert grown["tracking_uid"].iloc[0] in read_tracking_uids(
            report.get_report_path(output, f"1.2.{date}", ".sr.dcm")
        )
    assert (output / "changes.html").read_text().count('href="changes/') == 2

    monkeypatch.setattr(cohort.Options, "load_cascade", None)
    assert run_command("compare", manifest, f"--output={output}")[0] == 0
    status, _, errors = run_command("compare", manifest, f"--output={output}", "--threshold=0.99")
    assert (status, "--overwrite" in errors) == (2, True)


@pytest.mark.slow
def test_cluster_compares_directory_of_series_in_date_order(series, tmp_path, run_command):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **loopback) as cluster:
        assert (
            run_command("compare", series, f"--output={tmp_path}", f"--scheduler={cluster.scheduler_address}")[0] == 0
        )
    grown = pd.read_csv(tmp_path / "changes.csv").query("change == 'grown'")
    assert (grown["days"].tolist(), grown["tracking_uid"].nunique()) == ([90, 180], 1)


@pytest.mark.slow
def test_scan_skips_an_abdominal_prior_that_does_not_cover_the_findings(series, dicom, tmp_path, run_command):
    tags = {"StudyDate": "20240215", "StudyInstanceUID": "1.3.9"}
    dicom.write_series(tmp_path / "abdomen", dicom.build_slices(build_phantom(0)[:, :, :85], series="1.2.9", **tags))
    assert run_command("scan", series / "1", tmp_path / "abdomen", series / "0", f"--output={tmp_path / 'out'}")[0] == 0
    table = pd.read_csv(tmp_path / "out/changes.csv").query("seriesuid == '1.2.1'")
    assert (set(table["prior_seriesuid"]), set(table["change"])) == ({"1.2.0"}, set(POSITIONS_MM))
