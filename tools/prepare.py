"""usage: keras-nodules prepare SCANS --annotations=CSV [--candidates=CSV --excluded=CSV] --output=DIR
       keras-nodules prepare SCANS --feedback=CSV_OR_DIR --output=DIR
       keras-nodules prepare --feedback=RESULTS_DIR --output=DIR

Writes a TFRecord shard for each scan, for `train` and `data.dataset`.
"""

from absl import flags

from keras_nodules import cli
from keras_nodules.zoo import runtime

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string("annotations", [], "A CSV of the ground-truth nodules. May be repeated.", FLAGS)
flags.DEFINE_multi_string("feedback", [], "A CSV of reader decisions, or a directory of them. May be repeated.", FLAGS)
flags.DEFINE_string(
    "candidates",
    None,
    "A CSV of candidate positions, labelled by its class column or else by LUNA16's hit criterion.",
    FLAGS,
)
flags.DEFINE_multi_string("excluded", [], "A CSV of findings that are never used as negatives. May be repeated.", FLAGS)
flags.DEFINE_string(
    "output", None, "The shard directory. Existing shards of other scans are kept.", FLAGS, required=True
)
flags.DEFINE_bool("skip_unknown", False, "Skip candidates and feedback of scans that are not among SCANS.", FLAGS)
flags.DEFINE_bool(
    "lung_mask", True, "Store only the bounding box of the lungs. Use --nolung_mask for large crops.", FLAGS
)
cli.define_overwrite_flag(FLAGS)
cli.define_scheduler_flag(FLAGS)
flags.DEFINE_integer(
    "seed", 0, "The seed that assigns scans without a subset to folds.", lower_bound=0, flag_values=FLAGS
)


def main(arguments: list[str]) -> int:
    """Writes the shards of the scans in `arguments`, and returns the exit status."""
    if not FLAGS.feedback:
        cli.require_scans(arguments)
    runtime.start_tensorflow()
    from keras_nodules import data

    return cli.report_failures(data.prepare(arguments, **FLAGS.flag_values_dict()))


if __name__ == "__main__":
    cli.run_script()
