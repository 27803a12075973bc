"""Cross-validation over the subsets of the shards."""

import dataclasses
import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from keras_nodules import cad, storage, tables, tasks, zoo
from keras_nodules.data import Shards
from keras_nodules.data.tfrecord import Shard
from keras_nodules.errors import InputError, UsageError
from keras_nodules.metrics import evaluation
from keras_nodules.storage import PathLike
from keras_nodules.tasks import validation_nodules
from keras_nodules.training import checkpoints, validation
from keras_nodules.training.config import Options
from keras_nodules.training.model_spec import ModelSpec
from keras_nodules.training.run import train
from keras_nodules.zoo import serialization

_MUTABLE_OPTIONS = ("strategy", "xla", "credit", "labels")  # May change when a run resumes.
# Passed to every run of a fold. The other options apply to the tested model, not to its auxiliary models.
_SHARED_OPTIONS = ("steps", "batch_size", "patience", "seed", "mixed_precision", *_MUTABLE_OPTIONS)
_WRITER = "crossvalidate"
_FILENAMES = ["predictions.csv", "annotations.csv", "excluded.csv", "seriesuids.csv", "folds.csv", "tested.json"]
_PREDICTIONS_VERSION = 2  # Increase it when the same weights and shards give other predictions.
_METRIC_NAMES = ["cpm", "average_precision", "auc", "sensitivity", "specificity", "accuracy"]

_logger = logging.getLogger(__name__)


