"""The simulated people behind value and deployed unfairness.

Each is modelled on a donor: an audited person of the same group, who lends their covariates, site,
time of entry and pattern of blanks. Every draw reweights the donors by the Bayesian bootstrap,
which carries the sample's own uncertainty, and picks among them by systematic resampling.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from causalrl._runtime.seeds import Stream, stream
from causalrl.constants.work import (
    MAX_COMPLETED_DONORS,
    MAX_DONOR_COMPLETIONS,
    MIN_SIMULATED_PER_GROUP,
)
from causalrl.data import Trajectories
from causalrl.engine.simulation import Population
from causalrl.engine.step import Layer, Message
from causalrl.engine.worlds import Worlds, given_in
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.resampling import bootstrap_weights, units_of
from causalrl.inference.latent.imputation import complete
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy
from causalrl.policies.runner import PolicyRunner
from causalrl.policies.visit import Visit


@dataclass(frozen=True)
class People(Layer):
    """Simulated people under some draws. As a layer, it gives them their `first` values."""

    draws: Draws
    """With each group's share, (draw, world), as it is among the people whom these stand for."""
    population: Population
    donors: np.ndarray
    """Positions in the data: (draw, person)."""
    first: dict[str, np.ndarray]
    """The donors' baseline nodes and first states, (draw, person), unless the model draws them."""
    blanks: dict[str, np.ndarray]
    """For each column that has any, where a donor's is blank: (recorded person, step)."""

    def take(self, which: slice) -> People:
        first = {name: values[which] for name, values in self.first.items()}
        population = self.population.take(which)
        return People(self.draws.take(which), population, self.donors[which], first, self.blanks)

    @property
    def weights(self) -> np.ndarray:
        """The share of the population that each person stands for: (draw, person)."""
        world = self.population.world
        return self.draws.shares[:, world] / np.bincount(world)[world]

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages:
            if worlds.step == 0 and message.node.name in self.first:
                message.value = torch.from_numpy(self.first[message.node.name][:, None])


class WithBlanks(PolicyRunner):
    """Asks a policy about simulated people, whose states are blank where their donors' are."""

    def __init__(self, policy: Policy, people: People) -> None:
        super().__init__([policy])
        self.people = people

    def visit(self, worlds: Worlds, others: bool) -> Visit:
        visit = super().visit(worlds, others)
        values = dict(visit.values)
        for state, blank in self.people.blanks.items():
            # Beyond the records, the pattern after the first step repeats.
            later = blank.shape[1] - 1
            step = 1 + (worlds.step - 1) % later if worlds.step and later else 0
            values[state] = np.where(blank[self.people.donors.ravel(), step], np.nan, values[state])
        return replace(visit, values=values)


def groups_for(shares: np.ndarray, people: float) -> np.ndarray:
    """The groups of about so many people, in order, in the mean of these (draw, world) shares."""
    usual = shares.mean(0)
    counts = np.maximum(np.round(usual * people), MIN_SIMULATED_PER_GROUP * (usual > 0))
    return np.arange(len(usual)).repeat(counts.astype(int))


def _blanks(data: Trajectories, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Where each column is blank: (person, step). A visit that did not take place is no blank
    in use, so it takes the pattern of one that did, at that step and if possible in that group."""
    seen = np.where(data.exists(str(data.schema.action)), data.attended, data.present)
    blanks = {x: np.isnan(data.values[x]) & data.exists(x) & seen for x in data.schema.states}
    blanks = {state: blank[:, : data.horizon] for state, blank in blanks.items() if blank.any()}
    for step, came in enumerate(seen.T[: data.horizon]):
        if not blanks or not came.any():
            continue
        for group in np.unique(data.world[~came]):
            members = data.world == group
            lenders = came & members if came[members].any() else came
            absent = members & ~came
            lent = rng.choice(np.flatnonzero(lenders), absent.sum())
            for blank in blanks.values():
                blank[absent, step] = blank[lent, step]
    return blanks | {x: np.isnan(data.values[x])[:, None] for x in data.schema.incomplete}


def _first_values(draws: Draws, data: Trajectories, seed: int) -> dict[str, np.ndarray]:
    """The baseline nodes and first states: (completion, recorded person). If any is unknown, it is
    imputed under a few evenly spaced draws."""
    model = draws.model
    first = *model.baseline, *model.states, *model.latent_states
    names = [name for name in first if model.nodes[name].exists(0)]
    if not model.latent:
        recorded = {name: np.atleast_2d(data.values[name].T)[:1] for name in names}
        if not np.isnan([*recorded.values()]).any():
            return recorded
    count = np.clip(MAX_COMPLETED_DONORS // len(data), 1, min(MAX_DONOR_COMPLETIONS, len(draws)))
    spaced = draws.take(np.arange(count) * len(draws) // count)
    completed = complete(spaced, data, stream(seed, Stream.POPULATION)).values
    return {name: np.atleast_3d(completed[name])[..., 0] for name in names}


def people_like(
    data: Trajectories, draws: Draws, count: float, plan: Plan, *, mirrored: bool
) -> People:
    """About `count` people for each draw, who stand for the plan's population.

    If `mirrored` they are so many pairs, with the second of each pair in the second half. Donors
    are picked by systematic resampling (Kitagawa 1996) along an order in which neighbours are
    alike, which takes the noise out of the picking. The two of a pair get neighbours.
    """
    copies = 2 if mirrored else 1
    units = units_of(data)
    audited = plan.population == "audited"
    reweighted = audited or (plan.population == "fitted" and units.max() + 1 < len(data))
    world = groups_for(data.group_sizes[None] / data.mass.sum() if audited else draws.shares, count)
    fixed = given_in(draws.model, data)
    blanks = _blanks(data, stream(plan.seed, Stream.BLANKS))
    first = _first_values(draws, data, plan.seed) if audited else {}
    picks = np.zeros((len(draws), copies, len(world)), int)
    shares = draws.shares.copy()
    if reweighted or blanks or any(map(np.ptp, fixed.values())):
        keys = [] if data.sites is None else [data.sites]
        keys += [values[0] for values in first.values()]
        keys += fixed.values()
        keys += [blank.sum(1) for blank in blanks.values()]
        order = np.lexsort(keys[::-1])
        sizes = np.bincount(units, data.mass)
        pools = [(world == group, order[data.world[order] == group]) for group in np.unique(world)]
        for draw in range(len(draws)):
            rng = stream(plan.seed, Stream.DONORS, draw)  # The same in every simulation.
            weights = data.mass * bootstrap_weights(sizes, 1, rng)[0, units]
            if reweighted:
                shares[draw] = np.bincount(data.world, weights, data.schema.worlds) / weights.sum()
            for places, members in pools:
                pool = members if len(members) else order
                reached = weights[pool].cumsum()
                wanted = copies * places.sum()
                marks = (np.arange(wanted) + rng.random()) / wanted * reached[-1]
                picked = pool.take(reached.searchsorted(marks), mode="clip")
                picks[draw][:, places] = picked.reshape(-1, copies).T
    donors = picks.reshape(len(draws), -1)
    given = {name: x[donors if np.ptp(x) else donors[:1]] for name, x in fixed.items()}
    turns = np.arange(len(draws))[:, None]
    first = {name: x[turns * len(x) // len(draws), donors] for name, x in first.items()}
    population = Population(np.tile(world, copies), given)
    return People(replace(draws, shares=shares), population, donors, first, blanks)
