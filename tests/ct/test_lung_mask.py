import csv

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from keras_nodules import ct
from keras_nodules.ct import lung_segmentation, morphology
from keras_nodules.errors import InputError

SIZE = (180, 130, 120)
WALL = 67  # the x of the left lung's outer edge
LEFT, RIGHT, TRACHEA = (40, 0, -5), (-40, 0, -5), (0, 0, 45)
NODULES = [(WALL - 3, 0, -3, 24), (-14, 0, -10, 14), (-40, 10, 0, 28)]  # on the pleura, at the hilum, free


@pytest.fixture(scope="module")
def chest():
    return ct.read(ct.phantom(size_mm=SIZE, nodules=NODULES)[0])


@pytest.fixture(scope="module")
def healthy():
    return ct.read(ct.phantom(nodules=[])[0])


def pad_with_air(scan, padding):
    """Returns the scan padded with air, and the world x, y and z of its voxels."""
    voxels = np.pad(scan.voxels, padding, constant_values=-1000)
    scan = ct.Scan(voxels, scan.grid.shift_origin([-before for before, _ in np.broadcast_to(padding, (3, 2))]))
    z, y, x = (
        index + start
        for index, start in zip(np.indices(voxels.shape, sparse=True), scan.grid.origin[::-1], strict=True)
    )
    return scan, x, y, z


def fill_region(scan, region, value):
    np.copyto(scan.voxels, value, where=region)


def test_phantom_is_deterministic_and_returns_nodule_positions():
    (image, nodules), (repeated, _), (other, _) = (ct.phantom(seed, size_mm=(128, 96, 96)) for seed in (1, 1, 2))
    assert sitk.Hash(image) == sitk.Hash(repeated) != sitk.Hash(other)
    scan = ct.read(image)
    assert nodules.shape == (3, 4)
    assert ct.patches(scan, nodules[:, :3], 3).min() > -100
    assert ct.lungs(scan).contains(nodules[:, :3]).all()


def test_lungs_include_juxtapleural_and_hilar_nodules(chest):
    lungs = ct.lungs(chest)
    assert lungs.contains(np.array(NODULES)[:, :3]).all()
    assert not lungs.contains([TRACHEA, (0, 50, 0), (85, 60, 0), (900, 0, 0)]).any()


def test_lungs_assign_sides_and_zones(chest):
    lungs = ct.lungs(chest)
    positions = [(40, 0, 30), (-40, 0, -5), (40, 0, -40)]
    assert lungs.sides(positions) == ["left", "right", "left"]
    assert lungs.zones(positions) == ["upper", "middle", "lower"]


def test_lungs_exclude_hollow_table_bowel_gas_and_open_airway(chest):
    scan, x, y, z = pad_with_air(chest, [(50, 0), (0, 50), (0, 0)])
    scan.voxels[:50] = scan.voxels[50]
    fill_region(scan, (abs(x) < 85) & (y > 58) & (y < 110), 200)
    fill_region(scan, (abs(x) < 77) & (y > 66) & (y < 102), -990)
    fill_region(scan, x**2 + y**2 + (z + 85) ** 2 < 24**2, -995)
    fill_region(scan, (abs(x) < 4) & (y < 0) & (z > 52), -1000)
    inside = ct.lungs(scan).contains([LEFT, RIGHT, (0, 85, 0), (0, 0, -85), (85, -60, 0), (0, -60, 56)])
    assert inside.tolist() == [True, True, False, False, False, False]


def test_lungs_exclude_foam_filled_table(chest):
    scan, x, y, _ = pad_with_air(chest, [(0, 0), (0, 50), (0, 0)])
    fill_region(scan, (abs(x) < 85) & (y > 62) & (y < 110), 200)
    fill_region(scan, (abs(x) < 82) & (y > 65) & (y < 107), -930)
    assert ct.lungs(scan).contains([LEFT, (0, 85, 0)]).tolist() == [True, False]


@pytest.mark.parametrize("box", [np.s_[:, :, 35:-35], np.s_[:, 40:, :], np.s_[45:75, :, :], np.s_[:, 35:-35, 35:-35]])
def test_lungs_are_segmented_when_truncated_by_image_edge(box, chest):
    assert ct.lungs(chest.crop(box)).contains([LEFT, RIGHT, (52, 20, -5)]).all()


@pytest.mark.parametrize(("radius", "padding"), [(55, ct.AIR), (63, ct.AIR), (60, -1000)])
def test_lungs_are_segmented_when_truncated_by_round_field_of_view(radius, padding, chest):
    scan, x, y, _ = pad_with_air(chest, 0)
    fill_region(scan, np.hypot(x, y) > radius, padding)
    assert ct.lungs(scan).contains([LEFT, RIGHT, (-52, 0, -20), (80, 55, 0)]).tolist() == [True, True, True, False]


