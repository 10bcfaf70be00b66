import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlab


def test_dropout_drops_at_its_rate_and_keeps_the_mean(key):
    net, x = nnlab.Network([nnlab.Dropout(0.2)], (200,)), np.ones((200, 200))
    dropped = net.apply({}, x, key)
    assert np.unique(dropped).tolist() == [0, 1.25]
    assert (dropped == 0).mean() == pytest.approx(0.2, abs=0.01)
    np.testing.assert_array_equal(net.apply({}, x), x)


def test_a_key_gives_the_same_mask_in_float64(key):
    narrow, _ = nnlab.Dropout(0.5).forward({}, jnp.ones((8, 8)), key)
    with jax.enable_x64(True):
        wide, _ = nnlab.Dropout(0.5).forward({}, jnp.ones((8, 8), jnp.float64), key)
    np.testing.assert_array_equal(narrow, wide)


def test_each_layer_draws_its_own_mask(key):
    net = nnlab.Network([nnlab.Dropout(0.5)] * 2, (200,))
    assert (net.apply({}, np.ones((200, 200)), key) > 0).mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("layer", "shares"),
    [
        (nnlab.MaskingNoise(0.2), {0: 0.2, 0.5: 0.8}),
        (nnlab.SaltPepperNoise(0.2), {0: 0.1, 0.5: 0.8, 1: 0.1}),
        (nnlab.SaltPepperNoise(0.2, low=-1), {-1: 0.1, 0.5: 0.8, 1: 0.1}),
    ],
)
def test_corruption_replaces_its_share_and_scales_nothing(layer, shares, key):
    values, counts = np.unique(
        layer.forward({}, jnp.full((200, 200), 0.5), key)[0], return_counts=True
    )
    assert dict(zip(values.tolist(), counts / 40_000, strict=True)) == pytest.approx(
        shares, abs=0.01
    )


def test_gaussian_noise(key):
    noisy = np.asarray(nnlab.GaussianNoise(0.3).forward({}, jnp.ones((200, 200)), key)[0])
    assert (noisy.mean(), noisy.std()) == pytest.approx((1, 0.3), abs=0.005)
