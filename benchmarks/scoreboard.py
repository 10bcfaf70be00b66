"""Gradient checkers on 15 faults and 11 right gradients, five seeds each, at two sizes.

    python benchmarks/scoreboard.py [--only nnlab] [--verbose]

A peer that raises has rejected the gradient. nnlab has rejected it only if its verdict is "fail".
"""

import argparse
import collections
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gradient_cases import (
    CORRECT,
    FAULTS,
    SEEDS,
    SIZES,
    Case,
    as_jax,
    backward,
    draw,
    forward,
    true_error,
)
from jax.test_util import check_grads

import nnlab


def by_nnlab(case: Case, params: dict, data: dict) -> str:
    with jax.enable_x64(params["w0"].dtype == np.float64):
        return nnlab.check_grad(as_jax(case, data), jax.device_put(params)).verdict


def by_nnlab_blind(case: Case, params: dict, data: dict) -> str:
    """The same mathematics in NumPy, which leaves nnlab nothing but differences."""
    return nnlab.check_grad(
        lambda p: forward(np, case, p, data)[0], params, lambda p: backward(np, case, p, data)
    ).verdict


def by_jax(case: Case, params: dict, data: dict, tuned: bool = False) -> str:
    step = 1e-4 / np.sqrt(sum(leaf.size for leaf in params.values())) if tuned else None
    with jax.enable_x64(params["w0"].dtype == np.float64):
        loss = as_jax(case, jax.tree.map(jnp.asarray, data))
        try:
            check_grads(loss, (params,), order=1, modes=["rev"], eps=step)
        except AssertionError:
            return "fail"
    return "pass"


def by_torch(case: Case, params: dict, data: dict, fast: bool = False) -> str:
    import torch

    data = {name: torch.from_numpy(array) for name, array in data.items()}

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *leaves: torch.Tensor) -> torch.Tensor:
            context.save_for_backward(*leaves)
            return forward(torch, case, dict(zip(params, leaves, strict=True)), data)[0]

        @staticmethod
        def backward(context: Any, delta: torch.Tensor) -> tuple[torch.Tensor, ...]:
            named = dict(zip(params, context.saved_tensors, strict=True))
            grads = backward(torch, case, named, data)
            return tuple(delta * grads[name] for name in params)

    leaves = tuple(torch.tensor(leaf, requires_grad=True) for leaf in params.values())
    if fast:
        # On a mismatch, fast mode reruns in slow mode just to word its message. That changes no
        # verdict, and takes hours at the large size.
        module = sys.modules["torch.autograd.gradcheck"]
        module._run_slow_mode_and_get_error = lambda *args: ""
    passed = torch.autograd.gradcheck(Loss.apply, leaves, fast_mode=fast, raise_exception=False)
    return "pass" if passed else "fail"


CHECKERS: dict[str, tuple[Callable[..., str], Any]] = {
    "nnlab, float32": (by_nnlab, np.float32),
    "nnlab, float64": (by_nnlab, np.float64),
    "nnlab, NumPy black box": (by_nnlab_blind, np.float64),
    "jax check_grads, float32": (by_jax, np.float32),
    "jax check_grads, float64": (by_jax, np.float64),
    "jax check_grads, tuned step": (functools.partial(by_jax, tuned=True), np.float64),
    "torch gradcheck": (by_torch, np.float64),
    "torch gradcheck, fast": (functools.partial(by_torch, fast=True), np.float64),
}


@functools.cache
def seeds_for(case: Case, size: str) -> list[int]:
    """The first five seeds at which the case is what it claims to be.

    A fault can leave the gradient right, as when no score passes 4.
    """
    wrong = (s for s in range(100) if true_error(case, *draw(case, size, s, np.float32)) > 1e-8)
    if case.fault:
        return [next(wrong) for _ in SEEDS]
    assert all(true_error(case, *draw(case, size, seed, np.float32)) < 1e-8 for seed in SEEDS)
    return list(SEEDS)


def tally(name: str, size: str, cases: list[Case], verbose: bool) -> collections.Counter:
    check, dtype = CHECKERS[name]
    counts: collections.Counter = collections.Counter()
    for case in cases:
        verdicts = [check(case, *draw(case, size, seed, dtype)) for seed in seeds_for(case, size)]
        counts.update(verdicts)
        if verbose and set(verdicts) != {"fail" if case.fault else "pass"}:
            print(f"    {case.name}: {' '.join(verdicts)}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the checkers whose name has this in it")
    parser.add_argument("--verbose", action="store_true", help="list the cases that went wrong")
    args = parser.parse_args()
    for name in (name for name in CHECKERS if args.only in name):
        for size in SIZES:
            if (name, size) == ("torch gradcheck", "large"):
                continue  # two evaluations for each parameter, in each of 130 cases
            start = time.perf_counter()
            faults, right = (tally(name, size, cases, args.verbose) for cases in (FAULTS, CORRECT))
            print(
                f"{name:28} {size}: caught {faults['fail']} of {faults.total()}; "
                f"of {right.total()} right ones {right['fail']} failed, "
                f"{right['inconclusive']} inconclusive, {right['pass']} passed  "
                f"({time.perf_counter() - start:.0f} s)",
                flush=True,
            )


if __name__ == "__main__":
    main()
