"""Selects the `tf.distribute` strategy of a run."""

import os

import tensorflow as tf

from keras_nodules.errors import UsageError


def build_strategy(name: str | None) -> tf.distribute.Strategy:
    """Creates a distribution strategy by name.

    Args:
        name: `one_device`, `mirrored` or `multi_worker`. None uses all local GPUs, or else the CPU.

    Returns:
        The strategy.

    Raises:
        UsageError: If `name` is unknown, or is `multi_worker` and `TF_CONFIG` is not set.
    """
    gpus = tf.config.list_physical_devices("GPU")
    if name == "multi_worker":
        if "TF_CONFIG" not in os.environ:
            raise UsageError("strategy=multi_worker needs the cluster in the TF_CONFIG environment variable")
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "mirrored" or (name is None and len(gpus) > 1):
        return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("GPU" if gpus else "CPU"))
    if name in ("one_device", None):
        return tf.distribute.OneDeviceStrategy("/gpu:0" if gpus else "/cpu:0")
    raise UsageError(f"strategy must be one_device, mirrored or multi_worker; received {name!r}")


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    """Describes the training devices for the log, so that a fallback to the CPU is noticed.

    Args:
        strategy: The strategy of the run.

    Returns:
        A phrase with the replica count and the device names.
    """
    count = strategy.num_replicas_in_sync
    if not (gpus := tf.config.list_physical_devices("GPU")):
        return f"the CPU{f', as {count} replicas' * (count > 1)}: TensorFlow sees no GPU. The gpu extra installs CUDA"
    device_names = sorted({tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus})
    return f"{count} GPU{'s' * (count > 1)} ({', '.join(device_names)})"


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Identifies the worker that writes the checkpoints and the model.

    Args:
        strategy: The strategy of the run.

    Returns:
        Whether this process is the chief, or the only worker.
    """
    return strategy.cluster_resolver is None or bool(strategy.extended.should_checkpoint)
