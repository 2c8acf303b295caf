"""Names that the package makes up."""

from collections.abc import Container, Mapping
from typing import Any


def apart(name: str, taken: Container[str]) -> str:
    """The name, with as many underscores after it as keep it from the user's own."""
    while name in taken:
        name += "_"
    return name


def record(kind: str, attributes: Mapping[str, Any]) -> Any:
    """A bare object of a class with this name, for a fingerprint to take in place of another."""
    made = type(kind, (), {"__module__": __name__})()
    vars(made).update(attributes)
    return made
