import collections
import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf

from keras_nodules import ct, data, tasks, zoo
from keras_nodules.data import augmentation
from keras_nodules.training import (
    ConfidentLearning,
    DensityFilter,
    Fit,
    Options,
    Propose,
    Rescore,
    config,
    negative_mining,
    sampling,
)

CORE = (slice(None), *[slice(20, 28)] * 3)


@pytest.fixture
def pools(shards):
    opened_shards = data.Shards.open(shards).select([0, 2], training=True)
    positives, negatives = tasks.Candidates().build_pools(opened_shards, training=True)
    return opened_shards, positives, {"listed": negatives.points, "hard": negatives.points[:0]}


def build_recipe(name, recipe, **flags):
    return config.apply_overrides(zoo.get_architecture(name).recipes[recipe], Options(**flags))


def test_iterative_balanced_training_samples_each_negative_in_one_round(pools):
    opened_shards, positives, negative_pools = pools
    rounds_by_patch = collections.defaultdict(set)
    stages = build_recipe("mp_acnn2", "paper", batch_size=4).stages
    assert [(stage.part, stage.epochs) for stage in stages] == [((part, 12), 3) for part in range(12)]
    for round_index, stage in enumerate(stages):
        unaugmented_stage = dataclasses.replace(stage, augmentation=augmentation.NO_AUGMENTATION, size=4)
        dataset = sampling.build_stage_dataset(
            unaugmented_stage, opened_shards, tasks.Candidates(), positives, negative_pools, seed=round_index
        )
        patches, labels = map(
            np.concatenate,
            zip(*dataset.take(sampling.count_steps(stage, positives.points, negative_pools)), strict=True),
        )
        assert labels.sum() == pytest.approx(len(labels) / 2, abs=1)
        for patch in patches[labels[:, 0] == 0]:
            rounds_by_patch[patch.tobytes()].add(round_index)
    assert [len(rounds) for rounds in rounds_by_patch.values()] == [1] * len(negative_pools["listed"])


def test_balanced_mixup_mixes_patch_and_label_with_a_beta_weight():
    ones = tf.data.Dataset.from_tensors((tf.ones([4000, 2, 2, 2, 1]), tf.ones([4000, 1])))
    patches, labels = next(iter(sampling.apply_balanced_mixup(ones, ones.map(lambda x, y: (0 * x, 0 * y)), 0.1, 0)))
    np.testing.assert_array_equal(patches[:, 1, 0, 1], labels)
    assert np.mean(labels) == pytest.approx(0.1 / 1.1, abs=0.01)


def test_density_filter_drops_a_negative_with_one_dense_cell():
    patches = np.full((4, 48, 48, 48, 1), -800.0)
    patches[0, 24, 8:16, :8] = patches[2, 24, 8:16, :8] = 0
    patches[3, 24, 16:24, :8] = -700
    cells = negative_mining.compute_cell_densities(patches)
    assert negative_mining.find_dense_negatives(cells[:2], cells[2:]).tolist() == [False, True]


def test_confident_learning_drops_only_confident_errors():
    dropped = negative_mining.find_mislabelled_negatives(np.array([0.9, 0.7, 0.8]), np.array([0.1, 0.6, 0.85, 0.02]))
    assert dropped.tolist() == [False, False, True, False]


@pytest.mark.parametrize("stage", [DensityFilter(), ConfidentLearning()])
def test_filter_stage_drops_solid_negatives_and_keeps_lung(pools, stage, monkeypatch):
    opened_shards, positives, negative_pools = pools
    solid = lambda patches: 0.1 + 0.8 * (np.mean(patches[CORE], (1, 2, 3, 4)) > -400)  # noqa: E731
    monkeypatch.setattr(negative_mining.views, "build_keras_predictor", lambda *_: solid)
    # A negative no denser than a positive is lung_points. The heart is denser, and solid like a nodule.
    lung_points = positives.points[:1] + np.array([0, 0, 0, 16 * isinstance(stage, ConfidentLearning)])
    listed = np.concatenate([lung_points, [[0, 0, 0, 0]]])
    after = negative_mining.apply_stage(
        stage, None, None, opened_shards, positives.points, negative_pools | {"listed": listed}
    )
    assert after["listed"].tolist() == lung_points.tolist()


