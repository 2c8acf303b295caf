"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable, Iterator
from operator import length_hint
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")

_NOTEBOOKS = ("ipykernel", "marimo", "pyodide_kernel")
"""The modules whose stand-ins for standard error can redraw a bar."""
_SECONDS_BETWEEN_LINES = 10
"""The least time between two lines of progress in a file."""


def track(
    items: Iterable[Item], label: str, progress: bool | None, total: int | None = None
) -> Iterable[Item]:
    """Show progress always (True), never (False), or once the work has proved long and if someone
    is watching (None). A file gets a few lines in place of a bar."""
    if progress is False or sys.stderr is None:
        return items
    try:  # A bar can redraw itself only in a terminal or a notebook.
        watched = type(sys.stderr).__module__.startswith(_NOTEBOOKS) or sys.stderr.isatty()
    except (AttributeError, ValueError):  # A logger's stand-in, or a closed file.
        watched = False
    if not watched:
        return _in_lines(items, label, total or length_hint(items)) if progress else items
    from tqdm import tqdm

    return tqdm(items, label, total, delay=0 if progress else 3, leave=False)


def _in_lines(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """Print a line at the start, and at most one for each tenth of the work."""

    def say(done: int) -> tuple[int, float]:
        print(f"{label or 'Working'}: {done}/{total}", file=sys.stderr, flush=True)
        return done, monotonic()

    told, when = say(0)
    for done, item in enumerate(items, 1):
        yield item
        if done - told >= total / 10 and monotonic() - when >= _SECONDS_BETWEEN_LINES:
            told, when = say(done)
