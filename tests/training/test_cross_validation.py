import functools
import hashlib
import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import cad, tables, tasks, zoo
from keras_nodules.data import prepare
from keras_nodules.training import cross_validation, validation
from keras_nodules.zoo import model_directory

BASELINE_FLAGS = ["--model=baseline_cnn", "--recipe=paper"]


def write_run(directory, model, seen=(), weights=""):
    task, sha256 = zoo.get_architecture(model).task, hashlib.sha256(f"{directory}{weights}".encode()).hexdigest()
    seen = list(map(zoo.hash_series_uid, seen))
    model_directory.write_card(
        zoo.Card(architecture=model, task=task, tasks=[task], sha256=sha256, seen=seen), directory
    )


@pytest.fixture
def run_crossvalidate(tmp_path, run_command):
    (flags := tmp_path / "quick.flags").write_text("--steps=1\n--batch_size=2\n")
    return functools.partial(run_command, "crossvalidate", f"--output={tmp_path}", f"--flagfile={flags}")


@pytest.fixture
def mock_calls(monkeypatch, tmp_path):
    """Mocks training and inference, and records their calls. A run is only a card, and scores a patch's centre."""
    log = {"trained": {}, "run": [], "killed_at": None}

    @functools.wraps(cross_validation.train)
    def train(model, data, output, options):
        (output / "checkpoint").mkdir(parents=True, exist_ok=True)
        name = output.relative_to(tmp_path).as_posix()
        if name == log["killed_at"]:
            raise KeyboardInterrupt
        log["trained"][name] = options.get_non_default_values()
        write_run(output, model, weights=options)

    def predict_patches(patch):
        solid = (patch[:, 22:26, 22:26, 22:26].mean(axis=(1, 2, 3)) > -500).astype(float)
        return {"probability": solid, "malignancy": np.full_like(solid, 0.25)}

    monkeypatch.setattr(cross_validation, "train", train)
    monkeypatch.setattr(cad, "view", lambda run: log["run"].append(run.parent.name) or cad.PatchModel(predict_patches))
    monkeypatch.setattr(cross_validation.evaluation.plots, "plot_froc", lambda *_, **__: None)
    monkeypatch.setattr(cross_validation.evaluation.plots, "plot_roc", lambda *_, **__: None)
    return log


def test_crossvalidate_resumes_and_names_partial_results_by_fold(run_crossvalidate, shards, mock_calls, tmp_path):
    arguments = [*BASELINE_FLAGS, f"--data={shards}"]
    mock_calls["killed_at"] = "fold1/baseline_cnn"
    assert (run_crossvalidate(*arguments)[0], run_crossvalidate(*arguments, "--folds=0")[0]) == (130, 0)
    assert [path.parent.name for path in tmp_path.glob("*/metrics.json")] == ["baseline_cnn-folds-0"]

    mock_calls.update(trained={}, killed_at=None)
    assert run_crossvalidate(*arguments, "--strategy=one_device")[0] == 0
    assert {name: options["subsets"] for name, options in mock_calls["trained"].items()} == {
        "fold1/baseline_cnn": [0, 2],
        "fold2/baseline_cnn": [0, 1],
    }
    assert mock_calls["run"] == ["fold0", "fold1", "fold2"]
    # Each scan's candidates hit one of its two nodules.
    pooled = pd.read_csv(tmp_path / "baseline_cnn" / "folds.csv", index_col="fold").loc["pooled"]
    assert pooled[["scans", "nodules", "cpm", "sensitivity"]].tolist() == [3, 6, 0.5, 1]


@pytest.mark.parametrize("flag", ["--steps=2", "--patience=3", "--seed=1", '--model_args={"width": 2}', "--mixup=0"])
def test_crossvalidate_rejects_a_run_with_other_settings(flag, run_crossvalidate, shards, mock_calls):
    arguments = [*BASELINE_FLAGS, f"--data={shards}", "--folds=0"]
    assert run_crossvalidate(*arguments)[0] == 0
    status, _, stderr = run_crossvalidate(*arguments, flag)
    assert (status, "has a different" in stderr, flag[2:].split("=")[0] in stderr) == (2, True, True)


def test_crossvalidate_rejects_other_data_and_untracked_runs_and_retests_new_weights(
    run_crossvalidate, shards, mock_calls, tmp_path
):
    data, run = shutil.copytree(shards, tmp_path / "shards"), tmp_path / "fold0" / "baseline_cnn"
    arguments = [*BASELINE_FLAGS, f"--data={data}", "--folds=0"]
    write_run(run, "baseline_cnn")
    assert run_crossvalidate(*arguments)[0] == 2
    for seed in (0, 1):
        shutil.rmtree(run)
        assert run_crossvalidate(*arguments, f"--seed={seed}")[0] == 0
    assert len(mock_calls["run"]) == 2
    (data / cross_validation.Shards.open(data).select([2]).scans[0].path.name).unlink()
    status, _, stderr = run_crossvalidate(*arguments, "--seed=1")
    assert (status, "data" in stderr.splitlines()[-1].split("has a different")[1]) == (2, True)


