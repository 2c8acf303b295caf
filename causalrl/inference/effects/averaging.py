"""Averaging over the forms that an attribute's effect on a node may have (Hoeting et al. 1999).

A mechanism names blocks of weights as `Doubt`s. It is fitted with a wide normal prior on each,
which is then divided out: if their posterior is N(m, C) under the precision P, the likelihood has
the information H = C⁻¹ - P and the pull b = C⁻¹ m. In its place comes a prior in three tiers.

1. The attribute has few effects on the node, or has many. Among three or more
   groups, one may stand apart, so that many equal groups cannot hide a small harmed one.
2. Given that, each block is zero or is not: a spike and a slab (George and McCulloch 1993).
3. A block that is not zero is N(0, τ²), with τ half-Cauchy. If one group stands apart, its
   effect is large and the others' are small.

Each draw gets a form by Gibbs sampling, and its other parameters follow by their regression on the
blocks. So the intervals hold the doubt about which form is right.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from causalrl._runtime.parallel import end_to_end
from causalrl.model.mechanism import Doubt

_FORMS, _SWEEPS = 200, 12
_FEW_MANY = np.array([2 / 3, 1 / 3])
_MAIN, _OTHER = np.array([0.95, 0.98]), np.array([0.1, 0.8])
"""The chance that a block is not zero, in each of those two cases."""
_MULTIPLES = np.geomspace(0.04, 12, 10)
_ALONE = 1 / 3  # The chance that one group stands apart.
_APART = (1, 0), (3, 0), (3, 0.3)  # Its scale then, and the others', in `typical`s.
_FAINTEST = 0.05  # Less information than this share of the prior's is an error of estimation.

Question = tuple[str, tuple[str, ...]]
"""A node, and the attributes that may or may not affect it."""


class Slab:
    """The priors that one block may have, zero first, and what its information makes of each.

    Under the prior N(0, S S'), with M = S (I + S' H S)⁻¹ S', the posterior is N(M b, M) and

        log Bayes factor against zero = (b' M b - log |I + S' H S|) / 2.
    """

    def __init__(self, information: np.ndarray, typical: float, coding: np.ndarray | None) -> None:
        one, masses = np.eye(len(information)), _MULTIPLES / (1 + _MULTIPLES**2)
        roots, shares = [typical * x * one for x in (0, *_MULTIPLES)], [masses / masses.sum()]
        for row in coding if coding is not None and len(coding) > 2 else ():
            axis = np.outer(row, row) / (row @ row)
            roots += [typical * (rest * one + own * axis) for own, rest in _APART]
            shares.append(np.full(len(_APART), 1 / len(_APART)))
        self.roots, self.shares = np.stack(roots), linalg.block_diag(*shares)
        """`shares` is (case, slab). In case 0 no group stands apart, and in case k the kth does."""
        inner = np.linalg.cholesky(one + self.roots @ information @ self.roots)
        self.halves = np.linalg.solve(inner, self.roots)
        self.costs = np.log(np.diagonal(inner, 0, 1, 2)).sum(1)

    def _factors(self, pulls: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """Each slab's log Bayes factor plus its log prior share: (pull, slab)."""
        factors = ((self.halves @ pulls.T) ** 2).sum(1).T / 2 - self.costs
        return factors[:, 1:] + _log(self.shares[cases % len(self.shares)])

    def factor(self, pull: np.ndarray) -> np.ndarray:
        """The log Bayes factor of the slabs together, in each case."""
        return special.logsumexp(self._factors(pull[None], np.arange(len(self.shares))), 1)

    def draw(
        self,
        pulls: np.ndarray,
        probabilities: np.ndarray,
        cases: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each pull, chance of not being zero and case: which prior holds, and the weights."""
        logs = np.c_[
            _log(1 - probabilities), _log(probabilities)[:, None] + self._factors(pulls, cases)
        ]
        chosen = (logs + rng.gumbel(size=logs.shape)).argmax(1)
        halves = self.halves[chosen]
        scores = np.einsum("fij,fj->fi", halves, pulls) + rng.standard_normal(pulls.shape)
        return chosen, np.einsum("fji,fj->fi", halves, scores)


def _log(probabilities: np.ndarray) -> np.ndarray:
    return special.xlogy(1, probabilities)


def case_prior(cases: int) -> np.ndarray:
    """The log chance that no group stands apart, and that each does."""
    return np.log([1 - _ALONE * (cases > 1), *[_ALONE / max(cases - 1, 1)] * (cases - 1)])


def _tier_prior(cases: int) -> np.ndarray:
    """Log chances: (few or many effects, case)."""
    return np.log(_FEW_MANY)[:, None] + case_prior(cases)


@dataclass(frozen=True, eq=False)
class Placed:
    """A doubt, the coordinates that it covers, and the node and attributes that it is about."""

    doubt: Doubt
    places: np.ndarray
    question: Question

    @property
    def probabilities(self) -> np.ndarray:
        return _MAIN if self.doubt.main else _OTHER


class SpikeAndSlab:
    """Some doubtful blocks of a normal posterior, with its other parameters integrated out."""

    def __init__(self, mean: np.ndarray, covariance: np.ndarray, blocks: Sequence[Placed]) -> None:
        self.mean, self.covariance, self.blocks = mean, covariance, blocks
        sizes = [len(block.places) for block in blocks]
        self.places = np.concatenate([block.places for block in blocks])
        self.spans = end_to_end(sizes)
        wide = np.repeat([block.doubt.scale for block in blocks], sizes)
        units = np.outer(wide, wide)
        variances, axes = np.linalg.eigh(covariance[np.ix_(self.places, self.places)] / units)
        strengths = 1 / variances.clip(1e-13, 1 / (1 + _FAINTEST))
        self.precision = (axes * strengths) @ axes.T / units
        self.information = self.precision - np.diag(wide**-2.0)
        self.pull = self.precision @ mean[self.places]
        self.slabs = [
            Slab(self.information[span, span], block.doubt.typical, block.doubt.coding)
            for block, span in zip(blocks, self.spans, strict=True)
        ]

    def evidence(self, question: Question) -> np.ndarray:
        """Log Bayes factors, (few or many effects, case), each block with the rest at zero.

        Blocks that are alike count the same signs twice, which errs toward finding an effect.
        """
        blocks = [block for block in self.blocks if block.question == question]
        own, total = SpikeAndSlab(self.mean, self.covariance, blocks), np.zeros((2, 1))
        for block, span, slab in zip(blocks, own.spans, own.slabs, strict=True):
            probabilities, factor = block.probabilities[:, None], slab.factor(own.pull[span])
            total = total + np.logaddexp(_log(1 - probabilities), _log(probabilities) + factor)
        return total

    def log_bayes_factor(self) -> float:
        """That of its blocks, which are about one question, against their all being zero."""
        evidence = self.evidence(self.blocks[0].question)
        return float(special.logsumexp(evidence + _tier_prior(evidence.shape[1])))

    def given(self, forms: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points, each moved to the posterior under a form, and the mean over the forms."""
        own, means = points[:, self.places], []
        noise = (own - self.mean[self.places]) @ np.linalg.cholesky(self.precision)
        moved, size = np.empty_like(own), len(self.places)
        for k, form in enumerate(forms):
            root = np.zeros((size, size))
            for slab, span, chosen in zip(self.slabs, self.spans, form, strict=True):
                root[span, span] = slab.roots[chosen]
            # Most blocks of a wide node are zero in any one form, and then cost nothing.
            on, mean = np.flatnonzero(root.diagonal()), np.zeros(size)
            moved[k :: len(forms)] = 0
            if len(on):
                root, information = root[np.ix_(on, on)], self.information[np.ix_(on, on)]
                inner = np.linalg.cholesky(np.eye(len(on)) + root @ information @ root)
                half = linalg.blas.dtrsm(1.0, inner, root, lower=True)
                mean[on] = half @ self.pull[on] @ half
                moved[k :: len(forms), on] = mean[on] + noise[k :: len(forms), on] @ half
            means.append(mean)
        slopes = self.precision @ self.covariance[self.places]
        slopes[:, self.places] = np.eye(size)
        points = points + (moved - own) @ slopes
        points[:, self.places] = moved  # A zero must be exact, so that worlds agree exactly.
        return points, self.mean + (np.mean(means, 0) - self.mean[self.places]) @ slopes


def sample_forms(parts: Sequence[SpikeAndSlab], rng: np.random.Generator) -> list[np.ndarray]:
    """For each part, which prior each block has: (form, block). Every form has its own chain."""
    odds: dict[Question, np.ndarray] = {}
    for part in parts:
        for question in dict.fromkeys(block.question for block in part.blocks):
            odds[question] = odds.get(question, 0) + part.evidence(question)
    tiers, cases = dict[Question, np.ndarray](), dict[Question, np.ndarray]()
    for question, x in odds.items():
        strata = (rng.permutation(_FORMS) + 0.5) / _FORMS
        drawn = special.softmax(x + _tier_prior(x.shape[1])).cumsum()[:-1].searchsorted(strata)
        tiers[question], cases[question] = divmod(drawn, x.shape[1])
    weights = [np.tile(part.mean[part.places], (_FORMS, 1)) for part in parts]
    forms = [np.zeros((_FORMS, len(part.blocks)), int) for part in parts]
    for _ in range(_SWEEPS):
        many = dict.fromkeys(tiers, np.log(_FEW_MANY[1] / _FEW_MANY[0]))
        for part, w, form in zip(parts, weights, forms, strict=True):
            for k, (block, span) in enumerate(zip(part.blocks, part.spans, strict=True)):
                w[:, span], probabilities = 0, block.probabilities
                pulls = part.pull[span] - w @ part.information[:, span]
                tier, case = tiers[block.question], cases[block.question]
                form[:, k], w[:, span] = part.slabs[k].draw(pulls, probabilities[tier], case, rng)
                ratios = np.log(
                    [
                        (1 - probabilities[1]) / (1 - probabilities[0]),
                        probabilities[1] / probabilities[0],
                    ]
                )
                many[block.question] = many[block.question] + ratios[np.sign(form[:, k])]
        tiers = {x: (rng.logistic(size=_FORMS) < many[x]).astype(int) for x in tiers}
    return forms
