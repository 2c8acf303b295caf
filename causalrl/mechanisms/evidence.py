"""How much the data support a block of weights, and how hard to shrink it."""

from __future__ import annotations

import numpy as np
from scipy import special

_MULTIPLES = np.geomspace(0.003, 30, 48)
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

    def __init__(self, information: np.ndarray, pull: np.ndarray, typical: float) -> None:
        strengths, axes = np.linalg.eigh(information)
        kept = strengths > 1e-9 * max(strengths[-1], 1.0)
        variances = (typical * _MULTIPLES[:, None]) ** 2
        signal, pulls = variances * strengths[kept], (pull @ axes)[kept]
        ratios = (pulls**2 * variances / (1 + signal) - np.log1p(signal)).sum(1) / 2
        self._log_weights, self._typical = _LOG_PRIORS + ratios, typical
        self._freedom = (signal / (1 + signal)).sum(1)
        usual, slight = np.logaddexp.reduce(self._log_weights, 1)
        self.factor = float(usual)
        """The log Bayes factor against weights of zero."""
        self.slightness = float(slight - usual)
        """The log Bayes factor for a slight effect against a typical one."""

    def scale(self, slight: float = -np.inf) -> float:
        """A fixed τ that shrinks as much as τ's posterior does, given log odds of being slight.

        Unlike the mode of τ, it is never zero, so a doubtful effect keeps its uncertainty.
        """
        if not self._freedom.any():
            return self._typical
        weights = special.softmax(np.logaddexp(self._log_weights[0], self._log_weights[1] + slight))
        multiple = np.interp(weights @ self._freedom, self._freedom, np.log(_MULTIPLES))
        return self._typical * float(np.exp(multiple))
