"""Smoothing: abduction of missing cells and latent nodes, given all that was recorded."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import WEAK_CORRELATIONS
from causalrl.constants.work import (
    IMPUTATION_SWEEPS,
    LATENT_SWEEPS,
    MAX_ENUMERATED_VALUES,
    MAX_HELD_GAPS,
    RANDOM_WALK_STEPS,
)
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.inference.latent.blanket import Blanket, Chains
from causalrl.inference.latent.bootstrap import bootstrap_paths
from causalrl.inference.latent.marginal import Marginal
from causalrl.inference.latent.moves import Moves
from causalrl.inference.latent.noise import draw_rows
from causalrl.inference.objective import blocks
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.model import Draws
from causalrl.model.records import Cells, Records, cells_of


class Smoother(Chains):
    """Metropolis-Hastings for p(unknowns | records, θ), with a chain for each draw of θ.

    Cells that bear on no common row are updated at once. Latent nodes begin as draws from
    `Marginal.sample`, and are moved only for the people for whom those may be off.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sweeps = 0
        self._marginal: Marginal | None = None
        self.poor = np.zeros(len(self.data), bool)
        """The people whose latent nodes no normal describes."""
        self._link(branches=False)
        self._redraw_latent()
        if self.gapped:
            start = self.filled or self._simulated()
            for node in self.gapped:
                shape = len(self.draws), *start[node].shape[1:]
                self.records.values[node] = start[node].expand(shape).clone()
            self.derive()

    def _simulated(self) -> Values:
        """The columns, with each gap drawn given only the past: (chain, person, step)."""
        model = self.model
        filled = {
            x: self.records.values[x].repeat_interleave(len(self.draws), 0) for x in self.gapped
        }
        worlds = Worlds.of(self.draws, self.data, 0)
        outcomes = any(node in filled or model.depths[node] for node in model.unseen)
        layers = Recorded(self.records), FreshNoise(self.rng)
        for step in run(worlds, layers, self.data.lengths, outcomes=outcomes):
            for node, values in filled.items():
                gaps = self.unknown[node][worlds.people, step]
                if gaps.any():
                    column = np.atleast_3d(values.numpy())  # A covariate is held as one step.
                    column[:, worlds.people[gaps], step] = worlds.real(node)[:, gaps]
        return filled

    def use(self, draws: Draws) -> None:
        """Go on under these draws. A lone chain branches into one for each."""
        branches = len(self.draws) < len(draws)
        self.draws = draws
        if branches:
            values = self.records.values
            for node in self.unknown:
                values[node] = values[node].repeat_interleave(len(draws), 0)
        if branches or self.model.latent:
            self.derive()
        self._link(branches)
        self._redraw_latent()  # The parameters were drawn with those integrated out.

    def _link(self, branches: bool) -> None:
        """Find the states whose noises go together, under the draws in use."""
        draws = self.draws
        states = self.model.states
        strongest = abs(draws.copula.correlations.mean(0) - np.eye(len(states))).max(
            (1, 3), initial=0
        )
        linked = [
            state
            for state, sizes in zip(states, strongest.T, strict=True)
            if self.unknown and (sizes > WEAK_CORRELATIONS).any() and self.model.nodes[state].always
        ]
        if len(linked) < 2:
            linked = []
        if branches or linked != self.linked:
            self.linked = linked
            shape = len(linked), len(draws), *self.data.present.shape
            self.within = self.rng.standard_normal(shape)

    def _redraw_latent(self) -> None:
        """Draw the latent nodes afresh, given the records and whatever fills their gaps."""
        if not self.model.latent:
            return
        equations = blocks(self.model, self.model.stated)[-1]
        last = self._marginal
        marginal = last.on(self.records) if last else Marginal(self.records, equations)
        self._marginal = marginal
        self._drawn = marginal.sample(self.draws.parameters, len(self.draws), self.rng)
        # The chains of those who have needed a sampler go on from where they are.
        self._replace_latent(self._drawn.values, torch.from_numpy(~self.poor)[None])
        self.resort_to_sampler(self._drawn.poor)

    def _replace_latent(self, values: Values, where: Tensor) -> None:
        """Give the latent nodes these values, within a mask that is (chain, person)."""
        for node, new in values.items():
            mask = where[..., None] if new.ndim > 2 else where
            self.records.values[node] = new.where(mask, self.records.values[node]).contiguous()

    def resort_to_sampler(self, people: np.ndarray) -> None:
        """Make moves on the latent nodes of the people in this mask, from now on.

        The first is a whole path from a particle filter, which is accepted by the ratio of the two
        estimates of their likelihood (Andrieu, Doucet and Holenstein 2010).
        """
        new = np.flatnonzero(people & ~self.poor)
        if not len(new):
            return
        self.poor[new] = True
        paths, log_likelihood = bootstrap_paths(self.draws, self.records.take(new), self.rng)
        slack = torch.from_numpy(self.rng.exponential(size=log_likelihood.shape))
        accepted = torch.zeros(len(self.draws), len(self.data), dtype=torch.bool)
        accepted[:, new] = log_likelihood + slack > self._drawn.log_likelihood[:, new]
        places = np.searchsorted(new, np.arange(len(self.data))).clip(max=len(new) - 1)
        self._replace_latent({node: x[:, places] for node, x in paths.items()}, accepted)

    def _moved(self, node: str) -> np.ndarray:
        """The cells of a node that moves are made on: (person, step)."""
        if node not in self.model.latent or self.linked:
            return self.unknown[node]
        gapped = (self.unknown[name].any(1) for name in self.gapped)
        return self.unknown[node] & np.any([self.poor, *gapped], 0)[:, None]

    def _batches(self, equation: Equation, holds: bool) -> Iterator[Cells]:
        """The equation's unknown cells, in as few sets as leave no two bearing on one row."""
        node = equation.node
        unknown = self._moved(node) & self.records.governed(node, equation.name)
        reach = self.reach[node]
        steps = unknown.shape[1]
        if reach.steps < steps - 1 and any(x.lasting for x in reach.summaries.values()):
            shortcut(f"A gap in {node!r} was filled from the next {reach.steps} steps alone.")
        apart = max(reach.steps + 1, 2) + (MAX_HELD_GAPS if holds else 0)
        turns = unknown.cumsum(1)
        if turns.max(initial=0) > apart:
            turns[:] = np.arange(1, steps + 1) % apart
        for turn in np.unique(turns[unknown]):
            yield cells_of(unknown & (turns == turn))

    def _holding(self, equation: Equation, cells: Cells) -> tuple[np.ndarray, Tensor, Tensor]:
        """How many of the gaps after each cell move with it, and the values before and after them.

        All are (chain, cell). The gaps that move are those in which a fresh draw from the
        `equation` would repeat the last value, which does not depend on the cell's own. If they do
        not hold the cell's value now, it moves alone.
        """
        person, step = cells
        node = equation.node
        records = self.records
        gaps = self.unknown[node] & records.governed(node, equation.name)
        gaps = np.pad(gaps, ((0, 0), (0, 1)))
        value = records.pick(node, cells)
        tied = torch.zeros_like(value, dtype=torch.long)
        held = torch.ones_like(value).bool()
        lasting = np.arange(len(person))  # The cells with k gaps in a row after them.
        for k in range(1, MAX_HELD_GAPS + 1):
            lasting = lasting[gaps[person[lasting], step[lasting] + k]]
            if not len(lasting):
                break
            later = person[lasting], step[lasting] + k
            drawn = draw_rows(self.draws, records, equation, later, self.rng)
            stays = (drawn == records.pick(node, later, 1)) & (tied[:, lasting] == k - 1)
            tied[:, lasting] += stays
            held[:, lasting] &= ~stays | (records.pick(node, later) == value[:, lasting])
        tied *= held
        padded = torch.nn.functional.pad(records.values[node], (1, 1), value=np.nan).flatten(1)
        place = torch.from_numpy(person * (gaps.shape[1] + 1) + step)
        return tied.numpy(), padded[:, place], padded.gather(1, place + 2 + tied)

    def _levels(self, node: str) -> list[float]:
        """The values of a discrete node, if it has few."""
        if count := self.model.nodes[node].space.levels:
            return list(range(count))
        values = self.data.known.get(node, np.zeros(0))
        distinct = np.unique(values[~np.isnan(values)])
        return distinct.tolist() if len(distinct) <= MAX_ENUMERATED_VALUES else []

    def _update(self, equation: Equation) -> None:
        """Update the equation's unknown cells, by the moves that suit its noise rule."""
        node = equation.node
        rule = equation.rule
        levels = [] if rule.exact else self._levels(node)
        # The node's equation, if any, under which it may keep its last value.
        holder = next((e for e in self.model.equations_of(node) if e.rule.repeats), None)
        for cells in self._batches(equation, bool(holder)):
            tied = np.zeros((1, len(cells[0])), int)
            if holder:
                tied, before, after = self._holding(holder, cells)
            blanket = Blanket(self, node, cells, tied)
            moves = Moves(blanket, equation)
            if equation.joint:
                moves.walk(RANDOM_WALK_STEPS)
            elif holder:
                moves.copy(before, after, 3)
            elif levels and self._sweeps == 1:
                moves.enumerate(levels)
            elif levels or not rule.ordered or rule.width > 1:
                moves.redraw(2)
            elif self._sweeps % 2:
                moves.aim(2)
            else:  # These need no peak, so they also suit a target with a wall, or with two.
                moves.redraw(1)
                moves.nudge(0.9)
                moves.nudge(0.99)
            blanket.put(moves.current)
        # A move changes the node's summaries only as far ahead as it is judged by them.
        self.derive({*self.model.derived, *self.reach[node].summaries})

    @torch.no_grad()
    def sweep(self, times: int, only: Collection[str] | None = None) -> Records:
        """Update every unknown, or `only` some nodes, with a few proposals each, so many times."""
        self.derive(set(self.model.derived))
        for _ in range(times):
            self._sweeps += 1
            for equation in self.model.stated:
                if equation.node in (self.unknown if only is None else only):
                    self._update(equation)
        return self.records


def complete(draws: Draws, data: Trajectories, rng: np.random.Generator) -> Records:
    """The data with their gaps, latent nodes and derived nodes filled in, once for each draw."""
    smoother = Smoother(draws, data, rng)
    if smoother.poor.any():
        smoother.sweep(allowance(LATENT_SWEEPS), draws.model.latent)
    return smoother.sweep(allowance(IMPUTATION_SWEEPS))


def retrace(
    draws: Draws, data: Trajectories, rng: np.random.Generator
) -> tuple[Recorded, FreshNoise]:
    """The layers under which the real world is the records, completed."""
    return Recorded(complete(draws, data, rng)), FreshNoise(rng)
