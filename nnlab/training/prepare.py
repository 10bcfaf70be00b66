"""From a user's arguments to a run that is ready to drive."""

import dataclasses
from typing import Any

import jax
import numpy as np

from nnlab._support.arrays import Params, check_column_order, dtype_of
from nnlab.networks.objective import Objective
from nnlab.training import loop
from nnlab.training.driver import Driver
from nnlab.training.feed import Resident, Streamed, should_stream
from nnlab.training.loop import Member, Task
from nnlab.training.metrics import as_pair, check_pair
from nnlab.training.placement import Rows, mesh_of, place_rows, placed, spans_processes
from nnlab.training.plan import make_plan
from nnlab.training.settings import Settings
from nnlab.training.step import State

_PROBE_ROWS = 8


def check_objective(objective: Any) -> None:
    if not isinstance(objective, Objective):
        raise ValueError(
            f"objective must be an nnlab.Objective(net, loss), got a {type(objective).__name__}"
        )


def check_finite(params: Params) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not np.isfinite(leaf).all():
            name = jax.tree_util.keystr(path)
            raise ValueError(f"params{name} holds NaN or infinity; start from finite parameters")


def continued(start: Params | State, fresh: State) -> State:
    """`fresh`, or the earlier state that was passed in place of parameters."""
    if not isinstance(start, State):
        return fresh
    if len({jax.tree.structure(state.opt_state) for state in (start, fresh)}) > 1:
        raise ValueError("params is another optimizer's state; pass its .params to start afresh")
    return dataclasses.replace(start, params=fresh.params)


def prepare(
    member: Member, state: State, data: Any, settings: Settings, members: int | None = None
) -> Driver:
    """Check and place the data, plan the scans, and take up any checkpoint."""
    objective, dtype, mesh = member.objective, dtype_of(state.params), mesh_of(settings.devices)
    x, _ = as_pair("data", data)
    can_stream = members is None and not spans_processes(mesh)
    if settings.stream and not can_stream:
        raise ValueError("stream works for fit in one process only; leave it out")
    streamed = can_stream and (
        should_stream(x, dtype) if settings.stream is None else settings.stream
    )

    validation = None
    if settings.validation is not None:
        validation = place_rows(
            *check_pair("validation", settings.validation, objective, dtype), mesh
        )
        check_column_order("validation", settings.validation[0], x)
    feed: Resident | Streamed
    if streamed:
        shuffles = settings.shuffle and (settings.batch_size or len(x)) < len(x)
        feed = Streamed(data, objective, dtype, mesh, member.seed if shuffles else None)
    else:
        feed = Resident(data, objective, dtype, mesh)
    plan = make_plan(objective.net, settings, feed.rows, len(validation or ()), members, streamed)

    member, state = placed((member, state), mesh, split=members is not None)
    probe = feed.take(np.arange(0, feed.rows, -(-feed.rows // _PROBE_ROWS)))
    patience = np.int32(min(settings.patience or 0, 2**31 - 1))
    task = Task(member, Rows(*probe), probe, validation, patience)
    return Driver(settings, plan, task, feed, loop.begin(plan, task, state, feed.target_scale))
