"""Search for points and modes in which a function's derivative is wrong."""

import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from nnlab._support import arguments
from nnlab.compilation.precision import full_precision
from nnlab.gradcheck import time_limit
from nnlab.gradcheck.allow import check_allow
from nnlab.gradcheck.audit.auditor import Auditor
from nnlab.gradcheck.audit.report import AuditReport
from nnlab.gradcheck.user_code import check_function, user_code

_GRACE = 2.0  # the seconds that work which is under way gets to finish


def audit(
    f: Callable[[Any], Any],
    params: Any,
    *,
    domain: Callable[[Any], Any] | None = None,
    has_aux: bool = False,
    allow: Collection[str] = (),
    seconds: float = 45.0,
    seed: int = 0,
    progress: bool | None = None,
) -> AuditReport:
    """Start from one ordinary point, and look for others where a derivative of `f` is wrong.

    It tries zeros, ones, negative integers, ties, large and tiny sizes, singular matrices, and both
    sides of each comparison, in reverse mode, forward mode, at second order and under `vmap`. It
    also checks each custom rule alone. Kinks, poles and the edges of the domain are not failures.

    Args:
        f: A JAX function of `params`. If `jit` cannot trace it, it gets the special points only.
        params: The starting point, as any pytree.
        domain: A function of a point that returns booleans, in an array or a pytree. The point is
            skipped unless all are true.
        has_aux: Whether `f` returns `(value, aux)`, of which only the value is checked.
        allow: The names of rules, or "stop_gradient", that depart from the gradient on purpose.
        seconds: The time limit. No new point is begun after it, and what still runs two seconds
            later is abandoned. An audit that tried under half of its points is inconclusive.
        seed: Picks the leaves and the comparisons where there are too many to try all.
        progress: Whether to show a progress bar; by default, only on a terminal.

    Returns:
        A report with one row for each mode. Each of its `findings` has the `point`, the `mode`, the
        `origin` and a `reproducer()`.

    Raises:
        ValueError: If JAX cannot differentiate `f`, or if `params` is outside `domain`.

    Examples:
        >>> import jax.numpy as jnp
        >>> (finding,) = audit(lambda x: jnp.sign(x) * jnp.log1p(abs(x)), 0.7).findings
        >>> finding.mode, float(finding.point), finding.origin.name
        ('reverse', 0.0, 'sign')
    """
    from tqdm import tqdm  # only on demand, to keep `import nnlab` light

    deadline = time.monotonic() + arguments.positive("seconds", seconds)
    rng = np.random.default_rng(arguments.count("seed", seed, minimum=0))
    if domain is not None:
        check_function("domain", domain)
    code = user_code(f, params, None, has_aux)
    auditor = Auditor(code, check_allow(allow), domain, rng)

    def work() -> None:
        with full_precision():
            for done, total in auditor.steps():
                bar.total = total
                bar.update(done - bar.n)
                if done and time.monotonic() > deadline:
                    return

    with tqdm(disable=None if progress is None else not progress, unit="point", leave=False) as bar:
        time_limit.run_within(deadline + _GRACE - time.monotonic(), work)
    return auditor.report()
