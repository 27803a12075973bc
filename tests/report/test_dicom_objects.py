"""The four kinds of object that are sent to a PACS."""

import dataclasses
import io
import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from keras_nodules import assessment, ct
from keras_nodules.report import dicom_common, dicom_objects
from keras_nodules.store import ScanRecord
from tests.report.test_dicom_sr import run_dsrdump

KINDS = ("sr", "seg", "images", "pdf")


@pytest.fixture
def build_objects(segmented_findings, slices, read_dicom):
    """Returns the datasets of a version. A `reader` accepts the nodule and rejects the mass."""

    def build_datasets(findings=segmented_findings, reader=None, kinds=KINDS, slices=slices, **arguments):
        annotations = [
            assessment.Annotation(
                item.position_mm, item.diameter_mm, "accepted" if item.kind == "nodule" else "rejected"
            )
            for item in findings
        ]
        fields = {"findings_hash": assessment.hash_findings(findings), "saved": "2025-03-04T05:06:07+00:00"}
        readings = (assessment.Reading("1.2.3", reader, tuple(annotations), finished=True, **fields),) if reader else ()
        record = ScanRecord(id="1.2.3", status="ok", findings=findings, readings=readings)
        version = dicom_objects.build_version(record, read_dicom(slices).source, kinds, **arguments)
        return [pydicom.dcmread(io.BytesIO(content)) for content in version.contents]

    return build_datasets


def run_program(name, *arguments, **options):
    if not shutil.which(name):
        pytest.skip(f"needs {name} on PATH (Debian: dicom3tools, poppler-utils)")
    return subprocess.run([name, *arguments], capture_output=True, check=False, **options)


def read_pdf_text(dataset):
    text = run_program("pdftotext", "-layout", "-", "-", input=dataset.EncapsulatedDocument).stdout.decode()
    return " ".join(text.split())


@pytest.mark.parametrize("case", ["preliminary", "verified", "no findings"])
def test_objects_pass_dciodvfy(case, build_objects, segmented_findings, slices, tmp_path):
    for dataset in slices:
        dataset.update({"FrameOfReferenceUID": "1.2.4", "StudyDate": "20240101", "StudyTime": "120000"})
    findings = segmented_findings.replace_findings([]) if case == "no findings" else segmented_findings
    datasets = build_objects(findings, "Ann" if case == "verified" else None)
    expected_modalities = {
        "preliminary": "OT OT OT DOC SEG SR",
        "verified": "OT OT DOC SEG SR",
        "no findings": "OT DOC SR",
    }
    assert [dataset.Modality for dataset in datasets] == expected_modalities[case].split()
    for dataset in datasets:
        dataset.save_as(path := tmp_path / "object.dcm")
        lines = run_program("dciodvfy", path).stderr.decode("latin-1").splitlines()
        # The fixtures' short UIDs have no registered root.
        assert [line for line in lines if line.startswith("Error") and "root for UID" not in line] == [], (
            dataset.Modality
        )
    assert ("Verified" in run_dsrdump(path).split("\n\n")[1].replace("VERIFIED", "Verified").split()) == (
        case == "verified"
    )


def test_verified_objects_have_only_the_readers_findings(build_objects, slices):
    for dataset in slices:
        dataset.SpecificCharacterSet, dataset.PatientName = "ISO_IR 144", "Иванов^Пётр"
    *_, document, segmentation, report = build_objects(reader="Zoë <b>\\", number=2)
    observer = report.VerifyingObserverSequence[0]
    assert (report.PatientName, observer.VerifyingObserverName) == ("Иванов^Пётр", "Zoë <b> ^")
    assert pydicom.valuerep.DT(observer.VerificationDateTime).timestamp() == 1741064767
    assert (report.SeriesNumber, report.SeriesDescription) == (
        9010,
        "Lung nodule findings v2, verified (research only)",
    )
    assert len(segmentation.SegmentSequence) == str(report).count("'Measurement Group'") == 1
    text = read_pdf_text(document)
    for expected in ["version 2: verified", "Иванов Пётр, ID 7", "Zoë <b>\\, finished 2025-03-04", "11.0 x 9.5 mm"]:
        assert expected in text
    assert "mass" not in text


def test_objects_are_deterministic_and_segments_have_colors(build_objects, tmp_path):
    first = build_objects()
    shutil.rmtree(tmp_path / "private-directory")
    assert [dataset.SOPInstanceUID for dataset in first] == [dataset.SOPInstanceUID for dataset in build_objects()]
    assert (len({item.SOPInstanceUID for item in first}), len({item.SeriesInstanceUID for item in first})) == (6, 4)
    assert len({tuple(segment.RecommendedDisplayCIELabValue) for segment in first[-2].SegmentSequence}) == 2


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "LIP"])
def test_key_image_marks_the_nodule_in_any_orientation(orientation, build_objects, segmented_findings, image, dicom):
    slices = dicom.build_slices(sitk.DICOMOrient(image, orientation))
    findings = dataclasses.replace(segmented_findings, masses=())
    _, key_image = build_objects(findings, kinds=["images"], slices=slices)
    overview, detail = np.hsplit(key_image.pixel_array[:480], 2)
    for panel in (overview, detail):
        marked_pixels = np.argwhere((panel == dicom_common.get_finding_color(1)).all(axis=-1))
        row, column = marked_pixels.mean(axis=0).astype(int)
        assert panel[row, column].min() > 200  # The nodule, in the lung window.
    assert np.ptp(marked_pixels, axis=0) == pytest.approx([80, 80], abs=16)  # 10 mm of a 64 mm view.


def test_sent_objects_are_skipped_when_they_return(build_objects, dicom, tmp_path):
    dicom.write_series(tmp_path / "returned", build_objects())
    sources, skipped = ct.io.discovery.list_entries(tmp_path / "returned")
    assert (sources, [entry.failed for entry in skipped]) == ([], [False] * 4)
