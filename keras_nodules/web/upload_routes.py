"""The route that receives uploaded scans."""

import dataclasses
import io
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import flask
from flask import request
from werkzeug.sansio import multipart

from keras_nodules import pacs
from keras_nodules.web.context import get_context

_CHUNK_BYTES = 2**18

routes = flask.Blueprint("uploads", __name__)


@routes.post("/upload")
def upload_files() -> dict[str, Any]:
    """Stores the files in a multipart/form-data body, and returns the fields of the `pacs.Receipt`."""
    request.max_content_length = pacs.MAX_UPLOAD_BYTES
    if (request.content_length or 0) > pacs.MAX_UPLOAD_BYTES:
        flask.abort(413, f"an upload must have at most {pacs.MAX_UPLOAD_BYTES / 2**30:g} GiB")
    if request.mimetype != "multipart/form-data" or not (boundary := request.mimetype_params.get("boundary")):
        flask.abort(400, "an upload must be multipart/form-data")
    with tempfile.TemporaryFile() as spool:
        files = ((name, io.BufferedReader(segment, 1)) for name, segment in _spool_files(boundary, spool))
        return dataclasses.asdict(get_context().service.add_files(files))


class _SpoolSegment(io.RawIOBase):
    """Reads the `size` bytes of one uploaded file, which start at the current position of `spool`."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.spool, self.offset, self.size = spool, spool.tell(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.spool.seek(self.offset)
        chunk = self.spool.read(min(len(buffer), self.size))
        buffer[: len(chunk)] = chunk
        self.offset, self.size = self.offset + len(chunk), self.size - len(chunk)
        return len(chunk)


def _spool_files(boundary: str, spool: IO[bytes]) -> list[tuple[str, _SpoolSegment]]:
    """Copies every file to `spool`. `request.files` opens one per file, which can exceed the descriptor limit."""
    parts = []
    for event in _iter_multipart_events(boundary):
        if isinstance(event, multipart.File | multipart.Field):
            parts.append((getattr(event, "filename", ""), _SpoolSegment(spool)))
        elif isinstance(event, multipart.Data):
            parts[-1][1].size += spool.write(event.data)
        if len(parts) > pacs.MAX_UPLOAD_FILES:
            flask.abort(413, f"an upload must have at most {pacs.MAX_UPLOAD_FILES:,} files")
    return [(name, segment) for name, segment in parts if name]


def _iter_multipart_events(boundary: str) -> Iterator[multipart.Event]:
    decoder = multipart.MultipartDecoder(boundary.encode(), max_form_memory_size=4 * _CHUNK_BYTES)
    try:
        while not isinstance(event := decoder.next_event(), multipart.Epilogue):
            if isinstance(event, multipart.NeedData):
                decoder.receive_data(request.stream.read(_CHUNK_BYTES) or None)
            else:
                yield event
    except ValueError:
        flask.abort(400, "the upload is truncated, or is not multipart/form-data")
