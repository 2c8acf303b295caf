"""Value from the recorded transitions, without the causal model.

Fitted Q evaluation (FQE; Le, Voloshin and Yue 2019) goes back from the horizon, regressing

    Q_t(s, a) <- r + gamma V_{t+1}(s'),   where V_t(s) = Σ_a π(a | s) Q_t(s, a).

It is linear in a basis, so resampling people only reweights a few small matrices. The doubly robust
estimate (Jiang and Li 2016) adds its errors, weighted by w_t = Π_{u ≤ t} π(a_u | s_u) / care(a_u):

    V_0(s_0) + Σ_t gamma^t w_t (r_t + gamma V_{t+1}(s_{t+1}) - Q_t(s_t, a_t)).

It is cross-fitted: a person's Q comes from the other folds (Chernozhukov et al. 2018). The weights
also make those who stayed stand for those who dropped out, and recorded visits for skipped ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import torch

from causalrl._runtime.shortcuts import allowance, ledger, shortcut
from causalrl.data import Trajectories
from causalrl.data.limits import FEW_STAGES
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.resampling import bootstrap_weights, units_of
from causalrl.inference.behaviour import carried
from causalrl.model.summaries import Summary
from causalrl.policies.preprocessor import ObservedStates
from causalrl.policies.protocol import Policy, ask
from causalrl.policies.visit import along_records
from causalrl.qlearning.basis import Basis
from causalrl.qlearning.censoring import Censoring
from causalrl.qlearning.transitions import Transitions, recorded

_BUNDLES, _FOLDS, _RESAMPLES, _MOST_REMEMBERED, _HEAVIEST = 150, 5, 200, 64, 1000
OUTCOMES = ("flexible", "linear", "constant")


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


def _trace(policy: Policy, data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """The policy's probabilities and the numbers in its memory, each (..., person, step)."""
    answers = np.zeros((len(data.schema.actions), *data.present.shape))
    held: dict[tuple[str, int], np.ndarray] = {}
    for step, people, probabilities, memory in along_records(partial(ask, policy), data):
        answers[:, people, step] = probabilities.T
        for key, x in (memory or {}).items():
            if x.dtype.kind in "biuf" and key.rpartition(".")[2] != "_weight":
                for k, column in enumerate((x.mean(1) if x.ndim == 3 else x).reshape(len(x), -1).T):
                    if (key, k) not in held and len(held) >= (most := allowance(_MOST_REMEMBERED)):
                        shortcut(f"Only {most} numbers of the policy's memory reached FQE.")
                    else:
                        table = held.setdefault((key, k), np.zeros(data.present.shape))
                        table[people, step] = column
    return answers, np.nan_to_num(np.array([*held.values()]).reshape(-1, *data.present.shape))


