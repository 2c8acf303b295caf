"""The model as a generative Pyro program: the one loop, with a `pyro.sample` for every node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from torch import Tensor

from causalrl._runtime.names import apart
from causalrl.data.schema import STAGE
from causalrl.engine.coupling import Coupling, copula_roots
from causalrl.engine.flat_program import intervened, sample_parameters, weighted
from causalrl.engine.step import Layer, Message, run
from causalrl.engine.worlds import Key, Worlds
from causalrl.errors import ModelError, listing
from causalrl.model.admissible import settable
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.equation import Equation
from causalrl.model.handlers import set_by
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Node, Phase
from causalrl.model.records import Records


def _real(worlds: Worlds, key: Key) -> Tensor:
    """(person,), or (draw, person) under a plate of draws such as `Predictive(parallel=True)`."""
    return worlds.factual[key][:, 0].squeeze(0)


class _Sampled(Layer):
    """Asks Pyro for each node's value, so that its handlers decide what the children get."""

    def __init__(self, records: Records, parameters: Values, observe: bool) -> None:
        self.records, self.parameters, self.observe = records, parameters, observe
        self.given, self.named = set_by(DoMessenger, ConditionMessenger), set[str]()
        self.roots = copula_roots(records.model)
        self.coupling: Coupling | None = None
        taken = {*records.model.nodes, *records.model.sites}
        self.people = pyro.plate(apart("people", taken), len(records.data), dim=-1)

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if self.roots is not None and messages[0].node.phase == Phase.STATE:
            name = f"{worlds.model.copula_site}[{worlds.step}]"
            step = np.full(len(worlds), worlds.step)
            self.coupling = Coupling(worlds.model, name, self.roots, step, worlds.group)

    def live(self, worlds: Worlds, node: Node) -> Tensor:
        """Whose value of this node counts: not those whose process or follow-up has ended."""
        if not self.observe or node.phase == Phase.BASELINE:
            return torch.from_numpy(worlds.alive).squeeze(0)
        return torch.tensor(self.records.exists(node.name)[:, worlds.step])

    def at(self, worlds: Worlds, message: Message) -> None:
        node, equation, value = message.node, message.equation, torch.zeros(())
        name = node.name if node.phase == Phase.BASELINE else f"{node.name}[{worlds.step}]"
        self.named.add(name)
        if node.kind == "given":
            with self.people:
                value = pyro.deterministic(name, _real(worlds, (node.name, 0)), 0)
        elif (live := self.live(worlds, node)).any() or not self.observe:
            if equation:
                value = self._sample(name, worlds, equation, live)
            elif len(worlds.schema.actions) > 1:
                raise ModelError(f"The action has no mechanism at step {worlds.step}. Write one.")
        if name in self.given:
            _check(name, value.detach().double(), worlds, message)
        value = value.double().expand(*value.shape[:-1], len(worlds))
        message.value, message.equation = value.reshape(-1, 1, len(worlds)), None

    def _sample(self, name: str, worlds: Worlds, equation: Equation, live: Any) -> Tensor:
        # People who no longer count repeat someone who does, so that their values stay valid.
        rows = torch.arange(len(worlds))
        rows = rows.where(live, live.int().argmax()) if self.observe else rows
        parents = {p: _real(worlds, key)[..., rows] for p, key in equation.parents.items()}
        distribution, _ = equation.run(self.parameters, parents)
        if isinstance(distribution, dist.Delta):
            with self.people:
                value = distribution.v + torch.zeros(len(rows)).double()
                return pyro.deterministic(name, equation.settled(parents, value), 0)
        fixed = equation.settled(parents, torch.full((len(rows),), torch.nan).double())
        live = live & fixed.isnan()
        seen: Any = None
        known: Any = None
        if self.observe and equation.node in self.records.data.values:
            values = self.records.values[equation.node][0]
            values = (values if values.ndim == 1 else values[:, worlds.step])[rows]
            if (recorded := ~values.isnan() & fixed.isnan()).any():
                stand_in = values[recorded][0]
                seen = equation.as_drawn(distribution, values.where(recorded, stand_in))
                known = None if recorded.all() else recorded
        masked = nullcontext() if live.all() else pyro.poutine.mask(mask=live)
        data = self.records.data
        scaled = weighted(data, equation, rows.numpy()) if self.observe else nullcontext()
        everyone = np.arange(len(worlds))
        if self.coupling:
            distribution = self.coupling.conditional(equation, distribution, everyone)
        with self.people, masked, scaled:
            value = pyro.sample(name, distribution, obs=seen, obs_mask=known)
        value = value.squeeze(-1) if equation.space.shape else value
        if self.coupling and name not in set_by(DoMessenger):
            self.coupling.record(distribution, everyone, value)
        return value.where(fixed.isnan(), fixed) if equation.fixed else value


def _check(name: str, values: Tensor, worlds: Worlds, message: Message) -> None:
    if values.shape[-1:] not in ((), (1,), (len(worlds),)) or not values.isfinite().all():
        raise ModelError(f"Set {name!r} to a finite number, or to one for each person.")
    levels = worlds.model.nodes[message.node.name].space.levels
    if levels and not torch.isin(values, torch.arange(levels)).all():
        raise ModelError(f"{name!r} takes level numbers, from 0 to {levels - 1}. Set it to one.")
    if message.equation:
        settable(message.equation, np.unique(values))


def _refuse_idle(model: Model, named: set[str]) -> None:
    """Pyro passes over a name that is no site, which for a node would look like no effect."""
    conditioned = set_by(ConditionMessenger) & {*model.nodes, *model.equations, *model.graph.dag}
    if names := sorted((intervened(model) | conditioned) - named - set(model.sites)):
        raise ModelError(
            f"scm.program has no site {listing(names)}, so nothing would change. It has one for "
            f"each node at each step where it exists, such as '{model.states[0]}[0]'."
        )


def generate(records: Records, observe: bool) -> dict[str, Tensor]:
    """Each node's values, (person,) or (person, step), with NaN where it has none."""
    model, data = records.model, records.data
    stepwise = {name for name, node in model.nodes.items() if node.phase != Phase.BASELINE}
    sampled = _Sampled(records, sample_parameters(model.equations.values()), observe)
    draws = Draws(model, {}, np.zeros((1, data.schema.worlds)), Copula.independent(model.states))
    worlds, blank = Worlds.of(draws, data, 0), torch.full((len(data),), torch.nan).double()
    columns: dict[str, list[Tensor]] = {
        name: [] for name in model.nodes if name in stepwise - {STAGE}
    }
    for _ in run(worlds, [sampled], data.steps, decisions=data.horizon):
        for name, column in columns.items():
            value = _real(worlds, (name, 0)) if (name, 0) in worlds.factual else blank
            column.append(value.where(sampled.live(worlds, model.nodes[name]), blank))
    _refuse_idle(model, sampled.named)
    once = {name: _real(worlds, (name, 0)) for name in model.nodes if name not in stepwise}
    return once | {n: torch.stack(torch.broadcast_tensors(*x), -1) for n, x in columns.items()}
