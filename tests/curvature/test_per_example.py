import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Centring, Gain, assert_close, problem

import nnlab


@dataclasses.dataclass(frozen=True)
class NoisyGain(Gain):
    def forward(self, params, x, key):
        noise = 0 if key is None else jax.random.normal(key, x.shape, x.dtype)
        return super().forward(params, x + noise, key)


@pytest.mark.parametrize(
    ("layers", "shape", "ties"),
    [
        ([nnlab.Dense(5), nnlab.ReLU(), nnlab.Dropout(0.5), nnlab.Dense(3, bias=False)], 4, ()),
        ([nnlab.Dense(2), nnlab.Tanh(), nnlab.Dense(4)], 4, [("dense2", "dense1")]),
        ([nnlab.Dense(3), Gain(), NoisyGain()], 4, ()),
        ([nnlab.Dense(3, bias=False), Centring(), nnlab.Dense(3)], 4, ()),
        ([nnlab.Conv2D(2, 2), nnlab.Flatten(), nnlab.Dense(3)], (3, 3, 1), ()),
        ([nnlab.Dense(3)], (2, 4), ()),
    ],
)
def test_against_the_jacobian_of_each_examples_loss(layers, shape, ties, key, x64):
    objective, params, x, y = problem(
        layers, shape, None, nnlab.L2(1.0), dtype=jnp.float64, ties=ties
    )

    def losses(params):
        return objective.loss.value(objective.net.apply(params, x, key), y)

    expected = jax.jit(jax.jacrev(losses))(params)
    assert_close(jax.jit(objective.per_example_grads)(params, x, y, key), expected, 1e-12)
    squares = sum(np.square(leaf).reshape(6, -1).sum(1) for leaf in jax.tree.leaves(expected))
    assert_close(objective.per_example_grad_norms(params, x, y, key), np.sqrt(squares), 1e-12)


def test_norms_of_dense_layers_never_form_the_gradients():
    objective, params, x, y = problem([nnlab.Dense(5), nnlab.Tanh(), nnlab.Dense(3)])
    assert "[6,4,5]" in str(jax.make_jaxpr(objective.per_example_grads)(params, x, y))
    assert "[6,4,5]" not in str(jax.make_jaxpr(objective.per_example_grad_norms)(params, x, y))


def test_a_shortcut_need_not_be_finite_at_the_padding():
    class InverseGain(Gain):
        mixes_examples, positionwise = False, True

        def init(self, key, in_shape, dtype):
            return {"g": jnp.ones((), dtype)}, in_shape

        def forward(self, params, x, key):
            return params["g"] / x, x

        def backward(self, params, cache, delta):
            return {"g": (delta / cache).sum()}, -params["g"] * delta / cache**2

        def example_squares(self, x, delta):
            return (delta / x).sum((1, 2)) ** 2

    objective, params, x, y = problem([InverseGain()], (2, 1), rows=2)
    x = nnlab.Padded(x, np.array([[True, False], [True, True]]))
    expected = abs(objective.per_example_grads(params, x, y)["inversegain1"]["g"])
    assert_close(objective.per_example_grad_norms(params, x, y), expected, 1e-5)


def nearly_cancelling(layers, dtype, gap):
    """Each example has two positions of one input, whose large δ cancel but for a share `gap`."""
    objective, params, x, _ = problem(layers, (2, 48), rows=8, dtype=dtype)
    rng = np.random.default_rng(0)
    x, y = np.repeat(x[:, :1], 2, 1), 100 * rng.standard_normal((8, 1, 48))
    y = np.concatenate([y, -y * (1 + gap * rng.standard_normal(y.shape))], 1)
    params["dense1"]["w"] *= 0
    return objective, params, x.astype(dtype), y.astype(dtype)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_norms_in_half_precision_when_the_positions_nearly_cancel(dtype):
    objective, params, x, y = nearly_cancelling([nnlab.Dense(48, bias=False)], dtype, 0.02)
    exact = np.linalg.norm(x.astype(float).mT @ y.astype(float), axis=(1, 2))
    norms = objective.per_example_grad_norms(params, x, y)
    assert norms.dtype == dtype
    np.testing.assert_allclose(np.asarray(norms, float), exact, rtol=0.01)


@pytest.mark.parametrize(
    ("after", "dtype", "gap"),
    [([], jnp.bfloat16, 0.01), ([], jnp.float32, 1e-4), ([Gain()], jnp.bfloat16, 0.002)],
)
def test_clipping_bounds_a_gradient_whose_positions_nearly_cancel(after, dtype, gap):
    objective, params, x, y = nearly_cancelling([nnlab.Dense(48, bias=False), *after], dtype, gap)
    rule = jax.jit(lambda *example: nnlab.clip_per_example(0.01)(objective, params, *example)[1])
    for example in zip(x[:, None], y[:, None], strict=True):
        norm = np.linalg.norm(np.asarray(rule(*example)["dense1"]["w"], float))
        assert 1e-4 < norm < 0.0101
