"""The terms of a default regression: a basis in some parents, by some groups or actions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from causalrl.data.extremes import Extent
from causalrl.data.schema import STAGE
from causalrl.mechanisms.regression.family import log_offset
from causalrl.model.bound import Values

_GRID = 200  # Knots are hundredths of an SD, and the ends of a range are eighths.
_MOST_PERIODS = 100
RECORDS = ("(records)",)
"""In place of a term's attributes: the care's response to covariates and states."""


@dataclass(frozen=True)
class Input:
    """How a parent enters. Numbers are standardised, and held near the range of the data."""

    levels: int = 0
    moderates: bool = False
    """Whether other terms may differ by its level: true of attributes and the action."""
    log: bool = False
    centre: float = 0.0
    spread: float = 1.0
    low: float = -4.0
    high: float = 4.0
    reach: float = 0.0
    """How far beyond the range a linear term keeps going."""
    knots: Sequence[float] = ()
    offsets: Sequence[float] = ()
    curve: Sequence[float] = ()
    """Weights of the linear and smooth bases: one shape, which groups and actions can scale."""
    offset: float = 0.0
    """What is added before a logarithm, for a parent that can be 0."""

    @classmethod
    def numeric(
        cls, values: np.ndarray, person: np.ndarray | None = None, *, log: bool, extrapolate: bool
    ) -> Input:
        offset = log_offset(values) if log else 0.0
        values = np.log(values + offset) if log else values
        extent = Extent.of(values, person)
        centre = extent.centre
        spread = extent.spread if np.ptp(values) else 1.0
        x = (extent.tamed - centre) / spread
        least, most = ((end - centre) / spread for end in extent.bounds)
        # Rounded, so that units do not matter and no knot repeats anybody's value.
        low, high = math.floor(least * 8 - 1e-6) / 8, math.ceil(most * 8 + 1e-6) / 8
        count = int(np.clip(0.7 * len(x) ** (1 / 3), 3, 16))
        inner = np.sort(extent.inner - centre) / spread  # Quantiles are quicker so.
        knots = np.quantile(inner, (np.arange(count) + 0.5) / count)
        knots = np.unique(knots[(knots > x.min()) & (knots < x.max())].round(2))
        offsets = [float(np.abs(x - knot).mean()) for knot in knots]
        reach = high - low if extrapolate else 0.0
        bends = knots.tolist(), offsets
        return cls(0, False, log, centre, spread, low, high, reach, *bends, offset=offset)

    def by_period(self, times: np.ndarray) -> Input:
        """With a knot at each period of a calendar, or at as many as a curve can have. Seasons
        and busy months are not smooth, and would otherwise pass for effects of the action."""
        x = (times - self.centre) / self.spread
        periods = np.unique(x)[1:-1]
        knots = np.unique(periods[:: len(periods) // _MOST_PERIODS + 1].round(2))
        knots = knots[(knots > self.low) & (knots < self.high)]
        if len(knots) <= len(self.knots):
            return self
        offsets = [float(np.abs(x - knot).mean()) for knot in knots]
        return replace(self, knots=knots.tolist(), offsets=offsets)

    def standardise(self, values: Tensor) -> Tensor:
        values = (values + self.offset).clamp(min=1e-300).log() if self.log else values
        return (values - self.centre).mul_(1 / self.spread)

    @cached_property
    def lines(self) -> dict[str, Tensor]:
        """The smooth and curve bases between knots: (intercept or slope, feature, piece)."""
        knots, offsets = np.array(self.knots)[:, None], np.array(self.offsets)[:, None]
        slopes = np.where(np.arange(len(knots) + 1) > np.arange(len(knots))[:, None], 1.0, -1.0)
        lines = {"smooth": np.stack([-slopes * knots - offsets, slopes])}
        if self.curve:
            lines["curve"] = np.array([self.curve[1:]]) @ lines["smooth"]
            lines["curve"][1] += self.curve[0]
        return {kind: torch.from_numpy(x) for kind, x in lines.items()}

    @cached_property
    def _pieces(self) -> Tensor:
        middles = self.low + (np.arange((self.high - self.low) * _GRID + 1) + 0.5) / _GRID
        return torch.from_numpy(np.searchsorted(self.knots, middles))

    def piece(self, bounded: Tensor) -> Tensor:
        """How many knots lie below each value. They sit on a grid, so a table can say."""
        place = (bounded - self.low).mul_(_GRID).long().clamp(0, len(self._pieces) - 1)
        return self._pieces.index_select(0, place)


@dataclass(frozen=True)
class Term:
    """A block of weights that share a prior scale."""

    part: str
    """What it adds to: location, scale, skew, tail, or the warp."""
    basis: str = "constant"
    of: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    prior_scale: float = field(default=1.0, compare=False)
    shrinkage: float = field(default=0.0, compare=False)
    """Prior precision that is added for the estimate that a policy freezes, and for that alone."""
    attributes: tuple[str, ...] = field(default=(), compare=False)
    """Those of `by` whose effect it carries, or `RECORDS`, if the fit is to average over it."""

    @property
    def order(self) -> int:
        """How many parents it joins. A block of the past stands for one."""
        return 1 if self.basis == "past" else len(self.of)

    @property
    def typical(self) -> float:
        """The size that one of its weights is expected to have."""
        if self.part == "warp" or self.basis in ("smooth", "neural", "past"):
            return 0.1
        plain = 0 if self.part in ("skew", "tail") else 1
        return 0.3 if self.order + len(self.by) == plain else 0.15

    @property
    def main(self) -> bool:
        """Whether it shifts each group, or each action, by a constant."""
        return self.part == "location" and not self.of and len(self.by) == 1

    @property
    def anchored(self) -> bool:
        """Whether it is a constant of the location: for all, or for some groups or actions."""
        constant = self.part == "location" and not self.of
        return constant and len(self.by) <= 2 and STAGE not in self.by

    def __str__(self) -> str:
        shape = f"{self.basis}({', '.join(self.of)})" if self.of else ""
        return " x ".join(filter(None, [shape, *self.by])) or "constant"


@cache
def contrast(levels: int) -> np.ndarray:
    """Sum-to-zero coding under which independent weights make the levels exchangeable."""
    return linalg.helmert(levels).T * math.sqrt(levels / max(levels - 1, 1))


class Features:
    """The bases of some rows, each computed once."""

    def __init__(self, inputs: Mapping[str, Input], layers: Sequence[Any], parents: Values) -> None:
        self.inputs, self.layers, self.parents = inputs, layers, parents
        self._made: dict[tuple[str, tuple[str, ...]], Tensor] = {}

    def basis(self, kind: str, of: tuple[str, ...]) -> Tensor:
        """(row, feature)."""
        if (kind, of) not in self._made:
            self._made[kind, of] = self._make(kind, of)
        return self._made[kind, of]

    def _make(self, kind: str, of: tuple[str, ...]) -> Tensor:
        if kind == "neural":
            hidden = torch.cat([self.basis("bounded", (name,)) for name in of], -1)
            for weight, bias in self.layers:
                hidden = torch.tanh(hidden @ weight + bias)
            return hidden
        if kind == "past":
            return torch.cat([self.basis("linear", (name,)) for name in of], -1)
        if kind == "product":
            left, right = (self.basis("bounded", (name,)) for name in of)
            return (left[:, :, None] * right[:, None, :]).flatten(1)
        spec, values = self.inputs[of[0]], self.parents[of[0]]
        if kind == "piece":
            return spec.piece(self.basis("bounded", of)[:, 0])
        if spec.levels:
            return torch.from_numpy(contrast(spec.levels))[values.long()]
        if kind == "curve":
            weights = torch.tensor(spec.curve, dtype=torch.float64)[:, None]
            return self.basis("bounded", of) * weights[0] + self.basis("smooth", of) @ weights[1:]
        if kind == "smooth":
            knots, offsets = (
                torch.tensor(x, dtype=torch.float64) for x in (spec.knots, spec.offsets)
            )
            return (self.basis("bounded", of) - knots).abs() - offsets
        if kind == "standard":
            return spec.standardise(values)[:, None]
        reach = spec.reach if kind == "linear" else 0.0
        return self.basis("standard", of).clamp(spec.low - reach, spec.high + reach)
