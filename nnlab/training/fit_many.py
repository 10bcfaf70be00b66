"""Train a stack of networks in one compiled program."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnlab._support import arguments
from nnlab.compilation.cache import bounded_jit
from nnlab.networks.data import holds_batches, split_data, to_arrays
from nnlab.networks.objective import Objective
from nnlab.networks.padded import count_rows
from nnlab.training.host import train
from nnlab.training.options import Options
from nnlab.training.result import Results
from nnlab.training.shuffle import shuffle_seed
from nnlab.training.step import State
from nnlab.training.task import STEP_ARGUMENTS


def fit_many(
    objective: Objective | Callable[..., Any],
    stacked_params: Any,
    data: Any,
    *,
    optimizer: Any,
    epochs: int,
    key: jax.Array | None = None,
    learning_rates: Any = None,
    hyperparams: Mapping[str, Any] | None = None,
    member_weights: Any = None,
    **options: Any,
) -> Results:
    """Train M models of one architecture at once on the same data, each as `fit` would.

    Each model is called a member. It has its own shuffling, noise and early stopping. A member that
    diverges keeps its last finite state and gets "diverged" as its stop reason, while the others go
    on.

    Args:
        objective: An `Objective` or a loss function, as in `fit`. A penalty's strength may be an
            array (M,), with one value per member.
        stacked_params: Parameters with a leading axis of M members, as from
            `jax.vmap(net.init)(keys)`, or the `state` of earlier results to continue from.
        data: The tuple (x, y) or (x, y, weights), each with N rows, or an iterable of batches. All
            members share it.
        optimizer: An optax optimiser. With `learning_rates` or `hyperparams`, a function that
            takes those and returns an optimiser, such as `optax.adam`.
        epochs: The number of passes over the data.
        key: One random key, which is split, or M keys. The default is `jax.random.key(0)`.
        learning_rates: One learning rate per member, (M,). It is the first argument of `optimizer`.
        hyperparams: Keyword arguments of `optimizer` by name, each with one number per member,
            (M,), or one value for all.
        member_weights: Each member's weight for each row of `data`, (M, N), such as the counts of a
            bootstrap sample. They multiply the data's own weights, and do not apply to validation.
        **options: The other keyword arguments of `fit`. Here `devices` splits the members, and the
            callback gets parameters and metrics with a leading axis of members.

    Returns:
        A `Results`, whose arrays have a leading axis of M members.

    Raises:
        DivergedError: If no member could go on, and a validation loss is not finite.
        GradientCheckError: If a check that `check_every` asked for failed.
        ValueError: If an argument is invalid, or `checkpoint` belongs to another run.
    """
    for name in options:
        arguments.choice("each further argument", name, (*STEP_ARGUMENTS, *Options.__annotations__))
    start = stacked_params.params if isinstance(stacked_params, State) else stacked_params
    count = _count_members(start)
    optimizer, swept = _split_hyperparams(optimizer, learning_rates, hyperparams, count)
    if member_weights is not None:
        data, member_weights = _check_member_weights(data, member_weights, count)
    keys, seeds = _keys_and_seeds(_check_keys(key, count), count=count)
    member = {"key": keys, "seed": seeds, "hyperparams": swept, "weights": member_weights}
    options["epochs"] = epochs
    return train(objective, stacked_params, data, optimizer, member, options)


def _split_hyperparams(
    optimizer: Any, rates: Any, hyperparams: Any, count: int
) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the optimiser, and the hyperparameters that have one value per member.

    If there are such hyperparameters, the optimiser is returned as a function of them.
    """
    if not isinstance(hyperparams, Mapping | None):
        raise ValueError(
            f'hyperparams must be a dict such as {{"b1": values}}, got {hyperparams!r}'
        )
    if (rates is None and not hyperparams) == callable(optimizer):
        raise ValueError(
            "optimizer must be an optimiser such as optax.adam(1e-3), or with learning_rates or "
            "hyperparams a function of the rate and the others, such as optax.adam"
        )
    swept, shared = {}, {}
    for name, value in (hyperparams or {}).items():
        if not np.ndim(value) and not isinstance(value, float):
            shared[name] = value  # such as a flag, a mask or a schedule
            continue
        array = np.asarray(value)
        is_valid = array.dtype.kind in "fiu" and np.isfinite(array).all()
        if array.shape not in ((), (count,)) or not is_valid:
            raise ValueError(
                f"hyperparams[{name!r}] must be one value, or one finite number for each of "
                f"{count} members; got {value!r}"
            )
        swept[name] = np.broadcast_to(array, count).astype(
            float if array.dtype.kind == "f" else "i4"
        )
    if rates is not None:
        if "learning_rate" in swept | shared:
            raise ValueError("give the learning rate in learning_rates or in hyperparams, not both")
        swept["learning_rate"] = np.asarray(
            arguments.one_per_member("learning_rates", rates, count, float)
        )
        optimizer = functools.partial(_with_rate_first, optimizer)
    if not swept:
        return optimizer(**shared) if shared else optimizer, {}
    return functools.partial(optimizer, **shared), swept


def _with_rate_first(optimizer: Any, learning_rate: Any, **others: Any) -> Any:
    return optimizer(learning_rate, **others)


def _check_member_weights(data: Any, weights: Any, count: int) -> tuple[Any, np.ndarray]:
    """Return the data, with weights of 1 if it has none, and the members' weights as floats."""
    if holds_batches(data):
        raise ValueError("member_weights needs data as arrays, whose rows have numbers")
    batch, weights = split_data("data", data), np.asarray(weights, float)
    rows = count_rows(to_arrays("data", batch))
    if weights.shape != (count, rows):
        raise ValueError(
            f"member_weights has shape {weights.shape} but must be (members, N), {(count, rows)}"
        )
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("member_weights must be finite, and none may be negative")
    return batch._replace(weights=np.ones(rows)) if batch.weights is None else batch, weights


def _count_members(params: Any) -> int:
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(params) if hasattr(leaf, "shape")}
    if len(sizes) != 1 or sizes <= {(), (0,)}:
        raise ValueError(
            "stacked_params must be arrays with one leading axis of members, as from "
            "jax.vmap(net.init)(jax.random.split(key, members))"
        )
    return sizes.pop()[0]


def _check_keys(key: Any, count: int) -> jax.Array:
    key = jax.random.key(0) if key is None else key
    is_typed = jnp.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key)
    if np.ndim(key) < (1 if is_typed else 2):
        return arguments.random_key(key)
    if len(key) != count:
        raise ValueError(f"key holds {len(key)} keys; give one, or one for each of {count} members")
    return jax.vmap(arguments.random_key)(key)


@functools.partial(bounded_jit, expected_calls=1)
def _keys_and_seeds(key: jax.Array, *, count: int) -> tuple[jax.Array, jax.Array]:
    keys = key if key.ndim else jax.random.split(key, count)
    return keys, jax.vmap(shuffle_seed)(keys)
