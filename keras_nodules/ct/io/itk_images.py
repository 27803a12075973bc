"""Image sources other than DICOM: MetaImage, NIfTI and NRRD files, and in-memory SimpleITK images."""

import contextlib
import dataclasses
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from keras_nodules.ct.io import library_errors, nifti, validation
from keras_nodules.ct.io.archives import File, Storage
from keras_nodules.ct.source import InvalidImageError, Layout, Source, Stack, convert_image_errors

_READERS = {
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
}
_NIFTI_SUFFIXES = (".nii", ".nii.gz")
_MAX_BUFFER_BYTES = 2**28  # Larger NIfTI data is buffered in a temporary file.
_DETACHED_SUFFIXES = (".mhd", ".nhdr")
# One data file beside the header. Lists and patterns of files are left to ITK.
_DATA_FILE = re.compile(r"^(?:ElementDataFile *=|data ?file:) *(?!LOCAL\b|LIST\b)([^%\r\n]+?) *\r?$", re.MULTILINE)
_NON_SIBLING_DATA_FILE = re.compile(r"data ?file[^=:]{0,99}[=:][=:\s]*(LIST|[^\r\n]*[/\\%~])", re.IGNORECASE)
_HEADER_TERMINATORS = {"MetaImageIO": r"\nElementDataFile *=.*\n", "NrrdImageIO": r"\n\r?\n"}


_HEADER_END = re.compile(rb"^ElementDataFile[^\n]*\n|^\r?\n|\Z", re.MULTILINE)
_COMPRESSION_FIELD = re.compile(rb"^(CompressedData *= *true|encoding: *gz)", re.MULTILINE | re.IGNORECASE)
_EXTERNAL_DATA_FIELD = re.compile(rb"^(ElementDataFile *=(?! *LOCAL)|data ?file:)", re.MULTILINE | re.IGNORECASE)
_SKIP_FIELD = re.compile(rb"^(HeaderSize *=|line ?skip:) *[1-9]", re.MULTILINE)


def _get_suffix(name: str) -> str:
    return next((suffix for suffix in (*_READERS, *_NIFTI_SUFFIXES) if name.lower().endswith(suffix)), "")


def get_image_stem(name: str) -> str:
    """Removes the image suffix from a file name. Other dots stay, as in a series UID.

    Args:
        name: A file name.

    Returns:
        The stem, or "" if `name` has no supported image suffix.
    """
    return name[: -len(_get_suffix(name))]


