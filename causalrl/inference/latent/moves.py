"""Metropolis-Hastings moves for unknown cells, one for each kind of node.

A cell's target is p(value | parents) exp(evidence), or φ(u) exp(evidence) for its noise u.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from causalrl.constants.work import MAX_PEAK_ROUNDS
from causalrl.inference.latent.blanket import Blanket
from causalrl.inference.latent.noise import fresh_noise
from causalrl.model.equation import Equation

_TAILS = 8
"""The degrees of freedom of an aimed proposal, whose tails must outlast the target's."""
_TIGHT = 100
"""The precision of the noise beyond which a parabola is fitted again, more closely."""
_ATOM = 20.0
"""The log odds by which an exact match beats a density."""


class Moves:
    """Updates a blanket's cells, which one equation governs. Values are (chain, cell)."""

    def __init__(self, blanket: Blanket, equation: Equation) -> None:
        chains = blanket.chains
        parameters = chains.draws.parameters
        parents = chains.records.rows(equation.parents, blanket.cells)
        self.rng = chains.rng
        self.rule = equation.rule
        self.current = blanket.first
        self.evidence = blanket.log_density()
        self._evidence_for = blanket.evidence
        self._fresh = partial(fresh_noise, equation, self.current.shape, self.rng)
        self._replay = partial(equation.replay, parameters, parents)
        self._abduct = partial(equation.abduct, parameters, parents)
        self._log_density = partial(equation.log_density, parameters, parents)

    def _noise(self) -> Tensor:
        return self._abduct(self.current, self._fresh())

    def _log_prior(self, values: Tensor) -> Tensor:
        return self._log_density(values).nan_to_num(-np.inf)

    def _from_prior(self, times: int) -> Tensor:
        return torch.stack([self._replay(self._fresh()) for _ in range(times)])

    def _move(self, accept: Tensor, values: Tensor, evidence: Tensor) -> None:
        self.current = values.where(accept, self.current)
        self.evidence = evidence.where(accept, self.evidence)

    def _consider(self, values: Tensor, evidence: Tensor, hastings: Tensor | float = 0.0) -> None:
        """Accept or reject a proposal. `hastings` is the rest of the log acceptance ratio."""
        slack = torch.from_numpy(self.rng.exponential(size=values.shape))
        self._move(evidence + hastings + slack > self.evidence, values, evidence)

    def _weighed(self, proposals: Tensor) -> Tensor:
        """The evidence for (proposal, chain, cell). Equal ones share a pass over the children."""
        evidence = self.evidence.expand_as(proposals)
        waiting = proposals != self.current
        while waiting.any():
            turn = torch.from_numpy(waiting.numpy().argmax(0))[None]
            tried = proposals.gather(0, turn)[0]
            same = waiting & (proposals == tried).scatter(0, turn, True)  # A NaN equals nothing.
            evidence = self._evidence_for(tried).where(same, evidence)
            waiting &= ~same
        return evidence

    def redraw(self, times: int) -> None:
        """Independent proposals from the cell's own distribution, whose density then cancels."""
        proposals = self._from_prior(times)
        for values, evidence in zip(proposals, self._weighed(proposals), strict=True):
            self._consider(values, evidence)

    def nudge(self, keep: float) -> None:
        """Preconditioned Crank-Nicolson: u' = k u + √(1 - k²) e (Cotter et al. 2013)."""
        values = self._replay(keep * self._noise() + (1 - keep**2) ** 0.5 * self._fresh())
        self._consider(values, self._evidence_for(values))

    def walk(self, times: int) -> None:
        """Random-walk steps, for a node of a joint mechanism, whose own density is not at hand.

        A step is the difference of two draws of the node, which is symmetric. If the node is
        continuous it is shrunk by a random factor, so that some steps suit any correlation.
        """
        for _ in range(times):
            one, other = self._from_prior(2)
            share = 0.01 ** self.rng.random(one.shape) ** 3 if self.rule.exact else 1.0
            values = self.current + torch.as_tensor(share) * (one - other)
            # Any other member's density is in the evidence, since the last one reads it.
            own = self._log_prior(values) - self._log_prior(self.current)
            self._consider(values, self._evidence_for(values), own)

    def enumerate(self, levels: Sequence[float]) -> None:
        """A Gibbs step over a few values, which finds the only one that a child allows."""
        values = torch.tensor(levels).double()[:, None, None].repeat(1, *self.current.shape)
        evidence = self._weighed(values)
        logs = evidence + torch.stack(list(map(self._log_prior, values)))
        best, chosen = (logs + torch.from_numpy(self.rng.gumbel(size=logs.shape))).max(0, True)
        self._move(best[0].isfinite(), values.gather(0, chosen)[0], evidence.gather(0, chosen)[0])

    def _peak(self) -> tuple[Tensor, Tensor]:
        """The mean and SD of a parabola through three points of the noise's log target.

        It is exact for linear children with normal noise, however tightly they fix the cell. It
        does not depend on the cell's present value, so proposals from it are independent.
        """
        mean = torch.zeros_like(self.current)
        precision = width = mean + 1
        for turn in range(MAX_PEAK_ROUNDS):
            low, middle, high = (
                self._evidence_for(self._replay(u[..., None])) - u**2 / 2
                for u in (mean - width, mean, mean + width)
            )
            slope = (high - low) / (2 * width)
            curve = (2 * middle - low - high) * precision
            # Far from a narrow peak the target is minus half a squared error, and may bend the
            # wrong way. The step is then Newton's, toward that error's zero.
            curve = curve.maximum(slope**2 / (-2 * middle)).where(middle < -_TIGHT, curve)
            good = curve.isfinite() & (curve > (precision / 4).clamp(max=_TIGHT))
            step = (slope / curve).where(good, 0)
            mean = (mean + step).clamp(-8, 8)
            precision = curve.where(good, precision)
            width = precision.rsqrt()
            unsettled = precision > _TIGHT
            if turn:
                unsettled &= step.abs() > 3 * width
            if not unsettled.any():
                break
        return mean, width

    def aim(self, times: int) -> None:
        """Independent Student's t proposals about the target's peak."""
        mean, width = self._peak()

        def log_weight(u: Tensor) -> Tensor:
            return (_TAILS + 1) / 2 * (((u - mean) / width) ** 2 / _TAILS).log1p() - u**2 / 2

        for _ in range(times):
            u = mean + width * torch.from_numpy(self.rng.standard_t(_TAILS, mean.shape))
            values = self._replay(u.clamp(-30, 30)[..., None])
            hastings = log_weight(u) - log_weight(self._noise()[..., 0])
            self._consider(values, self._evidence_for(values), hastings)

    def copy(self, before: Tensor, after: Tensor, times: int) -> None:
        """For a node that may repeat its value: half of the proposals are the next value.

        Its distribution has an atom at the value `before`, and its child's puts one at the value
        `after`. Where the two are equal, no other continuous value could have led from one to the
        other.
        """
        exists = after.isfinite()
        after = after.where(exists, self.current)
        # Against a weight of 1 for the cell's own proposals: p(after) / q(after), q being a half
        # of the atom and a half of any mass that the cell's own distribution has there.
        log_prior = self._log_prior(after)
        bonus = log_prior - log_prior.exp().log1p()
        if self.rule.exact:
            bonus = (bonus + _ATOM).where(before == after, log_prior)
        copies = torch.from_numpy(self.rng.random((times, *after.shape)) < 0.5) & exists
        proposals = after.where(copies, self._from_prior(times))
        for values, evidence in zip(proposals, self._weighed(proposals), strict=True):
            new, old = (bonus.where(exists & (x == after), 0) for x in (values, self.current))
            self._consider(values, evidence, new - old)
