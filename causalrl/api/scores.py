"""Auditing a score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.executor import Workers
from causalrl.api.posterior import Posterior, fit_of
from causalrl.api.results import (
    Path,
    audit_context,
    floor_line,
    in_full,
    provenance_of,
    shortcut_lines,
    verdict_record,
    written,
)
from causalrl.auditing.scores import ScoreResult, audit_of_score
from causalrl.constants.work import MAX_THRESHOLDS
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.plan import Plan
from causalrl.report import reasons


class ScoreAudit(ScoreResult):
    """How far a score moves between worlds, and which decisions that changes.

    Its `unfairness` is the share of decisions that change at the worst of the thresholds.
    """

    @property
    def reasons(self) -> list[str]:
        """The verdict's grounds, and anything else that a reader must not miss."""
        return [*reasons.grounds(self), *self._idle]

    @property
    def _idle(self) -> list[str]:
        return reasons.idle_score(self)

    def _provenance(self) -> dict[str, Any]:
        return provenance_of(self.context, self.shortcuts)

    def to_dict(self) -> dict[str, Any]:
        """The headline figures as plain JSON values, and what it takes to reproduce them."""
        return {
            **in_full(self, "unfairness", "unfairness_floor", "shift"),
            "spread": self.spread,
            "by_threshold": self.by_threshold.reset_index().to_dict("records"),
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
            f"The score moves by {mean:.3g} [{lower:.3g}, {upper:.3g}] between the groups "
            f"{reasons.worst_groups(self)}. Its SD among people is {self.spread:.3g}.",
            "The share of decisions that change at each threshold, with 90% intervals:",
            self.by_threshold[["mean", "lower", "upper"]].round(3),
            floor_line({"score": self}),
            *([f"Verdict: {self.verdict}."] if self.verdict else []),
            *self.reasons,
            *shortcut_lines(self.shortcuts),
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


def audit_score(
    score: Callable[[pd.DataFrame], Any],
    posterior: Posterior,
    data: Trajectories,
    *,
    thresholds: float | Sequence[float] | None = None,
    tolerance: float | None = None,
    probability: float = 0.95,
    seed: int = 0,
    effort: float = 1.0,
    workers: Workers = None,
    progress: bool | None = None,
) -> ScoreAudit:
    """Measure how a score depends on the attributes. The data need no action and no reward.

    `score` gets the current rows, as a `Rule` does, and returns a number for each. A row is flagged
    if its score is at least a threshold; by default `thresholds` are the recorded scores' deciles.
    The `tolerance` must hold at all of them. The other options are those of `audit`.
    """
    fit_of(posterior, "posterior", "The order is audit_score(score, posterior, data).")
    if not callable(score):
        raise CausalRLError(
            f"score must be a function of the rows, not a {type(score).__name__}. For a fitted "
            "model, write lambda rows: model.predict(rows[columns])."
        )
    cuts = None if thresholds is None else _checked(thresholds)
    plan = Plan(seed, effort, workers=workers, progress=progress)
    context = audit_context(posterior, data, plan, tolerance, probability)
    if not context.data.horizon:
        raise DataError("These data hold no decision to score. Read them without action=.")
    return audit_of_score(ScoreAudit, score, cuts, context)
