import pytest
import SimpleITK as sitk

from keras_nodules import ct
from keras_nodules.cad.numbering import SliceNumbering
from tests.ct.test_dicom import build_enhanced_dataset


def test_labels_use_dicom_instance_numbers(slices, read_dicom):
    positions = [(0, 0, z) for z in (-51.9, -50.1, -49.9, -121, 500)]
    labels = SliceNumbering.from_scan(read_dicom(slices)).get_labels(positions)
    assert labels == ["image 15", "image 15", "image 14", "image 50", "image 1"]


def test_labels_use_frame_numbers_of_enhanced_dicom(findings, slices, read_dicom):
    assert SliceNumbering.from_scan(read_dicom([build_enhanced_dataset(slices)])).get_labels(
        findings[0].position_mm
    ) == ["frame 15"]


@pytest.mark.parametrize("number", [None, 1])
def test_labels_count_slices_if_instance_numbers_are_missing_or_repeated(number, findings, slices, read_dicom):
    for dataset in slices:
        dataset.InstanceNumber = number
    numbering = SliceNumbering.from_scan(read_dicom(slices))
    assert numbering.get_labels(findings[0].position_mm) == ["slice 36"]
    assert "from the feet" in numbering.description


@pytest.mark.parametrize(("orientation", "axis"), [("LPS", 0), ("RAI", 0), ("LIP", 1), ("PIR", 2)])
def test_labels_use_stored_slice_index_of_image_files(orientation, axis, findings, image):
    oriented_image, position = sitk.DICOMOrient(image, orientation), findings[0].position_mm
    numbering = SliceNumbering.from_scan(ct.read(oriented_image))
    assert numbering.get_labels(position) == [f"slice {oriented_image.TransformPhysicalPointToIndex(position)[2]}"]
    assert numbering.axis == axis


def test_labels_use_array_index_of_scan_without_source(findings, scan):
    assert SliceNumbering.from_scan(ct.Scan(scan.voxels, scan.grid)).get_labels(findings[0].position_mm) == ["slice 70"]