def test_count_steps_uses_the_positives_for_a_detector_epoch():
    nodules, negatives = np.zeros((1067, 4)), {"listed": np.zeros((680_000, 4))}
    for name, steps in {"cmixnet_detector": 150 * 2 * 1067 / 8, "mrpn": 300 * 2 * 1067 / 32}.items():
        stages = zoo.get_architecture(name).recipes["paper"].stages
        assert sum(sampling.count_steps(stage, nodules, negatives) for stage in stages) == pytest.approx(steps, abs=10)


@pytest.mark.parametrize("name", zoo.names())
def test_recipe_serialization_round_trips_and_overrides_are_idempotent(name):
    flags = Options(learning_rate=0.007, rounds=2, confident_learning=True, hard_negatives=True, detector="mine")
    for recipe in zoo.get_architecture(name).recipes.values():
        assert (
            config.deserialize_recipe(json.loads(json.dumps(config.serialize_recipe(recipe))), recipe.model_args)
            == recipe
        )
        serialized = config.serialize_recipe(config.apply_overrides(recipe, flags))
        assert (
            config.serialize_recipe(config.apply_overrides(config.deserialize_recipe(serialized, {}), flags))
            == serialized
        )


def test_rescore_keeps_the_highest_scoring_negatives(pools, monkeypatch):
    opened_shards, positives, negative_pools = pools
    monkeypatch.setattr(
        negative_mining.views, "build_keras_predictor", lambda *_: lambda patches: np.mean(patches[CORE], (1, 2, 3, 4))
    )
    hard = negative_mining.apply_stage(
        Rescore(share=0.25), None, None, opened_shards, positives.points, negative_pools
    )["hard"]

    def compute_densities(points):
        return sorted(ct.patches(opened_shards.scans[int(n)].read_scan(), xyz)[CORE].mean() for n, *xyz in points)

    assert compute_densities(hard) == compute_densities(negative_pools["listed"])[-6:]


def test_overrides_apply_to_short_and_paper_recipes():
    paper = build_recipe("cacnnid", "paper", density_filter=False, mixup=0, learning_rate=0.01, hard_negatives=True)
    stage_classes = [type(stage) for stage in paper.stages]
    assert stage_classes == [Fit, ConfidentLearning, Fit, Fit, Rescore, Fit, Fit, Fit]
    assert (paper.stages[-1].mixup, paper.stages[-1].learning_rate) == (0, (pytest.approx(0.01), 0))
    assert "hard" in paper.stages[-1].negatives

    short = build_recipe("mp_acnn3", "short", rounds=2, detector="/data/runs/mine")
    assert [type(stage) for stage in short.stages] == [Propose, Fit, Fit]
    assert config.serialize_recipe(short)["stages"][0]["detector"] == "mine"

    single = build_recipe("baseline_cnn", "paper", density_filter=True, confident_learning=True)
    assert [type(stage) for stage in single.stages] == [DensityFilter, Fit, ConfidentLearning, Fit]


def test_mosaic_aligns_nodules_with_voxels_and_masks_all_but_the_cores(pools):
    opened_shards, positives, negative_pools = pools
    fit = Fit(learning_rate=(0, 0), size=40, mosaic=True, batch_size=1)
    patches, targets = next(
        sampling.build_stage_dataset(
            fit, opened_shards, tasks.Detection(), positives, negative_pools, seed=0
        ).as_numpy_iterator()
    )
    assert (patches.shape, targets["valid"].sum()) == ((1, 80, 80, 80, 1), 8 * 16**3)
    nodules = targets["nodules"][0][targets["nodules"][0, :, 3] > 0]
    centres = tuple(np.minimum(nodules[:, :3].round(), 79).astype(int).T)
    assert patches[0][centres].min() > -300
    assert targets["valid"][0][centres].sum() >= 4


def test_workers_sample_disjoint_partitions_of_the_points(pools):
    opened_shards, positives, negative_pools = pools
    fit = Fit(learning_rate=(0, 0), size=4, batch_size=48, augmentation=augmentation.NO_AUGMENTATION)

    def sample_patches(worker):
        dataset = sampling.build_stage_dataset(
            fit, opened_shards, tasks.Candidates(), positives, negative_pools, seed=0, worker=(worker, 2)
        )
        return {patch.tobytes() for patch in next(dataset.as_numpy_iterator())[0]}

    assert not sample_patches(0) & sample_patches(1)
    assert len(sample_patches(0) | sample_patches(1)) == len(positives.points) + len(negative_pools["listed"])
