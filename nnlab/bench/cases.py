"""What the suite times, and how much work each case is."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax

from nnlab._support import arguments
from nnlab.compilation.precision import PRECISIONS, Precision
from nnlab.layers.activations import SiLU, Tanh
from nnlab.layers.attention import Attention
from nnlab.layers.base import Layer
from nnlab.layers.containers import Residual
from nnlab.layers.convolution import Conv2D
from nnlab.layers.dense import Dense
from nnlab.layers.normalization import BatchNorm
from nnlab.layers.pooling import AvgPool2D, GlobalAvgPool
from nnlab.layers.recurrent import LSTM
from nnlab.layers.reshape import Flatten
from nnlab.models.autoencoder import autoencoder
from nnlab.models.mlp import mlp
from nnlab.models.transformer import transformer
from nnlab.networks.cross_entropy import SoftmaxCrossEntropy
from nnlab.networks.losses import SquaredError
from nnlab.networks.network import Network
from nnlab.networks.nodes import nodes_with_params
from nnlab.networks.objective import METHODS, Objective

WORKS = ("forward", "backprop", "autodiff", "step", "norms", "fit", "scan")
SEQUENCES = ("transformer", "gpt2", "lstm", "attention")
_MODELS = ("mlp", "autoencoder", "conv", "resnet", "pca", *SEQUENCES)
_VOCABULARY, _HEADS = 256, 4
_GPT2_VOCABULARY, _GPT2_HEAD_SIZE = 50_257, 64


@dataclasses.dataclass(frozen=True)
class Case:
    """One computation for `run` to time.

    Attributes:
        model: "mlp", "autoencoder", "conv", "resnet", "transformer", "gpt2", "lstm", "attention" or
            "pca". "resnet" has four stages of `depth` blocks, on images of 32 × 32. "gpt2" is
            "transformer" with GPT-2's 50,257 tokens and heads of 64 units.
        work: What is timed. "forward" is the network's output, "backprop" and "autodiff" are the
            gradient by either method, and "norms" is the norm of each example's gradient. "step" is
            one call of `nnlab.step` with Adam, "fit" is one step inside `nnlab.fit`, and "scan" is
            one step of a plain `jax.grad` scan. PCA allows only "fit".
        mode: "eager", "jit", or "vmap", which runs `members` networks at once. "fit" and "scan"
            cannot be eager.
        width: The units of a layer, the channels of a convolution, or the columns for PCA.
        depth: The number of hidden layers or blocks.
        batch: The number of examples in a batch, or of rows for PCA.
        members: The number of networks. More than one needs the mode "vmap".
        devices: The number of devices. More than one needs the work "fit".
        precision: The precision of the matmuls: "float32", "tensorfloat32" or "bfloat16".
        sweep: The name of the series that the case belongs to. If it names a size, such as "width",
            `nnlab.plot.scaling` draws the series along that size.
        length: The length of the sequences, for the models that take sequences.

    Examples:
        >>> Case(work="forward", width=8, depth=1, batch=4).cost()
        (1152, 776)
    """

    model: str = "mlp"
    work: str = "backprop"
    mode: str = "jit"
    width: int = 256
    depth: int = 2
    batch: int = 128
    members: int = 1
    devices: int = 1
    precision: Precision = "float32"
    sweep: str = "work"
    length: int = 1

    def __post_init__(self) -> None:
        arguments.choice("model", self.model, _MODELS)
        arguments.choice("work", self.work, ("fit",) if self.model == "pca" else WORKS)
        modes: tuple[str, ...]
        if self.members > 1:
            modes = ("vmap",)
        elif self.work in ("fit", "scan"):
            modes = ("jit", "vmap")
        else:
            modes = ("eager", "jit", "vmap")
        arguments.choice("mode, for this work and these members,", self.mode, modes)
        arguments.choice("precision", self.precision, PRECISIONS)
        for name in ("width", "depth", "batch", "members", "devices", "length"):
            arguments.count(name, getattr(self, name))
        can_split = self.work == "fit" and self.model != "pca"
        if self.devices > (len(jax.local_devices()) if can_split else 1):
            raise ValueError(
                f'devices is {self.devices}; that needs work="fit" and as many devices'
            )

    def objective(self) -> Objective:
        """Build the network and the loss that this case times. It does not apply to PCA.

        The activations are smooth, so that no kink adds to the measured error of the gradient.

        Returns:
            An `Objective`.
        """
        width, depth = self.width, self.depth
        if self.model == "autoencoder":
            return Objective(
                autoencoder([max(1, width >> i) for i in range(depth + 1)]), SquaredError()
            )
        if self.model == "mlp":
            return Objective(mlp([width] * (depth + 1) + [10]), SoftmaxCrossEntropy())
        if self.model == "resnet":
            return Objective(_resnet(width, depth), SoftmaxCrossEntropy())
        if self.model == "gpt2":
            heads = width // _GPT2_HEAD_SIZE if width % _GPT2_HEAD_SIZE == 0 else 1
            net = transformer(_GPT2_VOCABULARY, self.length, width, depth, heads)
            return Objective(net, SoftmaxCrossEntropy())
        heads, shape = math.gcd(width, _HEADS), (self.length, width)
        if self.model == "transformer":
            net = transformer(_VOCABULARY, self.length, width, depth, heads)
            return Objective(net, SoftmaxCrossEntropy())
        if self.model in SEQUENCES:
            layer = LSTM(width, True) if self.model == "lstm" else Attention(heads, causal=True)
            return Objective(Network([*[layer] * depth, Dense(10)], shape), SoftmaxCrossEntropy())
        body = [Conv2D(width, 3, padding="same"), Tanh()] * depth
        net = Network([*body, AvgPool2D(4), Flatten(), Dense(10)], (16, 16, 3))
        return Objective(net, SoftmaxCrossEntropy())

    def cost(self) -> tuple[int, int]:
        """Count the work that the mathematics needs for one call, or for one step of a loop.

        Returns:
            The pair (floating-point operations, bytes that must be read or written). A multiply-add
            counts as two operations.
        """
        if self.model == "pca":
            return self.batch * self.width**2, 4 * self.batch * self.width
        net = self.objective().net
        nodes = (node for node in nodes_with_params(net) if not node.layer.buffers)
        by_layer = [node.multiply_adds for node in nodes if node.multiply_adds]
        # For each matmul, the backward pass has one for δ and one for the weights' gradient.
        multiply_adds = sum(by_layer) * {"forward": 1, "norms": 2}.get(self.work, 3)
        if self.work != "forward" and self.model not in SEQUENCES:
            multiply_adds -= by_layer[0]  # the gradient of the input is not needed
        # How often the parameters, their gradients or Adam's moments are read or written.
        passes = {"forward": 1, "norms": 1, "backprop": 2, "autodiff": 2}.get(self.work, 6)
        elements = self.members * passes * net.size + self.batch * math.prod(net.input_shape)
        return 2 * multiply_adds * self.batch * self.members, 4 * elements


def _resnet(width: int, depth: int) -> Network:
    """At width 64 and depth 2 this is ResNet-18 for CIFAR-10, with SiLU in place of ReLU."""

    def conv(channels: int, size: int = 3, stride: int = 1) -> list[Layer]:
        return [Conv2D(channels, size, stride, padding=size // 2, bias=False), BatchNorm()]

    layers = [*conv(width), SiLU()]
    for stage, block in itertools.product(range(4), range(depth)):
        channels, stride = width << stage, 2 if stage and not block else 1
        main = [*conv(channels, 3, stride), SiLU(), *conv(channels)]
        layers += [Residual(main, conv(channels, 1, 2)) if stride > 1 else Residual(main), SiLU()]
    return Network([*layers, GlobalAvgPool(), Dense(10)], (32, 32, 3))


def default_cases(peak: float, quick: bool) -> Iterator[Case]:
    """Yield the default suite. Sizes grow until a call would take too long at `peak` FLOP/s.

    On an accelerator, a case's time is almost all compilation. So the quick suite has about 30
    cases at any rate, and of each sweep it takes only the ends.
    """
    max_seconds, is_fast = 0.02 if quick else 0.15, peak >= 5e12

    def size_sweep(
        name: str, start: int, stop: int, *bases: Case, sweep: str | None = None
    ) -> Iterator[Case]:
        """Yield each base case with its field `name` growing from `start` to at most `stop`."""
        for base in bases:
            cases, size = list[Case](), start
            while size <= stop:
                case = dataclasses.replace(base, sweep=sweep or name, **{name: size})  # type: ignore[arg-type]
                if cases and case.cost()[0] > max_seconds * peak:
                    break
                cases, size = [*cases, case], 4 * size
            yield from _ends(cases) if quick else cases

    # The headline cases come first, in case the run is cut short.
    yield from _whole_models(is_fast, ("bfloat16",) if quick else ("bfloat16", "tensorfloat32"))
    for work in WORKS[:5]:
        modes = ("jit",) if quick and work != "backprop" else ("eager", "jit")
        yield from (Case(work=work, mode=mode) for mode in modes)
    sizes = ((32, 32), (256, 128), (1024, 256), (4096, 512))[: 3 if quick else 4]
    loops = [Case(work="fit", width=width, batch=batch, sweep="loop") for width, batch in sizes]
    loops = [case for case in loops if case is loops[0] or case.cost()[0] <= max_seconds * peak]
    for case in _ends(loops) if quick else loops:
        yield from (case, dataclasses.replace(case, work="scan"))
    large = 4096 if quick else 8192
    wide = Case(width=large if is_fast else 1024, batch=large if is_fast else 256)
    yield from (dataclasses.replace(wide, precision=each, sweep="precision") for each in PRECISIONS)
    for work in METHODS:
        for model, depth in (("transformer", 1 if quick else 4), ("lstm", 1)):
            base = Case(model, work, width=64, depth=depth, batch=16, length=64)
            yield from size_sweep("width", 64, 64 if quick else 4096, base, sweep="model")
        base = Case("attention", work, width=64, depth=1, batch=2)
        yield from size_sweep("length", 1024 if quick else 64, 1024 if quick else 16_384, base)
    pca = Case("pca", "fit", batch=16_384)
    yield from size_sweep("width", 64, 64 if quick else 4096, pca, sweep="model")
    works = ("backprop",) if quick else ("forward", "backprop", "autodiff")
    mlps = [Case(work=work) for work in works]
    yield from size_sweep("width", 16, 4096 if quick else 65_536, *mlps)
    yield from size_sweep("batch", 1, 1 << (16 if quick else 22), *mlps)
    looped = () if quick else ("fit",)
    small = (Case(work=work, mode="vmap", width=8, batch=8) for work in (*works[:2], *looped))
    yield from size_sweep("members", 4, 65_536 if is_fast and not quick else 1024, *small)
    if not quick:
        yield from size_sweep("depth", 1, 16, *mlps)
        for work in (*works, "norms", "fit"):
            yield Case("autoencoder", work, sweep="model")
            yield Case("conv", work, width=16, batch=32, sweep="model")
        yield Case("transformer", "norms", width=64, batch=16, length=64, sweep="model")
        yield from size_sweep("width", 64, 1024, Case("conv", batch=32), sweep="model")
        yield from size_sweep("width", 1024, 16_384, Case("autoencoder", "step"), sweep="model")
    if (available := len(jax.local_devices())) > 1:
        counts = sorted({1 << i for i in range(available.bit_length())} | {available})
        split = dataclasses.replace(wide, work="fit", width=large if is_fast else 512)
        for count in _ends(counts) if quick else counts:
            yield dataclasses.replace(split, devices=count, sweep="devices")


def _whole_models(is_fast: bool, precisions: tuple[Precision, ...]) -> Iterator[Case]:
    """Yield training steps of GPT-2 and ResNet-18, or of small versions for a slow device."""
    if is_fast:
        gpt2 = Case("gpt2", "step", width=768, depth=12, batch=8, length=1024)
        resnet = Case("resnet", "step", width=64, depth=2, batch=256)
    else:
        gpt2 = Case("gpt2", "step", width=64, depth=1, batch=2, length=64)
        resnet = Case("resnet", "step", width=8, depth=1, batch=16)
        precisions = ("float32",)
    for precision, case in itertools.product(precisions, (gpt2, resnet)):
        yield dataclasses.replace(case, precision=precision, sweep="model")


def _ends(items: list[Any]) -> list[Any]:
    return items[:1] + items[1:][-1:]
