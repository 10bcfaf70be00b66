"""Rules of kinds that the scoreboard lacks. Each is right when k = 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint

import nnlab

RNG = np.random.default_rng(1)
X, A = RNG.standard_normal(12), RNG.standard_normal((12, 12))
A32 = A.astype(np.float32)


def with_jvp(forward, slope):
    function = jax.custom_jvp(forward)
    function.defjvp(lambda x, t: (function(x[0]), slope(x[0], t[0])))
    return function


def newton_sqrt(k):
    def solve(a):
        return jax.lax.while_loop(
            lambda r: abs(r * r / a - 1).max() > 4 * jnp.finfo(a.dtype).eps,
            lambda r: (r + a / r) / 2,
            a,
        )

    return with_jvp(solve, lambda a, t: k * t / (2 * solve(a))), 1 + X**2, None


def in_scan_cond_and_checkpoint(k):
    cell = jax.checkpoint(with_jvp(jnp.tanh, lambda x, t: k * t / jnp.cosh(x) ** 2))

    def step(h, row):
        return jax.lax.cond(row[0] > 0, cell, jnp.sin, h + row), None

    return jax.jit(lambda x: jax.lax.scan(step, x, A.astype(x.dtype))[0]), X, None


def stable_where_autodiff_is_not(k):
    def forward(x):
        return jnp.where(x > 40, x, jnp.log1p(jnp.exp(x)))

    return with_jvp(forward, lambda x, t: k * t * jax.nn.sigmoid(x)), np.array([1.0, 1e3]), None


def autodiff_wrong_at_a_special_point(k):
    def forward(x):
        return jnp.where(x == 0, 1, jnp.expm1(x) / jnp.where(x == 0, 1, x))

    return with_jvp(forward, lambda x, t: k * t / 2), 0.0, None


def callback(k):
    def forward(x):
        return jax.pure_callback(np.sinh, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    return with_jvp(forward, lambda x, t: k * t * jnp.cosh(x)), X, None


def stop_gradient(k):
    return lambda x: (k * x**2 + (1 - k) * jax.lax.stop_gradient(x**2)).sum(), X, None


def python_branch(k):
    cube = with_jvp(lambda x: x**3, lambda x, t: 3 * k * t * x**2)
    return lambda x: cube(x).sum() if x[0] > -9 else x.sum(), X, None


def complex_output(k):
    return lambda x: jnp.fft.fft(with_jvp(jnp.exp, lambda x, t: k * t * jnp.exp(x))(x)), X, None


def float32_constants(k):
    gram = jnp.asarray(A32)
    return lambda x: ((gram @ x) ** 2).sum(), X, lambda x: 2 * k * (gram.T @ gram) @ x


def log_determinant(k):
    return lambda a: np.linalg.slogdet(a)[1], A, lambda a: k * np.linalg.inv(a).T


def nuclear_norm(k):
    def grad(a):
        u, _, vt = np.linalg.svd(a)
        return k * u @ vt

    return lambda a: np.linalg.norm(a, "nuc"), A, grad


def abs_and_var(k):
    """The complex step would be wrong here."""
    return lambda x: np.abs(x).sum() + x.var(), X, lambda x: k * (np.sign(x) + (x - x.mean()) / 6)


def fast_ripple(k):
    return lambda x: np.sin(1e5 * x).sum(), X, lambda x: k * 1e5 * np.cos(1e5 * x)


def far_from_the_origin(k):
    return lambda x: np.sin(x).sum(), 1e6 + X, lambda x: k * np.cos(x)


def narrow_bump(k):
    def f(x):
        return np.exp(-(((x - 1) / 1e-6) ** 2))

    return f, 1 + 5e-7, lambda x: -2 * k * (x - 1) / 1e-12 * f(x)


def near_a_pole(k):
    return lambda x: np.log(x).sum(), np.logspace(-7, 0, 8), lambda x: k / x


def tiny_parameters(k):
    return lambda x: np.exp(x).sum(), 1e-14 * X, lambda x: k * np.exp(x)


def shift_that_cancels(k):
    return lambda x: (np.sin(x).sum() + 1e7 - 1e7) / 3, X, lambda x: k * np.cos(x) / 3


def hidden_float32(k):
    def f(x):
        return float(np.sin(x.astype(np.float32)).sum()) / 3 + 0.1 * np.sum(x**2)

    return f, X, lambda x: (1 + 30 * (k - 1)) * np.cos(x) / 3 + 0.2 * x


def mixed_scales(k):
    return lambda x: np.log(x).sum(), np.array([1e-8, 1.0, 1e4]), lambda x: k / x


def a_stock_rule_with_a_static_argument(k):
    return (
        lambda x: jax.scipy.special.log_ndtr(x).sum() + (k - 1) * jax.lax.stop_gradient(x).sum(),
        X,
        None,
    )


def a_solver_with_its_own_adjoint(k):
    def f(rate):
        rate = k * rate + (1 - k) * jax.lax.stop_gradient(rate)
        return odeint(
            lambda y, t: -rate * y, jnp.ones(2, rate.dtype), jnp.arange(2, dtype=rate.dtype)
        )[-1]

    return f, np.array([1.0, -1.0]), None


RULES = [
    mixed_scales,
    a_stock_rule_with_a_static_argument,
    a_solver_with_its_own_adjoint,
    newton_sqrt,
    in_scan_cond_and_checkpoint,
    stable_where_autodiff_is_not,
    autodiff_wrong_at_a_special_point,
    callback,
    stop_gradient,
    python_branch,
    complex_output,
    float32_constants,
    log_determinant,
    nuclear_norm,
    abs_and_var,
    fast_ripple,
    far_from_the_origin,
    narrow_bump,
    near_a_pole,
    tiny_parameters,
    shift_that_cancels,
    hidden_float32,
]


@pytest.mark.parametrize("rule", RULES)
def test_right_passes_and_a_thousandth_off_fails(rule):
    nnlab.testing.assert_grad(*rule(1.0))
    assert nnlab.check_grad(*rule(1.001)).verdict == "fail"


@pytest.mark.parametrize(
    ("f", "x", "grad"),
    [
        (lambda x: (x**2).sum(), np.zeros(3), None),
        (lambda x: ((A @ x - X) ** 2).sum(), np.linalg.solve(A, X), None),
        (lambda x: np.cos(x).sum(), np.zeros(3), lambda x: -np.sin(x)),
        (lambda x: x**3, 0.0, lambda x: 3 * x**2),
        (lambda x: jax.nn.relu(x).sum(), -1 - X**2, None),
        (lambda x: np.maximum(x, 0).sum(), -1e-3 * X**2, np.zeros_like),
    ],
)
def test_a_gradient_of_zero_passes_where_it_is_right(f, x, grad):
    nnlab.testing.assert_grad(f, x, grad)
    assert nnlab.check_grad(f, x, lambda x: 0 * x + 1e-3).verdict == "fail"


@pytest.mark.defaults
def test_a_leaf_that_cancels_out_passes_beside_one_that_does_not():
    def f(p):
        return jax.nn.log_softmax(A * p["gain"] + p["shift"][:, None]).sum()

    nnlab.testing.assert_grad(f, {"gain": 1.0, "shift": X})


@pytest.mark.parametrize(("weight", "verdict"), [(None, "pass"), (1e-12, "inconclusive")])
def test_a_black_box_leaf_that_moves_nothing_passes_only_if_unused(weight, verdict):
    def f(p):
        return np.sum(p[0] ** 2) + 1e6 + (weight * p[1].sum() if weight else 0)

    assert nnlab.check_grad(f, [X, X], lambda p: [2 * p[0], 0 * p[1]]).verdict == verdict


@pytest.mark.parametrize("s", [9.0, 15.0, 18.0, 25.0])
def test_a_rule_more_accurate_than_autodiff_does_not_fail(s):
    assert nnlab.check_grad(jnp.tanh, s, lambda s: 1 / jnp.cosh(s) ** 2).verdict != "fail"


@pytest.mark.parametrize("seed", range(60))
def test_random_black_boxes(seed):
    rng = np.random.default_rng(seed)
    outer, slope = [
        (np.sin, np.cos),
        (np.abs, np.sign),
        (np.arctan, lambda s: 1 / (1 + s * s)),
        (np.square, lambda s: 2 * s),
        (lambda s: np.maximum(s, 0), lambda s: s > 0),
    ][seed % 5]
    size, scale = rng.choice([1, 3, 200]), 10 ** rng.uniform(-8, 8)
    x = rng.standard_normal(size) * 10 ** rng.uniform(-2, 2)
    a, shift = rng.standard_normal((30, size)) * 10 ** rng.uniform(-1, 1), 10 ** rng.uniform(0, 5)
    for k, verdict in ((1, "pass"), (1.001, "fail")):
        report = nnlab.check_grad(
            lambda x: scale * (outer(a @ x).sum() + shift),
            x,
            lambda x, k=k: k * scale * slope(a @ x) @ a,
        )
        assert report.verdict == verdict
