"""Recurrent layers, with backpropagation through time.

Inside these layers time is the first axis, as `jax.lax.scan` needs it, and `ds` is the gradient of
the pre-activations. With `reverse`, that axis is flipped. At padding, a step hands on its state
unchanged, and so in the backward pass it hands on the state's gradient unchanged.

x W and the weights' gradients are large products outside the loops.
"""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.lax import logistic
from jax.typing import DTypeLike

from nnlab._support import arguments
from nnlab._support.arrays import Params, Shape
from nnlab.compilation.materialize import materialize
from nnlab.compilation.programs import call_compiled_if_cached
from nnlab.layers.affine_maps import AffineMap, affine_map
from nnlab.layers.base import optional_setting
from nnlab.layers.initializers import Affine
from nnlab.layers.matmul import sum_outer_products
from nnlab.layers.shapes import sequence_shape


@dataclasses.dataclass(frozen=True)
class _Recurrent(Affine):
    size: int
    return_sequences: bool = False
    reverse: bool = optional_setting(False)

    _gate_count: ClassVar[int] = 1
    _has_own_activation = True
    reads_sequences = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "size", arguments.count("size", self.size))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        steps, features = sequence_shape(in_shape)
        w_key, u_key = jax.random.split(key)
        params = self._init_affine(w_key, (features, self._gate_count * self.size), dtype)
        # Each gate gets an orthogonal matrix of its own, and they are stored side by side.
        gate_axis = () if self._gate_count == 1 else (self._gate_count,)
        u = jax.random.orthogonal(u_key, self.size, gate_axis, jnp.float32).astype(dtype)
        params["u"] = jnp.concatenate(u, 1) if gate_axis else u
        return params, (steps, self.size) if self.return_sequences else (self.size,)

    def forward(
        self, params: Params, x: jax.Array, key: jax.Array | None, mask: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        output, _, cache = self._run(params, x, mask, None)
        return output, cache

    def backward(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Params, jax.Array]:
        x, da, h_prev, dm = call_compiled_if_cached(self._backward_scan, params, cache, delta)
        grads = {"w": sum_outer_products(x, da), "u": sum_outer_products(h_prev, dm)}
        grads |= self._bias_grad(da) | (self._bias_grad(dm, "b_u") if "b_u" in params else {})
        return grads, self._batch_first(da @ params["w"].T)

    def _affine_maps(
        self, params: Params, cache: Any, delta: jax.Array
    ) -> tuple[list[AffineMap], Any]:
        x, da, h_prev, dm = map(self._batch_first, self._backward_scan(params, cache, delta))
        maps = [affine_map(params, "w", "b", x, da), affine_map(params, "u", "b_u", h_prev, dm)]
        return maps, da @ params["w"].T

    def output_mask(self, mask: Any) -> Any:
        return mask if self.return_sequences else None

    def prefill(
        self, params: Params, x: jax.Array, mask: jax.Array | None, room: int
    ) -> tuple[jax.Array, Any]:
        if self.reverse:
            raise ValueError("it reads from the end, so each new token would change all its states")
        return self._run(params, x, mask, None)[:2]

    def decode_step(self, params: Params, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        return self._run(params, x, None, state)[:2]

    def _run(self, params: Params, x: jax.Array, mask: Any, state: Any) -> tuple[Any, Any, Any]:
        """Return the output, the last state and the cache. A `state` of None starts from zeros."""
        is_real = None if mask is None else self._time_first(mask)[..., None]
        # Beside a user's layer or edit, a scan outside `jit` would be compiled on every call.
        x = self._time_first(x)
        h, state, saved = call_compiled_if_cached(self._scan, params, x, is_real, state)
        # The last h is taken from the state, so that the compiler need not store the others.
        output = self._batch_first(h) if self.return_sequences else jax.tree.leaves(state)[0]
        return output, state, (saved, is_real)

    @abc.abstractmethod
    def _scan(self, params: Params, x: jax.Array, is_real: Any, state: Any) -> tuple[Any, Any, Any]:
        """Return every h, the last state, and what `backward` needs. Time is the first axis."""

    @abc.abstractmethod
    def _backward_scan(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Any, ...]:
        """Return xₜ, ∂e/∂(xₜ W), hₜ₋₁ and ∂e/∂(hₜ₋₁ U), each with time as the first axis."""

    def _time_first(self, x: jax.Array) -> jax.Array:
        return jnp.flip(x.swapaxes(0, 1), 0) if self.reverse else x.swapaxes(0, 1)

    def _batch_first(self, x: jax.Array) -> jax.Array:
        return (jnp.flip(x, 0) if self.reverse else x).swapaxes(0, 1)

    def _backward_inputs(self, params: Params, delta: jax.Array) -> tuple[Any, Any, Any]:
        """Return Uᵀ, the backward scan's initial carry, (N, size), and each δₜ, (T, N, size).

        If only the last state is output, δ is the initial carry and the steps have none.
        """
        u_t = materialize(params["u"].T)
        if self.return_sequences:
            return u_t, jnp.zeros_like(delta[:, 0]), self._time_first(delta)
        return u_t, delta, None


@dataclasses.dataclass(frozen=True)
class RNN(_Recurrent):
    """A recurrent layer of tanh units, which reads sequences of shape (N, T, features).

        forward     hₜ = tanh(xₜ W + hₜ₋₁ U + b),  starting from h₀ = 0
        backward    dₜ = (1 − hₜ²) ⊙ (δₜ + dₜ₊₁ Uᵀ)
                    ∂e/∂W = Σ xₜᵀ dₜ     ∂e/∂U = Σ hₜ₋₁ᵀ dₜ     ∂e/∂b = Σ dₜ     ∂e/∂xₜ = dₜ Wᵀ

    The parameters are `w`, (features, size), `u`, (size, size), and `b`, (size,). `u` starts as a
    random orthogonal matrix.

    Attributes:
        size: The number of hidden units.
        return_sequences: Whether the output is every hidden state, (N, T, size), or only the last
            one, (N, size).
        reverse: Whether to read from the last real position to the first. Each state is output at
            its own position, so the last one is at the start. Keyword-only, like the next three.
        bias: Whether to add a bias.
        initializer: A function (key, shape, dtype) that draws `w`. The default is Glorot's uniform.
        bias_initializer: The same for `b`. By default it starts at 0.

    Examples:
        >>> import nnlab
        >>> layer = nnlab.RNN(8, return_sequences=True)
        >>> nnlab.Network([layer], input_shape=(20, 3)).output_shape
        (20, 8)
    """

    mixes_examples = False

    def _scan(self, params: Params, x: jax.Array, is_real: Any, state: Any) -> tuple[Any, Any, Any]:
        def forward_step(h_prev: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
            projected, is_real = step
            h = _if_real(is_real, jnp.tanh(projected + h_prev @ params["u"]), h_prev)
            return h, h

        projected = self._add_bias(params, x @ params["w"])
        state = jnp.zeros_like(projected[0]) if state is None else state
        state, h = jax.lax.scan(forward_step, state, (projected, is_real))
        return h, state, (x, h)

    def _backward_scan(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Any, ...]:
        def backward_step(dh_next: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
            h, delta, is_real = step
            dh = _add_delta(dh_next, delta)
            ds = _if_real(is_real, (1 - h) * (1 + h) * dh, 0)
            return _if_real(is_real, ds @ u_t, dh), ds

        (x, h), is_real = cache
        u_t, dh_last, deltas = self._backward_inputs(params, delta)
        _, ds = jax.lax.scan(backward_step, dh_last, (h, deltas, is_real), reverse=True)
        return x, ds, _previous(h), ds


@dataclasses.dataclass(frozen=True)
class LSTM(_Recurrent):
    """A long short-term memory layer, which reads sequences of shape (N, T, features).

        forward     i, f, g, o = σ, σ, tanh, σ of the quarters of xₜ W + hₜ₋₁ U + b
                    cₜ = f ⊙ cₜ₋₁ + i ⊙ g             hₜ = o ⊙ tanh cₜ
        backward    dh = δₜ + dₜ₊₁ Uᵀ                 dc = dh o (1 − tanh² cₜ) + (f dc)ₜ₊₁
                    dₜ = [dc g i (1 − i),  dc cₜ₋₁ f (1 − f),  dc i (1 − g²),  dh tanh cₜ o (1 − o)]
                    and W, U, b and x from d as in `RNN`

    Here σ is the sigmoid, dh and dc stand for ∂e/∂hₜ and ∂e/∂cₜ, and h and c start at 0.

    The parameters are `w`, (features, 4 size), `u`, (size, 4 size), and `b`, (4 size,), with the
    gates in PyTorch's order. Each gate's part of `u` starts as a random orthogonal matrix.

    Attributes:
        size: The number of hidden units.
        return_sequences: Whether the output is every hidden state, (N, T, size), or only the last
            one, (N, size).
        reverse: Whether to read from the last real position to the first. Each state is output at
            its own position, so the last one is at the start. Keyword-only, like the next three.
        bias: Whether to add a bias.
        initializer: A function (key, shape, dtype) that draws `w`. The default is Glorot's uniform.
        bias_initializer: The same for `b`. By default the forget gate's part starts at 1, so that
            gradients reach far back from the start of training, and the rest starts at 0.
    """

    _gate_count = 4
    mixes_examples = False

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        params, out_shape = super().init(key, in_shape, dtype)
        if self.bias and self.bias_initializer is None:
            params["b"] = params["b"].at[self.size : 2 * self.size].set(1)
        return params, out_shape

    def _scan(self, params: Params, x: jax.Array, is_real: Any, state: Any) -> tuple[Any, Any, Any]:
        def forward_step(carry: Any, step: Any) -> Any:
            (h_prev, c_prev), (projected, is_real) = carry, step
            s = self._add_bias(params, projected + h_prev @ params["u"])
            i, f, g, o = jnp.split(s, 4, -1)
            i, f, g, o = logistic(i), logistic(f), jnp.tanh(g), logistic(o)
            c = f * c_prev + i * g
            h = o * jnp.tanh(c)
            h, c = _if_real(is_real, h, h_prev), _if_real(is_real, c, c_prev)
            return (h, c), (h, h_prev, (i, f, g, o, c_prev))

        projected = x @ params["w"]
        zeros = jnp.zeros_like(x, jnp.result_type(x, *params.values()), (x.shape[1], self.size))
        state, (h, *saved) = jax.lax.scan(
            forward_step, state or (zeros, zeros), (projected, is_real)
        )
        return h, state, (x, *saved)

    def _backward_scan(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Any, ...]:
        def backward_step(carry: Any, step: Any) -> Any:
            (dh_next, dc_next), ((i, f, g, o, c_prev), delta, is_real) = carry, step
            dh = _add_delta(dh_next, delta)
            tanh_c = jnp.tanh(f * c_prev + i * g)
            dc = dh * o * (1 - tanh_c) * (1 + tanh_c) + dc_next
            dgates = [
                dc * g * i * (1 - i),
                dc * c_prev * f * (1 - f),
                dc * i * (1 - g) * (1 + g),
                dh * tanh_c * o * (1 - o),
            ]
            ds = _if_real(is_real, jnp.concatenate(dgates, -1), 0)
            dh, dc = _if_real(is_real, ds @ u_t, dh), _if_real(is_real, f * dc, dc_next)
            return (dh, dc), ds

        (x, h_prev, saved), is_real = cache
        u_t, dh_last, deltas = self._backward_inputs(params, delta)
        initial = dh_last, jnp.zeros_like(dh_last)
        _, ds = jax.lax.scan(backward_step, initial, (saved, deltas, is_real), reverse=True)
        return x, ds, h_prev, ds


@dataclasses.dataclass(frozen=True)
class GRU(_Recurrent):
    """A gated recurrent unit layer, which reads sequences of shape (N, T, features).

        forward     aᵣ, a_z, aₙ = xₜ W + b          mᵣ, m_z, mₙ = hₜ₋₁ U + b_u
                    r = σ(aᵣ + mᵣ)     z = σ(a_z + m_z)     n = tanh(aₙ + r ⊙ mₙ)
                    hₜ = (1 − z) ⊙ n + z ⊙ hₜ₋₁
        backward    dh = δₜ + (dm Uᵀ + z dh)ₜ₊₁     daₙ = dh (1 − z) (1 − n²)     dmₙ = r daₙ
                    daᵣ = dmᵣ = daₙ mₙ r (1 − r)    da_z = dm_z = dh (hₜ₋₁ − n) z (1 − z)
                    W, b and x from da, and U and b_u from dm, as in `RNN`

    Here σ is the sigmoid, dh stands for ∂e/∂hₜ and so on, and h starts at 0.

    The parameters are `w`, (features, 3 size), `u`, (size, 3 size), and `b` and `b_u`, (3 size,).
    The equations and the gates' order are PyTorch's. Each gate's part of `u` starts as a random
    orthogonal matrix, and `b_u` starts at 0.

    Attributes:
        size: The number of hidden units.
        return_sequences: Whether the output is every hidden state, (N, T, size), or only the last
            one, (N, size).
        reverse: Whether to read from the last real position to the first. Each state is output at
            its own position, so the last one is at the start. Keyword-only, like the next three.
        bias: Whether to add a bias.
        initializer: A function (key, shape, dtype) that draws `w`. The default is Glorot's uniform.
        bias_initializer: The same for `b`. By default it starts at 0.
    """

    _gate_count = 3
    biases = ("b", "b_u")
    mixes_examples = False

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        params, out_shape = super().init(key, in_shape, dtype)
        return params | ({"b_u": jnp.zeros_like(params["b"])} if self.bias else {}), out_shape

    def _scan(self, params: Params, x: jax.Array, is_real: Any, state: Any) -> tuple[Any, Any, Any]:
        def forward_step(h_prev: jax.Array, step: Any) -> Any:
            projected, is_real = step
            a_r, a_z, a_n = jnp.split(projected, 3, -1)
            m_r, m_z, m_n = jnp.split(self._add_bias(params, h_prev @ params["u"], "b_u"), 3, -1)
            r, z = logistic(a_r + m_r), logistic(a_z + m_z)
            n = jnp.tanh(a_n + r * m_n)
            h = _if_real(is_real, (1 - z) * n + z * h_prev, h_prev)
            return h, (h, (r, z, n, m_n, h_prev))

        projected = self._add_bias(params, x @ params["w"])
        state = jnp.zeros_like(projected[0, :, : self.size]) if state is None else state
        state, (h, saved) = jax.lax.scan(forward_step, state, (projected, is_real))
        return h, state, (x, saved)

    def _backward_scan(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Any, ...]:
        def backward_step(dh_next: jax.Array, step: Any) -> Any:
            (r, z, n, m_n, h_prev), delta, is_real = step
            dh = _add_delta(dh_next, delta)
            da_n = dh * (1 - z) * (1 - n) * (1 + n)
            da_r = da_n * m_n * r * (1 - r)
            da_z = dh * (h_prev - n) * z * (1 - z)
            dm_n = r * da_n
            da = _if_real(is_real, jnp.concatenate([da_r, da_z, da_n], -1), 0)
            dm = _if_real(is_real, jnp.concatenate([da_r, da_z, dm_n], -1), 0)
            return _if_real(is_real, dm @ u_t + z * dh, dh), (da, dm)

        (x, saved), is_real = cache
        *_, h_prev = saved
        u_t, dh_last, deltas = self._backward_inputs(params, delta)
        _, (da, dm) = jax.lax.scan(backward_step, dh_last, (saved, deltas, is_real), reverse=True)
        return x, da, h_prev, dm


def _previous(states: jax.Array) -> jax.Array:
    """Return the state before each step, given that after each. The first is 0."""
    return jnp.concatenate([jnp.zeros_like(states[:1]), states[:-1]])


def _add_delta(dh: jax.Array, delta: jax.Array | None) -> jax.Array:
    """Add a step's own δ, if it has one, to the gradient that arrives from the next step."""
    return dh if delta is None else dh + delta


def _if_real(is_real: jax.Array | None, value: jax.Array, at_padding: Any) -> jax.Array:
    """Return `value` for the examples whose step is real, which is all if `is_real` is None."""
    return value if is_real is None else jnp.where(is_real, value, at_padding)
