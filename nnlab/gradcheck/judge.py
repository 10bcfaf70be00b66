"""The verdict on a gradient, leaf by leaf."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from nnlab.gradcheck import diagnosis
from nnlab.gradcheck.diagnosis import Mismatch, first_not_finite, relative_error
from nnlab.gradcheck.probes import DOUBTS, Probes, nearby, ratio
from nnlab.gradcheck.report import Report, Verdict
from nnlab.gradcheck.subject import Leaves, Subject, eps_of, examined, pinned_notes

BARE_AUTODIFF, DIFFERENCES = "bare autodiff", "differences"
_OTHER_DELTA = -1.75  # exact in every float type


@dataclasses.dataclass(frozen=True)
class LeafCheck:
    """The verdict on one leaf."""

    name: str
    """The leaf's path, as `jax.tree_util.keystr` spells it."""
    size: int
    verdict: Verdict
    reason: str = ""
    reference: str | None = None
    """"bare autodiff" (the function's own code, its custom rules set aside) or "differences"."""
    error: float = np.nan
    sensitivity: float = np.inf
    mismatch: Mismatch | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class GradReport(Report):
    """The outcome of `check_grad`, with one `LeafCheck` a row."""

    precision: str = "float64"
    """The precision at which the gradient was judged."""

    columns: ClassVar = {
        "name": "leaf",
        "size": "size",
        "reference": "reference",
        "error": "error",
        "sensitivity": "would catch",
        "verdict": "verdict",
    }


def judged(
    f: Callable[[Any], Any], params: Any, grad: Callable[[Any], Any] | None = None
) -> GradReport:
    """The verdict on the gradient of `f` at `params`, without the search for a failure's origin."""
    with examined(f, params, grad) as (subject, trial):
        rows = _check(subject, trial, by_jax=grad is None)
        if subject.is_widened:
            rows = _finite_as_given(subject, rows)
    return GradReport(rows, pinned_notes(subject.precision), str(subject.precision))


def _finite_as_given(subject: Subject, rows: list[LeafCheck]) -> list[LeafCheck]:
    """Float64 can hide an overflow that the user would meet."""
    result, (outputs, gradient) = [], subject.as_given()
    for row, leaf, dtype in zip(rows, gradient, subject.given, strict=True):
        spoilt = _not_finite(row.name, leaf, outputs, f" in {dtype}")
        result.append(spoilt if spoilt and row.verdict != "fail" else row)
    return result


def _not_finite(name: str, leaf: np.ndarray, outputs: Leaves, where: str = "") -> LeafCheck | None:
    if found := first_not_finite(leaf):
        return LeafCheck(name, leaf.size, "fail", f"the gradient is not finite{where}: {found}")
    if found := next(filter(None, map(first_not_finite, outputs)), None):
        return LeafCheck(
            name, leaf.size, "inconclusive", f"the value is not finite{where}: {found}"
        )
    return None


def _check(subject: Subject, trial: Leaves, by_jax: bool) -> list[LeafCheck]:
    rows = _judge(subject, trial, by_jax)
    if by_jax:
        rows = _with_other_delta(subject, trial, rows)
    if not _is_deterministic(subject, all(row.verdict == "pass" for row in rows)):
        reason = "the function is not deterministic; fix its random key, or switch its noise off"
        return [LeafCheck(row.name, row.size, "inconclusive", reason) for row in rows]
    if any(row.reason in (DOUBTS["kink"], DOUBTS["near kink"]) for row in rows):
        rows = _beside_the_kink(subject, rows, by_jax)
    return rows


def _is_deterministic(subject: Subject, passed: bool) -> bool:
    def same(outputs: Leaves) -> bool:
        noise = 64 * eps_of(subject.precision)  # an accelerator may add in another order
        pairs = zip(outputs, subject.outputs, strict=True)
        return not any(relative_error(now, before) > noise for now, before in pairs)

    # Two draws can agree by luck, so look harder before blaming the gradient.
    tries = 4 if subject.program is None or not same(subject.second_outputs) else int(not passed)
    return all(same(subject.evaluate_afresh()) for _ in range(tries))


