"""A run as a table, and two runs side by side."""

import dataclasses
from typing import Any

from nnlab._support.printing import text_table
from nnlab.bench.cases import Case

_CASE = [field.name for field in dataclasses.fields(Case) if field.name != "sweep"]
_CASE_ALIGN = "<<<>>>>><>"
_LEAST_NOISE = 0.05  # timings within a run share their luck, so two runs differ by more than spread
_COLUMNS = {  # heading, scale, format
    "seconds": ("ms", 1e3, ".3f"),
    "spread": ("± ms", 1e3, ".3f"),
    "compile_seconds": ("compile s", 1, ".2f"),
    "examples_per_second": ("examples/s", 1, ",.0f"),
    "flops_per_second": ("GFLOP/s", 1e-9, ",.1f"),
    "roofline_share": ("roofline", 1, ".0%"),
    "peak_bytes": ("MB", 1e-6, ",.1f"),
    "gradient_error": ("gradient error", 1, ".1e"),
}


def table(results: dict[str, Any]) -> str:
    """The result of `run` or of `compare` as text."""
    rows = list(map(_whole, results["rows"]))
    cases = [[str(row[name]) for name in _CASE] for row in rows]
    if "ceilings" not in results:
        cells = [
            [
                *case,
                *(_cell(r[k], 1e3, ".3f") for k in ("a_seconds", "b_seconds")),
                _cell(r["speedup"], 1, ".2f"),
                r["note"],
            ]
            for case, r in zip(cases, rows, strict=True)
        ]
        return text_table([*_CASE, "a, ms", "b, ms", "a / b", ""], cells, _CASE_ALIGN + ">>><")
    cells = [
        [*case, *(_cell(row[k], *form) for k, (_, *form) in _COLUMNS.items()), row["status"]]
        for case, row in zip(cases, rows, strict=True)
    ]
    header = [*_CASE, *(heading for heading, _, _ in _COLUMNS.values()), "status"]
    device, ceilings = results["device"], results["ceilings"]
    rates = ", ".join(f"{k} {v / 1e9:,.0f}" for k, v in ceilings["flops_per_second"].items())
    return (
        f"{device['count']} × {device['kind']}, jax {results['versions']['jax']}\n"
        f"matmul GFLOP/s: {rates}; memory {ceilings['bytes_per_second'] / 1e9:,.0f} GB/s; "
        f"dispatch {ceilings['dispatch_seconds'] * 1e6:.0f} µs\n\n"
    ) + text_table(header, cells, _CASE_ALIGN + ">" * len(_COLUMNS) + "<")


def _whole(row: dict[str, Any]) -> dict[str, Any]:
    """A run saved by 0.1.0 has no sequences."""
    return {"length": 1} | row


def _cell(value: float | None, *form: Any) -> str:
    return "-" if value is None else format(value * form[0], form[1])


def compare(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    """For each case of either run, `speedup` = a's seconds over b's, and whether that is noise.

    A difference is within the noise if it is under the two spreads together, or under 5%.
    """
    runs = []
    for name, results in (("a", a), ("b", b)):
        try:
            rows = map(_whole, results["rows"])
            runs.append(
                {
                    tuple(r[k] for k in _CASE): (r["seconds"], r["spread"], r["gradient_error"])
                    for r in rows
                }
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{name} is not the output of nnlab bench --json") from error
    compared = []
    for case in runs[0] | runs[1]:
        (first, spread, error_a), (second, other, error_b) = (
            run.get(case, (None,) * 3) for run in runs
        )
        speedup, noise, note = None, None, "not timed in both"
        if first and second:
            speedup = first / second
            noise = abs(first - second) <= max(spread + other, _LEAST_NOISE * first)
            note = "within the noise" if noise else "b is faster" if speedup > 1 else "b is slower"
            if error_a and error_b and not 0.1 < error_b / error_a < 10:
                note += f"; gradient error {error_a:.0e} in a, {error_b:.0e} in b"
        measures = {
            "a_seconds": first,
            "b_seconds": second,
            "speedup": speedup,
            "within_noise": noise,
            "note": note,
        }
        compared.append(dict(zip(_CASE, case, strict=True)) | measures)
    return {"rows": compared}
