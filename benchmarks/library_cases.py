"""`check_grad` and JAX's own checker on gradients from public libraries.

    python benchmarks/library_cases.py

JAX's checker runs in float64 at its default tolerances, which is its best. A case with a closed
form is a fault if JAX's gradient, in float32 or in float64, is not finite or is over 1% from it.
Every case that either checker does not pass must have one; the others are taken to be right.
"""

import collections
import functools
import math

import audit_jax
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
import lineax
import numpy as np
import optax
import optimistix
from flax import linen, nnx
from jax.experimental.ode import odeint
from jax.scipy import special
from jax.test_util import check_grads

import nnlab

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, SCORES = np.float32(RNG.standard_normal((2, 3, 4)))
LABELS, CHANCES = np.arange(3), np.float32(RNG.dirichlet(np.ones(4), 3))
ROOT = RNG.standard_normal((30, 30))
DEFINITE = np.float32(ROOT @ ROOT.T / 30 + np.eye(30))

RIGHT_SIDE, RATES = np.float32(RNG.standard_normal(30)), np.float32([1, -1])

# Points that were chosen because the gradient is suspect there, with the true one.
SUSPECTS = {
    "det at diag(0, 1, 2, 3)": (jnp.linalg.det, np.diag(np.arange(4)), np.diag([6, 0, 0, 0])),
    "spence at 1": (special.spence, 1, -1),
    "spence at 2": (special.spence, 2, -np.log(2)),
    "special.i0 at 0": (special.i0, 0, 0),
    "the slope of jnp.i0 at 0": (jax.grad(jnp.i0), 0, 0.5),
    "the slope of hypot(x, 1) at 1": (jax.grad(lambda x: jnp.hypot(x, 1)), 1, 2**-1.5),
    "poch(x, 1.6) at 0": (lambda x: special.poch(x, 1.6), 0, math.gamma(1.6)),
    "laplace.cdf at 4000": (jax.scipy.stats.laplace.cdf, 4000, 0),
    "sign(x) log1p|x| at 0": (lambda x: jnp.sign(x) * jnp.log1p(abs(x)), 0, 1),
}
# The gradient of the sum of the outputs, in closed form.
TRUE = {
    **{name: true for name, (_, _, true) in SUSPECTS.items()},
    **dict.fromkeys(
        ("cg", "gmres", "bicgstab", "lineax CG"), np.linalg.solve(DEFINITE, np.ones(30))
    ),
    **dict.fromkeys(("odeint", "diffrax Tsit5"), -np.exp(-RATES)),
}


def optax_cases():
    losses = optax.losses
    for name in [
        "l2_loss",
        "huber_loss",
        "log_cosh",
        "cosine_distance",
        "softmax_cross_entropy",
        "safe_softmax_cross_entropy",
        "sigmoid_binary_cross_entropy",
        "sigmoid_focal_loss",
        "kl_divergence",
        "poly_loss_cross_entropy",
    ]:
        loss = getattr(losses, name)
        yield f"optax {name}", lambda s, f=loss: f(s, CHANCES.astype(s.dtype)), SCORES
    for name in ("softmax_cross_entropy_with_integer_labels", "multiclass_hinge_loss"):
        yield f"optax {name}", functools.partial(getattr(losses, name), labels=LABELS), SCORES
    for name in ("projection_simplex", "projection_l1_ball", "projection_l2_ball"):
        yield f"optax {name}", getattr(optax.projections, name), SCORES[0]


