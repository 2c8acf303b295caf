"""The errors and the warning that the package raises on purpose, and how warnings travel."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
class HeldWarning:
    """A warning on its way from a task to the caller. Two are equal wherever they were raised."""

    text: str
    category: type[Warning] = CausalRLWarning
    place: tuple[str, int, str] | None = field(default=None, compare=False)
    """Its file, line and module. Without one, it is the package's and points at the caller."""

    def rebuilt(self) -> Warning:
        """The warning itself, made without its constructor, which may want more than a text."""
        for kind in (x for x in self.category.__mro__ if issubclass(x, Warning)):
            with suppress(Exception):
                warning: Any = kind.__new__(kind, self.text)
                if str(warning) == self.text:
                    break
        return warning


_HELD: ContextVar[list[HeldWarning] | None] = ContextVar("warnings", default=None)
"""Where this thread's `warn` puts its warnings, if they are being held."""
_LISTENER = threading.RLock()
"""Held by the thread that has replaced `warnings.showwarning`."""


@contextmanager
def holding_warnings(*, anyones: bool = False) -> Iterator[list[HeldWarning]]:
    """Collect this thread's warnings, for `pass_on`: the package's own, or `anyones`.

    The latter are taken as they are about to be shown, so the filters still apply and are not
    touched. Python has one hook for that, and while another thread has it they are just shown.
    """
    held: list[HeldWarning] = []
    thread = threading.get_ident()

    def hold(
        message: Any, category: Any, filename: str, lineno: int, *more: Any, **named: Any
    ) -> None:
        if threading.get_ident() != thread:
            return show(message, category, filename, lineno, *more, **named)
        # Filters match on the module, which the hook is not told.
        modules = (
            frame.f_globals.get("__name__")
            for frame, _ in walk_stack(sys._getframe())
            if frame.f_code.co_filename == filename
        )
        held.append(
            HeldWarning(str(message), category, (filename, lineno, next(modules, "") or filename))
        )

    token = _HELD.set(None if anyones else held)
    listening = anyones and _LISTENER.acquire(blocking=False)
    show = warnings.showwarning
    if listening:
        warnings.showwarning = hold
    try:
        yield held
    finally:
        thread = -1  # Another thread's `catch_warnings` may yet put the hook back.
        _HELD.reset(token)
        if listening:
            warnings.showwarning = show
            _LISTENER.release()


def pass_on(held: Iterable[HeldWarning], said: set[HeldWarning]) -> None:
    """Give each warning that was not yet `said`, under the filters that apply here."""
    outer = _HELD.get()
    for warning in held:
        if warning in said:
            continue
        said.add(warning)
        if outer is not None:
            outer.append(warning)
        elif warning.place:
            file, line, module = warning.place
            if file == "<dynamic-code>":  # What cloudpickle leaves of a function's file.
                file = getattr(sys.modules.get(module), "__file__", file)
            warnings.warn_explicit(warning.rebuilt(), warning.category, file, line, module)
        else:
            warn(warning.text)


def warn(message: str) -> None:
    """Give a `CausalRLWarning` that points at the nearest line of the user's own code."""
    held = _HELD.get()
    if held is not None:
        return held.append(HeldWarning(message))
    package = os.path.dirname(__file__) + os.sep
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(message, CausalRLWarning, stacklevel=level)


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message: `'a', 'b' and 3 more`."""
    items = list(items)
    shown = ", ".join(
        repr(str(item)) if isinstance(item, str) else str(item) for item in items[:most]
    )
    return shown + (f" and {len(items) - most} more" if len(items) > most else "")


def require_among(wanted: Any, choices: Sequence[Any], refusal: str) -> None:
    """Refuse what is not one of the choices, and list them."""
    if wanted not in choices:
        raise CausalRLError(f"{refusal} {wanted!r}. Choose from {listing(choices, 30)}.")
