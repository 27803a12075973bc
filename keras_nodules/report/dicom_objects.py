"""Builds a scan's DICOM objects: the SR and SEG of its reports, and each version that is sent to a PACS."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import highdicom as hd
import pydicom

from keras_nodules import ct
from keras_nodules.ct.io import library_errors
from keras_nodules.ct.source import convert_image_errors
from keras_nodules.errors import InputError
from keras_nodules.report import dicom_seg, dicom_sr
from keras_nodules.report.dicom_common import ObjectContext
from keras_nodules.report.subject import Subject
from keras_nodules.store import ScanRecord
from keras_nodules.store.records import get_instance_reference


@dataclasses.dataclass(frozen=True)
class Version:
    """The objects for one conclusion of a study.

    Attributes:
        number: The position among the study's versions, from 1.
        contents: The DICOM files, in the order of sending. The SR is last, since it references the SEG.
        report: The SR's `get_instance_reference`, or None without an SR.
    """

    number: int
    contents: Sequence[bytes]
    report: Mapping[str, str] | None


def write_segmentation(subject: Subject, path: Path) -> None:
    """Writes the SEG of `subject` to `path`, unless no finding has a mask."""
    _write_object(subject, path, "segmentation", dicom_seg.build_segmentation)


def write_structured_report(subject: Subject, path: Path) -> None:
    """Writes the SR of `subject` to `path`. It references the SEG in `subject.written`, if there is one."""
    segmentation_path = subject.written.get(".seg.dcm")
    segmentation = pydicom.dcmread(segmentation_path, stop_before_pixels=True) if segmentation_path else None
    _write_object(
        subject, path, "structured report", lambda context: dicom_sr.build_structured_report(context, segmentation)
    )


def build_version(
    record: ScanRecord,
    source: ct.Source,
    kinds: Collection[str],
    number: int = 1,
    predecessors: Sequence[Mapping[str, str]] = (),
) -> Version:
    """Builds the objects to send for a scan: those of its latest finished reading, or else the model's.

    Args:
        record: A scan that has a result.
        source: Its DICOM files. Only the slices of the key images are decoded.
        kinds: Any of `sr`, `seg`, `images` and `pdf`.
        number: The version's number, which each SeriesNumber and SeriesDescription shows.
        predecessors: The `Version.report` of each SR that this one replaces.

    Returns:
        The version.

    Raises:
        InputError: The files cannot be read, or their headers are invalid.
    """
    from keras_nodules.report import dicom_pdf, key_images  # Only the service needs ReportLab.

    with _translate_header_errors(source), source.open() as stack:
        context = ObjectContext.from_source(record, source, stack.layout, number)
        contents, report = [], None
        images = key_images.render_key_images(context, stack) if {"images", "pdf"} & set(kinds) else []
        if "images" in kinds:
            contents += context.encode_series(key_images.build_secondary_captures(context, images))
        if "pdf" in kinds:
            contents += context.encode_series([dicom_pdf.build_encapsulated_pdf(context, images)])
        segmentation = dicom_seg.build_segmentation(context) if "seg" in kinds else None
        if segmentation:
            contents += context.encode_series([segmentation])
        if "sr" in kinds:
            document = dicom_sr.build_structured_report(context, segmentation, predecessors)
            contents += context.encode_series([document])
            report = get_instance_reference(document)
    return Version(number, contents, report)


def _write_object(
    subject: Subject, path: Path, object_name: str, build_object: Callable[[ObjectContext], hd.SOPClass | None]
) -> None:
    """Invalid source headers log a warning instead of raising, so that the scan's other reports are still written."""
    source = subject.scan.source
    assert source is not None
    try:
        with _translate_header_errors(source):
            context = ObjectContext.from_source(subject.record, source, subject.scan.layout)
            contents = context.encode_series([dataset]) if (dataset := build_object(context)) else []
    except InputError as error:
        logging.getLogger("keras_nodules").warning("%s: no %s: %s", subject.scan.name, object_name, error.cause)
        return
    for content in contents:
        path.write_bytes(content)


@contextlib.contextmanager
def _translate_header_errors(source: ct.Source) -> Iterator[None]:
    with (
        convert_image_errors(source.path),
        library_errors.convert_pydicom_errors("its DICOM headers are invalid"),
        _disable_garbage_collection(),
    ):
        yield


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """highdicom parses 22 MB of tables on first use, which the garbage collector would traverse repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
