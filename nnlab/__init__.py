"""Neural networks as pure functions, with every gradient computed twice and cross-checked."""

from nnlab import datasets
from nnlab.layers.activations import (
    ELU,
    GELU,
    Activation,
    LeakyReLU,
    Linear,
    ReLU,
    Sigmoid,
    SiLU,
    Softplus,
    Tanh,
)
from nnlab.layers.base import Layer
from nnlab.layers.dense import Dense
from nnlab.layers.initializers import Uniform
from nnlab.layers.noise import Dropout
from nnlab.losses import Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy, SquaredError
from nnlab.models.mlp import mlp
from nnlab.network import Network
from nnlab.objective import Objective, Trace
from nnlab.penalties import L2, Penalty
from nnlab.training.fit import fit
from nnlab.training.result import DivergedError, Result
from nnlab.training.step import State, init_state, step

__version__ = "0.1.0"

__all__ = [
    "ELU",
    "GELU",
    "L2",
    "Activation",
    "Dense",
    "DivergedError",
    "Dropout",
    "Layer",
    "LeakyReLU",
    "Linear",
    "Loss",
    "Network",
    "Objective",
    "Penalty",
    "ReLU",
    "Result",
    "SiLU",
    "Sigmoid",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "Softplus",
    "SquaredError",
    "State",
    "Tanh",
    "Trace",
    "Uniform",
    "datasets",
    "fit",
    "init_state",
    "mlp",
    "step",
]
