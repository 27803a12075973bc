"""usage: keras-nodules scan SCANS --output=DIR

Detects the nodules in DICOM directories, zip archives, image files, directories of those, and manifest CSVs. Prints the
findings, and adds them to the tables and reports in DIR: open DIR/index.html. A rerun skips the finished scans.
Research software, not a medical device.
"""

from absl import flags

from keras_nodules import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "output", None, "The results directory. Existing results of other scans are kept.", FLAGS, required=True
)
flags.DEFINE_string("clinical", None, "A CSV of clinical features, such as age, sex and smoking status.", FLAGS)
flags.DEFINE_string("vitals", None, "A CSV of wearable readings, which are reported as symptoms.", FLAGS)
cli.define_inference_flags(FLAGS)
cli.define_overwrite_flag(FLAGS)
cli.define_scheduler_flag(FLAGS)


def main(arguments: list[str]) -> int:
    """Runs inference on the scans in `arguments`, and returns the exit status."""
    cli.require_scans(arguments)
    from keras_nodules import cohort

    options = cli.get_inference_options(FLAGS)
    searcher = cohort.Searcher(
        FLAGS.output, options, overwrite=FLAGS.overwrite, scheduler=FLAGS.scheduler, on_result=cli.print_result
    )
    outcomes = searcher.add_paths(arguments, FLAGS.clinical, FLAGS.vitals)
    has_failure = any(outcome and outcome.status == "failed" for outcome in outcomes.values())
    return cli.EXIT_INPUT_ERROR if has_failure else cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
