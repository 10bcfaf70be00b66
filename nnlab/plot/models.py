"""Plots of what a model has learned."""

import math
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nnlab._support.arrays import Params, Shape, as_array, as_rows, at_path, named_leaves
from nnlab.models.pca import PCA
from nnlab.networks.cross_entropy import SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnlab.networks.network import Network
from nnlab.networks.nodes import nodes_with_params, top_level_nodes
from nnlab.networks.objective import Objective
from nnlab.networks.parameters import check_params, select_weights
from nnlab.plot.canvas import axes, escape_mathtext, figure, styles

_GRID = 300


def _scatter(ax: Axes, points: np.ndarray, labels: Any, title: str) -> None:
    labels = np.ravel(labels)
    if len(labels) != len(points):
        raise ValueError(f"there are {len(points)} points but {len(labels)} labels")
    size = float(np.clip(16_000 / len(points), 8, 44))  # smaller markers for more points
    for label, style in zip(np.unique(labels), styles(), strict=False):
        own = points[labels == label]
        ax.scatter(
            own[:, 0], own[:, 1], s=size, linewidths=0, label=escape_mathtext(label), **style
        )
    ax.legend(title=title, loc="upper left", bbox_to_anchor=(1, 1))


def decision_boundary(
    objective: Objective, params: Params, x: Any, y: Any, ax: Axes | None = None
) -> Axes:
    """Shade the plane by the class that a network of two inputs predicts, and plot the data on it.

    A single output is thresholded at ½ under a cross-entropy, and otherwise midway between the
    lowest and the highest target.

    Args:
        objective: The `Objective` of the classifier.
        params: The network's parameters.
        x: The points, (N, 2).
        y: Their labels, (N,), or one-hot rows, (N, classes).
        ax: The axes to draw on. By default, a new figure is made.

    Returns:
        The axes.
    """
    points, y = np.asarray(as_rows("x", x, (2,)), float), np.asarray(y)
    y = y.argmax(1) if y.ndim == 2 and y.shape[1] > 1 else y
    margin = 0.1 * np.ptp(points, axis=0) + 1e-9
    grid = np.meshgrid(*np.linspace(points.min(0) - margin, points.max(0) + margin, _GRID).T)
    predictions = np.asarray(objective.predict(params, np.stack(grid, -1).reshape(-1, 2)))
    if predictions.shape[1] > 1:
        chosen, classes = predictions.argmax(1), np.arange(predictions.shape[1])
    else:
        is_probability = isinstance(objective.loss, SigmoidCrossEntropy | SoftmaxCrossEntropy)
        classes = np.array([0, 1] if is_probability else [y.min(), y.max()])
        chosen = predictions[:, 0] > classes.mean()
    ax = axes(ax, 4.8, xlabel="input 1", ylabel="input 2")
    colours = {label: style["color"] for label, style in zip(np.unique(y), styles(), strict=False)}
    shades = ListedColormap([colours.get(label, "0.5") for label in classes])
    extent = grid[0].min(), grid[0].max(), grid[1].min(), grid[1].max()
    limits: dict[str, Any] = {
        "vmin": 0,
        "vmax": len(classes) - 1,
        "extent": extent,
        "origin": "lower",
    }
    ax.imshow(chosen.reshape(_GRID, _GRID), cmap=shades, alpha=0.18, aspect="auto", **limits)
    _scatter(ax, points, y, "class")
    return ax


def codes(z: Any, labels: Any, ax: Axes | None = None) -> Axes:
    """Plot the first two coordinates of each code, coloured by class.

    Args:
        z: The codes, (N, k) with k of at least 2, from `nnlab.encode` or `PCA.encode`.
        labels: The class of each code, (N,).
        ax: The axes to draw on. By default, a new figure is made.

    Returns:
        The axes.
    """
    z = np.asarray(as_array("z", z))
    if z.ndim != 2 or z.shape[1] < 2:
        raise ValueError(f"z must be (N, 2 or more), got shape {z.shape}")
    ax = axes(ax, 4.8, xlabel="code 1", ylabel="code 2")
    _scatter(ax, z, labels, "class")
    return ax


