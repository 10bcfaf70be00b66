"""Train one network."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from nnlab._support import arguments
from nnlab._support.arrays import Params, cast, dtype_of
from nnlab.io.files import AnyPath
from nnlab.networks.objective import Method, Objective
from nnlab.tracing.precision import Precision
from nnlab.training.driver import Driver
from nnlab.training.loop import Member
from nnlab.training.prepare import check_finite, check_objective, continued, prepare
from nnlab.training.result import DivergedError, Result, StopReason
from nnlab.training.settings import Callback, Settings
from nnlab.training.shuffle import shuffle_seed
from nnlab.training.step import State, init_state


def fit(
    objective: Objective,
    params: Params | State,
    data: tuple[Any, Any],
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None = 32,
    key: jax.Array | None = None,
    method: Method = "backprop",
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    shuffle: bool = True,
    precision: Precision = "float32",
    devices: Sequence[Any] | None = None,
    stream: bool | None = None,
    callback: Callback | None = None,
    check_every: int | None = None,
    checkpoint: AnyPath | None = None,
    checkpoint_every: int = 1,
    resume: bool = False,
    progress: bool = False,
) -> Result:
    """Train `params` on `data`, an (x, y) pair, using every row once an epoch.

    Args:
        params: Starting parameters, or an earlier `result.state` to go on from.
        optimizer: Any optax optimiser. Reuse the object: a new one compiles anew.
        batch_size: Rows a step; the last batch may be smaller. None means all rows.
        key: Decides the shuffling and the noise. The default is `jax.random.key(0)`.
        method: "backprop" for the hand-written rules, or "autodiff" for `jax.grad`.
        validation: An (x, y) pair to evaluate after each epoch.
        patience: Stop after this many epochs with no new lowest validation loss, and return the
            best epoch's parameters.
        precision: Of the products in a step: "float32", "tensorfloat32" or "bfloat16".
        devices: Split each batch over these. Across processes, each passes its own rows.
        stream: Keep the data on the host. By default, done for a memory-mapped file and for data
            that would take half of the device's memory.
        callback: Called as callback(epoch, params, metrics) after each epoch, counted from 0.
            Returning True stops training.
        check_every: Run `cross_check` on a batch before training and after every so many epochs.
        checkpoint: A file for the run, written every `checkpoint_every` epochs, at the end and on
            Ctrl-C. Short epochs are run, and so saved, several at a time.
        resume: Go on from `checkpoint` if it exists, up to `epochs` in all.
        progress: Show a progress bar.

    Raises:
        DivergedError: The loss or a parameter is no longer finite, or the loss grew a millionfold.
            This error, and the KeyboardInterrupt from Ctrl-C, carry the last finite state as
            `.result`.
        GradientCheckError: A `check_every` check failed. It carries `.report` and `.result`.
    """
    given = locals()
    settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__})
    check_objective(objective)
    start = objective.net.check_params(params.params if isinstance(params, State) else params)
    check_finite(start)
    state = continued(params, init_state(start, optimizer))
    key = jax.random.key(0) if key is None else arguments.random_key(key)
    member = Member(cast(objective, dtype_of(state.params)), key, shuffle_seed(key), None)
    result = prepare(member, state, data, settings).drive(_result)
    if result.stop_reason == "diverged":
        raise DivergedError(
            f"training diverged after {result.epochs} good epochs: the loss or the parameters blew "
            "up. Lower the learning rate, clip the gradient or standardise the data",
            result,
        )
    return result


def _result(driver: Driver, reason: StopReason) -> Result:
    best = -1 if driver.run.best is None else int(driver.run.best.epoch)
    (reason,) = driver.reasons(reason)
    return Result(
        driver.params(), driver.run.state, driver.history(), reason, best if best >= 0 else None
    )