def _with_other_delta(subject: Subject, trial: Leaves, rows: list[LeafCheck]) -> list[LeafCheck]:
    """A rule that ignores the incoming δ, or its sign, is right when that δ is 1."""
    if any(row.verdict == "fail" for row in rows):
        return rows
    other, floor = subject.gradient(_OTHER_DELTA), subject.floor
    if all(relative_error(a, b) <= floor / 10 for a, b in zip(trial, other, strict=True)):
        return rows
    preface = f"with an incoming δ of {_OTHER_DELTA}, which a rule must multiply by, "
    return [
        dataclasses.replace(new, reason=preface + new.reason) if new.verdict == "fail" else row
        for row, new in zip(rows, _judge(subject, other, by_jax=True), strict=True)
    ]


def _beside_the_kink(subject: Subject, rows: list[LeafCheck], by_jax: bool) -> list[LeafCheck]:
    """There is no gradient at a kink, but a rule that is wrong beside it is wrong."""
    moved = subject.at(nearby(subject.point, eps_of(subject.precision) ** 0.25))
    result = []
    for row, beside in zip(rows, _judge(moved, moved.gradient(), by_jax), strict=True):
        if row.verdict == "inconclusive" and beside.mismatch:
            row = dataclasses.replace(beside, reason=f"just beside a kink, {beside.reason}")
        elif row.verdict == "inconclusive" and beside.verdict == "pass":
            row = dataclasses.replace(row, reason=f"{row.reason}; the gradient is right beside it")
        result.append(row)
    return result


class _BareAutodiff:
    """Autodiff of the function's bare code, with its rounding error measured."""

    def __init__(self, subject: Subject, gradient: Leaves) -> None:
        self._subject, self.gradient, self._floor = subject, gradient, subject.floor
        self._eps = eps_of(subject.precision)
        shaken = (nearby(subject.point, sign * 4 * self._eps) for sign in (1, -1))
        self._shaken = [subject.bare_gradient(point) or gradient for point in shaken]

    def tolerance(self, i: int) -> float:
        """For each element. Moving the point by a few ulps shows rounding, and a kink's jump."""
        noise = max(_largest(other[i] - self.gradient[i]) for other in self._shaken)
        return self._floor * _largest(self.gradient[i]) + 4 * noise

    @functools.cached_property
    def hidden_rounding(self) -> float:
        """Rounding that no small move shows: an ulp of terms that cancel, as in 1 − tanh².

        Their size is taken from the gradient here and at points nearer 0, where less saturates.
        """
        points = ([leaf / by for leaf in self._subject.point] for by in (8, 512))
        gradients = [self.gradient, *map(self._subject.bare_gradient, points)]
        sizes = [size for size in map(_largest, jax.tree.leaves(gradients)) if size < np.inf]
        return 64 * self._eps * max(sizes)


def _largest(array: np.ndarray) -> float:
    return float(np.nan_to_num(abs(array).max(), nan=np.inf, posinf=np.inf))


def _judge(subject: Subject, trial: Leaves, by_jax: bool) -> list[LeafCheck]:
    # With no rule to set aside, JAX's gradient is bare autodiff, and cannot vouch for itself.
    independent = not by_jax or (subject.program is not None and subject.program.has_rules)
    gradient = subject.bare_gradient(subject.point) if independent else None
    bare = None if gradient is None else _BareAutodiff(subject, gradient)
    probes_of, rows, idle = subject.probes(), [], []
    for i, (name, claimed) in enumerate(zip(subject.names, trial, strict=True)):
        if claimed.shape != subject.point[i].shape:
            reason = f"the gradient has shape {claimed.shape}, not {subject.point[i].shape}"
            if claimed.shape == subject.point[i].shape[::-1]:
                reason += ". Likely cause: the gradient is transposed"
            rows.append(LeafCheck(name, claimed.size, "fail", reason))
        elif spoilt := _not_finite(name, claimed, subject.outputs):
            rows.append(spoilt)
        else:
            probes = probes_of(i)
            row = _by_bare_autodiff(name, claimed, probes, bare, i) if bare else None
            if row is None:
                row = _by_differences(name, claimed, probes)
                if row.reason in (DOUBTS["flat"], DOUBTS["rounding"]):
                    idle += [i] * _is_idle(subject, i, claimed)
            rows.append(row)
    # With nothing else to show for it, a function that does not move may just be too coarse.
    if any(row.verdict == "pass" for row in rows) or not any(y.any() for y in subject.outputs):
        for i in idle:
            rows[i] = LeafCheck(rows[i].name, rows[i].size, "pass", "", DIFFERENCES, 0.0, 0.0)
    return rows


