"""Holding a confident policy against the behaviour policy, in the causal model."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl.constants.checks import UNFAMILIAR_SHARE_LIMIT
from causalrl.errors import warn
from causalrl.evaluation.constant_policies import unfamiliar
from causalrl.inference.latent.imputation import complete
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.visit import along_records
from causalrl.qlearning.confident import Confident, Improvement
from causalrl.training.budget import Budget, within_budget
from causalrl.training.trainer import PolicySearch

_CAUTIONS = 0.0, 0.5, 1.0, 2.0, 4.0
"""The posterior SDs by which the bar for a departure is raised, in the order that is tried."""


def confident_policy(search: PolicySearch, confidence: float, budget: Budget | None) -> Confident:
    """The boldest policy that is sure enough to beat the behaviour policy, averaged over worlds.

    A Q function answers for single decisions, and its errors can line up. So the bar is raised
    until the causal model is as sure of the policy as a whole. Where the records hold little, both
    are surer than they should be, so a policy that leads there needs up to one SD more. So
    does any dose: Q is shrunk toward a line in it, and raises that each look sure add up.
    """
    data = search.data
    weights = data.attended * data.mass[:, None]
    utility = cache(lambda policy: search.utility(policy, search.fit.audited))

    @cache
    def departures(policy: Confident) -> float:
        """The share of the recorded decisions that it takes from the behaviour policy."""
        steps = along_records(policy.departures, data)
        total = sum(table[:, -1] @ weights[people, step] for step, people, table, _ in steps)
        return float(total / weights.sum())

    behaviour = Confident(data.schema, (search.q_model(None, confidence),), reach=0.0)
    rng = stream(search.seed, Stream.IMPROVEMENT)
    records = complete(search.draws.take(slice(1)), data, rng)

    def strays(policy: Confident) -> bool:
        share, _ = unfamiliar(policy, search.draws, records, search.goal, rng)
        return share >= UNFAMILIAR_SHARE_LIMIT / 2

    candidates = [behaviour]
    for caution in _CAUTIONS:
        policy = replace(behaviour, caution=caution, reach=1.0)
        if departures(policy) <= departures(behaviour):  # The support constraint forces those.
            break
        if caution < 1 and (data.schema.dosed or strays(policy)):
            continue
        if np.mean((utility(policy) - utility(behaviour)).draws > 0) >= confidence:
            candidates = [replace(policy, reach=0.0), policy]
            break

    chosen = within_budget(candidates, budget, search) if budget else candidates[-1]
    assert isinstance(chosen, Confident)
    if len(candidates) > 1 and not chosen.reach:
        warn("No departure from the logged care fits the budget. Raise it, or get more data.")
    gain = utility(chosen) - utility(LoggedCare())
    if np.mean(gain.draws < 0) >= max(confidence, 0.95):
        warn(
            f"The confident policy is probably worse than the logged care: it gains {gain!r}. The "
            "care that it keeps to is averaged over worlds, and held to the guard."
        )
    improvement = Improvement(confidence, float(np.mean(gain.draws > 0)), departures(chosen))
    return replace(chosen, improvement=improvement)
