"""Rewards on a person's last row, beside no action."""

from __future__ import annotations

import numpy as np
from scipy import stats

from causalrl.data.cohort import Cohort
from causalrl.data.ingest.design.stages import (
    FEW,
    TELLING,
    Data,
    changed,
    first_of,
    has_state,
    stage_list,
)
from causalrl.errors import DataError, warn


def with_closing_rewards(data: Data) -> Data:
    """The data with such rewards kept, blanked or moved to their decision. Others are refused."""
    action = str(data.schema.action)
    name = str(data.schema.reward)
    rewards = data.values[name]
    acted = ~np.isnan(data.values[action])
    closing = data.last_rows & ~acted & ~data.ends & ~np.isnan(rewards)
    closing &= has_state(data) | (rewards != np.roll(rewards, 1, 1))  # Else it is carried forward.
    # A stage is plainly one of follow-up if others go on from it, or came to it, with no action.
    undecided = ~acted.any(0)
    going_on = (data.present & ~data.last_rows).any(0)
    closing &= ~(undecided & (going_on | np.r_[True, undecided[:-1]]))
    closing[:, 0] = False
    if not closing.any() or _are_missing_actions(data, closing):
        return data
    if not rewards[closing].any() and closing.sum() >= TELLING:
        return changed(data, {name: np.where(closing, np.nan, rewards)})  # 0 stands for a blank.
    others = rewards[~closing & ~np.isnan(rewards)]
    if not others.any():
        warn(
            f"Column {name!r} has values only on people's last rows, which have no action. Each "
            "counts as the outcome of the decision before."
        )
        moved = np.roll(np.where(closing, rewards, np.nan), -1, 1)
        rest = np.where(closing, np.nan, rewards)
        return changed(data, {name: np.where(np.isnan(moved), rest, moved)})
    found = (
        f"{closing.sum():,} people have {name!r} on a last row with no {action!r}, such as "
        f"{first_of(data, closing)}."
    )
    missing = f"If that action was not recorded, pass stages={{{action!r}: 'all'}}."
    if undecided[closing.any(0)].all():
        raise DataError(
            f"{found} If that visit had no decision and its reward counts, pass "
            f"stages={{{action!r}: {stage_list(~undecided)}}}. If each row's reward followed the "
            f"action on the row before, move the column up a row for each person. {missing}"
        )
    raise DataError(
        f"{found} If they had no choice, give them an action of their own there, such as 'stay' or "
        "another number, and declare it with allowed=. If their process had ended, add that reward "
        f"to the row before, and remove the row. {missing}"
    )


def _are_missing_actions(data: Cohort, closing: np.ndarray) -> bool:
    """Whether rewards beside no action are just steps whose action was not recorded."""
    rewards = data.values[str(data.schema.reward)]
    blank = np.isnan(data.values[str(data.schema.action)])
    if (closing & blank.all(0) & (data.present.sum(0) >= min(TELLING, len(data)))).any():
        return False
    inner = data.present & ~data.last_rows & ~blank.all(0)
    rewarded = data.last_rows & ~np.isnan(rewards)
    rate = (blank[inner].sum() + 1) / (inner.sum() + 2)
    if stats.binom.sf(closing.sum() - 1, rewarded.sum(), rate) > 1e-3:
        return True
    # People leave before their last action is known, and a few of them still have a usual reward.
    usual = rewards[inner & ~np.isnan(rewards)]
    if not usual.any() or closing.sum() > FEW * (data.last_rows & blank).sum():
        return False
    inside = (rewards[closing] >= usual.min()) & (rewards[closing] <= usual.max())
    return bool(inside.mean() > 0.9)
