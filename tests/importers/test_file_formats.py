import datetime
import json

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import ct, data, importers, tables
from keras_nodules.errors import InputError
from keras_nodules.importers import segments
from keras_nodules.tables.scan_inputs import ScanInput


@pytest.mark.parametrize(
    ("image_name", "description"),
    [
        ("a.nii.gz", {"labels": {"0": "background", "1": "cancer"}, "modality": {"0": "CT"}}),
        (
            "a_0001.nii.gz",
            {"labels": {"background": 0, "nodule": 1, "lung": 2}, "channel_names": {"0": "PET", "1": "CT"}},
        ),
    ],
)
def test_masks_positions_match_the_scan(phantom, image_name, description, run_convert, tmp_path):
    labels = np.minimum(phantom.labels, 1)
    labels[0, 0, 0], labels[-3:, :9, :9] = 1, 2 * ("lung" in description["labels"])
    phantom.write(tmp_path / "in" / "imagesTr" / image_name)
    phantom.write(tmp_path / "in" / "labelsTr" / "a.nii.gz", labels)
    (tmp_path / "in" / "labelsTr" / "._a.nii.gz").write_text("The Decathlon's archives contain such files.")
    (tmp_path / "in" / "dataset.json").write_text(json.dumps(description))
    assert run_convert(tmp_path / "in", "--format=masks")[0] == 0
    phantom.assert_converted(tmp_path / "out")
    speck = tables.read_excluded(tmp_path / "out" / "excluded.csv")
    np.testing.assert_allclose(speck[tables.POSITION], [phantom.image.GetOrigin()], atol=1e-3)


def test_masks_skips_invalid_cases_and_prepare_reads_the_rest(flipped_phantom, run_convert, run_command, tmp_path):
    for name in ("valid", "empty", "shifted"):
        flipped_phantom.write(tmp_path / "in" / "imagesTr" / f"{name}_0000.nii.gz")
    for name, scale in {"valid": 1, "empty": 0, "no_image": 1}.items():
        flipped_phantom.write(tmp_path / "in" / "labelsTr" / f"{name}.nii.gz", scale * flipped_phantom.labels)
    sitk.WriteImage(sitk.GetImageFromArray(flipped_phantom.labels), tmp_path / "in" / "labelsTr" / "shifted.nii.gz")
    status, stderr = run_convert(tmp_path / "in", "--format=masks")
    assert (status, "neither no_image" in stderr, "orientation of its scan" in stderr) == (1, True, True)
    flags = [f"--{name}={tmp_path / 'out' / name}.csv" for name in ("annotations", "excluded")]
    assert run_command("prepare", tmp_path / "out" / "scans.csv", *flags, f"--output={tmp_path / 'shards'}")[0] == 0
    assert {shard.id: len(shard.nodules) for shard in data.Shards.open(tmp_path / "shards")} == {"valid": 2, "empty": 0}
    with pytest.raises(InputError, match="annotation column malignant 1, or malignancy above 3"):
        data.dataset(tmp_path / "shards", task="malignancy", training=True)


def test_custom_format_on_unevenly_spaced_slices_keeps_the_geometry(tmp_path, monkeypatch):
    layout = ct.Layout((5, 9, 9), np.zeros(3), np.eye(3)[::-1], np.array([0, 1, 2, 5, 8]))
    indices = np.argwhere(np.ones((1, 4, 4))) + np.array([3, 2, 2])
    case = segments.build_case(ScanInput("../=a", "a.mha"), layout, [segments.Segment("mine", indices)])
    monkeypatch.setitem(importers.FORMATS, "mine", lambda _: [lambda: case])
    assert importers.convert([tmp_path], tmp_path / "out", format="mine") == []
    np.testing.assert_allclose(case.nodules[tables.SPHERE], [[3.5, 3.5, 5, np.cbrt(6 * 48 / np.pi)]])
    (mask_path,) = (tmp_path / "out" / "masks").iterdir()
    assert sitk.GetArrayFromImage(sitk.ReadImage(mask_path)).sum(axis=(1, 2)).tolist() == [0] * 4 + [16] * 3 + [0] * 2


