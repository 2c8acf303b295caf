"""Weights by which recorded decisions stand in for the lost ones (Robins and Rotnitzky 1992).

Deaths are usually recorded, while survivors skip visits and drop out. So those who ended and those
who went on are weighted apart, each by one over its chance of being recorded. That chance is
logistic in all that was recorded by then: the latest state, action and reward, their running means,
and the action's products with them. It is fitted to balance those terms, which keeps a mean right
even where the logistic form is not. The weights at each step add up to the people at risk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import optimize, special

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Trajectories

_HEAVIEST, _FEWEST = 20, 20
_PENALTY = 10
_LEAST_LOGIT = -7.0
_MOST_TERMS = 60  # Of the products and the steps, beside the main effects.
_EVENTS_PER_TERM = 10

Cells = tuple[np.ndarray, ...]
"""The person and the step of each row."""


def actions_in_force(data: Trajectories) -> np.ndarray:
    """(person, step), with the first level in the action's place before the first decision."""
    begun = data.exists(str(data.schema.action)).cumsum() > 0
    return np.where(begun, data.in_force, 0.0)


def _standardised(values: np.ndarray) -> np.ndarray:
    """In SDs from the mean, at which a blank is put."""
    known = values[~np.isnan(values)]
    if not len(known) or not np.ptp(known):
        return np.zeros(len(values))
    return np.nan_to_num((values - known.mean()) / known.std())


