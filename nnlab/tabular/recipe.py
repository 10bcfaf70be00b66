"""A few plain settings, and the network, optimiser and run that they stand for."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params
from nnlab.layers.noise import MaskingNoise
from nnlab.models.autoencoder import autoencoder
from nnlab.models.mlp import mlp
from nnlab.networks.losses import SoftmaxCrossEntropy, SquaredError
from nnlab.networks.objective import Method, Objective
from nnlab.networks.penalties import L1, L2, WeightElimination
from nnlab.tabular.model import TableModel
from nnlab.tabular.problem import Problem
from nnlab.training.fit import evaluate

PENALTIES = {"l2": L2, "l1": L1, "elimination": WeightElimination}
OPTIMIZERS: dict[str, tuple[Callable[..., optax.GradientTransformation], float]] = {
    "adam": (optax.adam, 0.01),
    "adamw": (optax.adamw, 0.01),
    "rmsprop": (optax.rmsprop, 0.003),
    "momentum": (lambda rate: optax.sgd(rate, momentum=0.9), 0.02),
    "sgd": (optax.sgd, 0.1),
}
MAX_PARAMETERS = 200_000_000

_STEPS, _LEAST_EPOCHS = 2760, 15  # the default length of a run; for the digits, 60 epochs


@dataclasses.dataclass(frozen=True)
class Recipe:
    """None stands for a default that suits the problem."""

    layers: tuple[int, ...] = (128,)
    activation: str = "relu"
    code: int = 2
    penalty: str = "l2"
    strength: float = 1e-5
    dropout: float | None = None
    optimizer: str = "adam"
    learning_rate: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    method: Method = "backprop"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("code", "epochs", "batch_size"):
            if getattr(self, name) is not None:
                arguments.count(f"--{name.replace('_', '-')}", getattr(self, name))
        arguments.number("--strength", self.strength)
        arguments.number("--dropout", self.dropout or 0, below=1)
        arguments.number("--learning-rate", self.learning_rate or 0)
        arguments.number("--seed", self.seed, below=2**32)

    def start(self, problem: Problem) -> tuple[Objective, Params]:
        """The objective and the first parameters. In an autoencoder, dropout masks the input."""
        labels, sizes = problem.schema.labels, (problem.train[0].shape[1], *self.layers)
        if problem.schema.task == "autoencoder":
            noise = MaskingNoise(self.dropout) if self.dropout else None
            net = autoencoder(
                (*sizes, self.code), self.activation, noise=noise, code_activation="linear"
            )
        else:
            dropout = (0.2 if labels else 0.0) if self.dropout is None else self.dropout
            net = mlp((*sizes, len(labels) if labels else 1), self.activation, dropout=dropout)
        if net.size > MAX_PARAMETERS:
            raise ValueError(
                f"--layers gives {net.size:,} parameters; the limit is {MAX_PARAMETERS:,}"
            )
        penalty = None if self.penalty == "none" else PENALTIES[self.penalty](self.strength)
        objective = Objective(net, SoftmaxCrossEntropy() if labels else SquaredError(), penalty)
        return objective, jax.jit(net.init)(jax.random.split(jax.random.key(self.seed))[0])

    def fit_settings(self, problem: Problem) -> dict[str, Any]:
        """The arguments for `fit`. The learning rate falls along a cosine."""
        (rows, columns), (build, rate) = problem.train[0].shape, OPTIMIZERS[self.optimizer]
        batch_size = self.batch_size or (32 if rows < 10_000 else 128)
        batches = math.ceil(rows / batch_size)
        epochs = self.epochs or max(_LEAST_EPOCHS, min(1000, _STEPS // batches))
        # A step moves a unit's score by more, the more inputs it has.
        rate = (
            rate * min(1, 64 / columns) ** 0.5 if self.learning_rate is None else self.learning_rate
        )
        return {
            "optimizer": build(optax.cosine_decay_schedule(rate, float(epochs * batches))),
            "epochs": epochs,
            "batch_size": batch_size,
            "key": jax.random.split(jax.random.key(self.seed))[1],
            "method": self.method,
        }


def scores(problem: Problem, model: TableModel, objective: Objective | None) -> dict[str, float]:
    """How the model does on the test rows. An RMSE is in the target's own units."""
    (x, y), task = problem.test, problem.schema.task
    if objective is None or model.params is None:
        rebuilt = model.core.decode(model.core.encode(x))  # type: ignore[union-attr]
        found = {"loss": 0.5 * float(np.square(rebuilt - x, dtype=float).sum(1).mean())}
    else:
        found = evaluate(objective, model.params, problem.test)
    if task != "classification":
        variance = float(y.var(0, dtype=float).sum())
        found |= {"r2": 1 - 2 * found["loss"] / variance} if variance else {}
    if task == "regression":
        found["rmse"] = math.sqrt(2 * found["loss"]) * float(problem.y_scaling.scale[0])
    return {f"test_{name}": value for name, value in found.items()}
