"""Policies in the loop: asking them in every world, and the layers that let them act."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.data.schema import TIME
from causalrl.engine.actions import behaviour_actions, behaviour_probabilities, sample_actions
from causalrl.engine.dosing import behaviour_prescriptions
from causalrl.engine.layers import Decide
from causalrl.engine.prescriptions import padded, quantile
from causalrl.engine.step import Layer, Message
from causalrl.engine.worlds import Worlds, in_order
from causalrl.model.model import Model
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, as_table, respond
from causalrl.policies.visit import Memory, Visit, remembered, shown_columns


class PolicyRunner:
    """Asks policies at every step of one run, and keeps each world's memory.

    With `data` and `gaps`, the real world is the records, and what is blank in them is blank in
    every world. Otherwise it is the model's. Answers are a list with an array for each policy:
    (draw, world, person, action). Doses are spread over the candidates, unless they are asked for
    `exact`, as prescriptions.
    """

    simulated = False
    """Whether the real world is the model's even so, and only takes the records' blanks."""

    def __init__(
        self, policies: Sequence[Policy], data: Trajectories | None = None, *, gaps: bool = True
    ) -> None:
        self.policies = policies
        self.data = data
        self.gaps = gaps
        self._memories: dict[tuple[bool, int], Memory] = {}
        self._real_step = -1

    def visit(self, worlds: Worlds, others: bool) -> Visit:
        """The real world or the other ones, with rows that are (draw, world, person) flattened."""
        data = self.data
        schema = worlds.schema
        action = str(schema.action)
        records = {}
        if data is not None and self.gaps and worlds.step < data.steps:
            recorded = Visit.recorded(data, worlds.people, worlds.step)
            if not others and not self.simulated:
                return recorded
            records = {**recorded.values, action: recorded.previous_action}
        shape = len(worlds.draws), worlds.n_others if others else 1, len(worlds)
        tensors = worlds.factual | worlds.others if others else worlds.factual

        def flat(name: str, lag: int = 0) -> np.ndarray:
            values = tensors[name, lag].numpy() if (name, lag) in tensors else np.nan
            blank = np.isnan(records.get(name, 0))
            if blank.any():
                values = np.where(blank, np.nan, values)
            return np.broadcast_to(values, shape).flatten()

        if data is None:
            people = np.arange(len(worlds.draws) * len(worlds)).reshape(-1, 1, len(worlds))
            ids = np.broadcast_to(people, shape).ravel()
        else:
            ids = data.ids[worlds.people]
        values = {name: flat(name) for name in shown_columns(schema)}
        return Visit(schema, worlds.step, ids, flat(TIME), values, flat(action, 1))

    def _ask(self, worlds: Worlds, others: bool) -> list[np.ndarray]:
        visit = None
        answers = []
        for k, policy in enumerate(self.policies):
            if isinstance(policy, LoggedCare):  # Each draw has its own, which knows no blanks.
                behaviour = (
                    behaviour_prescriptions if worlds.schema.dosed else behaviour_probabilities
                )
                answers.append(behaviour(worlds, others=others))
                continue
            visit = visit or replace(self.visit(worlds, others), passing=True)
            kept = None if worlds.kept is None else np.tile(worlds.kept, len(visit) // len(worlds))
            memory = remembered(self._memories.get((others, k)), kept)
            answer, self._memories[others, k] = respond(policy, visit, memory)
            count = worlds.n_others if others else 1
            answers.append(answer.reshape(-1, count, len(worlds), answer.shape[1]))
        return answers

    def _shaped(self, answers: list[np.ndarray], worlds: Worlds, exact: bool) -> list[np.ndarray]:
        pairs = zip(answers, self.policies, strict=True)
        return answers if exact else [as_table(x, policy, worlds.schema) for x, policy in pairs]

    def real(self, worlds: Worlds, *, exact: bool = False) -> list[np.ndarray]:
        """The answers in the real world, which is asked about once at each step. A recorded history
        is the same in every draw, so that axis has length one."""
        if self._real_step != worlds.step:
            self._real = self._ask(worlds, False)
            self._real_step = worlds.step
        return self._shaped(self._real, worlds, exact)

    def branch(self, worlds: Worlds) -> PolicyRunner:
        """A runner for simulated futures of the recorded people, one in each of the worlds' draws.

        It has this one's answers at the step in hand, and what the policies then remember.
        """
        branch = PolicyRunner(self.policies)
        branch._real = self.real(worlds, exact=True)
        branch._real_step = worlds.step
        rows = np.tile(np.arange(len(worlds)), len(worlds.draws))
        branch._memories = {key: remembered(x, rows) for key, x in self._memories.items()}
        return branch

    def others(self, worlds: Worlds, *, exact: bool = False) -> list[np.ndarray]:
        """The answers in the other worlds. Call it once a step, as it moves their memories."""
        return self._shaped(self._ask(worlds, True), worlds, exact)

    def everywhere(self, worlds: Worlds, *, exact: bool = False) -> list[torch.Tensor]:
        """The answers as (action, draw, world, person), with the worlds in their fixed order."""
        pairs = zip(self.real(worlds, exact=exact), self.others(worlds, exact=exact), strict=True)
        return [torch.from_numpy(in_order(*pair, worlds)) for pair in pairs]

    def after_real(self, worlds: Worlds, position: int, answers: torch.Tensor) -> torch.Tensor:
        """One policy's exact answers `everywhere`, with the real world's put before the rest."""
        real = self.real(worlds, exact=True)[position]
        listed = answers.movedim(0, -1).numpy()
        real = np.broadcast_to(real, (max(len(real), len(listed)), *real.shape[1:]))
        listed = np.broadcast_to(listed, (len(real), *listed.shape[1:]))
        both = padded(real, listed.shape[-1]), padded(listed, real.shape[-1])
        return torch.from_numpy(np.concatenate(both, 1)).movedim(-1, 0)

    def actions(
        self, worlds: Worlds, uniform: np.ndarray, rng: np.random.Generator, *, others: bool
    ) -> np.ndarray:
        """The first policy's actions, (draw, world, person), for numbers that the worlds share."""
        if isinstance(self.policies[0], LoggedCare) and worlds.schema.dosed:
            return behaviour_actions(worlds, uniform, rng, others=others)  # Not only its quantiles.
        answers = (self.others if others else self.real)(worlds, exact=True)[0]
        return (quantile if worlds.schema.dosed else sample_actions)(answers, uniform)


