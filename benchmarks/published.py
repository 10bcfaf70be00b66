"""Published results, reproduced through the public API.

    python benchmarks/published.py [autoencoder] [dropout] [usps] [pretraining] [sunspots]

MNIST is found or downloaded as `nnlab.datasets.mnist` describes. USPS must be at
$NNLAB_DATA/usps/zip.train.gz and zip.test.gz. Every choice between settings is made on rows held
out of the training set, never on the test set.
"""

import argparse
import math
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import nnlab

KEY = jax.random.key(0)
SOFTMAX = nnlab.SoftmaxCrossEntropy()


def split(data: tuple, held_out: int) -> tuple[tuple, tuple]:
    """The last rows are held out."""
    return tuple(a[:-held_out] for a in data), tuple(a[-held_out:] for a in data)


def annealed(rate: float, epochs: int, rows: int, batch: int) -> dict[str, Any]:
    """`fit`'s settings for Adam with a short warm-up and a cosine decay."""
    steps = epochs * math.ceil(rows / batch)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 25, steps)
    return {"optimizer": optax.adam(schedule), "epochs": epochs, "batch_size": batch}


def error(objective: nnlab.Objective, params: dict, data: tuple) -> float:
    return 100 * (1 - nnlab.evaluate(objective, params, data)["accuracy"])


def spread(values: list[float]) -> str:
    return f"{np.mean(values):.3g} ± {np.std(values, ddof=1) / len(values) ** 0.5:.2g}"


def autoencoder() -> None:
    """Hinton and Salakhutdinov (2006) give 3.00, and 13.87 for PCA. The epoch is validated."""
    data = nnlab.datasets.mnist()
    (x,), (held,) = split(data.train[:1], 2000)
    test, model = data.test[0], nnlab.pca(data.train[0], 30)
    print(
        f"PCA, 30 components: {((model.decode(model.encode(test)) - test) ** 2).sum(1).mean():.3f}"
    )
    net = nnlab.autoencoder((784, 1000, 500, 250, 30), "silu", code_activation="linear")
    objective = nnlab.Objective(net, nnlab.SigmoidCrossEntropy())
    settings = annealed(2e-3, 50, len(x), 200) | {"validation": (held, held), "patience": 50}
    result = nnlab.fit(objective, net.init(KEY), (x, x), key=KEY, **settings)
    for name, rows in (("validation", held), ("test", test)):
        errors = nnlab.reconstruction_error(objective, result.params, rows)
        print(f"784-1000-500-250-30, {name}: {errors.mean():.3f}")


def dropout() -> None:
    """Srivastava and others (2014) give 1.25%, 1.06% with max-norm, and 1.60% without dropout.

    One fixed recipe serves all three. The limit of 2 on the norms is untuned.
    """
    data = nnlab.datasets.mnist()
    for hidden, inputs, limit in ((0.5, 0.2, None), (0.5, 0.2, 2.0), (0, 0, None)):
        net = nnlab.mlp((784, 1024, 1024, 10), "relu", dropout=hidden, input_dropout=inputs)
        objective = nnlab.Objective(net, SOFTMAX)
        settings = annealed(1.5e-3, 50, 60_000, 250)
        if limit:
            settings["optimizer"] = optax.chain(settings["optimizer"], nnlab.max_norm(net, limit))
        params = nnlab.fit(objective, net.init(KEY), data.train, key=KEY, **settings).params
        wrong = error(objective, params, data.test)
        print(f"dropout {inputs} in, {hidden} hidden, max-norm {limit}: test error {wrong:.2f}%")


def usps() -> None:
    """LeCun and others (1989) give 5.0%. The dropout rate is validated."""
    folder = Path(os.environ["NNLAB_DATA"]) / "usps"
    tables = (np.loadtxt(folder / name) for name in ("zip.train.gz", "zip.test.gz"))
    train, test = ((t[:, 1:].reshape(-1, 16, 16, 1), t[:, 0]) for t in tables)
    train, held = split(train, 1000)
    candidates = []
    for rate in (0.0, 0.5):
        blocks = [
            (nnlab.Conv2D(c, 3, padding="same"), nnlab.ReLU(), nnlab.MaxPool2D(2)) for c in (16, 32)
        ]
        head = nnlab.Flatten(), nnlab.Dense(128), nnlab.ReLU(), nnlab.Dropout(rate), nnlab.Dense(10)
        net = nnlab.Network([*blocks[0], *blocks[1], *head], (16, 16, 1))
        objective = nnlab.Objective(net, SOFTMAX)
        params = nnlab.fit(
            objective, net.init(KEY), train, key=KEY, **annealed(3e-3, 20, 6291, 64)
        ).params
        candidates.append((error(objective, params, held), rate, objective, params))
        print(f"dropout {rate}: validation error {candidates[-1][0]:.2f}%")
    _, rate, objective, params = min(candidates)
    print(f"dropout {rate}: test error {error(objective, params, test):.2f}%")


