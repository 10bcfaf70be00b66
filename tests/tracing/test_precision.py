"""A CPU ignores precision settings, so these read the programs lowered for accelerators."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import problem

import nnlab
from nnlab.models.moments import gram_on_device
from nnlab.tracing import bare

SGD = optax.sgd(0.1)
IMAGES = (
    [nnlab.Conv2D(9, 2), nnlab.Conv2D(2, 2), nnlab.Flatten(), nnlab.Dense(512), nnlab.Dense(3)],
    (4, 4, 1),
)
SERIES = [nnlab.RNN(3), nnlab.Dense(3)], (3, 2)


def products(function, *args):
    """The line of each matmul and convolution, for both kinds of accelerator."""
    modules = (
        jax.export.export(jax.jit(function), platforms=[p])(*args).mlir_module()
        for p in ("cuda", "tpu")
    )
    return re.findall(r"stablehlo\.(?:dot_general|convolution)[ (].*", "".join(modules))


def settings_of(line):
    return re.findall(r"\b(DEFAULT|HIGHEST|HIGH)\b", line)


@pytest.mark.parametrize("precision", ["float32", "tensorfloat32", "bfloat16"])
@pytest.mark.parametrize("method", ["backprop", "autodiff"])
@pytest.mark.parametrize("model", [IMAGES, SERIES])
def test_every_product_of_a_step(model, method, precision):
    objective, params, x, y = problem(*model)

    def step(state):
        return nnlab.step(objective, SGD, state, x, y, None, method, precision)

    with jax.default_matmul_precision("default"):
        lines = products(step, nnlab.init_state(params, SGD))
    assert len(lines) >= 14
    assert any("convolution" in line for line in lines) == (model is IMAGES)
    for line in lines:
        if precision == "bfloat16":
            assert re.search(r"\(tensor<\S*bf16>, tensor<\S*bf16>\) -> tensor<\S*xf32>", line)
        else:
            assert settings_of(line) == ["HIGHEST" if precision == "float32" else "HIGH"] * 2


def test_every_product_of_the_cross_check(monkeypatch):
    lines, call = [], bare.BareProgram.__call__

    def watched(self, *args):
        if not vars(self).setdefault("seen", False):
            self.seen = True
            lines.extend(products(lambda *a: call(self, *a), *args))
        return call(self, *args)

    monkeypatch.setattr(bare.BareProgram, "__call__", watched)
    with jax.default_matmul_precision("default"):
        assert nnlab.cross_check(*problem(*IMAGES))
    assert sum("f64" in line for line in lines) > 50
    assert all(settings_of(line) == ["HIGHEST"] * 2 for line in lines)


def test_every_product_of_pca():
    x = np.random.default_rng(0).random((9, 3), np.float32)
    model = nnlab.pca(x, 2)
    with jax.default_matmul_precision("default"):
        lines = products(gram_on_device, x) + products(lambda x: model.decode(model.encode(x)), x)
    assert [settings_of(line) for line in lines] == [["HIGHEST"] * 2] * 6


def test_bfloat16_rounds_operands_but_keeps_weights_and_sums():
    """1 + 2⁻¹⁰ rounds to 1 in bfloat16, a sum of 300 ones would stop at 256, and 1 − 3e-4 at 1."""
    objective = nnlab.Objective(nnlab.mlp((300, 1), bias=False), nnlab.SquaredError())
    params, data = {"dense1": {"w": jnp.ones((300, 1))}}, (np.full((1, 300), 1 + 2**-10), [0])
    result = nnlab.fit(
        objective, params, data, optimizer=optax.sgd(1e-6), epochs=1, precision="bfloat16"
    )
    assert result.history["loss"].tolist() == [300**2 / 2]
    np.testing.assert_allclose(result.params["dense1"]["w"], 1 - 3e-4, rtol=1e-6)
