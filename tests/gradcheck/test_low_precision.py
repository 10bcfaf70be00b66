"""The checker judges the program that runs, and keeps a wrong rule apart from rounding."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Gain, normal, problem, source_of, with_rule

import nnlab
from nnlab import Doubt

BF16 = jnp.bfloat16


@pytest.mark.parametrize("dtype", [BF16, jnp.float16, jnp.float32])
def test_a_path_that_only_one_dtype_takes_is_the_one_judged(dtype):
    seen = set()
    fast = with_rule(jnp.tanh, lambda x, dy: 0.95 * dy * (1 - jnp.tanh(x) ** 2), "fast")

    def f(x):
        seen.add(x.dtype)
        return fast(x) if x.dtype == dtype else jnp.tanh(x)

    x = normal(0, 8, 16, dtype=dtype)
    report = nnlab.check_grad(f, x)
    assert (report.verdict, report.origins[0].name) == ("fail", "fast")
    assert report.rows[0].mismatch.factor == pytest.approx(0.95, abs=0.004)
    assert nnlab.audit(f, x[0, :2]).origins[0].name == "fast"
    assert seen == {np.dtype(dtype)}


def test_a_layers_path_for_one_dtype_is_the_one_judged():
    class Dispatches(Gain):
        def backward(self, params, cache, delta):
            grads, dx = super().backward(params, cache, delta)
            return grads, 1.001 * dx if delta.dtype == jnp.float32 else dx

    assert nnlab.cross_check(*problem([Dispatches()])).failures == ["dispatches1 δ"]
    assert nnlab.check_layer(Dispatches(), 4).failures == ["dispatches1 δ"]


@pytest.mark.parametrize("seed", range(2))
def test_a_bfloat16_flax_model_passes(seed):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(32, 16, dtype=BF16)
            h = embed(tokens)
            h += nn.gelu(nn.Dense(16, dtype=BF16)(nn.LayerNorm(dtype=BF16)(h)), approximate=False)
            return jax.nn.log_softmax(embed.attend(h).astype(jnp.float32))[:, 0].mean()

    tokens, rng = np.arange(12) % 7, np.random.default_rng(seed)
    shapes = jax.eval_shape(Block().init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda s: np.float32(0.3 * rng.standard_normal(s.shape)), shapes)
    with jax.numpy_rank_promotion("allow"):
        report = nnlab.testing.assert_grad(lambda p: Block().apply(p, tokens), params)
    assert 1e-4 < max(row.error_as_given for row in report.rows) < 0.05
    assert 2**-7 < report.sensitivity < 0.05


def test_a_sum_that_sticks_in_bfloat16_never_passes():
    """A leaf with a far larger gradient beside it is no excuse."""
    rows = np.zeros(600, np.int32)

    def f(p):
        return p["table"][rows].astype(jnp.float32).sum() + 1e5 * p["other"].sum()

    params = {"other": normal(0, 3, dtype=BF16), "table": normal(1, 2, 3, dtype=BF16)}
    report = nnlab.check_grad(f, params)
    assert [row.doubt for row in report.rows] == [None, Doubt.DTYPE]
    assert "256 in bfloat16 for 600" in report.reason
    assert nnlab.audit(f, params).verdict == "inconclusive"


def test_a_black_box_that_is_a_few_per_cent_off_in_float32_alone_is_no_pass():
    def grad(x):
        return np.cos(x) * (1.03 if x.dtype == np.float32 else 1)

    assert nnlab.check_grad(np.sin, np.float32([1, 2]), grad).rows[0].doubt is Doubt.DTYPE


def test_constants_that_were_meant_to_cancel_hide_no_fault_behind_a_jump():
    def f(x):
        return jnp.sign(x) * (jnp.sqrt(1 + 0.004 * (1.001 + abs(x))) / 0.002 - 501)

    assert "is 0 but should be 0.998" in nnlab.check_grad(f, np.float32(0)).reason


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.dot(x, x.T, precision="BF16_BF16_F32"),
        lambda x: jnp.sin(jax.lax.reduce_precision(x, 8, 7)),
        lambda x: jnp.sin(x.astype(jnp.float16)),
    ],
    ids=["algorithm", "reduce_precision", "cast"],
)
def test_every_kind_of_rounding_is_taken_out(f):
    x = normal(0, 4, 6)
    assert nnlab.testing.assert_grad(f, x).precision == "float64"
    wrong = with_rule(f, lambda x, dy: 1.05 * jax.vjp(f, x)[1](dy)[0])
    assert nnlab.check_grad(wrong, x).verdict == "fail"


def test_rounding_in_the_rule_alone_is_a_fault():
    def backward(x, dy):
        return (jnp.cos(x) * dy).astype(BF16).astype(x.dtype)

    report = nnlab.check_grad(with_rule(jnp.sin, backward), normal(0, 50))
    assert (report.verdict, report.origins[0].kind) == ("fail", "rule")
    assert "The gradient rounds to bfloat16" in str(report)


@pytest.mark.parametrize("dtype", [BF16, jnp.float32])
@pytest.mark.parametrize("seed", range(3))
def test_rounded_constants_are_no_fault_even_where_terms_cancel(dtype, seed):
    """The rule spells 1/N and 1/3 otherwise, and the bias's gradient is zero by cancellation."""
    rows = 7 + 2 * seed

    def centre(x):
        return (x - x.sum(0, keepdims=True) / rows) * (1 / 3)

    def check(factor):
        rule = with_rule(centre, lambda x, dy: factor * (dy - dy.sum(0)[None] * (1 / rows)) / 3)
        params = {"b": normal(seed, 1, 5, dtype=dtype), "x": normal(9, rows, 5, dtype=dtype)}
        return nnlab.check_grad(lambda p: jnp.tanh(rule(p["x"] + p["b"])), params)

    report = check(1)
    assert (report.verdict, report.rows[0].zero_within < 0.2) == ("pass", True)
    assert check(1 + 1.5 * report.sensitivity).failures == ["['x']"]


