import shutil
import subprocess

import highdicom as hd
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from keras_nodules import cad, ct, report
from tests.ct.test_dicom import build_enhanced_dataset
from tests.report.conftest import NODULE, build_sphere_finding


@pytest.fixture
def write_reports(segmented_findings, tmp_path):
    """A function that writes the reports, and returns a function from a suffix to that report's path."""

    def write_scan(scan, findings=segmented_findings):
        page = report.write_scan(findings, scan, tmp_path / "out")
        return lambda suffix: page.with_name(page.stem + suffix)

    return write_scan


def assert_label_map_matches(path, findings):
    """Asserts that each label, as read by nibabel, has its finding's volume and centroid."""
    image = nibabel.load(path)
    labels, voxel_mm3 = np.asarray(image.dataobj), abs(np.linalg.det(image.affine))
    assert labels.max() == len(findings)
    for number, finding in enumerate(findings, 1):
        ras = nibabel.affines.apply_affine(image.affine, np.argwhere(labels == number))
        assert len(ras) * voxel_mm3 == pytest.approx(finding.volume_mm3, abs=voxel_mm3 / 2 + 0.01)
        assert ras.mean(axis=0) * (-1, -1, 1) == pytest.approx(finding.position_mm, abs=0.5)


def assert_valid_dicom(path):
    if not shutil.which("dciodvfy"):
        pytest.skip("needs dciodvfy on PATH (Debian: dicom3tools)")
    lines = subprocess.run(["dciodvfy", path], capture_output=True, text=True, check=False).stderr.splitlines()
    # Expected warnings: the private codes, which the file declares, and study attributes that are empty in the source.
    assert [line for line in lines if "99KERASNODULES" not in line and "DICOMDIR" not in line] in (
        ["Segmentation"],
        ["Comprehensive3DSR"],
    )


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "RAI", "PIL", "rotated"])
def test_label_map_uses_native_grid(orientation, image, segmented_findings, write_reports):
    oriented_image = sitk.DICOMOrient(image, "LPS" if orientation == "rotated" else orientation)
    if orientation == "rotated":
        oriented_image.SetDirection(sitk.VersorTransform((1, 2, 3), 0.05).GetMatrix())
    path = write_reports(ct.read(oriented_image))(".nii.gz")
    labels = sitk.ReadImage(path)
    assert labels.GetSize() == oriented_image.GetSize()
    assert labels.IsCongruentImageGeometry(oriented_image, 1e-4, 1e-5)
    assert_label_map_matches(path, segmented_findings)


def test_scan_without_findings_has_empty_label_map_and_no_seg(slices, read_dicom, write_reports):
    get_path = write_reports(read_dicom(slices), cad.Findings("a", (), 0.5))
    assert not sitk.GetArrayFromImage(sitk.ReadImage(get_path(".nii.gz"))).any()
    assert not get_path(".seg.dcm").exists()
    assert_valid_dicom(get_path(".sr.dcm"))


def test_label_map_preserves_volumes_of_touching_findings(scan, write_reports):
    touching = (
        build_sphere_finding(NODULE, 14, probability=0.9),
        build_sphere_finding((40.0, 42.0, -51.0), 8, probability=0.8),
    )
    findings = cad.Findings("a", touching, 0.5)
    assert_label_map_matches(write_reports(scan, findings)(".nii.gz"), findings)


@pytest.mark.parametrize("kind", ["plain", "enhanced", "tilted", "uneven"])
def test_seg_is_valid_and_aligned_with_source_slices(kind, segmented_findings, slices, read_dicom, write_reports):
    for k, dataset in enumerate(slices):
        x, y, z = dataset.ImagePositionPatient
        dataset.ImagePositionPatient = [
            x,
            y + 0.2 * k * (kind == "tilted"),
            z + max(0, k - 20) * 0.5 * (kind == "uneven"),
        ]
    get_path = write_reports(read_dicom([build_enhanced_dataset(slices)] if kind == "enhanced" else slices))
    assert_valid_dicom(get_path(".seg.dcm"))
    assert_valid_dicom(get_path(".sr.dcm"))
    assert_label_map_matches(get_path(".nii.gz"), segmented_findings)
    segmentation, points = hd.seg.segread(get_path(".seg.dcm")), {1: [], 2: []}
    for frame, frame_pixels in zip(
        segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array, strict=True
    ):
        image = frame.DerivationImageSequence[0].SourceImageSequence[0]
        k = len(slices) - image.ReferencedFrameNumber if kind == "enhanced" else int(image.ReferencedSOPInstanceUID[6:])
        corner = np.array(frame.PlanePositionSequence[0].ImagePositionPatient, float)
        assert corner == pytest.approx(list(slices[k].ImagePositionPatient))
        number = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        points[number].extend(corner + np.argwhere(frame_pixels) @ [(0, 1.25, 0), (1, 0, 0)])
    for number, finding in enumerate(segmented_findings, 1):
        assert np.mean(points[number], axis=0) == pytest.approx(finding.position_mm, abs=0.7)


def test_seg_equals_label_map_and_sr_references_it(slices, read_dicom, write_reports):
    get_path = write_reports(read_dicom(slices))
    segmentation, document = hd.seg.segread(get_path(".seg.dcm")), hd.sr.srread(get_path(".sr.dcm"))
    labels = segmentation.get_pixels_by_source_instance(
        [dataset.SOPInstanceUID for dataset in slices], combine_segments=True, assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(labels, sitk.GetArrayFromImage(sitk.ReadImage(get_path(".nii.gz"))))
    assert segmentation.get_volume(combine_segments=True).spacing == (2, 1.25, 1)
    assert segmentation.SOPInstanceUID in [uids[2] for uids in document.get_evidence()]
    for number, group in enumerate(document.content.get_planar_roi_measurement_groups(), 1):
        (item,) = hd.sr.utils.find_content_items(group[0], pydicom.sr.codes.DCM.ReferencedSegment, recursive=True)
        assert (item.referenced_sop_instance_uid, item.referenced_segment_numbers) == (
            segmentation.SOPInstanceUID,
            [number],
        )
        assert group.tracking_uid == segmentation.get_segment_description(number).tracking_uid
