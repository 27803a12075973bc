"""Shows findings in a notebook: as an HTML table, and as plots."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING

import numpy as np

from keras_nodules import ct
from keras_nodules.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from keras_nodules.cad.findings import Finding, Findings

_COLUMNS = (
    *("finding", "kind", "probability", "confidence", "long_mm", "short_mm", "coordX", "coordY", "coordZ"),
    *("side", "zone", "lobe", "type", "malignancy", "lung_rads", "change"),
)
_LUNG_WINDOW_HU = (-1350, 150)
_MIN_VIEW_MM = 64
# Each plane's horizontal and vertical world axis, as indices into (x, y, z).
_PLANE_AXES = {"axial": (0, 1), "coronal": (0, 2), "sagittal": (1, 2)}


def format_html(findings: Findings) -> str:
    """Returns the text form of `findings`, with its rows replaced by an HTML table."""
    title, *notes = (html.escape(line.strip()) for line in repr(findings).splitlines())
    table_html = ""
    if len(findings):
        notes = notes[1 + len(findings) :]
        table = findings.table().filter(_COLUMNS).dropna(axis="columns", how="all")
        table = table.rename(columns={} if findings.is_calibrated else {"probability": "score"})
        table_html = table.to_html(index=False, na_rep="", float_format=lambda value: f"{value:.4g}")
    return f"<div><p><b>{title}</b></p>{table_html}<p>{'<br>'.join(notes)}</p></div>"


def plot_finding(finding: Finding, scan: ct.Scan, size_mm: float | None = None) -> Figure:
    """Implements `Finding.plot`. The axes are LPS millimetres, and the views have the radiological orientation."""
    from matplotlib import pyplot  # Imported lazily: it selects a GUI backend.

    if size_mm is not None and not 2 <= size_mm <= 512:
        raise UsageError(f"size_mm must be from 2 to 512; received {size_mm}")
    size = round(size_mm or max(_MIN_VIEW_MM, 2 * finding.diameter_mm)) | 1  # Odd, so that one voxel is central.
    voxels = ct.patches(scan, [finding.position_mm], size)[0, ..., 0]
    grid = scan.grid.shift_origin(scan.get_patch_corners([finding.position_mm], size)[0])
    figure, all_axes = pyplot.subplots(1, len(_PLANE_AXES), figsize=(10, 3.6), layout="constrained")
    for axes, (name, (horizontal, vertical)) in zip(all_axes, _PLANE_AXES.items(), strict=True):
        normal_axis = horizontal + vertical - 1  # The remaining world axis, as an index into (z, y, x).
        indices = np.insert(np.indices((size, size)), normal_axis, size // 2, axis=0)
        positions = grid.to_world(indices.reshape(3, -1).T)
        columns, rows = (positions[:, axis].reshape(size, size) for axis in (horizontal, vertical))
        low, high = _LUNG_WINDOW_HU
        axes.pcolormesh(columns, rows, voxels[tuple(indices)], cmap="gray", vmin=low, vmax=high, rasterized=True)
        if finding.mask and (is_inside := finding.mask.contains(positions)).any():
            axes.contour(columns, rows, is_inside.reshape(size, size), [0.5], colors="orange", linewidths=1)
        axes.set(title=name, aspect="equal", xlabel=f"{'xyz'[horizontal]} (mm)", ylabel=f"{'xyz'[vertical]} (mm)")
        axes.yaxis.set_inverted(name == "axial")
    figure.suptitle(", ".join(filter(None, [finding.type, finding.kind, finding.size, finding.site])))
    return figure