def _latest_and_mean(values: np.ndarray, cells: Cells, lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The value `lag` steps before each cell, and the mean up to then. Either may be NaN."""
    person, step = cells[0], cells[1] - lag
    counts = (~np.isnan(values)).cumsum(1)
    means = np.nancumsum(values, 1) / np.where(counts > 0, counts, np.nan)
    latest, mean = (
        np.where(step >= 0, x[person, step.clip(min=0)], np.nan) for x in (values, means)
    )
    return latest, mean


def _quartile_steps(values: np.ndarray) -> Iterator[np.ndarray]:
    """Indicators of lying above each quartile, for a chance that does not rise evenly."""
    known = values[~np.isnan(values)]
    if len(np.unique(known[:1000])) > 2:
        yield from ((values > cut) + 0 * values for cut in np.quantile(known, [0.25, 0.5, 0.75]))


def _balancing_loss(
    weights: np.ndarray, design: np.ndarray, offsets: np.ndarray, kept: np.ndarray
) -> tuple[float, np.ndarray]:
    """The loss of calibrated estimation under a unit ridge, and its gradient. That is zero when
    the kept rows, each weighted by one over its chance, have the same totals as all the rows."""
    logits = offsets + design @ weights
    # Beyond the heaviest odds the loss goes on in a straight line, so that it cannot overflow.
    odds = np.exp(-logits.clip(min=_LEAST_LOGIT))
    losses = np.where(kept, odds * (1 + (_LEAST_LOGIT - logits).clip(min=0)), logits)
    gradient = np.where(kept, -odds, 1) @ design + weights
    return losses.sum() + weights @ weights / 2, gradient


def _chances(terms: np.ndarray, offsets: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Each row's chance of being kept, from standardised `terms`, (row, term), and logit `offsets`.

    The ridge is adaptive: a second fit widens each term's prior by its first estimate, so that a
    strong dependence is not shrunk.
    """
    slopes = np.zeros(terms.shape[1])
    for _ in range(2):
        scales = np.sqrt(1 / _PENALTY + (slopes**2).clip(max=1))
        design = np.c_[terms * scales, np.ones(len(terms))]
        start = np.zeros(design.shape[1])
        given = design, offsets, kept
        weights = optimize.minimize(_balancing_loss, start, given, "L-BFGS-B", jac=True).x
        slopes = weights[:-1] * scales
    return special.expit(offsets + design @ weights)


def _inverse_chances(
    terms: Callable[[Cells, int], np.ndarray], among: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """Weights, (person, step), that make the `kept` cells stand for all those `among`.

    `terms` gives the regression's terms at some cells, with at most so many optional ones.
    """
    kept = kept & among
    rates = kept.sum(0) / among.sum(0).clip(min=1)
    weights = kept * 1.0
    cells = np.nonzero(among & (rates > 0) & (rates < 1))
    outcome, usual = kept[cells], rates[cells[1]]
    if (events := min(outcome.sum(), (~outcome).sum())) >= _FEWEST:
        design = terms(cells, min(events // _EVENTS_PER_TERM, _MOST_TERMS))
        relative = usual / _chances(design, special.logit(usual), outcome).clip(min=1e-12)
        if relative[outcome].max() > (most := allowance(_HEAVIEST)):
            shortcut(f"Some weights for dropout and missing records were clipped at {most}.")
        weights[cells] *= relative.clip(max=most)
    return weights * among.sum(0) / weights.sum(0).clip(min=1e-12)


@dataclass(frozen=True, eq=False)
class Censoring:
    """All weights are (person, step)."""

    data: Trajectories
    states: np.ndarray
    """(feature, person, step)."""

    def _terms(self, cells: Cells, most: int, *, lags: tuple[int, int, int]) -> np.ndarray:
        """The recorded past at these cells: (row, term). `lags` says how many steps back the
        latest known state, action and reward lie."""
        data = self.data
        taken = actions_in_force(data)
        arms = [(taken == k) + 0 * taken for k in range(1, len(data.schema.actions))]
        states = [_latest_and_mean(x, cells, lags[0]) for x in self.states]
        actions = [_latest_and_mean(x, cells, lags[1]) for x in arms]
        reward = _latest_and_mean(data.rewards, cells, lags[2])
        main = [_standardised(x) for pair in (reward, *actions, *states) for x in pair]

        def optional() -> Iterator[np.ndarray]:
            latest = [pair[0] for pair in (reward, *states) if _standardised(pair[0]).any()]
            yield from _quartile_steps(reward[0])
            for values in latest:
                yield from (_standardised(arm) * _standardised(values) for arm, _ in actions)
            for values, _ in states:
                yield from _quartile_steps(values)

        more = [_standardised(x) for _, x in zip(range(most), optional(), strict=False)]
        return np.column_stack([*main, *more]).clip(-4, 4)

    def _weights(
        self, among: np.ndarray, kept: np.ndarray, lags: tuple[int, int, int]
    ) -> np.ndarray:
        """Weights for the `kept` cells, with those that ended the process apart from the rest."""
        terms = partial(self._terms, lags=lags)
        kinds = among & self.data.ends, among & ~self.data.ends
        return sum((_inverse_chances(terms, kind, kept) for kind in kinds), np.zeros(()))

    @cached_property
    def _survived(self) -> np.ndarray:
        """Decisions that are known not to have ended the process."""
        data, terminal = self.data, self.data.schema.terminal
        return data.decisions & (data.known[terminal] == 0) if terminal else data.decisions

    @cached_property
    def decided(self) -> np.ndarray:
        """For each decision, how many people it stands for whose record stops at that state."""
        data = self.data
        arrived = data.followed & (data.ends.cumsum(1) == data.ends)
        return _inverse_chances(partial(self._terms, lags=(0, 1, 1)), arrived, data.decisions)

    @cached_property
    def acted(self) -> np.ndarray:
        """Weights for the recorded actions. A skipped visit is told by the step before, and a
        blank action by that visit's state too."""
        data = self.data
        known = ~np.isnan(actions_in_force(data))
        came = data.decisions & (data.present | known)
        return self._weights(data.decisions, came, (1, 1, 1)) * self._weights(
            came, known, (0, 1, 1)
        )

    def with_action(self, known: np.ndarray) -> np.ndarray:
        """Weights for the decisions whose action was recorded, and whose outcome is `known`."""
        return self.acted * self._weights(self.acted > 0, known, (0, 0, 1))

    @cached_property
    def rewarded(self) -> np.ndarray:
        """Weights for the recorded rewards. At a step that lost none, or that has no action to go
        by, they count alike."""
        known = ~np.isnan(self.data.rewards)
        weights = self.with_action(known)
        return np.where((self.data.decisions & ~known).any(0) & weights.any(0), weights, known)

    @cached_property
    def stayed(self) -> np.ndarray:
        """For each survivor who was seen again, how many survivors they stand for."""
        data = self.data
        again = np.arange(data.steps) + 1 < data.lengths[:, None]
        # A reward that is recorded at the next visit would give away who left.
        left = self._survived & ~again & again.any(0)
        late = 2 * np.isnan(data.rewards[left]).sum() > left.sum()
        return _inverse_chances(partial(self._terms, lags=(0, 0, int(late))), self._survived, again)

    @cached_property
    def sequel(self) -> np.ndarray:
        """Weights for the decisions whose action, and what came next, are both known."""
        # Where no survivor was seen again, the endings alone would say that everyone ends.
        informative = self.stayed.any(0) | ~self._survived.any(0)
        return self.acted * np.where(self.data.ends, informative, self.stayed)
