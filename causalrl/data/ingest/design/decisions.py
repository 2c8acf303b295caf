"""The stages that have a decision. At the others, the last action stands."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cohort import Cohort
from causalrl.data.ingest.design.stages import (
    TELLING,
    Data,
    as_presence,
    changed,
    first_of,
    given_stages,
    holes,
    seen_stages,
    stage_list,
    stage_names,
    visited,
)
from causalrl.data.ingest.grid import time_name
from causalrl.data.schema import ONCE
from causalrl.errors import DataError, warn

_FEWEST_KEEPING = 20  # So many people must have kept their action, for that to be the design.


def switches(actions: np.ndarray) -> np.ndarray:
    """(person, step): the recorded action is not the person's first."""
    first = pd.DataFrame(actions).bfill(axis=1).to_numpy()[:, :1]
    return ~np.isnan(actions) & (actions != first)


def with_decisions(data: Data, given: Any) -> Data:
    """The data with the stages of their decisions: those `given`, or those that have an action."""
    name = str(data.schema.action)
    seen = ~np.isnan(data.values[name])
    if given == "all" or not seen.any():
        return data
    if given == "once" or (given is None and _is_kept(data)):
        return _kept(data)
    if given is not None:
        exists = given_stages(data, name, given)
    else:
        exists = seen_stages(seen, visited(data), sure=data.schema.wide)
        _refuse_holes(name, exists[: data.horizon])
        _refuse_pauses_by_the_calendar(data, seen, visited(data) & exists)
    exists = exists[: data.horizon]
    if exists.all():
        return data
    if given is None and not data.schema.wide:
        warn(
            f"Nobody has {name!r} at {stage_names(~exists)}, so no policy decides there. Value "
            "includes whatever was done at those visits."
        )
    return changed(data, decides=as_presence(exists))


def _is_kept(data: Cohort) -> bool:
    """Whether people got one action and kept it, as in the arms of a trial."""
    name = str(data.schema.action)
    actions = data.values[name]
    if data.schema.end and not data.attended[:, 1:].any():
        return True
    repeated = (~np.isnan(actions)).sum(1) > 1
    arms = np.unique(actions[repeated][~np.isnan(actions[repeated])])
    if repeated.sum() < _FEWEST_KEEPING or len(arms) < 2 or switches(actions).any():
        return False
    warn(
        f"Nobody's {name!r} ever changed, so it is one decision, at each person's first row, and "
        f"is then kept. To let a policy change it on the model's word, pass "
        f"stages={{{name!r}: 'all'}}."
    )
    return True


def _kept(data: Data) -> Data:
    name = str(data.schema.action)
    actions = data.values[name]
    if (switched := switches(actions)).any():
        raise DataError(
            f"{name!r} is given once, but changes for {first_of(data, switched)}. Correct it, or "
            "leave it out of stages=."
        )
    own = pd.DataFrame(actions).max(axis=1).to_numpy()
    kept = np.where(data.decisions, own[:, None], np.nan)
    return changed(data, {name: kept}, decides=ONCE, kept=True)


def _refuse_holes(name: str, exists: np.ndarray) -> None:
    """A stage with no action amid the decisions may be a lost one, unless they keep a rhythm."""
    rhythm = len(set(np.diff(np.flatnonzero(exists)))) == 1 and (~exists).sum() > 1
    if holes(exists).any() and not rhythm:
        raise DataError(
            f"Nobody has {name!r} at {stage_names(holes(exists))}. If there was no decision, pass "
            f"stages={{{name!r}: {stage_list(exists)}}}. If it was not recorded, pass "
            f"stages={{{name!r}: {stage_list(exists | holes(exists))}}}."
        )


def _refuse_pauses_by_the_calendar(data: Cohort, seen: np.ndarray, due: np.ndarray) -> None:
    """Stages count from each person's first row, so they cannot hold a pause at a fixed time."""
    name = str(data.schema.action)
    if data.schema.clock.irregular or not np.ptp(data.start):
        return
    times, place, counts = np.unique(data.times[due], return_inverse=True, return_counts=True)
    blank_rate = max(1 - seen[due].mean(), 0.1)
    by_chance = len(times) * blank_rate**counts > 1e-4
    empty = (np.bincount(place, seen[due]) == 0) & (counts >= TELLING) & ~by_chance
    for time in times[empty][:1]:
        raise DataError(
            f"Nobody has {name!r} at {data.schema.time} {time_name(data.schema, time)}, and people "
            "start at different times. If there was no decision then, give everyone a first row at "
            f"the same time, with blank cells. If it was not recorded, pass "
            f"stages={{{name!r}: 'all'}}."
        )
