import copy
import pickle
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import encaps, uid

from keras_nodules import ct
from keras_nodules.ct.io import validation


@pytest.fixture
def slices(image, dicom):
    return dicom.build_slices(image)


def build_item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def compress_pixels(dataset, codec, directory):
    """Encodes the pixels with SimpleITK, or with pydicom for RLE."""
    if codec == "RLE":
        dataset.compress(uid.RLELossless)
        return
    writer = sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.SetCompressor(codec)
    writer.Execute(sitk.GetImageFromArray(dataset.pixel_array), str(directory / "encoded.dcm"), True, -1)
    encoded = pydicom.dcmread(directory / "encoded.dcm")
    dataset["PixelData"], dataset.file_meta.TransferSyntaxUID = (
        encoded["PixelData"],
        encoded.file_meta.TransferSyntaxUID,
    )
    assert dataset.file_meta.TransferSyntaxUID.is_compressed


def build_enhanced_dataset(slices):
    """Returns one enhanced multi-frame dataset with the slices in reverse order."""
    slices = slices[::-1]
    multiframe = copy.deepcopy(slices[0])
    multiframe.SOPClassUID, multiframe.NumberOfFrames = uid.EnhancedCTImageStorage, len(slices)
    if multiframe.file_meta.TransferSyntaxUID.is_compressed:
        multiframe.PixelData = encaps.encapsulate(
            [encaps.get_frame(dataset.PixelData, 0) for dataset in slices], has_bot=False
        )
    else:
        multiframe.PixelData = b"".join(dataset.PixelData for dataset in slices)
    multiframe.SharedFunctionalGroupsSequence = [
        build_item(
            PlaneOrientationSequence=[build_item(ImageOrientationPatient=multiframe.ImageOrientationPatient)],
            PixelMeasuresSequence=[build_item(PixelSpacing=multiframe.PixelSpacing)],
        )
    ]
    multiframe.PerFrameFunctionalGroupsSequence = [
        build_item(
            PlanePositionSequence=[build_item(ImagePositionPatient=dataset.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                build_item(RescaleSlope=dataset.RescaleSlope, RescaleIntercept=dataset.RescaleIntercept)
            ],
        )
        for dataset in slices
    ]
    del (
        multiframe.ImagePositionPatient,
        multiframe.ImageOrientationPatient,
        multiframe.PixelSpacing,
        multiframe.RescaleIntercept,
    )
    return multiframe


def set_mixed_encodings(dicom, slices, image):
    encodings = [
        {"intercept": 0},
        {"dtype": np.uint16, "bits": 12},
        {"intercept": 0, "bits": 12},
        {"slope": 0.25, "intercept": -10000, "dtype": np.uint16},
    ]
    for k, (dataset, plane) in enumerate(zip(slices, sitk.GetArrayFromImage(image), strict=True)):
        dicom.set_pixels(dataset, plane, **encodings[k % len(encodings)])


def test_find_sorts_slices_by_position_and_deduplicates_them(slices, dicom, tmp_path, assert_same):
    dicom.write_series(tmp_path / "étude 1", [*slices, slices[4]])
    (source,), skipped = ct.find(tmp_path)
    assert (source.id, source.path, skipped) == ("1.2.3", str(tmp_path / "étude 1"), [])
    assert_same(pickle.loads(pickle.dumps(source)))
    assert [dataset.uid for dataset in ct.read(source).source.list_instances()] == [f"1.2.3.{k}" for k in range(12)]


def test_read_does_not_reparse_headers(slices, dicom, tmp_path, assert_same, monkeypatch):
    dicom.write_series(tmp_path, slices)
    (source,), _ = ct.find(tmp_path)
    monkeypatch.delattr(pydicom, "dcmread")
    assert_same(source)


@pytest.mark.parametrize("codec", [None, "JPEG", "JPEG2000", "RLE"])
def test_read_applies_per_slice_sign_depth_and_rescale(codec, slices, image, dicom, tmp_path, assert_same, capfd):
    set_mixed_encodings(dicom, slices, image)
    for dataset in slices if codec else []:
        compress_pixels(dataset, codec, tmp_path)
    dicom.write_series(tmp_path / "scan", slices)
    assert_same(tmp_path / "scan")
    assert_same(shutil.make_archive(tmp_path / "scan", "zip", tmp_path, "scan"))
    assert capfd.readouterr().err == ""


def test_read_decodes_jpeg_ls(dicom, tmp_path):
    """pydicom ships one small image both plain and as JPEG-LS, for which there is no encoder here."""
    scans = []
    for name in ("MR_small.dcm", "MR_small_jpeg_ls_lossless.dcm"):
        sample = pydicom.dcmread(pydicom.data.get_testdata_file(name, download=False))
        slices = dicom.build_slices(sitk.Image(64, 64, 3, sitk.sitkInt16))
        for dataset in slices:
            dataset["PixelData"], dataset.file_meta.TransferSyntaxUID = (
                sample["PixelData"],
                sample.file_meta.TransferSyntaxUID,
            )
        dicom.write_series(tmp_path / name, slices)
        scans.append(ct.read(tmp_path / name))
    np.testing.assert_array_equal(scans[0].voxels, scans[1].voxels)


@pytest.mark.parametrize("codec", [None, "JPEG2000"])
def test_read_decodes_enhanced_multiframe_file(codec, slices, image, dicom, tmp_path, assert_same):
    for k, dataset in enumerate(slices):
        dicom.set_pixels(dataset, sitk.GetArrayFromImage(image)[k], intercept=-100 * k)
        if codec:
            compress_pixels(dataset, codec, tmp_path)
    (path,) = dicom.write_series(tmp_path / "scan", [build_enhanced_dataset(slices)])
    assert_same(path)
    assert_same(shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "scan"))


