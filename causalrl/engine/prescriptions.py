"""Prescriptions: what a policy answers where the action is a dose.

A prescription is a distribution on a few doses, which may be other ones in each row. It lies on an
array's last axis as (dose, probability, dose, probability, ...), in order of dose, and may end in
zeros. A rule's has one dose, a learnt policy's has some candidates, and the behaviour policy's has
quantiles of its density.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def prescribed(doses: np.ndarray) -> np.ndarray:
    """The prescriptions that give each of these doses, (..., dose), equally often."""
    prescriptions = np.full((*doses.shape[:-1], 2 * doses.shape[-1]), 1 / doses.shape[-1])
    prescriptions[..., ::2] = np.sort(doses)
    return prescriptions


def from_table(probabilities: np.ndarray, doses: np.ndarray) -> np.ndarray:
    """The prescriptions with these probabilities, (row, dose), of some doses that are in order."""
    row, column = np.nonzero(probabilities)
    counts = np.bincount(row, minlength=len(probabilities))
    place = np.arange(len(row)) - (counts.cumsum() - counts)[row]
    prescriptions = np.zeros((len(probabilities), counts.max(initial=1), 2))
    prescriptions[row, place, 0] = doses[column]
    prescriptions[row, place, 1] = probabilities[row, column]
    return prescriptions.reshape(len(probabilities), -1)


def padded(answers: np.ndarray, width: int) -> np.ndarray:
    """The same prescriptions, on a last axis that is at least so long."""
    lacking = width - answers.shape[-1]
    return (
        np.pad(answers, [(0, 0)] * (answers.ndim - 1) + [(0, lacking)]) if lacking > 0 else answers
    )


def expectation(
    prescriptions: np.ndarray, function: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The mean of a function of the dose, which adds a last axis, as `Column.near` does."""
    doses, probabilities = (np.moveaxis(prescriptions[..., k::2], -1, 0) for k in (0, 1))
    terms = (function(x) * p[..., None] for x, p in zip(doses, probabilities, strict=True))
    return sum(terms, np.zeros(()))


def to_table(prescriptions: np.ndarray, doses: np.ndarray) -> np.ndarray:
    """The probabilities of some doses that are in order: (..., dose). One that lies between two of
    them is shared so that its mean is kept, as in `Column.spread`."""
    rows = np.nan_to_num(prescriptions.reshape(-1, prescriptions.shape[-1]))
    place = np.interp(rows[:, ::2], doses, np.arange(len(doses)))
    probabilities = rows[:, 1::2]
    below = place.astype(int)
    upper = probabilities * (place - below)
    cells = (below + len(doses) * np.arange(len(rows))[:, None]).ravel()
    size = len(rows) * len(doses)
    table = np.bincount(cells, (probabilities - upper).ravel(), size)
    table[1:] += np.bincount(cells, upper.ravel(), size)[:-1]
    table = table.reshape(*prescriptions.shape[:-1], len(doses))
    table[np.isnan(prescriptions[..., :2]).any(-1)] = np.nan  # There is no decision.
    return table


def mean_dose(prescriptions: np.ndarray) -> np.ndarray:
    """The mean of each prescription."""
    return (prescriptions[..., ::2] * prescriptions[..., 1::2]).sum(-1)


def quantile(prescriptions: np.ndarray, level: np.ndarray | float) -> np.ndarray:
    """The doses at levels below 1, which broadcast with the prescriptions' leading axes."""
    reached = np.zeros(prescriptions.shape[:-1])
    doses = reached * level  # Zeros, in the shape of both.
    for k in range(0, prescriptions.shape[-1], 2):
        probability = prescriptions[..., k + 1]
        doses = np.where((level >= reached) & (probability > 0), prescriptions[..., k], doses)
        reached += probability
    return doses
