import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import ct


@pytest.fixture
def write_nifti(image, tmp_path):
    """Writes the image, and then changes fields of its header."""

    def write_file(**fields):
        path = tmp_path / "scan.nii"
        sitk.WriteImage(image, path)
        data = path.read_bytes()
        header = nibabel.Nifti1Header(data[:348])
        for name, value in fields.items():
            header[name] = value
        path.write_bytes(header.binaryblock + data[348:])
        return path

    return write_file


@pytest.mark.parametrize(
    "fields",
    [
        {"qform_code": 0, "sform_code": 2},
        {"sform_code": 0, "srow_x": 0},
        {"qform_code": 0, "pixdim": 0},
        {"pixdim": [0, 0.75, 0.875, -2.5, 0, 0, 0, 0]},
        {"qform_code": 0, "srow_x": [-0.75, 0.0005, 0, 10.5]},
    ],
)
def test_read_accepts_single_or_rounded_geometry(fields, write_nifti, image):
    scan, expected = ct.read(write_nifti(**fields)), ct.read(image)
    np.testing.assert_allclose(scan.grid.origin, expected.grid.origin, atol=0.02)
    np.testing.assert_allclose(scan.voxels, expected.voxels, atol=25)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"qform_code": 0, "pixdim": 1}, "pixdim says 1 x 1 x 1 mm, and the sform 0.75 x 0.875 x 2.5 mm"),
        ({"srow_x": [0.75, 0, 0, 10.5]}, "qform and the sform point different ways"),
        ({"qoffset_z": -60}, "qform and the sform lie 40 mm apart"),
        ({"qform_code": 0, "sform_code": 0}, "no orientation"),
        ({"sform_code": 0, "pixdim": 0}, "not valid"),
        ({"srow_y": np.nan}, "damaged|not valid"),
        ({"datatype": 77}, "header is truncated or damaged"),
        ({"dim": [3, 24, -20, 12, 1, 1, 1, 1]}, "single slice"),
    ],
)
def test_read_rejects_inconsistent_or_invalid_header(fields, cause, write_nifti, assert_rejected):
    assert_rejected(write_nifti(**fields), cause)


@pytest.mark.parametrize("qform_code", [0, 1])
def test_read_uses_sform_for_tilted_gantry(qform_code, write_nifti):
    layout = ct.read(write_nifti(qform_code=qform_code, srow_y=[0, -0.875, 0.6, -20.25])).layout
    np.testing.assert_allclose(layout.to_world([10, 0, 0]), [[-10.5, 14.25, -75]], atol=1e-4)


@pytest.mark.parametrize("version", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_read_converts_scaled_big_endian_image_in_metres(version, image, tmp_path, assert_same):
    affine = np.array([[-0.75, 0, 0, 10.5], [0, -0.875, 0, -20.25], [0, 0, 2.5, -100], [0, 0, 0, 1000]]) / 1000
    nifti_image = version(
        sitk.GetArrayFromImage(image).T * 1.0, affine, version.header_class(endianness=">"), dtype="u2"
    )
    nifti_image.header.set_xyzt_units("meter")
    nifti_image.to_filename(tmp_path / "scan.nii.gz")
    assert_same(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize(
    ("spacing", "cause"),
    [
        ((1, 1, 1), "without geometry"),
        ((2.5, 0.7, 0.7), "1280 mm wide"),
        ((0.07, 0.07, 0.25), "anatomically implausible"),
    ],
)
def test_read_rejects_implausible_spacing(spacing, cause, tmp_path, assert_rejected):
    image = sitk.Image(512, 512, 6, sitk.sitkInt16) - 1000
    image.SetSpacing(spacing)
    sitk.WriteImage(image, tmp_path / "scan.nii")
    assert_rejected(tmp_path / "scan.nii", cause)
