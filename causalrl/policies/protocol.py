"""The policy protocol, and how the package asks a policy."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Schema, Trajectories
from causalrl.data.ingest.codes import Real
from causalrl.engine.layers import restricted
from causalrl.errors import CausalRLError, DataError, listing, warn
from causalrl.policies.replies import probabilities_of, shown_to
from causalrl.policies.serving.batch import along_table, answer_table
from causalrl.policies.serving.gate import Gate
from causalrl.policies.serving.request import Request
from causalrl.policies.serving.server import UNSAID, Decision, Server
from causalrl.policies.serving.stepping import answer_step
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Memory, Visit, checked_memory, recode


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

    def _serving_gate(self) -> Gate:
        return Gate(self._schema(), steady=False)

    def action_probabilities(
        self, frame: pd.DataFrame | Trajectories, *, first_visit: bool = False, real: Real = ()
    ) -> pd.DataFrame:
        """A row for each row given, indexed by (id, time), and a column for each action.

        The frame has the training data's columns and layout, and each person's whole history
        so far. A row's answer uses only that person's earlier rows, and never rewards.

        A history that looks cut short is refused, unless `first_visit` says that each person's
        first row is their first visit. So is a value far from the training data, such as -999,
        unless `real` names its column, or maps the column to the values that are real.
        """
        request = Request.of(self._schema(), first_visit, real)
        return answer_table(self._serving_gate(), partial(ask, self, warning=True), frame, request)

    def decide(
        self,
        observation: Mapping[str, Any],
        memory: Mapping[str, Any] | None = None,
        *,
        previous_action: Any = UNSAID,
        past: pd.DataFrame | Trajectories | None = None,
        first_visit: bool = False,
        real: Real = (),
        seed: int | None = None,
    ) -> Decision:
        """One decision for one person, at a cost that does not grow with their history.

        `observation` maps the columns to their values now, with None for a missing state.
        After the first visit, pass the last decision's `memory`, and the action that was really
        taken (None if nobody knows). If the memory is lost, give the person's earlier rows as
        `past`, and it is rebuilt. `seed` fixes the draw when the probabilities are not 0 or 1.
        `first_visit` and `real` are as in `action_probabilities`.
        """
        request = Request.of(self._schema(), first_visit, real)
        if memory is not None and past is not None:
            raise CausalRLError("past= rebuilds a memory. Give only one of the two.")
        if memory is not None and first_visit:
            raise CausalRLError("A first visit has no memory. Give first_visit or the memory.")
        server = Server(self._serving_gate(), self._mark, partial(ask, self, warning=True))
        return server.decide(observation, memory, previous_action, past, request, seed)

    @property
    def _mark(self) -> str:
        """What tells this policy's memories from another's.

        Users store it, so a class whose name is not public must give a text of its own.
        """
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
    _training_range: TrainingRange | None = None

    @property
    def replays(self) -> int:
        """How many sets of worlds one decision builds, which sets the cost of an audit."""
        return 0

    @property
    def self_contained(self) -> bool:
        """Whether it is known to call no code of the user's."""
        return False

    def _serving_gate(self) -> Gate:
        return Gate(self.schema, self._training_range)

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        """Probabilities, (row, action), for a visit in this policy's own schema."""
        raise NotImplementedError

    def step(
        self,
        now: pd.DataFrame,
        previous_action: pd.Series | None,
        memory: Memory,
        *,
        first_visit: bool = False,
        real: Real = (),
    ) -> tuple[pd.DataFrame, Memory]:
        request = Request.of(self.schema, first_visit, real)
        server = Server(self._serving_gate(), self._mark, self.answer)
        return answer_step(server, now, previous_action, memory, request)


class Reading(CodedPolicy):
    """Is asked as a policy is, but answers with something other than actions, as a score does."""

    labels: tuple
    """What each column of its answer stands for."""

    def tallies(self, answers: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Further sums over people, by draw, of answers that are (label, draw, world, person)."""
        return {}


def labels_of(policy: Policy, schema: Schema) -> tuple:
    return policy.labels if isinstance(policy, Reading) else schema.actions


def replays(policy: Policy) -> int:
    return policy.replays if isinstance(policy, CodedPolicy) else 0


def self_contained(policy: Policy) -> bool:
    return isinstance(policy, CodedPolicy) and policy.self_contained


def ask(
    policy: Policy, visit: Visit, memory: Memory, *, warning: bool = False
) -> tuple[np.ndarray, Memory]:
    """`unmasked_probabilities`, held to the actions that are allowed."""
    probabilities, memory = unmasked_probabilities(policy, visit, memory)
    if not visit.schema.restricts or isinstance(policy, Reading):
        return probabilities, memory
    warning = warning and visit.schema.decides_at(visit.step)
    if warning and (barred := (probabilities * ~visit.choices).sum(0) > 1e-9).any():
        warn(
            f"The policy chose {listing(np.array(visit.schema.actions, object)[barred])} where "
            "that is not allowed. It was held to the actions that are."
        )
    return restricted(probabilities, visit.choices), memory


def unmasked_probabilities(
    policy: Policy, visit: Visit, memory: Memory
) -> tuple[np.ndarray, Memory]:
    """Probabilities of the visit's own actions, whichever data trained the policy.

    It is `policy.step`, less the round trip through labels where the policy can do without.
    """
    ours, theirs = policy.schema or visit.schema, visit.schema
    visit = visit.conform(ours)
    if isinstance(policy, CodedPolicy):
        probabilities, memory = policy.answer(visit, memory)
    else:
        with shown_to("policy", visit) as now:
            answer, memory = policy.step(now, visit.previous_labels(), memory)
        probabilities = probabilities_of(answer, now, ours)
        memory = checked_memory(memory, len(visit))
    if ours.actions == theirs.actions:
        return probabilities, memory
    columns = (schema.action_column for schema in (ours, theirs))
    places = recode(np.arange(float(len(ours.actions))), *columns).astype(int)
    return probabilities @ np.eye(len(theirs.actions))[places], memory


def answers(policy: Policy, data: Trajectories, *, bound: bool = True) -> np.ndarray:
    """(person, step, action), for recorded histories."""
    return along_table(
        partial(ask if bound else unmasked_probabilities, policy),
        data,
        len(labels_of(policy, data.schema)),
    )


def actions_of(schema: Schema) -> tuple:
    if schema.action is None:
        raise DataError(
            "A policy needs an action column; name one with action=. Without actions, audit a "
            "score with audit_score, or make fair features with posterior.fair_table(data)."
        )
    return schema.actions
