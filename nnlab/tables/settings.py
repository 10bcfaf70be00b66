"""The training options of `nnlab train`, and the network and the optimiser that they stand for."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params
from nnlab.compilation.cache import bounded_jit
from nnlab.compilation.programs import run_once, trace_program
from nnlab.layers.noise import MaskingNoise
from nnlab.models.autoencoder import autoencoder
from nnlab.models.mlp import mlp
from nnlab.networks.cross_entropy import SoftmaxCrossEntropy
from nnlab.networks.losses import SquaredError
from nnlab.networks.objective import Method, Objective
from nnlab.networks.penalties import L1, L2, WeightElimination
from nnlab.tables.problem import Data, Problem
from nnlab.tables.splits import stratified_holdout

PENALTIES = {"l2": L2, "l1": L1, "elimination": WeightElimination}
# Each optimiser, with its default learning rate.
OPTIMIZERS: dict[str, tuple[Callable[..., optax.GradientTransformation], float]] = {
    "adam": (optax.adam, 0.01),
    "adamw": (optax.adamw, 0.01),
    "rmsprop": (optax.rmsprop, 0.003),
    "momentum": (lambda rate: optax.sgd(rate, momentum=0.9), 0.02),
    "sgd": (optax.sgd, 0.1),
}
MAX_PARAMETERS = 200_000_000

_DEFAULT_STEPS, _MAX_STEPS, _MIN_EPOCHS = 2760, 30_000, 15
_VALIDATION_SHARE, _MAX_VALIDATION_ROWS, _MIN_ROWS_TO_VALIDATE = 0.15, 10_000, 40
_PATIENCE_SHARE, _MIN_PATIENCE = 0.3, 5  # the default patience, as a share of the epochs
_OUTPUT_SCALE = 0.1  # of the last layer's initial weights


@dataclasses.dataclass(frozen=True)
class TrainingSettings:
    """The options of `nnlab train` that concern the model and its training, named after the flags.

    `nnlab train --help` describes them. None stands for a default that depends on the problem.
    """

    layers: tuple[int, ...] = (128,)
    activation: str = "relu"
    code: int = 2
    penalty: str = "l2"
    strength: float = 1e-5
    dropout: float | None = None
    optimizer: str = "adam"
    learning_rate: float | None = None
    epochs: int | None = None
    patience: int | None = None
    batch_size: int | None = None
    method: Method = "backprop"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in {"code": 1, "epochs": 1, "batch_size": 1, "patience": 0}.items():
            if getattr(self, name) is not None:
                arguments.count(f"`{name}`", getattr(self, name), minimum)
        arguments.number("`strength`", self.strength)
        arguments.number("`dropout`", self.dropout or 0, below=1)
        arguments.number("`learning_rate`", self.learning_rate or 0)
        arguments.number("`seed`", self.seed, below=2**32)

    def init(self, problem: Problem) -> tuple[Objective, Params]:
        """The objective and the initial parameters. In an autoencoder, dropout masks the input."""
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
                f"`layers` gives {net.size:,} parameters; the limit is {MAX_PARAMETERS:,}"
            )
        penalty = None if self.penalty == "none" else PENALTIES[self.penalty](self.strength)
        objective = Objective(net, SoftmaxCrossEntropy() if labels else SquaredError(), penalty)

        def init_params(key: jax.Array) -> Params:
            params = net.init(key)
            if problem.schema.task != "autoencoder":
                # A few hundred rows are too few to unlearn a random initial function, so the
                # network starts close to a constant.
                params[f"dense{len(sizes)}"]["w"] *= _OUTPUT_SCALE
            return params

        key, _ = _keys(np.uint32(self.seed))
        return objective, run_once(trace_program(init_params, key), key)

    def fit_arguments(self, problem: Problem) -> dict[str, Any]:
        """The keyword arguments for `fit`. The learning rate follows a cosine decay."""
        data, validation = self._split(problem)
        rows, inputs = data[0].shape
        batch_size = self.batch_size or (32 if rows < 10_000 else 128)
        batches = math.ceil(rows / batch_size)
        epochs = max(_MIN_EPOCHS, min(1000, _DEFAULT_STEPS // batches))
        if validation is not None:  # with early stopping, a run of cheap steps may be longer
            epochs = max(epochs, min(100, _MAX_STEPS * 64 // max(64, inputs) // batches))
        epochs = self.epochs or epochs
        patience = self.patience or max(_MIN_PATIENCE, round(epochs * _PATIENCE_SHARE))

        make_optimizer, rate = OPTIMIZERS[self.optimizer]
        # The more inputs a unit has, the more one step changes its output.
        rate *= min(1, 64 / inputs) ** 0.5
        if validation is not None:  # a small table would overfit within the first few epochs
            rate *= min(1, max(0.1, rows / 2000)) ** 0.5
        if self.learning_rate is not None:
            rate = self.learning_rate
        return {
            "data": data,
            "validation": validation,
            "patience": None if validation is None else patience,
            "optimizer": make_optimizer(optax.cosine_decay_schedule(rate, float(epochs * batches))),
            "epochs": epochs,
            "batch_size": batch_size,
            "key": _keys(np.uint32(self.seed))[1],
            "method": self.method,
        }

    def _split(self, problem: Problem) -> tuple[Data, Data | None]:
        """The rows to train on, and the validation rows for early stopping, if there are any."""
        x, y = problem.train
        by_default = (
            self.patience is None and self.epochs is None and len(x) >= _MIN_ROWS_TO_VALIDATE
        )
        if not (self.patience or (by_default and problem.schema.task != "autoencoder")):
            return problem.train, None
        mask = stratified_holdout(
            y, min(_VALIDATION_SHARE, _MAX_VALIDATION_ROWS / len(x)), self.seed
        )
        return ((x[~mask], y[~mask]), (x[mask], y[mask])) if mask.any() else (problem.train, None)


@functools.partial(bounded_jit, expected_calls=1)
def _keys(seed: jax.Array) -> tuple[jax.Array, ...]:
    """One random key for the initial parameters, and one for training."""
    return tuple(jax.random.split(jax.random.key(seed)))
