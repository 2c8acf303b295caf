"""A cohort's values as tensors, from which all the rows of an equation are picked at once.

This flat view serves fitting and imputation, where every row reads its recorded parents. A cell is
a person at a step, and the cells at which an equation applies are its rows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.data.conditions import holds
from causalrl.data.schema import ONCE, STAGE, TIME, existence, latest
from causalrl.errors import ModelError, listing
from causalrl.model.bound import FittedRows, Values
from causalrl.model.equation import Equation, sources
from causalrl.model.model import Model
from causalrl.model.nodes import Parent, Parents, Phase

Cells = tuple[np.ndarray, np.ndarray]
"""The person and the step of each row."""


def cells_of(mask: np.ndarray) -> Cells:
    """The cells at which a mask, (person, step), is true."""
    person, step = np.nonzero(mask)
    return person, step


class View:
    """The values at some cells, (draw, row). Each is picked once, until it is forgotten."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self._picked: dict[Parent, Tensor] = {}
        self._places: dict[Parent | int, np.ndarray] = {}

    def forget(self, nodes: Collection[str]) -> None:
        """Drop what was picked of these nodes, because their values have changed."""
        self._picked = {key: x for key, x in self._picked.items() if key.node not in nodes}

    def pick(self, records: Records, key: Parent) -> Tensor:
        """A node's values so many steps before the cells."""
        if key in self._picked:
            return self._picked[key]
        values = records.values[key.node]
        places, step = self.cells
        if key.node == STAGE:  # Its column is a view, which flattening would copy.
            return self._picked.setdefault(key, torch.from_numpy(step).double()[None])
        if values.ndim == 3:
            # Nodes with one lag share their places in the flattened array, unless they stand.
            layout = key if records.model.nodes[key.node].stands else key.lag
            if layout not in self._places:
                source = records.source(key.node, step - key.lag)
                self._places[layout] = places * records.data.steps + source
            places = self._places[layout]
        flat = values.flatten(1)
        # NumPy's gather is the quicker, but passes no gradient.
        picked = (
            flat[:, places]
            if flat.requires_grad
            else torch.from_numpy(flat.numpy().take(places, 1))
        )
        self._picked[key] = picked
        return picked

    def rows(self, records: Records, parents: Parents) -> Values:
        """The values of these parents, by their names."""
        return {name: self.pick(records, key) for name, key in parents.items()}

    def inputs(self, records: Records, equation: Equation) -> tuple[Values, Tensor]:
        """The parents and the node's own value, as `abduct` and `log_density` take them."""
        return self.rows(records, equation.parents), self.pick(records, Parent(equation.node))


