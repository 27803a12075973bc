import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import data
from keras_nodules.data import folds
from keras_nodules.errors import InputError, UsageError
from keras_nodules.tables.scan_inputs import ScanInput

IMAGE = sitk.GetImageFromArray(np.random.default_rng(0).integers(-1024, -200, (24, 24, 24), np.int16))


@pytest.fixture
def prepare(tmp_path):
    """Returns a function that takes nodules as rows of id and x, and returns the failures and the shards by id."""

    def prepare_scans(scans, nodules, **options):
        table = pd.DataFrame(nodules, columns=["seriesuid", "coordX"]).assign(coordY=9, coordZ=9, diameter_mm=5)
        table.to_csv(tmp_path / "nodules.csv", index=False)
        paths = [tmp_path / name for name in scans]
        failures = data.prepare(paths, tmp_path / "shards", annotations=[tmp_path / "nodules.csv"], **options)
        has_shards = any(tmp_path.glob("shards/*.tfrecord"))
        return failures, {shard.id: shard for shard in data.Shards.open(tmp_path / "shards")} if has_shards else {}

    return prepare_scans


@pytest.fixture
def image_names(tmp_path):
    for name in "abc":
        sitk.WriteImage(IMAGE, tmp_path / f"{name}.mha")
    return ["a.mha", "b.mha", "c.mha"]


@given(st.lists(st.text(min_size=1), min_size=1, unique=True), st.integers(0, 99))
def test_assign_subsets_depends_only_on_patient_and_seed(patients, seed):
    scans = [ScanInput(f"s{index}", "", patient) for index, patient in enumerate(patients)]
    subsets_by_scan = folds.assign_subsets(scans, {}, seed)
    assert subsets_by_scan == {scan.id: folds.assign_subsets([scan], {}, seed)[scan.id] for scan in scans}


def test_compute_fold_is_uniform_and_depends_on_the_seed():
    first, second = (np.array([folds.compute_fold(f"p{index}", seed) for index in range(2000)]) for seed in (0, 1))
    assert (np.bincount(first).min() > 160, first.max(), (first == second).mean() < 0.15) == (True, 9, True)


def test_prepare_assigns_a_patients_series_to_the_existing_shards_subset(prepare, dicom, tmp_path):
    for series in ("1.2.3", "1.2.4"):
        dicom.write_series(tmp_path / series, dicom.build_slices(IMAGE, series=series))
    explicit_subset = (folds.compute_fold("7", 0) + 1) % 10
    (tmp_path / "first.csv").write_text(f"seriesuid,path,subset\ncase,1.2.3,{explicit_subset}\n")
    prepare(["first.csv"], [("case", 9)])
    failures, shards = prepare(["1.2.4"], [("1.2.4", 9)])
    header_fields = {(shard.patient, shard.subset, shard.series) for shard in shards.values()}
    assert (failures, header_fields) == ([], {("7", explicit_subset, "1.2.3"), ("7", explicit_subset, "1.2.4")})


def test_prepare_requires_overwrite_for_a_different_seed(prepare, image_names):
    def prepare_subsets(**options):
        return [shard.subset for _, shard in sorted(prepare(image_names, [("a", 9)], **options)[1].items())]

    assert prepare_subsets() == [folds.compute_fold(name, 0) for name in "abc"]
    with pytest.raises(UsageError, match="seed 0, and this run has 1"):
        prepare_subsets(seed=1)
    assert prepare_subsets(seed=1, overwrite=True) == [folds.compute_fold(name, 1) for name in "abc"]


def test_prepare_never_labels_part_of_an_annotated_series_as_nodule_free(prepare, image_names, dicom, tmp_path):
    for acquisition in (1, 2):
        slices = dicom.build_slices(IMAGE, AcquisitionNumber=acquisition)
        for instance in slices:
            instance.SOPInstanceUID += f".{acquisition}"
        dicom.write_series(tmp_path / "twice", slices)
    failures, shards = prepare(["a.mha", "twice"], [("a", 9), ("1.2.3", 9)])
    assert ([failure[-7:] for failure in failures], list(shards)) == (["1.2.3-1", "1.2.3-2"], ["a"])
    failures, shards = prepare(["twice"], [("1.2.3-1", 9)])
    assert (failures, sorted(shards), shards["1.2.3-1"].series) == ([], ["1.2.3-1", "a"], "1.2.3")


def test_prepare_rejects_annotations_without_rows(prepare, image_names, tmp_path):
    with pytest.raises(InputError, match="lists no nodule"):
        prepare(image_names, [])
    assert not (tmp_path / "shards").exists()


def test_prepare_marks_a_failed_scans_shard_stale_only_if_its_labels_changed(prepare, image_names, tmp_path):
    prepare(image_names, [("a", 9), ("b", 9)])
    (tmp_path / "b.mha").write_bytes((tmp_path / "b.mha").read_bytes()[:-99])
    failures, shards = prepare(image_names, [("a", 900), ("b", 9)])
    assert ("renamed" in failures[0], "is kept" in failures[1], sorted(shards)) == (True, True, ["b", "c"])
    assert len(list(tmp_path.glob("shards/*.stale"))) == 1
    assert prepare(["a.mha"], [("a", 10)])[1]["a"].nodules[0, 0] == 10
    assert not list(tmp_path.glob("shards/*.stale"))


def test_prepare_rejects_tables_that_do_not_match_the_scans(study, tmp_path, run_command):
    def run_prepare(scans, annotations=study / "annotations.csv", *flags):
        return run_command("prepare", scans, f"--annotations={annotations}", f"--output={tmp_path / 'out'}", *flags)

    scan_directory, candidates = study / "subset0", f"--candidates={study / 'candidates.csv'}"
    status, _, errors = run_prepare(scan_directory, study / "annotations.csv", candidates)
    assert (status, "line 15" in errors) == (1, True)
    assert run_prepare(scan_directory, study / "annotations.csv", candidates, "--skip_unknown")[0] == 0

    table = pd.read_csv(study / "annotations.csv")
    table.assign(seriesuid="other").to_csv(tmp_path / "other.csv", index=False)
    assert run_prepare(scan_directory, tmp_path / "other.csv")[0] == 1
    table.assign(coordX=300).to_csv(tmp_path / "voxels.csv", index=False)
    status, _, errors = run_prepare(scan_directory, tmp_path / "voxels.csv")
    assert (status, "voxels.csv" in errors, "outside" in errors) == (1, True, True)
