"""Figures for everyone and for each group, as far as they may be published."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causalrl.auditing.findings import PolicyAudit, is_care, value_of
from causalrl.data import Trajectories
from causalrl.data.limits import FEWEST
from causalrl.evaluation.estimate import Estimate
from causalrl.report import disclosure

MOST_NAMED = 3


@dataclass(frozen=True)
class Group:
    """A group, or several that are shown as one because some have few people."""

    name: Any
    worlds: Sequence[int]
    members: np.ndarray

    @property
    def people(self) -> int:
        return int(self.members.sum())


def groups_of(data: Trajectories) -> list[Group]:
    """Every figure about a group's own people is for one of these, so that none can be set against
    another that differs from it by a few."""
    names = data.schema.world_names
    found = []
    for pool in disclosure.pools(data.world[:, None] == np.arange(len(names))):
        worlds = sorted(pool)
        name = names[worlds[0]] if len(pool) == 1 else " or ".join(str(names[k]) for k in worlds)
        name = name if len(pool) <= MOST_NAMED else f"{len(pool)} other groups"
        found.append(Group(name, worlds, np.isin(data.world, worlds)))
    return found


def hidden_among(groups: Sequence[Group], amounts: np.ndarray) -> np.ndarray:
    """Which figures to withhold: (everyone and then each group, part)."""
    overall = [disclosure.few(disclosure.headcount(part[:, None])) for part in amounts.T]
    return np.vstack([overall, disclosure.withheld([amounts[x.members] for x in groups])])


@dataclass(frozen=True)
class Breakdown:
    """How people, or their decisions, divide among some labels."""

    pools: Sequence[Sequence[int]]
    """The labels that each column stands for, the commonest first."""
    named: Sequence[bool]
    """Whether a column may go by its commonest label."""
    totals: np.ndarray
    """(everyone and then each group, column), with NaN where it is withheld."""
    shares: np.ndarray
    """The same as shares of each row, which are 0 if it has nothing."""

    @classmethod
    def of(
        cls, groups: Sequence[Group], amounts: np.ndarray, mass: np.ndarray | None = None
    ) -> Breakdown:
        """`amounts` are (person, label), and `mass` is how much each person counts."""
        pools = disclosure.pools(amounts)
        pooled = np.stack([amounts[:, pool].sum(1) for pool in pools], 1) * 1.0
        hidden = hidden_among(groups, pooled)
        weighed = pooled if mass is None else pooled * mass[:, None]
        totals = np.array([weighed.sum(0), *(weighed[x.members].sum(0) for x in groups)])
        shares = totals / totals.sum(1, keepdims=True).clip(min=1e-300)
        # To name the common label of a pool of six would say that the rare one has one person.
        named = [
            len(pool) == 1
            or (
                disclosure.headcount(amounts[:, pool[:1]]) >= FEWEST
                and disclosure.headcount(amounts[:, pool]) >= 2 * FEWEST - 1
            )
            for pool in pools
        ]
        return cls(pools, named, *(np.where(hidden, np.nan, x) for x in (totals, shares)))

    def names(self, labels: Sequence[Any]) -> list[Any]:
        """What each column is called. A label that few have may itself say who they are."""
        found = []
        for pool, named in zip(self.pools, self.named, strict=True):
            label = labels[pool[0]]
            found.append(label if len(pool) == 1 else f"{label} or rarer" if named else "other")
        return found

    def mixes(self, labels: Sequence[Any]) -> list[list[tuple[Any, float]]]:
        """Each column's name and share, for everyone and then for each group."""
        return [list(zip(self.names(labels), row, strict=True)) for row in self.shares]


def _by_person(data: Trajectories, chances: np.ndarray) -> np.ndarray:
    """From (decision, action) to (person, action)."""
    amounts = np.zeros((len(data), chances.shape[1]))
    np.add.at(amounts, np.nonzero(data.attended)[0], chances)
    return amounts


def recorded_actions(data: Trajectories, *, weighted: bool) -> Breakdown:
    taken = data.taken[data.attended]
    amounts = _by_person(data, taken[:, None] == np.arange(len(data.schema.actions)))
    return Breakdown.of(groups_of(data), amounts, data.mass if weighted else None)


def chosen_actions(audit: PolicyAudit) -> Breakdown:
    """What it chooses on the recorded histories."""
    data = audit.context.data
    if is_care(audit):
        return recorded_actions(data, weighted=True)
    amounts = _by_person(data, audit._chosen)
    # What everyone is told tells of nobody, however small a chance it gives.
    amounts = amounts / audit._chosen[audit._chosen > 0].min() if audit.constant else amounts
    return Breakdown.of(groups_of(data), amounts, data.mass)


def actions_in_use(audit: PolicyAudit) -> list[tuple[Any, float]]:
    """Each action's name and share in use. A simulated share may be all but a count of the records,
    so the actions that few people get there stay merged, unless they are common in use."""
    data, shares = audit.context.data, audit.action_shares.to_numpy()
    recorded = chosen_actions(audit)
    if is_care(audit):
        return recorded.mixes(data.schema.actions)[0]
    found = []
    for pool, name in zip(recorded.pools, recorded.names(data.schema.actions), strict=True):
        if (shares[pool] * len(data) >= 2 * FEWEST).all():
            found += [(data.schema.actions[k], shares[k]) for k in pool]
        else:
            found.append((name, shares[pool].sum()))
    return found


def parity(chosen: Breakdown) -> float | None:
    """The demographic parity gap among the groups as shown, unless it would give a cell back."""
    shares = chosen.shares[1:]
    shares = shares[shares.sum(1) != 0]
    if len(shares) < 2 or np.isnan(shares).any():
        return None
    return float(np.abs(shares[:, None] - shares).sum(-1).max() / 2)


def value_for(audit: PolicyAudit, group: Group) -> Estimate | None:
    """The policy's value for the group's own people, if it has any."""
    value_of(audit)
    if not (worlds := [k for k in group.worlds if k in audit._group_values]):
        return None
    weights = audit.context.data.group_sizes[worlds]
    draws = [audit._group_values[k].draws for k in worlds]
    return Estimate(np.average(draws, 0, weights if weights.any() else None))
