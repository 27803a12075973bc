"""Runs a command: parses its flags, prints its errors, and sets the exit status.

A command is a module in `tools` with a docstring, its own `FLAGS`, and `main(arguments) -> int`.
"""

import atexit
import gc
import importlib
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from absl import flags

from keras_nodules import __version__, storage
from keras_nodules.errors import InputError, UsageError
from keras_nodules.zoo import runtime

if TYPE_CHECKING:
    from keras_nodules import cohort

COMMANDS = {
    "demo": "detect the nodules in a synthetic phantom",
    "scan": "detect the nodules in CT scans",
    "compare": "compare a scan with its prior, or each patient's successive scans",
    "serve": "start the reading room, which receives scans and stores reader decisions",
    "score": "predict a probability for each candidate in a CSV",
    "ratings": "add the LIDC-IDRI readers' ratings to LUNA16's annotations",
    "convert": "convert masks, contours or boxes to annotations",
    "prepare": "write training shards from scans and annotations",
    "train": "train a model on shards",
    "crossvalidate": "train and test a model on each fold of the shards",
    "calibrate": "recompute a trained model's metrics and thresholds on your own data",
    "evaluate": "evaluate predictions against annotations",
    "export": "export a model for TF Serving or as ONNX",
    "zoo": "list the trained models",
}
EXIT_OK, EXIT_INPUT_ERROR, EXIT_USAGE, EXIT_INTERRUPTED = 0, 1, 2, 130
MODEL_HELP = "a zoo name, a run directory or a .keras file"
_IMPORT_HELP = "A Python module to import first, which registers layers, models or report formats. May be repeated."
imported_modules: list[str] = []  # The values of --import, for a command that starts other processes.


def print_error(error: object) -> None:
    """Prints an error to stderr, on one line.

    Args:
        error: An exception or a message.
    """
    if isinstance(error, OSError) and error.filename:
        error = f"{error.filename}: {error.strerror}"
    print("error:", " ".join(str(error).splitlines()), file=sys.stderr)


def print_result(result: object) -> None:
    """Prints the result of one scan without corrupting a progress bar.

    Args:
        result: An exception is printed to stderr, and anything else to stdout.
    """
    from tqdm import tqdm

    with tqdm.external_write_mode():
        (print_error if isinstance(result, Exception) else print)(result)


def report_failures(failures: list[str]) -> int:
    """Prints each failure as an error.

    Args:
        failures: One message per failed input.

    Returns:
        The exit status.
    """
    for failure in failures:
        print_error(failure)
    return EXIT_INPUT_ERROR if failures else EXIT_OK


def require_scans(arguments: list[str]) -> None:
    """Checks that a command received at least one scan.

    Args:
        arguments: The positional arguments.

    Raises:
        UsageError: If there are none.
    """
    if not arguments:
        raise UsageError("SCANS is missing: pass a DICOM directory, an image file, a directory of those, or a manifest")


def reject_arguments(arguments: list[str]) -> None:
    """Checks that a command received only flags.

    Args:
        arguments: The positional arguments.

    Raises:
        UsageError: If there are any.
    """
    if arguments:
        raise UsageError(f"this command takes only flags; received {arguments[0]!r}")


def define_scheduler_flag(flag_values: flags.FlagValues) -> None:
    """Defines `--scheduler`.

    Args:
        flag_values: The command's flags.
    """
    flags.DEFINE_string(
        "scheduler",
        None,
        "The address of a Dask scheduler, such as tcp://host:8786, whose workers process the scans.",
        flag_values,
    )


def define_overwrite_flag(flag_values: flags.FlagValues) -> None:
    """Defines `--overwrite`.

    Args:
        flag_values: The command's flags.
    """
    flags.DEFINE_bool("overwrite", False, "Replace existing output from other models or settings.", flag_values)


