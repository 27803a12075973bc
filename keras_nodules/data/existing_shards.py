"""The shards that the output directory already has when `prepare` starts."""

import contextlib
import dataclasses

import numpy as np

from keras_nodules.data import tfrecord
from keras_nodules.data.labels import Labels
from keras_nodules.data.tfrecord import Shard
from keras_nodules.errors import InputError
from keras_nodules.storage import AnyPath

_STALE_SUFFIX = ".stale"


def read_existing_shards(directory: AnyPath) -> dict[str, Shard]:
    """Returns the shards of `directory` by scan id, including stale ones. A damaged shard is treated as missing."""
    paths = [path for suffix in (_STALE_SUFFIX, "") for path in sorted(directory.glob(f"[!.]*.tfrecord{suffix}"))]
    try:
        return {shard.id: shard for shard in tfrecord.read_headers(paths)} if paths else {}
    except InputError:
        shards = []
        for path in paths:
            with contextlib.suppress(InputError):
                shards += tfrecord.read_headers([path])
        return {shard.id: shard for shard in shards}


def handle_failed_scan(shard: Shard, *, is_stale: bool) -> str:
    """Excludes the previous shard of a failed scan from training if it is stale, by renaming it.

    Args:
        shard: The scan's previous shard.
        is_stale: Whether its labels differ from the current ones.

    Returns:
        A message that says what happened to the shard.
    """
    if shard.path.name.endswith(_STALE_SUFFIX):
        return f"its previous shard {shard.path.name} is still excluded from training"
    if not is_stale:
        return "its previous shard is kept"
    stale_path = shard.path.with_name(shard.path.name + _STALE_SUFFIX)
    stale_path.unlink(missing_ok=True)
    shard.path.rename(stale_path)
    return f"its previous shard has different labels, and was renamed to {stale_path.name}, which training ignores"


def remove_if_stale(shard: Shard) -> None:
    """Deletes the file of `shard` if it has the stale suffix. Call it once the replacement is written."""
    if shard.path.name.endswith(_STALE_SUFFIX):
        shard.path.unlink(missing_ok=True)


def has_labels(shard: Shard, labels: Labels) -> bool:
    """Returns whether `shard` stores exactly `labels`."""
    expected = dataclasses.replace(shard, **labels.to_shard_fields())
    if (expected.fully_read, list(expected.labels)) != (shard.fully_read, list(shard.labels)):
        return False
    arrays = (
        [header.nodules, header.excluded, header.candidates, *header.labels.values()] for header in (shard, expected)
    )
    return all(np.array_equal(stored, current, equal_nan=True) for stored, current in zip(*arrays, strict=True))
