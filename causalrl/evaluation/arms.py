"""Whether a policy gives an arm once and then keeps it, though the design would let it switch.

Every world has the real past actions, so repeating the last one is the same in all of them. Counted
as decisions, the repeats would dilute the unfairness of the one choice that was made.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, Reading, ask
from causalrl.policies.visit import along_records

_PROBED = 2000
_SWITCHES = 0.05  # For each person in an arm, over all their visits.


def first_decision(data: Trajectories) -> int:
    """The first step at which anyone faced a decision."""
    return int(data.attended.any(0).argmax())


def _answers(policy: Policy, data: Trajectories) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each step, who is followed, and the probabilities, (person, action). The logged care's are
    the recorded actions, and NaN where there is none."""
    if not isinstance(policy, LoggedCare):
        yield from (found[:3] for found in along_records(partial(ask, policy), data))
        return
    for step, taken in enumerate(data.in_force.T[..., None]):
        probabilities = (taken == np.arange(len(data.schema.actions))) + 0 * taken
        yield step, np.arange(len(data)), probabilities


def keeps_its_arm(policy: Policy, data: Trajectories) -> bool:
    """Whether it repeats the previous action for nearly everyone, in each of several arms."""
    if isinstance(policy, Reading) or data.attended.any(0).sum() < 2:
        return False
    data = data.take(slice(None, None, len(data) // _PROBED + 1))
    first = first_decision(data)
    arms = data.in_force[:, first]
    sizes = np.bincount(arms[~np.isnan(arms)].astype(int), minlength=len(data.schema.actions))
    if (sizes >= FEWEST).sum() < 2:
        return False
    switches = np.zeros(len(sizes))
    repeats = 0
    for step, people, probabilities in _answers(policy, data):
        if step <= first:
            continue
        before = data.in_force[people, step - 1]
        rows = data.attended[people, step] & ~np.isnan(before + probabilities[:, 0])
        arm = before[rows].astype(int)
        switches += np.bincount(arm, 1 - probabilities[rows, arm], len(sizes))
        repeats += len(arm)
        if (switches > _SWITCHES * sizes.clip(min=FEWEST)).any():
            return False
    return repeats >= FEWEST
