"""The policy protocol, and how the package asks a policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.display import html_table
from causalrl.data import Schema, Trajectories
from causalrl.data.ingest.codes import Real
from causalrl.engine.actions import restricted
from causalrl.engine.prescriptions import from_table, prescribed, to_table
from causalrl.errors import CausalRLError, DataError, listing, warn
from causalrl.policies.replies import probabilities_of, reply
from causalrl.policies.serving.gate import Gate
from causalrl.policies.serving.request import Request
from causalrl.policies.serving.server import UNSAID, Decision, Server
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Answer, Arrays, Ask, Memory, Visit, along_table
from causalrl.storage import archive
from causalrl.storage.fields import plain, saved_as, schema_to_dict


@saved_as("budget required probability upper trivial withheld")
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

    def _promise(self) -> str:
        """What the certificate says, as a clause."""
        if self.withheld:
            return f"withheld, so a budget of {self.budget:g} may not hold. {self.withheld}"
        trivial = ", but only by treating everyone alike" if self.trivial else ""
        return (
            f"unfairness within {self.budget:g} with probability {self.probability:.2f}{trivial} "
            f"({self.required:g} was required, and that quantile is {self.upper:.3f})"
        )

    def __repr__(self) -> str:
        return f"<Certificate: {self._promise()}>"


class Policy:
    """A way of choosing actions. Subclass it and write `step` to audit a policy of your own.

    Set `schema = data.schema` on it if you also want `action_probabilities` and `decide`.
    """

    schema: Schema | None = None
    certificate: Certificate | None = None
    """Set on a policy that was trained to a budget."""
    shortcuts: Sequence[str] = ()
    """The work that its training cut short. `fqi(effort=)` lifts the limits."""
    _training_range: TrainingRange | None = None

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[Any, Memory]:
        """Answer for many people at once, each from their own row alone.

        `now` holds id, time, attributes, covariates and states. `previous_action` and `memory`
        are None at the first step. Return labels or doses, or a table of probabilities with a
        column for each action, and the next memory: None, or a dict of arrays with a row for
        each person. Keep nothing on `self`: an audit asks about one person in many worlds.
        A learnt policy returns probabilities, so yours can call its `step` and build on them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def _serving_gate(self) -> Gate:
        """What this policy needs of the rows that it serves."""
        return Gate(self._training_range, steady=isinstance(self, CodedPolicy))

    def _serving(self, first_visit: bool, real: Real, answer: Ask | None = None) -> Server:
        """The policy, ready for a request. It gives this `answer`, or else the one of `ask`."""
        if self.schema is None:
            raise CausalRLError(
                "This policy does not know the table's columns. Make a rule with "
                "Rule(function, data=data), or set `schema = data.schema` on your own policy."
            )
        request = Request.of(self.schema, first_visit, real)
        answer = answer or partial(respond, self, served=True)
        return Server(self.schema, self._serving_gate(), self._mark, answer, request)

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
        return self._serving(first_visit, real).table(frame)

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
        server = self._serving(first_visit, real)
        if memory is not None and past is not None:
            raise CausalRLError("past= rebuilds a memory. Give only one of the two.")
        if memory is not None and first_visit:
            raise CausalRLError("A first visit has no memory. Give first_visit or the memory.")
        return server.decide(observation, memory, previous_action, past, seed)

    @property
    def _mark(self) -> str:
        """What tells this policy's memories from another's.

        Users store it, so a class whose name is not public must give a text of its own.
        """
        return type(self).__name__

    @property
    def _user_code(self) -> str:
        """What keeps the policy from being saved, if anything, as the subject of a sentence."""
        return "This policy"

    def save(self, path: archive.FilePath) -> None:
        """Write a file for `causalrl.load`. It holds no one's records, and no code."""
        if self._user_code or not self.schema:
            raise CausalRLError(
                f"{self._user_code} is code, and saved files hold none. Keep it in a module of "
                "your own, or train with the default or the neural Q function on fair, unaware or "
                "full states."
            )
        archive.write(
            {"kind": "policy", "schema": schema_to_dict(self.schema), **plain(self)}, path
        )

    def __repr__(self) -> str:
        return f"<Policy: {type(self).__name__}>"

    def _display_title(self) -> str:
        """The line over the policy's table in a notebook."""
        return repr(self).removeprefix("<").removesuffix(">")

    def _display_rows(self) -> list[tuple[str, str]]:
        """The rows of that table: each a heading and its text."""
        rows = []
        if self.schema and self.schema.action:
            rows.append(("Actions", listing(self.schema.actions, 30)))
        if self.certificate is not None:
            rows.append(("Certificate", self.certificate._promise()))
        return rows + [("Shortcut", words) for words in self.shortcuts]

    def _repr_html_(self) -> str:
        return html_table(self._display_title(), self._display_rows())


@saved_as("certificate", certificate=Certificate)
@dataclass(frozen=True, eq=False)
class CodedPolicy(Policy):
    """One of the package's own policies, which writes `answer` on level numbers and gets `step`."""

    schema: Schema = field()  # Without `field`, the base's None would be its default.
    _: KW_ONLY
    certificate: Certificate | None = None

    @property
    def replays(self) -> int:
        """How many sets of worlds one decision builds, which sets the cost of an audit."""
        return 0

    @property
    def self_contained(self) -> bool:
        """Whether it is known to call no code of the user's."""
        return False

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        """Probabilities, (row, action), and the next memory, for a visit in the policy's schema."""
        raise NotImplementedError

    def _response(self, visit: Visit, memory: Memory) -> Answer:
        """The `answer`, with any doses as prescriptions."""
        probabilities, memory = self.answer(visit, memory)
        if gives_doses(self, visit.schema):
            return from_table(probabilities, visit.schema.action_column.values), memory
        return probabilities, memory

    def step(
        self,
        now: pd.DataFrame,
        previous_action: pd.Series | None,
        memory: Memory,
        *,
        first_visit: bool = False,
        real: Real = (),
    ) -> tuple[pd.DataFrame, Memory]:
        return self._serving(first_visit, real, self._response).step(now, previous_action, memory)


