"""The policy protocol, and the policies that need no training."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causalrl.counterfactuals.layers import restricted
from causalrl.data import Schema, Trajectories, histories
from causalrl.data.wide import as_long
from causalrl.errors import CausalRLError, DataError, listing, warn
from causalrl.policies.serving import UNSAID, Decision, serve
from causalrl.policies.visit import (
    Memory,
    Visit,
    along_records,
    catch_up,
    checked_memory,
    recode,
    remembered,
)


@dataclass(frozen=True)
class Certificate:
    """The chance that a policy is within its budget, on draws that did not choose it.

    Its figures allow for Monte Carlo error, at 95%. If it is `withheld` they are NaN, and it is
    false in an `if`.
    """

    budget: float
    required: float
    probability: float
    """The least that the chance can be."""
    upper: float
    """The `required` quantile of unfairness: logged or deployed, under the worst model."""
    trivial: bool
    """Whether only a policy that treats everyone alike qualified."""
    withheld: str = ""
    """Why it promises nothing, if it does not."""

    def __bool__(self) -> bool:
        return not self.withheld


class Policy:
    """A way of choosing actions. Subclass it and write `step` to audit a policy of your own.

    Set `schema = data.schema` on it if you also want `action_probabilities` and `decide`.
    """

    schema: Schema | None = None
    certificate: Certificate | None = None
    """Set on a policy that was trained to a budget."""
    shortcuts: Sequence[str] = ()
    """The work that its training cut short. `fqi(effort=)` lifts the limits."""

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[Any, Memory]:
        """Answer for many people at once, each from their own row alone.

        `now` holds id, time, attributes, covariates and states. `previous_action` and `memory`
        are None at the first step. Return action labels, or a table of probabilities with a
        column for each action, and the next memory: None, or a dict of arrays with a row for
        each person. Keep nothing on `self`: an audit asks about one person in many worlds.
        A learnt policy returns probabilities, so yours can call its `step` and build on them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def _schema(self) -> Schema:
        if self.schema is None:
            raise CausalRLError(
                "This policy does not know the table's columns. Make a rule with "
                "Rule(function, data=data), or set `schema = data.schema` on your own policy."
            )
        return self.schema

    def _check(self, shown: Trajectories | Visit) -> None:
        """Refuse, or warn of, histories that the policy was not made for."""

    def action_probabilities(self, frame: pd.DataFrame | Trajectories) -> pd.DataFrame:
        """A row for each row given, indexed by (id, time), and a column for each action.

        The frame has the training data's columns and layout, and each person's whole history
        so far. A row's answer uses only that person's earlier rows, and never rewards.
        """
        schema = self._schema()
        frame = frame.to_frame(schema.layout) if isinstance(frame, Trajectories) else frame
        data, person, step = histories(frame := as_long(frame, schema), schema)
        self._check(data)
        keys = {
            schema.id: data.ids[person],
            schema.time: schema.clock.label(data.times[person, step]),
        }
        keys |= {name: frame[name].array for name in keys if name in frame}
        index = pd.MultiIndex.from_arrays(list(keys.values()), names=list(keys))
        return pd.DataFrame(
            answers(self, data, warning=True)[person, step], index, list(schema.actions)
        )

    def decide(
        self,
        observation: Mapping[str, Any],
        memory: Mapping[str, Any] | None = None,
        *,
        previous_action: Any = UNSAID,
        seed: int | None = None,
    ) -> Decision:
        """One decision for one person, at a cost that does not grow with their history.

        `observation` maps the columns to their values now, with None for a missing state.
        After the first visit, pass the last decision's `memory`, and the action that was really
        taken (None if nobody knows). `seed` fixes the draw when the probabilities are not 0 or 1.
        """
        return serve(
            partial(ask, self, warning=True),
            self._schema(),
            self._mark,
            self._check,
            observation,
            memory,
            previous_action,
            seed,
        )

    @property
    def _mark(self) -> str:
        """What tells this policy's memories from another's."""
        return type(self).__name__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `causalrl.load`. It holds no one's records, and no code."""
        raise unsaveable("This policy")


def unsaveable(what: str) -> CausalRLError:
    return CausalRLError(
        f"{what} is code, and saved files hold none. Keep it in a module of your own, or train "
        "with the default or the neural Q function on fair, unaware or full states."
    )


