"""The classification of a change in size, with a measurement model that thresholds the patch."""

import dataclasses
import math

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import cad, clinical, ct
from keras_nodules.cad import changes, characterization, growth, matching, resolution
from keras_nodules.clinical import Nodule, Visit
from keras_nodules.report import comparison
from keras_nodules.store import serialization

CENTRE_MM = (30.0, 30.0, 30.0)


def segment_by_threshold(patch):
    """Overestimates a blurred nodule, as the real model does."""
    return {
        "mask": (patch + 700) / 20,
        "types": np.tile([1.0, 0, 0, 0], (len(patch), 1)),
        "diameter_mm": np.full((len(patch), 1), 8.0),
    }


METER = cad.PatchModel(segment_by_threshold)


def build_scan(diameter_mm, slice_mm):
    distances = np.linalg.norm(np.indices((60, 60, 60)).T - CENTRE_MM, axis=-1)
    voxels = -850 + 880 * np.clip(diameter_mm / 2 + 0.5 - distances, 0, 1)
    image = sitk.GetImageFromArray(voxels.reshape(-1, slice_mm, 60, 60).mean(axis=1).astype(np.int16))
    image.SetSpacing((1, 1, slice_mm))
    image.SetOrigin((0, 0, (slice_mm - 1) / 2))
    return ct.read(image)


def measure_finding(scan):
    return characterization.characterize_findings([cad.Finding(CENTRE_MM, 8, 0.9)], scan, {"meter": METER}, {})[0]


def measure_change(prior_scan, scan, prior=None):
    prior, current = prior or measure_finding(prior_scan), measure_finding(scan)
    history = (Visit(90, prior.to_nodule(), prior.lung_rads),)
    return current, *growth.measure_change(
        matching.Match(prior, current, np.zeros(3), ""), prior_scan, scan, history, METER
    )


def build_changes(before, after, change, history, note=""):
    findings = cad.Findings("b", (after,), 0.02)
    nodule = cad.Change(change, before, after, None, 1, 1, "1.2", None, history, note)
    return changes.apply_changes(cad.Changes("a", findings, 90, 1, (nodule,), ()), findings)


@pytest.mark.parametrize("slices_mm", [(5, 1), (1, 5)])
def test_slice_spacing_alone_gives_no_change(slices_mm):
    prior_scan, scan = (build_scan(6, slice_mm) for slice_mm in slices_mm)
    current, change, _, history = measure_change(prior_scan, scan)
    assert measure_finding(prior_scan).mean_mm != pytest.approx(current.mean_mm, abs=0.3)
    assert change == "stable"
    assert history[-1].nodule.size_mm == pytest.approx(current.mean_mm, abs=0.11)
    assert history[-1].nodule.volume_mm3 == pytest.approx(current.volume_mm3, rel=0.05)


@pytest.mark.parametrize("slices_mm", [(5, 1), (1, 5), (1, 1)])
@pytest.mark.parametrize(("diameters_mm", "expected"), [((6, 7.6), "grown"), ((7.6, 6), "shrunk")])
def test_doubling_is_found_at_any_slice_spacing(slices_mm, diameters_mm, expected):
    assert measure_change(*map(build_scan, diameters_mm, slices_mm))[1] == expected


def test_different_segmentation_of_same_tissue_is_indeterminate():
    scan = build_scan(10, 1)
    _, change, note, _ = measure_change(scan, scan, prior=measure_finding(build_scan(7, 1)))
    assert (change, "as much tissue" in note) == ("", True)


@pytest.mark.parametrize(
    ("prior", "current", "expected"),
    [
        ((21.2, 3000), (20.2, 4000), ""),
        ((10, 500), (12, 520), ""),
        ((10, 500), (10.8, 625), "grown"),
        ((10, 500), (10.8, 620), "stable"),
        ((10, 500), (9.3, 360), "shrunk"),
        ((3, 14), (3.3, 19), "stable"),
    ],
)
def test_classify_sizes_requires_volume_and_axes_to_agree(prior, current, expected):
    assert growth.classify_sizes(*(Nodule(mm, volume_mm3=mm3) for mm, mm3 in (prior, current))) == expected


