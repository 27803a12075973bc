import dataclasses

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from keras_nodules import ct
from keras_nodules.ct import block_matching, registration

SIZE = (220, 160, 170)
TABLE_OFFSET = np.array([20.0, -130.0, 500.0])
TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 500, (24,) * 3), 1.2).astype(np.float32)


def simulate_follow_up(scan):
    """Returns the scan rotated, stretched by up to 25 mm and translated, and the mapping back to `scan`."""
    image = sitk.GetImageFromArray(scan.voxels)
    image.SetOrigin(scan.grid.origin)
    low, high = scan.get_bounds()
    motion = sitk.AffineTransform(3)
    motion.SetCenter([*(low + high)[:2] / 2, high[2]])
    motion.Scale((1.02, 1.05, 1 + 25 / (high - low)[2]))
    motion.Rotate(0, 1, 0.1)
    voxels = sitk.GetArrayFromImage(sitk.Resample(image, motion, sitk.sitkLinear, ct.AIR))
    voxels += np.random.default_rng(0).integers(-40, 40, voxels.shape, np.int16)
    moved = ct.Scan(voxels, ct.Grid(tuple(low + TABLE_OFFSET)))
    return moved, lambda points: np.array([motion.TransformPoint(point) for point in (points - TABLE_OFFSET).tolist()])


def sample_lung_positions(lungs, count=40):
    return lungs.grid.to_world(np.random.default_rng(0).choice(np.argwhere(lungs.unwidened), count))


@pytest.fixture(scope="module")
def pair():
    prior = ct.read(ct.phantom(0, size_mm=SIZE)[0])
    current, true_mapping = simulate_follow_up(prior)
    return prior, current, ct.lungs(current), true_mapping


@given(st.tuples(*[st.floats(-2.4, 2.4)] * 3))
def test_block_matching_is_subvoxel_accurate_and_contrast_invariant(shift):
    moving = 2 * ndimage.shift(TEXTURE, shift) + 30
    shifts, correlation = block_matching.find_peaks(
        block_matching.compute_correlations(TEXTURE, moving, np.full((1, 3), 12), 11, 3)
    )
    assert shifts[0] == pytest.approx(shift, abs=0.25)
    assert 0.9 < correlation[0] < 1.001


def test_map_point_is_accurate_in_both_directions(pair):
    prior, current, lungs, true_mapping = pair
    result, points = registration.register(current, prior, lungs), sample_lung_positions(lungs, 10)
    assert result.quality > 2 * registration.MIN_QUALITY
    for direction, starts, ends in [
        (result, points, true_mapping(points)),
        (result.invert(), true_mapping(points), points),
    ]:
        mapped_points = [direction.map_point(start, 6) for start in starts]
        assert all(point.is_imaged and point.is_reliable for point in mapped_points)
        assert np.linalg.norm([point.position_mm for point in mapped_points] - ends, axis=1).max() < 2.5


def test_register_gives_low_quality_for_different_vessels(pair):
    _, current, lungs, _ = pair
    result = registration.register(current, ct.read(ct.phantom(1, size_mm=SIZE)[0]), lungs)
    assert result.quality < registration.MIN_QUALITY
    assert not any(result.map_point(point, 6).is_reliable for point in sample_lung_positions(lungs, 5))


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 160, 220), (60, 60, 60)])
def test_register_gives_zero_quality_without_overlap(pair, shape):
    _, current, lungs, _ = pair
    result = registration.register(current, ct.Scan(np.zeros(shape, np.int16), ct.Grid((0, 0, 0))), lungs)
    assert result.quality == 0
    assert not result.invert().map_point((0, 0, 0), 6).is_reliable


def test_map_point_flags_positions_outside_field_of_view(pair):
    prior, current, lungs, true_mapping = pair
    voxels = prior.voxels.copy()
    voxels[..., 170:] = ct.AIR
    truncated = dataclasses.replace(prior, voxels=voxels).crop((slice(70, None), slice(None), slice(None)))
    result, points = registration.register(current, truncated, lungs), sample_lung_positions(lungs)
    indices = prior.grid.to_index(true_mapping(points))
    depth = np.minimum(indices[:, 0] - 70, 170 - indices[:, 2])
    is_imaged = np.array([result.map_point(point, 6).is_imaged for point in points])
    assert is_imaged[depth > 8].all()
    assert not is_imaged[depth < -3].any()
    assert min((depth > 8).sum(), (depth < -3).sum()) > 5


def test_register_aligns_real_scan_and_rejects_other_patient(real_data):
    prior, other = (ct.read(real_data / "lidc" / "scans" / f"LIDC-IDRI-{name}.nii.gz") for name in ("0005", "0010"))
    current, true_mapping = simulate_follow_up(prior)
    lungs = ct.lungs(current)
    result, points = registration.register(current, prior, lungs), sample_lung_positions(lungs, 200)
    assert np.percentile(np.linalg.norm(result(points) - true_mapping(points), axis=1), 95) < 1.5
    assert registration.register(current, other, lungs).quality < 0.1 < 0.9 < result.quality
