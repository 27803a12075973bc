import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import ct
from keras_nodules.errors import UsageError

Z, Y, X = np.indices((33, 33, 33)) - 16


def build_scan(inside, noise=0):
    voxels = np.where(inside, 40, -850) + np.random.default_rng(0).normal(0, noise, inside.shape)
    return ct.Scan(voxels.astype(np.int16), ct.Grid((0, 0, 0)))


@pytest.mark.parametrize("radius", [2, 4, 7])
def test_dots_enhances_spheres_but_not_tubes_or_sheets(radius):
    squares = [Z**2 + Y**2 + X**2, (Y - Z) ** 2 / 2 + X**2, X**2]
    sphere, tube, sheet = (ct.filters.dots(build_scan(square <= radius**2, 20))[16, 16, 16] for square in squares)
    assert sphere > 0.7
    assert max(tube, sheet) < 0.05


def test_bilateral_removes_noise_and_preserves_edges():
    smooth = ct.filters.bilateral(build_scan(X > 0, 30)).voxels
    assert smooth[..., :12].std() < 10
    assert smooth[..., 16:18].mean(axis=(0, 1)) == pytest.approx([-850, 40], abs=3)


def test_median_projections_show_tube_only_along_its_axis():
    projections = ct.filters.median_projections(build_scan(Z**2 + (X - 5) ** 2 < 9).voxels[None, ..., None])[0]
    assert projections.max(axis=(0, 1)).tolist() == [-850, 40, -850]
    assert projections[16, 21, 1] == 40


def test_custom_spacing_preserves_positions_and_is_rejected_by_lungs():
    image = sitk.GetImageFromArray(np.int16(30 * X - 500))
    image.SetOrigin((100, 0, 0))
    scan = ct.read(image, spacing_mm=0.5)
    assert scan.voxels.shape == (65, 65, 65)
    assert ct.patches(scan, [(116.5, 3, 3)], 1).item() == -485
    with pytest.raises(UsageError, match="at 1 mm"):
        ct.lungs(scan)
