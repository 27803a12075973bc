import datetime

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import ct
from keras_nodules.ct.source import Identifiers


def test_layout_locates_positions_in_tilted_uneven_slices(image, dicom, tmp_path):
    slices = dicom.build_slices(image)
    for k, dataset in enumerate(slices):
        height = 2.5 * k + 0.8 * (k == 5)
        dataset.ImagePositionPatient = [-10.5, round(20.25 + 0.2 * height, 4), -100 + height]
    dicom.write_series(tmp_path, slices)
    in_slice = np.array(slices[5].ImagePositionPatient, float) + np.array([7 * 0.75, 3 * 0.875, 0])
    slice_indices, pixels = ct.read(tmp_path).stored.locate(
        [in_slice + np.array([0, 0, z_offset]) for z_offset in (0, 0.8, 0.9, -1.6)]
    )
    assert slice_indices.tolist() == [5, 5, 6, 5]
    np.testing.assert_allclose(pixels[[0, 1, 3]], [(3, 7)] * 3, atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "number"), [(b"0 ", "0"), (b"007 ", "7"), (b"", ""), (b"none", ""), (b"1\\2 ", ""), (b"inf ", "")]
)
def test_list_instances_tolerates_malformed_instance_numbers(stored, number, image, dicom, tmp_path):
    slices = dicom.build_slices(image, InstanceNumber=987654)
    for path in dicom.write_series(tmp_path, slices):
        path.write_bytes(path.read_bytes().replace(b"IS\x06\x00987654", b"IS" + bytes([len(stored), 0]) + stored))
    assert {instance.number for instance in ct.read(tmp_path).source.list_instances()} == {number}


@pytest.mark.parametrize("orientation", ["LPS", "PIR"])
def test_read_preserves_layout_of_in_memory_image(orientation, image):
    reoriented = sitk.DICOMOrient(image, orientation)
    layout = ct.read(reoriented).layout
    assert layout.shape == reoriented.GetSize()[::-1]
    np.testing.assert_allclose(layout.to_world([(3, 2, 1)]), [reoriented.TransformIndexToPhysicalPoint((1, 2, 3))])


def test_read_returns_scan_unchanged_or_resampled(image):
    scan = ct.read(image)
    assert ct.read(scan) is scan
    coarse = ct.read(scan, spacing_mm=2)
    np.testing.assert_array_equal(coarse.voxels, scan.voxels[::2, ::2, ::2])
    assert (coarse.grid, coarse.layout) == (ct.Grid(scan.grid.origin, 2), scan.layout)


@pytest.mark.parametrize(("date", "expected_date"), [("20240229", datetime.date(2024, 2, 29)), ("", None)])
def test_read_returns_dicom_identifiers(date, expected_date, image, dicom, tmp_path):
    tags = {"StudyDate": date, "AccessionNumber": "A1", "SeriesDescription": "Thorax 1.0"}
    acquisitions = [dicom.build_slices(image + 50 * number, AcquisitionNumber=number, **tags) for number in (1, 2)]
    dicom.write_series(tmp_path, acquisitions[0] + acquisitions[1])
    source = ct.find(tmp_path)[0][1]
    assert source.id == "1.2.3-2"
    assert ct.read(source).identifiers == Identifiers("7", "A1", "1.2", expected_date, "Thorax 1.0", "1.2.3")
    assert ct.read(image).identifiers == Identifiers()