def _states(data: Trajectories, memory: np.ndarray, summaries: Mapping[str, Summary]) -> np.ndarray:
    """(feature, person, step). The past's summaries and the policy's memory make it Markov."""
    past = [
        summary.along(
            torch.tensor(carried(data.values[x]) if (x := summary.source) else data.times)
        )
        for summary in summaries.values()
    ]
    seen = ObservedStates.of(data, aware=True).histories(data)
    states = np.stack([*seen, data.times, *past, *memory])
    rows = states[:, data.followed][:, :: data.followed.sum() // 5000 + 1]
    # A fair policy's memory holds some of the summaries again.
    return states[np.sort(np.unique(rows.round(9), axis=0, return_index=True)[1])]


def _blocks(data: Trajectories) -> np.ndarray:
    """Indicators, (block, step), of the stages that have a regression of their own."""
    schema, steps = data.schema, np.arange(data.steps)
    if schema.horizon and schema.horizon <= FEW_STAGES:
        kinds = steps.clip(max=schema.horizon - 1)
    else:
        kinds = np.roll(data.exists(str(schema.reward)), -int(schema.reward_is_state))
    return np.unique(kinds)[:, None] == kinds


class Evaluation:
    """The regressions behind FQE."""

    def __init__(
        self,
        policy: Policy,
        data: Trajectories,
        goal: ValueDefinition,
        care: np.ndarray,
        summaries: Mapping[str, Summary],
        effort: float,
        outcome: str = "flexible",
        shown: Trajectories | None = None,
    ) -> None:
        """`care` holds the logged care's probabilities: (person, step, action). The policy is
        `shown` the records in full, if `data` keep something from the regressions."""
        if outcome not in OUTCOMES:
            raise CausalRLError(f"outcome must be one of {OUTCOMES}, not {outcome!r}.")
        if np.isnan(data.rewards).all():
            raise DataError("These data hold no rewards, so only a model can give a value.")
        self.data, self.goal, self._shown = data, goal, data if shown is None else shown
        with ledger(effort) as self.shortcuts:
            self._prepare(policy, care, summaries, outcome)

    def _prepare(
        self, policy: Policy, care: np.ndarray, summaries: Mapping[str, Summary], outcome: str
    ) -> None:
        data = self.data
        answers, memory = _trace(policy, self._shown)
        states = _states(data, memory, summaries)
        self.censoring = Censoring(data, states)
        self.rows: Transitions = recorded(self.censoring, data.rewards)
        self.rewarded = self.censoring.rewarded
        probabilities = care[self.rows.person, self.rows.step, self.rows.action]
        self.propensity = probabilities.clip(min=1 / allowance(_HEAVIEST))
        """The chance that each recorded action had."""
        self.chosen, actions = answers[:, data.followed], len(answers)
        if (self.chosen[self.rows.action, self.rows.now] * (self.propensity > probabilities)).any():
            shortcut(f"Some importance weights were clipped at {allowance(_HEAVIEST):,} a step.")
        read = self.rows.states * (outcome != "constant")
        blocks = _blocks(data)[:, np.nonzero(data.followed)[1]]
        most = max(240 // actions // len(blocks), 8)
        basis = Basis.of(read, most, "FQE", linear=outcome == "linear")
        self.terms = (blocks[:, None] * basis(self.rows.states)).reshape(-1, blocks.shape[1])
        self.known, self.discount = ~np.isnan(self.rows.reward), self.rows.discount(self.goal.gamma)
        waited = np.c_[np.zeros(len(data)), data.waits[:, :-1].cumsum(1)]
        self.faded = self.goal.gamma**waited
        """What each (person, step) counts for at the first."""
        self.reward = np.nan_to_num(self.rows.reward)
        self.starts = data.lengths.cumsum() - data.lengths
        self.kinds = np.tile(basis.kinds, actions * len(blocks))
        units = units_of(data)
        self.bundle = np.random.default_rng(0).permutation(units.max() + 1)[units] % _BUNDLES
        self.sums = self._sums(self.bundle)
        for stiffness in 3.0 ** np.arange(16):
            penalties = np.array([1e-6, 0.1 * stiffness, 5 * stiffness, 5 * stiffness])
            self.penalty = np.diag(penalties[self.kinds])
            if self._is_stable():
                break
        if stiffness > 1:
            shortcut(
                f"The ridge of FQE was raised {stiffness:,.0f}-fold, to keep its values possible."
            )

    def within(self, steps: int) -> tuple[float, float]:
        """The least and the most that so many steps can be worth, by the rewards seen."""
        rewards, reach = self.reward[self.known], np.sum(self.goal.gamma ** np.arange(steps))
        shortest = 1 if self.data.schema.terminal else reach
        if self.data.schema.clock.irregular:
            shortest, reach = 1, steps
        ends = np.outer([rewards.min(), rewards.max()], [shortest, reach])
        return float(ends.min()), float(ends.max())

    def _is_stable(self) -> bool:
        """Whether the values stay possible, also when people are resampled.

        Each step feeds predictions for rarely taken actions into the next, which can amplify
        errors without bound. A stiffer fit damps that.
        """
        least, most = self.within(self.goal.horizon)
        slack = allowance(1) * (0.1 * (most - least) + 1e-3 * max(abs(least), abs(most)))
        some = slice(None, None, len(self.reward) // 5000 + 1)
        for mass in np.random.default_rng(0).exponential(size=(12, self.bundle.max() + 1)):
            first = self._weights([np.tensordot(mass, x, 1) for x in self.sums])[0]
            q = first.reshape(len(self.chosen), -1) @ self.terms[:, some]
            worth = (self.chosen[:, some] * q).sum(0)
            if np.mean((worth >= least - slack) & (worth <= most + slack)) < 0.99:
                return False
        return True

    def _design(self, states: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """(weight, row), for actions taken with these shares."""
        return (shares[:, None] * self.terms[:, states]).reshape(-1, len(states))

    def _taken(self, rows: np.ndarray) -> np.ndarray:
        return self._design(
            self.rows.now[rows], np.eye(len(self.chosen))[:, self.rows.action[rows]]
        )

    def _following(self, rows: np.ndarray) -> np.ndarray:
        then = self.rows.then[rows]
        return self._design(then, self.chosen[:, then] * self.discount[rows])

    def _sums(self, bundle: np.ndarray) -> list[np.ndarray]:
        """The sufficient statistics of each bundle of people."""
        found, owner = [], bundle[self.rows.person]
        for k in range(bundle.max() + 1):
            rows, starts = np.flatnonzero(owner == k), self.starts[bundle == k]
            x = self._taken(rows) if len(rows) else np.zeros((len(self.kinds), 0))
            following = self._following(rows) if len(rows) else x
            weighted = x * self.rows.weight[rows]
            first = self._design(starts, self.chosen[:, starts])
            found.append(
                (
                    x * self.rows.reward_weight[rows] @ x.T,
                    x * self.rows.reward_weight[rows] @ self.reward[rows],
                    weighted @ x.T,
                    weighted @ following.T,
                    first @ self.data.mass[bundle == k],
                )
            )
        return [np.stack(parts) for parts in zip(*found, strict=True)]

    def _weights(self, sums: list[np.ndarray]) -> np.ndarray:
        """The Q function's weights at each step, and last those of the reward alone."""
        seen, rewarded, gram, moved, _ = sums
        immediate = np.linalg.solve(seen + self.penalty, rewarded)
        forward = np.linalg.solve(gram + self.penalty, moved)
        weights = [immediate]
        for _ in range(self.goal.horizon - 1):
            weights.append(immediate + forward @ weights[-1])
        return np.stack(weights[::-1])

    def _steps(self) -> list[np.ndarray]:
        order = np.argsort(self.rows.step, kind="stable")
        steps = np.split(order, np.bincount(self.rows.step).cumsum()[:-1])[: self.goal.horizon]
        return steps[: next((t for t, rows in enumerate(steps) if not len(rows)), len(steps))]

    def _importance(self) -> tuple[np.ndarray, float]:
        """Each row's weight, and how many people the weights amount to.

        Nobody knows the action at a skipped visit, so a person's weight passes over it unchanged.
        """
        data, rows = self.data, self.rows
        ratios, weights = np.ones(data.present.shape), np.zeros(data.present.shape)
        ratios[rows.person, rows.step] = self.chosen[rows.action, rows.now] / self.propensity
        passed, ended, sizes = data.mass, 0.0, []
        for step in range(min(self.goal.horizon, data.horizon)):
            # A last row may hold no decision. Those who had one stand in for it.
            deciding = self.censoring.decided[:, step]
            weight = passed * deciding * passed.sum() / max(passed @ deciding, 1e-300)
            weight *= ratios[:, step]
            # The weights should average 1. Scaling them back when they exceed it tames the tail.
            excess = max((weight.sum() + ended) / data.mass.sum(), 1)
            weights[:, step], ended = (
                weight / excess,
                (ended + weight @ data.ends[:, step]) / excess,
            )
            sizes.append(weight.sum() ** 2 / max(weight @ weight, 1e-300))
            passed = weights[:, step] * self.censoring.stayed[:, step]
        size = np.average(sizes, weights=self.faded.mean(0)[: len(sizes)])
        return weights[rows.person, rows.step] / rows.mass, float(size)

    def _corrected(self, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each person's weighted doubly robust value, and the slope of their sum in Q's weights."""
        rows, fold = self.rows, self.bundle % _FOLDS
        others = np.arange(len(self.sums[0])) % _FOLDS != np.arange(_FOLDS)[:, None]
        fitted = np.stack([self._weights([x[own].sum(0) for x in self.sums]) for own in others])

        def predicted(step: int, x: np.ndarray, who: np.ndarray) -> np.ndarray:
            return (fitted[:, step] @ x)[fold[who], np.arange(len(who))]

        first = self._design(self.starts, self.chosen[:, self.starts]) * self.data.mass
        values, slopes = predicted(0, first, np.arange(len(fold))), np.zeros_like(fitted[0])
        slopes[0] += first.sum(1)
        for step, at in enumerate(self._steps()):
            who, x = rows.person[at], self._taken(at)
            discounted, immediate = self.faded[who, step] * importance[at], predicted(-1, x, who)
            now = discounted * rows.reward_weight[at]
            values[who] += now * (self.reward[at] - immediate)
            slopes[-1] -= x @ now
            if step + 1 < self.goal.horizon:
                following, later = self._following(at), discounted * rows.weight[at]
                future = predicted(step, x, who) - immediate
                values[who] += later * (predicted(step + 1, following, who) - future)
                slopes[step + 1] += following @ later
                slopes[step] -= x @ later
                slopes[-1] += x @ later
        return values, slopes

    def _care(self, bundle: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """The recorded discounted reward, with dropouts stood in for by those who stayed."""
        data, horizon = self.data, min(self.goal.horizon, self.data.horizon)
        # Each decision's weight among those who would have faced it, had nobody dropped out.
        stayed = self.censoring.stayed
        reached = np.c_[np.ones(len(data)), stayed[:, :-1].cumprod(1)]
        reached *= self.censoring.decided.cumprod(1)
        reached *= data.mass[:, None]
        flags = data.known[data.schema.terminal] if data.schema.terminal else 0 * reached
        # Irregular visits fade at the usual rate, and each reward is corrected for its own time.
        usual = self.goal.gamma ** np.median(data.waits[data.decisions])
        own = (
            self.faded / np.maximum(usual ** np.arange(data.steps), 1e-300)
            if data.schema.timing
            else 1
        )

        def means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            sums, weights = np.zeros((2, masses.shape[1], data.steps)), weights * ~np.isnan(values)
            np.add.at(sums[0], bundle, np.nan_to_num(values) * weights)
            np.add.at(sums[1], bundle, weights)
            total, count = masses @ sums[..., :horizon]
            overall = total.sum(1, keepdims=True) / count.sum(1, keepdims=True).clip(min=1e-12)
            return np.where(count > 0, total / count.clip(min=1e-12), overall)

        # Beyond the longest follow-up, the last step's rates go on.
        steps = np.arange(self.goal.horizon).clip(max=horizon - 1)
        lasting = usual * (1 - means(flags.clip(max=1), reached)[:, steps])
        weights = np.c_[np.ones(len(masses)), lasting[:, :-1]].cumprod(1)
        return (means(data.rewards * own, reached * self.rewarded)[:, steps] * weights).sum(1)

    def estimates(self, rng: np.random.Generator) -> OffPolicy:
        """The Bayesian bootstrap, over people or sites or, if there are many, bundles of them."""
        bundle, sums, sizes = self.bundle, self.sums, np.bincount(self.bundle, self.data.mass)
        weights = self._weights([x.sum(0) for x in sums])
        importance, size = self._importance()
        values, slopes = self._corrected(importance)
        masses = bootstrap_weights(sizes, _RESAMPLES, rng)
        masses *= sizes.sum() / (masses @ sizes)[:, None]
        resampled = [np.tensordot(masses, x, 1) for x in sums]
        fqe, corrected = [], []
        for k, mass in enumerate(masses):
            refitted = self._weights([x[k] for x in resampled])
            fqe.append(resampled[-1][k] @ refitted[0] / sizes.sum())
            # Where few people follow the policy it rests on Q, and must carry Q's own doubt.
            total = mass @ np.bincount(bundle, values) + np.sum(slopes * (refitted - weights))
            corrected.append(total / sizes.sum())
        care = self._care(bundle, masses)
        personal = weights[0] @ self._design(self.starts, self.chosen[:, self.starts])
        return OffPolicy(
            Estimate(np.array(fqe)),
            Estimate(np.array(corrected)),
            Estimate(care),
            size,
            pd.Series(personal, pd.Index(self.data.ids, name=self.data.schema.id), name="value"),
            self.shortcuts,
        )
