"""Auditing policies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl._runtime.executor import Workers
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger
from causalrl._runtime.torch_state import one_thread
from causalrl.api.posterior import Posterior, fit_of, require_data, require_policy
from causalrl.api.results import Audit, Comparison, audit_context
from causalrl.auditing.passes import audit_policies
from causalrl.data import Trajectories, limits
from causalrl.data.schema import existence
from causalrl.engine.prescriptions import expectation
from causalrl.engine.simulation import within_stages
from causalrl.errors import CausalRLError, DataError, warn
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.off_policy.estimators import (
    FittedQEvaluation,
    OffPolicy,
    refuse_unrecorded_doses,
)
from causalrl.evaluation.off_policy.propensities import known_propensities, without_column
from causalrl.evaluation.plan import Plan
from causalrl.inference.behaviour import propensities, summaries_for
from causalrl.policies.protocol import Policy, actions_of, responses

_DISCOUNT = 0.9
"""The default discount from one visit to the next."""


def require_decisions(data: Trajectories) -> None:
    """Refuse data that have no action column, or no decision. Its action may be blank."""
    actions_of(data.schema)
    if not data.horizon:
        raise DataError("These data hold no decision: no row has an action.")


def discount_for(data: Trajectories, gamma: float | None) -> float:
    """The discount for each step or, with irregular visits, for each unit of time. By default it
    is the same over the usual gap between visits, whatever the unit."""
    if gamma is not None:
        if not 0 <= gamma <= 1:
            raise CausalRLError(f"The discount gamma must lie between 0 and 1, not {gamma}.")
        return float(gamma)
    irregular = data.schema.clock.irregular and data.decisions.any()
    return _DISCOUNT ** (1 / _usual_gap(data)) if irregular else _DISCOUNT


def _usual_gap(data: Trajectories) -> float:
    return float(np.median(data.waits[data.decisions]))


def goal_for(data: Trajectories, gamma: float | None, horizon: int | None) -> ValueDefinition:
    """What value counts, from the user's options. It warns if that is next to nothing."""
    gamma = discount_for(data, gamma)
    require_decisions(data)
    horizon = data.horizon if horizon is None else horizon
    if not (isinstance(horizon, int | np.integer) and 1 <= horizon <= limits.STEPS):
        raise CausalRLError(
            f"horizon must be a whole number from 1 to {limits.STEPS:,}, not {horizon}."
        )
    schema = data.schema
    horizon = within_stages(schema, int(horizon))
    if not existence(schema.presence(str(schema.reward)), horizon + schema.reward_is_state).any():
        warn(f"The reward {schema.reward!r} does not exist within {horizon} decisions, so is 0.")
    wait = _usual_gap(data)
    if schema.clock.irregular and gamma > 0 and gamma**wait < 0.05:
        warn(
            f"With irregular visits gamma is per unit of {schema.time!r}, and the usual gap is "
            f"{wait:.3g} units, so all but the first reward are discounted away. For {gamma:g} at "
            f"each visit, use gamma={gamma ** (1 / wait):.6g}."
        )
    return ValueDefinition(gamma, horizon)


@overload
def audit(policy: Policy, posterior: Posterior, data: Trajectories, **options: Any) -> Audit: ...
@overload
def audit(
    policy: Mapping[str, Policy], posterior: Posterior, data: Trajectories, **options: Any
) -> Comparison: ...
def audit(  # type: ignore[misc]
    policy: Policy | Mapping[str, Policy],
    posterior: Posterior,
    data: Trajectories,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    among: str | None = None,
    tolerance: float | None = None,
    margin: float | None = None,
    probability: float = 0.95,
    seed: int = 0,
    effort: float = 1.0,
    workers: Workers = None,
    progress: bool | None = None,
) -> Audit | Comparison:
    """Measure a policy's unfairness and value under each posterior draw, and check the model.

    A dict of policies gives a `Comparison`. The people and the model need not be the ones that
    the policy was trained with. `LoggedCare()` stands for the decisions that were recorded. Value
    needs a reward, and looks `horizon` decisions ahead, by default the most that anyone faced.
    It is for the audited people, with blanks like theirs. `gamma` discounts each step or, with
    irregular visits, each unit of time; by default it is 0.9 over the usual gap. With a
    `tolerance`, the verdict is a pass if logged and deployed unfairness are each within it with
    this `probability` and no check bars it. It is a fail if either is as surely beyond it, unless
    that rests on a model which failed a check.

    For a numeric action, unfairness is the share of decisions whose dose moves by more than the
    `margin`, in its own units. By default that is a round number within a fifth of the recorded
    doses' SD. The result's `shift` is the mean move.

    `among` is a condition such as "age >= 65 and sex == 'F'". The audit is then for the people
    whose first row meets it.

    `effort` scales the simulation; raise it if an estimate's `noise` is large, or to lift the
    result's `shortcuts`. `workers` is a number of processes or a Dask client, and never changes the
    result.
    """
    policies = dict(policy) if isinstance(policy, Mapping) else {"policy": policy}
    fit_of(posterior, "posterior", "The order is audit(policy, posterior, data).")
    for one in policies.values() or [None]:
        require_policy(one, "A policy")
    plan = Plan(seed, effort, workers=workers, progress=progress)
    context = audit_context(
        posterior,
        data,
        plan,
        tolerance,
        probability,
        among,
        lambda data: goal_for(data, gamma, horizon),
        margin,
    )
    audits = audit_policies(Audit, policies, context)
    return Comparison(audits) if isinstance(policy, Mapping) else audits["policy"]


def off_policy_value(
    policy: Policy,
    data: Trajectories,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    outcome: str = "flexible",
    logging: Policy | str | pd.DataFrame | ArrayLike | None = None,
    seed: int = 0,
    effort: float = 1.0,
) -> OffPolicy:
    """Value by fitted Q evaluation and the doubly robust estimate, with no causal model.

    `outcome` is the Q function's form: "flexible", "linear" or "constant". An `effort` above 1
    lifts the result's `shortcuts`.

    `logging` is how the actions were chosen, if that is known; otherwise it is estimated. It is
    the policy that made the data, or the probability of each recorded action: the name of a column
    of the data's file or table, which needs no role; a table or Series keyed by the data's id and
    time; an array, (person, decision); or one number.
    """
    require_policy(policy)
    require_data(data)
    goal = goal_for(data, gamma, horizon)
    with one_thread(), ledger(effort) as taken:
        refuse_unrecorded_doses(policy, data)
        if logging is None:
            behaviour = propensities(data)
        elif isinstance(logging, Policy):
            behaviour = responses(logging, data)
            if data.schema.dosed:
                behaviour = expectation(behaviour, data.schema.action_column.near)
        else:  # Only the entry of the recorded action is read.
            known = known_propensities(logging, data)
            behaviour = known[..., None].repeat(len(data.schema.actions), -1)
        read = without_column(data, logging) if isinstance(logging, str) else data
        summaries = {} if outcome == "constant" else summaries_for(read)
        evaluation = FittedQEvaluation(
            policy, read, goal, behaviour, summaries, effort, outcome, shown=data
        )
        estimates = evaluation.estimates(stream(seed, Stream.OFF_POLICY))
    return replace(estimates, shortcuts=[*taken, *estimates.shortcuts])
