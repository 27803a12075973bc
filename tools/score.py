"""usage: keras-nodules score SCANS --model=NAME --candidates=CSV --output=CSV

Writes the candidates' rows, in their order, with the model's `probability`. It is blank where the scan failed.
"""

from absl import flags

from keras_nodules import cli, serving

FLAGS = flags.FlagValues()
flags.DEFINE_string("model", None, f"The patch model: {cli.MODEL_HELP}.", FLAGS, required=True)
flags.DEFINE_string(
    "candidates", None, "A CSV with seriesuid,coordX,coordY,coordZ, in LPS millimetres.", FLAGS, required=True
)
flags.DEFINE_string("output", None, "The CSV to write.", FLAGS, required=True)
flags.DEFINE_string("task", None, "The output of a multi-task model to use: candidates or malignancy.", FLAGS)
cli.define_overwrite_flag(FLAGS)
cli.define_scheduler_flag(FLAGS)
serving.define_flags(FLAGS)


def main(arguments: list[str]) -> int:
    """Scores the candidates of the scans in `arguments`, and returns the exit status."""
    cli.require_scans(arguments)
    from keras_nodules import cohort

    options = {name: getattr(FLAGS, name) for name in ("output", "candidates", "task", "overwrite", "scheduler")}
    is_complete = cohort.score(
        arguments,
        model=cli.resolve_model_path(FLAGS.model),
        server=serving.from_flags(FLAGS),
        on_error=cli.print_result,
        **options,
    )
    return cli.EXIT_OK if is_complete else cli.EXIT_INPUT_ERROR


if __name__ == "__main__":
    cli.run_script()
