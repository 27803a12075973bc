"""`ratings`, and the commands of docs/luna16.md on a miniature LUNA16."""

import contextlib
import dataclasses
import json
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import cli, tables, zoo
from keras_nodules.zoo import model_directory

PAGE = (Path(__file__).resolve().parents[1] / "docs" / "luna16.md").read_text().replace("\\\n", "")
RATINGS, PREPARE, *EXPERIMENTS = map(shlex.split, re.findall(r"^    keras-nodules (.*)", PAGE, re.MULTILINE))
RATING_COLUMNS = ["readers", "malignancy", "texture", "calcification"]


def write_pylidc(path, scans):
    """Writes a pylidc database. `scans` maps a series UID to its patient, image and (centre_mm, rating) pairs."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript("""
            CREATE TABLE scans (id INTEGER PRIMARY KEY, series_instance_uid, patient_id, pixel_spacing);
            CREATE TABLE annotations (id INTEGER PRIMARY KEY, scan_id, malignancy, texture, calcification,
                spiculation, lobulation);
            CREATE TABLE contours (annotation_id, inclusion, image_z_position, coords);
        """)
        for uid, (patient, image, annotations) in scans.items():
            scan = database.execute("INSERT INTO scans VALUES (NULL, ?, ?, ?)", (uid, patient, image.GetSpacing()[0]))
            for centre, rating in annotations:
                annotation = database.execute(
                    "INSERT INTO annotations VALUES (NULL, ?, ?, 5, 6, 2, 1)", (scan.lastrowid, rating)
                )
                x, y, _ = image.TransformPhysicalPointToIndex(list(map(float, centre)))
                contour = f"{x - 2},{y}\n{x},{y - 2}\n{x + 2},{y}\n{x},{y + 2}"
                rows = [(annotation.lastrowid, 1, centre[2] + step, contour) for step in (-1.0, 1.0)]
                database.executemany("INSERT INTO contours VALUES (?, ?, ?, ?)", rows)


@pytest.fixture
def write_scan(tmp_path, monkeypatch):
    """Writes a scan with two annotated nodules, and returns its image and the arguments of `ratings`."""
    monkeypatch.chdir(tmp_path)

    def write(sign=1):
        image = sitk.Image(80, 80, 20, sitk.sitkInt16)
        image.SetSpacing((0.7, 0.7, 2.5))
        image.SetOrigin((-20 * sign, -30 * sign, -100))
        image.SetDirection(np.diag([sign, sign, 1.0]).ravel())
        sitk.WriteImage(image, "1.2.mhd")
        first = [((10, -15, -80), rating) for rating in (5, 4, 4, 4)] + [((13, -15, -80), 1)]
        second = [((-12, 5, -80), 1), ((-12, 5, -80), 2), ((-12, 5, -77.5), 2)]
        write_pylidc("pylidc.sqlite", {"1.2": ("P", image, [*first, *second, ((-15, 10, -60), 5)])})
        Path("in.csv").write_text("seriesuid,coordX,coordY,coordZ,diameter_mm\n1.2,10,-15,-80,9\n1.2,-12,5,-80,4\n")
        return image, ["ratings", ".", "--annotations=in.csv", "--pylidc=pylidc.sqlite", "--output=out.csv"]

    return write


@pytest.mark.parametrize("sign", [1, -1])
def test_ratings_averages_the_four_nearest_annotations(sign, write_scan, run_command):
    assert run_command(*write_scan(sign)[1])[0] == 0
    assert pd.read_csv("out.csv")[RATING_COLUMNS].to_numpy().tolist() == [[4, 4.25, 5, 6], [3, 1.667, 5, 6]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda image: image[::2, ::2], "pixels of 0.7 mm"),
        (lambda image: image[20:, 20:], "in.csv, line 2: no reader's outline"),
        (lambda image: image[::-1, ::-1], "in.csv, line 3: no reader's outline"),
    ],
)
def test_ratings_rejects_a_resampled_cropped_or_flipped_scan(change, cause, write_scan, run_command):
    image, arguments = write_scan()
    sitk.WriteImage(change(image), "1.2.mhd")
    status, _, stderr = run_command(*arguments)
    assert (status, cause in stderr) == (1, True)
    assert tables.read_annotations("out.csv")["malignancy"].isna().all()


def test_ratings_reports_an_unknown_scan_and_an_invalid_database(write_scan, run_command):
    image, arguments = write_scan()
    sitk.WriteImage(image, "mine.mhd")
    status, _, stderr = run_command(*arguments)
    assert (status, "mine is not a series" in stderr, pd.read_csv("out.csv")["malignancy"].count()) == (1, True, 2)
    for database in ("in.csv", "gone.sqlite"):
        status, _, stderr = run_command(*(argument.replace("pylidc.sqlite", database) for argument in arguments))
        assert (status, stderr.count("\n"), database in stderr) == (1, 1, True)
    assert not Path("gone.sqlite").exists()


@pytest.mark.slow
def test_ratings_does_not_import_tensorflow(write_scan):
    _, arguments = write_scan()
    program = f"import sys; from keras_nodules import cli; print(cli.main({arguments}), 'tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "0 False\n"


@pytest.fixture(scope="module")
def luna16(study, tmp_path_factory):
    """The directory after the first two commands of docs/luna16.md. Subsets 0 and 2 share a patient."""
    directory, nodules = tmp_path_factory.mktemp("luna16"), pd.read_csv(study / "annotations.csv")
    scans = {}
    for index, (uid, scan_nodules) in enumerate(nodules.groupby("seriesuid")):
        image = sitk.ReadImage(shutil.copytree(study / f"subset{index}", directory / f"subset{index}") / f"{uid}.mhd")
        ratings = zip(scan_nodules[tables.POSITION].to_numpy(), scan_nodules["malignancy"], strict=True)
        annotations = [
            (centre, int(round_rating(mean))) for centre, mean in ratings for round_rating in (np.floor, np.ceil)
        ]
        scans[uid] = (f"patient {index % 2}", image, annotations)
    write_pylidc(directory / "pylidc.sqlite", scans)
    tables.write(nodules.drop(columns="malignancy"), directory / "annotations.csv")
    shutil.copy(study / "candidates.csv", directory / "candidates_V2.csv")
    excluded = nodules[:1].assign(coordX=0, diameter_mm=-1)
    tables.write(excluded, directory / "evaluationScript" / "annotations" / "annotations_excluded.csv")
    with contextlib.chdir(directory):
        subsets = sorted(map(str, Path().glob(RATINGS[1])))
        assert (cli.main([RATINGS[0], *subsets, *RATINGS[2:]]), cli.main(PREPARE)) == (0, 0)
    return directory


@pytest.mark.slow
def test_documented_commands_produce_a_pooled_froc(luna16, study, monkeypatch, run_command):
    monkeypatch.chdir(luna16)
    (arguments,) = [arguments for arguments in EXPERIMENTS if "--model=baseline_cnn" in arguments]
    status, stdout, _ = run_command(*arguments, "--steps=2", "--batch_size=4", '--model_args={"width": 0.125}')
    assert (status, "CPM" in stdout) == (0, True)
    cards = [zoo.card(f"paper/fold{index}/baseline_cnn") for index in range(3)]
    seen = [[index for index in range(3) if zoo.has_seen(card, f"1.2.{index}")] for card in cards]
    assert seen == [[1], [0, 2], [1]]
    pooled = Path("paper/baseline_cnn")
    predictions, candidates = pd.read_csv(pooled / "predictions.csv"), pd.read_csv(study / "candidates.csv")
    pd.testing.assert_frame_equal(predictions.drop(columns="probability"), candidates)
    assert sorted(pd.read_csv(pooled / "annotations.csv")["malignancy"]) == [2] * 3 + [4.5] * 3

    flags = [f"--predictions={pooled}/predictions.csv", "--annotations=annotations.csv", "--seriesuids=scans.csv"]
    assert run_command("evaluate", *flags, "--output=again")[0] == 0
    table = pd.read_csv(pooled / "folds.csv", index_col="fold")
    assert list(table.index) == ["0", "1", "2", "mean", "pooled"]
    assert table.loc["pooled", "cpm"] == pytest.approx(json.loads(Path("again/metrics.json").read_text())["cpm"])


@pytest.fixture(scope="module")
def experiment_directory(shards, tmp_path_factory):
    """The working directory of all experiments, which reuse each other's runs as they do for a user."""
    directory = tmp_path_factory.mktemp("experiments")
    (directory / "shards").symlink_to(shards)
    return directory


