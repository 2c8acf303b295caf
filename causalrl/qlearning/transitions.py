"""What fitted Q-iteration learns from: states, and the decisions that link them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Schema, Trajectories
from causalrl.data.schema import ELAPSED
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.inference.latent.imputation import retrace
from causalrl.model.records import Records
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Encoder
from causalrl.policies.splits import Known
from causalrl.qlearning.censoring import Censoring, actions_in_force
from causalrl.qlearning.positivity import PositivityViolation, in_any_world

_BY_ROW = "person step now then action reward going_on weight reward_weight wait mass".split()  # noqa: SIM905
_BY_STATE = "states", "stage", "choices", "violations", "care"


@dataclass(frozen=True)
class Transitions:
    """A row for each decision. `now` and `then` are columns of `states`, (feature, state)."""

    states: np.ndarray
    person: np.ndarray
    step: np.ndarray
    now: np.ndarray
    then: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    """NaN where it was not recorded."""
    going_on: np.ndarray
    """The chance that the process did not end."""
    weight: np.ndarray
    """How much the row says about what comes next: 0 if the person was not seen again."""
    reward_weight: np.ndarray
    """How many decisions the row's reward stands for: 0 if it was not recorded."""
    copies: int = 1
    """How many sampled sets of worlds stand for each recorded decision."""
    wait: np.ndarray | float = 1.0
    """The units of time until the next decision."""
    mass: np.ndarray | float = 1.0
    """The part of the two weights that is the person's sampling weight."""
    stage: np.ndarray | None = None
    """Each state's step."""
    choices: np.ndarray | None = None
    """The allowed actions, (action, world, state), with one world unless the state is fair."""
    violations: np.ndarray | None = None
    """Which actions would be taken in a void, in any of those worlds: (action, state)."""
    care: np.ndarray | None = None
    """The logged care, averaged over worlds: (action, state)."""
    simulated_from: int | None = None
    """The number of the first person who is simulated, with a recorded person's covariates."""

    def discount(self, gamma: float) -> np.ndarray:
        """What the next state's value counts for."""
        return gamma**self.wait * self.going_on

    def _by_row(self) -> dict[str, np.ndarray]:
        return {name: np.broadcast_to(getattr(self, name), self.now.shape) for name in _BY_ROW}

    def take(self, rows: np.ndarray) -> Transitions:
        """These decisions, with the states that they link."""
        parts = {name: x[rows] for name, x in self._by_row().items()}
        used, places = np.unique(np.r_[parts["now"], parts["then"]], return_inverse=True)
        parts["now"], parts["then"] = np.split(places, 2)
        parts |= {n: x[..., used] for n in _BY_STATE if (x := getattr(self, n)) is not None}
        return replace(self, **parts)

    def joined(self, other: Transitions) -> Transitions:
        """The decisions of both, whose people are not the same."""
        ours, theirs, count = self._by_row(), other._by_row(), self.states.shape[1]
        for name, shift in ("now", count), ("then", count), ("person", self.person.max() + 1):
            theirs[name] = theirs[name] + shift
        for own, copies in (ours, self.copies), (theirs, other.copies):
            own |= {name: own[name] / copies for name in ("weight", "reward_weight", "mass")}
        for name in (name for name in _BY_STATE if getattr(other, name) is not None):
            ours[name], theirs[name] = getattr(self, name), getattr(other, name)
        both: Any = {name: np.concatenate([x, theirs[name]], -1) for name, x in ours.items()}
        return Transitions(**both, simulated_from=int(self.person.max()) + 1)

    def at(self, stage: int) -> Transitions:
        """The decisions of one stage, with their own states alone, and no way on."""
        return replace(self, then=self.now).take(self.step == stage)


def without_level(rewards: np.ndarray, steps: np.ndarray, data: Trajectories) -> np.ndarray:
    """The rewards of these steps, less the recorded mean if that changes no policy's rank.

    It would where a policy can change how many rewards there are, or how long they take to come.
    """
    schema = data.schema
    if schema.clock.irregular or data.ends[:, : data.horizon - schema.finite].any():
        return rewards
    presence = schema.presence(str(schema.reward))
    earns = np.take(presence, steps + schema.reward_is_state, mode="clip")
    earned = np.take(presence, np.arange(data.steps) + schema.reward_is_state, mode="clip")
    return rewards - earns * np.nanmean(data.rewards[:, earned])


