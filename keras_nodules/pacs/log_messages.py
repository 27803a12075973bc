"""Formats values for the service's log, which must not contain a patient's name."""

import logging
import re
import traceback

from keras_nodules.errors import InputError, UsageError
from keras_nodules.store import hash_identifier

_SAFE_LOGGERS = ("keras_nodules.pacs", "keras_nodules.store")


def format_scan_id(scan_id: str) -> str:
    """Returns `scan_id` if it is a UID, and otherwise its hash, since a file's stem may be a patient's name."""
    return scan_id if re.fullmatch(r"\d+(\.\d+)+(-\d+)?", scan_id) else f"#{hash_identifier(scan_id)[:8]}"


def format_error(error: Exception) -> str:
    """Returns the cause of `error` without paths or other libraries' messages, which may name a patient."""
    if isinstance(error, InputError):
        return error.cause
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}"


def restrict_logging(level: int) -> None:
    """Logs at `level`, without the loggers of pydicom, pynetdicom and the readers, which quote headers and paths."""
    logging.captureWarnings(True)
    for name in ("keras_nodules", "pydicom", "pynetdicom", "highdicom", "py.warnings"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [logging.NullHandler()], False
    for name in _SAFE_LOGGERS:
        logging.getLogger(name).addHandler(logging.StreamHandler())
        logging.getLogger(name).setLevel(level)
