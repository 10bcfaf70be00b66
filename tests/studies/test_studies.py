import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import Gain, problem

import nnlab


@pytest.mark.parametrize(
    ("f", "grad", "order"),
    [
        (lambda x: jnp.exp(x).sum(), None, 2),
        (lambda x: np.exp(x).sum() + 1e4, np.exp, 2),
        (lambda x: np.exp(x).sum(), lambda x: 1.001 * np.exp(x), 1),
        (lambda x: 3 * x.sum(), None, np.inf),
    ],
)
def test_taylor_order(f, grad, order):
    found = nnlab.taylor_test(f, np.linspace(0, 1, 9), grad)
    assert found.order == pytest.approx(order, abs=0.05)
    assert f"order {found.order:.2f}" in str(found)


def test_gradient_flow_counts_dead_and_saturated_units():
    x, y = np.array([[-1, -1, 0.1, 9], [-1, 0.1, 0.1, 9]]), np.zeros((2, 4))
    objective, params, *_ = problem([nnlab.ReLU(), nnlab.Tanh()])
    relu, tanh = nnlab.gradient_flow(objective, params, x, y).rows
    assert (relu.dead_share, tanh.saturated_share) == (0.25, 0.25)
    assert tanh.delta_norm == pytest.approx(np.linalg.norm(np.tanh(x.clip(0))) / 2**0.5)


def test_precision_study_follows_each_formats_rounding():
    study = nnlab.precision_study(
        *problem([nnlab.Dense(32), nnlab.Tanh(), nnlab.Dense(4)], 32, rows=32)
    )
    table = pd.DataFrame(study.records())
    assert len(table) == 4 * 2 * 2
    for precision, bits in {
        "float32": 24,
        "tensorfloat32": 11,
        "bfloat16": 8,
        "float16": 11,
    }.items():
        assert table[table.precision == precision].error.between(0.1 / 2**bits, 16 / 2**bits).all()
    assert ("tensorfloat32 (emulated)" in str(study)) == table.emulated.any()


def test_a_tiny_gradient_underflows_in_float16_alone():
    objective, params, x, y = problem([nnlab.Dense(4), nnlab.Dense(4)])
    params["dense2"]["w"] *= 1e-10
    rows = nnlab.precision_study(objective, params, x, y, precisions=["bfloat16", "float16"]).rows
    shares = {(row.precision, row.underflow_share) for row in rows if row.layer == "dense1"}
    assert shares == {("bfloat16", 0), ("float16", 1)}


def test_everything_prints_to_a_cp1252_stream(monkeypatch):
    inputs = problem([nnlab.Dense(3), Gain(delta_factor=2)])
    reports = [
        nnlab.cross_check(*inputs),
        nnlab.gradient_flow(*inputs),
        nnlab.check_grad(lambda x: (x**3).sum(), np.arange(1.0, 4), lambda x: 3 * x**2 + x),
    ]
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    print(*reports, file=stream)
    assert b"In the layer delta" in stream.buffer.getvalue()
    greek = nnlab.check_grad(lambda p: np.sin(p["θ"]), {"θ": 1.0}, lambda p: {"θ": np.cos(p["θ"])})
    assert "θ" in str(greek)
    monkeypatch.setattr(sys, "stdout", stream)
    print(greek)
    assert rb"\u03b8" in stream.buffer.getvalue()


@pytest.mark.filterwarnings("error")
def test_precision_study_takes_numpy_float64_without_x64():
    objective, params, x, y = problem([nnlab.Dense(3)])
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
    study = nnlab.precision_study(objective, params, x, y, precisions=["float32"])
    assert all(0 < row.error < 1e-6 for row in study.rows)
