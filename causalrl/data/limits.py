"""The largest problems that the package accepts, checked before anything is allocated."""

from __future__ import annotations

from causalrl.errors import DataError

MODELLED_LEVELS = 64
"""The most labels of a node with a default mechanism, which fits a regression or a cut for each."""
STEPS = 10_000
"""The most steps of one person's follow-up, and of a simulation."""
FEW_STAGES = 5
"""With at most so many decisions, each may have effects of its own."""
CELLS = 200_000_000
"""The most cells: people x steps of the longest follow-up x variables that change over time."""
FEWEST = 5
"""The fewest people in a published summary. One of fewer would all but show their records."""


def check_cells(people: int, steps: int, variables: int) -> None:
    """Refuse arrays of more than `CELLS` cells."""
    if people * steps * variables > CELLS:
        raise DataError(
            f"{people:,} people over {steps:,} steps with {variables} variables make "
            f"{people * steps * variables:,} cells, and the limit is {CELLS:,}. Use a sample of "
            "the people, or cut the longest follow-up short."
        )
