"""Builds the DICOM Comprehensive 3D SR (TID 1500), with one measurement group per finding.

docs/dicom_conformance.md gives the reasons in 3D Slicer and OHIF for its geometry, order and title.
"""

import re
from collections.abc import Mapping, Sequence

import highdicom as hd
import numpy as np
import pydicom
from highdicom import sr
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from keras_nodules import __version__
from keras_nodules.cad import Finding, Findings, uids
from keras_nodules.ct.source import Instance
from keras_nodules.report import messages
from keras_nodules.report.dicom_common import KIND_CODES, SOFTWARE_NAME, ObjectContext, build_dataset, get_site_codes

_PRIVATE_SCHEME = "99KERASNODULES"  # For concepts that have no standard code.
_MM, _NO_UNIT = Code("mm", "UCUM", "mm"), Code("1", "UCUM", "no units")
_CONTAINS = sr.RelationshipTypeValues.CONTAINS
# (concept, unit, decimal digits) by attribute of `Finding`. OHIF shows only the first three, after size and score.
_MEASUREMENTS = {
    "long_mm": (codes.SCT.LongAxis, _MM, 1),
    "short_mm": (codes.SCT.ShortAxis, _MM, 1),
    "volume_mm3": (codes.SCT.Volume, Code("mm3", "UCUM", "cubic millimeter"), 0),
    "diameter_mm": (codes.SCT.Diameter, _MM, 1),
    "density_hu": (codes.DCM.AttenuationCoefficient, Code("[hnsf'U]", "UCUM", "Hounsfield unit"), 0),
    "core_mm": (Code("core", _PRIVATE_SCHEME, "Diameter of the solid part"), _MM, 1),
    "malignancy": (Code("malignancy", _PRIVATE_SCHEME, "Malignancy score"), _NO_UNIT, 4),
}
_EVALUATIONS = {
    "confidence": Code("confidence", _PRIVATE_SCHEME, "Confidence that it is a nodule"),
    "type": Code("type", _PRIVATE_SCHEME, "Type that the category rests on"),
    "lung_rads": Code("lung-rads", _PRIVATE_SCHEME, "Provisional Lung-RADS v2022 category"),
    "zone": Code("zone", _PRIVATE_SCHEME, "Third of the lungs' height (not a lobe)"),
    "change": Code("change", _PRIVATE_SCHEME, "Change since the prior scan"),
}
_IMAGE_NUMBER_CODE = Code("image", _PRIVATE_SCHEME, "Number of the nearest image")
_SCAN_CATEGORY_CODE = Code("scan-lung-rads", _PRIVATE_SCHEME, "Provisional Lung-RADS v2022 category of the scan")
_BOUNDED_BY_CODE = Code("75958009", "SCT", "Bounded by")
_SOURCE_CODE = Code("260753009", "SCT", "Source")
_TEXT_REPORT_TITLE = Code("18748-4", "LN", "Diagnostic imaging report")
_BOX_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)])
_MAX_NAME_BYTES = 63


def build_structured_report(
    context: ObjectContext, segmentation: pydicom.Dataset | None = None, predecessors: Sequence[Mapping[str, str]] = ()
) -> hd.SOPClass:
    """Builds the SR of a scan. With a finished reading it is verified, and has the reader's findings.

    Args:
        context: The conclusion, and the DICOM series that the image regions reference.
        segmentation: The SEG of the same context, whose segments the volumes reference.
        predecessors: The `get_instance_reference` of each SR that this one replaces.

    Returns:
        The SR object.
    """
    header, reading = context.header, context.record.reading
    reader_name = _format_person_name(reading.reader) if reading else None
    series_uids = {"StudyInstanceUID": header.StudyInstanceUID, "SeriesInstanceUID": header.SeriesInstanceUID}
    references = [
        build_dataset(**series_uids, SOPClassUID=sop_class, SOPInstanceUID=uid)
        for uid, sop_class in context.sop_classes.items()
    ]
    if needs_unicode := bool(reader_name and not reader_name.isascii()):
        header.decode()
    document = sr.Comprehensive3DSR(
        evidence=[header, *references[1:], *filter(None, [segmentation])],
        content=_build_content_tree(context, segmentation, reader_name),
        is_complete=True,
        is_final=bool(reading),
        is_verified=bool(reading),
        verifying_observer_name=reader_name,
        verifying_organization=SOFTWARE_NAME,
        previous_versions=[build_dataset(**reference) for reference in predecessors] or None,
        coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(_PRIVATE_SCHEME, name=SOFTWARE_NAME)],
        **context.build_sop_arguments("SR"),
    )
    if time := context.verification_time:
        document.VerifyingObserverSequence[0].VerificationDateTime = f"{time:%Y%m%d%H%M%S%z}"
    if needs_unicode:
        document.SpecificCharacterSet = "ISO_IR 192"
    return document