@pytest.mark.parametrize("is_multiframe", [False, True])
def test_read_inflates_deflated_files(is_multiframe, slices, dicom, tmp_path, assert_same):
    files = [build_enhanced_dataset(slices)] if is_multiframe else slices
    for dataset in files:
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dicom.write_series(tmp_path / "scan", files)
    assert_same(tmp_path / "scan")
    assert_same(shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "scan"))
    assert ct.read(tmp_path / "scan").source.read_dicom_header().PatientName == dicom.patient_name


def test_read_rejects_truncated_or_oversized_deflated_file(slices, dicom, tmp_path, assert_rejected, monkeypatch):
    slices[-1].file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    path = dicom.write_series(tmp_path, slices)[-1]
    path.write_bytes(path.read_bytes()[:-100])
    assert_rejected(tmp_path, "truncated")
    monkeypatch.setattr(validation, "MAX_INFLATED_BYTES", 500)
    assert_rejected(path, "inflates past the limit")


@pytest.mark.parametrize(
    ("character_set", "text"),
    [
        (["", "ISO 2022 IR 87"], "胸部"),
        (["ISO 2022 IR 13", "ISO 2022 IR 87"], "ﾊｲ"),
        (["", "ISO 2022 IR 149"], "흉부"),
        ("GB18030", "胸部"),
        ("ISO_IR 144", "Лёгкие"),
        ("ISO_IR 192", "Lunge über"),
    ],
)
def test_read_decodes_character_sets(character_set, text, image, dicom, tmp_path):
    dicom.write_series(tmp_path, dicom.build_slices(image, SpecificCharacterSet=character_set, SeriesDescription=text))
    assert ct.read(tmp_path).identifiers.series_description == text


@pytest.mark.parametrize("name", ["IM0077", "1.2.840.77", "0077.DCM"])
@pytest.mark.parametrize("content", [b"", bytes(60), bytes(2000), bytes(128) + b"DICM"])
def test_find_reports_interrupted_copy_as_single_failure(name, content, slices, image, dicom, tmp_path):
    dicom.write_series(tmp_path / "cut", slices[:8])
    for number in "12":
        (tmp_path / "cut" / f"{number}{name}").write_bytes(content)
    dicom.write_series(tmp_path / "whole", dicom.build_slices(image, series="1.4"))
    (source,), (failure,) = ct.find(tmp_path)
    assert (source.id, failure.id, failure.failed) == ("1.4", "1.2.3", True)
    assert failure.reason == "incomplete: 2 files in its directory are empty, truncated or damaged"


def test_read_ignores_empty_non_slice_files(slices, dicom, tmp_path, assert_same):
    dicom.write_series(tmp_path, slices)
    for name in ("LOCKFILE", "notes2.txt", "study1.done"):
        (tmp_path / name).touch()
    assert_same(tmp_path)


def test_read_rejects_missing_rescale_unless_it_is_identity(
    slices, image, dicom, tmp_path, assert_rejected, assert_same
):
    for directory, intercept in ("shifted", -1024), ("plain", 0):
        for k, dataset in enumerate(slices):
            dicom.set_pixels(dataset, sitk.GetArrayFromImage(image)[k], intercept=intercept)
        del slices[0].RescaleIntercept, slices[0].RescaleSlope
        dicom.write_series(tmp_path / directory, slices)
    assert_rejected(tmp_path / "shifted", "1 of its 12 slices lack the rescale")
    assert_same(tmp_path / "plain")


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"], "SliceThickness": 5},
        {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SeriesDescription": "Thins for MIP", "SliceThickness": 1},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 SPI"], "SeriesDescription": "Lunge, Omipaque"},
    ],
)
def test_read_accepts_headers_that_resemble_projections(tags, image, dicom, tmp_path, assert_same):
    dicom.write_series(tmp_path, dicom.build_slices(image, **tags))
    assert_same(tmp_path)


def test_read_rejects_unimaged_gaps(image, dicom, tmp_path, assert_rejected):
    dicom.write_series(tmp_path, dicom.build_slices(image, SliceThickness=1)[::2])
    assert_rejected(tmp_path, "slices of 1 mm lie 5 mm apart")