class CodedPolicy(Policy):
    """One of the package's own, which writes `answer` on level numbers and gets `step` from it."""

    schema: Schema

    @property
    def replays(self) -> int:
        """How many sets of worlds one decision builds, which sets the cost of an audit."""
        return 0

    @property
    def self_contained(self) -> bool:
        """Whether it is known to call no code of the user's."""
        return False

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        """Probabilities, (row, action), for a visit in this policy's own schema."""
        raise NotImplementedError

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[pd.DataFrame, Memory]:
        visit = Visit.read(self.schema, now, previous_action)
        memory = checked_memory(memory, len(now))
        # Numbers, and not text, so that a wrapper can treat all of a memory alike.
        owner = {"policy": np.full(len(now), zlib.crc32(self._mark.encode())), "group": visit.world}
        if memory is not None:
            _check_owner(memory, owner)
        visit, gaps = visit.after(None if memory is None else memory.pop("time"))
        steps = 0 * gaps if memory is None else memory.pop("step") + gaps
        table, after = np.zeros((len(now), len(self.schema.actions))), dict[str, np.ndarray]()
        turns = pd.DataFrame({"step": steps, "gap": gaps}).groupby(["step", "gap"]).indices
        for (step, gap), rows in turns.items():
            some, past = replace(visit.take(rows), step=int(step)), remembered(memory, rows) or None
            table[rows], kept = catch_up(self.answer, some, int(gap), past)
            for key, x in (kept or {}).items():
                after.setdefault(key, np.zeros((len(now), *x.shape[1:]), x.dtype))[rows] = x
        after |= {"step": steps, "time": visit.time, **owner}
        return pd.DataFrame(table, now.index, list(self.schema.actions)), after


