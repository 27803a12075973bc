import dataclasses

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import cad, clinical, ct, report
from keras_nodules.cad.masks import Mask
from tests.report.browsing import browser, chromium, each_browser, find_element, firefox  # noqa: F401

# Left, posterior and superior. Each axis of the image has a different size, spacing and origin.
NODULE = (31.0, 42.0, -51.0)
# A sphere of bone density, 12 mm left of, 8 mm anterior to and 16 mm superior to the nodule.
BEAD = (43.0, 34.0, -35.0)


@pytest.fixture(scope="session")
def image():
    shape, spacing, origin = (50, 70, 120), (1.0, 1.25, 2.0), (-60.0, -20.0, -121.0)
    world = np.moveaxis(np.indices(shape)[::-1], 0, -1) * spacing + origin
    voxels = np.full(shape, -900, np.int16)
    voxels[np.linalg.norm(world - NODULE, axis=-1) <= 5] = 40
    voxels[np.linalg.norm(world - BEAD, axis=-1) <= 3] = 900
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    return image


@pytest.fixture(scope="session")
def bead():
    return BEAD


@pytest.fixture(scope="session")
def scan(image):
    return ct.read(image)


@pytest.fixture(scope="session")
def findings():
    """A finding with every measurement, a finding with none, and a candidate below the threshold."""
    attention = np.zeros((8, 8, 8), np.float32)
    attention[4:, :4, 4:] = 1  # superior, anterior and left
    measurements = {"volume_mm3": 524.0, "density_hu": 40.0, "core_mm": 7.5}
    classification = {"malignancy": 0.8123, "type": "part-solid", "other_types": ("solid",), "lung_rads": "4A"}
    candidates = (
        cad.Finding(NODULE, 10.0, 0.987654321, attention=attention, **measurements, **classification),
        cad.Finding((-40.12345, 0.0, -100.4), 4.26, 0.6),
        cad.Finding((0.0, 0.0, -80.0), 3.0, 0.1, confidence="probable"),
    )
    evidence = (clinical.Evidence("age", "71", 0.43, "Swensen 1997"),)
    models = {"detector": {"name": "nodule_net", "sha256": "ab" * 32}}
    return cad.Findings("1.2.3", candidates, 0.5, (), models, False, clinical.Assessment(0.8123, evidence, 1.9, ""))


def build_sphere_finding(centre, diameter, **fields):
    """Returns a solid finding with a spherical mask."""
    voxels = np.linalg.norm(np.indices((41, 41, 41)) - 20, axis=0) <= diameter / 2
    mask = Mask(voxels, ct.Grid(np.subtract(centre, 20))).trim()
    sizes = {"long_mm": diameter + 1.0, "short_mm": diameter - 0.5, "volume_mm3": mask.volume_mm3}
    return cad.Finding(centre, diameter, mask=mask, type="solid", **sizes | fields)


@pytest.fixture(scope="session")
def segmented_findings(findings):
    """The nodule and a mass, with masks and sites."""
    nodule = build_sphere_finding(
        NODULE, 10, probability=0.98, malignancy=0.9, lung_rads="3", side="left", zone="upper", image=15
    )
    mass = build_sphere_finding(
        (-30.0, 20.0, -90.0), 34, probability=0.9, lung_rads="4B", kind="mass", side="right", lobe="middle"
    )
    return dataclasses.replace(findings, candidates=(nodule,), masses=(mass,))


@pytest.fixture
def slices(image, dicom):
    """DICOM slices whose InstanceNumber decreases with z. The nodule is in instance 15."""
    slices = dicom.build_slices(image, PatientBirthDate="19500412", PatientSex="F")
    for k, dataset in enumerate(slices):
        dataset.InstanceNumber = len(slices) - k
    return slices


@pytest.fixture
def read_dicom(dicom, tmp_path):
    def read_slices(slices):
        dicom.write_series(tmp_path / "private-directory", slices)
        return ct.read(tmp_path / "private-directory")

    return read_slices


@pytest.fixture
def open_page(browser, findings, scan, tmp_path):  # noqa: F811
    """A function that writes the reports, opens the scan's page and returns its body element."""

    def write_and_open(findings=findings, scan=scan):
        browser.get(report.write(findings, scan, tmp_path / "results").as_uri())
        return find_element(browser, "body")

    return write_and_open
