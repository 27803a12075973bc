"""Resampling preserves the world position of each value, for every stored geometry."""

import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from keras_nodules import ct
from keras_nodules.ct import resampling
from keras_nodules.ct.io import validation
from keras_nodules.ct.source import Stack
from keras_nodules.errors import InputError

GRADIENT = np.array([3.0, -4.0, 5.0])  # trilinear interpolation reproduces a ramp exactly
TILTED = np.array([[1, 0, 0], [0, np.cos(0.26), 0], [0, np.sin(0.26), 1]])


def build_ramp_image(direction, spacing=(0.8, 0.7, 2.0), slices=12):
    source = sitk.PhysicalPointSource(
        sitk.sitkVectorFloat64, (24, 26, int(slices)), (5, -8, -10), spacing, direction.ravel().round(9)
    )
    image = sitk.GetImageFromArray(sitk.GetArrayFromImage(source) @ GRADIENT - 400)
    image.CopyInformation(source)
    return image


def assert_ramp(scan, image, edge=0.51, inset=0):
    indices = np.argwhere(np.ones(scan.voxels.shape, bool))[::11]
    positions = scan.grid.to_world(indices)
    steps = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    stored = np.linalg.solve(steps, (positions - image.GetOrigin()).T).T
    outside_distance = np.maximum(-stored, stored - np.array(image.GetSize()) + 1).max(axis=1)
    values = scan.voxels[tuple(indices.T)]
    is_inside = outside_distance < 1e-6 - inset
    assert is_inside.sum() > 50
    np.testing.assert_allclose(values[is_inside], positions[is_inside] @ GRADIENT - 400, atol=1.6)
    assert (values[outside_distance > edge] == ct.AIR).all()


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3), st.tuples(*[st.floats(0.5, 3)] * 3))
def test_read_handles_axis_permutations_and_flips(order, signs, spacing):
    image = build_ramp_image(np.eye(3)[order] * signs, spacing)
    assert_ramp(ct.read(image), image)


@given(st.tuples(*[st.floats(-3, 3)] * 3))
def test_read_resamples_oblique_grid(rotation):
    image = build_ramp_image(Rotation.from_rotvec(rotation).as_matrix())
    assert_ramp(ct.read(image), image)


@pytest.mark.parametrize("direction", [TILTED, Rotation.from_rotvec([0.2, 0.3, 0.1]).as_matrix()])
def test_read_resamples_tilted_or_oblique_dicom(direction, dicom, tmp_path):
    image = build_ramp_image(direction)
    dicom.write_series(tmp_path, dicom.build_slices(sitk.Round(image)))
    assert_ramp(ct.read(tmp_path), image)


@pytest.mark.parametrize("direction", [np.eye(3), TILTED])
def test_read_resamples_uneven_slices_from_their_positions(direction, dicom, tmp_path):
    image = build_ramp_image(direction)
    slices = dicom.build_slices(image)
    for k, shift in [(3, 0.7), (4, 0.5), (8, -0.6)]:
        slices[k].ImagePositionPatient[2] += shift
        dicom.set_pixels(slices[k], np.rint(sitk.GetArrayFromImage(image)[k] + shift * GRADIENT[2]))
    dicom.write_series(tmp_path, slices)
    assert_ramp(ct.read(tmp_path), image)


@pytest.mark.parametrize("direction", [np.eye(3), TILTED])
@pytest.mark.parametrize("slice_indices", [np.r_[:8, 9:30:3], np.r_[:12:2, 12:18, 19:30:2], np.r_[:20:4, 20:30]])
def test_read_accepts_variable_slice_spacing(slice_indices, direction, dicom, tmp_path):
    image = build_ramp_image(direction, (0.8, 0.7, 1), slices=slice_indices[-1] + 1)
    slices = dicom.build_slices(sitk.Round(image))
    dicom.write_series(tmp_path, [slices[k] for k in slice_indices])
    scan = ct.read(tmp_path)
    assert_ramp(scan, image, edge=2)
    assert scan.slice_mm == pytest.approx(np.diff(slice_indices).max(), abs=0.01)


