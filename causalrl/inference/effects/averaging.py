"""Averaging over the forms that an attribute's effect on a node may have (Hoeting et al. 1999).

A mechanism names sets of weights as `Doubt`s. It is fitted with a wide normal prior on each,
which is then divided out: if their posterior is N(m, C) under the precision P, the likelihood has
the information H = C⁻¹ - P and the score b = C⁻¹ m. In its place comes a prior in three tiers.

1. The attribute has few effects on the node, or has many. Among three or more
   groups, one may stand apart, so that many equal groups cannot hide a small harmed one.
2. Given that, each effect is zero or is not: a spike and a slab (George and McCulloch 1993).
3. An effect that is not zero is N(0, τ²), with τ half-Cauchy. If one group stands apart, its
   effect is large and the others' are small.

Each draw gets a form by Gibbs sampling, and its other parameters follow by their regression on the
effects. So the intervals hold the doubt about which form is right.

A *tier* is 0 for few effects and 1 for many. In *case* 0 no group stands apart, and in case k the
kth does.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import linalg, special

from causalrl._runtime.slices import end_to_end
from causalrl.constants.priors import (
    FEW_MANY_ODDS,
    LONE_GROUP_ODDS,
    LONE_GROUP_SCALES,
    MAIN_EFFECT_INCLUSION,
    OTHER_EFFECT_INCLUSION,
)
from causalrl.constants.work import AVERAGED_FORMS, FORM_GIBBS_SWEEPS
from causalrl.inference.effects.blocks import Block, Effect, grouped, matrix_power, places_of

_MULTIPLES = np.geomspace(0.04, 12, 10)
"""The grid for the half-Cauchy τ, in multiples of an effect's typical size."""
_FAINTEST = 0.05
"""Less information than this share of the prior's is an error of estimation."""


def case_prior(cases: int) -> np.ndarray:
    """The log prior probability of each case."""
    odds = np.r_[1, np.ones(cases - 1) * LONE_GROUP_ODDS / (cases - 1)]
    return np.log(odds / odds.sum())


def with_tier_prior(evidence: np.ndarray) -> np.ndarray:
    """Log Bayes factors, (tier, case), plus the log prior probabilities."""
    tiers = special.log_softmax(np.log(FEW_MANY_ODDS))
    return evidence + tiers[:, None] + case_prior(evidence.shape[1])


