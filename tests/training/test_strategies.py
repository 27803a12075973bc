import json
import os
import subprocess
import sys

import numpy as np
import pytest

from keras_nodules import zoo

pytestmark = pytest.mark.slow

STEP_SCRIPT = """
import json, sys
import numpy as np, tensorflow as tf
if "mirrored" in sys.argv:
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
import keras
from keras_nodules.training import trainer, optimizers, strategies
x, y = np.float32(np.random.default_rng(0).normal(size=(8, 5))), np.float32([[0], [1]] * 4)
results = []
for strategy in map(strategies.build_strategy, sys.argv[1:]):
    with strategy.scope():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8), keras.layers.Dense(1, "sigmoid")])
        optimizer = optimizers.build_optimizer("muon", 0.1)
        optimizer.build(model.trainable_variables)
    optimizer.learning_rate = 0.1
    def build_dataset(context):
        data = tf.data.Dataset.from_tensor_slices((x, y)).batch(context.get_per_replica_batch_size(8))
        return data.shard(context.num_input_pipelines, context.input_pipeline_id)
    batch = next(iter(strategy.distribute_datasets_from_function(build_dataset)))
    loss = trainer.build_train_step(strategy, model, optimizer, keras.losses.binary_crossentropy)(batch)
    for replica in zip(*(strategy.experimental_local_results(weight.value) for weight in model.weights)):
        results.append(np.concatenate([[loss], *map(np.ravel, replica)]).tolist())
print(json.dumps(results))
"""


@pytest.fixture
def run_two_workers(find_free_ports):
    def run(get_arguments):
        """Runs Python with `get_arguments(worker_index)` on each worker, and returns the stdout of each."""
        cluster = {"worker": [f"127.0.0.1:{port}" for port in find_free_ports(2)]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
        workers = [
            subprocess.Popen(
                [sys.executable, *get_arguments(index)], env=os.environ | {"TF_CONFIG": config}, stdout=subprocess.PIPE
            )
            for index, config in enumerate(configs)
        ]
        try:
            outputs = [worker.communicate(timeout=300)[0] for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
        assert [worker.returncode for worker in workers] == [0, 0]
        return outputs

    return run


def test_train_step_keeps_replicas_identical_and_matches_one_device(run_two_workers):
    one_device, *mirrored = json.loads(
        subprocess.check_output([sys.executable, "-c", STEP_SCRIPT, "one_device", "mirrored"])
    )
    workers = [json.loads(stdout)[0] for stdout in run_two_workers(lambda _: ["-c", STEP_SCRIPT, "multi_worker"])]
    for first, second in (mirrored, workers):
        assert first == second
        np.testing.assert_allclose(first, one_device, atol=1e-4)


OVERFLOW_SCRIPT = """
import json, sys
import numpy as np, tensorflow as tf
if "mirrored" in sys.argv:
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
import keras
from keras_nodules import zoo
from keras_nodules.training import trainer, optimizers, strategies
strategy = strategies.build_strategy(sys.argv[1])
with strategy.scope():
    model = zoo.build("nodule_sieve", width=0.125)
    optimizer = optimizers.build_optimizer("sgd", 0, loss_scaling=True)
    optimizer.build(model.trainable_variables)
step = trainer.build_train_step(strategy, model, optimizer, lambda weight, outputs: weight * outputs[:, 0])
def compute_checksums(weights):
    replicas = zip(*(strategy.experimental_local_results(weight.value) for weight in weights))
    return [float(sum(np.abs(part).sum(dtype=float) for part in replica)) for replica in replicas]
history = [compute_checksums(model.trainable_weights)]
for second in (1e38, 1.0):
    def build_batch(context):
        replica = context.replica_id_in_sync_group
        patches = np.random.default_rng(replica).normal(-500 + 300 * replica, 300, (2, 48, 48, 48, 1))
        return tf.constant(patches, tf.float32), tf.constant([second if replica else 1.0] * 2)
    step(strategy.experimental_distribute_values_from_function(build_batch))
    history.append(compute_checksums(model.trainable_weights))
print(json.dumps([*history, compute_checksums(model.non_trainable_weights)]))
"""


def test_train_step_skips_an_overflow_on_all_replicas_and_synchronizes_batch_norm(run_two_workers):
    mirrored = np.array(json.loads(subprocess.check_output([sys.executable, "-c", OVERFLOW_SCRIPT, "mirrored"])))
    workers = np.hstack(list(map(json.loads, run_two_workers(lambda _: ["-c", OVERFLOW_SCRIPT, "multi_worker"]))))
    for before, after_overflow, after_step, statistics in (mirrored, workers):
        assert before.tolist() == after_overflow.tolist()
        assert np.isfinite(after_step).all() and after_step[0] == after_step[1] != before[0]
        assert statistics[0] == statistics[1]


def test_multi_worker_training_writes_only_on_the_chief(shards, tmp_path, run_two_workers):
    flags = ["--model=baseline_cnn", '--model_args={"width": 0.25}', "--batch_size=4", "--detector=none", "--steps=2"]
    flags += [f"--data={shards}", "--strategy=multi_worker", "--validation_subsets="]
    run_two_workers(lambda index: ["-m", "keras_nodules.tools.train", *flags, f"--output={tmp_path / str(index)}"])
    assert zoo.card(tmp_path / "0").recipe["steps"] == 2
    assert not (tmp_path / "1").exists()