def test_fusion_reuses_the_member_runs_of_its_fold(run_crossvalidate, shards, mock_calls, tmp_path):
    arguments = [f"--data={shards}", "--folds=1", '--model_args={"attention": false}']
    assert run_crossvalidate("--model=mp_afnet", *arguments)[0] == 0
    trained, fold = dict(mock_calls["trained"]), tmp_path / "fold1"
    members = zoo.get_architecture("mp_afnet").members
    assert list(trained) == [f"fold1/{name}" for name in ("nodule_net", *members, "mp_afnet")]
    assert trained["fold1/mp_afnet"]["members"] == [fold / name for name in members]
    assert "model_args" not in trained["fold1/nodule_net"]
    for name in members:
        options = trained[f"fold1/{name}"]
        assert (options["model_args"], options["detector"]) == ({"attention": False}, str(fold / "nodule_net"))

    mock_calls["trained"].clear()
    assert (run_crossvalidate("--model=mp_acnn2", *arguments)[0], mock_calls["trained"]) == (0, {})
    write_run(fold / "nodule_net", "nodule_net", weights="trained again")
    status, _, stderr = run_crossvalidate("--model=mp_acnn2", *arguments)
    assert (status, "has a different detector" in stderr) == (2, True)


def test_crossvalidate_tests_a_secondary_task_on_its_own_output(run_crossvalidate, shards, mock_calls, tmp_path):
    assert run_crossvalidate("--model=3ddcnn", "--task=malignancy", "--detector=none", f"--data={shards}")[0] == 0
    assert pd.read_csv(tmp_path / "3ddcnn-malignancy" / "predictions.csv")["probability"].tolist() == [0.25] * 6


def test_crossvalidate_excludes_test_patients_from_validation_and_pretrained_weights(
    run_crossvalidate, study, mock_calls, tmp_path, run_command
):
    rows = [
        (f"1.2.{index}", study / f"subset{index}" / f"1.2.{index}.mhd", patient) for index, patient in enumerate("AAB")
    ]
    tables.write(pd.DataFrame(rows, columns=["seriesuid", "path", "patient"]), tmp_path / "scans.csv")
    flags = [f"--{name}={study / name}.csv" for name in ("annotations", "candidates")]
    assert run_command("prepare", tmp_path / "scans.csv", *flags, f"--output={tmp_path / 'shards'}")[0] == 0
    arguments = [*BASELINE_FLAGS, f"--data={tmp_path / 'shards'}"]
    assert run_crossvalidate(*arguments, "--patience=2", "--folds=0")[0] == 0
    assert mock_calls["trained"]["fold0/baseline_cnn"]["validation_subsets"] == [2]

    for flag, model in [("init", "baseline_cnn"), ("detector", "nodule_net")]:
        write_run(tmp_path / model, model, seen=["1.2.0"])
        status, _, stderr = run_crossvalidate(*arguments, f"--{flag}={tmp_path / model}", "--folds=1")
        assert (status, "trained on 1 scans of the test folds' patients" in stderr) == (2, True)
    assert run_crossvalidate(*arguments, f"--init={tmp_path / 'baseline_cnn'}", "--folds=2")[0] == 0


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--model=nodule_meter",
        "--model=cmixnet --cascade=nodule_net",
        "--model=cacnnid --task=malignancy",
        "--model=cacnnid --folds=7",
        "--model=cacnnid --subsets=0",
        "--model=cacnnid --detector=cmixnet",
        "--model=cacnnid --strategy=multi_worker",
        "--model=mp_afnet --init=mp_acnn2",
    ],
)
def test_crossvalidate_rejects_invalid_flags_before_training(flags, run_crossvalidate, shards, mock_calls):
    status, _, stderr = run_crossvalidate(f"--data={shards}", *flags.split())
    assert (status, stderr.count("\n"), mock_calls["trained"]) == (2, 1, {})