class Slab:
    """The priors that one effect may have, zero first, and what its information makes of each.

    Under the prior N(0, S S'), with M = S (I + S' H S)⁻¹ S', the posterior is N(M b, M) and

        log Bayes factor against zero = (b' M b - log |I + S' H S|) / 2.

    The rows of `coding` give each group's effect from the weights.
    """

    def __init__(self, information: np.ndarray, typical: float, coding: np.ndarray | None) -> None:
        identity = np.eye(len(information))
        roots = [multiple * identity for multiple in (0, *_MULTIPLES)]
        half_cauchy = _MULTIPLES / (1 + _MULTIPLES**2)
        shares = [half_cauchy]
        if coding is not None and len(coding) > 2:
            for row in coding:
                axis = np.outer(row, row) / (row @ row)
                roots += [rest * identity + lone * axis for lone, rest in LONE_GROUP_SCALES]
                shares.append(np.ones(len(LONE_GROUP_SCALES)))
        self.roots = typical * np.stack(roots)
        """S: (prior, weight, weight)."""
        self.log_shares = special.xlogy(1, linalg.block_diag(*(x / x.sum() for x in shares)))
        """The log probability of each slab in each case: (case, slab)."""
        inner = np.linalg.cholesky(identity + self.roots @ information @ self.roots)
        self._halves = np.linalg.solve(inner, self.roots)  # M = half' half.
        self._costs = np.log(inner.diagonal(0, 1, 2)).sum(1)

    def _factors(self, scores: np.ndarray) -> np.ndarray:
        """Each slab's log Bayes factor, for scores (..., weight): (..., slab)."""
        return (((self._halves @ scores.T) ** 2).sum(1).T / 2 - self._costs)[..., 1:]

    def factor(self, score: np.ndarray) -> np.ndarray:
        """The log Bayes factor of the slabs together, in each case."""
        return special.logsumexp(self._factors(score) + self.log_shares, 1)

    def draw(
        self, scores: np.ndarray, inclusion: np.ndarray, cases: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which prior holds, (form,), and the weights, (form, weight).

        Each form has its own score, prior probability of not being zero, and case.
        """
        slabs = self._factors(scores) + self.log_shares[cases % len(self.log_shares)]
        logs = np.c_[-special.logit(inclusion), slabs]
        chosen = (logs + rng.gumbel(size=logs.shape)).argmax(1)
        halves = self._halves[chosen]
        whitened = np.einsum("fij,fj->fi", halves, scores) + rng.standard_normal(scores.shape)
        return chosen, np.einsum("fji,fj->fi", halves, whitened)


class SpikeAndSlab:
    """Some effects of a block's normal posterior, with its other parameters integrated out."""

    def __init__(self, block: Block, effects: list[Effect]) -> None:
        self.block = block
        self.effects = effects
        self.places = places_of(effects)
        self.mean = block.mean[self.places]
        sizes = [len(effect.places) for effect in effects]
        scales = np.repeat([effect.doubt.scale for effect in effects], sizes)
        units = np.outer(scales, scales)
        covariance = block.covariance[np.ix_(self.places, self.places)] / units
        self.precision = matrix_power(covariance, -1, 1e-13, 1 / (1 + _FAINTEST)) / units
        self.information = self.precision - np.diag(scales**-2.0)
        self.score = self.precision @ self.mean
        self.priors = [
            (
                span,
                Slab(self.information[span, span], effect.doubt.typical, effect.doubt.coding),
                np.array(MAIN_EFFECT_INCLUSION if effect.doubt.main else OTHER_EFFECT_INCLUSION),
            )
            for effect, span in zip(effects, end_to_end(sizes), strict=True)
        ]
        """Each effect's span of the weights, its slabs, and its inclusion probability by tier."""
        self.forms = np.zeros((AVERAGED_FORMS, len(effects)), int)
        """Which prior each effect has, once `sample_forms` has run: (form, effect)."""

    @cached_property
    def evidence(self) -> dict[tuple, np.ndarray]:
        """For each question, the log Bayes factors against no effect: (tier, case).

        An effect that is included with probability p has the factor 1 - p + p BF(slabs).
        Each is weighed with the question's others at zero. Effects that are alike then count the
        same signs twice, which errs toward finding one.
        """
        evidence: dict = {}
        for question, effects in grouped(self.effects, lambda effect: effect.question).items():
            part = SpikeAndSlab(self.block, effects)
            evidence[question] = sum(
                np.logaddexp(np.log1p(-p), np.log(p) + slab.factor(part.score[span])[:, None]).T
                for span, slab, p in part.priors
            )
        return evidence

    def averaged(self) -> tuple[np.ndarray, np.ndarray]:
        """The block's points, each moved to the posterior under a form, and their mean."""
        block = self.block
        weights = block.points[:, self.places]
        noise = (weights - self.mean) @ np.linalg.cholesky(self.precision)
        moved = np.zeros_like(weights)
        mean = np.zeros_like(self.mean)
        count = len(self.forms)
        for k, form in enumerate(self.forms):
            root = np.zeros_like(self.precision)
            for (span, slab, _), chosen in zip(self.priors, form, strict=True):
                root[span, span] = slab.roots[chosen]
            # Most effects on a wide node are zero in any one form, and then cost nothing.
            on = np.flatnonzero(root.diagonal())
            if len(on):
                square = np.ix_(on, on)
                root = root[square]
                inner = np.linalg.cholesky(np.eye(len(on)) + root @ self.information[square] @ root)
                half = linalg.blas.dtrsm(1.0, inner, root, lower=True)
                given_form = half @ self.score[on] @ half
                mean[on] += given_form / count
                moved[k::count, on] = given_form + noise[k::count, on] @ half
        slopes = self.precision @ block.covariance[self.places]
        slopes[:, self.places] = np.eye(len(mean))
        points = block.points + (moved - weights) @ slopes
        points[:, self.places] = moved  # A zero must be exact, so that worlds agree exactly.
        return points, block.mean + (mean - self.mean) @ slopes


def sample_forms(parts: list[SpikeAndSlab], rng: np.random.Generator) -> None:
    """Draw the parts' `forms` together, by Gibbs sampling. Every form has its own chain.

    The chains' tiers and cases start as a stratified sample of the `evidence`. The cases stay.
    """
    tiers = {}
    cases = {}
    for question in dict.fromkeys(question for part in parts for question in part.evidence):
        evidence = np.asarray(sum(part.evidence.get(question, 0) for part in parts))
        strata = (rng.permutation(AVERAGED_FORMS) + 0.5) / AVERAGED_FORMS
        drawn = special.softmax(with_tier_prior(evidence)).cumsum()[:-1].searchsorted(strata)
        tiers[question], cases[question] = divmod(drawn, evidence.shape[1])
    chains = {part: np.tile(part.mean, (AVERAGED_FORMS, 1)) for part in parts}
    for _ in range(FORM_GIBBS_SWEEPS):
        log_odds = dict.fromkeys(tiers, np.diff(np.log(FEW_MANY_ODDS)))  # Of many effects, to few.
        for part, weights in chains.items():
            for k, (span, slab, inclusion) in enumerate(part.priors):
                question = part.effects[k].question
                weights[:, span] = 0
                scores = part.score[span] - weights @ part.information[:, span]
                part.forms[:, k], weights[:, span] = slab.draw(
                    scores, inclusion[tiers[question]], cases[question], rng
                )
                log_ratios = np.diff(np.log([1 - inclusion, inclusion]))
                log_odds[question] = log_odds[question] + log_ratios[np.sign(part.forms[:, k]), 0]
        tiers = {x: 1 * (rng.logistic(size=AVERAGED_FORMS) < log_odds[x]) for x in tiers}
