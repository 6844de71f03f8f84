"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

console = Console(stderr=True)


@contextmanager
def show_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar by a count. The bar shows in terminals and notebooks, not in logs."""
    is_visible = console.is_terminal or console.is_jupyter
    with Progress(console=console, transient=True, disable=not is_visible) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


def track_progress[Entry](entries: Sequence[Entry], label: str) -> Iterator[Entry]:
    """Iterate over `entries` under a progress bar."""
    with show_progress(label, len(entries)) as advance:
        for entry in entries:
            yield entry
            advance(1)
