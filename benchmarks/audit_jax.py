"""Run `audit` over JAX's differentiable functions, from one ordinary point each.

    python benchmarks/audit_jax.py [NAME ...]

Each finding is then settled against mpmath: it is a fault if JAX's derivative there, in float32 or
in float64, is not finite or is off by more than 1e-3 of the true one.
"""

import collections
import sys

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
import jax.scipy.stats
import mpmath as mp
import numpy as np
from jax.flatten_util import ravel_pytree

import nnlab

SCALAR, PAIR = np.float32(0.4), [np.float32(0.7), np.float32(1.6)]
TRIPLE = [np.float32(1.6), np.float32(2.3), np.float32(0.4)]
VECTOR = np.float32([0.3, -1.2, 2.1])
MATRIX = np.float32(2 * np.eye(4) + np.sin(np.arange(16.0) ** 2).reshape(4, 4) / 2)

# By module: the starting point, and the functions that take it. A list is spread over arguments.
FUNCTIONS = {
    "jax.nn": [
        (SCALAR, "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu "
         "relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus "
         "log1mexp"),
        (VECTOR, "log_softmax logsumexp softmax standardize logmeanexp"),
    ],
    "jax.numpy": [
        (SCALAR, "abs arccos arcsin arcsinh arctan arctanh cbrt cos cosh exp exp2 expm1 i0 log "
         "log10 log1p log2 reciprocal sin sinc sinh sqrt square tan tanh deg2rad fabs "
         "nan_to_num"),
        (np.float32(1.4), "arccosh"),
        (PAIR, "arctan2 copysign divide float_power fmax fmod hypot logaddexp logaddexp2 maximum "
         "fmin minimum power remainder"),
        (VECTOR, "cumprod cumsum max mean median prod ptp sort std var linalg.norm nanprod nanstd "
         "average diff fft.fft gradient min nanmean nanvar trapezoid"),
        (MATRIX, "linalg.det linalg.inv linalg.pinv linalg.eigvalsh linalg.svdvals linalg.cholesky "
         "linalg.slogdet linalg.qr linalg.cond corrcoef cov"),
    ],
    "jax.scipy": [
        (SCALAR, "special.digamma special.entr special.erf special.erfc special.erfinv "
         "special.expit special.gamma special.gammaln special.i0 special.i0e special.i1 "
         "special.i1e special.log_ndtr special.logit special.ndtr special.ndtri special.spence "
         "stats.norm.logpdf stats.norm.logcdf stats.cauchy.cdf stats.laplace.cdf "
         "stats.logistic.logpdf stats.expon.cdf "
         "special.factorial stats.cauchy.logpdf stats.laplace.logpdf stats.logistic.cdf "
         "stats.norm.cdf stats.norm.ppf"),
        (PAIR, "special.beta special.betaln special.kl_div special.poch special.rel_entr "
         "special.xlog1py special.xlogy stats.gamma.logpdf stats.t.logpdf stats.chi2.logpdf"),
        (TRIPLE, "stats.norm.pdf"),
    ],
}  # fmt: skip


def cases():
    for module, groups in FUNCTIONS.items():
        for start, names in groups:
            for name in names.split():
                function = jax
                for part in f"{module}.{name}".split(".")[1:]:
                    function = getattr(function, part)
                spread = isinstance(start, list)
                yield (
                    f"{module}.{name}",
                    (lambda p, f=function: f(*p)) if spread else function,
                    start,
                )


def _det(a):
    """By cofactors, since mpmath's own fails on some singular matrices."""
    minors = (np.delete(a[1:], j, 1) for j in range(len(a)))
    return sum((-1) ** j * a[0, j] * _det(m) for j, m in enumerate(minors)) if len(a) else 1


def _qr(a):
    """With LAPACK's signs."""
    q, lapacks = mp.qr(a)[0], np.linalg.qr(np.array(a.tolist(), float))[0]
    q *= mp.diag([mp.sign(mp.fdot(q[:, j], lapacks[:, j].tolist())) for j in range(a.cols)])
    return [*q, *(q.T * a)]


def _correlations(a):
    rows = [a[i, :] - sum(a[i, :]) / a.cols for i in range(a.rows)]
    return [mp.fdot(u, v) / (mp.norm(u) * mp.norm(v)) for u in rows for v in rows]


# The same functions in mpmath.
EXACT = {
    "log1mexp": lambda x: mp.log1p(-mp.exp(-x)),
    "i0": lambda x: mp.besseli(0, x),
    "i1": lambda x: mp.besseli(1, x),
    "hypot": mp.hypot,
    "spence": lambda x: mp.re(mp.polylog(2, 1 - x)),
    "laplace.cdf": lambda x: 1 - mp.exp(-x) / 2 if x > 0 else mp.exp(x) / 2,
    "expon.cdf": lambda x: -mp.expm1(-x) if x > 0 else 0,
    "i0e": lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
    "i1e": lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
    "sinc": mp.sincpi,
    "beta": mp.beta,
    "betaln": lambda a, b: mp.log(mp.beta(a, b)),
    "poch": mp.rf,
    "factorial": lambda x: mp.factorial(x) if x >= 0 else 0,  # as in SciPy
    "det": lambda *a: _det(np.reshape(a, (4, 4))),
    "qr": lambda *a: _qr(mp.matrix(np.reshape(a, (4, 4)).tolist())),
    "corrcoef": lambda *a: _correlations(mp.matrix(np.reshape(a, (4, 4)).tolist())),
}


def settled(name, f, point, order):
    """(whether JAX is wrong, its value, the true one) at the worst element; None if unknown."""
    short = next((short for short in EXACT if name.endswith(f".{short}")), None)
    flat = np.ravel(point).astype(float)
    if short is None:
        return None

    def exact(*x):
        return mp.fsum(y * (1 + k % 3) for k, y in enumerate(np.atleast_1d(EXACT[short](*x))))

    def summed(x):
        y = ravel_pytree(f(x.reshape(np.shape(point))))[0]
        return (y * (1 + jnp.arange(y.size) % 3)).sum()

    orders = [np.bincount(i, minlength=flat.size) for i in np.ndindex((flat.size,) * order)]
    with mp.workdps(80):
        true = np.array(
            [float(mp.diff(exact, flat.tolist(), n.tolist(), h=mp.mpf(10) ** -25)) for n in orders]
        )
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            derivative = jax.grad(summed) if order == 1 else jax.jacrev(jax.grad(summed))
            found = np.ravel(derivative(jnp.asarray(flat, dtype)))
        misses = np.nan_to_num(abs(found - true), nan=np.inf)
        if misses.max() > 1e-3 * abs(true).max() + 1e-12:
            return True, f"{found[misses.argmax()]:.6g} in {dtype}", true[misses.argmax()]
    return False, found[0], true[0]


if __name__ == "__main__":
    counts = collections.Counter()
    for name, f, start in cases():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        report = nnlab.audit(f, start, seconds=600, progress=False)  # every point, on any machine
        counts[f"functions: {report.verdict}"] += 1
        for finding in report.findings:
            answer = settled(name, f, finding.point, 1 + (finding.mode == "second order"))
            kind = "unsettled" if answer is None else "fault" if answer[0] else "false alarm"
            counts[f"findings: {kind}"] += 1
            values = "" if answer is None else f": {answer[1]} for {answer[2]:.6g}"
            place = finding.where if np.size(finding.point) > 3 else np.ravel(finding.point)
            print(f"{kind:12}{name}, {finding.mode}, at {place}{values}", flush=True)
    print(f"jax {jax.__version__}", dict(counts))
