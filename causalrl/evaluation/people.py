"""The simulated people behind value and deployed unfairness.

Each is modelled on a donor: an audited person of the same group, who lends their covariates, site,
time of entry and pattern of blanks. Every draw reweights the donors by the Bayesian bootstrap,
which carries the sample's own uncertainty, and picks among them by systematic resampling.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from causalrl._runtime.seeds import Stream, stream
from causalrl.data import Trajectories
from causalrl.data.schema import TIME
from causalrl.engine.simulation import Population
from causalrl.engine.step import Layer, Message
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.resampling import bootstrap_weights, units_of
from causalrl.inference.latent.imputation import complete
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy
from causalrl.policies.runner import PolicyRunner
from causalrl.policies.visit import Visit

_COMPLETIONS = 8
_COMPLETED_PEOPLE = 20_000


@dataclass(frozen=True)
class People(Layer):
    """Simulated people. As a layer, it gives them their `first` values."""

    population: Population
    shares: np.ndarray
    """Each group's share: (draw, world)."""
    donors: np.ndarray
    """Positions in the data: (draw, person)."""
    first: Mapping[str, np.ndarray]
    """The donors' baseline nodes and first states, (draw, person), unless the model draws them."""
    blanks: Mapping[str, np.ndarray]
    """For each state that has any, where a donor's is blank: (recorded person, step)."""

    def take(self, draws: slice) -> People:
        first = {name: x[draws] for name, x in self.first.items()}
        population = self.population.take(draws)
        return People(population, self.shares[draws], self.donors[draws], first, self.blanks)

    @property
    def weights(self) -> np.ndarray:
        """The share of the population that each person stands for: (draw, person)."""
        world = self.population.world
        return self.shares[:, world] / np.bincount(world)[world]

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages if worlds.step == 0 else ():
            if (values := self.first.get(message.node.name)) is not None:
                message.value = torch.from_numpy(values)[:, None]


class WithBlanks(PolicyRunner):
    """Asks a policy about simulated people, whose states are blank where their donors' are."""

    def __init__(self, policy: Policy, people: People) -> None:
        super().__init__([policy])
        self.people = people

    def visit(self, worlds: Worlds, others: bool) -> Visit:
        visit = super().visit(worlds, others)
        values = dict(visit.values)
        for state, blank in self.people.blanks.items():
            step = worlds.step
            recorded = blank.shape[1]
            if step >= recorded:  # Beyond the records, the later steps' pattern repeats.
                step = min(1 + (step - 1) % max(recorded - 1, 1), recorded - 1)
            values[state] = np.where(blank[self.people.donors.ravel(), step], np.nan, values[state])
        return replace(visit, values=values)


def groups_for(shares: np.ndarray, people: int) -> np.ndarray:
    """Groups in these `shares`, (draw, world), with enough of each to measure its spread."""
    usual = shares.mean(0)
    counts = np.maximum(np.round(usual * people), 4 * (usual > 0))
    return np.repeat(np.arange(len(usual)), counts.astype(int))


