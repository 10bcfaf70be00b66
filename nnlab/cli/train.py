"""Cross-check a network's gradient, then train it on the handwritten digits."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import optax

import nnlab
from nnlab import arguments
from nnlab.layers.activations import ACTIVATIONS
from nnlab.objective import METHODS

CHECKED_ROWS = 32
PENALTIES = {"l2": nnlab.L2, "l1": nnlab.L1, "elimination": nnlab.WeightElimination}
OPTIMIZERS: dict[str, tuple[Callable[..., optax.GradientTransformation], float]] = {
    "adam": (optax.adam, 0.01),
    "adamw": (optax.adamw, 0.01),
    "rmsprop": (optax.rmsprop, 0.003),
    "momentum": (lambda rate: optax.sgd(rate, momentum=0.9), 0.05),
    "sgd": (optax.sgd, 0.3),
}


def _widths(text: str) -> tuple[int, ...]:
    words = [] if text.lower() == "none" else text.replace(",", " ").split()
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"expected widths such as 64,32, or none; got {text!r}")
    return tuple(map(int, words))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*flags: str, default: Any, help: str, **options: Any) -> None:
        if "choices" in options:
            options["type"] = str.lower
        shown = "" if default is None else " (default: %(default)s)"
        parser.add_argument(*flags, default=default, help=help + shown, **options)

    add("--layers", default="128", type=_widths, help="hidden widths, such as 64,32, or none")
    add("--activation", default="relu", choices=ACTIVATIONS, help="after each hidden layer")
    add("--penalty", default="l2", choices=[*PENALTIES, "none"], help="on the weights")
    add("--strength", default=1e-5, type=float, help="of the penalty")
    add("--dropout", default=0.2, type=float, help="the chance of dropping a hidden unit")
    add("--optimizer", "--optimiser", default="adam", choices=OPTIMIZERS, help="from optax")
    add("--learning-rate", default=None, type=float, help="at the start; it decays along a cosine")
    add("--epochs", default=60, type=int, help="passes over the training rows")
    add("--batch-size", default=32, type=int, help="rows a step")
    add("--method", default="backprop", choices=METHODS, help="hand-written rules, or jax.grad")
    add("--seed", default=0, type=int, help="for the weights, the shuffling and the noise")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def _optimizer(args: argparse.Namespace, rows: int) -> optax.GradientTransformation:
    build, rate = OPTIMIZERS[args.optimizer]
    if args.learning_rate is not None:
        rate = arguments.number("--learning-rate", args.learning_rate)
    batches = math.ceil(rows / arguments.count("--batch-size", args.batch_size))
    steps = arguments.count("--epochs", args.epochs) * batches
    return build(optax.cosine_decay_schedule(rate, float(steps)))


def run(args: argparse.Namespace) -> int:
    def say(*parts: Any) -> None:
        if not args.json:
            print(*parts, end="\n\n", flush=True)

    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    data = nnlab.datasets.digits()
    x, y = data.train
    net = nnlab.mlp((x.shape[1], *args.layers, y.max() + 1), args.activation, dropout=args.dropout)
    penalty = None if args.penalty == "none" else PENALTIES[args.penalty](args.strength)
    objective = nnlab.Objective(net, nnlab.SoftmaxCrossEntropy(), penalty)
    optimizer = _optimizer(args, len(x))
    init_key, key = jax.random.split(jax.random.key(args.seed))
    params = jax.jit(net.init)(init_key)
    say(f"{data.name}: {len(x):,} training rows, {len(data.test[0]):,} test rows\n{data.credit}")
    say(net)

    report = nnlab.cross_check(objective, params, x[:CHECKED_ROWS], y[:CHECKED_ROWS], key)
    say(report)
    if report.verdict == "fail":
        raise ValueError(f"the cross-check failed, so nothing was trained. {report.reason}")

    start = time.perf_counter()
    result = nnlab.fit(
        objective,
        params,
        data.train,
        optimizer=optimizer,
        epochs=args.epochs,
        batch_size=args.batch_size,
        key=key,
        method=args.method,
        progress=sys.stderr.isatty() and not args.json,
    )
    seconds, loss = time.perf_counter() - start, result.history["loss"][-1]
    test = nnlab.evaluate(objective, result.params, data.test)
    summary = {
        "data": data.name,
        "rows": len(x) + len(data.test[0]),
        "train_rows": len(x),
        "test_rows": len(data.test[0]),
        "parameters": net.size,
        "method": args.method,
        "seed": args.seed,
        "cross_check": report.verdict,
        "epochs": result.epochs,
        "seconds": seconds,
        "loss": loss,
        "test_loss": test["loss"],
        "test_accuracy": test["accuracy"],
    }
    say(f"{result.epochs} epochs by {args.method} in {seconds:.1f} s; training loss {loss:.4f}")
    print(json.dumps(summary) if args.json else f"test accuracy {test['accuracy']:.2%}")
    return 0
