"""What every loader returns."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """`train` and `test` are (x, y) pairs of NumPy arrays. `credit` says whose data it is."""

    name: str
    train: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    credit: str

    def __repr__(self) -> str:
        shapes = f"train {self.train[0].shape}, test {self.test[0].shape}"
        return f"Dataset({self.name}: {shapes}; {self.credit})"
