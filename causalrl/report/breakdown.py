"""Figures for everyone and for each group, as far as they may be published."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from causalrl.auditing.findings import PolicyAudit, is_behaviour
from causalrl.data import Trajectories
from causalrl.data.limits import FEWEST
from causalrl.evaluation.estimate import Estimate
from causalrl.report.disclosure import few, headcount, pools, withheld

MOST_NAMED = 3
"""The most groups that a pool of them is named after."""

_DOSE_BANDS = 4

Mix = list[tuple[Any, float]]
"""The name and the share of each action."""


class Groups:
    """The groups as they are shown: those of few people are pooled with others.

    Every figure about a group's own people is for one of these, so that none can be set against
    another that differs from it by a few.
    """

    def __init__(self, data: Trajectories) -> None:
        names = data.schema.world_names
        self.worlds = list(map(sorted, pools(one_hot(data.world, len(names)))))
        """The worlds of each group's people."""
        self.members = np.array([np.isin(data.world, worlds) for worlds in self.worlds])
        """(group, person)."""
        self.rows = np.insert(self.members, 0, True, 0)
        """The people of each row of a table: (everyone and then each group, person)."""
        self.names: list[Any] = []
        for worlds in self.worlds:
            name = " or ".join(str(names[world]) for world in worlds)
            if len(worlds) > MOST_NAMED:
                name = f"{len(worlds)} other groups"
            self.names.append(name if worlds[1:] else names[worlds[0]])

    def hidden(self, amounts: np.ndarray) -> np.ndarray:
        """Which figures about (person, part) to withhold: (everyone and then each group, part)."""
        cells = withheld([amounts[members] for members in self.members])
        return np.vstack([few(headcount(amounts)), cells])


def one_hot(levels: np.ndarray, count: int) -> np.ndarray:
    """Whether each row has each of the levels 0, 1, 2...: (row, level). NaN has none."""
    return levels[:, None] == np.arange(count)


class Breakdown:
    """How people, or their decisions, divide among some labels, of which the rare are pooled.

    `amounts` are (person, label). If it is `weighted`, people count by their sampling weights.
    """

    def __init__(
        self, data: Trajectories, amounts: np.ndarray, labels: Sequence[Any], weighted: bool = False
    ) -> None:
        self.pools = pools(amounts)
        """The labels that each column stands for, the commonest first."""
        self.amounts = np.stack([amounts[:, pool].sum(1) for pool in self.pools], 1)
        """(person, column)."""
        self.commonest = [labels[pool[0]] for pool in self.pools]
        """The first label of each column."""
        self.names = self.commonest.copy()
        """What each column is called. A label that few have may itself say who they are."""
        self.named = len(self.pools)
        """How many columns go by a label. Only the last is a pool, and may be just 'other'."""
        pool = amounts[:, self.pools[-1]]
        if pool.shape[1] > 1:
            # To name the common label of a pool of six would say that the rare one has one person.
            if headcount(pool[:, 0]) >= FEWEST and headcount(pool.sum(1)) >= 2 * FEWEST - 1:
                self.names[-1] = f"{self.names[-1]} or rarer"
            else:
                self.names[-1] = "other"
                self.named -= 1
        groups = Groups(data)
        totals = (groups.rows * (data.mass if weighted else 1.0)) @ self.amounts
        self.totals = np.where(groups.hidden(self.amounts), np.nan, totals)
        """(everyone and then each group, column), with NaN where it is withheld."""
        self.shares = self.totals / totals.sum(1, keepdims=True).clip(min=1e-300)
        """The same as shares of each row, which are 0 if it has nothing."""

    def mix(self, row: int = 0) -> Mix:
        """Each column's name and share in a row, by default everyone's."""
        return list(zip(self.names, self.shares[row], strict=True))

    def parity(self) -> float | None:
        """The demographic parity gap: the largest total variation between two groups' shares.

        There is none if it would give back a cell that is withheld.
        """
        shares = self.shares[1:]
        shares = shares[shares.any(1)]
        if len(shares) < 2 or np.isnan(shares).any():
            return None
        return abs(shares[:, None] - shares).sum(-1).max() / 2


def counts(data: Trajectories, cells: np.ndarray) -> np.ndarray:
    """How much each person has of (decision, cell) amounts, unweighted: (person, cell)."""
    amounts = np.zeros((len(data), cells.shape[1]))
    np.add.at(amounts, np.nonzero(data.attended)[0], cells)
    return amounts


def bands(data: Trajectories) -> tuple[Sequence[Any], np.ndarray]:
    """What the actions are shown as: the names, and which each is in, (action, name). Many doses
    are put in a few bands that hold about as many of the records each."""
    column = data.schema.action_column
    count = len(column.options)
    if not column.marks or count <= _DOSE_BANDS + 1:
        return column.options, np.eye(count)
    places = column.nearest(data.taken[~np.isnan(data.taken)])
    levels = np.arange(1, _DOSE_BANDS) / _DOSE_BANDS
    ends = np.quantile(places if len(places) else range(count), levels, method="lower")
    ends = np.unique(ends.clip(max=count - 2)).astype(int)
    marks = [f"{x:g}" for x in column.marks]
    names = [f"{marks[ends[0]]} or less"]
    for before, last in pairwise(ends):
        names.append(marks[last] if last == before + 1 else f"{marks[before + 1]} to {marks[last]}")
    names.append(f"{marks[ends[-1] + 1]} or more")
    return names, 1.0 * one_hot(ends.searchsorted(range(count)), len(names))


def _actions(data: Trajectories, probabilities: np.ndarray, weighted: bool) -> Breakdown:
    """The breakdown of the probabilities (decision, action)."""
    names, members = bands(data)
    return Breakdown(data, counts(data, probabilities @ members), names, weighted)


def recorded_actions(data: Trajectories, weighted: bool = True) -> Breakdown:
    taken = data.schema.action_column.nearest(data.taken[data.attended])
    return _actions(data, one_hot(taken, len(data.schema.actions)), weighted)


def chosen_actions(audit: PolicyAudit) -> Breakdown:
    """What the policy chooses on the recorded histories."""
    if is_behaviour(audit):
        return recorded_actions(audit.context.data)
    chosen = audit._chosen
    if audit.constant:  # What everyone is told tells of nobody, however small its probability.
        chosen = chosen / chosen[chosen > 0].min()
    return _actions(audit.context.data, chosen, weighted=True)


def actions_in_use(audit: PolicyAudit) -> Mix:
    """Each action's name and share in use. A simulated share may be all but a count of the records,
    so the actions that few people get there stay merged, unless they are common in use."""
    recorded = chosen_actions(audit)
    if is_behaviour(audit):
        return recorded.mix()
    data = audit.context.data
    names, members = bands(data)
    shares = audit.action_shares.to_numpy() @ members
    mix = []
    for pool, name in zip(recorded.pools, recorded.names, strict=True):
        if shares[pool].min() * len(data) >= 2 * FEWEST:
            mix += [(names[k], shares[k]) for k in pool]
        else:
            mix.append((name, shares[pool].sum()))
    return mix


def value_for(
    values: Mapping[int, Estimate], data: Trajectories, worlds: Sequence[int]
) -> Estimate | None:
    """The mean of the groups' values, or gains, over the people of these worlds, if any."""
    worlds = [world for world in worlds if world in values]
    if not worlds:
        return None
    weights = data.group_sizes[worlds]
    draws = [values[world].draws for world in worlds]
    return Estimate(np.average(draws, 0, weights if weights.any() else None))
