"""One curve at different strengths, where groups or actions bend a parent's effect alike.

That takes a weight for each of them, and not a whole curve. The curves' weights then form a matrix
of rank one, strengths ⊗ shape, which is fitted by alternating least squares on the likelihood's
quadratic. The shape's bends have Student's t prior, by reweighting (Tipping 2001), so that it may
turn sharply in one place and stay smooth in the rest.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.constants.priors import TYPICAL_MAIN_WEIGHT
from causalrl.constants.work import SHARED_CURVE_ROUNDS
from causalrl.mechanisms.regression.gauss_newton import Fit
from causalrl.mechanisms.regression.terms import Names, Term


def _rank_one(
    information: np.ndarray, score: np.ndarray, curves: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Strengths and a shape near these `curves`, each a row that begins with its slope."""
    count, size = curves.shape
    direction = np.linalg.svd(curves.cumsum(1))[0][:, 0]
    variances = np.r_[9.0, np.full(size - 1, 0.01)]
    for _ in range(SHARED_CURVE_ROUNDS):
        along = np.kron(direction[:, None], np.eye(size))
        covariance = np.linalg.inv(along.T @ information @ along + np.diag(1 / variances))
        shape = covariance @ along.T @ score
        squares = (shape**2 + np.diag(covariance))[1:]
        variances[1:] = (squares + np.exp(np.log(squares).mean())) / 2
        across = np.kron(np.eye(count), shape[:, None])
        precision = across.T @ information @ across + np.eye(count)
        strengths = np.linalg.solve(precision, across.T @ score)
        direction = strengths / (np.linalg.norm(strengths) or 1)
    return strengths, shape


def _share(fit: Fit, of: Names) -> Fit:
    """The fit with one curve in place of the location's smooths in a parent."""
    inputs = fit.regression.inputs
    replaced = [t for t in fit.terms if t.part == "location" and t.of == of and t.basis != "past"]
    rest = [term for term in fit.terms if term not in replaced]
    moderators = dict.fromkeys([(), *(term.by for term in replaced)])
    splines = [Term("location", kind, of, by) for by in moderators for kind in ("linear", "smooth")]
    full = fit.with_terms(rest + splines)
    information, gradient = full.quadratic()
    score = gradient + information @ full.weights

    # Where each curve's weights are: a row for each contrast, with its slope and then its bends.
    blocks = [np.r_[full.regression.blocks[term]] for term in splines]
    slopes = blocks[::2]
    curves = np.hstack(slopes)
    curves = np.c_[curves, np.hstack(blocks[1::2]).reshape(len(curves), -1)]
    places = curves.ravel()
    others = np.delete(np.arange(len(score)), places)
    inner = (information + np.diag(full.regression.prior_precision))[others][:, others]
    cross = information[places][:, others]
    explained = np.linalg.solve(inner, cross.T).T  # The other terms are integrated out.
    strengths, shape = _rank_one(
        information[places][:, places] - explained @ cross.T,
        score[places] - explained @ score[others],
        full.weights[curves],
    )

    values = shape @ fit.rows.design(fit.regression).spline(of)
    unit = (values.std() or 1) * np.sign(shape.sum() or 1)
    lines = [term for term in replaced if term.basis == "linear"]
    shared = [Term("location", "curve", of, by, TYPICAL_MAIN_WEIGHT) for by in moderators]
    weights = np.split(strengths * unit, np.cumsum(list(map(len, slopes))))
    return fit.with_terms(
        rest + lines + shared,
        dict.fromkeys(lines, 0) | dict(zip(shared, weights, strict=False)),
        inputs={**inputs, of[0]: replace(inputs[of[0]], curve=(shape / unit).tolist())},
    )


def share_curves(fit: Fit) -> Fit:
    """Share the curve of each parent that has a smooth by some moderators.

    If the shape does not suit them all, the search for terms brings their own curves back.
    """
    bent = [t.of for t in fit.terms if t.part == "location" and t.basis == "smooth" and t.by]
    # A moderator's own slope is a term by it, which a shared curve cannot take in.
    for of in (x for x in dict.fromkeys(bent) if not fit.regression.inputs[x[0]].moderates):
        fit = _share(fit, of)
    return fit
