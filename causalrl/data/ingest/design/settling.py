"""The order in which the parts of a design are settled, and what follows from them all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from causalrl.constants.checks import TELLING_COUNT
from causalrl.data import limits
from causalrl.data.conditions import variables_of
from causalrl.data.ingest.design.decisions import with_decisions
from causalrl.data.ingest.design.draft import Draft
from causalrl.data.ingest.design.events import until_endings, with_event
from causalrl.data.ingest.design.rewards import with_closing_rewards, with_payoffs, with_rewards
from causalrl.data.ingest.design.stages import Stages, holes, seen_stages, stage_names, steps_given
from causalrl.data.schema import ONCE, TIME, Schema
from causalrl.errors import DataError, listing, warn


def settle(data: Draft, stages: Stages | None) -> Draft:
    """The data with a schema that holds the design, from `stages` or else from the blanks."""
    schema = data.schema
    given = _checked(stages, schema)
    action = given.get(data.action)
    reward = given.get(data.reward)
    if schema.terminal:
        data = until_endings(data)
    if not data.horizon or data.steps == 1:
        return with_payoffs(data)
    if schema.has_own_reward and schema.action and action is None:
        data = with_closing_rewards(data)
    if schema.has_own_reward and not schema.terminal and reward is None:
        data = with_event(data)
    if schema.action:
        data = with_decisions(data, action)
    for state in schema.states:
        data = _with_state(data, state, given.get(state))
    if schema.has_own_reward:
        data = with_rewards(data, reward)
    data = with_payoffs(data)
    return _with_horizon(data) if _is_staged(data) else data


def _checked(stages: Stages | None, schema: Schema) -> Mapping[str, Any]:
    """`stages`, with each entry a word that its column can take, or else a list."""
    words: dict = {schema.action: ("all", "once"), schema.reward: ("all", "last")}
    words |= dict.fromkeys(schema.states, ("all",))
    words |= dict.fromkeys(schema.treatments, words[schema.action])
    words.pop(None, None)
    stages = {} if stages is None else stages
    if not isinstance(stages, Mapping) or not all(
        name in words and (not isinstance(x, str) or x in words[name]) for name, x in stages.items()
    ):
        raise DataError(
            f"stages= maps any of {listing(words, 30)} to its stages, such as [1], or to 'all'. "
            "The reward may also be 'last', and the action 'once'."
        )
    checked: dict[str, Any] = {}
    for name, given in stages.items():
        steps = given if isinstance(given, str) else steps_given(name, given)
        node = str(schema.action) if name in schema.treatments else name
        if checked.setdefault(node, steps) != steps:
            raise DataError(
                f"The treatments {listing(schema.treatments)} are decided together, so stages= "
                "must give them the same stages. Name only one of them."
            )
    return checked


def _with_state(data: Draft, name: str, given: Any) -> Draft:
    """A state is absent where nobody has it. Were it only missing, no record could fill it in."""
    seen = data.recorded(name)
    if given == "all" or not seen.any():
        return data
    if given is not None:
        return data.with_stages(name, data.given_stages(name, given))
    if data.schema.decides == ONCE and not seen[:, 1:].any():
        return data.with_stages(name, np.array(ONCE))
    exists = seen_stages(seen, data.visited, sure=data.schema.wide)
    if data.schema.wide:
        return data.with_stages(name, exists)
    if (seen[:, 1:] & seen[:, :-1]).any():
        # Its course is known, so a stage between two others can be filled in like any blank.
        exists |= holes(exists)
    if not exists.all():
        warn(
            f"Nobody has {name!r} at {stage_names(~exists[: data.horizon])}, so no policy reads it "
            f"there. To have the model fill it in, pass stages={{{name!r}: 'all'}}."
        )
    return data.with_stages(name, exists)


def _is_staged(data: Draft) -> bool:
    """Whether the decisions are a fixed series, and not a stretch of a process that goes on."""
    schema = data.schema
    horizon = data.horizon
    if schema.action is None or horizon < 2:
        return False
    pauses = not all(schema.decides[1:]) and not schema.kept
    marked = schema.wide or schema.final or schema.reward in schema.stages or pauses
    if marked and replace(schema, horizon=horizon).finite:
        return True
    if horizon > limits.FEW_STAGES or schema.kept:
        return False
    taken = data.taken[:, :horizon]
    counts = (taken[..., None] == np.arange(len(schema.actions))).sum(0)
    expected = np.outer(counts.sum(1), counts.sum(0)) / max(counts.sum(), 1)
    differ = ((counts == 0) & (expected >= TELLING_COUNT)).any()
    timed = TIME in variables_of(*schema.conditions)
    return bool(differ or timed or schema.stages or schema.decides or data.steps == 2)


def _with_horizon(data: Draft) -> Draft:
    """The data as a fixed series of stages, which is closed if everyone ends at the last."""
    data = data.changed(horizon=data.horizon)
    last = data.horizon - 1
    closed = data.ends[data.decisions[:, last], last].all() and not data.schema.endings
    return data.changed(closed=bool(closed and data.schema.finite))
