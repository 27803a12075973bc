import dataclasses
import gc
import io
import shutil
import subprocess
import warnings

import highdicom as hd
import numpy as np
import pydicom
import pytest
from pydicom.sr.coding import Code

from keras_nodules import cad, ct, report
from keras_nodules.cad import uids
from tests.ct.test_dicom import build_enhanced_dataset


@pytest.fixture
def write_sr(findings, tmp_path):
    return lambda scan, findings=findings: report.write_scan(findings, scan, tmp_path / "out").with_suffix(".sr.dcm")


def run_dsrdump(path):
    """Returns dcmtk's dump of the SR at `path`, and asserts that dcmtk prints no warning."""
    if not shutil.which("dsrdump"):
        pytest.skip("needs dsrdump on PATH (Debian: dcmtk)")
    result = subprocess.run(["dsrdump", "+Pl", "+Pu", "+Pt", path], capture_output=True, check=True)
    assert not result.stderr
    return result.stdout.decode("latin-1")


def read_image_region(path):
    return hd.sr.srread(path).content.get_planar_roi_measurement_groups()[0].roi


def test_sr_has_measurement_group_per_finding(slices, read_dicom, write_sr):
    text = run_dsrdump(write_sr(read_dicom(slices)))
    _, first, second = text.split('"Measurement Group"')
    assert "TID 1500" in text
    assert "Doe^Jane" in text
    for expected in ['"Finding 1"', '(27925004,SCT,"Nodule")', '"Diameter")="10.0" (mm', '"1.2.3.35"', "(4A,"]:
        assert expected in first
    assert 'Malignancy score")="0.8123"' in first
    assert '"Diameter")="4.3"' in second
    assert "ab" * 32 in text
    assert gc.isenabled()


def test_sr_image_region_is_in_source_pixel_coordinates(slices, read_dicom, write_sr):
    region = read_image_region(write_sr(read_dicom(slices)))
    uid = region.ContentSequence[0].referenced_sop_instance_uid
    (source,) = [dataset for dataset in slices if dataset.SOPInstanceUID == uid]
    corners = hd.spatial.ImageToReferenceTransformer(
        source.ImagePositionPatient, source.ImageOrientationPatient, source.PixelSpacing
    )(region.value)
    expected_corners = [(26, 37, -51), (36, 37, -51), (36, 47, -51), (26, 47, -51), (26, 37, -51)]
    np.testing.assert_allclose(corners, expected_corners, atol=1e-3)


def test_sr_has_point_and_frame_reference_for_zipped_enhanced_dicom(slices, dicom, tmp_path, write_sr):
    dicom.write_series(tmp_path / "scan", [build_enhanced_dataset(slices)])
    path = write_sr(ct.read(shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "scan")))
    np.testing.assert_allclose(read_image_region(path).value, [(31, 42, -51)])
    image = hd.sr.utils.find_content_items(hd.sr.srread(path).content[0], value_type="IMAGE", recursive=True)[0]
    assert image.referenced_frame_numbers == [15]
    assert "Finding 2" in run_dsrdump(path)


def test_sr_has_what_slicer_and_ohif_read(segmented_findings, slices, read_dicom, write_sr):
    document = hd.sr.srread(write_sr(read_dicom(slices), segmented_findings))
    assert isinstance(document, hd.sr.Comprehensive3DSR)
    nodule, _ = document.content.get_planar_roi_measurement_groups(graphic_type=hd.sr.GraphicTypeValues.POLYLINE)
    [purpose] = hd.sr.utils.find_content_items(nodule[0], name=Code("130400", "DCM", "Geometric purpose of region"))
    assert (purpose.value.value, nodule.finding_sites[0].value.meaning) == ("75958009", "Lung")
    labels = [(item.name.meaning, item.value) for item in nodule.get_measurements()[:3]]
    assert labels == [("Mean diameter, Lung-RADS 3", 10.3), ("Nodule probability", 0.98), ("Long axis", 11)]
    [algorithm] = hd.sr.utils.find_content_items(nodule[0], name=Code("111001", "DCM", "Algorithm Name"))
    assert algorithm.value == "keras_nodules"


