"""A policy that departs from the logged care only where it is sure of a gain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from causalrl.engine.layers import restricted
from causalrl.policies.visit import Memory, Visit
from causalrl.qlearning.basis import Expansion
from causalrl.qlearning.greedy import Greedy

_ROWS, _NEVER = 2_000, 1e9


@dataclass(frozen=True)
class Improvement:
    """How a policy that was trained with `confidence` stands to the logged care."""

    confidence: float
    probability: float
    """The posterior probability that its value is above the logged care's."""
    departures: float
    """The share of the recorded decisions at which it departs from that care."""


@dataclass(frozen=True)
class PosteriorQ(Expansion):
    """A Q function with draws of its weights' errors, (action, draw, term)."""

    errors: np.ndarray
    bar: float
    """How many posterior SDs make a gain sure."""

    def choose(
        self,
        terms: np.ndarray,
        care: np.ndarray,
        allowed: np.ndarray,
        caution: float = 0.0,
        reach: float = 1.0,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The care's chances, moved to the best action that is sure enough to gain on them.

        The share that moves grows from none at the bar to `reach` at certainty, since a jump
        would fall on other sides in other worlds. It returns the chances, (action, row), that
        share, and the errors of the state's worth, (row, draw).
        """
        care = restricted(care.T, allowed.T).T
        values, flat = self.weights @ terms, self.errors.reshape(-1, len(terms))
        errors = (flat @ terms).reshape(len(values), -1, terms.shape[1])
        gains, usual = values - (care * values).sum(0), np.einsum("an,adn->dn", care, errors)
        errors -= usual
        spread = np.sqrt(np.einsum("adn,adn->an", errors, errors) / errors.shape[1])
        scores = gains / (spread + 1e-12 * np.abs(values).max(0) + 1e-300) - caution
        sure = allowed & (scores > self.bar) & (care < 1 - 1e-9)
        moved = np.zeros(sure.shape)
        moved[sure] = -np.expm1(special.log_ndtr(-scores[sure]) - special.log_ndtr(-self.bar))
        best, rows = (moved * gains).argmax(0), np.arange(terms.shape[1])
        probabilities = care * (1 - (share := reach * moved[best, rows]))
        probabilities[best, rows] += share
        return probabilities, share, usual.T + errors[best, :, rows] * share[:, None]


def bar_for(confidence: float, evidence: float) -> float:
    """A gain needs the action to matter, which had even odds before this log Bayes factor."""
    matters = special.expit(evidence)
    return float(special.ndtri(confidence / matters)) if matters > confidence else _NEVER


@dataclass(frozen=True, eq=False, repr=False)
class Confident(Greedy):
    """Its critic is `PosteriorQ`, and its fair states carry the care, averaged over worlds."""

    caution: float = 0.0
    """Posterior SDs that a gain needs beyond its Q function's own bar."""
    reach: float = 1.0
    """The most of a decision that it takes from the care."""
    improvement: Improvement | None = None

    def departures(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        """The action's probabilities, and in a last column how much of them is a departure."""
        (critic,) = self.q_models
        _, allowed, sample, after = critic.values(visit, self._own(memory, 0))
        q, care = critic.at(visit.step), sample.care
        assert isinstance(q, PosteriorQ) and care is not None and sample.care is not None
        states, shape = sample.features.reshape(len(sample.features), -1), care.shape[1:]
        allowed = np.broadcast_to(True if allowed is None else allowed, care.shape)
        care, allowed = (x.reshape(len(x), -1) for x in (care, allowed))
        found = np.empty((len(care) + 1, care.shape[1]))
        for rows in (slice(k, k + _ROWS) for k in range(0, care.shape[1], _ROWS)):
            given = q.basis(states[:, rows]), care[:, rows], allowed[:, rows]
            found[:-1, rows], found[-1, rows], _ = q.choose(*given, self.caution, self.reach)
        # What the guard takes from the care is a departure too.
        offered = restricted(sample.care.transpose(1, 2, 0), visit.choices).reshape(-1, len(care)).T
        found[-1] = 1 - (1 - found[-1]) * (offered * allowed).sum(0).round(12)
        return sample.average(found.reshape(-1, *shape)).T, self._kept([after])

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        found, memory = self.departures(visit, memory)
        return found[:, :-1], memory

    def diluted(self, kept: float, order: Sequence[int], limits: Sequence[float]) -> Confident:
        """It falls back on the care, and not on a constant."""
        return replace(self, reach=kept * self.reach)

    def _notes(self) -> list[str]:
        if not (found := self.improvement):
            return super()._notes()
        return [
            f"departs from the logged care at {found.departures:.0%} of decisions",
            f"beats it with probability {found.probability:.2f}",
            *super()._notes(),
        ]
