"""The audit of a score: how far it moves between worlds, and which decisions that changes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from causalrl.auditing.context import AuditContext
from causalrl.auditing.passes import with_tolerance_checks
from causalrl.auditing.result import AuditResult, summarised
from causalrl.evaluation.checks.blind_spots import refuse_peeking
from causalrl.evaluation.checks.check import Decisions
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import Logged
from causalrl.evaluation.observed.group_metrics import calibration, partitions
from causalrl.policies.protocol import answers
from causalrl.policies.scores import Flag, RecordedScore, Score, Scorer
from causalrl.policies.splits import shortest

_DECILE_SLACK = 0.005
"""Rounding may move a decile past this share of the scores."""


def _changed(measured: Logged) -> np.ndarray:
    """The share of decisions that change between the worst pair of worlds: (draw, threshold)."""
    return measured.tallies["changed"].clip(0, 1).max(-1)


@dataclass(frozen=True, eq=False, repr=False)
class ScoreResult(AuditResult):
    """One score's audit."""

    shift: Estimate
    """How far the score moves between the worst pair of worlds, on average, in its own units."""
    spread: float
    """The SD of the recorded people's scores, to set the shift against."""
    _asked: Score
    _decider: Flag
    _scores: np.ndarray
    """The score at each recorded decision."""

    @property
    def _column(self) -> str | None:
        """The column that holds the score, if it is a recorded one."""
        function = self._asked.function
        return function.name if isinstance(function, RecordedScore) else None

    @cached_property
    def reads_attributes(self) -> bool | None:
        """Whether the flags differ on the same records if only the attributes change. None for a
        recorded score, whose formula is unknown; `by_path` estimates its direct part."""
        return None if self._column else super().reads_attributes

    @property
    def threshold(self) -> float:
        """The threshold that the checks, `group_metrics` and `disparity` are about. Of several,
        it is the one that changes most decisions."""
        return float(self._decider.threshold)

    @property
    def _decisions(self) -> Decisions:
        return Decisions(self.context.data, np.eye(2)[1 * (self._scores >= self.threshold)])

    @property
    def _bands(self) -> dict[float, np.ndarray]:
        """A mask of the decisions in each tenth of the scores, by their mean score."""
        weights = self._decisions.weights
        band = np.digitize(self._scores, _deciles(self._scores, weights))
        masks = (band == k for k in np.unique(band))
        return {round(np.average(self._scores[x], weights=weights[x]), 10): x for x in masks}

    @property
    def calibration(self) -> pd.DataFrame:
        """How often a 0/1 reward was 1, by (score, group), in each tenth of the scores. `score` is
        the tenth's mean. A calibrated score gives every group the same rate at the same score."""
        groups = partitions(self.context.data)
        return calibration(self._decisions, self._bands, groups, self.context.plan.seed)

    def _remeasured(self, kind: str, **changes: Any) -> Estimate:
        return Estimate(_changed(*self.context.measure(kind, [self._asked], **changes)).max(1))

    @property
    def by_threshold(self) -> pd.DataFrame:
        """The share of decisions that change between the worst pair of worlds, if a score of this
        or more is flagged. `fewest` and `most` are the shares flagged in the extreme worlds."""
        table = summarised(_changed(self._logged), self._asked.thresholds, "threshold")
        reached = self._logged.tallies["reached"].mean(0)
        return table.assign(fewest=reached.min(1), most=reached.max(1))

    @property
    def by_world(self) -> pd.DataFrame:
        """Who is scored higher: the mean `score` were everyone in one world, and by how much that
        exceeds its mean over all worlds."""
        means = self._logged.tallies["actions"][..., 0]
        table = summarised(means - means.mean(1, keepdims=True), self._schema.world_names, "world")
        table.insert(0, "score", means.mean(0))
        return table

    @property
    def _idle_cuts(self) -> pd.Index:
        """The thresholds that flag everyone or no one in every world."""
        table = self.by_threshold
        return table.index[(table.most < 1e-9) | (table.fewest > 1 - 1e-9)]

    @property
    def verdict(self) -> str | None:
        """'pass', 'fail' or 'inconclusive'; None without a tolerance. A score that moves cannot
        pass on thresholds at which nothing can change."""
        untested = len(self._idle_cuts) == len(self._asked.thresholds) and self.shift.mean > 0
        return "inconclusive" if untested and self._ruling else super().verdict


def _deciles(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Round numbers near the weighted deciles, each with some scores on both sides however many
    are tied. A score with few values is cut after each."""
    distinct, which = np.unique(scores, return_inverse=True)
    if len(distinct) <= 10:
        return (distinct[:-1] + distinct[1:]) / 2 if len(distinct) > 1 else distinct
    shares = np.arange(1, 10) / 10 + np.c_[[-_DECILE_SLACK, 0, _DECILE_SLACK]]
    reached = np.bincount(which, weights).cumsum()
    low, middle, high = distinct[reached.searchsorted(shares * weights.sum())]
    low = low.clip(max=distinct[-2])
    high = high.clip(min=distinct[distinct.searchsorted(low, "right")])
    return np.unique([*map(shortest, low, high, middle)])


def audit_of_score(
    kind: type[ScoreResult], function: Scorer, cuts: np.ndarray | None, context: AuditContext
) -> Any:
    """A score's audit, of this class, at the thresholds `cuts` or else at its deciles.

    The checks are of its decisions at the threshold that changes most of them.
    """
    data = context.data
    taken: list[str] = []
    with context.noting(taken):
        score = Score(data.schema, function)
        scores = answers(score, data)[data.attended, 0]
        refuse_peeking("score", score, data, scores.std() or 1.0)
        weights = data.mass[np.nonzero(data.attended)[0]]
        spread = float(np.cov(scores, aweights=weights, ddof=0) ** 0.5) if np.ptp(scores) else 0.0
        cuts = _deciles(scores, weights) if cuts is None else cuts
        score = Score(data.schema, function, tuple(cuts.tolist()))
        (measured,) = context.measure("logged", [score])
        changed = _changed(measured)
        # A flaw that the figures miss may well show where they are nil, so ties go to the middle.
        off_centre = abs(np.mean(scores[:, None] >= cuts, 0) - 0.5)
        flag = Flag(data.schema, function, cuts[np.argmax(changed.mean(0) - 0.1 * off_centre)])
        audit = kind(
            context=context,
            checks=tuple(context.checked.checks(flag, np.zeros(0), context.tolerance)),
            unfairness=Estimate(changed.max(1)),
            _asked=score,
            _decider=flag,
            _alike=not spread and not measured.unfairness.mean,
            _logged=measured,
            _taken=taken,
            shift=measured.unfairness,
            spread=spread,
            _scores=scores,
        )
        # Steps and subgroups take another pass, so they are checked only if a pass is near.
        near = context.tolerance is not None and audit.unfairness.mean <= context.tolerance
        near |= bool(data.schema.graded)
        return with_tolerance_checks(audit, context.measure("logged", [flag])[0] if near else None)
