"""Simulated people: the case in which nothing is observed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from causalrl.data import Schema, Trajectories, limits
from causalrl.data.schema import TIME
from causalrl.engine.layers import Decide, FreshNoise
from causalrl.engine.step import run
from causalrl.engine.worlds import Arrays, Worlds, given_in
from causalrl.errors import CausalRLError, DataError, listing, warn
from causalrl.model.model import Draws, Model


@dataclass(frozen=True)
class Population:
    """The people who are simulated."""

    world: np.ndarray
    """Each person's group: (person,)."""
    given: Arrays
    """Their fixed covariates and their first time: (1 or draw, person)."""

    @classmethod
    def like(
        cls,
        model: Model,
        data: Trajectories | None,
        world: np.ndarray,
        draws: int,
        rng: np.random.Generator,
    ) -> Population:
        """Give each person the baseline of a donor: someone of their group in the data."""
        if data is None and model.fixed:
            raise DataError(f"Pass data, to take the covariates {listing(model.fixed)} from.")
        given = {TIME: np.zeros(1)} if data is None else given_in(model, data)
        donors = np.zeros((1, len(world)), int)
        if data is not None and any(map(np.ptp, given.values())):
            donors = donors.repeat(draws, 0)
            for group in np.unique(world):
                members = np.flatnonzero((data.world == group) | (group not in data.world))
                weights = data.mass[members]
                probabilities = None if data.weights is None else weights / weights.sum()
                wanted = world == group
                donors[:, wanted] = rng.choice(members, (draws, wanted.sum()), p=probabilities)
        return cls(world, {name: values[donors] for name, values in given.items()})

    def take(self, draws: slice) -> Population:
        """The people of some of the draws."""
        given = {name: x[draws] if len(x) > 1 else x for name, x in self.given.items()}
        return Population(self.world, given)

    def worlds(self, draws: Draws, *, others: bool) -> Worlds:
        """The people before their first step: in the factual world and, if asked, the others."""
        n_others = draws.model.schema.other_worlds if others else 0
        return Worlds.in_ring(draws, self.world, self.given, n_others)


def within_stages(schema: Schema, horizon: int) -> int:
    """The horizon, cut with a warning to the decisions that the study has."""
    stages = schema.horizon or 0
    if not schema.finite or horizon <= stages:
        return horizon
    warn(f"The study ends after {stages} decisions, so the horizon is {stages}, and not {horizon}.")
    return stages


@torch.no_grad()
def simulate(
    draws: Draws,
    decide: Decide,
    who: int | Collection,
    horizon: int,
    like: Trajectories | None,
    *,
    others: bool,
) -> list[Trajectories]:
    """The factual cohort and, if asked, the same people in each world, with the same actions.

    `who` is a number of people, or each person's group. Several draws each have so many people, in
    one cohort. Covariates come from people `like` these.
    """
    rng = decide.rng
    model = draws.model
    schema = model.schema
    people = len(who) if isinstance(who, Collection) else who
    if people < 1 or not 1 <= horizon <= limits.STEPS:
        raise CausalRLError(f"Simulate at least one person, for 1 to {limits.STEPS:,} steps.")
    horizon = within_stages(schema, horizon)
    steps = horizon + 1 if model.action or schema.reward_is_state else horizon
    copies = 1 + schema.worlds if others else 1
    limits.check_cells(people * copies, steps, len(schema.states + schema.events))
    if isinstance(who, Collection):
        world = pd.Index(schema.world_names).get_indexer(list(who))
    else:
        world = rng.choice(schema.worlds, people, p=draws.shares[0])
    if (world < 0).any():
        raise CausalRLError(
            f"Each person's group must be one of {listing(schema.world_names, 30)}."
        )
    worlds = Population.like(model, like, world, len(draws), rng).worlds(draws, others=others)
    people *= len(draws)
    start = worlds.real(TIME).flatten()

    def read(name: str) -> np.ndarray:
        """A node's values at the step in hand: (copy, person)."""
        factual = worlds.real(name, np.nan).reshape(1, -1)
        # Every world keeps the factual follow-up, so it ends where the factual one does.
        differs = others and name != schema.terminal
        return np.concatenate([factual, worlds.everywhere(name)[0]]) if differs else factual

    shown = schema.states + schema.timing
    values = {name: np.full((copies, people, steps), np.nan) for name in shown + schema.events}
    present = np.zeros((people, steps), bool)
    for step in run(worlds, [decide, FreshNoise(rng)], steps, decisions=horizon):
        alive = worlds.alive.ravel()
        present[:, step] |= alive
        for name, column in values.items():
            # A value that only stands is not written down again.
            if name in model.nodes and model.nodes[name].exists(step):
                rows = present[:, step] if name in shown else alive
                column[:, rows, step] = read(name)[:, rows]
        if schema.layout == "outcome" and step + 1 < steps:
            present[:, step + 1] = alive  # There, a step's outcomes sit on the next row.
    values |= {name: read(name) for name in schema.baseline}
    ids = np.arange(people)
    sites = values[schema.cluster][0].astype(int) if schema.cluster else None
    return [
        Trajectories(schema, ids, start, present, {n: x[k] for n, x in values.items()}, sites=sites)
        for k in range(copies)
    ]
