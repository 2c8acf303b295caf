"""Choosing the terms of a default regression, and their prior scales, by marginal likelihood.

Terms are added in rounds, each only after the simpler ones that it builds on, and removed when
the others explain them away. Both use the Gauss-Newton quadratic at the current mode.

With information H and gradient g at the mode, and prior precision P, the present weights have the
covariance C = (H + P)⁻¹. An absent term with information A, cross information B and gradient b is
judged by `Evidence(A - B C B', b)`: a Bayesian form of Rao's (1948) score test. It is kept if

    log Bayes factor > c + (parents in the term) * log(regressors) / 2,

where c is 0.5 for a group's or a parent's plain effect, and 2 for anything else. The second part is
a prior that thins out as there are more terms to try (Scott and Berger 2010).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import torch

from causalrl.mechanisms.evidence import Evidence
from causalrl.mechanisms.form import Regression
from causalrl.mechanisms.gauss_newton import Rows, Weights, blocks, climb, prior_precision
from causalrl.mechanisms.terms import Term
from causalrl.scm.graph import TIME

_ROUNDS, _FIRST_ROWS, _MOST_WEIGHTS = 10, 20_000, 400
_NOISE_FREE = 0.05  # Below this many SDs, a residual is the basis's error rather than noise.
_LEVEL = 3.0  # The prior scale of an intercept, in SDs of the column.


@dataclass(frozen=True)
class Candidates:
    """The terms that one regression may have."""

    regression: Regression
    action: str | None
    additive: bool

    @property
    def moderators(self) -> list[str]:
        return [name for name, spec in self.regression.inputs.items() if spec.moderates]

    @property
    def regressors(self) -> list[str]:
        return [name for name, spec in self.regression.inputs.items() if not spec.moderates]

    def required(self) -> list[Term]:
        """Terms that are shrunk but never dropped: doubt about a group's effect must show."""
        inputs, groups = self.regression.inputs, [m for m in self.moderators if m != self.action]
        slopes = [name for name in self.regressors if name != TIME]
        terms = [Term("location", prior_scale=_LEVEL)]
        terms += [Term("location", by=(name,)) for name in self.moderators]
        terms += [Term("location", "linear", (name,)) for name in slopes]
        if self.action in self.moderators:
            terms += [Term("location", by=tuple(sorted((g, str(self.action))))) for g in groups]
        if len(slopes) * sum(inputs[name].levels - 1 for name in groups) <= 12:
            terms += [Term("location", "linear", (x,), (g,)) for x in slopes for g in groups]
        if len(self.regression.family.cuts) != 1:
            terms.append(Term("scale", prior_scale=_LEVEL))
        return terms

    def additions(self, present: tuple[Term, ...], noisy: bool) -> list[Term]:
        regression, regressors = self.regression, self.regressors
        curved = [name for name in regressors if regression.inputs[name].knots]
        terms = [Term("location", "linear", (name,)) for name in regressors]
        terms += [Term("location", "smooth", (name,)) for name in curved]
        terms += [Term("location", "product", pair) for pair in combinations(regressors, 2)]
        terms += [Term("location", "neural", tuple(regression.inputs))] * bool(regression.layers)
        terms += [
            replace(term, basis="smooth")
            for term in present
            if term.part == "location"
            and term.basis in ("linear", "curve")
            and term.of[0] in curved
        ]
        shaping = noisy and not self.additive and Term("scale") in present
        if shaping:
            terms += [Term("scale", "bounded", (name,)) for name in regressors]
            terms += [Term("scale", "smooth", (name,)) for name in curved]
            terms += [Term("skew"), Term("tail")] * (not regression.family.values)
            terms += [Term("warp")] * (len(regression.knots) > 2)
        for term in present:
            # A spread takes far more data to learn than a mean, so it gets fewer interactions.
            most = 3 if term.part == "location" else 2 - len(term.of) - (term.basis == "smooth")
            if len(term.by) < most and (term.part == "location" or shaping) and term.part != "warp":
                others = [m for m in self.moderators if m not in term.by]
                terms += [replace(term, by=tuple(sorted((*term.by, m)))) for m in others]
        return [term for term in dict.fromkeys(terms) if term not in present]

    def threshold(self, term: Term) -> float:
        """The log Bayes factor that a term must reach: more, the more like it there are."""
        rivals = math.log(max(len(self.regressors), 1)) * len(term.of) / 2
        plain = (
            term.part == "location" and term.basis in ("constant", "linear") and len(term.by) < 2
        )
        return rivals + (0.5 if plain and term.of != (TIME,) else 2.0)


