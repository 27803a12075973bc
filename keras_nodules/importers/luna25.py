"""LUNA25: a table of nodules with a pathology label, and a NumPy block with its geometry around each."""

import collections
import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import SimpleITK as sitk

from keras_nodules import ct, tables
from keras_nodules.errors import InputError
from keras_nodules.importers import cases
from keras_nodules.importers.cases import Case, CaseReader, Volume
from keras_nodules.tables.csv_io import read_text
from keras_nodules.tables.scan_inputs import ScanInput
from keras_nodules.tables.validation import BINARY, POINT_RULES, TEXT, validate_columns

_RULES = (
    dict.fromkeys(["AnnotationID", "PatientID", "SeriesInstanceUID"], TEXT)
    | {name: POINT_RULES[name] for name in tables.POSITION}
    | {"label": BINARY}
)
_CROP_SIZE = 96  # Contains a patch at any rotation, and is small enough for `prepare` to treat it as a crop.
_ARRAY_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


class _ArrayUnpickler(pickle.Unpickler):
    """Loads only arrays and built-in containers, because `allow_pickle` would run any code that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"it contains {module}.{name}, which is not an array")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def list_cases(inputs: Sequence[Path]) -> Iterator[CaseReader]:
    """Lists the nodule blocks.

    Args:
        inputs: The table, and the directory that contains the blocks' `image` and `metadata` directories.

    Yields:
        A reader for each row of the table. Its scan id is the `AnnotationID`.

    Raises:
        InputError: The table is missing or invalid, or there are no blocks.
    """
    table_path = cases.select_table(inputs, "*.csv")
    table = validate_columns(read_text(table_path, _RULES, list(_RULES)), table_path, _RULES, {})
    tables.reject_rows(
        table["AnnotationID"].duplicated(), table["AnnotationID"], table_path, "AnnotationID must be unique"
    )
    paths_by_block = collections.defaultdict[str, dict[str, Path]](dict)
    for path in cases.iter_files(cases.add_parent_directories(inputs)):
        if path.suffix == ".npy":
            paths_by_block[path.stem][path.parent.name] = path
    if not paths_by_block:
        raise InputError(table_path, "the inputs contain no nodule blocks: pass the directory of image/ and metadata/")
    for _, series_rows in table.groupby("SeriesInstanceUID", sort=False):
        for line, block_id in series_rows["AnnotationID"].items():
            yield functools.partial(_read_case, table_path, series_rows, line, paths_by_block[block_id])


def _read_case(table_path: Path, series_rows: pd.DataFrame, line: int, paths: Mapping[str, Path]) -> Case:
    row = series_rows.loc[line]
    if missing := [name for name in ("image", "metadata") if name not in paths]:
        raise InputError(table_path, f"{missing[0]}/{row['AnnotationID']}.npy is not among the inputs", line=line)
    block = _read_block(paths["image"], paths["metadata"])
    findings = series_rows[tables.POSITION].assign(diameter_mm=tables.UNMEASURED_DIAMETER_MM)
    nodule = findings.loc[[line]].assign(seriesuid=row["AnnotationID"])
    tables.require_inside_scan(nodule, block.contains(nodule[tables.POSITION]), table_path)
    (corner,) = block.get_patch_corners(nodule[tables.POSITION], _CROP_SIZE)
    crop = block.crop(tuple(map(slice, np.maximum(corner, 0), corner + _CROP_SIZE)))
    others = findings.drop(line)
    return Case(
        ScanInput(
            row["AnnotationID"], str(paths["image"]), row["PatientID"], source_seriesuid=row["SeriesInstanceUID"]
        ),
        nodule.assign(malignant=int(row["label"]), diameter_assumed=1),
        others[crop.contains(others[tables.POSITION])],
        image=Volume(crop.voxels, ct.Scan(crop.voxels, crop.grid).layout),
    )


def _read_block(image_path: Path, metadata_path: Path) -> ct.Scan:
    """The metadata is in (z, y, x) order. Row n of `transform`, times `spacing`, is the step along array axis n."""
    try:
        with metadata_path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            metadata = _ArrayUnpickler(file).load().item()
        axes = (metadata["transform"] * metadata["spacing"])[::-1, ::-1].T
        spacing = np.linalg.norm(axes, axis=0)
        image = sitk.GetImageFromArray(np.load(image_path))
        image.SetOrigin(metadata["origin"][::-1].tolist())
        image.SetSpacing(spacing.tolist())
        image.SetDirection((axes / spacing).ravel().tolist())
        return ct.read(image)
    except InputError as error:
        raise InputError(image_path, error.cause) from error
    except Exception as error:  # Unpickling a damaged file can raise any exception type.
        raise InputError(image_path, "the block or its metadata cannot be read", error) from error