@pytest.mark.parametrize("flags", [[], ["--box_mode=xyzxyz", "--coordinates=ras"]])
def test_monai_positions_match_the_scan(phantom, flags, run_convert, tmp_path):
    phantom.write(tmp_path / "images" / "1.2.3" / "1.2.3.nii.gz")
    centres, sizes = phantom.spheres[:, :3], phantom.spheres[:, [3, 3, 3]]
    ras_centres = centres * (-1, -1, 1)
    boxes = np.c_[ras_centres - sizes / 2, ras_centres + sizes / 2] if flags else np.c_[centres, sizes]
    entry = {"image": "1.2.3/1.2.3.nii.gz", "box": boxes.tolist(), "label": [0, 0]}
    paths = [tmp_path / f"{section}.json" for section in ("training", "validation")]
    for path in paths:
        path.write_text(json.dumps({path.stem: [entry], "test": [{"image": "unlabelled.nii.gz"}]}))
    assert run_convert(*paths, tmp_path / "images", "--format=monai", *flags)[0] == 0
    phantom.assert_converted(tmp_path / "out", has_mask=False)
    assert tables.read_manifest(tmp_path / "out" / "scans.csv")["subset"].tolist() == [1]
    if flags:
        status, stderr = run_convert(*paths, tmp_path / "images", "--format=monai", "--overwrite")
        assert (status, "read as cccwhd with --coordinates=lps" in stderr) == (1, True)


def test_boxes_in_voxels_with_mapped_columns_match_the_scan(phantom, run_convert, tmp_path):
    phantom.write(tmp_path / "in" / "007.mha")
    radii = phantom.spheres[:, 3:] / 2 / phantom.image.GetSpacing()
    names = [f"{axis}{end}" for end in "12" for axis in "xyz"]
    table = pd.DataFrame(np.c_[phantom.indices - radii, phantom.indices + radii], columns=names)
    table.assign(case="007", cancer=[1, 0], name="Doe").to_csv(tmp_path / "in" / "boxes.csv", sep=";", decimal=",")
    columns = "seriesuid=Case,malignant=cancer,minX=x1,minY=y1,minZ=z1,max_x=x2,max_y=y2,max_z=z2"
    flags = ["--format=boxes", f"--columns={columns}", "--coordinates=voxel"]
    assert run_convert(tmp_path / "in" / "boxes.csv", *flags)[0] == 0
    nodules = phantom.assert_converted(tmp_path / "out", has_mask=False)
    assert nodules.drop(columns=tables.SPHERE).to_dict("list") == {"seriesuid": ["007"] * 2, "malignant": [1, 0]}


@pytest.mark.parametrize(("second_id", "expected_ids"), [("a", ["a", "b"]), ("B", ["a"])])
def test_boxes_lists_scans_without_rows_only_if_every_id_is_known(
    second_id, expected_ids, flipped_phantom, run_convert, tmp_path
):
    for scan_id in "ab":
        flipped_phantom.write(tmp_path / "scans" / f"{scan_id}.mha")
    table = pd.DataFrame(flipped_phantom.spheres, columns=tables.SPHERE).assign(seriesuid=["a", second_id])
    tables.write(table, tmp_path / "boxes.csv")
    run_convert(tmp_path / "boxes.csv", tmp_path / "scans", "--format=boxes")
    assert tables.read_seriesuids(tmp_path / "out" / "scans.csv") == expected_ids


@pytest.mark.parametrize(
    ("text", "flags", "status", "message"),
    [
        ("seriesuid,x\na,1", ["--format=boxes"], 1, "needs the columns coordX"),
        ("seriesuid,x\na,1", ["--format=boxes", "--columns=malignant=cancer"], 1, "needs the columns cancer"),
        ("seriesuid,coordX,coordY,coordZ,diameter_mm\na,1,1,1,5", ["--format=boxes"], 1, "line 2: the scan 'a'"),
        ("", ["--format=boxes", "--columns=x"], 2, "FIELD=COLUMN"),
        ("", ["--format=boxes", "--labels=a"], 2, "--labels does not apply"),
        ("", ["--format=coco"], 2, "must be one of masks"),
        ("[]", ["--format=monai"], 1, "not JSON with the expected structure"),
        ("seriesuid,path\na,b", ["--format=rtstruct"], 1, "no annotated scan"),
        ("AnnotationID,PatientID,SeriesInstanceUID,CoordX,CoordY,CoordZ", ["--format=luna25"], 1, "columns label"),
    ],
)
def test_convert_error_is_a_single_line_with_the_cause(text, flags, status, message, run_convert, tmp_path):
    (tmp_path / "in.csv").write_text(text)
    actual_status, stderr = run_convert(tmp_path / "in.csv", *flags)
    assert (actual_status, len(stderr.splitlines())) == (status, 1) and message in stderr


