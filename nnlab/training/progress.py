"""The progress bar."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    enabled: bool, epochs: int, steps: int
) -> Iterator[Callable[[int, int, dict[str, list[float]]], None]]:
    """Yields show(finished epochs, finished batches of this epoch, history)."""
    if not enabled:
        yield lambda epoch, batch, history: None
        return

    from tqdm.auto import tqdm  # in a notebook this loads widgets, so only on demand

    with tqdm(total=epochs * steps, unit="step", dynamic_ncols=True) as bar:

        def show(epoch: int, batch: int, history: dict[str, list[float]]) -> None:
            bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
            bar.set_postfix({k: v[-1] for k, v in history.items() if v}, refresh=False)
            bar.update(epoch * steps + batch - bar.n)

        yield show
