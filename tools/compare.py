"""usage: keras-nodules compare PRIOR CURRENT --output=DIR [--days=N]
       keras-nodules compare MANIFEST --output=DIR

Detects the nodules in two scans of one patient, and classifies each as new, grown, stable, shrunk or gone. With a
manifest that has `patient` and `date` columns, compares each patient's successive scans. Writes DIR/changes.csv and
all outputs of `scan`: open DIR/changes.html. Rerunning the command skips finished scans and comparisons.
Research software, not a medical device.
"""

from absl import flags

from keras_nodules import cli
from keras_nodules.errors import InputError

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "output", None, "The results directory. Existing results of other scans are kept.", FLAGS, required=True
)
flags.DEFINE_integer(
    "days",
    None,
    "The interval from PRIOR to CURRENT, in days. By default, computed from the dates in their headers.",
    flag_values=FLAGS,
)
flags.DEFINE_string("clinical", None, "A CSV of clinical features, such as age and sex, for the Brock risk.", FLAGS)
flags.DEFINE_string("vitals", None, "A CSV of wearable readings, which are reported as symptoms.", FLAGS)
cli.define_inference_flags(FLAGS)
cli.define_overwrite_flag(FLAGS)
cli.define_scheduler_flag(FLAGS)


def main(arguments: list[str]) -> int:
    """Compares the two scans or the manifest in `arguments`, and returns the exit status."""
    from keras_nodules import cohort

    options: dict = {name: FLAGS[name].value for name in ("days", "clinical", "vitals", "overwrite", "scheduler")}
    results = cohort.compare(
        arguments, FLAGS.output, cli.get_inference_options(FLAGS), **options, on_result=cli.print_result
    )
    return cli.EXIT_INPUT_ERROR if any(isinstance(result, InputError) for result in results) else cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
