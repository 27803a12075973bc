"""The interface of a per-scan job, and its result."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from keras_nodules import ct
from keras_nodules.errors import InputError, UsageError
from keras_nodules.tables.scan_inputs import ScanInput


class Job(abc.ABC):
    """The processing of one scan. A job must be picklable, and a cluster's workers must share its file system."""

    @abc.abstractmethod
    def get_settings(self, item: ScanInput) -> Any:
        """Returns, in JSON's types, everything besides the scan's files that determines the result for `item`."""

    def restrict_to_scan(self, item: ScanInput) -> Self:
        """Returns the job with only the state that `item` needs, because a cluster receives one copy per scan."""
        return self

    def is_output_intact(self, item: ScanInput, value: Any) -> bool:
        """Returns whether the files that the job wrote for `item`, when it returned `value`, are unchanged."""
        return True

    def should_read_in_process(self, scans: Sequence[ScanInput]) -> bool:
        """Returns whether to read `scans` without reader processes. A decoder crash then terminates the run."""
        return False

    def set_up(self) -> None:  # noqa: B027
        """Does any slow initialization. It is called at least once per process, and an exception aborts the run."""

    @abc.abstractmethod
    def __call__(self, item: ScanInput, scan: ct.Scan) -> Any:
        """Processes one scan.

        Args:
            item: The scan's id, source and manifest columns.
            scan: The decoded scan.

        Returns:
            A picklable value. `run_resumable_job` needs one in JSON's types.

        Raises:
            InputError: This scan fails, and the run continues with the others.
        """


@dataclasses.dataclass(frozen=True)
class Result:
    """The result of a job for one scan.

    Attributes:
        item: The scan.
        value: The job's return value, or None if the scan failed.
        error: The failure, or None if the scan succeeded.
    """

    item: ScanInput
    value: Any = None
    error: InputError | None = None


def process_scan(job: Job, item: ScanInput, read_scan: Callable[[], ct.Scan]) -> Result:
    """Reads one scan and applies a job to it.

    Args:
        job: The job, after `set_up`.
        item: The scan to process.
        read_scan: Returns the decoded scan.

    Returns:
        The job's value or, if reading or the job failed for this scan alone, the error.
    """
    try:
        with attribute_errors(item.path, "the reader"):
            scan = read_scan()
        with attribute_errors(item.path, "processing", propagate=(OSError, UsageError)):
            return Result(item, job(item, scan))
    except InputError as error:
        return Result(item, error=error)


@contextlib.contextmanager
def attribute_errors(path: object, step: str, propagate: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Converts an unexpected exception to one scan's failure, so that a bug on one scan does not abort the others.

    Args:
        path: The scan's file or directory, or None.
        step: What the block does, as the subject of "failed".
        propagate: The exception types that concern the whole run, such as that of a full disk.

    Raises:
        InputError: The block raised any other exception. The `cause` omits its message, which may name a patient.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, *propagate)):
            raise
        raise InputError(path, f"{step} failed ({type(error).__name__})", error) from error
