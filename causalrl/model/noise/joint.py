"""Noise rules for a distribution of several numbers, whose event shape is (k,).

Values are (..., k), and noise is (..., width). Where a rule takes the numbers one after another,
each given those before it, their order is a part of the coupling.
"""

from __future__ import annotations

from collections.abc import Mapping

import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor

from causalrl.model.noise import supports
from causalrl.model.noise.base import Distribution, NoiseRule, may_pile_up
from causalrl.model.noise.families import FAMILIES, GumbelMax
from causalrl.model.noise.normal_scores import from_exponential, to_exponential
from causalrl.model.noise.rules import has_base, lineage, rule_for
from causalrl.model.noise.transformed import base_of, transformed


class _Joint(NoiseRule):
    """A rule for several numbers, which no one noise can rank."""

    ordered = False

    def __init__(self, width: int) -> None:
        self.width = width


def _scores(family: type, value: Tensor, fresh: Tensor, *parameters: Tensor) -> Tensor:
    """The noise of values from a scalar family. `fresh` and the result have no further axis."""
    distribution = family(*parameters, validate_args=False)
    return FAMILIES[family].abduct(distribution, value, fresh[..., None])[..., 0]


def _values(family: type, score: Tensor, *parameters: Tensor) -> Tensor:
    """The inverse of `_scores`."""
    return FAMILIES[family].replay(family(*parameters, validate_args=False), score[..., None])


def _remaining(amounts: Tensor) -> Tensor:
    """The sum of each entry and all those after it."""
    return amounts.flip(-1).cumsum(-1).flip(-1)


class _Normal(_Joint):
    """Y = loc + L U, where L is the Cholesky factor of the covariance."""

    def _root(self, distribution: Distribution) -> Tensor:
        """L, or NaN if a negative diagonal would turn people's ranks upside down."""
        root = distribution.scale_tril.double()
        return root.where(root.diagonal(0, -2, -1)[..., None] >= 0, torch.nan)

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        centred = (value - distribution.loc)[..., None]
        return torch.linalg.solve_triangular(self._root(distribution), centred, upper=False)[..., 0]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.loc + (self._root(distribution) * noise[..., None, :]).sum(-1)


class _StudentT(_Normal):
    """Given j whitened numbers, the next is a t with j more degrees of freedom."""

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        white = super().abduct(distribution, value, fresh)
        df = distribution.df.double()[..., None]
        earlier = torch.nn.functional.pad(white[..., :-1] ** 2, (1, 0)).cumsum(-1)
        freedom = df + torch.arange(self.width)
        return _scores(td.StudentT, white * (freedom / (df + earlier)).sqrt(), fresh, freedom)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        df = distribution.df.double()[..., None]
        freedom = df + torch.arange(self.width)
        standard = _values(td.StudentT, noise, freedom) / freedom.sqrt()
        # Each number multiplies df plus the sum of squares so far by this much.
        growth = torch.nn.functional.pad(1 + standard[..., :-1] ** 2, (1, 0), value=1)
        return super().replay(distribution, standard * (df * growth.cumprod(-1)).sqrt())


class _Dirichlet(_Joint):
    """Stick-breaking: each share is a Beta's part of what the earlier ones left."""

    def _shapes(self, distribution: Distribution) -> tuple[Tensor, Tensor]:
        concentration = distribution.concentration.double()
        return concentration[..., :-1], _remaining(concentration)[..., 1:]

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        a, b = self._shapes(distribution)
        taken = value[..., :-1]
        left = _remaining(value)[..., 1:]
        # The smaller piece of the stick has the digits.
        small = taken < left
        piece = taken.minimum(left) / (taken + left)
        score = _scores(td.Beta, piece, fresh, a.where(small, b), b.where(small, a))
        return score.where(small, -score)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        a, b = self._shapes(distribution)
        taken = torch.nn.functional.pad(_values(td.Beta, noise, a, b), (0, 1), value=1)
        left = torch.nn.functional.pad(_values(td.Beta, -noise, b, a), (1, 0), value=1)
        return taken * left.cumprod(-1)


