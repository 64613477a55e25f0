"""A progress bar for long work, on a terminal only."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 0.5
_screen = threading.Lock()


def tracked(
    items: Iterable[T], label: str, total: int | None, size: Callable[[T], int] = lambda _: 1
) -> Iterator[T]:
    """Yield the items, and show a bar once that has taken a while."""
    remaining, done, started = iter(items), 0, time.monotonic()
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    for item in remaining:
        yield item
        done += size(item)
        if on_terminal and time.monotonic() - started > QUIET_SECONDS and _screen.acquire(False):
            break
    else:
        return
    try:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=done)
            for item in remaining:
                yield item
                bar.advance(task, size(item))
    finally:
        _screen.release()
