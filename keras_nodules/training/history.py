"""Records a run's losses in its checkpoint, in TensorBoard logs and in a plot."""

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

from keras_nodules import storage
from keras_nodules.training.checkpoints import Checkpoints

LOG_DIRECTORY_NAME, PLOT_FILENAME = "logs", "curves.png"
COLUMNS = ("step", "loss", "validation_loss", "learning_rate")


class History:
    """The loss history of a run, as rows of `COLUMNS`.

    Args:
        checkpoints: Stores the rows.
        completed_steps: The step of the restored weights. Later rows come from a killed process, and are dropped.
    """

    def __init__(self, checkpoints: Checkpoints, completed_steps: int) -> None:
        self._checkpoints = checkpoints
        rows = (checkpoints.load_arrays("history") or {"rows": np.empty((0, len(COLUMNS)))})["rows"]
        self._rows = rows[rows[:, 0] <= completed_steps]
        self._log_directory, self._writer = checkpoints.output / LOG_DIRECTORY_NAME, tf.summary.create_noop_writer()
        if checkpoints.is_writable:
            with storage.translate_write_errors(self._log_directory):
                self._writer = tf.summary.create_file_writer(str(storage.get_staging_directory(self._log_directory)))

    def add_row(self, step: int, *values: float) -> None:
        """Appends a row, and logs it for TensorBoard.

        Args:
            step: The number of completed steps.
            *values: The other `COLUMNS`. NaN marks a value that was not computed.
        """
        self._rows = np.vstack([self._rows, [step, *values]])
        with storage.translate_write_errors(self._log_directory), self._writer.as_default(step):
            for name, value in zip(COLUMNS[1:], values, strict=True):
                if not np.isnan(value):
                    tf.summary.scalar(name, value)

    @property
    def checks_since_best(self) -> int:
        """The number of validation checks after the one with the lowest loss."""
        losses = self._rows[~np.isnan(self._rows[:, 2]), 2]
        return len(losses) - 1 - int(losses.argmin()) if len(losses) else 0

    def save_rows(self) -> None:
        """Writes the rows to the checkpoint, and flushes the TensorBoard logs."""
        self._checkpoints.save_arrays("history", {"rows": self._rows})
        if self._checkpoints.is_writable:
            with storage.translate_write_errors(self._log_directory):
                self._writer.flush()
            storage.upload_staged_files(self._log_directory)

    def plot_losses(self) -> None:
        """Writes the training and validation loss curves to `PLOT_FILENAME`."""
        if not self._checkpoints.is_writable or not len(self._rows):
            return
        figure = Figure(figsize=(6, 4.5), dpi=150, layout="constrained")
        axes = figure.add_subplot(xlabel="Step", ylabel="Loss", yscale="log")
        for column, label in [(1, "training"), (2, "validation")]:
            if len(rows := self._rows[~np.isnan(self._rows[:, column])]):
                axes.plot(rows[:, 0], rows[:, column], ".-", label=label)
        axes.legend()
        with storage.write_atomically(self._checkpoints.output / PLOT_FILENAME) as temporary_path:
            figure.savefig(temporary_path)
