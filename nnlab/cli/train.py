"""Cross-check a network's gradient, then train it on a file or on the handwritten digits."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import nnlab
from nnlab._support.interrupts import interrupts_held
from nnlab.cli import reading
from nnlab.io import files
from nnlab.io.read import read_table
from nnlab.layers.activations import ACTIVATIONS
from nnlab.networks.objective import METHODS
from nnlab.studies.cross_check import CHECKED_ROWS
from nnlab.tabular import problem as problems
from nnlab.tabular.model import TableModel
from nnlab.tabular.recipe import OPTIMIZERS, PENALTIES, Recipe, scores

_SCORES = {
    "test_rmse": "test RMSE {:.4g}",
    "test_r2": "test R² {:.4f}",
    "test_accuracy": "test accuracy {:.2%}",
}


def _widths(text: str) -> tuple[int, ...]:
    words = [] if text.lower() == "none" else text.replace(",", " ").split()
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"expected widths such as 64,32, or none; got {text!r}")
    return tuple(map(int, words))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*flags: str, help: str, **options: Any) -> None:
        if "choices" in options:
            options["type"] = str.lower
        options.setdefault("default", getattr(Recipe, flags[0][2:].replace("-", "_"), None))
        shown = (
            " (default: %(default)s)" if isinstance(options["default"], str | int | float) else ""
        )
        group.add_argument(*flags, help=help + shown, **options)

    group = parser.add_argument_group("data")
    group.add_argument("file", nargs="?", metavar="FILE", help="CSV, TSV, text, NPY, NPZ or IDX")
    add("--target", metavar="COLUMN", help="a name, or a position from 0 (default: the last)")
    add(
        "--drop",
        metavar="COLUMN",
        action="append",
        default=[],
        help="leave a column out; repeatable",
    )
    add("--test", metavar="FILE", help="the test rows (default: a stratified fifth of FILE)")
    add("--labels", metavar="FILE", help="the targets for an NPY or IDX file")
    add("--test-labels", metavar="FILE", help="the same for the test file")
    add("--task", choices=["classification", "regression"], help="(default: by the target)")
    group.add_argument("--no-scale", action="store_true", help="do not standardise the features")
    reading.add_arguments(group)

    group = parser.add_argument_group("model")
    add(
        "--model",
        default="mlp",
        choices=["mlp", "autoencoder", "pca"],
        help="the last two need no target",
    )
    add("--layers", default="128", type=_widths, help="hidden widths, such as 64,32, or none")
    add("--code", type=int, help="the size of an autoencoder's or PCA's code")
    add("--activation", choices=ACTIVATIONS, help="after each hidden layer")
    add("--penalty", choices=[*PENALTIES, "none"], help="on the weights")
    add("--strength", type=float, help="of the penalty")
    add(
        "--dropout",
        type=float,
        help="the chance of dropping a unit (default: 0.2 to classify, else 0)",
    )

    group = parser.add_argument_group("training")
    add("--optimizer", "--optimiser", choices=OPTIMIZERS, help="from optax")
    add("--learning-rate", type=float, help="at the start (default: by optimiser and columns)")
    add("--epochs", type=int, help="(default: about 2,800 steps, and at least 15 epochs)")
    add("--batch-size", type=int, help="(default: 32, or 128 from 10,000 rows)")
    add("--method", choices=METHODS, help="hand-written rules, or jax.grad")
    add("--seed", type=int, help="for the split, the weights, the shuffling and the noise")

    group = parser.add_argument_group("output")
    add("--out", metavar="MODEL", help="save the model, for nnlab predict")
    add("--plot", metavar="FILE", help="save the run's picture, as PNG, SVG or PDF")
    group.add_argument("--json", action="store_true", help="print one JSON object instead")


def _problem(args: argparse.Namespace) -> problems.Problem:
    if args.file is None:
        for name in ("target", "drop", "test", "labels", "task"):
            if getattr(args, name):
                raise ValueError(f"--{name} needs a FILE to train on")
        return problems.from_digits(args.model)
    target = -1 if args.target is None and args.model == "mlp" else args.target
    table = read_table(args.file, target, args.drop, labels=args.labels, **reading.options(args))
    schema, reason = problems.schema_of(table, args.model, args.task)
    options = reading.options(args) | {"labels": args.test_labels}
    test = schema.read(args.test, args.model == "mlp", **options) if args.test else None
    return problems.from_tables(schema, reason, table, test, args.seed, not args.no_scale)


def run(args: argparse.Namespace) -> int:
    def say(*lines: Any) -> None:
        if not args.json:
            print(*lines, sep="\n", end="\n\n", flush=True)

    recipe = Recipe(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    )
    reading.check_outputs(
        [args.out, args.plot], [args.file, args.test, args.labels, args.test_labels]
    )
    if args.plot:
        nnlab.plot.check_format(args.plot)
    problem = _problem(args)
    schema, (rows, features), test_rows = (
        problem.schema,
        problem.train[0].shape,
        len(problem.test[0]),
    )
    say(
        f"{args.file or 'digits'}: {rows:,} training rows, {test_rows:,} test rows, "
        f"{features} features",
        *problem.notes,
        f"{schema.task}: {problem.reason}",
    )
    summary: dict[str, Any] = {
        "data": args.file or "digits",
        "task": schema.task,
        "notes": problem.notes,
    }
    summary |= {"rows": rows + test_rows, "train_rows": rows, "test_rows": test_rows}
    summary |= {
        "features": features,
        "labels": schema.labels,
        "cross_check": None,
        "test_accuracy": None,
    }

    shown: Any
    if args.model == "pca":
        objective, params = None, None
        shown = nnlab.pca(problem.train[0], recipe.code)
        say(f"{recipe.code} components keep {shown.explained_variance_ratio.sum():.1%} of variance")
    else:
        objective, shown = _train(recipe, problem, args, say, summary)
        params = shown.params
    model = _model(problem, objective.net if objective else shown, params)
    if args.out:
        with interrupts_held():
            model.save(args.out)
    summary |= scores(problem, model, objective)
    if args.plot:
        nnlab.plot.save(
            (nnlab.plot.learning_curves if objective else nnlab.plot.scree)(shown), args.plot
        )
    lines = (form.format(summary[k]) for k, form in _SCORES.items() if summary.get(k) is not None)
    print(json.dumps(summary) if args.json else "\n".join(lines))
    return 0


def _model(problem: problems.Problem, core: Any, params: Any) -> TableModel:
    return TableModel(problem.schema, core, params, problem.x_scaling, problem.y_scaling)


def _train(
    recipe: Recipe,
    problem: problems.Problem,
    args: argparse.Namespace,
    say: Callable[..., None],
    summary: dict[str, Any],
) -> tuple[nnlab.Objective, nnlab.Result]:
    (objective, params), settings = recipe.start(problem), recipe.fit_settings(problem)
    say(objective.net)
    x, y = (array[:CHECKED_ROWS] for array in problem.train)
    report = nnlab.cross_check(objective, params, x, y, settings["key"])
    say(report)
    if report.verdict == "fail":
        raise ValueError(f"the cross-check failed, so nothing was trained. {report.reason}")
    start, progress = time.perf_counter(), sys.stderr.isatty() and not args.json
    held_out = (
        problem.test if args.plot else None
    )  # only drawn: with no patience it decides nothing
    try:
        result = nnlab.fit(
            objective, params, problem.train, validation=held_out, progress=progress, **settings
        )
    except nnlab.DivergedError as error:  # whose own advice is for Python
        raise ValueError("training diverged; lower --learning-rate") from error
    except KeyboardInterrupt as interrupt:
        if not args.out or not (so_far := getattr(interrupt, "result", None)):
            raise
        path = files.unused(args.out, "interrupted")
        with interrupts_held():
            _model(problem, objective.net, so_far.params).save(path)
        steps = f"{so_far.epochs} epochs ({int(so_far.state.step):,} steps)"
        raise KeyboardInterrupt(f"after {steps}; the model so far is in {path}") from None
    seconds, loss = time.perf_counter() - start, result.history["loss"][-1]
    say(f"{result.epochs} epochs by {recipe.method} in {seconds:.1f} s; training loss {loss:.4f}")
    summary |= {"parameters": objective.net.size, "method": recipe.method, "seed": recipe.seed}
    summary |= {
        "cross_check": report.verdict,
        "epochs": result.epochs,
        "seconds": seconds,
        "loss": loss,
    }
    return objective, result
