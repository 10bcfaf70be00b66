"""The loss and the metrics on a whole data set, for `evaluate` and for validation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support import arguments
from nnlab._support.devices import memory_limit
from nnlab.compilation.cache import bounded_jit, planned_bytes
from nnlab.compilation.programs import Program, trace_program
from nnlab.networks.batch import Batch, batch_shapes, layout_of
from nnlab.networks.data import holds_batches, read_batches
from nnlab.networks.objective import Objective
from nnlab.networks.padded import count_rows
from nnlab.training import batches
from nnlab.training.batches import Check, Rows
from nnlab.training.function_task import FunctionTask
from nnlab.training.metrics import Metric, Metrics, add_user_metrics, divide_by_weights
from nnlab.training.objective_task import ObjectiveTask, has_accuracy
from nnlab.training.placement import Devices, Placement, find_mesh, outside_mesh, read_under
from nnlab.training.target_use import make_target_check
from nnlab.training.task import Task, float_dtype

# Rows of one shape, and the programs that compute their metrics, by the rows in a block.
Group: TypeAlias = tuple[Rows, dict[int, Program]]

_MAX_ROWS = 1024  # in a block, if the metrics are means over the rows
_MAX_ELEMENTS = 1 << 24  # in one array of such a block, over all members
_PLANNED_BYTES_PER_ELEMENT = 256  # of its largest array: more than any program is likely to plan
_MEMORY_SHARE = 0.8


def evaluate(
    objective: Objective | Callable[..., Any],
    params: Any,
    data: Any,
    metrics: Mapping[str, Metric] | None = None,
    *,
    batch_size: int | None = None,
) -> dict[str, float]:
    """Compute the loss and the metrics on a data set, in inference mode.

    A metric or a loss function gets all the rows at once, so a maximum or a recall is that of the
    whole set. So does a layer of your own, unless it sets `mixes_examples = False`. Any other
    `Objective` needs the same memory for any number of rows.

    Args:
        objective: An `Objective`, or a function `loss(params, x, y, key)`, as in `fit`.
        params: The parameters to evaluate.
        data: The tuple (x, y) or (x, y, weights), each with N rows. Or a finite iterable of such
            batches, which are joined if there are `metrics`. Otherwise a loss function gets each
            batch as it is, and the result is the mean over them, weighted by their rows.
        metrics: Further functions `metric(params, trace)` by name, as in `fit`.
        batch_size: If given, arrays are cut into batches of so many rows, and the result is the
            mean over those, weighted by their rows. For an iterable, pass the size of its batches
            to get the mean over them.

    Returns:
        A dict of floats. It has "loss", which includes the activity terms but not the penalty on
        the weights, "accuracy" for a classifier, "loss_per_position" for an output (N, T, C), each
        activity term, what a loss function logs, and each of `metrics`.

    Raises:
        ValueError: If an argument is invalid, or all the rows at once do not fit in memory.
    """
    size = None if batch_size is None else arguments.count("batch_size", batch_size)
    named, rows, means = read_batches("data", data, None), [], []
    first = next(named)
    with outside_mesh() as context:
        task = make_task(objective, params, first[1], metrics=metrics)
        params = task.partition(params)
        task, placement = place_task(task, None, context, (params, None, first[1]))
        args = (
            placement.replicate(jax.device_put([*task.strengths().values()])),
            placement.put(params),
        )
    check = functools.partial(task.check, float_dtype(params))
    named = itertools.chain([first], read_under(context, named))
    if holds_batches(data):
        parts = (
            batches.put_rows(b, placement) for b in _check_batches(task, check, named, size, "")
        )
    else:
        parts = (batches.check_rows(check, *each, placement) for each in named)
    with outside_mesh():
        for part in parts:
            group = _trace_group(task, args, part, size, 1, "", placement)
            with placement.scope():
                means.append(jax.device_get(_compiled_means([group], placement, *args)))
            rows.append(len(part))
    total = {k: np.average([each[k] for each in means], weights=rows) for k in means[0]}
    with np.errstate(invalid="ignore", divide="ignore"):
        return {name: float(value) for name, value in divide_by_weights(total).items()}


def make_task(objective: Any, model: Any, batch: Batch, **step_arguments: Any) -> Task:
    """Return the task of a user's objective or loss function, for data like `batch`."""
    if isinstance(objective, Objective):
        return ObjectiveTask(
            objective, has_accuracy=has_accuracy(objective, batch), **step_arguments
        )
    if not callable(objective) or isinstance(objective, type):
        raise ValueError(
            "objective must be an nnlab.Objective(net, loss), or a function of (params, x, y, "
            f"key); got a {type(objective).__name__}"
        )
    return FunctionTask.for_model(objective, model, **step_arguments)


