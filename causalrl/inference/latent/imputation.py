"""Abduction of missing cells and latent traits, given the parameters and all that was recorded."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.inference.latent.blanket import Blanket, Table, linked_states
from causalrl.inference.latent.moves import Moves
from causalrl.inference.latent.quadrature import Marginal, objectives
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.model import Draws
from causalrl.model.records import Cells, Records, cells_of

SWEEPS = 3
_FEW, _LONGEST_HOLD = 12, 10


class Sampler:
    """Metropolis-Hastings with a chain for each draw of the parameters.

    Cells that bear on no common row are updated at once. Gaps begin at the values in `filled`, or
    else as a simulation from the past.
    """

    def __init__(
        self,
        draws: Draws,
        data: Trajectories,
        rng: np.random.Generator,
        filled: Values | None = None,
    ) -> None:
        self.model, self.rng, self.turn = draws.model, rng, 0
        records = Records.of(draws.model, data).derive(draws.parameters)
        self.table, gapped = Table(records, {}, draws.copula, len(draws), {}), records.gapped
        self.unknown = {node: records.gaps(node) for node in gapped}
        self.unknown |= {trait: records.exists(trait) for trait in self.model.traits}
        self.use(draws)
        self.redraw_traits()
        if gapped:
            start = filled or self._simulated(draws, gapped)
            records.values.update({n: start[n].expand(len(draws), -1, -1).clone() for n in gapped})
            self.table.records = records.derive(draws.parameters)

    @property
    def records(self) -> Records:
        return self.table.records

    def _simulated(self, draws: Draws, gapped: list[str]) -> dict[str, Tensor]:
        data, values = self.records.data, self.records.values
        filled = {node: values[node].repeat(len(draws), 1, 1) for node in gapped}
        worlds = Worlds.of(draws, data, 0)
        outcomes = any(node in gapped or self.model.depths[node] for node in self.model.unseen)
        layers = Recorded(self.records), FreshNoise(self.rng)
        for step in run(worlds, layers, data.lengths, outcomes=outcomes):
            for node in gapped:
                if (gaps := self.unknown[node][worlds.people, step]).any():
                    drawn = torch.from_numpy(worlds.real(node)[:, gaps])
                    filled[node][:, worlds.people[gaps], step] = drawn
        return filled

    def use(self, draws: Draws) -> None:
        """Go on under these draws. A lone chain branches into one for each."""
        table, shape = self.table, (len(draws), *self.records.data.present.shape)
        if table.chains < len(draws):
            for node in self.unknown:
                table.records.values[node] = torch.cat([table.records.values[node]] * len(draws))
            table.records = table.records.derive(draws.parameters)
        table.parameters, table.copula, table.chains = draws.parameters, draws.copula, len(draws)
        linked = linked_states(self.model, draws.copula) if self.unknown else []
        if list(table.within) != linked or any(x.shape != shape for x in table.within.values()):
            table.within = {n: torch.from_numpy(self.rng.standard_normal(shape)) for n in linked}

    def redraw_traits(self) -> None:
        """From each person's posterior under each draw, as quadrature finds it."""
        if not self.model.traits:
            return
        # Once gaps are filled, each chain has a table of its own.
        tables = max((len(self.records.values[node]) for node in self.records.gapped), default=1)
        drawn = []
        for k, chains in enumerate(np.array_split(np.arange(self.table.chains), tables)):
            marginal = objectives(self.records.draw(k), self.model.stated)[-1]
            assert isinstance(marginal, Marginal)
            own = {site: values[chains] for site, values in self.table.parameters.items()}
            drawn.append(marginal.sample(own, len(chains), self.rng))
        self.records.values.update({n: torch.cat([x[n] for x in drawn]) for n in self.model.traits})

    def _batches(self, equation: Equation) -> Iterator[Cells]:
        """The equation's unknown cells, in as few sets as leave no two bearing on one row."""
        unknown = self.unknown[equation.node] & self.table.governed[equation.name]
        reach, steps = self.table.bearing(equation.node).reach, unknown.shape[1]
        lasting = (x for x in self.model.summaries.values() if x.lasting)
        if reach < steps - 1 and any(x.source == equation.node for x in lasting):
            shortcut(f"A gap in {equation.node!r} was filled from the next {reach} steps alone.")
        apart = max(reach + 1, 2) + _LONGEST_HOLD * bool(self._holder(equation.node))
        turns = unknown.cumsum(1)
        if turns.max(initial=0) > apart:
            turns = np.broadcast_to((np.arange(steps) + 1) % apart, unknown.shape)
        for turn in np.unique(turns[unknown]):
            yield cells_of(unknown & (turns == turn))

    def _holder(self, node: str) -> Equation | None:
        """The node's equation under which it may keep its last value."""
        return next((e for e in self.model.equations_of(node) if e.rule.repeats), None)

    def _holding(self, equation: Equation, cells: Cells) -> tuple[Tensor, Tensor, Tensor]:
        """How many of the gaps after each cell move with it, and the values around them all.

        They are those that a fresh draw would hold, which does not depend on the cell's value. If
        they do not hold it now, the cell moves alone.
        """
        (person, step), node, records = cells, equation.node, self.records
        gaps = np.pad(self.unknown[node] & self.table.governed[equation.name], ((0, 0), (0, 1)))
        value, inside = records.pick(node, cells), np.ones(len(person), bool)
        tied, even = torch.zeros(value.shape, dtype=torch.long), torch.ones(value.shape).bool()
        for k in range(1, _LONGEST_HOLD + 1):
            if not (inside := inside & gaps[person, np.minimum(step + k, gaps.shape[1] - 1)]).any():
                break
            later = person[inside], step[inside] + k
            parents, held = records.inputs(equation, later)
            noise = torch.from_numpy(self.rng.standard_normal((*held.shape, equation.rule.width)))
            stays = equation.replay(self.table.parameters, parents, noise)
            stays = (stays == records.pick(node, later, 1)) & (tied[:, inside] == k - 1)
            tied[:, inside] += stays
            even[:, inside] &= ~stays | (held == value[:, inside])
        tied *= even
        rows = torch.nn.functional.pad(records.values[node], (1, 1), value=torch.nan).flatten(1)
        place = torch.from_numpy(person * (gaps.shape[1] + 1) + step)
        return tied, rows[:, place], rows.gather(1, place + 2 + tied)

    def _levels(self, node: str) -> list[float]:
        """The values of a node that has few."""
        if count := self.model.nodes[node].space.levels:
            return list(range(count))
        values = self.records.data.known.get(node, np.zeros(0))
        distinct = np.unique(values[~np.isnan(values)])
        return distinct.tolist() if len(distinct) <= _FEW else []

    def _update(self, equation: Equation, cells: Cells, levels: list[float]) -> None:
        rule, holder = equation.rule, self._holder(equation.node)
        tied, *around = self._holding(holder, cells) if holder else (None,)
        moves = Moves(Blanket(self.table, equation.node, cells, tied), equation, self.rng)
        if holder:
            moves.copy(around[0], around[1], 3)
        elif levels and self.turn == 1:
            moves.enumerate(levels)
        elif levels or not rule.ordered or rule.width > 1:
            moves.redraw(2)
        elif self.turn % 2:
            moves.aim(2)
        else:  # These need no peak, so they also suit a target with a wall, or with two.
            moves.redraw(1)
            moves.nudge(0.9)
            moves.nudge(0.99)
        moves.blanket.put(moves.current)

    @torch.no_grad()
    def sweep(self, times: int) -> Records:
        """Update every unknown, with a few proposals each, so many times."""
        table = self.table
        derived = set(self.model.derived)
        table.records = table.records.derive(table.parameters, only=derived)
        for _ in range(times if self.unknown else 0):
            self.turn += 1
            for equation in (e for e in self.model.stated if e.node in self.unknown):
                levels = [] if equation.rule.exact else self._levels(equation.node)
                for cells in self._batches(equation):
                    self._update(equation, cells, levels)
                # A move changes the node's summaries only as far ahead as it is judged by them.
                own = {
                    name for name, x in self.model.summaries.items() if x.source == equation.node
                }
                table.records = table.records.derive(table.parameters, only=derived | own)
        return table.records


def complete(draws: Draws, data: Trajectories, rng: np.random.Generator) -> Records:
    """The data with their gaps, latent traits and derived nodes filled in, once for each draw."""
    return Sampler(draws, data, rng).sweep(allowance(SWEEPS))


def retrace(
    draws: Draws, data: Trajectories, rng: np.random.Generator
) -> tuple[Recorded, FreshNoise]:
    """The layers under which the real world is the records, completed."""
    return Recorded(complete(draws, data, rng)), FreshNoise(rng)