def list_header_candidates(file: File) -> list[File]:
    """Lists the detached headers that may describe a raw data file.

    Args:
        file: Any file.

    Returns:
        The `.mhd` and `.nhdr` siblings, which need not exist; empty unless `file` has a raw data suffix.
    """
    name, count = re.subn(r"\.(z?raw|raw\.gz)$", "", file.name, flags=re.IGNORECASE)
    return [file.get_sibling(name + suffix) for suffix in _DETACHED_SUFFIXES] if count else []


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFile(Source):
    """A scan in a MetaImage, NIfTI or NRRD file.

    Attributes:
        file: The image file, or its detached header.
    """

    file: File

    @contextlib.contextmanager
    def open(self) -> Iterator[Stack]:
        with Storage() as storage:
            if (suffix := _get_suffix(self.file.name)) in _NIFTI_SUFFIXES:
                with tempfile.SpooledTemporaryFile(_MAX_BUFFER_BYTES) as buffer:
                    with storage.open(self.file) as stream:
                        stack = nifti.read_stack(stream, buffer, compressed=suffix.endswith(".gz"))
                    yield stack
            else:
                yield create_stack(self._read_image(storage))

    def list_files(self) -> list[Path]:
        with convert_image_errors(self.path), Storage() as storage:
            return [file.path for file in (self.file, *self._list_data_files(storage))]

    def _read_image(self, storage: Storage) -> sitk.Image:
        if self.file.member:
            self._check_self_contained(storage)
        data_files = self._list_data_files(storage)
        path = storage.extract_to_disk(self.file, *data_files)
        if re.search("[\ud800-\udfff]", str(path)):  # SimpleITK aborts the process on these
            raise InvalidImageError("its path is not valid UTF-8")
        reader = sitk.ImageFileReader()
        reader.SetImageIO(_READERS[_get_suffix(self.file.name)])
        reader.SetFileName(str(path))
        with library_errors.convert_itk_errors(validation.DAMAGED_HEADER_MESSAGE):
            reader.ReadImageInformation()
        validation.check_size(_build_layout(reader, reader.GetNumberOfComponents()).shape, validation.MAX_LOADED_VOXELS)
        _check_integrity(path, [path.parent / file.name if file.member else file.path for file in data_files])
        with library_errors.convert_itk_errors(validation.DAMAGED_DATA_MESSAGE):
            return reader.Execute()

    def _read_header_text(self, storage: Storage) -> str:
        with storage.open(self.file) as stream:
            return stream.read(validation.MAX_HEADER_BYTES).decode(errors="surrogateescape")

    def _check_self_contained(self, storage: Storage) -> None:
        """Archives are untrusted, and ITK would read any local file that a header refers to."""
        header_text = self._read_header_text(storage)
        terminator = _HEADER_TERMINATORS[_READERS[_get_suffix(self.file.name)]]
        if storage.get_size(self.file) > validation.MAX_HEADER_BYTES and not re.search(terminator, header_text):
            raise InvalidImageError(validation.DAMAGED_HEADER_MESSAGE)
        if _NON_SIBLING_DATA_FILE.search(header_text):
            raise InvalidImageError("in an archive, a header's data must be in the same file or in one file beside it")

    def _list_data_files(self, storage: Storage) -> list[File]:
        if _get_suffix(self.file.name) not in _DETACHED_SUFFIXES:
            return []
        names = _DATA_FILE.findall(self._read_header_text(storage))
        for name in names:
            if not storage.exists(self.file.get_sibling(name)):
                raise InvalidImageError("its data file is missing", name)
        return [self.file.get_sibling(name) for name in names]


def create_stack(image: sitk.Image) -> Stack:
    """Wraps a SimpleITK image without copying its voxels.

    Args:
        image: A scalar volume.

    Returns:
        Its slices and geometry.

    Raises:
        InvalidImageError: The size or the geometry is invalid or unsupported.
    """
    layout = _build_layout(image, image.GetNumberOfComponentsPerPixel())
    # The view does not keep the image alive; this closure does.
    return Stack(layout, lambda k: sitk.GetArrayViewFromImage(image).reshape(layout.shape)[k])


def _build_layout(header: sitk.Image | sitk.ImageFileReader, components: int) -> Layout:
    size = header.GetSize()
    validation.check_volume(size, components)
    direction = np.reshape(header.GetDirection(), (len(size), len(size)))[:3, :3]
    steps = (direction * header.GetSpacing()[:3]).T[::-1]
    layout = Layout((size[2], size[1], size[0]), np.array(header.GetOrigin()[:3]), steps, np.arange(size[2]))
    validation.check_layout(layout)
    return layout


def _check_integrity(path: Path, data_paths: list[Path]) -> None:
    """Detects corruption that ITK ignores. `data_paths` holds the detached data file, if there is one."""
    try:
        _verify_checksum(path, data_paths)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidImageError(validation.DAMAGED_DATA_MESSAGE) from error


def _verify_checksum(path: Path, data_paths: list[Path]) -> None:
    """ITK does not compare the checksum of compressed MetaImage or NRRD data."""
    with path.open("rb") as stream:
        prefix = stream.read(validation.MAX_HEADER_BYTES)
    header = prefix[: next(_HEADER_END.finditer(prefix)).end()]
    if (
        not _COMPRESSION_FIELD.search(header)
        or _SKIP_FIELD.search(header)
        or (_EXTERNAL_DATA_FIELD.search(header) and not data_paths)
    ):
        return
    inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)  # zlib or gzip
    with (data_paths[0] if data_paths else path).open("rb") as stream:
        stream.seek(0 if data_paths else len(header))
        while not inflater.eof:
            chunk = stream.read(2**16)  # small, as it may inflate a thousandfold
            if not chunk:
                raise EOFError
            inflater.decompress(chunk)
