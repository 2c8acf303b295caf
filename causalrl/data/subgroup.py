"""The people whose first row meets a condition."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from causalrl.data.conditions import Variable, holds, parse, variables_of
from causalrl.data.trajectories import Trajectories
from causalrl.errors import DataError, listing, warn


@dataclass(frozen=True, eq=False)
class Subgroup:
    """Some of a cohort's people, and the condition that picked them."""

    text: str
    everyone: Trajectories
    members: np.ndarray
    """A mask of `everyone`."""
    reads: frozenset[str]
    """The columns that the condition names."""

    @classmethod
    def of(cls, data: Trajectories, text: str) -> Subgroup:
        """The people for whom the user's condition surely holds."""
        schema = data.schema
        variables = {name: Variable(name, schema.columns[name]) for name in schema.baseline}
        try:
            condition = parse(text, variables | schema.variables)
        except DataError as error:
            raise DataError(f"The condition in among= is wrong: {error}") from None
        known = data.known_at(0) | {name: data.values[name] for name in schema.baseline}
        reads = frozenset(variables_of(condition))
        if reads - known.keys():
            raise DataError(
                f"among= is about each person's first row, and nobody has "
                f"{listing(sorted(reads - known.keys()))} there. Name what is known at entry."
            )
        members = holds(condition, known)
        if not (members & data.attended.any(1)).any():
            raise DataError(f"Nobody who faced a decision has a first row with {text!r}. Widen it.")
        unknown = holds(condition, known, unknown=True) & ~members
        if unknown.any():
            warn(
                f"Left out {unknown.sum():,} people whose first row is too blank to tell whether "
                f"{text!r}: {listing(data.ids[unknown].tolist())}."
            )
        return cls(text, data, members, reads)
