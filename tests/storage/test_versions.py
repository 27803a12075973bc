import contextlib
import sqlite3

import pytest

from keras_nodules import storage
from keras_nodules.tables import results_database


def test_check_format_version_rejects_only_newer_versions():
    storage.check_format_version("card.json", 1, 2)
    storage.check_format_version("card.json", 2, 2)
    with pytest.raises(storage.FormatVersionError, match=r"^card\.json: format 3 needs a newer .* up to 2$"):
        storage.check_format_version("card.json", 3, 2)


def test_output_manifest_rejects_newer_format(tmp_path):
    storage.write_json(tmp_path / storage.METADATA_DIRECTORY / "job.json", {"format_version": 99})
    with pytest.raises(storage.FormatVersionError, match=r"job\.json: format 99"):
        storage.OutputManifest(tmp_path, "job").validate(["a.csv"])


def test_results_database_rejects_newer_format(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / results_database.FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(storage.FormatVersionError, match=r"results\.sqlite: format 99"):
        results_database.read_feedback_table(tmp_path / results_database.FILE_NAME)
