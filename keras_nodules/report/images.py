"""Renders the images of a page, in the radiological convention: the patient's right is on the image's left."""

import base64
import dataclasses
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from keras_nodules import ct
from keras_nodules.cad import Finding
from keras_nodules.cad.numbering import SliceNumbering

WINDOWS = {"Lung": (-600, 1500), "Soft tissue": (40, 400)}  # (level, width) in HU
RING_GAP_MM = 3
_PATCH_SIZES_MM = (64, 96, 128, 160)
_HU_QUANTIZATION_STEP = 8  # uint8 then covers the range from air to bone.
_ATTENTION_SIZE_MM = 32
_PROJECTION_STRIDE = 3
_PROJECTION_GAMMA = 1.3  # Darkens the lungs relative to the chest wall.
_MIN_LABEL_CELLS = 12**2


@dataclasses.dataclass(frozen=True)
class Plane:
    """An anatomical viewing plane.

    Attributes:
        name: The display name.
        axis: The axis of a (z, y, x) array that is normal to the plane.
        sides: The orientation labels at the image's left, right, top and bottom edges.
        right: The LPS direction (x, y, z) of increasing columns.
        down: The LPS direction (x, y, z) of increasing rows.
    """

    name: str
    axis: int
    sides: str
    right: tuple[int, int, int]
    down: tuple[int, int, int]

    @property
    def is_flipped(self) -> bool:
        """Whether the array's rows are reversed for display, so that z increases upwards."""
        return self.axis != 0

    def compute_frames(self, grid: ct.Grid, shape: Sequence[int], slice_indices: ArrayLike) -> dict[str, Any]:
        """Computes the geometry of slices in this plane, in the form that slice_view.js reads.

        Args:
            grid: The grid of the array.
            shape: The (z, y, x) shape of the array.
            slice_indices: The indices of the slices along `axis`.

        Returns:
            `right`, `down`, `width`, `height` and `origins`, the LPS position of each slice's top left corner.
        """
        height, width = np.delete(shape, self.axis).tolist()
        corners = np.tile([shape[0] - 0.5 if self.is_flipped else -0.5, -0.5, -0.5], (np.size(slice_indices), 1))
        corners[:, self.axis] = slice_indices
        origins = grid.to_world(corners).round(3).tolist()
        return {"right": self.right, "down": self.down, "width": width, "height": height, "origins": origins}


AXIAL, CORONAL, SAGITTAL = PLANES = (
    Plane("Axial", 0, "RLAP", (1, 0, 0), (0, 1, 0)),
    Plane("Coronal", 1, "RLSI", (1, 0, 0), (0, 0, -1)),
    Plane("Sagittal", 2, "APSI", (0, 1, 0), (0, 0, -1)),
)


@dataclasses.dataclass(frozen=True)
class EncodedImage:
    """A JPEG image with 1 mm pixels.

    Attributes:
        plane: The viewing plane.
        uri: The image as a data URI.
        frames: Its geometry, from `Plane.compute_frames`.
    """

    plane: Plane
    uri: str
    frames: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Callout:
    """The marker and the number label of a finding on a projection, in pixels.

    Attributes:
        number: The finding's number, from 1.
        centre: The (column, row) of the marker ring.
        radius: The radius of the ring.
        hit_radius: The radius of the ring's click target, which overlaps no other finding's.
        label_centre: The (column, row) of the label.
        label_radius: The radius of the label.
    """

    number: int
    centre: list[float]
    radius: float
    hit_radius: float
    label_centre: list[float]
    label_radius: float


def render_projection(scan: ct.Scan, plane: Plane) -> EncodedImage:
    """Returns the average intensity projection of `scan` along `plane.axis`."""
    samples = scan.voxels[(slice(None),) * plane.axis + (slice(None, None, _PROJECTION_STRIDE),)]
    mean = samples.mean(axis=plane.axis, dtype=np.float32)
    low, high = np.percentile(mean, (1, 99.8))
    return _encode_image(np.clip((mean - low) / max(high - low, 1), 0, 1) ** _PROJECTION_GAMMA, scan, plane, 0)


