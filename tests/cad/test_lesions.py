import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from keras_nodules import cad, ct
from keras_nodules.cad import lesions

LESION_HU, OPACITY_HU = 900, 2000  # Densities that the phantom does not have, by which the stub labels voxels.


def predict_by_density(volume):
    assert not any(size % 16 for size in volume.shape)
    is_opacity = volume > 1400
    is_lesion = (volume > 520) & ~ndimage.binary_dilation(is_opacity, iterations=2)
    labels = np.select([is_opacity, is_lesion, volume < -500], [3, 2, 1])
    return 0.01 + 0.96 * np.eye(4, dtype=np.float32)[labels]


SEGMENTER = cad.Segmenter(predict_by_density)


@pytest.fixture(scope="module")
def chest():
    scan = ct.read(ct.phantom(size_mm=(220, 170, 170), nodules=[])[0])
    return scan, ct.lungs(scan)


def insert_sphere(scan, centre, diameter, hu):
    z, y, x = np.ix_(*map(np.subtract, map(np.arange, scan.voxels.shape), scan.grid.to_index(centre)[0]))
    return ct.Scan(np.where(z**2 + y**2 + x**2 < (diameter / 2) ** 2, np.int16(hu), scan.voxels), scan.grid)


def build_lesion(diameter, probability=0.9):
    distances = np.linalg.norm(np.indices((61,) * 3) - 30, axis=0)
    mask = cad.Mask(distances < diameter / 2, ct.Grid((-30, -30, -30)))
    return cad.Finding((0, 0, 0), diameter, probability, kind="mass" if diameter >= 30 else "nodule", mask=mask)


@pytest.mark.parametrize(("centre", "diameter", "kind"), [((48, 5, -11), 44, "mass"), ((-46, -7, 20), 26, "nodule")])
def test_detect_lesions_returns_position_and_size_in_world_coordinates(chest, centre, diameter, kind):
    scan, lungs = chest
    (lesion,) = cad.detect_lesions(insert_sphere(scan, centre, diameter, LESION_HU), lungs, SEGMENTER).findings
    assert lesion.position_mm == pytest.approx(centre, abs=0.7)
    assert (lesion.kind, lesion.diameter_mm) == (kind, pytest.approx(diameter, abs=2.5))


@pytest.mark.parametrize(("centre", "expected_count"), [((0, -10, -5), 1), ((0, -72, -5), 0)])
def test_detect_lesions_keeps_a_lesion_between_the_lungs_and_drops_one_in_front(chest, centre, expected_count):
    scan, lungs = chest
    tight_lungs = ct.Lungs(lungs.tight, lungs.grid)
    diseased_scan = insert_sphere(scan, centre, 20, LESION_HU)
    assert len(cad.detect_lesions(diseased_scan, tight_lungs, SEGMENTER).findings) == expected_count


def test_detect_lesions_reports_a_large_opacity_with_its_volume_and_location(chest):
    scan, lungs = chest
    result = cad.detect_lesions(insert_sphere(scan, (46, 0, -4), 60, OPACITY_HU), lungs, SEGMENTER)
    (reason,) = result.review
    assert not result.findings and "in the left lung" in reason and "middle" in reason
    assert int(reason.split()[1]) == pytest.approx(113, abs=15)


@pytest.mark.parametrize(("core_diameter", "expected_counts"), [(0, (0, 1)), (22, (1, 0))])
def test_detect_lesions_reports_a_mixed_region_as_one_lesion_or_one_opacity(chest, core_diameter, expected_counts):
    def predict_with_core(volume):
        probabilities = predict_by_density(volume)
        probabilities[volume > 2400] = [0.01, 0.01, 0.97, 0.01]
        return probabilities

    scan = insert_sphere(insert_sphere(chest[0], (46, 0, -4), 50, OPACITY_HU), (46, 0, -4), core_diameter, 2800)
    result = cad.detect_lesions(scan, chest[1], cad.Segmenter(predict_with_core))
    assert (len(result.findings), len(result.review)) == expected_counts
    assert all(lesion.diameter_mm == pytest.approx(50, abs=2.5) for lesion in result.findings)


def test_segment_lesion_at_returns_only_the_lesion_at_the_position(chest):
    scan = insert_sphere(chest[0], (48, 5, 0), 50, LESION_HU)
    assert lesions.segment_lesion_at(scan, (60, 10, 5), SEGMENTER).diameter_mm == pytest.approx(50, abs=2.5)
    assert lesions.segment_lesion_at(scan, (-48, 5, 0), SEGMENTER) is None
    assert lesions.segment_lesion_at(scan, (999, 0, 0), SEGMENTER) is None


@pytest.mark.parametrize("seed", range(2))
def test_detect_lesions_finds_nothing_in_a_very_small_chest(seed):
    scan = ct.read(ct.phantom(seed, size_mm=(128, 96, 96), nodules=[(-27, 2, 5, 8)])[0])
    assert cad.detect_lesions(scan, ct.lungs(scan)) == lesions.Lesions([], ())


@given(st.floats(20, 40), st.lists(st.tuples(st.floats(-7, 7), st.floats(0.001, 1)), max_size=4))
def test_merge_lesions_reports_a_lesion_once_with_the_highest_probability(diameter, rows):
    inner = sorted((cad.Finding((x, 0, 0), 12, score) for x, score in rows), key=lambda finding: -finding.probability)
    distant = cad.Finding((80, 0, 0), 8, 0.001)
    candidates, masses = lesions.merge_lesions([*inner, distant], [build_lesion(diameter)])
    (finding,) = cad.Findings("a", tuple(candidates), 0.018, masses=tuple(masses))
    assert finding.probability == max([0.9, *(score for _, score in rows)])
    assert finding.is_probable and finding.mask is not None and distant in candidates


def test_merge_lesions_keeps_a_probable_candidate_probable_inside_an_uncertain_mass():
    _, (mass,) = lesions.merge_lesions([cad.Finding((3, 0, 0), 25, 0.8)], [build_lesion(35, 0.03)])
    assert (mass.probability, mass.confidence) == (0.8, "probable")


@pytest.mark.slow
@pytest.mark.parametrize("diameter", [22, 29, 36])
def test_cascade_reports_a_lesion_near_30_mm_once_and_in_full(real_series, diameter):
    centre = (-75, 30, -150)
    scan = insert_sphere(ct.read(real_series), centre, diameter, 35)
    cascade = cad.Cascade(cad.Detector(lambda volume: np.empty((0, 5)), 4, 0), meter=cad.view("nodule_meter"))
    rows = np.array([(-79, 30, -150, 18, 0.95), (-70, 32, -147, 16, 0.9)])
    findings = cascade.build_findings(scan, ct.lungs(scan), rows)
    (finding,) = (finding for finding in findings if finding.side == "right")
    assert finding.mean_mm == pytest.approx(diameter, abs=2.5)
