"""Scores listed candidates with one model."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from keras_nodules import cad, ct, jobs, storage, tables, zoo
from keras_nodules.cad import classification
from keras_nodules.errors import InputError, UsageError
from keras_nodules.jobs import Job
from keras_nodules.storage import PathLike
from keras_nodules.tables import scan_inputs
from keras_nodules.tables.scan_inputs import ScanInput
from keras_nodules.zoo import runtime

if TYPE_CHECKING:
    from keras_nodules.serving import Server

TASKS = ["candidates", "malignancy"]

_log = logging.getLogger(__name__)


def score(
    paths: Sequence[PathLike],
    output: PathLike,
    *,
    model: PathLike,
    candidates: PathLike,
    task: str | None = None,
    overwrite: bool = False,
    server: Server | None = None,
    scheduler: str | None = None,
    on_error: Callable[[InputError], object] = lambda _: None,
) -> bool:
    """Writes a table of candidates with one model's `probability` added.

    Args:
        paths: DICOM directories, image files, directories that contain those, and manifests.
        output: The CSV file to write.
        model: A zoo name, a training run's directory or a `.keras` file.
        candidates: A CSV file with `seriesuid` and positions.
        task: One of `TASKS`, for a model that supports both.
        overwrite: Whether to replace a table that has another model's scores, or scores of other scans.
        server: Runs the network instead of this process.
        scheduler: The address of a Dask scheduler whose workers process the scans.
        on_error: Receives each scan's error as it occurs.

    Returns:
        Whether every scan was scored.

    Raises:
        UsageError: `model` does not classify patches, or `output` must not be replaced.
        InputError: `candidates` is invalid, or a scan whose scores `output` has now fails.
    """
    card = zoo.card(model, task=task)
    task = task or card.tasks[0]
    if task not in TASKS:
        allowed = ", ".join(name for name in zoo.names() if zoo.card(name).tasks[0] in TASKS)
        raise UsageError(f"the model must give a patch a probability, as {allowed} do; received '{model}'")
    storage.require_local_path(output)
    table = tables.read_candidates(candidates)
    scans, skipped = scan_inputs.discover_scans(paths, absolute=bool(scheduler))
    rows = dict(list(table[["seriesuid", *tables.POSITION]].groupby("seriesuid")))
    failures = [item.error for item in skipped if item.failed or item.id in rows]
    for error in failures:
        on_error(error)
    if not scans:
        return False
    tables.require_known_scans(table, [item.id for item in scans] + [item.id for item in skipped], candidates)

    job = _ScoringJob(model, task, rows, str(candidates), server)
    settings = {"model": f"{card.architecture} ({card.weights_hash[:12]})", "task": task}
    with storage.acquire_output_file(
        output, "score", is_legacy_file=_has_legacy_cache, settings=settings, overwrite=overwrite
    ) as path:
        scored_ids = _list_scored_scans(path)
        if not overwrite and (other_ids := scored_ids - set(rows)):
            raise UsageError(
                f"{path}: it has scores of {len(other_ids)} other scans; use another output, or --overwrite"
            )
        table["probability"], seen = math.nan, {}
        cache_directory, listed_scans = (
            path.parent / storage.METADATA_DIRECTORY / f"score-{path.name}.done",
            [item for item in scans if item.id in rows],
        )
        for result in itertools.chain(
            *jobs.run_resumable_job(job, listed_scans, cache_directory, name="score", scheduler=scheduler)
        ):
            if result.error:
                failures.append(result.error)
                on_error(result.error)
            else:
                table.loc[rows[result.item.id].index, "probability"] = result.value["scores"]
                seen[result.item.id] = result.value["seen"]
        scored = set(table.dropna(subset="probability")["seriesuid"])
        if (scored_ids & set(rows)) - scored and not (overwrite and scored):
            raise InputError(path, "left as it was, since it has the scores of a scan that has now failed")
        if seen_count := sum(map(bool, seen.values())):
            _log.warning("the model trained on %d of these scans: see `seen`", seen_count)
        if seen_count or "seen" in table:
            table["seen"] = table["seriesuid"].map(seen).astype("Int64")
        tables.write(table, path)
    return not failures


@dataclasses.dataclass(frozen=True)
class _ScoringJob(Job):
    """Returns the `scores` of a scan's rows in the table at `path`, and whether the model has `seen` the scan."""

    model: PathLike
    task: str
    rows: Mapping[str, pd.DataFrame]
    path: str
    server: Server | None

    @functools.cached_property
    def _card(self) -> zoo.Card:
        return zoo.card(self.model)

    @functools.cached_property
    def _model(self) -> cad.PatchModel:
        runtime.start_tensorflow()
        return (self.server or cad).view(self.model)

    def restrict_to_scan(self, item: ScanInput) -> Self:
        return dataclasses.replace(self, rows={item.id: self.rows[item.id]})

    def get_settings(self, item: ScanInput) -> list:
        positions = storage.hash_bytes(self.rows[item.id][tables.POSITION].to_numpy(float).tobytes())
        return [self._card.weights_hash, self.task, positions, item.source_seriesuid]

    def set_up(self) -> None:
        _ = self._model

    def __call__(self, item: ScanInput, scan: ct.Scan) -> dict[str, Any]:
        rows, model = self.rows[item.id], self._model
        tables.require_inside_scan(rows, scan.contains(rows[tables.POSITION]), self.path)
        is_malignancy = self.task == "malignancy"
        classifier = (
            (lambda patches: classification.get_malignancy(model.predict(patches))[:, 0]) if is_malignancy else model
        )
        seen = zoo.has_any_seen([self._card], item.collect_ids(scan))
        return {"scores": cad.score(classifier, scan, rows[tables.POSITION]).tolist(), "seen": seen}


def _list_scored_scans(path: Path) -> set[str]:
    if not path.exists() or not path.stat().st_size:
        return set()
    table = tables.read_candidates(path)
    return set(table.loc[table["probability"].notna() & (table["probability"] != ""), "seriesuid"])


def _has_legacy_cache(path: Path) -> bool:
    """Release 0.2.0 kept its cache directory beside the table."""
    return path.with_name(f".{path.name}.done").is_dir()
