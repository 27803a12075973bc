"""The interface of a report format."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_nodules import ct
from keras_nodules.cad import Findings
from keras_nodules.store import ScanRecord, exports


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """The input of a report format's writer.

    Attributes:
        record: The scan's identifiers, conclusion and readings.
        load_scan: Returns `scan`.
        images: The stored images of the scan's page, or None.
        written: The files that the preceding formats wrote, by suffix.
    """

    record: ScanRecord
    load_scan: Callable[[], ct.Scan]
    images: Mapping[str, Any] | None
    written: Mapping[str, Path]

    @property
    def findings(self) -> Findings:
        """The findings to report, with the comparison applied."""
        assert self.record.conclusion is not None
        return self.record.conclusion.findings

    @property
    def scan(self) -> ct.Scan:
        """The scan. It is read on first use, which raises `InputError` if its files are gone."""
        return self.load_scan()

    @property
    def name(self) -> str:
        """The stem of the scan's file names."""
        return exports.get_file_stem(self.record.id)


type FormatWriter = Callable[[Subject, Path], None]
"""Writes one report to the given temporary path, or writes nothing if the format does not apply to the scan."""
