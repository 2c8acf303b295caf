"""Learning policies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger
from causalrl._runtime.torch_state import one_thread
from causalrl.api.audit import audit, discount_for, goal_for
from causalrl.api.policies import trained
from causalrl.api.posterior import Posterior, accept, require, require_data, require_tails
from causalrl.api.results import Comparison
from causalrl.auditing.findings import dominates
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError
from causalrl.evaluation.checks.proxies import refuse_proxies
from causalrl.inference.behaviour import fit_behaviour
from causalrl.policies.preprocessor import Encoder, ObservedStates, Preprocessor, UserEncoder
from causalrl.policies.protocol import Policy, actions_of
from causalrl.policies.rules import ConstantPolicy
from causalrl.qlearning.fqi import Training
from causalrl.qlearning.greedy import Greedy
from causalrl.training.budget import Budget, within_budget
from causalrl.training.capacity import limits_of
from causalrl.training.default_policy import default_policy
from causalrl.training.improvement import confident_policy
from causalrl.training.search.paths import searched
from causalrl.training.trainer import PolicySearch, Trainer

_SHARES_OF_BUDGET = 0.9, 0.8, 0.72, 0.63, 0.5
"""The levels of unfairness at which the search stops, as shares of a budget."""

_FRONTIER_LEVELS = 0.32, 0.16, 0.08, 0.04, 0.02, 0.01
"""The levels of unfairness at which the search stops for a frontier."""


def _training(
    data: Trajectories, gamma: float | None, horizon: int | None, **settings: Any
) -> Training:
    """The settings, with the horizon that was given, or that of a staged or undiscounted study."""
    training = Training(discount_for(data, gamma), **settings)
    iterations = training.iterations
    if iterations is not None and iterations < 1:
        raise CausalRLError(f"iterations must be at least 1, not {iterations}.")
    if iterations and horizon is not None:
        raise CausalRLError("A horizon sets the number of iterations. Give only one of the two.")
    if data.horizon or horizon:
        goal = goal_for(data, gamma, horizon)
        usual = (gamma == 1 or data.schema.horizon) and data.horizon > 1 and not iterations
        if horizon or data.schema.finite or usual:
            return replace(training, horizon=goal.horizon)
    return training


def learn(
    data: Trajectories, encoders: Sequence[Encoder], training: Training, seed: int
) -> list[Policy]:
    """A policy from each encoder's states, with no causal model."""
    trainer = Trainer(data, None, training, seed)
    policies = []
    with one_thread(), ledger(training.effort) as shared:
        _ = trainer.support  # Its shortcuts are every policy's.
        for encoder in encoders:
            with ledger(training.effort) as taken:
                policy = Greedy(data.schema, (trainer.q_model(encoder),))
            policies.append(trained(policy, data, shared + taken))
    return policies


def check_aims(
    budget: float | None, probability: float, confidence: float | None, capacity: Any, q: Any
) -> None:
    """Refuse a budget or a confidence that is out of range, or cannot go with the other aims."""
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