class FirstStepReachedError(Exception):
    """Ends a run after its network, optimizer and sample pools are built."""


@pytest.mark.slow
@pytest.mark.parametrize("arguments", EXPERIMENTS, ids=" ".join)
def test_each_experiment_on_the_page_starts_to_train(arguments, experiment_directory, monkeypatch, run_command):
    """Runs the real `train` for each network of the first fold, up to its first gradient step."""
    from keras_nodules.training import cross_validation, run, trainer

    def write_untrained_card(self):
        assert sum(map(self._count_steps, self._recipe.stages)) > 0
        model_directory.write_card(dataclasses.replace(self._card, sha256="0" * 64), self._checkpoints.output)
        raise FirstStepReachedError

    def train_until_first_step(model, data, output, options):
        if zoo.get_architecture(model).recipes[options.recipe].stages:  # A fusion has no gradient steps of its own.
            with pytest.raises(FirstStepReachedError):
                run.train(model, data, output, options)

    monkeypatch.setattr(trainer.Trainer, "run_stages", write_untrained_card)
    monkeypatch.setattr(cross_validation, "train", train_until_first_step)
    monkeypatch.setattr(cross_validation._Fold, "predict_test_scans", mock.Mock(side_effect=KeyboardInterrupt))
    monkeypatch.chdir(experiment_directory)
    status, _, stderr = run_command(*arguments)
    assert status == cli.EXIT_INTERRUPTED, stderr

    flags = dict(argument.removeprefix("--").split("=", 1) for argument in arguments[1:])
    cards = [zoo.card(path.parent) for path in Path(flags["output"], "fold0").rglob(zoo.CARD_FILENAME)]
    cards_by_name = {card.architecture: card for card in cards}
    for name in zoo.get_architecture(flags["model"]).members or [flags["model"]]:
        assert json.loads(flags.get("model_args", "{}")).items() <= cards_by_name[name].model_args.items()
        assert 0 not in cards_by_name[name].training_data["subsets"]