def test_lungs_report_missing_lung(chest):
    scan, x, y, _ = pad_with_air(chest, 0)
    fill_region(scan, (x > 5) & (x < 70) & (abs(y) < 43), 30)
    lungs = ct.lungs(scan)
    assert lungs.contains([LEFT, RIGHT]).tolist() == [False, True]
    assert lungs.sides([RIGHT, (-15, 0, -5)]) == ["right", "right"]
    assert_review(lungs, "no left lung was found")


def assert_review(lungs, *prefixes):
    assert len(lungs.review) == len(prefixes), lungs.review
    assert all(map(str.startswith, lungs.review, prefixes)), lungs.review


@pytest.mark.parametrize("size", [(128, 96, 96), SIZE, (260, 190, 200)])
def test_lungs_report_nothing_for_complete_phantom(size):
    assert_review(ct.lungs(ct.read(ct.phantom(size_mm=size)[0])))


@pytest.mark.parametrize(
    ("box", "reasons"),
    [
        (np.s_[:80, :, :], ["the top of both lungs"]),
        (np.s_[30:, :, :], ["the base of both lungs"]),
        (np.s_[45:75, :, :], ["the top of both lungs", "the base of both lungs"]),
        (np.s_[:, :, 40:], ["the field of view truncates part of the right lung"]),
    ],
)
def test_lungs_report_truncated_edges(box, reasons, chest):
    assert_review(ct.lungs(chest.crop(box)), *reasons)


@pytest.mark.parametrize(("air_hu", "noise_hu"), [(-1000, 10), (-980, 80)])
def test_lungs_report_pneumothorax(air_hu, noise_hu, chest):
    scan, x, y, z = pad_with_air(chest, 0)
    pleural_space = ct.lungs(scan).on(scan, widened=False) & (x > 0) & (np.sqrt((x - 15) ** 2 + y**2 + z**2) > 36)
    scan.voxels[pleural_space] = np.random.default_rng(0).normal(air_hu, noise_hu, pleural_space.sum())
    (reason,) = ct.lungs(scan).review
    assert reason.startswith("the left hemithorax")
    assert "pneumothorax" in reason


def test_lungs_do_not_report_diffuse_emphysema_as_pneumothorax(healthy):
    scan, x, y, z = pad_with_air(healthy, 0)
    emphysema_hu = (-960 + 20 * np.sin(x / 15) * np.sin(y / 15) * np.sin(z / 15)).astype(np.int16)
    fill_region(scan, ct.lungs(scan).on(scan, widened=False) & (scan.voxels < -600), emphysema_hu)
    assert_review(ct.lungs(scan))


@pytest.mark.parametrize(("amplitude", "frequency"), [(0, 40), (40, 40), (300, 15), (300, 70)])
def test_lungs_report_metal_only_with_strong_streaks(amplitude, frequency, healthy):
    scan, x, y, z = pad_with_air(healthy, 0)
    streaks = (amplitude * np.sin(frequency * np.arctan2(y - 55, x)) * (abs(z) < 6)).astype(np.int16)
    scan.voxels[:] = np.maximum(scan.voxels + streaks, ct.AIR)
    fill_region(scan, (np.hypot(x, y - 55) < 5) & (abs(z) < 6), 3071)
    assert any("from metal" in reason for reason in ct.lungs(scan).review) == (amplitude == 300)


def test_segment_lungs_splits_lungs_that_erosion_cannot_separate():
    z, y, x = np.indices((50, 50, 70))
    lungs = np.hypot(np.hypot(z - 25, y - 25), abs(x - 35) - 17) < 17
    bridge = (np.hypot(z - 25, y - 25) < 10) & (abs(x - 35) < 17)
    coarse = np.pad(np.where(lungs | bridge, -700.0, 30), 6, constant_values=30)
    right, left = lung_segmentation.segment_lungs(coarse, coarse > 0, np.ones(coarse.shape, bool))
    assert left.sum() == pytest.approx(right.sum(), rel=0.15)


@pytest.mark.parametrize("value", [ct.AIR, -1000, -850, 40])
def test_lungs_reject_scan_without_lungs(value):
    with pytest.raises(InputError, match="belly: no lungs found"):
        ct.lungs(ct.Scan(np.full((60, 61, 62), value, np.int16), ct.Grid((0, 0, 0)), "belly"))


def test_box_and_upsampled_mask_agree_with_contains():
    scan = ct.Scan(np.zeros((20, 20, 20), np.int16), ct.Grid((0, 0, 0)))
    mask = np.zeros((5, 5, 5), bool)
    mask[1:3, 0, 2:] = True
    lungs = ct.Lungs(mask, ct.Grid((1, 1, 1), 3))
    assert lungs.box(scan) == np.s_[3:9, 0:3, 6:15]
    assert lungs.box(scan, margin_mm=6) == np.s_[0:15, 0:9, 0:20]
    positions = scan.grid.to_world(np.argwhere(scan.voxels == 0))
    np.testing.assert_array_equal(lungs.on(scan).ravel(), lungs.contains(positions))


