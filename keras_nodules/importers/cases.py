"""The result of every importer, and the lookup of its input files."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from keras_nodules import ct, tables
from keras_nodules.ct.io.archives import walk_files
from keras_nodules.ct.io.reader import open_stack
from keras_nodules.errors import InputError
from keras_nodules.tables.scan_inputs import ScanInput

MIN_NODULE_DIAMETER_MM = 3.0  # As in LUNA16, a smaller lesion is an excluded finding.


@dataclasses.dataclass(frozen=True, eq=False)
class Volume:
    """An image for `convert` to write.

    Attributes:
        voxels: An array with the shape of `layout`.
        layout: Its geometry.
    """

    voxels: np.ndarray
    layout: ct.Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One annotated scan.

    Attributes:
        scan: The scan's id, path and other manifest values.
        nodules: A table with `tables.SPHERE` in LPS millimetres, and any further annotation columns.
        excluded: A table with `tables.SPHERE`, of findings that are neither nodules nor negatives.
        mask: A label map in which label n is the nth row of `nodules`.
        image: The scan's voxels, if `prepare` cannot read its file.
    """

    scan: ScanInput
    nodules: pd.DataFrame
    excluded: pd.DataFrame | None = None
    mask: Volume | None = None
    image: Volume | None = None


type CaseReader = Callable[[], Case]
"""Reads one case on demand, so that an `InputError` affects only that scan."""


def iter_files(inputs: Sequence[Path]) -> Iterator[Path]:
    """Yields each file of `inputs`, and each file under its directories, once."""
    yield from dict.fromkeys(file for path in inputs for file in walk_files(path))


def add_parent_directories(inputs: Sequence[Path]) -> list[Path]:
    """Returns `inputs`, followed by their parent directories if none of them is a directory."""
    return [*inputs, *([] if any(map(Path.is_dir, inputs)) else (path.parent for path in inputs))]


def select_table(inputs: Sequence[Path], pattern: str) -> Path:
    """Selects a data set's annotation table.

    Args:
        inputs: Files and directories.
        pattern: The glob pattern of the table's published name, for a search of the directories.

    Returns:
        The CSV file among `inputs` or, if there is none, the file under them that matches `pattern`.

    Raises:
        InputError: There is not exactly one such file.
    """
    paths = [path for path in inputs if tables.FILE_NAME_PATTERN.search(path.name)]
    paths = paths or [path for path in iter_files(inputs) if path.match(pattern, case_sensitive=False)]
    if len(paths) != 1:
        raise InputError(inputs[0], f"the inputs must contain one table, such as {pattern}; found {len(paths)}")
    return paths[0]


def read_layout(source: Path | str | ct.Source) -> ct.Layout:
    """Returns the stored geometry of the scan `source`."""
    with open_stack(source) as (stack, _):
        return stack.layout


def compute_inside_mask(layout: ct.Layout, positions_mm: ArrayLike) -> np.ndarray:
    """Returns whether each of the (n, 3) `positions_mm` is within one voxel of the volume of `layout`."""
    indices = (np.reshape(positions_mm, (-1, 3)) - layout.origin) @ np.linalg.inv(layout.steps)
    return ((indices >= -1) & (indices <= (layout.levels[-1] + 1, *layout.shape[1:]))).all(axis=1)


def read_label_image(path: Path, scan_layout: ct.Layout) -> Volume:
    """Reads a label image as stored.

    Args:
        path: The image file.
        scan_layout: The geometry of its scan.

    Returns:
        The labels as uint16.

    Raises:
        InputError: The image is unreadable, is not on the grid of its scan, or has a value that is not a label.
    """
    with open_stack(path) as (stack, _):
        layout, voxels = stack.layout, np.stack(list(map(stack.read_slice, range(stack.layout.shape[0]))))
    corners = np.diag(layout.shape) - np.eye(3, dtype=int), np.zeros(3, int)
    if layout.shape != scan_layout.shape or not all(
        np.allclose(layout.to_world(indices), scan_layout.to_world(indices), atol=layout.spacing.min() / 2)
        for indices in corners
    ):
        raise InputError(path, "a label image must have the shape, spacing, origin and orientation of its scan")
    with np.errstate(invalid="ignore"):
        labels = voxels.astype(np.uint16)
    if not np.array_equal(labels, voxels):
        raise InputError(path, "a label image must contain only whole numbers from 0 to 65535")
    return Volume(labels, layout)


@contextlib.contextmanager
def open_json(path: Path) -> Iterator[Any]:
    """Yields the content of the JSON file `path`, and raises `InputError` if the block finds another structure."""
    try:
        yield json.loads(path.read_bytes())
    except KeyError as error:
        raise InputError(path, f"the key {error} is missing") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(path, "it is not JSON with the expected structure", error) from error
