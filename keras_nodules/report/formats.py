"""The registry of per-scan report formats.

The DICOM writers import their modules lazily, because importing highdicom is slow and only DICOM scans need it.
"""

from pathlib import Path

from keras_nodules.report import html_writer, label_map, slicer
from keras_nodules.report.subject import FormatWriter, Subject


def _is_dicom(subject: Subject) -> bool:
    return bool(subject.scan.source and subject.scan.source.list_instances())


def _write_dicom_seg(subject: Subject, path: Path) -> None:
    if _is_dicom(subject):
        from keras_nodules.report import dicom_objects

        dicom_objects.write_segmentation(subject, path)


def _write_dicom_sr(subject: Subject, path: Path) -> None:
    if _is_dicom(subject):
        from keras_nodules.report import dicom_objects

        dicom_objects.write_structured_report(subject, path)


# The writers by file suffix, in the order of writing. The SR references the SEG, so it comes after it.
FORMATS: dict[str, FormatWriter] = {
    ".mrk.json": slicer.write_markups,
    ".nii.gz": label_map.write_label_map,
    ".seg.dcm": _write_dicom_seg,
    ".sr.dcm": _write_dicom_sr,
    ".html": html_writer.write_scan_page,
}
