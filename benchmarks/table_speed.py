"""Time and memory of `read_table` on a CSV file of 20 features and a label.

python benchmarks/table_speed.py
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import nnlab


def measure(path: Path) -> None:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    before, start = peak(), time.perf_counter()
    rows = len(nnlab.datasets.read_table(path).x)
    seconds, size = time.perf_counter() - start, path.stat().st_size / 1e6
    print(f"{rows:9,} rows, {size:3.0f} MB: {seconds:.2f} s, memory up by {peak() - before:.0f} MB")


if __name__ == "__main__":
    values = np.random.default_rng(0).standard_normal((1000, 20)).round(5).tolist()
    block = "".join(
        ",".join(map(str, [*row, "yes" if row[0] > 0 else "no"])) + "\n" for row in values
    )
    for thousands in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder) / "table.csv").open("w") as file:
                file.writelines([block] * thousands)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(path,))
            process.start()
            process.join()
