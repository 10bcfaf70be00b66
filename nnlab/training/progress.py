"""The progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def progress_bar(
    enabled: bool, epochs: int, steps: int
) -> Iterator[Callable[[int, int, dict[str, Any]], None]]:
    """Yields show(finished epochs, finished batches of this epoch, the latest metrics)."""
    if not enabled:
        yield lambda epoch, batch, metrics: None
        return

    from tqdm.auto import tqdm  # in a notebook this loads widgets, so only on demand

    with tqdm(total=epochs * steps, unit="step", dynamic_ncols=True) as bar:

        def show(epoch: int, batch: int, metrics: dict[str, Any]) -> None:
            bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
            bar.set_postfix({k: float(np.nanmedian(v)) for k, v in metrics.items()}, refresh=False)
            bar.update(epoch * steps + batch - bar.n)

        yield show
