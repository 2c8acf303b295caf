"""Finding a regression's posterior mode."""

from __future__ import annotations

import numpy as np

from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.gauss_newton import Rows, Weights, blocks, prior_precision

_PLAIN_STEPS, _MOST_STEPS = 8, 40


def climb(
    rows: Rows, regression: Regression, weights: Weights
) -> tuple[Weights, np.ndarray, np.ndarray]:
    """The posterior mode, with the likelihood's information and gradient there.

    A few Gauss-Newton steps usually reach it. Where they creep, as along a ridge between a shape
    and a warp, the curvature is instead corrected by each step's change of slope (BFGS).
    """
    terms, best = regression.terms, rows.log_posterior(regression, weights)
    where, precision = blocks(terms, weights), prior_precision(terms, weights)
    step = slope = np.zeros(0)
    for turn in range(_MOST_STEPS):
        flat, before = np.concatenate([weights[term] for term in terms]), slope
        if measured := turn < _PLAIN_STEPS or not turn % _PLAIN_STEPS:
            information, gradient = rows.quadratic(regression, weights)
            covariance = np.linalg.inv(information + np.diag(precision))
        else:
            gradient = rows.gradient(regression, weights)
        slope = gradient - precision * flat
        if turn >= _PLAIN_STEPS:
            covariance = _corrected(covariance, step, before - slope)
        step = covariance @ slope
        if slope @ step < 0.1 or turn == _MOST_STEPS - 1:
            break
        step /= max(1.0, np.abs(step).max() / 2)
        for _ in range(12):
            moved = flat + step
            trial = {term: moved[where[term]] for term in terms}
            if (reached := rows.log_posterior(regression, trial)) > best:
                weights, best = trial, reached
                break
            step /= 2
        else:
            break
    return weights, information if measured else rows.quadratic(regression, weights)[0], gradient


def _corrected(covariance: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """The nearest inverse curvature under which this step makes the slope fall so much."""
    if not (along := step @ fall) > 0:
        return covariance
    implied = covariance @ fall
    change = np.outer(step * (1 + fall @ implied / along) / 2 - implied, step) / along
    return covariance + change + change.T
