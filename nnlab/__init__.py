"""Neural networks as pure functions, with every gradient computed twice and cross-checked."""

from nnlab import datasets, testing
from nnlab.checking.check_grad import check_grad
from nnlab.checking.check_layer import check_layer
from nnlab.checking.cross_check import cross_check
from nnlab.checking.flow import gradient_flow
from nnlab.checking.precision import precision_study
from nnlab.checking.report import Report
from nnlab.checking.taylor import taylor_test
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
from nnlab.training.metrics import evaluate
from nnlab.training.result import DivergedError, GradientCheckError, Result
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
    "GradientCheckError",
    "Layer",
    "LeakyReLU",
    "Linear",
    "Loss",
    "Network",
    "Objective",
    "Penalty",
    "ReLU",
    "Report",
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
    "check_grad",
    "check_layer",
    "cross_check",
    "datasets",
    "evaluate",
    "fit",
    "gradient_flow",
    "init_state",
    "mlp",
    "precision_study",
    "step",
    "taylor_test",
    "testing",
]
