"""What makes a run the same run, on this machine or on another.

Another processor or another version of JAX rounds differently, so floating-point inputs are known
by sketches, which are compared to a tolerance. Code is known by a digest of its traced operations
and by the numbers in it.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnlab._support.arrays import key_bits
from nnlab.io import specs
from nnlab.tracing.programs import Program
from nnlab.training.data import Feed
from nnlab.training.job import Job
from nnlab.training.learner import Batch, Learner
from nnlab.training.step import State

_BLOCK_ROWS = 1024  # a sketch has three numbers for each column of so many rows
_READ_ELEMENTS = 1 << 22
_ROUNDING = 1e-5  # of a column's norm
_START_ROUNDING = 1e-4  # an orthogonal initialiser's QR magnifies it
_CODE = {
    "objective code": "objective (the code of a layer, the loss or a penalty, or a number in it)",
    "optimizer code": "optimizer (its kind, a hyperparameter or a schedule)",
}


class Identity:
    """All that decides a run's result, but for its length."""

    def __init__(
        self, learner: Learner, job: Job, start: State, data: Feed, validation: Feed | None
    ) -> None:
        plan, member, programs = job.plan, job.member, job.programs
        self._member, self._start = member, start
        self._feeds = {"data": data, "validation": validation}
        self.settings: dict[str, Any] = learner.settings() | {
            "batch_size": plan.batch_size,
            "shuffle": plan.shuffle,
            "patience": int(job.patience) or None,
        }
        code: dict[str, str] = {}
        inputs: dict[str, Iterable[Any]] = {
            **{name: (a for b in _blocks(feed) for a in b) for name, feed in self._feeds.items()},
            "params": jax.tree.leaves(start.params),
            "key": [member.key, member.seed],
            "penalty": [np.reshape(leaf, (1, -1)) for leaf in jax.device_get(member.leaves)],
            "learning_rates": [] if member.rate is None else [np.asarray(member.rate)[None]],
            "optimizer": jax.tree.leaves((start.opt_state, start.step)),
        }
        code["objective code"], inputs["objective code"] = _portable(
            [*programs.gradient.values(), *programs.measure.values()]
        )
        code["optimizer code"], numbers = _portable([programs.update[plan.batch_size]])
        inputs["optimizer code"] = numbers
        sketched = {name: _sketch(arrays) for name, arrays in inputs.items()}
        self.header: dict[str, Any] = {
            "settings": self.settings,
            "digests": {name: digest for name, (digest, _) in sketched.items()},
            "code": code,
            "software": _software(),
        }
        self.arrays = {f"sketch.{name}": sketch for name, (_, sketch) in sketched.items()}
        self.arrays["sketch.numbers"] = _distinct(numbers)

    def compare(self, header: dict[str, Any], arrays: dict[str, Any]) -> tuple[list[str], bool]:
        """What differs in a saved identity, and whether the code is known to be the same.

        Other software may trace the same code to other operations, which then say nothing.
        """

        def differs(name: str) -> bool:
            tolerance = _START_ROUNDING if name in ("params", "optimizer") else _ROUNDING
            return header["digests"][name] != self.header["digests"][name] or not _alike(
                arrays[f"sketch.{name}"], self.arrays[f"sketch.{name}"], tolerance
            )

        changed = self._other_settings(header["settings"])
        changed += [n for n in self.header["digests"] if n not in _CODE and differs(n)]
        if changed:
            return list(dict.fromkeys(changed)), False
        retraced = [name for name in _CODE if header["code"][name] != self.header["code"][name]]
        if header["software"] == self.header["software"]:
            changed = retraced
        elif _swapped(arrays["sketch.numbers"], self.arrays["sketch.numbers"]):
            changed = ["optimizer code"]
        changed = [n for n in _CODE if n in changed or (n not in retraced and differs(n))]
        return [_CODE[name] for name in changed], not retraced

    def compare_version1(self, saved: dict[str, Any]) -> list[str]:
        """What differs in a checkpoint of format 1, which holds exact digests and no code.

        Its digest of the parameters is passed over, since it fails on another processor.
        """
        member, penalties = self._member, self.settings["penalty"]
        digests = {
            "loss": self.settings["loss"]["class"],
            "penalty": [[penalty["class"] for penalty in penalties], _digest(member.leaves)],
            "key": _digest(member.key),
            "learning_rates": _digest(member.rate),
            **{name: feed and _rows_digest(feed) for name, feed in self._feeds.items()},
        }
        plain = {name: saved[name] for name in ("network", "batch_size", "shuffle", "patience")}
        return self._other_settings(plain) + [k for k, v in digests.items() if saved[k] != v]

    def _other_settings(self, saved: dict[str, Any]) -> list[str]:
        changed = []
        for name, before in saved.items():
            now = self.settings.get(name)
            if specs.without_initializers(before) != specs.without_initializers(now):
                is_short = not isinstance(now, dict | list)
                changed.append(f"{name} ({before!r}, not {now!r})" if is_short else name)
        return changed


