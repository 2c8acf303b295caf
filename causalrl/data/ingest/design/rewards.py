"""When a reward is earned: at every step, at some stages, once at the end, or by an ending."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cohort import Cohort
from causalrl.data.ingest.design.events import refuse_early_zeros, with_made_terminal
from causalrl.data.ingest.design.stages import (
    FEW,
    STRAY,
    TELLING,
    Data,
    changed,
    first_of,
    given_stages,
    holes,
    seen_stages,
    stage_list,
    stage_names,
    visited,
    with_stages,
)
from causalrl.errors import DataError, warn


def with_rewards(data: Data, given: Any) -> Data:
    """The data with the stages of their reward: those `given`, or those that its cells show."""
    name = str(data.schema.reward)
    if data.schema.end and not (data.decisions & data.present)[:, 1:].any():
        raise DataError(
            f"With end= and one row each, {name!r} cannot be shared among the steps. Leave out "
            f"reward=, and the time survived is the reward. To study {name!r} as one outcome, "
            "leave out end= and terminal=."
        )
    if given == "all":
        return data
    if given == "last":
        return _as_final(_once_each(data), declared=True)
    if given is not None:
        return with_stages(data, name, given_stages(data, name, given)[: data.horizon])
    _refuse_copies(data)
    rewards = data.values[name]
    last = data.last_decisions
    earlier = data.decisions & ~last
    paid = data.decisions & (np.nan_to_num(rewards) != 0)
    if not paid.any():
        return data
    telling = data.schema.wide or paid[last].mean() * earlier.sum() >= TELLING
    if telling and earlier.any() and not (paid & earlier).any():
        return _as_final(data, declared=False)
    _refuse_strays(data, last)
    return with_stages(data, name, _earning_stages(data, paid))


def _refuse_copies(data: Cohort) -> None:
    """A reward that never changes within a person may be one outcome, merged onto their rows."""
    name = str(data.schema.reward)
    rewards = pd.DataFrame(np.where(data.decisions, data.values[name], np.nan))
    repeats = (rewards.count(axis=1) - 1).clip(lower=0)
    varying = repeats[rewards.max(axis=1) > rewards.min(axis=1)].sum()
    shares = rewards.stack().value_counts(normalize=True).to_numpy()
    expected = repeats.sum() * (1 - shares @ shares)
    if expected >= TELLING and varying <= expected / 50:
        raise DataError(
            f"Column {name!r} is the same on all of a person's rows. If it is one outcome, which "
            f"counts once, pass stages={{{name!r}: 'last'}}. If it is earned again at every step, "
            f"pass stages={{{name!r}: 'all'}}."
        )


def _once_each(data: Data) -> Data:
    """A final outcome, without the copies of it that stand on a person's earlier rows."""
    name = str(data.schema.reward)
    rewards = data.values[name]
    last = data.last_decisions
    outcome = np.where(last, rewards, 0).sum(1, keepdims=True)
    earlier = data.decisions & ~last & (np.nan_to_num(rewards) != 0)
    if (interim := earlier & (rewards != outcome)).any():
        raise DataError(
            f"{name!r} is given as a final outcome, but is {rewards[interim][0]:g} for "
            f"{first_of(data, interim)}, who goes on. Leave it blank before each person's last "
            "decision."
        )
    return changed(data, {name: np.where(last, rewards, np.nan)}) if earlier.any() else data


def _refuse_strays(data: Cohort, last: np.ndarray) -> None:
    """A few early values of a final outcome would make all of its blanks count as missing."""
    name = str(data.schema.reward)
    recorded = ~np.isnan(data.values[name])
    earlier = visited(data) & ~last
    if not (strays := recorded & earlier).any():
        return
    rate = recorded[last].mean()
    if earlier.sum() * rate >= TELLING and strays.sum() < FEW * rate * earlier.sum():
        raise DataError(
            f"Column {name!r} is mostly blank before a person's last decision, but not for "
            f"{first_of(data, strays)} ({strays.sum():,} in all). If it is one final outcome, "
            "leave those cells blank. If its blanks are missing values, pass "
            f"stages={{{name!r}: 'all'}}."
        )


