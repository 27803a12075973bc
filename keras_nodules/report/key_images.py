"""Renders key images, and stores them as DICOM Secondary Capture, which every PACS viewer displays."""

import dataclasses
import functools
import textwrap
from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydicom import uid
from scipy import ndimage

from keras_nodules.cad import Finding, label_map
from keras_nodules.ct.scan import AIR
from keras_nodules.ct.source import Instance, Stack
from keras_nodules.report import content, images, messages
from keras_nodules.report.dicom_common import ObjectContext, build_instance_reference, get_finding_color

FONT_PATH = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
MAX_FINDING_IMAGES = 20
_PANEL_PIXELS = 512
_IMAGE_SIZE = 2 * _PANEL_PIXELS, _PANEL_PIXELS + 100
_MARGIN_PIXELS, _LINE_PIXELS, _FONT_PIXELS, _LINE_CHARACTERS = 12, 27, 19, 92
_SCALE_BAR_MM = 10
_DIRECTION_LETTERS = ("RL", "AP", "FH")  # The negative and positive direction of each LPS axis.


@dataclasses.dataclass(frozen=True)
class KeyImage:
    """One RGB image of a scan's conclusion.

    Attributes:
        image: The pixels.
        instance: The slice that it shows, or None for the summary.
    """

    image: Image.Image
    instance: Instance | None = None


def render_key_images(context: ObjectContext, stack: Stack) -> list[KeyImage]:
    """Renders a summary, and then each finding's nearest slice beside a magnified view with its contour.

    Args:
        context: The conclusion.
        stack: The scan's stored slices.

    Returns:
        The summary and the first `MAX_FINDING_IMAGES` findings, all of one size.
    """
    findings, report = context.conclusion.findings, content.build_report_content(context.record)
    segments = {segment.number: segment.voxels for segment in label_map.build_segments(findings, stack.layout)}
    state = "Verified by a reader" if report.reader else "Preliminary"
    score_name = "probability" if findings.is_calibrated else "score"
    summary = [f"Lung nodule report, version {context.version}", "", *_list_summary_lines(context, report)]
    key_images = [KeyImage(_draw_text(Image.new("RGB", _IMAGE_SIZE), summary, _MARGIN_PIXELS))]
    for number, (finding, row) in enumerate(zip(findings[:MAX_FINDING_IMAGES], report.rows, strict=False), 1):
        (slice_index,) = stack.layout.locate(finding.position_mm)[0]
        mask, voxels = np.zeros(stack.layout.shape[1:], bool), segments.get(number, np.empty((0, 3), int))
        mask[tuple(voxels[voxels[:, 0] == slice_index, 1:].T)] = True
        image = _render_panels(stack, finding, mask, get_finding_color(number))
        _, location, kind, size, change, category, _ = row
        probability = "" if report.reader else f"{score_name} {finding.probability:.2f} ({finding.confidence})"
        caption = [
            f"Finding {number} of {len(report.rows)}: {kind}, {size}, {location}",
            ", ".join(filter(None, [category and f"Lung-RADS {category}", change, probability])),
            f"{state}. {messages.RESEARCH_NOTICE}",
        ]
        _draw_text(image, caption, _PANEL_PIXELS + _MARGIN_PIXELS)
        key_images.append(KeyImage(image, context.instances[slice_index]))
    return key_images


def _list_summary_lines(context: ObjectContext, report: content.ReportContent) -> list[str]:
    """Returns the wrapped text of the summary image of `context` and its `report`. It does not identify the patient."""
    findings = context.conclusion.findings
    paragraphs = [f"{label}: {value}" for label, value in report.list_fields() if label != "Examination"]
    paragraphs += [
        "",
        f"Findings accepted or added: {len(report.rows)}." if report.reader else messages.format_summary(findings),
    ]
    if not findings and not report.reader:
        paragraphs.append(messages.NO_FINDINGS_DISCLAIMER)
    if len(findings) > MAX_FINDING_IMAGES:
        paragraphs.append(f"The first {MAX_FINDING_IMAGES} have a key image.")
    paragraphs += ["", *report.notices]
    return [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, _LINE_CHARACTERS) or [""]]


def build_secondary_captures(context: ObjectContext, key_images: Sequence[KeyImage]) -> list[hd.SOPClass]:
    """Returns one series of Secondary Capture objects with the `key_images` of `context`."""
    datasets = []
    for number, key_image in enumerate(key_images, 1):
        dataset = context.create_object(
            uid.SecondaryCaptureImageStorage,
            "OT",
            InstanceNumber=number,
            ImageType=["DERIVED", "SECONDARY"],
            ConversionType="WSD",
            BodyPartExamined="CHEST",
            BurnedInAnnotation="NO",  # The attribute refers to text that identifies the patient.
            PatientOrientation=None,
        )
        if key_image.instance:
            dataset.SourceImageSequence = [build_instance_reference(key_image.instance)]
        dataset.set_pixel_data(np.asarray(key_image.image), "RGB", 8, generate_instance_uid=False)
        datasets.append(dataset)
    return datasets


