"""In mpmath, the closed form of each function that has a finding inside its domain.

A formula takes the arguments of the saved call, with arrays as NumPy arrays of mpmath numbers.
`confirm.py` checks each one against the library's values before it relies on it.
"""

import itertools

import mpmath as mp
import numpy as np
from mpmath import exp, expm1, log, log1p, ncdf, npdf, pi, sign, sqrt


def each(formula):
    """Apply a formula of scalars to arrays, element by element."""
    return np.vectorize(formula, otypes=[object])


def placed(formula):
    """Give a standard distribution function a location and a scale."""
    return lambda x, loc, scale, *rest: formula((x - loc) / scale, *rest)


def norm(v):
    return sqrt(v @ v)


def log_sigmoid(x):
    return -log1p(exp(-x))


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def laplace_cdf(z):
    return exp(z) / 2 if z < 0 else 1 - exp(-z) / 2


def gompertz_cdf(x, concentration, rate):
    return -expm1(-min(concentration * expm1(rate * x), 10_000))  # exp(-10,000) is 0 here


def log1p_over(k, z):
    """log(1 + k z) / k, with its limit at k = 0."""
    return log1p(k * z) / k if k else z


def expm1_over(k, z):
    """(exp(k z) - 1) / k, with its limit at k = 0."""
    return expm1(k * z) / k if k else z


def beta_entropy(a, b):
    terms = (a + b - 2) * mp.psi(0, a + b) - (a - 1) * mp.psi(0, a) - (b - 1) * mp.psi(0, b)
    return log_beta(a, b) + terms


def modified_gaussian_tail(x, loc, scale, rate):
    return exp(rate * (loc - x) + (rate * scale) ** 2 / 2) * ncdf((x - loc) / scale - rate * scale)


def truncated_normal_mean(loc, scale):
    low, high = (-1 - loc) / scale, (2 - loc) / scale
    return loc + scale * (npdf(low) - npdf(high)) / (ncdf(high) - ncdf(low))


def lambert_tail_inverse(x, shift, scale, tailweight):
    z = (x - shift) / scale
    return shift + scale * z * exp(-mp.lambertw(tailweight * z**2).real / 2)


def ctc_loss(logits):
    """The sum over the alignments of one label, 1, to three steps. The blank is 0."""
    probs = each(exp)(logits)
    probs = probs / probs.sum(1, keepdims=True)
    paths = itertools.product((0, 1), repeat=3)
    valid = [p for p in paths if [k for k, _ in itertools.groupby(p) if k] == [1]]
    return -log(sum(mp.fprod(probs[range(3), path]) for path in valid))


def quaternion_product(p, q):
    vector = p[0] * q[1:] + q[0] * p[1:] + np.cross(p[1:], q[1:])
    return np.array([p[0] * q[0] - p[1:] @ q[1:], *vector])


def quaternion_exp(v):
    return np.array([mp.cos(norm(v) / 2), *(v * mp.sinc(norm(v) / 2) / 2)])


def quaternion_log(q):
    half_angle = mp.atan2(norm(q[1:]), q[0])
    return 2 * q[1:] / norm(q) / mp.sinc(half_angle)


def se3_translation(tangent):
    """From the matrix exponential of the twist."""
    x, y, z, a, b, c = tangent
    twist = mp.matrix([[0, -c, b, x], [c, 0, -a, y], [-b, a, 0, z], [0, 0, 0, 0]])
    return list(mp.expm(twist)[:3, 3])


def rgb_to_hsv(rgb):
    chroma, top = max(rgb) - min(rgb), int(np.argmax(rgb))
    hue = (2 * top + (rgb[(top + 1) % 3] - rgb[(top + 2) % 3]) / chroma) / 6 if chroma else 0
    return hue % 1, chroma / max(rgb) if chroma else 0, max(rgb)


def hsv_to_rgb(hue, saturation, value):
    sectors = [(n + 6 * hue) % 6 for n in (5, 3, 1)]
    return [value * (1 - saturation * max(0, min(k, 4 - k, 1))) for k in sectors]


