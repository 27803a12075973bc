"""usage: keras-nodules crossvalidate --model=NAME --data=DIR --output=DIR [--folds=0,1 --cascade=DETECTOR]

Tests each subset of the shards with a model that is trained from scratch on the others. Writes the predictions and
metrics of each fold, and the pooled ones. Rerunning the command resumes. Most flags are those of `train`.
"""

import sys

from absl import flags
from keras_nodules.tools import train

from keras_nodules import cli
from keras_nodules.errors import UsageError
from keras_nodules.zoo import runtime

FLAGS = flags.FlagValues()
train.define_flags(FLAGS)
# Each fold sets the first three, and test scans have no clinical features.
for _name in ("subsets", "validation_subsets", "members", "clinical", "vitals"):
    delattr(FLAGS, _name)
FLAGS["model"].help = "The architecture to cross-validate: a zoo name, or module:builder."
FLAGS["output"].help = "The directory for the runs of all folds, and for the results."
flags.DEFINE_list("folds", None, "The subsets to test, separated by commas. By default, all.", FLAGS)
FLAGS["task"].help = "The task of a custom model, or the secondary task of a multi-task model, such as malignancy."
flags.DEFINE_string(
    "cascade",
    None,
    "A detector architecture to train in each fold. The model is tested as its false-positive reduction stage.",
    FLAGS,
)


def main(arguments: list[str]) -> int:
    """Runs the cross-validation, prints its metrics, and returns the exit status. `arguments` must be empty."""
    cli.reject_arguments(arguments)
    options = train.get_keyword_arguments(FLAGS)
    if not FLAGS.model:
        raise UsageError("--model is missing: pass the architecture as --model=NAME")
    runtime.start_tensorflow()
    from keras_nodules import training
    from keras_nodules.metrics import formatting

    table, pooled_metrics = training.cross_validate(**options)
    print(table.round(3).astype(object).where(table.notna(), "").to_string(index=False))
    print(f"\n{formatting.format_result(pooled_metrics)}", flush=True)
    for warning in pooled_metrics["warnings"]:
        print("warning:", warning, file=sys.stderr)
    return cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
