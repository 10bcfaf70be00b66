import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, problem

import nnlab
from nnlab.compilation import convolutions
from nnlab.compilation.jaxprs import bind


def by_loops(x, w, b, stride, padding):
    kernel = np.array(w.shape[:2])
    if padding == "same":
        size = np.array(x.shape[1:3])
        total = np.maximum((-(-size // stride) - 1) * stride + kernel - size, 0)
        x = np.pad(x, [(0, 0), *((t // 2, t - t // 2) for t in total), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel, (1, 2))
    return np.einsum("nrcihw,hwio->nrco", windows[:, :: stride[0], :: stride[1]], w) + b


@pytest.mark.parametrize("seed", range(16))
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


def both_ways(layer, shape):
    """The output, once the two methods have agreed; the parameters; and the input."""
    objective, params, x, y = problem([layer], shape, rows=2, dtype=float)
    by_hand, by_autodiff = jax.jit(
        lambda p: [objective.trace(p, x, y, method=m) for m in ("backprop", "autodiff")]
    )(params)
    assert_close(by_hand, by_autodiff, 1e-12)
    (output,), own = by_hand.outputs.values(), next(iter(jax.device_get(params).values()), None)
    return output, own, x


def plain_kernel(w, dilation, groups):
    """The kernel of one group and no dilation that does the same, with zeros filled in."""
    height, width, inputs, outputs = w.shape
    size = (np.array([height, width]) - 1) * dilation + 1
    full = np.zeros((*size, inputs * groups, outputs))
    for channel in range(outputs):
        first = channel // (outputs // groups) * inputs
        full[:: dilation[0], :: dilation[1], first : first + inputs, channel] = w[..., channel]
    return full


@pytest.mark.parametrize("seed", range(8))
def test_padding_dilation_and_groups(seed, x64):
    rng = np.random.default_rng(seed)
    kernel, stride, dilation = rng.integers(1, 4, (3, 2))
    padding, groups = rng.integers(0, 5, 2), (1, 2, 1, 4)[seed % 4]
    dilation = dilation if seed % 4 else (1, 1)
    layer = nnlab.Conv2D(8, kernel, stride, padding, dilation=dilation, groups=groups)
    output, own, x = both_ways(layer, (8, 7, 4))
    padded = np.pad(x, [(0, 0), *((p, p) for p in padding), (0, 0)])
    w = plain_kernel(own["w"], dilation, groups)
    assert_close(output, by_loops(padded, w, own["b"], stride, "valid"), 1e-13)


@pytest.mark.parametrize("seed", range(6))
def test_a_transposed_convolution_stamps_its_kernel_at_each_pixel(seed, x64):
    rng = np.random.default_rng(seed)
    (kernel, stride, dilation), groups = rng.integers(1, 4, (3, 2)), 1 + seed % 2
    padding, extra = rng.integers(0, 2, 2), rng.integers(0, stride)
    layer = nnlab.ConvTranspose2D(
        6, kernel, stride, padding, extra, dilation=dilation, groups=groups
    )
    output, own, x = both_ways(layer, (4, 3, 4))
    w = plain_kernel(own["w"], dilation, groups)
    full = np.zeros((2, *(stride * (3, 2) + w.shape[:2] + extra), 6))
    for pixel in np.ndindex(4, 3):
        top, left = stride * pixel
        stamp = np.einsum("ni,hwio->nhwo", x[:, *pixel], w)
        full[:, top : top + len(w), left : left + w.shape[1]] += stamp
    cut = full[:, padding[0] : -padding[0] or None, padding[1] : -padding[1] or None]
    assert_close(output, cut + own["b"], 1e-13)


@pytest.mark.parametrize(
    ("kind", "reduce", "fill"), [(nnlab.MaxPool2D, np.max, -np.inf), (nnlab.AvgPool2D, np.mean, 0)]
)
@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [((3, 3), (2, 2), 1), ((2, 3), (3, 1), 0), ((4, 5), (2, 3), 2), ((5, 3), (5, 3), 0)],
)
def test_pooling_with_a_stride_and_padding(kind, reduce, fill, size, stride, padding, x64):
    output, _, x = both_ways(kind(size, stride, padding), (6, 7, 2))
    padded = np.pad(
        x, [(0, 0), (padding, padding), (padding, padding), (0, 0)], constant_values=fill
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, (1, 2))
    assert_close(output, reduce(windows[:, :: stride[0], :: stride[1]], (4, 5)), 1e-14)


@pytest.mark.parametrize("kind", [nnlab.MaxPool2D, nnlab.AvgPool2D])
def test_the_program_of_a_wide_window_does_not_grow_with_its_area(kind):
    def both_passes(x):
        output, cache = kind(32, 16).forward({}, x, None)
        return kind(32, 16).backward({}, cache, output)

    assert len(jax.make_jaxpr(both_passes)(np.zeros((1, 64, 64, 1))).eqns) < 32 * 32 / 2


def test_upsampling_reshaping_and_group_norm(x64):
    output, _, x = both_ways(nnlab.Upsample2D((2, 3)), (2, 2, 4))
    assert_close(output, np.kron(x, np.ones((1, 2, 3, 1))), 0)
    assert_close(both_ways(nnlab.Reshape((-1, 2)), (2, 2, 4))[0], x.reshape(2, 8, 2), 0)
    output, own, x = both_ways(nnlab.GroupNorm(2), (2, 2, 4))
    groups = [g - g.mean((1, 2, 3), keepdims=True) for g in np.split(x, 2, -1)]
    normal = np.concatenate(
        [g / np.sqrt(g.var((1, 2, 3), keepdims=True) + 1e-5) for g in groups], -1
    )
    assert_close(output, normal * own["scale"] + own["bias"], 1e-13)


@pytest.mark.parametrize("head", [[], [nnlab.GlobalAvgPool(), nnlab.Dense(2)]])
def test_a_network_of_convolutions_takes_images_of_any_size(head):
    layers = [nnlab.Conv2D(2, 3), nnlab.ReLU(), nnlab.MaxPool2D(2), *head]
    objective, params, x, _ = problem(layers, (6, 5, 2))
    other = jax.jit(nnlab.Network(layers, (8, 8, 2)).apply)
    assert_close(other(params, x), jax.jit(objective.net.apply)(params, x), 0)
    with pytest.raises(ValueError, match=r"must be \(N, 6, 5, 2\)"):
        other(params, x[..., :1])


def test_an_image_with_its_axes_swapped_is_not_flattened():
    layers = [nnlab.Parallel([[nnlab.Flatten()], [nnlab.GlobalAvgPool()]])]
    with pytest.raises(ValueError, match="two axes are swapped"):
        nnlab.Network(layers, (2, 3, 1)).apply({}, np.ones((1, 3, 2, 1)))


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
        (nnlab.Conv2D(4, 1, groups=2), (8, 8, 3), "2 groups must divide"),
        (nnlab.ConvTranspose2D(1, 1, padding=4), (8, 8, 1), "cuts away"),
        (nnlab.GroupNorm(2), (3,), "do not divide"),
        (nnlab.Reshape((-1, 3)), (8,), "do not fill"),
        (nnlab.TakePosition(8), (8, 1), "no position 8"),
        (nnlab.Attention(2, rope=10), (8, 6), "pairs of features"),
    ],
)
def test_shapes_that_cannot_work_are_refused(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        nnlab.Network([layer], shape)


@pytest.mark.parametrize("seed", range(8))
def test_many_channels_in_float32(seed):
    rng = np.random.default_rng(seed)
    kernel, stride = rng.integers(1, 5, 2) if seed else (1, 1), rng.integers(1, 4, 2)
    padding, channels = rng.integers(0, 3, 2) * (seed > 0), (5, 8, 17, 20)[seed % 4]
    layer = nnlab.Conv2D(18, kernel, stride, padding)
    _, params, x, y = problem([layer], (6, 7, channels), rows=5)

    def plain(x, w):
        pads, order = [(p, p) for p in padding], ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, stride, pads, dimension_numbers=order)

    @jax.jit
    def both(own, x, delta):
        output, cache = layer.forward(own, x, None)
        grads, dx = layer.backward(own, cache, delta)
        expected, pull_back = jax.vjp(plain, x, own["w"])
        return (output - own["b"][None, None, None], dx, grads["w"]), (expected, *pull_back(delta))

    assert_close(*both(params["conv2d1"], x, y), 1e-5)


def test_a_strided_convolution_of_many_channels_is_checked_in_float64():
    objective, *args = problem([nnlab.Conv2D(17, 3, 2, (1, 0))], (4, 5, 4), rows=2)
    nnlab.testing.assert_cross_check(objective, *args)


def test_fit_gives_any_convolution_the_axis_order_that_is_fast_in_a_loop(monkeypatch):
    def loss(w, x, y, key):
        return ((jax.lax.conv(x, w, (1, 2), "VALID") - y) ** 2).mean()  # with channels first

    rng, orders = np.random.default_rng(0), set()
    w, x, y = (
        rng.standard_normal(s, np.float32) for s in [(3, 2, 2, 3), (4, 2, 5, 7), (4, 3, 4, 3)]
    )
    expected = w - 0.1 * jax.jit(jax.grad(loss))(w, x, y, None)
    monkeypatch.setattr(
        convolutions,
        "bind",
        lambda eqn, *a: orders.add(eqn.params["dimension_numbers"]) or bind(eqn, *a),
    )
    assert_close(
        nnlab.fit(loss, w, (x, y), optimizer=optax.sgd(0.1), epochs=1).params, expected, 1e-5
    )
    assert orders == {((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))}


@pytest.mark.parametrize("stride", [1, 2])
def test_larger_images_of_few_channels(stride, x64):
    layers = [nnlab.Conv2D(2, (3, 2), stride, "same")]
    objective, params, x, y = problem(layers, (45, 52, 2), rows=5, dtype=float)
    by_hand, by_autodiff = jax.jit(
        lambda p: [objective.trace(p, x, y, method=m) for m in ("backprop", "autodiff")]
    )(params)
    own = jax.device_get(params["conv2d1"])
    expected = by_loops(x, own["w"], own["b"], np.full(2, stride), "same")
    assert_close(by_hand.outputs["conv2d1"], expected, 1e-13)
    assert_close(by_hand, by_autodiff, 1e-12)
