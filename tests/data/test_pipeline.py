import dataclasses
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import ct, data, layers, metrics, tasks
from keras_nodules.data import regions, samplers
from keras_nodules.data.augmentation import NO_AUGMENTATION, augment_patch
from keras_nodules.errors import InputError, UsageError


def collect_batches(dataset):
    return [np.concatenate(column) for column in zip(*dataset.as_numpy_iterator(), strict=True)]


def test_dataset_validation_patches_equal_inference_patches(shards):
    (shard,) = data.Shards.open(shards).select([1])
    patches, labels = collect_batches(data.dataset(shards, subsets=[1], batch_size=4))
    assert labels[:, 0].tolist() == [1] * 3 + [0] * 12
    expected = ct.patches(shard.read_scan(), np.concatenate([shard.nodules, shard.candidates])[:, :3])
    central_box = (slice(None), *[slice(8, 40)] * 3)
    assert sorted(map(bytes, patches[central_box].copy())) == sorted(map(bytes, expected[central_box].copy()))


def test_dataset_for_training_is_balanced_seeded_and_resampled_each_epoch(shards):
    dataset = data.dataset(shards, subsets=[0, 2], batch_size=8, training=True)
    patches, labels = collect_batches(dataset)
    assert (len(dataset), patches.shape, labels.shape) == (6, (48, 48, 48, 48, 1), (48, 1))
    assert np.abs(labels.reshape(6, 8).sum(axis=1) - 4).max() <= 1
    assert not np.array_equal(collect_batches(dataset)[0], patches)
    np.testing.assert_array_equal(
        collect_batches(data.dataset(shards, subsets=[0, 2], batch_size=8, training=True))[0], patches
    )


def test_dataset_labels_malignancy_from_ratings(shards):
    patches, labels = collect_batches(data.dataset(shards, task="malignancy"))
    solid_voxel_counts = (patches[:, 17:31, 17:31, 17:31] > -300).sum(axis=(1, 2, 3, 4))
    assert labels[:, 0].tolist() == [1, 1, 1, 0, 0, 0]
    assert solid_voxel_counts[:3].min() > solid_voxel_counts[3:].max()


def test_dataset_detection_targets_locate_nodules_in_96_voxel_crops(shards):
    config = data.Augmentation(shift=16, degrade=0)
    centre_values = []
    for crops, targets in (
        data.dataset(shards, task="detection", size=96, training=True, augmentation=config).take(1).repeat(2)
    ):
        assert crops.shape == targets["valid"].shape == (32, 96, 96, 96, 1)
        nodules = targets["nodules"].numpy()
        sample, row = np.nonzero((nodules[..., 3] > 0) & np.all(np.abs(nodules[..., :3] - 47.5) < 47, -1))
        centres = (sample, *np.round(nodules[sample, row, :3]).astype(int).T)
        centre_values.extend(crops.numpy()[centres][targets["valid"].numpy()[centres]])
    assert len(centre_values) >= 32
    assert min(centre_values) > -200


@pytest.mark.parametrize("cached", [True, False])
def test_stream_regions_yields_every_point_once_per_epoch(shards, cached, monkeypatch):
    monkeypatch.setattr(regions, "_CACHE_BYTES", 2**30 * cached)
    shard_set = data.Shards.open(shards)
    points = shard_set.get_candidate_points(0)
    rows = [
        int(region["row"])
        for region in regions.stream_regions(shard_set, points, radius=4, seed=1).take(2 * len(points))
    ]
    first, second = np.reshape(rows, (2, -1)).tolist()
    assert sorted(first) == sorted(second) == list(range(len(points)))
    assert first != second


@pytest.mark.parametrize("training", [True, False])
def test_dataset_padding_and_hu_step_do_not_predict_the_label(write_shards, training):
    """Positives are 50 mm cubes in steps of 8 HU, and negatives are in a scan of the same HU range in steps of 1."""
    rng = np.random.default_rng(0)
    scans = {
        f"cube{index}": (rng.integers(-100, -60, (50, 50, 50), np.int16) * 8, {"subset": 0}) for index in range(20)
    }
    scans["whole"] = (rng.integers(-804, -484, (120, 120, 120), np.int16), {"subset": 0})
    nodules = [(f"cube{index}", *rng.uniform(21, 28, 3), 6) for index in range(20)]
    directory = write_shards(scans, nodules, [("whole", *rng.uniform(45, 75, 3), 0) for _ in range(100)])
    patches, labels = collect_batches(data.dataset(directory, training=training))
    padding = (patches == ct.AIR).mean(axis=(1, 2, 3, 4))
    quantized_fractions = (patches[:, 20:28, 20:28, 20:28] % 8 == 0).mean(axis=(1, 2, 3, 4))
    assert padding[labels[:, 0] == 1].mean() > 0.02
    assert metrics.compute_auc(labels[:, 0], padding) == pytest.approx(0.5, abs=0.12)
    assert metrics.compute_auc(labels[:, 0], quantized_fractions) == pytest.approx(0.5, abs=0.12)


