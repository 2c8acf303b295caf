"""Rules for a class that is not known here: from its own `cdf`, or by summing its masses."""

from __future__ import annotations

import torch
from torch import Tensor

from causalrl.constants.work import MAX_SUMMED_VALUES, SUMMED_BLOCK_VALUES
from causalrl.errors import ModelError
from causalrl.model.noise import search, supports
from causalrl.model.noise.base import Distribution, Quantile, Scorer
from causalrl.model.noise.normal_scores import everywhere, from_tails, normal_cdf

_NEGLIGIBLE = 1e-9
"""The share of a tail's probability that a sum may leave out."""
_RAREST = 1e-30
"""The smallest tail probability that a sum is carried on for."""


class FromCDF(Quantile):
    """The inverse of a class's own `cdf`, which may jump.

    An `icdf` is not asked, as it may be inherited, or miss an atom by a rounding error.
    """

    def __init__(self, *, exact: bool, whole: bool) -> None:
        self.exact = exact
        self.whole = whole

    def scorer(self, distribution: Distribution) -> Scorer:
        support = supports.support_of(distribution)
        low, high = supports.ends(support)

        def score(value: Tensor) -> Tensor:
            value = value.floor() if self.whole else value
            below = distribution.cdf(value.clamp(low, high)).double().clamp(0, 1)
            # A `cdf` need not make sense of a value outside the support.
            before = (value <= low) & ~support.check(value)
            below = below.where(~before, 0).where(~(value >= high), 1)
            return torch.special.ndtri(below)

        return score

    @torch.no_grad()
    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        score = self.scorer(distribution)
        target = noise[..., 0]
        ends = supports.ends(supports.support_of(distribution))
        value = search.quantile(self, score, target, *search.bracket(score, target, *ends))
        # Under a broken parameter, such as a negative scale, a `cdf` may still give numbers.
        return value.where(~supports.log_prob(distribution, value).isnan(), torch.nan)


class Summed(Quantile):
    """The inverse CDF of a distribution on integers, from its masses.

    Only the sums of blocks of values are kept. Each row then looks inside the block that it needs.
    """

    exact = False
    whole = True

    def scorer(self, distribution: Distribution) -> Scorer:
        def score(value: Tensor) -> Tensor:
            value = value.floor()
            start, blocks = _blocks(distribution, _mass(distribution, value))
            block = ((value - start) / SUMMED_BLOCK_VALUES).floor().clamp(0, blocks.shape[-1] - 1)
            values, masses, before, after = _inside(distribution, start, blocks, block)
            below = before + (masses * (values <= value[..., None])).sum(-1)
            above = after + (masses * (values > value[..., None])).sum(-1)
            return from_tails(below / (below + above), above / (below + above))

        return score

    @torch.no_grad()
    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        target = noise[..., 0]
        tail = normal_cdf(-target.abs())
        start, blocks = _blocks(distribution, tail)
        tail = tail * blocks.sum(-1)
        block = _place(blocks, tail, target > 0)
        values, masses, before, after = _inside(distribution, start, blocks, block)
        place = _place(masses, tail - after.where(target > 0, before), target > 0)
        return (values[..., 0] + place).where(~tail.isnan(), torch.nan)


def _mass(distribution: Distribution, value: Tensor) -> Tensor:
    """The probability of each value."""
    return supports.log_prob(distribution, value).exp()


def _block(distribution: Distribution, first: Tensor) -> tuple[Tensor, Tensor]:
    """The values of the blocks that start at `first`, and their masses: (..., value)."""
    steps = torch.arange(SUMMED_BLOCK_VALUES).view(-1, *[1] * first.ndim)
    values = first + steps  # The new axis leads, so that the parameters broadcast.
    return values.movedim(0, -1), _mass(distribution, values).movedim(0, -1)


def _blocks(distribution: Distribution, tail: Tensor) -> tuple[Tensor, Tensor]:
    """The first value summed, and the masses of enough blocks for this tail: (..., block)."""
    low, high = supports.ends(supports.support_of(distribution))
    two_sided = not everywhere(low.isfinite())
    start = low.nan_to_num(neginf=0) + torch.zeros(distribution.batch_shape)
    end = start
    negligible = _NEGLIGIBLE * tail.clamp(min=_RAREST)
    blocks: list[Tensor] = []
    total = torch.zeros_like(start)
    while len(blocks) * SUMMED_BLOCK_VALUES < MAX_SUMMED_VALUES:
        blocks.append(_block(distribution, end)[1].sum(-1))
        end = end + SUMMED_BLOCK_VALUES
        newest = blocks[-1]
        if two_sided:
            start = start - SUMMED_BLOCK_VALUES
            blocks.insert(0, _block(distribution, start)[1].sum(-1))
            newest = newest + blocks[0]
        total = total + newest
        exhausted = (end > high) & (not two_sided)
        if everywhere(exhausted | ~((total < 1 - 1e-6) | (newest > negligible))):
            break
    # Masses in single precision may miss a total of one by this much.
    if not everywhere(~(((total - 1).abs() > 1e-3) | (~exhausted & (newest > _NEGLIGIBLE)))):
        raise ModelError(
            f"The masses of a {type(distribution).__name__} distribution do not add up to 1 within "
            f"{MAX_SUMMED_VALUES:,} values. Check its log_prob, its support and its priors. If it "
            "is that wide, give the class a `cdf`, or give a NoiseRule to `scm.register`."
        )
    return start, torch.stack(blocks, -1)


def _inside(
    distribution: Distribution, start: Tensor, blocks: Tensor, block: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The values and masses in each row's block, and all the mass before it and after it."""
    offset = torch.arange(blocks.shape[-1]) - block[..., None]
    values, masses = _block(distribution, start + block * SUMMED_BLOCK_VALUES)
    return values, masses, (blocks * (offset < 0)).sum(-1), (blocks * (offset > 0)).sum(-1)


def _place(masses: Tensor, tail: Tensor, from_top: Tensor) -> Tensor:
    """The position at which masses, (..., position), add up to `tail` from one end."""
    last = masses.shape[-1] - 1
    tail = tail.clamp(min=1e-300)[..., None]
    up = (masses.cumsum(-1) < tail).sum(-1)
    down = last - (masses.flip(-1).cumsum(-1) < tail).sum(-1)
    return down.where(from_top, up).clamp(0, last).double()
