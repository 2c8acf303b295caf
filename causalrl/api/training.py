"""Learning policies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from causalrl.api.audit import audit, goal_for, require_decisions
from causalrl.api.policies import saveable
from causalrl.api.posterior import (
    Posterior,
    accept,
    require,
    require_data,
    require_policy,
    require_tails,
)
from causalrl.api.results import Comparison
from causalrl.data import Trajectories
from causalrl.data.infer import Names
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.budget import ladder, within_budget
from causalrl.evaluation.lookahead import best_lookahead
from causalrl.evaluation.plan import Plan
from causalrl.inference.care import propensities
from causalrl.inference.fit import Fit
from causalrl.parallel import one_thread
from causalrl.policies.fair_states import FairStates
from causalrl.policies.fqi import Training, train, transitions_for
from causalrl.policies.greedy import Critic, Greedy
from causalrl.policies.guard import Care
from causalrl.policies.preprocessor import Encoder, Observed, Own, Preprocessor
from causalrl.policies.protocol import Lottery, Policy, actions_of, answers
from causalrl.policies.transitions import Transitions
from causalrl.policies.tree import grow, readable
from causalrl.policies.voids import find_voids
from causalrl.seeds import stream
from causalrl.shortcuts import ledger

_DEEPEST = 8


def _care(data: Trajectories, fit: Fit | None, training: Training) -> Care | None:
    """The logged care, if there is to be a guard."""
    actions_of(data.schema)
    with one_thread():
        return Care(propensities(data, fit), find_voids(data)) if training.guard else None


def _planned(data: Trajectories, training: Training, horizon: int | None) -> Training:
    """With the horizon that was given, or else that of a staged or an undiscounted study."""
    if horizon is not None and training.iterations is not None:
        raise CausalRLError("A horizon sets the number of iterations. Give only one of the two.")
    goal = goal_for(data, training.gamma, horizon) if data.horizon or horizon else None
    usual = (training.gamma == 1 or data.schema.horizon) and data.horizon > 1
    finite = horizon or data.schema.finite or (usual and training.iterations is None)
    return replace(training, horizon=goal.horizon) if goal and finite else training


def _critic(
    data: Trajectories,
    source: Fit | Encoder,
    care: Care | None,
    training: Training,
    seed: int,
) -> tuple[Critic, Transitions]:
    """The trained critic, and what it learnt from."""
    rng = stream(seed, 12)
    with one_thread():
        encoder = FairStates.of(source.frozen, data, rng) if isinstance(source, Fit) else source
        rows = transitions_for(encoder, data, care, training, rng)
        if isinstance(encoder, FairStates):  # The care helped to fill gaps, but decides nothing.
            encoder = replace(encoder, frozen=encoder.frozen.without_default_care())
        critics = train(encoder, rows, data, care, training, rng)
        if len(critics) > 1 and isinstance(source, Fit):
            critics = [best_lookahead(critics, source.centre, data, training.gamma, seed)]
        return critics[-1], rows


def learn(
    data: Trajectories, sources: Sequence[Fit | Encoder], training: Training, seed: int
) -> list[Policy]:
    """A policy from each source of states."""
    with ledger(training.effort) as shared:
        care = _care(data, sources[0] if isinstance(sources[0], Fit) else None, training)
    policies = []
    for source in sources:
        with ledger(training.effort) as taken:
            critic = _critic(data, source, care, training, seed)[0]
        policies.append(saveable(Greedy(data.schema, (critic,)), shared + taken))
    return policies


def _ladder(
    data: Trajectories, fit: Fit, training: Training, plan: Plan
) -> dict[str, Greedy | Lottery]:
    care = _care(data, fit, training)
    fair, rows = _critic(data, fit, care, training, plan.seed)
    full, _ = _critic(data, Observed.of(data, aware=True), care, training, plan.seed)
    draws = fit.audited.take(slice(0, None, 2))
    with one_thread():
        return ladder(
            fair, full, rows, draws, data, goal_for(data, training.gamma, training.horizon), plan
        )


def fqi(
    data: Trajectories,
    posterior: Posterior | None = None,
    *,
    gamma: float = 0.9,
    horizon: int | None = None,
    seed: int = 0,
    budget: float | None = None,
    probability: float = 0.9,
    rivals: Sequence[Posterior] = (),
    preprocessor: Preprocessor | None = None,
    q: Any = None,
    iterations: int | None = None,
    guard: bool = True,
    effort: float = 1.0,
    progress: bool | None = None,
) -> Policy:
    """Learn a fair policy by fitted Q-iteration on the posterior's fair states and rewards.

    With a `horizon` it is backward induction, which gives a rule for each of so many decisions.
    That is the default in a staged study, and if `gamma` is 1.

    With a `budget`, the result is the best policy found whose logged and deployed unfairness are
    within it with this `probability`, under the posterior and any `rivals`; see its
    `certificate`. A `preprocessor` of your own can take the posterior's place.

    `q` is None for a penalised spline basis, `Neural(...)`, or a scikit-learn regressor.
    `iterations` caps the iterations; see the policy's `convergence`. The `guard` rules out
    actions for which the data hold no evidence. An `effort` above 1 lifts the policy's `shortcuts`.
    """
    require_data(data)
    training = Training(gamma, q, iterations, guard, progress, effort)
    if (posterior is None) == (preprocessor is None):
        raise CausalRLError("Give fqi a posterior, or else a preprocessor of your own.")
    if budget is None and rivals:
        raise CausalRLError("Rival models only bear on a budget. Give budget= as well.")
    if preprocessor is not None:
        require(preprocessor, Preprocessor, "preprocessor", "Subclass causalrl.Preprocessor.")
        if budget is not None:
            raise CausalRLError(
                "A budget is measured with a posterior, so it cannot go with a preprocessor."
            )
        return learn(data, [Own(preprocessor)], _planned(data, training, horizon), seed)[0]
    assert posterior is not None
    fit, data = accept(posterior, data)
    training = _planned(data, training, horizon)
    if budget is None:
        return learn(data, [fit], training, seed)[0]
    if not 0 <= budget <= 1 or not 0 < probability < 1:
        raise CausalRLError("A budget lies from 0 to 1, and its probability between 0 and 1.")
    fits = [(fit, data), *(accept(rival, data) for rival in rivals)]
    plan = Plan(seed, effort, progress=progress)
    for one, _ in fits:
        require_tails(one, "A budget")
    models = [(one.audited, conformed) for one, conformed in fits]
    with ledger(effort) as taken:
        rungs, goal = (
            list(_ladder(data, fit, training, plan).values()),
            goal_for(data, gamma, training.horizon),
        )
        return saveable(within_budget(rungs, models, budget, probability, goal, plan), taken)


def baselines(
    data: Trajectories,
    *,
    gamma: float = 0.9,
    horizon: int | None = None,
    seed: int = 0,
    q: Any = None,
    effort: float = 1.0,
    progress: bool | None = None,
) -> dict[str, Policy]:
    """The policies to compare with: `unaware` of the attributes, `full` with them, and `random`."""
    require_data(data)
    sources = [Observed.of(data, aware=aware) for aware in (False, True)]
    training = _planned(data, Training(gamma, q, progress=progress, effort=effort), horizon)
    unaware, full = learn(data, sources, training, seed)
    return {"unaware": unaware, "full": full, "random": saveable(Lottery.even(data.schema))}


def frontier(
    data: Trajectories,
    posterior: Posterior,
    *,
    gamma: float = 0.9,
    seed: int = 0,
    effort: float = 1.0,
    progress: bool | None = None,
) -> Comparison:
    """Audits of policies from constant, through fair, to unconstrained: value against unfairness.

    Each one's policy is `result[name].policy`.
    """
    fit, data = accept(posterior, data)
    with ledger(effort) as taken:
        training = _planned(data, Training(gamma, progress=progress), None)
        rungs = _ladder(data, fit, training, Plan(seed, progress=progress))
    shown = {
        n: saveable(policy, taken)
        for k, (n, policy) in enumerate(rungs.items())
        if k % 3 == 0 or " " not in n
    }
    return audit(shown, posterior, data, gamma=gamma, seed=seed, effort=effort, progress=progress)


def check_depth(depth: int) -> None:
    if not isinstance(depth, Integral) or not 1 <= depth <= _DEEPEST:
        raise CausalRLError(f"depth must be a whole number from 1 to {_DEEPEST}, not {depth!r}.")


def decision_tree(
    policy: Policy, data: Trajectories, *, depth: int = 3, columns: Names | None = None
) -> Policy:
    """A short `Tree` that imitates the policy at the recorded decisions, and is itself a policy.

    It may read the attributes, covariates, states, step and previous action, or only `columns`.
    Its cuts come from at most 50,000 of the decisions, and its `agreement` from all of them.
    It is another policy than the one that it imitates, so audit it before you use it.
    """
    require_policy(policy)
    require_data(data)
    require_decisions(data)
    check_depth(depth)
    offered = readable(data.schema)
    names = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if names is not None and (not names or not set(names) <= set(offered)):
        raise CausalRLError(f"columns must be some of {listing(offered, 30)}, not {columns!r}.")
    with one_thread():
        return saveable(grow(answers(policy, data)[data.attended], data, depth, names))
