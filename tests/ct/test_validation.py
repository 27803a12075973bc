"""Validation of voxel values: inconsistent slices, padding, display windows, and valid images that resemble them."""

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import ct
from keras_nodules.errors import InputError, UsageError


@pytest.fixture
def hu(body):
    return sitk.GetArrayFromImage(body).astype(np.float32)


def read_array(voxels, origin_z=0.0):
    return ct.read(voxels, array_spacing_mm=(2.5, 2, 2), array_origin_mm=(0, 0, origin_z))


def mask_outside_circle(voxels):
    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in voxels.shape[1:]), indexing="ij")
    return np.hypot(x, y) > 1.15


@pytest.mark.parametrize(
    ("region", "transform", "cause"),
    [
        (np.s_[30:31], lambda part: part * 0, "one constant value at z = 75 mm"),
        (np.s_[10:40], lambda part: part * 0 - 1024, "one constant value at z = 25 mm"),
        (np.s_[30:40], lambda part: part + 1024, "values jump.* z = 75 mm"),
        (np.s_[40:], lambda part: part - 1024, "values jump.* z = 100 mm"),
        (np.s_[30:40], lambda part: part + 150, "values jump"),
        (np.s_[30:40], lambda part: (part + 1024) * 2 - 1024, "values jump"),
        (np.s_[30:40], lambda part: (part + 1024) / 2 - 1024, "values jump"),
        (np.s_[30:33], lambda part: part.astype(np.int16).byteswap(), "inconsistent slices"),
        (np.s_[30:31, :50], lambda part: part.astype(np.int16).byteswap(), "inconsistent slices"),
        (np.s_[30:31, 60:], lambda part: part * 0 - 1024, "damaged or misplaced at z = 75 mm"),
        (np.s_[30:31], lambda part: np.roll(part, 30, axis=2), "inconsistent slices"),
        (np.s_[:], lambda part: part.clip(-160, 240), "clipped at -160 HU"),
        (np.s_[:], lambda part: np.where(mask_outside_circle(part), -3024, part.clip(-160, 240)), "clipped at -160"),
        (np.s_[:], lambda part: part.clip(-1000, -200), "clipped at -200 HU"),
    ],
)
def test_read_rejects_inconsistent_or_windowed_values(region, transform, cause, hu):
    hu[region] = transform(hu[region])
    with pytest.raises(InputError, match=cause):
        read_array(hu)


def test_read_rejects_interleaved_acquisitions(hu):
    hu[6::2] = hu[:-6:2].copy()
    with pytest.raises(InputError, match="two acquisitions are mixed"):
        read_array(hu)


@pytest.mark.parametrize(
    "transform",
    [
        lambda hu: hu.clip(-1000, 400),
        lambda hu: hu.clip(-1350, 150),
        lambda hu: hu + np.random.default_rng(0).normal(0, np.linspace(60, 200, len(hu))[:, None, None], hu.shape),
        lambda hu: hu + 40 * (np.arange(len(hu)) > 30)[:, None, None] * (hu > 0),  # contrast arrives between slabs
        lambda hu: np.where(np.arange(len(hu))[:, None, None] < 15, hu[:, :1, :1] + hu % 7, hu),  # a flat end in air
        lambda hu: np.where(hu > -500, 40, -800),  # synthetic, without noise
    ],
)
def test_read_preserves_valid_values(transform, hu):
    voxels = np.rint(transform(hu))
    np.testing.assert_array_equal(read_array(voxels).voxels[::5, ::2, ::2], voxels[::2].clip(ct.AIR))


@pytest.mark.parametrize("fill", [0, 3071, 62512, -2000])
def test_read_replaces_untagged_padding_with_air(fill, hu):
    padding = mask_outside_circle(hu)
    np.testing.assert_array_equal(
        read_array(np.where(padding, fill, hu)).voxels, read_array(np.where(padding, ct.AIR, hu)).voxels
    )


@pytest.mark.parametrize("fill", [0, -1000, -3024])
def test_read_trims_blank_end_slices(fill, hu):
    padded, plain = (
        read_array(np.pad(hu, [(3, 9), (0, 0), (0, 0)], constant_values=fill), origin_z=-7.5),
        read_array(hu),
    )
    np.testing.assert_array_equal(padded.voxels, plain.voxels)
    assert (padded.grid, padded.layout.shape[0]) == (plain.grid, 72)


@pytest.mark.parametrize("slices", [np.s_[30:31], np.s_[25:35]])
@pytest.mark.parametrize("amplitude", [300, 900])
def test_read_accepts_metal_streaks(slices, amplitude, hu):
    y, x = np.indices(hu.shape[1:])
    hu[slices] += np.rint(amplitude * np.sin(20 * np.arctan2(y - 95, x - 81)))
    hu[slices, 95, 81] = 3071
    np.testing.assert_array_equal(read_array(hu).voxels[::5, ::2, ::2], hu[::2].clip(ct.AIR))


def test_read_array_matches_image(image, assert_same):
    array = sitk.GetArrayFromImage(image)
    assert_same(ct.read(array, array_spacing_mm=image.GetSpacing()[::-1], array_origin_mm=image.GetOrigin()))


def test_read_array_accepts_scanner_matrix_at_one_millimetre():
    array = np.random.default_rng(0).integers(-1000, 400, (3, 512, 512))
    np.testing.assert_array_equal(ct.read(array, array_spacing_mm=(1, 1, 1)).voxels, array)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (np.zeros((4, 4, 4)), {}, "needs array_spacing_mm"),
        (np.zeros((4, 4, 4)), {"spacing_mm": (2, 1, 1)}, "needs array_spacing_mm"),
        (np.zeros((4, 4, 4)), {"array_spacing_mm": (-2, 1, 1)}, "three sizes above 0"),
        (np.zeros((4, 4, 4)), {"array_spacing_mm": (2, 1, 1), "array_origin_mm": 0}, "one position"),
        (np.zeros((4, 4)), {"array_spacing_mm": (2, 1, 1)}, r"shape \(4, 4\)"),
        ("scan.nii", {"array_spacing_mm": (2, 1, 1)}, "need a NumPy array"),
    ],
)
def test_read_rejects_invalid_array_parameters(source, options, message):
    with pytest.raises(UsageError, match=message):
        ct.read(source, **options)
