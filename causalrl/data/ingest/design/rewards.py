"""When a reward is earned: at every step, at some stages, once at the end, or by an ending."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from causalrl.constants.checks import (
    CLOSING_REWARD_LEVEL,
    COPIED_REWARD_RATIO,
    FIXED_PAYOFF_LEVEL,
    NEARLY_ALL_ROWS,
    STRAY_CELL_SHARE,
    TELLING_COUNT,
)
from causalrl.data.ingest.design.draft import Draft, first_of
from causalrl.data.ingest.design.events import refuse_early_zeros, value_at
from causalrl.data.ingest.design.stages import (
    EXCEPTION_SHARE,
    holes,
    seen_stages,
    stage_list,
    stage_names,
)
from causalrl.errors import DataError, warn

_ROW_LATE = (
    "If each reward is on the row after its action, move the column up a row for each person."
)


def with_rewards(data: Draft, given: Any) -> Draft:
    """The data with the stages of their reward: those `given`, or those that its cells show."""
    if data.schema.end and not (data.decisions & data.present)[:, 1:].any():
        raise DataError(
            f"With end= and one row each, {data.reward!r} cannot be shared among the steps. Leave "
            f"out reward=, and the time survived is the reward. To study {data.reward!r} as one "
            "outcome, leave out end= and terminal=."
        )
    if given == "all":
        return data
    if given == "last":
        return _as_final(_once_each(data), declared=True)
    if given is not None:
        return data.with_stages(data.reward, data.given_stages(data.reward, given)[: data.horizon])
    _refuse_copies(data)
    earlier = data.earlier_decisions
    paid = data.decisions & data.paid
    if not paid.any():
        return data
    telling = data.schema.wide or paid[data.last_decisions].mean() * earlier.sum() >= TELLING_COUNT
    if telling and earlier.any() and not (paid & earlier).any():
        return _as_final(data, declared=False)
    _refuse_strays(data)
    return data.with_stages(data.reward, _earning_stages(data, paid[:, : data.horizon]))


def _refuse_copies(data: Draft) -> None:
    """A reward that never changes within a person may be one outcome, merged onto their rows."""
    rewards = pd.DataFrame(np.where(data.decisions, data.amounts, np.nan))
    repeats = (rewards.count(axis=1) - 1).clip(lower=0)
    varying = repeats[rewards.max(axis=1) > rewards.min(axis=1)].sum()
    shares = rewards.stack().value_counts(normalize=True).to_numpy()
    expected = repeats.sum() * (1 - shares @ shares)
    if expected >= TELLING_COUNT and varying <= expected / COPIED_REWARD_RATIO:
        raise DataError(
            f"Column {data.reward!r} is the same on all of a person's rows. If it is one outcome, "
            f"which counts once, pass stages={{{data.reward!r}: 'last'}}. If it is earned again at "
            f"every step, pass stages={{{data.reward!r}: 'all'}}."
        )


def _once_each(data: Draft) -> Draft:
    """A final outcome, without the copies of it that stand on a person's earlier rows."""
    rewards = data.amounts
    earlier = data.earlier_decisions & data.paid
    interim = earlier & (rewards != value_at(data.last_decisions, rewards))
    if interim.any():
        raise DataError(
            f"{data.reward!r} is given as a final outcome, but is {rewards[interim][0]:g} for "
            f"{first_of(data, interim)}, who goes on. Leave it blank before each person's last "
            "decision."
        )
    once = np.where(data.last_decisions, rewards, np.nan)
    return data.with_values(data.reward, once) if earlier.any() else data


def _refuse_strays(data: Draft) -> None:
    """A few early values of a final outcome would make all of its blanks count as missing."""
    earlier = data.visited & ~data.last_decisions
    strays = data.has_reward & earlier
    rate = data.has_reward[data.last_decisions].mean()
    most = EXCEPTION_SHARE * rate * earlier.sum()
    if earlier.sum() * rate >= TELLING_COUNT and 0 < strays.sum() < most:
        raise DataError(
            f"Column {data.reward!r} is mostly blank before a person's last decision, but not for "
            f"{first_of(data, strays)} ({strays.sum():,} in all). If it is one final outcome, "
            "leave those cells blank. If its blanks are missing values, pass "
            f"stages={{{data.reward!r}: 'all'}}."
        )


