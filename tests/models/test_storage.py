import dataclasses
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import Gain, problem

import nnlab
from nnlab.studies.library import LAYERS

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def small():
    objective, params, *_ = problem([nnlab.Dense(3)])
    return objective.net, params


def test_a_file_of_version_1_opens():
    net, params = nnlab.load(FIXTURES / "version1" / "by_hand.safetensors")
    assert net == nnlab.autoencoder(
        (3, 2), nnlab.LeakyReLU(0.5), tied=True, noise=nnlab.MaskingNoise(0.25)
    )
    assert params["dense1"]["w"].tolist() == [[1, -2], [3, 4], [-5, 6]]
    assert net.apply(params, [[1, 0, 0]]).tolist() == [[4.5, 3.5, -10]]


def test_every_shipped_layer_comes_back(path, key):
    initializer = nnlab.Uniform(0.1)
    nets = [nnlab.Network([layer], shape) for layer, shape in LAYERS.values()]
    nets.append(
        dataclasses.replace(nnlab.mlp([2] * 12, initializer=initializer), frozen=["dense2"])
    )
    for net in nets:
        params = jax.tree.map(lambda spec: np.ones(spec.shape, np.float32), net.shapes)
        nnlab.save(path, net, params)
        assert nnlab.load(path)[0] == net


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "int64"]
)
def test_every_dtype_and_memory_order_bit_for_bit(dtype, path):
    values = np.random.default_rng(0).standard_normal((3, 8)) * 9
    w, b = values.astype(jnp.dtype(dtype)).T[::2], np.float32([-0.0, np.nan, 1e-45])[::-1]
    nnlab.save(path, nnlab.mlp((4, 3)), {"dense1": {"w": w, "b": b}})
    own = nnlab.load(path)[1]["dense1"]
    assert own["w"].dtype == w.dtype
    assert (np.asarray(own["w"]).tobytes(), np.asarray(own["b"]).tobytes()) == (
        w.tobytes(),
        b.tobytes(),
    )


def test_a_users_layer_is_passed_by_class(path):
    objective, params, *_ = problem([Gain(2.0), nnlab.Dense(2)])
    nnlab.save(path, objective.net, params)
    with pytest.raises(ValueError, match=r"load\(path, \[Gain\]\)"):
        nnlab.load(path)
    assert nnlab.load(path, [Gain])[0].layers == (Gain(2.0), nnlab.Dense(2))
    with pytest.raises(ValueError, match="cannot be saved"):
        nnlab.save(path, nnlab.Network([Gain(print)], (4,)), {"gain1": params["gain1"]})


def test_pca(path):
    x = np.random.default_rng(0).random((9, 3)) + 1e9
    nnlab.save(path, model := nnlab.pca(x, 2, whiten=True))
    np.testing.assert_array_equal(nnlab.load(path).encode(x), model.encode(x))


def test_a_failed_write_leaves_the_old_file_and_no_other(path, monkeypatch):
    net, params = small()
    nnlab.save(path, net, params)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        nnlab.save(path, net, jax.tree.map(jnp.negative, params))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_cut_foreign_and_newer_files(path):
    nnlab.save(path, *small())
    whole, one = path.read_bytes(), {"a": np.ones(1)}
    version1 = (FIXTURES / "version1" / "by_hand.safetensors").read_bytes()

    def with_header(**header):
        return safetensors.numpy.save(one, {"nnlab": json.dumps({"version": 1} | header)})

    for content, message in [
        *((whole[:end], "cut short") for end in (0, 5, 50, -1)),
        (b"a,b\n1,2\n" * 9, "not an nnlab file"),
        (safetensors.numpy.save(one), "not one that nnlab wrote"),
        (with_header(version=3), "newer"),
        (with_header(network={"class": "os.system", "settings": {}}), "this nnlab lacks"),
        (with_header(network=[1]), "damaged"),
        (version1.replace(b"params.dense1.w", b"params.dense1.v"), r"no array params\.dense1\.w"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            nnlab.load(path)
