"""The small data sets that are part of the package."""

from importlib import resources

import numpy as np

from nnlab._support import arguments
from nnlab.datasets.dataset import Dataset

_LAST_TRAINING_YEAR = 1920


def _read(name: str, header_rows: int = 0) -> np.ndarray:
    with resources.as_file(resources.files("nnlab.datasets") / "files" / name) as path:
        return np.loadtxt(path, delimiter=",", skiprows=header_rows)


def digits() -> Dataset:
    """Handwritten digits of 8 × 8 pixels: x is (N, 64) in [0, 1], and y is (N,) labels 0 to 9.

    Every fifth image of each digit is a test image, which gives 1,442 and 355 rows. The same
    writers occur on both sides.
    """
    table = _read("digits.csv.gz")
    x, y = (table[:, :-1] / 16).astype(np.float32), table[:, -1].astype(np.int32)
    test = np.zeros(len(y), bool)
    for digit in range(10):
        test[np.flatnonzero(y == digit)[4::5]] = True
    credit = "Alpaydin and Kaynak (1998), UCI, doi:10.24432/C50P49, CC BY 4.0"
    return Dataset("digits", (x[~test], y[~test]), (x[test], y[test]), credit)


def sunspots(lags: int = 12) -> Dataset:
    """Predict a year's sunspot number y, (N, 1), from the `lags` years before it, (N, lags).

    Targets up to 1920 train and those from 1921 to 2008 test. Numbers are divided by 200, which
    puts them in [0, 1].
    """
    years, numbers = _read("sunspots.csv", header_rows=1).T
    if arguments.count("lags", lags) > (most := int(_LAST_TRAINING_YEAR - years[0])):
        raise ValueError(f"lags must be at most {most} to leave a training row, got {lags}")
    windows = np.lib.stride_tricks.sliding_window_view((numbers / 200).astype(np.float32), lags + 1)
    x, y, test = windows[:, :-1], windows[:, -1:], years[lags:] > _LAST_TRAINING_YEAR
    credit = "NOAA National Geophysical Data Center, public domain"
    return Dataset("sunspots", (x[~test], y[~test]), (x[test], y[test]), credit)
