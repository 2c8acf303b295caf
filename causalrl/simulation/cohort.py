"""Simulated cohorts, as `Trajectories`."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from causalrl.data import Trajectories, limits
from causalrl.errors import CausalRLError, listing
from causalrl.policies.base import Policy, sample_actions
from causalrl.policies.visit import visit_of
from causalrl.scm.graph import TIME
from causalrl.scm.model import Draws
from causalrl.simulation.rollout import Population, Simulation


@torch.no_grad()
def simulate(
    draw: Draws,
    policy: Policy | None,
    who: int | Sequence[Any],
    horizon: int,
    like: Trajectories | None,
    rng: np.random.Generator,
    *,
    worlds: bool,
) -> list[Trajectories]:
    """The real cohort and, if asked, the same people in each world, with the same actions."""
    model, schema = draw.model, draw.model.schema
    people = int(who) if isinstance(who, Integral | int) else len(who)
    if people < 1 or not 1 <= horizon <= limits.STEPS:
        raise CausalRLError(f"Simulate at least one person, for 1 to {limits.STEPS:,} steps.")
    steps, copies = (
        horizon + (policy is not None or schema.reward_is_state),
        1 + worlds * schema.worlds,
    )
    limits.check_cells(people * copies, steps, len(schema.states) + len(schema.events))
    if isinstance(who, Integral | int):
        world = rng.choice(schema.worlds, people, p=draw.shares[0])
    else:
        world = pd.Index(schema.world_names).get_indexer(list(who))
        if (world < 0).any():
            raise CausalRLError(
                f"Each person's group must be one of {listing(schema.world_names, 30)}."
            )
    simulation = Simulation(draw, Population.like(model, like, world, 1, rng), rng, worlds=worlds)
    scene, ids, memory = simulation.scene, np.arange(people), None

    def read(name: str) -> np.ndarray:
        real = scene.factual[name][0]
        return (torch.cat([real, scene.worlds(name)[0]]) if worlds else real).numpy()

    values = {name: read(name) for name in schema.baseline}
    values |= {
        name: np.full((copies, people, steps), np.nan) for name in (*schema.states, *schema.events)
    }
    start, alive, present = (
        simulation.real(TIME)[0],
        np.ones(people, bool),
        np.zeros((people, steps), bool),
    )
    for step in range(steps):
        if step:
            simulation.move()
        present[:, step] |= alive
        for name in schema.states:
            values[name][:, present[:, step], step] = read(name)[:, present[:, step]]
        if step == horizon:
            break
        actions = None
        if policy is not None:
            probabilities, memory = policy._ask(visit_of(scene, step, ids, 1, others=False), memory)
            actions = sample_actions(probabilities, rng.random(people))[None]
        simulation.act(actions)
        for name in (name for name in schema.events if name in scene.factual):
            # Every world keeps the real follow-up, so it ends where the real one does.
            shown = read(name)[:1] if name == schema.terminal else read(name)
            values[name][:, alive, step] = shown[:, alive]
        if schema.layout == "outcome" and step + 1 < steps:
            present[:, step + 1] = alive  # There, a step's outcomes sit on the next row.
        alive = alive & (simulation.real(schema.terminal)[0] == 0)
    return [
        Trajectories(schema, ids, start, present, {n: x[k] for n, x in values.items()})
        for k in range(copies)
    ]
