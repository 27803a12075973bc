"""errors.html: a self-contained gallery of the misses and the worst false positives, with the subgroups."""

import base64
import collections
import dataclasses
import io
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from keras_nodules import tables
from keras_nodules.errors import InputError
from keras_nodules.metrics.error_analysis import ErrorAnalysis
from keras_nodules.storage import PathLike

if TYPE_CHECKING:
    from keras_nodules import ct

type ScanReader = Callable[[str], ct.Scan]
"""Reads a scan by id, or raises `InputError`."""

MAX_GALLERY_ITEMS = 48
_MIN_VIEW_MM, _MAX_VIEW_MM = 48, 160
_LUNG_WINDOW_HU = (-1350, 150)


@dataclasses.dataclass
class _GalleryItem:
    row: dict[str, Any]
    image: str = ""  # A base64 PNG of the three planes, side by side.

    @property
    def diameter_mm(self) -> float:
        diameter_mm = pd.to_numeric(self.row.get("diameter_mm"), errors="coerce")
        return float(diameter_mm) if diameter_mm > 0 else tables.UNMEASURED_DIAMETER_MM

    @property
    def view_mm(self) -> int:
        """Odd, so that the position is in the central voxel."""
        return int(np.clip(2 * self.diameter_mm, _MIN_VIEW_MM, _MAX_VIEW_MM)) | 1


def build_scan_reader(paths: Sequence[PathLike]) -> ScanReader:
    """Creates a reader of scans by id.

    Args:
        paths: DICOM directories, image files, directories of those, and manifests.

    Returns:
        The reader.

    Raises:
        InputError: `paths` contain no scan.
    """
    from keras_nodules.tables.scan_inputs import discover_scans

    scans, skipped = discover_scans(paths)
    if not scans:
        raise skipped[0].error
    scans_by_id = {scan.id: scan for scan in scans}

    def read_scan(scan_id: str) -> ct.Scan:
        if scan_id not in scans_by_id:
            raise InputError(None, "it is not among --scans")
        return scans_by_id[scan_id].read_scan()

    return read_scan


def render_page(
    analyses: Mapping[str, ErrorAnalysis], threshold: float, read_scan: ScanReader | None
) -> tuple[str, list[str]]:
    """Renders errors.html.

    Args:
        analyses: The analyses by the name of their predictions file.
        threshold: The lowest score that is detected.
        read_scan: The source of the images, or None for a page without images. Each scan is read once.

    Returns:
        The HTML, and a warning for each scan whose images are missing.
    """
    sections, items_by_scan, warnings = [], collections.defaultdict(list), []
    for name, analysis in analyses.items():
        galleries = {}
        for title, table in {"Misses": analysis.misses, "False positives": analysis.false_positives}.items():
            rows = table.head(MAX_GALLERY_ITEMS).astype(object)
            items = [_GalleryItem(row) for row in rows.where(rows.notna(), None).to_dict("records")]
            galleries[title] = {"entries": items, "count": len(table)}
            for item in items:
                items_by_scan[item.row["seriesuid"]].append(item)
        sections.append({"name": name, "galleries": galleries, "subgroups": analysis.subgroups.to_dict("records")})
    if read_scan:
        for scan_id, items in items_by_scan.items():
            try:
                _add_images(items, read_scan(scan_id))
            except InputError as error:
                warnings.append(f"errors.html lacks images of the scan {scan_id!r}: {error.cause}")
    environment = jinja2.Environment(loader=jinja2.PackageLoader("keras_nodules.metrics"), autoescape=True)
    template = environment.get_template("errors.html")
    return template.render(sections=sections, threshold=threshold, has_images=bool(read_scan)), warnings


def _add_images(items: Sequence[_GalleryItem], scan: ct.Scan) -> None:
    """Renders the axial, coronal and sagittal plane through each position inside `scan`, with the head at the top."""
    from keras_nodules import ct

    for item in items:
        if scan.contains(position := [item.row[name] for name in tables.POSITION]).all():
            patch, centre = ct.patches(scan, position, item.view_mm)[0, ..., 0], item.view_mm // 2
            planes = np.hstack([patch[centre], patch[::-1, centre], patch[::-1, :, centre]])
            buffer = io.BytesIO()
            Image.fromarray(np.interp(planes, _LUNG_WINDOW_HU, (0, 255)).astype(np.uint8)).save(buffer, "PNG")
            item.image = base64.b64encode(buffer.getvalue()).decode()
