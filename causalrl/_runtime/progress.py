"""Progress bars, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sized
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")
_NOTEBOOKS = ("ipykernel", "marimo", "pyodide_kernel")
_SECONDS_BETWEEN_LINES = 10


def track(
    items: Iterable[Item], label: str, progress: bool | None, total: int | None = None
) -> Iterable[Item]:
    """Show progress always (True), never (False), or once the work has proved long and if someone
    is watching (None). A file gets a few lines in place of a bar."""
    if progress is False or sys.stderr is None:
        return items
    if not _watched():
        total = len(items) if isinstance(items, Sized) else total
        return _in_lines(items, label, total or 0) if progress else items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=0 if progress else 3, leave=False)


def _watched() -> bool:
    """Whether standard error is a terminal or a notebook's, where a bar can redraw itself."""
    if type(sys.stderr).__module__.startswith(_NOTEBOOKS):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # A logger's stand-in, or a closed file.
        return False


def _in_lines(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """A line at the start, and at most one for each tenth of the work."""

    def say(done: int) -> tuple[int, float]:
        print(f"{label or 'Working'}: {done}/{total}", file=sys.stderr, flush=True)
        return done, monotonic()

    told, when = say(0)
    for done, item in enumerate(items, 1):
        yield item
        if done - told >= total / 10 and monotonic() - when >= _SECONDS_BETWEEN_LINES:
            told, when = say(done)
