"""`fit_many` against a plain `vmap` of a scan, and the tables of Lin's homework.

    python benchmarks/many_runs.py speed
    python benchmarks/many_runs.py lin

The homework is number 4 of Hsuan-Tien Lin's Machine Learning Techniques. Its files must be at
$NNLAB_DATA/lin/hw4_nnet_train.dat and hw4_nnet_test.dat.
"""

import os
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from training_speed import race

import nnlab

MEMBERS, STEPS = 500, 50_000
KEYS = jax.random.split(jax.random.key(0), MEMBERS)


def stack(hidden: tuple[int, ...], r: float) -> tuple[nnlab.Objective, dict]:
    """Tanh throughout, with every weight and bias from U(−r, r)."""
    uniform = nnlab.Uniform(r)
    net = nnlab.mlp((2, *hidden, 1), output="tanh", initializer=uniform, bias_initializer=uniform)
    return nnlab.Objective(net, nnlab.SquaredError()), jax.jit(jax.vmap(net.init))(KEYS)


def speed() -> None:
    """2-8-3-1 at batch 1 with SGD, on 25 rows for 400 epochs."""
    x = np.random.default_rng(0).uniform(-1, 1, (25, 2)).astype(np.float32)
    y, sgd, epochs = np.sign(x[:, :1] * x[:, 1:]), optax.sgd(0.02), 400
    objective, params = stack((8, 3), 0.1)

    def loss(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
        for layer in params.values():
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return 0.5 * ((x - y) ** 2).sum()

    def one_run(params: dict, key: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        def step(params: dict, row: jax.Array) -> Any:
            value, grads = jax.value_and_grad(loss)(params, x[row], y[row])
            return jax.tree.map(lambda p, g: p - 0.02 * g, params, grads), value

        def epoch(params: dict, key: jax.Array) -> Any:
            params, values = jax.lax.scan(step, params, jax.random.permutation(key, len(x)))
            return params, values.mean()

        return jax.lax.scan(epoch, params, jax.random.split(key, epochs))

    plain = jax.jit(jax.vmap(one_run, (0, 0, None, None)))
    settings = {"optimizer": sgd, "epochs": epochs, "batch_size": 1}
    runs = {
        "nnlab": lambda: nnlab.fit_many(objective, params, (x, y), **settings),
        "vmap of a scan": lambda: jax.block_until_ready(plain(params, KEYS, x, y)),
    }
    print(f"jax {jax.__version__}, {MEMBERS} members")
    race(runs, epochs * len(x), rounds=5)


def lin() -> None:
    """The mean 0/1 test error after 50,000 steps, each on one example drawn at random."""
    folder = Path(os.environ["NNLAB_DATA"]) / "lin"
    train, test = (
        nnlab.datasets.read_table(folder / f"hw4_nnet_{k}.dat") for k in ("train", "test")
    )
    # One epoch over 2,000 copies of the rows, which each member shuffles, is drawing at random.
    data = tuple(np.concatenate([a] * (STEPS // len(train.x))) for a in (train.x, train.y))
    settings = [((m,), 0.1, 0.1) for m in (1, 6, 11, 16, 21)]
    settings += [((3,), r, 0.1) for r in (0, 0.001, 0.1, 10, 1000)]
    settings += [((3,), 0.1, eta) for eta in (0.001, 0.01, 1, 10)] + [((8, 3), 0.1, 0.01)]
    for hidden, r, eta in settings:
        objective, params = stack(hidden, r)
        # Lin's loss has no ½, so his rate doubles here.
        options = {"optimizer": optax.sgd, "learning_rates": 2 * eta, "epochs": 1, "batch_size": 1}
        trained = nnlab.fit_many(objective, params, data, **options).params
        outputs = jax.vmap(objective.predict, (0, None))(trained, test.x)[..., 0]
        errors = np.mean(np.where(outputs > 0, 1, -1) != test.y, 1)
        noise = errors.std() / MEMBERS**0.5
        print(
            f"hidden {hidden}, r {r}, η {eta}: {errors.mean():.4f} ± {noise:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    {"speed": speed, "lin": lin}[sys.argv[1]]()
