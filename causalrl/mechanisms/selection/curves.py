"""One curve at different strengths, where groups or actions bend a parent's effect alike.

That takes a weight for each of them, and not a whole curve. The curves' weights then form a matrix
of rank one, strengths ⊗ shape, which is fitted by alternating least squares on the likelihood's
quadratic. The shape's bends have Student's t prior, by reweighting (Tipping 2001), so that it may
turn sharply in one place and stay smooth in the rest.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.gauss_newton import Rows, Weights, blocks, prior_precision
from causalrl.mechanisms.regression.terms import Term

_ROUNDS = 25


def _rank_one(
    information: np.ndarray, pull: np.ndarray, curves: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Strengths and a shape near these `curves`, each a row that begins with its slope."""
    count, size = curves.shape
    strengths = np.linalg.svd(curves.cumsum(1))[0][:, 0]
    variances = np.r_[9.0, np.full(size - 1, 0.01)]
    for _ in range(_ROUNDS):
        along = np.kron(strengths[:, None], np.eye(size))
        covariance = np.linalg.inv(along.T @ information @ along + np.diag(1 / variances))
        shape = covariance @ along.T @ pull
        squares = (shape**2 + np.diag(covariance))[1:]
        variances[1:] = (squares + np.exp(np.log(squares).mean())) / 2
        across = np.kron(np.eye(count), shape[:, None])
        found = np.linalg.solve(across.T @ information @ across + np.eye(count), across.T @ pull)
        strengths = found / (np.linalg.norm(found) or 1)
    return found, shape


def _share(
    rows: Rows, regression: Regression, weights: Weights, of: tuple[str, ...]
) -> tuple[Regression, Weights]:
    features, spec = regression.features(rows.parents), regression.inputs[of[0]]
    own = [t for t in regression.terms if t.part == "location" and t.of == of]
    own = [term for term in own if term.basis != "past"]
    rest = [term for term in regression.terms if term not in own]
    moderators = list(dict.fromkeys([(), *(term.by for term in own)]))
    pairs = [[Term("location", kind, of, by) for kind in ("linear", "smooth")] for by in moderators]
    full = replace(regression, terms=(*rest, *(term for pair in pairs for term in pair)))
    known = {t: weights[t] for t in regression.terms}
    start = {t: known.get(t, np.zeros(regression.width(t))) for t in full.terms}
    information, gradient = rows.quadratic(full, start)
    flat, where = np.concatenate(list(start.values())), blocks(full.terms, start)
    everything, pull = np.arange(len(flat)), gradient + information @ flat
    tables = [
        np.c_[everything[where[line]], everything[where[bend]].reshape(-1, len(spec.knots))]
        for line, bend in pairs
    ]
    places, others = np.vstack(tables), everything[: where[pairs[0][0]].start]
    inner = information[np.ix_(others, others)] + np.diag(prior_precision(rest, start))
    cross = information[np.ix_(places.ravel(), others)]
    slopes = np.linalg.solve(inner, cross.T).T  # The other terms are integrated out.
    strengths, shape = _rank_one(
        information[np.ix_(places.ravel(), places.ravel())] - slopes @ cross.T,
        pull[places.ravel()] - slopes @ pull[others],
        flat[places],
    )
    basis = np.hstack([features.basis(kind, of) for kind in ("bounded", "smooth")])
    unit = float(np.std(basis @ shape) or 1) * np.sign(shape.sum() or 1)
    shared = [Term("location", "curve", of, by, prior_scale=0.3) for by in moderators]
    parts = np.split(strengths * unit, np.cumsum([len(table) for table in tables])[:-1])
    lines = [term for term in own if term.basis == "linear"]
    inputs = {**regression.inputs, of[0]: replace(spec, curve=(shape / unit).tolist())}
    return replace(regression, inputs=inputs, terms=(*rest, *lines, *shared)), {
        **weights,
        **{term: 0 * weights[term] for term in lines},
        **dict(zip(shared, parts, strict=True)),
    }


def share_curves(
    rows: Rows, regression: Regression, weights: Weights
) -> tuple[Regression, Weights]:
    """If the shape does not suit them all, the search for terms brings their own curves back."""
    bent = (t.of for t in regression.terms if (t.part, t.basis) == ("location", "smooth") and t.by)
    for of in list(dict.fromkeys(bent)):
        regression, weights = _share(rows, regression, weights, of)
    return regression, weights
