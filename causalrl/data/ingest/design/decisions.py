"""The stages that have a decision. At the others, the last action stands."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from causalrl.constants.checks import (
    CALENDAR_PAUSE_LEVEL,
    FEWEST_KEEPING_ARM,
    LEAST_BLANK_RATE,
    TELLING_COUNT,
)
from causalrl.data.ingest.design.draft import Draft, first_of
from causalrl.data.ingest.design.stages import (
    as_presence,
    holes,
    seen_stages,
    stage_list,
    stage_names,
)
from causalrl.data.ingest.grid import time_name
from causalrl.data.schema import ONCE
from causalrl.errors import DataError, warn


def switches(actions: np.ndarray) -> np.ndarray:
    """(people, steps): the recorded action is not the person's first."""
    first = pd.DataFrame(actions).bfill(axis=1).to_numpy()[:, :1]
    return ~np.isnan(actions) & (actions != first)


def with_decisions(data: Draft, given: Any) -> Draft:
    """The data with the stages of their decisions: those `given`, or those that have an action."""
    if given == "all" or not data.has_action.any():
        return data
    if given == "once" or (given is None and _is_kept(data)):
        return _kept(data)
    if given is not None:
        exists = data.given_stages(data.action, given)[: data.horizon]
    else:
        exists = _seen_decisions(data)
    return data if exists.all() else data.changed(decides=as_presence(exists))


def _seen_decisions(data: Draft) -> np.ndarray:
    """(horizon,): the stages at which somebody has an action."""
    seen = seen_stages(data.has_action, data.visited, sure=data.schema.wide)
    exists = seen[: data.horizon]
    # A stage with no action amid the decisions may be a lost one, unless they keep a rhythm.
    rhythm = len(set(np.diff(np.flatnonzero(exists)))) == 1 and (~exists).sum() > 1
    if holes(exists).any() and not rhythm:
        raise DataError(
            f"Nobody has {data.action!r} at {stage_names(holes(exists))}. If there was no "
            f"decision, pass stages={{{data.action!r}: {stage_list(exists)}}}. If it was not "
            f"recorded, pass stages={{{data.action!r}: {stage_list(exists | holes(exists))}}}."
        )
    _refuse_pauses_by_the_calendar(data, data.visited & seen)
    if not exists.all() and not data.schema.wide:
        warn(
            f"Nobody has {data.action!r} at {stage_names(~exists)}, so no policy decides there. "
            "Value includes whatever was done at those visits."
        )
    return exists


def _is_kept(data: Draft) -> bool:
    """Whether people got one action and kept it, as in the arms of a trial."""
    if data.schema.end and not data.attended[:, 1:].any():
        return True
    repeated = data.has_action.sum(1) > 1
    arms = np.unique(data.taken[repeated[:, None] & data.has_action])
    if repeated.sum() < FEWEST_KEEPING_ARM or len(arms) < 2 or switches(data.taken).any():
        return False
    warn(
        f"Nobody's {data.action!r} ever changed, so it is one decision, at each person's first "
        "row, and is then kept. To let a policy change it on the model's word, pass "
        f"stages={{{data.action!r}: 'all'}}."
    )
    return True


def _kept(data: Draft) -> Draft:
    """The data with each person's one action as a decision at the first step, which then stands."""
    switched = switches(data.taken)
    if switched.any():
        raise DataError(
            f"{data.action!r} is given once, but changes for {first_of(data, switched)}. Correct "
            "it, or leave it out of stages=."
        )
    arm = np.fmax.reduce(data.taken, 1, keepdims=True)
    kept = np.where(data.decisions, arm, np.nan)
    return data.with_values(data.action, kept).changed(decides=ONCE, kept=True)


def _refuse_pauses_by_the_calendar(data: Draft, due: np.ndarray) -> None:
    """Stages count from each person's first row, so they cannot hold a pause at a fixed time."""
    if data.schema.clock.irregular or not np.ptp(data.start):
        return
    times, place, counts = np.unique(data.times[due], return_inverse=True, return_counts=True)
    blank_rate = max(1 - data.has_action[due].mean(), LEAST_BLANK_RATE)
    by_chance = len(times) * blank_rate**counts > CALENDAR_PAUSE_LEVEL
    empty = (np.bincount(place, data.has_action[due]) == 0) & (counts >= TELLING_COUNT) & ~by_chance
    if empty.any():
        time = time_name(data.schema, times[empty][0])
        raise DataError(
            f"Nobody has {data.action!r} at {data.schema.time} {time}, and people "
            "start at different times. If there was no decision then, give everyone a first row at "
            f"the same time, with blank cells. If it was not recorded, pass "
            f"stages={{{data.action!r}: 'all'}}."
        )
