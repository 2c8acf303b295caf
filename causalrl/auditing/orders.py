"""The check that the verdict does not rest on the order in which the states were listed.

Where the states' correlation differs by world, each state keeps its quantile given those before it.
The data cannot tell one order from another, so the verdict must hold under the others too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.auditing.verdict import Figures, Standard
from causalrl.errors import listing
from causalrl.evaluation.checks.check import Check
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws

NAME = "order of states"
_MOST_ORDERS = 4
_PILOT_DRAWS = 8
_REACH = 2  # No draw is taken to move more than this many times as far as any in the pilot.

Order = tuple[str, ...]
Measure = Callable[[Draws, Plan], Estimate]
Measures = Mapping[str, Measure]
"""How each figure is measured."""


def _other_orders(states: Order) -> list[Order]:
    """The reverse, and rotations, which put each state first once and last once."""
    turns = np.arange(1, len(states) - (len(states) == 2))
    if len(turns) >= (most := allowance(_MOST_ORDERS)):
        shortcut(f"The verdict was tried under {most} other orders of the states.")
        turns = np.arange(1, most) * len(states) // most
    return [states[::-1], *(states[k:] + states[:k] for k in turns)]


def _changes(measure: Measure, draws: Draws, plan: Plan) -> dict[Order, np.ndarray]:
    """How far each other order moves the figure in each draw, on the same random numbers."""
    listed = measure(draws, plan)
    orders = _other_orders(draws.model.schema.states)
    return {x: (measure(draws, replace(plan, order=x)) - listed).draws for x in orders}


def _reordered(
    figure: Estimate, measure: Measure, draws: Draws, plan: Plan, standard: Standard
) -> dict[Order, float]:
    """Under each other order, the probability that the figure is within the tolerance. It is empty
    if no order could change the figure's leaning.

    A pilot, on the draws whose copula differs most by world, shows how far a draw can move. Only
    those that lie so near the tolerance are then measured again.
    """
    within = figure.draws <= standard.tolerance

    def settled(moving: np.ndarray) -> bool:
        least, most = (within & ~moving).mean(), (within | moving).mean()
        return standard.leaning(least) == standard.leaning(most)

    differences = np.ptp(draws.copula.correlations, axis=2).max((1, 2, 3))
    differences = np.broadcast_to(differences, len(draws))[: len(within)]
    moving = differences > 1e-9
    if settled(moving):
        return {}
    pilot = draws.take(np.argsort(-differences, kind="stable")[:_PILOT_DRAWS])
    reach = _REACH * np.abs([*_changes(measure, pilot, plan).values()]).max()
    moving &= np.abs(figure.draws - standard.tolerance) <= reach
    if settled(moving):
        return {}
    found = {}
    for order, change in _changes(measure, draws.take(np.flatnonzero(moving)), plan).items():
        moved = figure.draws.copy()
        moved[moving] += change
        found[order] = float(np.mean(moved <= standard.tolerance))
    return found


def order_of_states(
    figures: Figures, measures: Measures, draws: Draws, plan: Plan, standard: Standard
) -> list[Check]:
    """The check, unless the order plays no part or the figures are inconclusive anyway."""
    probabilities = standard.probabilities(figures)
    listed = standard.leaning(min(probabilities.values()))
    if not draws.copula.differs_by_world or listed == "inconclusive":
        return []
    # An order overturns a pass through any figure, and a fail only through all that failed.
    overturned: list[set[Order]] = []
    for kind in (kind for kind in figures if standard.leaning(probabilities[kind]) == listed):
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
