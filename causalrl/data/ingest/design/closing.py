"""Rewards on a person's last row, beside no action."""

from __future__ import annotations

import numpy as np
from scipy import stats

from causalrl.data.ingest.design.draft import Draft, first_of
from causalrl.data.ingest.design.stages import (
    EXCEPTION_SHARE,
    NEARLY_ALL_ROWS,
    TELLING_COUNT,
    stage_list,
)
from causalrl.errors import DataError, warn

CLOSING_REWARD_LEVEL = 1e-3  #: check
"""The level of the binomial test that last rows with a reward lack an action more often than
other rows do."""


def with_closing_rewards(data: Draft) -> Draft:
    """The data with such rewards kept, blanked or moved to their decision. Others are refused."""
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
        moved = np.roll(np.where(closing, rewards, np.nan), -1, 1)
        return data.with_values(data.reward, np.where(np.isnan(moved), rest, moved))
    found = (
        f"{closing.sum():,} people have {data.reward!r} on a last row with no {data.action!r}, "
        f"such as {first_of(data, closing)}."
    )
    missing = f"If that action was not recorded, pass stages={{{data.action!r}: 'all'}}."
    if undecided[closing.any(0)].all():
        raise DataError(
            f"{found} If that visit had no decision and its reward counts, pass "
            f"stages={{{data.action!r}: {stage_list(~undecided)}}}. If each row's reward followed "
            f"the action on the row before, move the column up a row for each person. {missing}"
        )
    raise DataError(
        f"{found} If they had no choice, give them an action of their own there, such as 'stay' or "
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
