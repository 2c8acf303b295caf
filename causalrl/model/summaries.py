"""Running summaries of a person's past: the derived nodes through which a model remembers.

At step t a summary h covers the values before t, and moves toward the latest of them:

    h_0 = the column's mean,    h_t = h_{t-1} + k (x_{t-1} - h_{t-1}).

With k = 1 it is the last value, and with k = 1/2 or 1/5 an exponential average, as a Kalman filter
makes of noisy readings. With k = 1 / (t + 1), the `newness`, it is a running mean, as Bayes' rule
makes of a lasting trait. Each costs one number to carry, however long the history.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.data.schema import ALWAYS, Presence, existence
from causalrl.model.mechanism import Mechanism
from causalrl.model.nodes import Parent

RATES = {"last": 1.0, "recent": 0.5, "slow": 0.2, "mean": None}
NEWNESS = "newness"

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
    start: float = 1.0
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
        """What is averaged."""
        values = values.double()
        if self.level is not None:
            return (values == self.level) + 0 * values
        return values if self.floor is None else values.clamp(min=self.floor).log()

    def along(self, values: Tensor) -> Tensor:
        """The summary at every step, from the source's values, with steps on the last axis."""
        if self.kind == NEWNESS:
            return (1 / torch.arange(1, values.shape[-1] + 1).double()).expand(values.shape)
        numbers, rate = np.moveaxis(self.number(values).numpy(), -1, 0).copy(), RATES[self.kind]
        found, exists = np.full(numbers.shape, self.start), existence(self.presence, len(numbers))
        for step, x in enumerate(numbers[:-1], 1):
            before = found[step - 1]
            moved = x if rate == 1 else before + (rate or 1 / (step + 1)) * (x - before)
            found[step] = moved if exists[step - 1] else before
        return torch.from_numpy(np.moveaxis(found, 0, -1).copy())

    def weights(self, step: np.ndarray, later: np.ndarray) -> np.ndarray:
        """How much the value at a step counts in the summary at a later one."""
        if (rate := RATES[self.kind]) is None:
            return 1 / (later + 1)
        last = int(max(step.max(), later.max())) if len(later) else 0
        counts = existence(self.presence, last + 1).cumsum()
        return rate * (1 - rate) ** (counts[later - 1] - counts[step]).clip(min=0)

    def parents(self, name: str, newness: str) -> dict[str, Parent]:
        found = {"before": Parent(name, 1)}
        found |= {"value": Parent(self.source, 1)} if self.source else {}
        return found | ({"rate": Parent(newness)} if self.kind == "mean" else {})


@dataclass(frozen=True)
class Update(Mechanism):
    """A summary's equation: one step of `Summary.along`."""

    summary: Summary
    family = "history"

    def __call__(self, /, **parents: Tensor) -> Tensor:
        summary = self.summary
        if not parents:
            return torch.tensor(summary.start, dtype=torch.float64)
        before = parents["before"]
        if summary.kind == NEWNESS:
            return before / (1 + before)
        if "value" not in parents:
            return before
        latest, rate = summary.number(parents["value"]), RATES[summary.kind] or parents["rate"]
        if summary.kind == "last":
            return latest
        found = latest - before  # The arrays may be large, so the rest is done in place.
        return (found * rate if summary.kind == "mean" else found.mul_(rate)).add_(before)

    def describe(self) -> str:
        stage = self.summary.stage
        return _WORDS[self.summary.kind] if stage is None else f"the value at step {stage}"
