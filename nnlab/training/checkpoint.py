"""A run on disk: everything that the loop needs to go on with the same bits."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnlab._support.arrays import named_leaves
from nnlab.io import files, specs
from nnlab.networks.network import Network
from nnlab.training.feed import Resident, Streamed, take_rows
from nnlab.training.loop import Run, Task
from nnlab.training.placement import placed
from nnlab.training.plan import Plan
from nnlab.training.settings import Settings
from nnlab.training.step import State, step

History = dict[str, Any]  # by name, one entry an epoch


class Checkpoint:
    """The file of one run, which it knows by its settings, its data and its start."""

    def __init__(
        self, settings: Settings, plan: Plan, task: Task, feed: Resident | Streamed, start: State
    ) -> None:
        assert settings.checkpoint is not None
        self._path, self._plan, objective = Path(settings.checkpoint), plan, task.member.objective
        self._network = specs.to_json(objective.net)
        self._stride = float(np.nan_to_num(_stride(plan, task, start)))
        held_out = functools.partial(take_rows, task.validation, mesh=plan.mesh)
        self._identity = {
            "network": self._network,
            "loss": type(objective.loss).__name__,
            "penalty": [[type(p).__name__ for p in objective.penalties], _digest(objective)],
            "data": _rows_digest(feed.take, plan.rows, objective.net),
            "validation": task.validation
            and _rows_digest(held_out, len(task.validation), objective.net),
            "params": _digest(start.params),
            "key": _digest(task.member.key),
            "learning_rates": _digest(task.member.rate),
            "batch_size": plan.batch_size,
            "shuffle": bool(plan.shuffle),
            "patience": settings.patience,
        }
        if self._path.exists() and not settings.resume:
            raise ValueError(
                f"checkpoint {self._path} exists; pass resume=True to go on from it, or remove it"
            )
        files.check_writable(self._path)

    def restore(self, fresh: Run, history: History) -> tuple[Plan, Run, History]:
        """The saved run if there is one, else the fresh one."""
        if not self._path.exists():
            return self._plan, fresh, history
        header, arrays = files.read(self._path)
        if "checkpoint" not in header:
            raise ValueError(f"checkpoint {self._path} is a saved model; name another file")
        saved = header["checkpoint"]
        changed = [name for name, value in self._identity.items() if saved.get(name) != value]
        stored = {name.removeprefix("run.") for name in arrays if name.startswith("run.")}
        alike = np.isclose(saved.get("stride", np.nan), self._stride, rtol=0.01, atol=0)
        if not changed and not (alike and stored == set(named_leaves(fresh))):
            changed = ["optimizer"]
        if changed:
            raise ValueError(
                f"checkpoint {self._path} is of a run with another {' and '.join(changed)}; repeat "
                "that run's arguments, or name a new file"
            )
        run = files.filled(jax.eval_shape(_plain, fresh), arrays, "run.", self._path)
        run = jax.tree.map(_like, run, fresh)
        # The sums of an epoch's metrics, and where it can be entered, depend on its windows.
        plan = self._plan = dataclasses.replace(self._plan, window=saved["window"])
        if plan.windows:
            plan = dataclasses.replace(plan, epochs_at_once=1)
        history = {name: list(arrays[f"history.{name}"]) for name in history}
        return plan, placed(run, plan.mesh, split=plan.member_axis is not None), history

    def save(self, run: Run, history: History, params: Any) -> None:
        """Write the run. `load` opens a single run's file as a model with these `params`."""
        if jax.process_index():
            return
        own = {"window": self._plan.window, "stride": self._stride}
        header: dict[str, Any] = {"checkpoint": self._identity | own}
        tree = {"run": _plain(run), "history": {k: np.array(v) for k, v in history.items()}}
        if self._plan.member_axis is None:
            header["network"], tree["params"] = self._network, params
        files.write(self._path, header, named_leaves(tree))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(tree: Any) -> Any:
    """Random keys, which an optimiser's state may hold, as their bits."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def _like(saved: np.ndarray, fresh: jax.Array) -> jax.Array:
    if _is_key(fresh):
        return jax.random.wrap_key_data(jnp.asarray(saved), impl=jax.random.key_impl(fresh))
    return jnp.asarray(saved, fresh.dtype)


def _digest(tree: Any) -> str:
    return hashlib.sha256(
        b"".join(np.asarray(v).tobytes() for v in jax.tree.leaves(_plain(tree)))
    ).hexdigest()


def _rows_digest(take: Callable[[np.ndarray], Any], rows: int, net: Network) -> str:
    inputs, targets = hashlib.sha256(), hashlib.sha256()
    size = max(1, (1 << 22) // math.prod(net.input_shape))
    for start in range(0, rows, size):
        x, y = take(np.arange(start, min(rows, start + size)))
        inputs.update(np.asarray(x).tobytes())
        targets.update(np.asarray(y).tobytes())
    return inputs.hexdigest() + targets.hexdigest()


@functools.partial(jax.jit, static_argnames="plan")
def _stride(plan: Plan, task: Task, state: State) -> jax.Array:
    """How far three steps go. An optimiser is a closure, so only its behaviour can identify it."""
    member = task.member
    if plan.member_axis is not None:
        member, state = jax.tree.map(lambda leaf: leaf[0], (member, state))
    optimizer = plan.optimizer if member.rate is None else plan.optimizer(member.rate)
    end = jax.lax.fori_loop(
        0,
        3,
        lambda _, now: step(member.objective, optimizer, now, *task.probe, None, plan.method)[0],
        state,
    )
    return optax.tree.norm(optax.tree.sub(end.params, state.params))
