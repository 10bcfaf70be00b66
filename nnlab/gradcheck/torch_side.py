"""Runs a PyTorch function on NumPy arrays. It never calls XLA, so it is safe in a callback."""

import collections
import dataclasses
import functools
import importlib
import inspect
import itertools
import numbers
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

Location = tuple[str, int]

# XLA may run callbacks side by side, and PyTorch code such as `functional_call` is not safe under
# that. Whoever holds the lock has NumPy arrays already, and so never waits for XLA.
_lock = threading.RLock()


def import_torch() -> Any:
    """Returns the `torch` module, or raises an error that says how to get it."""
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise ImportError("nnlab.from_torch needs PyTorch: pip install torch") from error


def find_definition(function: Any) -> Location | None:
    """Returns the file and the first line of a callable's code, unless that is PyTorch's own."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = getattr(function, "forward", type(function).__call__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or Path(code.co_filename).is_relative_to(Path(import_torch().__file__).parent):
        return None
    return code.co_filename, code.co_firstlineno


@dataclasses.dataclass(frozen=True)
class Layout:
    """A pytree without its arrays.

    Attributes:
        structure: The pytree's structure.
        others: The leaves that are not arrays, by their position among all the leaves.
    """

    structure: Any
    others: dict[int, Any]

    def fill(self, arrays: Sequence[Any]) -> Any:
        """Returns the pytree with these arrays in it."""
        rest, positions = iter(arrays), range(self.structure.num_leaves)
        leaves = [self.others[i] if i in self.others else next(rest) for i in positions]
        return self.structure.unflatten(leaves)


def split_arrays(tree: Any, is_array: Callable[[Any], bool]) -> tuple[list[Any], Layout]:
    """Returns the arrays of a pytree, and the layout that puts them back."""
    leaves, structure = jax.tree.flatten(tree)
    others = {i: leaf for i, leaf in enumerate(leaves) if not is_array(leaf)}
    return [leaf for leaf in leaves if is_array(leaf)], Layout(structure, others)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What a function returns for inputs of given shapes.

    Attributes:
        types: The shape and the dtype of each array, as PyTorch gives them.
        layout: Where the arrays are in the result.
        backward_at: The place of the one hand-written `backward` in the graph, if there is one.
    """

    types: list[jax.ShapeDtypeStruct]
    layout: Layout
    backward_at: Location | None


@dataclasses.dataclass(frozen=True)
class TorchCall:
    """A PyTorch function, as a function of the arrays in its argument.

    Attributes:
        function: Takes one pytree of tensors.
        name: What messages call it.
        layout: Where the arrays are in its argument.
    """

    function: Callable[[Any], Any]
    name: str
    layout: Layout

    def compute_value(self, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Layout]:
        """Returns the arrays of the result, and its layout."""
        with _lock:
            _, outputs, layout = self._run(arrays, ())
            return [_to_numpy(output) for output in outputs], layout

    def compute_vjp(
        self, arrays: Sequence[np.ndarray], wanted: Sequence[int], cotangents: dict[int, np.ndarray]
    ) -> list[np.ndarray]:
        """Returns the cotangents of the `wanted` inputs, given those of some outputs.

        Complex cotangents follow JAX's convention here. PyTorch's are their conjugates.
        """
        torch = import_torch()
        with _lock, torch.inference_mode(False):
            state = torch.get_rng_state()
            inputs, outputs, _ = self._run(arrays, wanted)
            self._refuse_random(state, arrays, outputs)
            used = [i for i in cotangents if outputs[i].requires_grad]
            if not used or not wanted:
                return [np.zeros_like(arrays[i]) for i in wanted]
            grads = torch.autograd.grad(
                [outputs[i] for i in used],
                [inputs[i] for i in wanted],
                [_to_tensor(np.conj(cotangents[i])).to(outputs[i]) for i in used],
                materialize_grads=True,
            )
            return [_to_numpy(grad.conj()) for grad in grads]

    def find_outputs(self, types: Sequence[jax.ShapeDtypeStruct], wanted: Sequence[int]) -> Outputs:
        """Runs the function on made-up inputs of these types, until it accepts one set.

        Each set is tried with `requires_grad` and then without, which `.numpy()` needs.
        """
        errors = []
        for (arrays, device), tracked in itertools.product(_stand_ins(types), (wanted, ())):
            try:
                with _lock:
                    _, outputs, layout = self._run(arrays, tracked, device)
            except Exception as error:
                errors.append(error)
                continue
            found = [jax.ShapeDtypeStruct(tuple(o.shape), _numpy_dtype(o)) for o in outputs]
            return Outputs(found, layout, _find_backward(outputs))
        raise TypeError(
            f"JAX is tracing `{self.name}`, so nnlab.from_torch must find its output shapes, but "
            f"it raised for each made-up input. The first error was {errors[1]!r}. If it only "
            "takes certain values, call it outside jit and vmap, where it gets the real ones."
        ) from errors[1]

    def _run(
        self, arrays: Sequence[np.ndarray], tracked: Collection[int], device: str = "cpu"
    ) -> tuple[list[Any], list[Any], Layout]:
        """Returns the input tensors, the output tensors, and the layout of the result."""
        torch = import_torch()
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [_to_tensor(array).to(device) for array in arrays]
            for i in tracked:
                inputs[i].requires_grad_()
            # A leaf of the graph may not be changed in place, but its clone may.
            result = self.function(self.layout.fill([tensor.clone() for tensor in inputs]))
        outputs, layout = split_arrays(self._as_pytree(result), torch.is_tensor)
        return inputs, outputs, layout

    def _as_pytree(self, result: Any) -> Any:
        """Returns the result in containers that JAX knows, with every number as a tensor."""

        def convert(leaf: Any) -> Any:
            if import_torch().is_tensor(leaf) or isinstance(leaf, str):
                return leaf
            if isinstance(leaf, np.ndarray | np.generic | numbers.Number):
                return _to_tensor(np.asarray(leaf))
            if isinstance(leaf, Mapping):
                return self._as_pytree(dict(leaf))
            if isinstance(leaf, tuple):  # such as the result of `torch.sort`
                return self._as_pytree(_tuple_maker(type(leaf))(leaf))
            raise TypeError(f"`{self.name}` returned a {type(leaf).__name__}, which is no tensor")

        return jax.tree.map(convert, result)

    def _refuse_random(self, state: Any, arrays: Sequence[np.ndarray], outputs: list[Any]) -> None:
        """Raises if the run that began at the generator's `state` cannot be repeated."""
        if import_torch().get_rng_state().equal(state):
            return
        for first, second in zip(outputs, self.compute_value(arrays)[0], strict=True):
            if _to_numpy(first).tobytes() != second.tobytes():
                raise ValueError(
                    f"`{self.name}` draws random numbers, so its gradient would not belong to its "
                    "value. Call `.eval()` on its modules, or pass the noise as an input."
                )


