"""Streaming decompression of deflated DICOM. pydicom inflates in memory, without a limit, once per frame."""

import contextlib
import io
import zlib
from pathlib import Path
from typing import IO

from pydicom import filereader, uid

from keras_nodules.ct.io import library_errors, validation
from keras_nodules.ct.io.dicom_tags import DAMAGED_DICOM_MESSAGE
from keras_nodules.ct.source import InvalidImageError

_HEADER_BYTES = 2**25
_DEFLATED_SYNTAX = uid.DeflatedExplicitVRLittleEndian.encode()
_EXPLICIT_SYNTAX = uid.ExplicitVRLittleEndian.encode().ljust(
    len(_DEFLATED_SYNTAX), b"\0"
)  # padded, so offsets do not change


def read_preamble(stream: IO[bytes]) -> bytes:
    """Reads the preamble and file meta information of a deflated file.

    Args:
        stream: A DICOM file. If it is deflated, the stream is left at the start of the compressed data.

    Returns:
        Those bytes with the transfer syntax replaced by the uncompressed one, or b"" if the file is not deflated.

    Raises:
        InvalidImageError: The file meta information is damaged.
    """
    if _DEFLATED_SYNTAX not in stream.read(1024):
        return b""
    stream.seek(0)
    with library_errors.convert_pydicom_errors(DAMAGED_DICOM_MESSAGE):
        filereader.read_preamble(stream, force=True)  # type: ignore[arg-type]
        meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)  # type: ignore[arg-type]
        if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
            return b""
    length = stream.tell()
    stream.seek(0)
    return stream.read(length).replace(_DEFLATED_SYNTAX, _EXPLICIT_SYNTAX)


def inflate_file(preamble: bytes, stream: IO[bytes], path: Path) -> None:
    """Writes the uncompressed equivalent of a deflated file.

    Args:
        preamble: The result of `read_preamble`.
        stream: The file, positioned at the compressed data.
        path: The output path.

    Raises:
        InvalidImageError: The output exceeds `MAX_INFLATED_BYTES`.
    """
    with path.open("wb") as output:
        if not _copy_inflated(preamble, stream, output, validation.MAX_INFLATED_BYTES):
            raise InvalidImageError(f"it inflates past the limit of {validation.MAX_INFLATED_BYTES / 2**30:g} GiB")


def inflate_header(stream: IO[bytes]) -> IO[bytes]:
    """Provides a stream from which the header can be parsed.

    Args:
        stream: A DICOM file.

    Returns:
        `stream` rewound or, if it is deflated, an in-memory stream of the start of the uncompressed file.
    """
    if preamble := read_preamble(stream):
        compressed, stream = stream, io.BytesIO()
        _copy_inflated(preamble, compressed, stream, _HEADER_BYTES)
    stream.seek(0)
    return stream


def _copy_inflated(preamble: bytes, stream: IO[bytes], output: IO[bytes], limit: int) -> bool:
    """Returns False if the output exceeds `limit`. Corrupt data ends it early, which is reported as truncation."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    output.write(preamble)
    with contextlib.suppress(zlib.error):
        while not inflater.eof and output.tell() <= limit and (chunk := stream.read(2**14)):
            output.write(inflater.decompress(chunk))
    return output.tell() <= limit