def _is_idle(subject: Subject, i: int, claimed: np.ndarray) -> bool:
    """Whether a leaf that moves nothing is unused or cancels out, as the claim says it does."""
    shaken = nearby(subject.point, 1e3 * eps_of(subject.precision))

    def is_zero(gradient: np.ndarray, again: np.ndarray) -> bool:
        """Exactly, or as the noise that is left when terms cancel, as a softmax's shift does."""
        return not gradient.any() or relative_error(gradient, again) > 0.1

    if not is_zero(claimed, subject.gradient(at=shaken)[i]):
        return False
    bare, again = map(subject.bare_gradient, (subject.point, shaken))
    # Fused code may round a maximum and its operand apart, and then the bare one divides by 0.
    if bare and again and np.isfinite([bare[i], again[i]]).all():
        return is_zero(bare[i], again[i])
    if claimed.any() or not any(y.any() for y in subject.outputs):
        return True
    poisoned = [leaf * np.nan if j == i else leaf for j, leaf in enumerate(subject.point)]
    try:
        return all(map(np.array_equal, subject.evaluate(poisoned), subject.outputs))
    except (ArithmeticError, ValueError):  # the function looked at the NaN, so it uses the leaf
        return False


def _by_bare_autodiff(
    name: str, claimed: np.ndarray, probes: Probes, bare: _BareAutodiff, i: int
) -> LeafCheck | None:
    """The sharper verdict, element by element, where differences do not speak against it."""
    reference = bare.gradient[i]
    objections = ("disagrees", "kink", "not finite")
    if first_not_finite(reference) or probes.opinion(reference, probes=1).says in objections:
        return None
    miss, tolerance = _largest(claimed - reference), bare.tolerance(i)
    if miss <= tolerance:
        relative, error = ratio(tolerance, _largest(reference)), relative_error(claimed, reference)
        passed = LeafCheck(name, claimed.size, "pass", "", BARE_AUTODIFF, error, 2 * relative)
        return passed if relative <= probes.limit else None
    if miss <= tolerance + bare.hidden_rounding and probes.opinion(claimed).says != "disagrees":
        return None
    sensitivity = 2 * ratio(tolerance, _largest(reference) or _largest(claimed))
    mismatch = diagnosis.against_array(claimed, reference, probes.point)
    return _failed(name, claimed, BARE_AUTODIFF, sensitivity, mismatch)


def _by_differences(name: str, claimed: np.ndarray, probes: Probes) -> LeafCheck:
    opinion, units = probes.opinion(claimed), np.ones_like(claimed)
    if opinion.says == "not finite":  # steps of one size can carry a tiny element out of bounds
        probes, units = probes.relative()
        opinion = probes.opinion(claimed * units)
    if opinion.says == "disagrees":
        found = diagnosis.against_slopes(
            claimed * units, probes, opinion.step, bool((units == 1).all())
        )
        unit = float(units[found.index])
        mismatch = dataclasses.replace(
            found, value=found.value / unit, expected=found.expected / unit
        )
        return _failed(name, claimed, DIFFERENCES, opinion.sensitivity, mismatch)
    verdict: Verdict = "pass" if opinion.says == "agrees" else "inconclusive"
    reason = DOUBTS.get(opinion.says, "")
    return LeafCheck(
        name, claimed.size, verdict, reason, DIFFERENCES, opinion.error, opinion.sensitivity
    )


def _failed(
    name: str, claimed: np.ndarray, reference: str, sensitivity: float, mismatch: Mismatch
) -> LeafCheck:
    return LeafCheck(
        name, claimed.size, "fail", str(mismatch), reference, mismatch.error, sensitivity, mismatch
    )
