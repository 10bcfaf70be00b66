"""Real data sets, each with a fixed split, and a reader for your own files."""

from nnlab.datasets.dataset import Dataset
from nnlab.datasets.downloaded import fashion_mnist, mnist
from nnlab.datasets.shipped import digits, sunspots
from nnlab.io.table import Table, read_table

__all__ = ["Dataset", "Table", "digits", "fashion_mnist", "mnist", "read_table", "sunspots"]
