"""What the libraries' source and documentation say about the findings. These are model-labelled.

A key is "module:function", or "module:function:origin" for only one of the function's findings.
"""

_TFP_MATH = "tensorflow_probability.substrates.jax.math"
_BCE = "binary_cross_entropy_with_logits"

OUTSIDE_THE_DOMAIN = {
    "numpyro_classes:asymmetric_laplace_cdf": "the asymmetry is 0",
    "numpyro_classes:zero_inflated_poisson_log_prob": "the rate is 0, and must be positive",
    "tfp_classes:generalized_normal_cdf:div": "the scale is 0",
    "tfp_classes:student_t_cdf": "the scale is 0",
    "tfp_classes:truncated_normal_cdf": "the scale is 0",
    "tfp_classes:two_piece_normal_cdf": "the scale or the skewness is 0",
    f"{_TFP_MATH}:dawsn": "an input is infinite",
    f"{_TFP_MATH}:lbeta": "an input is negative",
    f"{_TFP_MATH}:log_gamma_difference": "an input is negative",
    "brax.math:inv_approximate": "the matrix is singular, or the estimate is far from its inverse",
    "mujoco.mjx._src.math:quat_sub:atan2": "the quaternions are 0",
    "mujoco.mjx._src.math:closest_segment_to_segment_points": "the segments have length 0",
    "jax_md.energy:morse": "a distance is negative",
    "ott_classes:arccos:sqrt": "the vectors are 0",
    "ott_classes:cosine": "the vectors are 0",
}

DELIBERATE = {
    "jax_md.space:transform": "its rule keeps gradients in real space, as it documents",
    "ott.math.utils:softmin": "its rule returns None for gamma",
}

# Wrong derivatives of the JAX function that the library calls. They are not counted as faults.
IN_JAX = {
    "optax_ctc:ctc_loss": "scan, which loses logaddexp's rule at second order",
    "numpyro_classes:pareto_cdf": "expm1, whose rule rounds to 0 far below 0",
    "numpyro_classes:beta_entropy": "betaln",
    "numpyro_classes:beta_binomial_log_prob": "betaln",
    "numpyro_classes:gamma_poisson_log_prob": "betaln",
    "distrax_classes:von_mises_log_prob:abs": "i0",
}

# Findings that start in the same helper function of a library are one fault.
SHARED = {
    "numpyro_classes:bernoulli_logits_log_prob": _BCE,
    f"numpyro.distributions.util:{_BCE}": _BCE,
    "tfp_classes:continuous_bernoulli_cdf:log1p": "log1mexp",
    "tfp_classes:shifted_gompertz_cdf_forward": "log1mexp",
    "tfp_classes:exponentially_modified_gaussian_log_prob": "log_ndtr",
    "tfp_classes:exponentially_modified_gaussian_cdf": "log_ndtr",
    "tfp_classes:probit_bernoulli_log_prob": "log_ndtr",
    "e3nn_jax:compose_log_coordinates:gt": "log_coordinates_to_axis_angle",
    "e3nn_jax:log_coordinates_to_quaternion": "log_coordinates_to_axis_angle",
    "e3nn_arrays:norm_activation": "norm_activation",
    "e3nn_arrays:soft_normalization": "norm_activation",
    "mujoco.mjx._src.math:quat_sub": "normalize_with_norm",
    "mujoco.mjx._src.math:quat_integrate": "normalize_with_norm",
    "ott_classes:p_norm_p": "norm",
    "ott_classes:sq_p_norm": "norm",
    "dm_pix:adjust_hue": "rgb_planes_to_hsv_planes",
    "dm_pix:adjust_saturation": "rgb_planes_to_hsv_planes",
}

# Faults that are known in these functions, at points where the audit does not find them.
MISSED = [
    (
        "optax_ctc",
        "ctc_loss",
        "reverse",
        "ctc_loss(jnp.array([[0.3, -1.2, 0.8], [0.6, 0.1, -0.4], [-0.9, -jnp.inf, 0.2]]))",
    ),
]


def look_up(table, module, name, origin):
    """Return the table's entry for a finding, or None."""
    return table.get(f"{module}:{name}:{origin}") or table.get(f"{module}:{name}")
