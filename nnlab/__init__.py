"""Neural networks as pure functions, with every gradient computed twice and cross-checked."""

import importlib
from typing import Any

from nnlab._support import interrupts as _interrupts

if _interrupts.is_nnlab_command():  # Python can lose a Ctrl-C during the slow imports below
    _interrupts.exit_on_interrupt()

from nnlab import bench, curvature, datasets, testing
from nnlab.gradcheck.audit.audit import audit
from nnlab.gradcheck.audit.report import AuditReport, Finding
from nnlab.gradcheck.check_grad import GradReport, check_grad
from nnlab.gradcheck.compare import CompareReport, compare
from nnlab.gradcheck.debug_nans import debug_nans
from nnlab.gradcheck.doubts import Doubt
from nnlab.gradcheck.from_torch import from_torch
from nnlab.gradcheck.origins.origin import Origin
from nnlab.gradcheck.report import Report
from nnlab.gradcheck.taylor import TaylorTest, taylor_test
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
from nnlab.layers.attention import Attention
from nnlab.layers.autodiff import AutodiffLayer
from nnlab.layers.base import Layer
from nnlab.layers.containers import Parallel, Residual, Sequential
from nnlab.layers.convolution import Conv2D, ConvTranspose2D
from nnlab.layers.dense import Dense
from nnlab.layers.embedding import Embedding, Positions
from nnlab.layers.initializers import Uniform
from nnlab.layers.noise import Dropout, GaussianNoise, MaskingNoise, SaltPepperNoise, Sample
from nnlab.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from nnlab.layers.pooling import AvgPool2D, GlobalAvgPool, MaxPool2D
from nnlab.layers.recurrent import GRU, LSTM, RNN
from nnlab.layers.reshape import Flatten, Reshape, Select, TakePosition, Upsample2D
from nnlab.models.autoencoder import (
    autoencoder,
    decode,
    denoiser,
    encode,
    encoder,
    reconstruction_error,
)
from nnlab.models.clipping import clip_per_example
from nnlab.models.compose import stack
from nnlab.models.constraints import keep_zeros, max_norm, proximal_l1, prune, sparsity
from nnlab.models.generate import generate
from nnlab.models.mlp import mlp
from nnlab.models.pca import PCA, pca
from nnlab.models.pretrain import pretrain
from nnlab.models.storage import load, save
from nnlab.models.subspaces import ordered_components, principal_angles
from nnlab.models.transformer import transformer
from nnlab.networks.activity import GaussianKL, KLSparsity
from nnlab.networks.cross_entropy import SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnlab.networks.losses import Loss, SquaredError
from nnlab.networks.network import Network
from nnlab.networks.objective import Objective
from nnlab.networks.padded import Padded
from nnlab.networks.penalties import L1, L2, Penalty, WeightElimination
from nnlab.networks.trace import Trace
from nnlab.studies.check_layer import LayerReport, check_layer
from nnlab.studies.cross_check import CrossReport, cross_check
from nnlab.studies.flow import GradientFlow, gradient_flow
from nnlab.studies.precision_study import PrecisionStudy, precision_study
from nnlab.training.evaluation import evaluate
from nnlab.training.fit import fit
from nnlab.training.fit_many import fit_many
from nnlab.training.result import DivergedError, GradientCheckError, Result, Results
from nnlab.training.step import State, init_state, step

__version__ = "0.3.0"

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "L1",
    "L2",
    "LSTM",
    "PCA",
    "RNN",
    "Activation",
    "Attention",
    "AuditReport",
    "AutodiffLayer",
    "AvgPool2D",
    "BatchNorm",
    "CompareReport",
    "Conv2D",
    "ConvTranspose2D",
    "CrossReport",
    "Dense",
    "DivergedError",
    "Doubt",
    "Dropout",
    "Embedding",
    "Finding",
    "Flatten",
    "GaussianKL",
    "GaussianNoise",
    "GlobalAvgPool",
    "GradReport",
    "GradientCheckError",
    "GradientFlow",
    "GroupNorm",
    "KLSparsity",
    "Layer",
    "LayerNorm",
    "LayerReport",
    "LeakyReLU",
    "Linear",
    "Loss",
    "MaskingNoise",
    "MaxPool2D",
    "Network",
    "Objective",
    "Origin",
    "Padded",
    "Parallel",
    "Penalty",
    "Positions",
    "PrecisionStudy",
    "RMSNorm",
    "ReLU",
    "Report",
    "Reshape",
    "Residual",
    "Result",
    "Results",
    "SaltPepperNoise",
    "Sample",
    "Select",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "Softplus",
    "SquaredError",
    "State",
    "TakePosition",
    "Tanh",
    "TaylorTest",
    "Trace",
    "Uniform",
    "Upsample2D",
    "WeightElimination",
    "audit",
    "autoencoder",
    "bench",
    "check_grad",
    "check_layer",
    "clip_per_example",
    "compare",
    "cross_check",
    "curvature",
    "datasets",
    "debug_nans",
    "decode",
    "denoiser",
    "encode",
    "encoder",
    "evaluate",
    "fit",
    "fit_many",
    "from_torch",
    "generate",
    "gradient_flow",
    "init_state",
    "keep_zeros",
    "load",
    "max_norm",
    "mlp",
    "ordered_components",
    "pca",
    "precision_study",
    "pretrain",
    "principal_angles",
    "proximal_l1",
    "prune",
    "reconstruction_error",
    "save",
    "sparsity",
    "stack",
    "step",
    "taylor_test",
    "testing",
    "transformer",
]


def __getattr__(name: str) -> Any:
    if name == "plot":  # which loads matplotlib, so only on demand
        return importlib.import_module("nnlab.plot")
    raise AttributeError(f"module 'nnlab' has no attribute {name!r}")