@pytest.mark.parametrize("orientation", ["RAS", "LPI", "RAI", "LIP", "PIR"])
def test_read_normalizes_stored_orientation(orientation, image, dicom, tmp_path, assert_same):
    reoriented = sitk.DICOMOrient(image, orientation)
    dicom.write_series(tmp_path, dicom.build_slices(reoriented))
    assert_same(reoriented)
    assert_same(tmp_path)


def test_read_matches_itk_resampling(image):
    scan = ct.read(image)
    expected = sitk.Resample(
        image, scan.voxels.shape[::-1], outputOrigin=scan.grid.origin, outputPixelType=sitk.sitkFloat32
    )
    np.testing.assert_allclose(scan.voxels, sitk.GetArrayFromImage(expected), atol=0.51)
    assert scan.slice_mm == 2.5


def test_read_reorients_1_mm_grid_without_interpolation():
    voxels = np.random.default_rng(0).integers(-1100, 400, (50, 50, 50), np.int16)
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((0.99999, 1.00001, 1))
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    np.testing.assert_array_equal(ct.read(image).voxels, np.maximum(voxels, ct.AIR)[:, ::-1, ::-1], strict=True)


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PIR"])
def test_read_mask_resamples_to_scan_grid(orientation, tmp_path):
    labels = np.zeros((10, 12, 14), np.uint8)
    labels[2:5, 3:9, 4:6], labels[7, 7, 7] = 3, 5
    sitk.WriteImage(sitk.DICOMOrient(sitk.GetImageFromArray(labels), orientation), tmp_path / "mask.mha")
    like = ct.Scan(np.zeros((12, 8, 20), np.int16), ct.Grid((-2, 1, 0)))
    expected = np.pad(labels, [(0, 2), (0, 0), (2, 4)])[:, 1:9]
    np.testing.assert_array_equal(ct.read_mask(tmp_path / "mask.mha", like), expected > 0, strict=True)
    np.testing.assert_array_equal(ct.read_mask(tmp_path / "mask.mha", like, labels=(5,)), expected == 5)


def test_read_mask_rejects_negative_values_and_disjoint_grid(image):
    with pytest.raises(InputError, match="not a mask"):
        ct.read_mask(image, ct.read(image))
    with pytest.raises(InputError, match="lies outside"):
        ct.read_mask(image > 0, ct.Scan(np.zeros((4, 4, 4), np.int16), ct.Grid((500, 0, 0))))


@pytest.mark.parametrize("direction", [np.eye(3), -np.eye(3)[::-1], TILTED])
@pytest.mark.parametrize("spacing", [(0.35, 0.35, 0.2), (0.25, 0.7, 0.3)])
def test_read_averages_fine_voxels_without_moving_them(spacing, direction):
    image = build_ramp_image(direction, spacing, slices=301)
    assert_ramp(ct.read(image), image, edge=3, inset=2)


def test_read_reduces_noise_of_fine_voxels():
    noise = np.random.default_rng(0).normal(-500, 100, (100, 61, 62))
    scan = ct.read(noise, array_spacing_mm=(0.2, 0.25, 0.25))
    assert scan.voxels.std() < 100 / 27**0.5
    assert np.abs(scan.voxels + 500).max() < 150


def test_resample_streams_photon_counting_matrix():
    """2,000 slices of 1,024 x 1,024 pass the size check. Reading 24 of them never holds more than a few."""
    steps = np.diag([0.25, 0.25, 0.2])[::-1]
    validation.check_layout(ct.Layout((2000, 1024, 1024), np.zeros(3), steps, np.arange(2000)))
    stack = Stack(
        ct.Layout((24, 1024, 1024), np.zeros(3), steps, np.arange(24)), lambda _: np.full((1024, 1024), 40, np.float32)
    )
    tracemalloc.start()
    voxels = resampling.resample(stack, *resampling.compute_covering_grid(stack.layout), outside=ct.AIR)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert voxels.max() == 40
    assert peak_bytes < voxels.nbytes + 6 * 4 * 1024**2
