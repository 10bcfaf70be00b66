"""The public functions that no other script times, each beside what one would use without it.

    python benchmarks/feature_speed.py [WORD ...] [--sizes small large] [--rounds 5]

Each is called as its documentation shows, warm, on a small and on a large input. An option of `fit`
is timed beside the same `fit` without it. Only the rows whose names hold one of the words are run.
The method is that of training_speed.py.
"""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.test_util
import numpy as np
import optax
import scipy.linalg
import scipy.sparse.linalg
import sklearn.decomposition
import torch
import torch.nn.utils.prune
from jax.flatten_util import ravel_pytree
from torch import nn
from training_speed import race, seconds, torch_device

import nnlab
from nnlab import curvature

KEY, RNG, LOSS = jax.random.key(0), np.random.default_rng(0), nnlab.SoftmaxCrossEntropy()


class Size(NamedTuple):
    """An MLP, its data, and the length of a sequence."""

    widths: tuple[int, ...]
    rows: int
    batch: int
    length: int

    def problem(self, rows=None, **options):
        """The objective, its parameters, x and y."""
        net, rows = nnlab.mlp(self.widths, "relu", **options), rows or self.rows
        x = RNG.standard_normal((rows, self.widths[0]), np.float32)
        return nnlab.Objective(net, LOSS), net.init(KEY), x, RNG.integers(10, size=rows)


SIZES = {
    "small": Size((20, 48, 24, 10), 3_000, 24, 24),
    "large": Size((600, 900, 300, 10), 12_000, 200, 300),
}


def torch_mlp(widths):
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1].to(torch_device())


def tensor(array):
    return torch.as_tensor(array, device=torch_device())


def plain_loss(params, x, y):
    *hidden, last = params.values()
    for layer in hidden:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return optax.softmax_cross_entropy_with_integer_labels(x @ last["w"] + last["b"], y).mean()


def inference(size):
    objective, params, x, y = size.problem()
    module = torch_mlp(size.widths).requires_grad_(False)

    def torch_metrics():
        logits = module(tensor(x))
        accuracy = (logits.argmax(1) == tensor(y)).float().mean()
        return nn.functional.cross_entropy(logits, tensor(y)).item(), accuracy.item()

    yield "init", lambda: objective.net.init(KEY), "PyTorch", lambda: torch_mlp(size.widths)
    predict = functools.partial(objective.predict, params, x)
    yield "predict", predict, "PyTorch", lambda: module(tensor(x)).softmax(1)
    yield "evaluate", lambda: nnlab.evaluate(objective, params, (x, y)), "PyTorch", torch_metrics
    edited = functools.partial(objective.net.apply, params, x, edits={"relu1": lambda h: 0 * h})
    yield "apply with edits", edited, "no edits", lambda: objective.net.apply(params, x)


def gradients(size):
    objective, *inputs = size.problem(size.batch)
    (params, x, y), adam = jax.device_put(inputs), optax.adam(1e-3)
    state, gradient = nnlab.init_state(params, adam), jax.jit(jax.grad(plain_loss))

    @jax.jit
    def plain_step(params, moments, x, y):
        updates, moments = adam.update(gradient(params, x, y), moments)
        return optax.apply_updates(params, updates), moments

    peer = "jitted optax", functools.partial(plain_step, params, adam.init(params), x, y)
    step = functools.partial(nnlab.step, objective, adam)
    yield "step", functools.partial(step, state, x, y), *peer
    yield "step under jit", functools.partial(jax.jit(step), state, x, y), *peer
    few = params, x[:24], y[:24]
    each = functools.partial(jax.jit(jax.vmap(gradient, (None, 0, 0))), *few)
    yield "per_example_grads", lambda: objective.per_example_grads(*few), "vmap(grad)", each
    for study in (nnlab.gradient_flow, nnlab.precision_study):
        ours = functools.partial(study, objective, params, x, y)
        yield study.__name__, ours, "one gradient", lambda: gradient(params, x, y)


