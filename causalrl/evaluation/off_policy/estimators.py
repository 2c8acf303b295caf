"""Off-policy evaluation: value from the recorded transitions, without the causal model.

Fitted Q evaluation (FQE; Le, Voloshin and Yue 2019) goes back from the horizon, regressing

    Q_t(s, a) <- r + gamma V_{t+1}(s'),   where V_t(s) = Σ_a π(a | s) Q_t(s, a).

It is linear in a basis, so resampling people only reweights a few small matrices. The doubly robust
estimate (Jiang and Li 2016) adds its errors, weighted by w_t = Π_{u ≤ t} π(a_u | s_u) / μ(a_u) for
the behaviour policy μ:

    V_0(s_0) + Σ_t gamma^t w_t (r_t + gamma V_{t+1}(s_{t+1}) - Q_t(s_t, a_t)).

It is cross-fitted: a person's Q comes from the other folds (Chernozhukov et al. 2018). The weights
also make those who stayed stand for those who dropped out, and recorded visits for skipped ones.
For a dose, Q is smooth in it, and a recorded dose counts for the policy's by a kernel (Kallus and
Zhou 2018).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from causalrl._runtime.shortcuts import allowance, ledger, shortcut
from causalrl.constants.checks import UNSUPPORTED_SHARE_LIMIT
from causalrl.constants.work import (
    MAX_FQE_MEMORY,
    MAX_FQE_WEIGHTS,
    MAX_IMPORTANCE_RATIO,
    OFF_POLICY_BUNDLES,
    OFF_POLICY_FOLDS,
    OFF_POLICY_RESAMPLES,
)
from causalrl.data import Trajectories
from causalrl.data.limits import FEW_STAGES
from causalrl.engine.prescriptions import expectation
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.resampling import bootstrap_weights, units_of
from causalrl.inference.behaviour import carried
from causalrl.model.summaries import Summary
from causalrl.policies.preprocessor import ObservedStates
from causalrl.policies.protocol import Policy, ask, responses
from causalrl.policies.visit import along_records
from causalrl.qlearning.censoring import Censoring
from causalrl.qlearning.regression.basis import Basis
from causalrl.qlearning.regression.coding import ActionCoding
from causalrl.qlearning.transitions import weighted_transitions

OUTCOMES = "flexible", "linear", "constant"


@dataclass(frozen=True)
class OffPolicy:
    """Values with intervals from resampling people."""

    fqe: Estimate
    doubly_robust: Estimate
    logged_care: Estimate
    effective_sample_size: float
    """How many people the importance weights amount to, averaged over discounted steps."""
    by_person: pd.Series = field(repr=False)
    """FQE's value for each person's first state."""
    shortcuts: Sequence[str] = ()
    """The work that was cut short. `effort` lifts the limits."""


def unrecorded_doses(policy: Policy, data: Trajectories) -> np.ndarray:
    """At each recorded decision, the policy's probability of a dose that is near no candidate, and
    so beyond or between the doses that the records hold."""
    column = data.schema.action_column
    prescriptions = responses(policy, data)[data.attended]
    return expectation(prescriptions, lambda x: column.near(x).sum(-1, keepdims=True) == 0)[:, 0]


def refuse_unrecorded_doses(policy: Policy, data: Trajectories) -> None:
    """Refuse a policy of whose doses the records say too little."""
    share = unrecorded_doses(policy, data).mean() if data.schema.dosed else 0
    if share > UNSUPPORTED_SHARE_LIMIT:
        raise DataError(
            f"{share:.0%} of the policy's doses are far from any that were recorded "
            f"({data.schema.actions_in_words}), so only a model can give a value. Use audit, or "
            "keep the policy to the recorded doses."
        )


def _trace(policy: Policy, data: Trajectories) -> tuple[np.ndarray, list[np.ndarray]]:
    """The policy's probabilities, (action, state), and its memory's numbers, (person, step)."""
    answers = np.zeros((len(data.schema.actions), *data.present.shape))
    held: dict = defaultdict(lambda: np.zeros(data.present.shape))
    most = allowance(MAX_FQE_MEMORY)
    for step, people, probabilities, memory in along_records(partial(ask, policy), data):
        answers[:, people, step] = probabilities.T
        for key, values in (memory or {}).items():
            if values.dtype.kind not in "biuf" or key.split(".")[-1] == "_weight":
                continue
            if values.ndim == 3:  # The second axis is the particle.
                values = values.mean(1)
            for k, column in enumerate(values.reshape(len(people), -1).T):
                if (key, k) in held or len(held) < most:
                    held[key, k][people, step] = column
                else:
                    shortcut(f"Only {most} numbers of the policy's memory reached FQE.")
    return answers[:, data.followed], list(map(np.nan_to_num, held.values()))


def _states(data: Trajectories, memory: list, summaries: Mapping[str, Summary]) -> np.ndarray:
    """(feature, person, step). The past's summaries and the policy's memory make it Markov."""
    past = [
        x.along(torch.tensor(carried(data.values[x.source]) if x.source else data.times))
        for x in summaries.values()
    ]
    seen = ObservedStates.of(data, aware=True).histories(data)
    states = np.stack([*seen, data.times, *past, *memory])
    # A fair policy's memory holds some of the summaries again.
    sample = states[:, data.followed][:, :: data.followed.sum() // 5000 + 1]
    return states[np.sort(np.unique(sample.round(9), axis=0, return_index=True)[1])]


def _blocks(data: Trajectories) -> np.ndarray:
    """Indicators, (block, step), of the stages that have a regression of their own."""
    schema = data.schema
    if schema.horizon and schema.horizon <= FEW_STAGES:
        kinds = np.minimum(range(data.steps), schema.horizon - 1)
    else:
        kinds = np.roll(data.exists(str(schema.reward)), -schema.reward_is_state)
    return np.unique(kinds)[:, None] == kinds


class FittedQEvaluation:
    """The regressions behind FQE, and the estimates that follow from them.

    `propensities` are the behaviour policy's: (person, step, action). The policy is `shown` the
    records in full, if `data` keep something from the regressions.
    """

    def __init__(
        self,
        policy: Policy,
        data: Trajectories,
        goal: ValueDefinition,
        propensities: np.ndarray,
        summaries: Mapping[str, Summary],
        effort: float,
        outcome: str = "flexible",
        shown: Trajectories | None = None,
    ) -> None:
        if outcome not in OUTCOMES:
            raise CausalRLError(f"outcome must be one of {OUTCOMES}, not {outcome!r}.")
        if np.isnan(data.rewards).all():
            raise DataError("These data hold no rewards, so only a model can give a value.")
        self.data = data
        self.goal = goal
        self.starts = data.lengths.cumsum() - data.lengths
        """Each person's first state."""
        self.faded = goal.gamma ** (data.waits.cumsum(1) - data.waits)
        """What each (person, step) counts for at the first."""
        units = units_of(data)
        self.bundle = (
            np.random.default_rng(0).permutation(units.max() + 1)[units] % OFF_POLICY_BUNDLES
        )
        """Each person's bundle."""
        self.bundles = self.bundle.max() + 1
        self.members = sparse.csr_array((np.ones(len(data)), (self.bundle, range(len(data)))))
        """Adds people up by bundle: (bundle, person)."""
        with ledger(effort) as self.shortcuts:
            probabilities, memory = _trace(policy, shown or data)
            self.censoring = Censoring(data, _states(data, memory, summaries))
            self.rows = rows = weighted_transitions(self.censoring, data.rewards)
            self.known = ~np.isnan(rows.reward)
            self.reward = np.nan_to_num(rows.reward)
            self.discount = rows.discount(goal.gamma)

            heaviest = allowance(MAX_IMPORTANCE_RATIO)
            column = data.schema.action_column
            near = column.near(rows.action)
            propensity = propensities[rows.person, rows.step]
            held = propensity.clip(1 / heaviest)
            self.propensity = (column.spread(rows.action) * held).sum(1)
            """The probability that each recorded action had."""
            ratios = probabilities[:, rows.now].T * near / held
            self.ratios = ratios.sum(1)
            if data.schema.dosed:  # A dose that stands is the policy's own, whatever it is near.
                self.ratios[~data.decided[rows.person, rows.step]] = 1
            coding = ActionCoding.of(data).matrix
            self.chosen = coding.T @ probabilities
            """The mean of the parts of the policy's action: (part, state)."""
            self.taken = (column.spread(rows.action) @ coding).T
            """The parts of each recorded action: (part, row)."""
            if ratios[propensity < 1 / heaviest].any():
                shortcut(f"Some importance weights were clipped at {heaviest:,} a step.")
            self._regress(outcome)

    def _regress(self, outcome: str) -> None:
        """Set up the regressions: their terms, sufficient statistics and least stable ridge."""
        rows = self.rows
        blocks = _blocks(self.data)[:, rows.stage]
        regressions = len(self.chosen) * len(blocks)
        read = rows.states * (outcome != "constant")
        most = max(MAX_FQE_WEIGHTS // regressions, 8)
        basis = Basis.of(read, most, "FQE", linear=outcome == "linear")
        self.terms = (blocks[:, None] * basis(rows.states)).reshape(-1, blocks.shape[1])
        """(term, state)."""
        self.sums = [np.stack(parts) for parts in zip(*self._sums(), strict=True)]
        for stiffness in 3.0 ** np.arange(16):
            penalties = np.array([1e-6, 0.1 * stiffness, 5 * stiffness, 5 * stiffness])
            self.penalty = np.diag(np.tile(penalties[basis.kinds], regressions))
            if self._is_stable():
                break
        if stiffness > 1:
            shortcut(
                f"The ridge of FQE was raised {stiffness:,.0f}-fold, to keep its values possible."
            )

    def within(self, steps: int) -> tuple[float, float]:
        """The least and the most value that so many steps can have, by the rewards seen."""
        schema = self.data.schema
        longest = steps if schema.timing else np.sum(self.goal.gamma ** np.arange(steps))
        shortest = 1 if schema.terminal or schema.timing else longest
        ends = np.outer(self.reward[self.known], [shortest, longest])
        return ends.min(), ends.max()

    def _is_stable(self) -> bool:
        """Whether the values stay possible, also when people are resampled.

        Each step feeds predictions for rarely taken actions into the next, which can amplify
        errors without bound. A stiffer fit damps that.
        """
        least, most = self.within(self.goal.horizon)
        slack = allowance(1) * (0.1 * (most - least) + 1e-3 * max(-least, most))
        sample = slice(None, None, len(self.reward) // 5000 + 1)
        for weights in self._fits(np.random.default_rng(0).exponential(size=(12, self.bundles))):
            q_values = weights[0].reshape(len(self.chosen), -1) @ self.terms[:, sample]
            values = (self.chosen[:, sample] * q_values).sum(0)
            if np.mean(values.clip(least - slack, most + slack) == values) < 0.99:
                return False
        return True

    def _design(self, states: np.ndarray, taken: np.ndarray | None = None) -> np.ndarray:
        """The design matrix, (weight, row), of Q at the actions `taken` or, by default, of V."""
        shares = self.chosen[:, states] if taken is None else taken
        return (shares[:, None] * self.terms[:, states]).reshape(len(shares) * len(self.terms), -1)

    def _sums(self) -> Iterator[tuple]:
        """Each bundle's sufficient statistics: the Gram matrices for the reward and the future, and
        the moments with the reward and with the discounted next state's design."""
        rows = self.rows
        owner = self.bundle[rows.person]
        for bundle in range(self.bundles):
            at = np.flatnonzero(owner == bundle)
            x = self._design(rows.now[at], self.taken[:, at])
            following = self._design(rows.then[at]) * self.discount[at]
            rewarded = x * rows.reward_weight[at]
            continued = x * rows.weight[at]
            yield (
                rewarded @ x.T,
                continued @ x.T,
                rewarded @ self.reward[at],
                continued @ following.T,
            )

    def _fits(self, resamples: np.ndarray) -> Iterator[np.ndarray]:
        """For each weighting of the bundles, (resample, bundle), Q's weights: (step, weight).

        The last step's are those of the reward alone.
        """
        sums = (np.tensordot(resamples, part, 1) for part in self.sums)
        for reward_gram, future_gram, with_reward, with_next in zip(*sums, strict=True):
            immediate = np.linalg.solve(reward_gram + self.penalty, with_reward)
            forward = np.linalg.solve(future_gram + self.penalty, with_next)
            weights = [immediate]
            for _ in range(1, self.goal.horizon):
                weights.append(immediate + forward @ weights[-1])
            yield np.stack(weights[::-1])

    def _importance(self) -> tuple[np.ndarray, float]:
        """Each row's discounted importance weight, and how many people the weights amount to.

        Nobody knows the action at a skipped visit, so a person's weight passes over it unchanged.
        """
        data = self.data
        cells = self.rows.person, self.rows.step
        weights = np.ones(data.present.shape)
        weights[cells] = self.ratios
        passed = data.mass
        ended = 0.0
        sizes = []
        for step, weight in enumerate(weights.T[: min(self.goal.horizon, data.horizon)]):
            # A last row may hold no decision. Those who had one stand in for it.
            deciding = passed * self.censoring.decided[:, step]
            weight *= deciding * passed.sum() / max(deciding.sum(), 1e-300)
            # The weights should average 1. Scaling them back when they exceed it tames the tail.
            excess = max((weight.sum() + ended) / data.mass.sum(), 1)
            weight /= excess
            ended = ended / excess + weight @ data.ends[:, step]
            sizes.append(weight.sum() ** 2 / max(weight @ weight, 1e-300))
            passed = weight * self.censoring.stayed[:, step]
        size = np.average(sizes, weights=self.faded.mean(0)[: len(sizes)])
        return (self.faded * weights)[cells] / self.rows.sampling_weight, float(size)

    def _doubly_robust(self, importance: np.ndarray, first: np.ndarray) -> tuple:
        """Each person's weighted doubly robust value, and the slope of their sum in Q's weights.

        `first` is the design of V at the first states.
        """
        rows = self.rows
        folds = np.arange(self.bundles) % OFF_POLICY_FOLDS
        fits = np.stack([*self._fits(folds != np.arange(OFF_POLICY_FOLDS)[:, None])], 1)
        values = np.zeros(len(self.data))
        slopes = np.zeros_like(fits[:, 0])

        def add(step: int, design: np.ndarray, factor: np.ndarray) -> None:
            """Add multiples of this step's predictions to the values of the `people`."""
            fold = folds[self.bundle[people]]
            values[people] += factor * (fits[step] @ design)[fold, np.arange(len(people))]
            slopes[step] += design @ factor

        people = np.arange(len(values))
        add(0, first, self.data.mass)
        for step in range(self.goal.horizon):
            at = np.flatnonzero(rows.step == step)
            if not len(at):
                break
            people = rows.person[at]
            x = self._design(rows.now[at], self.taken[:, at])
            # The residuals of the reward and of the future have their own censoring weights.
            now = importance[at] * rows.reward_weight[at]
            values[people] += now * self.reward[at]
            add(-1, x, -now)
            if step + 1 < self.goal.horizon:
                later = importance[at] * rows.weight[at]
                add(step + 1, self._design(rows.then[at]), later * self.discount[at])
                add(step, x, -later)
                add(-1, x, later)
        return values, slopes

    def _behaviour_value(self, resamples: np.ndarray) -> np.ndarray:
        """The recorded discounted reward in each resample, with those who stayed standing in for
        dropouts: Σ_t P(not ended by t) gamma^t (mean reward at t)."""
        data = self.data
        rows = self.rows
        recorded = min(self.goal.horizon, data.horizon)
        # Beyond the longest follow-up, the last step's rates go on.
        steps = np.minimum(range(self.goal.horizon), recorded - 1)
        # Each decision's weight among those who would have faced it, had nobody dropped out.
        reached = np.c_[data.mass, self.censoring.stayed[:, :-1]] * self.censoring.decided
        reached = reached.cumprod(1)

        def means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            """(resample, step). A step with no records gets the mean of all."""
            total, count = (
                resamples @ (self.members @ (x * weights))[:, :recorded]
                for x in (np.nan_to_num(values), ~np.isnan(values))
            )
            overall = total.sum(1) / count.sum(1).clip(1e-12)
            return np.where(count, total / count.clip(1e-12), overall[:, None])[:, steps]

        # Irregular visits fade at the usual rate, and each reward is corrected for its own time.
        usual = self.goal.gamma ** np.median(data.waits[data.decisions])
        rewards = data.rewards
        if data.schema.timing:
            rewards = rewards * self.faded / np.maximum(usual ** np.arange(data.steps), 1e-300)
        ended = data.known[data.schema.terminal] if data.schema.terminal else 0 * reached
        lasting = usual * (1 - means(np.minimum(ended, 1), reached))
        discounts = np.insert(lasting[:, :-1], 0, 1, 1).cumprod(1)
        # At a step that lost no reward, or that has no action to go by, the rewards count alike.
        rewarded = np.zeros_like(reached)
        rewarded[rows.person, rows.step] = rows.reward_weight / rows.sampling_weight
        lost = data.decisions & np.isnan(rewards)
        reached *= np.where(lost.any(0) & rewarded.any(0), rewarded, 1)
        return (means(rewards, reached) * discounts).sum(1)

    def estimates(self, rng: np.random.Generator) -> OffPolicy:
        """The Bayesian bootstrap, over people or sites or, if there are many, bundles of them."""
        data = self.data
        sizes = self.members @ data.mass
        resamples = bootstrap_weights(sizes, OFF_POLICY_RESAMPLES, rng)
        resamples *= sizes.sum() / (resamples @ sizes)[:, None]
        (fit,) = self._fits(np.ones((1, self.bundles)))
        first = self._design(self.starts)
        importance, size = self._importance()
        values, slopes = self._doubly_robust(importance, first)
        designs = resamples @ (self.members * data.mass @ first.T)
        fqe = np.zeros(len(resamples))
        doubly_robust = resamples @ (self.members @ values)
        for k, refit in enumerate(self._fits(resamples)):
            fqe[k] = designs[k] @ refit[0]
            # Where few people follow the policy it rests on Q, and must carry Q's own doubt.
            doubly_robust[k] += np.vdot(slopes, refit - fit)
        return OffPolicy(
            Estimate(fqe / sizes.sum()),
            Estimate(doubly_robust / sizes.sum()),
            Estimate(self._behaviour_value(resamples)),
            size,
            pd.Series(fit[0] @ first, pd.Index(data.ids, name=data.schema.id), name="value"),
            self.shortcuts,
        )