class Reading(CodedPolicy):
    """Is asked as a policy is, but answers with something other than actions, as a score does."""

    labels: tuple
    """What each column of its answer stands for."""

    def tallies(self, answers: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Further sums over people, by draw, of answers that are (label, draw, world, person)."""
        return {}


def labels_of(policy: Policy, schema: Schema) -> tuple:
    return policy.labels if isinstance(policy, Reading) else schema.actions


def _check_owner(memory: dict[str, np.ndarray], owner: Mapping[str, np.ndarray]) -> None:
    """Take out the marks of whose memory it is. Another's would give a wrong fair state."""
    if not {"step", "time", *owner} <= set(memory):
        raise DataError("This is not a memory from this policy's `step`. Pass the last one.")
    if (memory.pop("policy") != owner["policy"]).any():
        raise DataError("This memory comes from another policy. Keep one for each policy.")
    if len(rows := np.flatnonzero(memory.pop("group") != owner["group"])):
        raise DataError(
            f"The rows {listing(rows.tolist(), 3)} are of another group than their memory. Give "
            "`now` and the memory's arrays the same people, in the same order."
        )


def replays(policy: Policy) -> int:
    return policy.replays if isinstance(policy, CodedPolicy) else 0


def self_contained(policy: Policy) -> bool:
    return isinstance(policy, CodedPolicy) and policy.self_contained


def ask(
    policy: Policy, visit: Visit, memory: Memory, *, warning: bool = False
) -> tuple[np.ndarray, Memory]:
    """`wishes`, held to the actions that are allowed."""
    probabilities, memory = wishes(policy, visit, memory)
    if not visit.schema.allowed or isinstance(policy, Reading):
        return probabilities, memory
    if warning and (barred := (probabilities * ~visit.choices).sum(0) > 1e-9).any():
        warn(
            f"The policy chose {listing(np.array(visit.schema.actions, object)[barred])} where "
            "that is not allowed. It was held to the actions that are."
        )
    return restricted(probabilities, visit.choices), memory


def wishes(policy: Policy, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
    """Probabilities of the visit's own actions, whichever data trained the policy.

    It is `policy.step`, less the round trip through labels where the policy can do without.
    """
    ours, theirs = policy.schema or visit.schema, visit.schema
    visit = visit.conform(ours)
    if isinstance(policy, CodedPolicy):
        probabilities, memory = policy.answer(visit, memory)
    else:
        now = visit.frame()
        answer, memory = policy.step(now, visit.previous_labels(), memory)
        probabilities = _probabilities(answer, now, ours)
        memory = checked_memory(memory, len(visit))
    if ours.actions == theirs.actions:
        return probabilities, memory
    columns = (schema.columns[str(schema.action)] for schema in (ours, theirs))
    places = recode(np.arange(float(len(ours.actions))), *columns).astype(int)
    return probabilities @ np.eye(len(theirs.actions))[places], memory


def answers(
    policy: Policy, data: Trajectories, *, warning: bool = False, bound: bool = True
) -> np.ndarray:
    """(person, step, action), for recorded histories."""
    table = np.zeros((*data.present.shape, len(labels_of(policy, data.schema))))
    asked = partial(ask, policy, warning=warning) if bound else partial(wishes, policy)
    for step, people, probabilities, _ in along_records(asked, data):
        table[people, step] = probabilities
    return table


def _probabilities(answer: Any, now: pd.DataFrame, schema: Schema) -> np.ndarray:
    """A user's answer as (row, action), refusing anything that could pass for a decision."""
    column, actions = schema.columns[str(schema.action)], len(schema.actions)
    indexed = isinstance(answer, pd.Series | pd.DataFrame)
    if indexed and answer.index.sort_values().equals(now.index):
        answer = answer.sort_index()
    if np.ndim(answer) == 0:
        answer = [answer] * len(now)
    if len(answer) != len(now):
        raise CausalRLError(f"The policy gave {len(answer)} answers for {len(now)} rows.")
    try:
        labels = getattr(answer, "columns", schema.actions) if np.ndim(answer) == 2 else answer
        codes = column.encode(pd.Series(labels, name=column.name))
    except DataError as error:
        raise CausalRLError(
            f"The policy must answer with the actions {listing(schema.actions)}. {error}"
        ) from error
    if np.isnan(codes).any():
        raise CausalRLError(
            "The policy gave no action for some rows. If a state can be missing, say what to do "
            "then, for instance with fillna."
        )
    chosen = np.eye(actions)[codes.astype(int)]
    if np.ndim(answer) == 1:
        return chosen
    table = np.asarray(answer, float)
    if (
        table.shape[1] != len(chosen)
        or not (table >= 0).all()
        or abs(table.sum(1) - 1).max() > 1e-5
    ):
        raise CausalRLError(
            f"The policy's probabilities need a column for each of {listing(schema.actions)}, no "
            "negative or missing number, and rows that sum to 1."
        )
    return table @ chosen


class Rule(Policy):
    """A `Policy` that is a function of the current rows: `Rule(lambda now: now.pain > 5)`.

    The function gets id, time, attributes, covariates and states, with missing ones blank. It
    returns an action label for each row, or a table of probabilities with a column per action.
    Give `data` to use the rule outside an audit.
    """

    def __init__(
        self, function: Callable[[pd.DataFrame], Any], *, data: Trajectories | None = None
    ):
        self.function, self.schema = function, None if data is None else data.schema

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[Any, Memory]:
        return self.function(now), None

    def __repr__(self) -> str:
        return f"<Rule: {getattr(self.function, '__name__', type(self.function).__name__)}>"


@dataclass(frozen=True, eq=False, repr=False)
class Lottery(CodedPolicy):
    """The same probabilities for everyone: random actions, or always one of them."""

    schema: Schema = field()
    probabilities: np.ndarray = field()
    certificate: Certificate | None = None

    @classmethod
    def even(cls, schema: Schema) -> Lottery:
        count = len(actions_of(schema))
        return cls(schema, np.full(count, 1 / count))

    @property
    def _mark(self) -> str:
        return "Lottery"

    @property
    def self_contained(self) -> bool:
        return True

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        table = np.tile(self.probabilities, (len(visit), 1))
        return restricted(table, visit.choices) if self.schema.allowed else table, None

    def __repr__(self) -> str:
        if self.probabilities.max() == 1:
            where = ", where it is allowed" * bool(self.schema.allowed)
            return f"<Policy: always {self.schema.actions[self.probabilities.argmax()]!r}{where}>"
        return f"<Policy: at random among {listing(self.schema.actions)}>"


def actions_of(schema: Schema) -> tuple:
    if schema.action is None:
        raise DataError(
            "A policy needs an action column; name one with action=. Without actions, audit a "
            "score with audit_score, or make fair features with posterior.fair_table(data)."
        )
    return schema.actions
