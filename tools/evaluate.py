"""Evaluates predictions against annotations by LUNA16's rules. Writes the metrics, plots and an error analysis.

usage: keras-nodules evaluate --predictions=CSV [--predictions=CSV ...] --annotations=CSV --output=DIR
           [--task=detection|candidates|malignancy --excluded=CSV --seriesuids=CSV --threshold=0.5 --scans=SCANS]
       keras-nodules evaluate --predictions=CROSSVALIDATION_DIR --predictions=CROSSVALIDATION_DIR --output=DIR
       keras-nodules evaluate --task=agreement --feedback=CSV_OR_DIR --output=DIR
"""

import math
import sys

from absl import flags

from keras_nodules import cli
from keras_nodules.errors import UsageError

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "predictions",
    [],
    "A CSV with seriesuid,coordX,coordY,coordZ,probability, or an output directory of `scan` or `crossvalidate`. "
    "Repeat it to compare others with the first.",
    FLAGS,
)
flags.DEFINE_string(
    "annotations", None, "A CSV of the ground-truth nodules, with seriesuid,coordX,coordY,coordZ,diameter_mm.", FLAGS
)
flags.DEFINE_string("output", None, "The directory for metrics.json, the plots and the tables.", FLAGS, required=True)
flags.DEFINE_enum(
    "task",
    None,
    ["detection", "candidates", "malignancy", "agreement"],
    "detection, the default, computes the FROC and CPM. candidates adds the ROC, AUC and the metrics at "
    "--threshold; with a class column in the predictions it needs no annotations. malignancy computes those for the "
    "rated nodules. agreement computes the kappa between readers.",
    FLAGS,
)
flags.DEFINE_multi_string(
    "feedback", [], "For --task=agreement: a CSV of reader decisions, or a directory of them. May be repeated.", FLAGS
)
flags.DEFINE_string("excluded", None, "A CSV of findings that count as neither true nor false positives.", FLAGS)
flags.DEFINE_string(
    "seriesuids",
    None,
    "The scans to evaluate: a list of ids, a manifest, or the scans.csv of `scan`. By default, every scan with a "
    "prediction or an annotation.",
    FLAGS,
)
flags.DEFINE_multi_string(
    "scans", [], "A directory of scans, or a manifest, for the images in errors.html. May be repeated.", FLAGS
)
flags.DEFINE_float("threshold", 0.5, "The minimum score of a positive prediction.", flag_values=FLAGS)
flags.register_validator("threshold", math.isfinite, "must be a finite number", FLAGS)
flags.DEFINE_integer(
    "resamples", 1000, "The number of bootstrap resamples for the confidence intervals.", 1, 100_000, FLAGS
)
flags.DEFINE_integer("seed", 0, "The random seed of the bootstrap.", lower_bound=0, flag_values=FLAGS)
cli.define_overwrite_flag(FLAGS)


def main(arguments: list[str]) -> int:
    """Computes and prints the metrics, and returns the exit status. `arguments` must be empty."""
    if arguments:
        raise UsageError(f"evaluate takes its files as flags, such as --predictions=CSV; received {arguments[0]!r}")
    from keras_nodules.metrics import evaluation, formatting

    options = FLAGS.flag_values_dict()
    feedback = options.pop("feedback")
    if FLAGS.task == "agreement":
        if not feedback or any(
            options[name] for name in ("predictions", "annotations", "excluded", "seriesuids", "scans")
        ):
            raise UsageError("--task=agreement needs --feedback, and takes no other table")
        from keras_nodules.metrics import agreement

        result = agreement.evaluate_agreement(feedback, FLAGS.output, overwrite=FLAGS.overwrite)
    elif feedback or not FLAGS.predictions:
        raise UsageError(f"--task={FLAGS.task or 'detection'} needs --predictions; --feedback is for --task=agreement")
    else:
        result = evaluation.evaluate_predictions(**options)
    print(formatting.format_result(result), flush=True)
    for warning in result["warnings"]:
        print("warning:", warning, file=sys.stderr)
    return cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