class SimulatedRunner(PolicyRunner):
    """A runner whose real world is the model's, with the records' blanks while the records last."""

    simulated = True


def reads_outcomes(policies: Sequence[Policy], model: Model) -> bool:
    """Whether a run must give the outcomes their values, for these policies to be asked."""
    return model.behaviour_reads_outcomes and any(isinstance(x, LoggedCare) for x in policies)


@dataclass(frozen=True)
class Follow(Decide):
    """The runner's first policy decides in the real world, and every world gets that action."""

    runner: PolicyRunner

    def actions(self, worlds: Worlds, uniform: np.ndarray) -> np.ndarray:
        return self.runner.actions(worlds, uniform, self.rng, others=False)


class FollowEverywhere(Layer):
    """The policy decides in each world on that world's own history, with one dice roll for all."""

    def __init__(self, policy: Policy, data: Trajectories, rng: np.random.Generator) -> None:
        self.runner = PolicyRunner([policy], data, gaps=False)
        # Dice of its own, so that a run meets the same noise with a policy as without.
        self.rng = rng.spawn(1)[0]

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if messages[0].node.is_action:
            uniform = self.rng.random((len(worlds.draws), 1, len(worlds)))
            actions = self.runner.actions(worlds, uniform, self.rng, others=True)
            messages[0].forced = torch.from_numpy(actions)
