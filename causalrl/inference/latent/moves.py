"""Metropolis-Hastings moves for unknown cells, one for each kind of node.

A cell's target is p(value | parents) exp(evidence), or φ(u) exp(evidence) for its noise u.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from causalrl.inference.latent.blanket import Blanket
from causalrl.model.equation import Equation

_TAILS = 8  # The degrees of freedom of an aimed proposal, whose tails must outlast the target's.
_TIGHT = 100  # The precision of the noise beyond which a parabola is fitted again, more closely.
_ROUNDS = 8
_ATOM = 20.0  # The log odds by which an exact match beats a density.


class Moves:
    """Updates a blanket's cells, which one equation governs. Values are (chain, cell)."""

    def __init__(self, blanket: Blanket, equation: Equation, rng: np.random.Generator) -> None:
        self.blanket, self.equation, self.rng = blanket, equation, rng
        self.parameters = blanket.table.parameters
        self.parents, self.current = blanket.table.records.inputs(equation, blanket.cells)
        if blanket.copula:
            blanket.copula.refresh(rng)
        self.evidence = blanket.evidence()

    def _fresh(self) -> Tensor:
        shape = *self.current.shape, self.equation.rule.width
        return torch.from_numpy(self.rng.standard_normal(shape))

    def _replay(self, noise: Tensor) -> Tensor:
        return self.equation.replay(self.parameters, self.parents, noise)

    def _noise(self) -> Tensor:
        return self.equation.abduct(self.parameters, self.parents, self.current, self._fresh())

    def _own(self, values: Tensor) -> Tensor:
        return self.equation.log_density(self.parameters, self.parents, values).nan_to_num(-np.inf)

    def _consider(self, values: Tensor, evidence: Tensor, hastings: Tensor | float = 0.0) -> None:
        slack = torch.from_numpy(self.rng.exponential(size=self.current.shape))
        accept = evidence + hastings + slack > self.evidence
        self.current = values.where(accept, self.current)
        self.evidence = evidence.where(accept, self.evidence)

    def _weighed(self, proposals: Tensor) -> Tensor:
        """The evidence for (proposal, chain, cell). Equal ones share a pass over the children."""
        found, left = self.evidence.expand_as(proposals), proposals != self.current
        while left.any():
            turn = torch.from_numpy(left.numpy().argmax(0))[None]
            tried = proposals.gather(0, turn)[0]
            same = left & ((proposals == tried) | (torch.arange(len(left))[:, None, None] == turn))
            found, left = self.blanket.evidence(tried).where(same, found), left & ~same
        return found

    def redraw(self, times: int) -> None:
        """Proposals from the cell's own distribution, whose density then cancels."""
        proposals = torch.stack([self._replay(self._fresh()) for _ in range(times)])
        for values, evidence in zip(proposals, self._weighed(proposals), strict=True):
            self._consider(values, evidence)

    def nudge(self, keep: float) -> None:
        """u' = k u + √(1 - k²) e, which keeps the noise standard normal (Cotter et al. 2013)."""
        values = self._replay(keep * self._noise() + (1 - keep**2) ** 0.5 * self._fresh())
        self._consider(values, self.blanket.evidence(values))

    def enumerate(self, levels: Sequence[float]) -> None:
        """A Gibbs step over a few values, which finds the only one that a child allows."""
        values = torch.tensor(levels).double()[:, None, None].repeat(1, *self.current.shape)
        evidence = self._weighed(values)
        logs = evidence + torch.stack([self._own(x) for x in values])
        chosen = (logs + torch.from_numpy(self.rng.gumbel(size=logs.shape))).argmax(0, keepdim=True)
        possible = logs.amax(0).isfinite()
        self.current = values.gather(0, chosen)[0].where(possible, self.current)
        self.evidence = evidence.gather(0, chosen)[0].where(possible, self.evidence)

    def _peak(self) -> tuple[Tensor, Tensor]:
        """The mean and SD of a parabola through three points of the noise's log target.

        It is exact for linear children with normal noise, however tightly they fix the cell. It
        does not depend on the cell's present value, so proposals from it are independent.
        """
        mean = torch.zeros_like(self.current)
        precision = mean + 1
        for turn in range(_ROUNDS):
            width = precision.rsqrt()
            low, middle, high = (
                self.blanket.evidence(self._replay(u[..., None])) - u**2 / 2
                for u in (mean - width, mean, mean + width)
            )
            slope, curve = (high - low) / (2 * width), (2 * middle - low - high) * precision
            # Far from a narrow peak the target is minus half a squared error, and may bend the
            # wrong way. The step is then Newton's, toward that error's zero.
            curve = curve.maximum(slope**2 / (-2 * middle)).where(middle < -_TIGHT, curve)
            good = curve.isfinite() & (curve > (precision / 4).clamp(max=_TIGHT))
            step = (slope / curve).where(good, 0)
            mean, precision = (mean + step).clamp(-8, 8), curve.where(good, precision)
            if not (
                (precision > _TIGHT) & ((step.abs() > 3 * precision.rsqrt()) | (not turn))
            ).any():
                break
        return mean, precision.rsqrt()

    def aim(self, times: int) -> None:
        """Student's t proposals about the target's peak."""
        mean, width = self._peak()

        def weight(u: Tensor) -> Tensor:
            return (_TAILS + 1) / 2 * (((u - mean) / width) ** 2 / _TAILS).log1p() - u**2 / 2

        for _ in range(times):
            u = mean + width * torch.from_numpy(self.rng.standard_t(_TAILS, mean.shape))
            values = self._replay(u.clamp(-30, 30)[..., None])
            hastings = weight(u) - weight(self._noise()[..., 0])
            self._consider(values, self.blanket.evidence(values), hastings)

    def copy(self, before: Tensor, after: Tensor, times: int) -> None:
        """For a node that may repeat its value: half of the proposals are the next value.

        Its distribution has an atom at the value `before`, and its child's puts one at the value
        `after`. Where the two are equal, no other continuous value could have led from one to the
        other.
        """
        exists, exact = after.isfinite(), self.equation.rule.exact
        after = after.where(exists, self.current)
        own = self._own(after)
        # Against a weight of 1 for the cell's own proposals: p(after) / q(after), q being a half
        # of the atom and a half of any mass that the cell's own distribution has there.
        mass = own.exp() * (1 if not exact else before == after)
        bonus = own - mass.log1p() + _ATOM * (exact & (before == after))
        copies = torch.from_numpy(self.rng.random((times, *after.shape)) < 0.5) & exists
        drawn = torch.stack([self._replay(self._fresh()) for _ in range(times)])
        proposals = after.where(copies, drawn)
        for values, evidence in zip(proposals, self._weighed(proposals), strict=True):
            new, old = (bonus.where(exists & (x == after), 0) for x in (values, self.current))
            self._consider(values, evidence, new - old)