def _render_panels(stack: Stack, finding: Finding, mask: np.ndarray, color: tuple[int, int, int]) -> Image.Image:
    """Draws the slice in its stored orientation, as a PACS displays it, and the magnified view to its right."""
    layout, image = stack.layout, Image.new("RGB", _IMAGE_SIZE)
    (slice_index,), (pixel,) = layout.locate(finding.position_mm)
    plane, spacing = stack.read_slice(slice_index).astype(np.float32), layout.spacing[1:]
    size_mm = finding.long_mm or finding.diameter_mm
    field_mm, detail_mm = (spacing * plane.shape).max(), max(64, 2 * size_mm)
    centre = (np.array(plane.shape) - 1) / 2
    overview, detail = (
        _apply_window(_resample_panel(plane, origin, extent_mm / spacing, AIR))
        for origin, extent_mm in [(centre, field_mm), (pixel, detail_mm)]
    )
    outside = _resample_panel(mask.astype(np.float32), pixel, detail_mm / spacing, 0) < 0.5
    detail[outside & ~ndimage.binary_erosion(outside, iterations=2, border_value=True)] = color
    image.paste(Image.fromarray(np.hstack([overview, detail])))

    draw, middle = ImageDraw.Draw(image), _PANEL_PIXELS / 2
    y, x = middle + (pixel - centre) * spacing * _PANEL_PIXELS / field_mm
    radius_mm = size_mm / 2 + images.RING_GAP_MM
    draw.circle((x, y), radius_mm * _PANEL_PIXELS / field_mm + 4, outline=color, width=2)
    if not mask.any():
        draw.circle((3 * middle, middle), radius_mm * _PANEL_PIXELS / detail_mm, outline=color, width=2)
    draw.line([(_PANEL_PIXELS, 0), (_PANEL_PIXELS, _PANEL_PIXELS)], "black", 4)
    bar_start, bar_y = _PANEL_PIXELS + 2 * _MARGIN_PIXELS, _PANEL_PIXELS - _MARGIN_PIXELS
    draw.line([(bar_start, bar_y), (bar_start + _SCALE_BAR_MM * _PANEL_PIXELS / detail_mm, bar_y)], color, 3)
    down, right = layout.steps[1:]
    labels = {
        (_MARGIN_PIXELS, middle): _get_direction_letter(-right),
        (_PANEL_PIXELS - _MARGIN_PIXELS, middle): _get_direction_letter(right),
        (middle, _MARGIN_PIXELS): _get_direction_letter(-down),
        (bar_start + 32, bar_y - 16): f"{_SCALE_BAR_MM} mm",
    }
    for position, label in labels.items():
        draw.text(position, label, "white", _load_font(), anchor="mm", stroke_width=2, stroke_fill="black")
    return image


def _resample_panel(plane: np.ndarray, centre: np.ndarray, extent: np.ndarray, fill: float) -> np.ndarray:
    """Returns a square panel of `plane` around the pixel `centre`, which spans `extent` (rows, columns)."""
    steps = extent / _PANEL_PIXELS
    offset = centre - steps * (_PANEL_PIXELS - 1) / 2
    return ndimage.affine_transform(plane, steps, offset, (_PANEL_PIXELS, _PANEL_PIXELS), order=1, cval=fill)


def _apply_window(values: np.ndarray) -> np.ndarray:
    level, width = images.WINDOWS["Lung"]
    gray = np.clip((values - level) / width + 0.5, 0, 1) * 255
    return gray.round().astype(np.uint8)[..., None].repeat(3, axis=-1)


def _get_direction_letter(direction: np.ndarray) -> str:
    axis = np.abs(direction).argmax()
    return _DIRECTION_LETTERS[axis][int(direction[axis] > 0)]


def _draw_text(image: Image.Image, lines: Sequence[str], top: int) -> Image.Image:
    """Draws `lines` from the row `top`. The font shrinks if they would not fit in `image`."""
    scale = min(
        1,
        (image.height - top) / (len(lines) * _LINE_PIXELS),
        (image.width - 2 * _MARGIN_PIXELS) / max(map(_load_font().getlength, lines)),
    )
    draw, font = ImageDraw.Draw(image), _load_font(int(_FONT_PIXELS * scale))
    for index, line in enumerate(lines):
        draw.text((_MARGIN_PIXELS, top + index * _LINE_PIXELS * scale), line, "white", font)
    return image


@functools.cache
def _load_font(size: int = _FONT_PIXELS) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_PATH, size)