def cross_validate(
    model: str,
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    options: Options | None = None,
    *,
    folds: Collection[int] | None = None,
    cascade: str | None = None,
    **changes: Any,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Tests each subset with a model that is trained from scratch on the others, as are its detector and members.

    Repeating a call resumes it, and calls with the same `output` reuse the runs that they have in common.

    Args:
        model: An architecture name, or `module:builder`.
        data: One or more shard directories.
        output: The local directory for the runs and the results.
        options: The training options. None selects the defaults.
        folds: The subsets to test. None tests all.
        cascade: A detector architecture. A reducer is then tested on its candidates instead of the listed ones.
        **changes: Fields of `Options`, except the subsets, the members and the clinical features. `recipe` must be a
            name, and `task` may be a model's secondary task.

    Returns:
        A table of the metrics of each fold, their mean and the pooled metrics; and the content of the pooled
        predictions' `metrics.json`.

    Raises:
        UsageError: If the options are invalid, would leak test data, or differ from those of a run in `output`.
        InputError: If the shards cannot be read, or have no candidates to test a reducer on, or no whole scan to
            test a detector on.

    Example:
        >>> table, metrics = training.cross_validate("mp_acnn2", "shards", "results", folds=[0, 1], steps=100)
    """
    options, output = (options or Options()).replace(**changes), storage.require_local_path(output)
    architecture, shards = zoo.get_architecture(model, options.task), Shards.open(data)
    supported_tasks = tasks.get_task(architecture.task).supported_tasks
    task = tasks.get_task(options.task or supported_tasks[0])
    name = architecture.name + f"-{task.name}" * (task.name != supported_tasks[0])
    if task.name not in supported_tasks or task.name not in evaluation.TASKS:
        raise UsageError(
            f"task must be one of {', '.join(evaluation.TASKS)}, and supported by model={model}; received {task.name}"
        )
    if cascade:
        if task.paired_role != "detector":
            raise UsageError(f"cascade requires a model for the candidates task; received {model}, for {task.name}")
        name, task = f"{_get_detector_architecture(cascade).name}+{name}", tasks.Detection()
        options = options.replace(detector=options.detector or cascade)
    test_subsets = sorted(set(folds or shards.subsets))
    if len(shards.subsets) < 2:
        raise UsageError(f"data={shards.name} must have at least two subsets; received {shards.subsets}")
    if not set(test_subsets) <= set(shards.subsets):
        raise UsageError(f"folds must be among the subsets {shards.subsets} of {shards.name}; received {test_subsets}")
    test_shards = shards.select(test_subsets)
    _validate_options(architecture, task, options, shards, test_shards)
    suffix = "" if test_subsets == shards.subsets else f"-folds-{'-'.join(map(str, test_subsets))}"
    pooled_directory = output / f"{name}{suffix}"
    # Detect a conflicting file before training, which can take days.
    storage.OutputManifest(pooled_directory, _WRITER, _is_legacy_file).validate(_FILENAMES)

    predictions, rows = [], []
    for subset in test_subsets:
        _logger.info("fold %d", subset)
        fold = _Fold.from_subset(data, shards, subset, output, with_validation=bool(options.patience))
        run_directories = [fold.train_model(model, options)]
        run_directories += [fold.train_auxiliary_model(cascade, options)] if cascade else []
        test_directory = fold.directory / f"test-{name}"
        with storage.acquire_output(test_directory, _WRITER, _FILENAMES, is_legacy_file=_is_legacy_file):
            predictions.append(fold.predict_test_scans(run_directories, task, test_directory))
            try:
                metrics = _evaluate_predictions(predictions[-1], fold.test_shards, task.name, test_directory)
            except InputError as error:  # For example, a single class. The fold still counts in the pooled metrics.
                _logger.warning("no metrics for fold %d: %s", subset, error)
                metrics = {}
            rows.append(_build_row(str(subset), fold.test_shards, metrics))
    with storage.acquire_output(pooled_directory, _WRITER, _FILENAMES, is_legacy_file=_is_legacy_file):
        pooled_metrics = _evaluate_predictions(
            pd.concat(predictions), test_shards, task.name, pooled_directory, with_images=True
        )
        mean_row = {"fold": "mean"} | pd.DataFrame(rows).filter(_METRIC_NAMES).mean().to_dict()
        table = pd.DataFrame([*rows, mean_row, _build_row("pooled", test_shards, pooled_metrics)])
        table = table.astype(dict.fromkeys(["scans", "crops", "nodules"], "Int64"))
        table = table if table["crops"].any() else table.drop(columns="crops")
        tables.write(table, pooled_directory / "folds.csv")
    return table, pooled_metrics


def _is_legacy_file(path: Path) -> bool:
    """Returns whether `path` is in a results directory of release 0.2.0, which wrote no output manifest."""
    return storage.has_header(path.with_name("folds.csv"), b"fold,scans") or path.with_name("tested.json").exists()


def _get_detector_architecture(name: str) -> zoo.Architecture:
    architecture = zoo.get_architecture(name)
    if not isinstance(tasks.get_task(architecture.task), tasks.Detection):
        raise UsageError(f"the detector must be an architecture for detection; received '{name}'")
    return architecture


def _validate_options(
    architecture: zoo.Architecture, task: tasks.Task, options: Options, shards: Shards, test_shards: Shards
) -> None:
    """Rejects options that would leak test data, or fail only after training has started."""
    if options.strategy == "multi_worker":
        raise UsageError(
            "strategy must be one_device or mirrored; received multi_worker. Pass different folds to each machine"
        )
    init, detector = options.init, options.detector
    if init and architecture.members:
        raise UsageError(f"init cannot be used with model={architecture.name}, which combines several networks")
    if init and zoo.card(init).architecture != architecture.name:
        raise UsageError(f"init must have the architecture {architecture.name}; received '{init}'")
    if detector in zoo.get_architectures() and _get_detector_architecture(str(detector)) == architecture:
        raise UsageError(f"detector must not be the model itself; received '{detector}'")
    test_patients = {shard.patient for shard in test_shards}
    test_patient_shards = [shard for shard in shards if shard.patient in test_patients]
    pretrained_detector = None if detector in ("none", *zoo.get_architectures()) else detector
    pretrained_models = filter(None, [init, options.teacher, pretrained_detector])
    hashes_by_model = {str(model): frozenset(zoo.card(model).seen) for model in pretrained_models}
    spec = ModelSpec(architecture)
    model_args = {**spec.get_recipe(options).model_args, **(options.model_args or {})}
    hashes_by_model[f"a part of {architecture.name}"] = spec.get_training_series_hashes(model_args)
    for name, hashes in hashes_by_model.items():
        if leaked_ids := [shard.id for shard in test_patient_shards if zoo.hash_series_uid(shard.series) in hashes]:
            raise UsageError(
                f"{name} trained on {len(leaked_ids)} scans of the test folds' patients, such as {leaked_ids[0]}"
            )
    if isinstance(task, tasks.Candidates) and not len(test_shards.get_candidate_points(0)):
        raise InputError(shards.name, "no candidates to test on; prepare with --candidates, or pass --cascade")
    if isinstance(task, tasks.Detection) and not any(map(_is_whole_scan, test_shards)):
        raise InputError(
            shards.name, "a CPM needs a fully read test scan with a lung mask, and all are crops or partly read"
        )


def _is_whole_scan(shard: Shard) -> bool:
    """Returns whether the false positives of `shard` count towards the false positives per scan."""
    return shard.lungs is not None and shard.fully_read


def _add_nodule_candidates(shard: Shard) -> Shard:
    """Makes a candidate of each nodule of a crop that has none, because candidate lists cover only whole scans."""
    if shard.lungs is not None:
        return shard
    hit_rows = tables.match_hits(shard.candidates[:, :3], shard.nodules)
    candidates = np.insert(np.delete(shard.nodules[:, :3], hit_rows[hit_rows >= 0], axis=0), 3, 1, axis=1)
    return dataclasses.replace(shard, candidates=np.concatenate([shard.candidates, candidates]))


@dataclasses.dataclass(frozen=True)
class _Fold:
    """Trains and tests the models of one fold.

    Attributes:
        data: The shard directories.
        directory: Contains one run directory per architecture.
        test_shards: The shards that no run of this fold trains or validates on.
        split_options: The `subsets` and `validation_subsets` options of `train`.
        training_data_hash: The hash of the shards that the runs may use.
    """

    data: PathLike | Sequence[PathLike]
    directory: Path
    test_shards: Shards
    split_options: dict[str, list[int]]
    training_data_hash: str

    @classmethod
    def from_subset(
        cls, data: PathLike | Sequence[PathLike], shards: Shards, subset: int, output: Path, *, with_validation: bool
    ) -> _Fold:
        """Returns the fold that tests `subset`. With validation, it validates on the next eligible subset."""
        other_subsets = sorted(set(shards.subsets) - {subset}, key=lambda other: (other < subset, other))
        usable_shards = shards.select(other_subsets, training=True)
        # Early stopping selects weights, so the validation subset must not contain a scan of a test patient.
        eligible_subsets = [
            other for other in other_subsets if all(shard in usable_shards.scans for shard in shards.select([other]))
        ]
        validation_subsets = eligible_subsets[:1] if with_validation else []
        training_subsets = sorted(set(other_subsets) - set(validation_subsets))
        split_options = {"subsets": training_subsets, "validation_subsets": validation_subsets}
        return cls(data, output / f"fold{subset}", shards.select([subset]), split_options, usable_shards.digest)

    def train_model(self, model: str, options: Options) -> Path:
        """Trains `model` and the models that it depends on, unless they are finished. Returns its run directory."""
        spec = ModelSpec(zoo.get_architecture(model, options.task))
        run_directory, members = self.directory / spec.architecture.name, spec.architecture.members
        recipe = spec.get_recipe(options.replace(init=None))
        if recipe.trees:  # `train` trains the first member itself.
            options = options.replace(members=[self.train_auxiliary_model(name, options) for name in members[1:]])
        elif members:
            member_directories = [self.train_model(name, options) for name in members]
            options = _select_shared_options(model, options).replace(members=member_directories)
        detector = options.detector or next(iter(recipe.proposal_detectors), None)
        if detector in zoo.get_architectures():  # The shipped weights were trained on most of LUNA16.
            options = options.replace(detector=str(self.train_auxiliary_model(str(detector), options)))
        options = options.replace(**self.split_options)
        settings = _build_run_settings(options) | {"data": self.training_data_hash}
        if not spec.architecture.is_builtin:  # A custom builder may have been edited since the fold finished.
            model_args = {**recipe.model_args, **(options.model_args or {})}
            settings["layers"] = serialization.compute_architecture_hash(spec.architecture.build(**model_args))
        _record_run_settings(run_directory, settings)
        if not (run_directory / zoo.CARD_FILENAME).exists():  # The card is the commit marker of a run.
            _logger.info("training %s", run_directory)
            train(model, self.data, run_directory, options)
        return run_directory

    def train_auxiliary_model(self, model: str, options: Options) -> Path:
        """Trains a detector or a measurement model with only the shared options. Returns its run directory."""
        return self.train_model(model, _select_shared_options(model, options))

    def predict_test_scans(self, run_directories: Sequence[Path], task: tasks.Task, directory: Path) -> pd.DataFrame:
        """Returns the predictions of a model, or of a reducer and its detector, cached by weights and test data."""
        predictions_path, cache_key_path = directory / "predictions.csv", directory / "tested.json"
        cache_key: dict = {"models": list(map(_get_weights_hash, run_directories)), "data": self.test_shards.digest}
        cache_key["version"] = _PREDICTIONS_VERSION
        if not predictions_path.exists() or _read_json_if_exists(cache_key_path) != cache_key:
            cache_key_path.unlink(missing_ok=True)
            predictor = validation.build_evaluation_predictor(*map(cad.view, reversed(run_directories)))
            shards = tqdm(list(map(_add_nodule_candidates, self.test_shards)), "test", leave=False, disable=None)
            scan_ids = [shard.id for shard in self.test_shards]
            outputs_by_scan = dict(zip(scan_ids, task.predict_scans(predictor, shards), strict=True))
            columns = [*tables.POSITION, *list(next(iter(outputs_by_scan.values())))[1:]]
            rows = {scan_id: np.column_stack(list(outputs.values())) for scan_id, outputs in outputs_by_scan.items()}
            tables.write(_build_table(rows, columns), predictions_path)
            storage.write_json(cache_key_path, cache_key)
        return tables.read_predictions(predictions_path)


def _select_shared_options(model: str, options: Options) -> Options:
    has_recipe = options.recipe in zoo.get_architecture(model).recipes
    return Options(**options.get_non_default_values((*_SHARED_OPTIONS, "recipe") if has_recipe else _SHARED_OPTIONS))


def _build_run_settings(options: Options) -> dict[str, Any]:
    """Returns the non-default options that determine a run, with each model path replaced by its weights hash."""
    ignored_names = (*_MUTABLE_OPTIONS, "task")
    settings = {name: value for name, value in options.get_non_default_values().items() if name not in ignored_names}
    model_options = [name for name in ("init", "teacher", "detector") if settings.get(name, "none") != "none"]
    hashes = {name: _get_weights_hash(settings[name]) for name in model_options}
    return settings | hashes | {"members": list(map(_get_weights_hash, options.members or ()))}


def _record_run_settings(run_directory: Path, settings: dict[str, Any]) -> None:
    """Writes the settings of a new run, or raises `UsageError` if an existing run has others.

    This is stricter than `train`, which allows `steps`, `patience` and the detector's weights to change.
    """
    path, settings = run_directory.with_suffix(".json"), json.loads(json.dumps(settings))
    stored, keys = _read_json_if_exists(path), (*Options.__dataclass_fields__, "data", "layers")
    if not any((run_directory / name).exists() for name in (checkpoints.DIRECTORY_NAME, zoo.CARD_FILENAME)):
        storage.write_json(path, settings)
    elif changed_keys := [key for key in keys if stored.get(key) != settings.get(key)]:
        raise checkpoints.build_mismatch_error(run_directory, changed_keys)


def _read_json_if_exists(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _get_weights_hash(model: PathLike) -> str:
    return zoo.card(model).weights_hash


def _evaluate_predictions(
    predictions: pd.DataFrame, test_shards: Shards, task_name: str, output_directory: Path, *, with_images: bool = False
) -> dict[str, Any]:
    """Returns the metrics, and writes them with the predictions and ground truth, so `evaluate` can reproduce them."""
    nodules, excluded = [], {}
    for shard, rows in validation_nodules.select_unique_nodules(test_shards).items():
        nodules.append(_build_table({shard.id: shard.nodules}, tables.SPHERE).assign(**shard.labels).iloc[rows])
        # A nodule that counts in its crop is neither a hit nor a false positive in its whole scan.
        excluded[shard.id] = np.concatenate([shard.excluded, np.delete(shard.nodules, rows, axis=0)])
    shards_by_id = {shard.id: shard for shard in test_shards}
    is_whole_scan = [int(_is_whole_scan(shard)) for shard in test_shards]
    inputs = {
        "predictions": predictions,
        "annotations": pd.concat(nodules),
        "excluded": _build_table(excluded, tables.SPHERE),
        "seriesuids": pd.DataFrame({"seriesuid": list(shards_by_id), "status": "ok", "whole_scan": is_whole_scan}),
    }
    paths: dict[str, Any] = {name: output_directory / f"{name}.csv" for name in inputs}
    for name, table in inputs.items():
        tables.write(table, paths[name])
    scans = (lambda scan_id: shards_by_id[scan_id].read_scan()) if with_images else ()
    return evaluation.evaluate_predictions(
        output=output_directory, scans=scans, task=task_name, overwrite=True, **paths
    )


def _build_row(fold_name: str, test_shards: Shards, metrics: dict[str, Any]) -> dict[str, Any]:
    """Returns one row of folds.csv."""
    flat_metrics = metrics | metrics.get("classification", {})
    scan_count = sum(map(_is_whole_scan, test_shards))
    nodule_count = sum(map(len, validation_nodules.select_unique_nodules(test_shards).values()))
    counts = {"fold": fold_name, "scans": scan_count, "crops": len(test_shards) - scan_count, "nodules": nodule_count}
    return counts | {name: flat_metrics[name] for name in _METRIC_NAMES if name in flat_metrics}


def _build_table(rows_by_scan: dict[str, np.ndarray], columns: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(np.concatenate(list(rows_by_scan.values())), columns=columns)
    table.insert(0, "seriesuid", np.repeat(list(rows_by_scan), [len(rows) for rows in rows_by_scan.values()]))
    return table
