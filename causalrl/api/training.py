"""Learning policies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger
from causalrl.api.audit import audit, discount_for, goal_for
from causalrl.api.policies import trained
from causalrl.api.posterior import (
    Posterior,
    accept,
    require,
    require_data,
    require_tails,
)
from causalrl.api.results import Comparison
from causalrl.auditing.findings import dominates
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, warn
from causalrl.evaluation.checks.proxies import refuse_proxies
from causalrl.evaluation.plan import Plan
from causalrl.inference.behaviour import with_care_of
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import Sampler
from causalrl.policies.preprocessor import Encoder, ObservedStates, Preprocessor, UserEncoder
from causalrl.policies.protocol import Policy, actions_of
from causalrl.policies.rules import ConstantPolicy
from causalrl.qlearning.confident import Confident
from causalrl.qlearning.fqi import Training
from causalrl.qlearning.greedy import Greedy
from causalrl.training.budget import Budget, certifying, choosing, within_budget
from causalrl.training.candidates import PolicySearch
from causalrl.training.capacity import limits_of
from causalrl.training.default_policy import default_policy
from causalrl.training.improvement import confident_policies, with_improvement
from causalrl.training.trainer import Trainer

_SHARES_OF_BUDGET = 0.9, 0.8, 0.72, 0.63, 0.5  # The levels at which the search stops.
_FRONTIER = 0.32, 0.16, 0.08, 0.04, 0.02, 0.01


def _planned(data: Trajectories, training: Training, horizon: int | None) -> Training:
    """With the horizon that was given, or else that of a staged or an undiscounted study."""
    if horizon is not None and training.iterations is not None:
        raise CausalRLError("A horizon sets the number of iterations. Give only one of the two.")
    goal = goal_for(data, training.gamma, horizon) if data.horizon or horizon else None
    usual = (training.gamma == 1 or data.schema.horizon) and data.horizon > 1
    finite = horizon or data.schema.finite or (usual and training.iterations is None)
    return replace(training, horizon=goal.horizon) if goal and finite else training


def learn(
    data: Trajectories, encoders: Sequence[Encoder], training: Training, seed: int
) -> list[Policy]:
    """A policy from each encoder's states, with no causal model."""
    trainer, policies = Trainer(data, None, training, seed), []
    with one_thread(), ledger(training.effort) as shared:
        actions_of(data.schema)
        _ = training.guard and trainer.care
    for encoder in encoders:
        with one_thread(), ledger(training.effort) as taken:
            critic = trainer.critic(encoder)
        policies.append(trained(Greedy(data.schema, (critic,)), data, shared + taken))
    return policies


def _workshop(data: Trajectories, fit: Fit, training: Training, seed: int) -> PolicySearch:
    goal = goal_for(data, training.gamma, training.horizon)
    plan = Plan(seed, training.effort, progress=training.progress)
    return PolicySearch(Trainer(data, fit, training, seed), choosing(fit.audited), goal, plan)


def check_aims(
    budget: float | None, probability: float, confidence: float | None, capacity: Any, q: Any
) -> None:
    if budget is not None and not (0 <= budget <= 1 and 0 < probability < 1):
        raise CausalRLError("A budget lies from 0 to 1, and its probability between 0 and 1.")
    if confidence is None:
        return
    if not 0.5 <= confidence < 1:
        raise CausalRLError(f"confidence lies from 0.5 to below 1, such as 0.9, not {confidence}.")
    if q is not None:
        raise CausalRLError("confidence needs the default Q function's posterior. Leave out q=.")
    if capacity is not None:
        raise CausalRLError(
            "confidence keeps to the logged care, which may exceed a capacity. Give one of the two."
        )


def _within_aims(
    workshop: PolicySearch,
    models: Sequence[tuple[Fit, Trajectories]],
    budget: Budget | None,
    confidence: float | None,
) -> Greedy:
    fit = models[0][0]
    if confidence is not None:
        ends = confident_policies(workshop, confidence)
        policy = within_budget(ends, models, budget, workshop) if budget else ends[-1]
        assert isinstance(policy, Confident)
        if len(ends) > 1 and not policy.reach:
            warn("No departure from the logged care fits the budget. Raise it, or get more data.")
        return with_improvement(policy, confidence, workshop)
    if budget is None:
        draws = fit.audited  # Where they are few, their mean takes them all.
        return default_policy(workshop, certifying(draws) if len(draws) > 100 else draws)
    candidates = [workshop.constant(guarded=True), workshop.plain, workshop.full]
    if budget.limit:
        shares = _SHARES_OF_BUDGET if budget.limit < 1 else [1.0]
        candidates += workshop.path([share * budget.limit for share in shares])
    return within_budget(candidates, models, budget, workshop)


