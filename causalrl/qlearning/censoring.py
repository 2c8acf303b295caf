"""Inverse probability of censoring weights (Robins and Rotnitzky 1992).

By them, recorded decisions stand in for the lost ones. Deaths are usually recorded, while survivors
skip visits and drop out. So those who ended and those who went on are weighted apart, each by one
over the probability of being recorded. That is logistic in all that was recorded by then: the
latest state, action and reward, their running means, and the action's products with them. It is
fitted to balance those terms, which keeps a mean right even where the logistic form is not. The
weights at each step add up to the people at risk.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice, product

import numpy as np
from scipy import optimize, special

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import EVENTS_PER_CENSORING_TERM, MIN_CENSORING_EVENTS
from causalrl.constants.priors import CENSORING_PRIOR_VARIANCE
from causalrl.constants.work import MAX_CENSORING_TERMS, MAX_CENSORING_WEIGHT
from causalrl.data import Trajectories
from causalrl.policies.preprocessor import action_numbers

_LEAST_LOGIT = -7.0

Lags = tuple[int, int, int]
"""How many steps back the latest known state, action and reward lie."""


def _standardised(values: np.ndarray) -> np.ndarray:
    """The values in SDs from their mean, at which a blank is put."""
    known = values[~np.isnan(values)]
    if len(known) and np.ptp(known):
        return np.nan_to_num((values - known.mean()) / known.std())
    return np.zeros(len(values))


def _quartile_steps(values: np.ndarray) -> Iterator[np.ndarray]:
    """Indicators of lying above each quartile, for a probability that does not rise evenly."""
    known = values[~np.isnan(values)]
    if len(np.unique(known[:1000])) > 2:
        for cut in np.quantile(known, [0.25, 0.5, 0.75]):
            yield np.heaviside(values - cut, 0)


def _calibrated(terms: np.ndarray, offsets: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Each row's probability of being kept, from standardised `terms`, (row, term), and offsets.

    This is calibrated estimation of a logistic model: but for the ridge, the gradient is zero when
    the kept rows, each weighted by one over its probability, have the same totals as all the rows.
    The ridge is adaptive: a second fit widens each term's prior by its first estimate, so that a
    strong dependence is not shrunk.
    """

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = offsets + design @ weights
        # Beyond the heaviest odds the loss goes on in a straight line, so that it cannot overflow.
        odds = np.exp(-logits.clip(_LEAST_LOGIT))
        losses = np.where(kept, odds * (1 + (_LEAST_LOGIT - logits).clip(0)), logits)
        return losses.sum() + weights @ weights / 2, np.where(kept, -odds, 1) @ design + weights

    slopes = np.zeros(terms.shape[1])
    for _ in range(2):
        scales = np.sqrt(CENSORING_PRIOR_VARIANCE + np.minimum(slopes**2, 1))
        design = np.c_[terms * scales, np.ones(len(terms))]
        weights = optimize.minimize(loss, np.zeros_like(design[0]), method="L-BFGS-B", jac=True).x
        slopes = weights[:-1] * scales
    return special.expit(offsets + design @ weights)


