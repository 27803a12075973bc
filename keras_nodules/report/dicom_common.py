"""Code that the DICOM objects share: study attributes, coded concepts and content-derived UIDs."""

import dataclasses
import datetime
import io
from collections.abc import Callable, Sequence
from typing import Any, Self

import highdicom as hd
import pydicom
from pydicom import uid, valuerep
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from keras_nodules import __version__, ct, storage
from keras_nodules.assessment import Conclusion
from keras_nodules.cad import Finding, uids
from keras_nodules.ct.source import Instance, InvalidImageError, Layout
from keras_nodules.store import ScanRecord

SOFTWARE_NAME = "keras_nodules"
KIND_CODES = {"nodule": codes.SCT.Nodule, "mass": codes.SCT.Mass}
_LOBE_CODES = {
    "upper": codes.SCT.UpperLobeOfLung,
    "middle": codes.SCT.MiddleLobeOfRightLung,
    "lower": codes.SCT.LowerLobeOfLung,
}
_LATERALITY_CODES = {"left": codes.SCT.Left, "right": codes.SCT.Right}
# Okabe and Ito's palette for colour-vision deficiency, without its black and its dark blue.
_COLORS = ((240, 228, 66), (86, 180, 233), (230, 159, 0), (0, 158, 115), (204, 121, 167), (213, 94, 0))
_PLACEHOLDER_UID = "2.25.0"
# The SeriesNumber of version 1 and the start of the SeriesDescription, by Modality.
_SERIES = {
    "SR": (9000, "Lung nodule findings"),
    "SEG": (9001, "Lung nodule masks"),
    "OT": (9002, "Lung nodule key images"),
    "DOC": (9003, "Lung nodule report"),
}
_SERIES_NUMBERS_PER_VERSION = 10
# Type 2 attributes must be present, and valid or empty. De-identification often removes or corrupts them.
_REQUIRED_ATTRIBUTE_VALIDATORS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(["PatientID", "PatientName", "AccessionNumber", "StudyID"], str),
    **dict.fromkeys(["PatientBirthDate", "StudyDate"], valuerep.DA),
    "StudyTime": valuerep.TM,
    "PatientSex": hd.PatientSexValues,
}


