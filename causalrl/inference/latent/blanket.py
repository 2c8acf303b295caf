"""The rows that some unknown cells bear on, and how well other values of the cells explain them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance
from causalrl.kernels.copula import log_density
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.equation import Equation
from causalrl.model.model import Model
from causalrl.model.nodes import descendants
from causalrl.model.records import Cells, Records, View

_MOST = np.finfo(float).max
_LASTS = 3  # The steps through which a gap is judged by the running averages that it enters.
_WEAK = np.array([0.2, 0.1])  # Correlations that explain too little, at the first and later steps.
_STRONG = 0.3  # Above this correlation, two children of a cell are no longer separate evidence.


def linked_states(model: Model, copula: Copula) -> list[str]:
    """The states whose noise says something of another's."""
    sizes = np.abs(copula.correlations.mean(0) - np.eye(len(model.states))).max((1, 3))
    strong = zip(model.states, (sizes.T > _WEAK).any(1), strict=True)
    linked = [name for name, is_so in strong if is_so and model.nodes[name].always]
    return linked if len(linked) > 1 else []


class Bearing(NamedTuple):
    """What a cell of some node bears on."""

    carriers: set[str]
    """The user's derived nodes that take it to later steps."""
    children: list[tuple[Equation, int, int]]
    """Each with the fewest and the most steps after the cell at which its rows may depend on it."""
    reach: int


@dataclass
class Table:
    """Completed records with a copy for each chain, and all that their density depends on."""

    records: Records
    parameters: Values
    copula: Copula
    chains: int
    within: dict[str, Tensor]
    """Where a linked state's noise lies in the range that its value allows, as a normal score."""

    @property
    def model(self) -> Model:
        return self.records.model

    @cached_property
    def governed(self) -> dict[str, np.ndarray]:
        return {e.name: self.records.governed(e.node, e.name) for e in self.model.stated}

    @cached_property
    def usable(self) -> dict[str, np.ndarray]:
        """The rows of each equation that have a value. An outcome that nothing reads may not."""
        found = {}
        for equation in self.model.stated:
            rows, values = self.governed[equation.name], self.records.values[equation.node]
            found[equation.name] = rows if values.ndim == 2 else rows & ~values[0].isnan().numpy()
        return found

    @cached_property
    def _bearings(self) -> dict[str, Bearing]:
        return {}

    def bearing(self, node: str) -> Bearing:
        if node not in self._bearings:
            model = self.model
            carriers = descendants({x: model.nodes[x] for x in model.derived}, [node]) - {node}
            spans = [
                (child, min(offsets), max(offsets))
                for child in model.stated
                if child.node not in model.derived
                and (offsets := self._offsets(node, carriers, child))
            ]
            self._bearings[node] = Bearing(carriers, spans, max((x[2] for x in spans), default=0))
        return self._bearings[node]

    def _offsets(self, node: str, carriers: set[str], child: Equation) -> list[int]:
        model, steps, found = self.model, self.records.data.steps, list[int]()
        for source, lag in child.parents.values():
            if source in carriers or (source == node and node in model.traits):
                found += [int(child.node == node), steps]
            elif source == node:
                stages = np.arange(steps)
                found += [lag, lag + int((stages - self.records.source(node, stages)).max())]
            elif (summary := model.summaries.get(source)) and summary.source == node:
                lasts = allowance(_LASTS) if summary.lasting or not model.nodes[node].always else 1
                found += [lag + 1, lag + lasts if summary.stage is None else steps]
        return found


def _between(
    cells: Cells, first: int, last: np.ndarray, usable: np.ndarray
) -> tuple[Cells, np.ndarray]:
    """The usable rows from `first` to `last` steps after each cell, and whose they are."""
    (person, step), steps = cells, usable.shape[1]
    offsets = np.arange(first, min(int(last.max()) + 1, steps))
    later = step[:, None] + offsets
    inside = (offsets <= last[:, None]) & (later < steps)
    owner, k = np.nonzero(inside & usable[person[:, None], later % steps])
    return (person[owner], later[owner, k]), owner


