"""The Markov blanket of some unknown cells, and how well other values of the cells explain it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance
from causalrl.constants.checks import STRONG_CORRELATION
from causalrl.constants.work import IMPUTATION_SUMMARY_STEPS
from causalrl.data import Trajectories
from causalrl.inference.latent.noise import normal_scores
from causalrl.kernels.copula import log_density
from causalrl.model.bound import Values
from causalrl.model.copula import OPEN
from causalrl.model.model import Draws
from causalrl.model.nodes import Parent, descendants
from causalrl.model.records import Cells, Records, View


class Reach:
    """What a cell of one node bears on."""

    def __init__(self, records: Records, node: str) -> None:
        model = records.model
        steps = records.data.steps
        self.carriers = descendants({x: model.nodes[x] for x in model.derived}, [node]) - {node}
        """The user's derived nodes that take it to later steps."""
        self.summaries = {name: x for name, x in model.summaries.items() if x.source == node}
        self.children = []
        """Each with the fewest and the most steps after the cell at which its rows depend on it."""
        self.steps = 0
        """The most of all."""
        stages = np.arange(steps)
        stands = (stages - records.source(node, stages)).max()
        for child in model.stated:
            offsets = []
            for source, lag in child.parents.values():
                if source in self.carriers or (source == node and node in model.baseline):
                    offsets += [int(child.node == node), steps]
                elif source == node:
                    offsets += [lag, lag + stands]
                elif summary := self.summaries.get(source):
                    lasting = summary.lasting or not model.nodes[node].always
                    lasts = allowance(IMPUTATION_SUMMARY_STEPS) if lasting else 1
                    offsets += [lag + 1, lag + lasts if summary.stage is None else steps]
            if offsets and child.node not in model.derived:
                self.children.append((child, min(offsets), max(offsets)))
                self.steps = max(self.steps, *offsets)


@dataclass
class Chains:
    """Records with a copy of their unknown cells for each draw, and what their density needs."""

    draws: Draws
    data: Trajectories
    rng: np.random.Generator
    filled: Values | None = None
    """The columns whose values the gaps begin with. By default they are simulated from the past."""

    def __post_init__(self) -> None:
        self.model = self.draws.model
        self.records = records = Records.of(self.model, self.data).derive(self.draws.parameters)
        self.gapped = records.gapped
        self.unknown = {node: records.gaps(node) for node in self.gapped}
        """Where each node must be imputed: (person, step)."""
        self.unknown |= {node: records.exists(node) for node in self.model.latent}
        self.reach = {node: Reach(records, node) for node in self.unknown}
        self.linked: list[str] = []
        """The states whose noise says something of another's."""
        self.within = np.zeros(0)
        """Where each linked state's noise lies in the range that its value allows, as a normal
        score: (state, chain, person, step)."""

    def derive(self, only: set[str] | None = None) -> None:
        """Bring all the derived nodes up to date, or `only` some."""
        self.records = self.records.derive(self.draws.parameters, only=only)

    @cached_property
    def usable(self) -> dict[str, np.ndarray]:
        """Where each equation applies and its node has a value: (person, step).

        An outcome that nothing reads has none at its gaps, which are not filled.
        """
        return {
            e.name: self.records.governed(e.node, e.name) & self.records.complete([Parent(e.node)])
            for e in self.model.stated
        }


