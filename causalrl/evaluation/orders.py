"""The check that the verdict does not rest on the order in which the states were listed.

Where the states' correlation differs by world, each state keeps its quantile given those before it.
The data cannot tell one order from another, so the verdict must hold under the others too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from causalrl.errors import listing
from causalrl.evaluation.checks import Check
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.verdict import Figures, Standard
from causalrl.scm.model import Draws
from causalrl.shortcuts import allowance, shortcut

NAME = "order of states"
_MOST_ORDERS = 4

Measures = Mapping[str, Callable[[Draws, Plan], Estimate]]
"""How each figure is measured."""


def _other_orders(states: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The reverse, and rotations, which put each state first once and last once."""
    turns = np.arange(1, len(states) - (len(states) == 2))
    if len(turns) >= (most := allowance(_MOST_ORDERS)):
        shortcut(f"The verdict was tried under {most} other orders of the states.")
        turns = np.arange(1, most) * len(states) // most
    return [states[::-1], *(states[k:] + states[:k] for k in turns)]


def _reordered(
    figure: Estimate,
    measure: Callable[[Draws, Plan], Estimate],
    draws: Draws,
    plan: Plan,
    standard: Standard,
) -> dict[tuple[str, ...], float]:
    """Under each other order, the probability that the figure is within the tolerance.

    Only the draws whose copula differs by world are measured again. They meet the same random
    numbers under the listed order and the other, and the difference is added to the figure.
    """
    differs = np.ptp(draws.copula, axis=2).max((1, 2, 3)) > 1e-9
    moving = np.broadcast_to(differs, len(draws))[: len(figure.draws)]
    within = figure.draws <= standard.tolerance
    extremes = (within & ~moving).mean(), (within | moving).mean()
    if standard.leaning(extremes[0]) == standard.leaning(extremes[1]):
        return {}
    some = draws.take(np.flatnonzero(moving))
    listed = measure(some, plan)
    found = {}
    for order in _other_orders(draws.model.schema.states):
        moved = figure.draws.copy()
        moved[moving] += (measure(some, replace(plan, order=order)) - listed).draws
        found[order] = float(np.mean(moved <= standard.tolerance))
    return found


def order_of_states(
    figures: Figures, measures: Measures, draws: Draws, plan: Plan, standard: Standard
) -> list[Check]:
    """The check, unless the order plays no part or the figures are inconclusive anyway."""
    chances = standard.chances(figures)
    listed = standard.leaning(min(chances.values()))
    if draws.copula.shape[2] == 1 or listed == "inconclusive":
        return []
    # An order overturns a pass through any figure, and a fail only through all that failed.
    overturned: list[set[tuple[str, ...]]] = []
    for kind in (kind for kind in figures if standard.leaning(chances[kind]) == listed):
        found = _reordered(figures[kind], measures[kind], draws, plan, standard)
        overturned.append({order for order, x in found.items() if standard.leaning(x) != listed})
        if bool(overturned[-1]) == (listed == "pass"):
            break
    orders = set.union(*overturned) if listed == "pass" else set.intersection(*overturned)
    if not orders:
        return [
            Check(NAME, True, 0.0, 0.0, "The figures lean alike in other orders of the states.")
        ]
    finding = (
        f"The states go together differently in each group. The figures {listed} with the states "
        f"as listed, but not in the order {listing(min(orders), 30)}."
    )
    advice = (
        "The data cannot say which order is right. Draw the edges between the states, or audit a "
        "policy that is fair in any order."
    )
    return [Check(NAME, False, 1.0, 0.0, finding, advice)]