def _noisy(weights: Weights) -> bool:
    return bool(weights.get(Term("scale"), [0.0])[0] > math.log(_NOISE_FREE))


def _typical(term: Term) -> float:
    """The size that one weight of such a term is expected to have."""
    if term.part == "warp" or term.basis in ("smooth", "neural"):
        return 0.1
    return 0.3 if term.part in ("skew", "tail") or len(term.of) + len(term.by) == 1 else 0.15


def _rescaled(options: Candidates, term: Term, evidence: Mapping[Term, Evidence]) -> Term:
    """The term with its scales set by the evidence.

    A policy does best with an estimate that allows, at odds of one in three, that an attribute
    hardly matters to the node; all of the attribute's terms tell whether it does. An audit must
    not lean that way, since a small shift at every step adds up to a large gap. So the posterior
    keeps a wide prior on each attribute's main effect.
    """
    if term not in evidence:
        return term
    groups, scale = set(term.by) - {options.action}, evidence[term].scale()
    if not groups:
        return replace(term, prior_scale=scale)
    kin = [x for t, x in evidence.items() if t != term and set(t.by) - {options.action} == groups]
    frozen = evidence[term].scale(math.log(1 / 2) + sum(x.slightness for x in kin))
    if term.part == "location" and not term.of and len(term.by) == 1:
        scale = max(scale, _typical(term))
    return replace(term, prior_scale=scale, shrinkage=max(frozen**-2 - scale**-2, 0.0))


def _prune(
    options: Candidates,
    terms: tuple[Term, ...],
    weights: Weights,
    quadratic: tuple[np.ndarray, ...],
) -> tuple[tuple[Term, ...], Weights]:
    """Set each prior scale given the others, and drop the weakest term until all are kept."""
    information, gradient = quadratic
    pull = gradient + information @ np.concatenate([weights[term] for term in terms])
    required, settled = set(options.required()), 0
    while settled < 3:
        where, precision = blocks(terms, weights), prior_precision(terms, weights)
        covariance = np.linalg.inv(information + np.diag(precision))
        mean, evidence = covariance @ pull, {}
        for term, block in where.items():
            if term.of or term.by or term.part not in ("location", "scale"):
                marginal = np.linalg.inv(covariance[block, block])
                alone = marginal - np.diag(precision[block])
                evidence[term] = Evidence(alone, marginal @ mean[block], _typical(term))
        surplus = {
            t: x.factor - options.threshold(t) for t, x in evidence.items() if t not in required
        }
        terms, settled = tuple(_rescaled(options, term, evidence) for term in terms), settled + 1
        if surplus and min(surplus.values()) < 0:
            weakest = min(surplus, key=surplus.__getitem__)
            kept = np.delete(np.arange(len(pull)), where[weakest])
            information, pull = information[np.ix_(kept, kept)], pull[kept]
            terms, settled = tuple(term for term in terms if term != weakest), 1
    return terms, {term: mean[block] for term, block in blocks(terms, weights).items()}


def _screen(
    options: Candidates,
    rows: Rows,
    regression: Regression,
    weights: Weights,
    information: np.ndarray,
    barred: set[Term],
) -> dict[Term, np.ndarray]:
    """The absent terms that would each reach their threshold, at zero."""
    candidates = [
        t for t in options.additions(regression.terms, _noisy(weights)) if t not in barred
    ]
    covariance = np.linalg.inv(information + np.diag(prior_precision(regression.terms, weights)))
    gains, sizes = {}, {}
    for term, (own, shared, pull) in rows.additions(regression, weights, candidates).items():
        evidence = Evidence(own - shared @ covariance @ shared.T, pull, _typical(term))
        if (gain := evidence.factor - options.threshold(term)) > 0:
            gains[replace(term, prior_scale=evidence.scale())], sizes[term] = gain, len(pull)
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    # Scale, shape and warp can each mimic the others, and a missing slope: admit one at a time.
    shaping = next((t for t in ranked if t.part != "location"), None)
    parts = {"location"}
    if shaping is not None and gains[shaping] > gains[ranked[0]] / 3:
        parts.add(shaping.part)
    added, room = {}, _MOST_WEIGHTS - len(information)
    for term in ranked:
        if term.part in parts and sizes[term] <= room and gains[term] > gains[ranked[0]] / 50:
            added[term], room = np.zeros(sizes[term]), room - sizes[term]
    return added