def define_inference_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags that `get_inference_options` reads.

    Args:
        flag_values: The command's flags.
    """
    from keras_nodules import serving, zoo

    flags.DEFINE_string("detector", zoo.DEFAULT_DETECTOR, f"The detection model: {MODEL_HELP}.", flag_values)
    flags.DEFINE_string(
        "segmenter", zoo.DEFAULT_SEGMENTER, f"The model for large lesions and opacities: {MODEL_HELP}.", flag_values
    )
    for name, default, description in [
        ("reducer", zoo.DEFAULT_REDUCER, "The false-positive reduction model"),
        ("malignancy", zoo.DEFAULT_MALIGNANCY_MODEL, "The malignancy model"),
        ("meter", zoo.DEFAULT_MEASUREMENT_MODEL, "The measurement model, for size, density, type and Lung-RADS"),
    ]:
        flags.DEFINE_string(name, default, f"{description}: {MODEL_HELP}, or none to skip it.", flag_values)
    flags.DEFINE_float(
        "threshold", None, "The minimum score of a finding. By default, the one in the model card.", 0, 1, flag_values
    )
    flags.DEFINE_float(
        "false_alarms",
        None,
        "Instead of --threshold: use the threshold that gave this many false positives per validation scan.",
        lower_bound=0,
        flag_values=flag_values,
    )
    flags.DEFINE_bool("lung_mask", True, "Restrict detection to the lungs. Use --nolung_mask for crops.", flag_values)
    flags.DEFINE_string(
        "guideline",
        "lung-rads",
        "The guideline for the next step: lung-rads (screening), fleischner (incidental nodules) or bts (by volume).",
        flag_values,
    )
    flags.DEFINE_bool(
        "identifiers",
        False,
        "Include each scan's DICOM identifiers, and a manifest's patient, accession and date.",
        flag_values,
    )
    flags.DEFINE_list("identifier_columns", [], "Further manifest columns for --identifiers.", flag_values)
    serving.define_flags(flag_values)


def get_inference_options(flag_values: flags.FlagValues) -> cohort.Options:
    """Reads the flags of `define_inference_flags`.

    Args:
        flag_values: The command's parsed flags.

    Returns:
        The options for `cohort`, with absolute model paths.
    """
    from keras_nodules import cohort, serving

    roles = ("detector", "reducer", "malignancy", "meter", "segmenter")
    names = ("threshold", "false_alarms", "lung_mask", "guideline", "identifiers")
    options: dict = {role: resolve_model_path(getattr(flag_values, role)) for role in roles}
    options |= {name: getattr(flag_values, name) for name in names}
    options["identifier_columns"] = tuple(flag_values.identifier_columns)
    return cohort.Options(**options, server=serving.from_flags(flag_values))


def resolve_model_path(model: str) -> str:
    """Makes a model reference independent of the working directory, which differs on cluster workers.

    Args:
        model: A zoo name, `none`, or a path.

    Returns:
        The absolute path of an existing run directory or file. Any other value is returned unchanged.
    """
    from keras_nodules import zoo  # Deferred, because it imports NumPy, which `--help` does not need.

    if model in ("none", *zoo.names()) or not storage.resolve_path(model).exists():
        return model
    return str(storage.resolve_path(model).absolute())


def _run_tool(tool: ModuleType, arguments: list[str]) -> int:
    """Runs the command in the module `tool`, and returns its exit status."""
    if {"--help", "-h"} & set(arguments):
        _print_help(tool)
        return EXIT_OK
    logger, handler = logging.getLogger("keras_nodules"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # TensorFlow adds a handler to the root logger, which would duplicate each line.
    try:
        return tool.main(_parse_flags(tool.FLAGS, arguments))
    except (flags.Error, UsageError) as error:
        print_error(error)
        return EXIT_USAGE
    except (InputError, OSError) as error:
        print_error(error)
        return EXIT_INPUT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _print_help(tool: ModuleType) -> None:
    print(tool.__doc__)
    for name in sorted(tool.FLAGS):
        flag = tool.FLAGS[name]
        default = "" if flag.default in (None, []) else f" (default: {flag.default})"
        print(f"  --{'[no]' * flag.boolean}{name}{default}\n      {flag.help.splitlines()[0].rstrip(';')}")
    print(f"  --import\n      {_IMPORT_HELP}")


def _parse_flags(flag_values: flags.FlagValues, arguments: list[str]) -> list[str]:
    """Sets the flags, imports the modules of `--import`, and returns the positional arguments."""
    flag_values.unparse_flags()
    flags.DEFINE_multi_string("import", [], _IMPORT_HELP, flag_values)
    try:
        positional_arguments = flag_values(["keras-nodules", *arguments])[1:]
        imported_modules[:] = getattr(flag_values, "import")
    finally:
        delattr(flag_values, "import")  # Commands pass all their flags to the library as keyword arguments.
    for name in flag_values:
        if not isinstance(flag_values[name], flags.MultiFlag):
            _reject_repeated_flag(flag_values[name], arguments)
    for module_name in imported_modules:
        if "" not in sys.path:
            sys.path.append("")  # The working directory, which a console script does not have on its path.
        runtime.start_tensorflow()
        try:
            importlib.import_module(module_name)
        except ImportError as error:
            raise UsageError(f"--import={module_name}: {error}") from error
    return positional_arguments


def _reject_repeated_flag(flag: flags.Flag, arguments: list[str]) -> None:
    """Rejects several values, of which absl silently keeps the last. The command line may override a flag file."""
    occurrences = [argument for argument in arguments if re.match(rf"--?(no)?{flag.name}(=|$)", argument)]
    has_separate_values = len(occurrences) > 1 and not flag.boolean and "=" not in occurrences[0]
    flag_file_count = flag.present - len(occurrences)
    if len(set(occurrences)) > 1 or has_separate_values or flag_file_count > 1:
        raise UsageError(f"--{flag.name} takes one value; received it {flag.present} times")
    if occurrences and flag_file_count > 0:
        logging.getLogger("keras_nodules").info("--%s is also in a flag file: using %s", flag.name, flag.value)


def run_script() -> NoReturn:
    """Runs the command that was started as `python tools/NAME.py`, and exits with its status."""
    _run_and_exit(lambda: _run_tool(sys.modules["__main__"], sys.argv[1:]))


def console() -> NoReturn:
    """Runs `main` as the `keras-nodules` console script, and exits with its status."""
    _run_and_exit(main)


class _BrokenPipeTolerantFile(io.FileIO):
    """Discards writes after the reader has closed the pipe, as `| head` does, so that the command continues."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except BrokenPipeError:
            return len(content)


