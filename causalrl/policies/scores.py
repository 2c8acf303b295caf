"""A user's risk score, asked as a policy is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalrl.constants.work import MAX_FLOOR_THRESHOLDS
from causalrl.errors import CausalRLError
from causalrl.policies.protocol import Reading
from causalrl.policies.replies import reply
from causalrl.policies.visit import Answer, Arrays, Memory, Visit

Scorer = Callable[[pd.DataFrame], Any]
"""The user's function, which gives a number for each row."""


@dataclass(frozen=True)
class RecordedScore:
    """The `Scorer` that reads a column."""

    name: str

    def __call__(self, rows: pd.DataFrame) -> pd.Series:
        return rows[self.name]


def _scores(function: Scorer, visit: Visit) -> np.ndarray:
    """The user's scores, checked: (row,)."""
    answer, _ = reply("score", lambda now, *_: (function(now), None), visit, None)
    rows = len(visit)
    try:
        scores = np.asarray(answer, float)
    except (TypeError, ValueError) as error:
        raise CausalRLError(
            f"A score must be a number ({error}). To audit actions, use causalrl.audit."
        ) from error
    if scores.shape not in ((), (rows,), (rows, 1)):
        raise CausalRLError(
            f"The score must give one number for each of {rows} rows, but its answer has the "
            f"shape {scores.shape}. From predict_proba, take one column, as in [:, 1]."
        )
    if not np.isfinite(scores).all():
        raise CausalRLError(
            "The score is blank or infinite for some rows. If a state can be missing, say what "
            "the score is then, for instance with fillna."
        )
    return np.broadcast_to(scores.ravel(), rows)


@dataclass(frozen=True, eq=False)
class Score(Reading):
    """A score s, as the answer (s, -s): the total variation between two is then how far s moved."""

    function: Scorer
    thresholds: tuple[float, ...] = ()

    labels = "score", "its negative"

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        return _scores(self.function, visit)[:, None] * [1, -1], None

    def flags(self, answers: np.ndarray) -> np.ndarray:
        """Whether each row reached each of the thresholds, or of an even spread of them if they
        are many. From (label, draw, world, person) to (threshold, draw, world, person)."""
        count = min(len(self.thresholds), MAX_FLOOR_THRESHOLDS)
        places = np.linspace(0, len(self.thresholds) - 1, count).round().astype(int)
        return answers[0] >= np.take(self.thresholds, places)[:, None, None, None]

    def tallies(self, answers: np.ndarray, weights: np.ndarray) -> Arrays:
        """The weight of the rows that `reached` each threshold, (draw, threshold, world), and of
        those that did in just one of two worlds, and so `changed`: (draw, threshold, pair)."""
        pairs = np.triu_indices(answers.shape[2], 1)
        reached = []
        changed = []
        for threshold in self.thresholds:
            flags = (answers[0] >= threshold) * 1.0
            only = (flags * weights) @ (1 - flags).swapaxes(1, 2)
            reached.append(flags @ weights)
            changed.append((only + only.swapaxes(1, 2))[:, *pairs])
        return {"reached": np.stack(reached, 1), "changed": np.stack(changed, 1)}


@dataclass(frozen=True, eq=False)
class Flag(Reading):
    """The decision that a score makes at one threshold."""

    function: Scorer
    threshold: float

    @property
    def labels(self) -> tuple:  # type: ignore[override]
        return f"below {self.threshold:g}", f"{self.threshold:g} or more"

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        return np.eye(2)[(_scores(self.function, visit) >= self.threshold) * 1], None
