"""Sharded functions, on three simulated devices."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from support import normal, source_of, with_rule

import nnlab

X, W = normal(0, 6, 4), normal(1, 4, 2)
RING = [(0, 1), (1, 2), (2, 0)]


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((3,), ("data",), (kind,), devices=jax.devices("cpu"))


def over_rows(body, check_vma=True):
    """A function of the weights, from body(w, x) of each device's rows."""
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    mapped = jax.shard_map(body, mesh=mesh(), check_vma=check_vma, **specs)
    return lambda w: mapped(w, X)  # the map


def local_loss(w, x):
    return jnp.tanh(x @ w).sum()


@pytest.mark.parametrize(
    ("collective", "words"),
    [
        (lambda g: jax.lax.psum(g, "data"), None),
        (lambda g: jax.lax.psum(jax.lax.psum(g, "data"), "data"), "applied twice"),
        (lambda g: jax.lax.pmean(g, "data"), "is missing"),
        (lambda g: g, "A psum or a pmean over 'data' is missing"),
    ],
)
def test_a_doubled_or_missing_collective_is_named(collective, words):
    grad = over_rows(lambda w, x: collective(jax.grad(local_loss)(w, x)), check_vma=False)
    report = nnlab.check_grad(lambda w: local_loss(w, X), W, grad)
    assert report.verdict == ("fail" if words else "pass")
    if words:
        said = f"{report.reason} {report.origins[0].reason}"
        assert words in said
        assert "mesh axis 'data'" in said


def test_an_output_that_is_declared_replicated_and_is_not():
    origin = nnlab.check_grad(over_rows(local_loss, check_vma=False), W).origins[0]
    assert (origin.name, "# the map" in source_of(origin)) == ("shard_map", True)
    assert "declared replicated" in origin.reason


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_rule_that_sends_its_cotangent_the_wrong_way(check_vma):
    def check(back):
        shift = with_rule(
            lambda h: jax.lax.ppermute(h, "data", RING),
            lambda _, dy: jax.lax.ppermute(dy, "data", back),
            "shift",
        )
        body = lambda w, x: jax.lax.psum((shift(x @ w) * x[:, :2]).sum(), "data")  # noqa: E731
        return nnlab.check_grad(over_rows(body, check_vma), W)

    assert check([(b, a) for a, b in RING])
    assert check(RING).origins[0].name == "shift"


def test_a_nan_is_followed_into_a_shard_map():
    def body(w, x):
        roots = jnp.sqrt(jax.lax.all_gather(x @ w, "data"))  # guilty
        return jax.lax.pmean(jnp.where(roots > 0, roots, 0).sum(), "data")

    origin = nnlab.check_grad(over_rows(body), W).origins[0]
    assert (origin.name, "# guilty" in source_of(origin)) == ("sqrt", True)


def test_the_search_for_an_origin_makes_the_compiler_print_nothing(capfd):
    bad = with_rule(jnp.tanh, lambda x, dy: dy * (1 - jnp.tanh(x)), "bad")
    split = jax.shard_map(jnp.sin, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert nnlab.check_grad(lambda x: bad(split(x)).sum(), X).origins[0].name == "bad"
    assert "rematerialization" not in capfd.readouterr().err


def test_a_loop_inside_a_shard_map():
    def body(w, x):
        h = jax.lax.while_loop(lambda h: abs(h).sum() < 50, lambda h: 2 * h, x @ w)
        return jax.lax.psum(h.sum(), "data")

    assert nnlab.check_grad(over_rows(body), W)


def test_explicit_axes():
    bad = with_rule(jnp.tanh, lambda x, dy: dy * (1 - jnp.tanh(x)), "bad")

    def summed(x):
        total = lambda block: jax.lax.psum(jnp.tanh(block).sum(), "data")  # noqa: E731
        return jax.shard_map(total, in_specs=jax.P("data", None), out_specs=jax.P())(x)

    with jax.set_mesh(mesh(AxisType.Explicit)):
        x, w = jax.device_put(X, jax.P("data", None)), jax.device_put(W, jax.P())
        assert nnlab.check_grad(summed, x)
        assert nnlab.check_grad(jnp.sin, x)
        assert nnlab.compare(summed, lambda x: jnp.tanh(x).sum(), x)
        assert nnlab.check_grad(lambda w: bad(x @ w).sum(), w).origins[0].name == "bad"
        assert nnlab.check_grad(lambda x: jnp.sqrt(x @ w).sum(), x).origins[0].name == "sqrt"
        assert nnlab.audit(lambda w: bad(x @ w).sum(), w).origins[0].name == "bad"
