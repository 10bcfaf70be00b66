"""Real data sets, each with a fixed split."""

from nnlab.datasets.dataset import Dataset
from nnlab.datasets.downloaded import fashion_mnist, mnist
from nnlab.datasets.shipped import digits, sunspots

__all__ = ["Dataset", "digits", "fashion_mnist", "mnist", "sunspots"]
