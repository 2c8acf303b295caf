"""Policies that take the action with the highest Q value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from causalrl.data.conditions import variables_of
from causalrl.errors import listing
from causalrl.kernels.choices import greedy_probabilities
from causalrl.policies.fair_states import FairStates
from causalrl.policies.learnt import LearntPolicy
from causalrl.policies.preprocessor import Encoder, ObservedStates, Sample
from causalrl.policies.serving.gate import Gate, reads_the_past
from causalrl.policies.visit import Answer, Memory, Visit
from causalrl.qlearning.positivity import PositivityViolation, in_any_world
from causalrl.qlearning.regression.basis import Basis, Expansion
from causalrl.qlearning.regression.learners import Network, QFunction
from causalrl.qlearning.support import DoseSupport, SupportConstraint, permitted
from causalrl.storage.fields import saved_as

saved_as("centre axes low high curved knots pairs")(Basis)
saved_as("basis weights coding", basis=Basis)(Expansion)
saved_as("centre spread layers")(Network)
saved_as("action condition words")(PositivityViolation)
saved_as("logits threshold voids=violations", logits=Expansion, violations=PositivityViolation)(
    SupportConstraint
)
saved_as("bounds doses", bounds=Expansion)(DoseSupport)

SavedQ = Expansion | Network
"""The Q functions that are data, and not the user's code."""


@saved_as("converged changes stopped horizon simulated")
@dataclass(frozen=True)
class Convergence:
    """How fitted Q-iteration ended. `changes` are in units of the range of possible values."""

    converged: bool
    changes: Sequence[float]
    stopped: bool = False
    """Whether it was stopped early, because looking further ahead did worse in simulation."""
    horizon: int | None = None
    """The number of decisions, if it was backward induction."""
    simulated: int = 0
    """How many decisions from the model it learnt from, beside the recorded ones."""

    @property
    def iterations(self) -> int:
        return len(self.changes)

    def __repr__(self) -> str:
        if self.horizon:
            text = f"a rule for each of {self.horizon} decisions"
            if self.stopped:
                text += f", looking at most {self.iterations} ahead"
        elif self.stopped:
            text = f"looks {self.iterations} decisions ahead"
        else:
            text = f"{'' if self.converged else 'not '}converged after {self.iterations} iterations"
        if self.simulated:
            text += f", with {self.simulated:,} simulated decisions"
        return text


class QValues(NamedTuple):
    """What a Q model makes of one visit."""

    values: np.ndarray
    """(action, particle, person)."""
    permitted: Any
    """Which actions may be taken, in a shape that broadcasts to the values; True if all may."""
    sample: Sample
    memory: Memory


@saved_as(
    "states=encoder q later guard convergence",
    encoder=Encoder,
    q=SavedQ,
    later=SavedQ,
    guard=SupportConstraint,
    convergence=Convergence,
)
@dataclass(frozen=True, eq=False)
class QModel:
    """A Q function, with the encoder that feeds it and the support constraint on its actions."""

    encoder: Encoder
    q: QFunction
    guard: SupportConstraint | None
    convergence: Convergence
    later: Sequence[QFunction] = ()
    """After backward induction, the Q functions of the steps from 1. The last goes on for ever."""

    def at(self, step: int) -> QFunction:
        """The Q function of a step."""
        return (self.q, *self.later)[min(step, len(self.later))]

    def values(self, visit: Visit, memory: Memory) -> QValues:
        """The Q values at a visit. Policies that share this model work them out once."""
        if self not in visit.shared:
            sample, after = self.encoder.encode(visit, memory)
            shape = sample.features.shape[1:]
            states = sample.features.reshape(-1, np.prod(shape))  # There may be no features.
            values = self.at(visit.step)(states).reshape(-1, *shape)
            objections = None
            if self.guard:
                known = sample.known or visit.known
                entered = in_any_world(self.guard.violations, known, len(values), shape)
                objections = self.guard.objections(states, entered.reshape(len(values), -1))
                objections = objections.reshape(values.shape)
            allowed = permitted(
                objections, visit.choices.T[:, None] if visit.schema.restricts else None
            )
            visit.shared[self] = QValues(
                values, True if allowed is None else allowed, sample, after
            )
        return visit.shared[self]


