"""A pass is sharp, a failure is true, and both say what a user needs to know."""

import cProfile
import pstats
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import cg

import nnlab
from nnlab.gradcheck.doubts import Doubt

RNG = np.random.default_rng(2)
X, A = RNG.standard_normal(4), RNG.standard_normal((4, 4))
Z = X + 1j * A[0]


def ruled(function, slope, forward=None):
    rule = jax.custom_vjp(function)
    rule.defvjp(lambda x: ((forward or function)(x), x), lambda x, delta: (slope(x) * delta,))
    return rule


def test_a_gradient_that_only_float64_gets_right_is_no_pass():
    def sinc(x):
        return jnp.sin(np.pi * x) / (np.pi * x)

    report = nnlab.check_grad(sinc, np.float32(1e-5))
    assert (report.verdict, report.rows[0].doubt) == ("inconclusive", Doubt.DTYPE)
    assert "in float32 for -3.29e-05" in report.reason  # the slope is −π² x / 3
    assert report.records()[0]["doubt"] == "dtype"

    report = nnlab.check_grad(sinc, np.float32(0.75))
    assert report.verdict == "pass"
    assert 0 < report.rows[0].error_as_given < 1e-6
    assert "In float32, as given" in str(report)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (jnp.tanh, 9.5),
        (lambda x: (3 * x - 1) ** 2, 1 / 3),
        (lambda x: x * jax.random.normal(jax.random.key(0)), 1.0),
    ],
    ids=["saturated", "at a minimum", "other draws"],
)
def test_what_float32_must_lose_is_not_held_against_it(f, x):
    nnlab.testing.assert_grad(f, np.float32(x))


@pytest.mark.parametrize("f", [jnp.sinc, ruled(jnp.cos, lambda x: -jnp.sin(x))])
def test_a_gradient_of_zero_claims_no_relative_error(f):
    report = nnlab.check_grad(f, np.float64(1e-12 if f is jnp.sinc else 0))
    (row,) = report.rows
    assert report.verdict == "pass"
    if row.zero_within is None:  # newer versions of JAX have the slope of sinc right
        assert f is jnp.sinc
        assert row.error < report.sensitivity
        with jax.enable_x64(True):
            assert jax.grad(f)(1e-12) == pytest.approx(-(np.pi**2) / 3e12, report.sensitivity, 0)
    else:
        assert report.sensitivity == np.inf
        assert "caught" not in report.reason
        assert 3.3e-12 * (f is jnp.sinc) < row.zero_within < 1e-6


@pytest.mark.parametrize(
    ("f", "x", "grad"),
    [
        (lambda x: (x**2).sum(), X, lambda x: 2 * x),
        (lambda x: np.exp(1j * x).sum(), X, lambda x: 1j * np.exp(1j * x)),
        (lambda x: np.exp(1j * x), X, lambda x: 1j * np.exp(1j * x)),
        (lambda x: np.exp(1j * x), X, lambda x: np.diag(1j * np.exp(1j * x))),
        (lambda z: (abs(z) ** 2).sum(), Z, lambda z: 2 * z.conj()),
        (np.sin, 1 + 2j, np.cos),
        (lambda z: jnp.sin(z).sum(), Z.astype(np.complex64), jnp.cos),
    ],
)
def test_complex_gradients(f, x, grad):
    nnlab.testing.assert_grad(f, x, grad)
    for error in (5j, 5):
        assert nnlab.check_grad(f, x, lambda x, e=error: grad(x) + e).verdict == "fail"