def compute_callouts(image: EncodedImage, findings: Sequence[Finding]) -> list[Callout]:
    """Positions the markers and non-overlapping labels of findings on a projection.

    Each label is greedily assigned the nearest free cell of a grid. Cells that overlap a marker or an orientation
    label are penalized.

    Args:
        image: The projection.
        findings: The findings to label.

    Returns:
        One callout per finding, in order.
    """
    plane, size = image.plane, np.array([image.frames["width"], image.frames["height"]])
    offsets = np.reshape([finding.position_mm for finding in findings], (-1, 3)) - image.frames["origins"][0]
    centres = offsets @ np.transpose([plane.right, plane.down])
    radii = np.array([finding.diameter_mm / 2 + RING_GAP_MM for finding in findings])
    cell_size = math.sqrt(size.prod() / max(_MIN_LABEL_CELLS, 2 * len(findings)))
    cells = (np.indices(np.maximum(size // cell_size, 1).astype(int)).reshape(2, -1).T + 0.5) * cell_size
    distances = np.linalg.norm(cells[:, None] - centres, axis=-1)
    cost = distances + size.sum() * (distances < radii + cell_size / 2).any(axis=1, keepdims=True)
    edge_labels = size * [(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)]
    cost += 2 * size.sum() * (np.abs(cells[:, None] - edge_labels).max(axis=-1) < cell_size).any(axis=1, keepdims=True)
    callouts = []
    for index, (centre, radius) in enumerate(zip(centres, radii, strict=True)):
        cell_index = cost[:, index].argmin()
        cost[cell_index] = np.inf
        neighbour_distance = np.delete(np.linalg.norm(centres - centre, axis=1), index).min(initial=np.inf)
        hit_radius = min(radius, neighbour_distance / 2)
        label_centre = cells[cell_index].round(2).tolist()
        callouts.append(
            Callout(index + 1, centre.round(2).tolist(), radius, hit_radius, label_centre, 0.46 * cell_size)
        )
    return callouts


def render_axial_slice(scan: ct.Scan, position_mm: ArrayLike) -> EncodedImage:
    """Returns the axial slice of `scan` through `position_mm`, in the lung window."""
    level, width = WINDOWS["Lung"]
    slice_index = scan.get_patch_corners(position_mm, 1)[0, 0]
    intensities = np.clip((scan.voxels[slice_index].astype(np.float32) - level) / width + 0.5, 0, 1)
    return _encode_image(intensities, scan, AXIAL, slice_index)


def select_patch_size(finding: Finding) -> int:
    """Returns the smallest patch size in mm that contains `finding` with an 8 mm margin, or else the largest."""
    radius_mm = finding.diameter_mm / 2
    if finding.mask is not None:
        radius_mm = np.abs(finding.mask.positions() - finding.position_mm).max(initial=radius_mm)
    return next((size_mm for size_mm in _PATCH_SIZES_MM if size_mm >= 2 * radius_mm + 16), _PATCH_SIZES_MM[-1])


def serialize_patch(
    scan: ct.Scan, finding: Finding, numbering: SliceNumbering, size_mm: int | None = None
) -> dict[str, Any]:
    """Serializes the patch around a finding for the detail views of detail_views.js.

    Args:
        scan: The scan to crop.
        finding: The finding at the centre of the patch.
        numbering: The scan's slice labels, for the captions.
        size_mm: The side length of the patch. Defaults to `select_patch_size(finding)`.

    Returns:
        The quantized voxels, the finding's geometry and attention map, and each plane's frames, in JSON types.
    """
    size = size_mm or select_patch_size(finding)
    grid = scan.grid.shift_origin(scan.get_patch_corners(finding.position_mm, size)[0])
    geometry: dict[str, Any] = {
        "position_mm": list(map(float, finding.position_mm)),
        "diameter_mm": float(finding.diameter_mm),
    }
    if (mask := finding.mask) is not None:
        geometry["mask"] = dataclasses.asdict(mask.grid) | {
            "shape": mask.voxels.shape,
            "voxels": _encode_uint8(mask.voxels * 1.0),
        }
    attention = finding.attention
    return {
        "size": size,
        "voxels": _encode_uint8((ct.patches(scan, finding.position_mm, size) - ct.AIR) / _HU_QUANTIZATION_STEP),
        "intercept": ct.AIR,
        "slope": _HU_QUANTIZATION_STEP,
        "geometry": geometry,
        "attention": None if attention is None else _encode_uint8(attention / max(attention.max(), 1e-9) * 255),
        "attentionSize": _ATTENTION_SIZE_MM,
        "planes": [_compute_patch_frames(plane, grid, size, finding, numbering) for plane in PLANES],
    }


def _compute_patch_frames(
    plane: Plane, grid: ct.Grid, size: int, finding: Finding, numbering: SliceNumbering
) -> dict[str, Any]:
    centre = grid.to_index(finding.position_mm)[0]
    start_index = int(centre[plane.axis] + 0.5)
    indices = np.tile(centre, (size, 1))
    indices[:, plane.axis] = np.arange(size)
    positions = grid.to_world(indices)
    captions = [f"{'zyx'[plane.axis]} = {value:.1f} mm" for value in positions[:, 2 - plane.axis]]
    if plane.axis == numbering.axis:
        # The initial slice gets the finding's slice label, although it can be up to 0.5 mm from the finding.
        positions[start_index] = finding.position_mm
        labels = numbering.get_labels(positions)
        captions = [f"{label}, {caption}" for label, caption in zip(labels, captions, strict=True)]
    frames = plane.compute_frames(grid, (size,) * 3, np.arange(size))
    return frames | {"isFlipped": plane.is_flipped, "start": start_index, "captions": captions}


def _encode_image(intensities: np.ndarray, scan: ct.Scan, plane: Plane, slice_index: int) -> EncodedImage:
    image = Image.fromarray(np.rint(255 * (intensities[::-1] if plane.is_flipped else intensities)).astype(np.uint8))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    uri = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return EncodedImage(plane, uri, plane.compute_frames(scan.grid, scan.voxels.shape, [slice_index]))


def _encode_uint8(values: np.ndarray) -> str:
    """Returns `values` rounded, clipped to uint8 and encoded in base64."""
    return base64.b64encode(np.clip(np.rint(values), 0, 255).astype(np.uint8).tobytes()).decode()
