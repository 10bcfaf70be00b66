"""What a warm `check_grad` costs, and per-example norms against `vmap(grad)`.

python benchmarks/checker_speed.py
"""

import functools
import statistics

import gradient_cases
import jax
import numpy as np
from training_speed import make_data, race, seconds

import nnlab

gradient_cases.SIZES["huge"] = (300, 2100)


def time_check_grad() -> None:
    cases = [gradient_cases.CORRECT[0], gradient_cases.FAULTS[7], gradient_cases.FAULTS[0]]
    for size, rounds in (("large", 9), ("huge", 1)):
        for case in cases:
            params, data = jax.device_put(gradient_cases.draw(case, size, 0, np.float32))
            check = functools.partial(nnlab.check_grad, gradient_cases.as_jax(case, data), params)
            first, verdict = seconds(check), check().verdict
            warm = statistics.median(seconds(check) for _ in range(rounds))
            count = sum(leaf.size for leaf in params.values())
            print(
                f"{count:10,} parameters, {case.name}: {verdict}, {warm:.3f} s ({first:.1f} s cold)"
            )


def time_per_example_norms() -> None:
    net = nnlab.mlp((784, 256, 128, 10), "relu")
    objective = nnlab.Objective(net, nnlab.SoftmaxCrossEntropy())
    params, (x, y) = net.init(jax.random.key(0)), jax.device_put(make_data(512, 784))

    @jax.jit
    def by_vmap(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
        grads = jax.vmap(jax.grad(objective.value), (None, 0, 0))(params, x[:, None], y[:, None])
        return sum((g**2).reshape(len(x), -1).sum(1) for g in jax.tree.leaves(grads)) ** 0.5

    def ten_times(norms: object) -> object:
        return lambda: [norms(params, x, y).block_until_ready() for _ in range(10)]

    np.testing.assert_allclose(
        objective.per_example_grad_norms(params, x, y), by_vmap(params, x, y), 1e-4
    )
    print("per-example norms, 784-256-128-10, batch 512")
    runs = {
        "nnlab": jax.jit(objective.per_example_grad_norms),
        "no jit": objective.per_example_grad_norms,
        "vmap": by_vmap,
    }
    race({name: ten_times(norms) for name, norms in runs.items()}, steps=10, rounds=5)


if __name__ == "__main__":
    time_check_grad()
    time_per_example_norms()
