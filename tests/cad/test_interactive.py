"""Measuring at a reader's click or drawn diameter, with the shipped measurement model."""

import numpy as np
import pytest
from scipy import ndimage

from keras_nodules import cad, ct
from keras_nodules.cad.interactive import measure_lesion
from keras_nodules.errors import InputError

NODULE, TUMOUR = np.array([25.0, 25.0, 50.0]), np.array([90.0, 65.0, 50.0])


@pytest.fixture(scope="module")
def scan():
    positions = np.moveaxis(np.indices((100, 130, 170))[::-1], 0, -1)
    is_tissue = (np.linalg.norm(positions - NODULE, axis=-1) <= 5) | (np.linalg.norm(positions - TUMOUR, axis=-1) <= 40)
    voxels = ndimage.gaussian_filter(np.where(is_tissue, 30.0, -850.0), 0.7)
    return ct.Scan(np.random.default_rng(0).normal(voxels, 15).astype(np.int16), ct.Grid((0, 0, 0)))


@pytest.fixture(scope="module")
def models():
    return {"meter": cad.view("nodule_meter"), "malignancy": None}


def test_off_centre_click_measures_nodule(scan, models):
    finding = measure_lesion(scan, [NODULE + 2], models)
    assert finding.mean_mm == pytest.approx(10, abs=1.5)
    np.testing.assert_allclose(finding.position_mm, NODULE, atol=0.7)


@pytest.mark.parametrize("offset_mm", [0, 25, 37])
def test_click_in_tumour_never_gives_size_of_fragment(offset_mm, scan, models):
    try:
        size_mm = measure_lesion(scan, [TUMOUR + np.array([offset_mm, 0, 0])], models).mean_mm
    except InputError:
        size_mm = None
    assert size_mm in (None, pytest.approx(80, rel=0.15))


@pytest.mark.parametrize("points_mm", [[(25, 100, 50)], [(20, 100, 50), (30, 100, 50)], [NODULE, NODULE]])
def test_air_and_zero_length_diameter_are_rejected(points_mm, scan, models):
    with pytest.raises(InputError, match=r"no lesion|a diameter must be"):
        measure_lesion(scan, points_mm, models)


@pytest.mark.parametrize(("centre", "radius_mm", "kind"), [(NODULE, 5, "nodule"), (TUMOUR, 40, "mass")])
def test_drawn_diameter_segments_lesion(centre, radius_mm, kind, scan, models):
    finding = measure_lesion(scan, centre + np.outer([-1, 1], [radius_mm, 0, 0]), models)
    assert (finding.kind, finding.mean_mm) == (kind, pytest.approx(2 * radius_mm, rel=0.12))
    assert finding.volume_mm3 == pytest.approx(4 / 3 * np.pi * radius_mm**3, rel=0.3)
