"""GPT-2's layout, from the shipped layers."""

from nnlab._support import arguments
from nnlab.layers.activations import GELU
from nnlab.layers.attention import Attention
from nnlab.layers.containers import Residual
from nnlab.layers.dense import Dense
from nnlab.layers.embedding import Embedding, Positions
from nnlab.layers.initializers import Uniform
from nnlab.layers.normalization import LayerNorm
from nnlab.networks.network import Network


def transformer(vocabulary: int, context: int, width: int, depth: int, heads: int) -> Network:
    """A language model: from (N, T) tokens, T up to `context`, to scores for each next token.

    Each of `depth` blocks is causal attention and then a GELU layer of 4 × `width`, each behind a
    `LayerNorm` and inside a `Residual`. The output layer is the embedding, transposed.

    >>> transformer(vocabulary=50257, context=1024, width=768, depth=12, heads=12).size
    124439808
    """
    vocabulary, context = (
        arguments.count("vocabulary", vocabulary),
        arguments.count("context", context),
    )
    width, depth = arguments.count("width", width), arguments.count("depth", depth)

    def scaled(inputs: int) -> Uniform:
        """Smaller with the depth, so that the sum of all the blocks starts at one size."""
        return Uniform((3 / inputs / (2 * depth)) ** 0.5)

    attend = Residual([LayerNorm(), Attention(heads, causal=True)])
    narrow = Dense(width, initializer=scaled(4 * width))
    think = Residual([LayerNorm(), Dense(4 * width), GELU(approximate=True), narrow])
    layers = [Embedding(vocabulary, width), Positions(), *[attend, think] * depth, LayerNorm()]
    return Network([*layers, Dense(vocabulary, bias=False)], (context,), [("dense1", "embedding1")])