class Blanket:
    """The Markov blanket of some unknown cells of one node, of which no two bear on the same row.

    Values are (chain, cell). So is `tied`, which counts the gaps after a cell that hold its value,
    and so move with it.
    """

    def __init__(self, chains: Chains, node: str, cells: Cells, tied: np.ndarray) -> None:
        self.chains = chains
        self.cells = cells
        self.reach = reach = chains.reach[node]
        self.first = chains.records.pick(node, cells)
        """The values that the cells began with."""
        longest = tied.max(0)
        correlation = abs(np.triu(chains.draws.copula.correlations.mean(0)[1], 1)).max(initial=0)
        ahead = longest + min(int(correlation > STRONG_CORRELATION), reach.steps)
        moved = {node}
        self.children = []
        for child, first, last in reach.children:
            rows, owner = self.after(first, longest + last, chains.usable[child.name])
            if len(owner):
                self.children.append((child, View(rows), torch.from_numpy(owner)))
                if first <= ahead.max():
                    moved.add(child.node)
        self._views = [view for _, view, _ in self.children]
        self.copula = None
        if moved & set(chains.linked):
            rows, owner = self.after(0, ahead, chains.data.followed)
            self.copula = _CopulaTerm(chains, rows, moved)
            self._copula_owner = torch.from_numpy(owner)
            self._views += self.copula.views.values()

        anywhere = np.ones_like(chains.unknown[node])
        rows, owner = self.after(0, longest, anywhere)
        weights = rows[1] - cells[1][owner] <= tied[:, owner]
        self._changes = {node: (rows, owner, weights, chains.records.pick(node, rows).numpy())}
        """Where the node and its summaries follow the cells, by what weights, and from what."""
        rows, owner = self.after(1, longest + reach.steps, anywhere)
        for name, summary in reach.summaries.items():
            weights = np.zeros(())
            for k in range(longest.max() + 1):
                step = cells[1][owner] + k
                enters = (k <= tied[:, owner]) & (step < rows[1])
                weights = weights + np.where(enters, summary.weights(step, rows[1]), 0)
            self._changes[name] = rows, owner, weights, chains.records.pick(name, rows).numpy()

    def after(self, first: int, last: np.ndarray, among: np.ndarray) -> tuple[Cells, np.ndarray]:
        """The rows from `first` to `last` steps after each cell, `among` these (person, step), and
        the cell that owns each."""
        person, step = self.cells
        steps = among.shape[1]
        offsets = np.arange(first, min(last.max() + 1, steps))
        later = step[:, None] + offsets
        inside = (offsets <= last[:, None]) & (later < steps)
        owner, k = np.nonzero(inside & among[person[:, None], later % steps])
        return (person[owner], later[owner, k]), owner

    def put(self, values: Tensor) -> None:
        """Give the cells these values in the records, and update what is derived from them."""
        for name, (rows, owner, weights, before) in self._changes.items():
            if summary := self.reach.summaries.get(name):
                change = summary.number(values) - summary.number(self.first)
                after = before + weights * change.numpy().take(owner, 1)
            else:
                after = np.where(weights, values.numpy().take(owner, 1), before)
            column = self.chains.records.values[name].numpy()
            np.atleast_3d(column)[:, *rows] = after  # A trait is held as one step.
        if self.reach.carriers:
            self.chains.derive(self.reach.carriers)
        changed = {*self.reach.carriers, *self._changes}
        for view in self._views:
            view.forget(changed)

    def log_density(self) -> Tensor:
        """The log density of all that depends on each cell, as it stands."""
        parameters = self.chains.draws.parameters
        total = torch.zeros_like(self.first)
        for child, view, owner in self.children:
            density = child.log_density(parameters, *view.inputs(self.chains.records, child))
            total.index_add_(1, owner, density.expand(len(total), -1))
        if self.copula:
            total.index_add_(1, self._copula_owner, self.copula.log_density())
        return total.nan_to_num(-np.inf)

    def evidence(self, values: Tensor) -> Tensor:
        """The `log_density`, once the cells have been given these values."""
        finite = values.isfinite()
        self.put(values.where(finite, self.first))
        if self.copula:
            self.copula.rescore()
        return self.log_density().where(finite, -np.inf)


class _CopulaTerm:
    """The copula's density, exp(-z' (R⁻¹ - I) z / 2), at some rows of a blanket.

    The scores z are (linked state, chain, row). Only those of the `moved` nodes follow the cells.
    Making one takes a Metropolis step for what each value leaves open of its noise.
    """

    def __init__(self, chains: Chains, rows: Cells, moved: set[str]) -> None:
        self.chains = chains
        self._moved = [k for k, state in enumerate(chains.linked) if state in moved]
        person, step = rows
        size = len(chains.linked)
        excess = np.linalg.inv(chains.draws.copula.among(chains.linked)) - np.eye(size)
        self._excess = excess.reshape(len(excess), -1, size, size).copy()
        worlds = excess.shape[2]
        self._matrix = np.minimum(step, 1) * worlds + chains.data.world[person] % worlds
        self.views: dict[bytes, View] = {}
        self._parts: list[list] = []
        """For each state, each of its equations with the rows that it governs."""
        self._within = chains.within[..., *rows]
        self._scores = np.empty(self._within.shape)
        shape = self._scores.shape[1:]
        proposals = []
        for k, state in enumerate(chains.linked):
            equations = chains.model.equations_of(state)
            self._parts.append([])
            for equation in equations:
                own = chains.usable[equation.name][rows]
                if own.any() and equation.rule.ordered:
                    view = self.views.setdefault(own.tobytes(), View((person[own], step[own])))
                    places = slice(None) if own.all() else np.flatnonzero(own)
                    self._parts[k].append((equation, places, view))
            if all(equation.rule.pins_noise for equation in equations):
                (self._scores[k],) = self._abducted(k, self._within[k])
            else:
                within = chains.rng.standard_normal(shape)
                self._scores[k], scores = self._abducted(k, self._within[k], within)
                proposals.append((k, within, scores, chains.rng.exponential(size=shape)))
        for k, within, scores, slack in proposals:
            before = self.log_density()
            held = self._scores[k].copy()
            self._scores[k] = scores
            accept = (self.log_density() - before).numpy() > -slack
            self._scores[k] = np.where(accept, scores, held)
            self._within[k][accept] = within[accept]
            chains.within[k][:, *rows] = self._within[k]

    def _abducted(self, k: int, *tries: np.ndarray) -> np.ndarray:
        """A state's scores, for each try of their place in their range: (try, chain, row)."""
        within = np.stack(tries, 1)
        scores = np.zeros(within.shape)
        for equation, places, view in self._parts[k]:
            scores[..., places] = normal_scores(
                equation,
                self.chains.draws.parameters,
                within[..., places],
                *view.inputs(self.chains.records, equation),
            )
        return scores.clip(-OPEN, OPEN).swapaxes(0, 1)

    def rescore(self) -> None:
        """Abduct the moved states' scores again, after the cells have changed."""
        for k in self._moved:
            (self._scores[k],) = self._abducted(k, self._within[k])

    def log_density(self) -> Tensor:
        """The log density of each (chain, row)."""
        density = np.empty(self._scores.shape[1:])
        log_density(self._excess, self._matrix, self._scores, density)
        return torch.from_numpy(density)
