"""An agent with PyCFRL's `act` method as a policy. PyCFRL itself is not imported.

Install it with `pip install --no-deps pycfrl==0.3.2`, as its own pins would downgrade torch.
"""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from causalrl.api.posterior import require_data
from causalrl.data import Column, Schema, Trajectories
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.policies.protocol import CodedPolicy, Policy, actions_of, answers
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Memory, Visit

__all__ = ["to_policy"]

_GRID = tuple((np.arange(100) + 0.5) / 100)
_PROBED_PEOPLE, _PROBED_STEPS = 200, 10


def _numbers(column: Column, codes: np.ndarray) -> np.ndarray:
    """As in `to_arrays`: numeric labels are kept, and text becomes level numbers."""
    if np.isnan(codes).any():
        raise DataError(
            f"{column.name!r} is missing at some step, and a PyCFRL agent cannot take a gap. "
            "Fill it in, or leave those people out."
        )
    if column.levels is None or any(isinstance(level, str) for level in column.levels):
        return codes
    return column.decode(codes).astype(float)


def _is(value: Any, name: str) -> bool:
    """Whether it is exactly PyCFRL's class. A subclass may remember more."""
    return type(value).__name__ == name and type(value).__module__.startswith("pycfrl.")


@dataclass(frozen=True, eq=False, repr=False)
class _Replayed(CodedPolicy):
    """Any agent: a fresh copy is shown each history from its start, whatever it keeps inside."""

    schema: Schema = field()
    agent: Any = field()
    keywords: frozenset[str] = field()
    """Those of `uat` and `is_return_probs` that `act` takes."""
    uniforms: tuple[float, ...] = (0.5,)
    """The values of `uat` that answers are averaged over."""
    _training_range: TrainingRange | None = None

    def _inputs(self, visit: Visit) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        schema = self.schema
        z, states = (
            np.stack([_numbers(schema.columns[n], visit.values[n]) for n in names], 1)
            for names in (schema.sensitive, schema.states)
        )
        if visit.step == 0:
            return z, states, None
        actions = _numbers(schema.action_column, visit.previous_action)
        return z, states, actions if (actions % 1).any() else actions.astype(int)

    def _act(
        self, agent: Any, z: np.ndarray, states: Any, before: Any, action: Any, uniform: float = 0.5
    ) -> np.ndarray:
        given = {"z": z, "xt": states, "xtm1": before, "atm1": action}
        # Copies, in case the agent writes on its arguments.
        given = {name: None if x is None else np.array(x) for name, x in given.items()}
        options = {"uat": np.full(len(z), uniform), "is_return_probs": True}
        return np.asarray(agent.act(**given, **{name: options[name] for name in self.keywords}))

    def _probabilities(self, answer: np.ndarray, rows: int) -> np.ndarray:
        count = len(self.schema.actions)
        actions = _numbers(self.schema.action_column, np.arange(float(count)))
        table = None
        if answer.shape in ((rows,), (rows, 1)):
            table = (answer.reshape(rows, 1) == actions) * 1.0
        elif answer.shape in ((rows, count), (rows, 1, count)):
            table = answer.reshape(rows, count)[:, actions.argsort().argsort()].astype(float)
        if table is None or not (table >= 0).all() or abs(table.sum(1) - 1).max() > 1e-5:
            raise CausalRLError(
                f"For each of {rows} people, the agent must give one of the actions "
                f"{listing(f'{x:g}' for x in actions)}, or probabilities for them that sum to 1. "
                f"It gave an array of shape {answer.shape} that starts {answer.ravel()[:4]}."
            )
        return table

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        z, now, last = self._inputs(visit)
        states, actions = now[:, None], np.zeros((len(z), 0), int)
        if memory is not None and last is not None:
            states = np.concatenate([memory["states"], states], 1)
            actions = np.column_stack([memory["actions"], last])
        agent, steps = copy.deepcopy(self.agent), list(states.swapaxes(0, 1))
        *past, present = zip(steps, [None, *steps[:-1]], [None, *actions.T], strict=True)
        for arguments in past:
            self._act(agent, z, *arguments)
        given = (self._act(copy.deepcopy(agent), z, *present, u) for u in self.uniforms)
        total = sum((self._probabilities(answer, len(z)) for answer in given), np.zeros(()))
        return total / len(self.uniforms), {"states": states, "actions": actions}

    @property
    def _mark(self) -> str:
        return f"PyCFRL {type(self.agent).__name__}"

    def __repr__(self) -> str:
        return f"<Policy: {self._mark}; actions {listing(self.schema.actions)}>"


class _Buffered(_Replayed):
    """PyCFRL's own FQI. All that it keeps is its preprocessor's buffer, which goes in memory."""

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        z, states, action = self._inputs(visit)
        agent = copy.copy(self.agent)
        agent.preprocessor = preprocessor = copy.copy(agent.preprocessor)
        worlds = [] if preprocessor is None else list(preprocessor.marginal_dist_z)
        if memory is not None and worlds:
            preprocessor.buffer = dict(zip(worlds, memory["buffer"].swapaxes(0, 1), strict=True))
        answer = self._act(agent, z, states, memory and memory["states"], action)
        after = {"states": states}
        if worlds:
            after["buffer"] = np.stack([preprocessor.buffer[world] for world in worlds], 1)
        return self._probabilities(answer, len(z)), after


def _probe(policy: _Replayed, data: Trajectories) -> _Replayed:
    """Find out on recorded histories how the agent makes its choices random, if it does."""
    gaps = np.isnan(data.taken) & data.decisions
    for name in data.schema.states:
        gaps |= np.isnan(data.values[name]) & data.followed
    some = data.take(np.flatnonzero(~gaps.any(1))[:_PROBED_PEOPLE])
    if not len(some):
        raise DataError("Everyone has a missing state or action, which a PyCFRL agent cannot take.")
    some = replace(some, present=some.present & (np.arange(some.steps) < _PROBED_STEPS))
    usual = answers(policy, some)
    if not np.allclose(usual, answers(policy, some)):
        raise CausalRLError(
            "The agent answered the same histories differently. Have act() return probabilities "
            "when is_return_probs is True, or take its random numbers from uat."
        )
    averaged = replace(policy, uniforms=_GRID)
    return policy if np.allclose(usual, answers(averaged, some)) else averaged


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
    taken = inspect.signature(agent.act).parameters
    anything = any(p.kind is p.VAR_KEYWORD for p in taken.values())
    keywords = frozenset(name for name in ("uat", "is_return_probs") if anything or name in taken)
    if _is(agent, "FQI") and not hasattr(agent, "model"):
        raise CausalRLError("The agent is not trained. Call its train method first.")
    known = _is(agent, "FQI") and (
        agent.preprocessor is None or _is(agent.preprocessor, "SequentialPreprocessor")
    )
    kind = _Buffered if known else _Replayed
    policy = kind(
        data.schema, copy.deepcopy(agent), keywords, _training_range=TrainingRange.of(data)
    )
    return policy if known else _probe(policy, data)
