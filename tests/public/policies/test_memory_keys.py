"""A state's name may be any text, even one that a memory uses for itself."""

import numpy as np
import pytest
from cohorts import coins, table

import causalrl


@pytest.mark.parametrize("name", ["step", "policy"])
def test_a_tree_carries_a_state_with_the_name_of_a_key_of_its_memory(name):
    _, group, action, state, luck = coins(200, 3)
    frame = table(group, **{name: state}, action=action, reward=luck)
    roles = {"id": "id", "time": "time", "sensitive": "group", "reward": "reward"}
    data = causalrl.Trajectories.from_frame(frame, **roles, states=name, action="action")
    tree = causalrl.decision_tree(causalrl.Rule(lambda now: (now[name] > 0) * 1), data)
    first, second = (frame[frame.time == step].reset_index(drop=True) for step in (0, 1))
    before, memory = tree.step(first, None, None)
    after, _ = tree.step(second.assign(**{name: np.nan}), first.action, memory)
    assert before[1].nunique() > 1 and after.equals(before)
