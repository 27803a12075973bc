"""Timing helpers that all benchmarks share."""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterable


def time_call(function: Callable[[], object], repeat: int = 3) -> float:
    """Returns the median seconds of `repeat` calls of `function`, after one warm-up call."""
    function()
    return statistics.median(timeit.repeat(function, number=1, repeat=repeat))


def time_batches(batches: Iterable, count: int = 30) -> float:
    """Returns the mean seconds per batch over `count` batches, which amortizes prefetching."""
    stream = iter(batches)
    return time_call(lambda: [None for _ in zip(range(count), stream, strict=False)], 1) / count


def run_python(*arguments: object) -> None:
    """Runs Python with `arguments` in a subprocess, and discards its output."""
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
