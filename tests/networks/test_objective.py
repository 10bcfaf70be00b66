import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import Gain, assert_close, assert_same_bits, problem

import nnlab
from nnlab.layers.activations import ACTIVATIONS
from nnlab.studies.library import LAYERS, LOSSES, PENALTIES

METHODS = ["backprop", "autodiff"]


@pytest.mark.parametrize("route", ["value_and_grad", "fit"])
@pytest.mark.parametrize("method", METHODS)
def test_mazurs_worked_example(method, route, x64):
    """Matt Mazur, "A Step by Step Backpropagation Example". He leaves the biases fixed."""
    objective = nnlab.Objective(nnlab.mlp((2, 2, 2), "sigmoid", "sigmoid"), nnlab.SquaredError())
    params = {
        "dense1": {"w": np.array([[0.15, 0.20], [0.25, 0.30]]).T, "b": np.full(2, 0.35)},
        "dense2": {"w": np.array([[0.40, 0.45], [0.50, 0.55]]).T, "b": np.full(2, 0.60)},
    }
    x, y = [[0.05, 0.10]], [[0.01, 0.99]]
    if route == "fit":
        labels = {name: {"w": "w", "b": "b"} for name in params}
        sgd = optax.multi_transform({"w": optax.sgd(0.5), "b": optax.set_to_zero()}, labels)
        result = nnlab.fit(objective, params, (x, y), optimizer=sgd, epochs=1, method=method)
        value, after = result.history["loss"][0], result.params
    else:
        value, grads = objective.value_and_grad(params, x, y, method=method)
        after = {k: own | {"w": own["w"] - 0.5 * grads[k]["w"]} for k, own in params.items()}
    assert float(value) == pytest.approx(0.298371109, abs=5e-10)
    published = [0.149780716, 0.19956143, 0.24975114, 0.29950229]
    published += [0.35891648, 0.408666186, 0.511301270, 0.561370121]
    last_digit = np.array([1e-9, 1e-8, 1e-8, 1e-8, 1e-8, 1e-9, 1e-9, 1e-9])
    found = np.ravel([after["dense1"]["w"].T, after["dense2"]["w"].T])
    assert (abs(found - published) <= last_digit / 2).all()
    assert float(objective.value(after, x, y)) == pytest.approx(0.2910277737, abs=5e-11)


def random_problem(seed):
    """Odd seeds use a row of zeros and zero biases, so pre-activations sit exactly on kinks."""
    rng, layers = np.random.default_rng(seed), []
    names = list(ACTIVATIONS)
    for depth in range(rng.integers(1, 4)):
        on_kink = seed % 2 and not depth
        layers.append(nnlab.Dense(int(rng.choice([3, 4])), bias=not on_kink and rng.random() < 0.8))
        kinked = [nnlab.ReLU(), nnlab.LeakyReLU(0.2), nnlab.ELU(0.5)][seed // 2 % 3]
        layers.append(kinked if on_kink else ACTIVATIONS[names[(seed // 2 + 3 * depth) % 9]])
        layers += [nnlab.Dropout(0.4), Gain()][: rng.integers(3)]
    penalty = tuple(p for p in PENALTIES if rng.random() < 0.5)
    objective, params, x, y = problem(
        [*layers, nnlab.Dense(3)], loss=LOSSES[seed % 3], penalty=penalty, dtype=jnp.float64
    )
    x[0] *= 1 - seed % 2
    params["dense1"]["w"] = np.array(params["dense1"]["w"])
    params["dense1"]["w"][0, 0] = 0
    return objective, params, x, y.argmax(1) if seed % 6 == 2 else y


@pytest.mark.parametrize("seed", range(18))
def test_the_methods_agree_eagerly_and_under_jit_and_vmap(seed, x64):
    objective, params, x, y = random_problem(seed)
    keys = jax.random.split(jax.random.key(seed), 2)

    def both(params, key):
        return [objective.trace(params, x, y, key, method) for method in METHODS]

    by_hand, by_autodiff = both(params, keys[0])
    assert_close(by_hand, by_autodiff, 1e-12)
    if seed % 2:
        assert not np.asarray(by_hand.outputs["dense1"])[0].any()
    if seed >= 6:  # the first six have each loss and each kink
        return
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, -np.asarray(leaf)]), params)
    members = jax.jit(jax.vmap(both))(stacked, keys)
    assert_close(*members, 1e-12)
    assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[0], members[0]), by_autodiff, 1e-12)


