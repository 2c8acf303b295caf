"""Policies that take the action with the highest Q value."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np
from scipy import special

from causalrl.data import Schema
from causalrl.errors import listing
from causalrl.kernels.choices import share_best
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Encoder, ObservedStates, Sample
from causalrl.policies.protocol import Certificate, CodedPolicy
from causalrl.policies.serving.gate import Gate, reads_the_past
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.source import Source
from causalrl.policies.visit import Memory, Visit
from causalrl.qlearning.basis import Expansion
from causalrl.qlearning.learners import Network, QFunction
from causalrl.qlearning.positivity import in_any_world
from causalrl.qlearning.support import SupportConstraint, permitted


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
        return self._ending + f", with {self.simulated:,} simulated decisions" * bool(
            self.simulated
        )

    @property
    def _ending(self) -> str:
        if self.horizon:
            ahead = f", looking at most {self.iterations} ahead" * self.stopped
            return f"a rule for each of {self.horizon} decisions{ahead}"
        if self.stopped:
            return f"looks {self.iterations} decisions ahead"
        return (
            f"{'converged' if self.converged else 'not converged'} after {self.iterations} "
            "iterations"
        )


@dataclass(frozen=True, eq=False)
class QModel:
    """A Q function with the encoder that feeds it."""

    encoder: Encoder
    q: QFunction
    guard: SupportConstraint | None
    convergence: Convergence
    later: Sequence[QFunction] = ()
    """After backward induction, those of the steps from 1. The last goes on for ever."""

    def at(self, step: int) -> QFunction:
        return self.later[min(step, len(self.later)) - 1] if step and self.later else self.q

    def values(
        self, visit: Visit, memory: Memory
    ) -> tuple[np.ndarray, np.ndarray | None, Sample, Memory]:
        """Q values and which actions may be taken, each (action, particle, person)."""
        if self not in visit.shared:
            sample, after = self.encoder.encode(visit, memory)
            states = sample.features.reshape(len(sample.features), -1)
            shape = sample.features.shape[1:]
            values, objections = self.at(visit.step)(states).reshape(-1, *shape), None
            if guard := self.guard:
                known = sample.known or visit.known
                violations = in_any_world(guard.violations, known, len(values), shape).reshape(
                    len(values), -1
                )
                objections = guard.objections(states, violations).reshape(values.shape)
            choices = visit.choices.T[:, None] if visit.schema.restricts else None
            visit.shared[self] = values, permitted(objections, choices), sample, after
        return visit.shared[self]


@dataclass(frozen=True)
class CapacityConstraint:
    """What keeps actions within their capacity: a price for each, the same for everyone."""

    limits: Sequence[float]
    prices: np.ndarray
    """(step, action), taken off the scores. The last step's go on for ever."""
    softness: Sequence[float]
    """By step. Scores this close share the action, so that a limit is met when many are tied."""
    shares: Sequence[float]
    """Each action's share of all decisions, in simulation."""


@dataclass(frozen=True)
class Dilution:
    """A share of every decision that goes to the constant policy."""

    share: float
    order: Sequence[int]
    """The actions, best first. Each gets what its capacity lets it, if it may be taken."""
    limits: Sequence[float]

    def probabilities(self, permitted: np.ndarray) -> np.ndarray:
        """Actions are on the first axis. The chances add up to the `share`, or less."""
        order, found = list(self.order), np.zeros(permitted.shape)
        room = (permitted.T * self.limits).T[order]
        found[order] = np.diff(room.cumsum(0).clip(max=1), axis=0, prepend=0)
        return self.share * found


