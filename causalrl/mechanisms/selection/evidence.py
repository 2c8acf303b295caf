"""How much the data support a block of weights, and how hard to shrink it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_MULTIPLES = np.geomspace(0.003, 30, 48)
_LOGS = np.log(_MULTIPLES)
_SLIGHT = 0.05


def _half_cauchy(scale: float) -> np.ndarray:
    log_mass = np.log(_MULTIPLES / (scale**2 + _MULTIPLES**2))
    return log_mass - np.logaddexp.reduce(log_mass)


_LOG_PRIORS = np.stack([_half_cauchy(1.0), _half_cauchy(_SLIGHT)])


class Evidence:
    """What the data say of a block whose weights are N(0, τ²), with τ half-Cauchy.

    The likelihood is `pull @ w - w @ information @ w / 2`, with the other weights integrated out.
    Along the information's axes, with eigenvalues h and pulls b, the Bayes factor for a given τ is

        log B(τ) = Σ [b² τ² / (1 + h τ²) - log(1 + h τ²)] / 2

    (MacKay 1992), which is then summed over a grid of τ.
    τ's prior has the scale `typical` or, if the effect is slight, a twentieth of it.
    """

    def __init__(
        self, log_weights: np.ndarray, freedom: np.ndarray, typical: float, factor: float
    ) -> None:
        self._log_weights, self._freedom, self._typical = log_weights, freedom, typical
        self.factor = factor
        """The log Bayes factor against weights of zero."""

    @classmethod
    def of(cls, blocks: Sequence[tuple[np.ndarray, np.ndarray, float]]) -> list[Evidence]:
        """For each (information, pull, typical). Blocks of one size are worked out together."""
        found, sizes = dict[int, Evidence](), np.array([len(pull) for _, pull, _ in blocks])
        for places in (np.flatnonzero(sizes == size).tolist() for size in np.unique(sizes)):
            information, pull, typical = map(
                np.array, zip(*(blocks[k] for k in places), strict=True)
            )
            strengths, axes = np.linalg.eigh(information)
            kept = strengths > 1e-9 * strengths[:, -1:].clip(min=1)
            variances = (typical[:, None, None] * _MULTIPLES[:, None]) ** 2
            signal = variances * (strengths * kept)[:, None]
            pulls = pull[:, None] @ axes * kept[:, None]
            ratios = (pulls**2 * variances / (1 + signal) - np.log1p(signal)).sum(2) / 2
            weights, freedom = _LOG_PRIORS + ratios[:, None], (signal / (1 + signal)).sum(2)
            top = weights.max(2, keepdims=True)
            factors = top[..., 0] + np.log(np.exp((weights - top).clip(min=-700)).sum(2))
            each = zip(
                places, weights, freedom, typical.tolist(), factors[:, 0].tolist(), strict=True
            )
            found |= {k: cls(*parts) for k, *parts in each}
        return [found[k] for k in range(len(blocks))]

    def scale(self, slight: float = -np.inf) -> float:
        """A fixed τ that shrinks as much as τ's posterior does, given log odds of being slight.

        Unlike the mode of τ, it is never zero, so a doubtful effect keeps its uncertainty.
        """
        if not self._freedom.any():
            return self._typical
        usual, faint = self._log_weights
        logs = usual if slight == -np.inf else np.logaddexp(usual, faint + slight)
        weights = np.exp(logs - logs.max())
        multiple = np.interp(weights @ self._freedom / weights.sum(), self._freedom, _LOGS)
        return self._typical * float(np.exp(multiple))