def _portable(programs: Iterable[Program]) -> tuple[str, list[Any]]:
    digests, constants = zip(*(program.portable() for program in programs), strict=True)
    arrays = [
        c for each in constants for c in each if isinstance(c, jax.Array | np.ndarray | np.generic)
    ]
    return hashlib.sha256("".join(digests).encode()).hexdigest(), arrays


def _blocks(feed: Feed | None) -> Iterator[Batch]:
    """All the rows, cut in the same places however they are stored."""
    if feed is not None:
        width = sum(math.prod(array.shape) for array in feed.take(np.zeros(1, int)))
        size = _BLOCK_ROWS * max(1, _READ_ELEMENTS // (_BLOCK_ROWS * width))
        for start in range(0, len(feed), size):
            yield feed.take(np.arange(start, min(len(feed), start + size)))


def _sketch(arrays: Iterable[Any]) -> tuple[str, np.ndarray]:
    """A digest of the shapes and the whole numbers; and the floats' norms and two projections."""
    exact, sketch = hashlib.sha256(), [np.zeros((3, 0))]
    directions = np.random.RandomState(0).standard_normal((2, _BLOCK_ROWS))  # a frozen generator
    for array in (np.asarray(key_bits(array)) for array in arrays):
        exact.update(f"{array.dtype}{array.shape}".encode())
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            exact.update(array.tobytes())
        elif array.size:
            table = np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array
            table = table.reshape(len(np.atleast_1d(array)), -1)
            for start in range(0, len(table), _BLOCK_ROWS):
                block = table[start : start + _BLOCK_ROWS].astype(np.float64)
                block = np.nan_to_num(block, copy=False, nan=2e150, posinf=1e150, neginf=-1e150)
                norms = np.sqrt(np.einsum("ij,ij->j", block, block))
                sketch.append(np.vstack([norms, directions[:, : len(block)] @ block]))
    return exact.hexdigest(), np.hstack(sketch)


def _alike(saved: np.ndarray, own: np.ndarray, tolerance: float) -> bool:
    return saved.shape == own.shape and bool((abs(saved - own) <= tolerance * own[0]).all())


def _distinct(constants: list[Any]) -> np.ndarray:
    """The sizes of an optimiser's numbers, which do not depend on how JAX spells its operations."""
    scalars = [np.asarray(c) for c in map(key_bits, constants) if np.ndim(c) == 0]
    sizes = np.unique(np.array([abs(scalar) for scalar in scalars], np.float64))
    return sizes[np.isfinite(sizes)]


def _swapped(saved: np.ndarray, own: np.ndarray) -> bool:
    """Whether one number gave way to another. JAX's own may come or go between its versions."""
    close = np.isclose(saved[:, None], own[None], rtol=1e-6, atol=0)
    return not close.any(0).all() and not close.any(1).all()


@functools.cache
def _software() -> dict[str, str]:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    nnlab = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return {"jax": jax.__version__, "optax": optax.__version__, "nnlab": nnlab}


def _digest(tree: Any) -> str:
    leaves = jax.tree.leaves(key_bits(tree))
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()


def _rows_digest(feed: Feed) -> str:
    digests = hashlib.sha256(), hashlib.sha256()
    for batch in _blocks(feed):
        for digest, array in zip(digests, batch, strict=True):
            digest.update(np.asarray(array).tobytes())
    return "".join(digest.hexdigest() for digest in digests)
