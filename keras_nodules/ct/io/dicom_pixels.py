"""Decoding of DICOM pixel data, without parsing the header again."""

import dataclasses
from typing import IO, Any

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import encaps, uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator
from pydicom.pixels import get_decoder

from keras_nodules.ct.io import library_errors, validation
from keras_nodules.ct.io.archives import File, Storage
from keras_nodules.ct.io.dicom_tags import Tags
from keras_nodules.ct.scan import AIR
from keras_nodules.ct.source import InvalidImageError

_UNDECODABLE_MESSAGE = "its pixel data is damaged or cannot be decoded"
_MAX_TISSUE_HU = 3000
_DECODER_OPTIONS = {
    "rows": "Rows",
    "columns": "Columns",
    "samples_per_pixel": "SamplesPerPixel",
    "photometric_interpretation": "PhotometricInterpretation",
    "bits_allocated": "BitsAllocated",
    "bits_stored": "BitsStored",
    "pixel_representation": "PixelRepresentation",
}


@dataclasses.dataclass(frozen=True, eq=False)
class FramePixels:
    """The location and encoding of one frame's pixel data.

    Attributes:
        file: The DICOM file.
        syntax: Its transfer syntax.
        offset: The byte offset of the PixelData value.
        options: The keyword arguments of pydicom's decoders.
        padding: The PixelPaddingValue, if any.
        index: The 0-based frame index.
        deflated: Whether `offset` refers to the inflated file.
        slope: The RescaleSlope.
        intercept: The RescaleIntercept.
    """

    file: File
    syntax: uid.UID
    offset: int
    options: dict[str, Any]
    padding: int | None
    index: int
    deflated: bool
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and columns."""
        return self.options["rows"], self.options["columns"]

    def read_hu(self, storage: Storage) -> np.ndarray:
        """Decodes and rescales the frame.

        Args:
            storage: Opens the file.

        Returns:
            float32 HU (rows, columns). Declared padding above the tissue range is replaced with `AIR`.

        Raises:
            InvalidImageError: The pixel data cannot be read or decoded.
        """
        file = storage.get_inflated_file(self.file) if self.deflated else self.file
        if self.options["number_of_frames"] > 1:
            # A zip member can only be read from its start, which for each of many frames would take quadratic time.
            file = File(storage.extract_to_disk(file))
        with storage.open(file) as stream, library_errors.convert_pydicom_errors(_UNDECODABLE_MESSAGE):
            stream.seek(self.offset)
            stored = self._decompress(stream, storage) if self.syntax.is_encapsulated else self._unpack(stream)
        plane = stored.astype(np.float32)
        plane *= self.slope
        plane += self.intercept
        if self.padding is not None:
            # Low padding is clipped anyway, and some writers name a value that tissue has too.
            padding = np.array(self.padding).astype(stored.dtype)
            if float(padding) * self.slope + self.intercept > _MAX_TISSUE_HU:
                plane[stored == padding] = AIR
        return plane

    def _unpack(self, stream: IO[bytes]) -> np.ndarray:
        return get_decoder(self.syntax).as_array(stream, index=self.index, **self.options)[0]  # type: ignore[arg-type]

    def _decompress(self, stream: IO[bytes], storage: Storage) -> np.ndarray:
        """SimpleITK has the JPEG codecs that pydicom lacks. It reads only files, so it gets this one frame as a file.

        That file has no rescale: SimpleITK would apply a single one to all the frames of the original.
        """
        options = self.options
        frame = encaps.get_frame(stream, self.index, number_of_frames=options["number_of_frames"])  # type: ignore[arg-type]
        tags = pydicom.Dataset()
        tags.SOPClassUID, tags.SOPInstanceUID = uid.CTImageStorage, "1.2"
        tags.Rows, tags.Columns = self.shape
        tags.SamplesPerPixel, tags.PhotometricInterpretation = 1, "MONOCHROME2"
        tags.BitsAllocated, tags.BitsStored = options["bits_allocated"], options["bits_stored"]
        tags.HighBit, tags.PixelRepresentation = options["bits_stored"] - 1, options["pixel_representation"]
        tags.add_new("PixelData", "OB", encaps.encapsulate([frame]))
        tags.file_meta = pydicom.FileMetaDataset()
        tags.file_meta.TransferSyntaxUID = self.syntax
        path = storage.temporary_directory / "frame.dcm"
        tags.save_as(path, enforce_file_format=True)
        with library_errors.convert_itk_errors(f"{_UNDECODABLE_MESSAGE} ({self.syntax.name})"):
            return sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO")).reshape(self.shape)


def locate_frames(tags: Tags, stream: IO[bytes], file: File, size: int, *, deflated: bool) -> list[FramePixels]:
    """Locates the frames of a DICOM file, and checks that their data is complete.

    Args:
        tags: The parsed header.
        stream: The uncompressed file, positioned at the PixelData element.
        file: The original file.
        size: The length of `stream` in bytes.
        deflated: Whether `file` is deflated.

    Returns:
        One entry per frame, with the identity rescale.

    Raises:
        InvalidImageError: The pixel data is truncated, too large, or has an unsupported encoding.
    """
    is_implicit_vr, is_little_endian = map(bool, tags.dataset.original_encoding)
    syntax = tags.dataset.file_meta.get("TransferSyntaxUID") or (
        uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
    )
    if not syntax.is_transfer_syntax:
        raise InvalidImageError(f"its transfer syntax is not supported ({syntax.name})")
    frame_count = int(tags.get("NumberOfFrames") or 1)
    options = {option: tags.get(keyword) for option, keyword in _DECODER_OPTIONS.items()}
    options |= {"number_of_frames": frame_count, "pixel_keyword": "PixelData"}
    validation.check_size((frame_count, options["rows"], options["columns"]))
    validation.check_size((options["rows"], options["columns"]), validation.MAX_LOADED_VOXELS)
    if frame_count > max(1, len(tags.get("PerFrameFunctionalGroupsSequence", []))):
        raise InvalidImageError("it has several frames but not the position of each")
    # Without the end of compressed data, or without any, this raises, and the caller reports truncation.
    element = next(data_element_generator(stream, is_implicit_vr, is_little_endian, defer_size=0))  # type: ignore[arg-type]
    if not isinstance(element, RawDataElement) or element.tag != pydicom.tag.Tag("PixelData"):
        raise InvalidImageError("its pixels are not integers")
    if not syntax.is_encapsulated:
        expected_bytes = frame_count * options["rows"] * options["columns"] * options["bits_allocated"] // 8
        available_bytes = min(element.length, size - element.value_tell)
        if available_bytes < expected_bytes:
            raise InvalidImageError(f"truncated: it has {available_bytes:,} of its {expected_bytes:,} bytes of pixels")
    padding = tags.get("PixelPaddingValue")
    padding = padding if isinstance(padding, int) else None
    return [
        FramePixels(file, syntax, element.value_tell, options, padding, index, deflated) for index in range(frame_count)
    ]
