"""`prepare`: converts scans and their label tables to shards."""

import collections
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_nodules import ct, jobs, storage
from keras_nodules.data import existing_shards, folds
from keras_nodules.data.labels import Labels, read_labels
from keras_nodules.data.shard_writer import ShardWriter
from keras_nodules.errors import InputError, UsageError
from keras_nodules.jobs import result_entries, source_index
from keras_nodules.metrics import consensus
from keras_nodules.storage import PathLike
from keras_nodules.tables.scan_inputs import ScanInput, discover_scans

_MAX_WORKERS = 8  # Each holds two scans, about 1 GB.

_log = logging.getLogger(__name__)


def prepare(
    scans: Sequence[PathLike],
    output: PathLike,
    *,
    annotations: Sequence[PathLike] = (),
    feedback: Sequence[PathLike] = (),
    candidates: PathLike | None = None,
    excluded: Sequence[PathLike] = (),
    skip_unknown: bool = False,
    lung_mask: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    scheduler: str | None = None,
) -> list[str]:
    """Writes a shard for each scan. Shards of other scans in `output`, and up-to-date shards, are kept.

    Args:
        scans: DICOM directories, image files, directories of those, and manifests. A results directory in `feedback`
            supplies its own scans if it is also listed here, or if `scans` is empty.
        output: The directory of the shards, as a path or URL.
        annotations: Tables of nodules.
        feedback: Feedback files, directories of them, or results directories. If any is given, only scans with
            feedback or annotations are written.
        candidates: A table of positions, labelled by its `class` column or else by the hit criterion.
        excluded: Tables of findings that must never be negatives.
        skip_unknown: Skip candidates and feedback of scans that are not in `scans`, instead of rejecting the table.
        lung_mask: Whether to crop scans to their lungs. Scans of at most 112 mm a side are never cropped.
        seed: The seed of the fold assignment, for scans without a subset.
        overwrite: Proceed although `output` was prepared with a different `seed` or `lung_mask`.
        scheduler: The address of a Dask scheduler whose workers write the shards.

    Returns:
        An error message for each scan that failed. The other scans are written.

    Raises:
        UsageError: There are no scans or no labels, or `seed` or `lung_mask` differ without `overwrite`.
        InputError: A table is invalid, or `output` has too little free space.

    Example:
        >>> errors = data.prepare(["LUNA16/subset0"], "shards", annotations=["annotations.csv"])
    """
    items, skipped_inputs = _discover_inputs(scans, feedback, absolute=bool(scheduler))
    items = [item.resolve_source() for item in items]
    errors = [(skipped.id, skipped.error) for skipped in skipped_inputs if skipped.failed]
    labels_by_scan, annotated_ids = read_labels(
        {item.id for item in items} | {scan_id for scan_id, _ in errors if scan_id},
        annotations=annotations,
        feedback=feedback,
        candidates=candidates,
        excluded=excluded,
        skip_unknown=skip_unknown,
    )
    for skipped in skipped_inputs:
        if not skipped.failed:
            _log.info("skipped %s", skipped)
    items, mismatched_items = _select_labelled_scans(items, labels_by_scan, annotated_ids)
    for item in mismatched_items:
        cause = f"the annotations use its series UID {item.series_uid} as seriesuid; expected its scan id {item.id}"
        errors.append((item.id, InputError(item.path, cause)))

    directory, settings = storage.resolve_path(output).absolute(), {"seed": seed, "lung_mask": lung_mask}
    is_empty = not any(directory.glob("*.tfrecord"))
    with storage.acquire_output(directory, "prepare", [], settings=settings, overwrite=overwrite or is_empty):
        previous_shards = existing_shards.read_existing_shards(directory)
        has_new_seed = storage.OutputManifest(directory, "prepare").settings.get("seed", seed) != seed
        reassigned_ids = set(labels_by_scan) if has_new_seed else set()
        assigned_shards = {
            scan_id: shard for scan_id, shard in previous_shards.items() if scan_id not in reassigned_ids
        }
        writer = ShardWriter(directory, labels_by_scan, folds.assign_subsets(items, assigned_shards, seed), lung_mask)
        writer.require_disk_space(items)
        cached_results, new_results = jobs.run_resumable_job(
            writer,
            items,
            directory / storage.METADATA_DIRECTORY / "prepare.done",
            name="prepare",
            worker_count=min(os.process_cpu_count() or 1, _MAX_WORKERS),
            scheduler=scheduler,
        )
        results = [*cached_results, *new_results]
        for result in results:
            if result.error:
                errors.append((result.item.id, result.error))
            elif shard := previous_shards.pop(result.item.id, None):
                existing_shards.remove_if_stale(shard)
        _log.info("%d of %d scans written to %s", sum(not result.error for result in results), len(items), output)

        def handle_failure(scan_id: str, error: InputError) -> str:
            if not (shard := previous_shards.pop(scan_id, None)):
                return str(error)
            if any(item.id == scan_id for item in mismatched_items):
                is_stale = not len(shard.nodules)
            else:
                is_stale = scan_id in labels_by_scan and not existing_shards.has_labels(shard, labels_by_scan[scan_id])
            return f"{error}; {existing_shards.handle_failed_scan(shard, is_stale=is_stale)}"

        return list(itertools.starmap(handle_failure, errors))


