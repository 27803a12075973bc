"""The files of one comparison: changes.csv, changes.json and a page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from keras_nodules import ct, storage, tables
from keras_nodules.cad import Finding
from keras_nodules.cad.changes import CHANGES_DISCLAIMER, Change, Changes
from keras_nodules.cad.numbering import SliceNumbering
from keras_nodules.report import html_writer, images
from keras_nodules.store import exports, serialization

TABLE_FILENAME, _JSON_FILENAME, PAGE_FILENAME = FILENAMES = ("changes.csv", "changes.json", "index.html")

type ComparisonImages = Sequence[Sequence[dict[str, Any] | None]]


def get_directory(results_directory: Path, scan_id: str) -> Path:
    """Returns the subdirectory of `results_directory` for the comparison of `scan_id` with its prior."""
    return results_directory / exports.CHANGES_DIRECTORY / exports.get_file_stem(scan_id)


def write(changes: Changes, prior_scan: ct.Scan, scan: ct.Scan, output: storage.PathLike) -> Path:
    """Writes the table, the JSON file and the page of one comparison.

    Args:
        changes: The result of comparing the two scans.
        prior_scan: The earlier scan.
        scan: The current scan.
        output: The directory for this comparison alone.

    Returns:
        The path of the HTML page.

    Example:
        >>> page_path = report.comparison.write(changes, prior_scan, scan, "comparison")
    """
    directory = storage.require_local_path(output)
    comparison_images = build_images(changes, prior_scan, scan)
    with storage.acquire_output(directory, "comparison", FILENAMES):
        write_files(changes, comparison_images, directory)
    return directory / PAGE_FILENAME


def write_files(changes: Changes, comparison_images: ComparisonImages | None, directory: Path, **context: Any) -> None:
    """Writes the `FILENAMES` of `changes` to `directory`. The page takes `context`, and needs `comparison_images`."""
    tables.write(build_table(changes), directory / TABLE_FILENAME)
    content = {"format_version": serialization.CHANGES_FORMAT_VERSION, "lung_rads": changes.lung_rads}
    content |= {"next_step": changes.next_step, "findings": serialization.to_dict(changes.findings)}
    storage.write_json(directory / _JSON_FILENAME, content | serialization.serialize_changes(changes))
    if comparison_images is not None:
        page = render_page(changes, comparison_images, **context)
        storage.write_bytes(directory / PAGE_FILENAME, page.encode(errors="replace"))


def read(directory: storage.PathLike) -> Changes:
    """Reads a comparison that `write` stored.

    Args:
        directory: The directory that contains changes.json.

    Returns:
        The stored comparison.

    Raises:
        InputError: changes.json is missing, damaged, or from a newer release.
    """
    return serialization.read_changes(storage.require_local_path(directory) / _JSON_FILENAME)


def build_table(changes: Changes) -> pd.DataFrame:
    """Returns the rows of `changes` in changes.csv."""
    return changes.table().assign(format_version=serialization.CHANGES_FORMAT_VERSION)


def build_images(changes: Changes, prior_scan: ct.Scan, scan: ct.Scan) -> ComparisonImages:
    """Returns each nodule's prior and current patch in JSON types, or None where its position is unknown."""
    timepoints = [(timepoint, SliceNumbering.from_scan(timepoint)) for timepoint in (prior_scan, scan)]
    return [_build_patches(change, timepoints) for change in changes]


def render_page(
    changes: Changes, comparison_images: ComparisonImages, template: jinja2.Template | None = None, **context: Any
) -> str:
    """Renders the self-contained page of a comparison.

    Args:
        changes: The comparison.
        comparison_images: Its stored `build_images`.
        template: A template that extends comparison.html. By default, comparison.html itself.
        **context: Further variables for `template`. With the current scan's `record`, the page names the patient and
            has links, whose `urls` default to those in a results directory.

    Returns:
        The HTML.
    """
    nodules = [
        {"change": change, "patches": patches, "volume_curve": _build_volume_curve(change, changes.days)}
        for change, patches in zip(changes, comparison_images, strict=True)
    ]
    template = template or html_writer.get_environment().get_template("comparison.html")
    scan_url, prior_url = (
        f"../../{exports.REPORTS_DIRECTORY}/{exports.get_file_stem(scan_id)}.html"
        for scan_id in (changes.findings.scan_id, changes.prior_id)
    )
    defaults = {"record": None, "urls": {"scan": scan_url, "prior": prior_url, "index": "../../index.html"}}
    return template.render(defaults | context, changes=changes, nodules=nodules, disclaimer=CHANGES_DISCLAIMER)


def _build_patches(change: Change, timepoints: Sequence[tuple[ct.Scan, SliceNumbering]]) -> list[dict[str, Any] | None]:
    findings = [finding for finding in (change.before, change.after) if finding]
    size_mm = max(map(images.select_patch_size, findings))
    placeholder = change.place and Finding(change.place, findings[0].diameter_mm, 0.0)
    return [
        images.serialize_patch(scan, target, numbering, size_mm) if (target := finding or placeholder) else None
        for finding, (scan, numbering) in zip((change.before, change.after), timepoints, strict=True)
    ]


def _build_volume_curve(change: Change, interval_days: float) -> list[tuple[float, float | None]]:
    """Returns pairs of days from the current scan and volume in mm3. Empty if the change is indeterminate."""
    prior_volumes = [(-visit.days_ago, visit.nodule.volume_mm3) for visit in change.history] or [(-interval_days, 0.0)]
    return [*prior_volumes, (0, change.after.volume_mm3 if change.after else 0.0)] if change.change else []