def test_read_accepts_files_without_preamble(slices, tmp_path, assert_same):
    for k, dataset in enumerate(slices):
        del dataset.file_meta
        dataset.save_as(tmp_path / str(k), implicit_vr=True)
    assert_same(tmp_path)


def test_read_decodes_big_endian(slices, dicom, tmp_path, assert_same):
    for dataset in slices:
        dataset.PixelData, dataset.file_meta.TransferSyntaxUID = (
            dataset.pixel_array.byteswap().tobytes(),
            uid.ExplicitVRBigEndian,
        )
    dicom.write_series(tmp_path, slices)
    assert_same(tmp_path)


@pytest.mark.parametrize(("value", "expected"), [(-2000, ct.AIR), (-3024, ct.AIR), (30000, ct.AIR), (0, 0)])
def test_read_replaces_tagged_padding_outside_tissue_range(value, expected, slices, image, dicom, tmp_path):
    for dataset, plane in zip(slices, sitk.GetArrayFromImage(image), strict=True):
        plane[:3] = value
        dicom.set_pixels(dataset, plane, intercept=0)
        dataset.add_new("PixelPaddingValue", "SS", value)
    dicom.write_series(tmp_path, slices)
    assert (ct.read(tmp_path).voxels[:, :2] == expected).all()


def test_read_reports_position_of_missing_slices(slices, dicom, tmp_path, assert_rejected):
    dicom.write_series(tmp_path, slices[:3] + slices[5:9] + slices[10:])
    assert_rejected(tmp_path, r"missing slices: 2 between z = -95 and -87\.5 mm \(the first of 2 gaps")


@pytest.mark.parametrize("codec", [None, "JPEG"])
@pytest.mark.parametrize("byte_count", [150, 400, 600, 900, -20])
def test_read_rejects_truncated_last_slice(codec, byte_count, slices, dicom, tmp_path, assert_rejected):
    if codec:
        compress_pixels(slices[-1], codec, tmp_path)
    path = dicom.write_series(tmp_path / "scan", slices)[-1]
    path.write_bytes(path.read_bytes()[:byte_count])
    assert_rejected(tmp_path / "scan", f"truncated.*{path.name}")


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000", "RLE"])
def test_read_rejects_damaged_codestream(codec, slices, dicom, tmp_path, assert_rejected):
    compress_pixels(slices[5], codec, tmp_path)
    slices[5].PixelData = encaps.encapsulate([encaps.get_frame(slices[5].PixelData, 0)[:400]])
    path = dicom.write_series(tmp_path / "scan", slices)[5]
    assert_rejected(tmp_path / "scan", f"its pixel data is damaged.*{path.name}")


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Modality": "MR"}, "MR, not CT"),
        ({"Modality": "PT"}, "PET, not CT"),
        ({"RescaleType": "MGML"}, "in MGML, not Hounsfield"),
        ({"RescaleIntercept": 0}, "not Hounsfield"),
        ({"ImageOrientationPatient": None}, "no ImageOrientationPatient"),
        ({"PixelSpacing": [0, 0]}, "not valid"),
        ({"Rows": 65535, "Columns": 65535}, "past the limit"),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "CT_SOM5 MIP"]}, r"projection.*\(MIP\)"),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "MIN IP"]}, "projection"),
        ({"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Lung_mip8"}, "projection"),
        ({"DerivationCodeSequence": [build_item(CodeValue="113078")]}, "projection"),
        ({"VolumeBasedCalculationTechnique": "MAX_IP"}, "projection"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]}, "derived image"),
        ({"SliceThickness": 10}, "slices of 10 mm are too thick"),
        ({"NumberOfFrames": 2}, "not the position of each"),
    ],
)
def test_read_rejects_invalid_or_unsupported_headers(tags, cause, image, dicom, tmp_path, assert_rejected):
    dicom.write_series(tmp_path, dicom.build_slices(image, **tags))
    assert_rejected(tmp_path, cause)


def test_read_rejects_single_or_thick_slices(slices, dicom, tmp_path, assert_rejected):
    paths = dicom.write_series(tmp_path, slices[::3])
    assert_rejected(tmp_path, r"7\.5 mm apart are too thick")
    assert_rejected(paths[0], "single slice")


def test_read_rejects_laterally_shifted_slices(slices, dicom, tmp_path, assert_rejected):
    slices[6].ImagePositionPatient[0] += 5
    dicom.write_series(tmp_path, slices)
    assert_rejected(tmp_path, "shifted against each other")


def test_read_matches_itk_on_real_series(real_series):
    scan = ct.read(real_series)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(real_series), sitk.sitkFloat32)
    crop = scan.crop(np.s_[200:220, :, :])
    expected = sitk.Resample(sitk.Maximum(image, ct.AIR), crop.voxels.shape[::-1], outputOrigin=crop.grid.origin)
    assert scan.id.endswith("179049373636438705059720603192")
    assert np.abs(crop.voxels - sitk.GetArrayViewFromImage(expected)).max() < 0.6
