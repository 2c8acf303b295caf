"""The audit of a score: how far it moves between worlds, and which decisions that changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.shortcuts import ledger
from causalrl.auditing.context import AuditContext
from causalrl.auditing.orders import order_of_states
from causalrl.auditing.result import AuditResult, summarised
from causalrl.evaluation.checks import blind_spots
from causalrl.evaluation.checks.check import Check
from causalrl.evaluation.checks.concentration import concentration
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy, answers
from causalrl.policies.scores import Flag, Score, Scorer
from causalrl.policies.splits import shortest

_SLACK = 0.005  # Rounding may move a decile past this share of the scores.


@dataclass(frozen=True, eq=False, repr=False)
class ScoreResult(AuditResult):
    """One score's audit."""

    shift: Estimate
    """How far the score moves between the worst pair of worlds, on average, in its own units."""
    spread: float
    """The SD of the recorded people's scores, to set the shift against."""
    _asked: Score = field(repr=False)
    _flag: Flag = field(repr=False)
    """The score's decision at the threshold that matters most."""

    @property
    def _decider(self) -> Policy:
        return self._flag

    @property
    def _alike(self) -> bool:
        return not self.spread and not self.shift.mean

    @property
    def by_threshold(self) -> pd.DataFrame:
        """The share of decisions that change between the worst pair of worlds, if a score of this
        or more is flagged. `fewest` and `most` are the shares flagged in the extreme worlds."""
        tallies, index = self._logged.tallies, pd.Index(self._asked.thresholds, name="threshold")
        table, reached = summarised(_changed(tallies), index), tallies["reached"].mean(0)
        return table.assign(fewest=reached.min(1), most=reached.max(1))

    @property
    def by_world(self) -> pd.DataFrame:
        """Who is scored higher: the mean `score` were everyone in one world, and by how much that
        exceeds its mean over all worlds."""
        means = self._logged.actions[..., 0]
        table = summarised(
            means - means.mean(1, keepdims=True), pd.Index(self._worlds, name="world")
        )
        table.insert(0, "score", means.mean(0))
        return table

    @property
    def _idle_cuts(self) -> pd.Index:
        table = self.by_threshold
        return table.index[(table.most < 1e-9) | (table.fewest > 1 - 1e-9)]

    @property
    def verdict(self) -> str | None:
        """'pass', 'fail' or 'inconclusive'; None without a tolerance. A score that moves cannot
        pass on thresholds at which nothing can change."""
        untested = len(self._idle_cuts) == len(self._asked.thresholds) and self.shift.mean > 0
        return "inconclusive" if untested and super().verdict else super().verdict

    @property
    def _idle(self) -> list[str]:
        """Why it may look fair for no good reason."""
        if not self.spread:
            return ["The score is the same for everyone, which is fair but says nothing."]
        return [
            f"The threshold {cut:g} flags everyone or no one in every world, so no decision can "
            "change there. Check that it is on the score's scale."
            for cut in self._idle_cuts[:1]
        ]

    @property
    def reasons(self) -> list[str]:
        """The verdict's grounds, and anything else that a reader must not miss."""
        return self._grounds + self._idle

    @property
    def shortcuts(self) -> list[str]:
        """The work that was cut short. Each names the call whose `effort` lifts the limit."""
        return self._cut_short((), ())


def _changed(tallies: Any) -> np.ndarray:
    return tallies["changed"].clip(0, 1).max(-1)


def _deciles(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Round numbers near them, each with some scores on both sides however many are tied. A score
    with few values is cut after each."""
    distinct, which = np.unique(scores, return_inverse=True)
    if len(distinct) <= 10:
        return (distinct[:-1] + distinct[1:]) / 2 if len(distinct) > 1 else distinct
    shares = np.arange(1, 10) / 10 + np.c_[[-_SLACK, 0, _SLACK]]
    low, middle, high = distinct[
        np.bincount(which, weights).cumsum().searchsorted(shares * weights.sum())
    ]
    low = np.minimum(low, distinct[-2])
    high = np.maximum(high, distinct[distinct.searchsorted(low, "right")])
    return np.unique([*map(shortest, low, high, middle)])


def _closer_checks(
    score: Score, flag: Flag, unfairness: Estimate, context: AuditContext
) -> list[Check]:
    """The checks that hold the measured figure against the tolerance, if there is one."""
    if (standard := context.standard) is None:
        return []
    draws, data, plan = context.fit.audited, context.data, context.plan

    def measure(some: Draws, how: Plan) -> Estimate:
        return Estimate(_changed(logged([score], some, data, how)[0].tallies).max(1))

    checks = []
    if unfairness.mean <= standard.tolerance:  # It takes another pass, so only if a pass is near.
        (flagged,) = logged([flag], draws, data, plan)
        checks.append(concentration(flag, flagged, None, draws, data, plan, standard.tolerance))
    figures = {"logged": unfairness}
    return checks + order_of_states(figures, {"logged": measure}, draws, plan, standard)


def measure_score(
    function: Scorer, thresholds: Sequence[float] | None, context: AuditContext
) -> dict[str, Any]:
    """The fields of its `ScoreResult`."""
    data, plan, score = context.data, context.plan, Score(context.data.schema, function)
    with one_thread():
        scores = answers(score, data)[data.attended][:, 0]
        blind_spots.refuse_peeking("score", score, data, scale=scores.std() or 1.0)
    weights = data.mass[np.nonzero(data.attended)[0]]
    cuts = _deciles(scores, weights) if thresholds is None else np.unique(thresholds)
    score = replace(score, thresholds=tuple(map(float, cuts)))
    with ledger(plan.effort) as taken:
        (found,) = logged([score], context.fit.audited, data, plan)
        changed = _changed(found.tallies)
        unfairness = Estimate(changed.max(1))
        # A flaw that the figures miss may well show where they are nil, so ties go to the middle.
        central = -np.abs(np.mean(scores[:, None] >= cuts, 0) - 0.5)
        flag = Flag(data.schema, function, cuts[np.argmax(changed.mean(0) + 0.1 * central)])
        with one_thread():
            chosen = answers(flag, data)[data.attended]
            checks = context.groundwork.checks(flag, chosen, context.tolerance)
            checks += tuple(_closer_checks(score, flag, unfairness, context))
    return {
        "context": context,
        "checks": checks,
        "unfairness": unfairness,
        "shift": found.unfairness,
        "spread": float(np.sqrt(np.cov(scores, aweights=weights, ddof=0)))
        if np.ptp(scores)
        else 0.0,
        "_logged": found,
        "_taken": taken,
        "_asked": score,
        "_flag": flag,
    }
