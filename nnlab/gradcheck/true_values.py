"""A reference function's true arrays, and samples of its rounding error in the dtypes given."""

import numpy as np

from nnlab.gradcheck.black_box import BlackBox
from nnlab.gradcheck.numerics import Leaves, as_float64, eps_of, nearby, norm
from nnlab.gradcheck.runners import Runner
from nnlab.gradcheck.traced_program import TracedProgram
from nnlab.gradcheck.user_code import UserCode

_NEARBY_POINTS = 2  # at which the rounding is measured too, since one point may be lucky
_MOST_MAGNIFICATION = 8  # of two ulps of the point, by rounding; more is another program


def arrays_of(
    runner: Runner,
    point: Leaves,
    weights: Leaves | None,
    *,
    as_given: bool = False,
    jitter: int | None = None,
) -> list[np.ndarray]:
    """A function's outputs, followed by its gradients if there are `weights` for its outputs.

    They are computed in float64, or with `as_given` in the user's dtypes.
    """
    options = {} if jitter is None else {"jitter": jitter}
    if weights is None:
        return as_float64(
            runner.value_as_given(point) if as_given else runner.value(point, **options)
        )
    run = runner.as_given if as_given else runner.value_and_grad
    outputs, gradient = run(point, list(weights), **options)
    return as_float64([*outputs, *gradient])


def truth_and_rounding(
    code: UserCode, reference: Runner, point: Leaves, weights: Leaves | None, dtype: np.dtype
) -> tuple[list[np.ndarray], list[list[np.ndarray]]]:
    """The true arrays at `point`, and several samples of each one's rounding error.

    The truth is the reference's own trace, widened. Tracing it again for float64 could give another
    program, with other random numbers or another `finfo`. Only what cannot be widened, such as
    PyTorch code, is called with float64 arguments, and that counts only if it changes little.
    """
    eps = eps_of(dtype)
    rounded_points = (
        as_float64(list(map(np.asarray, nearby(point, 2 * eps, seed), reference.given)))
        for seed in range(_NEARBY_POINTS)
    )
    points = [point, *rounded_points]

    def errors(exact: Runner, at: Leaves, truth: Leaves | None = None) -> list[np.ndarray]:
        truth = truth or arrays_of(exact, at, weights)
        return _differences(arrays_of(reference, at, weights, as_given=True), truth)

    if isinstance(reference, TracedProgram) and reference.precision == np.float64:
        truth = arrays_of(reference, point, weights)
        if reference.dtype == np.float64:  # the effect of an ulp of the point stands for rounding
            moved = (arrays_of(reference, at, weights) for at in points[1:])
            return truth, [_differences(each, truth) for each in moved]
        samples = [errors(reference, point, truth), *(errors(reference, at) for at in points[1:])]
        if reference.literals_dtype != np.float64:
            # The constants were rounded too, by about a third of what this moves them.
            moved_constants = arrays_of(reference, point, weights, jitter=1)
            samples.append([error / 3 for error in _differences(moved_constants, truth)])
        return truth, samples

    as_given = arrays_of(reference, point, weights, as_given=True)
    by_ulps = [
        _differences(arrays_of(reference, at, weights, as_given=True), as_given)
        for at in points[1:]
    ]
    exact = BlackBox(code, on_device=True)
    truth = arrays_of(exact, point, weights)
    first = _differences(as_given, truth)
    is_rounding = all(
        norm(error)
        <= _MOST_MAGNIFICATION
        * (max(map(norm, moves)) + eps * norm(np.nan_to_num(true, posinf=0, neginf=0)))
        for error, true, *moves in zip(first, truth, *by_ulps, strict=True)
    )
    if eps_of(exact.precision) < eps and reference.dtype != np.float64 and is_rounding:
        return truth, [first, *(errors(exact, at) for at in points[1:])]
    return as_given, [[move / 4 for move in moves] for moves in by_ulps]


def _differences(first: Leaves, second: Leaves) -> list[np.ndarray]:
    return [np.nan_to_num(a - b, posinf=0, neginf=0) for a, b in zip(first, second, strict=True)]
