"""The workloads of speed.py that run keras_nodules, and plain Keras where that is the peer."""

import functools
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import SimpleITK as sitk
import timing
from numpy.typing import ArrayLike

import keras_nodules
from keras_nodules import cad, ct, data, layers, models, tables, tasks, zoo
from keras_nodules.training import optimizers, trainer
from keras_nodules.zoo import runtime

_CUBE_SIZE = 72  # Large enough to rotate a 48-voxel patch.


def _build_annotations(position_mm: ArrayLike) -> pd.DataFrame:
    """Returns one annotation in scan 0, since `prepare` rejects an empty table."""
    return pd.DataFrame([[0, *np.ravel(position_mm), 5]], columns=["seriesuid", *tables.SPHERE])


def time_analyze(scan: str) -> tuple[float, float]:
    """Returns the seconds of `analyze`, and the process's peak memory in GB."""
    duration = timing.time_call(lambda: keras_nodules.analyze(scan), 5)
    return duration, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def time_cascade(scan: str, stages: dict) -> float:
    return timing.time_call(lambda: keras_nodules.analyze(scan, **stages), 1)


def time_preparation(scan: str, scan_count: int) -> float:
    runtime.start_tensorflow()
    with tempfile.TemporaryDirectory() as directory:
        manifest, annotations = Path(directory, "scans.csv"), Path(directory, "annotations.csv")
        tables.write(pd.DataFrame({"seriesuid": range(scan_count), "path": Path(scan).absolute()}), manifest)
        voxels = ct.read(scan)
        tables.write(_build_annotations(voxels.grid.to_world(np.array(voxels.voxels.shape) / 2)), annotations)
        start = time.perf_counter()
        if failures := data.prepare([manifest], Path(directory, "shards"), annotations=[annotations]):
            raise RuntimeError(failures[0])
        return (time.perf_counter() - start) / scan_count


def write_cubes(scan: str, directory: Path, count: int = 256) -> None:
    """Writes the same random cubes as shards for keras_nodules, and as .npy files for the peers."""
    voxels, random, rows = ct.read(scan).voxels, np.random.default_rng(0), []
    for index in range(count):
        z, y, x = random.integers(np.array(voxels.shape) // 5, np.array(voxels.shape) // 2 - _CUBE_SIZE // 4)
        cube = voxels[z : z + _CUBE_SIZE, y : y + _CUBE_SIZE, x : x + _CUBE_SIZE].copy()
        cube[0] = ct.AIR  # A cube of soft tissue alone would fail the check for Hounsfield units.
        np.save(directory / f"{index}.npy", cube)
        sitk.WriteImage(sitk.GetImageFromArray(cube), directory / f"{index}.mha")
        rows.append((index, *[_CUBE_SIZE / 2] * 3, index % 2))
    tables.write(pd.DataFrame(rows, columns=["seriesuid", *tables.POSITION, "class"]), directory / "candidates.csv")
    tables.write(_build_annotations([5] * 3), directory / "annotations.csv")
    labels: dict = {"annotations": [directory / "annotations.csv"], "candidates": directory / "candidates.csv"}
    if failures := data.prepare(sorted(directory.glob("*.mha")), directory / "shards", **labels):
        raise RuntimeError(failures[0])


def time_patch_loading(cube_directory: Path) -> float:
    return timing.time_batches(data.dataset(cube_directory / "shards", training=True).repeat(), 64)


def time_training_step(cube_directory: Path, name: str) -> float:
    """Returns the seconds per training step, with Adam and the task's loss."""
    import tensorflow as tf

    network, task, optimizer = (
        zoo.build(name),
        tasks.get_task(zoo.card(name).task),
        optimizers.build_optimizer("adam", 0),
    )
    optimizer.build(network.trainable_variables)
    step = trainer.build_train_step(tf.distribute.get_strategy(), network, optimizer, task.build_loss(network))
    batches = data.dataset(cube_directory / "shards", task=task.name, training=True).repeat()
    batches = batches.rebatch(32, drop_remainder=True)  # A short final batch would cause retracing.
    return timing.time_batches((float(step(batch)) for batch in batches), 8)


def time_scoring(scan: str, names: list[str]) -> list[tuple[float, float, float]]:
    """Returns for each model the seconds per batch in `cad` and in Keras, and the maximum probability difference."""
    voxels = ct.read(scan)
    batch = ct.patches(voxels, cad.detect(cad.view(zoo.DEFAULT_DETECTOR), voxels, ct.lungs(voxels))[:32, :3])
    results = []
    for name in names:
        predictors = [functools.partial(run, batch) for run in (cad.view(name), zoo.load(name).predict_on_batch)]
        difference = np.abs(predictors[0]() - predictors[1]()[:, 0]).max()
        results.append((timing.time_call(predictors[0], 9), timing.time_call(predictors[1], 9), difference))
    return results


def time_cmixnet_step(use_keras_convolution: bool) -> float:
    """Returns the seconds per training step at the paper's width, on 8 patches."""
    import keras

    with mock.patch.object(
        models.mixed_link, "GroupedConv3D", keras.layers.Conv3D if use_keras_convolution else layers.GroupedConv3D
    ):
        network = models.cmixnet()
    network.compile("sgd", "binary_crossentropy", jit_compile=False)
    batch = np.random.default_rng(0).normal(-500, 300, (8, 48, 48, 48, 1)).astype(np.float32)
    return timing.time_call(lambda: network.train_on_batch(batch, np.ones((8, 1))))