def test_replaced_sop_class_uid_gives_both_objects(segmented_findings, slices, read_dicom, write_sr):
    for dataset in slices:
        dataset.SOPClassUID = "2.25.1234567890123456789"
    path = write_sr(read_dicom(slices), segmented_findings)
    assert read_image_region(path).ContentSequence[0].referenced_sop_class_uid == pydicom.uid.CTImageStorage
    assert path.with_name(path.name.replace(".sr.", ".seg.")).exists()


def test_sr_without_findings_has_comments_and_no_group(slices, read_dicom, write_sr):
    text = run_dsrdump(write_sr(read_dicom(slices), cad.Findings("a", (), 0.5, ("a possible mass",), seen=True)))
    assert "Measurement Group" not in text
    assert '"Diagnostic imaging report"' in text  # OHIF displays any title but that of TID 1500 as text.
    assert 'category of the scan")=(0,' in text
    for expected in ["No nodule of 3-30 mm scored 0.50", "Review this scan: a possible mass", "trained on this scan"]:
        assert expected in text


@pytest.mark.parametrize(
    "tags",
    [
        dict.fromkeys(["PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID"]),
        {"PatientBirthDate": "00000000", "PatientSex": "U", "StudyDate": "REMOVED", "StudyTime": "XX"},
        {"PatientName": "Anonymous", "SpecificCharacterSet": "ISO_IR 100"},
    ],
)
def test_sr_accepts_de_identified_headers(tags, slices, read_dicom, write_sr, capfd):
    with warnings.catch_warnings(action="ignore"):
        for dataset in slices:
            dataset.update(tags)
            for keyword in (keyword for keyword, value in tags.items() if value is None):
                del dataset[keyword]
        scan = read_dicom(slices)
    path = write_sr(scan)
    assert capfd.readouterr().err == ""
    assert "Finding 2" in run_dsrdump(path)


def test_sr_belongs_to_source_study(slices, read_dicom, write_sr):
    document = pydicom.dcmread(write_sr(read_dicom(slices)))
    assert (document.PatientName, document.PatientID, document.StudyInstanceUID) == ("Doe^Jane", "7", "1.2")
    (series,) = document.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    assert len(series.ReferencedSOPSequence) == len(slices)


NAMES_BY_CHARACTER_SET = {
    "ISO_IR 100": "Müller^Zoë".encode("latin-1"),
    "ISO_IR 203": "Œuvré^Zoë".encode("iso8859-15"),
    "ISO_IR 144": "Иванов^Пётр".encode("iso8859-5"),
    "ISO_IR 13": "ﾔﾏﾀﾞ^ﾀﾛｳ".encode("shift-jis"),
    "ISO_IR 192": "山田^太郎".encode(),
    "GB18030": "Wang^XiaoDong=王^小东".encode("gb18030"),
    "GBK": "Wang^XiaoDong=王^小东".encode("gbk"),
    "ISO 2022 IR 100": "Müller^Zoë".encode("latin-1"),
    "\\ISO 2022 IR 87": "Yamada^Tarou=山田^太郎".encode("iso2022-jp"),
    "ISO 2022 IR 13\\ISO 2022 IR 87": b"\xd4\xcf\xc0\xde^\xc0\xdb\xb3=\x1b$B;3ED\x1b(J^\x1b$BB@O:\x1b(J",
    "ISO 2022 IR 6\\ISO 2022 IR 87\\ISO 2022 IR 159": "Yamada^Tarou=山田^太郎".encode("iso2022-jp"),
    "\\ISO 2022 IR 149": b"Hong^Gildong=\x1b$)C" + "홍".encode("euc-kr"),
    "\\ISO 2022 IR 58": b"Zhang^XiaoDong=\x1b$)A" + "张".encode("gb2312"),
}


