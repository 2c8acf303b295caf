"""How much the data support a block of weights, and how hard to shrink it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from causalrl.constants.priors import SLIGHT_EFFECT_SHARE
from causalrl.mechanisms.regression.terms import Term

_MULTIPLES = np.geomspace(0.003, 30, 48)
"""The grid of τ, in typical sizes."""
_LOGS = np.log(_MULTIPLES)
_HALF_CAUCHY = _MULTIPLES / (np.array([[1.0], [SLIGHT_EFFECT_SHARE]]) ** 2 + _MULTIPLES**2)
_LOG_PRIORS = np.log(_HALF_CAUCHY / _HALF_CAUCHY.sum(1, keepdims=True))
"""(usual or slight, τ)."""


@dataclass
class Evidence:
    """What the data say of a block whose weights are N(0, τ²), with τ half-Cauchy.

    The likelihood is `score @ w - w @ information @ w / 2`, with the other weights integrated out.
    Along the information's axes, with eigenvalues h and scores b, the Bayes factor for a given τ is

        log B(τ) = Σ [b² τ² / (1 + h τ²) - log(1 + h τ²)] / 2

    (MacKay 1992), which is then summed over a grid of τ. τ's prior has the scale `typical` or, if
    the effect is slight, a small share of it.
    """

    factor: float
    """The log Bayes factor against weights of zero."""
    typical: float
    log_weights: np.ndarray
    """τ's log posterior under each of the two priors, but for one constant."""
    freedom: np.ndarray
    """The block's effective degrees of freedom at each τ."""

    @classmethod
    def of(cls, blocks: Sequence[tuple[np.ndarray, np.ndarray, float]]) -> list[Evidence]:
        """For each (information, score, typical). Blocks of one size are worked out together."""
        by_size: dict[int, dict] = defaultdict(dict)
        for k, block in enumerate(blocks):
            by_size[len(block[1])][k] = block
        evidence: dict[int, Evidence] = {}
        for alike in by_size.values():
            information, score, typical = map(np.array, zip(*alike.values(), strict=True))
            strengths, axes = np.linalg.eigh(information)
            kept = strengths > 1e-9 * strengths[:, -1:].clip(min=1)
            variances = np.outer(typical, _MULTIPLES)[..., None] ** 2  # (block, τ, axis)
            signal = variances * (strengths * kept)[:, None]
            scores = score[:, None] @ axes * kept[:, None]
            ratios = (scores**2 * variances / (1 + signal) - np.log1p(signal)).sum(2) / 2
            weights = _LOG_PRIORS + ratios[:, None]
            freedom = (signal / (1 + signal)).sum(2)
            factors = np.logaddexp.reduce(weights[:, 0], 1)
            each = map(cls, factors.tolist(), typical.tolist(), weights, freedom)
            evidence.update(zip(alike, each, strict=True))
        return [evidence[k] for k in range(len(blocks))]

    @classmethod
    def for_terms(
        cls, judged: Mapping[Term, tuple[np.ndarray, np.ndarray]]
    ) -> dict[Term, Evidence]:
        """From each term's (information, score)."""
        evidence = cls.of([(*x, term.typical) for term, x in judged.items()])
        return dict(zip(judged, evidence, strict=True))

    def scale(self, slight: float = -np.inf) -> float:
        """A fixed τ that shrinks as much as τ's posterior does, given log odds of being slight.

        Unlike the mode of τ, it is never zero, so a doubtful effect keeps its uncertainty.
        """
        if not self.freedom.any():
            return self.typical
        usual, faint = self.log_weights
        logs = np.logaddexp(usual, faint + slight)
        weights = np.exp(logs - logs.max())
        return self.typical * float(
            np.exp(np.interp(weights @ self.freedom / weights.sum(), self.freedom, _LOGS))
        )
