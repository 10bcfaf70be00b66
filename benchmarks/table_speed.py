"""Time and memory of `read_table` on a CSV file of 20 features and a label, beside pandas.

python benchmarks/table_speed.py

Each figure is the best of three fresh processes. Imports are not timed.
"""

import concurrent.futures
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

READERS = ("nnlab", "pandas")


def measure(reader: str, path: Path, small: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the rise of peak memory in MB."""
    import pandas

    import nnlab

    def now() -> np.ndarray:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        return np.array([time.perf_counter(), time.process_time(), peak])

    read = nnlab.datasets.read_table if reader == "nnlab" else pandas.read_csv
    read(small)
    before = now()
    read(path)
    return tuple(now() - before)


def write(path: Path, thousands: int) -> Path:
    values = np.random.default_rng(0).standard_normal((1000, 20)).round(5).tolist()
    rows = (",".join(map(str, [*row, "yes" if row[0] > 0 else "no"])) + "\n" for row in values)
    with path.open("w") as file:
        file.write(",".join([*(f"x{j}" for j in range(20)), "label"]) + "\n")
        file.writelines(["".join(rows)] * thousands)
    return path


if __name__ == "__main__":
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool,
    ):
        small = write(Path(folder) / "small.csv", 1)
        for thousands in (100, 1000):
            path = write(Path(folder) / "table.csv", thousands)
            runs = [
                [pool.submit(measure, reader, path, small).result() for reader in READERS]
                for _ in range(3)
            ]
            best = np.min(runs, axis=0)
            print(f"{1000 * thousands:,} rows, {path.stat().st_size / 1e6:.0f} MB")
            for reader, (seconds, cpu, memory) in zip(READERS, best, strict=True):
                print(
                    f"  {reader:6} {seconds:.2f} s, CPU {cpu:.2f} s, memory up by {memory:.0f} MB"
                )
            print("  ratio  {:.2f}, CPU {:.2f}".format(*(best[0] / best[1])[:2]))
