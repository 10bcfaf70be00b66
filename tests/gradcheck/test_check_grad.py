import json

import gradient_cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlab

RNG = np.random.default_rng(0)
VECTOR, MATRIX = RNG.standard_normal(40), RNG.standard_normal((6, 6))


def ruled(forward, backward):
    """`forward`, with backward(x, incoming δ) as its rule."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda x: (forward(x), x), lambda x, delta: (backward(x, delta),))
    return function


def sine(factor):
    return ruled(jnp.sin, lambda x, delta: factor * jnp.cos(x) * delta)


@pytest.mark.parametrize(
    "case", gradient_cases.FAULTS + gradient_cases.CORRECT, ids=lambda case: case.name
)
def test_scoreboard_cases_as_jax_and_as_a_black_box(case, monkeypatch):
    # Only the verdicts count here, and the search for an origin would check the whole rule again.
    monkeypatch.setattr("nnlab.gradcheck.check_grad.find_origins", lambda *_: ([], []))
    params, data = gradient_cases.draw(case, "small", 1, np.float32)
    assert (gradient_cases.true_error(case, params, data) > 1e-8) == bool(case.fault)
    expected = "fail" if case.fault else "inconclusive" if case.first_scores == 0 else "pass"
    assert nnlab.check_grad(gradient_cases.as_jax(case, data), params).verdict == expected
    black_box = nnlab.check_grad(
        lambda p: gradient_cases.forward(np, case, p, data)[0],
        params,
        lambda p: gradient_cases.backward(np, case, p, data),
    )
    assert black_box.verdict == expected
    assert {row.reference for row in black_box.rows} == {"differences"}


@pytest.mark.defaults
def test_a_wrong_rule_on_a_large_array():
    report = nnlab.check_grad(sine(-5), jnp.linspace(-3, 3, 10_000))
    assert (report.verdict, bool(report), report.failures) == ("fail", False, [""])
    assert "constant factor of -5" in report.reason


def test_a_nan_never_passes():
    assert nnlab.check_grad(lambda x: (x * jnp.nan).sum(), jnp.ones(2)).verdict == "fail"
    report = nnlab.check_grad(lambda x: x.sum() + jnp.nan, jnp.ones(2))
    assert report.verdict == "inconclusive"
    assert "NaN" in report.reason


def test_float16_is_checked_in_float64():
    report = nnlab.check_grad(jnp.sin, jnp.float16(1))
    assert (report.verdict, report.precision) == ("pass", "float64")


@pytest.mark.parametrize("numpy", [False, True])
def test_a_new_mask_on_each_call_is_not_a_mismatch(numpy):
    rng = np.random.default_rng(0)

    def f(x):
        return (x * (rng.random(40) < 0.5)).sum()

    report = nnlab.check_grad(f, VECTOR, np.ones_like) if numpy else nnlab.check_grad(f, VECTOR)
    assert report.verdict == "inconclusive"
    assert "not deterministic" in report.reason


@pytest.mark.parametrize(
    ("f", "x", "word"),
    [
        (lambda x: jnp.linalg.norm(x) ** 2, 0.0, "NaN"),
        (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), -1.0, "NaN"),
        (lambda x: jnp.log(1 + jnp.exp(x)).sum(), 100.0, "in float32: element [0] is NaN"),
    ],
)
def test_a_nan_gradient_fails_and_names_its_leaf(f, x, word):
    report = nnlab.check_grad(lambda p: f(p["x"]) + p["y"], {"x": jnp.full(2, x), "y": 1.0})
    assert report.failures == ["['x']"]
    assert word in report.reason


@pytest.mark.parametrize("misuse", [lambda delta: 1.0, abs])
def test_a_rule_that_is_right_only_for_a_delta_of_one(misuse):
    rule = ruled(lambda x: jnp.sin(x).sum(), lambda x, delta: jnp.cos(x) * misuse(delta))
    report = nnlab.check_grad(rule, VECTOR)
    assert report.verdict == "fail"
    assert "incoming δ" in report.reason


def one_off(g):
    return g + 0.5 * np.eye(1, 36, 20).reshape(6, 6)


@pytest.mark.parametrize("xp", [jnp, np])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda g: 16 * g, "factor of 16 (a sum for a mean, if 16 is the batch size)"),
        (lambda g: g / 16, "a mean for a sum"),
        (lambda g: 2 * g, "factor of 2 "),
        (lambda g: -g, "flipped sign"),
        (lambda g: 1.00001 * g, "factor of 1.00001"),
        (lambda g: g.T, "transposed"),
        (lambda g: 0 * g, "all zeros"),
        (lambda g: g - 2e-4 * MATRIX, "penalty of 0.0001 Σw² were missing"),
        (one_off, "single element"),
        (lambda g: g[::-1], None),
    ],
)
def test_a_failure_is_located_measured_and_explained(spoil, cause, xp):
    params = {"count": 3, "right": VECTOR, "wrong": MATRIX}
    report = nnlab.check_grad(
        lambda p: xp.sin(p["wrong"]).sum() + p["count"] * xp.sum(p["right"] ** 2),
        params,
        lambda p: {"count": None, "right": 6 * p["right"], "wrong": spoil(xp.cos(p["wrong"]))},
    )
    assert report.failures == ["['wrong']"]
    found, true = report.rows[1].mismatch, np.cos(MATRIX)
    wrong = spoil(true)
    assert (found.cause is None) if cause is None else (cause in found.cause)
    assert (found.value, found.expected) == pytest.approx((wrong[found.index], true[found.index]))
    sizes = np.linalg.norm(wrong), np.linalg.norm(true)
    slack = 0.6 if found.estimated else 1e-3
    assert found.error == pytest.approx(np.linalg.norm(wrong - true) / max(sizes), rel=slack)
    assert found.cosine == pytest.approx((wrong * true).sum() / (np.prod(sizes) or 1), abs=slack)
    if not found.estimated:
        assert abs(wrong - true)[found.index] == pytest.approx(abs(wrong - true).max())


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e30, 0), (1, 1e8), (1, 1e15)])
def test_scaling_or_shifting_keeps_the_verdict(scale, shift):
    for factor, verdict in ((1, "pass"), (1 + 1e-6, "fail")):
        report = nnlab.check_grad(lambda x, f=sine(factor): scale * f(x).sum() + shift, VECTOR)  # noqa: B008
        assert (report.verdict, report.rows[0].reference) == (verdict, "bare autodiff")


@pytest.mark.parametrize("xp", [jnp, np])
@pytest.mark.parametrize("seed", range(4))
def test_a_pass_would_have_caught_what_it_claims(seed, xp):
    rng = np.random.default_rng(seed)
    x, shift, fault = rng.standard_normal(50), 10.0 ** (2 * seed), rng.standard_normal(50)
    fault *= np.linalg.norm(np.cos(x)) / np.linalg.norm(fault)
    report = nnlab.check_grad(lambda x: xp.sin(x).sum() + shift, x, xp.cos)
    assert report.verdict == "pass"
    size = report.sensitivity
    assert size < 1e-4
    spoilt = nnlab.check_grad(
        lambda x: xp.sin(x).sum() + shift, x, lambda x: xp.cos(x) + size * fault
    )
    assert spoilt.verdict == "fail"


@pytest.mark.parametrize(
    ("f", "grad", "x", "word"),
    [
        (lambda x: jnp.abs(x).sum(), None, np.array([0.0, 1.0]), "kink"),
        (lambda x: jax.nn.relu(x).sum(), None, np.zeros(5), "kink"),
        (jnp.max, None, np.ones(4), "kink"),
        (jnp.median, None, np.ones(5), "kink"),
        (lambda x: np.sum(x**2) + 1e30, lambda x: 2 * x, VECTOR, "rounding"),
        (lambda x: np.sum(x**2) + 1e30, np.zeros_like, VECTOR, "rounding"),
        (lambda x: np.sum(x**1.5), lambda x: 1.5 * x**0.5, np.zeros(2), "not finite"),
    ],
)
def test_what_cannot_be_judged_is_inconclusive(f, grad, x, word):
    report = nnlab.check_grad(f, x, grad)
    assert (report.verdict, bool(report)) == ("inconclusive", False)
    assert word in report.reason


@pytest.mark.defaults
def test_a_kink_does_not_shelter_a_wrong_rule():
    report = nnlab.check_grad(
        lambda x: np.abs(x).sum(), np.array([0.0, 1.0]), lambda x: 2 * np.sign(x)
    )
    assert report.verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_cast_to_a_narrow_type_is_widened(dtype):
    def pinned(factor):
        return lambda x: sine(factor)(x.astype(dtype)).astype(x.dtype).sum()

    report = nnlab.check_grad(pinned(1), VECTOR)
    assert (report.verdict, report.precision) == ("pass", "float64")
    assert f"In {dtype}, as given" in str(report)
    assert jnp.finfo(dtype).eps < report.sensitivity < 10 * jnp.finfo(dtype).eps
    assert nnlab.check_grad(pinned(1 + 1.1 * report.sensitivity), VECTOR).verdict == "fail"


def test_a_function_that_only_runs_in_float32():
    def f(x, factor=1):
        return jax.lax.scan(lambda c, v: (c + sine(factor)(v), None), jnp.float32(0), x)[0]

    x = jnp.asarray(VECTOR, jnp.float32)
    report = nnlab.check_grad(f, x)
    assert (report.verdict, report.precision) == ("pass", "float64")
    assert nnlab.check_grad(lambda x: f(x, 1.00001), x).verdict == "fail"


def test_an_array_valued_function_takes_a_jacobian_or_the_sums_gradient():
    x = VECTOR[:6]
    assert nnlab.check_grad(lambda x: MATRIX @ x, x, lambda x: MATRIX)
    assert nnlab.check_grad(lambda x: MATRIX @ x, x, lambda x: MATRIX.sum(0))
    assert nnlab.check_grad(lambda x: MATRIX @ x, x, lambda x: MATRIX.T).verdict == "fail"


def test_passed_over_and_unused_leaves():
    params = {"key": jax.random.key(0), "n": 2, "rows": np.arange(3), "unused": 1.0, "x": VECTOR}

    def f(p):
        noise = jax.random.normal(p["key"], (3,))
        return {"value": p["x"][p["rows"]] ** p["n"] * noise, "label": p["x"].argmax()}

    report = nnlab.check_grad(f, params)
    assert report
    assert [row.name for row in report.rows] == ["['unused']", "['x']"]


def test_a_black_box_may_write_to_its_input_and_keep_state():
    kept, x = {}, VECTOR.copy()

    def f(x):
        kept["output"] = np.tanh(x, out=x)
        return float(x.sum())

    assert nnlab.check_grad(f, x, lambda _: 1 - kept["output"] ** 2)
    np.testing.assert_array_equal(x, VECTOR)


def test_a_change_since_the_last_check_is_seen_and_new_data_compiles_nothing(compilations):
    settings = {"data": VECTOR, "factor": 1.0}
    rule = ruled(jnp.sin, lambda x, delta: settings["factor"] * jnp.cos(x) * delta)

    def f(x):
        return (rule(x) * settings["data"]).sum()

    assert nnlab.check_grad(f, VECTOR)
    settings["data"] = VECTOR**2
    with compilations() as seen:
        assert nnlab.check_grad(f, VECTOR + 1)
    assert seen == []
    settings["factor"] = 2.0
    assert not nnlab.check_grad(f, VECTOR)


@pytest.mark.parametrize("jitted", [False, True])
def test_float64_data_that_a_float32_jit_has_closed_over(jitted):
    data = MATRIX.copy()

    def f(w):
        return jnp.tanh(jnp.dot(data, w)).sum()

    compiled, w = jax.jit(f), jnp.ones(6)
    before = compiled(w)
    assert nnlab.check_grad(compiled if jitted else f, w)
    assert nnlab.check_grad(lambda w: f(w) if w[0] > 0 else 0.0, w)
    assert compiled(w) == before == pytest.approx(float(f(w)))


def test_evaluations_do_not_grow_with_the_parameters():
    def evaluations(size, index):
        calls, x = [], np.linspace(1, 2, size)
        report = nnlab.check_grad(
            lambda x: calls.append(0) or np.sin(x).sum(),
            x,
            lambda x: np.cos(x) + size * np.eye(1, size, index)[0],  # too large for a solver
        )
        assert report.rows[0].mismatch.index == (index,)
        return len(calls)

    assert evaluations(100_000, 77_777) < 2 * evaluations(100, 77) < 400


def test_reports_convert_and_stay_text():
    report = nnlab.check_grad(lambda p: sine(2)(p["<i>"]).sum(), {"<i>": VECTOR})
    (record,) = json.loads(json.dumps(report.records(), allow_nan=False))
    assert (record["name"], record["verdict"]) == ("['<i>']", "fail")
    assert record["mismatch_cosine"] == pytest.approx(1)
    assert "<i>" not in report._repr_html_()
    with pytest.raises(AssertionError, match=r"(?s)would catch.*factor of 2"):
        nnlab.testing.assert_grad(sine(2), VECTOR)


@pytest.mark.parametrize(
    ("f", "params", "grad", "message"),
    [
        (jnp.sin, 1, None, "no floating-point leaf"),
        (jnp.argmax, VECTOR, None, "no floating-point array"),
        (np.sin, VECTOR, None, "grad="),
        (lambda p: p["a"], {"a": 1.0}, lambda p: 1.0, "structure of params"),
        (jnp.sin, VECTOR, np.cos(VECTOR), "grad must be a function"),
    ],
)
def test_misuse_is_named(f, params, grad, message):
    with pytest.raises(ValueError, match=message):
        nnlab.check_grad(f, params, grad)
