"""usage: keras-nodules train --model=NAME --data=DIR --output=DIR [--steps=N --strategy=NAME]
       keras-nodules train --model=my_module:builder --task=TASK --data=DIR --output=DIR

Trains a model on shards, and writes a directory that loads like a zoo model. Rerunning the command resumes.
Omitted flags keep the recipe's values.
"""

import json
import sys
from pathlib import Path
from typing import Any

from absl import flags

from keras_nodules import cli
from keras_nodules.errors import UsageError
from keras_nodules.zoo import runtime


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags of `train`, which `crossvalidate` shares.

    Args:
        flag_values: The command's flags.
    """
    positive_integer: dict = {"lower_bound": 1, "flag_values": flag_values}
    flags.DEFINE_string(
        "model",
        None,
        "The model to train: a zoo architecture, module:builder, or a .keras file. Not needed with --init.",
        flag_values,
    )
    flags.DEFINE_string(
        "task", None, "The task of a custom model: candidates, malignancy, detection or measurement.", flag_values
    )
    flags.DEFINE_string(
        "init",
        None,
        f"The model to fine-tune, for 1/5 of the steps at 1/10 of the learning rate: {cli.MODEL_HELP}.",
        flag_values,
    )
    flags.DEFINE_bool(
        "freeze", False, "With --init: freeze the backbone, and train only the layers after it.", flag_values
    )
    flags.DEFINE_string(
        "teacher", None, "The teacher for knowledge distillation: a trained patch model of the same task.", flag_values
    )
    flags.DEFINE_multi_string(
        "data", None, "A shard directory written by `prepare`. May be repeated.", flag_values, required=True
    )
    flags.DEFINE_string(
        "output",
        None,
        "The run directory, for the checkpoint, the weights and the model card.",
        flag_values,
        required=True,
    )
    flags.DEFINE_string(
        "recipe",
        "short",
        "The training recipe: short produced the shipped weights; paper follows the publication.",
        flag_values,
    )
    flags.DEFINE_integer(
        "steps", None, "The total number of gradient steps. All stages are scaled in proportion.", **positive_integer
    )
    flags.DEFINE_enum(
        "strategy",
        None,
        ["one_device", "mirrored", "multi_worker"],
        "The distribution strategy. By default, all local GPUs, or else the CPU.",
        flag_values,
    )
    flags.DEFINE_bool("mixed_precision", False, "Compute in float16, with loss scaling. Slower on a CPU.", flag_values)
    flags.DEFINE_bool("xla", False, "Compile the gradient computation with XLA. Slower on a CPU.", flag_values)
    flags.DEFINE_integer(
        "patience",
        None,
        "Stop early after this many validation checks, of 20 per run, without a lower loss.",
        **positive_integer,
    )
    flags.DEFINE_list(
        "subsets",
        None,
        "The training subsets, separated by commas. By default, all but the validation subsets.",
        flag_values,
    )
    flags.DEFINE_list(
        "validation_subsets",
        None,
        "The validation subsets. By default 1 and 6, or else the last subset. An empty value disables validation.",
        flag_values,
    )
    flags.DEFINE_string(
        "model_args",
        None,
        'Arguments of the model builder as JSON, such as {"patches": [32], "attention": false}.',
        flag_values,
    )
    flags.DEFINE_list(
        "members",
        None,
        "For a composite model: the run directories of its members. By default, the zoo's models.",
        flag_values,
    )
    flags.DEFINE_string(
        "clinical", None, "For boosted trees: a CSV of clinical features to use as additional inputs.", flag_values
    )
    flags.DEFINE_string(
        "vitals", None, "For boosted trees: a CSV of wearable readings to use as additional inputs.", flag_values
    )
    flags.DEFINE_enum("optimizer", None, ["muon", "adam", "sgd"], "The optimizer.", flag_values)
    flags.DEFINE_float("learning_rate", None, "The peak learning rate.", lower_bound=1e-12, flag_values=flag_values)
    flags.DEFINE_integer("batch_size", None, "The global batch size, over all devices.", **positive_integer)
    flags.DEFINE_string(
        "detector", None, "The detector whose false positives are added as negatives, or none.", flag_values
    )
    flags.DEFINE_integer(
        "rounds",
        None,
        "Iterative balanced training: 3 epochs on each of this many partitions of the negatives.",
        **positive_integer,
    )
    flags.DEFINE_float(
        "mixup", None, "The alpha of Balanced-MixUp. 0 disables it.", lower_bound=0, flag_values=flag_values
    )
    flags.DEFINE_bool("density_filter", None, "Drop negatives that are denser than every positive.", flag_values)
    flags.DEFINE_bool("confident_learning", None, "Drop negatives that are probably mislabelled.", flag_values)
    flags.DEFINE_bool(
        "hard_negatives", None, "Oversample the negatives that a patch model scores highest.", flag_values
    )
    flags.DEFINE_integer(
        "seed", 0, "The random seed of the initial weights and the batches.", lower_bound=0, flag_values=flag_values
    )
    flags.DEFINE_string("credit", "", "The data's source and licence, for the model card.", flag_values)
    flags.DEFINE_string(
        "labels", "", "What the malignancy labels mean, such as 'pathology', for the card and reports.", flag_values
    )


def get_keyword_arguments(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Converts flags to the keyword arguments of a `training` function.

    Args:
        flag_values: The command's parsed flags.

    Returns:
        The values by flag name, with subsets as integers and `model_args` as a dict.

    Raises:
        UsageError: If one of those cannot be parsed.
    """
    options = flag_values.flag_values_dict()
    if ":" in (flag_values.model or ""):
        sys.path.append(str(Path.cwd()))  # Unlike `python -m`, a console script does not add it.
    integer_list_parser = (lambda texts: list(map(int, texts)), "comma-separated integers")
    parsers: dict[str, tuple] = dict.fromkeys(["subsets", "validation_subsets", "folds"], integer_list_parser)
    parsers["model_args"] = (lambda text: {**json.loads(text)}, "a JSON object")
    for name, (parse, expected_format) in parsers.items():
        if options.get(name) is not None:
            try:
                options[name] = parse(options[name])
            except (ValueError, TypeError) as error:
                raise UsageError(f"--{name} must be {expected_format}; received {options[name]!r}") from error
    return options


FLAGS = flags.FlagValues()
define_flags(FLAGS)


def main(arguments: list[str]) -> int:
    """Trains the model, prints its metrics, and returns the exit status. `arguments` must be empty."""
    cli.reject_arguments(arguments)
    options = get_keyword_arguments(FLAGS)
    if not (FLAGS.model or FLAGS.init):
        raise UsageError("pass --model=NAME to train from scratch, or --init=NAME to fine-tune")
    runtime.start_tensorflow()
    from keras_nodules import training

    if card := training.train(**options):
        print(f"{FLAGS.output}: {card.format_metrics()}")
    return cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
