"""`Layer`, the base class of every layer."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from nnlab._support.arrays import Params, Shape
from nnlab.layers.affine_maps import AffineMap
from nnlab.layers.inheritance import guard_inherited_rule

# These attributes describe particular methods. A subclass that replaces one of the methods, and
# does not set the attribute again, gets the cautious default of `Layer`.
_DESCRIBED_METHODS = {
    "mixes_examples": ("forward", "backward"),
    "example_squares": ("forward", "backward"),
    "_affine_maps": ("forward", "backward"),
    "positionwise": ("forward", "join"),
    "inner_paths": ("forward",),
    "prefill": ("forward",),
    "decode_step": ("forward",),
}


def optional_setting(default: Any) -> Any:
    """Declare a keyword-only field that is left out of saved files while it has its default value.

    A layer or loss that gains such a field then still matches its description in old checkpoints.
    """
    return dataclasses.field(default=default, kw_only=True, metadata={"optional": True})


class Layer(abc.ABC):
    """The base class of layers: a forward computation with a hand-written derivative.

    Subclass it as a frozen dataclass, and define `forward`, `backward` and, if the layer has
    parameters or changes the shape, `init`. The fields are settings and never arrays, because
    layers are compared and hashed. The other methods and the class attributes are optional.

    An input or an output is an array or a dict of them, and its shape is then a dict of shapes.

    `forward` may declare any of these further arguments, which the network then passes by name:

        mask        (N, T) and True at the real positions, or None if x is not padded
        training    whether the layer is in training mode, which it can be without a key
        counted     (N,) or (N, T) and True where the weight is above 0, or None without weights
        edits       a function for each of `inner_paths` that is traced or edited, by its name

    Under a mask, x and δ are 0 at the padding, and what the layer returns there is ignored. A layer
    that neither asks for the mask nor is `positionwise` is refused.

    In the layers' equations, e is one example's loss, δ is ∂e/∂(the layer's output), ⊙ multiplies
    elementwise, and N is the batch size.

    Attributes:
        biases: The names of the parameters that penalties leave alone, at any depth of nesting.
        buffers: The parameters that are not trained, such as running statistics, as {name: initial
            value}. `init` must return them too, and `next_buffers` updates them.
        mixes_examples: Whether one example's output depends on other examples. With False,
            per-example gradients take one backward pass, and `evaluate` may split a batch. With
            None, which means unknown, they take one pass per example. With True they are refused,
            and with "in training" they are refused in training mode.
        takes_integers: Whether x is integer tokens. Such a layer must come first in its network.
        reads_sequences: Whether x is (N, T, ...) for any length T. A network with such a layer
            accepts other lengths than the one that it was built for.
        positionwise: Whether the layer applies one function to each position of a sequence on its
            own. It then works on padded sequences and in `generate` with no further code.
        inner_paths: The names of the activations inside the layer that `Network.trace` records and
            that can be edited. `forward` must pass each through its function in `edits`, if any.

    Examples:
        >>> import dataclasses, jax.numpy as jnp, nnlab
        >>> @dataclasses.dataclass(frozen=True)
        ... class Gain(nnlab.Layer):
        ...     def init(self, key, in_shape, dtype):
        ...         return {"g": jnp.ones(in_shape, dtype)}, in_shape
        ...
        ...     def forward(self, params, x, key):
        ...         return x * params["g"][None], x
        ...
        ...     def backward(self, params, cache, delta):
        ...         return {"g": (cache * delta).sum(0)}, delta * params["g"][None]
        >>> nnlab.Network([Gain()], input_shape=(5,)).shapes["gain1"]["g"].shape
        (5,)
    """

    biases: ClassVar[tuple[str, ...]] = ("b", "bias")
    buffers: ClassVar[Mapping[str, float]] = {}
    mixes_examples: ClassVar[bool | Literal["in training"] | None] = None
    takes_integers: ClassVar[bool] = False
    reads_sequences: ClassVar[bool] = False
    positionwise: ClassVar[bool] = False
    inner_paths: ClassVar[tuple[str, ...]] = ()
    # Whether the layer works alike on images or sequences of any size, as a convolution does.
    _takes_any_size: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        guard_inherited_rule(cls, "forward", "backward")
        for attribute, methods in _DESCRIBED_METHODS.items():
            owner = next(base for base in cls.__mro__ if attribute in vars(base))
            for method in methods if owner is not Layer else ():
                own = getattr(cls, method, None)
                if own is not getattr(owner, method, own):
                    inherited = getattr(cls, attribute)
                    # "It mixes examples" is safe to inherit; "it does not" is not.
                    is_safe = attribute == "mixes_examples" and inherited
                    setattr(cls, attribute, inherited if is_safe else getattr(Layer, attribute))

    def init(self, key: jax.Array, in_shape: Shape, dtype: DTypeLike) -> tuple[Params, Shape]:
        """Draw the layer's parameters, and work out the shape of its output.

        Args:
            key: A JAX random key.
            in_shape: The shape of one example's input, without the batch axis.
            dtype: The floating-point type of the parameters.

        Returns:
            A dict of parameters, and the shape of one example's output. Unless a layer overrides
            this method, it has no parameters and keeps the shape.

        Raises:
            ValueError: If the layer cannot take inputs of this shape.
        """
        return {}, in_shape

    @abc.abstractmethod
    def forward(self, params: Params, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Any]:
        """Compute the layer's output for a batch. See `Layer` for further arguments it can have.

        Args:
            params: This layer's parameters, as `init` returned them.
            x: The input, (N, *in_shape).
            key: A JAX random key in training mode, or None at inference.

        Returns:
            The output, (N, *out_shape), and a cache: anything that `backward` will need.
        """

    @abc.abstractmethod
    def backward(self, params: Params, cache: Any, delta: jax.Array) -> tuple[Params, Any]:
        """Compute the gradients of the parameters and of the input from that of the output.

        Args:
            params: This layer's parameters.
            cache: The second result of `forward`.
            delta: δ, each example's ∂e/∂output, (N, *out_shape).

        Returns:
            ∂e/∂params summed over the batch, as a dict like `params` that may leave out buffers,
            and each example's ∂e/∂x, (N, *in_shape). The second is None if x is tokens.
        """

    def output_mask(self, mask: Any) -> Any:
        """Give the mask of the output. A layer that changes the positions must define this.

        Args:
            mask: The mask of the input, (N, T). For a dict of inputs it is a dict, with None for
                each entry that is not padded.

        Returns:
            The output's mask, or None if the layer pools the positions. By default it is `mask`.
        """
        return mask

    def prefill(
        self, params: Params, x: jax.Array, mask: jax.Array | None, room: int
    ) -> tuple[jax.Array, Any]:
        """Read a prompt for `generate`. Only layers that look at earlier positions need this.

        Args:
            params: This layer's parameters.
            x: The input at the prompt's positions, (N, T, ...).
            mask: Its mask, (N, T), or None.
            room: The number of calls of `decode_step` that will follow.

        Returns:
            The output of `forward` at inference, and a pytree with the state for `decode_step`.

        Raises:
            ValueError: If the layer cannot be run one position at a time.
        """
        raise ValueError(
            "it cannot be run one position at a time. In a layer of your own, set "
            "`positionwise = True` if that is so, or else define prefill and decode_step"
        )

    def decode_step(self, params: Params, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        """Read one more position for `generate`.

        Args:
            params: This layer's parameters.
            x: The input at the new position, (N, 1, ...).
            state: What `prefill` or the previous step returned.

        Returns:
            The output at the new position, and the next state, whose shapes must stay the same.
        """
        raise ValueError("it defines prefill, so it must define decode_step too")

    def next_buffers(self, params: Params, cache: Any) -> Params:
        """Compute the buffers' values after a training step. Only layers with `buffers` need it.

        Args:
            params: This layer's parameters before the step, with the buffers among them.
            cache: The second result of `forward` in that step.

        Returns:
            The new values by name. A buffer that is left out keeps its value.
        """
        return {}

    def example_squares(self, x: jax.Array, delta: jax.Array) -> jax.Array | None:
        """Compute the squared norm of each example's gradient, without forming the gradients.

        This is an optional shortcut for `Objective.per_example_grad_norms`.

        Args:
            x: The layer's input, (N, *in_shape).
            delta: Each example's ∂e/∂output, (N, *out_shape).

        Returns:
            ‖∂e/∂params‖² for each example, (N,), or None to have the gradients formed after all.
        """
        return None

    def kink_distance(self, x: np.ndarray) -> float | None:
        """Measure how close the input is to a kink, a point where the layer has no derivative.

        This is optional. `cross_check` reports it, since finite differences fail near a kink.

        Args:
            x: The layer's input, (N, *in_shape), as a NumPy array.

        Returns:
            The smallest distance in the batch, or None if the layer has no kinks.
        """
        return None

    def multiply_adds(self, in_shape: Shape) -> int | None:
        """Count the multiply-adds in one example's forward pass.

        This is optional. The benchmarks use it to count the work of a step.

        Args:
            in_shape: The shape of one example's input.

        Returns:
            The count, or None to assume one multiply-add per weight at each position.
        """
        return None

    def accepts_shapes(self, stored: Params, needed: Params) -> bool:
        """Tell whether the stored parameters also fit an input of another length.

        This is optional, and is asked only when a network that reads sequences is given another
        length than it was built for.

        Args:
            stored: A `jax.ShapeDtypeStruct` for each parameter that the layer has.
            needed: The same for the parameters that `init` would draw at the new length.

        Returns:
            Whether `forward` can use the stored parameters. By default the shapes must be equal.
        """
        return stored == needed

    def token_limit(self) -> int:
        """Give the vocabulary size of a layer that sets `takes_integers`.

        Returns:
            The number that all tokens must be below. The network refuses any others.
        """
        return 2**31 - 1

    def _affine_maps(
        self, params: Params, cache: Any, delta: jax.Array
    ) -> tuple[list[AffineMap], Any] | None:
        """Run the backward pass, but return the layer's affine maps in place of its gradients.

        The maps must cover all of its trained parameters. The second result is ∂e/∂x. With None,
        `nnlab.curvature` gets each example's gradient by running the layer on that example alone.
        """
        return None

    def _describes_maps(self) -> bool:
        """Return whether the layer defines `_affine_maps`."""
        return type(self)._affine_maps is not Layer._affine_maps

    def _named_chains(self) -> list[dict[str, "Layer"]]:
        """Return a container's chains (layers in sequence), each as a dict of layers by path."""
        return []

    def _is_positionwise(self, in_shape: Any, out_shape: Any) -> bool:
        """Return whether the layer is `positionwise` at these shapes.

        In a sequence with no axis of features, a layer would take the positions for the features.
        """
        has_features = isinstance(in_shape, dict) or len(in_shape) > 1 or self.takes_integers
        return self.positionwise and has_features
