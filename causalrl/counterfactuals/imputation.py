"""Abduction of missing cells and latent traits, given the parameters and all that was recorded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from causalrl.counterfactuals.layers import Chance, Recorded
from causalrl.counterfactuals.step import run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.data import Trajectories
from causalrl.inference.latent import Marginal, objectives
from causalrl.scm.equation import Equation, Values
from causalrl.scm.model import Draws
from causalrl.scm.nodes import descendants
from causalrl.scm.records import Cells, Records, cells_of

# How much of its noise a proposal keeps, in turn: none explores, and most suits a tight child.
_PERSISTENCE = (0.0, 0.9, 0.0, 0.99, 0.6, 0.999)

Children = list[tuple[Equation, Cells, Tensor]]
"""Rows that some cells bear on, and which of the cells each row hangs on."""


class Sampler:
    """Metropolis-Hastings with a chain for each draw of the parameters.

    A proposal is u' = k u + √(1 - k²) e on a cell's noise, which keeps it standard normal (Cotter
    et al. 2013). So the cell's own density cancels, and it is accepted with the probability
    min(1, Π p(child | new) / p(child | old)). Cells that share no child are updated at once.
    """

    def __init__(self, draws: Draws, data: Trajectories, rng: np.random.Generator) -> None:
        self.model, self.parameters, self.chains = draws.model, draws.parameters, len(draws)
        self.records = Records.of(draws.model, data).derive(draws.parameters)
        self.rng, self.turn, gapped = rng, 0, self.records.gapped
        self.unknown = {node: self.records.gaps(node) for node in gapped}
        self.unknown |= {trait: self.records.exists(trait) for trait in self.model.traits}
        derived = {name: self.model.nodes[name] for name in self.model.derived}
        self.summaries = {node: descendants(derived, [node]) - {node} for node in self.unknown}
        """For each unknown node, the derived ones that carry it to later steps."""
        self.redraw_traits()
        if gapped:
            self._start(draws, gapped)

    @cached_property
    def governed(self) -> dict[str, np.ndarray]:
        return {
            name: self.records.governed(e.node, name) for name, e in self.model.equations.items()
        }

    def _start(self, draws: Draws, gapped: list[str]) -> None:
        """Each gap begins as a simulation from the past."""
        data, values = self.records.data, self.records.values
        filled = {node: values[node].repeat(self.chains, 1, 1) for node in gapped}
        worlds = Worlds.of(draws, data, 0)
        outcomes = any(node in gapped or self.model.depths[node] for node in self.model.unseen)
        layers = Recorded(self.records), Chance(self.rng)
        for step in run(worlds, layers, data.lengths, outcomes=outcomes):
            for node in gapped:
                if (gaps := self.unknown[node][worlds.people, step]).any():
                    drawn = torch.from_numpy(worlds.real(node)[:, gaps])
                    filled[node][:, worlds.people[gaps], step] = drawn
        values.update(filled)
        self.records = self.records.derive(self.parameters)

    def branch(self, draws: Draws) -> None:
        """Go on from a lone chain's table with a chain for each of these draws."""
        self.parameters, self.chains = draws.parameters, len(draws)
        for node in self.unknown:
            self.records.values[node] = torch.cat([self.records.values[node]] * self.chains)

    def redraw_traits(self) -> None:
        """From each person's posterior under each draw, as quadrature finds it."""
        if not self.model.traits:
            return
        # Once gaps are filled, each chain has a table of its own.
        tables = max((len(self.records.values[node]) for node in self.records.gapped), default=1)
        drawn = []
        for k, chains in enumerate(np.array_split(np.arange(self.chains), tables)):
            marginal = objectives(self.records.draw(k), self.model.equations.values())[-1]
            assert isinstance(marginal, Marginal)
            own = {site: values[chains] for site, values in self.parameters.items()}
            drawn.append(marginal.sample(own, len(chains), self.rng))
        self.records.values.update({n: torch.cat([x[n] for x in drawn]) for n in self.model.traits})

    def _fresh(self, equation: Equation, cells: Cells) -> Tensor:
        shape = self.chains, len(cells[0]), equation.rule.width
        return torch.from_numpy(self.rng.standard_normal(shape))

    def _put(self, node: str, cells: Cells, values: Tensor) -> None:
        if node in self.model.traits:
            self.records.values[node][:, cells[0]] = values
        else:
            self.records.values[node][:, cells[0], cells[1]] = values
        if self.summaries[node]:
            self.records = self.records.derive(self.parameters, only=self.summaries[node])

    def _batches(self, equation: Equation) -> Iterator[Cells]:
        """The equation's unknown cells, in sets of which no two share a child."""
        node = equation.node
        unknown = self.unknown[node] & self.governed[equation.name]
        if self.summaries[node]:  # They reach every later step, so a person's gaps take turns.
            turns = unknown.cumsum(1)
        else:
            turns = (np.arange(unknown.shape[1]) + 1) % max(self.model.depths[node] + 1, 2)
        turns = np.broadcast_to(turns, unknown.shape)
        for turn in np.unique(turns[unknown]):
            yield cells_of(unknown & (turns == turn))

    def _children(self, node: str, cells: Cells) -> Children:
        found, (person, step), steps = [], cells, self.records.data.steps
        for name, child in self.model.equations.items():
            lags = {lag for source, lag in child.parents.values() if source == node}
            lasting = any(source in self.summaries[node] for source, _ in child.parents.values())
            if child.node in self.model.derived or not (lags or lasting):
                continue
            usable, values = self.governed[name], self.records.values[child.node]
            if values.ndim == 3:
                usable = usable & ~values[0].isnan().numpy()
            if lasting or node in self.model.traits:
                first = step + (child.node == node)
                owner, at = np.nonzero(usable[person] & (np.arange(steps) >= first[:, None]))
            else:
                later = step[:, None] + sorted(lags)
                owner, k = np.nonzero((later < steps) & usable[person[:, None], later % steps])
                at = later[owner, k]
            if len(owner):
                found.append((child, (person[owner], at), torch.from_numpy(owner)))
        return found

    def _evidence(self, children: Children, size: int) -> Tensor:
        total = torch.zeros(self.chains, size, dtype=torch.float64)
        for child, cells, owner in children:
            density = child.log_density(self.parameters, *self.records.inputs(child, cells))
            total.index_add_(1, owner, density.expand(self.chains, -1))
        return total.nan_to_num(-np.inf)

    def _offer(
        self, equation: Equation, cells: Cells, parents: Values, current: Tensor, keep: float
    ) -> tuple[Tensor, Tensor]:
        """A proposal, and the most evidence that it may lose and still be accepted."""
        noise = self._fresh(equation, cells)
        if keep:
            own = equation.abduct(self.parameters, parents, current, self._fresh(equation, cells))
            noise = keep * own + (1 - keep**2) ** 0.5 * noise
        allowance = torch.from_numpy(self.rng.exponential(size=noise.shape[:2]))
        return equation.replay(self.parameters, parents, noise), allowance

    def _update(self, equation: Equation, cells: Cells, persistences: Sequence[float]) -> None:
        node, size = equation.node, len(cells[0])
        parents, current = self.records.inputs(equation, cells)
        children = self._children(node, cells)
        evidence = self._evidence(children, size)
        # A discrete cell keeps none of its noise, so its proposals are made together. Equal ones
        # then share a pass over the children, and a binary cell needs just one.
        for keeps in [[keep] for keep in persistences] if equation.rule.exact else [[0.0, 0.0]]:
            offers = (self._offer(equation, cells, parents, current, keep) for keep in keeps)
            proposals, allowances = map(torch.stack, zip(*offers, strict=True))
            offered = evidence.expand_as(proposals)
            left = proposals.isfinite() & (proposals != current)
            while left.any():
                tried = proposals.gather(0, left.byte().argmax(0, keepdim=True))[0]
                self._put(node, cells, tried)
                same = left & (proposals == tried)
                offered, left = self._evidence(children, size).where(same, offered), left & ~same
            for proposal, found, allowance in zip(proposals, offered, allowances, strict=True):
                accept = (found + allowance > evidence) & proposal.isfinite()
                current, evidence = proposal.where(accept, current), found.where(accept, evidence)
        self._put(node, cells, current)

    @torch.no_grad()
    def sweep(self, times: int) -> Records:
        """Update every unknown, with a few proposals each, so many times."""
        self.records = self.records.derive(self.parameters)
        for _ in range(times):
            self.turn += 1
            persistences = _PERSISTENCE[self.turn % 2 * 3 :][:3]
            for equation in self.model.equations.values():
                for cells in self._batches(equation) if equation.node in self.unknown else ():
                    self._update(equation, cells, persistences)
        return self.records


def complete(draws: Draws, data: Trajectories, rng: np.random.Generator) -> Records:
    """The data with their gaps, latent traits and derived nodes filled in, once for each draw."""
    return Sampler(draws, data, rng).sweep(4)


def retrace(draws: Draws, data: Trajectories, rng: np.random.Generator) -> tuple[Recorded, Chance]:
    """The layers under which the real world is the records, completed."""
    return Recorded(complete(draws, data, rng)), Chance(rng)
