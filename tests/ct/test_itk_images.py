import csv
import shutil
import zipfile

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import ct

FORMATS = [
    (".mhd", False),
    (".mhd", True),
    (".mha", False),
    (".mha", True),
    (".nii", False),
    (".nii.gz", True),
    (".nrrd", False),
    (".nrrd", True),
    (".nhdr", True),
]


@pytest.mark.parametrize(("suffix", "compressed"), FORMATS)
def test_read_accepts_every_format_plain_and_zipped(suffix, compressed, image, tmp_path, assert_same):
    directory = tmp_path / "mes données"
    directory.mkdir()
    sitk.WriteImage(image, directory / f"1.3.6.1.4 é{suffix}", compressed)
    sources, skipped = ct.find(directory)
    assert ([source.id for source in sources], skipped) == (["1.3.6.1.4 é"], [])
    assert_same(directory)
    assert_same(shutil.make_archive(tmp_path / "all", "zip", directory))


@pytest.mark.parametrize("fraction", [0.02, 0.6, 0.99])
@pytest.mark.parametrize(("suffix", "compressed"), FORMATS)
def test_read_rejects_truncated_file(suffix, compressed, fraction, image, tmp_path, assert_rejected):
    sitk.WriteImage(image, tmp_path / f"scan{suffix}", compressed)
    data = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    data.write_bytes(data.read_bytes()[: int(fraction * data.stat().st_size)])
    assert_rejected(tmp_path / f"scan{suffix}", "truncated")


@pytest.mark.parametrize("suffix", [".mha", ".nii.gz", ".nrrd"])
def test_read_rejects_corrupt_compressed_data(suffix, image, tmp_path, assert_rejected):
    path = tmp_path / f"scan{suffix}"
    sitk.WriteImage(image, path, True)
    data = path.read_bytes()
    path.write_bytes(data[:3000] + bytes(50) + data[3050:])
    assert_rejected(path, "damaged")


@pytest.mark.parametrize("name", ["/data/scan.raw", "../scan.raw", "LIST", "scan%d.raw 1 2 1"])
@pytest.mark.parametrize("header", ["scan.mha", "scan.nrrd"])
def test_read_rejects_archive_with_external_data_file(header, name, tmp_path, assert_rejected):
    header_prefix = "NDims = 3\nElementDataFile = " if header.endswith("mha") else "NRRD0004\ndimension: 3\ndata file: "
    with zipfile.ZipFile(tmp_path / "upload.zip", "w") as archive:
        archive.writestr(header, f"{header_prefix}{name}\n")
    assert_rejected(tmp_path / "upload.zip", "in one file beside it")


def test_read_rejects_header_without_data_file(image, tmp_path, assert_rejected):
    sitk.WriteImage(image, tmp_path / "scan.mhd")
    (tmp_path / "scan.raw").unlink()
    assert_rejected(tmp_path / "scan.mhd", r"data file is missing.*scan\.raw")


@pytest.mark.parametrize("suffix", [".mha", ".nii.gz", ".nrrd"])
def test_read_accepts_4d_image_only_with_single_volume(suffix, image, tmp_path, assert_same, assert_rejected):
    sitk.WriteImage(sitk.JoinSeries([image]), tmp_path / f"one{suffix}")
    sitk.WriteImage(sitk.JoinSeries([image, image]), tmp_path / f"two{suffix}")
    assert_same(tmp_path / f"one{suffix}")
    assert_rejected(tmp_path / f"two{suffix}", "2 volumes")


@pytest.mark.parametrize("suffix", [".mha", ".nii", ".nii.gz"])
def test_read_rejects_nan(suffix, image, tmp_path, assert_rejected):
    broken = sitk.Cast(image, sitk.sitkFloat32)
    broken[3, 4, 5] = np.nan
    sitk.WriteImage(broken, tmp_path / f"scan{suffix}")
    assert_rejected(tmp_path / f"scan{suffix}", "NaN")


@pytest.fixture(scope="module")
def chest():
    return sitk.GetArrayFromImage(ct.phantom(size_mm=(64, 48, 32))[0]).astype(np.float32)


def pad_in_plane(voxels, value):
    return np.pad(voxels, [(0, 0), (4, 4), (4, 4)], constant_values=value)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda hu: np.clip((hu + 1000) / 1400 * 255, 0, 255).astype(np.uint8), "from 0 to 255 are not Hounsfield"),
        (lambda hu: (hu - hu.mean()) / hu.std(), "not Hounsfield"),
        (lambda hu: hu + 1024, r"shifted by \+1024"),
        (lambda hu: pad_in_plane(hu + 1024, -2000), r"shifted by \+1024"),
        (lambda hu: pad_in_plane(hu, -2000) + 1024, r"shifted by \+1024"),
        (lambda hu: hu - 1024, "shifted by -1024"),
        (lambda hu: hu[:1], "single slice"),
        (lambda hu: hu[0], "single slice"),
    ],
)
def test_read_rejects_non_hounsfield_values_and_single_slices(transform, cause, chest, tmp_path, assert_rejected):
    sitk.WriteImage(sitk.GetImageFromArray(transform(chest)), tmp_path / "scan.mha")
    assert_rejected(tmp_path / "scan.mha", cause)


@pytest.mark.parametrize("value", [-2000, -3024])
def test_read_clips_padding_before_interpolation(value, chest):
    images = [sitk.GetImageFromArray(pad_in_plane(chest, fill)) for fill in (value, ct.AIR)]
    for image in images:
        image.SetSpacing((0.7, 0.7, 1))
    np.testing.assert_array_equal(*(ct.read(image).voxels for image in images))


@pytest.mark.parametrize(
    ("size", "spacing", "cause"),
    [
        ("100000 100000 100000", "1 1 1", "100000 x 100000 x 100000 voxels, past the limit"),
        ("512 512 4000", "4 4 4", "mm, past the limit"),
        ("512 512 40", "0.7 0.7 7.5", "7.5 mm apart are too thick"),
        ("512 512 200", "0.0007 0.0007 0.001", "spacing in millimetres"),
    ],
)
def test_read_rejects_invalid_geometry_from_header(size, spacing, cause, tmp_path, assert_rejected):
    (tmp_path / "scan.mha").write_text(
        f"NDims = 3\nDimSize = {size}\nElementSpacing = {spacing}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    assert_rejected(tmp_path / "scan.mha", cause)


def test_read_preserves_size_of_real_crops(real_data):
    with (real_data / "lidc" / "cubes.csv").open() as manifest:
        rows = list(csv.DictReader(manifest))
    bony = [row for row in rows if row["seriesuid"] == "LIDC-IDRI-0164_0502"]
    for row in rows[::40] + bony:
        path = real_data / "lidc" / row["path"]
        scan = ct.read(path)
        assert scan.voxels.shape == sitk.ReadImage(path).GetSize()[::-1]
        assert ct.read_mask(real_data / "lidc" / row["mask"], scan).any()
