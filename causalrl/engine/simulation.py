"""Simulated people: the case in which nothing is observed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from causalrl.data import Schema, Trajectories, limits
from causalrl.data.schema import TIME
from causalrl.engine.layers import Decide, FreshNoise
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, DataError, listing, warn
from causalrl.model.model import Draws, Model


@dataclass(frozen=True)
class Population:
    """Who is simulated: each person's group, and their covariates and first time by draw."""

    world: np.ndarray
    given: Mapping[str, np.ndarray]

    @classmethod
    def like(
        cls,
        model: Model,
        data: Trajectories | None,
        world: np.ndarray,
        draws: int,
        rng: np.random.Generator,
    ) -> Population:
        """Give each person the baseline of someone of their group in the data."""
        if data is None:
            if model.fixed:
                raise DataError(f"Pass data, to take the covariates {listing(model.fixed)} from.")
            source = {TIME: np.zeros(1)}
        else:
            source = {TIME: data.start, **{name: data.values[name] for name in model.fixed}}
        donors = np.zeros((1, len(world)), int)
        if data is not None and any(np.ptp(values) for values in source.values()):
            donors = np.zeros((draws, len(world)), int)
            for group in np.unique(world):
                members, wanted = np.flatnonzero(data.world == group), world == group
                members = members if len(members) else np.arange(len(data))
                mass = data.mass[members]
                probabilities = None if data.weights is None else mass / mass.sum()
                donors[:, wanted] = rng.choice(members, (draws, wanted.sum()), p=probabilities)
        return cls(world, {name: values[donors] for name, values in source.items()})

    def take(self, draws: slice) -> Population:
        return replace(
            self, given={name: x[draws] if len(x) > 1 else x for name, x in self.given.items()}
        )

    def worlds(self, draws: Draws, *, others: bool) -> Worlds:
        return Worlds.in_ring(
            draws, self.world, self.given, (draws.model.schema.worlds - 1) * others
        )


def within_stages(schema: Schema, horizon: int) -> int:
    if not schema.finite or horizon <= (stages := schema.horizon or 0):
        return horizon
    warn(f"The study ends after {stages} decisions, so the horizon is {stages}, and not {horizon}.")
    return stages


@torch.no_grad()
def simulate(
    draw: Draws,
    decide: Decide,
    who: int | Sequence[Any],
    horizon: int,
    like: Trajectories | None,
    *,
    others: bool,
) -> list[Trajectories]:
    """The real cohort and, if asked, the same people in each world, with the same actions.

    Several draws each have so many people, in one cohort.
    """
    rng = decide.rng
    model, schema = draw.model, draw.model.schema
    people = int(who) if isinstance(who, Integral | int) else len(who)
    if people < 1 or not 1 <= horizon <= limits.STEPS:
        raise CausalRLError(f"Simulate at least one person, for 1 to {limits.STEPS:,} steps.")
    horizon = within_stages(schema, horizon)
    steps = horizon + (schema.action is not None or schema.reward_is_state)
    copies = 1 + others * schema.worlds
    limits.check_cells(people * copies, steps, len(schema.states) + len(schema.events))
    if isinstance(who, Integral | int):
        world = rng.choice(schema.worlds, people, p=draw.shares[0])
    else:
        world = pd.Index(schema.world_names).get_indexer(list(who))
        if (world < 0).any():
            raise CausalRLError(
                f"Each person's group must be one of {listing(schema.world_names, 30)}."
            )
    worlds = Population.like(model, like, world, len(draw), rng).worlds(draw, others=others)
    people *= len(draw)

    def read(name: str) -> np.ndarray:
        real = worlds.real(name, np.nan).reshape(1, -1)
        # Every world keeps the real follow-up, so it ends where the real one does.
        differs = others and name != schema.terminal
        return np.concatenate([real, worlds.everywhere(name)[0]]) if differs else real

    shown = (*schema.states, *schema.timing)
    names = (*shown, *schema.events)
    values = {name: np.full((copies, people, steps), np.nan) for name in names}
    present = np.zeros((people, steps), bool)
    for step in run(worlds, [decide, FreshNoise(rng)], steps, decisions=horizon):
        alive = worlds.alive.ravel()
        present[:, step] |= alive
        for name in (x for x in names if schema.exists(x, step) or x not in schema.standing):
            rows = present[:, step] if name in shown else alive
            values[name][:, rows, step] = read(name)[:, rows]
        if schema.layout == "outcome" and step + 1 < steps:
            present[:, step + 1] = alive  # There, a step's outcomes sit on the next row.
    values |= {name: read(name) for name in schema.baseline}
    ids, start = np.arange(people), worlds.start.expand(len(draw), 1, -1).flatten().numpy()
    sites = values[schema.cluster][0].astype(int) if schema.cluster else None
    return [
        Trajectories(schema, ids, start, present, {n: x[k] for n, x in values.items()}, None, sites)
        for k in range(copies)
    ]
