"""Cached access to DICOM header values."""

import functools
from typing import Any

import pydicom
from pydicom.dataelem import RawDataElement

DAMAGED_DICOM_MESSAGE = "a truncated or damaged DICOM file"

_get_tag = functools.cache(pydicom.tag.Tag)


class Tags:
    """Reads header values through a cache: decoding is slow in pydicom, and slices share most of their values.

    Args:
        dataset: The parsed header.
        decode_cache: Maps each keyword to its last raw bytes and their decoded value. Shared between files.
    """

    def __init__(self, dataset: pydicom.FileDataset, decode_cache: dict[str, tuple[object, Any]] | None = None) -> None:
        self.dataset, self._decode_cache = dataset, {} if decode_cache is None else decode_cache
        self._encoding = dataset.original_encoding, dataset.original_character_set

    def get(self, keyword: str, default: Any = None) -> Any:
        """Decodes one element.

        Args:
            keyword: The DICOM keyword.
            default: The result if the element is absent or empty.

        Returns:
            The value, or `default`.
        """
        element = self.dataset.get_item(_get_tag(keyword))
        if isinstance(element, RawDataElement):
            cache_key = element.value, element.VR, self._encoding
            if self._decode_cache.get(keyword, (None,))[0] != cache_key:
                self._decode_cache[keyword] = cache_key, self.dataset[element.tag].value
            value = self._decode_cache[keyword][1]
        else:
            value = None if element is None else element.value
        return default if value is None or value == "" else value

    def get_text(self, keyword: str) -> str:
        """Returns the value of `keyword` as one line, with backslashes between multiple values; "" if absent."""
        value = self.get(keyword, "")
        parts = value if isinstance(value, pydicom.multival.MultiValue) else [value]
        return " ".join("\\".join(map(str, parts)).split())

    def get_sop_uid(self, keyword: str) -> str:
        """Returns the SOP UID `keyword` from the dataset, else from the file meta information, else ""."""
        return self.get_text(keyword) or str(self.dataset.file_meta.get(f"MediaStorage{keyword}") or "")
