"""`check_grad` and JAX's own checker on gradients from public libraries.

    python benchmarks/library_cases.py

JAX's checker runs in float64 at its default tolerances, which is its best. A case that either
checker does not pass is listed with its label. The labels are below: a fault has its true value,
from mpmath in `audit_jax.py` or from the closed form given. All other cases are taken to be right.
"""

import collections
import functools

import audit_jax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
import numpy as np
import optax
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

FAULTS = {
    "det at diag(0, 1, 2, 3), where ∂/∂A₀₀ = 6": (jnp.linalg.det, np.diag(np.arange(4.0))),
    "spence at 1, where the slope is −1": (special.spence, 1.0),
    "spence at 2, where it is −log 2": (special.spence, 2.0),
    "i0 at 0, where it is 0": (special.i0, 0.0),
    "the slope of jnp.i0 at 0, whose own is ½": (jax.grad(jnp.i0), 0.0),
    "the slope of hypot(x, 1) at 1, whose own is 2^−1.5": (
        jax.grad(lambda x: jnp.hypot(x, 1)),
        1.0,
    ),
    "poch(x, 1.6) at 0, where it is Γ(1.6)": (lambda x: special.poch(x, 1.6), 0.0),
    "laplace.cdf at 4000, where it is 0": (jax.scipy.stats.laplace.cdf, 4000.0),
    "sign(x) log1p|x| at 0, where it is 1": (lambda x: jnp.sign(x) * jnp.log1p(abs(x)), 0.0),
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
    right_side = np.float32(RNG.standard_normal(30))
    for name in ("cg", "gmres", "bicgstab"):
        solve = getattr(jax.scipy.sparse.linalg, name)
        yield name, lambda b, solve=solve: solve(jnp.asarray(DEFINITE, b.dtype), b)[0], right_side
    yield "solve", lambda a: jnp.linalg.solve(a, jnp.ones(4, a.dtype)), audit_jax.MATRIX
    yield "expm", jax.scipy.linalg.expm, audit_jax.MATRIX

    def decay(rate):
        return odeint(lambda y, t: -rate * y, jnp.ones_like(rate), jnp.arange(2, dtype=rate.dtype))

    yield "odeint", decay, np.float32([1, -1])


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
    faults = [(name, f, np.float32(x)) for name, (f, x) in FAULTS.items()]
    cases = [*audit_jax.cases(), *optax_cases(), *model_cases(), *solver_cases(), *faults]
    counts = collections.Counter()
    for name, f, params in cases:
        label = "fault" if name in FAULTS else "right"
        ours = verdict(lambda *args: nnlab.check_grad(*args).verdict, f, params)
        theirs = verdict(by_jax, f, params)
        counts.update([f"{label}: nnlab {ours}", f"{label}: JAX {theirs}"])
        if (label, ours, theirs) != ("right", "pass", "pass"):
            print(f"{label:6} nnlab {ours:14} JAX {theirs:14} {name}", flush=True)
    print(f"jax {jax.__version__}, {len(cases)} cases", *sorted(counts.items()), sep="\n")
