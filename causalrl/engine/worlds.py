"""People at one step, as they are and as they would be in other worlds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.data.schema import ELAPSED, STAGE, TIME
from causalrl.kernels import rings
from causalrl.model.equation import Equation
from causalrl.model.model import Draws
from causalrl.model.nodes import Phase

Key = tuple[str, int]
"""A node and a lag."""


def ring(n_others: int, worlds: int) -> np.ndarray:
    """For each group, its own world and so many that follow it: (1 + n_others, group)."""
    return (np.arange(1 + n_others)[:, None] + np.arange(worlds)) % worlds


class Worlds:
    """The values that the coming steps can read.

    Every other world is an intervention on the factual one. `factual` values are (draw, 1, person),
    and `others` are (draw, world, person), where a draw axis may have length one. A node that
    `others` lacks is the same in every world, and one that both lack is absent.
    """

    def __init__(
        self,
        draws: Draws,
        group: np.ndarray,
        given: Mapping[str, np.ndarray],
        interventions: Mapping[str, np.ndarray],
    ) -> None:
        """`given` holds the factual attributes, the fixed covariates and the first time, by person
        or (draw, person). `interventions` set baseline nodes in the other worlds: (world, person).
        """
        self.draws, self.model, self.schema = draws, draws.model, draws.model.schema
        self.group = np.array(group, np.int64)
        self.step = -1
        self.n_others = max(map(len, interventions.values()), default=0)
        self.people = np.arange(len(group))
        """The positions of those who are still followed."""
        self.kept: np.ndarray | None = None
        """Which of the previous step's people they are, if not all."""
        self.alive = np.ones((len(draws), len(group)), bool)
        """Whose process had not ended before this step, in the factual world: (draw, person)."""
        self.order = self.schema.states
        """The order in which the states keep their quantiles, where the copula differs by world."""
        values = {name: torch.tensor(x).reshape(-1, 1, len(group)) for name, x in given.items()}
        self.start = self._visited = values.pop(TIME)
        self.factual: dict[Key, Tensor] = {(name, 0): x for name, x in values.items()}
        self.others: dict[Key, Tensor] = {
            (name, 0): torch.from_numpy(x)[None] for name, x in interventions.items() if len(x)
        }

    @classmethod
    def in_ring(
        cls, draws: Draws, group: np.ndarray, given: Mapping[str, np.ndarray], n_others: int
    ) -> Worlds:
        """People whose factual world is one of the model's, and so need not be run twice.

        Their other worlds are those that follow their own in the model's list, in a ring. With as
        many others as there are worlds, the last is their own again, for a further intervention.
        """
        order = ring(n_others, draws.model.schema.worlds)
        levels = {name: x[order].take(group, 1) for name, x in draws.model.worlds.items()}
        own = {name: x[0] for name, x in levels.items()}
        return cls(draws, group, {**given, **own}, {name: x[1:] for name, x in levels.items()})

    @classmethod
    def of(cls, draws: Draws, data: Trajectories, n_others: int | None = None) -> Worlds:
        """Recorded people before their first step, by default in every other world too."""
        given = {TIME: data.start, **{name: data.values[name] for name in draws.model.fixed}}
        n_others = data.schema.worlds - 1 if n_others is None else n_others
        return cls.in_ring(draws, data.world, given, n_others)

    def __len__(self) -> int:
        return len(self.people)

    def keep(self, kept: np.ndarray | None) -> None:
        self.kept = kept
        if kept is not None:
            places = np.flatnonzero(kept)

            def among(values: Tensor) -> Tensor:
                return torch.from_numpy(values.numpy().take(places, -1))

            self.people, self.group = self.people[places], self.group[places]
            self.alive = self.alive[:, places]
            self.start, self._visited = among(self.start), among(self._visited)
            self.factual = {key: among(x) for key, x in self.factual.items()}
            self.others = {key: among(x) for key, x in self.others.items()}

    def tick(self) -> None:
        """Move on a step: each value gets one lag older, and goes once nothing reads it."""
        nodes, depths = self.model.nodes, self.model.depths
        for key in self.factual.keys() & self.model.endings:
            self.alive = self.alive & (self.factual[key].numpy(force=True)[:, 0] <= 0)
        self.factual, self.others = (
            {
                (name, lag + moves): x
                for (name, lag), x in values.items()
                if not (moves := nodes[name].phase != Phase.BASELINE) or lag < depths[name]
            }
            for values in (self.factual, self.others)
        )
        self.set_step(self.step + 1)

    def set_step(self, step: int) -> None:
        self.step, clock = step, self.schema.clock
        self.factual[TIME, 0] = self._visited if clock.irregular else self.start + step * clock.step
        self.factual[STAGE, 0] = self.start.new_full((1, 1, 1), step).expand(1, 1, len(self))

    def arrive(self) -> None:
        """Move an irregular clock on by the gap that this step has been given."""
        if (gap := self.factual.get((ELAPSED, 0))) is not None:
            self.factual[TIME, 0] = self._visited = self._visited + gap

    @property
    def waited(self) -> Any:
        """The units of time since the first step, for a discount: steps, unless irregular."""
        irregular = self.schema.clock.irregular
        return (self._visited - self.start)[:, 0].numpy() if irregular else self.step

    def known(self, view: Callable[[Key], Tensor]) -> dict[str, Any]:
        """What a condition may read now, in the worlds whose values `view` gives."""
        schema, last = self.schema, (str(self.schema.action), 1)
        names = (*schema.covariates, *schema.states, *schema.timing)
        values = {name: view((name, 0)).numpy() for name in names if (name, 0) in self.factual}
        before = view(last) if last in self.others else self.factual.get(last, self.start)
        return schema.known_at(self.step, values, self.factual[TIME, 0].numpy(), before.numpy())

    def elsewhere(self, key: Key) -> Tensor:
        """The other worlds' values, or the one that they all share."""
        return self.others.get(key, self.factual[key])

    def parents_elsewhere(self, equation: Equation) -> dict[str, Tensor]:
        """What an equation reads in the other worlds. A permitted edge passes on the real value."""
        permitted = self.model.graph.permitted
        return {
            name: self.own(key) if (name, equation.node) in permitted else self.elsewhere(key)
            for name, key in equation.parents.items()
        }

    def real(self, name: str | None, absent: float = 0.0) -> np.ndarray:
        """A node's factual values, (draw, person), or `absent` if it has none at this step."""
        values = self.factual.get((str(name), 0)) if name else None
        shape = len(self.draws), len(self)
        return np.broadcast_to(absent if values is None else values.numpy()[:, 0], shape)

    def own(self, key: Key) -> Tensor:
        """The value in a person's own world, after any intervention."""
        intervened = self.n_others == self.schema.worlds and key in self.others
        return self.others[key][:, -1:] if intervened else self.factual[key]

    def everywhere(
        self, name: str, lag: int = 0, absent: float = torch.nan, out: np.ndarray | None = None
    ) -> Tensor:
        """(draw, world, person), with the worlds in their fixed order. It is written to `out`,
        (world, draw, person), if that is given."""
        key, count = (name, lag), self.schema.worlds
        if key in self.others and key in self.factual:
            own, others = self.own(key).double().numpy(), self.others[key].double().numpy()
            out = np.empty((count, max(len(own), len(others)), len(self))) if out is None else out
            rings.to_order(own, others, self.group, out)
            return torch.from_numpy(out.swapaxes(0, 1))
        found = self.own(key) if key in self.factual else self.start.new_full((1, 1, 1), absent)
        if out is None:
            return found.expand(-1, count, len(self))
        out[:] = found.numpy()[:, 0]
        return torch.from_numpy(out.swapaxes(0, 1))

    def restore(self, key: Key, values: np.ndarray) -> None:
        """Set a node from what `everywhere` gave, or from one value for all worlds."""
        rotated = np.empty((values.shape[1], len(values), len(self)))
        alike = rings.to_ring(np.asarray(values, float), self.group * (len(rotated) > 1), rotated)
        # Particles agree on what was recorded, and the work on that is then done once.
        self.factual[key] = torch.from_numpy(rotated[0, : 1 if alike else None, None])
        if len(rotated) > 1:
            self.others[key] = torch.from_numpy(rotated[1:].swapaxes(0, 1))


def in_order(own: np.ndarray, others: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Join answers, (draw, 1 or slot, person, action), into (action, draw, world, person)."""
    out = np.empty((own.shape[-1], 1 + others.shape[1], max(len(own), len(others)), len(group)))
    own, others = np.asarray(own, float), np.asarray(others, float)
    for action, found in enumerate(out):
        rings.to_order(own[..., action], others[..., action], group, found)
    return out.swapaxes(1, 2)
