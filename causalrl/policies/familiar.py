"""What a policy's training data were like, so that it can say when it is shown something else."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from causalrl.data import Schema, Trajectories
from causalrl.data.grid import time_name
from causalrl.data.suspects import MISSING_CODES
from causalrl.errors import listing, warn

_RARE = 0.05
_REBUILD = "Include the earlier rows. For decide(), give the last memory, or those rows as past=."


def _outward(low: float, high: float) -> tuple[float, float]:
    """To two digits of the width, so that a saved policy repeats nobody's value."""
    unit = 10.0 ** (math.floor(math.log10(high - low or abs(high) or 1)) - 1)
    return math.floor(low / unit + 1e-6) * unit, math.ceil(high / unit - 1e-6) * unit


def _whose(ids: np.ndarray) -> str:
    known = [x for x in dict.fromkeys(ids.tolist()) if x is not None]
    return f" for {'the people' if len(known) > 1 else 'person'} {listing(known, 3)}" * bool(known)


def warn_of_lost_history(ids: np.ndarray, sign: str) -> None:
    warn(
        f"The history may be lost{_whose(ids)}: {sign}. The policy starts afresh. If there were "
        f"earlier visits, that is not the decision that was audited, and may be unfair. {_REBUILD}"
    )


@dataclass(frozen=True)
class Entry:
    """When people had their first row, in model time."""

    usual: float
    """All but the `late` share had entered by then."""
    late: float
    latest: float
    closed: float | None = None
    """If people kept coming, as on a calendar: when the records end. Times after it say nothing."""

    @classmethod
    def of(cls, data: Trajectories) -> Entry:
        start, first = data.start, float(data.start.min())
        usual, end = np.quantile(start, 1 - _RARE, method="higher"), data.times[data.present].max()
        usual, latest = (
            _outward(first, x)[1] if x > first else first for x in (usual, start.max())
        )
        closed = _outward(first, end)[1] if (start == first).mean() < 0.5 else None
        return cls(usual, float((start > usual + 1e-6).mean()), latest, closed)

    def doubtful(self, start: np.ndarray) -> np.ndarray:
        """Who comes later than anyone did, or later than usual if too many do."""
        late = (start > self.usual + 1e-6) & (self.closed is None or start <= self.closed)
        many = (
            stats.binom.sf(late.sum() - 1, len(start), self.late) <= _RARE if late.any() else False
        )
        return late & (many | (start > self.latest + 1e-6))


@dataclass(frozen=True)
class Familiar:
    ranges: Mapping[str, Sequence[float]]
    """The least and the most of each numeric state and covariate."""
    entry: Entry | None
    """None if everyone had a single row."""

    @classmethod
    def of(cls, data: Trajectories) -> Familiar:
        schema, ranges = data.schema, {}
        for name in (*schema.covariates, *schema.states, *schema.timing):
            known = data.values[name][~np.isnan(data.values[name])]
            if schema.columns[name].levels is None and len(known):
                ranges[name] = _outward(known.min(), known.max())
        return cls(ranges, Entry.of(data) if data.horizon > 1 else None)

    def check_values(self, ids: np.ndarray, values: Mapping[str, Any]) -> None:
        """Warn of a value that is half the range beyond it, or beyond it and a code for missing."""
        for name, (low, high) in self.ranges.items():
            cells = np.reshape(values[name], (len(ids), -1))
            beyond = np.maximum(low - cells, cells - high)
            far = beyond > (high - low) / 2
            if (outside := beyond > 0).any():
                signed = (cells < 0) & (low >= 0)
                far |= (
                    outside & np.isin(cells, MISSING_CODES) & (signed | (beyond > (high - low) / 5))
                )
            if far.any():
                warn(
                    f"{name!r} is {listing(np.unique(cells[far]).tolist(), 3)}"
                    f"{_whose(ids[far.any(1)])}, far outside the training data ({low:.4g} to "
                    f"{high:.4g}), so the decision is a guess. If it means missing, leave it blank."
                )

    def check_starts(self, schema: Schema, ids: np.ndarray, start: np.ndarray, lone: bool) -> None:
        """`start` is the time of each first row. They are `lone` if nobody has a second."""
        if (entry := self.entry) is None:
            return
        if (late := entry.doubtful(start)).any():
            first = f"{schema.time} {time_name(schema, start[late][0])}"
            warn_of_lost_history(ids[late], f"it begins at {first}, after the usual time of entry")
        elif lone and (schema.counted or (entry.closed is not None and start.max() > entry.closed)):
            warn_of_lost_history(ids, "nobody has more than one row")