def _totals(owner: np.ndarray, values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """For each chain and cell, the sum of the values, (chain, row), of the rows that it owns."""
    places = owner + shape[1] * np.arange(shape[0])[:, None]
    values = values if len(values) == shape[0] else np.broadcast_to(values, places.shape)
    return np.bincount(places.ravel(), values.ravel(), shape[0] * shape[1]).reshape(shape)


class _Place(NamedTuple):
    """Where a node or one of its summaries changes with the cells."""

    name: str
    places: np.ndarray
    owner: np.ndarray
    weights: np.ndarray
    before: np.ndarray


class Blanket:
    """Some unknown cells of one node, of which no two bear on the same row.

    `tied`, (chain, cell), counts the gaps after a cell that hold its value, and so move with it.
    """

    def __init__(self, table: Table, node: str, cells: Cells, tied: Tensor | None = None) -> None:
        self.table, self.node, self.cells, self.bearing = table, node, cells, table.bearing(node)
        self.first = table.records.pick(node, cells)
        self.tied = np.zeros((1, len(cells[0])), int) if tied is None else tied.numpy()
        self.longest, self.children = self.tied.max(0), []
        strong = int(np.abs(np.triu(table.copula.correlations.mean(0)[1], 1)).max() > _STRONG)
        ahead, moved = self.longest + min(strong, self.bearing.reach), {node}
        for child, first, last in self.bearing.children:
            rows, owner = _between(cells, first, self.longest + last, table.usable[child.name])
            if len(owner):
                self.children.append((child, View(rows), owner))
                moved |= {child.node} if first <= ahead.max() else set()
        self.copula = _Copula(table, cells, ahead, moved) if moved & set(table.within) else None
        self.places = list(self._places())

    def _places(self) -> Iterator[_Place]:
        records, start = self.table.records, self.cells[1]
        anywhere, steps = np.ones(records.data.present.shape, bool), records.data.steps

        def place(name: str, rows: Cells, owner: np.ndarray, weights: np.ndarray) -> _Place:
            places = rows[0] if records.values[name].ndim == 2 else rows[0] * steps + rows[1]
            return _Place(name, places, owner, weights, records.pick(name, rows).numpy())

        rows, owner = _between(self.cells, 0, self.longest, anywhere)
        yield place(self.node, rows, owner, rows[1] - start[owner] <= self.tied[:, owner])
        rows, owner = _between(self.cells, 1, self.longest + self.bearing.reach, anywhere)
        for name, summary in self.table.model.summaries.items():
            if summary.source == self.node:
                weights = np.zeros(())
                for k in range(int(self.longest.max()) + 1):
                    counts = (k <= self.tied[:, owner]) & (start[owner] + k < rows[1])
                    weights = weights + np.where(
                        counts, summary.weights(start[owner] + k, rows[1]), 0
                    )
                yield place(name, rows, owner, weights)

    def put(self, values: Tensor) -> None:
        """Give the cells these values, (chain, cell)."""
        table, carriers = self.table, self.bearing.carriers
        for name, places, owner, weights, before in self.places:
            if summary := table.model.summaries.get(name):
                change = summary.number(values).numpy() - summary.number(self.first).numpy()
                after = before + weights * change.take(owner, 1)
            else:
                after = np.where(weights, values.numpy().take(owner, 1), before)
            column = table.records.values[name]
            column.view(len(column), -1).numpy()[:, places] = after
        if carriers:
            table.records = table.records.derive(table.parameters, only=carriers)
        changed = {*carriers, *(place.name for place in self.places)}
        for view in (*(x[1] for x in self.children), *(self.copula.views if self.copula else ())):
            view.forget(changed)

    @np.errstate(invalid="ignore")
    def evidence(self, values: Tensor | None = None) -> Tensor:
        """The log density of all that depends on each cell, were these its values, or as it is."""
        table, finite = self.table, np.isfinite((self.first if values is None else values).numpy())
        if values is not None:
            self.put(values if finite.all() else values.where(torch.from_numpy(finite), self.first))
        total = np.zeros(self.first.shape)
        for child, view, owner in self.children:
            density = child.log_density(table.parameters, *view.inputs(table.records, child))
            total += _totals(owner, density.numpy(), total.shape)
        if copula := self.copula:
            total += _totals(
                copula.owner, copula.log_density(moved=values is not None), total.shape
            )
        return torch.from_numpy(
            np.where(finite & ~np.isnan(total), total.clip(-_MOST, _MOST), -np.inf)
        )


class _Copula:
    """The copula's density, exp(-z' (R⁻¹ - I) z / 2), at some cells' steps and so many `ahead`."""

    def __init__(self, table: Table, cells: Cells, ahead: np.ndarray, moved: set[str]) -> None:
        self.table, self.states, data = table, list(table.within), table.records.data
        (person, step), self.owner = self.rows, _ = _between(cells, 0, ahead, data.followed)
        self.moved = [k for k, name in enumerate(self.states) if name in moved]
        excess = np.linalg.inv(table.copula.among(self.states)) - np.eye(len(self.states))
        self.excess, worlds = excess.reshape(len(excess), -1, *excess.shape[3:]), excess.shape[2]
        self.kind = np.minimum(step, 1) * worlds + data.world[person] % worlds
        self.parts, views = list[list[tuple[Equation, Any, View]]](), dict[bytes, View]()
        for state in self.states:
            self.parts.append([])
            for equation in table.model.equations_of(state):
                if (
                    own := table.governed[equation.name][person, step]
                ).any() and equation.rule.ordered:
                    view = views.setdefault(own.tobytes(), View((person[own], step[own])))
                    self.parts[-1].append(
                        (equation, slice(None) if own.all() else np.flatnonzero(own), view)
                    )
        self.views = list(views.values())
        self.within = [table.within[state].numpy()[:, person, step] for state in self.states]
        self.scores = np.empty((len(self.states), table.chains, len(person)))

    def _scores(self, k: int, within: np.ndarray) -> np.ndarray:
        """A state's scores for one or more tries, both (chain, try, row)."""
        table, found = self.table, np.zeros(within.shape)
        for equation, own, view in self.parts[k]:
            fresh = torch.from_numpy(within[..., own, None]).expand(-1, -1, -1, equation.rule.width)
            parents, value = view.inputs(table.records, equation)
            parents = {name: x.unsqueeze(1) for name, x in parents.items()}
            noise = equation.abduct(table.parameters, parents, value.unsqueeze(1), fresh)
            found[..., own] = noise.numpy()[..., 0]
        return found.clip(-8, 8)

    def _density(self, scores: np.ndarray) -> np.ndarray:
        log_density(
            np.ascontiguousarray(self.excess),
            self.kind,
            scores,
            found := np.empty(scores.shape[1:]),
        )
        return found

    def log_density(self, *, moved: bool) -> np.ndarray:
        scores = self.scores.copy()
        for k in self.moved if moved else ():
            scores[k] = self._scores(k, self.within[k][:, None])[:, 0]
        return self._density(scores)

    def refresh(self, rng: np.random.Generator) -> None:
        """Find the scores, with a Metropolis step for what each value leaves open of its noise."""
        table, shape, tries = self.table, self.scores.shape[1:], dict[int, tuple]()
        for k, state in enumerate(self.states):
            within = [self.within[k]]
            if not all(e.rule.pins_noise for e in table.model.equations_of(state)):
                within.append(rng.standard_normal(shape))
            self.scores[k], *tried = self._scores(k, np.stack(within, 1)).swapaxes(0, 1)
            tries |= {k: (within[1], tried[0], rng.exponential(size=shape))} if tried else {}
        for k, (fresh, score, slack) in tries.items():
            before, held = self._density(self.scores), self.scores[k].copy()
            self.scores[k] = score
            accept = self._density(self.scores) - before > -slack
            self.scores[k] = np.where(accept, score, held)
            self.within[k] = np.where(accept, fresh, self.within[k])
            table.within[self.states[k]].numpy()[:, *self.rows] = self.within[k]
