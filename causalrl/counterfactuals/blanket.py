"""The rows that some unknown cells bear on, and how well other values of the cells explain them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from causalrl.scm.equation import Equation, Values
from causalrl.scm.model import Model
from causalrl.scm.nodes import descendants
from causalrl.scm.records import Cells, Records
from causalrl.shortcuts import allowance

_LASTS = 3  # The steps through which a gap is judged by the running averages that it enters.
_WEAK = np.array([0.2, 0.1])  # Correlations that explain too little, at the first and later steps.
_STRONG = 0.3  # Above this correlation, two children of a cell are no longer separate evidence.


def linked_states(model: Model, copula: np.ndarray) -> list[str]:
    """The states whose noise says something of another's."""
    sizes = np.abs(copula.mean(0) - np.eye(len(model.states))).max((1, 3))
    strong = zip(model.states, (sizes.T > _WEAK).any(1), strict=True)
    linked = [name for name, is_so in strong if is_so and model.nodes[name].always]
    return linked if len(linked) > 1 else []


@dataclass
class Table:
    """Completed records with a copy for each chain, and all that their density depends on."""

    records: Records
    parameters: Values
    copula: np.ndarray
    chains: int
    within: dict[str, Tensor]
    """Where a linked state's noise lies in the range that its value allows, as a normal score."""

    @property
    def model(self) -> Model:
        return self.records.model

    @cached_property
    def governed(self) -> dict[str, np.ndarray]:
        return {e.name: self.records.governed(e.node, e.name) for e in self.model.stated}

    def carriers(self, node: str) -> set[str]:
        """The user's derived nodes that take this one to later steps."""
        derived = {name: self.model.nodes[name] for name in self.model.derived}
        return descendants(derived, [node]) - {node}

    def offsets(self, node: str, child: Equation) -> list[int]:
        """How many steps after a cell of the node the child's rows may depend on it."""
        model, steps, found = self.model, self.records.data.steps, list[int]()
        carriers = self.carriers(node)
        for source, lag in child.parents.values():
            if source in carriers or (source == node and node in model.traits):
                found += [int(child.node == node), steps]
            elif source == node:
                found.append(lag)
            elif (summary := model.summaries.get(source)) and summary.source == node:
                lasts = allowance(_LASTS) if summary.lasting or not model.nodes[node].always else 1
                found += [lag + 1, lag + lasts if summary.stage is None else steps]
        return found

    def reach(self, node: str) -> int:
        children = (e for e in self.model.stated if e.node not in self.model.derived)
        return max((x for child in children for x in self.offsets(node, child)), default=0)


def _between(
    cells: Cells, first: int, last: np.ndarray, usable: np.ndarray
) -> tuple[Cells, Tensor]:
    """The usable rows from `first` to `last` steps after each cell, and whose they are."""
    (person, step), steps = cells, usable.shape[1]
    offsets = np.arange(first, min(int(last.max()) + 1, steps))
    later = step[:, None] + offsets
    inside = (offsets <= last[:, None]) & (later < steps)
    owner, k = np.nonzero(inside & usable[person[:, None], later % steps])
    return (person[owner], later[owner, k]), torch.from_numpy(owner)


