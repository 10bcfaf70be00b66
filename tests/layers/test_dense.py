import jax
import numpy as np
import pytest

import nnlab


@pytest.mark.parametrize(
    ("activation", "variance"),
    [("relu", 2 / 300), ("gelu", 2 / 300), ("tanh", 2 / 400), ("sigmoid", 32 / 400)],
)
def test_default_weights_suit_the_activation(activation, variance, key):
    params = nnlab.mlp((300, 100, 300), activation).init(key)
    assert np.var(params["dense1"]["w"]) == pytest.approx(variance, rel=0.03)
    assert np.var(params["dense2"]["w"]) == pytest.approx(2 / 400, rel=0.03)
    assert not params["dense1"]["b"].any()


def test_uniform_is_symmetric_and_can_start_biases(key):
    uniform = nnlab.Uniform(0.1)
    net = nnlab.mlp((10, 2000), initializer=uniform, bias_initializer=uniform)
    for leaf in net.init(key)["dense1"].values():
        assert -0.1 <= leaf.min() < -0.099
        assert 0.099 < leaf.max() <= 0.1


def test_a_jax_initializer_overrides_the_default(key):
    dense = nnlab.Dense(4, bias=False, initializer=jax.nn.initializers.orthogonal())
    own = nnlab.Network([dense, nnlab.ReLU()], (4,)).init(key)["dense1"]
    assert list(own) == ["w"]
    np.testing.assert_allclose(own["w"].T @ own["w"], np.eye(4), atol=1e-6)


@pytest.mark.parametrize(("size", "shape"), [(3, (2, 4)), (512, (3,))])
def test_backward_with_more_axes_and_when_wide(size, shape):
    nnlab.testing.assert_layer(nnlab.Dense(size), shape)


@pytest.mark.parametrize(
    ("build", "word"),
    [
        (lambda: nnlab.Dense(0), "size"),
        (lambda: nnlab.Dense(2.5), "size"),
        (lambda: nnlab.Dense(2, initializer="he"), "initializer"),
        (lambda: nnlab.Uniform(-1), "r must"),
        (lambda: nnlab.Dropout(1.0), "rate"),
        (lambda: nnlab.L2(-1.0), "strength"),
        (lambda: nnlab.L2(float("nan")), "strength"),
        (lambda: nnlab.mlp((3,)), "sizes"),
        (lambda: nnlab.mlp((3, 2), output="softmax"), "output.*tanh"),
        (lambda: nnlab.mlp((3, 3, 2), input_dropout=-0.1), "input_dropout"),
    ],
)
def test_bad_settings_are_named(build, word):
    with pytest.raises(ValueError, match=word):
        build()
