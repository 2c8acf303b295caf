"""Progress bars, on standard error."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def track(
    items: Iterable[Item], label: str, progress: bool | None, total: int | None = None
) -> Iterable[Item]:
    """Show a bar always (True), never (False), or once the work has proved long (None)."""
    if progress is False:
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=0 if progress else 3, leave=False)
