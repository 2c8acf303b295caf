"""The model as a generative Pyro program: the one loop, with a `pyro.sample` for every node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from causalrl._runtime.names import apart
from causalrl.data.schema import STAGE
from causalrl.engine.sites import (
    Coupling,
    asked_of,
    copula_roots,
    joint_of,
    leads,
    sample_node,
    sample_parameters,
    set_by,
    weighted,
)
from causalrl.engine.step import Layer, Message, run
from causalrl.engine.worlds import Key, Worlds
from causalrl.errors import ModelError, listing
from causalrl.model.admissible import settable
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.equation import Equation
from causalrl.model.model import Draws
from causalrl.model.nodes import Node, Phase
from causalrl.model.records import Records


def _factual(worlds: Worlds, key: Key) -> Tensor:
    """A node's values, or NaN if it is absent.

    They are (person,), or (draw, person) under a plate such as that of `Predictive(parallel=True)`.
    """
    return worlds.get(key)[:, 0].squeeze(0)


class _Sampled(Layer):
    """Asks Pyro for each node's value, so that its handlers decide what the children get.

    A node's site is `x` at baseline and `x[2]` at step 2, with a value for each person.
    """

    def __init__(self, records: Records, observe: bool) -> None:
        model = records.model
        self.records = records
        self.observe = observe
        self.parameters = sample_parameters(model.equations.values())
        self.given = set_by()
        self.named = set[str]()
        """The nodes' sites so far."""
        self.vectors: dict[str, Tensor] = {}
        """What each joint mechanism's site last gave: (..., person, node)."""
        self.roots = copula_roots(model)
        self.zero = torch.zeros(len(records.data)).double()
        self.people = pyro.plate(
            apart("people", {*model.nodes, *model.sites}), len(records.data), dim=-1
        )

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        name = f"{worlds.model.copula_site}[{worlds.step}]"
        self.coupling = Coupling(worlds.model, name, self.roots, worlds.step, worlds.group)

    def live(self, worlds: Worlds, node: Node) -> Tensor:
        """Whose value of this node counts: not those whose process or follow-up has ended."""
        if self.observe:
            return torch.tensor(self.records.exists(node.name)[:, worlds.step])
        return torch.from_numpy(worlds.alive).squeeze(0)

    def at(self, worlds: Worlds, message: Message) -> None:
        """Give the node its value from a Pyro site that is named after it and the step."""
        node = message.node
        name = f"{node.name}[{worlds.step}]" if node.has_past else node.name
        self.named.add(name)
        value = self.zero
        live = self.live(worlds, node)
        if node.kind == "given":
            with self.people:
                value = pyro.deterministic(name, _factual(worlds, (name, 0)), 0)
        elif live.any() or not self.observe:
            if message.equation and message.equation.joint:
                value = self._coordinate(name, worlds, message.equation, live)
            elif message.equation:
                value = self._sample(name, worlds, message.equation, live)
            elif node.space.levels != 1 and node.is_action:
                raise ModelError(f"The action has no mechanism at step {worlds.step}. Write one.")
        if name in self.given:
            _check(name, value.detach().double(), len(worlds), message)
        message.value = (value + self.zero).reshape(-1, 1, len(worlds))
        message.equation = None

    def _run(self, worlds: Worlds, equation: Equation, live: Tensor) -> tuple[Tensor, Values, Any]:
        """Whose row each person has, the parents in those rows, and the node's distribution."""
        everyone = torch.arange(len(worlds))
        # People who no longer count repeat someone who does, so that their values stay valid.
        rows = everyone.where(live, live.int().argmax()) if self.observe else everyone
        parents = {p: _factual(worlds, key)[..., rows] for p, key in equation.parents.items()}
        return rows, parents, equation.run(self.parameters, parents)[0]

    def _site(
        self,
        name: str,
        distribution: Any,
        seen: Tensor,
        recorded: Tensor,
        counted: Any,
        scaled: Any,
    ) -> Tensor:
        """A site that is `seen` where it was `recorded`, and masked to those who are `counted`."""
        observed = {}
        if recorded.any():  # A blank is a latent site, by `obs_mask`, so any value can stand in.
            observed["obs"] = seen[torch.arange(len(seen)).where(recorded, recorded.int().argmax())]
            if not recorded.all():
                observed["obs_mask"] = recorded
        masked = nullcontext() if counted.all() else pyro.poutine.mask(mask=counted)
        with self.people, masked, scaled if self.observe else nullcontext():
            return sample_node(name, distribution, **observed)

    def _coordinate(self, name: str, worlds: Worlds, equation: Equation, live: Tensor) -> Tensor:
        """A node of a joint mechanism, which has one site for the whole vector."""
        if leads(equation):
            rows, _, component = self._run(worlds, equation, live)
            columns = [self.records.at(node, worlds.step)[0, rows] for node in equation.joint]
            seen = torch.stack(columns, -1)
            recorded = ~seen.isnan().any(-1) & self.observe
            site = equation.mechanism.title + name.removeprefix(equation.node)  # type: ignore[attr-defined]
            scaled = weighted(self.records.data, equation, rows.numpy())
            vector = self._site(site, joint_of(component), seen, recorded, live, scaled)
            self.vectors[equation.scope] = vector.where(seen.isnan() | (not self.observe), seen)
        vector = self.vectors[equation.scope]
        with self.people:
            return pyro.deterministic(name, vector[..., equation.joint.index(equation.node)], 0)

    def _sample(self, name: str, worlds: Worlds, equation: Equation, live: Tensor) -> Tensor:
        """A node's site, masked to the people who are `live` and whose value is not fixed."""
        rows, parents, distribution = self._run(worlds, equation, live)
        if equation.deterministic:
            value = equation.value_of(distribution, self.zero[:, None])
            with self.people:
                return pyro.deterministic(name, equation.settled(parents, value), 0)
        fixed = equation.settled(parents, self.zero + torch.nan)
        free = fixed.isnan()
        values = self.records.at(equation.node, worlds.step)[0, rows]
        recorded = ~values.isnan() & free & self.observe
        seen = equation.as_drawn(distribution, values)
        distribution = self.coupling.conditional(equation, distribution, np.arange(len(worlds)))
        scaled = weighted(self.records.data, equation, rows.numpy())
        value = self._site(name, distribution, seen, recorded, live & free, scaled)
        return value.where(free, fixed) if equation.fixed else value


