import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlab

X = np.array([0.3, 1.2, 2.0], np.float32)


def sine(name, factor):
    """With a backward rule that is off by factor(x)."""

    def forward(x):
        return jnp.sin(x)

    forward.__name__ = forward.__qualname__ = name
    rule = jax.custom_vjp(forward)
    rule.defvjp(lambda x: (rule(x), x), lambda x, delta: (factor(x) * jnp.cos(x) * delta,))
    return rule


@pytest.mark.parametrize(
    ("f", "where"),
    [(jax.nn.relu, "all 0"), (jnp.abs, "all 0"), (jnp.sort, "all tied"), (jnp.log, "all -1")],
)
def test_kinks_and_edges_are_listed_and_pass(f, where):
    report = nnlab.testing.assert_audit(f, X)
    assert where in dict(report.singular)
    assert [row.name for row in report.rows] == ["reverse", "forward", "second order", "vmap"]
    assert min(row.right for row in report.rows) > 5


def only(report):
    assert report.verdict == "fail"
    (finding,) = report.findings
    assert report.origins == [finding.origin]
    return finding


def test_a_fault_at_zero_comes_with_a_point_that_reproduces_it():
    def f(params):
        return jnp.sign(params["x"]) * jnp.log1p(abs(params["x"]))

    assert nnlab.check_grad(f, {"x": X, "name": "kept"})
    finding = only(report := nnlab.audit(f, {"x": X, "name": "kept"}))
    assert "pass" not in {row.verdict for row in report.rows}  # the other modes skip that point
    assert (finding.mode, finding.origin.name, finding.point["name"]) == ("reverse", "sign", "kept")
    assert (finding.point["x"].dtype, finding.point["x"].min()) == (np.float32, 0)
    assert nnlab.check_grad(f, finding.point).verdict == "fail"


def test_a_branch_far_away_is_found_by_its_comparison_inside_a_loop():
    far = sine("far", lambda x: jnp.where((x > 17.3) & (x < 18), 0, 1))
    report = nnlab.audit(lambda x: jax.lax.scan(lambda _, w: (_, w * far(x)), (), X)[1], 1.0)
    assert 17.3 <= only(report).point < 18
    assert list(report.unsupported) == ["forward"]
    assert "custom_vjp" in report.unsupported["forward"]
    assert "JAX does not support forward" in str(report)


def test_faults_that_cancel_are_both_named_and_can_be_allowed():
    double, half = sine("double", lambda x: 2), sine("half", lambda x: 0.5)
    assert nnlab.check_grad(lambda x: double(half(x)), 1.0)
    report = nnlab.audit(lambda x: double(half(x)), 1.0)
    assert [origin.name for origin in report.origins] == ["half", "double"]
    assert nnlab.audit(lambda x: double(half(x)), 1.0, allow=["half", "double"])


def test_a_wrong_rule_inside_an_inner_grad():
    field = sine("field", lambda x: 2)
    assert (
        only(nnlab.audit(lambda w: jax.grad(lambda x: field(w * x))(0.5), 1.0)).origin.name
        == "field"
    )


def test_a_fault_at_second_order_only():
    def square(x):
        return jnp.where(x == 0, 0, x * x)

    finding = only(nnlab.audit(square, 1.0))
    assert (finding.mode, finding.point) == ("second order", 0)


def test_a_fault_in_forward_mode_only():
    @jax.custom_jvp
    def triple(x):
        return 3 * x

    # The branch that is not selected is NaN going forward, and never evaluated going back.
    triple.defjvp(lambda x, t: (triple(*x), 3 * t[0] + 0 * jnp.log(-1 - 0 * x[0])))
    assert "forward" in {finding.mode for finding in nnlab.audit(triple, 1.0).findings}


def test_a_fault_under_vmap_only():
    @jax.custom_batching.custom_vmap
    def twice(x):
        return 2 * x

    twice.def_vmap(lambda size, batched, x: (3 * x, True))
    rule = jax.custom_vjp(lambda x: 2 * x)
    rule.defvjp(lambda x: (2 * x, None), lambda _, delta: (twice(delta),))
    assert only(nnlab.audit(rule, 1.0)).mode == "vmap"


def test_a_nan_in_float32_only():
    finding = nnlab.audit(lambda x: 1 / (1 + jnp.exp(-x)), np.float32(1)).findings[0]
    assert (finding.point, finding.origin.kind, finding.origin.name) == (-100, "not finite", "exp")


def test_a_short_budget_says_what_it_left_out(capsys):
    report = nnlab.audit(jnp.abs, X, seconds=1e-9, progress=True)
    assert report.rows[0].right == 1
    assert "points, for want of seconds" in str(report)
    assert "point" in capsys.readouterr().err


def test_python_control_flow_gets_the_special_points_and_may_refuse_some():
    def f(x):
        if x < 0:
            raise ValueError("x is negative")
        return x if x != 2 else 2 + 0 * x

    report = nnlab.audit(f, 0.7)
    assert (only(report).point, list(report.unsupported)) == (2, ["vmap"])
    assert "x is negative" in dict(report.singular)["all -1"]
    assert "Not tried: comparisons" in str(report)


def test_a_loop_that_never_ends_outside_its_domain():
    def root(a):
        return jax.lax.while_loop(
            lambda y: abs(y * y - a) > 1e-12, lambda y: (y + a / y) / 2, a + 9
        )

    report = nnlab.testing.assert_audit(root, 2.0)
    assert "domain" in dict(report.singular)["all -2"]