def test_trace_follows_the_equations(x64):
    layers = [nnlab.Dense(5), nnlab.Tanh(), nnlab.Dense(3)]
    objective, params, x, y = problem(layers, penalty=nnlab.L2(0.1), dtype=jnp.float64)
    (b1, w1), (b2, w2) = (map(np.asarray, jax.tree.leaves(own)) for own in params.values())
    hidden = np.tanh(x @ w1 + b1)
    delta2 = hidden @ w2 + b2 - y
    delta1 = (1 - hidden**2) * (delta2 @ w2.T)
    for method in METHODS:
        trace = objective.trace(params, x, y, method=method)
        penalty = 0.1 * ((w1**2).sum() + (w2**2).sum())
        assert_close(trace.value, (delta2**2).sum() / 12 + penalty, 1e-14)
        assert_close([trace.deltas["dense1"], trace.deltas["dense2"]], [delta1, delta2], 1e-14)
        assert_close(trace.input_delta, delta1 @ w1.T, 1e-14)
        assert_close(
            trace.grads["dense1"], {"w": x.T @ delta1 / 6 + 0.2 * w1, "b": delta1.mean(0)}, 1e-14
        )


def test_a_wrong_backward_changes_backprop_alone():
    right, params, x, y = problem([nnlab.Dense(3), Gain()])
    wrong = problem([nnlab.Dense(3), Gain(delta_factor=2)])[0]
    _, expected = right.value_and_grad(params, x, y, method="autodiff")
    assert_same_bits(wrong.value_and_grad(params, x, y, method="autodiff")[1], expected)
    _, found = wrong.value_and_grad(params, x, y, method="backprop")
    assert_close(found["dense1"]["w"], 2 * expected["dense1"]["w"], 1e-6)
    assert nnlab.cross_check(wrong, params, x, y).culprit == "gain1"


@pytest.mark.parametrize("name", LAYERS)
def test_the_two_paths_share_no_differentiation(name, key, monkeypatch):
    (layer, shape), loss = LAYERS[name], LOSSES[list(LAYERS).index(name) % len(LOSSES)]

    def forbidden(*args, **kwargs):
        raise AssertionError("the other path was used")

    objective, params, x, y = problem([layer, nnlab.Dense(3)], shape, loss, PENALTIES)

    def program(method):
        return str(jax.make_jaxpr(lambda p: objective.trace(p, x, y, key, method))(params))

    with monkeypatch.context() as patch:
        for tool in ("grad", "value_and_grad", "vjp", "jvp", "linearize", "linear_transpose"):
            patch.setattr(jax, tool, forbidden)
        assert "custom_" not in program("backprop")  # which holds all of the forward code
    with monkeypatch.context() as patch:
        patch.setattr(type(layer), "backward", forbidden)
        patch.setattr(type(loss), "delta", forbidden)
        patch.setattr(nnlab.Penalty, "grad", forbidden)
        assert "dot_general" in program("autodiff")


def test_strengths_sweep_under_vmap_and_grad():
    objective, params, x, y = problem([nnlab.Dense(3)], penalty=nnlab.L2(0.0))
    squares, bare = float((params["dense1"]["w"] ** 2).sum()), objective.value(params, x, y)
    swept = dataclasses.replace(objective, penalty=nnlab.L2(jnp.array([0.0, 2.0])))
    values = jax.vmap(lambda each: each.value(params, x, y))(swept)
    np.testing.assert_allclose(values, [bare, bare + 2 * squares], rtol=1e-6)
    slope = jax.grad(lambda each: each.value(params, x, y))(objective).penalty.strength
    assert slope == pytest.approx(squares)
    with pytest.raises(ValueError, match="vmap"):
        swept.value(params, x, y)


