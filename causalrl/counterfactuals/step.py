"""One step of abduction, action and prediction. Training, audits and serving all use it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Schema
from causalrl.errors import ModelError
from causalrl.scm.equation import Equation, Values
from causalrl.scm.graph import PREVIOUS
from causalrl.scm.model import Draws


@dataclass
class Scene:
    """People at one step, as they are and as they would be.

    `factual` values are (draw, 1, person), and `others` are (draw, slot, person), where a draw
    axis may have length one. Slot s is the world s + 1 places after a person's own, in a ring.
    With as many slots as worlds, the last is the person's own world under an intervention.
    A node that `others` lacks is the same in every world.
    """

    schema: Schema
    world: Tensor
    slots: int
    factual: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def open(cls, schema: Schema, world: np.ndarray, slots: int) -> Scene:
        scene, codes = cls(schema, torch.tensor(world), slots), schema.world_codes.astype(float)
        ring = (np.arange(slots + 1)[:, None] + np.arange(schema.worlds)) % schema.worlds
        for name, levels in zip(schema.sensitive, codes.T, strict=True):
            values = torch.from_numpy(levels[ring].take(world, 1))[None]
            scene.factual[name] = values[:, :1]
            if slots:
                scene.others[name] = values[:, 1:]
        return scene

    def keep(self, people: np.ndarray) -> None:
        self.world = self.world[people]
        self.factual = {name: x[..., people] for name, x in self.factual.items()}
        self.others = {name: x[..., people] for name, x in self.others.items()}

    def tick(self) -> None:
        """Move on a step: the states and the action become the earlier ones."""
        for values in (self.factual, self.others):
            for name in (*self.schema.states, self.schema.action):
                values.pop(f"{name}{PREVIOUS}", None)
                if name in values:
                    values[f"{name}{PREVIOUS}"] = values.pop(name)

    def own(self, name: str) -> Tensor:
        """The value in a person's own world, after any intervention."""
        intervened = self.slots == self.schema.worlds and name in self.others
        return self.others[name][:, -1:] if intervened else self.factual[name]

    def worlds(self, name: str) -> Tensor:
        """(draw, world, person), with the worlds in their fixed order."""
        own, count = self.own(name), self.schema.worlds
        if name not in self.others:
            return own.expand(-1, count, -1)
        return in_order(own, self.others[name][:, : count - 1], self.world)

    def restore(self, name: str, worlds: Tensor) -> None:
        """Set a node from what `worlds` gave."""
        ring = _turned(worlds, self.world)
        self.factual[name], self.others[name] = ring[:, :1], ring[:, 1:]


def _turned(ring: Tensor, by: Tensor) -> Tensor:
    count = ring.shape[-2]
    table = (torch.arange(count)[:, None] + torch.arange(count)) % count
    return ring.gather(-2, table.index_select(1, by).expand(ring.shape))


def in_order(own: Tensor, others: Tensor, world: Tensor) -> Tensor:
    """Join (..., 1, person) and (..., slot, person) into (..., world, person)."""
    leading = tuple(map(max, own.shape[:-2], others.shape[:-2]))
    ring = torch.cat([x.expand(*leading, -1, -1) for x in (own, others)], -2)
    return _turned(ring, torch.where(world == 0, 0, ring.shape[-2] - world))


def _replayed(equation: Equation, parameters: Values, parents: Values, noise: Tensor) -> Tensor:
    if not noise.sum().isfinite():
        raise ModelError(
            f"The noise of {equation.name!r} is not finite for a recorded value. Look for a value "
            "outside its support or absurdly far in a tail, and in its mechanism for the log of a "
            "zero or a scale that can be negative."
        )
    values = equation.replay(parameters, parents, noise)
    if not values.sum().isfinite():
        raise ModelError(
            f"Replaying {equation.name!r} gave a value that is not finite. Its mechanism must work "
            "for every value that its parents can take in any world: look for the log of a zero, "
            "a scale that can be negative, or an exp that overflows."
        )
    return values


def _unchanged(scene: Scene, real: Values, theirs: Values) -> Tensor | None:
    """Where another world has the real world's parents, if it does anywhere."""
    same = torch.ones((), dtype=torch.bool)
    # Attributes are the smallest arrays, and they usually settle it.
    for name in sorted(real, key=lambda name: name not in scene.schema.sensitive):
        if theirs[name] is not real[name]:
            same = same & (theirs[name] == real[name])
            if not same.any():
                return None
    return same


def advance(
    draws: Draws,
    scene: Scene,
    nodes: tuple[str, ...],
    first: bool,
    observed: Values,
    fresh: Values,
    *,
    forced: Values | None = None,
    coupling: tuple[float, Mapping[str, Tensor]] | None = None,
) -> None:
    """Give these nodes their values in every world of the scene.

    A node's noise is abducted from what was `observed`. Where that is NaN or absent, it is
    `fresh`, so a simulation is a step at which nothing was observed. Other worlds take a `forced`
    value where it is not NaN. With `coupling`, they keep a share of the noise and add their own.
    """
    model, parameters = draws.model, draws.parameters
    for node in nodes:
        equation, noise, value = model.equation(node, first), fresh[node], observed.get(node)
        parents = {name: scene.factual[name] for name in equation.parents}
        differs = any(name in scene.others for name in equation.parents)
        gaps = None if value is None else value.isnan()
        if gaps is None or gaps.any():
            filled = _replayed(equation, parameters, parents, noise)
            value = filled if value is None or gaps is None else torch.where(gaps, filled, value)
        assert value is not None
        scene.factual[node] = value
        scene.others.pop(node, None)
        if differs:
            if gaps is not None:
                abducted = equation.abduct(parameters, parents, value, noise)
                noise = torch.where(gaps[..., None], noise, abducted) if gaps.any() else abducted
            if coupling:
                noise = coupling[0] * noise + coupling[1][node]
            theirs = {
                name: scene.own(name)
                if (name, node) in model.graph.permitted or name not in scene.others
                else scene.others[name]
                for name in equation.parents
            }
            replayed = _replayed(equation, parameters, theirs, noise)
            if (same := _unchanged(scene, parents, theirs)) is not None:
                # Exactly, or rounding could carry a value across a policy's threshold.
                replayed = torch.where(same, value, replayed)
            scene.others[node] = replayed.expand(-1, scene.slots, -1)
        if forced and node in forced:
            force(scene, node, forced[node])


def force(scene: Scene, node: str, values: Tensor) -> None:
    """Intervene in the other worlds, wherever `values` is not NaN."""
    natural = scene.others.get(node, scene.factual[node])
    scene.others[node] = torch.where(values.isnan(), natural, values).expand(-1, scene.slots, -1)