class Censoring:
    """The censoring weights of a cohort. All are (person, step), and 0 where nothing is known."""

    def __init__(self, data: Trajectories, states: np.ndarray) -> None:
        """`states` are what a Q function reads: (feature, person, step)."""
        self.data = data
        self.states = states
        begun = data.exists(str(data.schema.action)).cumsum() > 0
        self.actions = np.where(begun, data.in_force, 0.0)
        """The actions in force, with the first level in their place before the first decision."""
        terminal = data.schema.terminal
        self._survived = data.decisions & (data.known[terminal] == 0 if terminal else True)

    def _terms(self, cells: np.ndarray, lags: Lags, most: int) -> np.ndarray:
        """The recorded past at the marked cells, (row, term), with at most so many optional."""
        person, step = np.nonzero(cells)

        def latest_and_mean(values: np.ndarray, lag: int) -> np.ndarray:
            counts = (~np.isnan(values)).cumsum(1)
            means = np.nancumsum(values, 1) / np.where(counts, counts, np.nan)
            return np.where(step >= lag, np.stack([values, means])[:, person, step - lag], np.nan)

        # Adding zero times the actions keeps their blanks.
        schema = self.data.schema
        numbers = action_numbers(self.actions, schema)[not schema.dosed :]
        arms = [latest_and_mean(x + 0 * self.actions, lags[1]) for x in numbers]
        states = [latest_and_mean(values, lags[0]) for values in self.states]
        reward = latest_and_mean(self.data.rewards, lags[2])

        def optional() -> Iterator[np.ndarray]:
            yield from _quartile_steps(reward[0])
            latest = (_standardised(values) for values, _ in (reward, *states))
            for values, (arm, _) in product(filter(np.any, latest), arms):
                yield _standardised(arm) * values
            for values, _ in states:
                yield from _quartile_steps(values)

        terms = *np.vstack([reward, *arms, *states]), *islice(optional(), most)
        return np.column_stack([_standardised(term) for term in terms]).clip(-4, 4)

    def _weights(self, among: np.ndarray, kept: np.ndarray, lags: Lags) -> np.ndarray:
        """Weights that make the `kept` cells stand for all those `among`."""
        weights = (kept & among) * 1.0
        rates = weights.sum(0) / among.sum(0).clip(1)
        cells = among & (rates > 0) & (rates < 1)
        outcome = kept[cells]
        events = min(outcome.sum(), (~outcome).sum())
        if events >= MIN_CENSORING_EVENTS:
            optional = min(events // EVENTS_PER_CENSORING_TERM, MAX_CENSORING_TERMS)
            usual = rates[np.nonzero(cells)[1]]
            fitted = _calibrated(self._terms(cells, lags, optional), special.logit(usual), outcome)
            relative = usual / fitted.clip(1e-12)
            most = allowance(MAX_CENSORING_WEIGHT)
            if relative[outcome].max() > most:
                shortcut(f"Some weights for dropout and missing records were clipped at {most}.")
            weights[cells] *= np.minimum(relative, most)
        return weights * among.sum(0) / weights.sum(0).clip(1e-12)

    def _by_ending(self, among: np.ndarray, kept: np.ndarray, lags: Lags) -> np.ndarray:
        """`_weights`, with the cells that ended the process apart from the rest."""
        ends = self.data.ends
        return self._weights(among & ends, kept, lags) + self._weights(among & ~ends, kept, lags)

    @cached_property
    def decided(self) -> np.ndarray:
        """For each decision, how many people it stands for whose record stops at that state."""
        data = self.data
        arrived = data.followed & (data.ends.cumsum(1) == data.ends)
        return self._weights(arrived, data.decisions, (0, 1, 1))

    @cached_property
    def acted(self) -> np.ndarray:
        """Weights for the recorded actions. A skipped visit is told by the step before, and a
        blank action by that visit's state too."""
        known = ~np.isnan(self.actions)
        came = self.data.decisions & (self.data.present | known)
        for_visits = self._by_ending(self.data.decisions, came, (1, 1, 1))
        return for_visits * self._by_ending(came, known, (0, 1, 1))

    def of_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """Weights for the decisions whose action and reward were both recorded."""
        return self.acted * self._by_ending(self.acted > 0, ~np.isnan(rewards), (0, 0, 1))

    @cached_property
    def stayed(self) -> np.ndarray:
        """For each survivor who was seen again, how many survivors they stand for."""
        again = self.data.followed & ~self.data.last_rows
        # A reward that is recorded at the next visit would give away who left.
        left = self._survived & ~again & again.any(0)
        late = 2 * np.isnan(self.data.rewards[left]).sum() > left.sum()
        return self._weights(self._survived, again, (0, 0, int(late)))

    @property
    def continued(self) -> np.ndarray:
        """Weights for the decisions whose action, and what came next, are both known."""
        # Where no survivor was seen again, the endings alone would say that everyone ends.
        informative = self.stayed.any(0) | ~self._survived.any(0)
        return self.acted * np.where(self.data.ends, informative, self.stayed)