def model_cases():
    layers = {
        "MLP": eqx.nn.MLP(4, 2, 5, 1, jnp.tanh, key=KEY),
        "LayerNorm": eqx.nn.LayerNorm(4),
        "RMSNorm": eqx.nn.RMSNorm(4),
        "GroupNorm": eqx.nn.GroupNorm(2, 4),
    }
    for name, layer in layers.items():
        yield f"equinox {name}", lambda model: jax.vmap(model)(X), layer
    yield "equinox attention", lambda m: m(X, X, X), eqx.nn.MultiheadAttention(2, 4, key=KEY)
    yield "equinox GRUCell", lambda m: m(X[0], X[1]), eqx.nn.GRUCell(4, 4, key=KEY)
    yield "equinox Conv1d", lambda m: m(X.astype(m.weight.dtype)), eqx.nn.Conv1d(3, 2, 2, key=KEY)
    for module in (linen.Dense(2), linen.LayerNorm(), linen.Conv(2, 2), linen.SelfAttention(2)):
        yield (
            f"linen {type(module).__name__}",
            lambda p, m=module: m.apply(p, X),
            module.init(KEY, X),
        )
    for module in (nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.RMSNorm(4, rngs=nnx.Rngs(0))):
        yield f"nnx {type(module).__name__}", lambda model: model(X), module


def solver_cases():
    for name in ("cg", "gmres", "bicgstab"):
        solve = getattr(jax.scipy.sparse.linalg, name)
        yield name, lambda b, solve=solve: solve(jnp.asarray(DEFINITE, b.dtype), b)[0], RIGHT_SIDE
    yield "solve", lambda a: jnp.linalg.solve(a, jnp.ones(4, a.dtype)), audit_jax.MATRIX
    yield "expm", jax.scipy.linalg.expm, audit_jax.MATRIX

    def decay(rate):
        return odeint(lambda y, t: -rate * y, jnp.ones_like(rate), jnp.arange(2, dtype=rate.dtype))

    def by_diffrax(rate):
        term, steps = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.PIDController(1e-5, 1e-5)
        start = jnp.ones_like(rate)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, None, start, rate, stepsize_controller=steps
        ).ys

    def by_lineax(solver, b):
        matrix = jnp.asarray(DEFINITE, b.dtype)
        operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, solver).value

    def by_optimistix(solve, solver, a):
        return solve(lambda y, a: y**3 + y - a, solver(1e-5, 1e-5), jnp.ones_like(a), a).value

    yield "odeint", decay, RATES
    yield "diffrax Tsit5", by_diffrax, RATES
    for solver in (lineax.LU(), lineax.Cholesky(), lineax.CG(1e-5, 1e-5)):
        yield f"lineax {type(solver).__name__}", functools.partial(by_lineax, solver), RIGHT_SIDE
    for solve, solver in (
        (optimistix.root_find, optimistix.Newton),
        (optimistix.least_squares, optimistix.LevenbergMarquardt),
    ):
        yield f"optimistix {solve.__name__}", functools.partial(by_optimistix, solve, solver), RATES


def label_of(name, f, params):
    if name not in TRUE:
        return "right"
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            found = jax.grad(lambda x: f(x).sum())(jnp.asarray(params, dtype))
        if not abs(np.asarray(found) - TRUE[name]).max() <= 0.01 * np.abs(TRUE[name]).max() + 1e-9:
            return "fault"
    return "right"


def by_jax(f, params):
    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: jnp.asarray(x, float), arrays)
        try:
            check_grads(lambda p: f(eqx.combine(p, rest)), (wide,), 1, modes=["rev"])
        except AssertionError:
            return "fail"
    return "pass"


def verdict(check, *args):
    try:
        return check(*args)
    except Exception as error:  # a crash is a result
        return f"crash ({type(error).__name__})"


if __name__ == "__main__":
    suspects = [(name, f, np.float32(x)) for name, (f, x, _) in SUSPECTS.items()]
    cases = [*audit_jax.cases(), *optax_cases(), *model_cases(), *solver_cases(), *suspects]
    counts = collections.Counter()
    for name, f, params in cases:
        label = label_of(name, f, params)
        ours = verdict(lambda *args: nnlab.check_grad(*args).verdict, f, params)
        theirs = verdict(by_jax, f, params)
        counts.update([f"{label}: nnlab {ours}", f"{label}: JAX {theirs}"])
        if (label, ours, theirs) != ("right", "pass", "pass"):
            unsettled = "" if name in TRUE else " (no closed form here)"
            print(f"{label:6} nnlab {ours:14} JAX {theirs:14} {name}{unsettled}", flush=True)
    print(f"jax {jax.__version__}, {len(cases)} cases", *sorted(counts.items()), sep="\n")
