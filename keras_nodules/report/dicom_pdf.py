"""Lays out a scan's report as a PDF, and stores it as a DICOM Encapsulated PDF."""

import html
import io
from collections.abc import Sequence

import highdicom as hd
from pydicom import uid, valuerep
from reportlab import platypus
from reportlab.lib import colors, pagesizes, styles
from reportlab.lib.units import mm
from reportlab.pdfbase import pdfmetrics, ttfonts
from reportlab.pdfgen.canvas import Canvas

from keras_nodules.report import content, messages
from keras_nodules.report.dicom_common import SOFTWARE_NAME, ObjectContext
from keras_nodules.report.key_images import FONT_PATH, KeyImage

_TITLE = "Lung nodule report"
_MARGIN = 18 * mm
_TEXT_WIDTH = pagesizes.A4[0] - 2 * _MARGIN
_COLUMN_FRACTIONS = (0.095, 0.205, 0.12, 0.17, 0.15, 0.14, 0.12)
_BODY = styles.ParagraphStyle("body", fontName="DejaVuSans", fontSize=9, leading=12)
_BOLD = styles.ParagraphStyle("bold", _BODY, fontName="DejaVuSans-Bold")
_HEADING = styles.ParagraphStyle("heading", _BOLD, fontSize=15, leading=26)
_TABLE_STYLE = [("VALIGN", (0, 0), (-1, -1), "TOP"), ("LEFTPADDING", (0, 0), (-1, -1), 0)]

for _style in (_BODY, _BOLD):
    pdfmetrics.registerFont(ttfonts.TTFont(_style.fontName, FONT_PATH.with_stem(_style.fontName)))


def build_encapsulated_pdf(context: ObjectContext, key_images: Sequence[KeyImage]) -> hd.SOPClass:
    """Builds the report of the latest finished reading, or else the model's preliminary report.

    Args:
        context: The conclusion, and the header that identifies the patient.
        key_images: The return value of `render_key_images`. Those of findings follow the text.

    Returns:
        The Encapsulated PDF object.
    """
    document = _render_pdf(context, [key_image for key_image in key_images if key_image.instance])
    return context.create_object(
        uid.EncapsulatedPDFStorage,
        "DOC",
        ConversionType="WSD",
        AcquisitionDateTime=None,
        BurnedInAnnotation="YES",
        DocumentTitle=_TITLE,
        ConceptNameCodeSequence=[],
        VerificationFlag="VERIFIED" if context.record.reading else "UNVERIFIED",
        MIMETypeOfEncapsulatedDocument="application/pdf",
        EncapsulatedDocument=document + b"\0" * (len(document) % 2),
        EncapsulatedDocumentLength=len(document),
    )


def _render_pdf(context: ObjectContext, key_images: Sequence[KeyImage]) -> bytes:
    report, header = content.build_report_content(context.record), context.header
    name = " ".join(str(header.PatientName).replace("=", " ").split("^")).strip()
    patient = ", ".join(filter(None, [name, header.PatientID and f"ID {header.PatientID}"]))
    date = valuerep.DA(header.StudyDate)
    study = [date.isoformat() if date else "", header.AccessionNumber and f"accession {header.AccessionNumber}"]
    study += [f"series {header.get('SeriesNumber') or context.record.id}", str(header.get("SeriesDescription") or "")]
    fields = [("Patient", patient), ("Study", ", ".join(filter(None, study)))]
    fields += [(label, value) for label, value in report.list_fields() if label != "Examination"]
    title = f"{_TITLE}, version {context.version}: {'verified' if report.reader else 'preliminary'}"
    field_rows = [[_build_paragraph(label, _BOLD), _build_paragraph(value)] for label, value in fields]
    flowables = [
        _build_paragraph(title, _HEADING),
        platypus.Table(field_rows, [0.22 * _TEXT_WIDTH, 0.78 * _TEXT_WIDTH], style=_TABLE_STYLE, spaceAfter=4 * mm),
        _build_nodule_table(context, report),
        platypus.Spacer(0, 4 * mm),
        *map(_build_paragraph, report.notices),
        *(flowable for key_image in key_images for flowable in (platypus.Spacer(0, 4 * mm), _build_image(key_image))),
    ]

    def draw_footer(canvas: Canvas, _: object) -> None:
        canvas.setFont(_BODY.fontName, 8)
        canvas.drawString(_MARGIN, _MARGIN / 2, f"{patient}. {title}. Page {canvas.getPageNumber()}.")

    margins = dict.fromkeys(["leftMargin", "rightMargin", "topMargin", "bottomMargin"], _MARGIN - 6)  # Frames add 6 pt.
    template = platypus.SimpleDocTemplate(
        buffer := io.BytesIO(), pagesize=pagesizes.A4, title=title, author=SOFTWARE_NAME, invariant=True, **margins
    )
    template.build(flowables, onFirstPage=draw_footer, onLaterPages=draw_footer)
    return buffer.getvalue()


def _build_nodule_table(context: ObjectContext, report: content.ReportContent) -> platypus.Flowable:
    if not report.rows:
        model_text = f"{messages.format_summary(context.conclusion.findings)} {messages.NO_FINDINGS_DISCLAIMER}"
        return _build_paragraph("No nodules." if report.reader else model_text)
    rows = [[_build_paragraph(name, _BOLD) for name in report.columns]]
    rows += [list(map(_build_paragraph, row)) for row in report.rows]
    widths = [fraction * _TEXT_WIDTH for fraction in _COLUMN_FRACTIONS]
    style = [*_TABLE_STYLE, ("LINEBELOW", (0, 0), (-1, -1), 0.3, colors.grey)]
    return platypus.Table(rows, widths, style=style, repeatRows=1)


def _build_paragraph(text: str, style: styles.ParagraphStyle = _BODY) -> platypus.Paragraph:
    """Escapes `text`, because a paragraph parses markup."""
    return platypus.Paragraph(html.escape(text, quote=False), style)


def _build_image(key_image: KeyImage) -> platypus.Image:
    key_image.image.save(buffer := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return platypus.Image(buffer, _TEXT_WIDTH, _TEXT_WIDTH * key_image.image.height / key_image.image.width)