class Reading(CodedPolicy):
    """A measurement, such as a score, that is asked as a policy is but gives no actions."""

    labels: tuple
    """What each column of its answer stands for."""

    def tallies(self, answers: np.ndarray, weights: np.ndarray) -> Arrays:
        """Further sums over people, by draw, of answers that are (label, draw, world, person)."""
        return {}


def labels_of(policy: Policy, schema: Schema) -> tuple:
    """What the columns of a policy's answers stand for."""
    return policy.labels if isinstance(policy, Reading) else schema.actions


def gives_doses(policy: Policy, schema: Schema) -> bool:
    """Whether a policy responds with prescriptions."""
    return schema.dosed and not isinstance(policy, Reading)


def margin_for(policy: Policy, schema: Schema) -> float | None:
    """The largest move of a policy's dose that does not matter. None if it gives no doses."""
    return schema.action_column.margin if gives_doses(policy, schema) else None


def replays(policy: Policy) -> int:
    """`CodedPolicy.replays`, for any policy."""
    return policy.replays if isinstance(policy, CodedPolicy) else 0


def self_contained(policy: Policy) -> bool:
    """`CodedPolicy.self_contained`, for any policy."""
    return isinstance(policy, CodedPolicy) and policy.self_contained


def respond(
    policy: Policy,
    visit: Visit,
    memory: Memory,
    *,
    bound: bool = True,
    served: bool = False,
) -> Answer:
    """A policy's probabilities, (row, action), or its prescriptions, and its next memory.

    This is `policy.step`, less the round trip through labels where the policy can do without. The
    actions are the visit's own, whichever data trained the policy.

    Args:
        bound: Whether to hold the policy to the actions that are allowed.
        served: Whether the answer goes to the user. They are then warned of a choice that is not
            allowed, and get NaN where there is no decision and no known arm is kept.
    """
    schema = visit.schema
    if policy.schema and policy.schema.dosed != schema.dosed and not isinstance(policy, Reading):
        raise DataError(
            f"{schema.action!r} is numeric for only one of the policy and these data. Read both "
            "with the same numeric=."
        )
    shown = visit.conform(policy.schema or schema)
    if isinstance(policy, CodedPolicy):
        probabilities, memory = policy._response(shown, memory)
    else:
        answer, memory = reply("policy", policy.step, shown, memory)
        probabilities = probabilities_of(answer, shown)
    if gives_doses(policy, schema):
        if bound and not schema.decides_at(visit.step):
            return _standing(visit, served), memory
        return probabilities, memory
    if shown.schema.actions != schema.actions:
        places = [int(schema.action_column.encode_one(label)) for label in shown.schema.actions]
        probabilities = probabilities @ np.eye(len(schema.actions))[places]
    if not bound or not schema.restricts or isinstance(policy, Reading):
        return probabilities, memory

    choices = visit.choices
    allowed = restricted(probabilities, choices)
    if served and not schema.decides_at(visit.step):
        allowed[np.isnan(visit.previous_action) | (not schema.kept)] = np.nan
    elif served:
        barred = (probabilities * ~choices).sum(0) > 1e-9
        if barred.any():
            warn(
                f"The policy chose {listing(compress(schema.actions, barred))} where that is not "
                "allowed. It was held to the actions that are."
            )
    return allowed, memory


def _standing(visit: Visit, served: bool) -> np.ndarray:
    """The prescriptions at a step with no decision, as `respond` gives them: the last dose."""
    prescriptions = prescribed(np.nan_to_num(visit.previous_action)[:, None])
    if served:
        prescriptions[np.isnan(visit.previous_action) | (not visit.schema.kept), 1] = np.nan
    return prescriptions


def as_table(answer: np.ndarray, policy: Policy, schema: Schema) -> np.ndarray:
    """A policy's response as probabilities, (..., action): doses are spread over the candidates."""
    if gives_doses(policy, schema):
        return to_table(answer, schema.action_column.values)
    return answer


def ask(policy: Policy, visit: Visit, memory: Memory, *, bound: bool = True) -> Answer:
    """What `respond` gives, `as_table`."""
    answer, memory = respond(policy, visit, memory, bound=bound)
    return as_table(answer, policy, visit.schema), memory


def responses(policy: Policy, data: Trajectories) -> np.ndarray:
    """What `respond` gives for recorded histories: (person, step, column)."""
    return along_table(partial(respond, policy), data, 0)


def answers(policy: Policy, data: Trajectories, *, bound: bool = True) -> np.ndarray:
    """What `ask` gives for recorded histories: (person, step, action)."""
    return along_table(partial(ask, policy, bound=bound), data, len(labels_of(policy, data.schema)))


def actions_of(schema: Schema) -> tuple:
    """The labels of the actions. A study that has none is refused."""
    if schema.action is None:
        raise DataError(
            "A policy needs an action column; name one with action=. Without actions, audit a "
            "score with audit_score, or make fair features with posterior.fair_table(data)."
        )
    return schema.actions
