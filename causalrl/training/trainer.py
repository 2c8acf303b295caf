"""From records and a model to Q models, and from those to candidate policies.

A `Trainer` is the part of training that all kinds of policy share. A `PolicySearch` adds what it
takes to make the policies that compete to be the default, for a budget, or for a frontier.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance
from causalrl.constants.checks import DOSE_SUPPORT_TAIL, PLENTIFUL_DECISIONS
from causalrl.constants.work import (
    LOOKAHEAD_DISCOUNT,
    LOOKAHEAD_REPEATS,
    ROUGH_SIMULATED_DECISIONS,
    SIMULATED_DECISIONS,
    SIMULATING_DRAWS,
)
from causalrl.data import Trajectories
from causalrl.engine.simulation import simulate
from causalrl.errors import CausalRLError, DataError, ModelError, listing
from causalrl.evaluation.constant_policies import ranked_actions
from causalrl.evaluation.deployed import ValueDefinition, performance
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.inference.behaviour import dose_ranges, propensities
from causalrl.inference.fit import Fit
from causalrl.inference.latent.filtering import fits_a_grid
from causalrl.model.model import Draws
from causalrl.policies.fair_states import FairStates, particles_for
from causalrl.policies.preprocessor import Encoder, ObservedStates
from causalrl.policies.protocol import Policy, actions_of
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import Follow, PolicyRunner
from causalrl.qlearning.fqi import Bellman, Training, fitted_q_iteration
from causalrl.qlearning.greedy import Greedy, QModel
from causalrl.qlearning.positivity import find_violations
from causalrl.qlearning.regression.coding import ActionCoding
from causalrl.qlearning.safe import safe_iteration
from causalrl.qlearning.support import DoseSupport, support_constraint
from causalrl.qlearning.transitions import (
    Transitions,
    copies_for,
    fair_histories,
    recorded_transitions,
)
from causalrl.training.capacity import within_capacity


@dataclass(frozen=True, eq=False)
class Trainer:
    """Learns Q models from one cohort."""

    data: Trajectories
    fit: Fit | None
    """None for policies that are to owe nothing to a model."""
    training: Training
    seed: int
    rough: bool = field(default=False, kw_only=True)
    """Whether its Q models only stand in for a policy's, and may learn from fewer sampled rows."""

    @cached_property
    def support(self) -> tuple:
        """The positivity violations, and the propensities or the ranges of the dose, which all its
        Q models share."""
        data = self.data
        actions_of(data.schema)
        if not self.training.guard:
            return (), None
        if data.schema.dosed:
            return (), dose_ranges(data, self.fit, DOSE_SUPPORT_TAIL)
        return find_violations(data), propensities(data, self.fit)

    def _simulates(self, fit: Fit, rows: Transitions) -> bool:
        """Whether to learn from the model's transitions too (Sutton 1991).

        A model shares what it knows between actions and states, where a Q function learns each
        effect from its own few rows. And it knows latent nodes for what they are.
        """
        if self.training.simulate is not None:
            return self.training.simulate
        model = fit.posterior_mean.model
        graph = model.graph
        hidden = any(graph.dag.has_edge(node, graph.reward) for node in graph.latent)
        hidden |= bool(model.latent_states)
        pairs = math.comb(ActionCoding.of(self.data).parts, 2)
        scarce = len(rows.now) / rows.copies < PLENTIFUL_DECISIONS * pairs * len(rows.states)
        return hidden or (scarce and self.training.q is None)

    def _simulated(self, fit: Fit, rng: np.random.Generator) -> Trajectories:
        """People like the data's, under random actions."""
        data = self.data
        draws = fit.draws.take(rng.permutation(len(fit.draws))[:SIMULATING_DRAWS])
        decisions = allowance(ROUGH_SIMULATED_DECISIONS if self.rough else SIMULATED_DECISIONS)
        people = math.ceil(decisions / data.horizon / len(draws))
        decide = Follow(rng, PolicyRunner([ConstantPolicy.even(data.schema)]))
        return simulate(draws, decide, people, data.horizon, data, others=False)[0]

    def _best_lookahead(self, fit: Fit, q_models: list[QModel]) -> QModel:
        """Of Q models that look ever further ahead, the last that is as good as any, but for noise.

        Running summaries are only roughly a Markov state, and each iteration magnifies what they
        get wrong. So a short lookahead can be the better one (Jiang et al. 2015).
        """
        data = self.data
        gamma = self.training.gamma
        discounts = (gamma ** data.waits.mean()) ** np.arange(data.horizon)
        goal = ValueDefinition(gamma, int(np.sum(discounts >= LOOKAHEAD_DISCOUNT)))
        policies = [Greedy(data.schema, (q_model,)) for q_model in q_models]
        draws = fit.posterior_mean.take(np.zeros(LOOKAHEAD_REPEATS, int))
        plan = Plan(self.seed, workers=1, progress=False)
        estimates = [
            data.schema.sign * x.value for x in performance(policies, draws, data, goal, plan)
        ]
        best = max(estimates, key=lambda value: value.mean)
        losses = (best - value for value in estimates)
        return q_models[max(k for k, loss in enumerate(losses) if loss.mean <= loss.mc_error)]

    def q_model(self, encoder: Encoder | None = None, confidence: float | None = None) -> QModel:
        """A Q model on the encoder's states or, by default, on the model's fair states.

        With a `confidence`, it is that of safe improvement, and Q has a posterior.
        """
        data = self.data
        fit = self.fit
        training = self.training
        rng = stream(self.seed, Stream.FAIR_STATES)
        violations, behaviour = self.support
        if np.isnan(data.rewards).all():
            raise DataError(
                "No decision has a recorded reward. Name the reward's column with reward=."
            )
        confounded = fit.posterior_mean.model.confounded if fit else ()
        if confounded and (confidence or training.simulate is False):
            raise ModelError(
                f"A latent node causes {listing(confounded)}, so the records alone would mislead, "
                f"and the policy must be learnt in the model. Leave out "
                f"{'confidence' if confidence else 'simulate=False'}."
            )
        if encoder:
            rows = recorded_transitions(encoder, data, violations)
            if fit:  # Beside a model, a policy on the recorded states only serves as a baseline.
                training = replace(training, q=None)
        else:
            assert fit
            if not fit.frozen.model.has_reward:
                raise ModelError(
                    f"The reward {data.schema.reward!r} is not in the graph. Add its edges."
                )
            encoder = replace(FairStates.of(fit.frozen, data, rng), with_behaviour=bool(confidence))
            cheap = training.q is None and not (confidence or self.rough)
            copies = copies_for(encoder, data, cheap)
            rows = fair_histories(encoder, data, copies, rng, violations).transitions
        guard = support_constraint(rows, data, violations, behaviour) if training.guard else None
        fair = encoder if isinstance(encoder, FairStates) else None
        if fit and (confounded or (fair and not confidence and self._simulates(fit, rows))):
            people = self._simulated(fit, rng)
            if fair:
                simulated = fair_histories(fair, people, 1, rng, violations).transitions
            else:
                simulated = recorded_transitions(encoder, people, violations)
            if confounded:  # The recorded decisions only say where the states lie.
                rows = replace(rows, weight=0 * rows.weight, reward_weight=0 * rows.reward_weight)
            rows = rows.with_simulated(simulated)
        encoder = fair.served if fair else encoder
        bellman = Bellman(rows, data, guard, training)
        *shorter, q_model = fitted_q_iteration(encoder, bellman, rng)
        if fit and shorter:
            q_model = self._best_lookahead(fit, [*shorter, q_model])
        if confidence:
            return safe_iteration(
                q_model, bellman, confidence, stream(self.seed, Stream.Q_POSTERIOR)
            )
        return q_model