def place_task(
    task: Task,
    devices: Devices,
    context: Any,
    arrays: tuple[Any, Any, Batch],
    stacked: bool = False,
) -> tuple[Task, Placement]:
    """Choose where the parameters, the optimiser's state and the data of `arrays` go.

    `context` is the mesh of `jax.set_mesh`, or None. If it has explicit axes, the arrays that a
    user's functions close over have them too, so those functions run with explicit axes. A loss
    function then gets split batches only if they arrive so, or if `devices` asks for it.
    """
    mesh = find_mesh(devices, context, arrays)
    is_explicit = mesh and context and mesh.explicit_axes
    is_function = isinstance(task, FunctionTask)
    if stacked:
        placement = Placement(mesh, stacked=True)
    else:
        splits_batch = devices is not None or not (is_explicit and is_function)
        placement = Placement.choose(mesh, *arrays, splits_batch)
    if not is_explicit:
        return task, placement
    wrap = functools.partial(functools.partial, placement.call_replicated)
    changes: dict[str, Any] = {"explicit": placement} if is_function else {}
    changes["metrics"] = {name: wrap(metric) for name, metric in (task.metrics or {}).items()}
    changes["augment"] = task.augment and wrap(task.augment)
    return dataclasses.replace(task, **changes), placement


def prepare_validation(
    task: Task,
    args: Any,
    data: Any,
    like: Batch,
    size: int | None,
    members: int,
    placement: Placement,
) -> list[Group]:
    """Check the validation data, put it on the device, and trace its metrics.

    Args:
        task: What to compute.
        args: The shapes of one member's strengths and parameters.
        data: The user's arrays, or their iterable, which is read once.
        like: The training data, whose order of columns it must have.
        size: The user's `validation_batch_size`.
        members: The number of members that are validated at once.
        placement: The devices to put it on.

    Returns:
        One group for arrays, or one for each shape of an iterable's batches.
    """
    check, prefix = functools.partial(task.check, float_dtype(args[1])), "validation_"
    named = read_batches("validation", data, like)
    if not holds_batches(data):
        rows = batches.check_rows(check, *next(named), placement)
        return [_trace_group(task, args, rows, size, members, prefix, placement)]
    by_layout: dict[Any, list[Batch]] = {}
    for checked in _check_batches(task, check, named, size, prefix):
        by_layout.setdefault(layout_of(checked), []).append(checked)
    groups = []
    for alike in by_layout.values():
        rows, block = batches.put_rows(_join(alike), placement), count_rows(alike[0])
        groups.append(_trace_group(task, args, rows, block, members, prefix, placement))
    return groups


def _check_batches(
    task: Task, check: Check, named: Iterator[Any], size: int | None, prefix: str
) -> Iterator[Batch]:
    """Yield an iterable's batches, checked, or all of them as one if the result needs that.

    A loss function alone keeps the batches that the user made. `size` is the user's batch size,
    whose name in messages starts with `prefix`.
    """
    structures = set()

    def check_copy(name: str, batch: Batch) -> Batch:
        batch = check(name, jax.tree.map(np.array, batch))  # an iterable may reuse its buffers
        structures.add(jax.tree.structure(batch))
        if len(structures) > 1:
            raise ValueError(f"{name} has other parts than the first; give all weights, or none")
        return batch

    checked = itertools.starmap(check_copy, named)
    is_whole = (
        bool(task.metrics) if isinstance(task, FunctionTask) else not task.is_mean_over_rows()
    )
    if size or not is_whole:
        for batch in checked:
            if count_rows(batch) > (size or math.inf):
                raise ValueError(
                    f"{prefix}batch_size is {size}, but the iterable has a batch of "
                    f"{count_rows(batch)} rows; pass the size of its largest"
                )
            yield batch
        return
    parts = [*checked]
    is_ragged = any(len({*map(len, jax.tree.leaves(part))}) > 1 for part in parts)
    if is_ragged or len({layout_of(batch_shapes(part, 1)) for part in parts}) > 1:
        raise ValueError(
            "these batches have shapes that cannot be joined, but all the rows are needed at once "
            "by a metric, a batch statistic or a layer that does not set mixes_examples = False; "
            f"pad them alike, or pass their size as {prefix}batch_size= for the mean over batches"
        )
    yield _join(parts)


