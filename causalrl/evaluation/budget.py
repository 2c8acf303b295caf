"""Policies between constant, fair and unconstrained, and the best one within a budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, warn
from causalrl.evaluation.deployed import Goal, deployed_unfairness, values
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.policies.fqi import shortfalls
from causalrl.policies.greedy import Critic, Greedy
from causalrl.policies.protocol import Certificate, Lottery, Policy, answers
from causalrl.policies.transitions import Transitions
from causalrl.scm.model import Draws
from causalrl.shortcuts import allowance, shortcut

_RANKING_DRAWS = 24
_KEPT = (0.03, 0.07, 0.11, 0.15, 0.19, 0.23, 0.27, 0.31, 0.35, 0.4, 0.45, 0.52, 0.6, 0.7, 0.85)
_BLENDS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.14, 0.18, 0.23, 0.3, 0.37, 0.45, 0.55, 0.75)


def _worth(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, goal: Goal, plan: Plan
) -> np.ndarray:
    """Values good enough to rank by, as all policies meet the same noise."""
    if len(draws) > (most := allowance(_RANKING_DRAWS)):
        shortcut(f"The candidate policies were ranked by value on {most} draws.")
    found = values(policies, draws.take(slice(most)), data, goal, plan)
    return np.array([value.mean for value, _ in found])


def ladder(
    fair: Critic,
    full: Critic,
    rows: Transitions,
    draws: Draws,
    data: Trajectories,
    goal: Goal,
    plan: Plan,
) -> dict[str, Greedy | Lottery]:
    """Policies from the safest to the boldest.

    Below the fair policy, a bonus for the best single action leaves only the clearest cases
    treated differently, and few of those lie near a boundary that model error could move. Above
    it, the fair Q function is blended with one that sees the group.
    """
    schema, single = data.schema, np.eye(len(data.schema.actions))
    losses, allowed = shortfalls(fair, rows)
    allowed = allowed.mean(1)
    constants = [Lottery(schema, row) for row in single[allowed >= min(0.5, allowed.max())]]
    constant = constants[_worth(constants, draws, data, goal, plan).argmax()]
    gains = -constant.probabilities @ losses
    rungs: dict[str, Greedy | Lottery] = {"constant": constant}
    for kept in _KEPT if gains.any() else ():
        bonus = np.quantile(gains[gains > 0], 1 - kept) * constant.probabilities
        rungs[f"cautious {kept:g}"] = Greedy(schema, (fair,), bonus=bonus.tolist())
    rungs["fair"] = Greedy(schema, (fair,))
    rungs |= {
        f"blend {share:g}": Greedy(schema, (fair, full), (1 - share, share)) for share in _BLENDS
    }
    return rungs | {"full": Greedy(schema, (full,))}


def within_budget(
    rungs: Sequence[Greedy | Lottery],
    models: Sequence[tuple[Draws, Trajectories]],
    budget: float,
    required: float,
    goal: Goal,
    plan: Plan,
) -> Greedy | Lottery:
    """Choose on each model's even draws, and certify on its odd ones.

    The choice is made with a margin, and fixes a short list that ends in it. The list is then
    certified from its safe end and stops at the first failure, so a retry cannot fish for a pass.
    """
    choosing, certifying = (
        [(draws.take(slice(k, None, 2)), data) for draws, data in models] for k in (0, 1)
    )

    def on_record(
        policies: Sequence[Policy], half: list[tuple[Draws, Trajectories]], plan: Plan
    ) -> list[list[Estimate]]:
        found = [[one.unfairness for one in logged(policies, *model, plan)] for model in half]
        return [list(estimates) for estimates in zip(*found, strict=True)]

    def in_use(
        policy: Policy, half: list[tuple[Draws, Trajectories]], plan: Plan
    ) -> list[Estimate]:
        return [
            deployed_unfairness([policy], *model, goal, replace(plan, effort=2 * plan.effort))[0]
            for model in half
        ]

    def chance(estimates: Sequence[Estimate]) -> float:
        return min(estimate.probability_at_most(budget) for estimate in estimates)

    def bound(estimates: Sequence[Estimate]) -> float:
        return max(float(np.quantile(x.draws, required, method="inverted_cdf")) for x in estimates)

    margin = required + (1 - required) / 4
    passing = [
        k
        for k, found in enumerate(on_record(rungs, choosing, plan))
        if chance(found) >= margin or not k
    ]
    worth = _worth([rungs[k] for k in passing], *choosing[0], goal, plan)
    ranked = (passing[k] for k in np.argsort(-worth, kind="stable"))
    best = next(k for k in ranked if k == 0 or chance(in_use(rungs[k], choosing, plan)) >= margin)

    shortlist = [rungs[k] for k in sorted({best - 4, best - 2, best - 1, best}) if k > 0]
    chosen, certificate = rungs[0], Certificate(budget, required, 1.0, 0.0, trivial=True)
    fresh = replace(plan, seed=plan.seed + 1)
    if chosen.schema.allowed:  # Then even one action for all differs between worlds.
        found = on_record([chosen], certifying, fresh)[0] + in_use(chosen, certifying, fresh)
        certificate = replace(certificate, probability=chance(found), upper=bound(found))
    recorded = on_record(shortlist, certifying, fresh) if shortlist else []
    for policy, found in zip(shortlist, recorded, strict=True):
        found += in_use(policy, certifying, fresh)
        if chance(found) < required:
            break
        given = answers(policy, models[0][1])[models[0][1].attended]
        trivial = bool(np.ptp(given, 0).max() < 1e-9)
        chosen, certificate = (
            policy,
            Certificate(budget, required, chance(found), bound(found), trivial),
        )
    if certificate.probability < required:
        raise CausalRLError(
            f"No policy was found within a budget of {budget:g}. Which actions are allowed depends "
            f"on the group, so that even the plainest has an unfairness of up to "
            f"{certificate.upper:.3f}. Raise the budget, or change the conditions."
        )
    if certificate.trivial:
        warn(
            f"The best policy within a budget of {budget:g} at probability {required:g} is a "
            "trivial one, which treats everyone alike. Raise the budget, or get more data."
        )
    return replace(chosen, certificate=certificate)
