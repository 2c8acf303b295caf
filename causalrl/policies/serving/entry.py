"""When people entered a policy's training data, which tells a newcomer from a lost history."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats

from causalrl.data import Clock, Trajectories
from causalrl.data.limits import FEWEST
from causalrl.policies.serving.coarse import highest_of_several, rounded_up

_STRAGGLERS = 0.05
_CHANCE = 1e-3
_TIED = 1e-6


def _too_many(count: int, people: int, share: float) -> bool:
    """Whether chance cannot explain the count, even at twice the share that training had."""
    return bool(stats.binom.sf(count - 1, people, min(2 * share, 1)) < _CHANCE)


@dataclass(frozen=True)
class Entry:
    """When people had their first row, in model time."""

    first: float
    """Entry began then, so a row that is no later has none before it."""
    usual: float
    """All but the `late` share had entered by then."""
    late: float
    crowd: float
    """The largest share that entered at any one time after the `first`."""
    closed: float | None = None
    """If people kept coming, as on a calendar: when the records end. Times after it say nothing."""

    @classmethod
    def of(cls, data: Trajectories) -> Entry:
        starts = data.start
        ends = data.times[np.arange(len(data)), data.lengths - 1]
        first = -highest_of_several(-starts)
        width = highest_of_several(ends) - first

        def coarse(time: float, among: np.ndarray) -> float:
            shared = (among == time).sum() >= FEWEST
            return time if shared else rounded_up(time, width if width > 0 else 1.0)

        def share(count: int) -> float:
            return min(max(count, FEWEST) / len(data), 1.0) if count else 0.0

        usual = max(highest_of_several(starts), first)
        if (starts <= first).mean() >= 0.5:
            usual = min(usual, float(np.quantile(starts, 1 - _STRAGGLERS, method="higher")))
            usual = coarse(usual, starts)
            closed = None
        else:
            # The last few to enter came after `usual`, by about as much as a few people take.
            usual += (usual - first) * max(_STRAGGLERS, 3 * FEWEST / len(data))
            usual = coarse(usual, starts)
            closed = max(coarse(highest_of_several(ends), ends), usual)
        first = coarse(first, starts)
        together = np.unique(starts[starts > first + _TIED], return_counts=True)[1]
        late = share(int((starts > usual + _TIED).sum()))
        return cls(first, usual, late, share(int(together.max(initial=1))), closed)

    @classmethod
    def presumed(cls, clock: Clock) -> Entry:
        """With no training data to go by: numbers count from 0 or 1, and anyone may enter later."""
        return cls(clock.step if clock.origin is None else 0.0, np.inf, 0.0, 1.0)

    def could_follow_a_visit(self, starts: np.ndarray) -> np.ndarray:
        return starts > self.first + _TIED

    def after_the_records(self, starts: np.ndarray) -> np.ndarray:
        """Who comes at a time of which the training data say nothing."""
        return starts > (np.inf if self.closed is None else self.closed + _TIED)

    def too_late(self, starts: np.ndarray) -> np.ndarray:
        """Who comes after the usual time, unless they are a few among many, as in training."""
        late = (starts > self.usual + _TIED) & ~self.after_the_records(starts)
        if late.all() or not late.any():
            return late
        return late & _too_many(late.sum(), len(starts), self.late)

    def cut_off(self, starts: np.ndarray) -> np.ndarray:
        """Who begins in a crowd at the table's earliest time, as in an extract of recent rows."""
        earliest = (starts == starts.min()) & self.could_follow_a_visit(starts)
        later = np.unique(starts[~earliest], return_counts=True)[1]
        if earliest.sum() < max(FEWEST, 2 * later.max(initial=0)):
            return np.zeros(len(starts), bool)
        return earliest & _too_many(earliest.sum(), len(starts), self.crowd)