def _search(
    options: Candidates, rows: Rows, regression: Regression, weights: Weights, rounds: int
) -> tuple[Regression, Weights]:
    tries: Counter[Term] = Counter()
    for remaining in reversed(range(rounds + 1)):
        weights, *quadratic = climb(rows, regression, weights)
        terms, shrunk = _prune(options, regression.terms, weights, tuple(quadratic))
        regression = replace(regression, terms=terms)
        starts = shrunk, {term: weights[term] for term in terms}
        start = max(
            starts, key=lambda w: np.nan_to_num(rows.log_posterior(regression, w), nan=-np.inf)
        )
        weights, information, _ = climb(rows, regression, start)
        barred = {term for term, count in tries.items() if count > 1}
        added = (
            _screen(options, rows, regression, weights, information, barred) if remaining else {}
        )
        if not added:
            break
        tries.update(list(added))
        regression, weights = replace(regression, terms=(*terms, *added)), {**weights, **added}
    return regression, weights


def _share_curves(
    rows: Rows, regression: Regression, weights: Weights
) -> tuple[Regression, Weights]:
    """Where groups or actions bend a parent's effect, try one shape at different strengths.

    That takes a weight for each, not a whole curve. The shape is the first principal component of
    their curves. If it does not suit them all, the search brings their own curves back.
    """
    features, inputs = regression.features(rows.parents), dict(regression.inputs)
    located = [term for term in regression.terms if term.part == "location"]
    terms, weights = list(regression.terms), dict(weights)
    for of in dict.fromkeys(term.of for term in located if term.basis == "smooth" and term.by):
        basis = np.hstack([features.basis(kind, of) for kind in ("bounded", "smooth")])
        own = [term for term in located if term.of == of and term.basis in ("linear", "smooth")]
        parts, curves = {}, np.zeros(basis.shape)
        for term in own:
            coding = features.columns(Term("location", by=term.by), len(rows)).numpy()
            block = weights[term].reshape(coding.shape[1], -1)
            parts[term] = np.pad(block, [(0, 0), (int(term.basis == "smooth"), 0)])
            parts[term] = np.pad(parts[term], [(0, 0), (0, basis.shape[1] - parts[term].shape[1])])
            curves += coding @ parts[term]
        covariance = np.cov(basis.T)
        strengths, shapes = np.linalg.eig(curves.T @ curves @ covariance)
        shape = shapes[:, strengths.real.argmax()].real
        shape /= np.sqrt(shape @ covariance @ shape) * np.sign(shape.sum() or 1)
        inputs[of[0]] = replace(inputs[of[0]], curve=shape.tolist())
        for by in dict.fromkeys(term.by for term in own if term.by):
            merged = [term for term in own if term.by == by]
            shared = Term("location", "curve", of, by, prior_scale=0.3)
            weights[shared] = sum(parts[term] for term in merged) @ covariance @ shape
            weights |= {term: 0 * weights[term] for term in merged}
            terms = [t for t in terms if t not in merged or t.basis == "linear"] + [shared]
    return replace(regression, inputs=inputs, terms=tuple(terms)), weights


def start(options: Candidates, rows: Rows) -> tuple[Regression, Weights]:
    """The mode of the regression with the required terms alone."""
    regression = replace(options.regression, terms=tuple(options.required()))
    features = regression.features(rows.take(slice(1)).parents)
    zeros = {term: np.zeros(features.columns(term, 1).shape[1]) for term in regression.terms}
    return regression, climb(rows, regression, zeros)[0]


def first_rows(rows: Rows) -> Rows:
    """Evenly spread rows, enough to find most of the structure."""
    if len(rows) <= _FIRST_ROWS:
        return rows
    return rows.take(
        torch.from_numpy(np.random.default_rng(0).choice(len(rows), _FIRST_ROWS, False))
    )


def select(options: Candidates, rows: Rows) -> tuple[Regression, Weights]:
    """The terms that the data support, and their weights at the mode."""
    few = first_rows(rows)
    regression, weights = _search(options, few, *start(options, few), _ROUNDS)
    if few is not rows:
        regression, weights = _search(options, rows, regression, weights, 3)
    shared, start_at = _share_curves(few, regression, weights)
    if shared.terms == regression.terms or not _noisy(weights):
        return regression, weights
    return _search(options, rows, shared, start_at, 3)
