"""The worklist's queries, compared with the same rules applied in Python."""

import datetime
import itertools
import random

import pytest

from keras_nodules import assessment, cad
from keras_nodules.errors import UsageError
from keras_nodules.store import ScanMetadata, open_store, worklist

READERS = ("Änn", "Bob")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Scans with random categories, dates and readings, and one that failed."""
    store, generator = open_store(tmp_path_factory.mktemp("results")), random.Random(0)
    with store.transaction():
        store.save_status("failed", "failed", "a slice is missing", {"study_date": "2026-03-01"})
        for index in range(40):
            category, diameter_mm = generator.choice([("2", 4.0), ("3", 7.0), ("4A", 10.0), ("4B", 20.0)])
            finding = cad.Finding((0.0, 0.0, 0.0), diameter_mm, 0.99, malignancy=generator.random(), lung_rads=category)
            findings = cad.Findings(f"scan {index}", (finding,), 0.5)
            metadata = ScanMetadata(header_date=f"2026-03-0{generator.randint(1, 3)}")
            store.save_result(findings, identifiers={"patient_id": f"Pé_{index}%"}, metadata=metadata)
            for reader in generator.sample(READERS, generator.randint(0, 2)):
                annotation = assessment.Annotation((0, 0, 0), diameter_mm, generator.choice(["accepted", "rejected"]))
                state = {"finished": generator.random() < 0.8, "findings_hash": assessment.hash_findings(findings)}
                store.save_reading(assessment.Reading(findings.scan_id, reader, (annotation,), **state))
    return store


def is_finished_by(summary, reader):
    return [reader, True] in summary.readers


def list_ids(store, **options):
    return [summary.id for summary in store.list_worklist(**options)]


@pytest.mark.parametrize("reader", READERS)
def test_unfinished_scans_come_first_and_the_readers_own_last(store, reader):
    rows = store.list_worklist(reader=reader.upper())
    priorities = list(assessment.Priority)
    keys = [(row.is_finished, is_finished_by(row, reader), priorities.index(row.priority), -row.risk) for row in rows]
    assert keys == sorted(keys)
    assert {key[:2] for key in keys} == {(False, False), (True, False), (True, True)}


def test_finished_scans_do_not_count_as_urgent(store):
    urgent_rows = [row for row in store.list_worklist() if row.priority is assessment.Priority.URGENT]
    expected_ids = [row.id for row in urgent_rows if not row.is_finished]
    assert list_ids(store, group="urgent") == expected_ids
    assert store.count_priorities()[assessment.Priority.URGENT] == len(expected_ids) < len(urgent_rows)


def test_conclusions_are_hidden_until_the_reader_has_finished(store):
    unblinded_rows = {row.id: row for row in store.list_worklist()}
    for reader in [*READERS, ""]:
        for row in store.list_worklist(reader=reader):
            if is_finished_by(row, reader):
                assert row == unblinded_rows[row.id]
            else:
                assert (row.reader_lung_rads, row.reader_next_step, row.disagreement_count) == (None, "", 0)
    assert list_ids(store, reader="", sort="-reader_lung_rads") == list_ids(store, reader="")
    assert not list_ids(store, reader="Cy", group="disputed")
    expected_ids = {
        record.id
        for record in store.iter_scans()
        if len({reading.annotations[0].verdict for reading in record.readings if reading.finished}) == 2
    }
    assert set(list_ids(store, reader="Bob", group="disputed")) == expected_ids != set()


@pytest.mark.parametrize(
    ("sort", "field"),
    [("date", "date"), ("lung_rads", "risk"), ("reader_lung_rads", "reader_risk"), ("largest_mm",) * 2],
)
def test_pages_of_a_sorted_list_have_every_row_once(store, sort, field):
    pages = [store.list_worklist(sort=f"-{sort}", limit=7, offset=offset) for offset in range(0, 42, 7)]
    values = {row.id: getattr(row, field) or 0 for row in itertools.chain(*pages)}
    assert len(values) == 41
    assert list(values.values()) == sorted(values.values(), reverse=True)


def test_search_is_literal_and_ignores_case(store):
    assert list_ids(store, search=" PÉ_3% ") == ["scan 3"]
    assert not list_ids(store, search="p__3") and not list_ids(store, search="' OR 1 --")
    assert list_ids(store, sort="scan")[:3] == ["failed", "scan 0", "scan 1"]
    expected_ids = [row.id for row in store.list_worklist() if row.date == "2026-03-01"]
    assert list_ids(store, date=datetime.date(2026, 3, 1)) == expected_ids
    assert "failed" in expected_ids
    for options in [{"sort": "summary"}, {"group": "true"}]:
        with pytest.raises(UsageError, match="must be one of"):
            store.list_worklist(**options)


def test_find_next_scan_cycles_through_what_the_reader_has_not_finished(store):
    rows = store.list_worklist(reader="Bob", sort="date")
    keys = [row.key for row in rows if row.finding_count and not is_finished_by(row, "Bob")]
    assert [worklist.find_next_scan(store, key, reader="Bob", sort="date") for key in keys] == [*keys[1:], keys[0]]
    assert worklist.find_next_scan(store, "unlisted", reader="Bob", sort="date") == keys[0]
    assert worklist.find_next_scan(store, store.get_scan("scan 3").key, reader="Cy", search="_3%") is None
