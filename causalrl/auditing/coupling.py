"""Where the coupling of the worlds can move even the floor of unfairness.

A world's action shares do not depend on the coupling, unless that world reads the real one. It does
so along a permitted edge. It also takes the real past actions and follow-up, which matters where
those went by the states and the coupling reorders people, as another order of the states can.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from causalrl._runtime.shortcuts import allowance
from causalrl.auditing.context import AuditContext
from causalrl.constants.checks import FLOOR_ORDER_LIMIT
from causalrl.constants.work import MAX_STATE_ORDERS, ORDER_PILOT_DRAWS
from causalrl.evaluation.estimate import Estimate
from causalrl.model.model import Draws, Model
from causalrl.policies.protocol import Policy


def coupled_edges(model: Model) -> list[tuple[str, str]]:
    """The permitted edges from a node that the group affects.

    Along one, another world reads the person's real value beside its own, so its shares depend on
    how the two go together.
    """
    return [
        (name, equation.node)
        for equation in model.stated
        for name, parent in equation.parents.items()
        if (name, equation.node) in model.graph.permitted
        and parent.node in model.affected
        and parent.node not in model.schema.sensitive
    ]


def other_orders(states: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The reverse of the states, and rotations, which put each first once and last once. Of many
    rotations, an even spread is taken."""
    turns = np.arange(1, len(states) - (len(states) == 2))
    most = allowance(MAX_STATE_ORDERS)
    if len(turns) >= most:
        turns = np.arange(1, most) * len(states) // most
    return [states[::-1], *(states[k:] + states[:k] for k in turns)]


def copula_differences(draws: Draws) -> np.ndarray:
    """The most that a correlation between states differs between worlds: (draw,)."""
    return np.resize(np.ptp(draws.copula.correlations, axis=2).max((1, 2, 3)), len(draws))


def least_floor(context: AuditContext, policy: Policy, listed: Estimate) -> Estimate:
    """The floor in the order of the states that gives the least, from that in the `listed` order.

    A pilot, on the draws whose copula differs most by world, finds the orders that lower it. Only
    those are then measured in full.
    """
    draws = context.fit.audited
    has_past = context.data.horizon > 1
    if not (has_past and draws.copula.differs_by_world and listed.mean > FLOOR_ORDER_LIMIT):
        return listed

    def floor(**changes: Any) -> Estimate:
        return context.measure("logged", [policy], progress=False, **changes)[0].floor

    pilot = draws.take(np.argsort(-copula_differences(draws), kind="stable")[:ORDER_PILOT_DRAWS])
    least = listed.draws
    with context.noting([]):  # The audit's own pass has listed the same shortcuts.
        as_listed = floor(draws=pilot).mean
        for order in other_orders(context.data.schema.states):
            if floor(draws=pilot, order=order).mean < as_listed - FLOOR_ORDER_LIMIT:
                least = np.minimum(least, floor(order=order).draws)
    return replace(listed, draws=least)