@given(st.integers(30, 300), st.integers(30, 300), st.floats(0.3, 3))
def test_reported_measurements_never_contradict_change(prior_tenths, current_tenths, volume_ratio):
    prior = Nodule(prior_tenths / 10, volume_mm3=math.pi / 6 * (prior_tenths / 10) ** 3)
    after = cad.Finding(CENTRE_MM, current_tenths / 10, 0.9, type="solid", volume_mm3=prior.volume_mm3 * volume_ratio)
    change = growth.classify_sizes(prior, after.to_nodule())
    [nodule] = build_changes(after, after, change, (Visit(90, prior, "2"),))
    if change == "stable":
        assert abs(nodule.volume_change_percent) <= abs(nodule.volume_limit_percent) + 1e-9
    elif change:
        assert abs(nodule.volume_change_percent) >= abs(nodule.volume_limit_percent) - 1e-9
        assert (nodule.volume_change_percent > 0) == (nodule.mean_change_mm > 0) == (change == "grown")
    else:
        assert nodule.volume_change_percent is nodule.doubling_days is None


@pytest.mark.parametrize(("change", "expected"), [("stable", "2"), ("grown", "3"), ("", "2")])
def test_small_step_across_size_limit_raises_category_only_with_growth(change, expected):
    assert clinical.compute_follow_up_category(Nodule(6.1), [Visit(90, Nodule(5.8), "2")], change) == expected


@pytest.mark.parametrize(("prior_probability", "expected"), [(0.9, ("probable", "3")), (0.05, ("uncertain", "1"))])
def test_nodule_that_was_probable_stays_probable(prior_probability, expected):
    before, after = (cad.Finding(CENTRE_MM, 9, value, type="solid") for value in (prior_probability, 0.05))
    findings = build_changes(before, after, "stable", (Visit(90, before.to_nodule(), "4A"),)).findings
    assert (findings[0].confidence, findings.lung_rads, findings.lung_rads_if_confirmed) == (*expected, "3")


def test_uncertain_nodule_has_change_only_if_confirmed():
    before, after = (cad.Finding(CENTRE_MM, size_mm, 0.05, type="solid") for size_mm in (4.1, 7.5))
    result = build_changes(before, after, "grown", (Visit(90, before.to_nodule(), "2"),))
    [nodule] = result
    assert (nodule.change, nodule.change_if_confirmed, nodule.lung_rads) == ("", "grown", "4A")
    assert (result.lung_rads, "Confirm or reject finding 1" in result.next_step) == ("1", True)
    assert "grown if confirmed" in comparison.render_page(result, [[None, None]])
    assert serialization.deserialize_changes(serialization.serialize_changes(result), result.findings) == result
    accepted = cad.Findings("b", (dataclasses.replace(after, confidence="probable"),), 0.02)
    [confirmed] = changes.apply_changes(result, accepted)
    assert (confirmed.change, confirmed.change_if_confirmed, confirmed.note) == ("grown", "", "")


def test_page_and_table_show_adjusted_prior_and_limit():
    prior_scan, scan = build_scan(6, 5), build_scan(6, 1)
    current, change, _, history = measure_change(prior_scan, scan)
    before, after = (dataclasses.replace(finding, core_mm=0.0) for finding in (measure_finding(prior_scan), current))
    result = build_changes(before, after, change, history, resolution.describe_differences(prior_scan, scan))
    page = comparison.render_page(result, [[None, None]])
    assert f"{history[-1].nodule.size_mm:.1f} mm*" in page
    assert "The slices differ (5 mm, then 1 mm)." in page
    assert ("<small>limit " in page, "Solid component" in page) == (True, False)
    assert result.table()["adjusted_prior_mean_mm"].tolist() == [history[-1].nodule.size_mm]


def test_describe_differences_names_kernels(tmp_path, dicom):
    image = ct.phantom(size_mm=(60, 60, 40), nodules=[])[0]
    for index, kernel in enumerate(["SOFT", ["Br64", "3"]]):
        dicom.write_series(tmp_path / str(index), dicom.build_slices(image, ConvolutionKernel=kernel))
    prior_scan, scan = ct.read(tmp_path / "0"), ct.read(tmp_path / "1")
    assert resolution.describe_differences(prior_scan, scan) == "The kernels differ (SOFT, then Br64 3)."
    assert resolution.describe_differences(scan, scan) == ""


def test_stored_segmentation_mismatch_is_not_read_as_growth():
    before, after = (cad.Finding(CENTRE_MM, size_mm, 0.9, type="solid") for size_mm in (8, 11))
    note = "Its two outlines differ, but both dates show about as much tissue there."
    stored = build_changes(before, after, "stable", (Visit(90, before.to_nodule(), "4A"),), note)
    restored = serialization.deserialize_changes(serialization.serialize_changes(stored), stored.findings)
    [nodule] = changes.apply_changes(restored, stored.findings)
    assert (nodule.change, nodule.lung_rads) == ("", "4A")
