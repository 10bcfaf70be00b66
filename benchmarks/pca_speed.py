"""PCA of MNIST with 30 components, against scikit-learn's exact solver and its default.

python benchmarks/pca_speed.py
"""

from sklearn.decomposition import PCA
from training_speed import race

import nnlab

if __name__ == "__main__":
    x = nnlab.datasets.mnist().train[0]
    runs = {
        "nnlab": lambda: nnlab.pca(x, 30),
        "sklearn, full": lambda: PCA(30, svd_solver="full").fit(x),
        "sklearn, default": lambda: PCA(30).fit(x),
    }
    race(runs, steps=1, rounds=9)