def _ignore_broken_pipe(stream: TextIO) -> TextIO:
    if stream.isatty():
        return stream
    buffer = io.BufferedWriter(_BrokenPipeTolerantFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


def _run_and_exit(entry_point: Callable[[], int]) -> NoReturn:
    """Exits with the status that `entry_point` returns, skipping TensorFlow's slow teardown."""
    sys.stdout, sys.stderr = _ignore_broken_pipe(sys.stdout), _ignore_broken_pipe(sys.stderr)
    exit_status = EXIT_INPUT_ERROR

    @atexit.register  # Registered first, so that it runs after the handlers that the command registers.
    def exit_immediately() -> None:
        sys.stdout.flush()
        os._exit(exit_status)

    gc.set_threshold(200_000)  # At the default threshold, garbage collection takes a fifth of the import time.
    exit_status = entry_point()
    sys.exit(exit_status)


def main(arguments: list[str] | None = None) -> int:
    """Runs `keras-nodules` in this process.

    Args:
        arguments: The command name and its arguments. None reads `sys.argv`.

    Returns:
        The exit status: 0 on success, 1 if any input failed, 2 for a usage error, and 130 if interrupted.

    Example:
        >>> cli.main(["scan", "path/to/dicom", "--output=results"])
        0
    """
    command, *command_arguments = (sys.argv[1:] if arguments is None else arguments) or [""]
    if command in COMMANDS:
        return _run_tool(importlib.import_module(f"keras_nodules.tools.{command}"), command_arguments)
    if command == "--version":
        print(__version__)
    elif command in ("--help", "-h", "help"):
        print("usage: keras-nodules COMMAND [--help]\n")
        print("\n".join(f"  {name:<15}{summary}" for name, summary in COMMANDS.items()))
        print("\nResearch software, not a medical device.")
    else:
        print_error(f"the command must be one of {', '.join(COMMANDS)}; received {command!r}")
        return EXIT_USAGE
    return EXIT_OK