def pretraining() -> None:
    """784-256-256-256-10 sigmoid with 1,000 labels. The learning rate and epoch are validated."""
    data = nnlab.datasets.mnist()
    (x, y), held = split(data.train, 2000)
    net = nnlab.mlp((784, 256, 256, 256, 10), "sigmoid")
    objective = nnlab.Objective(net, SOFTMAX)
    unsupervised = {"optimizer": optax.adam(2e-3), "epochs": 5, "batch_size": 200}
    supervised = {"epochs": 100, "batch_size": 50, "validation": held, "patience": 10}
    optimizers = [optax.adam(rate) for rate in (3e-4, 3e-3)]
    for name, noise in (("random", None), ("plain", None), ("denoising", nnlab.MaskingNoise(0.3))):
        errors = []
        for seed in range(5):
            init_key, pre_key, key = jax.random.split(jax.random.key(seed), 3)
            params = net.init(init_key)
            if name != "random":
                loss = nnlab.SigmoidCrossEntropy()
                params = nnlab.pretrain(
                    net, params, x, key=pre_key, noise=noise, loss=loss, **unsupervised
                )
            rows = np.random.default_rng(seed).choice(len(x), 1000, replace=False)
            results = (
                nnlab.fit(
                    objective, params, (x[rows], y[rows]), optimizer=each, key=key, **supervised
                )
                for each in optimizers
            )
            best = min(results, key=lambda result: result.history["val_loss"].min())
            errors.append(error(objective, best.params, data.test))
        print(f"{name}: test error {spread(errors)}% over 5 seeds")


def sunspots() -> None:
    """12-8-1 on the years to 1880, with each strength validated on 1881 to 1920, for 10 seeds.

    Weights under 0.01 are then pruned, since a penalty alone makes none exactly 0. The error is
    the mean squared error over the variance of the test years.
    """
    data = nnlab.datasets.sunspots()
    (train, held), net = split(data.train, 40), nnlab.mlp((12, 8, 1))
    settings = annealed(0.02, 4000, 1, 1) | {"batch_size": None}
    grid = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)

    def trained(penalty: nnlab.Penalty) -> list[dict]:
        objective = nnlab.Objective(net, nnlab.SquaredError(), penalty)
        starts = map(net.init, jax.random.split(KEY, 10))
        ends = (nnlab.fit(objective, params, train, **settings).params for params in starts)
        return [
            nnlab.prune(net, params, nnlab.sparsity(net, params, below=0.01)) for params in ends
        ]

    def errors(runs: list[dict], x: np.ndarray, y: np.ndarray) -> list[float]:
        return [float(np.mean((net.apply(params, x) - y) ** 2) / y.var()) for params in runs]

    families = {"none": [nnlab.L2(0.0)]} | {
        kind.__name__: [kind(strength) for strength in grid] for kind in (nnlab.L2, nnlab.L1)
    }
    families["WeightElimination"] = [
        nnlab.WeightElimination(s, c) for s in grid for c in (0.3, 1.0)
    ]
    for name, penalties in families.items():
        tried = {penalty: trained(penalty) for penalty in penalties}
        chosen = min(tried, key=lambda penalty: np.mean(errors(tried[penalty], *held)))
        for penalty, runs in tried.items():
            zeros = np.mean([nnlab.sparsity(net, params) for params in runs])
            test, mark = spread(errors(runs, *data.test)), "  <- chosen" * (penalty is chosen)
            print(f"{name}, {penalty}: test error {test}, {zeros:.0%} zeros{mark}")


STUDIES = {study.__name__: study for study in (autoencoder, dropout, usps, pretraining, sunspots)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(STUDIES)}; all by default")
    for chosen in parser.parse_args().studies or STUDIES:
        start = time.perf_counter()
        STUDIES[chosen]()
        print(f"({chosen}: {time.perf_counter() - start:.0f} s)\n", flush=True)