def fqi(
    data: Trajectories,
    posterior: Posterior | None = None,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    budget: float | None = None,
    probability: float = 0.9,
    rivals: Sequence[Posterior] = (),
    confidence: float | None = None,
    capacity: Mapping[Any, float] | None = None,
    simulate: bool | None = None,
    preprocessor: Preprocessor | None = None,
    q: Any = None,
    iterations: int | None = None,
    guard: bool = True,
    effort: float = 1.0,
    progress: bool | None = None,
) -> Policy:
    """Learn the most valuable policy whose own unfairness is at most 0.10 in the posterior mean,
    and at most the unaware baseline's. Of those whose values cannot be told apart, it is the
    fairest. That is fitted Q-iteration on the fair states, unless a search in the model is needed.

    `gamma` discounts each step or, with irregular visits, each unit of time. By default it is 0.9
    from one visit to the next. A policy that rests on a covariate which goes with the group is
    refused, until the model has that among its `confounders` or as `affected`.

    With a `horizon` it is backward induction, which gives a rule for each of so many decisions.
    That is the default in a staged study, and if `gamma` is 1.

    With a `budget`, the result is the best policy found whose logged and deployed unfairness are
    within it with this `probability`, under the posterior and any `rivals`; see its
    `certificate`. A budget of 1 lifts the limit. With a `confidence`, it keeps to the logged care,
    averaged over worlds, but where it is that sure of a gain; see its `improvement`. A `capacity`
    such as `{"visit": 0.2}` limits an action's share at each step. Either can go with a budget.

    `simulate` says whether to learn from transitions that the posterior draws, too. By default it
    does if the records are scarce, or a latent node causes the reward. A `preprocessor` of your
    own can take the posterior's place, and its policy is held to no limit.

    `q` is None for a penalised spline basis, `Neural(...)`, or a scikit-learn regressor.
    `iterations` caps the iterations; see the policy's `convergence`. The `guard` rules out
    actions for which the data hold no evidence. An `effort` above 1 lifts the policy's `shortcuts`.
    """
    require_data(data)
    training = Training(
        discount_for(data, gamma), q, iterations, guard, progress, effort, simulate=simulate
    )
    if (posterior is None) == (preprocessor is None):
        raise CausalRLError("Give fqi a posterior, or else a preprocessor of your own.")
    if budget is None and rivals:
        raise CausalRLError("Rival models only bear on a budget. Give budget= as well.")
    if preprocessor is not None:
        require(preprocessor, Preprocessor, "preprocessor", "Subclass causalrl.Preprocessor.")
        aims = {"A budget": budget, "confidence": confidence, "A capacity": capacity}
        for aim in (
            x for x, given in (aims | {"simulate": simulate or None}).items() if given is not None
        ):
            raise CausalRLError(f"{aim} needs a posterior, so it cannot go with a preprocessor.")
        return learn(data, [UserEncoder(preprocessor)], _planned(data, training, horizon), seed)[0]
    assert posterior is not None
    fit, data = accept(posterior, data)
    check_aims(budget, probability, confidence, capacity, q)
    training, models = _planned(data, training, horizon), [(fit, data)]
    models += [accept(rival, data) for rival in rivals]
    for one, _ in models if budget is not None or confidence else ():
        require_tails(one, "confidence" if budget is None else "A budget")
    actions_of(data.schema)
    limits = None if capacity is None else limits_of(capacity, data.schema)
    with one_thread(), ledger(effort) as taken:
        if confidence is not None:
            fit = with_care_of(data, fit, Sampler, stream(seed, Stream.BEHAVIOUR_FIT))
        workshop = replace(_workshop(data, fit, training, seed), limits=limits)
        wanted = None if budget is None else Budget(budget, probability)
        policy = _within_aims(workshop, models, wanted, confidence)
        if budget != 1:
            refuse_proxies(policy, fit.centre, data, stream(seed, Stream.PROXIES))
        return trained(policy, data, taken)


def baselines(
    data: Trajectories,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    q: Any = None,
    guard: bool = True,
    effort: float = 1.0,
    progress: bool | None = None,
) -> dict[str, Policy]:
    """The policies to compare with: `unaware` of the attributes, `full` with them, and `random`."""
    require_data(data)
    sources = [ObservedStates.of(data, aware=aware) for aware in (False, True)]
    training = Training(discount_for(data, gamma), q, guard=guard, progress=progress, effort=effort)
    training = _planned(data, training, horizon)
    unaware, full = learn(data, sources, training, seed)
    return {
        "unaware": unaware,
        "full": full,
        "random": trained(ConstantPolicy.even(data.schema), data),
    }


def frontier(
    data: Trajectories,
    posterior: Posterior,
    *,
    gamma: float | None = None,
    seed: int = 0,
    guard: bool = True,
    effort: float = 1.0,
    progress: bool | None = None,
) -> Comparison:
    """Audits of policies from constant, through fair, to unconstrained: value against unfairness.

    Besides those three, it keeps each candidate that no other outdoes on both. Each one's policy
    is `result[name].policy`.
    """
    fit, data = accept(posterior, data)
    with one_thread(), ledger(effort) as taken:
        training = _planned(
            data, Training(discount_for(data, gamma), guard=guard, progress=progress), None
        )
        workshop = _workshop(data, fit, training, seed)
        path = zip(_FRONTIER, workshop.path(_FRONTIER), strict=True)
        shown = {
            "constant": workshop.constant(guarded=False),
            "fair": _within_aims(workshop, [(fit, data)], None, None),
            "full": workshop.full,
            **{f"smooth {level:g}": policy for level, policy in path},
        }
        for name in (name for name in shown if name != "full"):
            refuse_proxies(shown[name], fit.centre, data, stream(seed, Stream.PROXIES))
    policies = {name: trained(policy, data, taken) for name, policy in shown.items()}
    found = audit(
        policies, posterior, data, gamma=gamma, seed=seed, effort=effort, progress=progress
    )
    best = [
        x for x in found if x == "fair" or not any(dominates(y, found[x]) for y in found.values())
    ]
    between = sorted(set(best) - {"constant", "full"}, key=lambda x: (found[x].unfairness.mean, x))
    return Comparison({name: found[name] for name in ("constant", *between, "full")})
