"""A LeNet-sized network: warm `fit` against PyTorch and a plain jitted `jax.grad` scan.

    python benchmarks/conv_speed.py

The method is that of training_speed.py.
"""

import jax
from training_speed import Case, make_data, mlp_scores, race, with_nnlab, with_scan, with_torch

import nnlab

CASE = Case((), batch=64, rows=6400, epochs=1)
LENET = nnlab.Network(
    [
        *(nnlab.Conv2D(6, 5), nnlab.ReLU(), nnlab.MaxPool2D(2)),
        *(nnlab.Conv2D(16, 5), nnlab.ReLU(), nnlab.MaxPool2D(2), nnlab.Flatten()),
        *(nnlab.Dense(120), nnlab.ReLU(), nnlab.Dense(84), nnlab.ReLU(), nnlab.Dense(10)),
    ],
    input_shape=(28, 28, 1),
)


def plain_scores(params: list, x: jax.Array) -> jax.Array:
    for layer in params[:2]:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, layer["w"], (1, 1), "VALID", dimension_numbers=layout)
        x, window = jax.nn.relu(x + layer["b"]), (1, 2, 2, 1)
        x = jax.lax.reduce_window(x, -float("inf"), jax.lax.max, window, window, "VALID")
    return mlp_scores(params[2:], x.reshape(len(x), -1))


def torch_lenet() -> object:
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def main() -> None:
    import torch

    x, y = make_data(CASE.rows, 784)
    nhwc, nchw = x.reshape(-1, 28, 28, 1), x.reshape(-1, 1, 28, 28)
    channels_last = torch_lenet().to(memory_format=torch.channels_last)
    runs = {
        "nnlab": with_nnlab(CASE, nhwc, y, LENET),
        "torch": with_torch(CASE, nchw, y, torch_lenet()),
        "torch, channels last": with_torch(CASE, nchw, y, channels_last),
        "scan": with_scan(CASE, nhwc, y, LENET, plain_scores),
    }
    print(f"jax {jax.__version__}, LeNet, batch {CASE.batch}")
    race(runs, CASE.epochs * CASE.rows // CASE.batch, rounds=5)


if __name__ == "__main__":
    main()