@given(st.integers(0, 99), st.floats(1, 6))
def test_dilate_matches_euclidean_distance_transform(seed, radius):
    mask = np.random.default_rng(seed).random((4, 12, 15)) < 0.02
    np.testing.assert_array_equal(morphology.dilate(mask, radius), ndimage.distance_transform_edt(~mask) <= radius)


def insert_mass(scan, centre, diameter):
    scan, x, y, z = pad_with_air(scan, 0)
    fill_region(scan, (x - centre[0]) ** 2 + (y - centre[1]) ** 2 + (z - centre[2]) ** 2 < (diameter / 2) ** 2, 35)
    return scan


def assert_single_mass(scan, centre, diameter):
    scan = insert_mass(scan, centre, diameter)
    positions, diameters = ct.masses(scan, ct.lungs(scan))
    assert diameters == pytest.approx([diameter], rel=0.2)
    assert np.linalg.norm(positions[0] - centre) < diameter / 4


@pytest.mark.parametrize(("x", "diameter"), [(55, 40), (55, 60), (80, 40), (75, 60), (94, 40), (94, 60)])
def test_masses_detects_parenchymal_and_pleural_masses(x, diameter, healthy):
    assert_single_mass(healthy, (x, 0, -5), diameter)


def test_masses_ignores_nodules(chest, healthy):
    assert [len(ct.masses(scan, ct.lungs(scan))[0]) for scan in (chest, healthy)] == [0, 0]


@pytest.fixture(scope="module")
def real_scan(real_series):
    return ct.read(real_series)


def test_lungs_match_reference_mask_on_real_scan(real_scan, real_data):
    lungs = ct.lungs(real_scan)
    predicted = lungs.on(real_scan, widened=False)
    reference = ct.read_mask(real_data / "lidc" / "lung_masks" / "LIDC-IDRI-0001.nii.gz", real_scan, labels=(3, 4))
    assert 2 * (predicted & reference).sum() / (predicted.sum() + reference.sum()) > 0.97
    with (real_data / "lidc" / "scans_annotations.csv").open() as table:
        (nodule,) = (row[1:4] for row in csv.reader(table) if row[0] == real_scan.id)
    assert lungs.contains([nodule]).all()
    assert len(ct.masses(real_scan, lungs)[0]) == 0
    assert_review(lungs)


@pytest.fixture(scope="module")
def real_lungs(real_scan):
    return ct.lungs(real_scan)


@pytest.mark.parametrize(
    ("side", "region", "transform", "reason"),
    [
        (1, lambda y, z: True, lambda hu: hu * 0.4 - 30, "much of the left lung has ground-glass"),
        (-1, lambda y, z: True, lambda hu: hu * 0.4 - 30, "much of the right lung has ground-glass"),
        (1, lambda y, z: z < -90, lambda hu: 30, "most of the left lung is non-aerated"),
        (-1, lambda y, z: z > -85, lambda hu: 30, "the top of the right lung is non-aerated"),
        (-1, lambda y, z: y > 72, lambda hu: 10, "the right lung does not reach the posterior ribs"),
    ],
)
def test_lungs_report_opacified_or_non_aerated_lung(side, region, transform, reason, real_scan, real_lungs):
    scan, _, y, z = pad_with_air(real_scan.crop(real_lungs.box(real_scan, 20)), 0)
    lung_mask = real_lungs.left if side > 0 else real_lungs.unwidened & ~real_lungs.left
    diseased = ct.Lungs(morphology.dilate(lung_mask, 1), real_lungs.grid).on(scan) & (scan.voxels < -300) & region(y, z)
    scan.voxels[diseased] = transform(scan.voxels[diseased])
    lungs = ct.lungs(scan)
    assert_review(lungs, reason)
    if "ground-glass" in reason:
        assert lungs.unwidened.sum() == pytest.approx(real_lungs.unwidened.sum(), rel=0.05)


@pytest.mark.parametrize(("aeration", "deviation", "patch_cells"), [(0.55, 0.2, 2), (0.45, 0.25, 4)])
def test_lungs_segment_bilateral_patchy_ground_glass(aeration, deviation, patch_cells, real_scan, real_lungs):
    scan, *_ = pad_with_air(real_scan, 0)
    texture = ndimage.uniform_filter(np.random.default_rng(0).normal(size=real_lungs.mask.shape), patch_cells)
    diseased = real_lungs.on(scan, widened=False)
    cells = np.rint(real_lungs.grid.to_index(scan.grid.to_world(np.argwhere(diseased)))).astype(int)
    scan.voxels[diseased] = scan.voxels[diseased] * (aeration + deviation * texture / texture.std())[*cells.T].clip(
        0, 1
    )
    lungs = ct.lungs(scan)
    assert_review(lungs, "much of both lungs has ground-glass")
    assert lungs.left.sum() == pytest.approx(real_lungs.left.sum(), rel=0.2)
    assert lungs.unwidened.sum() == pytest.approx(real_lungs.unwidened.sum(), rel=0.2)


