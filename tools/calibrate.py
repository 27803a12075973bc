"""usage: keras-nodules calibrate --model=NAME --data=DIR --output=DIR

Copies a trained model, with metrics and thresholds computed on your shards. The weights do not change.
"""

from absl import flags
from keras_nodules.tools import train

from keras_nodules import cli
from keras_nodules.zoo import runtime

FLAGS = flags.FlagValues()
flags.DEFINE_string("model", None, f"The model to calibrate: {cli.MODEL_HELP}.", FLAGS, required=True)
flags.DEFINE_multi_string(
    "data", None, "A shard directory written by `prepare`. May be repeated.", FLAGS, required=True
)
flags.DEFINE_string("output", None, "The directory for the calibrated copy.", FLAGS, required=True)
flags.DEFINE_list(
    "subsets",
    None,
    "The subsets to evaluate on. By default, all. The model's training scans are always excluded.",
    FLAGS,
)
flags.DEFINE_string(
    "partner",
    None,
    "The other model of the cascade: a reducer's detector, or a detector's reducer. By default, that of `scan`.",
    FLAGS,
)
cli.define_overwrite_flag(FLAGS)


def main(arguments: list[str]) -> int:
    """Writes the calibrated copy, prints its metrics, and returns the exit status. `arguments` must be empty."""
    cli.reject_arguments(arguments)
    options = train.get_keyword_arguments(FLAGS)
    runtime.start_tensorflow()
    from keras_nodules import training

    print(f"{FLAGS.output}: {training.calibrate(**options).format_metrics()}")
    return cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
