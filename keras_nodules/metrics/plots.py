"""The FROC and ROC plots. They do not use pyplot, so they need no display and leave no global state."""

import contextlib
from collections.abc import Iterator, Mapping
from fractions import Fraction

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_nodules.metrics.classification_metrics import compute_auc, compute_roc_curve
from keras_nodules.metrics.detection import FROC_RATES, Froc
from keras_nodules.metrics.formatting import format_scan_counts
from keras_nodules.storage import PathLike, write_atomically


def plot_froc(frocs: Mapping[str, Froc], path: PathLike, *, resamples: int = 1000, seed: int = 0) -> None:
    """Plots FROC curves with their 95% bands. A curve is dashed where it is extrapolated beyond its last prediction.

    Args:
        frocs: The curves by legend name. The title gives the first curve's counts.
        path: The image file to write.
        resamples: Number of bootstrap resamples.
        seed: The random seed.
    """
    rates = np.geomspace(FROC_RATES[0], FROC_RATES[-1], 241)
    counts = next(iter(frocs.values())).counts
    title = f"FROC with 95% band: {counts['nodules']:,} nodules in {format_scan_counts(counts)}"
    with _open_plot(path, title) as axes:
        for index, (name, froc) in enumerate(frocs.items()):
            curve, colour = froc.compute_sensitivities(rates), f"C{index}"
            label = _format_label(f"{froc.metric_name} {froc.cpm:.3f}", name)
            samples = froc.bootstrap_sensitivities(rates, resamples=resamples, seed=seed)
            low, high = np.transpose(froc.compute_intervals(curve, samples))
            max_rate = froc.max_false_positives_per_scan
            axes.plot(FROC_RATES, froc.compute_sensitivities(), "o", color=colour, clip_on=False, zorder=3, label=label)
            axes.plot(rates[rates <= max_rate], curve[rates <= max_rate], color=colour)
            axes.plot(rates[rates >= max_rate], curve[rates >= max_rate], "--", color=colour)
            axes.fill_between(rates, low, high, color=colour, alpha=0.2, linewidth=0)
        if any(froc.max_false_positives_per_scan < FROC_RATES[-1] for froc in frocs.values()):
            axes.plot([], [], "--", color="grey", label="extrapolated")
        axes.set(xscale="log", xlim=(FROC_RATES[0], FROC_RATES[-1]), xlabel="False positives per scan")
        axes.set_xticks(FROC_RATES, [str(Fraction(rate)) for rate in FROC_RATES])
        axes.minorticks_off()


def plot_roc(samples: Mapping[str, pd.DataFrame], path: PathLike) -> None:
    """Plots ROC curves.

    Args:
        samples: Tables of `label` and `score` by legend name. The title gives the first table's counts.
        path: The image file to write.
    """
    labels = next(iter(samples.values()))["label"]
    with _open_plot(path, f"ROC: {np.sum(labels == 1):,} positives, {np.sum(labels == 0):,} negatives") as axes:
        for name, table in samples.items():
            label = _format_label(f"AUC {compute_auc(table['label'], table['score']):.3f}", name)
            axes.plot(*compute_roc_curve(table["label"], table["score"]), clip_on=False, zorder=3, label=label)
        axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
        axes.set(xlim=(0, 1), xlabel="1 - specificity", aspect="equal")


def _format_label(metric: str, name: str) -> str:
    return f"{metric}  {name}".strip().replace("$", r"\$")  # Matplotlib parses text between dollar signs as math.


@contextlib.contextmanager
def _open_plot(path: PathLike, title: str) -> Iterator[Axes]:
    """Yields the axes of a new figure, and saves it to `path` on exit."""
    figure = Figure(figsize=(6, 4.5), dpi=150, layout="constrained")
    axes = figure.add_subplot(title=title, ylabel="Sensitivity", ylim=(0, 1.01))
    axes.grid(alpha=0.3)
    yield axes
    axes.legend(loc="lower right")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
