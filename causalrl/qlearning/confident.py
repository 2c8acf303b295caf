"""Safe policy improvement: departing from the behaviour policy only where a gain is sure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from causalrl._runtime.slices import spans
from causalrl.constants.work import CONFIDENT_POLICY_ROWS
from causalrl.engine.actions import restricted
from causalrl.policies.visit import Answer, Memory, Visit
from causalrl.qlearning.greedy import Greedy
from causalrl.qlearning.regression.basis import Expansion
from causalrl.storage.fields import saved_as

_NEVER = 1e9
"""A bar that no gain passes."""


@saved_as("confidence probability departures")
@dataclass(frozen=True)
class Improvement:
    """How a policy that was trained with `confidence` stands to the logged care."""

    confidence: float
    probability: float
    """The posterior probability that its value is above the logged care's."""
    departures: float
    """The share of the recorded decisions at which it departs from that care."""


@saved_as("errors bar")
@dataclass(frozen=True)
class PosteriorQ(Expansion):
    """A Q function with a posterior."""

    errors: np.ndarray
    """Draws of the weights' errors: (action or part, draw, term)."""
    bar: float
    """How many posterior SDs make a gain sure."""

    def _spread(self, errors: np.ndarray, usual: np.ndarray) -> np.ndarray:
        """The posterior SD of each action's gain, (action, row), from draws of the errors of Q's
        parts, (action or part, draw, row), and of the behaviour policy's value, (draw, row)."""
        draws = len(usual)
        if self.coding is None:
            gains = errors - usual
            return np.sqrt(np.einsum("adn,adn->an", gains, gains) / draws)
        # The parts are far fewer than the actions, so their covariance is the quicker way.
        parts = np.ascontiguousarray(np.concatenate([errors, usual[None]]).transpose(2, 0, 1))
        covariance = (parts @ parts.swapaxes(1, 2)).reshape(len(parts), -1) / draws
        contrasts = np.c_[self.coding, -np.ones(len(self.coding))]
        products = (contrasts[:, :, None] * contrasts[:, None]).reshape(len(contrasts), -1)
        return np.sqrt((products @ covariance.T).clip(min=0))

    def choose(
        self,
        terms: np.ndarray,
        behaviour: np.ndarray,
        allowed: np.ndarray,
        caution: float = 0.0,
        reach: float = 1.0,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Move probability from the behaviour policy to the best action that surely gains on it.

        With z an action's gain in posterior SDs, less the `caution`, the share that moves is
        reach * (1 - Φ(-z) / Φ(-bar)). That grows from none at the bar, since a jump would fall on
        other sides in other worlds.

        Args:
            terms: The basis at each state: (term, row).
            behaviour: The behaviour policy's probabilities: (action, row).
            allowed: The actions that may be taken: (action, row).

        Returns:
            The probabilities, (action, row); the share that moved, (row,); and draws of the error
            of the state's value, (row, draw).
        """
        behaviour = restricted(behaviour.T, allowed.T).T
        values = self.by_action(self.weights @ terms)
        errors = self.errors @ terms
        gains = values - (behaviour * values).sum(0)
        coding = np.eye(len(values)) if self.coding is None else self.coding
        behaviour_errors = np.einsum("an,adn->dn", coding.T @ behaviour, errors)
        spread = self._spread(errors, behaviour_errors)
        z = gains / (spread + 1e-12 * np.abs(values).max(0) + 1e-300) - caution
        sure = allowed & (z > self.bar) & (behaviour < 1 - 1e-9)
        moved = np.zeros(sure.shape)
        moved[sure] = -np.expm1(special.log_ndtr(-z[sure]) - special.log_ndtr(-self.bar))
        best = (moved * gains).argmax(0)
        rows = np.arange(len(best))
        share = reach * moved[best, rows]
        probabilities = behaviour * (1 - share)
        probabilities[best, rows] += share
        gain_errors = np.einsum("na,adn->dn", coding[best], errors) - behaviour_errors
        return probabilities, share, (behaviour_errors + gain_errors * share).T


def bar_for(confidence: float, evidence: float) -> float:
    """The posterior SDs that make a gain this sure. A gain needs the action to matter, which had
    even odds before the `evidence`, a log Bayes factor."""
    matters = special.expit(evidence)
    return float(special.ndtri(confidence / matters)) if matters > confidence else _NEVER


@saved_as("caution reach improvement", improvement=Improvement)
@dataclass(frozen=True, eq=False, repr=False)
class Confident(Greedy):
    """The behaviour policy, averaged over a person's worlds, except where a gain is sure.

    It has one Q model, of `PosteriorQ` functions on fair states that carry the behaviour policy.
    """

    caution: float = 0.0
    """Posterior SDs that a gain needs beyond its Q function's own bar."""
    reach: float = 1.0
    """The most of a decision that it takes from the behaviour policy."""
    improvement: Improvement | None = None

    def departures(self, visit: Visit, memory: Memory) -> Answer:
        """(row, action + 1): the probabilities, and then how much of them is a departure."""
        (result,), after = self._evaluate(visit, memory, 1)
        q = self.q_models[0].at(visit.step)
        sample = result.sample
        assert isinstance(q, PosteriorQ) and sample.behaviour is not None
        allowed = np.broadcast_to(result.permitted, result.values.shape)
        states, behaviour, permitted = (
            array.reshape(len(array), np.prod(array.shape[1:]))
            for array in (sample.features, sample.behaviour, allowed)
        )
        chunks = []
        for rows in spans(states.shape[1], CONFIDENT_POLICY_ROWS):
            terms = q.basis(states[:, rows])
            chosen = q.choose(
                terms, behaviour[:, rows], permitted[:, rows], self.caution, self.reach
            )
            chunks.append(np.vstack(chosen[:2]))
        table = np.hstack(chunks).reshape(-1, *allowed.shape[1:])
        # What the support constraint takes from the behaviour policy is a departure too.
        offered = restricted(sample.behaviour.transpose(1, 2, 0), visit.choices).transpose(2, 0, 1)
        table[-1] = 1 - (1 - table[-1]) * (offered * allowed).sum(0).round(12)
        return sample.average(table).T, after

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        table, memory = self.departures(visit, memory)
        return table[:, :-1], memory

    def diluted(self, kept: float, order: Sequence[int], limits: Sequence[float]) -> Confident:
        """The policy with smaller departures: it falls back on the behaviour policy."""
        return replace(self, reach=kept * self.reach)

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if not self.improvement:
            return notes
        return [
            f"departs from the logged care at {self.improvement.departures:.0%} of decisions",
            f"beats it with probability {self.improvement.probability:.2f}",
            *notes,
        ]