def _budgeted(search: PolicySearch, budget: Budget) -> Greedy:
    """The best within a budget of the constant, plain, unconstrained and searched policies."""
    candidates = [search.constant(guarded=True), search.plain, search.full]
    if budget.limit:
        shares = _SHARES_OF_BUDGET if budget.limit < 1 else [1.0]
        candidates += searched(search, [share * budget.limit for share in shares]).values()
    return within_budget(candidates, budget, search)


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
    doses: Sequence[float] | None = None,
    margin: float | None = None,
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

    For a numeric action, `doses` are the candidates; by default they are the recorded doses if
    those are few, and otherwise a grid. A decision counts as changed if its dose moves by more
    than the `margin`, as in `audit`.

    `simulate` says whether to learn from transitions that the posterior draws, too. By default it
    does if the records are scarce, or a latent node causes the reward. A `preprocessor` of your
    own can take the posterior's place, and its policy is held to no limit.

    `q` is None for a penalised spline basis, `Neural(...)`, or a scikit-learn regressor.
    `iterations` caps the iterations; see the policy's `convergence`. The `guard` rules out
    actions for which the data hold no evidence. An `effort` above 1 lifts the policy's `shortcuts`.
    """
    require_data(data)
    if (posterior is None) == (preprocessor is None):
        raise CausalRLError("Give fqi a posterior, or else a preprocessor of your own.")
    if budget is None and rivals:
        raise CausalRLError("Rival models only bear on a budget. Give budget= as well.")
    if posterior is not None:
        fit, data = accept(posterior, data, doses, margin)
    else:
        data = replace(data, schema=data.schema.with_doses(doses, margin))
    training = _training(
        data,
        gamma,
        horizon,
        q=q,
        iterations=iterations,
        guard=guard,
        progress=progress,
        effort=effort,
        simulate=simulate,
    )
    if preprocessor is not None:
        require(preprocessor, Preprocessor, "preprocessor", "Subclass causalrl.Preprocessor.")
        aims = {
            "A budget": budget,
            "confidence": confidence,
            "A capacity": capacity,
            "simulate": simulate or None,
        }
        for aim, given in aims.items():
            if given is not None:
                raise CausalRLError(
                    f"{aim} needs a posterior, so it cannot go with a preprocessor."
                )
        return learn(data, [UserEncoder(preprocessor)], training, seed)[0]
    check_aims(budget, probability, confidence, capacity, q)
    models = [
        (fit, data),
        *(
            accept(rival, data, data.schema.actions if data.schema.dosed else None, margin)
            for rival in rivals
        ),
    ]
    wanted = None if budget is None else Budget(budget, probability, models)
    if wanted or confidence:
        for model, _ in models:
            require_tails(model, "A budget" if wanted else "confidence")
    actions_of(data.schema)
    limits = None if capacity is None else limits_of(capacity, data.schema)
    with one_thread(), ledger(effort) as taken:
        if confidence:
            fit = fit_behaviour(fit, data, stream(seed, Stream.BEHAVIOUR_FIT))
        search = PolicySearch(data, fit, training, seed, goal_for(data, gamma, horizon), limits)
        policy: Greedy
        if confidence:
            policy = confident_policy(search, confidence, wanted)
        else:
            policy = _budgeted(search, wanted) if wanted else default_policy(search)
        if budget != 1:
            refuse_proxies(policy, fit.posterior_mean, data, stream(seed, Stream.PROXIES))
        return trained(policy, data, taken)


def baselines(
    data: Trajectories,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    doses: Sequence[float] | None = None,
    q: Any = None,
    guard: bool = True,
    effort: float = 1.0,
    progress: bool | None = None,
) -> dict[str, Policy]:
    """The policies to compare with: `unaware` of the attributes, `full` with them, and `random`."""
    require_data(data)
    data = replace(data, schema=data.schema.with_doses(doses))
    encoders = [ObservedStates.of(data, aware=aware) for aware in (False, True)]
    training = _training(data, gamma, horizon, q=q, guard=guard, progress=progress, effort=effort)
    unaware, full = learn(data, encoders, training, seed)
    random = trained(ConstantPolicy.even(data.schema), data)
    return {"unaware": unaware, "full": full, "random": random}


def frontier(
    data: Trajectories,
    posterior: Posterior,
    *,
    gamma: float | None = None,
    seed: int = 0,
    doses: Sequence[float] | None = None,
    margin: float | None = None,
    guard: bool = True,
    effort: float = 1.0,
    progress: bool | None = None,
) -> Comparison:
    """Audits of policies from constant, through fair, to unconstrained: value against unfairness.

    Besides those three, it keeps each candidate that no other outdoes on both. Each one's policy
    is `result[name].policy`.
    """
    fit, data = accept(posterior, data, doses, margin)
    training = _training(data, gamma, None, guard=guard, effort=effort, progress=progress)
    search = PolicySearch(data, fit, training, seed, goal_for(data, gamma, None))
    with one_thread(), ledger(effort) as taken:
        path = searched(search, _FRONTIER_LEVELS)
        shown = {
            "constant": search.constant(guarded=False),
            "fair": default_policy(search),
            "full": search.full,
            **path,
        }
        for name, policy in shown.items():
            if name != "full":
                refuse_proxies(policy, fit.posterior_mean, data, stream(seed, Stream.PROXIES))
    policies = {name: trained(policy, data, taken) for name, policy in shown.items()}
    audits = audit(
        policies,
        posterior,
        data,
        gamma=gamma,
        margin=margin,
        seed=seed,
        effort=effort,
        progress=progress,
    )
    between = [
        name
        for name in sorted(set(audits) - {"constant", "full"})
        if name == "fair" or not any(dominates(other, audits[name]) for other in audits.values())
    ]
    between.sort(key=lambda name: audits[name].unfairness.mean)
    return Comparison({name: audits[name] for name in ("constant", *between, "full")}, "fair")
