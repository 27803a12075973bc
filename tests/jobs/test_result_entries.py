"""`result_entries` reads what `store` writes."""

import pytest

from keras_nodules import report, storage
from keras_nodules.errors import InputError
from keras_nodules.jobs import result_entries
from keras_nodules.jobs.result_entries import ProcessedScan


@pytest.fixture
def results_directory(tmp_path):
    outcomes = [report.Outcome(name, "failed", identifiers={"patient": f"patient {name}"}) for name in "cab"]
    report.write_cohort(outcomes, tmp_path)
    return tmp_path


@pytest.mark.parametrize("has_database", [True, False])
def test_list_processed_scans_returns_the_scans_in_insertion_order(results_directory, has_database):
    if not has_database:
        (results_directory / "results.sqlite").unlink()
    expected = [ProcessedScan(name, {"patient": f"patient {name}"}, None) for name in "cab"]
    assert result_entries.list_processed_scans(results_directory) == expected


def test_list_processed_scans_is_empty_for_other_paths(results_directory):
    for name in ("reports", "scans.csv", "missing"):
        assert result_entries.list_processed_scans(results_directory / name) == []


@pytest.mark.parametrize(("version", "message"), [(1, "entry is damaged"), (99, "needs a newer keras_nodules")])
def test_list_processed_scans_rejects_damaged_and_newer_entries(results_directory, version, message):
    (results_directory / "results.sqlite").unlink()
    storage.write_json(results_directory / storage.METADATA_DIRECTORY / "scans" / "a.json", {"format_version": version})
    with pytest.raises(InputError, match=message):
        result_entries.list_processed_scans(results_directory)