@functools.cache
def _tuple_maker(kind: type) -> Callable[[Any], tuple]:
    fields = getattr(kind, "__match_args__", None)
    named: Any = collections.namedtuple
    return named(kind.__name__, fields)._make if fields else tuple


def _to_tensor(array: np.ndarray) -> Any:
    torch = import_torch()
    if array.dtype == np.int32:  # JAX's default integer becomes PyTorch's, which labels must be
        return torch.from_numpy(array.astype(np.int64))
    if array.dtype.type.__module__ == "ml_dtypes":  # such as bfloat16, which float32 holds exactly
        return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, array.dtype.name))
    return torch.from_numpy(np.array(array))


def _numpy_dtype(tensor: Any) -> np.dtype:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


def _to_numpy(tensor: Any) -> np.ndarray:
    dtype, dense = _numpy_dtype(tensor), tensor.detach().to_dense()
    if dtype.type.__module__ == "ml_dtypes":
        dense = dense.float()
    return dense.numpy(force=True).astype(dtype)


def _stand_ins(types: Sequence[jax.ShapeDtypeStruct]) -> Iterator[tuple[list[np.ndarray], str]]:
    """Yields inputs of these types, each set with its device.

    Their square matrices are positive definite. The first set is between 0 and 1, the second has
    rows that sum to 1, and the third is above 1. Tensors on the "meta" device have no values.
    """

    def make(like: jax.ShapeDtypeStruct, choice: int) -> np.ndarray:
        if not jax.dtypes.issubdtype(like.dtype, np.inexact):
            return np.full(like.shape, choice > 0 or like.dtype == bool, like.dtype)
        diagonal = np.eye(*like.shape[-2:]) if like.ndim > 1 else 0
        values = np.full(like.shape, 0.25) + diagonal / 2
        if choice == 1:
            values = values / (values.sum(-1, keepdims=True) if like.ndim else values)
        return np.asarray(values * 40 if choice == 2 else values, like.dtype)

    for choice, device in enumerate(["cpu", "cpu", "cpu", "meta"]):
        yield [make(like, choice) for like in types], device


def _find_backward(outputs: Sequence[Any]) -> Location | None:
    """Returns the place of the `backward` of the user's autograd.Function, if there is just one."""
    pending, seen, places = [output.grad_fn for output in outputs], set(), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [child for child, _ in node.next_functions]
        if (kind := getattr(node, "_forward_cls", None)) is not None:
            places.add(find_definition(kind.backward) or find_definition(kind.vjp))
    places.discard(None)
    return places.pop() if len(places) == 1 else None
