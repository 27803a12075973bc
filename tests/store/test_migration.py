"""Results directories of earlier releases, which those releases wrote for noise-free phantoms.

0.2.0 has `scan a broken --clinical`. 0.3.0 has `compare` of a and b with identifiers, a failed input, and the series
1.1 and 1.2 of one patient from `serve`, with three saved readings and four unsent objects. Its inbox was emptied.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sqlite3
import tarfile
from pathlib import Path

import filelock
import pandas as pd
import pytest

from keras_nodules import report
from keras_nodules.errors import InputError
from keras_nodules.metrics import consensus
from keras_nodules.report import comparison, html_writer
from keras_nodules.store import Database, migration, open_store


def extract_release(version, directory):
    with tarfile.open(Path(__file__).parent / "released" / f"{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_rows(path, table):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(f"SELECT * FROM {table}").fetchall()


def describe_store(store):
    scans = [(record.id, record.content_hash, record.metadata, record.readings) for record in store.iter_scans()]
    return scans, {path.name: path.read_bytes() for path in store.directory.glob(".pacs/outbox/[!.]*")}


@pytest.fixture
def directory(tmp_path):
    return extract_release("0.3.0", tmp_path / "results")


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_migration_keeps_every_outcome_and_table_value(version, tmp_path):
    extract_release(version, tmp_path)
    names = [path.name for path in tmp_path.glob("*.csv")]
    previous_tables = {name: pd.read_csv(tmp_path / name) for name in names}
    previous_outcomes = report.Results(tmp_path).outcomes()
    assert not (tmp_path / "results.sqlite").exists()
    report.export_tables(open_store(tmp_path))

    def summarize(outcomes):
        return [(item.id, item.status, item.identifiers, list(item.findings or ())) for item in outcomes]

    assert summarize(report.read(tmp_path / "findings.json")) == summarize(previous_outcomes)
    for name, previous in previous_tables.items():
        columns = previous.columns.difference(["format_version", "next_step", "note"])
        pd.testing.assert_frame_equal(
            *(
                table[columns].sort_values("seriesuid", kind="stable", ignore_index=True)
                for table in (pd.read_csv(tmp_path / name), previous)
            )
        )
    assert not list(tmp_path.glob("**/*.edited-*"))


def test_migration_separates_comparisons_from_findings_and_pins_those_of_compare(directory):
    store = open_store(directory)
    for scan_id, prior_id in [("b", "a"), ("1.2", "1.1")]:
        record = store.get_scan(scan_id)
        assert (record.findings.lung_rads, record.findings[0].change, record.findings.followed) == ("4A", None, None)
        assert (record.conclusion.lung_rads, record.conclusion.changes.prior_id) == ("4B", prior_id)
    assert (store.get_pinned_prior("b"), store.get_pinned_prior("1.2")) == (("a", 90), None)
    assert (store.list_earlier_scans("1.2"), store.get_next_follow_up()) == ([("1.1", "ok")], None)
    assert store.get_scan("1.2").metadata.inbox_path.startswith(".pacs/inbox/")


def test_migration_keeps_readings_queue_and_unsent_objects(directory):
    service_path = directory / ".pacs/ledger.sqlite"
    service_rows = {table: read_rows(service_path, table) for table in ("series", "files", "outbox")}
    saves, feedback = read_rows(directory / "verdicts.sqlite", "saves"), consensus.load_feedback([directory])
    store = open_store(directory)
    report.export_tables(store)
    assert read_rows(store.path, "saves") == read_rows(directory / "verdicts.sqlite", "saves") == saves
    columns = [name for name in feedback if not name.startswith(".")]
    pd.testing.assert_frame_equal(consensus.load_feedback([directory])[columns], feedback[columns])
    assert (store.get_scan("1.2").reading.reader, store.get_scan("1.2").conclusion.reader.lung_rads) == ("Ann", "4B")
    for table in ("series", "files"):
        assert len(read_rows(store.path, table)) == len(service_rows[table]) > 0
    assert len(read_rows(store.path, "outbox")) == 4
    assert describe_store(store)[1] == {f"{row[0]}.dcm": row[-1] for row in service_rows["outbox"]}
    assert not service_path.exists()
    assert {path.stat().st_mode & 0o777 for path in directory.glob("**/*.dcm")} == {0o600}
    assert b"Doe^Jane" not in store.path.read_bytes()


def test_migration_recovers_page_images_without_the_scans(directory):
    store = open_store(directory)
    record, images = store.get_scan("1.2"), store.get_images("1.2", "scan")
    assert {name: len(images[name]) for name in ("projections", "axial_slices", "patches", "slice_labels")} == {
        "projections": 2,
        "axial_slices": 1,
        "patches": 1,
        "slice_labels": 1,
    }
    assert "slices are counted" in images["numbering"]
    assert images["patches"][0].keys() >= {"intercept", "slope", "geometry"}
    assert images["projections"][1] in html_writer.render_scan_page(record, images)
    comparison_images = store.get_images("1.2", "comparison")
    assert [[patch["size"] for patch in pair] for pair in comparison_images] == [[64, 64]]
    assert "grown" in comparison.render_page(record.conclusion.changes, comparison_images)


def test_migration_restores_a_comparison_that_a_later_scan_had_dropped(directory):
    (path,) = directory.glob(".keras_nodules/scans/b_*")
    entry = json.loads(path.read_text())
    entry["outcome"]["findings"]["followed"] = None
    entry["outcome"]["findings"]["findings"][0] |= {"lung_rads": "4A", "change": None, "tracking_uid": None}
    path.write_text(json.dumps(entry))
    record = open_store(directory).get_scan("b")
    assert (record.conclusion.lung_rads, record.exported_hash == record.content_hash) == ("4B", False)


def test_migration_remembers_which_exports_were_edited(directory):
    (directory / "findings.csv").write_text("notes")
    report.export_tables(open_store(directory))
    assert [(path.name, path.read_text()) for path in directory.glob("*.edited-*")] == [
        ("findings.edited-1.csv", "notes")
    ]


def test_migration_waits_for_the_service_of_an_earlier_release(directory):
    with filelock.FileLock(directory / ".pacs/lock"), pytest.raises(InputError, match="earlier release is using"):
        open_store(directory)
    assert len(open_store(directory).list_worklist()) == 5


def kill_during_migration(directory, owner, name):
    setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    open_store(directory)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_migration_survives_sigkill_at_each_stage(directory, tmp_path):
    stages = [
        (migration, "_import_readings"),
        (migration, "_import_scan_exports"),
        (migration, "_finish_upgrade"),
        (Path, "unlink"),
        (Database, "get_property"),
    ]
    for owner, name in stages:
        process = multiprocessing.get_context("fork").Process(
            target=kill_during_migration, args=(directory, owner, name)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert describe_store(open_store(directory)) == describe_store(open_store(extract_release("0.3.0", tmp_path / "b")))
    assert not (directory / ".keras_nodules/scans").exists()
