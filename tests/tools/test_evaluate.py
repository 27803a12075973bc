import base64
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import bs4
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from keras_nodules import cli, metrics, tables

PREDICTIONS_HEADER = "seriesuid,coordX,coordY,coordZ,probability\n"
NODULES_HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm\n"
PREDICTIONS = PREDICTIONS_HEADER + "a,0,0,0,0.9\n" + "a,50,0,0,0.1\n" * 40
ERROR_ANALYSIS_FILES = ("nodules.csv", "false_positives.csv", "subgroups.csv", "errors.html")
SINGLE_NODULE, NODULE_PAIR = NODULES_HEADER + "a,0,0,0,5\n", NODULES_HEADER + "a,0,0,0,5\nb,0,0,0,5\n"


@pytest.fixture
def run_evaluate(tmp_path, monkeypatch, capsys):
    """Returns a function that runs `evaluate` on tables given as text, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*flags, **files):
        for name, text in files.items():
            Path(f"{name}.csv").write_text(text)
        status = cli.main(
            ["evaluate", "--output=out", "--resamples=20", *(f"--{name}={name}.csv" for name in files), *flags]
        )
        return status, *capsys.readouterr()

    return run_command


def read_metrics():
    return json.loads(Path("out/metrics.json").read_text())


def test_evaluate_prints_a_table_and_writes_a_plot_without_warnings(run_evaluate):
    excluded = NODULES_HEADER + "a,24,0,0,-1\n"
    status, out, err = run_evaluate(
        predictions=PREDICTIONS + "a,20,0,0,1\n", annotations=NODULE_PAIR, excluded=excluded, seriesuids="a\n"
    )
    assert (status, err) == (0, "")
    assert out.splitlines()[-1].split() == ["CPM", "1.000", "0.000-1.000"]
    assert (
        read_metrics()["format_version"],
        read_metrics()["cpm"],
        read_metrics()["froc"]["counts"]["on_excluded"],
    ) == (1, 1, 1)
    assert Path("out/froc.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("scan_list", [{"seriesuids": "a\nb\n"}, {}])
def test_evaluate_warns_of_partial_predictions_and_reports_both_cpms(run_evaluate, scan_list):
    status, _, err = run_evaluate(predictions=PREDICTIONS, annotations=NODULE_PAIR, **scan_list)
    result = read_metrics()
    assert (status, result["cpm"], result["froc"]["cpm_of_covered_scans"]) == (0, 0.5, 1)
    assert result["scans_without_predictions"] == ["b"]
    assert "cover only 1 of 2 scans" in err
    assert ("without --seriesuids" in err) == (not scan_list)
    assert err.splitlines() == [f"warning: {warning}" for warning in result["warnings"]]


def test_evaluate_uses_status_to_distinguish_negative_from_unprocessed_scans(run_evaluate):
    scans = "seriesuid,status\na,ok\nb,ok\nc,review\nd,failed\ne,not run\nscout,skipped\nf,skipped\na,skipped\n"
    run_evaluate(predictions=PREDICTIONS, annotations=NODULE_PAIR + "f,0,0,0,5\n", seriesuids=scans)
    assert read_metrics()["scans_without_predictions"] == ["d", "e", "f"]
    assert read_metrics()["froc"]["counts"]["scans"] == 6


def test_evaluate_warns_of_a_short_curve_unlisted_scans_and_no_hits(run_evaluate):
    _, _, err = run_evaluate(
        predictions=PREDICTIONS_HEADER + "a,256,256,90,0.9\nz,0,0,0,1\n", annotations=SINGLE_NODULE, seriesuids="a\n"
    )
    assert "ends at 1 FP/scan" in err
    assert "left out: 'z'" in err
    assert "voxel or RAS" in err


def test_evaluate_candidates_with_annotations_writes_roc_and_froc(run_evaluate):
    status, out, _ = run_evaluate(
        "--task=candidates", "--threshold=0.95", predictions=PREDICTIONS, annotations=SINGLE_NODULE
    )
    assert (status, read_metrics()["auc"], read_metrics()["cpm"], read_metrics()["classification"]["sensitivity"]) == (
        0,
        1,
        1,
        0,
    )
    assert ["PPV", "undefined"] in [line.split() for line in out.splitlines()]
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        "metrics.json",
        "froc.png",
        "roc.png",
        *ERROR_ANALYSIS_FILES,
    }


def test_evaluate_candidates_with_a_class_column_needs_no_annotations(run_evaluate):
    predictions = (
        PREDICTIONS_HEADER.replace("\n", ",class\n") + "a,0,0,0,2,1\na,20,0,0,3,0\na,40,0,0,-1,0\na,60,0,0,9,0\n"
    )
    _, _, err = run_evaluate("--task=candidates", predictions=predictions, excluded=NODULES_HEADER + "a,60,0,0,5\n")
    assert (read_metrics()["auc"], read_metrics()["classification"]["counts"]["on_excluded"]) == (0.5, 1)
    assert "cpm" not in read_metrics()
    assert "not all between 0 and 1" in err


@pytest.mark.parametrize(
    ("flags", "files", "status", "message"),
    [
        ([], {"predictions": PREDICTIONS}, 2, "--annotations is needed"),
        (["--task=candidates"], {"predictions": PREDICTIONS}, 2, "--annotations is needed"),
        ([], {"annotations": SINGLE_NODULE}, 2, "--predictions"),
        (["--threshold=nan"], {"predictions": PREDICTIONS, "annotations": SINGLE_NODULE}, 2, "finite"),
        (["stray.csv"], {"predictions": PREDICTIONS, "annotations": SINGLE_NODULE}, 2, "stray.csv"),
        (["--annotations=absent.csv"], {"predictions": PREDICTIONS}, 1, "absent.csv: cannot be read"),
        (
            [],
            {"predictions": PREDICTIONS_HEADER, "annotations": SINGLE_NODULE},
            1,
            "predictions.csv: has no prediction",
        ),
        (
            [],
            {"predictions": PREDICTIONS, "annotations": NODULE_PAIR, "seriesuids": "b"},
            1,
            "for a listed scan [seriesuids.csv]",
        ),
        ([], {"predictions": PREDICTIONS, "annotations": NODULES_HEADER + "a.mhd,0,0,0,5"}, 1, "do their ids agree"),
        (
            ["--task=candidates"],
            {"predictions": PREDICTIONS_HEADER + "a,0,0,0,1", "annotations": SINGLE_NODULE},
            1,
            "needs both classes",
        ),
    ],
)
def test_evaluate_failure_prints_a_single_line_and_writes_nothing(run_evaluate, flags, files, status, message):
    actual_status, out, err = run_evaluate(*flags, **files)
    assert (actual_status, out, len(err.splitlines())) == (status, "", 1)
    assert message in err
    assert not Path("out").exists()


@pytest.mark.slow
def test_evaluate_help_imports_no_numpy_and_evaluation_no_tensorflow():
    script = (
        "import sys; from keras_nodules import cli; cli.main(['evaluate', '--help']); print('numpy' in sys.modules);"
        "import keras_nodules.metrics.evaluation;"
        "print(bool({'tensorflow', 'SimpleITK', 'sklearn', 'scipy.stats'} & set(sys.modules)))"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--predictions" in out
    assert out.split()[-2:] == ["False", "False"]


RATED_NODULES = (
    NODULES_HEADER.strip() + ",malignancy\na,0,0,0,9,4.5\na,50,0,0,9,2\nb,0,0,0,9,3\nb,50,0,0,9,1.5\nb,90,0,0,9,5\n"
)


def test_evaluate_malignancy_uses_each_nodules_most_probable_finding(run_evaluate):
    findings = "a,1,0,0,0.6,0.1\na,0,0,0,0.9,0.8\na,50,0,0,0.99,0.6\nb,0,0,0,0.9,0.9\nb,50,0,0,0.9,0.2\nb,0,40,0,1,1\n"
    status, out, _ = run_evaluate(
        "--task=malignancy",
        predictions=PREDICTIONS_HEADER.strip() + ",malignancy\n" + findings,
        annotations=RATED_NODULES,
    )
    result = read_metrics()["classification"]
    assert (status, "not pathology" in out, "cpm" in read_metrics()) == (0, True, False)
    assert (result["auc"], result["specificity"], result["counts"]["without_score"]) == (1, 0.5, 1)


def test_evaluate_malignancy_does_not_use_reader_ratings_as_scores(run_evaluate):
    header, *rows = RATED_NODULES.splitlines()
    scored = [f"{row},{score}" for row, score in zip(rows, (0.1, 0.9, 0.5, 0.8, 0.2), strict=True)]
    run_evaluate(
        "--task=malignancy", predictions="\n".join([header + ",probability", *scored]), annotations=RATED_NODULES
    )
    assert (read_metrics()["auc"], read_metrics()["classification"]["scores_from"]) == (0, "probability")


def test_evaluate_reports_training_scans_separately(run_evaluate):
    predictions = PREDICTIONS_HEADER.strip() + ",seen\na,0,0,0,0.9,1\n" + "b,50,0,0,0.1,0\n" * 40
    _, out, err = run_evaluate(predictions=predictions, annotations=NODULE_PAIR, seriesuids="a\nb\n")
    assert read_metrics()["by_exposure"] == {"unseen": {"scans": 1, "cpm": 0}, "seen": {"scans": 1, "cpm": 1}}
    assert ("1 scans unseen in training, CPM 0.000" in out, "trained on 1 of these" in err) == (True, True)


def test_evaluate_compares_files_with_the_first_on_the_same_scans(run_evaluate, tmp_path):
    scans = [f"s{number}" for number in range(30)]
    for directory, detected_ids in ("old", scans[:10]), ("new", scans[:25]):
        Path(directory).mkdir()
        Path(directory, "predictions.csv").write_text(
            PREDICTIONS_HEADER + "".join(f"{scan},0,0,0,0.9\n" for scan in detected_ids)
        )
    with Path("new/predictions.csv").open("a") as file:
        file.write("clean,0,0,0,0.1\n")
    files = [f"--predictions={tmp_path}/{directory}/predictions.csv" for directory in ("old", "new")]
    status, out, err = run_evaluate(*files, annotations=NODULES_HEADER + "".join(f"{scan},0,0,0,5\n" for scan in scans))
    result, (comparison,) = read_metrics(), read_metrics()["comparisons"]
    assert (status, result["inputs"]["predictions"], comparison["predictions"]) == (
        0,
        "old/predictions.csv",
        "new/predictions.csv",
    )
    assert (result["cpm"], comparison["cpm"], comparison["cpm_difference"]["difference"]) == pytest.approx(
        (1 / 3, 5 / 6, 0.5)
    )
    assert 0 < comparison["cpm_difference"]["interval"][0] < 0.5 < comparison["cpm_difference"]["interval"][1]
    assert result["froc"]["counts"]["scans"] == comparison["froc"]["counts"]["scans"] == 31
    assert out.splitlines()[-3].startswith("Difference from the baseline old/predictions.csv")
    assert out.splitlines()[-1].split()[:2] == ["CPM", "+0.500"]
    assert "warning: new/predictions.csv: the predictions cover only 26 of 31" in err
    assert not any(str(tmp_path) in path.read_text() for path in Path("out").rglob("*.json"))


@pytest.mark.parametrize(("extra", "warned"), [("", False), ("a,80,0,0,0.99\n", True)])
def test_evaluate_pairs_auc_samples_by_position(run_evaluate, extra, warned):
    Path("b.csv").write_text(PREDICTIONS_HEADER + "a,40,0,0,0.1\na,20,0,0,0.2\na,0,0,0,0.3\n" + extra)
    first = PREDICTIONS_HEADER + "a,0,0,0,0.5\na,20,0,0,0.7\na,40,0,0,0.1\n"
    _, _, err = run_evaluate("--task=candidates", "--predictions=b.csv", predictions=first, annotations=SINGLE_NODULE)
    difference = read_metrics()["comparisons"][0]["auc_difference"]
    assert (difference["difference"], difference["samples"], "only the shared samples" in err) == (0.5, 3, warned)


def test_evaluate_reports_the_lowest_threshold_within_each_rate(run_evaluate):
    false_positives = "".join(f"a,50,0,0,{score}\n" for score in (0.95, 0.6, 0.5, 0.5, 0.2))
    _, out, _ = run_evaluate(
        predictions=PREDICTIONS_HEADER + "a,0,0,0,0.9\n" + false_positives, annotations=SINGLE_NODULE
    )
    assert read_metrics()["froc"]["thresholds"] == [None, None, None, 0.9, 0.6, 0.5, 0.2]
    assert out.splitlines()[-2].split()[-1] == "0.2"


def test_evaluate_replaces_a_result_only_with_the_same_settings_or_overwrite(run_evaluate):
    run_evaluate("--task=candidates", predictions=PREDICTIONS, annotations=SINGLE_NODULE)
    assert run_evaluate("--task=candidates", predictions=PREDICTIONS, annotations=NODULE_PAIR)[0] == 0
    status, _, err = run_evaluate(predictions=PREDICTIONS, annotations=SINGLE_NODULE)
    assert (status, "--overwrite" in err, read_metrics()["task"], read_metrics()["cpm"]) == (2, True, "candidates", 0.5)
    assert run_evaluate("--overwrite", predictions=PREDICTIONS, annotations=SINGLE_NODULE)[0] == 0
    assert (read_metrics()["cpm"], Path("out/roc.png").exists()) == (1, False)


@pytest.mark.parametrize(("name", "status"), [("metrics.json", 2), ("froc.png", 2), ("nodules.csv", 2), ("roc.png", 0)])
def test_evaluate_never_modifies_untracked_files(run_evaluate, name, status):
    Path("out").mkdir()
    Path("out", name).write_text('{"mine": 1}')
    assert run_evaluate("--overwrite", predictions=PREDICTIONS, annotations=SINGLE_NODULE)[0] == status
    assert Path("out", name).read_text() == '{"mine": 1}'


def test_evaluate_recognizes_a_directory_without_a_manifest_by_its_contents(run_evaluate):
    run_evaluate(predictions=PREDICTIONS, annotations=NODULE_PAIR)
    shutil.rmtree("out/.keras_nodules")
    for name in ERROR_ANALYSIS_FILES:  # Release 0.2.0 wrote none of them.
        Path("out", name).unlink()
    assert (run_evaluate(predictions=PREDICTIONS, annotations=SINGLE_NODULE)[0], read_metrics()["cpm"]) == (0, 1)


def test_evaluate_never_adopts_a_users_table_beside_a_result_without_a_manifest(run_evaluate):
    run_evaluate(predictions=PREDICTIONS, annotations=NODULE_PAIR)
    shutil.rmtree("out/.keras_nodules")
    Path("out/nodules.csv").write_text("mine")
    status = run_evaluate(predictions=PREDICTIONS, annotations=NODULE_PAIR)[0]
    assert (status, Path("out/nodules.csv").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("scan_id", "files", "is_warned"),
    [
        ("1.3.6.1.4.1.14519.5.2.1.6279.6001.1", {}, True),
        ("1.3.6.1.4.1.14519.5.2.1.6279.6001.1", {"excluded": NODULES_HEADER}, False),
        ("1.2.3", {}, False),
    ],
)
def test_evaluate_warns_of_luna16_series_without_excluded(run_evaluate, scan_id, files, is_warned):
    texts = {"predictions": PREDICTIONS, "annotations": SINGLE_NODULE}
    _, _, err = run_evaluate(**files, **{name: text.replace("\na,", f"\n{scan_id},") for name, text in texts.items()})
    assert ("--excluded" in err) == is_warned


def test_evaluate_counts_false_positives_only_in_whole_scans(run_evaluate):
    predictions = "a,50,0,0,0.7\na,60,0,0,0.3\nb,50,0,0,0.5\nc,0,0,0,0.6\nd,0,0,0,0.9\nd,50,0,0,0.99\n"
    _, out, _ = run_evaluate(
        predictions=PREDICTIONS_HEADER + predictions,
        annotations=NODULES_HEADER + "c,0,0,0,5\nd,0,0,0,5\n",
        seriesuids="seriesuid,whole_scan\na,1\nb,\nc,0\nd,0\n",
    )
    expected = metrics.estimated_cpm([0.6, 0.9], [[0.7, 0.3], [0.5]], resamples=20)
    assert [read_metrics()["froc"][name] for name in ("cpm", "interval")] == [expected["cpm"], expected["interval"]]
    assert ("2 nodules in 2 scans and 2 crops" in out, "estimated" in out) == (True, True)
    assert pd.read_csv("out/false_positives.csv")["score"].tolist() == [0.7, 0.5, 0.3]


def test_evaluate_malignancy_names_the_missing_label_columns(run_evaluate):
    status, _, err = run_evaluate("--task=malignancy", predictions=PREDICTIONS, annotations=SINGLE_NODULE)
    assert (status, "annotations.csv" in err, "column malignant" in err) == (1, True, True)


def test_evaluate_malignancy_lists_errors_of_pathology_labels(run_evaluate):
    _, out, _ = run_evaluate(
        "--task=malignancy",
        predictions=PREDICTIONS_HEADER + "a,0,0,0,0.2\nb,0,0,0,0.9\nc,0,0,0,0.7\n",
        annotations=NODULES_HEADER.strip()
        + ",malignant,diameter_assumed\na,0,0,0,10,1,1\nb,0,0,0,9,1,\nc,0,0,0,9,0,\n",
    )
    assert "suspicion" not in out
    assert pd.read_csv("out/nodules.csv")["rank"].tolist() == [3, 1, 2]
    assert pd.read_csv("out/false_positives.csv")["seriesuid"].tolist() == ["c"]
    sizes = pd.read_csv("out/subgroups.csv").query("column == 'size'")
    assert sizes[["group", "sensitivity"]].to_numpy().tolist() == [["8 to 15 mm", 1], ["unknown", 0]]


def test_evaluate_writes_each_nodule_the_false_positives_and_the_subgroups(run_evaluate):
    annotations = NODULES_HEADER.strip() + ",texture,site,Patient Name\n"
    annotations += "a,0,0,0,5,5,=north,Doe\na,20,0,0,6,1,<b>south,Doe\nb,0,0,0,31,5,,Roe\nunlisted,0,0,0,5,5,,Poe\n"
    predictions = "z,0,0,0,1\na,1,0,0,0.6\na,50,0,0,0.7\na,0,0,0,0.65\nb,0,0,0,0.2\nb,70,0,0,0.4\nb,90,0,0,0.9\n"
    excluded = NODULES_HEADER + "b,90,0,0,5\n"
    run_evaluate(
        predictions=PREDICTIONS_HEADER + predictions, annotations=annotations, excluded=excluded, seriesuids="a\nb\n"
    )
    outcomes = pd.read_csv("out/nodules.csv")[["score", "rank", "detected", "false_positives_per_scan"]]
    np.testing.assert_array_equal(outcomes, [[0.65, 2, 1, 0.5], [np.nan, np.nan, 0, np.nan], [0.2, 3, 0, 1]])
    assert pd.read_csv("out/false_positives.csv")[["coordX", "rank"]].to_numpy().tolist() == [[50, 1], [70, 2]]
    subgroups = pd.read_csv("out/subgroups.csv", index_col=["column", "group"])
    assert subgroups.loc["size", "detected"].to_dict() == {"under 6 mm": 1, "6 to 8 mm": 0, "30 mm and over": 0}
    assert subgroups.loc["type", "nodules"].to_dict() == {"solid": 2, "non-solid": 1}
    assert set(subgroups.loc["site"].index) == {"'=north", "<b>south", "unknown"}
    assert subgroups.loc["all", "all"].tolist()[:-1] == pytest.approx([3, 1, 1 / 3, 0.0615, 0.7923, 9 / 21], abs=1e-4)
    assert "&lt;b&gt;south" in Path("out/errors.html").read_text()
    assert not any("Doe" in Path("out", name).read_text() for name in ERROR_ANALYSIS_FILES)


def test_evaluate_gallery_shows_the_misses_and_false_positives(run_evaluate, study):
    _, _, err = run_evaluate(
        f"--scans={study / 'subset0'}",
        predictions=PREDICTIONS_HEADER + "1.2.0,28,-3,-8,0.9\n1.2.0,-60,-45,0,0.8\n1.2.0,900,0,0,0.7\n",
        annotations=NODULES_HEADER + "1.2.0,-27,2,5,12\n1.2.0,28,-3,-8,8\nabsent,0,0,0,5\n",
    )
    page = bs4.BeautifulSoup(Path("out/errors.html").read_text(), "html.parser")
    assert [bool(figure.img) for figure in page("figure")] == [True, False, True, False]
    miss, air = (np.array(Image.open(io.BytesIO(base64.b64decode(img["src"].split(",")[1])))) for img in page("img"))
    assert miss[24, 24::49].min() > 200 > 100 > air[24, 24::49].max()
    assert "lacks images of the scan 'absent'" in err


def test_evaluate_writes_one_comparison_table_as_csv_and_markdown(run_evaluate):
    nodules = pd.DataFrame({"seriesuid": list("abcdefgh"), "diameter_mm": 8} | dict.fromkeys(tables.POSITION, 0))
    for directory, hit_count in ("base", 4), ("a|b", 8):
        tables.write(nodules[:hit_count].assign(probability=0.9), f"{directory}/candidates.csv")
    run_evaluate("--predictions=base", "--predictions=a|b", annotations=nodules.to_csv(index=False))
    table = pd.read_csv("out/comparison.csv")
    expected = [[0.5, np.nan, 51 / 101, np.nan], [1, 0.5, 1, 50 / 101]]
    np.testing.assert_allclose(
        table[["cpm", "cpm_difference", "average_precision", "average_precision_difference"]], expected
    )
    row = Path("out/comparison.md").read_text().splitlines()[3]
    assert row.startswith(r"| a\|b/candidates.csv") and "1.000 (0.676-1.000)" in row and "+0.500 (" in row
    assert pd.read_csv("out/nodules.csv").groupby("predictions", sort=False)["detected"].sum().tolist() == [4, 8]
    run_evaluate("--predictions=base", "--overwrite", annotations=nodules.to_csv(index=False))
    assert not list(Path("out").glob("comparison.*"))