def _earning_stages(data: Cohort, paid: np.ndarray) -> np.ndarray:
    """The stages that have a reward. A stage of zeros has none, but a blank is not 0."""
    schema = data.schema
    name = str(schema.reward)
    due = visited(data)[:, : data.horizon]
    recorded = ~np.isnan(data.values[name][:, : data.horizon])
    blank = ~seen_stages(recorded, due, sure=schema.wide)
    counts = recorded.sum(0)
    expected = due.sum(0) * np.max(counts / due.sum(0).clip(min=TELLING))
    scarce = (counts > 0) & (counts < STRAY * expected) & (expected >= TELLING)
    undecided = ~data.exists(str(schema.action))[: data.horizon]
    once = np.count_nonzero(counts) == 1
    if schema.wide:  # Its columns say where the rewards begin and end.
        doubtful = scarce | (holes(~blank) & ~undecided)
    elif once and (not schema.action or undecided[counts.argmax() + 1 :].all()):
        doubtful = scarce
    else:
        # The records may stop before the last decision's reward is known.
        blank[-1] &= blank[-2] or once
        # Visits with no decision may well have no reward: all of them, or those before the first.
        explained = np.array_equal(blank, undecided) or not blank[undecided.argmin() :].any()
        doubtful = scarce | (blank & (not explained))
    if doubtful.any():
        raise _blank_stages(name, blank | scarce, strays=bool(scarce.any()))
    paid = paid[:, : data.horizon]
    earning = seen_stages(paid, recorded) & ~blank
    only_late = not earning[0] and earning[1:].all() and paid[:, 1:].sum() > counts[1:].sum() / 2
    if only_late and not undecided[0] and not schema.wide:
        raise DataError(
            f"Column {name!r} is 0 on everyone's first row. If each reward is on the row after its "
            "action, move the column up a row for each person. If nothing is earned at first, "
            f"pass stages={{{name!r}: {stage_list(earning)}}}."
        )
    return earning


def _blank_stages(name: str, blank: np.ndarray, *, strays: bool) -> DataError:
    late = ""
    if blank[0] and not blank[1:].any():
        late = (
            " If each reward is on the row after its action, move the column up a row for each "
            "person."
        )
    return DataError(
        f"{'Hardly anyone' if strays else 'Nobody'} has {name!r} at {stage_names(blank)}.{late} If "
        f"it was not recorded there, pass stages={{{name!r}: 'all'}}. If nothing is earned there, "
        f"{'leave those cells blank and ' * strays}pass stages={{{name!r}: {stage_list(~blank)}}}."
    )


def _as_final(data: Data, *, declared: bool) -> Data:
    """One outcome for each person, at the last stage or with an ending."""
    schema = data.schema
    name = str(schema.reward)
    rewards = data.values[name]
    last = data.last_decisions
    final_stage = np.arange(data.steps) == data.horizon - 1
    outcomes = last & ~np.isnan(rewards)
    paid = outcomes & (rewards != 0)
    earlier = rewards[data.decisions & ~last]
    zeros = (~np.isnan(earlier)).sum() > len(earlier) / 2
    if not (declared or schema.wide or schema.terminal in schema.made):
        warn(
            f"Column {name!r} has values only at each person's last decision, so it is taken as "
            f"one final outcome. Pass stages={{{name!r}: 'last'}} to confirm that."
        )
    if not ((paid if zeros else outcomes) & ~final_stage).any():
        return with_stages(data, name, final_stage[: data.horizon])
    if schema.terminal:  # Where zeros stand for no outcome, the flag tells them from real ones.
        return _with_endings(data, paid if zeros else outcomes, final_stage)
    if zeros and not declared:
        refuse_early_zeros(data, outcomes & ~paid)
    data = with_made_terminal(data, np.where(data.decisions, outcomes | final_stage, np.nan))
    return changed(data, final=True, payoffs=(0.0, None))


def _with_endings(data: Data, outcomes: np.ndarray, final_stage: np.ndarray) -> Data:
    """A final outcome that comes with the ending that the terminal column marks."""
    schema = data.schema
    if (early := outcomes & ~data.ends & ~final_stage).any():
        raise DataError(
            f"{early.sum():,} people have the final outcome {schema.reward!r} before the last "
            f"stage, where {schema.terminal!r} shows no ending, such as {first_of(data, early)}. "
            f"If their process ended, mark that in {schema.terminal!r}. If they dropped out, leave "
            "the outcome blank."
        )
    final = (outcomes & ~data.ends).any() or data.ends[data.decisions & final_stage].all()
    return changed(data, final=bool(final), payoffs=(0.0, *[None] * max(len(schema.endings), 1)))


def with_payoffs(data: Data) -> Data:
    """Find the rewards that the terminal flag fixes, as it does if the reward is survival."""
    schema = data.schema
    if not schema.terminal or schema.reward not in schema.events:
        return data
    flags = data.known[schema.terminal]
    rewards = data.values[str(schema.reward)]
    known = data.decisions & data.exists(str(schema.reward)) & ~np.isnan(rewards + flags)
    found = list(schema.payoffs or [None] * (1 + max(len(schema.endings), 1)))
    declared = schema.endings or schema.payoffs or schema.reward in schema.stages
    for level in (k for k, x in enumerate(found) if x is None):
        own = rewards[known & (flags == level)]
        rest = rewards[known & (flags != level)]
        if level and declared and not len(own):
            found[level] = 0.0
        elif len(own) > 2 and len(rest) and not np.ptp(own):
            found[level] = float(own[0]) if (rest == own[0]).mean() ** len(own) < 1e-4 else None
    return changed(data, payoffs=tuple(found)) if any(x is not None for x in found) else data