def _check(name: str, values: Tensor, people: int, message: Message) -> None:
    """Refuse values that a handler gave to a node's site, unless the node can take them."""
    if values.shape[-1:] not in ((), (1,), (people,)) or not values.isfinite().all():
        raise ModelError(f"Set {name!r} to a finite number, or to one for each person.")
    levels = message.node.space.levels
    if levels and not np.isin(values, range(levels)).all():
        raise ModelError(f"{name!r} takes level numbers, from 0 to {levels - 1}. Set it to one.")
    if message.equation and (levels or not message.node.is_action):  # A dose may be any.
        settable(message.equation, np.unique(values))


def generate(records: Records, observe: bool) -> dict[str, Tensor]:
    """Run `scm.program`: each node's values, (person,) or (person, step), NaN where it has none.

    The people and their given values are those of the records. With `observe`, so is the rest.
    """
    model = records.model
    data = records.data
    sampled = _Sampled(records, observe)
    draws = Draws(model, {}, np.zeros((1, data.schema.worlds)), Copula.independent(model.states))
    worlds = Worlds.of(draws, data, 0)
    series: dict[str, list[Tensor]] = {name: [] for name in model.nodes if name != STAGE}
    for _ in run(worlds, [sampled], data.steps, decisions=data.horizon):
        for name, steps in series.items():
            live = sampled.live(worlds, model.nodes[name])
            steps.append(_factual(worlds, (name, 0)).where(live, torch.nan))

    # Pyro passes over a name that is no site, which for a node would look like no effect.
    idle = sorted(asked_of(model, conditioned=True) - sampled.named)
    if idle:
        raise ModelError(
            f"scm.program has no site {listing(idle)}, so nothing would change. It has one for "
            f"each node at each step where it exists, such as '{model.states[0]}[0]'."
        )
    return {
        name: steps[0]
        if model.nodes[name].phase == Phase.BASELINE
        else torch.stack(torch.broadcast_tensors(*steps), -1)
        for name, steps in series.items()
    }
