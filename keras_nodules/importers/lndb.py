"""LNDb (Pedrosa et al. 2019): trainNodules_gt.csv, scans named LNDb-0001.mhd, and one label image per reader."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from keras_nodules import ct, tables
from keras_nodules.ct.io.itk_images import get_image_stem
from keras_nodules.ct.morphology import compute_equivalent_diameter
from keras_nodules.errors import InputError
from keras_nodules.importers import cases
from keras_nodules.importers.cases import Case, CaseReader, Volume
from keras_nodules.tables.csv_io import read_text
from keras_nodules.tables.scan_inputs import ScanInput
from keras_nodules.tables.validation import ANY_NUMBER, BINARY, TEXT, ColumnRule, build_range_rule, validate_columns

_STEM_PATTERN = re.compile(r"LNDb-?(?P<scan>\d+)(_rad(?P<reader>\d+))?", re.IGNORECASE)
_WHOLE_NUMBER: ColumnRule = ("a whole number", lambda values: values % 1 == 0)
_RULES = (
    {"LNDbID": _WHOLE_NUMBER, "RadID": TEXT, "RadFindingID": TEXT, "AgrLevel": _WHOLE_NUMBER, "Nodule": BINARY}
    | dict.fromkeys("xyz", ANY_NUMBER)
    | {"Volume": build_range_rule(0, 1e6), "Text": build_range_rule(0, 5)}
)


def list_cases(inputs: Sequence[Path]) -> Iterator[CaseReader]:
    """Lists the scans that have a finding or a reader's label image. LNDb's test scans have neither.

    Args:
        inputs: The directories of the data set, and optionally the table of merged findings.

    Yields:
        A reader for each scan.

    Raises:
        InputError: The table is missing or invalid.
    """
    table_path = cases.select_table(inputs, "trainNodules_gt.csv")
    findings = validate_columns(read_text(table_path, _RULES, list(_RULES)), table_path, _RULES, {})
    for column in ("RadID", "RadFindingID"):
        is_list = findings[column].str.fullmatch(r"\d+(, ?\d+)*")
        is_list &= findings[column].str.count(",") == findings["RadID"].str.count(",")
        tables.reject_rows(~is_list, findings[column], table_path, f"{column} must list a number per reader, as in 1,2")
    scan_paths, mask_paths = {}, collections.defaultdict[int, dict[int, Path]](dict)
    for path in cases.iter_files(cases.add_parent_directories(inputs)):
        if match := _STEM_PATTERN.fullmatch(get_image_stem(path.name)):
            if match["reader"]:
                mask_paths[int(match["scan"])][int(match["reader"])] = path
            else:
                scan_paths[int(match["scan"])] = path
    for number in sorted({*map(int, findings["LNDbID"]), *mask_paths}):
        rows = findings[(findings["LNDbID"] == number) & (findings["Nodule"] == 1)]
        yield functools.partial(_read_case, table_path, number, rows, scan_paths.get(number), mask_paths[number])


def _read_case(
    table_path: Path, number: int, rows: pd.DataFrame, scan_path: Path | None, mask_paths: Mapping[int, Path]
) -> Case:
    scan_id = f"LNDb-{number:04}"
    if scan_path is None:
        raise InputError(table_path, f"the scan {scan_id}.mhd is not among the inputs")
    findings = pd.DataFrame(rows[["x", "y", "z"]].to_numpy(), rows.index, tables.POSITION).assign(
        diameter_mm=rows["Volume"].map(compute_equivalent_diameter),
        texture=rows["Text"].where(rows["Text"] >= 1),
        agreement=rows["AgrLevel"].astype(int),
    )
    layout = cases.read_layout(scan_path)
    is_inside = cases.compute_inside_mask(layout, findings[tables.POSITION])
    tables.require_inside_scan(findings.assign(seriesuid=scan_id), is_inside, table_path)
    # A nodule under 3 mm was not segmented, and has the volume of a 3 mm sphere.
    is_nodule = findings["diameter_mm"].round(2) > cases.MIN_NODULE_DIAMETER_MM
    return Case(
        ScanInput(scan_id, str(scan_path)),
        findings[is_nodule],
        findings.loc[~is_nodule, tables.POSITION].assign(diameter_mm=cases.MIN_NODULE_DIAMETER_MM),
        mask=_build_consensus_mask(rows[is_nodule], mask_paths, layout) if mask_paths else None,
    )


def _build_consensus_mask(rows: pd.DataFrame, mask_paths: Mapping[int, Path], layout: ct.Layout) -> Volume:
    """Labels the voxels that at least half of the readers who segmented a nodule included."""
    voxels_by_finding = {}
    for reader, path in mask_paths.items():
        labels = cases.read_label_image(path, layout).voxels.ravel()
        for value, (voxels,) in ndimage.value_indices(labels, ignore_value=0).items():
            voxels_by_finding[reader, int(value)] = voxels
    label_map = np.zeros(layout.shape, np.uint16)
    for label, (readers, values) in enumerate(zip(rows["RadID"], rows["RadFindingID"], strict=True), 1):
        keys = zip(map(int, readers.split(",")), map(int, values.split(",")), strict=True)
        if segmentations := [voxels_by_finding[key] for key in keys if key in voxels_by_finding]:
            voxels, vote_counts = np.unique(np.concatenate(segmentations), return_counts=True)
            label_map.flat[voxels[2 * vote_counts >= len(segmentations)]] = label
    return Volume(label_map, layout)
