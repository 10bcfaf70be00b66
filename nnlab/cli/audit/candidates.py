"""The values that one parameter might take, from its annotation and its name."""

import dataclasses
import inspect
import re
import typing
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]
Range: TypeAlias = Literal["real", "positive", "fraction", "probability", "above one", "unit norm"]


@dataclasses.dataclass(frozen=True)
class Floats:
    """A float array that is differentiated.

    Attributes:
        shape: Its shape.
        range: Where its values lie, if the parameter's name says so.
    """

    shape: Shape
    range: Range | None = None


def _names(words: str) -> re.Pattern[str]:
    """Match a name that has one of `words` between its underscores, also as a plural."""
    return re.compile(rf"(^|_)({words.replace(' ', '|')})s?\d*($|_)")


_NOT_NUMERIC = _names("fn fun func function callback file filename path dir directory folder url")
_KEY = re.compile(r"(^|_)(key|rng|prng)$")
_AXIS = re.compile(r"(^|_)(axis|axes|dim)$")
_COUNT = re.compile(r"^[nk]$|^(n|num)_|(^|_)(size|height|width|order|degree|steps|seed|ndim)$")
_INTEGERS = _names("label index indices idx id action token count")
_MASK = _names("mask where condition")
_SCALAR = _names("alpha beta gamma eps epsilon delta temperature dt angle threshold factor lr tol")
_LOGARITHM = _names("log logit logp logprob score")
_UNSPECIFIC = re.compile(r"[abxyz]s?\d?|(input|array|value|data|mat|tensor)\w*")
_RANGES: dict[Range, re.Pattern[str]] = {
    "probability": _names("prob probability probabilities"),
    "fraction": _names("discount image rgb"),
    "positive": _names("scale sigma std stddev variance rate temperature concentration"),
    "unit norm": _names("quat quaternion"),
}
_BOUNDS = {"probability": (0, 1), "fraction": (0, 1), "positive": (0, np.inf)}
# As jaxtyping writes it, such as Float[Array, "batch 3"].
_SHAPED = re.compile(r"""\b([A-Z][A-Za-z]+)\d*\[[\w.]+, *['"]([^'"]*)['"]\]""")


def meaning_of(parameter: str, function: str) -> str:
    """Return a parameter's name in lower case, or "quat" for the `q` of a quaternion function."""
    return "quat" if "quat" in function and re.fullmatch(r"q\d?", parameter) else parameter.lower()


def candidates(name: str, annotation: Any, shape: Shape) -> list[Any]:
    """Return the values to try, likeliest first, when the function's main array has `shape`.

    A `Floats` stands for an array to differentiate. Any other value is passed as it is. The list
    is empty for a parameter that is not numerical, such as a function or a path.
    """
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    words = set(re.findall(r"\w+", text)) - {"Optional", "Union", "None", "typing", "builtins"}
    is_array = bool(re.search("Array|ndarray|Tensor", text))
    range_ = range_of(name)
    if _KEY.search(name) or "PRNGKey" in text or "KeyArray" in text:
        return [jax.random.key(0), jax.random.PRNGKey(0), *_floats(shape, range_)]
    if "Callable" in words or words & {"str", "bytes", "Path"} == words != set():
        return []
    if shaped := _SHAPED.search(text):
        return [_from_jaxtyping(shaped[1], shaped[2], shape, range_)]
    if words == {"bool"}:
        return [False, True]
    if _AXIS.search(name) and not is_array:
        return [-1, 0, *_floats(shape, range_)]
    if words == {"int"}:
        return [1, 0] if _INTEGERS.search(name) else [2, 3, 1]
    if "float" in words and words <= {"float", "int"}:
        return [Floats((), range_), 0.5, 2.0]  # the function may branch on it in Python
    if name.endswith("shape") or ("int" in words and not is_array and "float" not in words):
        return [shape, (2, 2)]
    if _NOT_NUMERIC.search(name) and not is_array:
        return []
    if name.endswith("dtype"):
        return ["float32"]
    floats, integers = _floats(shape, range_), [_integers(shape), _integers(shape[:-1])]
    if _COUNT.search(name):
        return [2, 3, *floats]
    if _INTEGERS.search(name):
        return [*integers, *floats]
    if _MASK.search(name):
        return [_integers(shape).astype(bool), *floats]
    if range_ == "unit norm":
        floats.insert(0, Floats((4,), range_))
    elif _SCALAR.search(name):
        floats.insert(0, Floats((), range_))
    floats = list(dict.fromkeys(floats))
    return [*floats[:2], integers[1], *floats[2:], integers[0], 2]


