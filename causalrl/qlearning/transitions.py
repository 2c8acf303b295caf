"""What fitted Q-iteration learns from: states, and the decisions that link them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.work import CHEAP_WORLD_SAMPLES, MAX_SAMPLED_STATES, WORLD_SAMPLES
from causalrl.data import Trajectories
from causalrl.data.schema import ELAPSED
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.inference.latent.imputation import retrace
from causalrl.model.records import Records
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Encoder
from causalrl.policies.runner import SimulatedRunner
from causalrl.policies.visit import remembered
from causalrl.qlearning.censoring import Censoring
from causalrl.qlearning.positivity import PositivityViolation, in_any_world

_BY_STATE = "states", "stage", "choices", "violations", "behaviour"
"""The arrays of `Transitions` whose last axis is the state. The others have an entry a decision."""


@dataclass(frozen=True)
class Transitions:
    """A row for each decision. `now` and `then` are columns of `states`, (feature, state)."""

    states: np.ndarray
    person: np.ndarray
    step: np.ndarray
    now: np.ndarray
    then: np.ndarray
    action: np.ndarray
    """A level number, or a dose."""
    reward: np.ndarray
    """NaN where it was not recorded."""
    going_on: np.ndarray
    """The probability that the process did not end."""
    weight: np.ndarray
    """How much the row says about what comes next: 0 if the person was not seen again."""
    reward_weight: np.ndarray
    """How many decisions the row's reward stands for: 0 if it was not recorded."""
    copies: int = 1
    """How many sampled sets of worlds stand for each recorded decision."""
    wait: Any = 1.0
    """The units of time until the next decision."""
    sampling_weight: Any = 1.0
    """The person's, which is a factor of the two other weights."""
    stage: np.ndarray | None = None
    """Each state's step."""
    choices: np.ndarray | None = None
    """The allowed actions, (action, world, state), with one world unless the state is fair."""
    violations: np.ndarray | None = None
    """Which actions enter a positivity violation, in any of those worlds: (action, state)."""
    behaviour: np.ndarray | None = None
    """The behaviour policy, averaged over worlds: (action, state)."""
    simulated_from: int = sys.maxsize
    """The number of the first person who is simulated, with a recorded person's covariates."""

    def discount(self, gamma: float) -> np.ndarray:
        """What each decision's next state counts for."""
        return gamma**self.wait * self.going_on

    def _arrays(self) -> list:
        return [(name, x) for name, x in vars(self).items() if isinstance(x, np.ndarray)]

    def take(self, rows: np.ndarray) -> Transitions:
        """These decisions, with the states that they link."""
        linked, places = np.unique([self.now[rows], self.then[rows]], return_inverse=True)
        parts: dict = {
            name: x[..., linked if name in _BY_STATE else rows] for name, x in self._arrays()
        }
        parts["now"], parts["then"] = places.reshape(2, -1)
        return replace(self, **parts)

    def with_simulated(self, other: Transitions) -> Transitions:
        """The first copy of these decisions, and then those of simulated people.

        Beside so many rows, further samples of the records' worlds would only take time.
        """
        once = self.take(np.arange(len(self.now) // self.copies))
        states = once.states.shape[1]
        people = once.person.max() + 1
        other = replace(
            other, now=other.now + states, then=other.then + states, person=other.person + people
        )
        both: dict = {
            name: np.concatenate([vars(once)[name], x], -1) for name, x in other._arrays()
        }
        return replace(other, **both, simulated_from=people)


def _linked(
    data: Trajectories, followed: np.ndarray, decided: np.ndarray, copies: int = 1, **tables: Any
) -> Transitions:
    """Transitions from tables whose last axes are (person, step) or (copy, person, step).

    The `followed` cells become states, and the `decided` ones rows. Each table is named for its
    field, and is left out if None. The weights are multiplied by the people's sampling weights.
    """
    cells = np.nonzero(decided)
    person, step = cells[-2:]
    now = followed.cumsum().reshape(followed.shape)[cells] - 1
    stage = np.nonzero(followed)[-1]
    then = now + (np.diff(stage, append=0)[now] > 0)
    fields = {
        name: table[..., followed] if name in _BY_STATE else table[cells]
        for name, table in tables.items()
        if table is not None
    }
    if not data.schema.dosed:
        fields["action"] = fields["action"].astype(int)
    for name in "weight", "reward_weight", "sampling_weight":
        fields[name] = fields.get(name, 1) * data.mass[person]
    return Transitions(
        person=person, step=step, now=now, then=then, stage=stage, copies=copies, **fields
    )


def utilities(rewards: np.ndarray, steps: np.ndarray, data: Trajectories) -> np.ndarray:
    """What a learner maximises: these steps' rewards, centred, and negated if they are harms.

    The recorded mean stays in where taking it off would change policies' ranks: where a policy can
    change how many rewards there are, or how long they take to come.
    """
    schema = data.schema
    if schema.clock.irregular or data.ends[:, : data.horizon - schema.finite].any():
        return schema.sign * rewards
    presence = schema.presence(str(schema.reward))
    earning = np.array(presence[schema.reward_is_state :] or presence)
    recorded = data.rewards[:, earning.take(range(data.steps), mode="clip")]
    return schema.sign * (rewards - earning.take(steps, mode="clip") * np.nanmean(recorded))


def weighted_transitions(censoring: Censoring, rewards: np.ndarray, **masks: Any) -> Transitions:
    """The decisions whose actions were recorded, between the states that the censoring reads."""
    data = censoring.data
    schema = data.schema
    last = np.arange(data.steps) == (schema.horizon or 1) - 1
    last &= data.horizon == 1 or schema.finite
    return _linked(
        data,
        data.followed,
        data.decisions & ~np.isnan(censoring.actions),
        states=censoring.states,
        action=censoring.actions,
        reward=rewards,
        going_on=1.0 - (data.ends | last),
        weight=np.where(last, 1, censoring.continued),
        reward_weight=censoring.of_rewards(rewards),
        wait=data.waits,
        **masks,
    )


def recorded_transitions(
    encoder: Encoder, data: Trajectories, violations: Sequence[PositivityViolation]
) -> Transitions:
    """The recorded decisions, between the encoder's states, with the actions open at each."""
    schema = data.schema
    masks = {}
    if schema.restricts:
        masks["choices"] = np.moveaxis(data.choices, -1, 0)[:, None]
    if violations:
        shown = (encoder.shown(schema, data.known_at(step)) for step in range(data.steps))
        entered = [in_any_world(violations, x, len(schema.actions), (len(data),)) for x in shown]
        masks["violations"] = np.stack(entered, -1)
    censoring = Censoring(data, encoder.histories(data))
    return weighted_transitions(censoring, encoder.rewards(data), **masks)


@dataclass(frozen=True)
class FairHistories:
    """Sampled fair states and what followed, as tables (..., copy, person, step), and as rows."""

    features: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    transitions: Transitions


def copies_for(fair: FairStates, data: Trajectories, cheap: bool = False) -> int:
    """How often to sample the worlds: several times if they are uncertain and the data are few.

    The variance that sampling adds to Q falls as one over the copies, and where actions differ
    little it decides the policy. So a learner for which rows are `cheap` gets more.
    """
    model = fair.frozen.model
    records = Records.of(model, data)
    exact = all(x.rule.exact or model.nodes[x.node].held for x in model.equations.values())
    gapped = records.gapped or any(records.gaps(name).any() for name in model.outcomes)
    if exact and fair.particles == 1 and not gapped:
        return 1
    wanted = WORLD_SAMPLES
    room = MAX_SAMPLED_STATES
    if cheap:
        wanted = CHEAP_WORLD_SAMPLES
        room = np.clip(4_000_000 // max(len(fair.names()), 1), room, 4 * room)
    copies = int(np.clip(allowance(room) // data.followed.sum(), 1, wanted))
    if copies < wanted:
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

    Rewards and endings are averaged over the worlds, by the groups' shares. A last decision is
    followed by a simulated step. After a real death the other worlds go on, and the states must
    not tell which world was real.
    """
    model = fair.frozen.model
    shares = fair.frozen.shares[0]
    schema = data.schema
    actions = len(schema.actions)
    draws = fair.frozen.take(np.zeros(copies, int))
    steps = np.arange(data.steps + 1)
    lengths = np.maximum(data.lengths, (data.acted * (steps[1:] + 1)).max(1))

    shape = copies, len(data), len(steps)
    features = np.zeros((len(fair.names()), *shape))
    action, ending_reward = np.zeros((2, *shape))
    going_on, wait = np.ones((2, *shape))
    reward = np.full(shape, np.nan)
    behaviour = np.zeros((actions, *shape)) if fair.with_behaviour else None
    choices = np.ones((actions, schema.worlds, *shape), bool) if schema.restricts else None
    entered = np.zeros((actions, *shape), bool) if violations else None

    worlds = Worlds.of(draws, data)
    shown = SimulatedRunner([], data)
    memory = None
    for step in run(worlds, retrace(draws, data, rng), lengths):
        people = worlds.people
        now = ..., people, step
        if fair.gridded:
            features[now] = fair.features(worlds, copies)
        else:  # A belief rests on the past alone, so the policy learns from the filter's.
            kept = None if worlds.kept is None else np.tile(worlds.kept, copies)
            sample, memory = fair.encode(shown.visit(worlds, False), remembered(memory, kept))
            features[now] = sample.features.reshape(-1, copies, len(people))
        action[now] = worlds.real(schema.action)
        if behaviour is not None:
            behaviour[now] = fair.behaviour(worlds, copies)
        if model.has_reward and step >= schema.reward_is_state:
            earned = worlds.everywhere(str(schema.reward), absent=0).numpy()
            reward[:, people, step - schema.reward_is_state] = shares @ earned
        if schema.terminal:
            ended = worlds.everywhere(schema.terminal, absent=0).numpy()
            going_on[now] = 1 - shares @ (ended > 0)
            ending_reward[now] = shares @ schema.ending_value(ended)
        if step and schema.clock.irregular:
            wait[:, people, step - 1] = worlds.real(ELAPSED)
        if violations or schema.restricts:
            known = worlds.known(lambda key: worlds.everywhere(*key))
        if choices is not None:
            choices[now] = schema.choices(known).swapaxes(1, 2)
        if entered is not None:
            entered[now] = in_any_world(violations, known, actions, (copies, len(people)))
    reward += ending_reward

    stages = model.graph.stages.get(str(schema.reward))
    if (stages and not schema.endings) or schema.finite:  # After them, nothing is left to earn.
        last = max(stages) - schema.reward_is_state if stages else (schema.horizon or 0) - 1
        going_on[..., steps >= last] = 0
    traits = fair.trait_features * fair.gridded
    if traits:  # In use, a trait is known from the past alone, so the policy learns from that.
        latest = np.minimum(steps, data.lengths[:, None] - 1)
        filtered = np.take_along_axis(fair.histories(data)[-traits:], latest[None], -1)
        features[-traits:] = filtered[:, None]
    rows = _linked(
        data,
        np.broadcast_to(steps < lengths[:, None], shape),
        np.tile(data.decisions, (copies, 1, 1)),
        copies,
        states=features,
        action=action,
        reward=reward,
        going_on=going_on * (data.horizon > 1),
        wait=wait,
        choices=choices,
        violations=entered,
        behaviour=behaviour,
    )
    return FairHistories(features, action, reward, rows)