def test_complex_parameters_under_jax():
    assert nnlab.check_grad(ruled(jnp.sin, jnp.cos), Z)
    report = nnlab.check_grad(lambda p: (p["z"] * jax.lax.stop_gradient(p["z"])).real, {"z": 1j})
    assert report.failures == ["['z'].imag"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_cast_that_feeds_only_a_comparison_lowers_nothing(wrap):
    both = wrap(lambda x: (x.astype(jnp.bfloat16), jnp.sin(x)))

    def f(x):
        narrow, sine = both(x)
        return jnp.where(narrow < 100, sine, 0).sum()

    report = nnlab.check_grad(f, X, lambda x: 1.02 * jnp.cos(x))
    assert (report.verdict, report.precision) == ("fail", "float64")


def test_the_line_that_pins_float32_is_named():
    def sine(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def loss(w):
        return ruled(sine, jnp.cos)(w.astype(jnp.float32))

    report = nnlab.check_grad(loss, X)
    assert report.verdict == "pass"
    assert f"pins float32 at {__file__}:{sine.__code__.co_firstlineno + 1}" in report.notes[0]
    assert (report.precision, "nnlab.compare" in report.notes[0]) == ("float32", True)


def test_what_the_code_raised_is_reported():
    def f(x):
        return jax.lax.mul(x, np.float32(2)) if x > 0 else x

    pinned, black_box, _ = nnlab.check_grad(f, np.float32(1)).notes
    assert f"raised TypeError at {__file__}:{f.__code__.co_firstlineno + 1}" in pinned
    assert "tracing it raised TracerBoolConversionError" in black_box
    with pytest.raises(ZeroDivisionError):
        nnlab.check_grad(lambda x: x * (1 / 0), 1.0)


def solve_with_a_transpose_off_by(error):
    off = np.array([1 + error, 1, 1, 1])
    return lambda b: jax.lax.custom_linear_solve(
        lambda v: 2 * v, b, lambda _, b: b / 2, lambda _, b: off * b / 2
    )


def primitive_with_a_rule_off_by(error, code=lambda x: 2 * x):
    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(code, multiple_results=False))
    ad.defjvp(double, lambda t, x: 2 * t * np.array([1 + error, 1, 1, 1]))
    return double.bind


@pytest.mark.parametrize("make", [solve_with_a_transpose_off_by, primitive_with_a_rule_off_by])
def test_a_rule_that_cannot_be_set_aside_is_not_its_own_reference(make):
    def check(error, shift):
        return nnlab.check_grad(lambda x: (make(error)(x) + jax.nn.relu(x)).sum() + shift, X)

    assert check(1e-5, 0.0).verdict == "fail"
    report = check(1e-5, 1e12)  # which differences cannot see
    assert report.verdict == "fail" or report.sensitivity > 1e-5


def test_a_primitive_that_hides_its_loop_may_be_a_solver():
    def halves(x):
        return jax.lax.fori_loop(0, 12, lambda _, total: x + total / 2, x)

    loose, wrong = (
        nnlab.check_grad(primitive_with_a_rule_off_by(e, halves), X) for e in (1e-3, 0.2)
    )
    assert (loose.records()[0]["doubt"], wrong.verdict) == ("solver", "fail")


@pytest.mark.parametrize(("offset", "verdict"), [(1.0, "fail"), (1e-6, "fail"), (0.0, "pass")])
def test_a_forward_rule_must_return_the_functions_value(offset, verdict):
    rule = ruled(jnp.sin, jnp.cos, lambda x: jnp.cos(x - np.pi / 2) + offset)
    report = nnlab.check_grad(rule, X)
    assert report.verdict == verdict
    assert ("forward pass differs" in report.reason) == (verdict == "fail")


def signed_log(x):
    return jnp.sign(x) * jnp.log1p(abs(x))


def test_one_elements_kink_does_not_hide_another():
    report = nnlab.check_grad(lambda x: jax.nn.relu(x[0]) + signed_log(x[1]), np.zeros(2))
    found = report.rows[0].mismatch
    assert (report.verdict, found.index, found.value) == ("fail", (1,), 0)
    assert found.expected == pytest.approx(1, abs=1e-3)


def test_a_failure_quotes_a_slope_without_the_weights():
    report = nnlab.check_grad(signed_log, np.array([2.0, 0.0]))
    assert "output[1], element [1] is 0 but should be 1 " in report.reason

    wrong = A.copy()
    wrong[2, 1] += 1
    found = nnlab.check_grad(lambda x: A @ x, X, lambda x: wrong).rows[0].mismatch
    assert (found.output, found.index) == ("output[2]", (1,))
    assert (found.value, found.expected) == pytest.approx((wrong[2, 1], A[2, 1]))

    rule = ruled(jnp.sin, lambda x: jnp.cos(x).at[3].set(7))
    found = nnlab.check_grad(lambda x: {"a": x[0], "b": rule(x)}, X).rows[0].mismatch
    assert found.output == "output['b'][3]"
    assert (found.value, found.expected) == pytest.approx((7, np.cos(X[3])))


def conjugate_gradients(tolerance):
    basis = np.random.default_rng(0).standard_normal((30, 30))
    matrix = basis @ basis.T / 30 + np.eye(30)
    return lambda b: jax.scipy.sparse.linalg.cg(lambda v: matrix @ v, b, tol=tolerance)[0], basis[0]


def fixed_point(tolerance):
    """Of x = x / 2 + a, with the exact solution's slope as its rule."""

    def solve(a):
        def unsettled(x):
            return abs(x / 2 + a - x).max() > tolerance

        return jax.lax.while_loop(unsettled, lambda x: x / 2 + a, 0 * a)

    return ruled(solve, lambda a: 2), X


def pendulum(tolerance):
    def swing(p):
        def field(y, t):
            return jnp.array([y[1], -p[0] * jnp.sin(y[0]) - p[1] * y[1]])

        start, times = jnp.array([1.0, 0.0]), jnp.array([0.0, 5.0])
        return odeint(field, start, times, rtol=tolerance, atol=tolerance)[-1, 0]

    return swing, np.array([9.0, 0.1])


@pytest.mark.parametrize(
    ("solver", "tolerance"), [(conjugate_gradients, 1e-5), (fixed_point, 1e-3), (pendulum, 1e-6)]
)
def test_a_solvers_tolerance_is_no_failure(solver, tolerance):
    report = nnlab.check_grad(*solver(tolerance))
    assert (report.verdict, report.rows[0].doubt) == ("inconclusive", Doubt.SOLVER)
    assert "tighten" in report.reason


def test_a_solver_passes_when_tight_and_does_not_shelter_a_wrong_rule():
    nnlab.testing.assert_grad(*fixed_point(1e-13))
    solve, a = fixed_point(1e-3)
    assert nnlab.check_grad(ruled(solve, lambda a: 2.1), a).verdict == "fail"


@pytest.mark.parametrize(
    ("tolerance", "slope", "verdict"),
    [(1e-4, 2, "inconclusive"), (1e-4, 2.1, "fail"), (1e-14, 2, "pass"), (1e-14, 2.0001, "fail")],
)
@pytest.mark.parametrize("in_a_callback", [False, True])
def test_a_solver_that_jax_cannot_trace(tolerance, slope, verdict, in_a_callback):
    def solve(a):
        a, x = np.asarray(a), np.zeros_like(a)
        while abs(x / 2 + a - x).max() > tolerance:
            x = x / 2 + a
        return x

    def call(a):
        return jax.pure_callback(solve, jax.ShapeDtypeStruct(a.shape, a.dtype), a)

    a = np.array([0.7, -1.3, 0.4])
    if in_a_callback:
        report = nnlab.check_grad(ruled(call, lambda a: slope), a)
    else:
        report = nnlab.check_grad(solve, a, lambda a: np.full(3, slope, float))
    assert report.verdict == verdict
    assert (report.rows[0].doubt is Doubt.SOLVER) == (verdict == "inconclusive")


def scipy_cg(**tolerances):
    rng = np.random.default_rng(0)
    basis, weights, b = rng.standard_normal((70, 70)), *rng.standard_normal((2, 70))
    matrix = basis @ basis.T / 70 + np.eye(70)
    exact = np.linalg.solve(matrix, weights)
    return lambda b: weights @ cg(matrix, b, **tolerances)[0], b, lambda b: exact


def scipy_decay(**tolerances):
    def last_value(p):
        return solve_ivp(lambda t, y: -p[0] * y, (0, 2), [p[1]], **tolerances).y[0, -1]

    return last_value, np.array([1.3, 0.7]), lambda p: np.exp(-2 * p[0]) * np.array([-2 * p[1], 1])


@pytest.mark.parametrize("solver", [scipy_cg, scipy_decay])
def test_a_solver_that_takes_the_same_steps_everywhere_is_known_by_its_tolerance(solver):
    f, x, grad = solver()
    report = nnlab.check_grad(f, x, grad)
    assert (report.verdict, report.rows[0].doubt) == ("inconclusive", Doubt.SOLVER)
    assert "ran with rtol=" in report.reason
    assert nnlab.check_grad(f, x, lambda x: 1.3 * grad(x)).verdict == "fail"

    f, x, grad = solver(rtol=1e-13, atol=1e-14)
    assert nnlab.check_grad(f, x, grad).verdict == "pass"
    assert nnlab.check_grad(f, x, lambda x: grad(x) + 1e-5).verdict == "fail"
    assert sys.getprofile() is None


def test_a_solvers_inner_tolerances_excuse_nothing():
    f, x, grad = scipy_decay(method="BDF", rtol=1e-10, atol=1e-12)
    assert nnlab.check_grad(f, x, lambda x: grad(x) * [1.01, 1]).verdict == "fail"


def test_a_check_leaves_a_running_profiler_on():
    with cProfile.Profile() as profiler:
        nnlab.check_grad(*scipy_decay())
        nnlab.mlp((2, 1))
    assert "mlp" in {name for _, _, name in pstats.Stats(profiler).stats}


@pytest.mark.parametrize(
    ("f", "grad"),
    [
        (lambda x: np.sin(x) * np.allclose(x, x), np.cos),
        (lambda x, tol=1e-3: np.sin(x.clip(tol)), np.cos),
        (lambda x: np.maximum(x - 0.3, 0), lambda x: 1.0 * (x > 0.3)),
        (lambda x: 1 / (x - 0.3), lambda x: -((x - 0.3) ** -2)),
        (lambda x: x + (x > 0.3), np.ones_like),
        (lambda x: np.sin(x.astype(np.float32)).astype(float), np.cos),
    ],
    ids=["allclose", "tol without a loop", "kink", "pole", "step", "rounding"],
)
def test_other_roughness_is_not_taken_for_a_solver(f, grad):
    x = np.array([0.7, 1.3, 0.5])
    assert nnlab.check_grad(f, x, lambda x: grad(x) * [1, 1.005, 1]).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_a_while_loop_is_checked_in_forward_mode(factor, verdict):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda t, _, x: factor * t * jnp.cos(x))

    def f(p):
        def step(state):
            return state[0] + 1, p["gain"] * sine(state[1])

        return jax.lax.while_loop(lambda state: state[0] < 3, step, (0, p["x"]))[1]

    report = nnlab.check_grad(f, {"gain": 2.0, "x": X})
    assert report.verdict == verdict
    assert "checked in forward mode" in report.notes[0]


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.1, "fail")])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_sum_in_a_varying_order_is_judged_within_its_noise(dtype, factor, verdict):
    rng = np.random.default_rng(0)
    data = rng.standard_normal(5000) + 0.01

    def f(x):
        return float(np.cumsum(rng.permutation(np.sin(x) * data), dtype=dtype)[-1])

    report = nnlab.check_grad(f, 0.5, lambda x: factor * np.cos(x) * data.sum())
    assert report.verdict == verdict
    assert "within that noise" in report.notes[0]


