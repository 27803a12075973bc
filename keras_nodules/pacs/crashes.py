"""Counts crashes of the inference process by task, so that one input cannot crash it indefinitely."""

import contextlib
from collections.abc import Iterator

from keras_nodules.store import Store

MAX_CRASH_COUNT = 2
CRASH_REASON = "the inference process crashed, timed out or ran out of memory on it"


@contextlib.contextmanager
def track_task(store: Store, name: str) -> Iterator[bool]:
    """Marks the task `name` as running, and yields whether to run it: False after `MAX_CRASH_COUNT` crashes."""
    query = "INSERT INTO tasks (name) VALUES (?) ON CONFLICT DO UPDATE SET is_running = true RETURNING crash_count"
    [(crash_count,)] = store.execute(query, name)
    try:
        yield crash_count < MAX_CRASH_COUNT
    finally:
        store.execute("DELETE FROM tasks WHERE name = ?", name)


def record_crash(store: Store) -> None:
    """Counts a crash against the running task."""
    store.execute("UPDATE tasks SET is_running = false, crash_count = crash_count + 1 WHERE is_running")


def reset_running_tasks(store: Store) -> None:
    """Clears the task that a kill of the whole service interrupted, which does not count as a crash."""
    store.execute("UPDATE tasks SET is_running = false WHERE is_running")
