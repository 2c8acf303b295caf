"""People at one step, as they are and as they would be in other worlds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Schema, Trajectories
from causalrl.data.schema import STAGE, TIME
from causalrl.engine.prescriptions import padded
from causalrl.kernels import rings
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model

Key = tuple[str, int]
"""A node and a lag."""

Arrays = Mapping[str, np.ndarray]
"""Arrays by the names of nodes, with people on one axis."""


def ring(n_others: int, schema: Schema) -> np.ndarray:
    """For each group, its own world and so many that follow it: (1 + n_others, group).

    After all of the `other_worlds`, the next is the real one again.
    """
    places = np.arange(1 + n_others) % (1 + schema.other_worlds)
    return (places[:, None] + np.arange(schema.worlds)) % schema.worlds


def given_in(model: Model, data: Trajectories) -> Arrays:
    """What every world takes from the data, (person,): the first time, the fixed covariates, and
    for the real world any numeric attributes."""
    return {TIME: data.start} | {name: data.values[name] for name in model.given}


class Worlds:
    """The values that the coming steps can read: the state of a run.

    Every other world is an intervention on the factual one. `factual` values are (draw, 1, person),
    and `others` are (draw, world, person), where a draw axis may have length one. A node that
    `others` lacks is the same in every world, and one that `factual` lacks is absent.
    """

    def __init__(
        self,
        draws: Draws,
        group: np.ndarray,
        given: Arrays,
        interventions: Arrays,
    ) -> None:
        """People before their first step.

        `given` holds the factual attributes, the fixed covariates and the first time, by person
        or (draw, person). `interventions` set baseline nodes in the other worlds: (world, person).
        """
        self.draws = draws
        self.model = draws.model
        self.schema = draws.model.schema
        self.step = -1
        self.n_others = max(map(len, interventions.values()), default=0)
        """The number of worlds beside the factual one."""
        self.group = np.array(group, np.int64)
        """Each person's factual world, as a position among the model's."""
        self.people = np.arange(len(group))
        """The positions of those who are still followed."""
        self.kept: np.ndarray | None = None
        """Which of the previous step's people they are, if not all."""
        self.alive = np.ones((len(draws), len(group)), bool)
        """Whose process had not ended before this step, in the factual world: (draw, person)."""
        self.order = self.schema.states
        """The order in which the states keep their quantiles, where the copula differs by world."""
        self.factual = {
            (name, 0): torch.tensor(x).reshape(-1, 1, len(group)) for name, x in given.items()
        }
        self.others = {
            (name, 0): torch.from_numpy(x)[None] for name, x in interventions.items() if len(x)
        }
        self.start = self.factual[TIME, 0]
        """The time of each person's first step."""

    @classmethod
    def in_ring(cls, draws: Draws, group: np.ndarray, given: Arrays, n_others: int) -> Worlds:
        """People whose other worlds are those that follow their group in the model's list, in a
        ring. With labels alone, the group is the real world, which need not be run twice. With a
        numeric attribute, people keep their own values, and their group is the last of the others.

        One more than all the others is the real world again, for a further intervention.
        """
        schema = draws.model.schema
        order = ring(n_others, schema)
        factual = dict(given)
        interventions = {}
        for name, values in draws.model.worlds.items():
            factual.setdefault(name, values[group])
            interventions[name] = values[order[1:]].take(group, 1)
            interventions[name][schema.other_worlds :] = np.atleast_2d(factual[name])[0]
        return cls(draws, group, factual, interventions)

    @classmethod
    def of(cls, draws: Draws, data: Trajectories, n_others: int | None = None) -> Worlds:
        """Recorded people before their first step, by default in every other world too."""
        n_others = data.schema.other_worlds if n_others is None else n_others
        return cls.in_ring(draws, data.world, given_in(draws.model, data), n_others)

    def __len__(self) -> int:
        return len(self.people)

    # Moving on.

    def keep(self, kept: np.ndarray | None) -> None:
        """Go on with only the people in this mask, (person,), or with all."""
        self.kept = kept
        if kept is not None:
            places = np.flatnonzero(kept)

            def among(values: Tensor) -> Tensor:
                return torch.from_numpy(values.numpy().take(places, -1))

            self.people = self.people[places]
            self.group = self.group[places]
            self.alive = self.alive[:, places]
            self.start = among(self.start)
            self.factual = {key: among(x) for key, x in self.factual.items()}
            self.others = {key: among(x) for key, x in self.others.items()}

    def resample(self, ancestors: Tensor) -> None:
        """Give the people the values that they have in other draws: (draw, person)."""
        index = ancestors[:, None]

        def inherited(values: Tensor) -> Tensor:
            return (
                values.gather(0, index.expand(-1, values.shape[1], -1))
                if len(values) > 1
                else values
            )

        self.factual = {key: inherited(x) for key, x in self.factual.items()}
        self.others = {key: inherited(x) for key, x in self.others.items()}

    def copy(self) -> Worlds:
        """Worlds that can go on from here, and leave these as they are."""
        other = copy.copy(self)
        other.factual = dict(self.factual)
        other.others = dict(self.others)
        return other

    def tick(self) -> None:
        """Move on a step, and note whose process the last one ended."""
        for (name, lag), values in self.factual.items():
            if self.model.nodes[name].ends and not lag:
                self.alive = self.alive & (values.numpy(force=True)[:, 0] <= 0)
        self.factual = self._older(self.factual)
        self.others = self._older(self.others)
        self.set_step(self.step + 1)

    def _older(self, values: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """The values a step later: each is one lag older, and goes once nothing reads it."""
        older = {}
        for (name, lag), x in values.items():
            if not self.model.nodes[name].has_past:
                older[name, 0] = x
            elif lag < self.model.depths[name]:
                older[name, lag + 1] = x
        return older

    def set_step(self, step: int) -> None:
        """Set the clock to this step. An irregular one waits at the last visit for the gap."""
        self.step = step
        self.factual[STAGE, 0] = self.start.new_tensor(step).expand(1, 1, len(self))
        if not self.schema.clock.irregular:
            self.factual[TIME, 0] = self.start + step * self.schema.clock.step

    def set_others(self, key: Key, values: Tensor) -> None:
        """Give a node these values in the other worlds: (draw, 1 or world, person)."""
        self.others[key] = values.expand(-1, self.n_others, -1)

    def restore(self, key: Key, values: np.ndarray) -> None:
        """Set a node from what `remembered` gave, or from one value for all worlds."""
        differs = values.shape[1] > 1
        apart = differs and bool(self.schema.graded)
        rotated = np.empty((values.shape[1] - apart, len(values), len(self)))
        ordered = np.asarray(values[:, : len(rotated)], float)
        alike = rings.to_ring(ordered, self.group * differs, rotated)
        if apart:
            rotated = np.concatenate([values[None, :, -1], rotated[1:], rotated[:1]])
            alike = not np.ptp(rotated[0], 0).any()
        # Particles agree on what was recorded, and the work on that is then done once.
        self.factual[key] = torch.from_numpy(rotated[0, : 1 if alike else None, None])
        if differs:
            self.others[key] = torch.from_numpy(rotated[1:].swapaxes(0, 1))

    def remembered(self, key: Key, everywhere: np.ndarray) -> np.ndarray:
        """A node's values in each world, (draw, world, person), and then in the real one if that
        is none of them."""
        if everywhere.shape[1] == 1 or not self.schema.graded:
            return everywhere
        real = self.get(key, 0.0).expand(len(everywhere), 1, -1).numpy()
        return np.concatenate([everywhere, real], 1)

    # Reading values.

    def get(self, key: tuple, absent: float = torch.nan) -> Tensor:
        """A node's factual values, (draw, 1, person), or `absent` for all if it has none."""
        if key in self.factual:
            return self.factual[key]
        return self.start.new_tensor(absent).expand(1, 1, len(self))

    @property
    def waited(self) -> Any:
        """The units of time since the first step, for a discount: steps, unless irregular."""
        if not self.schema.clock.irregular:
            return self.step
        return (self.factual[TIME, 0] - self.start)[:, 0].numpy()

    def real(self, name: str | None, absent: float = 0.0) -> np.ndarray:
        """A node's factual values, (draw, person), or `absent` if it has none at this step."""
        return np.broadcast_to(self.get((name, 0), absent).numpy()[:, 0], self.alive.shape)

    def own(self, key: Key, absent: float = torch.nan) -> Tensor:
        """The value in a person's own world, after any intervention."""
        intervened = self.n_others > self.schema.other_worlds and key in self.others
        return self.others[key][:, -1:] if intervened else self.get(key, absent)

    def elsewhere(self, key: Key) -> Tensor:
        """The other worlds' values, or the one that they all share."""
        return self.others.get(key, self.factual[key])

    def differs(self, equation: Equation) -> bool:
        """Whether any of an equation's parents may differ between worlds."""
        return not self.others.keys().isdisjoint(equation.parents.values())

    def parents(self, equation: Equation, *, others: bool = False) -> dict[str, Tensor]:
        """What an equation reads in the factual world, or in the others.

        A permitted edge passes on the value of a person's own world to all the others.
        """
        if not others:
            return {name: self.factual[key] for name, key in equation.parents.items()}
        permitted = self.model.graph.permitted
        return {
            name: self.own(key) if (name, equation.node) in permitted else self.elsewhere(key)
            for name, key in equation.parents.items()
        }

    def everywhere(
        self, name: str, lag: int = 0, absent: float = torch.nan, out: np.ndarray | None = None
    ) -> Tensor:
        """A node's values, (draw, world, person), with the worlds in the model's order.

        They are written to `out`, (world, draw, person), if that is given.
        """
        key = name, lag
        own = self.own(key, absent)
        others = self.others.get(key, own)
        if key in self.others and self.schema.graded:
            own = others[:, self.schema.worlds - 1, None]
        if out is None:
            if key not in self.others:
                return own.expand(-1, self.schema.worlds, len(self))
            out = np.empty((self.schema.worlds, max(len(own), len(others)), len(self)))
        rings.to_order(own.double().numpy(), others.double().numpy(), self.group, out)
        return torch.from_numpy(out.swapaxes(0, 1))

    def known(self, view: Callable[[Key], Tensor]) -> dict[str, Any]:
        """What a condition on the actions may read now, in the worlds whose values `view` gives."""
        schema = self.schema
        names = *schema.covariates, *schema.states, *schema.timing
        values = {name: view((name, 0)).numpy() for name in names if (name, 0) in self.factual}
        last = str(schema.action), 1
        before = view(last) if last in self.factual else self.start
        return schema.known_at(self.step, values, self.factual[TIME, 0].numpy(), before.numpy())


def in_order(own: np.ndarray, others: np.ndarray, worlds: Worlds) -> np.ndarray:
    """Join the answers in a person's real world and in the others of their ring.

    Both are (draw, world, person, action). The result is (action, draw, world, person), with the
    worlds in the model's order.
    """
    group = worlds.group
    own = others[:, -1:] if worlds.schema.graded else padded(own, others.shape[-1])
    others = padded(others, own.shape[-1])
    out = np.empty((own.shape[-1], worlds.schema.worlds, max(len(own), len(others)), len(group)))
    for action, joined in enumerate(out):
        parts = (np.asarray(x[..., action], float) for x in (own, others))
        rings.to_order(*parts, group, joined)
    return out.swapaxes(1, 2)
