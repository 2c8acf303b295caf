"""The model as a generative Pyro program: the one loop, with a `pyro.sample` for every node."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from torch import Tensor

from causalrl.counterfactuals.step import Layer, Message, run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.errors import ModelError, listing
from causalrl.names import apart
from causalrl.scm.equation import Equation, Values
from causalrl.scm.handlers import set_by
from causalrl.scm.model import Draws, Model, independent
from causalrl.scm.nodes import Node, Phase
from causalrl.scm.program import sample_parameters
from causalrl.scm.records import Records


class _Sampled(Layer):
    """Asks Pyro for each node's value, so that its handlers decide what the children get."""

    def __init__(self, records: Records, parameters: Values, observe: bool) -> None:
        self.records, self.parameters, self.observe = records, parameters, observe
        self.going = torch.ones(len(records.data), dtype=torch.bool)
        self.named: set[str] = set()
        taken = {*records.model.nodes, *records.model.sites}
        self.people = pyro.plate(apart("people", taken), len(records.data))

    def live(self, worlds: Worlds, node: Node) -> Tensor:
        """Whose value of this node counts: not those whose process or follow-up has ended."""
        if not self.observe or node.phase == Phase.BASELINE:
            return self.going
        return torch.tensor(self.records.exists(node.name)[:, worlds.step])

    def at(self, worlds: Worlds, message: Message) -> None:
        node, equation, people = message.node, message.equation, len(worlds)
        name = node.name if node.phase == Phase.BASELINE else f"{node.name}[{worlds.step}]"
        if node.kind == "given":
            value = pyro.deterministic(name, worlds.factual[node.name, 0][0, 0], 0)
        elif not (live := self.live(worlds, node)).any() and self.observe:
            value = torch.zeros(())
        elif equation is None and len(worlds.schema.actions) > 1:
            raise ModelError(f"The action has no mechanism at step {worlds.step}. Write one.")
        elif equation is None:
            value = torch.zeros(())
        else:
            value = self._sample(name, worlds, node, equation, live)
        self.named.add(name)
        levels = worlds.model.levels(node.name)
        if levels and not torch.isin(value, torch.arange(levels)).all():
            raise ModelError(
                f"{name!r} takes level numbers, from 0 to {levels - 1}. Set it to one."
            )
        message.value = value.double().reshape(-1).expand(people)[None, None]
        message.equation = None

    def _sample(
        self, name: str, worlds: Worlds, node: Node, equation: Equation, live: Any
    ) -> Tensor:
        # People who no longer count repeat someone who does, so that their values stay valid.
        rows = torch.arange(len(live)).where(live | (not self.observe), live.int().argmax())
        parents = {p: worlds.factual[key][0, 0][rows] for p, key in equation.parents.items()}
        distribution, _ = equation.run(self.parameters, parents)
        if isinstance(distribution, dist.Delta):
            return pyro.deterministic(name, distribution.v.double().expand(len(live)), 0)
        seen: Any = None
        known: Any = None
        if self.observe and node.kind == "recorded":
            values = self.records.values[node.name][0]
            values = (values if values.ndim == 1 else values[:, worlds.step])[rows]
            if (recorded := ~values.isnan()).any():
                stand_in = values[recorded][0]
                seen = equation.as_drawn(distribution, values.where(recorded, stand_in))
                known = None if recorded.all() else recorded
        with self.people, nullcontext() if live.all() else pyro.poutine.mask(mask=live):
            return pyro.sample(name, distribution, obs=seen, obs_mask=known)


def _refuse_idle(model: Model, named: set[str]) -> None:
    """Pyro passes over a name that is no site, which for a node would look like no effect."""
    ours = {*model.nodes, *model.equations, *model.graph.dag}
    idle = set_by(DoMessenger, ConditionMessenger) & ours
    idle |= {name for name in set_by(DoMessenger) if name.rpartition("[")[0] in ours}
    if names := sorted(idle - named - set(model.sites)):
        raise ModelError(
            f"scm.program has no site {listing(names)}, so nothing would change. It has one for "
            f"each node at each step where it exists, such as '{model.states[0]}[0]'."
        )


def generate(records: Records, observe: bool) -> dict[str, Tensor]:
    """Each node's values, (person,) or (person, step), with NaN where it has none."""
    model, data = records.model, records.data
    stepwise = {name for name, node in model.nodes.items() if node.phase != Phase.BASELINE}
    sampled = _Sampled(records, sample_parameters(model.equations.values()), observe)
    draws = Draws(model, {}, np.zeros((1, data.schema.worlds)), independent(model))
    worlds, blank = Worlds.of(draws, data, 0), torch.full((len(data),), torch.nan).double()
    columns: dict[str, list[Tensor]] = {name: [] for name in model.nodes if name in stepwise}
    for _ in run(worlds, [sampled], data.steps, decisions=data.horizon):
        for name, column in columns.items():
            value = worlds.factual.get((name, 0), blank).reshape(-1)
            column.append(value.where(sampled.live(worlds, model.nodes[name]), blank))
        if (ended := worlds.factual.get((str(data.schema.terminal), 0))) is not None:
            sampled.going = sampled.going & (ended[0, 0] == 0)
    _refuse_idle(model, sampled.named)
    once = {name: worlds.factual[name, 0][0, 0] for name in model.nodes if name not in stepwise}
    return once | {name: torch.stack(column, 1) for name, column in columns.items()}