def _blanks(data: Trajectories, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Where each state is blank: (person, step). A visit that did not take place is no blank in
    use, so it takes the pattern of one that did, at that step and if possible in that group."""
    seen = np.where(data.exists(str(data.schema.action)), data.attended, data.present)
    blanks = {x: np.isnan(data.values[x]) & data.exists(x) & seen for x in data.schema.states}
    blanks = {state: blank[:, : data.horizon] for state, blank in blanks.items() if blank.any()}
    for step in range(data.horizon) if blanks else ():
        for group in np.unique(data.world[~seen[:, step]]) if seen[:, step].any() else ():
            members = data.world == group
            lenders = seen[:, step] & (members | ~seen[members, step].any())
            absent = members & ~seen[:, step]
            lent = rng.choice(np.flatnonzero(lenders), absent.sum())
            for blank in blanks.values():
                blank[absent, step] = blank[lent, step]
    return blanks


def _first_values(
    draws: Draws, data: Trajectories, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """The baseline nodes and first states: (completion, recorded person). If any is unknown, it is
    imputed under a few evenly spaced draws."""
    model = draws.model
    names = [x for x in (*model.baseline, *model.states) if model.nodes[x].exists(0)]

    def at_entry(values: np.ndarray) -> np.ndarray:
        return values[..., 0] if values.ndim == 3 else values

    known = {x: at_entry(data.values[x][None]) for x in names if x not in model.traits}
    if not model.traits and not any(np.isnan(x).any() for x in known.values()):
        return known
    count = int(np.clip(_COMPLETED_PEOPLE // len(data), 1, min(_COMPLETIONS, len(draws))))
    records = complete(draws.take(np.arange(count) * len(draws) // count), data, rng)
    return {name: at_entry(records.values[name].numpy()) for name in names}


def _systematic(masses: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Positions, in order, each about as often as its mass asks (Kitagawa 1996)."""
    reached = masses.cumsum()
    marks = (np.arange(count) + rng.random()) / count * reached[-1]
    return reached.searchsorted(marks).clip(max=len(masses) - 1)


def _donors(
    data: Trajectories, world: np.ndarray, order: np.ndarray, draws: int, seed: int, copies: int
) -> tuple[np.ndarray, np.ndarray]:
    """The donors, (draw, copy, person), and the groups' shares under the weights that picked them,
    (draw, world). Donors are picked evenly along `order`, and a person's copies get neighbours."""
    units = units_of(data)
    sizes = np.bincount(units, data.mass)
    places = {group: np.flatnonzero(world == group) for group in np.unique(world)}
    members = {group: order[data.world[order] == group] for group in places}
    donors = np.zeros((draws, copies, len(world)), int)
    shares = np.zeros((draws, data.schema.worlds))
    for draw in range(draws):
        rng = stream(
            seed, Stream.DONORS, draw
        )  # A draw's weights are the same in every simulation.
        masses = data.mass * bootstrap_weights(sizes, 1, rng)[0, units]
        shares[draw] = np.bincount(data.world, masses, data.schema.worlds) / masses.sum()
        for group, wanted in places.items():
            own = members[group] if len(members[group]) else order
            picked = own[_systematic(masses[own], copies * len(wanted), rng)]
            donors[draw][:, wanted] = picked.reshape(-1, copies).T
    return donors, shares


def people_like(
    data: Trajectories, draws: Draws, count: int, plan: Plan, *, mirrored: bool
) -> People:
    """About `count` people for each draw. If `mirrored` they are so many pairs, with the second
    of each pair in the second half."""
    rng = stream(plan.seed, Stream.POPULATION)
    copies = 1 + mirrored
    audited = plan.population == "audited"
    by_site = plan.population == "fitted" and units_of(data).max() + 1 < len(data)
    sizes = data.group_sizes[None]
    world = groups_for(sizes / sizes.sum() if audited else draws.shares, count)
    fixed = {TIME: data.start, **{name: data.values[name] for name in draws.model.fixed}}
    blanks = _blanks(data, stream(plan.seed, Stream.BLANKS))
    first = _first_values(draws, data, rng) if audited else {}
    donors = np.zeros((len(draws), copies * len(world)), int)
    shares = draws.shares
    if audited or by_site or blanks or any(np.ptp(x) for x in fixed.values()):
        # In this order neighbours are alike, which takes the noise out of the picking.
        keys = [x[0] for x in first.values()] + [*fixed.values()]
        keys += [blank.sum(1) for blank in blanks.values()]
        sites = [] if data.sites is None else [data.sites]
        order = np.lexsort([*sites, *keys][::-1])
        picked, resampled = _donors(data, world, order, len(draws), plan.seed, copies)
        donors = picked.reshape(len(draws), -1)
        shares = resampled if audited or by_site else shares
    given = {name: x[donors if np.ptp(x) else donors[:1]] for name, x in fixed.items()}
    turns = np.arange(len(draws))[:, None]
    first = {name: x[turns * len(x) // len(draws), donors] for name, x in first.items()}
    return People(Population(np.tile(world, copies), given), shares, donors, first, blanks)
