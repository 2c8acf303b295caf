"""Choosing the terms of a default regression, and their prior scales, by marginal likelihood.

Terms are added in rounds, each only after the simpler ones that it builds on, and removed when
the others explain them away. Both use the Gauss-Newton quadratic at the current mode.

With information H and gradient g at the mode, and prior precision P, the present weights have the
covariance C = (H + P)⁻¹. An absent term with information A, cross information B and gradient b is
judged by the `Evidence` of (A - B C B', b): a Bayesian form of Rao's (1948) score test, which must
reach the term's `threshold`. An attribute's terms are not settled here: see `_with_slabs`.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import NOISE_FREE_SCALE
from causalrl.constants.priors import ANCHOR_PRIOR_SCALE, OCCAM_WINDOW
from causalrl.constants.work import (
    MAX_REGRESSION_WEIGHTS,
    TERM_SEARCH_LAST_ROUNDS,
    TERM_SEARCH_ROUNDS,
)
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.gauss_newton import Fit, optimise
from causalrl.mechanisms.regression.terms import INTERCEPT, NOISE_SCALE, Term
from causalrl.mechanisms.selection.candidates import Candidates
from causalrl.mechanisms.selection.curves import share_curves
from causalrl.mechanisms.selection.evidence import Evidence
from causalrl.mechanisms.selection.screening import screen

_NOT_FROZEN = 1e8
"""The shrinkage of an attribute's terms, until the records bear them out."""

Absent = dict[Term, Evidence]
"""The evidence for each term that may be added, were it added alone."""


def _noisy(fit: Fit) -> bool:
    return fit.by_term().get(NOISE_SCALE, [0.0])[0] > math.log(NOISE_FREE_SCALE)


def _rescaled(options: Candidates, term: Term, evidence: Evidence | None) -> Term:
    """The term with its prior's scale set by the evidence, if there is any."""
    if evidence is None:
        return term
    # A slope for each action is there unasked, so at even odds it hardly differs by action.
    by_action = term.by and not options.groups(term)
    unasked = by_action and {*term.of} - {*options.sites} and term in options.required
    return replace(term, prior_scale=evidence.scale(0.0 if unasked else -np.inf))


def _prune(options: Candidates, fit: Fit) -> Fit:
    """Set each prior scale given the others, and drop the weakest term until all are kept."""
    fit, information, gradient = optimise(fit)
    regression = fit.regression
    score = gradient + information @ fit.weights  # The quadratic's slope at zero.
    passes = 0
    while passes < 3:
        terms = regression.terms
        precision = regression.prior_precision
        covariance = regression.covariance(information)
        mean = covariance @ score
        fixed = {INTERCEPT, NOISE_SCALE, *options.companions(terms)}
        judged = {}
        for term, block in regression.blocks.items():
            if term not in fixed:
                variance = covariance[block, block]
                marginal = 1 / variance if len(variance) == 1 else np.linalg.inv(variance)
                judged[term] = marginal - np.diag(precision[block]), marginal @ mean[block]
        evidence = Evidence.for_terms(judged)
        surplus = {
            term: x.factor - options.threshold(term, terms)
            for term, x in evidence.items()
            if term not in options.required
        }
        implied = [term for term in options.implied(terms) if term in surplus]
        carried = {term.by for term in implied if surplus[term] > 0}  # One carries the rest.
        surplus |= {term: 0.0 for term in implied if term.by in carried}
        weakest = min(surplus, key=surplus.__getitem__, default=None)
        passes += 1
        if weakest and surplus[weakest] < 0:
            kept = np.delete(np.arange(len(score)), regression.blocks[weakest])
            information = information[np.ix_(kept, kept)]
            score = score[kept]
            terms = tuple(term for term in terms if term != weakest)
            passes = 1
        terms = tuple(_rescaled(options, term, evidence.get(term)) for term in terms)
        regression = replace(regression, terms=terms)
    # Where some values never occur, dropping a term can land on a cliff. Zero never does.
    starts = mean, fit.with_terms(terms).weights, np.zeros(len(mean))
    return max((Fit(regression, fit.rows, weights) for weights in starts), key=Fit.log_posterior)


def _absent(options: Candidates, fit: Fit, information: np.ndarray) -> Absent:
    terms = options.additions(fit.terms, _noisy(fit), screen(options, fit))
    covariance = fit.regression.covariance(information)
    judged = {
        term: (alone - shared @ covariance @ shared.T, score)
        for term, (alone, shared, score) in fit.additions(terms).items()
    }
    return Evidence.for_terms(judged)


