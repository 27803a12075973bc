"""NIfTI files. ITK is not used: it picks among conflicting geometries, and reads NaN and missing bytes as 0 HU."""

import contextlib
import gzip
import math
import zlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import numpy as np

from keras_nodules.ct.io import validation
from keras_nodules.ct.source import InvalidImageError, Layout, Stack

if TYPE_CHECKING:
    from nibabel import Nifti1Header

_RAS_TO_LPS = np.array([[-1], [-1], [1]])
_MM_PER_UNIT = {1: 1000, 3: 0.001}  # by NIfTI's code for metres and microns
_RELATIVE_TOLERANCE = 0.01  # of a spacing, or of an axis's direction
_ORIGIN_TOLERANCE_MM = 0.5


def read_stack(stream: IO[bytes], buffer: IO[bytes], *, compressed: bool) -> Stack:
    """Reads a NIfTI-1 or NIfTI-2 volume.

    Args:
        stream: The file.
        buffer: An empty, seekable file that receives the voxel data. The result reads its slices from there.
        compressed: Whether it is gzip-compressed.

    Returns:
        The rescaled slices and their LPS geometry.

    Raises:
        InvalidImageError: The file is damaged, or its geometry is missing, inconsistent or unsupported.
    """
    with gzip.open(stream) if compressed else contextlib.nullcontext(stream) as file:
        with _convert_nifti_errors(validation.DAMAGED_HEADER_MESSAGE):
            header = _parse_header(file.read(540))
            size, dtype = header.get_data_shape(), header.get_data_dtype()
            slope, intercept = header.get_slope_inter()
            validation.check_volume(size, channels=len(dtype.names or "1"))
            axes, origin = np.split(_get_affine(header) * _RAS_TO_LPS, [3], axis=1)
            layout = Layout((size[2], size[1], size[0]), origin.ravel(), axes.T[::-1], np.arange(size[2]))
            validation.check_layout(layout)
        with _convert_nifti_errors(validation.DAMAGED_DATA_MESSAGE):
            file.seek(max(header.get_data_offset(), header.single_vox_offset))
            slice_bytes = math.prod(layout.shape[1:]) * dtype.itemsize
            for _ in range(layout.shape[0]):
                if buffer.write(file.read(slice_bytes)) < slice_bytes:
                    raise InvalidImageError(validation.DAMAGED_DATA_MESSAGE)
            file.read(validation.MAX_HEADER_BYTES)  # gzip compares its checksum on reaching the end

    def read_slice(k: int) -> np.ndarray:
        buffer.seek(k * slice_bytes)
        plane = np.frombuffer(buffer.read(slice_bytes), dtype).reshape(layout.shape[1:])
        is_identity = slope is None or (slope, intercept) == (1, 0)
        return plane if is_identity else plane * np.float32(slope) + np.float32(intercept)

    return Stack(layout, read_slice)


@contextlib.contextmanager
def _convert_nifti_errors(cause: str) -> Iterator[None]:
    from nibabel.spatialimages import HeaderDataError

    try:
        with np.errstate(all="ignore"):
            yield
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, KeyError, OverflowError, HeaderDataError) as error:
        raise InvalidImageError(cause) from error


def _parse_header(prefix: bytes) -> Nifti1Header:
    import nibabel  # Only for NIfTI, as the import takes as long as reading a scan.

    for version in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if version.may_contain_header(prefix):
            # Checking would also "repair" the header: a spacing of 0 would become 1.
            return version(prefix[: version.sizeof_hdr], check=False)
    raise InvalidImageError(validation.DAMAGED_HEADER_MESSAGE)


def _get_affine(header: Nifti1Header) -> np.ndarray:
    """Returns the (3, 4) matrix from voxels to RAS millimetres. The qform, sform and pixdim must agree."""
    pixdim = header["pixdim"]
    pixdim[:4] = -1 if pixdim[0] < 0 else 1, *np.abs(pixdim[1:4])  # as the standard's own library reads them
    unit = _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1)
    qform = header.get_qform()[:3] * unit if header["qform_code"] > 0 else None
    if header["sform_code"] <= 0:
        if qform is None:
            raise InvalidImageError(
                "its header has no orientation (neither qform nor sform), so left and right are unknown"
            )
        return qform
    sform = header.get_sform()[:3] * unit
    _check_spacing(sform[:, :3], pixdim[1:4] * unit)
    if qform is not None:
        _check_qform(sform, qform)
    return sform


def _check_spacing(axes: np.ndarray, pixdim: np.ndarray) -> None:
    lengths = np.linalg.norm(axes, axis=0)
    # Of a tilted gantry's slices, some writers give the step between them and some the distance between their planes.
    distance_mm = 1 / np.linalg.norm(np.linalg.pinv(axes), axis=1)
    if (
        (pixdim > lengths * (1 + _RELATIVE_TOLERANCE))
        | ((pixdim > 0) & (pixdim < distance_mm * (1 - _RELATIVE_TOLERANCE)))
    ).any():
        stated, implied = (" x ".join(f"{value:.3g}" for value in spacing) for spacing in (pixdim, lengths))
        raise InvalidImageError(
            f"its header disagrees on the spacing: pixdim says {stated} mm, and the sform {implied} mm"
        )


def _check_qform(sform: np.ndarray, qform: np.ndarray) -> None:
    sform_axes, qform_axes = (form[:, :3] / np.linalg.norm(form[:, :3], axis=0) for form in (sform, qform))
    shear = np.abs(np.triu(sform_axes.T @ sform_axes, 1)).max()  # which a qform cannot express
    if np.abs(sform_axes - qform_axes).max() > _RELATIVE_TOLERANCE + shear:
        raise InvalidImageError("its header disagrees on the orientation: the qform and the sform point different ways")
    if (distance_mm := np.linalg.norm(sform[:, 3] - qform[:, 3])) > _ORIGIN_TOLERANCE_MM:
        raise InvalidImageError(
            f"its header disagrees on the position: the qform and the sform lie {distance_mm:.3g} mm apart"
        )