def test_backprop_can_itself_be_differentiated(x64):
    layers = [nnlab.Dense(3), nnlab.GELU(), nnlab.Dense(3)]
    objective, params, x, y = problem(layers, loss=nnlab.SoftmaxCrossEntropy(), dtype=jnp.float64)

    def curvature(method):
        def size(params):
            return optax.tree.norm(objective.value_and_grad(params, x, y, method=method)[1])

        return jax.jit(jax.grad(size))(params)

    assert_close(curvature("backprop"), curvature("autodiff"), 1e-12)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_computation_follows_the_parameters(dtype, key, x64):
    layers = [nnlab.Dense(3), nnlab.GELU(), nnlab.Dropout(0.5), nnlab.Dense(3)]
    objective, params, x, y = problem(
        layers, 4, nnlab.SoftmaxCrossEntropy(), PENALTIES, dtype=dtype
    )
    with jax.numpy_dtype_promotion("strict"):
        for method in METHODS:
            trace = jax.eval_shape(lambda p, m=method: objective.trace(p, x, y, key, m), params)
            assert {str(leaf.dtype) for leaf in jax.tree.leaves(trace)} == {dtype}


def test_an_unknown_method_is_refused():
    objective, params, x, y = problem([nnlab.Dense(3)])
    with pytest.raises(ValueError, match="method must be one of backprop, autodiff"):
        objective.value_and_grad(params, x, y, method="grad")


@pytest.mark.parametrize("name", ["value", "value_and_grad", "trace"])
def test_a_subclass_that_changes_the_objective_is_refused(name):
    changed = type("Mine", (nnlab.Objective,), {name: lambda self, *args: 0.0})
    with pytest.raises(ValueError, match=rf"Mine overrides Objective\.{name},.*nnlab\.Loss"):
        changed(nnlab.mlp((2, 2)), nnlab.SquaredError())


def test_a_subclass_that_changes_a_networks_output_is_refused():
    with pytest.raises(ValueError, match=r"overrides Network\.apply"):
        type("Mine", (nnlab.Network,), {"apply": lambda self, *args: 0.0})([nnlab.Tanh()], 2)


def test_pandas_rows_are_not_paired_against_their_labels():
    objective, params, x, y = problem([nnlab.Dense(2)])
    inputs, targets = pd.DataFrame(x, list("abcdef")), pd.DataFrame(y, list("abcdef"))
    expected = objective.value(params, x, y)
    assert objective.value(params, inputs, targets) == expected
    assert objective.value(params, inputs, targets.reset_index(drop=True)) == expected
    for call in (objective.value, objective.per_example_grad_norms):
        with pytest.raises(ValueError, match="another order"):
            call(params, inputs, targets[::-1])


@dataclasses.dataclass(frozen=True)
class Block(nnlab.Layer):
    """A dense layer's parameters, one level down."""

    def init(self, key, in_shape, dtype):
        inner, out_shape = nnlab.Dense(2).init(key, in_shape, dtype)
        return {"blocks": [inner]}, out_shape

    def forward(self, params, x, key):
        return nnlab.Dense(2).forward(params["blocks"][0], x, key)

    def backward(self, params, cache, delta):
        grads, delta = nnlab.Dense(2).backward(params["blocks"][0], cache, delta)
        return {"blocks": [grads]}, delta


@pytest.mark.parametrize("method", ["backprop", "autodiff"])
def test_a_nested_bias_is_no_weight(method):
    objective, params, x, y = problem([Block()], penalty=nnlab.L2(0.5))
    inner, plain = params["block1"]["blocks"][0], dataclasses.replace(objective, penalty=None)
    with_penalty, without = (
        o.value_and_grad(params, x, y, method=method) for o in (objective, plain)
    )
    value, grads = jax.tree.map(np.subtract, with_penalty, without)
    assert value == pytest.approx(0.5 * float((inner["w"] ** 2).sum()), rel=1e-5)
    assert_close(grads, {"block1": {"blocks": [{"w": inner["w"], "b": np.zeros(2)}]}}, 1e-5)
    pruned = nnlab.prune(objective.net, params, 1.0)["block1"]["blocks"][0]
    assert_close(pruned, {"w": np.zeros((4, 2)), "b": inner["b"]}, 0)
    assert nnlab.cross_check(objective, params, x, y)