@dataclass(frozen=True, eq=False, repr=False)
class Greedy(CodedPolicy):
    """The action with the best score: a weighted sum of critics, plus a bonus for each action.

    It decides for each of the first critic's particles, and averages the decisions.
    """

    schema: Schema = field()
    q_models: Sequence[QModel]
    weights: Sequence[float] = (1.0,)
    bonus: Sequence[float] | None = None
    certificate: Certificate | None = None
    shortcuts: Sequence[str] = ()
    capacity_constraint: CapacityConstraint | None = None
    dilution: Dilution | None = field(default=None, kw_only=True)
    _training_range: TrainingRange | None = field(default=None, kw_only=True)
    _source: Source | None = field(default=None, kw_only=True)
    softness: ClassVar[float] = 0.0
    """Above 0, the chances are a softmax of the scores."""

    @property
    def convergence(self) -> Convergence:
        return self.q_models[0].convergence

    @property
    def _fair(self) -> FairStates | None:
        return next((x.encoder for x in self.q_models if isinstance(x.encoder, FairStates)), None)

    @property
    def replays(self) -> int:
        return self._fair.particles if self._fair else 0

    @property
    def self_contained(self) -> bool:
        ours = (
            isinstance(x.encoder, FairStates | ObservedStates)
            and isinstance(x.q, Expansion | Network)
            for x in self.q_models
        )
        return all(ours) and (self._fair is None or self._fair.frozen.model.compiled)

    @cached_property
    def _mark(self) -> str:
        """Memories hold the encoders' work, so policies with the same ones can share them."""
        digest = hashlib.sha256(repr([critic.encoder.kind for critic in self.q_models]).encode())
        for _, values in sorted(self._fair.frozen.parameters.items()) if self._fair else ():
            digest.update(values.numpy().tobytes())
        return digest.hexdigest()[:16]

    def _serving_gate(self) -> Gate:
        return Gate(
            self.schema,
            self._training_range,
            remembers=self._remembers,
            carried=self.schema.states,
            horizon=self.convergence.horizon,
            model=self._fair.frozen.model if self._fair else None,
        )

    @cached_property
    def _remembers(self) -> bool:
        """All do, but a baseline that tells neither the steps nor the last action apart."""
        critic = self.q_models[0]
        if (
            not isinstance(critic.encoder, ObservedStates)
            or self.softness
            or self.capacity_constraint
        ):
            return True
        violations = critic.guard.violations if critic.guard else ()
        staged = critic.encoder.stages > 1 or critic.later or self.schema.horizon
        return bool(staged) or reads_the_past(
            self.schema, *(violation.condition for violation in violations)
        )

    @staticmethod
    def _own(memory: Memory, critic: int) -> Memory:
        start = f"{critic}."
        return {k[2:]: x for k, x in (memory or {}).items() if k.startswith(start)} or None

    @staticmethod
    def _kept(memories: Sequence[Memory]) -> Memory:
        kept = {f"{k}.{key}": x for k, own in enumerate(memories) for key, x in (own or {}).items()}
        return kept or None

    def scores(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Sample, Memory]:
        """(action, particle, person), and minus infinity where an action may not be taken."""
        found = [
            critic.values(visit, self._own(memory, k)) for k, critic in enumerate(self.q_models)
        ]
        _, allowed, sample, _ = found[0]
        weighted = (x[0] if w == 1 else w * x[0] for w, x in zip(self.weights, found, strict=True))
        values = reduce(np.add, weighted)
        if self.bonus is not None:
            values = values + np.reshape(self.bonus, (-1, 1, 1))
        if allowed is not None:
            values = np.where(allowed, values, -np.inf)
        return values, sample, self._kept([x[3] for x in found])

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        scores, sample, memory = self.scores(visit, memory)
        softness = self.softness
        if capacity_constraint := self.capacity_constraint:
            step = min(visit.step, len(capacity_constraint.prices) - 1)
            scores, softness = (
                scores - capacity_constraint.prices[step, :, None, None],
                capacity_constraint.softness[step],
            )
        scores, chosen = np.require(scores, float, ["C", "W"]), np.empty(scores.shape)
        if not share_best(scores.reshape(len(scores), -1), chosen.reshape(len(scores), -1)):
            raise ArithmeticError("The Q function gave a value that is not finite.")
        chosen = special.softmax(scores / softness, 0) if softness else chosen
        if self.dilution:
            lot = self.dilution.probabilities(np.isfinite(scores))
            chosen = lot + (1 - lot.sum(0)) * chosen
        return sample.average(chosen).T, memory

    def diluted(self, kept: float, order: Sequence[int], limits: Sequence[float]) -> Greedy:
        """With only this share of what it decides now left to it."""
        own = 1 - self.dilution.share if self.dilution else 1.0
        return replace(self, dilution=Dilution(1 - kept * own, order, limits))

    def _kind(self) -> str:
        first, kind = self.q_models[0].encoder, "your preprocessor's features"
        if not any(self.weights):
            best = listing([self.schema.actions[int(np.argmax(self.bonus or 0))]])
            alike = (
                "the same chances for everyone" if self.capacity_constraint else f"always {best}"
            )
            return alike + ", where the guard lets it" * bool(self.q_models[0].guard)
        if self._fair:
            kind = f"fair states of {self.schema.worlds} worlds"
        elif isinstance(first, ObservedStates):
            kind = "states and attributes" if first.aware else "states alone"
        return f"FQI on {kind}"

    def _notes(self) -> list[str]:
        notes, promise = [], self.certificate
        if capacity_constraint := self.capacity_constraint:
            each = zip(
                self.schema.actions,
                capacity_constraint.shares,
                capacity_constraint.limits,
                strict=True,
            )
            notes += [f"{a!r} at {x:.1%} of decisions, of {m:.1%}" for a, x, m in each if m < 1]
        if mixed := self.dilution:
            notes.append(f"{mixed.share:.0%} of each decision goes to the best constant policy")
        if promise:
            notes.append(
                f"unfairness within {promise.budget:g} with probability {promise.probability:.2f}"
            )
        return notes + ["its certificate is withheld"] * (promise is not None and not promise)

    def __repr__(self) -> str:
        parts = self._kind(), f"actions {listing(self.schema.actions)}", repr(self.convergence)
        return f"<Policy: {'; '.join([*parts, *self._notes()])}>"
