import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import ct, data
from keras_nodules.data import tfrecord
from keras_nodules.errors import InputError, UsageError

VOXELS = np.random.default_rng(0).integers(-1024, -200, (40, 40, 40), np.int16)


def test_shard_round_trips_voxels_and_positions(study, shards):
    shard_set = data.Shards.open(shards)
    assert {shard.id: shard.subset for shard in shard_set} == {"1.2.0": 0, "1.2.1": 1, "1.2.2": 2}
    for shard in shard_set:
        original = ct.read(study / f"subset{shard.subset}" / f"{shard.id}.mhd")
        points = np.concatenate([shard.nodules, shard.candidates])[:, :3]
        np.testing.assert_array_equal(ct.patches(shard.read_scan(), points), ct.patches(original, points))
        assert shard.labels["malignancy"].tolist() == [4.5, 2]
        assert shard.lungs.contains(shard.nodules[:, :3]).all()


def test_read_block_round_trips_high_hu_values_and_masks(write_shards, tmp_path):
    voxels, mask = VOXELS.copy(), (VOXELS > -300).astype(np.uint8)
    voxels[5, 5, 5] = 30000
    sitk.WriteImage(sitk.GetImageFromArray(mask), tmp_path / "mask.mha")
    (shard,) = data.Shards.open(write_shards({"../a": (voxels, {"mask": "mask.mha"})}, [("../a", 20, 20, 20, 5)]))
    block = tfrecord.read_block(str(shard.path), 0, with_mask=True)
    np.testing.assert_array_equal(block["voxels"], voxels)
    np.testing.assert_array_equal(block["mask"], mask)
    assert shard.path.parent == tmp_path / "shards"


def test_select_drops_held_out_patients_from_training(write_shards, caplog):
    manifest_rows = {"a": ("p", 0, ""), "b": ("p", 1, ""), "c": ("q", 0, ""), "crop": ("r", 0, "b")}
    columns = ("patient", "subset", "source_seriesuid")
    scans = {name: (VOXELS, dict(zip(columns, row, strict=True))) for name, row in manifest_rows.items()}
    shard_set = data.Shards.open(write_shards(scans, [("a", 9, 9, 9, 5)]))
    assert [shard.id for shard in shard_set.select([0], training=True)] == ["c"]
    assert "a is dropped from training" in caplog.text
    with pytest.raises(UsageError, match=r"subsets must include one of \[0, 1\]; received \[7\]"):
        shard_set.select([7])


def test_negatives_exclude_nodules_and_excluded_findings(write_shards):
    candidates = [("a", 10, 10, 10, 0), ("a", 30, 30, 30, 0)]
    shard_set = data.Shards.open(
        write_shards({"a": (VOXELS, {})}, [("a", 20, 20, 20, 8)], candidates, [("a", 11, 10, 10, -1)])
    )
    assert shard_set.get_candidate_points(0)[:, 1:].tolist() == [[30, 30, 30]]
    background = shard_set.sample_background_points(0, per_crop=200)[:, 1:]
    assert len(background) == 200
    assert np.linalg.norm(background - 20, axis=1).min() > 4
    assert np.linalg.norm(background - (11, 10, 10), axis=1).min() > 5


@pytest.mark.parametrize("end_offset", [0, 40, -40])
def test_truncated_shard_raises_an_error_with_its_path(shards, tmp_path, end_offset):
    truncated_path = sorted(shutil.copytree(shards, tmp_path / "copy").iterdir())[1]
    truncated_path.write_bytes(truncated_path.read_bytes()[:end_offset])
    with pytest.raises(InputError, match=f"{truncated_path.name}: a shard is damaged"):
        [shard.read_scan() for shard in data.Shards.open(tmp_path / "copy")]
