"""A cohort's values as tensors, from which an equation's rows are picked: the flat view."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.data.conditions import holds, variables_of
from causalrl.data.schema import STAGE, TIME, latest
from causalrl.errors import ModelError, listing
from causalrl.model.bound import FittedRows, Values
from causalrl.model.equation import Equation
from causalrl.model.model import Model
from causalrl.model.nodes import Parent, Phase

Cells = tuple[np.ndarray, np.ndarray]
"""The person and the step of each row."""


def cells_of(mask: np.ndarray) -> Cells:
    person, step = np.nonzero(mask)
    return person, step


class View:
    """The values at some cells, each picked once, until it is forgotten."""

    def __init__(self, cells: Cells) -> None:
        self.cells, self._places = cells, dict[Parent | int, np.ndarray]()
        self._picked = dict[Parent, Tensor]()

    def forget(self, nodes: Collection[str]) -> None:
        self._picked = {key: x for key, x in self._picked.items() if key.node not in nodes}

    def pick(self, records: Records, key: Parent) -> Tensor:
        if (found := self._picked.get(key)) is None:
            found = self._picked[key] = self._gathered(records, key)
        return found

    def _gathered(self, records: Records, key: Parent) -> Tensor:
        values = records.values[key.node]
        (places, step), shape = self.cells, values.shape
        if key.node == STAGE:
            return torch.from_numpy(step).double()[None]
        if len(shape) == 3:
            kind = key if key.node in records.model.schema.standing else key.lag
            if kind not in self._places:
                self._places[kind] = places * shape[2] + records.source(key.node, step - key.lag)
            places = self._places[kind]
        if values.requires_grad:
            return values.flatten(1)[:, places]
        return torch.from_numpy(values.numpy().reshape(shape[0], -1).take(places, 1))

    def rows(self, records: Records, parents: Mapping[str, Parent]) -> dict[str, Tensor]:
        return {name: self.pick(records, key) for name, key in parents.items()}

    def inputs(self, records: Records, equation: Equation) -> tuple[dict[str, Tensor], Tensor]:
        """The parents and the node's own value, as `abduct` and `log_density` take them."""
        return self.rows(records, equation.parents), self.pick(records, Parent(equation.node))