def _earning_stages(data: Draft, paid: np.ndarray) -> np.ndarray:
    """The stages that have a reward. A stage of zeros has none, but a blank is not 0."""
    schema = data.schema
    due = data.visited[:, : data.horizon]
    recorded = data.has_reward[:, : data.horizon]
    blank = ~seen_stages(recorded, due, sure=schema.wide)
    counts = recorded.sum(0)
    expected = due.sum(0) * np.max(counts / due.sum(0).clip(min=TELLING_COUNT))
    scarce = (counts > 0) & (counts < STRAY_CELL_SHARE * expected) & (expected >= TELLING_COUNT)
    undecided = ~data.exists(data.action)[: data.horizon]
    once = np.count_nonzero(counts) == 1
    if schema.wide:  # Its columns say where the rewards begin and end.
        unclear = scarce | (holes(~blank) & ~undecided)
    elif once and (not schema.action or undecided[counts.argmax() + 1 :].all()):
        unclear = scarce
    else:
        # The records may stop before the last decision's reward is known.
        blank[-1] &= blank[-2] or once
        # Visits with no decision may well have no reward: all of them, or those before the first.
        explained = np.array_equal(blank, undecided) or not blank[undecided.argmin() :].any()
        unclear = scarce | (blank & (not explained))
    if unclear.any():
        blank |= scarce
        who = "Hardly anyone" if scarce.any() else "Nobody"
        first = "leave those cells blank and " if scarce.any() else ""
        shift = f" {_ROW_LATE}" if blank[0] and not blank[1:].any() else ""
        raise DataError(
            f"{who} has {data.reward!r} at {stage_names(blank)}.{shift} If it was not recorded "
            f"there, pass stages={{{data.reward!r}: 'all'}}. If nothing is earned there, "
            f"{first}pass stages={{{data.reward!r}: {stage_list(~blank)}}}."
        )
    earning = seen_stages(paid, recorded) & ~blank
    only_late = not earning[0] and earning[1:].all() and paid[:, 1:].sum() > counts[1:].sum() / 2
    if only_late and not undecided[0] and not schema.wide:
        raise DataError(
            f"Column {data.reward!r} is 0 on everyone's first row. {_ROW_LATE} "
            "If nothing is earned at "
            f"first, pass stages={{{data.reward!r}: {stage_list(earning)}}}."
        )
    return earning


def _as_final(data: Draft, *, declared: bool) -> Draft:
    """One outcome for each person, at the last stage or with an ending."""
    schema = data.schema
    final_stage = np.arange(data.steps) == data.horizon - 1
    outcomes = data.last_decisions & data.has_reward
    earlier = data.has_reward[data.earlier_decisions]
    zeros = earlier.sum() > len(earlier) / 2  # Whether 0 stands for no outcome yet.
    certain = outcomes & data.paid if zeros else outcomes
    if not (declared or schema.wide or schema.terminal in schema.made):
        warn(
            f"Column {data.reward!r} has values only at each person's last decision, so it is "
            f"taken as one final outcome. Pass stages={{{data.reward!r}: 'last'}} to confirm that."
        )
    if not (certain & ~final_stage).any():
        return data.with_stages(data.reward, final_stage[: data.horizon])
    payoffs = (0.0, *[None] * schema.ending_kinds)
    if not schema.terminal:
        if zeros and not declared:
            refuse_early_zeros(data, outcomes & ~certain)
        flags = np.where(data.decisions, outcomes | final_stage, np.nan)
        return data.with_terminal(flags).changed(final=True, payoffs=payoffs)
    # The outcome comes with an ending. Where zeros stand for none, the flag tells the real ones.
    unended = certain & ~data.ends
    early = unended & ~final_stage
    if early.any():
        raise DataError(
            f"{early.sum():,} people have the final outcome {data.reward!r} before the last stage, "
            f"where {schema.terminal!r} shows no ending, such as {first_of(data, early)}. If "
            f"their process ended, mark that in {schema.terminal!r}. If they dropped out, "
            "leave the outcome blank."
        )
    final = unended.any() or data.ends[data.decisions & final_stage].all()
    return data.changed(final=bool(final), payoffs=payoffs)