@pytest.mark.filterwarnings("ignore:Unknown encoding")
@pytest.mark.parametrize("character_set", NAMES_BY_CHARACTER_SET)
def test_dicom_objects_preserve_patient_name_in_every_character_set(
    character_set, segmented_findings, slices, dicom, tmp_path, write_sr
):
    for dataset in slices:
        dataset.SpecificCharacterSet, dataset.PatientName = character_set, NAMES_BY_CHARACTER_SET[character_set]
    source = pydicom.dcmread(dicom.write_series(tmp_path / "scan", slices[28:42])[0])
    path = write_sr(ct.read(tmp_path / "scan"), dataclasses.replace(segmented_findings, masses=()))
    for written in (path, path.with_name(path.name.replace(".sr.", ".seg."))):
        assert NAMES_BY_CHARACTER_SET[character_set] in written.read_bytes()
        assert pydicom.dcmread(written).SpecificCharacterSet == source.SpecificCharacterSet
    assert b"Finding 1" in path.read_bytes()


def test_sr_contains_measurements_sites_and_notes(segmented_findings, slices, read_dicom, write_sr):
    text = run_dsrdump(write_sr(read_dicom(slices), segmented_findings))
    _, nodule, mass = text.split('"Measurement Group"')
    nodule_items = [
        '"Long axis")="11.0"',
        '"Short axis")="9.5"',
        '(39607008,SCT,"Lung")',
        "(7771000,",
        "(upper,",
        '="15"',
    ]
    for expected in [*nodule_items, segmented_findings[0].note, uids.get_tracking_uid("1.2.3", segmented_findings[0])]:
        assert expected in nodule
    for expected in [
        '(4147007,SCT,"Mass")',
        "(72481006,",
        "(24028007,",
        segmented_findings.next_step,
        "1 possible mass.",
    ]:
        assert expected in mass


def test_dicom_bytes_and_uids_depend_only_on_content(segmented_findings, slices, read_dicom, write_sr):
    scan, tracked = (
        read_dicom(slices),
        segmented_findings.replace_findings([dataclasses.replace(segmented_findings[0], tracking_uid="1.2.99")]),
    )
    first, repeated, other = (
        [path.read_bytes() for path in sorted(write_sr(scan, findings).parent.glob("*.dcm"))]
        for findings in (segmented_findings, report.from_dict(report.to_dict(segmented_findings)), tracked)
    )
    assert first == repeated
    assert all(b"1.2.99" in content for content in other)
    objects = [pydicom.dcmread(io.BytesIO(content)) for content in first + other]
    assert len({uid for dataset in objects for uid in (dataset.SOPInstanceUID, dataset.SeriesInstanceUID)}) == 8


def test_missing_sop_uids_skip_only_dicom_objects(findings, slices, tmp_path, write_sr, caplog):
    for k, dataset in enumerate(slices):
        del dataset.file_meta, dataset.SOPInstanceUID
        dataset.save_as(tmp_path / str(k), implicit_vr=True)
    assert not write_sr(ct.read(tmp_path)).exists()
    assert "no structured report: its images have no SOP UIDs" in caplog.text
    assert list(tmp_path.glob("out/reports/*.html"))


def test_sr_image_region_covers_nodule_in_real_series(findings, real_series, write_sr):
    nodule = dataclasses.replace(findings[0], position_mm=(56.2, 86.3, -115.9))
    path = write_sr(ct.read(real_series), cad.Findings("real", (nodule,), 0.5))
    region = read_image_region(path)
    uid = region.ContentSequence[0].referenced_sop_instance_uid
    (source,) = [
        dataset for dataset in map(pydicom.dcmread, real_series.rglob("*.dcm")) if dataset.SOPInstanceUID == uid
    ]
    column, row = region.value[:4].mean(axis=0).astype(int)
    assert source.pixel_array[row - 5 : row + 5, column - 5 : column + 5].mean() + source.RescaleIntercept > -100
    assert f"image {source.InstanceNumber}<" in path.with_suffix("").with_suffix(".html").read_text(encoding="utf-8")
    assert uid in run_dsrdump(path)