def hsl_to_rgb(hsl):
    hue, saturation, light = hsl
    sectors, size = [(n + 12 * hue) % 12 for n in (0, 8, 4)], saturation * min(light, 1 - light)
    return [light - size * max(-1, min(k - 3, 9 - k, 1)) for k in sectors]


def adjust_hsv(rgb, shift=0, factor=1):
    hue, saturation, value = rgb_to_hsv(rgb)
    return hsv_to_rgb(hue + shift, saturation * factor, value)


def arccos_cost(u, v):
    angle = mp.acos(min(u @ v / (norm(u) * norm(v)), 1))
    return -log(norm(u) * norm(v) * (mp.sin(angle) + (pi - angle) * mp.cos(angle)) / pi)


def by_norm(vector, activation):
    return vector * activation(norm(vector) / sqrt(3))


def signed_parabolic(x):
    eps = mp.mpf("0.001")
    return sign(x) * (((sqrt(1 + 4 * eps * (eps + 1 + abs(x))) - 1) / (2 * eps)) ** 2 - 1)


lambertw = each(lambda z: mp.lambertw(z).real)

FORMULAS = {
    "optax_ctc": {"ctc_loss": ctc_loss},
    "rlax": {
        "power": each(lambda x, p: sign(x) * ((abs(x) / sqrt(p) + 1) ** p - 1) / sqrt(p)),
        "signed_expm1": each(lambda x: sign(x) * expm1(abs(x))),
        "signed_hyperbolic": each(lambda x: sign(x) * (sqrt(abs(x) + 1) - 1) + x / 1000),
        "signed_logp1": each(lambda x: sign(x) * log1p(abs(x))),
        "signed_parabolic": each(signed_parabolic),
    },
    "numpyro_classes": {
        "laplace_cdf": placed(laplace_cdf),
        "laplace_icdf": lambda p, m, s: m + s * (log(2 * p) if p < 0.5 else -log(2 - 2 * p)),
        "soft_laplace_cdf": placed(lambda z: 2 / pi * mp.atan(exp(z))),
        "beta_entropy": beta_entropy,
        "gompertz_cdf": gompertz_cdf,
        "bernoulli_logits_log_prob": log_sigmoid,
        "binomial_logits_log_prob": lambda x: log(10) + 2 * log_sigmoid(x) + 3 * log_sigmoid(-x),
        "poisson_log_prob": lambda rate: -rate,
        "beta_binomial_log_prob": lambda a, b: log(10) + log_beta(a + 2, b + 3) - log_beta(a, b),
        "gamma_poisson_log_prob": lambda a, b: log(a * (a + 1) / 2 * b**a / (1 + b) ** (a + 2)),
        "negative_binomial_probs_log_prob": lambda p: 5 * log1p(-p),
        "pareto_cdf": lambda x, scale, alpha: 1 - (scale / x) ** alpha,
        "truncated_normal_log_prob": lambda x, m, s: log(npdf(x, m, s) / ncdf((m + 1) / s)),
    },
    "numpyro.distributions.util": {
        "binary_cross_entropy_with_logits": each(lambda x, y: log1p(exp(x)) - x * y),
        "logmatmulexp": lambda x, y: each(log)(each(exp)(x) @ each(exp)(y)),
        "logdiffexp": each(lambda a, b: log(exp(a) - exp(b))),
    },
    "distrax_classes": {
        "laplace_cdf": placed(laplace_cdf),
        "von_mises_log_prob": lambda x, m, k: k * mp.cos(x - m) - log(2 * pi * mp.besseli(0, k)),
        "sigmoid_forward": lambda x: exp(log_sigmoid(x)),
        "sigmoid_forward_log_det_jacobian": lambda x: log_sigmoid(x) + log_sigmoid(-x),
    },
    "tfp_classes": {
        "laplace_cdf": placed(laplace_cdf),
        "generalized_pareto_log_prob": lambda x, m, s, k: (
            -log(s) - (1 + k) * log1p_over(k, (x - m) / s)
        ),
        "generalized_pareto_cdf": placed(lambda z, k: -expm1(-log1p_over(k, z))),
        "generalized_pareto_quantile": lambda p, m, s, k: m + s * expm1_over(k, -log1p(-p)),
        "generalized_extreme_value_log_prob": lambda x, m, s, k: (
            -log(s) - (1 + k) * log1p_over(k, (x - m) / s) - exp(-log1p_over(k, (x - m) / s))
        ),
        "generalized_extreme_value_cdf": placed(lambda z, k: exp(-exp(-log1p_over(k, z)))),
        "generalized_extreme_value_mean": lambda m, s, k: (
            m + s * ((mp.gamma(1 - k) - 1) / k if k else mp.euler)
        ),
        "generalized_extreme_value_quantile": lambda p, m, s, k: (
            m + s * expm1_over(k, -log(-log(p)))
        ),
        "continuous_bernoulli_cdf": lambda x, t: expm1_over(t, min(x, 1)) / expm1_over(t, 1),
        "continuous_bernoulli_quantile": lambda p, t: log1p_over(t, p * expm1_over(t, 1)),
        "continuous_bernoulli_variance": lambda t: 1 / t**2 + 1 / (2 - 2 * mp.cosh(t)),
        "exponentially_modified_gaussian_log_prob": lambda x, m, s, rate: log(
            rate * modified_gaussian_tail(x, m, s, rate)
        ),
        "exponentially_modified_gaussian_cdf": lambda x, m, s, rate: (
            ncdf(x, m, s) - modified_gaussian_tail(x, m, s, rate)
        ),
        "generalized_normal_cdf": placed(lambda z: (1 + mp.erf(z)) / 2),
        "probit_bernoulli_log_prob": lambda x: log(ncdf(x)),
        "truncated_normal_mean": truncated_normal_mean,
        "gompertz_cdf_forward": gompertz_cdf,
        "lambert_wtail_forward": lambda x, m, s, t: m + (x - m) * exp(t * ((x - m) / s) ** 2 / 2),
        "lambert_wtail_inverse": lambert_tail_inverse,
        "shifted_gompertz_cdf_forward": lambda x, c, r: -expm1(-r * x) * exp(-exp(-r * x) / c),
    },
    "tensorflow_probability.substrates.jax.math": {
        "atan_difference": each(lambda x, y: mp.atan(x) - mp.atan(y)),
        "lambertw": lambertw,
        "logerfc": each(lambda x: log(mp.erfc(x))),
    },
    "jaxlie_classes": {"se3_exp": se3_translation},
    "e3nn_jax": {
        "log_coordinates_to_quaternion": quaternion_exp,
        "compose_log_coordinates": lambda u, v: quaternion_log(
            quaternion_product(quaternion_exp(u), quaternion_exp(v))
        ),
        "bessel": lambda xs, count: [
            sqrt(2) * n * pi * mp.sincpi(n * x) for x in xs for n in range(1, count + 1)
        ],
    },
    "e3nn_arrays": {
        "norm_activation": lambda v: by_norm(v, lambda n: -n * expm1(-(n**2))),
        "soft_normalization": lambda v: by_norm(v, lambda n: 1 / (1 + (n and n / 2 * exp(-2 / n)))),
    },
    "mujoco.mjx._src.math": {
        "quat_sub": lambda u, v: quaternion_log(quaternion_product(v * [1, -1, -1, -1], u)),
        "quat_integrate": lambda q, v, dt: quaternion_product(q, quaternion_exp(v * dt)) / norm(q),
    },
    "jaxopt.prox": {"prox_group_lasso": lambda x: x * (1 - 1 / max(norm(x), 1))},
    "jaxopt.projection": {"projection_l2_ball": lambda x: x / max(norm(x), 1)},
    "ott.math.utils": {"lambertw": lambertw},
    "ott_classes": {
        "p_norm_p": lambda u, v: (u - v) @ (u - v) / 2,
        "sq_p_norm": lambda u, v: (u - v) @ (u - v) / 2,
        "arccos": arccos_cost,
    },
    "dm_pix": {
        "adjust_hue": lambda rgb, shift: adjust_hsv(rgb, shift=shift),
        "adjust_saturation": lambda rgb, factor: adjust_hsv(rgb, factor=factor),
        "hsl_to_rgb": hsl_to_rgb,
        "rgb_to_hsv": rgb_to_hsv,
    },
}
