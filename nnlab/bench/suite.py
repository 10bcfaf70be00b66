"""Running the cases."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from nnlab.bench import timing, workloads
from nnlab.bench.cases import Case, default_cases

_MEASURES = (
    *("seconds", "spread", "repeats", "compile_seconds", "examples_per_second"),
    *("flops_per_second", "roofline_share", "peak_bytes", "gradient_error"),
)


def run(
    quick: bool = False, cases: Iterable[Case] | None = None, progress: bool = False
) -> dict[str, Any]:
    """Measure the device's ceilings, then time each case. The result is ready for `json.dump`.

    The default cases stop after 270 s, or 60 s if `quick`; any that are left say so in `status`.
    """
    from tqdm.auto import tqdm  # in a notebook this loads widgets, so only on demand

    budget = 0.05 if quick else 0.25
    deadline = time.perf_counter() + (np.inf if cases is not None else 60 if quick else 270)
    ceilings, rows = timing.ceilings(budget), []
    if cases is None:
        cases = default_cases(ceilings["flops_per_second"]["float32"], quick)
    for case in tqdm(list(cases), disable=not progress, unit="case", leave=False):
        flops, moved = case.cost()
        row = dataclasses.asdict(case) | {"status": "out of time", "flops": flops, "bytes": moved}
        row |= dict.fromkeys(_MEASURES)
        try:
            row |= _measure(case, ceilings, budget) if time.perf_counter() < deadline else {}
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            is_full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            row["status"] = "out of memory" if is_full else str(error).splitlines()[0]
        rows.append(row)
    device = jax.local_devices()[0]
    versions = {
        name: importlib.metadata.version(name) for name in ("nnlab", "jax", "jaxlib", "optax")
    }
    return {
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": jax.local_device_count(),
            "host_cores": os.cpu_count(),
        },
        "versions": versions | {"python": platform.python_version()},
        "ceilings": ceilings,
        "rows": rows,
    }


@contextlib.contextmanager
def _compiling() -> Iterator[list[float]]:
    """Collects the seconds that JAX spends lowering and compiling."""
    spent: list[float] = []

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            spent.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield spent
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _measure(case: Case, ceilings: dict[str, Any], budget: float) -> dict[str, Any]:
    peak, (flops, moved) = ceilings["flops_per_second"][case.precision], case.cost()
    workload = workloads.build(case, peak)
    with _compiling() as compiling:
        output = jax.block_until_ready(workload.call())
    error = workload.gradient_error(output)
    del output
    times = timing.repeated(workload.call, budget) / workload.repeats
    low, seconds, high = np.percentile(times, [25, 50, 75]).tolist()
    roof = max(flops / peak, moved / ceilings["bytes_per_second"]) / case.devices
    is_finite = error is None or np.isfinite(error)
    return {
        "status": "ok" if is_finite else "the gradient is not finite",
        "seconds": seconds,
        "spread": high - low,
        "repeats": len(times),
        "compile_seconds": workload.compile_seconds + sum(compiling),
        "examples_per_second": case.batch * case.members / seconds,
        "flops_per_second": flops / seconds,
        "roofline_share": roof / seconds,
        "peak_bytes": workload.peak_bytes,
        "gradient_error": error if is_finite else None,
    }
