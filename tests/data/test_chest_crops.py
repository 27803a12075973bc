import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_nodules import ct, data
from keras_nodules.data import chest_crops
from keras_nodules.data import chest_synthesis as synthesis
from keras_nodules.errors import InputError

NODULES = np.array([(-45, 5, 10, 24), (45, 0, -20, 6)], float)
EXCLUDED = np.array([(45, 0, 25, 20)], float)


@pytest.fixture(scope="module")
def chest():
    image, _ = ct.phantom(size_mm=(220, 170, 170), nodules=np.vstack([NODULES, EXCLUDED]))
    return chest_crops.Chest.from_scan(ct.read(image), NODULES, EXCLUDED)


def build_crop():
    """Returns two boxes of lung in soft tissue."""
    lungs = [np.zeros((48, 48, 64), bool) for _ in range(2)]
    lungs[0][6:42, 6:42, 4:28] = lungs[1][6:42, 6:42, 36:60] = True
    is_lung = lungs[0] | lungs[1]
    voxels = np.where(is_lung, np.float32(-850), np.float32(-60))
    return synthesis.ChestCrop(voxels, is_lung.astype(np.uint8), np.ones_like(voxels), lungs, np.array([16, 24, 32]))


def test_chest_labels_a_large_nodule_and_leaves_other_findings_unlabelled(chest):
    volumes_mm3 = 8 * np.bincount(chest.regions.ravel())
    assert volumes_mm3[chest_crops._REAL_LESION] == pytest.approx(np.pi / 6 * 24**3, rel=0.1)
    ignored_mm3 = np.pi / 6 * (32**3 - 24**3 + 14**3 + 28**3)
    assert volumes_mm3[chest_crops._UNLABELLED] == pytest.approx(ignored_mm3, rel=0.1)


def test_generate_crops_is_seeded_and_has_every_class(chest):
    first, second = (
        list(itertools.islice(chest_crops.generate_crops([chest], [], size=48, seed=3), 20)) for _ in range(2)
    )
    assert all(np.array_equal(a.voxels, b.voxels) for a, b in zip(first, second, strict=True))
    assert np.unique([crop.labels for crop in first]).tolist() == [0, 1, 2, 3]


@settings(max_examples=10)
@given(st.integers(0, 2**31), st.sampled_from([synthesis.add_lesion, synthesis.add_mediastinal_lesion]))
def test_synthetic_lesion_is_labelled_where_it_replaced_lung(seed, add_lesion):
    crop = build_crop()
    add_lesion(crop, [], np.random.default_rng(seed))
    is_lesion = crop.labels == synthesis.LESION
    assert np.isfinite(crop.voxels).all() and (crop.weights[is_lesion] >= 1).all()
    assert not is_lesion.any() or np.percentile(crop.voxels[is_lesion], 80) > -200
    assert (crop.voxels[crop.labels == synthesis.LUNG] > -100).mean() < 0.02


def test_dataset_yields_voxel_labels_for_the_task_lesions(shards):
    patches, targets = next(iter(data.dataset(shards, task="lesions", size=32, batch_size=2, training=True)))
    assert (patches.shape, targets["labels"].shape) == ((2, 32, 32, 32, 1), (2, 32, 32, 32))


def test_read_chests_rejects_shards_without_a_whole_scan():
    with pytest.raises(InputError, match="needs whole scans"):
        chest_crops.read_chests(data.Shards([], 1, "crops"))
