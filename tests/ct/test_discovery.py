import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from keras_nodules import ct
from keras_nodules.ct.io import discovery, validation


def delete_tags(dataset, *keywords):
    for keyword in keywords:
        delattr(dataset, keyword)
    return dataset


@pytest.fixture
def study(image, dicom, tmp_path):
    directory = tmp_path / "study"
    dicom.write_series(directory / "a" / "b", dicom.build_slices(image) + dicom.build_slices(image + 1, series="1.2.4"))
    dicom.write_series(directory / "a", dicom.build_slices(image, series="1.2.5")[::3])
    dicom.write_series(
        directory / "a", dicom.build_slices(image, series="1.2.6", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:2]
    )
    dicom.write_series(directory / "pet", dicom.build_slices(image, series="1.2.7", Modality="PT"))
    screen = dicom.build_slices(image, series="1.2.8", SOPClassUID=uid.SecondaryCaptureImageStorage)[0]
    dose = dicom.build_slices(image, series="1.2.9", SOPClassUID=uid.XRayRadiationDoseSRStorage, Modality="SR")[0]
    dicom.write_series(directory, [delete_tags(screen, "ImagePositionPatient"), delete_tags(dose, "Rows", "PixelData")])
    shutil.copy(pydicom.data.get_testdata_file("DICOMDIR", download=False), directory)
    (directory / "069.xml").write_text("<LidcReadMessage/>")
    (directory / "._IM0.dcm").write_text("left by macOS")
    return directory


@pytest.mark.parametrize("zipped", [False, True])
def test_find_reports_skipped_entries_with_reasons(zipped, study, assert_same):
    sources, skipped = ct.find(shutil.make_archive(study, "zip", study) if zipped else study)
    assert sorted(source.id for source in sources) == ["1.2.3", "1.2.4"]
    assert_same(min(sources, key=lambda source: source.id))
    causes = ["too thick", "scout", "PET", "screen capture", "Dose SR", "Directory", "not DICOM"]
    assert sorted(cause for entry in skipped for cause in causes if cause in entry.reason) == sorted(causes)
    assert [entry.failed for entry in skipped] == [False] * len(causes)


def test_read_rejects_multiple_series_and_lists_them(study, assert_rejected):
    assert_rejected(study, r"2 scans, not one \[1\.2\.[34], 1\.2\.[34]")


def test_find_fails_unsupported_study_and_incomplete_series(study, image, dicom):
    dicom.write_series(
        study / "other", dicom.build_slices(image, series="1.3.1", StudyInstanceUID="1.3", Modality="MR")
    )
    dicom.write_series(
        study / "gap", [dataset for k, dataset in enumerate(dicom.build_slices(image, series="1.2.10")) if k != 5]
    )
    assert sorted(entry.id for entry in ct.find(study)[1] if entry.failed) == ["1.2.10", "1.3.1"]


def test_list_entries_skips_overlays_and_private_objects(image, dicom, tmp_path):
    raw = dicom.build_slices(image, series="1.3", SOPClassUID="1.3.12.2.1107.5.9.1")[0]
    dicom.write_series(
        tmp_path, [delete_tags(raw, "Rows", "PixelData"), *dicom.build_slices(image, series="1.4", Modality="SEG")]
    )
    assert sorted((entry.reason, entry.failed) for entry in discovery.list_entries(tmp_path)[1]) == [
        ("a segmentation", False),
        ("not an image (private data)", False),
    ]


@pytest.mark.parametrize("kind", ["thick", "projection", "coronal"])
@pytest.mark.parametrize(("thin", "failed"), [(np.s_[:20], True), (np.s_[40:], True), (np.s_[2:52], False)])
def test_find_fails_unsupported_series_unless_lungs_are_covered(thin, failed, kind, body, dicom, tmp_path):
    longer = sitk.ConstantPad(body, (0, 0, 30), (0, 0, 0), 40)
    other = {
        "thick": lambda: dicom.build_slices(longer, series="1.5")[::3],
        "projection": lambda: dicom.build_slices(longer, series="1.5", ImageType=["DERIVED", "SECONDARY", "MIP"]),
        "coronal": lambda: dicom.build_slices(sitk.DICOMOrient(longer, "LIP"), series="1.5")[::4],
    }
    dicom.write_series(tmp_path, other[kind]() + dicom.build_slices(body)[thin])
    (source,), (skipped,) = ct.find(tmp_path)
    assert (source.id, skipped.id, skipped.failed) == ("1.2.3", "1.5", failed)


