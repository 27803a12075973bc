import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from keras_nodules import cad, clinical, ct
from keras_nodules.cad import characterization, measurement
from keras_nodules.cad.masks import Mask
from keras_nodules.ct import diameters
from keras_nodules.errors import InputError, UsageError

CENTRE = (23.3, 23.7, 23.4)


def build_sphere_scan(*layers, blur=0.6, noise=30, size=48, centre=CENTRE):
    """Returns a scan of lung with concentric spheres. Each of `layers` is a diameter and its HU."""
    radius = np.linalg.norm(np.moveaxis(np.indices((size,) * 3), 0, -1) - centre[::-1], axis=-1)
    voxels = np.full(radius.shape, -860.0)
    for diameter, hu in layers:
        voxels += np.clip(diameter / 2 - radius + 0.5, 0, 1) * (hu - voxels)
    voxels = ndimage.gaussian_filter(voxels, blur) + np.random.default_rng(0).normal(0, noise, voxels.shape)
    return ct.Scan(voxels.astype(np.int16), ct.Grid((0, 0, 0)))


def measure_position(scan, position=CENTRE):
    return cad.measure(scan, [position], {"meter": cad.view("nodule_meter")})[0]


@given(st.floats(4, 18), st.floats(0.4, 0.9), st.floats(0, np.pi))
@settings(derandomize=True, max_examples=30, deadline=None)
def test_measure_axes_recovers_ellipse_axes_at_any_angle(radius, ratio, angle):
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    points = (np.moveaxis(np.indices((40, 40)), 0, -1) - 19.3) @ rotation / (radius, radius * ratio)
    planes = [scale - np.linalg.norm(points, axis=-1) for scale in (0.7, 1, 0.8)]
    assert diameters.measure_axes(map(diameters.extract_contour, planes)) == pytest.approx(
        (2 * radius, 2 * radius * ratio), abs=0.4
    )


@pytest.mark.parametrize("diameter", [6, 12.7, 25])
def test_measure_recovers_volume_and_density_of_solid_sphere(diameter):
    finding = measure_position(build_sphere_scan((diameter, 40)))
    assert finding.volume_mm3 == pytest.approx(np.pi / 6 * diameter**3, rel=0.07)
    assert finding.volume_mm3 == finding.mask.volume_mm3
    assert finding.density_hu == pytest.approx(40, abs=25)
    # LIDC's readers draw the contour outside the blurred edge.
    assert diameter <= finding.short_mm <= finding.long_mm <= diameter + 1.5
    assert (finding.type, finding.lung_rads) == ("solid", clinical.lung_rads(finding.mean_mm, ["solid"]))


def test_measure_volume_is_stable_in_thick_noisy_slices():
    sharp, thick = (
        measure_position(build_sphere_scan((7, 40), blur=blur, noise=50)).volume_mm3 for blur in (0.5, (1.3, 0.5, 0.5))
    )
    assert thick == pytest.approx(sharp, rel=0.07)


@pytest.mark.parametrize(("diameter", "core_mm", "category"), [(12, 4, "3"), (16, 7, "4A"), (22, 10, "4B")])
def test_measure_categorizes_part_solid_nodule_by_solid_component(diameter, core_mm, category):
    finding = measure_position(build_sphere_scan((diameter, -470), (core_mm, 30)))
    assert finding.core_mm == pytest.approx(core_mm, abs=0.6)
    assert (finding.type, finding.lung_rads) == ("part-solid", category)


def test_measure_never_types_uniform_ground_glass_as_solid():
    finding = measure_position(build_sphere_scan((12, -600)))
    assert "solid" not in (finding.type, *finding.other_types)
    assert finding.density_hu == pytest.approx(-600, abs=25)


@pytest.mark.parametrize(
    ("diameter", "hu", "expected"),
    [(7, 200, ("solid", "3")), (7, 700, ("calcified", "1")), (10, 700, ("calcified", "4A"))],
)
def test_measure_nodule_overrides_type_at_calcium_density(diameter, hu, expected):
    logits = (build_sphere_scan((diameter, 40)).voxels[4:-4, 4:-4, 4:-4, None] + 410) / 40
    model_outputs = {"mask": logits, "types": np.array([1.0, 0, 0, 0]), "diameter_mm": np.array([diameter])}
    fields = measurement.measure_nodule(build_sphere_scan((diameter, hu)), CENTRE, model_outputs)
    assert (fields["type"], fields["lung_rads"]) == expected


def test_measure_nodule_reports_type_that_determines_category():
    scan = build_sphere_scan((7, -500))
    logits = (scan.voxels[4:-4, 4:-4, 4:-4, None] + 720) / 40
    model_outputs = {"mask": logits, "types": np.array([0.05, 0.25, 0.7, 0]), "diameter_mm": np.array([7.0])}
    fields = measurement.measure_nodule(scan, CENTRE, model_outputs)
    assert (fields["type"], fields["other_types"], fields["lung_rads"]) == ("part-solid", ("non-solid",), "3")


def test_measure_moves_position_to_mask_centroid():
    assert measure_position(build_sphere_scan((12, 40)), np.add(CENTRE, (3, -2, 2))).position_mm == pytest.approx(
        CENTRE, abs=0.5
    )


@pytest.mark.parametrize(
    "scan",
    [
        build_sphere_scan((12, 40), centre=(0.0, 1.0, 47.0)),
        build_sphere_scan(noise=0),
        build_sphere_scan((200, 40), noise=0),
    ],
)
def test_measure_handles_position_at_scan_corner(scan):
    finding = measure_position(scan, (0, 1, 47))
    assert scan.contains(finding.mask.positions()).all()
    assert finding.long_mm >= finding.short_mm > 0


def test_measure_rejects_missing_meter_and_position_outside_scan():
    with pytest.raises(UsageError, match="meter"):
        cad.measure(build_sphere_scan(), [CENTRE], {"meter": None})
    with pytest.raises(InputError, match="outside"):
        measure_position(build_sphere_scan(), (0, 0, 99))


def test_characterize_findings_measures_mass_from_its_mask():
    scan = build_sphere_scan((50, 35), size=64, centre=(30.0, 31.0, 32.0))
    mass = cad.Finding((30, 31, 32), 44, 0.9, kind="mass", mask=Mask(scan.voxels > -410, scan.grid))
    (mass,) = characterization.characterize_findings([mass], scan, {}, {})
    assert (mass.long_mm, mass.short_mm, mass.diameter_mm) == pytest.approx((50, 50, 50), abs=0.7)
    assert (mass.type, mass.lung_rads, mass.image) == ("solid", "4B", 32)
    assert (mass.volume_mm3, mass.density_hu) == (mass.mask.volume_mm3, pytest.approx(35, abs=3))


@pytest.mark.parametrize("diameter", [45, 80])
def test_characterize_findings_scores_mass_larger_than_patch_as_suspicious(diameter):
    scan = build_sphere_scan((diameter, 35), size=90, centre=(45.0, 45.0, 45.0))
    mass = cad.Finding((45, 45, 45), diameter, 0.9, kind="mass", mask=Mask(scan.voxels > -410, scan.grid))
    (mass,) = characterization.characterize_findings([mass], scan, {"malignancy": cad.view("cmixnet_gbm")}, {})
    assert mass.malignancy > 0.8
