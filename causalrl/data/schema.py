"""Which column plays which role, and each column's type: all that is frozen at training."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from causalrl._runtime.names import apart
from causalrl.constants.work import MOST_ACTIONS
from causalrl.data.clock import Clock
from causalrl.data.column import Column, as_marks
from causalrl.data.conditions import Condition, Variable, holds, parse
from causalrl.errors import DataError, listing

LAYOUTS = ("decision", "outcome")
LISTED_ROLES = ("sensitive", "states", "covariates", "context")
"""The roles that several columns may share."""

TIME = "time"
"""What a model calls the clock."""
ELAPSED = "elapsed"
"""What a model calls the gap since the last visit."""
STAGE = "(stage)"
"""What a model calls the number of the step."""
PREVIOUS = "_prev"
"""The suffix that names a variable one step earlier."""

Presence = tuple[bool, ...]
"""Whether a variable exists at each stage. The last goes on for ever."""

ALWAYS: Presence = (True,)
ONCE: Presence = (True, False)
LATER = "stages horizon final closed payoffs endings allowed weights cluster end wide made"
LATER += " irregular window spare weeks zone decides kept first_stage missing visits"
LATER += " context score incomplete lower_is_better randomised"
LATER += " numeric treatments marks stated resolution margin"
"""The fields that are saved, and digested, only where they are used. A saved posterior knows its
data by their digest, so a new field must not change that."""


def joint_action(treatments: Iterable[str]) -> str:
    """The name of the action that some treatments make together."""
    return "+".join(treatments)


def existence(presence: Presence, steps: int) -> np.ndarray:
    """(steps,): whether a variable with this pattern exists at each step."""
    return np.take(presence, np.arange(steps), mode="clip")


def latest(presence: Presence, steps: int) -> np.ndarray:
    """For each step, the last stage up to it at which the variable exists, or else 0."""
    return np.maximum.accumulate(existence(presence, steps) * np.arange(steps))


def only_at(steps: Iterable[int]) -> Presence:
    """The pattern of a variable that exists at these steps, and at no other."""
    steps = set(steps)
    return tuple(k in steps for k in range(max(steps) + 2))


def _at_levels(amounts: tuple, levels: np.ndarray) -> np.ndarray:
    """The amount for each level number. A blank counts as level 0."""
    return np.array(amounts, float).take(np.nan_to_num(levels).astype(int), mode="clip")


def in_use(value: Any) -> dict[str, Any]:
    """The fields of a schema, a clock or a column, less the `LATER` ones that are not used."""
    entries = {f.name: getattr(value, f.name) for f in fields(value)}
    return {name: x for name, x in entries.items() if x or name not in LATER.split()}


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise DataError(
            f"Unknown layout {layout!r}. Use 'decision' if a row holds a state and the "
            "action taken on it, or 'outcome' if it holds an action and the state "
            "that it led to. A table with all of a person's stages in one row is read as 'wide'."
        )


@dataclass(frozen=True)
class Schema:
    """The roles and types of a table's columns, and the study's design. It holds no one's
    records.

    Reading fills it in three passes: the roles that the user named; the `columns` and the
    `clock`; and the design, which is the fields from `stages` on. Until the second, `columns` is
    empty. The fields' names are saved and digested, so they cannot change.
    """

    id: str = "id"
    time: str = "time"
    has_id: bool = True
    has_time: bool = True
    sensitive: tuple[str, ...] = ()
    states: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    action: str | None = None
    reward: str | None = None
    terminal: str | None = None
    layout: str = "decision"
    columns: Mapping[str, Column] = field(default_factory=dict, hash=False)
    clock: Clock = field(default_factory=Clock)
    stages: Mapping[str, Presence] = field(default_factory=dict, hash=False)
    """For the states and the reward, if they do not always exist."""
    horizon: int | None = None
    """The number of decisions, if the study is a fixed series of stages."""
    final: bool = False
    """Whether the reward comes with an ending, or else at the last stage."""
    closed: bool = False
    """Whether the terminal flag is true for everyone at the last stage."""
    payoffs: tuple[float | None, ...] = ()
    """The reward at each level of the terminal column, where that alone fixes it."""
    endings: tuple[float, ...] = ()
    """What each kind of ending is worth to the user. They are the terminal's levels from 1."""
    allowed: tuple[str | None, ...] = ()
    """For each action, where it exists, as the user wrote it."""
    weights: str | None = None
    cluster: str | None = None
    end: str | None = None
    wide: bool = False
    made: tuple[str, ...] = ()
    """The columns that reading added."""
    decides: Presence = ()
    """The stages that have a decision, if not all do. At the others, the last action stands."""
    kept: bool = False
    """Whether the one action goes on being given, as the arm of a trial does."""
    first_stage: int = 0
    """The number of a wide table's first action."""
    context: tuple[str, ...] = ()
    """Those of the `states` that neither the group nor the action affects."""
    score: str | None = None
    """The one of the `states` that is a recorded score, and so is caused by the others."""
    incomplete: tuple[str, ...] = ()
    """The covariates that some people lack."""
    lower_is_better: bool = False
    """Whether the reward is a harm."""
    randomised: bool = False
    """Whether the actions were assigned by chance, given what is recorded."""
    numeric: tuple[str, ...] = ()
    """The action's and the attributes' columns that are quantities."""
    treatments: tuple[str, ...] = ()
    """The columns of treatments that are given together. The `action` is then their combination,
    which no table has."""

    def __post_init__(self) -> None:
        check_layout(self.layout)
        lists = "payoffs", "endings", "allowed", "made", "decides", "incomplete"
        for role in (*LISTED_ROLES, *lists, "numeric", "treatments"):
            object.__setattr__(self, role, tuple(getattr(self, role)))
        object.__setattr__(self, "stages", {k: tuple(x) for k, x in self.stages.items()})

    def to_dict(self) -> dict[str, Any]:
        """The schema as plain JSON values, for digests."""
        entries = {key: list(v) if isinstance(v, tuple) else v for key, v in in_use(self).items()}
        columns = [
            {
                "name": c.name,
                "levels": None if c.levels is None else list(c.levels),
                "ordered": c.ordered,
            }
            for c in self.columns.values()
        ]
        clock = in_use(replace(self.clock, zone=None))  # A text file gives offsets, and no zone.
        return {**entries, "columns": columns, "clock": clock}

    # Roles

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        """The columns in each role that has any, as the user named them, but for the times."""
        roles = {
            "sensitive": self.sensitive,
            "covariates": self.covariates,
            "states": tuple(x for x in self.states if x not in (*self.context, self.score)),
            "context": self.context,
        }
        for role in "score", "action", "reward", "terminal", "weights", "cluster":
            roles[role] = self.in_tables(filter(None, [getattr(self, role)]))
        return {role: names for role, names in roles.items() if names}

    @property
    def key_columns(self) -> list[str]:
        """The columns that say whose row it is, and when, in a table with a row for each step."""
        keys = [self.id] if self.has_id else []
        return [*keys, self.time] if self.has_time and not self.counted else keys

    @property
    def timed_columns(self) -> list[str]:
        """The columns that hold times."""
        return list(filter(None, (self.time if self.has_time else None, self.end)))

    @property
    def table_columns(self) -> list[str]:
        """Every column that a table with this schema has. Only training reads weights and ends."""
        once = () if self.columns else filter(None, (self.weights, self.end))
        return [*self.key_columns, *self.baseline, *self.in_tables(self.changing), *once]

    def in_tables(self, names: Iterable[str]) -> tuple[str, ...]:
        """The names, with any `treatments` in place of their combination."""
        parts = {self.action: self.treatments}
        return tuple(part for name in names for part in parts.get(name) or [name])

    @property
    def action_names(self) -> tuple[str, ...]:
        """The action's columns in a table, which are also its nodes in a graph."""
        return self.in_tables(filter(None, [self.action]))

    @property
    def baseline(self) -> tuple[str, ...]:
        """The columns with one value per person."""
        return (*self.sensitive, *self.covariates, *filter(None, [self.cluster]))

    @property
    def changing(self) -> tuple[str, ...]:
        """The columns with a value at each step."""
        return self.states + self.events

    @property
    def events(self) -> tuple[str, ...]:
        """The columns that follow a state: the ones that the outcome layout puts a row later."""
        names = (self.action, self.reward, self.terminal)
        return tuple(name for name in names if name is not None and name not in self.states)

    @property
    def timing(self) -> tuple[str, ...]:
        """The gap since the last visit, if visits are irregular."""
        return (ELAPSED,) if self.clock.irregular else ()

    @property
    def counted(self) -> bool:
        """Whether the table had no time column, so that the order of its rows gave the steps."""
        return self.time in self.made

    @property
    def reward_is_state(self) -> bool:
        """Whether the reward is the next value of a state, as the outcome layout allows."""
        return self.reward in self.states

    @property
    def has_own_reward(self) -> bool:
        """Whether the user's table has a column that is the reward, and no state."""
        return self.reward in self.events and self.reward not in self.made

    @property
    def sign(self) -> int:
        """The factor that turns a reward into utility, of which more is always better."""
        return -1 if self.lower_is_better else 1

    @property
    def direction(self) -> str:
        """Which way is better, in the words that go with every value that is shown."""
        return f"{'lower' if self.lower_is_better else 'higher'} is better"

    def with_made(self, role: str, stem: str) -> Schema:
        """The schema with a numeric column that reading adds in this `role`, named after `stem`."""
        name = apart(stem, {self.id, self.time, *self.columns})
        changes: dict[str, Any] = {role: name, "columns": {**self.columns, name: Column(name)}}
        return replace(self, made=(*self.made, name), **changes)

    # Types

    def column(self, name: str) -> Column:
        """A column's type. One that has none recorded, as the weights have not, is numeric."""
        return self.columns.get(name) or Column(name)

    def levels(self, name: str | None) -> tuple:
        """A column's labels, in the order of their level numbers. Empty if it has none."""
        return () if name is None else self.column(name).levels or ()

    def has_text(self, name: str) -> bool:
        """Whether any of a column's labels is text."""
        return any(isinstance(level, str) for level in self.levels(name))

    @property
    def action_column(self) -> Column:
        return self.columns[str(self.action)]

    @property
    def actions(self) -> tuple:
        """The action labels, in the order of their level numbers, or else the candidate doses."""
        return self.column(self.action).options if self.action else ()

    @property
    def dosed(self) -> bool:
        """Whether the action is a quantity: a dose."""
        return self.action in self.numeric

    @property
    def actions_in_words(self) -> str:
        """What a policy chooses among, for its description."""
        actions = self.actions
        if self.dosed and len(actions) > 8:
            return f"{len(actions)} doses from {actions[0]:g} to {actions[-1]:g}"
        return f"{'doses' if self.dosed else 'actions'} {listing(actions)}"

    def with_doses(self, doses: Iterable | None = None, margin: float | None = None) -> Schema:
        """The schema with other candidate doses, or another margin. Neither is in the digest."""
        if doses is None and margin is None:
            return self
        if not self.dosed:
            fix = f"Read the data with numeric={self.action!r}, if that is a quantity."
            if self.treatments:
                fix = "Among several treatments, any change of combination counts. Leave it out."
            raise DataError(
                f"{'margin' if doses is None else 'doses'}= is for one numeric action. {fix}"
            )
        column = self.action_column
        if doses is not None:
            column = replace(column, marks=as_marks(doses, "doses="))
            if len(column.marks) > MOST_ACTIONS:
                raise DataError(
                    f"doses= has {len(column.marks):,}, and the limit is {MOST_ACTIONS}."
                )
        if margin is not None:
            if isinstance(margin, bool) or not (
                isinstance(margin, Real) and 0 <= margin < math.inf
            ):
                raise DataError(f"margin= is an amount of {self.action!r}, from 0, not {margin!r}.")
            column = replace(column, margin=float(margin))
        return replace(self, columns={**self.columns, column.name: column})

    def treatment_values(self, name: str) -> np.ndarray:
        """One treatment's number, or level number, in each of the `actions`."""
        k = self.treatments.index(name)
        return np.array([self.columns[name].encode_one(action[k]) for action in self.actions])

    # Worlds

    @property
    def world_shape(self) -> tuple[int, ...]:
        """The number of levels, or of compared values, of each attribute."""
        return tuple(len(self.column(name).options) for name in self.sensitive)

    @property
    def worlds(self) -> int:
        """The number of worlds: combinations of the levels of the sensitive attributes."""
        return math.prod(self.world_shape)

    @property
    def world_names(self) -> tuple:
        """The levels of one attribute, or text such as "White, 1" for several."""
        levels = [self.column(name).options for name in self.sensitive]
        if len(levels) == 1:
            return levels[0]
        return tuple(", ".join(map(str, world)) for world in product(*levels))

    @property
    def world_codes(self) -> np.ndarray:
        """Positions among the options, (worlds, attributes). The first changes slowest."""
        return np.array(list(np.ndindex(*self.world_shape)), dtype=np.int64)

    @property
    def world_values(self) -> dict[str, np.ndarray]:
        """The worlds as interventions: what each sets each attribute to, (world,)."""
        codes = zip(self.sensitive, self.world_codes.T, strict=True)
        return {name: self.column(name).values[positions] for name, positions in codes}

    @property
    def graded(self) -> tuple[str, ...]:
        """The attributes that are quantities. With any, a person's real world is none of those
        that are compared, and their group is the nearest."""
        return tuple(name for name in self.sensitive if name in self.numeric)

    @property
    def other_worlds(self) -> int:
        """How many of the worlds are not a person's real one."""
        return self.worlds - (not self.graded)

    def group_of(self, values: Mapping[str, Any]) -> np.ndarray:
        """The group of people with these attributes, as a position among the worlds."""
        codes = [self.column(name).nearest(values[name]).astype(int) for name in self.sensitive]
        return np.ravel_multi_index(codes, self.world_shape)

    # Stages

    def presence(self, name: str) -> Presence:
        """The stages at which a variable exists."""
        if name == self.action or name in self.treatments:
            return self.decides or ALWAYS
        return (False, True) if name in self.timing else self.stages.get(name, ALWAYS)

    def exists(self, name: str, step: int) -> bool:
        """Whether a variable exists at a step."""
        presence = self.presence(name)
        return presence[min(step, len(presence) - 1)]

    def decides_at(self, step: int) -> bool:
        """Whether this step has a decision."""
        return self.exists(str(self.action), step)

    @property
    def standing(self) -> tuple[str, ...]:
        """The variables whose last value stands at the stages where they do not exist: the action
        and, if that is decided only once, the states that were recorded only then."""
        if not self.decides:
            return ()
        entry = [x for x in self.states if self.presence(x) == self.decides == ONCE]
        return (*entry, str(self.action), *self.treatments)

    @property
    def constants(self) -> tuple[str, ...]:
        """The `standing` variables that act alike at every step, as a covariate does."""
        return tuple(x for x in self.standing if x in self.states or self.kept)

    @property
    def finite(self) -> bool:
        """Whether nothing can be said of decisions after the last of the stages."""
        stops = any(not self.presence(x)[-1] for x in self.changing if x not in self.constants)
        reward = self.presence(str(self.reward))
        # A reward that only starts late goes on like any other.
        steady = not any(reward[:-1]) and len(reward) < (self.horizon or 0) + self.reward_is_state
        return bool(self.horizon) and (self.wide or self.final or stops or not steady)

    # Allowed actions

    @property
    def restricts(self) -> bool:
        """Whether there are steps at which a policy may not take every action."""
        return bool(self.allowed or self.decides)

    @property
    def last_action(self) -> str:
        """What conditions call the previous action."""
        return f"{self.action}{PREVIOUS}"

    @property
    def variables(self) -> dict[str, Variable]:
        """What a condition on the actions may name."""
        names = (*self.covariates, *self.states, *self.timing)
        variables = {name: Variable(name, self.columns[name]) for name in names}
        if self.has_time:
            variables[self.time] = Variable(TIME, Column(self.time), self.clock.read_one)
            if self.action:
                variables[self.last_action] = Variable(self.last_action, self.action_column)
        return variables

    @cached_property
    def conditions(self) -> tuple[Condition | None, ...]:
        """`allowed`, parsed: a condition for each action, or None if it always exists."""
        parsed = []
        for action, text in zip(self.actions, self.allowed, strict=False):
            try:
                parsed.append(None if text is None else parse(text, self.variables))
            except DataError as error:
                raise DataError(
                    f"The condition for the action {action!r} is wrong: {error}"
                ) from None
        return tuple(parsed)

    def known_at(
        self, step: int, values: Mapping[str, Any], time: Any, previous_action: Any
    ) -> dict[str, Any]:
        """What a condition may read at a step."""
        known = {name: x for name, x in values.items() if self.exists(name, step)}
        if step > (self.decides or ALWAYS).index(True):
            known[self.last_action] = previous_action
        return known | {TIME: time, STAGE: np.full(np.shape(time), float(step))}

    def open_actions(self, known: Mapping[str, Any], *, unknown: bool = False) -> np.ndarray:
        """Whether each action is surely allowed, on a new first axis; if `unknown`, possibly."""
        conditions = self.conditions or [None] * len(self.actions)
        is_open = [x is None or holds(x, known, unknown=unknown) for x in conditions]
        if self.decides:
            decided = np.take(self.decides, known[STAGE].astype(int), mode="clip")
            # Before the first decision, the first level holds the action's place.
            standing = np.nan_to_num(
                self.action_column.nearest(known.get(self.last_action, np.nan))
            )
            is_open = [np.where(decided, x, standing == k) for k, x in enumerate(is_open)]
        return np.stack(np.broadcast_arrays(*is_open, known[TIME])[:-1])

    def choices(self, known: Mapping[str, Any]) -> np.ndarray:
        """The actions that a policy may take: those that are surely allowed or, if blanks leave
        none, those that may be. Where the conditions leave none at all, they do not bind."""
        is_open = self.open_actions(known)
        any_open = is_open.any(0)
        if not any_open.all():
            is_open = np.where(any_open, is_open, self.open_actions(known, unknown=True))
        return is_open | ~is_open.any(0)

    # Endings

    @property
    def ending_kinds(self) -> int:
        """The levels of the terminal column that end the process. A plain flag has one."""
        return len(self.endings) or 1

    @cached_property
    def fixed(self) -> dict[str, tuple[tuple[Condition, float], ...]]:
        """For an outcome, the conditions under which the design leaves it one value."""
        terminal = str(self.terminal)
        last = (">=", STAGE, (self.horizon or math.inf) - 1)
        cases: list[tuple[Condition, float]] = []
        for level, amount in enumerate(self.payoffs):
            reached: Condition = "in", terminal, (level,)
            if self.final and not level:
                reached = "and", reached, ("not", last)
            if amount is not None:
                cases.append((reached, amount))
        rewards = {str(self.reward): tuple(cases)} if cases else {}
        return rewards | ({terminal: ((last, 1.0),)} if self.closed else {})

    def payoff(self, terminal: np.ndarray) -> np.ndarray:
        """The reward that these values of the terminal column fix, if reading made the reward."""
        return _at_levels(self.payoffs, terminal) + 0 * terminal  # A blank stays blank.

    def ending_value(self, terminal: np.ndarray) -> np.ndarray:
        """What these values of the terminal column add to the reward."""
        return _at_levels((0.0, *self.endings), terminal)