@dataclasses.dataclass(frozen=True)
class ObjectContext:
    """A scan's conclusion, and the DICOM series that the objects derived from it reference.

    Attributes:
        record: The scan.
        header: The header of the first slice, with missing and invalid required attributes repaired.
        instances: The SOP instance reference of each slice.
        layout: The geometry of the slices.
        version: The number of the conclusion among those that were sent for the study, from 1.
    """

    record: ScanRecord
    header: pydicom.Dataset
    instances: Sequence[Instance]
    layout: Layout
    version: int = 1

    @classmethod
    def from_source(cls, record: ScanRecord, source: ct.Source, layout: Layout, version: int = 1) -> Self:
        """Reads the header and the instance references of a DICOM scan.

        Args:
            record: The scan, which has a result.
            source: Its files.
            layout: Their geometry.
            version: The attribute of that name.

        Returns:
            The context, with derived study and frame of reference UIDs where the header has none.

        Raises:
            InvalidImageError: A slice has no SOPInstanceUID.
        """
        header, instances = source.read_dicom_header(), list(map(_repair_sop_class, source.list_instances()))
        if not all(instance.uid for instance in instances):
            raise InvalidImageError("its images have no SOP UIDs to refer to")
        for keyword, validate in _REQUIRED_ATTRIBUTE_VALIDATORS.items():
            try:
                validate(header[keyword].value)
            except KeyError, TypeError, ValueError:
                setattr(header, keyword, "")
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
            setattr(header, keyword, header.get(keyword) or uids.derive_uid(keyword, header.SeriesInstanceUID))
        header.SOPClassUID, header.SOPInstanceUID = instances[0].sop_class, instances[0].uid
        return cls(record, header, instances, layout, version)

    @property
    def conclusion(self) -> Conclusion:
        """The conclusion of the latest finished reading, or else the model's."""
        assert self.record.conclusion is not None
        return self.record.conclusion.reader or self.record.conclusion

    @property
    def verification_time(self) -> datetime.datetime | None:
        """When that reading was finished, in the local time zone, or None without one."""
        reading = self.record.reading
        return datetime.datetime.fromisoformat(reading.saved).astimezone() if reading else None

    @property
    def sop_classes(self) -> dict[str, str]:
        """The SOPClassUID by SOPInstanceUID. The slices of an enhanced multi-frame file share one entry."""
        return {instance.uid: instance.sop_class for instance in self.instances}

    def build_sop_arguments(self, modality: str) -> dict[str, Any]:
        """Builds the keyword arguments that every `highdicom.SOPClass` takes.

        The content date and time are the reading's or else the study's, so that the output is deterministic.

        Args:
            modality: That of the derived object.

        Returns:
            The keyword arguments, with placeholders for the UIDs that `encode_series` assigns.
        """
        (series_number, name), time = _SERIES[modality], self.verification_time
        state = "verified" if time else "preliminary"
        return {
            "series_instance_uid": _PLACEHOLDER_UID,
            "sop_instance_uid": _PLACEHOLDER_UID,
            "series_number": series_number + _SERIES_NUMBERS_PER_VERSION * (self.version - 1),
            "instance_number": 1,
            "series_description": f"{name} v{self.version}, {state} (research only)",
            "content_date": f"{time:%Y%m%d}" if time else self.header.StudyDate or "19000101",
            "content_time": f"{time:%H%M%S}" if time else self.header.StudyTime or "000000",
            "content_qualification": hd.ContentQualificationValues.RESEARCH,
            "transfer_syntax_uid": uid.ExplicitVRLittleEndian,
            "specific_character_set": None,  # highdicom rejects some valid values, so `encode_series` sets it.
            "manufacturer": SOFTWARE_NAME,
            "manufacturer_model_name": SOFTWARE_NAME,
            "software_versions": __version__,
        }

    def create_object(self, sop_class_uid: str, modality: str, **elements: object) -> hd.SOPClass:
        """Returns an object of `sop_class_uid` and `modality` in the scan's study, with `elements` by keyword."""
        dataset = hd.SOPClass(
            study_instance_uid=self.header.StudyInstanceUID,
            sop_class_uid=sop_class_uid,
            modality=modality,
            device_serial_number="0",
            **self.build_sop_arguments(modality),
        )
        dataset.copy_patient_and_study_information(self.header)
        dataset.update(build_dataset(**elements))
        return dataset

    def encode_series(self, datasets: Sequence[hd.SOPClass]) -> list[bytes]:
        """Encodes the objects of one series, with UIDs from their content, so that a PACS deduplicates them.

        Args:
            datasets: The objects. They get the scan's character set unless they have one, and lose their timestamps.

        Returns:
            The DICOM file of each.
        """
        for dataset in datasets:
            if character_set := dataset.get("SpecificCharacterSet") or self.header.get("SpecificCharacterSet"):
                dataset.SpecificCharacterSet = character_set
            del dataset.InstanceCreationDate, dataset.InstanceCreationTime
            for equipment in dataset.get("ContributingEquipmentSequence", []):
                equipment.pop("ContributionDateTime", None)
        content_hash = storage.hash_bytes(b"".join(map(_encode_dataset, datasets)))
        for dataset in datasets:
            dataset.SeriesInstanceUID = uids.derive_uid("series", content_hash)
            dataset.SOPInstanceUID = uids.derive_uid("instance", content_hash, int(dataset.InstanceNumber))
        return list(map(_encode_dataset, datasets))


def get_site_codes(finding: Finding) -> tuple[Code, Code | None]:
    """Returns the codes of the anatomic region (lobe or lung) and of the laterality (None if unknown) of `finding`."""
    return _LOBE_CODES.get(finding.lobe or "", codes.SCT.Lung), _LATERALITY_CODES.get(finding.side or "")


def build_dataset(**elements: object) -> pydicom.Dataset:
    """Returns a dataset that contains `elements`, which are keyed by DICOM keyword."""
    dataset = pydicom.Dataset()
    dataset.update(elements)  # type: ignore[arg-type]
    return dataset


def get_finding_color(number: int) -> tuple[int, int, int]:
    """Returns the sRGB colour of the finding with this 1-based `number`, in the SEG and in the key images."""
    return _COLORS[(number - 1) % len(_COLORS)]


def build_instance_reference(instance: Instance) -> pydicom.Dataset:
    """Returns the item of an image reference sequence for `instance`, with its frame number if it has one."""
    frame = {"ReferencedFrameNumber": instance.frame} if instance.frame else {}
    return build_dataset(ReferencedSOPClassUID=instance.sop_class, ReferencedSOPInstanceUID=instance.uid, **frame)


def _repair_sop_class(instance: Instance) -> Instance:
    """Some de-identification replaces every UID, including the SOPClassUID. The slices are known to be CT."""
    if "Image Storage" in uid.UID(instance.sop_class).name:
        return instance
    return dataclasses.replace(instance, sop_class=uid.EnhancedCTImageStorage if instance.frame else uid.CTImageStorage)


def _encode_dataset(dataset: pydicom.Dataset) -> bytes:
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()
