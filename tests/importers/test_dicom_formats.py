import highdicom as hd
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes

from keras_nodules import tables


def build_dataset(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def build_circles(phantom, row, scale=1.0):
    """Returns the intersection of a nodule's sphere with each slice, as LPS points."""
    angles, (i, j, k) = np.linspace(0, 2 * np.pi, 40, endpoint=False), phantom.indices[row]
    spacing, contours = phantom.image.GetSpacing(), []
    for slice_index in range(phantom.image.GetDepth()):
        squared_radius = (scale * phantom.spheres[row, 3] / 2) ** 2 - ((slice_index - k) * spacing[2]) ** 2
        if squared_radius > 0:
            offsets = np.sqrt(squared_radius) * np.c_[np.cos(angles), np.sin(angles)] / spacing[:2]
            indices = np.insert(offsets + np.array([i, j]), 2, slice_index, axis=1)
            contours.append(np.array(list(map(phantom.image.TransformContinuousIndexToPhysicalPoint, indices))))
    return contours


def write_rtstruct(path, contours_by_name, series_uid="1.2.3"):
    study = build_dataset(RTReferencedSeriesSequence=[build_dataset(SeriesInstanceUID=series_uid)])
    dataset = build_dataset(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.2.9.1",
        SeriesInstanceUID="1.2.9",
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[build_dataset(RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            build_dataset(ROINumber=number, ROIName=name) for number, name in enumerate(contours_by_name, 7)
        ],
        ROIContourSequence=[
            build_dataset(
                ReferencedROINumber=number,
                ContourSequence=[
                    build_dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(3).ravel().tolist())
                    for points in contours
                ],
            )
            for number, contours in reversed(list(enumerate(contours_by_name.values(), 7)))
        ],
    )
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


@pytest.fixture
def write_series(dicom, tmp_path):
    def write(phantom):
        tags = dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"])
        slices = dicom.build_slices(phantom.image, FrameOfReferenceUID="1.2.8", SliceThickness=1.5, **tags)
        dicom.write_series(tmp_path / "in" / "ct", slices)
        return slices

    return write


def test_rtstruct_positions_and_masks_match_the_scan(phantom, write_series, run_convert, tmp_path):
    write_series(phantom)
    rois = {"Lungs-GTV": build_circles(phantom, 0, 1.5), "GTV-1": build_circles(phantom, 0)}
    write_rtstruct(tmp_path / "in" / "rs.dcm", rois | {"gtv-2": build_circles(phantom, 1)})
    assert run_convert(tmp_path / "in", "--format=rtstruct")[0] == 0
    assert phantom.assert_converted(tmp_path / "out")["label"].tolist() == ["GTV-1", "gtv-2"]
    assert run_convert(tmp_path / "in", "--format=rtstruct", "--labels=GTV-2")[0] == 2
    assert run_convert(tmp_path / "in", "--format=rtstruct", "--labels=GTV-2", "--overwrite")[0] == 0
    phantom.assert_converted(tmp_path / "out", [1])


def test_rtstruct_keeps_holes_and_merges_the_contours_of_two_readers(
    flipped_phantom, write_series, run_convert, tmp_path
):
    write_series(flipped_phantom)
    ring = build_circles(flipped_phantom, 0) + build_circles(flipped_phantom, 0, 0.7)
    write_rtstruct(tmp_path / "in" / "a.dcm", {"tumor": ring, "nodule": build_circles(flipped_phantom, 1, 0.7)})
    write_rtstruct(tmp_path / "in" / "b.dcm", {"nodule": build_circles(flipped_phantom, 1)})
    assert run_convert(tmp_path / "in", "--format=rtstruct")[0] == 0
    diameters = tables.read_annotations(tmp_path / "out" / "annotations.csv")["diameter_mm"]
    assert diameters.tolist() == pytest.approx([12 * np.cbrt(1 - 0.7**3), 9], abs=0.3)


@pytest.mark.parametrize(
    ("name", "shift", "series_uid", "message"),
    [
        ("Heart", 0, "1.2.3", "it has Heart"),
        ("GTV", 0, "1.2.4", "series 1.2.4 cannot be used: it is not among the inputs"),
        ("GTV", 500, "1.2.3", "does not lie in a slice"),
    ],
)
def test_rtstruct_error_names_the_cause_and_lists_no_scan(
    name, shift, series_uid, message, flipped_phantom, write_series, run_convert, tmp_path
):
    write_series(flipped_phantom)
    contours = [points + shift for points in build_circles(flipped_phantom, 0)]
    write_rtstruct(tmp_path / "in" / "rs.dcm", {name: contours}, series_uid)
    status, stderr = run_convert(tmp_path / "in", "--format=rtstruct")
    assert (status, "rs.dcm" in stderr, message in stderr) == (1, True, True)
    assert not (tmp_path / "out" / "scans.csv").exists()


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_seg_positions_and_masks_match_the_scan(phantom, segmentation_type, write_series, run_convert, tmp_path):
    descriptions = [
        hd.seg.SegmentDescription(number, label, codes.SCT.MorphologicallyAbnormalStructure, code, "MANUAL")
        for number, label, code in [
            (1, "A", codes.SCT.Nodule),
            (2, "Tumor", codes.SCT.Tissue),
            (3, "C", codes.SCT.Lung),
        ]
    ]
    labels = phantom.labels.copy()
    labels[10:12, :4, -4:] = 3
    hd.seg.Segmentation(
        write_series(phantom), labels, segmentation_type, descriptions, "1.2.9", 2, "1.2.9.1", 1, "a", "b", "c", "d"
    ).save_as(tmp_path / "in" / "seg.dcm")
    status, stderr = run_convert(tmp_path / "in", "--format=dicom_seg")
    assert status == 0, stderr
    assert phantom.assert_converted(tmp_path / "out")["label"].tolist() == ["A", "Tumor"]
