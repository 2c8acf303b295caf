"""Weights that make one group's decisions stand for another's, by inverse odds (DiNardo, Fortin
and Lemieux 1996)."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, SplineTransformer

from causalrl.evaluation.checks.check import Decisions


def _features(values: np.ndarray, labelled: bool) -> sparse.spmatrix:
    """An indicator for each label, or a spline of the ranks. A blank is like a label or a rank of
    its own."""
    if labelled or len(np.unique(values)) <= 5:
        return OneHotEncoder().fit_transform(values[:, None])
    ranks = pd.Series(values).rank(pct=True).fillna(-0.5).to_numpy()
    return SplineTransformer(n_knots=7, sparse_output=True).fit_transform(ranks[:, None])


def additive_design(columns: Iterable[tuple[np.ndarray, bool]]) -> sparse.csr_matrix:
    """The design of an additive regression on these columns, each with whether it has labels."""
    return sparse.hstack([_features(*column) for column in columns], "csr")


def balancing_weights(
    decisions: Decisions, names: Iterable[str], target: np.ndarray, source: np.ndarray
) -> np.ndarray:
    """A factor for each `source` decision, with a mean of 1, under which those are like the
    `target` ones in these columns, the step and the last action. Both are masks of the decisions.

    The odds come from an additive logistic regression. Factors are cut at the root of the number
    of decisions (Ionides 2008), so that a few cannot decide everything.
    """
    data = decisions.data
    schema = data.schema
    columns = [(decisions.step, False)]
    if schema.action:
        columns.append((decisions.previous(data.in_force, -1), not schema.dosed))
    columns += [(decisions.column(name), bool(schema.levels(name))) for name in names]
    rows = target | source
    design = additive_design((values[rows], labelled) for values, labelled in columns)
    regression = LogisticRegression(solver="newton-cholesky")
    regression.fit(design, target[rows], decisions.weights[rows])
    odds = np.exp(regression.decision_function(design[source[rows]]))
    weights = decisions.weights[source]
    odds = odds.clip(max=np.average(odds, weights=weights) * np.sqrt(len(odds)))
    return odds / np.average(odds, weights=weights)
