"""Learning policies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from causalrl.api.audit import Comparison, audit, goal_for
from causalrl.api.posterior import Posterior, require, require_data, require_tails
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError
from causalrl.evaluation.audit import audit_draws
from causalrl.evaluation.budget import ladder, within_budget
from causalrl.evaluation.plan import Plan
from causalrl.parallel import one_thread
from causalrl.policies.base import Lottery, Policy, actions_of
from causalrl.policies.fair_states import FairStates
from causalrl.policies.fqi import Training, train, transitions_for
from causalrl.policies.greedy import Critic, Greedy
from causalrl.policies.preprocessor import Observed, Preprocessor
from causalrl.seeds import stream


def _critic(
    data: Trajectories, source: Posterior | Preprocessor, training: Training, seed: int
) -> tuple[Critic, np.ndarray]:
    """The trained critic, and the states at which it learnt to decide."""
    rng = stream(seed, 12)
    actions_of(data.schema)
    with one_thread():
        preprocessor = (
            FairStates.of(source._fit.frozen, data, rng)
            if isinstance(source, Posterior)
            else source
        )
        rows = transitions_for(preprocessor, data, rng)
        return train(preprocessor, rows, data, training, rng), rows.states[:, rows.now]


def _ladder(
    data: Trajectories, posterior: Posterior, training: Training, plan: Plan
) -> dict[str, Policy]:
    fair, states = _critic(data, posterior, training, plan.seed)
    full, _ = _critic(data, Observed.of(data, aware=True), training, plan.seed)
    draws = audit_draws(posterior._fit).take(slice(0, None, 2))
    with one_thread():
        return ladder(fair, full, states, draws, data, goal_for(data, training.gamma, None), plan)


def fqi(
    data: Trajectories,
    posterior: Posterior | None = None,
    *,
    gamma: float = 0.9,
    seed: int = 0,
    budget: float | None = None,
    probability: float = 0.9,
    rivals: Sequence[Posterior] = (),
    preprocessor: Preprocessor | None = None,
    q: Any = None,
    iterations: int | None = None,
    guard: bool = True,
    progress: bool | None = None,
) -> Policy:
    """Learn a fair policy by fitted Q-iteration on the posterior's fair states and rewards.

    With a `budget`, the result is the best policy found whose logged and deployed unfairness are
    within it with this `probability`, under the posterior and any `rivals`; see its
    `certificate`. A `preprocessor` of your own can take the posterior's place.

    `q` is None for a penalised spline basis, `Neural(...)`, or a scikit-learn regressor.
    `iterations` caps the iterations; see the policy's `convergence`. The `guard` rules out
    actions for which the data hold no evidence.
    """
    require_data(data)
    training = Training(gamma, q, iterations, guard, progress)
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
        return Greedy(data.schema, (_critic(data, preprocessor, training, seed)[0],))
    for model in (posterior, *rivals):
        require(model, Posterior, "posterior", "Get one from scm.fit(data).")
    assert posterior is not None
    data = posterior._accept(data)
    if budget is None:
        return Greedy(data.schema, (_critic(data, posterior, training, seed)[0],))
    if not 0 <= budget <= 1 or not 0 < probability < 1:
        raise CausalRLError("A budget lies from 0 to 1, and its probability between 0 and 1.")
    for model in (posterior, *rivals):
        require_tails(model, "A budget")
    plan = Plan(seed, progress=progress)
    models = [(audit_draws(model._fit), model._accept(data)) for model in (posterior, *rivals)]
    rungs = list(_ladder(data, posterior, training, plan).values())
    return within_budget(rungs, models, budget, probability, goal_for(data, gamma, None), plan)


def baselines(
    data: Trajectories,
    *,
    gamma: float = 0.9,
    seed: int = 0,
    q: Any = None,
    progress: bool | None = None,
) -> dict[str, Policy]:
    """The policies to compare with: `unaware` of the attributes, `full` with them, and `random`."""
    require_data(data)
    training, policies = Training(gamma, q, progress=progress), dict[str, Policy]()
    for name, aware in (("unaware", False), ("full", True)):
        critic, _ = _critic(data, Observed.of(data, aware=aware), training, seed)
        policies[name] = Greedy(data.schema, (critic,))
    return policies | {"random": Lottery.even(data.schema)}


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
    require(posterior, Posterior, "posterior", "Get one from scm.fit(data).")
    data = posterior._accept(data)
    rungs = _ladder(
        data, posterior, Training(gamma, progress=progress), Plan(seed, progress=progress)
    )
    shown = {n: policy for k, (n, policy) in enumerate(rungs.items()) if k % 3 == 0 or " " not in n}
    return audit(shown, posterior, data, gamma=gamma, seed=seed, effort=effort, progress=progress)