@pytest.mark.parametrize(
    ("is_elevated", "reasons"), [(True, []), (False, ["the base of the left lung may be non-aer"])]
)
def test_lungs_distinguish_high_diaphragm_from_non_aerated_base(is_elevated, reasons, real_scan, real_lungs):
    scan, x, _, z = pad_with_air(real_scan, 0)
    start = real_lungs.box(scan)[0].start
    left_side = scan.voxels[:, :, np.searchsorted(x.ravel(), 5) :]
    if is_elevated:  # Compresses the lowest 180 mm of the left side to 120 mm.
        left_side[start : start + 180] = left_side[start + np.r_[[0] * 60, np.arange(120) * 3 // 2]]
    else:
        fill_region(scan, real_lungs.on(scan) & (x > 5) & (z < scan.grid.origin[2] + start + 85), 30)
    lungs = ct.lungs(scan)
    right_base, left_base = (
        np.percentile(np.nonzero(lung)[0], 2) for lung in (lungs.unwidened & ~lungs.left, lungs.left)
    )
    assert (left_base - right_base) * lungs.grid.spacing > 45
    assert_review(lungs, *reasons)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda voxels: voxels[::3], "the lungs are 2"),  # 3 mm slices, read as 1 mm
        (lambda voxels: voxels[:, ::-1, ::-1], "the spine is anterior"),
        (lambda voxels: voxels[::-1], "the lungs are widest at the top"),
    ],
)
def test_lungs_report_implausible_proportions(transform, reason, real_scan):
    assert_review(ct.lungs(ct.Scan(transform(real_scan.voxels), ct.Grid((0, 0, 0)))), reason)


def test_lungs_are_invariant_to_noise_and_table_position(real_scan, real_lungs):
    noise = np.random.default_rng(0).integers(-150, 150, real_scan.voxels.shape, np.int16)
    lungs = ct.lungs(ct.Scan((real_scan.voxels + noise)[:, ::-1], real_scan.grid))
    assert lungs.unwidened.sum() == pytest.approx(real_lungs.unwidened.sum(), rel=0.02)
    assert_review(lungs, "the spine is anterior")


def test_lungs_report_round_field_of_view_on_real_scan(real_scan, real_lungs):
    scan, x, y, _ = pad_with_air(real_scan, 0)
    field_of_view = np.hypot(x - 10, y - 10) < 95
    fill_region(scan, ~field_of_view, ct.AIR)
    lungs = ct.lungs(scan)
    expected = (real_lungs.on(real_scan, widened=False) & field_of_view).sum()
    assert (lungs.on(scan, widened=False) & field_of_view).sum() == pytest.approx(expected, rel=0.05)
    assert_review(lungs, "the field of view truncates part of both lungs")
    assert lungs.is_at_truncation(scan, [(-82, 10, -130), (-60, 10, -130)], [6, 6]).tolist() == [True, False]
    assert len(ct.masses(scan, lungs)[0]) == 0


def test_lungs_reject_real_abdomen(real_scan):
    with pytest.raises(InputError, match="no lungs found"):
        ct.lungs(real_scan.crop(np.s_[:45, :, :]))


@pytest.mark.parametrize(("centre", "diameter"), [((-70, 30, -130), 40), ((-85, 30, -150), 60), ((-65, -15, -195), 95)])
def test_masses_detects_mass_in_real_scan(centre, diameter, real_scan):
    assert_single_mass(real_scan, centre, diameter)


def test_masses_detects_mass_that_lies_mostly_in_the_chest_wall(real_scan):
    """Its outer part is not segmented, so it measures less than its 60 mm."""
    scan = insert_mass(real_scan, (-115, 30, -150), 60)
    (position,), (diameter,) = ct.masses(scan, ct.lungs(scan))
    assert np.linalg.norm(position - (-115, 30, -150)) < 15 and 40 < diameter < 72


@pytest.mark.parametrize(("box", "side"), [(np.s_[:, :, :175], "right"), (np.s_[:, :, 175:], "left")])
def test_lungs_assign_side_in_half_chest(box, side, real_scan):
    lungs = ct.lungs(real_scan.crop(box))
    assert set(lungs.sides(lungs.grid.to_world(np.argwhere(lungs.unwidened)[::5000]))) == {side}
    assert lungs.review