@pytest.mark.slow
def test_crossvalidate_trains_and_tests_a_cascade_within_its_fold(run_crossvalidate, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_nodules.cad.cascade.RESCORE_THRESHOLD", 0)  # One step leaves every score low.
    arguments = [f"--data={shards}", "--folds=2"]
    assert (
        run_crossvalidate("--model=baseline_cnn", "--cascade=nodule_net", '--model_args={"width": 0.125}', *arguments)[
            0
        ]
        == 0
    )
    status, _, log = run_crossvalidate("--model=nodule_net", *arguments)
    assert (status, "training" in log) == (0, False)
    cascade_predictions, detector_predictions = (
        pd.read_csv(tmp_path / f"{name}-folds-2" / "predictions.csv").sort_values(tables.POSITION)
        for name in ("nodule_net+baseline_cnn", "nodule_net")
    )
    assert set(cascade_predictions["seriesuid"]) == {"1.2.2"}
    np.testing.assert_allclose(cascade_predictions[tables.POSITION], detector_predictions[tables.POSITION])
    assert not np.allclose(cascade_predictions["probability"], detector_predictions["probability"])
    assert not any(
        zoo.has_seen(zoo.card(tmp_path / "fold2" / name), "1.2.2") for name in ("nodule_net", "baseline_cnn")
    )


@pytest.mark.slow
def test_crossvalidate_trains_a_boosted_model_and_its_members_within_the_fold(run_crossvalidate, shards, tmp_path):
    assert (
        run_crossvalidate("--model=cmixnet_gbm", f"--data={shards}", "--folds=0", '--model_args={"width": 0.125}')[0]
        == 0
    )
    card = zoo.card(tmp_path / "fold0" / "cmixnet_gbm")
    assert card.members["nodule_meter"] == zoo.card(tmp_path / "fold0" / "nodule_meter").sha256
    assert card.seen == sorted(map(zoo.hash_series_uid, ["1.2.1", "1.2.2"]))
    counts = json.loads((tmp_path / "cmixnet_gbm-folds-0" / "metrics.json").read_text())["classification"]["counts"]
    assert (counts["positives"], counts["negatives"]) == (1, 1)


def test_crossvalidate_rejects_a_finished_fold_of_an_edited_builder(run_crossvalidate, shards, mock_calls, monkeypatch):
    def register_builder(units):
        def build():
            patch = keras.Input((48, 48, 48, 1))
            x = keras.layers.Dense(units)(keras.layers.GlobalAveragePooling3D()(patch))
            return keras.Model(patch, keras.layers.Dense(1, "sigmoid")(x))

        monkeypatch.setitem(zoo.get_architectures(), "edited", zoo.Architecture("edited", build, "candidates"))

    arguments = ["--model=edited", "--detector=none", f"--data={shards}", "--folds=0"]
    for units, status in [(2, 0), (2, 0), (3, 2)]:
        register_builder(units)
        result = run_crossvalidate(*arguments)
        assert result[0] == status
    assert "has a different architecture" in result[2]


@pytest.fixture(scope="module")
def mixed_shards(shards, study, tmp_path_factory):
    """The three whole scans, and a crop around each nodule of the first two."""
    directory = tmp_path_factory.mktemp("mixed")
    crops = tables.read_annotations(study / "annotations.csv")[:4]
    crops = crops.assign(source_seriesuid=crops["seriesuid"], seriesuid=[f"crop{index}" for index in range(4)])
    crops = crops.assign(path=crops["seriesuid"] + ".mha", subset=[0, 0, 1, 1], patient=crops["source_seriesuid"])
    for crop in crops.itertuples():
        image = sitk.ReadImage(study / f"subset{crop.subset}" / f"{crop.source_seriesuid}.mhd")
        corner = np.subtract(image.TransformPhysicalPointToIndex((crop.coordX, crop.coordY, crop.coordZ)), 25)
        sitk.WriteImage(sitk.RegionOfInterest(image, [50] * 3, corner.tolist()), directory / crop.path)
    tables.write(crops, table := directory / "crops.csv")
    assert not prepare([table], shutil.copytree(shards, directory / "shards"), annotations=[table])
    return directory / "shards"


def test_crossvalidate_counts_no_crop_as_a_scan_and_each_nodule_once(
    run_crossvalidate, mixed_shards, mock_calls, tmp_path, run_command
):
    status, stdout, _ = run_crossvalidate(*BASELINE_FLAGS, f"--data={mixed_shards}")
    assert (status, "6 nodules in 3 scans and 4 crops: 5 hit" in stdout) == (0, True)
    pooled = tmp_path / "baseline_cnn"
    row = pd.read_csv(pooled / "folds.csv", index_col="fold").loc["pooled"]
    assert row[["scans", "crops", "nodules"]].tolist() == [3, 4, 6]
    assert "malignancy" in set(pd.read_csv(pooled / "subgroups.csv")["column"])
    assert "data:image/png" in (pooled / "errors.html").read_text()
    assert run_command("evaluate", *[f"--predictions={pooled}"] * 2, f"--output={tmp_path / 'again'}")[0] == 0
    comparison = pd.read_csv(tmp_path / "again" / "comparison.csv").iloc[1]
    assert comparison[["cpm", "auc", "cpm_difference"]].tolist() == pytest.approx([row["cpm"], row["auc"], 0])


def test_crossvalidate_gives_the_estimated_cpm_of_train(run_crossvalidate, mixed_shards, mock_calls, monkeypatch):
    all_shards = cross_validation.Shards.open(mixed_shards)
    nodules = np.unique(np.concatenate([shard.nodules for shard in all_shards]), axis=0)

    def detect(scan, lungs):
        rng = np.random.default_rng(scan.voxels.shape)
        spheres = np.concatenate([nodules[scan.contains(nodules[:, :3])], rng.uniform(40, 45, (9, 4))])
        return np.c_[spheres, rng.random(len(spheres))]

    predictor = tasks.EvaluationPredictor(detect=detect, stride=4)
    monkeypatch.setattr(validation, "build_evaluation_predictor", lambda *_: predictor)
    _, stdout, _ = run_crossvalidate("--model=nodule_net", f"--data={mixed_shards}", "--folds=0")
    expected = tasks.Detection().compute_metrics(predictor, all_shards.select([0]))["cpm"]
    assert 0 < expected < 1 and stdout.splitlines()[-1].split()[:2] == ["CPM", f"{expected:.3f}"]