class _Multinomial(_Joint):
    """Stick-breaking: each count is a Binomial's part of what the earlier ones left."""

    exact = False

    def _chances(self, distribution: Distribution) -> Tensor:
        probs = distribution.probs.double()
        return (probs / _remaining(probs).clamp(min=1e-300))[..., :-1]

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        trials = _remaining(value)[..., :-1]
        noise = _scores(td.Binomial, value[..., :-1], fresh, trials, self._chances(distribution))
        return noise.where(trials[..., :1] == distribution.total_count, torch.nan)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        left = torch.tensor(distribution.total_count, dtype=torch.float64)
        counts = []
        for j, chance in enumerate(self._chances(distribution).unbind(-1)):
            counts.append(_values(td.Binomial, noise[..., j], left, chance))
            left = left - counts[-1]
        return torch.stack([*counts, left], -1)


class _Independent(_Joint):
    """Numbers that each have their own noise, laid end to end."""

    def __init__(self, each: NoiseRule, count: int) -> None:
        super().__init__(count * each.width)
        self.each = each
        self.exact = each.exact

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        fresh = fresh.unflatten(-1, (-1, self.each.width))
        return self.each.abduct(distribution.base_dist, value, fresh).flatten(-2)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return self.each.replay(distribution.base_dist, noise.unflatten(-1, (-1, self.each.width)))


class _Mixture(_Joint):
    """The first noises choose a component by Gumbel-max, and the others give its value."""

    exact = False

    def __init__(self, part: NoiseRule, count: int) -> None:
        super().__init__(count + part.width)
        self.part = part
        self.race = GumbelMax(count)

    def _split(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The noise of the race, and that which all the components share."""
        return noise[..., : self.race.width], noise[..., None, self.race.width :]

    def _winners(self, each: Tensor, winner: Tensor) -> Tensor:
        """The winner's entries of (..., component, entry), or NaN if nothing won."""
        won = torch.arange(self.race.width) == winner[..., None]
        return each.where(won[..., None], 0).sum(-2).where(won.any(-1, keepdim=True), torch.nan)

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        racing, shared = self._split(fresh)
        # A race under the posterior picks the component. Its time, and what the losers have yet
        # to run, are independent of who won, so they serve again as the fresh noise of the prior's.
        posterior = supports.log_shares(distribution, value).softmax(-1)
        clocks = to_exponential(racing)
        finish, winner = (clocks / posterior).min(-1)
        won = torch.arange(self.race.width) == winner[..., None]
        spare = finish[..., None].where(won, clocks - posterior * finish[..., None])
        race = self.race.abduct(distribution.mixture_distribution, winner, from_exponential(spare))
        shared = shared.expand(*shared.shape[:-2], self.race.width, -1)
        each = self.part.abduct(distribution.component_distribution, value[..., None, :], shared)
        return torch.cat([race, self._winners(each, winner)], -1)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        racing, shared = self._split(noise)
        winner = self.race.replay(distribution.mixture_distribution, racing)
        return self._winners(self.part.replay(distribution.component_distribution, shared), winner)


def _has_atoms(rule: NoiseRule | None) -> bool:
    """Whether any of a rule's numbers may have atoms amid a density."""
    if isinstance(rule, _Independent):
        return may_pile_up(rule.each)
    return isinstance(rule, _Mixture) and _has_atoms(rule.part)


def joint_rule_for(distribution: Distribution, own: Mapping[type, NoiseRule]) -> NoiseRule | None:
    """The rule of a distribution of several numbers. The user's `own` rules come first."""
    if len(distribution.event_shape) != 1:
        return None
    rule = getattr(distribution, "noise_rule", None)
    if isinstance(rule, NoiseRule):
        return rule
    count = distribution.event_shape[0]
    for kind in lineage(distribution):
        if kind in own:
            return own[kind]
        if kind in (td.MultivariateNormal, td.LowRankMultivariateNormal):
            return _Normal(count)
        if kind is dist.MultivariateStudentT:
            return _StudentT(count)
        if kind is td.Dirichlet:
            return _Dirichlet(count - 1)
        if kind is td.Multinomial:
            return _Multinomial(count - 1)
        if kind is td.MixtureSameFamily:
            part = joint_rule_for(distribution.component_distribution, own)
            components = distribution.mixture_distribution.logits.shape[-1]
            return _Mixture(part, components) if part else None
        if kind is td.Independent and distribution.reinterpreted_batch_ndims:
            each = rule_for(distribution.base_dist, own)
            return _Independent(each, count) if each else None
        if has_base(kind):
            base = joint_rule_for(base_of(distribution), own)
            return None if _has_atoms(base) else transformed(distribution, base)
    return None
