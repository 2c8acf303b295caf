"""Following recorded people through every world, a step at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.counterfactuals.step import Scene, advance, force
from causalrl.scm.graph import TIME
from causalrl.scm.model import Draws
from causalrl.scm.panel import Panel


@dataclass(frozen=True)
class Moment:
    """A step of a walk. The scene is only valid until the next one."""

    step: int
    people: np.ndarray
    """The positions in the data of those still followed."""
    kept: np.ndarray | None
    """Which of the previous step's people they are, if not all."""
    scene: Scene


def noise_for(
    draws: Draws,
    nodes: tuple[str, ...],
    first: bool,
    shape: tuple[int, ...],
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """Fresh noise, with the states' correlated as they are in people."""
    noise = draws.fresh(nodes, first, shape, rng)
    return draws.correlated(noise, first) if nodes == draws.model.states else noise


def loosened(
    draws: Draws,
    nodes: tuple[str, ...],
    first: bool,
    scene: Scene,
    shared: float,
    rng: np.random.Generator,
) -> tuple[float, dict[str, Tensor]] | None:
    """The coupling under which any two worlds' noises have correlation `shared`."""
    if shared == 1:
        return None
    common, own = (
        noise_for(draws, nodes, first, (len(draws), slots, len(scene.world)), rng)
        for slots in (1, scene.slots)
    )
    return shared, {n: (1 - shared) ** 0.5 * (shared**0.5 * common[n] + own[n]) for n in nodes}


def walk(
    draws: Draws,
    panel: Panel,
    rng: np.random.Generator,
    *,
    lengths: np.ndarray | None = None,
    outcomes: bool = True,
    shared: float = 1.0,
    forced: Mapping[str, np.ndarray] | None = None,
    choose: Callable[[Moment], Tensor] | None = None,
) -> Iterator[Moment]:
    """Yield each step, with its states, action and outcomes in all worlds.

    People are followed for `lengths` steps; any beyond their records are simulated. `forced`
    holds (person, step) values to set, and `choose` gives the other worlds actions of their own.
    """
    model, data, action = draws.model, panel.data, draws.model.schema.action
    lengths, forced = data.lengths if lengths is None else lengths, forced or {}
    slots = data.schema.worlds - (not forced and choose is None)
    scene, people = Scene.open(model.schema, data.world, slots), np.arange(len(data))

    def recorded(name: str, step: int) -> Tensor:
        values = panel.values[name]
        if values.ndim == 3:
            values = values[..., step] if step < data.steps else values[..., 0] * torch.nan
        return values[:, None, people]

    def setting(name: str, step: int) -> Tensor:
        return torch.from_numpy(forced[name][None, None, people, step])

    def proceed(nodes: tuple[str, ...], step: int) -> None:
        observed = {node: recorded(node, step) for node in nodes}
        equations = [model.equation(node, step == 0) for node in nodes]
        determined = all(e.rule.exact and e.rule.width == 1 for e in equations)
        if determined and not any(values.isnan().any() for values in observed.values()):
            fresh = dict.fromkeys(nodes, torch.zeros(1, 1, 1, 1, dtype=torch.float64))
        else:
            fresh = noise_for(draws, nodes, step == 0, (len(draws), 1, len(people)), rng)
        coupling = loosened(draws, nodes, step == 0, scene, shared, rng)
        settings = {node: setting(node, step) for node in nodes if node in forced}
        advance(draws, scene, nodes, step == 0, observed, fresh, forced=settings, coupling=coupling)

    for name in model.fixed:
        scene.factual[name] = recorded(name, 0)
        if name in forced:
            force(scene, name, setting(name, 0))
    proceed(model.baseline, 0)
    for step in range(int(lengths.max())):
        followed = lengths[people] > step
        kept = None if followed.all() else followed
        if kept is not None:
            people = people[kept]
            scene.keep(kept)
        scene.tick()
        scene.factual[TIME] = torch.from_numpy(data.start[people] + step * model.schema.clock.step)[
            None, None
        ]
        proceed(model.states, step)
        moment = Moment(step, people, kept, scene)
        if action:
            # Gaps were imputed, so a blank is a last row, whose outcomes nobody reads.
            scene.factual[action] = recorded(action, step).nan_to_num()
            if choose:
                force(scene, action, choose(moment))
            elif action in forced:
                force(scene, action, setting(action, step))
        if outcomes:
            proceed(model.outcomes, step)
        yield moment
