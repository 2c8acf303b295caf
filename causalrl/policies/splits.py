"""From scikit-learn's trees to conditions on the records, and from those to words."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from causalrl.constants.work import MAX_SPLIT_LABELS
from causalrl.data import Schema
from causalrl.data.conditions import Condition
from causalrl.data.schema import STAGE
from causalrl.errors import listing

Known = Mapping[str, np.ndarray]
"""What a condition may read, by name."""


def levels_of(schema: Schema, name: str) -> tuple:
    """The labels of a variable that a condition reads, or none if it is a number."""
    if name == schema.last_action:
        return schema.levels(schema.action)
    return () if name == STAGE else schema.levels(name)


def shortest(below: float, above: float, cut: float) -> float:
    """The number with the fewest digits that is over `below` and at most `above`, by rounding that
    or a `cut` between them. It reads well, and is nobody's own value."""
    if below < 0 <= above:
        return 0.0
    rounded = (float(f"{x:.{digits}g}") for digits in range(1, 16) for x in (above, cut))
    return next((x for x in rounded if below < x <= above), float(above))


class Splits:
    """A `table` for a tree to split, (row, column): an indicator for each label, and for numbers
    their ranks, which keep their digits in the tree's single precision."""

    def __init__(self, known: Known, labelled: Mapping[str, bool]) -> None:
        self._columns: list[tuple] = []
        """Each column's variable, with its level or with its distinct values in order."""
        table = []
        for name, values in known.items():
            if labelled[name]:
                codes, counts = np.unique(values[values >= 0], return_counts=True)
                for code in codes[np.argsort(-counts)[:MAX_SPLIT_LABELS]].tolist():
                    self._columns.append((name, code))
                    table.append(values == code)
            else:
                blank = np.isnan(values)
                ranked = np.unique(values[~blank])
                self._columns.append((name, ranked))
                table.append(np.where(blank, np.nan, ranked.searchsorted(values)))
        self.table = np.column_stack(table).astype(float)

    def sides(self, column: int, rank: float) -> tuple[Condition, Condition] | None:
        """What holds on the left and on the right of a split. One on blanks gives None."""
        name, values = self._columns[column]
        if np.isscalar(values):
            equal = "in", name, (values,)
            return ("not", equal), equal
        if rank >= len(values) - 1:
            return None
        below, above = values[int(rank) :][:2]
        cut = shortest(below, above, (below + above) / 2)
        return ("<", name, cut), (">=", name, cut)


def in_words(schema: Schema, condition: Condition) -> str:
    """One side of a split as a clause, such as "'age' is at least 70"."""
    negated = condition[0] == "not"
    kind, name, constant = condition[1] if negated else condition
    if name == STAGE and constant == 1:
        return "it is not the first step" if kind == ">=" else "it is the first step"
    previous = "the previous action, if any," if negated else "the previous action"
    subject = {STAGE: "the step", schema.last_action: previous}.get(name, repr(name))
    if kind == "in":
        levels = levels_of(schema, name)
        either = " or ".join(listing([levels[k] if levels else k]) for k in map(int, constant))
        return f"{subject} is {'not ' if negated else ''}{either}"
    return f"{subject} is {'below' if kind == '<' else 'at least'} {constant:.15g}"