class ActionMasks:
    """Collects, step by step, the actions that are allowed and those that enter a void."""

    def __init__(
        self, schema: Schema, violations: Sequence[PositivityViolation], worlds: int, *shape: int
    ) -> None:
        """`shape` is (copy, person, step)."""
        self.schema, self.violations, count = schema, violations, len(schema.actions)
        self.choices = np.ones((count, worlds, *shape), bool) if schema.restricts else None
        self.entered = np.zeros((count, *shape), bool) if violations else None

    def note(self, people: np.ndarray, step: int, known: Known, guarded: Known) -> None:
        """The values broadcast to (copy, world, person)."""
        if self.choices is not None:
            found = self.schema.choices(known)
            self.choices[..., people, step] = (
                found if found.ndim == 4 else found[:, None, None]
            ).swapaxes(1, 2)
        if self.entered is not None:
            shape = self.entered.shape[1], len(people)
            self.entered[..., people, step] = in_any_world(
                self.violations, guarded, len(self.entered), shape
            )

    def added(self, rows: Transitions, followed: np.ndarray) -> Transitions:
        choices, violations = (
            None if x is None else x[..., followed] for x in (self.choices, self.entered)
        )
        return replace(rows, stage=np.nonzero(followed)[-1], choices=choices, violations=violations)


def recorded(weights: Censoring, rewards: np.ndarray) -> Transitions:
    """The decisions whose actions were recorded, between the states that the weights read."""
    data, features = weights.data, weights.states
    taken = actions_in_force(data)
    person, step = rows = np.nonzero(data.decisions & ~np.isnan(taken))
    now = (data.followed.cumsum().reshape(data.followed.shape) - 1)[rows]
    going_on, weight = 1.0 - data.ends[rows], weights.sequel[rows]
    if data.horizon == 1 or data.schema.finite:
        last = step == (data.schema.horizon or 1) - 1
        going_on, weight = np.where(last, 0, going_on), np.where(last, 1, weight)
    return Transitions(
        features[:, data.followed],
        person,
        step,
        now,
        now + (step + 1 < data.lengths[person]),
        taken[rows].astype(int),
        rewards[rows],
        going_on,
        weight * data.mass[person],
        weights.with_action(~np.isnan(rewards))[rows] * data.mass[person],
        wait=data.waits[rows],
        mass=data.mass[person],
    )


def recorded_transitions(
    encoder: Encoder, data: Trajectories, violations: Sequence[PositivityViolation]
) -> Transitions:
    rows = recorded(Censoring(data, encoder.histories(data)), encoder.rewards(data))
    limits = ActionMasks(data.schema, violations, 1, 1, *data.present.shape)
    for step in range(data.steps) if violations or data.schema.restricts else ():
        known = data.known_at(step)
        limits.note(np.arange(len(data)), step, known, encoder.shown(data.schema, known))
    return limits.added(rows, data.followed[None])


@dataclass(frozen=True)
class FairHistories:
    """Sampled fair states and what followed. Arrays are (..., copy, person, step)."""

    features: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    going_on: np.ndarray
    followed: np.ndarray
    wait: np.ndarray
    limits: ActionMasks
    care: np.ndarray | None