def checks(size):
    objective, params, x, y = size.problem(8)
    f = functools.partial(plain_loss, x=x, y=y)

    def by_jax():
        jax.test_util.check_grads(f, (params,), 1, ["rev"], atol=1e9)

    rows = {
        "cross_check": lambda: nnlab.cross_check(objective, params, x, y),
        "check_layer": lambda: nnlab.check_layer(nnlab.Dense(size.widths[1]), size.widths[:1]),
        "compare": lambda: nnlab.compare(lambda p: objective.value(p, x, y), f, params),
        "taylor_test": lambda: nnlab.taylor_test(f, params),
    }
    for name, ours in rows.items():
        yield name, ours, "JAX's check_grads", by_jax


def fit_options(size):
    objective, params, x, y = size.problem()
    net, adam, epochs = objective.net, optax.adam(1e-3), max(1, 24_000 // size.rows // 2)

    def fit(objective=objective, data=(x, y), optimizer=adam, **options):
        settings = {"optimizer": optimizer, "epochs": epochs, "batch_size": size.batch}
        return nnlab.fit(objective, params, data, **settings, **options).params

    def checkpointed():
        with tempfile.TemporaryDirectory() as folder:
            return fit(checkpoint=Path(folder, "run.safetensors"))

    def chained(constraint):
        return {"optimizer": optax.chain(adam, constraint)}

    options = {
        "validation": {"validation": (x[: size.rows // 5], y[: size.rows // 5])},
        "ema": {"ema": 0.99},
        "weights": {"data": (x, y, RNG.random(size.rows, np.float32))},
        "every_step": {"every_step": True},
        "callback": {"callback": lambda *_: None},
        "autodiff": {"method": "autodiff"},
        "bfloat16": {"precision": "bfloat16"},
        "stream": {"stream": True},
        "dropout": {"objective": size.problem(1, dropout=0.2)[0]},
        "L2": {"objective": nnlab.Objective(net, LOSS, nnlab.L2(1e-4))},
        "elimination": {"objective": nnlab.Objective(net, LOSS, nnlab.WeightElimination(1e-4))},
        "max_norm": chained(nnlab.max_norm(net, 3.0)),
        "keep_zeros": chained(nnlab.keep_zeros(net)),
        "proximal_l1": chained(nnlab.proximal_l1(net, 1e-4, 1e-3)),
    }
    for name, option in options.items():
        yield f"fit with {name}", functools.partial(fit, **option), "without", fit
    yield "fit with checkpoint", checkpointed, "without", fit


def autoencoders(size):
    (*_, x, _), widths = size.problem(), size.widths
    net = nnlab.autoencoder(widths, "relu")
    params, encoder = net.init(KEY), torch_mlp(widths).requires_grad_(False)
    whole = nn.Sequential(encoder, torch_mlp(widths[::-1])).requires_grad_(False)
    yield "encode", lambda: nnlab.encode(net, params, x), "PyTorch", lambda: encoder(tensor(x))
    yield (
        "reconstruction_error",
        lambda: nnlab.reconstruction_error(net, params, x),
        "PyTorch",
        lambda: (whole(tensor(x)) - tensor(x)).square().sum(1),
    )
    objective = nnlab.Objective(net, nnlab.SquaredError())
    settings = {"optimizer": optax.adam(1e-3), "epochs": 1, "batch_size": size.batch, "key": KEY}
    yield (
        "pretrain",
        lambda: nnlab.pretrain(net, params, x, **settings),
        "fit of the whole",
        lambda: nnlab.fit(objective, params, (x, x), **settings).params,
    )


def subspaces(size):
    *_, x, _ = size.problem()
    k = size.widths[0] // 4
    ours, theirs = nnlab.pca(x, k), sklearn.decomposition.PCA(k).fit(x)
    z = theirs.transform(x)
    yield "PCA.encode", lambda: ours.encode(x), "scikit-learn", lambda: theirs.transform(x)
    yield "PCA.decode", lambda: ours.decode(z), "scikit-learn", lambda: theirs.inverse_transform(z)
    a, b = RNG.standard_normal((2, *ours.components.shape))
    by_scipy = functools.partial(
        scipy.linalg.subspace_angles, *(max(m, m.T, key=len) for m in (a, b))
    )
    yield "principal_angles", lambda: nnlab.principal_angles(a, b), "SciPy", by_scipy


def weights(size):
    objective, params, *_ = size.problem(1)
    net, module = objective.net, torch_mlp(size.widths)
    matrices = [(layer, "weight") for layer in module[::2]]

    def torch_prune():
        nn.utils.prune.global_unstructured(matrices, nn.utils.prune.L1Unstructured, amount=0.7)
        for matrix in matrices:
            nn.utils.prune.remove(*matrix)

    def torch_sparsity():
        return sum((layer.weight == 0).sum().item() for layer, _ in matrices)

    yield "sparsity", lambda: nnlab.sparsity(net, params), "PyTorch", torch_sparsity
    yield "prune", lambda: nnlab.prune(net, params, 0.7), "PyTorch", torch_prune
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "a.safetensors"), Path(folder, "b.pt")
        save = functools.partial(nnlab.save, ours, net, params)
        torch_save = functools.partial(torch.save, module.state_dict(), theirs)
        save(), torch_save()
        yield "save", save, "PyTorch", torch_save
        yield "load", lambda: nnlab.load(ours), "PyTorch", lambda: torch.load(theirs)


def spectra(size):
    objective, params, x, y = size.problem(size.batch)
    hessian, (flat, unravel) = curvature.hessian(objective, params, (x, y)), ravel_pytree(params)
    product = jax.jit(lambda v: ravel_pytree(hessian(unravel(v)))[0])
    operator = scipy.sparse.linalg.LinearOperator((flat.size,) * 2, product, dtype=np.float32)
    yield (
        "eigenvalues",
        lambda: curvature.eigenvalues(hessian, params, 5),
        "SciPy's eigsh",
        lambda: scipy.sparse.linalg.eigsh(operator, 5, which="LA", tol=1e-5)[0],
    )
    yield (
        "spectral_density",
        lambda: curvature.spectral_density(hessian, params, KEY, steps=32, probes=1),
        "its products",
        lambda: [product(flat) for _ in range(32)][-1],
    )
    kfac = curvature.kfac(objective, params, (x, y))
    yield "K-FAC's solve", lambda: kfac.solve(params, 0.01), "one product", lambda: product(flat)


def sequences(size):
    width = size.widths[-2] // 12 * 4
    x = RNG.standard_normal((8, size.length, width), np.float32)
    mask = np.arange(size.length) < RNG.integers(size.length // 2, size.length, (8, 1))
    for layers in ([nnlab.LSTM(width)], [nnlab.Attention(2), nnlab.GlobalAvgPool()]):
        net = nnlab.Network([*layers, nnlab.Dense(10)], x.shape[1:])
        gradient = functools.partial(nnlab.Objective(net, LOSS).value_and_grad, net.init(KEY))
        ours, peer = (
            functools.partial(gradient, a, np.arange(8)) for a in (nnlab.Padded(x, mask), x)
        )
        yield f"padded {type(layers[0]).__name__}", ours, "no mask", peer


GROUPS = (
    inference,
    gradients,
    checks,
    fit_options,
    autoencoders,
    subspaces,
    weights,
    spectra,
    sequences,
)


def race_row(ours, peer_name, peer, rounds):
    """Repeat a quick call, so that one timing lasts about 30 ms."""
    runs = {"nnlab": ours, peer_name: peer}
    first = seconds(ours)
    calls = max(1, int(0.03 / max(seconds(ours), seconds(peer))))

    def repeat(call):
        for _ in range(calls):
            jax.block_until_ready(call())

    race({name: functools.partial(repeat, call) for name, call in runs.items()}, calls, rounds)
    print(f"  nnlab's very first call took {first:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for group, size in itertools.product(GROUPS, args.sizes):
        for name, *row in group(SIZES[size]):
            if any(word in name for word in args.words):
                print(f"{name}, {size}")
                race_row(*row, args.rounds)


if __name__ == "__main__":
    main()
