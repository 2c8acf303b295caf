"""Auditing a score."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.parallel import Workers
from causalrl.api.audit import check_verdict
from causalrl.api.posterior import Posterior, accept, fit_of
from causalrl.api.results import Path, in_full, provenance_of, verdict_record, written
from causalrl.auditing.context import AuditContext
from causalrl.auditing.scores import ScoreResult, measure_score
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.plan import Plan

_MOST_THRESHOLDS = 200


class ScoreAudit(ScoreResult):
    """How far a score moves between worlds, and which decisions that changes.

    Its `unfairness` is the share of decisions that change at the worst of the thresholds.
    """

    def to_dict(self) -> dict[str, Any]:
        """The headline figures as plain JSON values, and what it takes to reproduce them."""
        return {
            "unfairness": in_full(self.unfairness),
            "shift": in_full(self.shift),
            "spread": self.spread,
            "by_threshold": self.by_threshold.reset_index().to_dict("records"),
            **verdict_record(self, self.reasons, self.shortcuts),
            **provenance_of(self.context, self.shortcuts),
        }

    def to_html(self, path: Path | None = None) -> str:
        """The report, as one self-contained page. It is also written to `path`, if given."""
        from causalrl.report.page import render_score

        return written(
            render_score(self, lambda: provenance_of(self.context, self.shortcuts)), path
        )

    def _shown(self) -> tuple[list[str], pd.DataFrame, list[str]]:
        lower, upper = self.shift.interval()
        before = [
            f"The score moves by {self.shift.mean:.3g} [{lower:.3g}, {upper:.3g}] between the "
            f"groups {self._between}. Its SD among people is {self.spread:.3g}.",
            "The share of decisions that change at each threshold, with 90% intervals:",
        ]
        after = [f"Verdict: {self.verdict}."] * bool(self.verdict) + self.reasons
        if taken := self.shortcuts:
            after += ["Shortcuts, which a higher effort= lifts:", *(f"  {x}" for x in taken)]
        return before, self.by_threshold[["mean", "lower", "upper"]].round(3), after

    def __repr__(self) -> str:
        before, table, after = self._shown()
        return "\n".join([*before, table.to_string(), *after])

    def _repr_html_(self) -> str:
        before, table, after = self._shown()
        start, end = ("".join(f"<p>{html.escape(x)}</p>" for x in part) for part in (before, after))
        return start + table.to_html() + end


def _checked(thresholds: Any) -> list[float]:
    try:
        cuts = np.asarray(thresholds, float).ravel()
    except (TypeError, ValueError):
        cuts = np.zeros(0)
    if not (1 <= len(cuts) <= _MOST_THRESHOLDS and np.isfinite(cuts).all()):
        raise CausalRLError(
            f"thresholds must be from 1 to {_MOST_THRESHOLDS} finite numbers, such as [0.1, 0.2]."
        )
    return cuts.tolist()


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
    fit = fit_of(posterior, "posterior", "The order is audit_score(score, posterior, data).")
    if not callable(score):
        raise CausalRLError(
            f"score must be a function of the rows, not a {type(score).__name__}. For a fitted "
            "model, write lambda rows: model.predict(rows[columns])."
        )
    check_verdict(fit, tolerance, probability)
    cuts = None if thresholds is None else _checked(thresholds)
    fit, data = accept(posterior, data)
    if not data.horizon:
        raise DataError("These data hold no decision to score. Read them without action=.")
    plan = Plan(seed, effort, workers=workers, progress=progress)
    context = AuditContext(
        fit, data, ValueDefinition(1.0, data.horizon), plan, tolerance, probability, acts=False
    )
    return ScoreAudit(**measure_score(score, cuts, context))
