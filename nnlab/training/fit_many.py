"""Train a stack of networks in one compiled program."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support import arguments
from nnlab._support.arrays import Params, dtype_of
from nnlab.networks.objective import Objective
from nnlab.training.driver import Driver
from nnlab.training.loop import Member
from nnlab.training.placement import mesh_of, spans_processes
from nnlab.training.prepare import check_finite, check_objective, continued, prepare
from nnlab.training.result import Results, StopReason
from nnlab.training.settings import Settings
from nnlab.training.shuffle import shuffle_seed
from nnlab.training.step import State, init_state


def fit_many(
    objective: Objective,
    stacked_params: Params | State,
    data: tuple[Any, Any],
    *,
    optimizer: Any,
    epochs: int,
    key: jax.Array | None = None,
    learning_rates: Any = None,
    **options: Any,
) -> Results:
    """Train every member of a stack on the same data, each as `fit` would on its own.

    A member that diverges keeps its last finite state, has "diverged" as its stop reason, and
    leaves the others alone.

    Args:
        objective: A penalty's strength may be an array with one value a member.
        stacked_params: Parameters with a leading member axis, as from `jax.vmap(net.init)(keys)`,
            or an earlier `results.state`.
        key: One key, which is split, or one a member.
        learning_rates: One a member. `optimizer` is then a function of the rate, such as
            `optax.adam`.
        options: The other arguments of `fit`. `devices` split the members.
    """
    for name in options:
        arguments.choice("each further argument", name, Settings.__dataclass_fields__)
    settings = Settings(optimizer=optimizer, epochs=epochs, **options)
    check_objective(objective)
    start = stacked_params.params if isinstance(stacked_params, State) else stacked_params
    count = _count_members(start)
    start = jax.vmap(objective.net.check_params)(start)
    check_finite(start)
    if (learning_rates is None) == callable(optimizer):
        raise ValueError(
            "optimizer must be an optimiser such as optax.adam(1e-3), or with learning_rates a "
            "function of the rate, such as optax.adam"
        )
    dtype = jnp.promote_types(dtype_of(start), jnp.float32)
    rates = (
        None
        if learning_rates is None
        else _one_each("learning_rates", learning_rates, count, dtype)
    )
    fresh = jax.vmap(lambda p, r: init_state(p, optimizer if r is None else optimizer(r)))(
        start, rates
    )
    strengths = jax.tree.map(lambda value: _one_each("strength", value, count, dtype), objective)
    keys = _keys(key, count)
    stack = (
        Member(strengths, keys, jax.vmap(shuffle_seed)(keys), rates),
        continued(stacked_params, fresh),
    )

    mesh = mesh_of(settings.devices)
    if spans_processes(mesh):
        raise ValueError(
            "devices must be this process's own for fit_many; pass jax.local_devices()"
        )
    # Copies of the first members fill the devices evenly, and are left out of the results.
    padded = count + -count % (1 if mesh is None else mesh.size)
    if padded > count:
        stack = jax.tree.map(lambda leaf: leaf[np.arange(padded) % count], stack)
    driver = prepare(*stack, data, _unpadded_callback(settings, count), padded)
    return driver.drive(functools.partial(_results, count))


def _count_members(params: Params) -> int:
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(params)}
    if len(sizes) != 1 or sizes <= {(), (0,)}:
        raise ValueError(
            "stacked_params must be arrays with one leading axis of members, as from "
            "jax.vmap(net.init)(jax.random.split(key, members))"
        )
    return sizes.pop()[0]


def _one_each(name: str, value: Any, count: int, dtype: Any) -> jax.Array:
    array = np.asarray(value)
    if array.shape not in ((), (count,)):
        raise ValueError(
            f"{name} has shape {array.shape}; give one value, or one for each of {count} members"
        )
    for each in np.unique(array):
        arguments.number(name, each)
    return jnp.asarray(np.broadcast_to(array, count), dtype)


def _keys(key: Any, count: int) -> jax.Array:
    key = jax.random.key(0) if key is None else key
    is_typed = jnp.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key)
    if np.ndim(key) < (1 if is_typed else 2):
        return jax.random.split(arguments.random_key(key), count)
    if len(key) != count:
        raise ValueError(f"key holds {len(key)} keys; give one, or one for each of {count} members")
    return jax.vmap(arguments.random_key)(key)


def _first(count: int, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:count] if len(leaf) > count else leaf, tree)


def _unpadded_callback(settings: Settings, count: int) -> Settings:
    if (callback := settings.callback) is None:
        return settings
    return dataclasses.replace(
        settings, callback=lambda epoch, *rest: callback(epoch, *_first(count, rest))
    )


def _results(count: int, driver: Driver, reason: StopReason) -> Results:
    run, (objective, keys, _, rates) = driver.run, driver.task.member
    swept = {} if rates is None else {"learning_rate": np.asarray(rates)}
    for i, penalty in enumerate(objective.penalties):
        name = type(penalty).__name__.lower()
        swept[f"{name}_{i}" if name in swept else name] = np.asarray(penalty.strength)
    by_member = {
        "params": driver.params(),
        "state": run.state,
        "history": {name: values.T for name, values in driver.history().items()},
        "stop_reason": np.array(driver.reasons(reason)),
        "best_epoch": np.full(run.epoch.shape, -1)
        if run.best is None
        else np.asarray(run.best.epoch),
        "epochs": np.asarray(run.epoch),
        "keys": keys,
        "swept": swept,
    }
    return Results(**_first(count, by_member), returns_best=bool(driver.settings.patience))
