"""`convert`: runs an importer, and writes its cases."""

import inspect
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from keras_nodules import storage, tables
from keras_nodules.errors import InputError, UsageError
from keras_nodules.importers import boxes, dicom_seg, lndb, luna25, masks, monai, rtstruct
from keras_nodules.importers.cases import Case, CaseReader, Volume
from keras_nodules.storage import PathLike

FORMATS: dict[str, Callable[..., Iterable[CaseReader]]] = {
    "masks": masks.list_cases,
    "rtstruct": rtstruct.list_cases,
    "dicom_seg": dicom_seg.list_cases,
    "monai": monai.list_cases,
    "luna25": luna25.list_cases,
    "lndb": lndb.list_cases,
    "boxes": boxes.list_cases,
}
"""The importers by format name. Each takes the input paths, and its options as keyword arguments."""

_OUTPUT_NAMES = ["scans.csv", "annotations.csv", "excluded.csv", "masks", "images"]
_LPS_TO_RAS = np.diag([-1, -1, 1, 1])

_log = logging.getLogger(__name__)


def convert(
    inputs: Sequence[PathLike], output: PathLike, *, format: str, overwrite: bool = False, **options: Any
) -> list[str]:
    """Writes scans.csv, annotations.csv, excluded.csv and masks for `prepare`. docs/converting.md has the formats.

    Args:
        inputs: The files and directories of the annotations and their scans.
        output: The local output directory.
        format: A key of `FORMATS`.
        overwrite: Whether to replace a conversion of other inputs or options.
        **options: The format's options: `labels`, `columns`, `box_mode` or `coordinates`. None selects the default.

    Returns:
        An error message for each scan that failed. The other scans are written.

    Raises:
        UsageError: `format` is unknown or does not take one of `options`, or `output` holds another conversion.
        InputError: An input is missing, or the annotations cannot be read.

    Example:
        >>> errors = importers.convert(["Task06_Lung"], "converted", format="masks")
    """
    if format not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}; received {format!r}")
    options = {name: value for name, value in options.items() if value is not None}
    if unknown_options := sorted(options.keys() - inspect.signature(FORMATS[format]).parameters.keys()):
        raise UsageError(f"--{unknown_options[0]} does not apply to --format={format}")
    paths, directory = list(map(Path, inputs)), storage.require_local_path(output)
    if not paths:
        raise UsageError("INPUT is missing: pass the annotations and their scans")
    if missing_paths := [path for path in paths if not path.exists()]:
        raise InputError(missing_paths[0], "no such file or directory")
    readers = list(FORMATS[format](paths, **options))
    if not readers:
        raise InputError(paths[0], f"the inputs contain no annotated scan of --format={format}")

    inputs_hash = storage.hash_json([_get_relative_path(path, directory) for path in paths])[:6]
    settings = {"format": format, "inputs": inputs_hash, "options": options}
    errors, scan_rows, nodules, excluded = [], {}, {}, {}
    with storage.acquire_output(directory, "convert", _OUTPUT_NAMES, settings=settings, overwrite=overwrite):
        for read_case in tqdm(readers, "convert", unit="scan", leave=False, disable=None):
            try:
                case = read_case()
                if (scan_id := case.scan.id) in scan_rows:
                    raise InputError(case.scan.path, f"its id {scan_id} is also that of another scan")
            except InputError as error:
                errors.append(str(error))
                continue
            scan_rows[scan_id] = _write_case(case, directory)
            nodules[scan_id], excluded[scan_id] = case.nodules, case.excluded
        if scan_rows:
            manifest = pd.DataFrame(list(scan_rows.values()), dtype=object).replace("", None)
            tables.write(manifest.dropna(axis=1, how="all"), directory / "scans.csv")
            tables.write(annotations := _concatenate_findings(nodules), directory / "annotations.csv")
            tables.write(_concatenate_findings(excluded), directory / "excluded.csv")
            _log.info(
                "%d nodules in %d of %d scans written to %s", len(annotations), len(manifest), len(readers), output
            )
    return errors


def _write_case(case: Case, directory: Path) -> dict[str, Any]:
    """Writes the image and the mask of `case`, if it has them, and returns its manifest row."""
    scan = case.scan
    # An id is user input, so it may not be a valid or distinct file name.
    filename = f"{re.sub(r'[^A-Za-z0-9-]', '_', scan.id)[:80]}_{storage.hash_text(scan.id)[:8]}.nii.gz"
    row = {"seriesuid": scan.id, "path": _get_relative_path(scan.path, directory)}
    for column, subdirectory, volume in [("path", "images", case.image), ("mask", "masks", case.mask)]:
        if volume:
            row[column] = f"{subdirectory}/{filename}"
            _write_nifti(volume, directory / row[column])
    return row | {"patient": scan.patient, "subset": scan.subset, "source_seriesuid": scan.source_seriesuid}


def _write_nifti(volume: Volume, path: Path) -> None:
    """NIfTI has one slice spacing, so unevenly spaced slices are repeated on a grid of their smallest spacing."""
    import nibabel

    layout = volume.layout
    step_count = round(layout.levels[-1] / np.diff(layout.levels).min())
    levels, level_step = np.linspace(0, layout.levels[-1], step_count + 1, retstep=True)
    voxels = volume.voxels[np.abs(levels[:, None] - layout.levels).argmin(axis=1)]
    affine = nibabel.affines.from_matvec(layout.steps[::-1].T * (1, 1, level_step), layout.origin)
    with storage.write_atomically(path) as temporary_path:
        nibabel.save(nibabel.Nifti1Image(voxels.T, _LPS_TO_RAS @ affine), temporary_path)


def _concatenate_findings(findings_by_scan: dict[str, Any]) -> pd.DataFrame:
    parts = [table.assign(seriesuid=scan_id) for scan_id, table in findings_by_scan.items() if table is not None]
    table, first_columns = pd.concat(parts or [pd.DataFrame()]), ["seriesuid", *tables.SPHERE]
    return table.reindex(columns=list(dict.fromkeys([*first_columns, *table]))).round(dict.fromkeys(tables.SPHERE, 3))


def _get_relative_path(path: PathLike, directory: Path) -> str:
    """Does not resolve a link in the last component, whose name may be the scan's id."""
    return os.path.relpath(Path(path).absolute().parent.resolve() / Path(path).absolute().name, directory.resolve())
