"""Saying how to install an optional library."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wrap the imports of a library that has an extra of the same name."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"causalrl.interop.{name} needs {name}. Install it with: "
            f"pip install 'causalrl-scm[{name}]'",
            name=error.name,
        ) from error
