import dataclasses

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import tensorflow as tf

from keras_nodules import ct, data
from keras_nodules.data import pipeline
from keras_nodules.data.augmentation import NO_AUGMENTATION, augment_patch
from keras_nodules.data.copy_paste import SourcePatches

LUNG_HU = -850


def augment_patches(voxels, count=12, **options):
    region = {"voxels": tf.constant(voxels, tf.int16), "centre": tf.constant([24.5] * 3)}
    config = dataclasses.replace(NO_AUGMENTATION, **options)
    samples = [augment_patch(region, [seed, seed], size=48, hu_step=1, config=config) for seed in range(count)]
    return np.array([sample["patch"] for sample in samples])[..., 0]


def simulate_acquisitions(voxels, **options):
    return augment_patches(voxels, degrade=1, noise=0, **options)


def build_tissue_boundary():
    """Returns lung at low x and soft tissue at high x."""
    voxels = np.full((50, 50, 50), 40)
    voxels[..., :25] = -900
    return voxels


def build_sphere(diameter, hu=20):
    distance = np.linalg.norm(np.indices((50, 50, 50)) - 25, axis=0)
    return np.where(distance <= diameter / 2, hu, LUNG_HU).astype(np.int16)


def test_contrast_increases_tissue_hu_and_preserves_lung():
    lung, tissue = simulate_acquisitions(build_tissue_boundary(), contrast=250)[:, 20, 20, [0, -1]].T
    np.testing.assert_allclose(lung, -900, atol=0.01)
    assert 40 <= tissue.min() < 140 < tissue.max() <= 290


def test_sharpen_overshoots_at_edges_and_preserves_the_mean():
    rows = simulate_acquisitions(build_tissue_boundary(), sharpen=0.3)[:, 20, 20]
    np.testing.assert_allclose(rows.mean(axis=1), -430, atol=0.01)
    assert 40 + 0.15 * 940 < rows.max() <= 40 + 0.3 * 940
    np.testing.assert_allclose(rows[:, [22, 25]], [[-900, 40]] * len(rows), atol=0.01)


def test_low_dose_noise_is_white_in_plane_and_correlated_along_z():
    noise = simulate_acquisitions(np.zeros((50, 50, 50)), low_dose=150, slice_mm=4)
    assert 70 < noise.std(axis=(1, 2, 3)).max() <= 150
    assert abs(noise.mean()) < 1
    along_z, along_x = (np.mean(noise * np.roll(noise, 1, axis)) / noise.var() for axis in (1, 3))
    assert along_z > 0.4
    assert abs(along_x) < 0.02


def test_cut_truncates_along_z_and_preserves_the_centre():
    is_inside = augment_patches(np.zeros((50, 50, 50)), cut=1) > ct.AIR
    slices = is_inside.all(axis=(2, 3))
    assert np.array_equal(slices, is_inside.any(axis=(2, 3)))
    assert slices[:, 23:25].all()
    assert set(map(tuple, slices[:, [0, -1]].tolist())) == {(True, False), (False, True)}
    assert slices.sum(axis=1).max() <= 24 + 16


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    """Subset 0 has an isolated 8 mm nodule, a juxtapleural one, and plain lung. Subset 1 has a 14 mm nodule."""
    directory = tmp_path_factory.mktemp("crops")
    juxtapleural = build_sphere(10)
    juxtapleural[..., 27:] = 20
    images = {"free": build_sphere(8), "buried": juxtapleural, "lung": build_sphere(-1), "held_out": build_sphere(14)}
    diameters = {"free": 8, "buried": 10, "lung": -1, "held_out": 14}
    for name, voxels in images.items():
        sitk.WriteImage(sitk.GetImageFromArray(voxels), directory / f"{name}.mha")
        sitk.WriteImage(
            sitk.GetImageFromArray(np.uint8(build_sphere(diameters[name]) > LUNG_HU)), directory / f"{name}_mask.mha"
        )
    rows = [(name, f"{name}.mha", f"{name}_mask.mha", int(name == "held_out")) for name in images]
    pd.DataFrame(rows, columns=["seriesuid", "path", "mask", "subset"]).to_csv(directory / "scans.csv", index=False)
    points = pd.DataFrame({"seriesuid": list(images), "coordX": 25, "coordY": 25, "coordZ": 25})
    points.assign(diameter_mm=diameters.values()).query("diameter_mm > 0").to_csv(
        directory / "nodules.csv", index=False
    )
    points.query("seriesuid == 'lung'").to_csv(directory / "candidates.csv", index=False)
    tables = {"annotations": [directory / "nodules.csv"], "candidates": directory / "candidates.csv"}
    assert data.prepare([directory / "scans.csv"], directory / "shards", **tables) == []
    return data.Shards.open(directory / "shards").select([0])


def paste_at_negative(source_patches, target_voxels, centre, seed, nodule=(0, 0, 0, 0)):
    region = {
        "voxels": tf.constant(target_voxels),
        "centre": tf.constant(centre, tf.float32),
        "label": tf.constant(0),
        "nodules": tf.constant([nodule], tf.float32),
        "ratings": tf.zeros_like(source_patches.targets[0, 1:]),
    }
    return {name: value.numpy() for name, value in source_patches.paste_nodule(region, [seed, 0], 0.5).items()}


def test_copy_paste_uses_only_isolated_nodules_of_selected_subsets_and_labels_them_positive(crops):
    config = dataclasses.replace(NO_AUGMENTATION, plant=0.5)
    pools = [pipeline.Pool(crops.get_nodule_points(), 1, weight=1e-9), pipeline.Pool(crops.get_candidate_points(0), 0)]
    samples = list(
        pipeline.stream_balanced_samples(crops, pools, size=48, augmentation=config, seed=0).skip(1).take(40)
    )
    labels = np.array([sample["label"] for sample in samples])
    assert 10 < labels.sum() < 30
    solid_voxel_counts = [np.sum(sample["patch"] > -300) for sample in samples]
    assert solid_voxel_counts == (labels * np.sum(build_sphere(8) > LUNG_HU)).tolist()
    assert [sample["nodules"][0, 3] for sample in samples] == (8 * labels).tolist()


@pytest.mark.parametrize(
    ("target_voxels", "nodule"), [(build_sphere(99), (0, 0, 0, 0)), (build_sphere(3), (0, 0, 0, 3))]
)
def test_paste_nodule_skips_tissue_and_existing_nodules(crops, target_voxels, nodule):
    source_patches = SourcePatches.from_shards(crops)
    for result in (paste_at_negative(source_patches, target_voxels, (25, 25, 25), seed, nodule) for seed in range(8)):
        assert result["label"] == 0
        assert np.array_equal(result["voxels"], target_voxels)


@pytest.mark.parametrize("centre", [(5, 25, 44), (25, 6, 25)])
def test_paste_nodule_centres_the_nodule_near_a_region_border(crops, centre):
    source_patches = SourcePatches.from_shards(crops)
    results = [paste_at_negative(source_patches, build_sphere(-1), centre, seed) for seed in range(8)]
    centroids = [np.argwhere(result["voxels"] > -300).mean(axis=0) for result in results if result["label"]]
    assert centroids
    np.testing.assert_allclose(centroids, [centre] * len(centroids))
