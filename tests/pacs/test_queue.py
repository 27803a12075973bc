import pytest

from keras_nodules.pacs import crashes
from keras_nodules.pacs.queue import Queue
from tests.pacs.peers import encode_dataset


@pytest.fixture
def receive_instance(inbox, dicom, noise):
    def add_instance(series, index=0, **tags):
        return inbox.add_dicom([encode_dataset(dicom.build_slices(noise, series=series, **tags)[index])])

    return add_instance


def get_states(queue):
    return {entry.id: entry.state for entry in queue.list_pending()}


def test_dequeue_waits_for_series_timeout(store, queue, receive_instance):
    receive_instance("1.1")
    slow_queue = Queue(store, series_timeout_s=1000)
    assert slow_queue.dequeue_series() is None
    assert get_states(slow_queue) == {"1.1": "receiving"}
    assert get_states(queue) == {"1.1": "waiting"}
    assert queue.dequeue_series()["id"] == "1.1"
    assert get_states(queue) == {"1.1": "processing"}
    assert queue.dequeue_series()["id"] == "1.1"  # As after a kill.


def test_finish_fails_if_file_arrived_during_processing(queue, receive_instance):
    receive_instance("1.1")
    key = queue.dequeue_series()["key"]
    receive_instance("1.1", 1)
    assert not queue.finish_series(key, "done")
    assert get_states(queue) == {"1.1": "waiting"}


def test_dequeue_orders_crashed_and_postponed_series_last(store, queue, receive_instance):
    for series_uid in ("1.1", "1.2", "1.3"):
        receive_instance(series_uid)
    with crashes.track_task(store, queue.dequeue_series()["key"]):
        crashes.record_crash(store)
        queue.postpone_series(queue.dequeue_series()["key"], "Permission denied")
        assert queue.get_blocking_error() == "Permission denied"
        for expected_id in ("1.3", "1.2", "1.1"):
            series = queue.dequeue_series()
            assert series["id"] == expected_id
            queue.finish_series(series["key"], "done")
    assert queue.get_blocking_error() == ""


def test_failed_series_is_retried_when_sent_again(queue, receive_instance):
    receive_instance("1.1")
    queue.finish_series(queue.dequeue_series()["key"], "failed", "why")
    assert (queue.dequeue_series(), queue.get_entry("1.1").reason) == (None, "why")
    assert not receive_instance("1.1")
    assert queue.dequeue_series()["id"] == "1.1"


def test_unsuitable_series_is_requeued_when_its_study_gets_a_result(queue, receive_instance):
    series = [("1.1", "2.1", "unsuitable"), ("1.2", "2.2", "unsuitable"), ("1.3", "2.1", "done")]
    for series_uid, study_uid, state in series:
        receive_instance(series_uid, StudyInstanceUID=study_uid)
        queue.finish_series(queue.dequeue_series()["key"], state)
    assert (get_states(queue), queue.get_entry("1.2").state) == ({"1.1": "waiting"}, "failed")
    assert queue.get_entry("1.3") is None
