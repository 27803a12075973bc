"""MONAI's detection data lists: JSON lists of `image`, `box` and `label`, as in its LUNA16 tutorial."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from keras_nodules.ct.io.itk_images import get_image_stem
from keras_nodules.errors import UsageError
from keras_nodules.importers import cases
from keras_nodules.importers.box_geometry import BoxFormat
from keras_nodules.importers.cases import Case, CaseReader
from keras_nodules.tables.scan_inputs import ScanInput

_SECTIONS = ("training", "validation", "test")


def list_cases(inputs: Sequence[Path], *, box_mode: str = "cccwhd", coordinates: str = "lps") -> Iterator[CaseReader]:
    """Lists the images that have a `box` entry.

    Args:
        inputs: Data lists, one per fold, and optionally the base directory of their images. By default, each list's.
        box_mode: MONAI's `gt_box_mode`.
        coordinates: The coordinate system of the boxes.

    Yields:
        A reader for each image. Its subset is the index of the list that validates on it, or else the list count.

    Raises:
        UsageError: `inputs` has no list, or several directories.
        InputError: A list is invalid.
    """
    box_format = BoxFormat(box_mode, coordinates)
    list_paths, directories = list(filter(Path.is_file, inputs)), list(filter(Path.is_dir, inputs))
    if not list_paths or len(directories) > 1:
        raise UsageError("--format=monai takes JSON data lists, and at most one base directory of their images")
    entries, subsets = {}, {}
    for index, list_path in enumerate(list_paths):
        with cases.open_json(list_path) as data_list:
            for section in _SECTIONS:
                for entry in (entry for entry in data_list.get(section, []) if "box" in entry):
                    image_path = next(iter(directories), list_path.parent) / entry["image"]
                    boxes = np.array(entry["box"], float).reshape(len(entry["box"]), 6)
                    entries[image_path] = list_path, boxes, np.reshape(entry.get("label", 0 * boxes[:, 0]), len(boxes))
                    if section == "validation":
                        subsets[image_path] = index

    def read_case(image_path: Path, list_path: Path, boxes: np.ndarray, labels: np.ndarray) -> Case:
        scan_id = get_image_stem(image_path.name) or image_path.name
        scan = ScanInput(scan_id, str(image_path), subset=subsets.get(image_path, len(list_paths)) if subsets else None)
        scan = scan.resolve_source()
        nodules = box_format.to_spheres(boxes, cases.read_layout(scan.source), f"{list_path}, scan {scan_id}")
        return Case(scan, nodules.assign(label=labels))

    for image_path, values in entries.items():
        yield functools.partial(read_case, image_path, *values)