def scree(model: PCA, ax: Axes | None = None) -> Axes:
    """Plot each principal component's share of the variance, and their running total.

    Args:
        model: What `nnlab.pca` returned.
        ax: The axes to draw on. By default, a new figure is made.

    Returns:
        The axes.
    """
    ax = axes(ax, xlabel="component", ylabel="share of the variance", ylim=(0, 1.02))
    shares, style = np.asarray(model.explained_variance_ratio), styles()
    numbers = np.arange(1, len(shares) + 1)
    ax.bar(numbers, shares, color=next(style)["color"], label="each")
    ax.plot(numbers, shares.cumsum(), markersize=4, label="running total", **next(style))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def weight_histograms(net: Network, params: Params, ax: Axes | None = None) -> Axes:
    """Plot a histogram of each layer's weights, leaving out biases and frozen layers.

    The counts are on a log scale, so that a spike at 0 does not hide the rest.

    Args:
        net: The network.
        params: Its parameters.
        ax: The axes to draw on. By default, a new figure is made.

    Returns:
        The axes.
    """
    covered = select_weights(net, check_params(net, params))
    weights = {
        f"{node.name}.{name}": w
        for node in nodes_with_params(net)
        for name, w in named_leaves(at_path(covered, node.name)).items()
    }
    ax = axes(ax, xlabel="weight", ylabel="count", yscale="log")
    limit = max((float(abs(w).max()) for w in weights.values()), default=0) or 1
    for i, (name, style) in enumerate(zip(weights, styles(), strict=False)):
        counts, edges = np.histogram(np.asarray(weights[name], float), 61, (-limit, limit))
        ax.stairs(
            counts,
            edges,
            label=name,
            color=style["color"],
            linestyle=("-", "--", ":")[i % 3],
            linewidth=1.5,
        )
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "x-small"}
    ax.legend(**(beside | {"ncols": 1 + len(weights) // 20} if len(weights) > 6 else {}))
    return ax


def _as_images(rows: np.ndarray, shape: Shape | None) -> np.ndarray:
    """Reshape examples to (N, height, width), averaging over any channels."""
    size = rows[0].size
    shape = shape or (rows.shape[1:3] if rows.ndim > 2 else (math.isqrt(size),) * 2)
    if size % math.prod(shape) or (rows.ndim == 2 and size != math.prod(shape)):
        raise ValueError(f"{size} values make no image of {shape}; pass shape=(height, width)")
    return rows.reshape(len(rows), *shape[:2], -1).mean(-1)


def _mosaic(images: np.ndarray, columns: int) -> np.ndarray:
    """Tile the images into one array with `columns` in each row, separated by lines of NaN."""
    blanks = [(0, -len(images) % columns), (0, 1), (0, 1)]
    padded = np.pad(images.astype(float), blanks, constant_values=np.nan)
    _, height, width = padded.shape
    return (
        padded.reshape(-1, columns, height, width)
        .swapaxes(1, 2)
        .reshape(-1, columns * width)[:-1, :-1]
    )


def filters(
    net: Network,
    params: Params,
    shape: Shape | None = None,
    count: int = 32,
    ax: Axes | None = None,
) -> Axes:
    """Show the incoming weights of each unit of the first layer as an image.

    A convolution's filters are averaged over their input channels.

    Args:
        net: The network. Its first layer that has a weight `w` is shown.
        params: Its parameters.
        shape: The (height, width) of an input image. By default, flat inputs are taken as squares.
        count: The largest number of units to show.
        ax: The axes to draw on. By default, a new figure is made.

    Returns:
        The axes.

    Raises:
        ValueError: If no layer has a weight `w`, or the weights do not fit `shape`.
    """
    params = check_params(net, params)
    name = next((node.name for node in nodes_with_params(net) if "w" in node.stored_shapes), None)
    if name is None:
        raise ValueError("net has no layer with a weight w")
    images = _as_images(
        np.moveaxis(np.asarray(at_path(params, name)["w"], float), -1, 0)[:count], shape
    )
    ax = axes(ax, title=f"{name}: the weights into {len(images)} units")
    limit = float(np.percentile(abs(images), 99.5))
    shown = ax.imshow(_mosaic(images, min(8, len(images))), cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(shown, ax=ax, label="weight", shrink=0.7)
    ax.set_axis_off()
    return ax


def reconstructions(
    objective: Objective,
    params: Params,
    x: Any,
    shape: Shape | None = None,
    key: jax.Array | None = None,
    count: int = 10,
    fig: Figure | None = None,
) -> Figure:
    """Show inputs as images, above an autoencoder's reconstructions of them.

    Args:
        objective: The `Objective` of the autoencoder.
        params: The network's parameters.
        x: The inputs, (N, *input_shape).
        shape: The (height, width) of an image. By default, flat inputs are taken as squares.
        key: A random key for the network's first layer, if that adds noise. The noisy inputs are
            then shown in a middle row, and it is they that are reconstructed.
        count: The number of inputs to show, from the start of `x`.
        fig: The figure to draw in. By default, a new one is made.

    Returns:
        The figure.
    """
    net = objective.net
    originals = np.asarray(as_rows("x", x, net.input_shape)[:count], float)
    rows = {"original": originals}
    if key is not None and top_level_nodes(net)[0].is_noise:
        noise = Network(net.layers[:1], net.input_shape)
        rows["noisy"] = np.asarray(noise.apply({}, originals, key))
    rows["rebuilt"] = np.asarray(objective.predict(params, rows.get("noisy", originals)))
    fig = figure(fig, 0.6 + 0.7 * len(originals), 0.8 * len(rows))
    for ax, (label, images) in zip(fig.subplots(len(rows)), rows.items(), strict=True):
        mosaic = _mosaic(_as_images(images, shape), len(images))
        ax.imshow(mosaic, cmap="gray", vmin=originals.min(), vmax=originals.max())
        ax.set(xticks=[], yticks=[], ylabel=label, frame_on=False)
    return fig
