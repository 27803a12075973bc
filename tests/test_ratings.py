from pathlib import Path

import pandas as pd
import pytest

from tests.test_luna16 import write_scan  # noqa: F401


def test_ratings_writes_contour_axes_minus_one_pixel(write_scan, run_command):  # noqa: F811
    assert run_command(*write_scan()[1])[0] == 0
    assert pd.read_csv("out.csv")[["long_mm", "short_mm"]].to_numpy() == pytest.approx((4 - 1) * 0.7)


@pytest.mark.parametrize("output_suffix", ["=out.csv", "=scans.csv"])
def test_ratings_replaces_only_tracked_files(output_suffix, write_scan, run_command):  # noqa: F811
    arguments, original_content = [*write_scan()[1], "--manifest=scans.csv"], Path("in.csv").read_bytes()
    assert [run_command(*arguments)[0] for _ in range(2)] == [0, 0]
    status, _, stderr = run_command(*(argument.replace(output_suffix, "=in.csv") for argument in arguments))
    assert (status, "in.csv" in stderr, Path("in.csv").read_bytes()) == (2, True, original_content)