@pytest.mark.parametrize(
    ("original", "expected_ids"),
    [(np.s_[:], ["1.2.3"]), (np.s_[::2], ["1.2.3", "1.5"]), (np.s_[:20], ["1.2.3", "1.5"])],
)
def test_find_skips_only_redundant_reformats(original, expected_ids, body, dicom, tmp_path):
    coronal = dicom.build_slices(sitk.DICOMOrient(body, "LIP"), series="1.5", ImageType=["DERIVED", "SECONDARY", "MPR"])
    dicom.write_series(tmp_path, coronal + dicom.build_slices(body)[original])
    sources, skipped = ct.find(tmp_path)
    assert sorted(source.id for source in sources) == expected_ids
    assert not any(entry.failed for entry in skipped)


def test_read_rejects_series_with_two_patients(image, dicom, tmp_path, assert_rejected):
    dicom.write_series(tmp_path, dicom.build_slices(image)[:6] + dicom.build_slices(image, PatientID="8")[6:])
    assert_rejected(tmp_path, "different patients")


@pytest.mark.parametrize("shift", [0, 1.25])
def test_find_splits_series_by_acquisition_number(shift, image, dicom, tmp_path, assert_same):
    later = dicom.build_slices(image + 5, AcquisitionNumber=2)
    for dataset in later:
        dataset.ImagePositionPatient[2] += shift
    dicom.write_series(tmp_path, later + dicom.build_slices(image, AcquisitionNumber=1))
    sources, _ = ct.find(tmp_path)
    assert [source.id for source in sources] == ["1.2.3-1", "1.2.3-2"]
    assert_same(sources[0])


def test_read_rejects_indistinguishable_acquisitions(image, dicom, tmp_path, assert_rejected):
    dicom.write_series(tmp_path, dicom.build_slices(image) + dicom.build_slices(image + 5))
    assert_rejected(tmp_path, "two acquisitions are mixed")


def test_read_joins_step_and_shoot_slabs(image, dicom, tmp_path, assert_same):
    slices = dicom.build_slices(image)
    for k, dataset in enumerate(slices):
        dataset.AcquisitionNumber = k // 4
    dicom.write_series(tmp_path, slices)
    assert_same(tmp_path)


def test_read_skips_reference_image_in_series(image, dicom, tmp_path, assert_same):
    dicom.write_series(tmp_path, dicom.build_slices(image) + dicom.build_slices(sitk.DICOMOrient(image, "LIP"))[:1])
    assert_same(tmp_path)


def test_read_rejects_duplicate_scan_ids(image, tmp_path, assert_rejected):
    for name in ("scan.mha", "scan.nii"):
        sitk.WriteImage(image, tmp_path / name)
    assert_rejected(tmp_path, r"scan\.mha and .*scan\.nii: two scans with one id")


def test_read_handles_symlink_cycle(image, tmp_path, assert_same):
    sitk.WriteImage(image, tmp_path / "scan.mha")
    (tmp_path / "again").symlink_to(tmp_path)
    assert_same(tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("notes.txt", "not DICOM, MetaImage, NIfTI or NRRD"),
        ("slice.dcm", "not a DICOM file"),
        ("scan.zip", "damaged"),
        ("scan.tar.gz", "unpacked first"),
        ("scan.nii.gz", "header is truncated or damaged"),
        ("scan.raw", "without a .mhd"),
    ],
)
def test_read_rejects_non_scan_file(name, cause, tmp_path, assert_rejected):
    (tmp_path / name).write_text("nothing to see")
    assert_rejected(tmp_path / name, cause)


def test_read_rejects_empty_or_missing_directory(tmp_path, assert_rejected):
    assert_rejected(tmp_path, "no CT scan found")
    assert_rejected(tmp_path / "absent", "no such file or directory")


@pytest.mark.parametrize("limit", ["MAX_ARCHIVE_BYTES", "MAX_ARCHIVE_FILES"])
def test_read_rejects_oversized_archive(limit, study, monkeypatch, assert_rejected):
    monkeypatch.setattr(validation, limit, 10)
    assert_rejected(shutil.make_archive(study, "zip", study), "past the limit")
