"""A quantity known through draws."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from causalrl.errors import CausalRLError


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Draws of a quantity. It takes `+`, `-`, `*` and `/` with a number, or with another estimate
    from the same audit, draw by draw. So a difference or a ratio has an interval of its own."""

    draws: np.ndarray
    noise: float = 0.0
    """The SD that finite simulation adds to each draw. It can only widen the interval."""
    skipped: int = 0
    """How many of the posterior's last draws it left out, to save time."""

    __array_ufunc__ = None  # So that a NumPy number on the left defers to this class.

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

    def _paired(self, other: Estimate | float) -> Estimate:
        """The other side of an operation as an estimate. A number is one that is certain."""
        count = len(self.draws) + self.skipped
        if isinstance(other, Real):
            if not np.isfinite(other):
                raise CausalRLError(f"An estimate takes a finite number, not {other}.")
            return Estimate(np.full(count, other))
        if not isinstance(other, Estimate):
            raise TypeError(
                f"An estimate can be combined with a number or an estimate, not a "
                f"{type(other).__name__}."
            )
        if len(other.draws) + other.skipped != count:
            raise CausalRLError(
                "Only estimates from the same draws can be paired. Audit them together."
            )
        return other

    def _combined(self, other: Estimate, operation: Callable, *slopes: float) -> Estimate:
        """An operation on the draws that both have. Their noises add by the delta method, with
        the operation's `slopes` in each."""
        draws = operation(self.draws[: len(other.draws)], other.draws[: len(self.draws)])
        noise = float(np.hypot(slopes[0] * self.noise, slopes[1] * other.noise))
        return Estimate(draws, noise, max(self.skipped, other.skipped))

    def __add__(self, other: Estimate | float) -> Estimate:
        return self._combined(self._paired(other), np.add, 1, 1)

    def __sub__(self, other: Estimate | float) -> Estimate:
        return self._combined(self._paired(other), np.subtract, 1, 1)

    def __mul__(self, other: Estimate | float) -> Estimate:
        factor = self._paired(other)
        return self._combined(factor, np.multiply, factor.mean, self.mean)

    def __truediv__(self, other: Estimate | float) -> Estimate:
        divisor = self._paired(other)
        if divisor.draws.min() <= 0 <= divisor.draws.max():
            raise CausalRLError(
                f"The divisor, {divisor!r}, has draws that reach 0, so the ratio has no mean and "
                "no finite interval. Take the difference instead."
            )
        return self._combined(divisor, np.divide, 1 / divisor.mean, self.mean / divisor.mean**2)

    def __radd__(self, other: float) -> Estimate:
        return self + other

    def __rsub__(self, other: float) -> Estimate:
        return self._paired(other) - self

    def __rmul__(self, other: float) -> Estimate:
        return self * other

    def __rtruediv__(self, other: float) -> Estimate:
        return self._paired(other) / self

    def __neg__(self) -> Estimate:
        return 0 - self

    def __repr__(self) -> str:
        figures = self.summary().values()
        # A wide interval needs no thousandths.
        digits = 3 - int(np.clip(np.log10(max(np.ptp([*figures]), 1)), 0, 2))
        return "{} [{}, {}]".format(*(f"{x:.{digits}f}" for x in figures))

    def _repr_html_(self) -> str:
        cells = "".join(f"<td>{x:.3f}</td>" for x in self.summary().values())
        return f"<table><tr><th>mean</th><th>5%</th><th>95%</th></tr><tr>{cells}</tr></table>"