def _join(parts: list[Batch]) -> Batch:
    return jax.device_put(jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts))


def _batch_metrics(task: Task, strengths: list[Any], params: Any, batch: Batch) -> Metrics:
    task = task.with_strengths(strengths)
    with jax.default_matmul_precision("highest"):
        if not task.metrics:
            return task.evaluate(params, batch)
        trace, means, _ = task.differentiate(params, batch, None, training=False)
        return add_user_metrics(means, task.metrics, task.combine(params, training=False), trace)


def _trace_group(
    task: Task,
    args: Any,
    data: Rows,
    size: int | None,
    members: int,
    prefix: str,
    placement: Placement,
) -> Group:
    """Trace the metrics for blocks of `size` rows. `prefix` starts that size's name in messages."""

    def trace(rows: int) -> Program:
        with placement.scope():
            program = trace_program(function, *args, shapes(rows), refuse_randomness=True)
        return placement.put_constants(program)

    function = functools.partial(_batch_metrics, task)
    shapes = functools.partial(batch_shapes, data.arrays)
    is_mean = task.is_mean_over_rows()
    size = min(len(data), size or len(data), _MAX_ROWS if is_mean else len(data))
    program = trace(size)
    if isinstance(task, FunctionTask):
        make_target_check(program, data.arrays)("validation" if prefix else "data", data.arrays)
    elements = members * program.computation.largest_array
    if elements > _MAX_ELEMENTS and is_mean:
        size = max(1, size * _MAX_ELEMENTS // elements)
        program = trace(size)
    elif elements > _MAX_ELEMENTS and elements * _PLANNED_BYTES_PER_ELEMENT > memory_limit():
        own = dataclasses.replace(placement, stacked=False)
        with own.scope():
            block = jax.jit(lambda p, args, batch: p(*args, own.constrain_rows(batch)))
            lowered = block.lower(program, own.abstract(args), shapes(size))
        if (needed := members * planned_bytes(lowered.compile())) > _MEMORY_SHARE * memory_limit():
            raise ValueError(
                f"the loss and the metrics of {size:,} rows at once need {needed / 2**30:,.1f} GiB "
                f"of memory, which is too much; pass a smaller {prefix}batch_size= for their "
                "mean over batches"
            )
    rest = len(data) % size
    return data, {size: program} | ({rest: trace(rest)} if rest else {})


def compute_means(groups: list[Group], placement: Placement, *args: Any) -> Metrics:
    """Return the mean of each metric over all the rows. `args` are the strengths and parameters."""

    def share(group: Group, size: int, start: Any) -> Metrics:
        data, programs = group
        means = programs[size](*args, placement.constrain_rows(data.block(start, size)))
        return {name: value * (size / total) for name, value in means.items()}

    total, shares = sum(len(data) for data, _ in groups), []
    for group in groups:
        size = max(group[1])
        blocks, rest = divmod(len(group[0]), size)
        starts = jnp.arange(blocks, dtype=jnp.int32) * size
        by_block = jax.lax.map(functools.partial(share, group, size), starts)
        shares.append({name: values.sum() for name, values in by_block.items()})
        if rest:
            shares.append(share(group, rest, blocks * size))
    return {name: functools.reduce(jnp.add, (s[name] for s in shares)) for name in shares[0]}


_compiled_means = bounded_jit(compute_means, expected_calls=8)
