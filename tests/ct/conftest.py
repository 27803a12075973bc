from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import ct
from keras_nodules.errors import InputError


@pytest.fixture(scope="session")
def image():
    """Twelve slices of noise, so that any misplaced voxel shows, with unlike sizes and spacings."""
    image = sitk.GetImageFromArray(np.random.default_rng(0).integers(-1000, 400, (12, 20, 24), np.int16))
    image.SetSpacing((0.75, 0.875, 2.5))
    image.SetOrigin((-10.5, 20.25, -100))
    return image


@pytest.fixture(scope="session")
def body():
    """A chest of a person's width in 60 slices of 2.5 mm, with lungs in all but the highest few."""
    image = ct.phantom(size_mm=(160, 120, 60))[0]
    image.SetSpacing((2, 2, 2.5))
    return image


@pytest.fixture(scope="session")
def assert_same(image):
    """Checks that a source reads as `image` does."""
    expected = ct.read(image)

    def assert_same_scan(source):
        scan = ct.read(source)
        np.testing.assert_allclose(scan.grid.origin, expected.grid.origin, atol=1e-3)
        np.testing.assert_allclose(scan.voxels, expected.voxels, atol=1)

    return assert_same_scan


@pytest.fixture
def assert_rejected(capfd, dicom):
    """Checks that reading a path fails with one line, which names the path and the cause, and with nothing else."""

    def assert_input_error(path, cause):
        capfd.readouterr()
        with pytest.raises(InputError, match=cause) as raised:
            ct.read(path)
        message = str(raised.value)
        assert str(path) in message
        assert "\n" not in message
        assert not any(
            file.name in raised.value.cause for file in [Path(path), *Path(path).rglob("*.*")] if file.suffix
        )
        assert dicom.patient_name not in message
        assert capfd.readouterr().err == ""

    return assert_input_error
