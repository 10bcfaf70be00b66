"""Time and peak memory of one warm epoch of `fit` as the rows grow. Linux only.

    python benchmarks/scaling.py

Each size runs in a process of its own. Memory is the peak resident size, from which the user's
data and one float32 copy are then taken away: what is left should not grow with the rows.
"""

import multiprocessing
import resource
import statistics

import jax
import numpy as np
import optax
from training_speed import seconds

import nnlab


def measure(rows: int, dtype: str) -> None:
    x = np.random.default_rng(0).integers(0, 256, (rows, 784), np.uint8)
    if dtype != "uint8":
        x = x.astype(dtype)
    y = np.arange(rows) % 10
    net = nnlab.mlp((784, 256, 128, 10), activation="relu")
    objective = nnlab.Objective(net, nnlab.SoftmaxCrossEntropy())
    params, adam = net.init(jax.random.key(0)), optax.adam(1e-3)

    def train() -> None:
        nnlab.fit(objective, params, (x, y), optimizer=adam, epochs=1, batch_size=128)

    train()
    warm = statistics.median(seconds(train) for _ in range(3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    data, copy = x.nbytes / 1e6, x.size * 4 / 1e6
    print(
        f"{rows:7,} rows of {dtype:7}  {warm:5.2f} s  {warm / rows * 1e6:5.1f} µs a row   "
        f"peak {peak:5.0f} MB = data {data:4.0f} + copy {copy:4.0f} + {peak - data - copy:.0f}"
    )


if __name__ == "__main__":
    for dtype in ("float32", "float64", "uint8"):
        for rows in (60_000, 600_000):
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(rows, dtype)
            )
            process.start()
            process.join()
