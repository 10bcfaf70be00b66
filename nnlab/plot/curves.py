"""Learning curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nnlab._support import arguments
from nnlab.plot.canvas import COLOURS, axes, literal
from nnlab.training.result import Result, Results

_LONG = 1000  # points, from which the start of a run would be squeezed into the axis


def learning_curves(
    result: Result | Results, metric: str = "loss", ax: Axes | None = None, *, steps: bool = False
) -> Axes:
    """Any metric of `history` by epoch, counted from 0, with the best epoch marked.

    With `steps`, it is drawn from `step_history`. A long run gets a log axis. For many runs, the
    line is the median and the band holds the middle 80% of those still going.
    """
    history = result.step_history if steps else result.history
    if not history:
        raise ValueError("result has no step_history; train with every_step=True")
    arguments.choice("metric", metric, [name for name in history if not name.startswith("val_")])
    ax = axes(ax, xlabel="step" if steps else "epoch", ylabel=literal(metric))
    series = {"training": (metric, "-"), "validation": (f"val_{metric}", "--")}
    times = np.arange(history[metric].shape[-1])
    for (label, (name, dashes)), colour in zip(series.items(), COLOURS, strict=False):
        if name not in history:
            continue
        values, (low, middle, high) = np.atleast_2d(history[name]), np.full((3, len(times)), np.nan)
        known = ~np.isnan(values).all(0)
        if isinstance(result, Results):
            quantiles = np.nanpercentile(values[:, known], [10, 50, 90], axis=0).reshape(3, -1)
            low[known], middle[known], high[known] = quantiles
            ax.fill_between(times, low, high, color=colour, alpha=0.2, linewidth=0)
            label += ", median and middle 80%"
        else:
            middle = values[0]
        ax.plot(times, middle, dashes, color=colour, label=label, marker="." * (len(times) < 9))
        if (
            metric != "accuracy"
            and known.any()
            and 0 < 10 * middle[known].min() < middle[known].max()
        ):
            ax.set_yscale("log")
    if isinstance(result, Result) and result.best_epoch is not None and not steps:
        best = result.best_epoch
        ax.axvline(best, color="0.3", linestyle=":", label=f"lowest validation loss, epoch {best}")
    if len(times) >= _LONG:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)  # which has a place for 0
        ax.set_xlim(left=0)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax
