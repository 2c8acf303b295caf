"""The form that a default mechanism settles on: a Pyro function that is described by data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.schema import STAGE
from causalrl.errors import ModelError
from causalrl.mechanisms.regression.distribution import (
    NEVER,
    Directed,
    Flexible,
    Nominal,
    Sticky,
    Warp,
)
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.kernels.flexible import SURE
from causalrl.mechanisms.regression.predictor import Predictor, width
from causalrl.mechanisms.regression.terms import RECORDS, Features, Input, Term, contrast
from causalrl.model.bound import Values
from causalrl.model.mechanism import Doubt
from causalrl.model.noise.normal_scores import log_cdf
from causalrl.model.noise.rules import Distribution

STAY_SCALE = 3.0
PREDICTED = ("location", "scale", "skew", "tail")


def _normal(site: str, scales: Tensor) -> Tensor:
    prior = dist.Normal(torch.zeros_like(scales), scales, validate_args=False)
    weights = pyro.sample(site, prior.to_event(1))
    if weights.numel() > len(scales):
        raise ModelError(
            "A default mechanism takes one draw at a time. Use parallel=False in Predictive, and "
            "vectorize_particles=False in an ELBO."
        )
    return weights.flatten()  # Predictive's draws carry an axis of length one for each plate.


@dataclass(frozen=True)
class Regression:
    """The terms that one `Flexible` distribution is built from."""

    family: Family
    inputs: Mapping[str, Input]
    terms: tuple[Term, ...] = ()
    knots: Sequence[float] = ()
    """The warp's knots, on the latent scale."""
    layers: Sequence[Any] = ()
    """The hidden layers of a neural basis, as (weight, bias) lists."""

    @cached_property
    def _layers(self) -> list[tuple[Tensor, ...]]:
        return [tuple(torch.tensor(x, dtype=torch.float64) for x in pair) for pair in self.layers]

    @property
    def _units(self) -> int:
        return len(self.layers[-1][1]) if self.layers else 0

    @cached_property
    def parts(self) -> dict[str, list[Term]]:
        """The terms of each part that has any, in the order of the sites."""
        parts = {part: [t for t in self.terms if t.part == part] for part in (*PREDICTED, "warp")}
        return {part: terms for part, terms in parts.items() if terms}

    @cached_property
    def predictors(self) -> dict[str, Predictor]:
        predicted = (part for part in self.parts if part != "warp")
        return {part: Predictor(self.parts[part], self.inputs, self._units) for part in predicted}

    def width(self, term: Term) -> int:
        """How many weights a term has."""
        if term.part == "warp":
            return len(self.knots) - 2
        own = width(term.basis, term.of, self.inputs, self._units)
        return own * width("linear", term.by, self.inputs, 0)

    @cached_property
    def prior_scales(self) -> dict[str, Tensor]:
        scales = {part: predictor.prior_scales for part, predictor in self.predictors.items()}
        for term in self.terms:
            if term.part == "warp":
                size = (len(self.knots) - 2,)
                scales["warp"] = torch.full(size, term.prior_scale, dtype=torch.float64)
        return scales

    def features(self, parents: Values) -> Features:
        if stage := self.inputs.get(STAGE):  # Those after the last that was seen are like it.
            parents = {**parents, STAGE: (parents[STAGE] - stage.low).clamp(0, stage.levels - 1)}
        return Features(self.inputs, self._layers, parents)

    def predict(self, weights: Values, features: Features) -> dict[str, Tensor]:
        return {part: sum_(weights[part], features) for part, sum_ in self.predictors.items()}

    def distribution(self, parts: Values, steps: Tensor | None) -> Flexible:
        warp = None if steps is None else Warp(torch.tensor(self.knots, dtype=torch.float64), steps)
        return Flexible(self.family, warp=warp, **parts)

    def __call__(self, prefix: str, parents: Values) -> Flexible:
        weights = {part: _normal(prefix + part, s) for part, s in self.prior_scales.items()}
        return self.distribution(self.predict(weights, self.features(parents)), weights.get("warp"))


@dataclass(frozen=True)
class Form:
    """One regression or, for a categorical column, one for each level against the later ones."""

    family: Family
    regressions: tuple[Regression, ...]
    previous: str | None = None
    action: str | None = None
    holding: Sequence[bool] = ()
    """For each action, whether the node often keeps exactly its `previous` value under it."""
    allowed: Sequence[Condition | None] = ()
    """If the node is the action: where each of its levels exists."""
    ways: Sequence[int] = ()
    slips: Sequence[float] = ()
    """For each action, the way that it is `Directed`, and the chance of going against that."""
    limits: Sequence[float] = ()

    def forced(self, k: int, parents: Values) -> Tensor:
        """Where the kth regression has no say: 1 if its outcome is certain, -1 if barred."""
        own, *later = (
            torch.as_tensor(x is None or holds(x, parents)).double() for x in self.allowed[k:]
        )
        sign = own - reduce(torch.maximum, later)
        return sign if self.family.name == "categorical" else -sign

    def _regressed(self, k: int, prefix: str, parents: Values) -> Flexible:
        found = self.regressions[k](prefix, parents)
        if not self.allowed:
            return found
        forced = self.forced(k, parents)
        return Flexible(found.family, torch.where(forced == 0, found.location, SURE * forced))

    def directed(self, free: Flexible, parents: Values) -> Flexible | Directed:
        """The distribution of a value that moves, given any direction that the action fixes."""
        if not self.ways:
            return free
        taken = parents[self.action].long() if self.action else 0
        slips = torch.special.ndtri(torch.tensor(self.slips, dtype=torch.float64))
        ways = torch.tensor(self.ways)
        return Directed(free, parents[str(self.previous)], ways[taken], slips[taken])

    def __call__(self, parents: Values) -> Distribution:
        if self.family.name == "categorical":
            return Nominal(self.family, self._logits(parents))
        moved = self.directed(self._regressed(0, "", parents), parents)
        if not self.holding:
            return moved
        previous, taken = parents[str(self.previous)], parents[self.action] if self.action else 0
        holding = torch.tensor(self.holding)
        stay = _normal("stay", torch.full((sum(self.holding),), STAY_SCALE, dtype=torch.float64))
        stay = torch.where(holding, stay[(holding.cumsum(0) - 1).clamp(min=0)], NEVER)
        return Sticky(moved, previous, stay[taken])

    @property
    def parents(self) -> set[str | None]:
        """The parents that some term uses."""
        terms = [term for regression in self.regressions for term in regression.terms]
        named = {name for term in terms for name in (*term.of, *term.by)}
        return {self.previous, self.action, *named, *variables_of(*self.allowed)}

    def _logits(self, parents: Values) -> Tensor:
        scores = [self._regressed(k, x, parents).location for k, x in enumerate(self._named())]
        stop = torch.stack(torch.broadcast_tensors(*scores), -1)
        reached = torch.nn.functional.pad(log_cdf(-stop).cumsum(-1), (1, 0))
        return reached + torch.nn.functional.pad(log_cdf(stop), (0, 1))

    def describe(self) -> str:
        """The terms that were kept, part by part."""
        parts: dict[str, dict[str, None]] = {}
        for term in (term for regression in self.regressions for term in regression.terms):
            parts.setdefault(term.part, {})[str(term)] = None
        lines = [
            part if part == "warp" else f"{part}: {' + '.join(t)}" for part, t in parts.items()
        ]
        lines += ["may stay as it was"] * bool(self.holding)
        directed = "the action fixes which way it moves" if self.action else "moves one way"
        return "; ".join(lines + [directed] * bool(self.ways))

    def _named(self) -> dict[str, Regression]:
        """Each regression, by the prefix of its sites."""
        several = self.family.name == "categorical"
        return {f"level{k}." * several: one for k, one in enumerate(self.regressions)}

    def labels(self) -> dict[str, list[str]]:
        """A name for each weight of each site."""
        labels = {"stay": [f"action {k}" for k, holds in enumerate(self.holding) if holds]}
        for prefix, regression in self._named().items():
            labels |= {prefix + part: one.labels for part, one in regression.predictors.items()}
            if "warp" in regression.prior_scales:
                labels[prefix + "warp"] = [f"bend at {knot:g}" for knot in regression.knots[1:-1]]
        return labels

    def shrinkage(self) -> dict[str, list[float]]:
        """`Term.shrinkage` for each weight of the sites that have terms."""
        return {
            prefix + part: [term.shrinkage for term in predictor.terms]
            for prefix, regression in self._named().items()
            for part, predictor in regression.predictors.items()
        }

    def doubts(self) -> list[Doubt]:
        """One for each term that involves an attribute, or the care's response to the records."""
        found = []
        for prefix, regression in self._named().items():
            for part, predictor in regression.predictors.items():
                for term in (x for x in dict.fromkeys(predictor.terms) if x.attributes):
                    entries = [k for k, x in enumerate(predictor.terms) if x == term]
                    sizes = term.prior_scale, term.typical, entries
                    if term.attributes == RECORDS:
                        found.append(Doubt(prefix + part, (), *sizes, term.basis == "linear"))
                        continue
                    levels = (regression.inputs[name].levels for name in term.attributes)
                    coding = reduce(np.kron, map(contrast, levels))
                    each = coding if coding.shape[1] == len(entries) else None
                    kind = term.main, each, not term.anchored
                    found.append(Doubt(prefix + part, term.attributes, *sizes, *kind))
        return found
