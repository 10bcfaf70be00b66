"""Real data sets, each with a fixed split."""

from nnlab.datasets.dataset import Dataset
from nnlab.datasets.shipped import digits, sunspots

__all__ = ["Dataset", "digits", "sunspots"]
