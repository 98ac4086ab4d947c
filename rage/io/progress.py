"""Progress bars and log messages on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

import rich.console
import rich.progress

SLOW_CALL_SECONDS = 5.0

_console = rich.console.Console(stderr=True)


def track_progress[T](
    items: Iterable[T], label: str, total: int | None = None, get_size: Callable[[T], int] = lambda _: 1
) -> Iterable[T]:
    """Yield `items` while showing a progress bar on standard error.

    Args:
        items: The items to iterate over.
        label: The description beside the bar.
        total: The sum of the sizes of all items; `len(items)` by default. If it is 0, nothing is yielded or shown.
        get_size: Returns the amount by which an item advances the bar.
    """
    if total is None:
        total = len(items)  # type: ignore[arg-type]
    if not total:
        return
    # Standard output is not redirected to the bar's console, because it may be a file of results.
    with rich.progress.Progress(console=_console, redirect_stdout=False) as progress:
        task_id = progress.add_task(label, total=total)
        for item in items:
            yield item
            progress.advance(task_id, get_size(item))


@contextlib.contextmanager
def show_progress_if_slow(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a transient bar, which a terminal or notebook shows after `SLOW_CALL_SECONDS`."""
    progress = rich.progress.Progress(console=_console, redirect_stdout=False, transient=True)
    task_id = progress.add_task(label, total=total)
    start_time = time.monotonic()

    def advance_progress(count: int) -> None:
        progress.advance(task_id, count)
        is_slow = time.monotonic() - start_time > SLOW_CALL_SECONDS
        if is_slow and total > 1 and (_console.is_terminal or _console.is_jupyter):
            progress.start()

    try:
        yield advance_progress
    finally:
        if progress.live.is_started:
            progress.stop()


def log_message(message: str) -> None:
    """Print `message` verbatim to standard error, above any active progress bar."""
    _console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
