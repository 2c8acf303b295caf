"""Saying how to install an optional library."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_PYCFRL = (
    "PyCFRL is needed. Install it with: pip install gymnasium && pip install --no-deps "
    "pycfrl==0.3.2. Without --no-deps, pip would downgrade torch to 2.4, which causalrl cannot use."
)


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wrap the imports of a library that has an extra of the same name, or of PyCFRL."""
    try:
        yield
    except ModuleNotFoundError as error:
        usual = (
            f"causalrl.interop.{name} needs {name}. Install it with: "
            f"pip install 'causalrl-scm[{name}]'"
        )
        message = _PYCFRL if name == "pycfrl" else usual
        raise ModuleNotFoundError(message, name=error.name) from error