@pytest.mark.parametrize("seed", range(6))
def test_a_callback_in_bfloat16_gets_no_false_verdict(seed):
    def opaque(x):
        def on_host(x):
            return np.sin(np.asarray(x, np.float32)).astype(x.dtype)

        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def check(factor):
        rule = with_rule(opaque, lambda x, dy: factor * jnp.cos(x) * dy)
        params = [normal(seed, 40, dtype=BF16), normal(7, 40, dtype=BF16) * 0.1 ** (seed % 3 + 1)]
        return nnlab.check_grad(lambda p: rule(p[0] + p[1]), params)

    right, wrong = check(1), check(1.5)
    assert right.verdict != "fail"
    assert wrong.verdict != "pass"
    assert "nnlab.compare" in str(right)


def test_a_float32_foreign_call_has_an_origin():
    def on_host(x):
        assert x.dtype == np.float32
        return np.exp(x)

    def exp(x):
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(x.shape, jnp.float32), x)

    def f(x):
        return with_rule(exp, lambda x, dy: 1.05 * jnp.exp(x) * dy)(2 * x)  # guilty

    assert "# guilty" in source_of(nnlab.check_grad(f, normal(0, 5)).origins[0])


def test_the_same_noise_is_drawn_in_float64():
    def f(x):
        return x * jax.random.normal(jax.random.key(0), x.shape, x.dtype)

    assert nnlab.testing.assert_grad(f, normal(0, 9)).rows[0].error_as_given < 1e-6


@pytest.mark.parametrize(("slope", "verdict"), [(jnp.sign, "pass"), (jnp.zeros_like, "fail")])
def test_a_function_that_goes_through_integer_bits(slope, verdict):
    def absolute(x):
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0x7FFFFFFF)
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    rule = with_rule(absolute, lambda x, dy: slope(x) * dy)
    assert nnlab.check_grad(rule, jnp.array([-1.5, 0.7, 2.0])).verdict == verdict


def test_a_gradient_that_is_zero_in_float64_alone_is_no_pass():
    signs = np.repeat(np.float32([-1, 1]), [600, 600])

    def f(table):
        return (table[np.zeros(1200, np.int32), 0].astype(jnp.float32) * signs).sum()

    table = normal(0, 1, 1, dtype=BF16)
    assert jax.grad(f)(table)[0, 0] != 0
    assert nnlab.check_grad(f, table).rows[0].doubt is Doubt.DTYPE


def test_a_python_float_is_checked_in_the_float32_that_jax_runs(capsys):
    def f(x):
        return 1 / (1 + jnp.exp(-x)) + x

    assert np.isnan(jax.grad(f)(-95.0))
    assert nnlab.check_grad(f, -95.0).verdict == "fail"
    exec(nnlab.audit(f, 0.95).findings[0].reproducer(), {})
    assert "nan" in capsys.readouterr().out


@pytest.mark.parametrize("has_own_grad", [False, True])
def test_numpys_float64_fails_where_jax_runs_it_in_float32_and_gets_a_nan(has_own_grad):
    def f(x):
        return jnp.sum(1 / (1 + jnp.exp(-x)) + x)

    x, grad = np.array([-95.0, 1.0]), jax.grad(f) if has_own_grad else None
    assert np.isnan(jax.grad(f)(x)[0])
    report = nnlab.check_grad(f, x, grad)
    assert (report.verdict, report.origins[0].name) == ("fail", "exp")
    assert "x64 is off" in str(report)
    assert nnlab.check_grad(f, x / 10, grad).sensitivity < 2e-7  # it is still judged in float64
    with jax.enable_x64(True):
        nnlab.testing.assert_grad(f, x, grad)


@pytest.mark.filterwarnings("error")
def test_code_that_needs_float64_is_not_judged_in_float32():
    def f(x):
        return 1 / (1 + jnp.exp(-x)) + x

    nnlab.testing.assert_grad(jnp.sqrt, np.float64(1e-60))
    nnlab.testing.assert_grad(lambda x: jnp.sin(x) / 10**10, np.float64(1))
    nnlab.testing.assert_grad(lambda x: jnp.sin(x).astype(jnp.float64), np.float64(1))
    nnlab.testing.assert_grad(f, np.float64(-95), jax.enable_x64(True)(jax.grad(f)))