def _discover_inputs(
    scans: Sequence[PathLike], feedback: Sequence[PathLike], *, absolute: bool
) -> tuple[list[ScanInput], list[ct.Skipped]]:
    """Returns the scans under `scans` and the reviewed scans of results directories, and the skipped inputs."""
    scan_paths = {Path(path).resolve(): path for path in scans}
    scans_by_directory = {
        directory: processed_scans
        for directory in (Path(path).resolve() for path in feedback)
        if (not scans or directory in scan_paths)
        and (processed_scans := result_entries.list_processed_scans(directory))
    }
    if not scans and not scans_by_directory:
        raise UsageError("no scans were given; pass at least one, or a results directory as --feedback")
    items, skipped_inputs = discover_scans(
        [path for resolved_path, path in scan_paths.items() if resolved_path not in scans_by_directory],
        absolute=absolute,
    )
    if not scans_by_directory:
        return items, skipped_inputs
    missing_ids = set(consensus.load_feedback(feedback)["seriesuid"]) - {item.id for item in items}
    for directory, processed_scans in scans_by_directory.items():
        for scan in (scan for scan in processed_scans if scan.id in missing_ids):
            missing_ids.remove(scan.id)
            try:
                source = source_index.find_source(directory, scan.id, scan.origin)
            except InputError as error:
                skipped_inputs.append(ct.Skipped(str(directory), scan.id, error.cause, failed=True))
            else:
                items.append(ScanInput(scan.id, source, scan.identifiers.get("patient", source.identifiers.patient_id)))
    return items, skipped_inputs


def _select_labelled_scans(
    items: Sequence[ScanInput], labels_by_scan: Mapping[str, Labels], annotated_ids: set[str]
) -> tuple[list[ScanInput], list[ScanInput]]:
    """Returns the scans to write, and those that lack nodules only because the annotations use their series UID."""
    unmatched_ids = annotated_ids - {item.id for item in items}
    annotated_split_series = {item.series_uid for item in items if item.id in annotated_ids and item.is_partial_series}
    selected_items, mismatched_items, skipped_ids_by_reason = [], [], collections.defaultdict(list)
    for item in items:
        if item.id not in labels_by_scan:
            skipped_ids_by_reason["have no feedback and no annotations"].append(item.id)
        elif len(labels_by_scan[item.id].nodules) or not labels_by_scan[item.id].fully_read:
            selected_items.append(item)
        elif item.series_uid in unmatched_ids:
            mismatched_items.append(item)
        elif item.is_partial_series and item.series_uid in annotated_split_series:
            skipped_ids_by_reason["have no annotations, though another part of their series has"].append(item.id)
        else:
            selected_items.append(item)
    for reason, scan_ids in skipped_ids_by_reason.items():
        _log.warning("%d scans, such as %s, %s: skipped", len(scan_ids), scan_ids[0], reason)
    return selected_items, mismatched_items
