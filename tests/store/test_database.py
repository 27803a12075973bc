"""Transactions, snapshots and disk errors of the results database."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from keras_nodules import cad
from keras_nodules.assessment import Reading, hash_findings
from keras_nodules.store import ScanMetadata, open_store


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path)
    store.save_result(cad.Findings("a", (), 0.5), metadata=ScanMetadata(slice_count=10))
    return store


def list_ids(store):
    return [row.id for row in store.list_worklist()]


def test_transaction_rolls_back_the_nested_writes_and_their_caches(store):
    revision = store.revision
    with pytest.raises(ZeroDivisionError), store.transaction():
        store.save_status("b", "failed", "truncated")
        raise ZeroDivisionError
    assert (store.get_scan("b"), list_ids(store), store.revision) == (None, ["a"], revision)


def test_full_disk_raises_enospc_and_keeps_the_previous_result(store):
    previous = store.require_scan("a")
    with store.keep_open():
        store.query("PRAGMA max_page_count = 1")  # SQLite raises it to the present size.
        with pytest.raises(OSError, match=r"results\.sqlite") as error:
            store.save_result(cad.Findings("a", (), 0.9), cache={"padding": "x" * 100_000})
        assert (error.value.errno, store.require_scan("a")) == (errno.ENOSPC, previous)


def test_snapshot_neither_blocks_nor_sees_a_writer(store):
    with store.transaction(read_only=True), ThreadPoolExecutor(1) as pool:
        assert list_ids(store) == ["a"]
        pool.submit(store.save_status, "b", "failed").result()
        assert list_ids(store) == ["a"]
    assert list_ids(store) == ["b", "a"]


@pytest.mark.parametrize(("slice_count", "is_finished"), [(10, True), (11, False)])
def test_save_result_reopens_readings_only_if_the_slice_count_changed(store, slice_count, is_finished):
    store.save_reading(Reading("a", "Ann", (), True, True, hash_findings([])))
    store.save_result(cad.Findings("a", (), 0.5), metadata=ScanMetadata(slice_count=slice_count))
    assert bool(store.require_scan("a").conclusion.reader) == is_finished


def test_delete_scan_makes_another_series_primary(store):
    for scan_id, slice_mm in [("thick", 5), ("thin", 1)]:
        store.save_result(cad.Findings(scan_id, (), 0.5), metadata=ScanMetadata(header_study="s", slice_mm=slice_mm))
    assert list_ids(store) == ["a", "thin"]
    store.delete_scan("thin")
    assert list_ids(store) == ["a", "thick"]


def test_open_store_derives_the_conclusions_again_after_an_upgrade(store):
    store.execute("DELETE FROM worklist")
    store.set_property("software", "0.0.0")
    assert list_ids(open_store(store.directory)) == ["a"]
