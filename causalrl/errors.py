"""The errors and the warning that the package raises on purpose, and how warnings travel."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any


class CausalRLError(ValueError):
    """Input that the package cannot use. The message names the cause and the fix."""


class DataError(CausalRLError):
    """A table, a file or an observation is at fault."""


class ModelError(CausalRLError):
    """A graph or a mechanism is at fault."""


class CausalRLWarning(UserWarning):
    """A result that may mislead unless the user does something about it."""


@dataclass(frozen=True)
class Held:
    """A warning on its way from a task to the caller."""

    text: str
    category: type[Warning] = CausalRLWarning
    place: tuple[str, int, str] | None = field(default=None, compare=False)
    """Its file, line and module. Without one, it is the package's and points at the caller."""

    def rebuilt(self) -> Warning:
        """A category's constructor may want more than a text, so it is not called."""
        for kind in (x for x in self.category.__mro__ if issubclass(x, Warning)):
            with suppress(Exception):
                if str(warning := kind.__new__(kind, self.text)) == self.text:
                    break
        return warning


_HELD: ContextVar[list[Held] | None] = ContextVar("warnings", default=None)
_LISTENER = threading.RLock()


@contextmanager
def holding_warnings(*, anyones: bool = False) -> Iterator[list[Held]]:
    """Collect this thread's warnings, for `pass_on`: the package's own, or `anyones`.

    The latter are taken as they are about to be shown, so the filters still apply and are not
    touched. Python has one hook for that, and while another thread has it they are just shown.
    """
    held, thread, show = list[Held](), threading.get_ident(), warnings.showwarning

    def hold(
        message: Any, category: Any, filename: str, lineno: int, *more: Any, **named: Any
    ) -> None:
        if threading.get_ident() != thread:
            return show(message, category, filename, lineno, *more, **named)
        frames = (x for x, _ in walk_stack(sys._getframe()) if x.f_code.co_filename == filename)
        module = next((x.f_globals.get("__name__") for x in frames), None) or filename
        held.append(Held(str(message), category, (filename, lineno, module)))

    with ExitStack() as undo:
        undo.callback(_HELD.reset, _HELD.set(None if anyones else held))
        if anyones and _LISTENER.acquire(blocking=False):
            undo.callback(_LISTENER.release)
            show, warnings.showwarning = warnings.showwarning, hold
            undo.callback(setattr, warnings, "showwarning", show)
        try:
            yield held
        finally:
            thread = -1  # Another thread's `catch_warnings` may yet put the hook back.


def pass_on(held: Iterable[Held], said: set[Held]) -> None:
    """Give each warning that was not yet `said`, under the filters that apply here."""
    for one in held:
        if one in said:
            continue
        said.add(one)
        if (outer := _HELD.get()) is not None:
            outer.append(one)
        elif one.place is None:
            warn(one.text)
        else:
            file, line, module = one.place
            if file == "<dynamic-code>":  # What cloudpickle leaves of a function's file.
                file = getattr(sys.modules.get(module), "__file__", file)
            warnings.warn_explicit(one.rebuilt(), one.category, file, line, module)


def warn(message: str) -> None:
    """Warn, pointing at the nearest line of the user's own code."""
    if (held := _HELD.get()) is not None:
        held.append(Held(message))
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
