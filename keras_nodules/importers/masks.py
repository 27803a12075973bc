"""Label images in the layout of nnU-Net or the Medical Segmentation Decathlon: imagesTr, labelsTr and dataset.json."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from keras_nodules.ct.io.itk_images import get_image_stem
from keras_nodules.errors import InputError
from keras_nodules.importers import cases, segments
from keras_nodules.importers.cases import Case, CaseReader
from keras_nodules.tables.scan_inputs import ScanInput


def list_cases(inputs: Sequence[Path], *, labels: Sequence[str] | None = None) -> Iterator[CaseReader]:
    """Lists the labelled images of data sets.

    Args:
        inputs: Data set directories, or their dataset.json files.
        labels: The names or values of the nodule classes. By default, the only class, or else `DEFAULT_LABELS`.

    Yields:
        A reader for each file in labelsTr and labelsTs.

    Raises:
        InputError: A directory has no labelsTr, dataset.json is invalid, or no class is selected.
    """
    for path in inputs:
        directory = path if path.is_dir() else path.parent
        if not (directory / "labelsTr").is_dir():
            raise InputError(directory, "a data set of --format=masks needs the directories imagesTr and labelsTr")
        names, channel = _read_description(directory / "dataset.json")
        patterns = labels or (segments.DEFAULT_LABELS if len(names) > 1 else ["*"])
        if names and not any(segments.is_selected([name, str(value)], patterns) for value, name in names.items()):
            raise segments.build_selection_error(directory / "dataset.json", names.values(), patterns)
        for split in ("Tr", "Ts"):
            images = _index_images(directory / f"images{split}")
            for case_id, label_path in _index_images(directory / f"labels{split}").items():
                image_path = images.get(f"{case_id}_{channel:04}", images.get(case_id))
                yield functools.partial(_read_case, case_id, image_path, label_path, names, patterns)


def _read_description(path: Path) -> tuple[dict[int, str], int]:
    """Returns the foreground class names by value, and the index of the CT channel."""
    if not path.exists():
        return {}, 0
    with cases.open_json(path) as description:
        names: dict[int, str] = {}
        for key, entry in description["labels"].items():
            # The Decathlon maps a value to a name. nnU-Net 2 maps a name to a value, or to a region's values.
            is_decathlon = key.isdigit() and isinstance(entry, str)
            names |= {int(key): entry} if is_decathlon else {int(value): key for value in np.ravel(entry)}
        channels = description.get("channel_names", description.get("modality", {}))
        channel = next((int(index) for index, name in channels.items() if name.upper() == "CT"), 0)
    return {value: name for value, name in names.items() if value and name != "ignore"}, channel


def _index_images(directory: Path) -> dict[str, Path]:
    paths = cases.iter_files([directory]) if directory.is_dir() else []
    return {stem: path for path in paths if (stem := get_image_stem(path.name))}


def _read_case(
    case_id: str, image_path: Path | None, label_path: Path, names: dict[int, str], labels: Sequence[str]
) -> Case:
    if image_path is None:
        raise InputError(label_path, f"the images directory has neither {case_id} nor {case_id}_0000")
    mask = cases.read_label_image(label_path, cases.read_layout(image_path))
    selected = [
        segments.Segment(name, np.column_stack(indices))
        for value, indices in ndimage.value_indices(mask.voxels, ignore_value=0).items()
        if (name := names.get(int(value)) if names else str(value)) and segments.is_selected([name, str(value)], labels)
    ]
    return segments.build_case(ScanInput(case_id, str(image_path)), mask.layout, selected)
