"""Keeping the names that the package makes up apart from those of the user's columns."""

from collections.abc import Container


def apart(name: str, taken: Container[str]) -> str:
    """The name, with as many underscores after it as make it new."""
    while name in taken:
        name += "_"
    return name
