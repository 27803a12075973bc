"""Parsing and classification of the header of one DICOM file."""

import contextlib
import dataclasses
import datetime
import hashlib
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import pydicom
from pydicom import uid

from keras_nodules.ct.io import dicom_deflate, dicom_pixels, library_errors, validation
from keras_nodules.ct.io.archives import File, Storage
from keras_nodules.ct.io.dicom_tags import DAMAGED_DICOM_MESSAGE, Tags
from keras_nodules.ct.source import Identifiers, Instance, InvalidImageError, NotAScanError, UnsupportedImageError

_CT_CLASSES = {uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage}
_MODALITIES = {"PT": "PET", "US": "ultrasound", "CR": "a radiograph", "DX": "a radiograph"}
_OVERLAYS = {"SEG": "a segmentation", "RTDOSE": "a map of radiation dose"}

# Vendors join words with spaces, digits or underscores, as in "CT_SOM5 MIP" and "MIP10".
_PROJECTION = r"MIPS?|M(IN|AX)[ _-]?IP|(MAX|MIN)IMUM.INTENSITY"
_DESCRIPTION_PATTERN = re.compile(rf"(?<![A-Z])({_PROJECTION})(?![A-Z])")
_IMAGE_TYPE_PATTERN = re.compile(
    rf"(?<![A-Z])({_PROJECTION}|MAXIMUM|MINIMUM|PROJECTION|PJN|VRT|SSD|(VOLUME|SURFACE)_RENDER|CPR|CURVED"
    r"|SUBTRACTION|IODINE|MAT_SPECIFIC|MAT_FRACTIONAL|EFF_ATOMIC_NUM|ELECTRON_DENSITY)(?![A-Z])"
)
_DERIVATIONS = {"113062": "SUBTRACTION", "113073": "CPR", "113074": "VRT", "113078": "MIP", "113079": "MINIP"}
_SLAB_MM = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """The metadata of one slice.

    Attributes:
        pixels: The location and encoding of its pixel data.
        position: The (x, y, z) position of its first pixel.
        plane: The displacements (x, y, z) in millimetres per row and per column.
        thickness: In millimetres, or 0 if it is not stated.
        acquisition: The acquisition number, or 0 if it is not stated.
        energy: The tube voltage in kV and the monoenergetic energy in keV. Each is 0 if it is not stated.
        acquisition_order: A sort key of acquisition time, instance number and frame index. Headers are often wrong.
        has_rescale: Whether the header has both a slope and an intercept.
        instance: Its DICOM reference.
    """

    pixels: dicom_pixels.FramePixels
    position: np.ndarray
    plane: np.ndarray
    thickness: float
    acquisition: int
    energy: tuple[float, float]
    acquisition_order: tuple[str, int, int]
    has_rescale: bool
    instance: Instance


@dataclasses.dataclass(frozen=True, eq=False)
class Header:
    """The parsed header of one DICOM file.

    Attributes:
        file: The file.
        identifiers: Its patient, study and series identifiers.
        patient_hash: A hash of the patient's id and name, so that the name is not retained.
        derived: Whether the ImageType is DERIVED.
        frames: Its slices.
        error: Why it has no slices or they are unsupported, otherwise None.
    """

    file: File
    identifiers: Identifiers
    patient_hash: str
    derived: bool
    frames: tuple[Frame, ...] = ()
    error: InvalidImageError | None = None

    @property
    def study_key(self) -> tuple[str, str]:
        """The key that groups files by patient and study."""
        return self.patient_hash, self.identifiers.study_uid


