"""What an audit found, and what it did not try."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from nnlab.gradcheck.audit.modes import Mode
from nnlab.gradcheck.origins.origin import Origin
from nnlab.gradcheck.report import Report, Verdict


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """A point where `audit` found a derivative to be wrong.

    Attributes:
        mode: How the derivative was taken: "reverse", "forward", "second order" or "vmap".
        point: The point, in the structure of `params`, and in the dtypes that `f` was given.
        origin: The line where the fault starts.
        where: The point in a few words, such as "all 0".
    """

    mode: Mode
    point: Any
    origin: Origin
    where: str
    _write_reproducer: Callable[[], str] = dataclasses.field(repr=False)

    def reproducer(self) -> str:
        """Write a script that shows the fault, for a bug report.

        Returns:
            Python source that needs no nnlab. It prints JAX's derivative at the point, and the
            derivative by finite differences.

        Raises:
            ValueError: If the function uses an object that cannot be written as source.
        """
        return self._write_reproducer()

    def __str__(self) -> str:
        return f"{self.mode}, at {self.where}: it starts at {self.origin}"


@dataclasses.dataclass(frozen=True)
class ModeCheck:
    """The verdict on one mode, with the number of points of each kind."""

    name: str
    verdict: Verdict
    reason: str
    right: int
    wrong: int
    kinks: int
    edges: int
    sensitivity: float = math.nan


@dataclasses.dataclass(frozen=True, repr=False)
class AuditReport(Report):
    """The outcome of `audit`. See `Report` for `verdict` and `reason`.

    Attributes:
        rows: One record for each mode that JAX supports, with the number of points at which it was
            `right` or `wrong`, and the number of `kinks` and `edges`.
        notes: Remarks on how the audit ran.
        findings: The points where a derivative is wrong.
        origins: The `origin` of each finding.
        singular: The points at which the function has no derivative, which are not failures. Each
            is a pair of texts, such as ("all 0", "a kink, a jump or a pole").
        unsupported: For each mode that JAX refuses, its reason.
        untried: What was left out.
    """

    findings: Sequence[Finding] = ()
    singular: Sequence[tuple[str, str]] = ()
    unsupported: dict[str, str] = dataclasses.field(default_factory=dict)
    untried: Sequence[str] = ()

    columns: ClassVar = {
        "name": "mode",
        "right": "right",
        "wrong": "wrong",
        "kinks": "kinks or poles",
        "edges": "domain's edge",
        "verdict": "verdict",
    }

    @property
    def origins(self) -> list[Origin]:
        """The origin of each finding."""
        return [finding.origin for finding in self.findings]

    @property
    def reason(self) -> str:
        if self.findings:
            return str(self.findings[0])
        if self.verdict == "pass":
            return "no derivative is wrong at any point tried where the function has one"
        return super().reason

    def summary(self) -> list[str]:
        lines = [f"{self.verdict.upper()}: {self.reason}"]
        lines += [f"Also {finding}" for finding in self.findings[1:]]
        for what in dict.fromkeys(what for _, what in self.singular):
            points = [where for where, own in self.singular if own == what]
            more = f"; and {len(points) - 6} more" * (len(points) > 6)
            lines.append(f"No failure, but {what}: {'; '.join(points[:6])}{more}.")
        lines += [
            f"JAX does not support {mode} here: {why}." for mode, why in self.unsupported.items()
        ]
        return [*lines, *(f"Not tried: {what}." for what in self.untried), *self.notes]
