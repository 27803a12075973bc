import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import keras_nodules
from keras_nodules import cad, ct, zoo
from keras_nodules.errors import InputError


@pytest.fixture(scope="module")
def phantom():
    return ct.phantom(3, size_mm=(200, 150, 120), nodules=[(-42, 4, 10, 14), (45, -10, -12, 9)])


def get_positions(findings):
    return np.array([finding.position_mm for finding in findings])


@pytest.mark.parametrize("name", zoo.names("detection"))
def test_detect_is_independent_of_tile_size(name, phantom):
    scan = ct.read(phantom[0])
    untiled, tiled = (cad.detect(cad.view(name), scan, tile=tile) for tile in (512, 96))
    assert len(untiled) > 20
    np.testing.assert_allclose(tiled, untiled, atol=1e-3)


def test_cascade_accepts_plain_callables():
    voxels = np.full((30, 41, 90), -900, np.int16)
    voxels[10, 20, 30], voxels[20, 5, 77] = 90, 60

    def detect_bright_voxels(volume):
        return np.array([[*index, 5, volume[tuple(index)] / 100] for index in np.argwhere(volume > 0)])

    def score_dim_patches(patches):
        return np.where(patches.max(axis=(1, 2, 3, 4)) < 70, 0.6, 0.1)

    scan = ct.Scan(voxels, ct.Grid((100, -50, 7)), "a")
    findings = cad.Cascade(cad.Detector(detect_bright_voxels, 8, 0), score_dim_patches, 0.55)(scan, lung_mask=False)
    assert (findings[0].position_mm, findings[0].probability) == ((177, -45, 27), pytest.approx(0.6))
    assert (len(findings), len(findings.candidates), len(findings.table())) == (1, 2, 1)


def test_analyze_detects_phantom_nodules_in_any_orientation(phantom):
    image, nodules = phantom
    findings = keras_nodules.analyze(image)
    for *centre, diameter in nodules:
        distances = np.linalg.norm(get_positions(findings) - centre, axis=1)
        assert distances.min() < 2
        assert findings[distances.argmin()].diameter_mm == pytest.approx(diameter, rel=0.25)
    for orientation in ("RAS", "PIL"):
        reoriented_findings = keras_nodules.analyze(sitk.DICOMOrient(image, orientation))
        np.testing.assert_allclose(get_positions(reoriented_findings), get_positions(findings), atol=1e-3)


@pytest.mark.parametrize(("x", "diameter"), [(48, 34), (75, 56)])
def test_analyze_reports_mass_as_single_finding_outside_candidates(x, diameter):
    image, _ = ct.phantom(size_mm=(220, 170, 170), nodules=[(x, 5, 0, diameter), (-45, 5, 10, 10)])
    findings = keras_nodules.analyze(image)
    (mass,), (nodule,) = ([finding for finding in findings if finding.kind == kind] for kind in ("mass", "nodule"))
    assert mass.position_mm == pytest.approx((x, 5, 0), abs=4)
    assert mass.diameter_mm == pytest.approx(diameter, rel=0.15)
    assert (mass.lung_rads, mass.side, nodule.side, findings.review) == ("4B", "left", "right", ())
    assert mass.malignancy > 0.5
    assert mass not in findings.candidates


def test_build_findings_merges_candidates_in_mass_and_flags_widespread_disease():
    scan = ct.read(ct.phantom(size_mm=(220, 170, 170), nodules=[(48, 5, 0, 40)])[0])
    cascade = cad.Cascade(cad.Detector(lambda volume: np.empty((0, 5)), 4, 0))
    rows = np.array([(40, 5, 0, 20, 0.99), (58, 5, 8, 20, 0.98), *((-45, 0, z, 9, 0.9) for z in range(-45, 50, 10))])
    few_findings, many_findings = (cascade.build_findings(scan, ct.lungs(scan), subset) for subset in (rows[:4], rows))
    assert sorted(finding.kind for finding in few_findings) == ["mass", "nodule", "nodule"]
    assert (len(few_findings.table(candidates=True)), few_findings.review) == (4, ())
    assert [reason.partition(",")[0] for reason in many_findings.review] == [
        "the number of nodules suggests widespread disease"
    ]


def test_analyze_reports_exactly_the_demo_phantom_nodules():
    image, nodules = ct.phantom()
    findings = keras_nodules.analyze(image)
    assert (len(findings), findings.review) == (len(nodules), ())


def test_analyze_reports_no_finding_at_truncation_of_real_scan(real_series):
    scan = ct.read(real_series).crop(np.s_[:148, :, :])
    findings = keras_nodules.analyze(scan)
    assert findings.review == ("the top of both lungs is outside the image, and was not examined",)
    assert [finding for finding in findings if finding.position_mm[2] > scan.get_bounds()[1, 2] - 5] == []
    assert findings.lung_rads == "0"


def test_analyze_detects_nodule_truncated_by_image_boundary(real_series):
    scan, nodule = ct.read(real_series), (56.2, 86.3, -115.9)
    findings = keras_nodules.analyze(scan.crop(np.s_[: int(scan.grid.to_index(nodule)[0, 0]) + 6, :, :]))
    assert np.linalg.norm(get_positions(findings) - nodule, axis=1).min() < 5


def test_analyze_rejects_scan_without_lungs(phantom):
    voxels = sitk.GetArrayFromImage(phantom[0])
    body = ndimage.binary_fill_holes(voxels[60] > -300)
    with pytest.raises(InputError, match="no lungs"):
        keras_nodules.analyze(sitk.GetImageFromArray(np.where(body, np.maximum(voxels, 20), voxels)))


def test_analyze_ranks_23_mm_nodule_of_real_series_first(real_series):
    finding = keras_nodules.analyze(real_series)[0]
    assert np.linalg.norm(np.subtract(finding.position_mm, (56.2, 86.3, -115.9))) < 5
    assert finding.diameter_mm == pytest.approx(23.4, abs=5)
