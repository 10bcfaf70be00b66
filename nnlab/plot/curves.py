"""Learning curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nnlab._support import arguments
from nnlab.plot.canvas import COLOURS, axes
from nnlab.training.result import Result, Results


def learning_curves(result: Result | Results, metric: str = "loss", ax: Axes | None = None) -> Axes:
    """A metric by epoch, in training and validation, with the best epoch marked.

    For many runs, the line is the median and the band holds the middle 80% of those still going.
    """
    arguments.choice("metric", metric, [name for name in result.history if "val_" not in name])
    ax = axes(ax, xlabel="epoch", ylabel=metric)
    series = {"training": (metric, "-"), "validation": (f"val_{metric}", "--")}
    for (label, (name, dashes)), colour in zip(series.items(), COLOURS, strict=False):
        if name not in result.history:
            continue
        values = np.atleast_2d(result.history[name])
        epochs = np.arange(1, values.shape[1] + 1)
        low, middle, high = np.nanpercentile(values, [10, 50, 90], axis=0).reshape(3, -1)
        if isinstance(result, Results):
            ax.fill_between(epochs, low, high, color=colour, alpha=0.2, linewidth=0)
            label += ", median and middle 80%"
        ax.plot(
            epochs, middle, dashes, color=colour, label=label, marker="." if len(epochs) < 9 else ""
        )
        if metric == "loss" and len(epochs) and 0 < 10 * middle.min() < middle.max():
            ax.set_yscale("log")
    if isinstance(result, Result) and result.best_epoch is not None:
        best = result.best_epoch + 1
        ax.axvline(best, color="0.3", linestyle=":", label=f"lowest validation loss, epoch {best}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax
