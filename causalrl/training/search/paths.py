"""The search that suits a study's actions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from causalrl.qlearning.greedy import Greedy
from causalrl.training.search.actor_critic import ActorCritic
from causalrl.training.search.dose_path import dose_path
from causalrl.training.trainer import PolicySearch


def searched(
    search: PolicySearch, levels: Sequence | np.ndarray, *, excusing: bool = False
) -> dict[str, Greedy]:
    """Ever fairer candidate policies, by name. For labels, one aims at each of the falling `levels`
    of unfairness, which leave out that of eligibility if `excusing`."""
    if search.data.schema.dosed:
        return dose_path(search)
    path = zip(levels, ActorCritic(search, excusing).path(levels), strict=True)
    return {f"smooth {np.max(level):g}": policy for level, policy in path}
