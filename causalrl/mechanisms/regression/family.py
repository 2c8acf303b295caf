"""The type of a column, and the map between its values and a standard latent scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causalrl.constants.checks import MAX_MARKS_PER_SD, MAX_ORDINAL_GRADES, MAX_TYPICAL_COUNT
from causalrl.data import Column
from causalrl.data.extremes import Extent, holders
from causalrl.data.limits import FEWEST, MODELLED_LEVELS
from causalrl.errors import ModelError, listing
from causalrl.mechanisms.rounding import nearest_power_of_two
from causalrl.model.specification import Override

FAMILIES = ("real", "positive", "bounded", "binary", "count", "ordinal", "categorical")
_SMALLEST_SCALE = 1e-3
"""The floor of the noise, in SDs of the column, which a noise-free column settles on."""
_SHARPEST = 0.1
"""The floor for a discrete column, as a share of one level's width. It lets a level be all but
certain. With less, a rare move would be explained by a location on the very edge of a level."""


def _bucketize(values: Tensor, cuts: Sequence[float]) -> Tensor:
    """How many of the cuts lie below each value. For one, a comparison beats a search."""
    if len(cuts) == 1:
        return (values > cuts[0]).long()
    return torch.bucketize(values.contiguous(), torch.tensor(cuts, dtype=torch.float64))


@dataclass(frozen=True)
class Family:
    """A column's support. A continuous value is a point of the latent scale; others, a stretch.

    A value's latent position is (link(value) - centre) / spread. The fields are saved by name.
    """

    name: str
    link: str = "identity"
    low: float | None = None
    high: float | None = None
    """The ends of the support. Under the identity link, values pile up there."""
    values: tuple[float, ...] = ()
    """What a binary, ordinal or categorical column can be."""
    cuts: tuple[float, ...] = ()
    """The latent positions at which each of the `values` gives way to the next."""
    margin: float = 0.0
    """The nearest to an open end that a value is taken to be."""
    bend: float = 1.0
    """The size of value below which the softplus link turns from a line into a logarithm."""
    grid: float = 0.0
    origin: float = 0.0
    """If `grid` is not zero, values are rounded to `origin` plus a multiple of it."""
    centre: float = 0.0
    spread: float = 1.0
    floor: float = _SMALLEST_SCALE
    """The least scale of the noise, on the latent scale."""
    offset: float = 0.0
    """What the log link adds first. If it is above 0, values pile up at 0."""

    @property
    def discrete(self) -> bool:
        return self.name == "count" or bool(self.values or self.grid)

    @property
    def censored(self) -> bool:
        """Whether values pile up at an end of the support."""
        return (self.link == "identity" or self.offset > 0) and self.low is not None

    @property
    def ends(self) -> tuple[float, float]:
        return (
            -math.inf if self.low is None else self.low,
            math.inf if self.high is None else self.high,
        )

    @property
    def digits(self) -> float:
        """The power of ten that makes every grid point a whole number."""
        return 10.0 ** max(6 - math.floor(math.log10(self.grid or 1)), 0)

    def rounded(self, value: Tensor) -> Tensor:
        """The nearest grid point, as it would be typed: 3.3, and not 3.3000000000000003."""
        nearest = ((value - self.origin) / self.grid).round() * self.grid + self.origin
        return ((nearest * self.digits).round() / self.digits).clamp(*self.ends)

    @property
    def middles(self) -> list[float]:
        """The midpoints between the `values`."""
        return [(low + high) / 2 for low, high in pairwise(self.values)]

    def level(self, value: Tensor) -> Tensor:
        """The position among `values` of the nearest one."""
        return _bucketize(value, self.middles)

    def point(self, value: Tensor) -> tuple[Tensor, Tensor | float]:
        """The latent position of a continuous value, and the log of the map's slope there."""
        slope: Tensor | float = 0.0
        if self.link == "logit":
            low, high = self.ends
            width = high - low
            share = (value - low).clamp(self.margin, width - self.margin) / width
            value = share.logit()
            slope = -(width * share * (1 - share)).log()
        elif self.link == "log":
            value = (value + self.offset).clamp(min=self.margin).log()
            slope = -value
        elif self.link == "softplus":
            value = value.clamp(min=self.margin)
            slope = -torch.log(-torch.expm1(-value / self.bend))
            value = value - self.bend * slope
        elif self.link == "root":
            value = value.clamp(min=0).sqrt()
        return (value - self.centre) / self.spread, slope - math.log(self.spread)

    def stretch(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The latent ends of a value, and whether it reaches without end below and above."""
        if self.values:
            level = self.level(value)
            cuts = torch.tensor(self.cuts, dtype=torch.float64)
            ends = torch.cat([cuts[:1], cuts, cuts[-1:]])
            return ends[level], ends[level + 1], level == 0, level == len(cuts)
        if self.name == "count":
            count = value.round().clamp(min=0)
            return self.point(count - 0.5)[0], self.point(count + 0.5)[0], count == 0, count < 0
        low, high = self.ends
        if self.grid:
            value = self.rounded(value)
            lower, upper = (self.point(value + half * self.grid)[0] for half in (-0.5, 0.5))
        else:
            lower = upper = self.point(value.clamp(low, high))[0]
        return lower, upper, value <= low, value >= high

    def value(self, latent: Tensor) -> Tensor:
        """The value at a latent position."""
        if self.values:
            values = latent.new_tensor(self.values)
            # Adding none of the latent lets a NaN through, to be reported.
            return torch.add(values[_bucketize(latent, self.cuts)], latent, alpha=0)
        linked = latent * self.spread + self.centre
        if self.link == "logit":
            low, high = self.ends
            return low + (high - low) * linked.clamp(-30, 30).sigmoid()
        if self.link == "log":
            return (linked.clamp(-600, 600).exp() - self.offset).clamp(min=0)
        if self.link == "softplus":
            return self.bend * torch.nn.functional.softplus((linked / self.bend).clamp(min=-600))
        if self.grid:
            return self.rounded(linked)
        if self.link == "root":
            return linked.clamp(min=0).square().round()
        return linked.clamp(self.low, self.high) if self.censored else linked

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Which of the values lie in the support."""
        if self.values:
            return np.isin(values, self.values)
        if self.grid:
            return np.abs(self.rounded(torch.tensor(values)).numpy() - values) < 1e-3 * self.grid
        low, high = self.ends
        if self.name == "count":
            return (values >= 0) & (values == np.round(values))
        closed = (values >= low) & (values <= high)
        return closed if self.censored else closed & (values != low) & (values != high)

    def standardised(self, values: np.ndarray, weights: np.ndarray, person: np.ndarray) -> Family:
        """A family from `family_of`, placed so that these values have latent mean 0 and SD 1."""
        if self.name == "binary":
            return replace(self, cuts=(0.0,))
        if self.values:
            counts = np.bincount(self.level(torch.tensor(values)), weights, len(self.values)) + 0.5
            cuts = special.ndtri(counts.cumsum()[:-1] / counts.sum())
            width = float(np.median(np.diff(cuts))) if len(cuts) > 1 else 1.0
            return replace(self, cuts=tuple(cuts), floor=_SHARPEST * min(width, 1.0))
        linked = self.point(torch.tensor(values))[0].numpy()
        extent = Extent.of(linked, person)
        centre = extent.centre
        spread = extent.spread if np.ptp(linked) else 1e-3 * (abs(centre) or 1.0)
        width = self.grid
        if self.name == "count":
            width = 0.5 / math.sqrt(Extent.of(values, person).bounds[1] + 1)
        floor = float(np.clip(_SHARPEST * width / spread, _SMALLEST_SCALE, _SHARPEST))
        return replace(self, centre=centre, spread=spread, floor=floor)


def _are_grades(values: np.ndarray, distinct: np.ndarray, person: np.ndarray) -> bool:
    """Whether the values may be listed as a scale, which is saved.

    One that few people have must be a mark that the others' values lead one to expect.
    """
    if len(distinct) > MAX_ORDINAL_GRADES or len(values) < 5 * len(distinct):
        return False
    common = np.array([holders(values == x, person) >= FEWEST for x in distinct])
    if common.all() or not common.any():
        return True
    usual = distinct[common]
    mark = np.diff(usual).min() if len(usual) > 1 else 1.0
    reach = max(np.ptp(usual), 2 * mark)
    marks = (distinct[~common] - usual[0]) / mark
    near = usual[0] - reach <= distinct[0] and distinct[-1] <= usual[-1] + reach
    return bool(near and np.allclose(marks, marks.round(), 0, 1e-6))


def _guess(column: Column, values: np.ndarray, distinct: np.ndarray, person: np.ndarray) -> str:
    """The name of the family that a column's labels or values suggest."""
    if column.levels is not None:
        many = "ordinal" if column.ordered else "categorical"
        return "binary" if len(column.levels) == 2 else many
    whole = (distinct == distinct.round()).all()
    graded = _are_grades(values, distinct, person)
    if len(distinct) == 1:
        return "binary" if distinct[0] in (0, 1) else "real"
    if len(distinct) == 2 and (graded or set(distinct) == {0, 1}):
        return "binary"
    count = whole and distinct[0] >= 0 and np.median(values) <= MAX_TYPICAL_COUNT
    tails_off = distinct[0] == 0 and len(distinct) > 4 and (values == distinct[-1]).mean() < 0.01
    if graded and not (count and tails_off):
        return "ordinal"
    if count:
        return "count"
    if distinct[0] < 0:
        return "real"
    return "bounded" if 0.9 < distinct[-1] <= 1 else "positive"


def family_of(
    column: Column,
    values: np.ndarray,
    override: Override | None = None,
    person: np.ndarray | None = None,
) -> Family:
    """The family of a column, from its recorded values or from the user's choice.

    `person` numbers whose each value is. By default, people are on the first axis.
    """
    known = ~np.isnan(values)
    person = np.nonzero(known)[0] if person is None else person[known]
    values = values[known]
    if not len(values):
        raise ModelError(f"{column.name!r} has no recorded value to learn from. Leave it out.")
    distinct = np.unique(values)
    name = _guess(column, values, distinct, person) if override is None else override
    low = 0.0
    high = 1.0
    if not isinstance(name, str):
        low, high = map(float, name)
        name = "bounded"
    if name not in FAMILIES:
        raise ModelError(
            f"{name!r}, given for {column.name!r}, is not a family. Choose from "
            f"{listing(FAMILIES)}, or give the two ends of a bounded column."
        )
    if name in ("binary", "ordinal", "categorical"):
        levels = distinct if column.levels is None else np.arange(len(column.levels))
        if len(levels) == 1:
            levels = np.union1d(levels, [float(levels[0] == 0)])
        if name != "binary" and len(levels) > MODELLED_LEVELS:
            raise ModelError(
                f"{column.name!r} has {len(levels):,} values, too many to be {name}: a default "
                f"mechanism takes at most {MODELLED_LEVELS}. Merge some, make it numeric, or write "
                "its mechanism. If it never changes, it can be a covariate."
            )
        if name == "binary" and len(levels) > 2:
            raise ModelError(f"{column.name!r} has {len(levels)} values, too many to be {name}.")
        return Family(name, values=tuple(map(float, levels)))
    if column.levels is not None:
        raise ModelError(f"{column.name!r} holds labels, so it is binary, ordinal or categorical.")
    family = Family(name)
    if name == "count":
        family = Family(name, "root", low=0.0)
    elif name == "positive":
        bend = 0.1 * float(Extent.of(values, person).spread or distinct[-1])
        open_end = Family(
            name, "softplus", 0.0, bend=bend, margin=nearest_power_of_two(distinct[0] / 10)
        )
        family = open_end if distinct[0] > 0 else Family(name, low=0.0)
    elif name == "bounded":
        gap = min(distinct[0] - low, high - distinct[-1])
        link = "logit" if gap > 0 else "identity"
        family = Family(name, link, low, high, margin=nearest_power_of_two(gap / 10))
    outside = distinct[~family.holds(distinct)]
    if len(outside):
        raise ModelError(
            f"{column.name!r} cannot be {name}: it holds {listing(outside.tolist(), 3)}. "
            "Choose another family."
        )
    return _on_grid(family, values, distinct) if override is None and name != "count" else family


def _on_grid(family: Family, values: np.ndarray, distinct: np.ndarray) -> Family:
    """Keep a coarse rounding, as of a score. Between its marks, a cut-off would misjudge ties."""
    if len(distinct) < 3 or len(values) < 3 * len(distinct):
        return family
    grid = float(f"{np.diff(distinct).min():.5g}")
    marks = (distinct - distinct[0]) / grid
    if values.std() > MAX_MARKS_PER_SD * grid or np.abs(marks - marks.round()).max() > 1e-3:
        return family
    origin = round(float(distinct[0] / grid % 1), 3) % 1 * grid
    rounded = Family(family.name, grid=grid, origin=origin)

    def last_mark(end: float | None, inward: int, reached: float) -> float | None:
        """An end of the support if some value has `reached` it, or else the next mark inward."""
        if end is None or end == reached:
            return end
        mark = origin + grid * inward * math.floor(inward * (end - origin) / grid + 1 + 1e-6)
        return float(rounded.rounded(torch.tensor(mark, dtype=torch.float64)))

    return replace(
        rounded,
        low=last_mark(family.low, 1, distinct[0]),
        high=last_mark(family.high, -1, distinct[-1]),
    )
