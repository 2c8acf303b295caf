"""How far a policy's decisions move when groups exchange what every world holds fixed.

Covariates, the time of entry and the pattern of blanks are the same in all of a person's worlds. A
policy that tells the group from them would score as fair, however it combines them. So some people
are given those of donors from each group in turn, and the policy is asked about each version.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalrl._runtime.shortcuts import allowance
from causalrl.data import Trajectories
from causalrl.data.schema import ELAPSED
from causalrl.engine.layers import Do, FreshNoise, Recorded
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.errors import listing
from causalrl.evaluation.checks.check import Effect
from causalrl.model.copula import Copula
from causalrl.model.model import Draws
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy, answers

_VERSIONS, _ROUNDS = 1200, 3
MOST_CHANGED = 0.05


@dataclass(frozen=True)
class Exchange:
    """The same people, many times over, each time with something of a donor's."""

    what: str
    data: Trajectories
    """Flattened from (donors' group, half of that group, round, person)."""
    groups: np.ndarray
    sizes: np.ndarray

    def effects(self, policy: Policy) -> Iterator[Effect]:
        """For each group of donors against the rest: the change in the actions' shares, and the
        change for each person, with its direction from one half and its size from the other."""
        shape, names = (len(self.groups), 2, _ROUNDS, -1), self.data.schema.world_names
        counted = self.data.attended.reshape(*shape, self.data.steps)[0, 0, 0]
        probabilities = answers(policy, self.data) * self.data.attended[..., None]
        probabilities = probabilities.reshape(*shape, *probabilities.shape[1:]) / max(
            counted.sum(1).mean(), 1e-9
        )
        totals = probabilities.sum(-2)
        variance = (totals - totals.mean((0, 1, 2))).var((1, 2, 3)).max(-1)
        variance /= np.minimum(self.sizes, totals[0, ..., 0].size)
        for k, group in enumerate(self.groups[: 1 if len(self.groups) == 2 else None]):
            weights = -self.sizes / (self.sizes.sum() - self.sizes[k])
            weights[k] = 1
            one, other = np.tensordot(weights, probabilities.mean(2), 1)
            overall = np.abs((one + other).sum(1).mean(0)).sum() / 4
            personal = (np.sign(one) * other + np.sign(other) * one).sum((1, 2)).mean() / 4
            size = float(max(overall, personal))
            words = (
                f"{size:.1%} of the decisions change when people are given {self.what} of the "
                f"group {names[group]!r}, and not of another (the limit is {MOST_CHANGED:.0%})"
            )
            yield size, float(np.sqrt(weights**2 @ variance)), MOST_CHANGED, words


def with_given(
    centre: Draws, records: Records, given: dict[str, np.ndarray], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """These values, and the states that they would have led to in each person's own world."""
    data = records.data
    worlds = Worlds.of(replace(centre, copula=Copula.independent(centre.model.states)), data, 1)
    worlds.others.clear()
    states = {name: data.values[name].copy() for name in data.schema.states}
    layers = (
        Recorded(records),
        FreshNoise(rng),
        Do({name: x.reshape(len(x), -1) for name, x in given.items()}),
    )
    for step in run(worlds, layers, data.lengths, outcomes=False):
        for name, values in states.items():
            if (moved := worlds.others.get((name, 0))) is not None:
                values[worlds.people, step] = moved[0, 0].numpy() + 0 * values[worlds.people, step]
    return states | given


def exchanges(
    centre: Draws, records: Records, held: Sequence[str], rng: np.random.Generator
) -> dict[str, list[Exchange]]:
    """Those that these data call for, by the name of their check. The `held` covariates are
    exchanged together."""
    model, data, found = centre.model, records.data, dict[str, list[Exchange]]()
    groups = np.flatnonzero(np.bincount(data.world) > 1)
    if len(groups) < 2:
        return found
    count = min(max(allowance(_VERSIONS) // (len(groups) * 2 * _ROUNDS), 20), len(data))
    members = [rng.permutation(np.flatnonzero(data.world == group)) for group in groups]
    halves = (half for own in members for half in np.array_split(own, 2))
    donors = np.concatenate([rng.permutation(np.resize(x, _ROUNDS * count)) for x in halves])
    people = np.tile(rng.permutation(len(data))[:count], len(donors) // count)
    copies = records.take(people)

    def add(check: str, what: str, **changes: object) -> None:
        version = replace(copies.data, **changes)  # type: ignore[arg-type]
        sizes = np.array([len(own) for own in members], float)
        found.setdefault(check, []).append(Exchange(what, version, groups, sizes))

    if held:
        changed = with_given(centre, copies, {n: data.values[n][donors] for n in held}, rng)
        add(
            "proxies",
            f"the covariates ({listing(held, 4)})",
            values={**copies.data.values, **changed},
        )
    if np.ptp(data.start):
        add("record keeping", "the times of entry", start=data.start[donors])
    if data.schema.clock.irregular and (again := data.lengths[donors, None] - 1).any():
        gaps = data.values[ELAPSED][
            donors[:, None], (np.arange(data.steps) - 1) % again.clip(min=1) + 1
        ]
        gaps = (
            np.where(np.isnan(gaps), copies.data.values[ELAPSED], gaps)
            + 0 * copies.data.values[ELAPSED]
        )
        changed = with_given(centre, copies, {ELAPSED: gaps}, rng)
        add("record keeping", "the gaps between visits", values={**copies.data.values, **changed})
    if gapped := [state for state in model.states if records.gaps(state).any()]:
        # A donor who was followed for less long lends the same pattern again.
        cells = donors[:, None], np.arange(data.steps) % data.lengths[donors, None]
        blank = {
            state: np.where(records.gaps(state)[cells], np.nan, copies.values[state][0].numpy())
            for state in gapped
        }
        add("record keeping", "the blanks", values={**copies.data.values, **blank})
    return found
