import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, problem

import nnlab


def by_loops(x, w, b, stride, padding):
    kernel = np.array(w.shape[:2])
    if padding == "same":
        size = np.array(x.shape[1:3])
        total = np.maximum((-(-size // stride) - 1) * stride + kernel - size, 0)
        x = np.pad(x, [(0, 0), *((t // 2, t - t // 2) for t in total), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel, (1, 2))
    return np.einsum("nrcihw,hwio->nrco", windows[:, :: stride[0], :: stride[1]], w) + b


@pytest.mark.parametrize("seed", range(24))
def test_any_geometry_forward_and_backward(seed, x64):
    rng, padding = np.random.default_rng(seed), ("valid", "same")[seed % 2]
    kernel, stride = rng.integers(1, 6, 2), rng.integers(1, 4, 2)
    shape = (*(rng.integers(1, 6, 2) + kernel * (padding == "valid")), (1, 3, 9, 9)[seed // 2 % 4])
    layers = [nnlab.Conv2D(2, tuple(kernel), tuple(stride), padding)]
    objective, params, x, y = problem(layers, shape, dtype=jnp.float64)
    traces = jax.jit(
        lambda p: [objective.trace(p, x, y, method=m) for m in ("backprop", "autodiff")]
    )
    by_hand, by_autodiff = traces(params)
    own = jax.device_get(params["conv2d1"])
    assert_close(
        by_hand.outputs["conv2d1"], by_loops(x, own["w"], own["b"], stride, padding), 1e-13
    )
    assert_close(by_hand, by_autodiff, 1e-12)


@pytest.mark.parametrize("method", ["backprop", "autodiff"])
@pytest.mark.parametrize(
    ("layer", "output", "delta"),
    [
        (nnlab.MaxPool2D(2), [7, 1], [[0, 7, 1, 0, 0], [0] * 5, [0] * 5]),
        (nnlab.AvgPool2D(2), [4, 1], [[1, 1, 0.25, 0.25, 0]] * 2 + [[0] * 5]),
    ],
)
def test_pooling_with_ties_and_leftovers(layer, output, delta, method):
    x = np.array([[0, 7, 1, 1, 9], [7, 2, 1, 1, 9], [9, 9, 9, 9, 9]])[None, :, :, None]
    objective = nnlab.Objective(
        nnlab.Network([layer, nnlab.Flatten()], (3, 5, 1)), nnlab.SquaredError()
    )
    trace = objective.trace({}, x, [[0, 0]], method=method)
    assert trace.outputs["flatten1"].tolist() == [output]
    assert trace.input_delta[0, :, :, 0].tolist() == delta


def test_a_small_convolutional_net_cross_checks_through_its_ties():
    layers = [
        nnlab.Conv2D(3, 3),
        nnlab.ReLU(),
        nnlab.MaxPool2D((2, 3)),
        nnlab.Flatten(),
        nnlab.Dense(3),
    ]
    objective, params, x, y = problem(layers, (7, 9, 2))
    x[0] = 0  # a blank image, in which every window ties
    assert nnlab.testing.assert_cross_check(objective, params, x, y).kink_distance == 0


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nnlab.Conv2D(1, 3), (8, 8), r"conv2d1.*x\[\.\.\., None\]"),
        (nnlab.Conv2D(1, 9), (8, 8, 1), "larger than the image"),
        (nnlab.MaxPool2D(9), (8, 8, 1), "larger than the image"),
        (nnlab.RNN(3), (8,), "steps, features"),
    ],
)
def test_shapes_that_cannot_work_are_refused(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        nnlab.Network([layer], shape)
