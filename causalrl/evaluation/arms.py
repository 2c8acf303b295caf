"""Whether a policy gives an arm once and then keeps it, though the design would let it switch.

Every world has the real past actions, so repeating the last one is the same in all of them. Counted
as decisions, the repeats would dilute the unfairness of the one choice that was made.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from causalrl.constants.checks import ARM_SWITCH_LIMIT, MIN_CHECKED_PEOPLE
from causalrl.constants.work import MAX_ARM_PEOPLE
from causalrl.data import Trajectories
from causalrl.engine.prescriptions import expectation
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, Reading, respond
from causalrl.policies.visit import Answer, Memory, Visit, along_records


def _arms(policy: Policy, visit: Visit, memory: Memory) -> Answer:
    """The policy's probability of each arm. A dose's arm is its nearest candidate."""
    answer, memory = respond(policy, visit, memory)
    if visit.schema.dosed:
        column = visit.schema.action_column
        arms = np.arange(len(column.marks))
        answer = expectation(answer, lambda doses: column.nearest(doses)[:, None] == arms)
    return answer, memory


def decided_once(policy: Policy, data: Trajectories) -> int | None:
    """The step of the first decision, if the policy repeats the previous action after it for
    nearly everyone, in each of several arms. The behaviour policy is judged by the records."""
    steps = np.flatnonzero(data.attended.any(0)).tolist()
    if isinstance(policy, Reading) or len(steps) < 2:
        return None
    data = data.take(slice(None, None, len(data) // MAX_ARM_PEOPLE + 1))
    column = data.schema.action_column
    arms = column.nearest(data.in_force)[..., None] == np.arange(len(column.options))
    sizes = arms[:, steps[0]].sum(0)
    if data.schema.dosed:  # Each dose may have few people.
        varied = sizes.sum() - sizes.max() >= MIN_CHECKED_PEOPLE
    else:
        varied = (sizes >= MIN_CHECKED_PEOPLE).sum() >= 2
    if not varied:
        return None
    answers = along_records(partial(_arms, policy), data)
    if isinstance(policy, LoggedCare):
        known = arms.any(2).T
        answers = ((step, known[step], arms[known[step], step], None) for step in steps)
    switches = np.zeros(len(sizes))
    repeats = 0
    for step, people, probabilities, _ in answers:
        if step > steps[0]:
            before = arms[people, step - 1] & data.attended[people, step, None]
            switches += (before * (1 - probabilities)).sum(0)
            repeats += before.sum()
            if (switches > ARM_SWITCH_LIMIT * sizes.clip(min=MIN_CHECKED_PEOPLE)).any():
                return None
    return steps[0] if repeats >= MIN_CHECKED_PEOPLE else None
