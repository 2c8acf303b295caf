"""An agent with PyCFRL's `act` method as a policy. PyCFRL itself is not imported.

Install it with `pip install --no-deps pycfrl==0.3.2`, as its own pins would downgrade torch.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalrl.api.posterior import require_data
from causalrl.constants.work import PYCFRL_PROBE_PEOPLE, PYCFRL_PROBE_STEPS
from causalrl.data import Column, Trajectories
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.policies.protocol import CodedPolicy, Policy, actions_of, answers
from causalrl.policies.replies import are_probabilities
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Answer, Memory, Visit

__all__ = ["to_policy"]


_GRID = (np.arange(100) + 0.5) / 100
"""The values of `uat` over which the answers of an agent that draws by it are averaged."""


def _numbers(column: Column, codes: np.ndarray) -> np.ndarray:
    """As in `to_arrays`: numeric labels are kept, and text becomes level numbers."""
    if np.isnan(codes).any():
        raise DataError(
            f"{column.name!r} is missing at some step, and a PyCFRL agent cannot take a gap. "
            "Fill it in, or leave those people out."
        )
    if column.levels is None or any(isinstance(level, str | tuple) for level in column.levels):
        return codes
    return column.decode(codes).astype(float)


def _is(value: Any, name: str) -> bool:
    """Whether it is exactly PyCFRL's class. A subclass may remember more."""
    return type(value).__name__ == name and type(value).__module__.startswith("pycfrl.")


@dataclass(frozen=True, eq=False)
class _Replayed(CodedPolicy):
    """Any agent: a fresh copy is shown each history from its start, whatever it keeps inside."""

    agent: Any
    keywords: set[str]
    """Which of the keywords `uat` and `is_return_probs` the agent's `act` takes."""
    uniforms: Collection[float] = (0.5,)
    """The values of `uat` that answers are averaged over."""
    _training_range: TrainingRange | None = None

    def _inputs(self, visit: Visit) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """PyCFRL's `z`, (row, attribute); `xt`, (row, state); and any `atm1`, (row,)."""
        schema = self.schema
        z, states = (
            np.stack([_numbers(schema.columns[name], visit.values[name]) for name in names], 1)
            for names in (schema.sensitive, schema.states)
        )
        if visit.step == 0:
            return z, states, None
        actions = _numbers(schema.action_column, visit.previous_action)
        return z, states, actions if (actions % 1).any() else actions.astype(int)

    def _act(self, agent: Any, uniform: float = 0.5, **arrays: Any) -> np.ndarray:
        """Call `act` with copies of PyCFRL's arrays, in case the agent writes on its arguments."""
        options = {"uat": np.full(len(arrays["z"]), uniform), "is_return_probs": True}
        options = {name: options[name] for name in self.keywords}
        return np.asarray(agent.act(**copy.deepcopy(arrays), **options))

    def _probabilities(self, answer: np.ndarray, rows: int) -> np.ndarray:
        """An agent's actions, or its probabilities in numerical order, as (row, action)."""
        count = len(self.schema.actions)
        actions = _numbers(self.schema.action_column, self.schema.action_column.values)
        table = np.zeros((rows, count))
        if answer.shape in ((rows,), (rows, 1)):
            table[:] = answer.reshape(rows, 1) == actions
        elif answer.shape in ((rows, count), (rows, 1, count)):
            table[:, actions.argsort()] = answer.reshape(rows, count)
        if not are_probabilities(table):
            raise CausalRLError(
                f"For each of {rows} people, the agent must give one of the actions "
                f"{listing(f'{x:g}' for x in actions)}, or probabilities for them that sum to 1. "
                f"It gave an array of shape {answer.shape} that starts {answer.ravel()[:4]}."
            )
        return table

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        z, now, last = self._inputs(visit)
        states = now[:, None]  # (row, step, state)
        actions = np.zeros((len(z), 0), int)
        if memory is not None and last is not None:
            states = np.concatenate([memory["states"], states], 1)
            actions = np.column_stack([memory["actions"], last])
        agent = copy.deepcopy(self.agent)
        arrays: dict = {"z": z, "xt": states[:, 0], "xtm1": None, "atm1": None}
        for step, action in enumerate(actions.T, 1):
            self._act(agent, **arrays)
            arrays.update(xt=states[:, step], xtm1=arrays["xt"], atm1=action)
        total: Any = sum(
            self._probabilities(self._act(copy.deepcopy(agent), uniform, **arrays), len(z))
            for uniform in self.uniforms
        )
        return total / len(self.uniforms), {"states": states, "actions": actions}

    @property
    def _mark(self) -> str:
        return f"PyCFRL {type(self.agent).__name__}"

    def __repr__(self) -> str:
        return f"<Policy: {self._mark}; actions {listing(self.schema.actions)}>"


