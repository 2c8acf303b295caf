"""Choosing the terms of a default regression, and their prior scales, by marginal likelihood.

Terms are added in rounds, each only after the simpler ones that it builds on, and removed when
the others explain them away. Both use the Gauss-Newton quadratic at the current mode.

With information H and gradient g at the mode, and prior precision P, the present weights have the
covariance C = (H + P)⁻¹. An absent term with information A, cross information B and gradient b is
judged by the `Evidence` of (A - B C B', b): a Bayesian form of Rao's (1948) score test, which must
reach the term's `threshold`. An attribute's terms are not settled here: see `_with_doubts`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data.schema import STAGE
from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.gauss_newton import Rows, Weights, blocks, prior_precision
from causalrl.mechanisms.regression.mode import climb
from causalrl.mechanisms.regression.terms import Term
from causalrl.mechanisms.selection.candidates import Candidates
from causalrl.mechanisms.selection.curves import share_curves
from causalrl.mechanisms.selection.evidence import Evidence
from causalrl.mechanisms.selection.screening import hints

_ROUNDS, _LAST_ROUNDS, _FIRST_ROWS, _MOST_WEIGHTS = 10, 3, 20_000, 400
_NOISE_FREE = 0.05  # Below this many SDs, a residual is the basis's error rather than noise.
_WINDOW = 2.5  # How far short of its threshold an attribute's term may fall, and be averaged over.
_UNSHRUNK = 1.0  # The prior scale of a gap between groups, in SDs of the node.
_NOT_FROZEN = 1e8  # The shrinkage of an attribute's terms, until the records bear them out.


def _noisy(weights: Weights) -> bool:
    return bool(weights.get(Term("scale"), [0.0])[0] > math.log(_NOISE_FREE))


def _rescaled(options: Candidates, term: Term, evidence: Mapping[Term, Evidence]) -> Term:
    """The term with its prior's scale set by the evidence."""
    if term not in evidence:
        return term
    # A slope for each action is there unasked, so at even odds it hardly differs by action.
    by_action = term.by and not options.groups(term)
    unasked = by_action and term.of and term.of != (options.site,) and term in options.required
    return replace(term, prior_scale=evidence[term].scale(0.0 if unasked else -np.inf))


def _prune(
    options: Candidates,
    terms: tuple[Term, ...],
    weights: Weights,
    quadratic: tuple[np.ndarray, ...],
) -> tuple[tuple[Term, ...], Weights]:
    """Set each prior scale given the others, and drop the weakest term until all are kept."""
    information, gradient = quadratic
    pull = gradient + information @ np.concatenate([weights[term] for term in terms])
    required, settled = options.required, 0
    while settled < 3:
        where, precision = blocks(terms, weights), prior_precision(terms, weights)
        covariance = np.linalg.inv(information + np.diag(precision))
        mean = covariance @ pull
        fixed = {Term("location"), Term("scale"), *options.companions(terms)}
        judged = {}
        for term, block in ((term, block) for term, block in where.items() if term not in fixed):
            own = covariance[block, block]
            marginal = 1 / own if len(own) == 1 else np.linalg.inv(own)
            judged[term] = (
                marginal - np.diag(precision[block]),
                marginal @ mean[block],
                term.typical,
            )
        evidence = dict(zip(judged, Evidence.of(list(judged.values())), strict=True))
        surplus = {
            t: x.factor - options.threshold(t, terms)
            for t, x in evidence.items()
            if t not in required
        }
        for by in {term.by for term in options.implied(terms)}:  # One of them carries the rest.
            kin = [term for term in options.implied(terms) if term.by == by and term in surplus]
            if any(surplus[term] > 0 for term in kin):
                surplus |= dict.fromkeys(kin, 0.0)
        terms, settled = tuple(_rescaled(options, term, evidence) for term in terms), settled + 1
        if surplus and min(surplus.values()) < 0:
            weakest = min(surplus, key=surplus.__getitem__)
            kept = np.delete(np.arange(len(pull)), where[weakest])
            information, pull = information[np.ix_(kept, kept)], pull[kept]
            terms, settled = tuple(term for term in terms if term != weakest), 1
    return terms, {term: mean[block] for term, block in blocks(terms, weights).items()}


def _absent(
    options: Candidates,
    rows: Rows,
    regression: Regression,
    weights: Weights,
    information: np.ndarray,
) -> dict[Term, Evidence]:
    """The evidence for each term that may be added, were it added alone."""
    terms = options.additions(
        regression.terms, _noisy(weights), hints(options, rows, regression, weights)
    )
    covariance = np.linalg.inv(information + np.diag(prior_precision(regression.terms, weights)))
    found = rows.additions(regression, weights, terms)
    judged = [(own - x @ covariance @ x.T, pull, t.typical) for t, (own, x, pull) in found.items()]
    return dict(zip(found, Evidence.of(judged), strict=True))


def _screen(
    options: Candidates, regression: Regression, absent: Mapping[Term, Evidence], barred: set[Term]
) -> dict[Term, np.ndarray]:
    """The absent terms that would each reach their threshold, at zero."""
    present, gains = regression.terms, {}
    for term, evidence in absent.items():
        if term not in barred and (gain := evidence.factor - options.threshold(term, present)) > 0:
            gains[replace(term, prior_scale=evidence.scale())] = gain
    sizes = {term: regression.width(term) for term in (*present, *gains)}
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    # Scale, shape and warp can each mimic the others, and a missing slope: admit one at a time.
    shaping = next((t for t in ranked if t.part != "location"), None)
    parts = {"location"}
    if shaping is not None and gains[shaping] > gains[ranked[0]] / 3:
        parts.add(shaping.part)
    added = {}
    room = allowance(_MOST_WEIGHTS) + options.site_weights - sum(map(sizes.__getitem__, present))
    for term in (t for t in ranked if t.part in parts and gains[t] > gains[ranked[0]] / 50):
        if sizes[term] <= room:
            added[term], room = np.zeros(sizes[term]), room - sizes[term]
        else:
            shortcut(f"The mechanism of {options.node!r} had no room for all the terms it needs.")
    joined = *present, *added
    companions = options.companions(joined)
    for term in (t for t in (*companions, *options.implied(joined)) if t not in present):
        if term in companions:  # It keeps the scale that it is given there.
            added.pop(term, None)
        added.setdefault(term, np.zeros(regression.width(term)))
    return added