def test_a_function_that_jax_cannot_differentiate_is_refused():
    with pytest.raises(ValueError, match="JAX cannot differentiate f"):
        nnlab.audit(np.sin, X)


def test_a_domain_keeps_points_out_and_its_edge_in():
    def f(p):
        wrong_at_zero = jnp.where(p["x"] == 0, 0, p["x"])
        return wrong_at_zero + jnp.where(p["x"] == -1, -1, p["x"])

    def found(**options):
        return {float(each.point["x"]) for each in nnlab.audit(f, {"x": 0.7}, **options).findings}

    assert found() == {0, -1}
    assert found(domain=lambda p: {"x": p["x"] >= 0}) == {0}
    assert found(domain=lambda p: p["x"] > 0) == set()
    with pytest.raises(ValueError, match="inside the domain"):
        found(domain=lambda p: p["x"] > 1)


def signed_log_and_size(x):
    return jnp.sign(x) * jnp.log1p(abs(x)), jax.lax.stop_gradient(x)


def test_a_reproducer_prints_both_values_without_nnlab(capsys):
    (finding,) = nnlab.audit(signed_log_and_size, X, has_aux=True).findings
    source = finding.reproducer()
    assert "nnlab" not in source
    exec(source, {"__name__": "__main__"})
    numbers = re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?$", capsys.readouterr().out, re.MULTILINE)
    assert [round(float(number), 3) for number in numbers[-2:]] == [0, 1]


def test_the_second_derivative_of_corrcoef_at_two_equal_rows():
    """Its `clip` halves the derivative of a correlation that rounds to exactly 1."""
    matrix = np.float32(2 * np.eye(4) + np.sin(np.arange(16.0) ** 2).reshape(4, 4) / 2)
    findings = nnlab.audit(jnp.corrcoef, matrix, seconds=600).findings
    assert "second order" in {finding.mode for finding in findings}


@pytest.mark.parametrize(
    ("series", "modes"), [(lambda x: 1 - x**2 / 6, []), (jnp.ones_like, ["second order"])]
)
def test_a_series_near_a_singularity_that_lacks_a_term(series, modes, capsys):
    def sinc(x):
        is_small = x**2 < 1e-5
        safe = jnp.where(is_small, 1, x)
        return jnp.where(is_small, series(x), jnp.sin(safe) / safe)

    findings = nnlab.audit(sinc, np.float32(0.7)).findings
    assert [(each.mode, each.origin.name) for each in findings] == [(mode, "lt") for mode in modes]
    for finding in findings:
        exec(finding.reproducer(), {"__name__": "__main__"})
        assert "finite difference: -0.33" in capsys.readouterr().out


@pytest.mark.parametrize(
    "f",
    [lambda x: x**3 / (x**2 + 1e-7), lambda x: jnp.round(1e3 * x) / 1e3],
    ids=["smooth", "stairs"],
)
def test_a_function_that_only_looks_different_from_afar_passes(f):
    assert not nnlab.audit(lambda x: jnp.maximum(f(x), -9), 0.7).findings


def test_a_masks_fill_hides_no_fault():
    def masked(f):
        return lambda x: jnp.where(np.arange(3) < 2, f(x), -1e9)

    assert nnlab.audit(masked(lambda x: signed_log_and_size(x)[0]), X).verdict == "fail"
    rule = jax.custom_vjp(masked(jnp.sin))
    rule.defvjp(
        lambda x: (masked(jnp.sin)(x + 1), x), lambda x, dy: jax.vjp(masked(jnp.sin), x)[1](dy)
    )
    assert "forward pass differs" in nnlab.check_grad(rule, X).reason


def test_a_value_that_no_float32_can_hold_is_no_finding():
    assert not nnlab.audit(
        lambda p: (p[0] + 7) ** p[1], np.float32([0.6, 0.9]), domain=np.isfinite
    ).findings


def test_a_jump_of_rounding_size_between_two_branches_hides_no_nan():
    def f(x):  # x², with a float32 constant that does not quite cancel on one side
        return jnp.where(x < 2, x**2, x**2 + 3e-7) + jnp.where(x == 2, 0, 0 * jnp.log(abs(x - 2)))

    report = nnlab.audit(f, jnp.array([0.7]))
    assert [(each.mode, each.point.tolist()) for each in report.findings] == [("reverse", [2.0])]


def test_a_kink_only_inside_a_rules_special_case_hides_no_wrong_second_derivative():
    @jax.custom_jvp
    def f(x):
        return jnp.sin(x)

    f.defjvps(lambda dx, _, x: dx * jnp.where(abs(x) > 1e-7, jnp.cos(x), 1 + abs(x)))
    finding = only(nnlab.audit(f, jnp.array([0.7])))
    assert (finding.mode, finding.point.tolist()) == ("second order", [0.0])


@pytest.mark.parametrize("scale", [1.0, 1e-10])
def test_a_point_where_the_value_overflows_is_outside_the_domain(scale):
    @jax.custom_jvp
    def growth(x):  # past the clamp, float32 gives infinity anyway
        return scale * jnp.exp(jnp.minimum(x, 95.0))

    growth.defjvps(lambda t, y, x: t * y)
    assert np.isinf(growth(99.0))
    assert nnlab.audit(growth, jnp.array([0.99])).findings == []
