import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import cad, ct
from keras_nodules.cad import lobes
from keras_nodules.errors import InputError


@pytest.fixture(scope="module")
def chest():
    """Returns a scan, five findings, lungmask's lobe labels at 2 mm without the nodules, and a mask writer."""
    positions = [(30, 0, 15), (30, 0, -15), (-30, 0, 20), (-30, 0, 0), (-30, 0, -20)]
    image, _ = ct.phantom(size_mm=(128, 96, 96), nodules=[(*position, 8) for position in positions])
    coarse = image[::2, ::2, ::2]
    z, _, x = np.indices(coarse.GetSize()[::-1]) * 2 - np.reshape([47.5, 0, 63.5], (3, 1, 1, 1))
    lung = (np.abs(sitk.GetArrayFromImage(coarse) + 860) < 70) & (np.abs(x) < 52)
    labels = np.where(x > 0, 1 + (z < 0), 3 + (z < 10) + (z < -10)) * lung

    def write_mask(path, values):
        mask = sitk.GetImageFromArray(values.astype(np.uint8))
        mask.CopyInformation(coarse)
        sitk.WriteImage(sitk.DICOMOrient(mask, "RAS"), path)
        return path

    return (
        ct.read(image),
        cad.Findings("a", tuple(cad.Finding(position, 8, 0.9) for position in positions), 0.5),
        labels,
        write_mask,
    )


@pytest.mark.parametrize(
    "program", ["lungmask", "TotalSegmentator 2", "TotalSegmentator 1", "TotalSegmentator directory"]
)
def test_named_assigns_lobes_from_each_mask_format(program, chest, tmp_path):
    scan, findings, labels, write_mask = chest
    names = ["left upper", "left lower", "right upper", "right middle", "right lower"]
    if program == "TotalSegmentator directory":
        for label, (side, lobe) in enumerate(map(str.split, names), 1):
            path = write_mask(tmp_path / f"lung_{lobe}_lobe_{side}.nii.gz", labels == label).parent
    elif offset := {"lungmask": 0, "TotalSegmentator 2": 9, "TotalSegmentator 1": 12}[program]:
        liver = 5 * (scan.voxels[::2, ::2, ::2] > -100)
        path = write_mask(tmp_path / "all.nii.gz", np.where(labels, labels + offset, liver))
    else:
        path = write_mask(tmp_path / "lobes.nii.gz", labels)
    assert [finding.site for finding in lobes.named(findings, scan, path)] == [f"{name} lobe" for name in names]


@pytest.mark.parametrize(
    "labelling",
    [
        pytest.param([0, 2, 2, 1, 1, 1], id="lungmask's lungs"),
        pytest.param([0, 3, 3, 4, 4, 4], id="LUNA16's lungs"),
        pytest.param([0, 3, 5, 1, 1, 2], id="mirrored"),
        pytest.param([0, 10, 11, 11, 12, 13], id="right labels off by one"),
        pytest.param([0, 1, 2, 3, 2, 5], id="middle lobe with a left label"),
        pytest.param([0] * 6, id="empty"),
        pytest.param(None, id="missing file"),
    ],
)
def test_named_rejects_invalid_mask(labelling, chest, tmp_path):
    scan, findings, labels, write_mask = chest
    path = write_mask(tmp_path / "mask.nii.gz", np.take(labelling, labels)) if labelling else tmp_path / "missing.nii"
    with pytest.raises(InputError, match="the lobe mask"):
        lobes.named(findings, scan, path)
