"""Context managers that convert SimpleITK and pydicom failures to `InvalidImageError`, and silence stderr."""

import contextlib
import logging
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator

from keras_nodules.ct.source import InvalidImageError

_LOCK = threading.RLock()  # descriptor 2 and the warning filters belong to the whole process

# Corruption that the C libraries only print to stderr, while returning partially decoded data.
_CORRUPTION_PATTERN = re.compile(rb"Corrupt JPEG data: (premature|bad)|Uncompress failed|not read completely")


@contextlib.contextmanager
def convert_itk_errors(message: str) -> Iterator[None]:
    """Captures file descriptor 2, which MetaIO and the JPEG codecs write to regardless of ITK's settings.

    Args:
        message: The message of the error to raise.

    Raises:
        InvalidImageError: The block raised `RuntimeError`, or a library printed a corruption warning.
    """
    with _LOCK, tempfile.TemporaryFile() as captured_stderr:
        stderr = os.dup(2)
        os.dup2(captured_stderr.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            raise InvalidImageError(message) from error
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        captured_stderr.seek(0)
        if _CORRUPTION_PATTERN.search(captured_stderr.read()):
            raise InvalidImageError(message)


@contextlib.contextmanager
def convert_pydicom_errors(message: str) -> Iterator[None]:
    """Suppresses pydicom's warnings and errors, which quote header values such as a patient's name.

    Args:
        message: The message of the error to raise.

    Raises:
        InvalidImageError: The block raised any exception.
    """
    logger = logging.getLogger("pydicom")
    with _LOCK, warnings.catch_warnings(action="ignore"):
        disabled, logger.disabled = logger.disabled, True
        try:
            yield
        except InvalidImageError:
            raise
        except Exception:  # damaged files raise a dozen unrelated types
            raise InvalidImageError(message) from None
        finally:
            logger.disabled = disabled
