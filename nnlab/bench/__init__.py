"""A benchmark suite for your own hardware, which checks the gradients that it times."""

from nnlab.bench.cases import Case
from nnlab.bench.results import compare, table
from nnlab.bench.suite import run

__all__ = ["Case", "compare", "run", "table"]