def range_of(name: str) -> Range | None:
    """Return the range that a parameter's name implies, if any."""
    if _LOGARITHM.search(name):
        return None
    return next((range_ for range_, names in _RANGES.items() if names.search(name)), None)


def is_in_range(values: np.ndarray, range_: Range) -> bool:
    """Whether `values` are in a range that a name implies. The range's ends belong to it."""
    if range_ == "unit norm":
        return bool(np.allclose(np.linalg.norm(np.atleast_1d(values), axis=-1), 1))
    low, high = _BOUNDS[range_]
    return bool(np.all((low <= values) & (values <= high)))


def describe_range(range_: Range) -> str:
    """Return words for the values that are not in a range."""
    return "outside [{}, {}]".format(*_BOUNDS[range_]) if range_ in _BOUNDS else "not of unit norm"


def may_be_infinite(name: str) -> bool:
    """Whether -inf is a usual value: in logits and logarithms, and where the name says nothing."""
    return bool(_LOGARITHM.search(name) or _UNSPECIFIC.fullmatch(name))


def _floats(shape: Shape, range_: Range | None) -> list[Floats]:
    shapes = dict.fromkeys([shape, (), shape[:-1], (3,), (4,), (3, 3)])
    return [Floats(each, range_) for each in shapes]


def _integers(shape: Shape) -> np.ndarray:
    """Return ones and zeros, which are valid as binary labels, as classes and as indices."""
    return np.resize([1, 0, 1, 1, 0], shape).astype(np.int32)


def _from_jaxtyping(dtype: str, axes: str, shape: Shape, range_: Range | None) -> Any:
    sizes: list[int] = []
    for axis in axes.split():
        if axis == "..." or "*" in axis:
            sizes += shape
        else:
            sizes.append(int(axis) if axis.isdecimal() else 3)
    if dtype in ("Int", "UInt", "Integer", "Bool"):
        return _integers(tuple(sizes)).astype(bool if dtype == "Bool" else np.int32)
    return Floats(tuple(sizes), range_)


def draw(floats: Floats, default: Range, position: int) -> np.ndarray:
    """Return ordinary values: none is a round number, and they differ between the positions.

    Square matrices are symmetric and positive definite unless the range is "real" or "unit norm".
    """
    shape, range_ = floats.shape, floats.range or default
    size = int(np.prod(shape))
    # Multiples of the golden ratio are spread evenly over (0, 1), with no two close together.
    uniform = (0.27 + 0.618034 * np.arange(size) + 0.2137 * position).reshape(shape) % 1
    values = np.asarray(0.11 + 0.78 * uniform)
    is_square = len(shape) >= 2 and shape[-1] == shape[-2]
    if range_ in ("real", "unit norm"):
        signs = np.resize([1, -1, 1, 1, -1] if position % 2 else [1, 1, -1, 1, -1], shape)
        values = signs * (0.13 + 1.5 * values)
    elif is_square and floats.range is None:
        values = (values + values.swapaxes(-1, -2)) / (4 * shape[-1]) + 0.5 * np.eye(shape[-1])
    if range_ == "above one":
        values = values + 1.1
    values = values.round(3)
    if shape and range_ == "probability":
        values = values / values.sum(-1, keepdims=True)
    if shape and range_ == "unit norm":
        values = values / np.linalg.norm(values, axis=-1, keepdims=True)
    return np.asarray(values, jax.dtypes.canonicalize_dtype(float))