def _admitted(options: Candidates, fit: Fit, absent: Absent, tries: Counter[Term]) -> list[Term]:
    """The absent terms that would each reach their threshold, and those that come with them.

    One that has been dropped twice is not tried again.
    """
    gains = {}
    for term, evidence in absent.items():
        gain = evidence.factor - options.threshold(term, fit.terms)
        if gain > 0 and tries[term] < 2:
            gains[replace(term, prior_scale=evidence.scale())] = gain
    best = max(gains.values(), default=0)
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    # Scale, shape and warp can each mimic the others, and a missing slope: admit one at a time.
    shaping = [term.part for term in ranked if term.part != "location" and gains[term] > best / 3]
    room = allowance(MAX_REGRESSION_WEIGHTS) - len(fit.weights)
    room += sum(4 * fit.regression.inputs[site].levels for site in options.sites)
    added = []
    for term in ranked:
        if term.part in ("location", *shaping[:1]) and gains[term] > best / 50:
            size = fit.regression.width(term)
            if size <= room:
                added.append(term)
                room -= size
            else:
                shortcut(
                    f"The mechanism of {options.node!r} had no room for all the terms it needs."
                )
    joined = *fit.terms, *added
    companions = options.companions(joined)  # They keep the scales that they are given there.
    added = [term for term in added if term not in companions] + companions
    return [x for x in dict.fromkeys(added + options.implied(joined)) if x not in fit.terms]


def _search(options: Candidates, fit: Fit, rounds: int) -> tuple[Fit, Absent]:
    """Prune and add terms in turn. Gives the mode, and the evidence there for what it lacks."""
    tries: Counter[Term] = Counter()
    for remaining in reversed(range(allowance(rounds) + 1)):
        fit, information, _ = optimise(_prune(options, fit))
        absent = _absent(options, fit, information)
        added = _admitted(options, fit, absent, tries)
        if not added:
            break
        if remaining:
            tries.update(added)
            fit = fit.with_terms([*fit.terms, *added])
        else:
            shortcut(
                f"The search for the terms of {options.node!r} was stopped while it still grew."
            )
    return fit, absent


def as_slab(options: Candidates, term: Term) -> Term:
    """The term under a wide prior, if it is to be averaged over or set by the records."""
    attributes = options.attributes(term)
    # The records set an anchor, and they may show a gap in the means that the search missed.
    if not attributes and not (term.anchored and options.node == options.observed.schema.reward):
        return term
    wide = max(term.prior_scale, ANCHOR_PRIOR_SCALE if term.anchored else term.typical)
    shrinkage = term.prior_scale**-2 - wide**-2 if attributes else 0.0
    shrinkage = _NOT_FROZEN if options.groups(term) else shrinkage
    return replace(term, prior_scale=wide, shrinkage=shrinkage, attributes=attributes)


def _with_slabs(options: Candidates, fit: Fit, absent: Absent) -> Fit:
    """Add each term of an attribute that the data do not rule out, and widen all such priors.

    The fit averages over them, with a spike-and-slab prior. One that would get little weight is
    left out, as in Occam's window (Madigan and Raftery 1994), and the window narrows as there are
    more terms like it.
    """
    terms = list(fit.terms)
    room = allowance(MAX_REGRESSION_WEIGHTS)
    for term in sorted(filter(options.groups, absent), key=lambda term: -absent[term].factor):
        if absent[term].factor <= options.threshold(term, terms) - OCCAM_WINDOW:
            continue
        size = fit.regression.width(term)
        if size <= room:
            terms.append(replace(term, prior_scale=absent[term].scale()))
            room -= size
        else:
            shortcut(f"Some forms of a group's effect on {options.node!r} were not averaged over.")
    return optimise(fit.with_terms([as_slab(options, term) for term in terms]))[0]


def start(options: Candidates, rows: Rows) -> Fit:
    """The mode of the regression with the required terms alone."""
    regression = replace(options.regression, terms=tuple(options.required))
    return optimise(Fit(regression, rows, np.zeros(len(regression.owners))))[0]


def select(options: Candidates, fit: Fit, rows: Rows) -> Fit:
    """The mode with the terms that the `rows` support or leave in doubt.

    `fit` is the `start`, on some or all of them. A rough mechanism only has its prior scales set.
    """
    if options.observed.rough:
        return optimise(_prune(options, fit))[0]
    few = fit.rows
    fit, absent = _search(options, fit, TERM_SEARCH_ROUNDS)
    if few is not rows:
        fit, absent = _search(options, replace(fit, rows=rows), TERM_SEARCH_LAST_ROUNDS)
    shared = share_curves(replace(fit, rows=few))
    if shared.terms != fit.terms and _noisy(fit):
        fit, absent = _search(options, replace(shared, rows=rows), TERM_SEARCH_LAST_ROUNDS)
    return _with_slabs(options, fit, absent)
