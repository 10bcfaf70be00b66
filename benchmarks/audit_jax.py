"""Run `audit` over JAX's differentiable functions, from one ordinary point each.

python benchmarks/audit_jax.py [NAME ...] > findings.jsonl

Each line is one function: its verdict, its time, and each finding's mode, point and origin.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
import jax.scipy.stats
import numpy as np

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
         "log10 log1p log2 reciprocal sin sinc sinh sqrt square tan tanh"),
        (PAIR, "arctan2 copysign divide float_power fmax fmod hypot logaddexp logaddexp2 maximum "
         "power remainder"),
        (VECTOR, "cumprod cumsum max mean median prod ptp sort std var linalg.norm nanprod nanstd"),
        (MATRIX, "linalg.det linalg.inv linalg.pinv linalg.eigvalsh linalg.svdvals linalg.cholesky "
         "linalg.slogdet linalg.qr linalg.cond corrcoef cov"),
    ],
    "jax.scipy": [
        (SCALAR, "special.digamma special.entr special.erf special.erfc special.erfinv "
         "special.expit special.gamma special.gammaln special.i0 special.i0e special.i1 "
         "special.i1e special.log_ndtr special.logit special.ndtr special.ndtri special.spence "
         "stats.norm.logpdf stats.norm.logcdf stats.cauchy.cdf stats.laplace.cdf "
         "stats.logistic.logpdf stats.expon.cdf"),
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


if __name__ == "__main__":
    for name, f, start in cases():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        began, report = time.perf_counter(), nnlab.audit(f, start, progress=False)
        findings = [
            {
                "mode": finding.mode,
                "point": jnp.asarray(finding.point).tolist(),
                "origin": f"{finding.origin.kind}: {finding.origin.name}",
            }
            for finding in report.findings
        ]
        row = {
            "name": name,
            "jax": jax.__version__,
            "verdict": report.verdict,
            "findings": findings,
        }
        print(json.dumps(row | {"seconds": round(time.perf_counter() - began, 1)}), flush=True)
