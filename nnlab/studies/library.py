"""Check every layer, loss and penalty that nnlab ships, on the current device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from nnlab._support.arrays import Params, Shape
from nnlab.compilation.precision import at_precision, fuses_attention
from nnlab.gradcheck.function_under_test import precision_notes
from nnlab.gradcheck.numerics import norm
from nnlab.gradcheck.report import Report, Verdict
from nnlab.layers.activations import ACTIVATIONS, GELU, Sigmoid, Tanh
from nnlab.layers.attention import Attention
from nnlab.layers.autodiff import display_name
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
from nnlab.networks.activity import GaussianKL, KLSparsity
from nnlab.networks.cross_entropy import SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnlab.networks.losses import Loss, SquaredError
from nnlab.networks.network import Network
from nnlab.networks.objective import Method, Objective
from nnlab.networks.padded import Padded
from nnlab.networks.penalties import L1, L2, Penalty, WeightElimination
from nnlab.studies.check_layer import check_layer
from nnlab.studies.cross_check import CrossReport, cross_check
from nnlab.studies.precision_study import precision_study

_FORK = Parallel({"a": [Tanh()], "b": []}, "dict")
LAYERS: dict[str, tuple[Layer, Shape]] = {
    "Dense": (Dense(3), (5,)),
    "Dense, no bias": (Dense(3, bias=False), (5,)),
    **{type(layer).__name__: (layer, (5,)) for layer in ACTIVATIONS.values()},
    "Dropout": (Dropout(0.3), (5,)),
    "MaskingNoise": (MaskingNoise(0.3), (5,)),
    "GaussianNoise": (GaussianNoise(0.3), (5,)),
    "SaltPepperNoise": (SaltPepperNoise(0.3), (5,)),
    "Sample": (Sample(), (4,)),
    "Conv2D": (Conv2D(3, (3, 2)), (6, 5, 2)),
    "Conv2D, same, stride 2": (Conv2D(3, 3, stride=2, padding="same"), (6, 5, 9)),
    "Conv2D, dilated, grouped": (Conv2D(4, 2, padding=1, dilation=2, groups=2), (6, 5, 2)),
    "ConvTranspose2D": (ConvTranspose2D(3, 3, stride=2, padding=1, output_padding=1), (3, 2, 2)),
    "MaxPool2D, overlapping": (MaxPool2D(3, 2, 1), (6, 5, 2)),
    "AvgPool2D, overlapping": (AvgPool2D(3, 2, 1), (6, 5, 2)),
    "Upsample2D": (Upsample2D(2), (3, 2, 2)),
    "MaxPool2D": (MaxPool2D(2), (6, 5, 2)),
    "AvgPool2D": (AvgPool2D(2), (6, 5, 2)),
    "Flatten": (Flatten(), (6, 5, 2)),
    "Reshape": (Reshape((2, -1)), (6,)),
    "TakePosition": (TakePosition(-1), (4, 2)),
    "RNN": (RNN(3), (4, 2)),
    "RNN, sequences": (RNN(3, return_sequences=True), (4, 2)),
    "LSTM": (LSTM(3), (4, 2)),
    "LSTM, sequences": (LSTM(3, return_sequences=True), (4, 2)),
    "GRU": (GRU(3), (4, 2)),
    "GRU, sequences": (GRU(3, return_sequences=True), (4, 2)),
    "GRU, reverse": (GRU(3, return_sequences=True, reverse=True), (4, 2)),
    "GELU, approximate": (GELU(approximate=True), (5,)),
    "GlobalAvgPool": (GlobalAvgPool(), (6, 5, 2)),
    "LayerNorm": (LayerNorm(), (5,)),
    "RMSNorm": (RMSNorm(), (5,)),
    "BatchNorm": (BatchNorm(), (5,)),
    "BatchNorm, sequences": (BatchNorm(), (4, 2)),
    "GroupNorm": (GroupNorm(2), (3, 4)),
    "Embedding": (Embedding(5, 3), (4,)),
    "Positions": (Positions(), (4, 2)),
    "Attention": (Attention(2), (3, 4)),
    "Attention, causal, long": (Attention(2, causal=True), (131, 4)),
    "Attention, grouped, rope": (Attention(2, kv_heads=1, rope=100), (3, 4)),
    "Sequential": (Sequential([Dense(3), Tanh()]), (5,)),
    "Residual": (Residual([Tanh()]), (5,)),
    "Parallel": (Parallel([[Dense(3)], []]), (5,)),
    "Parallel, product": (Parallel([[Tanh()], [], [Tanh()]], "product"), (5,)),
    "Select, of a dict": (Sequential([_FORK, Parallel([[Select("a")], [Select("b")]])]), (5,)),
}
LOSSES: tuple[Loss, ...] = (SquaredError(), SigmoidCrossEntropy(), SoftmaxCrossEntropy())
PENALTIES: tuple[Penalty, ...] = (L2(0.1), L1(0.1), WeightElimination(0.1, scale=0.5))
TERMS: dict[str, Penalty] = {"sigmoid1": KLSparsity(0.1, target=0.2), "dense1": GaussianKL(0.1)}
# Each layer, and whether its input is padded.
FUSED: dict[str, tuple[Attention, bool]] = {
    "cuDNN attention": (Attention(2), False),
    "cuDNN attention, causal": (Attention(2, causal=True), False),
    "cuDNN attention, padded": (Attention(2), True),
    "cuDNN attention, causal, grouped, padded": (Attention(4, causal=True, kv_heads=2), True),
}

_BFLOAT16_LIMIT = 3e-2  # rounding gives about 1e-2 here
_FLOAT32_LIMIT = 2e-5  # true float32 gives about 2e-7 here, and TF32 about 5e-4


@dataclasses.dataclass(frozen=True)
class PartCheck:
    """The verdict on one shipped part, with its worst errors."""

    name: str
    kind: str
    verdict: Verdict
    reason: str
    error: float
    numerical_error: float | None = None
    sensitivity: float = 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class SuiteReport(Report):
    """The outcome of `check_library`."""

    columns: ClassVar = {
        "name": "part",
        "kind": "kind",
        "error": "vs jax.grad",
        "numerical_error": "vs numerical",
        "verdict": "verdict",
    }


def check_library() -> SuiteReport:
    """Qualify a device or a JAX release. An error in one part fails that part alone."""
    rows = []
    for name, kind, check in _parts():
        try:
            rows.append(_summarise(name, kind, check()))
        except Exception as error:  # a backend may refuse an operation, and that is a finding
            rows.append(PartCheck(name, kind, "fail", f"{type(error).__name__}: {error}", np.nan))
    rows.append(_float32())
    device = f"jax {jax.__version__} on {jax.devices()[0].device_kind}"
    moved = [f"{note} Only the last row ran on the device." for note in precision_notes(np.float64)]
    return SuiteReport(rows, [device, *moved])


def _parts() -> Iterator[tuple[str, str, Callable[[], CrossReport | float]]]:
    for name, (layer, shape) in LAYERS.items():
        yield name, "layer", functools.partial(check_layer, layer, shape)
    for loss in LOSSES:
        yield type(loss).__name__, "loss", functools.partial(_in_a_network, loss, None)
    smoothed = functools.partial(_in_a_network, SoftmaxCrossEntropy(smoothing=0.1), None)
    yield "SoftmaxCrossEntropy, smoothing", "loss", smoothed
    for penalty in PENALTIES:
        yield (
            type(penalty).__name__,
            "penalty",
            functools.partial(_in_a_network, LOSSES[0], penalty),
        )
    for path, term in TERMS.items():
        yield type(term).__name__, "activity", functools.partial(_with_term, path, term)
    if fuses_attention():
        for name, case in FUSED.items():
            yield display_name(name, True), "device", functools.partial(_fused_error, *case)


def _fused_error(layer: Attention, is_padded: bool) -> float:
    """Return how far cuDNN's gradient is from autodiff's of the plain equations in float32."""
    net, rng = Network([layer], (131, 64)), np.random.default_rng(0)
    objective, params = Objective(net, SquaredError()), net.init(jax.random.key(0))
    x, y = 2 * rng.standard_normal((2, 4, 131, 64), np.float32)
    # Padding at the end, at the start, here and there, and everywhere but at one position.
    t = np.arange(131)
    mask = np.stack([t < 100, t > 40, rng.random(131) < 0.5, t == 7])

    def gradient(method: Method, precision: str) -> list[np.ndarray]:
        def run(params: Params, x: Any) -> Params:
            return objective.value_and_grad(params, x, y, method=method)[1]

        grads = jax.jit(at_precision(run, precision))(params, Padded(x, mask) if is_padded else x)
        return jax.tree.leaves(jax.device_get(grads))

    pairs = zip(gradient("backprop", "bfloat16"), gradient("autodiff", "float32"), strict=True)
    return float(np.max([norm(fused - plain) / norm(plain) for fused, plain in pairs]))


def _with_term(path: str, term: Penalty) -> CrossReport:
    net, x = Network([Dense(4), Sigmoid()], (5,)), np.random.default_rng(0).standard_normal((5, 5))
    objective = Objective(net, LOSSES[0], activity={path: term})
    return cross_check(objective, net.init(jax.random.key(0)), x, x[:, :4])


def _problem(loss: Loss, penalty: Penalty | None, width: int) -> tuple[Objective, Params, Any, Any]:
    hidden, output = (Dense(size, bias_initializer=Uniform(0.5)) for size in (width, 3))
    net, rng = Network([hidden, ACTIVATIONS["tanh"], output], (width,)), np.random.default_rng(0)
    x, y = rng.standard_normal((width, width)), rng.dirichlet(np.ones(3), width)
    return Objective(net, loss, penalty), net.init(jax.random.key(0)), x, y


def _in_a_network(loss: Loss, penalty: Penalty | None) -> CrossReport:
    return cross_check(*_problem(loss, penalty, width=5))


def _summarise(name: str, kind: str, report: CrossReport | float) -> PartCheck:
    if isinstance(report, float):
        reason = f"in bfloat16, its gradient is {report:.1e} from that of the plain equations"
        return PartCheck(name, kind, "pass" if report < _BFLOAT16_LIMIT else "fail", reason, report)
    error, numerical = np.fmax.reduce([(row.error, row.numerical_error) for row in report.rows])
    return PartCheck(
        name, kind, report.verdict, report.reason, error, numerical, report.sensitivity
    )


def _float32() -> PartCheck:
    """The checks above run in float64. Training does not, and a device may cut corners there."""
    study = precision_study(*_problem(LOSSES[0], None, width=64), precisions=["float32"])
    error = float(np.max([row.error for row in study.rows]))
    verdict: Verdict = "pass" if error < _FLOAT32_LIMIT else "fail"
    reason = f"a float32 gradient is {error:.1e} from float64's"
    return PartCheck("float32 gradient", "device", verdict, reason, error)
