"""The policy search for a dose: a path from the unconstrained policy to the constant one.

Doses lie between each other, so two policies can be met half way, and a move between worlds then
shrinks with the distance. Near its peak Q is a parabola, -c (d - d*)². Adding another one, of
another Q function or about the best single dose, moves the peak part of the way to that one's.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.policies.visit import along_records
from causalrl.qlearning.greedy import Greedy
from causalrl.training.trainer import PolicySearch

_UNCONSTRAINED = 0.75, 0.5, 0.3, 0.15
"""The weights of the Q function that sees the group, beside that on the fair states."""

_KEPT = 0.85, 0.7, 0.55, 0.4, 0.2
"""The shares of the plain policy's distance from the best single dose that are kept."""


def _curvature(search: PolicySearch, best: int) -> float:
    """The plain Q function's c: what the dose at this position loses, by its squared distance."""
    doses = search.data.schema.action_column.values
    (q_model,) = search.plain.q_models

    def losses(*arguments: object) -> tuple:
        values, permitted, _, memory = q_model.values(*arguments)  # type: ignore[arg-type]
        values = np.where(permitted, values, -np.inf)
        allowed = np.isfinite(values[best])
        loss = (values.max(0) - values[best])[allowed]
        return (loss.sum(), np.square(doses[values.argmax(0)] - doses[best])[allowed].sum()), memory

    loss, distance = np.sum([x for _, _, x, _ in along_records(losses, search.data)], 0)
    return float(loss / distance) if distance else 0.0


def dose_path(search: PolicySearch) -> dict[str, Greedy]:
    """Policies by name, from nearly the unconstrained one to nearly the constant one."""
    plain = search.plain
    both = *plain.q_models, *search.full.q_models
    path = {
        f"{weight:.0%} unconstrained": replace(plain, q_models=both, weights=(1 - weight, weight))
        for weight in _UNCONSTRAINED
    }
    doses = search.data.schema.action_column.values
    best = search.ranking[0]
    pull = _curvature(search, best) * np.square(doses - doses[best])
    for kept in _KEPT:
        path[f"{kept:.0%} fair"] = replace(plain, bonus=((1 - 1 / kept) * pull).tolist())
    return {name: search.limited(policy) for name, policy in path.items()}