def choosing(fit: Fit) -> Draws:
    """The quarter of the draws that make and choose the candidates."""
    return fit.audited.take(slice(0, None, 4))


def certifying(fit: Fit) -> Draws:
    """The rest of the draws, which judge candidates without having made them."""
    return fit.audited.take(np.flatnonzero(np.arange(len(fit.audited)) % 4))


def spread_over(draws: Draws, usual: int) -> Draws:
    """So many at the usual effort, evenly spaced among the draws. Too few are repeated."""
    count = max(min(allowance(usual), len(draws)), usual)
    return draws.take(np.arange(count) * len(draws) // count)


@dataclass(frozen=True, eq=False)
class PolicySearch(Trainer):
    """A trainer with a model, which makes candidate policies. Each keeps to the capacity."""

    fit: Fit
    goal: ValueDefinition
    limits: np.ndarray | None = None
    """Each action's capacity."""

    @cached_property
    def draws(self) -> Draws:
        return choosing(self.fit)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.seed, self.training.effort, progress=self.training.progress)

    @property
    def exact(self) -> bool:
        """Whether the fair state is one set of worlds, and not a sample of them."""
        model = self.draws.model
        return particles_for(model) == 1 or not fits_a_grid(model)

    def utility(self, policy: Policy, draws: Draws) -> Estimate:
        """The policy's value, negated if it is a harm. All policies meet the same people and
        noise, so differences are precise."""
        (earned,) = performance([policy], draws, self.data, self.goal, self.plan)
        return self.data.schema.sign * earned.value

    def limited(self, policy: Greedy) -> Greedy:
        """The policy within the capacity, if there is one."""
        if self.limits is None:
            return policy
        return within_capacity(policy, self.limits, self.draws, self.data, self.goal, self.plan)

    def _greedy(self, encoder: ObservedStates | None = None) -> Greedy:
        return self.limited(Greedy(self.data.schema, (self.q_model(encoder),)))

    @cached_property
    def plain(self) -> Greedy:
        """Fitted Q-iteration on the fair states."""
        return self._greedy()

    @cached_property
    def unaware(self) -> Greedy:
        """Fitted Q-iteration on the recorded states."""
        return self._greedy(ObservedStates.of(self.data, aware=False))

    @cached_property
    def full(self) -> Greedy:
        """Fitted Q-iteration on the recorded states and the group."""
        return self._greedy(ObservedStates.of(self.data, aware=True))

    @cached_property
    def ranking(self) -> list[int]:
        """The actions by their value if everyone got them, the best first. A dose that the guard
        gives to nobody comes last."""
        ranking = ranked_actions(self.draws, self.data, self.goal, self.plan)
        guard = self.plain.q_models[0].guard if self.data.schema.dosed else None
        if isinstance(guard, DoseSupport):
            ranking.sort(key=lambda k: bool(np.isinf(guard.doses[k])))
        return ranking

    def constant(self, *, guarded: bool) -> Greedy:
        """The best action for everyone who may have it, then the next best, and so on.

        Its Q model has no weight, and is there for the support constraint, if it is `guarded`.
        """
        q_model = (
            self.plain.q_models[0] if guarded else replace(self.unaware.q_models[0], guard=None)
        )
        bonus = np.argsort(self.ranking[::-1]).tolist()
        return self.limited(Greedy(self.data.schema, (q_model,), (0,), bonus))

    def fallback(self) -> Greedy:
        """The constant policy for when the support constraint itself is too unfair. Its dose is the
        best that the records support at most decisions, since any other could be an overdose."""
        policy = self.constant(guarded=False)
        data = self.data
        ranges = self.support[1]
        if not data.schema.dosed or ranges is None:
            return policy
        low, high = ranges[data.decided].T[:, :, None]
        usual = data.schema.action_column.within(low, high).mean(0) > 0.5
        if not usual.any():
            raise CausalRLError(
                "No policy that keeps to the doses that the records support is fair enough, and no "
                "single dose suits most people. Allow more with budget=, or get more data."
            )
        return replace(policy, bonus=np.where(usual, policy.bonus or 0, -1).tolist())

    def diluted(self, policy: Greedy, kept: float) -> Greedy:
        """The policy with only this share of each decision left to it."""
        if kept == 1:
            return policy
        limits = np.ones(len(self.ranking)) if self.limits is None else self.limits
        return self.limited(policy.diluted(kept, self.ranking, limits.tolist()))
