"""Recovers the images from the pages of release 0.3.0, which stored them nowhere else."""

import html
import json
import re
from pathlib import Path
from typing import Any

from keras_nodules.cad import Changes, Findings

_PATCH_PATTERN = r'<div class="closeups"[^>]*>\s*<script type="application/json">(.*?)</script>'
_RENAMED_KEYS = {"lowest": "intercept", "step": "slope", "spot": "geometry", "upright": "isFlipped"}


def read_scan_images(path: Path, findings: Findings) -> dict[str, Any] | None:
    """Returns the images of the scan page at `path`, or None unless release 0.3.0 wrote it for these `findings`."""
    page = _read_page(path)
    geometry, patches = _find_json(r'id="about">(.*?)</script>', page), _find_json(_PATCH_PATTERN, page)
    positions = [tuple(patch["geometry"]["position_mm"]) for patch in patches]
    if not geometry or positions != [finding.position_mm for finding in findings]:
        return None
    numbering = re.search(r'<p class="note">([^<]*?) The nodule score', page)
    return {
        "geometry": {name: geometry[0][name] for name in ("bounds", "shape", "labels", "origins", "steps")},
        "numbering": html.unescape(numbering[1]) if numbering else "",
        "slice_labels": list(map(html.unescape, re.findall(r'<span class="unbroken">(.*?)</span></td>', page))),
        "projections": re.findall(r'<image href="(data:[^"]*)"', page),
        "axial_slices": [
            {"uri": uri, "frames": json.loads(frames)}
            for frames, uri in re.findall(r"""data-frames='([^']*)'.*?<img src="([^"]*)\"""", page, re.DOTALL)
        ],
        "patches": patches,
    }


def read_comparison_images(path: Path, changes: Changes) -> list[list[Any]] | None:
    """Returns the images of the comparison page at `path`, or None unless it has those of `changes`."""
    patches = _find_json(_PATCH_PATTERN, _read_page(path))
    has_patch = [[bool(finding or change.place) for finding in (change.before, change.after)] for change in changes]
    if len(patches) != sum(map(sum, has_patch)):
        return None
    return [[patches.pop(0) if is_shown else None for is_shown in pair] for pair in has_patch]


def _read_page(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _find_json(pattern: str, page: str) -> list[Any]:
    def rename_keys(fields: dict[str, Any]) -> dict[str, Any]:
        return {_RENAMED_KEYS.get(name, name): value for name, value in fields.items()}

    return [json.loads(text, object_hook=rename_keys) for text in re.findall(pattern, page, re.DOTALL)]