@saved_as("limits prices=multipliers softness shares")
@dataclass(frozen=True)
class CapacityConstraint:
    """Limits on the actions' shares, met by Lagrange multipliers that are the same for everyone."""

    limits: Sequence[float]
    """Each action's largest share."""
    multipliers: np.ndarray
    """The multipliers, (step, action), taken off the scores. The last step's go on for ever."""
    softness: Sequence[float]
    """The softmax temperature, by step. Scores this close share the action, so that a limit is met
    when many are tied."""
    shares: Sequence[float]
    """Each action's share of all decisions, in simulation."""


@saved_as("share order limits")
@dataclass(frozen=True)
class Dilution:
    """A share of every decision that goes to the constant policy (Altman 1999)."""

    share: float
    order: Sequence[int]
    """The actions, best first. Each gets what its capacity lets it, if it may be taken."""
    limits: Sequence[float]

    def probabilities(self, permitted: np.ndarray) -> np.ndarray:
        """The constant policy's part, (action, ...), which adds up to the `share`, or less."""
        order = list(self.order)
        room = (permitted.T * self.limits).T[order]
        probabilities = np.zeros(permitted.shape)
        probabilities[order] = np.diff(room.cumsum(0).clip(max=1), axis=0, prepend=0)
        return self.share * probabilities


