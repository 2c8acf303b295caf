"""From scikit-learn's trees to conditions on the records, and from those to words."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from causalrl.data import Schema
from causalrl.data.conditions import Condition
from causalrl.data.schema import STAGE
from causalrl.errors import listing

_MOST_LABELS = 30

Known = Mapping[str, np.ndarray]


def levels_of(schema: Schema, name: str) -> tuple:
    if name == schema.last_action:
        return schema.actions
    return () if name == STAGE else schema.columns[name].levels or ()


def shortest(below: float, above: float, cut: float) -> float:
    """The number with the fewest digits that is over `below` and at most `above`. It reads well,
    and is nobody's own."""
    if below < 0 <= above:
        return 0.0
    rounded = (float(f"{x:.{digits}g}") for digits in range(1, 16) for x in (above, cut))
    return next((x for x in rounded if below < x <= above), float(above))


class Splits:
    """A table for a tree to split: an indicator for each label, and for numbers their ranks, which
    keep their digits in the tree's single precision."""

    def __init__(self, known: Known, labelled: Mapping[str, bool]) -> None:
        self.columns: list[tuple[str, float | None]] = []
        for name, values in known.items():
            codes, counts = np.unique(values[values >= 0], return_counts=True)
            common = codes[np.argsort(-counts)[:_MOST_LABELS]].tolist()
            self.columns += [(name, code) for code in common] if labelled[name] else [(name, None)]
        self.ranked = {n: np.unique(x[~np.isnan(x)]) for n, x in known.items() if not labelled[n]}
        table = [
            known[name] == code
            if code is not None
            else np.where(
                np.isnan(known[name]), np.nan, self.ranked[name].searchsorted(known[name])
            )
            for name, code in self.columns
        ]
        self.table = np.column_stack(table).astype(float)

    def sides(self, column: int, rank: float) -> tuple[Condition, Condition] | None:
        """What holds on the left and on the right. A split on blanks says nothing of values."""
        name, code = self.columns[column]
        if code is not None:
            return ("not", ("in", name, (code,))), ("in", name, (code,))
        if rank >= len(self.ranked[name]) - 1:
            return None
        below, above = self.ranked[name][int(rank) : int(rank) + 2]
        cut = shortest(below, above, (below + above) / 2)
        return ("<", name, cut), (">=", name, cut)


def in_words(schema: Schema, condition: Condition) -> str:
    negated = condition[0] == "not"
    kind, name, constant = condition[1] if negated else condition
    subject = {STAGE: "the step", schema.last_action: "the previous action"}
    if negated and name == schema.last_action:
        subject[name] += ", if any,"
    if name == STAGE and constant == 1:
        return f"it is {'not ' * (kind == '>=')}the first step"
    if kind == "in":
        levels = levels_of(schema, name)
        labels = [levels[int(k)] if levels else int(k) for k in constant]
        either = " or ".join(listing([label]) for label in labels)
        return f"{subject.get(name, repr(name))} is {'not ' * negated}{either}"
    sign = "below" if kind == "<" else "at least"
    return f"{subject.get(name, repr(name))} is {sign} {constant:.15g}"
