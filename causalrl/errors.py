"""The errors and the warning that the package raises on purpose."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class CausalRLError(ValueError):
    """Input that the package cannot use. The message names the cause and the fix."""


class DataError(CausalRLError):
    """A table, a file or an observation is at fault."""


class ModelError(CausalRLError):
    """A graph or a mechanism is at fault."""


class CausalRLWarning(UserWarning):
    """A result that may mislead unless the user does something about it."""


_HELD: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


@contextmanager
def holding_warnings() -> Iterator[list[str]]:
    """Collect what is warned of in a thread that the user did not start, for their own to say."""
    token = _HELD.set(held := list[str]())
    try:
        yield held
    finally:
        _HELD.reset(token)


def warn(message: str) -> None:
    """Warn, pointing at the nearest line of the user's own code."""
    if (held := _HELD.get()) is not None:
        held.append(message)
        return
    package, level, frame = os.path.dirname(__file__) + os.sep, 2, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, CausalRLWarning, stacklevel=level)


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message: `'a', 'b' and 3 more`."""
    items = list(items)
    shown = ", ".join(
        repr(str(item)) if isinstance(item, str) else str(item) for item in items[:most]
    )
    return shown + (f" and {len(items) - most} more" if len(items) > most else "")
