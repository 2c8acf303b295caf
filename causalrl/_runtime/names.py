"""Names that the package makes up."""

from collections.abc import Container


def apart(name: str, taken: Container[str]) -> str:
    """The name, with as many underscores after it as keep it from the user's own."""
    while name in taken:
        name += "_"
    return name