def _format_person_name(name: str) -> str:
    """Returns `name` as one valid PN component: a reader's name is free text, and is not split into parts."""
    return re.sub(r"[\\^=]", " ", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore") + "^"


def _build_content_tree(
    context: ObjectContext, segmentation: pydicom.Dataset | None, reader_name: str | None
) -> pydicom.Dataset:
    findings = context.conclusion.findings
    device = sr.DeviceObserverIdentifyingAttributes(uids.derive_uid("device"), name=SOFTWARE_NAME)
    person = sr.PersonObserverIdentifyingAttributes(reader_name) if reader_name else None
    observation_context = sr.ObservationContext(
        observer_person_context=sr.ObserverContext(codes.DCM.Person, person) if person else None,
        observer_device_context=sr.ObserverContext(codes.DCM.Device, device),
    )
    groups = [
        _build_measurement_group(context, number, finding, segmentation) for number, finding in enumerate(findings, 1)
    ]
    # highdicom requires a group. The placeholder is removed, since it would count as a nodule.
    placeholder_group = sr.MeasurementsAndQualitativeEvaluations(sr.TrackingIdentifier(hd.UID(), "none"))
    (report,) = sr.MeasurementReport(
        observation_context, codes.LN.CTUnspecifiedBodyRegion, groups or [placeholder_group]
    )
    *items, measurements = report.ContentSequence
    evaluations = _build_container(Code("C0034375", "UMLS", "Qualitative Evaluations"), _build_evaluations(context))
    if not groups:
        root = sr.ContainerContentItem(_TEXT_REPORT_TITLE)
        root.ContentSequence = sr.ContentSequence([*items, *_build_algorithm_identification(findings), evaluations])
        return root
    instances = dict.fromkeys(_get_nearest_instance(context, finding) for finding in findings)
    images = [
        sr.ImageContentItem(_SOURCE_CODE, instance.sop_class, instance.uid, instance.frame, relationship_type=_CONTAINS)
        for instance in instances
    ]
    library = _build_container(codes.DCM.ImageLibrary, [_build_container(codes.DCM.ImageLibraryGroup, images)])
    report.ContentSequence = sr.ContentSequence([*items, library, measurements, evaluations])
    return report


def _build_evaluations(context: ObjectContext) -> list[sr.ContentItem]:
    conclusion, items = context.conclusion, list[sr.ContentItem]()
    findings = conclusion.findings
    if category := conclusion.lung_rads:
        items.append(sr.CodeContentItem(_SCAN_CATEGORY_CODE, Code(category, _PRIVATE_SCHEME, category), _CONTAINS))
    if conclusion.next_step:
        items.append(_build_text_item(codes.DCM.Recommendation, conclusion.next_step))
    comments = [f"Review this scan: {reason}." for reason in conclusion.review]
    if context.record.reading:
        comments += [f"Measured findings that the reader accepted or added: {len(findings)}.", *messages.CAVEATS]
    else:
        comments += [messages.format_summary(findings), *[messages.TRAINING_SCAN_WARNING] * bool(findings.seen)]
        comments += messages.CAVEATS if findings else [messages.NO_FINDINGS_DISCLAIMER, messages.RESEARCH_NOTICE]
    comments += [findings.malignancy_disclaimer] * (findings.malignancy is not None)
    if problem := context.record.follow_up_problem:
        comments.append(f"Not compared with the prior scan: {problem}.")
    return items + [_build_text_item(codes.DCM.Comment, comment) for comment in comments]


def _build_algorithm_identification(findings: Findings) -> sr.AlgorithmIdentification:
    models = [
        f"Model for {role}: {model['name']}, SHA-256 {model['sha256']}" for role, model in findings.models.items()
    ]
    return sr.AlgorithmIdentification(SOFTWARE_NAME, __version__, list(map(_to_ascii, models)))


def _build_measurement_group(
    context: ObjectContext, number: int, finding: Finding, segmentation: pydicom.Dataset | None
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    findings = context.conclusion.findings
    measurements = {"mean_mm": sr.Measurement(_get_size_code(finding), finding.mean_mm, _MM)}
    if not context.record.reading:  # Otherwise the reader has decided that it is a nodule.
        score_code = Code("score", _PRIVATE_SCHEME, "Nodule probability" if findings.is_calibrated else "Nodule score")
        measurements["probability"] = sr.Measurement(score_code, round(float(finding.probability), 4), _NO_UNIT)
    measurements |= {
        attribute: sr.Measurement(name, round(float(value), decimals), unit)
        for attribute, (name, unit, decimals) in _MEASUREMENTS.items()
        if (value := getattr(finding, attribute)) is not None
    }
    if segmentation and finding.mask and "volume_mm3" in measurements:
        measurements["volume_mm3"][0].ContentSequence = sr.ContentSequence(
            [_build_segment_reference(segmentation, number)]
        )
    region = _build_image_region(context, finding)
    group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(uids.get_tracking_uid(findings.scan_id, finding), f"Finding {number}"),
        referenced_region=region,
        geometric_purpose=_BOUNDED_BY_CODE if isinstance(region, sr.ImageRegion) else None,
        finding_type=KIND_CODES[finding.kind],
        algorithm_id=_build_algorithm_identification(findings),
        finding_sites=[sr.FindingSite(*get_site_codes(finding))],
        measurements=list(measurements.values()),
        qualitative_evaluations=[
            sr.QualitativeEvaluation(name, Code(value, _PRIVATE_SCHEME, value))
            for attribute, name in _EVALUATIONS.items()
            if (value := getattr(finding, attribute))
        ],
    )
    if finding.image is not None:
        group[0].ContentSequence.append(_build_text_item(_IMAGE_NUMBER_CODE, str(finding.image)))
    if finding.note:
        group[0].ContentSequence.append(_build_text_item(codes.DCM.Comment, finding.note))
    return group


def _get_size_code(finding: Finding) -> Code:
    """Returns a concept that names the category, because OHIF labels a region with numeric items only."""
    if not (category := finding.lung_rads):
        return Code("size", _PRIVATE_SCHEME, "Mean diameter")
    if finding.is_probable:
        return Code(f"size-{category}", _PRIVATE_SCHEME, f"Mean diameter, Lung-RADS {category}")
    return Code(f"size-{category}-if", _PRIVATE_SCHEME, f"Mean diameter, Lung-RADS {category} if confirmed")


def _build_image_region(context: ObjectContext, finding: Finding) -> sr.ImageRegion | sr.ImageRegion3D:
    """Returns a box on the nearest slice, or the centre where 3D Slicer would misplace a box or fail on it."""
    layout, instance = context.layout, _get_nearest_instance(context, finding)
    if instance.frame or not np.allclose(layout.steps[1:] / layout.spacing[1:, None], np.eye(3)[[1, 0]], atol=1e-3):
        return sr.ImageRegion3D("POINT", np.array([finding.position_mm]), context.header.FrameOfReferenceUID)
    (pixel,) = layout.locate(finding.position_mm)[1]
    radii = (finding.long_mm or finding.diameter_mm) / 2 / layout.spacing[1:]
    # DICOM measures (column, row) from the corner of the first pixel, not from its centre.
    corners = np.clip(pixel[::-1] + 0.5 + _BOX_CORNERS * radii[::-1], 0, layout.shape[:0:-1])
    return sr.ImageRegion("POLYLINE", corners, sr.SourceImageForRegion(instance.sop_class, instance.uid))


def _get_nearest_instance(context: ObjectContext, finding: Finding) -> Instance:
    return context.instances[context.layout.locate(finding.position_mm)[0][0]]


def _build_segment_reference(segmentation: pydicom.Dataset, number: int) -> sr.ImageContentItem:
    return sr.ImageContentItem(
        codes.DCM.ReferencedSegment,
        segmentation.SOPClassUID,
        segmentation.SOPInstanceUID,
        referenced_segment_numbers=number,
        relationship_type=sr.RelationshipTypeValues.INFERRED_FROM,
    )


def _build_container(name: Code, items: Sequence[sr.ContentItem]) -> sr.ContainerContentItem:
    container = sr.ContainerContentItem(name, relationship_type=_CONTAINS)
    container.ContentSequence = sr.ContentSequence(items)
    return container


def _build_text_item(name: Code, text: str) -> sr.TextContentItem:
    return sr.TextContentItem(name, _to_ascii(text), _CONTAINS)


def _to_ascii(text: str) -> str:
    """ASCII is valid in every SpecificCharacterSet."""
    return text.encode("ascii", "replace").decode()
