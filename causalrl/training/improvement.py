"""Holding a confident policy against the logged care, in the causal model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl.errors import warn
from causalrl.evaluation.constant_policies import OFTEN, unfamiliar
from causalrl.evaluation.deployed import values
from causalrl.evaluation.estimate import Estimate
from causalrl.inference.latent.imputation import complete
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy
from causalrl.policies.visit import along_records
from causalrl.qlearning.confident import Confident, Improvement
from causalrl.training.candidates import PolicySearch

_CAUTIONS = 0.0, 0.5, 1.0, 2.0, 4.0


def _departures(policy: Confident, workshop: PolicySearch) -> float:
    data, total = workshop.data, 0.0
    for step, people, found, _ in along_records(policy.departures, data):
        total += found[:, -1] @ (data.attended[:, step] * data.mass)[people]
    return float(total / (data.mass @ data.attended).sum())


def _value(policy: Policy, workshop: PolicySearch) -> Estimate:
    assert workshop.trainer.fit is not None
    draws = workshop.trainer.fit.audited
    return values([policy], draws, workshop.data, workshop.goal, workshop.plan)[0][0]


def confident_policies(workshop: PolicySearch, confidence: float) -> Sequence[Confident]:
    """The care, averaged over worlds, and the boldest policy that is sure enough to beat it.

    A Q function answers for single decisions, and its errors can line up. So the bar is raised
    until the causal model is as sure of the policy as a whole. Where the records hold little, both
    are surer than they should be, so a policy that leads there needs up to one SD more.
    """
    trainer, data = workshop.trainer, workshop.data
    care = Confident(data.schema, (trainer.critic(confidence=confidence),), reach=0.0)
    rng = stream(trainer.seed, Stream.IMPROVEMENT)
    records, draws = complete(workshop.draws.take(slice(1)), data, rng), workshop.draws
    usual, forced = cache(lambda: _value(care, workshop)), _departures(care, workshop)

    def strays(policy: Confident) -> bool:
        return unfamiliar(policy, draws, records, workshop.goal, rng)[0] >= OFTEN / 2

    def gains(policy: Confident) -> bool:
        return bool(np.mean((_value(policy, workshop) - usual()).draws > 0) >= confidence)

    for policy in (replace(care, caution=x, reach=1.0) for x in _CAUTIONS):
        if _departures(policy, workshop) <= forced:
            break
        if (policy.caution >= 1 or not strays(policy)) and gains(policy):
            return [replace(policy, reach=0.0), policy]
    return [care]


def with_improvement(policy: Confident, confidence: float, workshop: PolicySearch) -> Confident:
    gain = _value(policy, workshop) - _value(LoggedCare(), workshop)
    found = Improvement(confidence, float(np.mean(gain.draws > 0)), _departures(policy, workshop))
    if np.mean(gain.draws < 0) >= max(confidence, 0.95):
        warn(
            f"The confident policy is probably worse than the logged care: it gains {gain!r}. The "
            "care that it keeps to is averaged over worlds, and held to the guard."
        )
    return replace(policy, improvement=found)
