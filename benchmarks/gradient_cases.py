"""The scoreboard's cases: an MLP with a hand-written backward pass, right or subtly wrong.

The mathematics is written once, over an array module `xp`, so that JAX and PyTorch run the same.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BATCH = 16
SIZES = {"small": (8, 12), "large": (50, 200)}  # (inputs and outputs, hidden units)
SEEDS = range(5)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    fault: int = 0  # 0 for a right gradient
    activation: str = "tanh"
    depth: int = 4
    weight_scale: float = 1.0
    input_scale: float = 1.0
    loss_scale: float = 1.0
    loss_shift: float = 0.0
    penalty: float = 0.0
    tied: bool = False
    dropout: bool = False
    first_scores: float | None = None  # where one example's first-layer scores are put


FAULTS = [
    Case("the 1/N is missing", 1),
    Case("a square W is not transposed", 2),
    Case("σ′ of the activation, not the score", 3, "sigmoid"),
    Case("a tied weight's second term is missing", 4, tied=True),
    Case("no dropout mask in backward", 5, dropout=True),
    Case("one bias gradient is a mean", 6),
    Case("leaky ReLU's slope is 0 in backward", 7, "leaky"),
    Case("one element has the wrong sign", 8),
    Case("one layer's gradient × 1.001", 9),
    Case("σ′ is 0 where |s| > 4", 10, weight_scale=2),
    Case("an L2 penalty is missing", 11, penalty=1e-4),
    Case("the penalty reaches the biases", 12, penalty=1e-4),
    Case("12 sigmoid layers, the first gradient 0", 13, "sigmoid", depth=12),
    Case("loss × 1e-6, signs flipped", 14, loss_scale=1e-6),
    Case("each δ rounded to float16", 15),
]
CORRECT = [
    Case("tanh"),
    Case("ReLU", activation="relu"),
    Case("ReLU, scores at 0", activation="relu", first_scores=0.0),
    Case("ReLU, scores at 1e-7", activation="relu", first_scores=1e-7),
    Case("ReLU, scores at 1e-5", activation="relu", first_scores=1e-5),
    Case("weights × 10", weight_scale=10),
    Case("inputs × 255", input_scale=255),
    Case("12 sigmoid layers", activation="sigmoid", depth=12),
    Case("loss × 1e-6", loss_scale=1e-6),
    Case("loss + 1e4", loss_shift=1e4),
    Case("loss + 1e8", loss_shift=1e8),
]


def draw(case: Case, size: str, seed: int, dtype: Any) -> tuple[dict, dict]:
    """The parameters, and the data as {"x", "y", "mask"}."""
    rng, (outer, hidden) = np.random.default_rng(seed), SIZES[size]
    widths = [outer, *[hidden] * (case.depth - 1), outer]
    params = {}
    for i, (m, n) in enumerate(itertools.pairwise(widths)):
        params[f"w{i}"] = case.weight_scale * rng.standard_normal((m, n)) / np.sqrt(m)
        params[f"b{i}"] = 0.1 * rng.standard_normal(n)
    if case.tied:
        del params[f"w{case.depth - 1}"]
    x, y = rng.standard_normal((2, BATCH, outer))
    if case.first_scores is not None:  # a row of zeros makes the scores exact in every dtype
        x[0], params["b0"] = 0, np.full(hidden, case.first_scores)
    mask = 2.0 * (rng.random((BATCH, hidden)) < 0.5) if case.dropout else np.ones((BATCH, hidden))
    data = {"x": case.input_scale * x, "y": y, "mask": mask}
    return jax.tree.map(lambda array: array.astype(dtype), (params, data))


def activate(xp: Any, kind: str, s: Any) -> Any:
    if kind in ("relu", "leaky"):
        return xp.where(s > 0, s, (0.01 if kind == "leaky" else 0.0) * s)
    return xp.tanh(s) if kind == "tanh" else 0.5 + 0.5 * xp.tanh(s / 2)


def slope(xp: Any, case: Case, s: Any) -> Any:
    if case.activation in ("relu", "leaky"):
        leak = 0.01 if case.activation == "leaky" and case.fault != 7 else 0.0
        return xp.where(s > 0, xp.ones_like(s), leak * xp.ones_like(s))
    a = activate(xp, case.activation, s)
    if case.fault == 3:
        a = activate(xp, case.activation, a)
    exact = 1 - a * a if case.activation == "tanh" else a * (1 - a)
    return xp.where(abs(s) > 4, 0 * exact, exact) if case.fault == 10 else exact


def weight(params: dict, i: int) -> Any:
    return params[f"w{i}"] if f"w{i}" in params else params["w0"].T


def forward(xp: Any, case: Case, params: dict, data: dict) -> tuple[Any, list, list]:
    """The loss, each layer's input, and each layer's scores."""
    inputs, scores = [data["x"]], []
    for i in range(case.depth):
        scores.append(inputs[i] @ weight(params, i) + params[f"b{i}"][None])
        hidden = activate(xp, case.activation, scores[i])
        inputs.append(hidden * data["mask"] if i == 1 else hidden)
    loss = 0.5 * ((scores[-1] - data["y"]) ** 2).sum() / BATCH
    loss = loss + case.penalty * sum((w**2).sum() for k, w in params.items() if k[0] == "w")
    return case.loss_scale * loss + case.loss_shift, inputs, scores


def backward(xp: Any, case: Case, params: dict, data: dict) -> dict:
    _, inputs, scores = forward(xp, case, params, data)
    fault, grads = case.fault, {}
    delta = (scores[-1] - data["y"]) / (1 if fault == 1 else BATCH)
    for i in reversed(range(case.depth)):
        if fault == 15:
            delta = xp.asarray(xp.asarray(delta, dtype=xp.float16), dtype=delta.dtype)
        grads[f"w{i}"] = inputs[i].T @ delta
        grads[f"b{i}"] = delta.mean(0) if (fault, i) == (6, 1) else delta.sum(0)
        if i:
            delta = delta @ (weight(params, i) if (fault, i) == (2, 1) else weight(params, i).T)
            delta = delta * data["mask"] if i == 2 and fault != 5 else delta
            delta = delta * slope(xp, case, scores[i - 1])
    if case.tied:
        second = grads.pop(f"w{case.depth - 1}").T
        grads["w0"] = grads["w0"] + (0 if fault == 4 else second)
    if fault == 8:
        flat = grads["w1"].reshape(-1)
        grads["w1"] = xp.where(xp.arange(len(flat)) == 41, -flat, flat).reshape(grads["w1"].shape)
    for name in grads:
        if fault != 11 and (name[0] == "w" or fault == 12):
            grads[name] = grads[name] + 2 * case.penalty * params[name]
        factor = {(9, "1"): 1.001, (13, "0"): 0.0}.get((fault, name[1:]), -1 if fault == 14 else 1)
        grads[name] = case.loss_scale * factor * grads[name]
    return grads


def as_jax(case: Case, data: dict) -> Callable[[dict], jax.Array]:
    """The loss with its hand-written backward attached, so that `jax.grad` is the suspect."""

    @jax.custom_vjp
    def loss(params: dict) -> jax.Array:
        return forward(jnp, case, params, data)[0]

    def pull_back(params: dict, delta: jax.Array) -> tuple[dict]:
        return ({k: delta * grad for k, grad in backward(jnp, case, params, data).items()},)

    loss.defvjp(lambda params: (loss(params), params), pull_back)
    return loss


def true_error(case: Case, params: dict, data: dict) -> float:
    """The label: the worst leaf's error against float64 autodiff of the bare forward pass."""
    params, data = jax.tree.map(lambda array: array.astype(np.float64), (params, data))
    with jax.enable_x64(True):
        exact = jax.device_get(jax.grad(lambda p: forward(jnp, case, p, data)[0])(params))
    by_hand = backward(np, case, params, data)
    return max(np.linalg.norm(by_hand[k] - exact[k]) / np.linalg.norm(exact[k]) for k in exact)
