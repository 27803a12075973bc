import itertools

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from keras_nodules import ct, tables

DIRECTIONS = {
    "axial": np.eye(3),
    "flipped": np.diag([-1.0, -1, 1]),
    "oblique": Rotation.from_euler("xz", [12, 25], degrees=True).as_matrix(),
}


class Phantom:
    """A small anisotropic scan with two spherical nodules, whose geometry comes from SimpleITK alone."""

    def __init__(self, direction):
        self.image = sitk.Image([56, 44, 24], sitk.sitkInt16)
        self.image.SetSpacing((0.8, 0.9, 1.5))
        self.image.SetOrigin((31, -42, 170))
        self.image.SetDirection(direction.ravel())
        self.indices = np.array([(14.3, 12.6, 8.2), (39.5, 29.1, 15.4)])
        self.spheres = np.c_[list(map(self.image.TransformContinuousIndexToPhysicalPoint, self.indices)), (12, 9)]
        source = sitk.PhysicalPointSource(sitk.sitkVectorFloat64, self.image.GetSize(), *self.get_geometry())
        distances = np.linalg.norm(sitk.GetArrayFromImage(source)[..., None, :] - self.spheres[:, :3], axis=-1)
        self.labels = ((distances < self.spheres[:, 3] / 2) @ (1, 2)).astype(np.uint8)
        noise = np.random.default_rng(0).normal(0, 20, self.labels.shape)
        self.image = self.to_image((np.where(self.labels, 40, -850) + noise).astype(np.int16))

    def get_geometry(self):
        return self.image.GetOrigin(), self.image.GetSpacing(), self.image.GetDirection()

    def to_image(self, voxels):
        image = sitk.GetImageFromArray(voxels)
        image.CopyInformation(self.image)
        return image

    def write(self, path, voxels=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(self.image if voxels is None else self.to_image(voxels.astype(np.uint8)), path)

    def assert_converted(self, directory, rows=(0, 1), *, has_mask=True):
        """Checks the annotations against the `rows` of `spheres`, and the mask against the scan's voxels."""
        nodules = tables.read_annotations(directory / "annotations.csv")
        np.testing.assert_allclose(nodules[tables.SPHERE], self.spheres[list(rows)], atol=0.3)
        (entry,) = tables.read_manifest(directory / "scans.csv").to_dict("records")
        assert set(nodules["seriesuid"]) == {entry["seriesuid"]} and ("mask" in entry) == has_mask
        scan = ct.read(entry["path"])
        assert ct.patches(scan, nodules[tables.POSITION], 3).min() > -100
        for label, row in itertools.compress(enumerate(rows, 1), itertools.repeat(has_mask)):
            mask = ct.read_mask(entry["mask"], scan, labels=(label,))
            np.testing.assert_allclose(scan.grid.to_world(np.argwhere(mask)).mean(0), self.spheres[row, :3], atol=0.3)
        return nodules


@pytest.fixture(scope="session", params=DIRECTIONS)
def phantom(request):
    return Phantom(DIRECTIONS[request.param])


@pytest.fixture(scope="session")
def flipped_phantom():
    return Phantom(DIRECTIONS["flipped"])


@pytest.fixture
def run_convert(run_command, tmp_path):
    """Runs `convert` with the output tmp_path/out, and returns its exit status and stderr."""
    return lambda *arguments: run_command("convert", f"--output={tmp_path / 'out'}", *arguments)[::2]