@saved_as(
    "critics=q_models weights bonus shortcuts ration=capacity_constraint dilution",
    q_models=QModel,
    capacity_constraint=CapacityConstraint,
    dilution=Dilution,
)
@dataclass(frozen=True, eq=False)
class Greedy(LearntPolicy):
    """The permitted action with the best score, Σ weight * Q(state, action) + bonus(action).

    It decides for each of the first Q model's particles, and averages the decisions. Its memory
    holds each Q model's arrays, with the model's position before their keys, as in `0.pain`.
    """

    q_models: Sequence[QModel]
    weights: Sequence[float] = (1.0,)
    """One for each Q model."""
    bonus: Sequence[float] | None = None
    """One for each action."""
    shortcuts: Sequence[str] = ()
    capacity_constraint: CapacityConstraint | None = None
    dilution: Dilution | None = None

    softness = 0.0
    """Above 0, the probabilities are a softmax of the scores, at this temperature."""

    @property
    def convergence(self) -> Convergence:
        """How fitted Q-iteration ended."""
        return self.q_models[0].convergence

    @property
    def _fair(self) -> FairStates | None:
        return next((x.encoder for x in self.q_models if isinstance(x.encoder, FairStates)), None)

    @property
    def _user_code(self) -> str:
        for q_model in self.q_models:
            if not isinstance(q_model.encoder, FairStates | ObservedStates):
                return "This policy's preprocessor"
            if not isinstance(q_model.q, SavedQ):
                return "This policy's Q function"
        return ""

    @property
    def self_contained(self) -> bool:
        return not self._user_code and (not self._fair or self._fair.frozen.model.compiled)

    @cached_property
    def _mark(self) -> str:
        """Memories hold the encoders' work, so policies with the same ones can share them."""
        return self._digest(repr([q_model.encoder.kind for q_model in self.q_models]))

    def _serving_gate(self) -> Gate:
        return self._gate(
            remembers=self._remembers, carried=self.schema.states, horizon=self.convergence.horizon
        )

    @cached_property
    def _remembers(self) -> bool:
        """Whether the past matters. It does to all but a baseline that tells neither the steps nor
        the last action apart."""
        first = self.q_models[0]
        violations = first.guard.violations if first.guard else ()
        return bool(
            not isinstance(first.encoder, ObservedStates)
            or first.encoder.stages > 1
            or first.later
            or self.schema.horizon
            or self.softness
            or self.capacity_constraint
            or reads_the_past(self.schema, variables_of(*(x.condition for x in violations)))
        )

    @staticmethod
    def _own(memory: Memory, position: int) -> Memory:
        """The part of the memory that belongs to one Q model."""
        prefix = f"{position}."
        return {k[2:]: x for k, x in (memory or {}).items() if k.startswith(prefix)} or None

    def _evaluate(self, visit: Visit, memory: Memory, count: int) -> tuple[list[QValues], dict]:
        """The values of the first so many Q models, and the next memory of them all."""
        results = []
        after: dict = {}
        for position, q_model in enumerate(self.q_models[:count]):
            result = q_model.values(visit, self._own(memory, position))
            results.append(result)
            after |= {f"{position}.{key}": x for key, x in (result.memory or {}).items()}
        return results, after

    def scores(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Sample, Memory]:
        """The scores, the first Q model's sample, and the next memory.

        Scores are (action, particle, person), and minus infinity where an action is not permitted.
        """
        results, after = self._evaluate(visit, memory, len(self.q_models))
        pairs = zip(self.weights, results, strict=True)
        scores = reduce(np.add, (q.values if w == 1 else w * q.values for w, q in pairs))
        if self.bonus is not None:
            scores = scores + np.reshape(self.bonus, (-1, 1, 1))
        first = results[0]
        if first.permitted is not True:
            scores = np.where(first.permitted, scores, -np.inf)
        return scores, first.sample, after or None

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        """The argmax or softmax of the scores less any multipliers, diluted, and then averaged
        over the particles."""
        scores, sample, memory = self.scores(visit, memory)
        softness = self.softness
        capacity = self.capacity_constraint
        if capacity:
            step = min(visit.step, len(capacity.multipliers) - 1)
            scores = scores - capacity.multipliers[step, :, None, None]
            softness = capacity.softness[step]
        scores = np.require(scores, float, ["C", "W"])
        chosen = np.empty(scores.shape)
        if not greedy_probabilities(
            scores.reshape(len(scores), -1), chosen.reshape(len(scores), -1)
        ):
            raise ArithmeticError("The Q function gave a value that is not finite.")
        if softness:
            chosen = special.softmax(scores / softness, 0)
        if self.dilution:
            constant = self.dilution.probabilities(np.isfinite(scores))
            chosen = constant + (1 - constant.sum(0)) * chosen
        return sample.average(chosen).T, memory

    @property
    def is_constant(self) -> bool:
        """Whether no Q model counts, so that only the constraints tell people apart."""
        return not any(self.weights)

    def diluted(self, kept: float, order: Sequence[int], limits: Sequence[float]) -> Greedy:
        """The policy with only the share `kept` of what it decides now. See `Dilution`."""
        if self.dilution:
            kept *= 1 - self.dilution.share
        return replace(self, dilution=Dilution(1 - kept, order, limits))

    def _kind(self) -> str:
        """What sort of policy it is, in words."""
        first = self.q_models[0]
        if self.is_constant:
            best = listing([self.schema.actions[np.argmax(self.bonus or 0)]])
            rule = "the same chances for everyone" if self.capacity_constraint else f"always {best}"
            return f"{rule}, where the guard lets it" if first.guard else rule
        if self._fair:
            words = f"FQI on fair states of {self.schema.worlds} worlds"
            if len(self.weights) > 1:
                words += f", moved {self.weights[1]:.0%} of the way to the unconstrained dose"
            return words + ", drawn toward the best single dose" * (self.bonus is not None)
        if isinstance(first.encoder, ObservedStates):
            return "FQI on states and attributes" if first.encoder.aware else "FQI on states alone"
        return "FQI on your preprocessor's features"

    def _notes(self) -> list[str]:
        """What its description says of capacity and dilution."""
        notes = []
        capacity = self.capacity_constraint
        if capacity:
            each = zip(self.schema.actions, capacity.shares, capacity.limits, strict=True)
            notes = [
                f"{action!r} at {share:.1%} of decisions, of {limit:.1%}"
                for action, share, limit in each
                if limit < 1
            ]
        if self.dilution:
            notes.append(
                f"{self.dilution.share:.0%} of each decision goes to the best constant policy"
            )
        return notes

    def __repr__(self) -> str:
        notes = self._notes()
        if self.certificate:
            notes.append(
                f"unfairness within {self.certificate.budget:g} with probability "
                f"{self.certificate.probability:.2f}"
            )
        elif self.certificate is not None:
            notes.append("its certificate is withheld")
        parts = self._kind(), self.schema.actions_in_words, repr(self.convergence)
        return f"<Policy: {'; '.join([*parts, *notes])}>"

    def _display_title(self) -> str:
        return f"Policy: {self._kind()}"

    def _display_rows(self) -> list[tuple[str, str]]:
        actions, *others = super()._display_rows()
        rows = [actions, ("Training", repr(self.convergence))]
        notes = self._notes()
        if notes:
            rows.append(("Decisions", "; ".join(notes)))
        return rows + others
