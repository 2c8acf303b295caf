"""The form that a default mechanism settles on: a Pyro function that is described by data.

The fields of `Regression` and `Form` are keys in saved files, and so are the names of the sites.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from causalrl._runtime.slices import end_to_end
from causalrl.constants.priors import STAY_PRIOR_SCALE
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.errors import ModelError
from causalrl.mechanisms.regression.distribution import NEVER, Directed, Flexible, Nominal, Sticky
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.hurdle import Hurdle, Stops
from causalrl.mechanisms.regression.kernels.flexible import SURE
from causalrl.mechanisms.regression.kernels.latent import Law
from causalrl.mechanisms.regression.predictor import Features, Inputs, Lookup, coding, lookups_of
from causalrl.mechanisms.regression.tables import Tables, law_of
from causalrl.mechanisms.regression.terms import PREDICTED, RECORDS, Input, Term
from causalrl.mechanisms.regression.warp import Warp
from causalrl.model.bound import Values
from causalrl.model.mechanism import Doubt
from causalrl.model.noise.normal_scores import log_cdf
from causalrl.model.noise.rules import Distribution

SAME = "same"
NONE = "none"
"""The hurdles before a dose's amount: that it is the same as last time, and that it is 0."""


def _sample(site: str, scales: np.ndarray) -> Tensor:
    """A site of independent normal weights with these prior scales."""
    prior = dist.Normal(0.0, torch.from_numpy(scales), validate_args=False)
    weights = pyro.sample(site, prior.to_event(1))
    if weights.numel() > len(scales):
        raise ModelError(
            "A default mechanism takes one draw at a time. Use parallel=False in Predictive, and "
            "vectorize_particles=False in an ELBO."
        )
    return weights.flatten()  # Predictive's draws carry an axis of length one for each plate.


@dataclass(frozen=True)
class _Description:
    """Only its fields are pickled. Arrays may come back read-only, which kernels would refuse."""

    family: Family

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Regression(_Description):
    """The terms that one `Flexible` distribution is built from.

    Its `weights` are one vector: the sites end to end, part by part, and in a part term by term.
    """

    inputs: Inputs
    terms: tuple[Term, ...] = ()
    knots: Sequence[float] = ()
    """The warp's knots, on the latent scale."""
    layers: Sequence[Any] = ()
    """The hidden layers of a neural basis, as (weight, bias) lists."""

    @cached_property
    def _layers(self) -> list:
        return [[torch.tensor(x, dtype=torch.float64) for x in pair] for pair in self.layers]

    @property
    def _units(self) -> int:
        return len(self.layers[-1][1]) if self.layers else 0

    def width(self, term: Term) -> int:
        """How many weights a term has."""
        if term.part == "warp":
            return len(self.knots) - 2
        labels = term.by
        features = 1
        if term.basis == "neural":
            features = self._units
        elif term.basis == "past":
            features = len(term.of)
        elif term.basis == "smooth":
            features = len(self.inputs[term.of[0]].knots)
        else:
            labels = term.parents
        return features * math.prod(max(self.inputs[name].levels - 1, 1) for name in labels)

    @cached_property
    def parts(self) -> dict[str, list[Term]]:
        """The terms of each part that has any, in the order of the sites."""
        parts = {part: [t for t in self.terms if t.part == part] for part in (*PREDICTED, "warp")}
        return {part: terms for part, terms in parts.items() if terms}

    @property
    def predicted(self) -> dict[str, list[Term]]:
        """The `parts` that have a linear predictor."""
        return {part: terms for part, terms in self.parts.items() if part != "warp"}

    @cached_property
    def blocks(self) -> dict[Term, slice]:
        """Where each term's weights lie, in order."""
        terms = [term for part in self.parts.values() for term in part]
        return dict(zip(terms, end_to_end(map(self.width, terms)), strict=True))

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each part's weights lie."""
        return {
            part: slice(self.blocks[terms[0]].start, self.blocks[terms[-1]].stop)
            for part, terms in self.parts.items()
        }

    @cached_property
    def owners(self) -> list[Term]:
        """The term of each weight."""
        return [term for term, at in self.blocks.items() for _ in range(at.start, at.stop)]

    @cached_property
    def prior_scales(self) -> np.ndarray:
        """The SD of each weight's normal prior."""
        return np.array([term.prior_scale for term in self.owners], float)

    @property
    def prior_precision(self) -> np.ndarray:
        return self.prior_scales**-2

    def covariance(self, information: np.ndarray) -> np.ndarray:
        """The weights' posterior covariance, given the likelihood's information."""
        return np.linalg.inv(information + np.diag(self.prior_precision))

    @cached_property
    def lookups(self) -> list[Lookup]:
        return lookups_of(self.blocks, self.inputs, self._units)

    @cached_property
    def law(self) -> Law:
        return law_of(self.family, self.parts)

    @property
    def depth(self) -> int:
        """How many of the `PREDICTED` parts, from the first, the kernels read."""
        return 4 if self.law.shaped else 1 + self.law.scaled

    @cached_property
    def warp(self) -> Warp:
        return Warp(self.knots)

    def warp_rows(self, weights: Any) -> tuple[Any, ...]:
        """The rows of `Warp.table` for these weights, (..., weight), if there is a warp."""
        return self.warp.table(weights[..., self.spans["warp"]]) if "warp" in self.parts else ()

    def warp_table(self, weights: np.ndarray) -> np.ndarray:
        """The `warp_rows` as the kernels take them, (..., 4, knot), with no knots if no warp."""
        rows = self.warp_rows(weights)
        return np.stack(rows, -2) if rows else np.zeros((*weights.shape[:-1], 4, 0))

    def features(self, parents: Values) -> Features:
        return Features(self.inputs, self._layers, parents)

    def __call__(self, weights: Tensor, parents: Values) -> Flexible:
        """The distribution of each row."""
        features = self.features(parents)
        predictors: dict[str, Tensor] = {}
        for lookup in self.lookups:
            predictors[lookup.part] = predictors.get(lookup.part, 0) + lookup(weights, features)
        return Flexible(self.family, warp=self.warp_rows(weights), **predictors)