def test_the_right_call_is_shown():
    call = re.escape("check_grad(lambda p: f(*p), (a, b))")
    for arguments in ((X, X), ((X, X),)):
        for f in (lambda a, b: a @ b, jax.jit(lambda a, b: a @ b)):
            with pytest.raises(ValueError, match=call):
                nnlab.check_grad(f, *arguments)
    tensor = type("Tensor", (), {"__module__": "torch", "dtype": object()})()
    for f, params in ((jnp.sin, {"w": tensor}), (lambda x: tensor, X)):
        with pytest.raises(ValueError, match=r"torch\.tensor\(x\)"):
            nnlab.check_grad(f, params)


def test_a_large_float64_constant_beside_float32_parameters():
    data = np.linspace(0, 1, 2000)
    nnlab.testing.assert_grad(lambda w: jnp.sin(w * data).sum(), np.float32(1))


def test_a_rejection_sampler_is_not_taken_for_a_solver():
    def draw(a):
        def again(state):
            key, sub = jax.random.split(state[0])
            return key, a * jax.random.uniform(sub, dtype=a.dtype)

        return jax.lax.while_loop(lambda state: state[1] < 0.5, again, (jax.random.key(0), 0 * a))[
            1
        ]

    assert nnlab.check_grad(ruled(draw, lambda a: 1.001 * draw(a) / a), 1.0).verdict == "fail"


def test_a_tie_between_leaves_is_a_kink_for_all_of_them():
    """By x alone, clip(x, 0, 0) is flat, and JAX's convention gives it a slope."""
    assert nnlab.check_grad(lambda p: jnp.clip(*p), [0.0] * 3).verdict == "inconclusive"
    report = nnlab.check_grad(lambda p: jax.nn.relu(p[0]) + signed_log(p[1]), [0.0, 0.0])
    assert report.failures == ["[1]"]
