"""Work that is cut to save time or memory: how much may be done, and a record of every cut.

Cuts are made deep inside a fit, a policy's training or an audit. So the call that the user made
opens a ledger, which lasts for that call and that thread alone, and its result carries the entries.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from causalrl.errors import CausalRLError

_OPEN: ContextVar[tuple[float, list[str]] | None] = ContextVar("ledger", default=None)


def check_effort(effort: float) -> None:
    if not 0 < effort <= 1000:
        raise CausalRLError(f"effort must be above 0 and at most 1000, not {effort}.")


@contextmanager
def ledger(effort: float) -> Iterator[list[str]]:
    """Scale every `allowance` by `effort`, and collect the shortcuts that are taken."""
    check_effort(effort)
    token = _OPEN.set((effort, taken := list[str]()))
    try:
        yield taken
    finally:
        _OPEN.reset(token)


def allowance(usual: float) -> int:
    """A limit on work, raised by the effort. A low effort never lowers it."""
    effort, _ = _OPEN.get() or (1.0, [])
    return math.ceil(usual * max(effort, 1))


def shortcut(*sentences: str) -> None:
    """Record, in words for the user, that a limit was met."""
    _, taken = _OPEN.get() or (1.0, [])
    taken[:] = dict.fromkeys([*taken, *sentences])


def with_ledger(task: Callable[[], Any], effort: float | None = None) -> tuple[Any, list[str]]:
    """A task's result and its shortcuts, for one that runs in another thread or process."""
    with ledger(effort or (_OPEN.get() or (1.0, []))[0]) as taken:
        return task(), taken
