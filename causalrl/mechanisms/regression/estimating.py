"""The estimating equations of a default regression's anchors, with their slopes and errors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from causalrl._runtime.parallel import end_to_end
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data.schema import TIME
from causalrl.mechanisms.regression.balance import NormalScores, by_person, moment_covariance
from causalrl.mechanisms.regression.form import Form
from causalrl.mechanisms.regression.gauss_newton import Rows
from causalrl.mechanisms.regression.likelihood import modelled_rows
from causalrl.mechanisms.regression.moments import Moments, Transform
from causalrl.mechanisms.regression.terms import Term
from causalrl.model.bound import FittedRows

_SAMPLE_ROWS = 6_000


def _mass(rows: Rows) -> np.ndarray:
    return np.ones(len(rows)) if rows.mass is None else rows.mass.numpy()


@dataclass(frozen=True)
class AnchorEquations:
    """g = Σ over rows of h · (f(y) - E[f(y) | parents]), at and around the posterior's `mode`."""

    moments: Moments
    mode: np.ndarray
    group: np.ndarray
    """Each row's world."""
    period: np.ndarray | None
    """Each row's, numbered from 0, if people entered at different times."""
    is_state: bool
    is_reward: bool

    @cached_property
    def _terms(self) -> list[Term]:
        return self.moments.regression.predictors["location"].terms

    @cached_property
    def anchors(self) -> np.ndarray:
        return np.flatnonzero([term.anchored for term in self._terms])

    @cached_property
    def _of_groups(self) -> np.ndarray:
        return np.array([bool(self._terms[k].attributes) for k in self.anchors])

    @cached_property
    def _transforms(self) -> list[tuple[Transform, np.ndarray]]:
        """Each f, and the moments that use it. A state's gaps go by rank, as decisions do."""
        ranked = self._of_groups & self.is_state | (not self.is_reward)
        scores = NormalScores.of(self.moments.rows.value.numpy())
        pairs: list[tuple[Transform, np.ndarray]] = [(scores, ranked), (np.asarray, ~ranked)]
        return [(transform, own) for transform, own in pairs if own.any()]

    def _residuals(self, moments: Moments, weights: np.ndarray) -> np.ndarray:
        """(moment, row)."""
        found = np.empty((len(self.anchors), len(moments.rows)))
        for transform, own in self._transforms:
            found[own] = moments.residuals(weights, transform)
        return found

    @cached_property
    def _recorded(self) -> np.ndarray:
        chunks = (replace(self.moments, rows=rows) for rows in self.moments.rows.chunks())
        return np.hstack([self._residuals(chunk, self.mode) for chunk in chunks])

    @cached_property
    def _instruments(self) -> np.ndarray:
        """h: (moment, row). On a calendar, actions are compared within each period."""
        terms = dict.fromkeys(self._terms[k] for k in self.anchors)
        columns = np.vstack([self.moments.design.basis("by", term.by) for term in terms])
        mass, common = _mass(self.moments.rows), columns[~self._of_groups]
        # What all groups miss alike must not pass for a gap, however unequal their sizes.
        gaps = columns[self._of_groups]
        slopes = np.linalg.lstsq(common * mass @ common.T, common * mass @ gaps.T)[0]
        columns[self._of_groups] = gaps - slopes.T @ common
        if self.period is None:
            return columns
        for k in np.flatnonzero(~self._of_groups)[1:]:
            means = np.bincount(self.period, columns[k] * mass) / np.bincount(self.period, mass)
            columns[k] -= means[self.period]
        return columns

    @property
    def _person(self) -> np.ndarray:
        assert self.moments.rows.person is not None
        return self.moments.rows.person

    @cached_property
    def _sample(self) -> tuple[Moments, np.ndarray, np.ndarray]:
        """The rows on which slopes are measured: their moments, places, and inverse chances.

        They are whole people's, and as many from each group as it can give.
        """
        sizes, most = np.bincount(self.group), allowance(_SAMPLE_ROWS)
        share = most / np.count_nonzero(sizes) / sizes.clip(1)
        probabilities = share.clip(max=1)[self.group]
        if len(probabilities) <= most:
            return self.moments, np.arange(len(probabilities)), np.ones(len(probabilities))
        shortcut(f"The calibration to the records took its slopes from about {most:,} rows.")
        lots = np.random.default_rng(0).random(self._person.max() + 1)[self._person]
        places = np.flatnonzero(lots <= np.maximum(probabilities, lots.min()))
        rows = self.moments.rows.take(torch.from_numpy(places))
        return replace(self.moments, rows=rows), places, 1 / probabilities[places]

    @cached_property
    def _sampled_instruments(self) -> np.ndarray:
        _, places, counts = self._sample
        return (self._instruments * _mass(self.moments.rows))[:, places] * counts

    def score_covariance(self) -> np.ndarray:
        """The filling of the sandwich: Σ over people of their scores' outer product."""
        moments, places, counts = self._sample
        scores = moments.scores(self.mode) * _mass(moments.rows) * np.sqrt(counts)
        sums = by_person(scores, self._person[places])
        sums -= sums.mean(1, keepdims=True)
        return sums @ sums.T

    @cached_property
    def prior_precision(self) -> np.ndarray:
        return torch.cat(list(self.moments.regression.prior_scales.values())).numpy() ** -2.0

    @cached_property
    def covariance(self) -> np.ndarray:
        """V."""
        mass = _mass(self.moments.rows)
        return moment_covariance(self._instruments, self._recorded, mass, self._person)

    @cached_property
    def _unsampled(self) -> np.ndarray:
        """What g has at the mode beyond the sample's estimate of it."""
        everyone = (self._instruments * self._recorded) @ _mass(self.moments.rows)
        return everyone - self._sampled(self.mode)

    def _sampled(self, weights: np.ndarray) -> np.ndarray:
        return (self._sampled_instruments * self._residuals(self._sample[0], weights)).sum(1)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return self._sampled(weights) + self._unsampled

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        """Minus the derivative of g: (moment, weight)."""
        found = np.empty((len(self.anchors), len(weights)))
        for transform, own in self._transforms:
            gradients = self._sample[0].mean_gradients(weights, transform)
            found[own] = self._sampled_instruments[own] @ gradients.T
        return found


def estimating_equations(
    form: Form, fitted: FittedRows, mode: np.ndarray
) -> Iterator[tuple[slice, AnchorEquations]]:
    """Those of each of a form's regressions, with its span of the `mode`."""
    parents = dict(fitted.parents)
    if fitted.periods is not None:
        parents[TIME] = torch.from_numpy(fitted.periods)
    weights = torch.ones_like(fitted.value) if fitted.weights is None else fitted.weights
    everyone = Rows(parents, fitted.value, weights, person=fitted.people)
    roles = fitted.node in fitted.schema.states, fitted.node == fitted.schema.reward
    sizes = (sum(map(len, x.prior_scales.values())) for x in form.regressions)
    for k, span in enumerate(end_to_end(sizes)):
        rows = modelled_rows(form, k, everyone)
        if len(rows) and np.ptp(rows.value.numpy()):
            period = None
            if fitted.periods is not None:
                period = np.unique(rows.parents[TIME].numpy(), return_inverse=True)[1]
            moments = Moments(form, form.regressions[k], rows)
            yield (
                span,
                AnchorEquations(moments, mode[span], fitted.groups[rows.person], period, *roles),
            )