def test_lndb_positions_and_consensus_masks_match_the_scan(phantom, run_convert, tmp_path):
    for number in (2, 3):  # The second is a test scan, without annotations.
        phantom.write(tmp_path / "in" / "data0" / f"LNDb-000{number}.mhd")
    outlier = phantom.labels == 1
    outlier[:4, :20, :20] = True
    for reader, labels in enumerate([phantom.labels, 3 * (phantom.labels == 1), outlier], 1):
        phantom.write(tmp_path / "in" / "masks" / f"LNDb0002_rad{reader}.mhd", labels)
    table = pd.DataFrame(phantom.spheres[[0, 1, 0, 1], :3], columns=list("xyz")).assign(
        LNDbID=2,
        RadID=["1,2,3", "1", "2", "3"],
        RadFindingID=["1,3,1", "2", "1", "2"],
        AgrLevel=[3, 1, 1, 0],
        Nodule=[1, 1, 1, 0],
        Volume=np.pi / 6 * np.array([12, 9, 3, 3]) ** 3,
        Text=[4.5, 0, 5, 0],
    )
    table.to_csv(tmp_path / "in" / "trainNodules_gt.csv", index=False)
    assert run_convert(tmp_path / "in", "--format=lndb")[0] == 0
    nodules = phantom.assert_converted(tmp_path / "out")
    assert nodules[["texture", "agreement"]].to_numpy().tolist() == [["4.5", "3"], ["", "1"]]
    assert len(tables.read_excluded(tmp_path / "out" / "excluded.csv")) == 1


def write_luna25(phantom, directory):
    """Writes the phantom as the block of each of its nodules, with the metadata in (z, y, x) order."""
    origin, spacing, direction = map(np.array, phantom.get_geometry())
    steps = (direction.reshape(3, 3) * spacing).T[::-1, ::-1]
    metadata = {"origin": origin[::-1], "spacing": spacing[::-1], "transform": steps @ np.diag(1 / spacing[::-1])}
    for name, content in {"image": sitk.GetArrayFromImage(phantom.image), "metadata": metadata}.items():
        (directory / "blocks" / name).mkdir(parents=True)
        for block_id in ("7_1", "7_2"):
            np.save(directory / "blocks" / name / block_id, content)
    table = pd.DataFrame(phantom.spheres[:, :3], columns=["CoordX", "CoordY", "CoordZ"])
    table = table.assign(PatientID=7, SeriesInstanceUID="1.2.3", AnnotationID=["7_1", "7_2"], label=[1, 0])
    table.to_csv(directory / "LUNA25_Public_Training_Development_Data.csv", index=False)


def test_luna25_blocks_keep_their_world_positions_and_labels(phantom, run_convert, tmp_path):
    write_luna25(phantom, tmp_path / "in")
    assert run_convert(tmp_path / "in", "--format=luna25")[0] == 0
    manifest = tables.read_manifest(tmp_path / "out" / "scans.csv")
    assert manifest[["patient", "source_seriesuid"]].to_numpy().tolist() == [["7", "1.2.3"]] * 2
    scan, expected = ct.read(manifest["path"].iloc[0]), ct.read(phantom.image)
    np.testing.assert_allclose(scan.grid.origin, expected.grid.origin, atol=1e-3)
    np.testing.assert_allclose(scan.voxels, expected.voxels, atol=1)
    nodules = tables.read_annotations(tmp_path / "out" / "annotations.csv")
    excluded = tables.read_excluded(tmp_path / "out" / "excluded.csv")
    np.testing.assert_allclose(
        nodules[[*tables.POSITION, "malignant"]], np.c_[phantom.spheres[:, :3], [1, 0]], atol=1e-3
    )
    np.testing.assert_array_equal(excluded[tables.POSITION], nodules[tables.POSITION][::-1])


def test_luna25_rejects_other_pickled_objects_and_measurement_training(flipped_phantom, run_convert, tmp_path):
    write_luna25(flipped_phantom, tmp_path / "in")
    np.save(tmp_path / "in" / "blocks" / "metadata" / "7_2", {"origin": datetime.date(2000, 1, 1)})
    status, stderr = run_convert(tmp_path / "in", "--format=luna25")
    assert (status, "datetime.date, which is not an array" in stderr) == (1, True)
    data.prepare([tmp_path / "out" / "scans.csv"], tmp_path / "shards", annotations=[tmp_path / "out/annotations.csv"])
    with pytest.raises(InputError, match="7_1 has diameter_assumed"):
        data.dataset(tmp_path / "shards", task="measurement")