def _search(
    options: Candidates, rows: Rows, regression: Regression, weights: Weights, rounds: int
) -> tuple[Regression, Weights, dict[Term, Evidence]]:
    """The regression, its mode, and the evidence there for the terms that it lacks."""
    tries: Counter[Term] = Counter()
    for remaining in reversed(range(rounds + 1)):
        weights, *quadratic = climb(rows, regression, weights)
        terms, shrunk = _prune(options, regression.terms, weights, tuple(quadratic))
        regression = replace(regression, terms=terms)
        # Where some values never occur, dropping a term can land on a cliff. Zero never does.
        starts = shrunk, *({term: x * weights[term] for term in terms} for x in (1, 0))
        start = max(
            starts, key=lambda w: np.nan_to_num(rows.log_posterior(regression, w), nan=-np.inf)
        )
        weights, information, _ = climb(rows, regression, start)
        barred = {term for term, count in tries.items() if count > 1}
        absent = _absent(options, rows, regression, weights, information) if rounds else {}
        added = _screen(options, regression, absent, barred) if rounds else {}
        if added and not remaining:
            shortcut(
                f"The search for the terms of {options.node!r} was stopped while it still grew."
            )
        if not (added and remaining):
            break
        tries.update(list(added))
        regression, weights = replace(regression, terms=(*terms, *added)), {**weights, **added}
    return regression, weights, absent


def start(options: Candidates, rows: Rows) -> tuple[Regression, Weights]:
    """The mode of the regression with the required terms alone."""
    regression = replace(options.regression, terms=tuple(options.required))
    zeros = {term: np.zeros(regression.width(term)) for term in regression.terms}
    return regression, climb(rows, regression, zeros)[0]


def first_rows(rows: Rows) -> Rows:
    """Evenly spread rows, enough to find most of the structure."""
    if len(rows) <= (most := allowance(_FIRST_ROWS)):
        return rows
    shortcut(f"The search for terms began on {most:,} rows, and only its last rounds read all.")
    return rows.sample(most)


def _with_doubts(
    options: Candidates,
    rows: Rows,
    regression: Regression,
    weights: Weights,
    absent: Mapping[Term, Evidence],
) -> tuple[Regression, Weights]:
    """Add each term of an attribute that the data do not rule out, and widen all such priors.

    The fit averages over them. One that would get little weight is left out, as in Occam's window
    (Madigan and Raftery 1994), and the window narrows as there are more terms like it.
    """
    terms, weights = list(regression.terms), dict(weights)
    room = allowance(_MOST_WEIGHTS)
    for term in sorted(filter(options.groups, absent), key=lambda term: -absent[term].factor):
        evidence, size = absent[term], regression.width(term)
        if evidence.factor <= options.threshold(term, terms) - _WINDOW:
            continue
        if size > room:
            shortcut(f"Some forms of a group's effect on {options.node!r} were not averaged over.")
        else:
            terms.append(replace(term, prior_scale=evidence.scale()))
            weights[term], room = np.zeros(size), room - size
    for k, term in enumerate(terms):
        groups = options.doubted(term)
        # The records set an anchor, and they may show a gap in the means that this search missed.
        if groups or (options.reward and term.anchored):
            wide = max(term.prior_scale, _UNSHRUNK if term.anchored else term.typical)
            shrinkage = (term.prior_scale**-2 - wide**-2) * bool(groups)
            shrinkage = _NOT_FROZEN if options.groups(term) else shrinkage
            terms[k] = replace(term, prior_scale=wide, shrinkage=shrinkage, attributes=groups)
    regression = replace(regression, terms=tuple(terms))
    return _trimmed(options, regression), climb(rows, regression, weights)[0]


def _trimmed(options: Candidates, regression: Regression) -> Regression:
    """Without the inputs that were offered beyond the graph's, and that no term uses."""
    used = {name for term in regression.terms for name in (*term.of, *term.by)}
    idle = {*options.history, STAGE} - used
    inputs = {name: spec for name, spec in regression.inputs.items() if name not in idle}
    return replace(regression, inputs=inputs)


def plain(options: Candidates, rows: Rows) -> tuple[Regression, Weights]:
    """The required terms alone, with their prior scales set."""
    regression, weights, _ = _search(options, rows, *start(options, rows), 0)
    return _trimmed(options, regression), weights


def select(options: Candidates, rows: Rows) -> tuple[Regression, Weights]:
    """The terms that the data support or leave in doubt, and their weights at the mode."""
    few = first_rows(rows)
    found = _search(options, few, *start(options, few), allowance(_ROUNDS))
    if few is not rows:
        found = _search(options, rows, *found[:2], allowance(_LAST_ROUNDS))
    shared, start_at = share_curves(few, *found[:2])
    if shared.terms != found[0].terms and _noisy(found[1]):
        found = _search(options, rows, shared, start_at, allowance(_LAST_ROUNDS))
    return _with_doubts(options, rows, *found)
