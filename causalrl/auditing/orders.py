"""The check that the verdict does not rest on the order in which the states were listed.

Where the states' correlation differs by world, each state keeps its quantile given those before it.
The data cannot tell one order from another, so the verdict must hold under the others too.
"""

from __future__ import annotations

import numpy as np

from causalrl._runtime.shortcuts import shortcut
from causalrl.auditing.coupling import copula_differences, other_orders
from causalrl.auditing.result import AuditResult
from causalrl.auditing.verdict import ORDER_OF_STATES, Standard
from causalrl.constants.checks import ORDER_PILOT_REACH
from causalrl.constants.work import ORDER_PILOT_DRAWS
from causalrl.errors import listing
from causalrl.evaluation.checks.check import Check


def _changes(audit: AuditResult, kind: str, positions: np.ndarray) -> dict[tuple, np.ndarray]:
    """How far each other order moves a figure in these draws, on the same random numbers."""
    draws = audit.context.fit.audited.take(positions)
    listed = audit._remeasured(kind, draws=draws)
    states = audit._schema.states
    orders = other_orders(states)
    if len(states) > 2 and len(orders) < len(states):
        shortcut(f"The verdict was tried under {len(orders)} other orders of the states.")
    return {x: (audit._remeasured(kind, draws=draws, order=x) - listed).draws for x in orders}


def _overturning(audit: AuditResult, kind: str, standard: Standard) -> set[tuple]:
    """The other orders under which one figure leans otherwise.

    A pilot, on the draws whose copula differs most by world, shows how far a draw can move. Only
    those that lie so near the tolerance are then measured again.
    """
    excess = audit._figures[kind].draws - standard.tolerance
    within = excess <= 0

    def settled(moving: np.ndarray) -> bool:
        least = np.mean(within & ~moving)
        return standard.leaning(least) == standard.leaning(np.mean(within | moving))

    differences = copula_differences(audit.context.fit.audited)[: len(within)]
    moving = differences > 1e-9
    if settled(moving):
        return set()
    pilot = _changes(audit, kind, np.argsort(-differences, kind="stable")[:ORDER_PILOT_DRAWS])
    moving &= abs(excess) <= ORDER_PILOT_REACH * np.abs([*pilot.values()]).max()
    if settled(moving):
        return set()
    return {
        order
        for order, change in _changes(audit, kind, np.flatnonzero(moving)).items()
        if standard.leaning(np.r_[within[~moving], excess[moving] + change <= 0].mean())
        != standard.leaning(within.mean())
    }


def order_of_states(audit: AuditResult, standard: Standard) -> list[Check]:
    """The check, unless the order plays no part or the figures are inconclusive anyway."""
    probabilities = standard.probabilities(audit._figures)
    listed = standard.leaning(min(probabilities.values()))
    if not audit.context.fit.audited.copula.differs_by_world or listed == "inconclusive":
        return []
    first, *others = (x for x, p in probabilities.items() if standard.leaning(p) == listed)
    orders = _overturning(audit, first, standard)
    # An order overturns a pass through any figure, and a fail only through all that failed.
    for kind in others:
        if listed == "pass":
            orders = orders or _overturning(audit, kind, standard)
        elif orders:
            orders &= _overturning(audit, kind, standard)
    if not orders:
        finding = "The figures lean alike in other orders of the states."
        return [Check(ORDER_OF_STATES, True, 0.0, 0.0, finding)]
    finding = (
        f"The states go together differently in each group. The figures {listed} with the states "
        f"as listed, but not in the order {listing(min(orders), 30)}."
    )
    return [
        Check(
            ORDER_OF_STATES,
            False,
            1.0,
            0.0,
            finding,
            "The data cannot say which order is right. Draw the edges between the states, or "
            "audit a policy that is fair in any order.",
        )
    ]
