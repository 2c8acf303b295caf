"""Policies in the loop: asking them in every world, and the layers that let them act."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.data.schema import TIME
from causalrl.engine.layers import Decide, care_in, sample_actions
from causalrl.engine.step import Layer, Message
from causalrl.engine.worlds import Worlds, in_order
from causalrl.model.model import Model
from causalrl.model.nodes import Phase
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, ask
from causalrl.policies.visit import Memory, Visit, remembered


def visit_of(worlds: Worlds, ids: np.ndarray, *, others: bool, like: Visit | None = None) -> Visit:
    """The real world or the other ones, flattened from (draw, world, person).

    Whatever is missing from `like`, the recorded visit, is missing in every world.
    """
    schema, shape = (
        worlds.schema,
        (len(worlds.draws), worlds.n_others if others else 1, len(worlds)),
    )

    def flat(name: str, lag: int, recorded: np.ndarray | None) -> np.ndarray:
        source = worlds.others if others and (name, lag) in worlds.others else worlds.factual
        values = source[name, lag].numpy() if (name, lag) in source else np.nan
        if recorded is not None and np.isnan(recorded).any():
            values = np.where(np.isnan(recorded), np.nan, values)
        return np.broadcast_to(values, shape).flatten()

    names = (*schema.baseline, *schema.states, *schema.timing)
    values = {name: flat(name, 0, like.values[name] if like else None) for name in names}
    previous = flat(str(schema.action), 1, like.previous_action if like else None)
    ids = ids if ids.ndim == 1 else np.broadcast_to(ids, shape).ravel()
    return Visit(schema, worlds.step, ids, flat(TIME, 0, None), values, previous)


class PolicyRunner:
    """Asks policies at every step of one run, and keeps each world's memory.

    With `data`, the real world is the records, gaps and all. Without, it is the simulated one.
    Answers are (draw, world, person, action), one array for each policy.
    """

    def __init__(
        self, policies: Sequence[Policy], data: Trajectories | None = None, *, gaps: bool = True
    ) -> None:
        self.policies, self.data, self.gaps = policies, data, gaps
        self._memories: dict[tuple[bool, int], Memory] = {}
        self._real: tuple[int, list[np.ndarray]] = -1, []

    def _recorded(self, worlds: Worlds) -> Visit | None:
        shown = self.data if self.gaps else None
        return None if shown is None else Visit.recorded(shown, worlds.people, worlds.step)

    def _ids(self, worlds: Worlds) -> np.ndarray:
        if self.data is not None:
            return self.data.ids[worlds.people]
        return np.arange(len(worlds.draws) * len(worlds)).reshape(-1, 1, len(worlds))

    def visit(self, worlds: Worlds, others: bool) -> Visit:
        like = self._recorded(worlds)
        return like if like and not others else self._modelled(worlds, others, like)

    def _modelled(self, worlds: Worlds, others: bool, like: Visit | None) -> Visit:
        return visit_of(worlds, self._ids(worlds), others=others, like=like)

    def _ask(self, worlds: Worlds, others: bool) -> list[np.ndarray]:
        visit, found = None, []
        for k, policy in enumerate(self.policies):
            if isinstance(policy, LoggedCare):  # Each draw has its own, which knows no blanks.
                found.append(care_in(worlds, others=others))
                continue
            visit = visit or replace(self.visit(worlds, others), passing=True)
            kept = None if worlds.kept is None else np.tile(worlds.kept, len(visit) // len(worlds))
            memory = remembered(self._memories.get((others, k)), kept)
            answer, self._memories[others, k] = ask(policy, visit, memory)
            found.append(
                answer.reshape(-1, worlds.n_others if others else 1, len(worlds), answer.shape[1])
            )
        return found

    def real(self, worlds: Worlds) -> list[np.ndarray]:
        """A recorded history is the same in every draw, so it is asked about once."""
        if self._real[0] != worlds.step:
            self._real = worlds.step, self._ask(worlds, False)
        return self._real[1]

    def others(self, worlds: Worlds) -> list[np.ndarray]:
        return self._ask(worlds, True)

    def everywhere(self, worlds: Worlds) -> list[Tensor]:
        """(action, draw, world, person), with the worlds in their fixed order."""
        pairs = zip(self.real(worlds), self.others(worlds), strict=True)
        return [torch.from_numpy(in_order(*pair, worlds.group)) for pair in pairs]


class SimulatedRunner(PolicyRunner):
    """The real world is the model's, with the records' blanks for as long as the records last."""

    def visit(self, worlds: Worlds, others: bool) -> Visit:
        lasts = self.data is not None and worlds.step < self.data.steps
        return self._modelled(worlds, others, self._recorded(worlds) if lasts else None)


def reads_outcomes(policies: Sequence[Policy], model: Model) -> bool:
    """Whether a run must give the outcomes their values, for these policies to be asked."""
    return model.care_reads_outcomes and any(isinstance(x, LoggedCare) for x in policies)


@dataclass(frozen=True)
class Follow(Decide):
    """The policy decides in the real world, and every world gets that action."""

    consultation: PolicyRunner

    def probabilities(self, worlds: Worlds) -> np.ndarray:
        return self.consultation.real(worlds)[0][:, 0]


class FollowEverywhere(Layer):
    """The policy decides in each world on that world's own history, with one dice roll for all."""

    def __init__(self, policy: Policy, data: Trajectories, rng: np.random.Generator) -> None:
        self.consultation, self.rng = PolicyRunner([policy], data, gaps=False), rng

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if messages[0].node.phase == Phase.ACTION:
            (probabilities,) = self.consultation.others(worlds)
            uniform = self.rng.random((len(worlds.draws), 1, len(worlds)))
            messages[0].forced = torch.from_numpy(sample_actions(probabilities, uniform))
