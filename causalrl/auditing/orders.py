"""The check that the verdict does not rest on the order in which the states were listed.

Where the states' correlation differs by world, each state keeps its quantile given those before it.
The data cannot tell one order from another, so the verdict must hold under the others too.
"""

from __future__ import annotations

import numpy as np

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.auditing.result import AuditResult
from causalrl.auditing.verdict import Standard
from causalrl.constants.checks import ORDER_PILOT_REACH
from causalrl.constants.work import MAX_STATE_ORDERS, ORDER_PILOT_DRAWS
from causalrl.errors import listing
from causalrl.evaluation.checks.check import Check

_NAME = "order of states"


def _changes(audit: AuditResult, kind: str, positions: np.ndarray) -> dict[tuple, np.ndarray]:
    """How far each other order moves a figure in these draws, on the same random numbers.

    The orders are the reverse, and rotations, which put each state first once and last once.
    """
    draws = audit.context.fit.audited.take(positions)
    listed = audit._remeasured(kind, draws=draws)
    states = audit._schema.states
    turns = np.arange(1, len(states) - (len(states) == 2))
    most = allowance(MAX_STATE_ORDERS)
    if len(turns) >= most:
        shortcut(f"The verdict was tried under {most} other orders of the states.")
        turns = np.arange(1, most) * len(states) // most
    orders = states[::-1], *(states[k:] + states[:k] for k in turns)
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

    correlations = audit.context.fit.audited.copula.correlations
    differences = np.resize(np.ptp(correlations, axis=2).max((1, 2, 3)), len(within))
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
    ruling = audit.context.fit.audited.copula.differs_by_world and audit._ruling
    if not ruling or ruling.leaning == "inconclusive":
        return []
    listed = ruling.leaning
    first, *others = (x for x, p in ruling.probabilities.items() if standard.leaning(p) == listed)
    orders = _overturning(audit, first, standard)
    # An order overturns a pass through any figure, and a fail only through all that failed.
    for kind in others:
        if listed == "pass":
            orders = orders or _overturning(audit, kind, standard)
        elif orders:
            orders &= _overturning(audit, kind, standard)
    if not orders:
        finding = "The figures lean alike in other orders of the states."
        return [Check(_NAME, True, 0.0, 0.0, finding)]
    finding = (
        f"The states go together differently in each group. The figures {listed} with the states "
        f"as listed, but not in the order {listing(min(orders), 30)}."
    )
    return [
        Check(
            _NAME,
            False,
            1.0,
            0.0,
            finding,
            "The data cannot say which order is right. Draw the edges between the states, or "
            "audit a policy that is fair in any order.",
        )
    ]