@dataclass(frozen=True)
class Records:
    """Every node's values, (draw, person) or (draw, person, step). Unknown and absent ones are NaN.

    The first axis has length one until missing cells or latent nodes are filled in. All masks are
    (person, step), and a node at baseline counts as being at step 0.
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
        if model.action and model.action.space.levels == 1:  # A blank can only have been that one.
            arrays[model.action.name] = np.where(data.decisions, 0.0, np.nan)
        arrays |= dict.fromkeys(model.traits, np.full(len(data), np.nan))
        arrays |= dict.fromkeys(model.latent_states, np.full(data.present.shape, np.nan))
        arrays |= dict.fromkeys(model.dropout, data.dropouts)
        values = {name: torch.tensor(x).double().contiguous()[None] for name, x in arrays.items()}
        values[STAGE] = torch.arange(data.steps).double().expand(1, len(data), -1)
        values |= filled or {}
        equations = [e for e in model.stated if e.node in model.derived]
        typical = {site: x[None] for e in equations for site, x in e.typical.items()}
        return cls(model, data, values).derive(typical, check=True)

    def draw(self, position: int) -> Records:
        """A copy of one filling of the records."""
        values = {name: x[[min(position, len(x) - 1)]] for name, x in self.values.items()}
        return replace(self, values=values)

    def fillings(self, span: slice) -> Records:
        """Some of the fillings of the records."""
        values = {name: x[span] if len(x) > 1 else x for name, x in self.values.items()}
        return replace(self, values=values)

    def take(self, people: np.ndarray) -> Records:
        """The records of the people at these positions."""
        values = {name: x[:, people] for name, x in self.values.items()}
        return Records(self.model, self.data.take(people), values)

    # Derived nodes.

    def derive(
        self, parameters: Values, *, only: Collection[str] | None = None, check: bool = False
    ) -> Records:
        """The records with the derived nodes worked out, or `only` those that are named.

        A derived value is blank wherever a parent is. With `check`, any other that is not finite
        is an error.
        """
        model = self.model
        wanted = model.nodes if only is None else only
        records = replace(self, values=dict(self.values))
        zero = torch.zeros(1, len(self.data)).double()
        # Lists of steps, since gradients cannot pass through a tensor that is written in place.
        series: dict[str, list[Tensor]] = {}

        def computed(node: str, step: int) -> Tensor:
            """A derived node at one step, (draw, person): NaN where a parent is unknown."""
            equation = model.equation(node, step)
            if not equation:
                return zero + torch.nan
            parents = {
                name: series[source][step - lag]
                if source in series
                else records.at(source, step - lag)
                for name, (source, lag) in equation.parents.items()
            }
            unknown = sum(map(torch.isnan, parents.values()), zero) > 0
            blank = unknown.any(0)
            if blank.all():
                return zero + torch.nan
            # A mask would not stop a NaN from reaching a gradient, so blanks copy a known person.
            donor = (~blank).nonzero()[0]
            safe = {name: torch.where(blank, x[:, donor], x) for name, x in parents.items()}
            value = equation.replay(parameters, safe, zero[..., None])
            if check and (broken := ~(value.isfinite() | unknown).all(0).numpy()).any():
                raise ModelError(
                    f"The derived node {equation.name!r} is not finite for the people "
                    f"{listing(self.data.ids[broken].tolist(), 3)}. Look for the log of a zero, a "
                    "division by zero, or an exp that overflows."
                )
            return torch.where(unknown, torch.nan, value)

        for step, name in product(
            range(self.data.steps), [x for x in model.derived if x in wanted]
        ):
            if model.nodes[name].has_past:
                series.setdefault(name, []).append(computed(name, step))
            elif not step:
                records.values[name] = computed(name, step)
        for name, steps in series.items():
            records.values[name] = torch.stack(torch.broadcast_tensors(*steps), -1)
        for name, summary in model.summaries.items():
            if name in wanted:
                records.values[name] = summary.along(self.values[summary.source or TIME])
        return records

    # Values.

    def source(self, node: str, step: Any) -> Any:
        """The step that holds a node's value at this one: an earlier one, if its value stands."""
        row = self.model.nodes[node]
        return latest(row.presence, self.data.steps)[step] if row.stands else step

    def at(self, node: str, step: int) -> Tensor:
        """A node's values at one step: (draw, person)."""
        values = self.values[node]
        return values if values.ndim == 2 else values[..., self.source(node, step)]

    def pick(self, node: str, cells: Cells, lag: int = 0) -> Tensor:
        """A node's values at these cells, or so many steps before them: (draw, row)."""
        return View(cells).pick(self, Parent(node, lag))

    def rows(self, parents: Parents, cells: Cells) -> Values:
        """The values of these parents at these cells, by their names: (draw, row)."""
        return View(cells).rows(self, parents)

    def inputs(self, equation: Equation, cells: Cells) -> tuple[Values, Tensor]:
        """An equation's parents and its node's own value at these cells: (draw, row)."""
        return View(cells).inputs(self, equation)

    def fitted_rows(self, equation: Equation, cells: Cells) -> FittedRows:
        """An equation's rows at these cells, in the first filling of the records."""
        data = self.data
        person = cells[0]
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

    # Masks.

    def exists(self, name: str) -> np.ndarray:
        """Where a node has a value, recorded or not: at its stages, during follow-up."""
        node = self.model.nodes[name]
        if node.kind == "dropout":
            return ~np.isnan(self.data.dropouts) & node.existence(self.data.steps)
        stages = ONCE if node.phase == Phase.BASELINE else node.presence
        followed = self.data.followed if node.phase <= Phase.STATE else self.data.decisions
        return followed & existence(stages, self.data.steps)

    def governed(self, node: str, name: str) -> np.ndarray:
        """Where the node's equation of this name applies."""
        stages = tuple(bool(x and x.name == name) for x in self.model.nodes[node].schedule)
        return self.exists(node) & existence(stages, self.data.steps)

    def free(self, node: str) -> np.ndarray:
        """Where the design surely does not fix the node's value."""
        free = np.ones_like(self.data.present)
        for condition, _ in self.model.nodes[node].fixed:
            free &= ~holds(condition, self.values, unknown=True)[0].numpy()
        return free

    def described(self, equation: Equation) -> np.ndarray:
        """Where an equation's mechanism gives the value: it applies, and the value is `free`."""
        return self.governed(equation.node, equation.name) & self.free(equation.node)

    def complete(self, nodes: Iterable[Parent]) -> np.ndarray:
        """Where all of these have a value. Latent nodes do not count."""
        blank = np.zeros_like(self.data.present)
        steps = np.arange(self.data.steps)
        for node, lag in nodes:
            if node not in self.model.latent:
                missing = np.isnan(self.values[node].numpy(force=True)[0]).reshape(len(blank), -1)
                blank[:, lag:] |= missing.take(self.source(node, steps[lag:] - lag), 1, mode="clip")
        return ~blank

    def gaps(self, node: str) -> np.ndarray:
        """Where a node exists but was not recorded: everywhere, if it is latent."""
        kind = self.model.nodes[node].kind
        if kind in ("latent", "dropout"):
            return self.exists(node) & (kind == "latent")
        return self.exists(node) & np.isnan(self.data.known[node]).reshape(len(self.data), -1)

    @property
    def gapped(self) -> list[str]:
        """The recorded nodes that have gaps, and that a policy or another node reads."""
        model = self.model
        read = sources(model.equations.values())
        action = [model.action.name] if model.action and model.action.space.levels != 1 else []
        outcomes = (name for name in model.outcomes if name in read)
        nodes = *model.schema.incomplete, *model.states, *action, *outcomes
        return [node for node in nodes if self.gaps(node).any()]

    # An equation's rows.

    def cells(self, equation: Equation) -> Cells:
        """The cells at which an equation applies."""
        return cells_of(self.governed(equation.node, equation.name))

    def known(self, nodes: Iterable[Parent], cells: Cells) -> Cells:
        """The cells, among these, at which the nodes are `complete`."""
        keep = self.complete(nodes)[cells]
        return cells[0][keep], cells[1][keep]

    def whole(self, equation: Equation, among: np.ndarray | bool = True) -> Cells:
        """The `described` cells that have a value and all of its parents: the complete cases."""
        complete = self.complete([Parent(equation.node), *equation.parents.values()])
        return cells_of(self.described(equation) & complete & among)

    def observed(self, equation: Equation) -> Cells:
        """The `whole` cells whose value was recorded, and not filled in."""
        return self.whole(equation, ~self.gaps(equation.node))