@dataclass(frozen=True)
class Records:
    """Values shaped (draw, person) or (draw, person, step). Unknown and absent ones are NaN.

    The first axis has length one until missing cells or latent traits are filled in.
    """

    model: Model
    data: Trajectories
    values: dict[str, Tensor]

    @classmethod
    def of(cls, model: Model, data: Trajectories, filled: Values | None = None) -> Records:
        """The data, with any `filled` columns in place of their own.

        A derived node with parameters is provisional until `derive` is given them.
        """
        arrays = {**data.known, TIME: data.times}
        if len(data.schema.actions) == 1:  # An unrecorded action can only have been that one.
            arrays[str(data.schema.action)] = np.where(data.decisions, 0.0, np.nan)
        arrays |= {trait: np.full(len(data), np.nan) for trait in model.traits}
        values = {name: torch.tensor(x).double().contiguous()[None] for name, x in arrays.items()}
        values[STAGE] = torch.arange(data.steps).double().expand(1, len(data), -1)
        values |= filled or {}
        equations = [e for node in model.derived for e in model.equations_of(node)]
        typical = {site: x[None] for e in equations for site, x in e.typical.items()}
        return cls(model, data, values).derive(typical, check=True)

    def derive(
        self, parameters: Values, *, only: Collection[str] | None = None, check: bool = False
    ) -> Records:
        """With the derived nodes worked out. They are blank wherever a parent is."""
        model = self.model
        nodes = [model.nodes[name] for name in model.derived if only is None or name in only]
        # A list of steps, since gradients cannot pass through a tensor that is written in place.
        made: dict[str, list[Tensor]] = {node.name: [] for node in nodes}
        blank = torch.full((1, len(self.data)), torch.nan, dtype=torch.float64)

        def at(parent: Parent, step: int) -> Tensor:
            once = model.nodes[parent.node].phase == Phase.BASELINE
            if parent.node in made:
                return made[parent.node][0 if once else step - parent.lag]
            values = self.values[parent.node]
            return values if once else values[..., self.source(parent.node, step - parent.lag)]

        for step in range(self.data.steps if nodes else 0):
            for node in (x for x in nodes if x.phase != Phase.BASELINE or not step):
                value, equation = blank, model.equation(node.name, step)
                if equation:
                    parents = {name: at(x, step) for name, x in equation.parents.items()}
                    value = self._computed(equation, parameters, parents, check)
                made[node.name].append(value)
        values = {
            node.name: made[node.name][0]
            if node.phase == Phase.BASELINE
            else torch.stack(torch.broadcast_tensors(*made[node.name]), -1)
            for node in nodes
        }
        for name, summary in model.summaries.items():
            if only is None or name in only:
                values[name] = summary.along(self.values[summary.source or TIME])
        return replace(self, values=self.values | values)

    def _computed(
        self, equation: Equation, parameters: Values, parents: Values, check: bool
    ) -> Tensor:
        unknown = torch.zeros(1, len(self.data), dtype=torch.bool)
        for values in parents.values():
            unknown = unknown | values.isnan()
        if not len(known := (~unknown.any(0)).nonzero()):
            return torch.full((1, len(self.data)), torch.nan, dtype=torch.float64)
        # A mask would not stop a NaN from reaching a gradient, so blanks copy a known row first.
        safe = {p: torch.where(unknown.any(0), x[:, known[0]], x) for p, x in parents.items()}
        value = equation.replay(parameters, safe, torch.zeros(1, len(self.data), 1).double())
        if check and (broken := (~value.isfinite() & ~unknown).any(0).numpy()).any():
            raise ModelError(
                f"The derived node {equation.name!r} is not finite for the people "
                f"{listing(self.data.ids[broken].tolist(), 3)}. Look for the log of a zero, a "
                "division by zero, or an exp that overflows."
            )
        return torch.where(unknown, torch.nan, value)

    def source(self, node: str, step: Any) -> Any:
        """The step that holds a node's value at this one: an earlier one, if its value stands."""
        if node not in self.model.schema.standing:
            return step
        return latest(self.model.nodes[node].presence, self.data.steps)[step]

    def pick(self, node: str, cells: Cells, lag: int = 0) -> Tensor:
        """A node's values at these cells, or so many steps before them: (draw, row)."""
        return self.rows({node: Parent(node, lag)}, cells)[node]

    def rows(self, parents: Mapping[str, Parent], cells: Cells) -> dict[str, Tensor]:
        return View(cells).rows(self, parents)

    def inputs(self, equation: Equation, cells: Cells) -> tuple[dict[str, Tensor], Tensor]:
        return View(cells).inputs(self, equation)

    def exists(self, name: str) -> np.ndarray:
        """Where a node has a value, recorded or not: (person, step)."""
        node, steps = self.model.nodes[name], np.arange(self.data.steps)
        if node.phase == Phase.BASELINE:
            return np.broadcast_to(steps == 0, self.data.followed.shape)
        rows = self.data.followed if node.phase <= Phase.STATE else self.data.decisions
        return rows if node.always else rows & node.existence(len(steps))

    def governed(self, node: str, name: str) -> np.ndarray:
        """Where the node's equation of this name applies: (person, step)."""
        own = [slot is not None and slot.name == name for slot in self.model.nodes[node].schedule]
        return self.exists(node) & np.take(own, np.arange(self.data.steps), mode="clip")

    def free(self, node: str) -> np.ndarray:
        """Where the design does not fix the node's value: (person, step)."""
        free = np.ones(self.data.present.shape, bool)
        for condition, _ in self.model.nodes[node].fixed:
            values = {name: self.values[name][0].numpy() for name in variables_of(condition)}
            free &= ~holds(condition, values, unknown=True)
        return free

    def cells(self, equation: Equation) -> Cells:
        return cells_of(self.governed(equation.node, equation.name))

    def complete(self, nodes: Iterable[Parent]) -> np.ndarray:
        """Where all of these have a value: (person, step). Latent traits do not count."""
        shape, by_lag = self.data.present.shape, dict[int, np.ndarray]()
        for node, lag in (x for x in nodes if x.node not in self.model.traits):
            own = np.isnan(self.values[node].numpy(force=True)[0]).reshape(shape[0], -1)
            own = own[:, self.source(node, np.arange(own.shape[1]))]
            by_lag[lag] = by_lag.get(lag, False) | own
        blank = np.zeros(shape, bool)
        for lag, own in by_lag.items():
            blank[:, lag:] |= own[:, : max(shape[1] - lag, 0)]
        return ~blank

    def known(self, nodes: Iterable[Parent], cells: Cells) -> Cells:
        """Those of the cells that are `complete`."""
        keep = self.complete(nodes)[cells]
        return cells[0][keep], cells[1][keep]

    def whole(self, equation: Equation) -> Cells:
        """The rows that its mechanism describes, and that have a value and all of its parents."""
        rows = self.governed(equation.node, equation.name) & self.free(equation.node)
        return cells_of(rows & self.complete([Parent(equation.node), *equation.parents.values()]))

    def fitted_rows(self, equation: Equation, cells: Cells) -> FittedRows:
        """An equation's rows at these cells, in the first filling of the records."""
        data, person = self.data, cells[0]
        parents, value = self.inputs(equation, cells)
        weights = data.evidence(equation.parents)[person]
        staggered = np.ptp(data.start) and not data.schema.clock.irregular
        return FittedRows(
            equation.node,
            data.schema,
            {name: x[0].double() for name, x in parents.items()},
            value[0].double(),
            None if data.weights is None else torch.from_numpy(weights),
            person,
            data.world,
            data.times[cells] if staggered and TIME in self.model.graph.dag else None,
        )

    def observed(self, equation: Equation) -> Cells:
        """Those of its whole rows whose value was recorded, and not filled in."""
        person, step = self.whole(equation)
        values = self.data.known[equation.node]
        keep = ~np.isnan(values[person] if values.ndim == 1 else values[person, step])
        return person[keep], step[keep]

    def gaps(self, node: str) -> np.ndarray:
        """Where a per-step node exists but was not recorded: (person, step)."""
        return self.exists(node) & np.isnan(self.data.known[node])

    @property
    def gapped(self) -> list[str]:
        """The per-step nodes that have gaps, and that a policy or another node reads."""
        model = self.model
        causes = {node for e in model.equations.values() for node, _ in e.parents.values()}
        action = model.schema.action if len(model.schema.actions) > 1 else None
        nodes = (*model.states, action, *(n for n in model.outcomes if n in causes))
        return [node for node in nodes if node and self.gaps(node).any()]

    def draw(self, position: int) -> Records:
        values = {
            name: x[min(position, len(x) - 1), None].clone() for name, x in self.values.items()
        }
        return replace(self, values=values)

    def take(self, people: np.ndarray) -> Records:
        values = {name: x[:, people] for name, x in self.values.items()}
        return Records(self.model, self.data.take(people), values)