def copies_for(fair: FairStates, data: Trajectories, *, cheap: bool = False) -> int:
    """Sample the worlds several times if they are uncertain, unless the data are plentiful.

    The variance that sampling adds to Q falls as one over the copies, and where actions differ
    little it decides the policy. So a learner for which rows are `cheap` gets more.
    """
    model = fair.frozen.model
    coupled = [e for e in model.equations.values() if not model.nodes[e.node].held]
    certain = all(e.rule.exact for e in coupled) and fair.particles == 1
    records = Records.of(model, data)
    if certain and not records.gapped and not any(records.gaps(n).any() for n in model.outcomes):
        return 1
    rows, wanted = int(data.followed.sum()), 16 if cheap else 4
    room = max(50_000, min(200_000, 4_000_000 // len(fair.names()))) if cheap else 50_000
    if (copies := int(np.clip(allowance(room) // rows, 1, wanted))) < wanted:
        shortcut(f"The policy learnt from {copies} of {wanted} samples of each person's worlds.")
    return copies


@torch.no_grad()
def fair_histories(
    fair: FairStates,
    data: Trajectories,
    copies: int,
    rng: np.random.Generator,
    violations: Sequence[PositivityViolation] = (),
) -> FairHistories:
    """Every world of every person, with gaps filled from the model and all that was recorded.

    A last decision is followed by a simulated step. After a real death the other worlds go on,
    and the states must not tell which world was real.
    """
    model, schema, shares = fair.frozen.model, data.schema, fair.frozen.shares[0]
    draws = fair.frozen.take(np.zeros(copies, int))
    lengths = np.maximum(data.lengths, (data.acted * np.arange(2, data.steps + 2)).max(1))
    shape = copies, len(data), data.steps + 1
    features = np.zeros((len(fair.names()), *shape))
    action, reward, going_on = np.zeros(shape), np.full(shape, np.nan), np.ones(shape)
    worlds, wait, worth = Worlds.of(draws, data), np.ones(shape), np.zeros(shape)
    limits = ActionMasks(schema, violations, schema.worlds, *shape)
    care = np.zeros((len(schema.actions), *shape)) if fair.with_care else None
    for step in run(worlds, retrace(draws, data, rng), lengths):
        people, earner = worlds.people, step - schema.reward_is_state
        features[:, :, people, step] = fair.features(worlds, copies)
        action[:, people, step] = worlds.real(schema.action)
        if care is not None:
            care[:, :, people, step] = fair.care(worlds, copies)
        if model.has_reward and earner >= 0:
            earned = worlds.everywhere(str(schema.reward), absent=0).numpy()
            reward[:, people, earner] = shares @ earned
        if schema.terminal:
            ended = worlds.everywhere(schema.terminal, absent=0).numpy()
            going_on[:, people, step] = 1 - shares @ (ended > 0)
            worth[:, people, step] = shares @ schema.worth(ended)
        if step and schema.clock.irregular:
            wait[:, people, step - 1] = worlds.real(ELAPSED)
        if violations or schema.restricts:
            now = worlds.known(lambda key: worlds.everywhere(*key))
            limits.note(people, step, now, now)
    stages = model.graph.stages.get(str(schema.reward))
    if (stages and not schema.endings) or schema.finite:  # After them, nothing is left to earn.
        last = max(stages) - schema.reward_is_state if stages else (schema.horizon or 0) - 1
        going_on[..., max(last, 0) :] = 0
    if traits := fair.trait_features:
        # In use, a trait is known from the past alone, so that is what the policy learns from.
        latest = np.minimum(np.arange(shape[-1]), data.lengths[:, None] - 1)
        known = np.take_along_axis(fair.histories(data)[-traits:], latest[None], -1)
        features[-traits:] = known[:, None]
    followed = np.arange(shape[-1]) < lengths[:, None]
    return FairHistories(features, action, reward + worth, going_on, followed, wait, limits, care)


def fair_transitions(
    fair: FairStates,
    data: Trajectories,
    copies: int,
    rng: np.random.Generator,
    violations: Sequence[PositivityViolation],
) -> Transitions:
    sampled = fair_histories(fair, data, copies, rng, violations)
    followed = np.broadcast_to(sampled.followed, sampled.action.shape)
    rows = np.nonzero(np.broadcast_to(data.decisions, (copies, *data.decisions.shape)))
    now = (followed.cumsum().reshape(followed.shape) - 1)[rows]
    going_on = sampled.going_on[rows] * (data.horizon > 1)
    found = Transitions(
        sampled.features[:, followed],
        rows[1],
        rows[2],
        now,
        now + 1,
        sampled.action[rows].astype(int),
        sampled.reward[rows],
        going_on,
        data.mass[rows[1]],
        data.mass[rows[1]],
        copies,
        sampled.wait[rows],
        data.mass[rows[1]],
        care=None if sampled.care is None else sampled.care[:, followed],
    )
    return sampled.limits.added(found, followed)
