"""Work that is cut to save time or memory: how much may be done, and a record of every cut.

Cuts are made deep inside a fit, a policy's training or an audit. So the call that the user made
opens a ledger, which lasts for that call and that thread alone, and its result carries the entries.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from causalrl.errors import CausalRLError

EFFORT = ContextVar("effort", default=1.0)
"""The effort of the ledger that is open."""
_TAKEN: ContextVar[list[str]] = ContextVar("shortcuts")
"""The entries of the ledger that is open."""


def check_effort(effort: float) -> None:
    if not 0 < effort <= 1000:
        raise CausalRLError(f"effort must be above 0 and at most 1000, not {effort}.")


@contextmanager
def ledger(effort: float) -> Iterator[list[str]]:
    """Scale every `allowance` by `effort`, and collect the shortcuts that are taken."""
    check_effort(effort)
    outer_effort = EFFORT.set(effort)
    outer_taken = _TAKEN.set([])
    try:
        yield _TAKEN.get()
    finally:
        EFFORT.reset(outer_effort)
        _TAKEN.reset(outer_taken)


def allowance(usual: float) -> int:
    """A limit on work, raised by the effort. A low effort never lowers it."""
    return math.ceil(usual * max(EFFORT.get(), 1))


def shortcut(*sentences: str) -> None:
    """Record, in words for the user, that a limit was met. Each sentence is kept once."""
    taken = _TAKEN.get([])
    taken[:] = dict.fromkeys([*taken, *sentences])
