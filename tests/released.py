"""The calls that wrote `fixtures/version1`, and that must go on working on those files.

They were run once, as `python tests/released.py FOLDER`, with the nnlab of commit d6908d4.
"""

import contextlib
import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from support import Gain

import nnlab
from nnlab.cli import main

FOLDER = Path(__file__).parent / "fixtures" / "version1"
NETWORKS = {
    "mlp": lambda: dataclasses.replace(
        nnlab.mlp((4, 5, 3), "leaky_relu", "sigmoid", 0.25, initializer=nnlab.Uniform(0.5)),
        frozen=["dense1"],
    ),
    "autoencoder": lambda: nnlab.autoencoder((4, 3, 2), tied=True, noise=nnlab.GaussianNoise(0.1)),
    "images": lambda: nnlab.Network(
        [
            nnlab.Conv2D(2, 3, padding="same"),
            nnlab.GELU(),
            nnlab.MaxPool2D(2),
            nnlab.AvgPool2D(2),
            nnlab.Flatten(),
            nnlab.Dense(2),
        ],
        (4, 4, 1),
    ),
    "series": lambda: nnlab.Network([nnlab.RNN(3), nnlab.Dense(2)], (5, 2)),
    "own_layer": lambda: nnlab.Network([nnlab.Dense(3), Gain(2.0)], (4,)),
}
TABLES = {
    "classification": "--target kind --drop size",
    "regression": "--target size --drop kind",
    "autoencoder": "--model autoencoder --drop kind",
    "pca": "--model pca --drop kind",
}
RUNS = ("fit", "fit_many", "series", "long_epochs")
SCHEDULE_FREE = {"optimizer": optax.contrib.schedule_free_sgd(0.1)}


def waves(*shape):
    """Numbers that look random and are the same bits everywhere."""
    return (np.arange(np.prod(shape)).reshape(shape) ** 2 * 7919 % 1009 / 512 - 1).astype("f4")


def start(net, *members):
    return jax.tree.map(lambda spec: waves(*members, *spec.shape) / 2, net.shapes)


def train(run, epochs, **options):
    """Each run's checkpoint was written after 3 epochs; the last one's in its second."""
    if run == "series":
        net = NETWORKS["series"]()
        objective, data = nnlab.Objective(net, nnlab.SquaredError()), (waves(9, 5, 2), waves(9, 2))
        settings = {"optimizer": optax.adam(0.01), "epochs": epochs, "batch_size": 4}
        return nnlab.fit(objective, net.init(jax.random.key(0)), data, **settings | options)
    net = nnlab.mlp((4, 6, 3), dropout=0.2)
    objective = nnlab.Objective(net, nnlab.SoftmaxCrossEntropy(), nnlab.L2(1e-3))
    rows = 5000 if run == "long_epochs" else 30
    x, y = waves(rows, 4), np.arange(rows) % 3
    settings = {"epochs": epochs, "validation": (x[:10], y[:10]), "patience": 9}
    settings["batch_size"] = 1 if run == "long_epochs" else 8
    if run == "fit_many":
        settings |= {"optimizer": optax.adam, "learning_rates": [0.01, 0.03]}
        return nnlab.fit_many(objective, start(net, 2), (x, y), **settings | options)
    rate = optax.cosine_decay_schedule(0.02, 40) if run == "fit" else 1e-3
    settings["optimizer"] = optax.chain(optax.adamw(rate), optax.add_noise(1e-8, 0.5, 0))
    return nnlab.fit(objective, start(net), (x, y), **settings | options)


def _write(folder):
    expected = {}
    for name, build in NETWORKS.items():
        net = build()
        nnlab.save(folder / f"{name}.safetensors", net, start(net))
        expected[name] = net.apply(start(net), waves(3, *net.input_shape))
    nnlab.save(folder / "pca.safetensors", model := nnlab.pca(waves(9, 4), 2, whiten=True))
    expected["pca"] = model.encode(waves(3, 4))

    table = folder / "table.csv"
    rows = (f"{a:.3f},{b:.3f},{9 + a - b:.3f},{'up' if a > b else 'down'}" for a, b in waves(40, 2))
    table.write_text("\n".join(["a,b,size,kind", *rows, ""]))
    for task, options in TABLES.items():
        model = str(folder / f"table_{task}.safetensors")
        main(f"train {table} {options} --layers 4 --epochs 30 --json --out {model}".split())
        main(["predict", model, str(table), "--out", str(folder / f"table_{task}.csv")])

    for run in RUNS:
        whole = train(run, 6)
        expected |= {f"{run}.{name}": values for name, values in whole.history.items()}
        expected[f"{run}.params"] = whole.params["dense1"]["w"]
        if run != "long_epochs":
            train(run, 3, checkpoint=folder / f"checkpoint_{run}.safetensors")

    train("fit", 3, checkpoint=folder / "checkpoint_schedule_free.safetensors", **SCHEDULE_FREE)

    # Ctrl-C as the second epoch's last compiled call begins.
    loop, calls = nnlab.training.loop, iter([False, True])
    run_epochs = loop.run_epochs

    def interrupted(*args):
        if next(calls):
            raise KeyboardInterrupt
        return run_epochs(*args)

    loop.run_epochs = interrupted
    with contextlib.suppress(KeyboardInterrupt):
        train("long_epochs", 3, checkpoint=folder / "checkpoint_long_epochs.safetensors")
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
