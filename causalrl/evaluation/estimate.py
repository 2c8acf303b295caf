"""A quantity known through draws."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from causalrl.errors import CausalRLError


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Draws of a quantity. Subtracting two from one audit gives their paired difference."""

    draws: np.ndarray
    noise: float = 0.0
    """The SD that finite simulation adds to each draw. It can only widen the interval."""
    skipped: int = 0
    """How many of the posterior's last draws it left out, to save time."""

    def __post_init__(self) -> None:
        draws = np.array(self.draws, float)
        if not np.isfinite(draws).all():
            raise ArithmeticError("An estimate is not finite: the model or the policy overflowed.")
        draws.flags.writeable = False
        object.__setattr__(self, "draws", draws)

    @property
    def mean(self) -> float:
        return float(self.draws.mean())

    @property
    def mc_error(self) -> float:
        """The Monte Carlo standard error of `mean`, taking the draws as independent."""
        return float(self.draws.std() / np.sqrt(max(len(self.draws) - 1, 1)))

    def interval(self, level: float = 0.9) -> tuple[float, float]:
        """The equal-tailed interval."""
        if not 0 < level < 1:
            raise CausalRLError(
                f"An interval's level lies between 0 and 1, such as 0.9, not {level}."
            )
        # These plotting positions cover a fresh draw as often as stated, even with few draws.
        ends = np.quantile(self.draws, [(1 - level) / 2, (1 + level) / 2], method="weibull")
        return tuple(ends.tolist())

    def probability_at_most(self, limit: float) -> float:
        return float((self.draws <= limit).mean())

    def summary(self) -> dict[str, float]:
        """The mean and the ends of the 90% interval."""
        lower, upper = self.interval()
        return {"mean": self.mean, "lower": lower, "upper": upper}

    def __sub__(self, other: Estimate) -> Estimate:
        if len(self.draws) + self.skipped != len(other.draws) + other.skipped:
            raise CausalRLError(
                "Only estimates from the same draws can be paired. Audit them together."
            )
        gaps = self.draws[: len(other.draws)] - other.draws[: len(self.draws)]
        noise = float(np.hypot(self.noise, other.noise))
        return Estimate(gaps, noise, max(self.skipped, other.skipped))

    def __repr__(self) -> str:
        return "{mean:.3f} [{lower:.3f}, {upper:.3f}]".format(**self.summary())

    def _repr_html_(self) -> str:
        cells = "".join(f"<td>{x:.3f}</td>" for x in self.summary().values())
        return f"<table><tr><th>mean</th><th>5%</th><th>95%</th></tr><tr>{cells}</tr></table>"