def is_dicom(prefix: bytes) -> bool:
    """Tests for the DICOM magic number or, in legacy files without a preamble, a first tag of group 2 or 8.

    Args:
        prefix: The first 132 bytes of a file.

    Returns:
        Whether the file appears to be DICOM.
    """
    return prefix[128:132] == b"DICM" or (prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00")


def read_dataset(stream: IO[bytes]) -> pydicom.FileDataset:
    """Reads all the elements before the pixel data.

    Args:
        stream: A DICOM file, which may be deflated.

    Returns:
        The dataset.

    Raises:
        InvalidImageError: The header is damaged.
    """
    return _read_until_pixels(dicom_deflate.inflate_header(stream))


def _read_until_pixels(stream: IO[bytes]) -> pydicom.FileDataset:
    with library_errors.convert_pydicom_errors(DAMAGED_DICOM_MESSAGE):
        return pydicom.dcmread(stream, stop_before_pixels=True, force=True)  # type: ignore[arg-type]


def parse_header(storage: Storage, file: File, decode_cache: dict) -> Header:
    """Parses the identifiers and the slice geometry of a DICOM file.

    Args:
        storage: Opens the file.
        file: The file.
        decode_cache: The cache that `Tags` shares between files.

    Returns:
        The header. If the file is not a supported CT image, its `error` gives the reason.

    Raises:
        InvalidImageError: Not even the identifiers can be read.
    """
    inflated_file = storage.get_inflated_file(file)
    with storage.open(inflated_file) as stream, library_errors.convert_pydicom_errors(DAMAGED_DICOM_MESSAGE):
        tags = Tags(_read_until_pixels(stream), decode_cache)
        patient_hash = hashlib.sha256(
            f"{tags.get_text('PatientID')}|{tags.get_text('PatientName')}".encode()
        ).hexdigest()
        header = Header(file, _parse_identifiers(tags), patient_hash, _is_derived(tags))
        try:
            with library_errors.convert_pydicom_errors(DAMAGED_DICOM_MESSAGE):
                _check_ct_image(tags)
                frame_pixels = dicom_pixels.locate_frames(
                    tags, stream, file, storage.get_size(inflated_file), deflated=inflated_file != file
                )
                frames = tuple(_parse_frame(tags, frame) for frame in frame_pixels)
                error = _get_unsupported_error(tags, max(frame.thickness for frame in frames))
                return dataclasses.replace(header, frames=frames, error=error)
        except InvalidImageError as rejection:
            return dataclasses.replace(header, error=rejection.with_traceback(None))


def _parse_identifiers(tags: Tags) -> Identifiers:
    date = None
    with contextlib.suppress(ValueError):  # blank or scrambled, as anonymisers leave it
        date = datetime.date.fromisoformat(tags.get_text("StudyDate").replace(".", "-"))
    return Identifiers(
        patient_id=tags.get_text("PatientID"),
        accession_number=tags.get_text("AccessionNumber"),
        study_uid=tags.get_text("StudyInstanceUID"),
        study_date=date,
        series_description=tags.get_text("SeriesDescription"),
        series_uid=tags.get_text("SeriesInstanceUID"),
    )


def _parse_frame(tags: Tags, stored: dicom_pixels.FramePixels) -> Frame:
    # An enhanced file keeps in functional groups, per frame or shared, what a plain one keeps at the top.
    frame_groups = tags.get("PerFrameFunctionalGroupsSequence", [])[stored.index : stored.index + 1]
    groups = [*frame_groups, *tags.get("SharedFunctionalGroupsSequence", [])]

    def get_value(sequence: str, keyword: str) -> Any:
        values = (item.get(keyword) for group in (*groups, tags) for item in group.get(sequence, []))
        return next((entry for entry in values if entry not in (None, "")), tags.get(keyword))

    def get_array(sequence: str, keyword: str, *shape: int) -> np.ndarray:
        if (values := get_value(sequence, keyword)) is None:
            raise InvalidImageError(f"it has no {keyword}, so the positions of its slices are unknown")
        return np.array(list(values), float).reshape(shape)

    unit, slope, intercept = (
        get_value("PixelValueTransformationSequence", f"Rescale{part}") for part in ("Type", "Slope", "Intercept")
    )
    if unit and not str(unit).upper().startswith(("H", "US")):  # US is "unspecified", which many writers give for HU
        raise UnsupportedImageError(f"its values are in {str(unit).upper()}, not Hounsfield units")
    scaled = dataclasses.replace(stored, slope=float(1 if slope is None else slope), intercept=float(intercept or 0))
    position = get_array("PlanePositionSequence", "ImagePositionPatient", 3)
    cosines = get_array("PlaneOrientationSequence", "ImageOrientationPatient", 2, 3)
    plane = cosines[::-1] * get_array("PixelMeasuresSequence", "PixelSpacing", 2, 1)
    if not (np.isfinite([position, *plane]).all() and np.linalg.det(plane @ plane.T) > 0 and scaled.slope):
        raise InvalidImageError("its position, spacing, orientation or rescale is not valid")

    thickness = _parse_optional(lambda: float(get_value("PixelMeasuresSequence", "SliceThickness")))
    acquisition = _parse_optional(
        lambda: int(get_value("FrameContentSequence", "FrameAcquisitionNumber") or tags.get("AcquisitionNumber"))
    )
    voltage = _parse_optional(lambda: float(get_value("CTXRayDetailsSequence", "KVP")))
    monoenergetic_kev = _parse_optional(
        lambda: float(get_value("MultienergyCTCharacteristicsSequence", "MonoenergeticEnergyEquivalent"))
    )
    number = _parse_optional(lambda: int(tags.get("InstanceNumber")))
    uids = tags.get_sop_uid("SOPClassUID"), tags.get_sop_uid("SOPInstanceUID")
    return Frame(
        pixels=scaled,
        position=position,
        plane=plane,
        thickness=thickness or 0,
        acquisition=acquisition or 0,
        energy=(voltage or 0, monoenergetic_kev or 0),
        acquisition_order=(tags.get_text("AcquisitionTime"), number or 0, stored.index),
        has_rescale=slope is not None and intercept is not None,
        instance=Instance(*uids, "" if number is None else str(number), stored.index + 1 if frame_groups else None),
    )


def _parse_optional[T](parse: Callable[[], T]) -> T | None:
    """Returns `parse()`, or None if the optional value is missing or malformed."""
    try:
        return parse()
    except TypeError, ValueError, OverflowError:
        return None


def _check_ct_image(tags: Tags) -> None:
    """Rejects everything but CT images with a position in the patient coordinate system."""
    sop_class = uid.UID(tags.get_sop_uid("SOPClassUID"))
    modality = tags.get_text("Modality") or ("CT" if sop_class in _CT_CLASSES else "")
    if tags.get("Rows") is None:
        if sop_class in _CT_CLASSES or not (sop_class.keyword or tags.get_text("SeriesInstanceUID")):
            raise InvalidImageError(DAMAGED_DICOM_MESSAGE)
        raise NotAScanError(
            f"not an image ({sop_class.name.removesuffix(' Storage') if sop_class.keyword else 'private data'})"
        )
    if modality in _OVERLAYS:
        raise NotAScanError(_OVERLAYS[modality])
    if modality == "OT" and sop_class == uid.SecondaryCaptureImageStorage and not tags.get("ImagePositionPatient"):
        raise NotAScanError("a screen capture, such as a key image")
    if modality != "CT":
        raise UnsupportedImageError(f"it is {_MODALITIES.get(modality, modality or 'of no stated modality')}, not CT")
    if "LOCALIZER" in tags.get_text("ImageType"):
        raise NotAScanError("a scout")
    has_position = tags.get("ImagePositionPatient") or tags.get("PerFrameFunctionalGroupsSequence")
    if tags.get("SamplesPerPixel", 1) != 1 or not (has_position or sop_class in _CT_CLASSES):
        raise NotAScanError("a screen capture, such as a dose report")
    if not has_position and _find_rendering_keyword(tags, 0):
        raise NotAScanError("a rendering without a position")
    if not tags.get_text("SeriesInstanceUID"):
        raise InvalidImageError("it has no SeriesInstanceUID")


def _is_derived(tags: Tags) -> bool:
    """True for reformats, but also for many valid scans that were converted, denoised or anonymised."""
    return "DERIVED" in tags.get_text("ImageType")


def _get_unsupported_error(tags: Tags, thickness_mm: float) -> UnsupportedImageError | None:
    """Returns the error for a positioned CT image that is a rendering or too thick, otherwise None."""
    if keyword := _find_rendering_keyword(tags, thickness_mm):
        return UnsupportedImageError(f"a projection or other derived image ({keyword}), not a scan")
    if validation.is_too_thick(thickness_mm):
        return UnsupportedImageError(f"slices of {thickness_mm:.3g} mm {validation.TOO_THICK_MESSAGE}")
    return None


def _find_rendering_keyword(tags: Tags, thickness_mm: float) -> str:
    """Returns the header keyword that identifies a projection, rendering or material map, or ""."""
    codes = [_DERIVATIONS.get(item.get("CodeValue"), "") for item in tags.get("DerivationCodeSequence", [])]
    type_text = " ".join([tags.get_text("ImageType"), tags.get_text("VolumeBasedCalculationTechnique"), *codes])
    match = _IMAGE_TYPE_PATTERN.search(type_text.upper())
    # Thin original slices may be named after the projections that are made from them.
    if not match and (_is_derived(tags) or thickness_mm > _SLAB_MM):
        match = _DESCRIPTION_PATTERN.search(
            f"{tags.get_text('SeriesDescription')} {tags.get_text('DerivationDescription')}".upper()
        )
    return match[0] if match else ""