@dataclass(frozen=True)
class Form(_Description):
    """One regression or, for a categorical column, one for each level against the later ones.

    The latter is a sequential probit. A dose has one too, for each of its `hurdles`, before the
    regression of its amount or, if it may be the `SAME`, of its change. The sites are each
    regression's parts, and then `stay`.
    """

    regressions: tuple[Regression, ...] = ()
    previous: str | None = None
    action: str | None = None
    """The parents that are the value which the node may repeat, and the last action."""
    holding: Sequence[bool] = ()
    """For each action, whether the node often keeps exactly its `previous` value under it."""
    allowed: Sequence[Condition | None] = ()
    """If the node is the action: where each of its levels exists."""
    ways: Sequence[int] = ()
    slips: Sequence[float] = ()
    """For each action, the way that it is `Directed`, and the probability of going against that."""
    limits: Sequence[float] = ()
    """The lowest and the highest plausible value."""
    hurdles: Sequence[str] = ()
    """If the node is a dose: those of `SAME` and `NONE` on which it has mass."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Form:
        """The inverse of `dataclasses.asdict`, after a passage through JSON."""

        def tuples(given: Mapping[str, Any]) -> dict[str, Any]:
            return {key: tuple(x) if isinstance(x, list) else x for key, x in given.items()}

        regressions = tuple(
            Regression(
                Family(**tuples(one["family"])),
                {name: Input(**given) for name, given in one["inputs"].items()},
                tuple(Term(**tuples(term)) for term in one["terms"]),
                one["knots"],
                one["layers"],
            )
            for one in saved["regressions"]
        )
        family = Family(**tuples(saved["family"]))
        return cls(**{**saved, "family": family, "regressions": regressions})

    @property
    def categorical(self) -> bool:
        return self.family.name == "categorical"

    def site(self, k: int, part: str) -> str:
        """The name of the site for a part of the kth regression."""
        if k < len(self.hurdles):
            return f"{self.hurdles[k]}.{part}"
        return f"level{k}.{part}" if self.categorical else part

    @cached_property
    def spans(self) -> list[slice]:
        """Where each regression's weights lie among all the sites', end to end."""
        return end_to_end(len(regression.owners) for regression in self.regressions)

    @property
    def stay_scales(self) -> np.ndarray:
        """The prior scales of the site `stay`, which is empty if no action holds the value."""
        return np.full(sum(self.holding), STAY_PRIOR_SCALE)

    @cached_property
    def parents(self) -> list[str]:
        """The parents that it reads, sorted."""
        used = {name for x in self.regressions for term in x.terms for name in term.parents}
        return sorted(
            filter(None, used | {self.previous, self.action, *variables_of(*self.allowed)})
        )

    @cached_property
    def tables(self) -> list[Tables]:
        """Each regression as the kernels read it."""
        actions = len(self.holding or self.ways) or 1
        return [Tables(x.lookups, x.inputs, self.parents, actions) for x in self.regressions]

    def taken(self, parents: Values) -> Any:
        """The action that each row follows, or 0 if the form reads none."""
        return parents[self.action].long() if self.action else 0

    def forced(self, k: int, parents: Values) -> Tensor:
        """Where the kth regression has no say: 1 if its outcome is certain, -1 if barred."""
        this, *later = (
            torch.as_tensor(x is None or holds(x, parents)).double() for x in self.allowed[k:]
        )
        sign = this - reduce(torch.maximum, later)
        return sign if self.categorical else -sign

    def stops(self, parents: Values) -> Stops:
        """The dose at which each of the `hurdles` stops."""
        zero = torch.zeros((), dtype=torch.float64)
        doses = [parents[str(self.previous)] if x == SAME else zero for x in self.hurdles]
        return Stops(doses, self.family.grid / 2)

    def directed(self, free: Flexible, parents: Values) -> Flexible | Directed:
        """The distribution of a value that moves, given any direction that the action fixes."""
        if not self.ways:
            return free
        taken = self.taken(parents)
        slips = torch.special.ndtri(torch.tensor(self.slips, dtype=torch.float64))
        ways = torch.tensor(self.ways)
        return Directed(free, parents[str(self.previous)], ways[taken], slips[taken])

    def _regressed(self, parents: Values) -> Iterator[Flexible]:
        """Sample each regression's sites, and give its distribution."""
        for k, regression in enumerate(self.regressions):
            scales = regression.prior_scales
            sites = [_sample(self.site(k, x), scales[at]) for x, at in regression.spans.items()]
            free = regression(torch.cat(sites), parents)
            if self.allowed:
                forced = self.forced(k, parents)
                free = Flexible(free.family, free.location.where(forced == 0, SURE * forced))
            yield free

    def __call__(self, parents: Values) -> Distribution:
        regressed = list(self._regressed(parents))
        if self.categorical:
            stop = torch.stack(torch.broadcast_tensors(*(x.location for x in regressed)), -1)
            reached = pad(log_cdf(-stop).cumsum(-1), (1, 0))
            return Nominal(self.family, reached + pad(log_cdf(stop), (0, 1)))
        if self.hurdles:
            *probits, amount = regressed
            return Hurdle(amount, [x.location for x in probits], self.stops(parents))
        moved = self.directed(regressed[0], parents)
        if not self.holding:
            return moved
        holding = torch.tensor(self.holding)
        stay = _sample("stay", self.stay_scales)[holding.cumsum(0) - 1].where(holding, NEVER)
        return Sticky(moved, parents[str(self.previous)], stay[self.taken(parents)])

    def describe(self) -> str:
        """The terms that were kept, part by part."""
        parts: dict[str, dict[str, None]] = {}
        for regression in self.regressions:
            for term in regression.terms:
                parts.setdefault(term.part, {})[str(term)] = None
        lines = [x if x == "warp" else f"{x}: {' + '.join(terms)}" for x, terms in parts.items()]
        if self.holding or SAME in self.hurdles:
            lines.append("may stay as it was")
        if NONE in self.hurdles:
            lines.append("may be 0")
        if self.ways:
            lines.append("the action fixes which way it moves" if self.action else "moves one way")
        return "; ".join(lines)

    def _sites(self) -> Iterator[tuple[str, Regression, list[Term]]]:
        """Each site of a linear predictor, with its regression and the term of each weight."""
        for k, regression in enumerate(self.regressions):
            for part in regression.predicted:
                yield self.site(k, part), regression, regression.owners[regression.spans[part]]

    def labels(self) -> dict[str, list[str]]:
        """A name for each weight of each site."""
        labels = {}
        if self.holding:
            labels["stay"] = [f"action {k}" for k in np.flatnonzero(self.holding)]
        for site, _, owners in self._sites():
            labels[site] = [
                f"{term} {k + 1}" if size > 1 else str(term)
                for term, size in Counter(owners).items()
                for k in range(size)
            ]
        last = self.regressions[-1]
        if "warp" in last.parts:
            labels["warp"] = [f"bend at {knot:g}" for knot in last.knots[1:-1]]
        return labels

    def shrinkage(self) -> dict[str, list[float]]:
        """`Term.shrinkage` for each weight of the linear predictors' sites."""
        return {site: [term.shrinkage for term in owners] for site, _, owners in self._sites()}

    def doubts(self) -> Iterator[Doubt]:
        """A spike-and-slab block for each term that has `Term.attributes`."""
        for site, regression, owners in self._sites():
            for term in dict.fromkeys(x for x in owners if x.attributes):
                entries = [k for k, x in enumerate(owners) if x == term]
                sizes = term.prior_scale, term.typical, entries
                if term.attributes == RECORDS:
                    yield Doubt(site, (), *sizes, main=term.basis == "linear")
                    continue
                each = None
                if all(regression.inputs[name].levels for name in term.attributes):
                    groups = coding(regression.inputs, term.attributes, term.attributes).T
                    each = groups if groups.shape[1] == len(entries) else None
                yield Doubt(site, term.attributes, *sizes, term.main, each, not term.anchored)