def with_payoffs(data: Draft) -> Draft:
    """Find the rewards that the terminal flag fixes, as it does if the reward is survival."""
    schema = data.schema
    if not schema.terminal or schema.reward not in schema.events:
        return data
    flags = data.known[schema.terminal]
    known = data.decisions & data.exists(data.reward) & data.has_reward & ~np.isnan(flags)
    payoffs = list(schema.payoffs or [None] * (1 + schema.ending_kinds))
    declared = schema.endings or schema.payoffs or schema.reward in schema.stages
    for level in (k for k, x in enumerate(payoffs) if x is None):
        here = data.amounts[known & (flags == level)]
        rest = data.amounts[known & (flags != level)]
        if level and declared and not len(here):
            payoffs[level] = 0.0
        elif len(here) > 2 and len(rest) and not np.ptp(here):
            by_chance = (rest == here[0]).mean() ** len(here)
            payoffs[level] = float(here[0]) if by_chance < FIXED_PAYOFF_LEVEL else None
    return data.changed(payoffs=tuple(payoffs)) if set(payoffs) != {None} else data


def with_closing_rewards(data: Draft) -> Draft:
    """The data with the rewards that stand on a last row, beside no action, kept, blanked or
    moved to their decision. Any that could mean two things are refused."""
    rewards = data.amounts
    closing = data.last_rows & ~data.has_action & ~data.ends & data.has_reward
    closing &= data.has_state | (rewards != np.roll(rewards, 1, 1))  # Else it is carried forward.
    # A stage is plainly one of follow-up if others go on from it, or came to it, with no action.
    undecided = ~np.array(data.has_action.any(0))
    going_on = (data.present & ~data.last_rows).any(0)
    closing &= ~(undecided & (going_on | np.r_[True, undecided[:-1]]))
    closing[:, 0] = False
    if not closing.any() or _are_missing_actions(data, closing):
        return data
    rest = np.where(closing, np.nan, rewards)
    if not rewards[closing].any() and closing.sum() >= TELLING_COUNT:
        return data.with_values(data.reward, rest)  # 0 stands for a blank.
    if not (data.paid & ~closing).any():
        warn(
            f"Column {data.reward!r} has values only on people's last rows, which have no action. "
            "Each counts as the outcome of the decision before."
        )
        rest[np.roll(closing, -1, 1)] = rewards[closing]
        return data.with_values(data.reward, rest)
    cause = (
        f"{closing.sum():,} people have {data.reward!r} on a last row with no {data.action!r}, "
        f"such as {first_of(data, closing)}."
    )
    missing = f"If that action was not recorded, pass stages={{{data.action!r}: 'all'}}."
    if undecided[closing.any(0)].all():
        raise DataError(
            f"{cause} If that visit had no decision and its reward counts, pass "
            f"stages={{{data.action!r}: {stage_list(~undecided)}}}. If each row's reward followed "
            f"the action on the row before, move the column up a row for each person. {missing}"
        )
    raise DataError(
        f"{cause} If they had no choice, give them an action of their own there, such as 'stay' or "
        "another number, and declare it with allowed=. If their process had ended, add that reward "
        f"to the row before, and remove the row. {missing}"
    )


def _are_missing_actions(data: Draft, closing: np.ndarray) -> bool:
    """Whether the `closing` rewards, beside no action, are steps whose action was not recorded."""
    blank = ~data.has_action
    if (closing & blank.all(0) & (data.present.sum(0) >= min(TELLING_COUNT, len(data)))).any():
        return False
    inner = data.present & ~data.last_rows & ~blank.all(0)
    rewarded = data.last_rows & data.has_reward
    rate = (blank[inner].sum() + 1) / (inner.sum() + 2)  # Laplace's rule of succession
    if stats.binom.sf(closing.sum() - 1, rewarded.sum(), rate) > CLOSING_REWARD_LEVEL:
        return True
    # People leave before their last action is known, and a few of them still have a usual reward.
    usual = data.amounts[inner & data.has_reward]
    if not usual.any() or closing.sum() > EXCEPTION_SHARE * (data.last_rows & blank).sum():
        return False
    last = data.amounts[closing]
    return ((last >= usual.min()) & (last <= usual.max())).mean() > NEARLY_ALL_ROWS