class _Buffered(_Replayed):
    """PyCFRL's own FQI. All that it keeps is its preprocessor's buffer, which goes in memory."""

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        z, states, action = self._inputs(visit)
        agent = copy.copy(self.agent)
        agent.preprocessor = preprocessor = copy.copy(agent.preprocessor)
        worlds = [] if preprocessor is None else list(preprocessor.marginal_dist_z)
        if memory is not None and worlds:
            preprocessor.buffer = dict(zip(worlds, memory["buffer"].swapaxes(0, 1), strict=True))
        answer = self._act(agent, z=z, xt=states, xtm1=memory and memory["states"], atm1=action)
        after = {"states": states}
        if worlds:
            after["buffer"] = np.stack([preprocessor.buffer[world] for world in worlds], 1)
        return self._probabilities(answer, len(z)), after


def _probe(policy: _Replayed, data: Trajectories) -> _Replayed:
    """Find out on recorded histories how the agent makes its choices random, if it does."""
    gaps = np.isnan(data.taken) & data.decisions
    for name in data.schema.states:
        gaps |= np.isnan(data.values[name]) & data.followed
    probe = data.take(np.flatnonzero(~gaps.any(1))[:PYCFRL_PROBE_PEOPLE])
    if not len(probe):
        raise DataError("Everyone has a missing state or action, which a PyCFRL agent cannot take.")
    probe = replace(probe, present=probe.present & (np.arange(probe.steps) < PYCFRL_PROBE_STEPS))
    usual = answers(policy, probe)
    if not np.allclose(usual, answers(policy, probe)):
        raise CausalRLError(
            "The agent answered the same histories differently. Have act() return probabilities "
            "when is_return_probs is True, or take its random numbers from uat."
        )
    averaged = replace(policy, uniforms=_GRID)
    return policy if np.allclose(usual, answers(averaged, probe)) else averaged


def to_policy(agent: Any, data: Trajectories) -> Policy:
    """A policy that asks a copy of `agent`, with the arrays that `data.to_arrays()` would give.

    The agent has `act(z, xt, xtm1, atm1, uat)`. A random one either returns probabilities when
    `is_return_probs` is True, or draws by `uat`, which is then averaged over 100 evenly spaced
    values from 0 to 1. `data` name the columns, and show which kind of agent it is.
    """
    if not callable(getattr(agent, "act", None)):
        raise CausalRLError(
            f"The agent needs a method act(z, xt, xtm1, atm1, uat), which a "
            f"{type(agent).__name__} lacks. The order is to_policy(agent, data)."
        )
    require_data(data)
    actions_of(data.schema)
    parameters = inspect.signature(agent.act).parameters
    keywords = {"uat", "is_return_probs"}
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords &= parameters.keys()
    buffered = False
    if _is(agent, "FQI"):
        if not hasattr(agent, "model"):
            raise CausalRLError("The agent is not trained. Call its train method first.")
        buffered = agent.preprocessor is None or _is(agent.preprocessor, "SequentialPreprocessor")
    kind = _Buffered if buffered else _Replayed
    policy = kind(
        data.schema, copy.deepcopy(agent), keywords, _training_range=TrainingRange.of(data)
    )
    return policy if buffered else _probe(policy, data)
