"""Running summaries of a person's past: the derived nodes through which a model remembers.

At step t a summary h covers the values before t, and moves toward the latest of them:

    h_0 = the column's mean,    h_t = h_{t-1} + k (x_{t-1} - h_{t-1}).

With k = 1 it is the last value, and with k = 1/2 or 1/5 an exponential average, as a Kalman filter
makes of noisy readings. With k = 1 / (t + 1), the `newness`, it is a running mean, as Bayes' rule
makes of a lasting trait. Each costs one number to carry, however long the history.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data.schema import ALWAYS, Presence, existence
from causalrl.model.mechanism import Mechanism
from causalrl.model.nodes import Parent

RATES = {"last": 1.0, "recent": 0.5, "slow": 0.2, "mean": None}
"""The rate k of each kind of summary. That of a running mean is the newness."""
NEWNESS = "newness"
"""The kind of summary that is 1 / (t + 1)."""

_WORDS = {
    "last": "the last value",
    "recent": "an average that gives the last value a weight of 1/2",
    "slow": "an average that gives the last value a weight of 1/5",
    "mean": "the mean so far",
    NEWNESS: "1 / (step + 1)",
}


@dataclass(frozen=True)
class Summary:
    """One summary of one node."""

    kind: str
    """One of the `RATES`, or `NEWNESS`, which has no source."""
    source: str | None = None
    """The node whose past it sums up."""
    start: float = 1.0
    """Its value h_0 at the first step."""
    level: int | None = None
    """For a labelled source: it is the share of steps at this level."""
    floor: float | None = None
    """For a skewed source: it is of the logarithm, of values taken to be at least this."""
    presence: Presence = ALWAYS
    """The source's. Where that is absent, the summary stays as it was."""
    stage: int | None = None
    """If it keeps the value of this one stage, at which alone it takes the source to exist."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "presence", tuple(self.presence))

    @property
    def lasting(self) -> bool:
        """Whether it is a running average."""
        return self.kind not in ("last", NEWNESS)

    def number(self, values: Tensor) -> Tensor:
        """The x that is averaged, from the source's values. A blank stays blank."""
        values = values.double()
        if self.level is not None:
            return (values == self.level) + 0 * values
        return values if self.floor is None else values.clamp(min=self.floor).log()

    def advance(self, before: Any, latest: Any, newness: Any) -> Any:
        """The recursion h_t, from h_{t-1}, x_{t-1} and 1 / (t + 1), as arrays or as tensors."""
        if self.kind == "last":
            return latest
        after = latest - before  # The arrays may be large, so the rest is done in place.
        after *= RATES[self.kind] or newness
        after += before
        return after

    def along(self, values: Tensor) -> Tensor:
        """The summary at every step, from the source's values. Both are (..., step)."""
        steps = values.shape[-1]
        if self.kind == NEWNESS:
            return (1 / torch.arange(1, steps + 1).double()).expand_as(values)
        numbers = self.number(values).numpy().T.copy()
        series = np.full_like(numbers, self.start)
        for step, exists in enumerate(existence(self.presence, steps - 1)):
            before = series[step]
            series[step + 1] = (
                self.advance(before, numbers[step], 1 / (step + 2)) if exists else before
            )
        return torch.from_numpy(series.T.copy())

    def weights(self, step: np.ndarray, later: np.ndarray) -> np.ndarray:
        """∂h_later / ∂x_step: how much the value at a step counts in the summary at a later one."""
        rate = RATES[self.kind]
        if rate is None:
            return 1 / (later + 1)
        updates = existence(self.presence, np.append(step, later).max(initial=0) + 1).cumsum()
        return rate * (1 - rate) ** (updates[later - 1] - updates[step]).clip(min=0)

    def parents(self, name: str, newness: str) -> dict[str, Parent]:
        """The arguments of its `Update`, given its own node's name and that of the newness."""
        parents = {"before": Parent(name, 1)}
        if self.source:
            parents["value"] = Parent(self.source, 1)
        if self.kind == "mean":
            parents["rate"] = Parent(newness)
        return parents


@dataclass(frozen=True)
class Update(Mechanism):
    """A summary's mechanism: one step of its recursion."""

    summary: Summary
    family = "history"

    def __call__(
        self, /, before: Any = None, value: Any = None, rate: Any = None, **_: Tensor
    ) -> Tensor:
        """There is no `before` at first, and no `value` for the newness or an absent source."""
        summary = self.summary
        if before is None:
            return torch.tensor(summary.start, dtype=torch.float64)
        if value is None:
            return before if summary.source else before / (1 + before)
        return summary.advance(before, summary.number(value), rate)

    def describe(self) -> str:
        stage = self.summary.stage
        return _WORDS[self.summary.kind] if stage is None else f"the value at step {stage}"
