"""Builds the DICOM Segmentation: one binary segment per finding, with a frame for each slice that it intersects.

`highdicom.seg.Segmentation` is not used: it requires every slice's header and a dense array of the scan's size, which
cost more than inference does.
"""

import itertools

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds

from keras_nodules import __version__
from keras_nodules.cad import Finding, label_map, uids
from keras_nodules.ct.source import Instance, Layout
from keras_nodules.report.dicom_common import (
    KIND_CODES,
    SOFTWARE_NAME,
    ObjectContext,
    build_dataset,
    build_instance_reference,
    get_finding_color,
    get_site_codes,
)

_DIMENSION_ORGANIZATION_UID = uids.derive_uid("frames by segment and position")
_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}
_SOURCE_IMAGE_PURPOSE = hd.sr.CodedConcept.from_code(codes.DCM.SourceImageForImageProcessingOperation)
_DERIVATION_CODE = hd.sr.CodedConcept.from_code(codes.cid7203.SegmentationImageDerivation)
_BINARY_IMAGE_ATTRIBUTES = {
    "ImageType": ["DERIVED", "PRIMARY"],
    "SegmentationType": "BINARY",
    "SegmentsOverlap": "NO",
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "PixelRepresentation": 0,
    "BitsAllocated": 1,
    "BitsStored": 1,
    "HighBit": 0,
}


def build_segmentation(context: ObjectContext) -> hd.SOPClass | None:
    """Builds the Segmentation object of a scan.

    Args:
        context: The conclusion, and the DICOM series that the frames reference.

    Returns:
        The object, or None if no finding has a mask, because a Segmentation requires at least one frame.
    """
    findings, layout, header = context.conclusion.findings, context.layout, context.header
    segments = label_map.build_segments(findings, layout)
    frames = [(segment, int(k)) for segment in segments for k in np.unique(segment.voxels[:, 0])]
    if not frames:
        return None
    pixels = np.zeros((len(frames), *layout.shape[1:]), bool)
    for frame_pixels, (segment, k) in zip(pixels, frames, strict=True):
        frame_pixels[tuple(segment.voxels[segment.voxels[:, 0] == k, 1:].T)] = True
    position_indices = dict(zip(sorted({k for _, k in frames}), itertools.count(1)))
    references = [
        build_dataset(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=uid)
        for uid, sop_class in context.sop_classes.items()
    ]
    dataset = context.create_object(
        pydicom.uid.SegmentationStorage,
        "SEG",
        **_BINARY_IMAGE_ATTRIBUTES,
        LossyImageCompression="01" if header.get("LossyImageCompression") == "01" else "00",
        FrameOfReferenceUID=header.FrameOfReferenceUID,
        PositionReferenceIndicator=header.get("PositionReferenceIndicator"),
        ContentLabel="FINDINGS",
        ContentDescription=None,
        ContentCreatorName=None,
        ReferencedSeriesSequence=[
            build_dataset(SeriesInstanceUID=header.SeriesInstanceUID, ReferencedInstanceSequence=references)
        ],
        SegmentSequence=[
            _build_segment_description(number, finding, findings.scan_id) for number, finding in enumerate(findings, 1)
        ],
        DimensionOrganizationSequence=[build_dataset(DimensionOrganizationUID=_DIMENSION_ORGANIZATION_UID)],
        DimensionIndexSequence=[_build_dimension_index(*pair) for pair in _DIMENSIONS.items()],
        SharedFunctionalGroupsSequence=[_build_shared_groups(layout)],
        PerFrameFunctionalGroupsSequence=[
            _build_frame_groups(segment.number, position_indices[k], layout.to_world((k, 0, 0)), context.instances[k])
            for segment, k in frames
        ],
        NumberOfFrames=len(frames),
        Rows=layout.shape[1],
        Columns=layout.shape[2],
    )
    dataset.add_new("PixelData", "OB", np.packbits(pixels, bitorder="little").tobytes())
    return dataset


def _build_segment_description(number: int, finding: Finding, scan_id: str) -> pydicom.Dataset:
    region, laterality = get_site_codes(finding)
    description = hd.seg.SegmentDescription(
        number,
        f"Finding {number}",
        codes.SCT.MorphologicallyAbnormalStructure,
        KIND_CODES[finding.kind],
        hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        hd.AlgorithmIdentificationSequence(SOFTWARE_NAME, codes.DCM.ArtificialIntelligence, __version__),
        tracking_uid=uids.get_tracking_uid(scan_id, finding),
        tracking_id=f"Finding {number}",
        anatomic_regions=[region],
        display_color=hd.color.CIELabColor.from_rgb(*get_finding_color(number)),
    )
    if laterality:
        description.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = [
            hd.sr.CodedConcept.from_code(laterality)
        ]
    return description


def _build_dimension_index(index_keyword: str, group_keyword: str) -> pydicom.Dataset:
    return build_dataset(
        DimensionOrganizationUID=_DIMENSION_ORGANIZATION_UID,
        DimensionIndexPointer=Tag(index_keyword),
        FunctionalGroupPointer=Tag(group_keyword),
    )


def _build_shared_groups(layout: Layout) -> pydicom.Dataset:
    down, right = layout.steps[1:] / layout.spacing[1:, None]
    (slice_spacing,) = _format_decimal_strings(np.abs(np.cross(right, down) @ layout.steps[0]))
    pixel_measures = build_dataset(
        PixelSpacing=_format_decimal_strings(layout.spacing[1:]), SliceThickness=slice_spacing
    )
    if label_map.has_uniform_spacing(layout):
        pixel_measures.SpacingBetweenSlices = slice_spacing
    orientation = build_dataset(ImageOrientationPatient=_format_decimal_strings(np.array([right, down])))
    return build_dataset(PixelMeasuresSequence=[pixel_measures], PlaneOrientationSequence=[orientation])


def _build_frame_groups(number: int, position_index: int, position: np.ndarray, instance: Instance) -> pydicom.Dataset:
    source = build_instance_reference(instance)
    source.SpatialLocationsPreserved, source.PurposeOfReferenceCodeSequence = "YES", [_SOURCE_IMAGE_PURPOSE]
    return build_dataset(
        DerivationImageSequence=[
            build_dataset(SourceImageSequence=[source], DerivationCodeSequence=[_DERIVATION_CODE])
        ],
        FrameContentSequence=[build_dataset(DimensionIndexValues=[number, position_index])],
        PlanePositionSequence=[build_dataset(ImagePositionPatient=_format_decimal_strings(position))],
        SegmentIdentificationSequence=[build_dataset(ReferencedSegmentNumber=number)],
    )


def _format_decimal_strings(values: np.ndarray) -> list[str]:
    return [format_number_as_ds(value) for value in np.ravel(values).round(8).tolist()]