@tf.function
def augment_in_graph(region, seed):
    return augment_patch(region, seed, size=32, hu_step=1, config=data.Augmentation(shift=4, warp=0.8, noise=0))


@given(seed=st.integers(0, 2**30), offset=st.tuples(*[st.floats(-3, 3)] * 3))
def test_augment_patch_transforms_voxels_and_annotations_consistently(seed, offset):
    centre = np.array([20.3, 24.0, 27.6])
    distance = np.linalg.norm(np.moveaxis(np.indices((44, 50, 56)), 0, -1) - centre - offset, axis=-1)
    row = np.float32([[*offset, 8]])
    voxels = np.int16(ct.AIR + 1000 * np.clip(4.5 - distance, 0, 1))
    region = {"voxels": voxels, "centre": np.float32(centre), "nodules": row, "excluded": row}
    sample = augment_in_graph(region, tf.constant([seed, 0], tf.int64))
    mass = (sample["patch"][..., 0].numpy() - ct.AIR) / 1000
    centroid = (np.indices(mass.shape) * mass).sum(axis=(1, 2, 3)) / mass.sum()
    np.testing.assert_allclose([*centroid, np.cbrt(mass.sum() * 6 / np.pi)], sample["nodules"][0], atol=0.3)


def test_dataset_rejects_a_class_without_points(write_shards):
    directory = write_shards({"a": (np.full((40, 40, 40), -800, np.int16), {})}, [("a", 20, 20, 20, 5)])
    with pytest.raises(InputError, match="annotation column malignant"):
        data.dataset(directory, task="malignancy", training=True)


def test_dataset_trains_a_custom_model_with_compile_and_fit(shards):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((48, 48, 48, 1)),
            layers.HUWindow(),
            keras.layers.Cropping3D(20),
            keras.layers.Conv3D(8, 4, 4, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    training = data.dataset(shards, subsets=[0, 2], batch_size=8, training=True)
    history = model.fit(training, epochs=5, validation_data=data.dataset(shards, subsets=[1]), verbose=0).history
    assert history["loss"][-1] < history["loss"][0]
    assert history["val_auc"][-1] > 0.9


def test_haze_changes_lung_and_preserves_water():
    voxels = np.zeros((50, 50, 50), np.int16)
    voxels[:25] = -900
    region = {"voxels": tf.constant(voxels), "centre": tf.constant([24.5] * 3)}
    config = dataclasses.replace(NO_AUGMENTATION, haze=120)
    patches = [
        augment_patch(region, [index, index], size=48, hu_step=1, config=config)["patch"].numpy() for index in range(12)
    ]
    lung, water = np.array(patches)[:, [0, -1], 0, 0, 0].T
    np.testing.assert_allclose(water, 0, atol=0.01)
    assert -960 < lung.min() < -900 < lung.max() < -780


def test_dataset_uses_the_targets_of_a_registered_task(shards, monkeypatch):
    class Inverted(tasks.Candidates):
        name = "inverted"

        def get_targets(self, batch):
            return 1 - super().get_targets(batch)

    with pytest.raises(UsageError, match=r"task must be one of candidates, .*; received 'inverted'"):
        data.dataset(shards, task="inverted")
    for registry in (tasks.TASKS, samplers.SAMPLERS):
        monkeypatch.setitem(registry, "inverted", None)  # Removes the entry on teardown.
    tasks.register(Inverted)
    _, labels = collect_batches(data.dataset(shards, task="inverted", subsets=[1]))
    assert labels[:, 0].tolist() == [0] * 3 + [1] * 12


@pytest.mark.slow
def test_prepare_and_dataset_work_without_the_packages_above_data(study, tmp_path):
    program = """
import sys
from keras_nodules import data
scans, annotations, output, *task_names = sys.argv[1:]
assert data.prepare([scans], output, annotations=[annotations]) == []
print(*[next(iter(data.dataset(output, task=name, batch_size=2)))[0].shape[0] for name in task_names])
print(*[name for name in ("tasks", "cad", "report", "cohort") if f"keras_nodules.{name}" in sys.modules])
"""
    task_names = ["candidates", "detection", "levels", "malignancy", "measurement"]
    arguments = [study / "subset0", study / "annotations.csv", tmp_path, *task_names]
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    assert output.splitlines() == ["2 2 2 2 2", ""]