class Blanket:
    """Some unknown cells of one node, of which no two bear on the same row.

    `tied`, (chain, cell), counts the gaps after a cell that hold its value, and so move with it.
    """

    def __init__(self, table: Table, node: str, cells: Cells, tied: Tensor | None = None) -> None:
        self.table, self.node, self.cells = table, node, cells
        records, model = table.records, table.model
        self.first = records.pick(node, cells)
        self.tied = torch.zeros(self.first.shape, dtype=torch.long) if tied is None else tied
        self.longest = self.tied.amax(0).numpy()
        self.children = []
        for child in (e for e in model.stated if e.node not in model.derived):
            if offsets := table.offsets(node, child):
                usable, values = table.governed[child.name], records.values[child.node]
                usable = usable if values.ndim == 2 else usable & ~values[0].isnan().numpy()
                rows, owner = _between(cells, min(offsets), self.longest + max(offsets), usable)
                self.children += [(child, rows, owner)] * bool(len(owner))
        self.reach = self.longest + table.reach(node)
        self.carriers = table.carriers(node)
        strong = int(np.abs(np.triu(table.copula.mean(0)[1], 1)).max() > _STRONG)
        ahead = self.longest + min(strong, table.reach(node))
        moved = {
            node,
            *(e.node for e, _, _ in self.children if min(table.offsets(node, e)) <= ahead.max()),
        }
        self.copula = _Copula(table, cells, ahead, moved) if moved & set(table.within) else None
        self.places = self._places()

    def _places(self) -> list[tuple[str, Cells, Tensor, Tensor, Tensor]]:
        """Where the node and its summaries change: rows, their cells, their weights and values."""
        records, found = self.table.records, []
        anywhere, start = np.ones(records.data.present.shape, bool), torch.from_numpy(self.cells[1])
        rows, owner = _between(self.cells, 0, self.longest, anywhere)
        inside = torch.from_numpy(rows[1]) - start[owner] <= self.tied[:, owner]
        found.append((self.node, rows, owner, inside, records.pick(self.node, rows)))
        for name, summary in self.table.model.summaries.items():
            if summary.source == self.node:
                rows, owner = _between(self.cells, 1, self.reach, anywhere)
                later, weights = torch.from_numpy(rows[1]), torch.zeros(()).double()
                for k in range(int(self.longest.max()) + 1):
                    counts = (k <= self.tied[:, owner]) & (start[owner] + k < later)
                    weights = weights + summary.weights(start[owner] + k, later).where(counts, 0)
                found.append((name, rows, owner, weights, records.pick(name, rows)))
        return found

    def put(self, values: Tensor) -> None:
        """Give the cells these values, (chain, cell)."""
        table = self.table
        for name, rows, owner, weights, before in self.places:
            if summary := table.model.summaries.get(name):
                change = summary.number(values) - summary.number(self.first)
                after = before + weights * change[:, owner]
            else:
                after = values[:, owner].where(weights, before)
            column = table.records.values[name]
            places = rows[0] if column.ndim == 2 else rows[0] * column.shape[2] + rows[1]
            column.view(len(column), -1)[:, places] = after
        if self.carriers:
            table.records = table.records.derive(table.parameters, only=self.carriers)

    def evidence(self, values: Tensor) -> Tensor:
        """The log density of all that depends on each cell, were these its values."""
        self.put(values.where(values.isfinite(), self.first))
        table, total = self.table, torch.zeros(self.first.shape, dtype=torch.float64)
        for child, rows, owner in self.children:
            density = child.log_density(table.parameters, *table.records.inputs(child, rows))
            total.index_add_(1, owner, density.expand(len(total), -1))
        if self.copula:
            total.index_add_(1, self.copula.owner, self.copula.log_density())
        return total.nan_to_num(-np.inf).where(values.isfinite(), -np.inf)


class _Copula:
    """The copula's density, exp(-z' (R⁻¹ - I) z / 2), at some cells' steps and so many `ahead`."""

    def __init__(self, table: Table, cells: Cells, ahead: np.ndarray, moved: set[str]) -> None:
        self.table = table
        data, self.states = table.records.data, list(table.within)
        self.rows, self.owner = _between(cells, 0, ahead, data.followed)
        self.moved = [name for name in self.states if name in moved]
        places = [table.model.states.index(name) for name in self.states]
        excess = np.linalg.inv(table.copula[..., places, :][..., places]) - np.eye(len(places))
        self.excess = torch.from_numpy(excess).flatten(1, 2)
        worlds = excess.shape[2]
        kind = np.minimum(self.rows[1], 1) * worlds + data.world[self.rows[0]] % worlds
        self.kinds = {k: torch.from_numpy(np.flatnonzero(kind == k)) for k in np.unique(kind)}
        self.scores = {name: self._score(name) for name in self.states}

    def _score(self, state: str, within: Tensor | None = None) -> Tensor:
        table, (person, step) = self.table, self.rows
        within = table.within[state][:, person, step] if within is None else within
        found = torch.zeros(table.chains, len(person), dtype=torch.float64)
        for equation in table.model.equations_of(state):
            if (own := table.governed[equation.name][person, step]).any() and equation.rule.ordered:
                fresh = within[:, own, None].expand(-1, -1, equation.rule.width)
                inputs = table.records.inputs(equation, (person[own], step[own]))
                found[:, own] = equation.abduct(table.parameters, *inputs, fresh)[..., 0]
        return found.clamp(-8, 8)

    def _density(self, scores: Mapping[str, Tensor]) -> Tensor:
        z = torch.stack([scores[name] for name in self.states], -1)
        found = torch.empty(z.shape[:2], dtype=torch.float64)
        for kind, rows in self.kinds.items():
            found[:, rows] = (z[:, rows] @ self.excess[:, kind] * z[:, rows]).sum(-1) / -2
        return found

    def log_density(self) -> Tensor:
        return self._density(self.scores | {name: self._score(name) for name in self.moved})

    def refresh(self, rng: np.random.Generator) -> None:
        """A Metropolis step for the part of each state's noise that its value leaves open."""
        table, (person, step) = self.table, self.rows
        for state in self.states:
            if all(e.rule.exact and e.rule.width == 1 for e in table.model.equations_of(state)):
                continue
            fresh = torch.from_numpy(rng.standard_normal((table.chains, len(person))))
            score, held = self._score(state, fresh), table.within[state][:, person, step]
            gain = self._density(self.scores | {state: score}) - self._density(self.scores)
            accept = gain > -torch.from_numpy(rng.exponential(size=gain.shape))
            table.within[state][:, person, step] = fresh.where(accept, held)
            self.scores[state] = score.where(accept, self.scores[state])
