import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import ct
from keras_nodules.errors import InputError, UsageError

points = st.tuples(*[st.floats(-500, 500)] * 3)
SCAN = ct.Scan(np.arange(6 * 8 * 10, dtype=np.int16).reshape(6, 8, 10), ct.Grid((10, 20, 30)), "ramp")


@given(points, st.floats(0.5, 4), points)
def test_grid_round_trip(origin, spacing, position):
    grid = ct.Grid(origin, spacing)
    np.testing.assert_allclose(grid.to_world(grid.to_index([position])), [position], atol=1e-9)


def test_to_index_converts_xyz_to_zyx():
    assert SCAN.grid.to_index([(11, 22, 33)]).tolist() == [[3, 2, 1]]
    with pytest.raises(UsageError, match="shape"):
        SCAN.grid.to_index(np.zeros((3, 4)))


def test_contains_extends_half_a_voxel_past_outer_centres():
    inside = SCAN.contains([(9.5, 20, 30), (19.4, 27.4, 35.4), (9.4, 20, 30), (10, 20, 35.5), (np.nan, 20, 30)])
    assert inside.tolist() == [True, True, False, False, False]


def test_crop_preserves_world_positions():
    crop = SCAN.crop(np.s_[2:, -5:, 1:9])
    assert crop.id == "ramp"
    np.testing.assert_array_equal(ct.patches(crop, [(14, 25, 34)], 3), ct.patches(SCAN, [(14, 25, 34)], 3))


@pytest.mark.parametrize("box", [np.s_[::2, :, :], np.s_[:, :], np.s_[9:, :, :]])
def test_crop_rejects_invalid_box(box):
    with pytest.raises(UsageError, match="three slices"):
        SCAN.crop(box)


@given(st.tuples(st.floats(-0.49, 5.49), st.floats(-0.49, 7.49), st.floats(-0.49, 9.49)), st.integers(1, 12))
def test_patches_pads_with_air(index, size):
    position = SCAN.grid.to_world([index])
    z, y, x = np.floor(SCAN.grid.to_index(position)[0] - (size - 1) / 2 + 0.5).astype(int) + 12
    expected = np.pad(SCAN.voxels, 12, constant_values=ct.AIR)[z : z + size, y : y + size, x : x + size]
    np.testing.assert_array_equal(ct.patches(SCAN, position, size), expected[None, ..., None].astype("f4"), strict=True)


def test_patches_returns_empty_batch_for_no_positions():
    assert ct.patches(SCAN, []).shape == (0, 48, 48, 48, 1)


def test_patches_rejects_position_outside_scan():
    with pytest.raises(InputError, match=r"ramp: the position \(0.0, 0.0, 0.0\) mm is outside"):
        ct.patches(SCAN, [(12, 22, 32), (0, 0, 0)])


@pytest.mark.slow
def test_import_does_not_load_tensorflow():
    code = "import sys, keras_nodules.ct; sys.exit('tensorflow' in sys.modules or 'keras' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
