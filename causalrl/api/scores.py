"""Auditing a score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.executor import Workers
from causalrl.api.plain import in_full, provenance_of, records_of, verdict_record
from causalrl.api.posterior import Posterior, fit_of
from causalrl.api.results import Path, audit_context, written
from causalrl.auditing.scores import ScoreResult, audit_of_score
from causalrl.constants.work import MAX_THRESHOLDS
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.evaluation.plan import Plan
from causalrl.policies.scores import RecordedScore, Scorer
from causalrl.report import reasons, summary


class ScoreAudit(ScoreResult):
    """How far a score moves between worlds, and which decisions that changes.

    Its `unfairness` is the share of decisions that change at the worst of the thresholds.
    """

    @property
    def reasons(self) -> list[str]:
        """The verdict's grounds, and anything else that a reader must not miss."""
        return list(map(str, reasons.of_score(self)))

    @property
    def _idle(self) -> list[str]:
        return list(map(str, reasons.idle_score(self)))

    def _provenance(self) -> dict[str, Any]:
        return provenance_of(self.context, self.shortcuts)

    def to_dict(self) -> dict[str, Any]:
        """The headline figures as plain JSON values, and what it takes to reproduce them."""
        return {
            **in_full(self, "unfairness", "unfairness_floor", "shift"),
            "spread": self.spread,
            "by_threshold": records_of(self.by_threshold),
            "threshold": self.threshold,
            "group_metrics": records_of(self.group_metrics),
            "reads_attributes": self.reads_attributes,
            **verdict_record(self),
            **self._provenance(),
        }

    def to_html(self, path: Path | None = None) -> str:
        """The report, as one self-contained page. It is also written to `path`, if given."""
        from causalrl.report.page import render_score

        return written(render_score(self, self._provenance), path)

    def _shown(self) -> list:
        mean, lower, upper = self.shift.summary().values()
        return [
            *summary.opening(self),
            f"The score moves by {mean:.3g} [{lower:.3g}, {upper:.3g}] between the groups "
            f"{reasons.worst_groups(self)}. Its SD among people is {self.spread:.3g}.",
            "The share of decisions that change at each threshold, with 90% intervals:",
            self.by_threshold[["mean", "lower", "upper"]].round(3),
            *summary.closing(list(reasons.of_score(self)), self.shortcuts, {}),
        ]


def _checked(thresholds: Any) -> np.ndarray:
    """The user's thresholds, sorted and without repeats."""
    try:
        cuts = np.asarray(thresholds, float)
    except (TypeError, ValueError):
        cuts = np.zeros(0)
    if not (1 <= cuts.size <= MAX_THRESHOLDS and np.isfinite(cuts).all()):
        raise CausalRLError(
            f"thresholds must be from 1 to {MAX_THRESHOLDS} finite numbers, such as [0.1, 0.2]."
        )
    return np.unique(cuts)


def _recorded(name: str, data: Trajectories) -> Scorer:
    """The function that reads a recorded score."""
    schema = data.schema
    if name not in schema.states or name in schema.context or schema.levels(name):
        raise CausalRLError(
            f"These data have no recorded score {name!r}. Read them with score={name!r}, and fit "
            "the model to those."
        )
    blank = (np.isnan(data.values[name]) & data.followed).any(1)
    if blank.any():
        raise DataError(
            f"The score {name!r} is blank for the people {listing(data.ids[blank].tolist())}. "
            "Leave them out, or pass a function that says what the score is then."
        )
    return RecordedScore(name)


def audit_score(
    score: Callable[[pd.DataFrame], Any] | str,
    posterior: Posterior,
    data: Trajectories,
    *,
    thresholds: float | Sequence[float] | None = None,
    among: str | None = None,
    tolerance: float | None = None,
    probability: float = 0.95,
    seed: int = 0,
    effort: float = 1.0,
    workers: Workers = None,
    progress: bool | None = None,
) -> ScoreAudit:
    """Measure how a score depends on the attributes. The data need no action and no reward.

    `score` gets the current rows, as a `Rule` does, and returns a number for each. Or it names the
    column that was read with `score=`. A row is flagged if its score is at least a threshold; by
    default `thresholds` are the recorded scores' deciles.
    The `tolerance` must hold at all of them. The other options are those of `audit`.
    """
    fit_of(posterior, "posterior", "The order is audit_score(score, posterior, data).")
    if not callable(score) and not isinstance(score, str):
        raise CausalRLError(
            f"score must be a function of the rows or a column's name, not a "
            f"{type(score).__name__}. For a fitted model, write lambda rows: "
            "model.predict(rows[columns])."
        )
    cuts = None if thresholds is None else _checked(thresholds)
    plan = Plan(seed, effort, workers=workers, progress=progress)
    context = audit_context(posterior, data, plan, tolerance, probability, among)
    if not context.data.horizon:
        raise DataError("These data hold no decision to score. Read them without action=.")
    function = _recorded(score, context.everyone) if isinstance(score, str) else score
    return audit_of_score(ScoreAudit, function, cuts, context)
