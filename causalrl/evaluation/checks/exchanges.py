"""How far a policy's decisions move when groups exchange what every world holds fixed.

Covariates, the time of entry and the pattern of blanks are the same in all of a person's worlds. A
policy that tells the group from them would score as fair, however it combines them. So some people
are given those of donors from each group in turn, and the policy is asked about each version.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from causalrl._runtime.shortcuts import allowance
from causalrl.data import Trajectories
from causalrl.data.schema import ELAPSED
from causalrl.engine.layers import Do
from causalrl.engine.worlds import Worlds
from causalrl.errors import listing
from causalrl.evaluation.checks.check import Effect, by_group
from causalrl.evaluation.checks.sample import CheckedSample
from causalrl.model.copula import Copula
from causalrl.policies.protocol import Policy, answers

EXCHANGED_VERSIONS = 1200  #: work
"""The versions of people, in all, who are given a donor's covariates, entry time or blanks."""

MIN_EXCHANGED_PEOPLE = 20  #: work
"""The people who are given donors' covariates, however many groups there are."""

EXCHANGE_ROUNDS = 3  #: work
"""The donors that each person gets from each half of each group."""

EXCHANGE_LIMIT = 0.05  #: check
"""The share of decisions that may change with the group whose covariates or records one has."""


def intervened(sample: CheckedSample, given: dict[str, np.ndarray]) -> Trajectories:
    """The sample's data with these values, and with the states that they would have led to in
    each person's own world. A blank state stays blank."""
    data = sample.data
    independent = replace(sample.centre, copula=Copula.independent(sample.model.states))
    worlds = Worlds.of(independent, data, 1)
    worlds.others.clear()
    states = {name: data.values[name].copy() for name in data.schema.states}
    setting = Do({name: values.reshape(len(data), -1) for name, values in given.items()})
    for step in sample.retrace(worlds, setting):
        for name, values in states.items():
            if (name, 0) in worlds.others:
                moved = worlds.others[name, 0][0, 0].numpy()
                values[worlds.people, step] = moved + 0 * values[worlds.people, step]
    return replace(data, values={**data.values, **states, **given})


class Exchanges:
    """Some people, many times over, each time with something of a donor's.

    `covariates` and `record_keeping` map the words for what was exchanged to a cohort whose people
    are flattened from (donors' group, half of that group, round, person). They hold only what
    varies in these data. The `held` covariates are exchanged together.
    """

    def __init__(self, sample: CheckedSample, held: Collection[str]) -> None:
        data = sample.data
        rng = sample.rng
        self.covariates: dict[str, Trajectories] = {}
        self.record_keeping: dict[str, Trajectories] = {}
        self.groups = {
            group: np.flatnonzero(members) for group, members in by_group(data) if members.sum() > 1
        }
        if len(self.groups) < 2:
            return
        versions = len(self.groups) * 2 * EXCHANGE_ROUNDS
        count = min(max(allowance(EXCHANGED_VERSIONS) // versions, MIN_EXCHANGED_PEOPLE), len(data))
        halves = [
            half
            for members in self.groups.values()
            for half in np.array_split(rng.permutation(members), 2)
        ]
        donors = np.ravel([rng.permutation(np.resize(x, EXCHANGE_ROUNDS * count)) for x in halves])
        people = np.tile(rng.permutation(len(data))[:count], versions)
        copies = replace(sample, records=sample.records.take(people))
        lengths = data.lengths[donors, None]
        steps = np.arange(data.steps)
        if held:
            given = {name: data.values[name][donors] for name in held}
            self.covariates[f"the covariates ({listing(held, 4)})"] = intervened(copies, given)
        if np.ptp(data.start):
            self.record_keeping["the times of entry"] = replace(
                copies.data, start=data.start[donors]
            )
        # A donor who was followed for less long lends the same gaps, or the same blanks, again.
        if data.schema.clock.irregular and lengths.max() > 1:
            own = copies.data.values[ELAPSED]
            lent = data.values[ELAPSED][
                donors[:, None], (steps - 1) % (lengths - 1).clip(min=1) + 1
            ]
            given = {ELAPSED: np.where(np.isnan(lent + own), own, lent)}
            self.record_keeping["the gaps between visits"] = intervened(copies, given)
        blanked = {}
        for state in sample.model.states:
            blank = sample.records.gaps(state)
            if blank.any():
                lent = blank[donors[:, None], steps % lengths]
                blanked[state] = np.where(lent, np.nan, copies.records.values[state][0])
        if blanked:
            values = {**copies.data.values, **blanked}
            self.record_keeping["the blanks"] = replace(copies.data, values=values)

    def effects(self, policy: Policy, cohorts: dict[str, Trajectories]) -> Iterator[Effect]:
        """The share of decisions that change with donors from each group, against the rest.

        It is the larger of two total variations: between the actions' overall shares, and between
        each person's answers. The latter takes its direction from one half of the donors and its
        size from the other, so that noise does not add to it.
        """
        sizes = np.array([len(members) for members in self.groups.values()])
        for what, data in cohorts.items():
            # (group, half, round, person, step, answer), for an average person's decision.
            probabilities = answers(policy, data) * data.attended[..., None]
            probabilities /= max(data.attended.sum(1).mean(), 1e-9)
            probabilities = probabilities.reshape(
                len(sizes), 2, EXCHANGE_ROUNDS, -1, *probabilities.shape[1:]
            )
            totals = probabilities.sum(-2)
            variance = (totals - totals.mean((0, 1, 2))).var((1, 2, 3)).max(-1)
            variance /= sizes.clip(max=len(data) / len(sizes))
            for k, group in enumerate(list(self.groups)[: 1 if len(sizes) == 2 else None]):
                contrast = -sizes / (sizes.sum() - sizes[k])
                contrast[k] = 1
                one, other = np.tensordot(contrast, probabilities.mean(2), 1)
                overall = abs((one + other).sum(1).mean(0)).sum()
                personal = (np.sign(one) * other + np.sign(other) * one).sum((1, 2)).mean()
                size = max(overall, personal) / 4
                words = (
                    f"{size:.1%} of the decisions change when people are given {what} of the "
                    f"group {group!r}, and not of another (the limit is {EXCHANGE_LIMIT:.0%})"
                )
                yield Effect(size, np.sqrt(contrast**2 @ variance), EXCHANGE_LIMIT, words)
