"""Value from the recorded transitions, without the causal model.

Fitted Q evaluation (FQE; Le, Voloshin and Yue 2019) goes back from the horizon, regressing

    Q_t(s, a) <- r + gamma V_{t+1}(s'),   where V_t(s) = Σ_a π(a | s) Q_t(s, a).

It is linear in a basis, so resampling people only reweights a few small matrices. The doubly robust
estimate (Jiang and Li 2016) adds its errors, weighted by w_t = Π_{u ≤ t} π(a_u | s_u) / care(a_u):

    V_0(s_0) + Σ_t gamma^t w_t (r_t + gamma V_{t+1}(s_{t+1}) - Q_t(s_t, a_t)).
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.deployed import Goal
from causalrl.evaluation.estimate import Estimate
from causalrl.policies.basis import Basis
from causalrl.policies.preprocessor import Observed
from causalrl.policies.protocol import Policy, ask
from causalrl.policies.transitions import Transitions, recorded
from causalrl.policies.visit import along_records

_BUNDLES, _RESAMPLES, _MOST_REMEMBERED = 150, 200, 64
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


def _trace(policy: Policy, data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """The policy's probabilities and the numbers in its memory, each (..., person, step)."""
    answers = np.zeros((len(data.schema.actions), *data.present.shape))
    held: dict[tuple[str, int], np.ndarray] = {}
    for step, people, probabilities, memory in along_records(partial(ask, policy), data):
        answers[:, people, step] = probabilities.T
        for key, x in (memory or {}).items():
            if x.dtype.kind in "biuf" and key.rpartition(".")[2] != "_weight":
                for k, column in enumerate((x.mean(1) if x.ndim == 3 else x).reshape(len(x), -1).T):
                    if (key, k) in held or len(held) < _MOST_REMEMBERED:
                        table = held.setdefault((key, k), np.zeros(data.present.shape))
                        table[people, step] = column
    return answers, np.nan_to_num(np.array([*held.values()]).reshape(-1, *data.present.shape))


class Evaluation:
    """The regressions behind FQE. The state includes the policy's memory, which makes it Markov."""

    def __init__(
        self,
        policy: Policy,
        data: Trajectories,
        goal: Goal,
        care: np.ndarray,
        outcome: str = "flexible",
    ) -> None:
        """`care` holds the logged care's probabilities: (person, step, action)."""
        if outcome not in OUTCOMES:
            raise CausalRLError(f"outcome must be one of {OUTCOMES}, not {outcome!r}.")
        if np.isnan(data.rewards).all():
            raise DataError("These data hold no rewards, so only a model can give a value.")
        self.data, self.goal = data, goal
        answers, memory = _trace(policy, data)
        seen = Observed.of(data, aware=True).histories(data)
        states = np.concatenate([seen, data.times[None], memory]) * (outcome != "constant")
        self.rows: Transitions = recorded(data, states, data.rewards)
        self.propensity = care[self.rows.person, self.rows.step, self.rows.action].clip(min=1e-3)
        """The chance that each recorded action had."""
        self.chosen, actions = answers[:, data.followed], len(answers)
        basis = Basis.of(self.rows.states, max(240 // actions, 8), linear=outcome == "linear")
        self.terms, self.known = basis(self.rows.states), ~np.isnan(self.rows.reward)
        self.reward = np.nan_to_num(self.rows.reward)
        self.starts = data.lengths.cumsum() - data.lengths
        self.kinds = np.tile(basis.kinds, actions)
        self.bundle = np.random.default_rng(0).permutation(len(data)) % _BUNDLES
        self.sums = self._sums(self.bundle)
        for stiffness in 3.0 ** np.arange(16):
            penalties = np.array([1e-6, 0.1 * stiffness, 5 * stiffness, 5 * stiffness])
            self.penalty = np.diag(penalties[self.kinds])
            if self._is_stable():
                break

    def within(self, steps: int) -> tuple[float, float]:
        """The least and the most that so many steps can be worth, by the rewards seen."""
        rewards, reach = self.reward[self.known], np.sum(self.goal.gamma ** np.arange(steps))
        shortest = 1 if self.data.schema.terminal else reach
        ends = np.outer([rewards.min(), rewards.max()], [shortest, reach])
        return float(ends.min()), float(ends.max())

    def _is_stable(self) -> bool:
        """Whether the values stay possible, also when people are resampled.

        Each step feeds predictions for rarely taken actions into the next, which can amplify
        errors without bound. A stiffer fit damps that.
        """
        least, most = self.within(self.goal.horizon)
        slack = 0.1 * (most - least) + 1e-3 * max(abs(least), abs(most))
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
        return self._design(then, self.chosen[:, then] * self.goal.gamma * self.rows.going_on[rows])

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
                    x * self.known[rows] @ x.T,
                    x @ self.reward[rows],
                    weighted @ x.T,
                    weighted @ following.T,
                    first.sum(1),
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

    def _correction(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Each person's weighted errors, their slope in the Q weights, and the sample size."""
        rows, people = self.rows, len(self.data)
        ratio = self.chosen[rows.action, rows.now] / self.propensity
        carried, at_risk, ended = np.ones(people), np.ones(people, bool), 0.0
        errors, slopes, sizes = np.zeros(people), np.zeros_like(weights), []
        for step, at in enumerate(self._steps()):
            who = rows.person[at]
            weight = carried[who] * ratio[at] * at_risk.sum() / max(at_risk[who].sum(), 1)
            # The weights should average 1. Scaling them back when they exceed it tames the tail.
            excess = max((weight.sum() + ended) / people, 1)
            weight, ended = weight / excess, ended / excess
            sizes.append(weight.sum() ** 2 / max(weight @ weight, 1e-300))
            x, discounted = self._taken(at), self.goal.gamma**step * weight
            now = discounted * self.known[at] / max(self.known[at].mean(), 1e-9)
            errors[who] += now * (self.reward[at] - weights[-1] @ x)
            slopes[-1] -= x @ now
            if step + 1 < self.goal.horizon:
                following, later = self._following(at), discounted * rows.weight[at]
                future = (weights[step] - weights[-1]) @ x
                errors[who] += later * (weights[step + 1] @ following - future)
                slopes[step + 1] += following @ later
                slopes[step] -= x @ later
                slopes[-1] += x @ later
            still = at_risk[who] & (rows.going_on[at] > 0)
            carried, at_risk = np.zeros(people), np.zeros(people, bool)
            carried[who], at_risk[who] = weight * rows.going_on[at], still
            ended += weight @ (1 - rows.going_on[at])
        size = np.average(sizes, weights=self.goal.gamma ** np.arange(len(sizes)))
        return errors, slopes, float(size)

    def _care(self, bundle: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """The recorded discounted reward, with dropouts stood in for by those who stayed."""
        data, horizon = self.data, min(self.goal.horizon, self.data.horizon)
        terminal = (
            data.values[data.schema.terminal]
            if data.schema.terminal
            else np.zeros(data.present.shape)
        )

        def means(values: np.ndarray) -> np.ndarray:
            known = data.decisions & ~np.isnan(values)
            sums = np.zeros((2, masses.shape[1], data.steps))
            np.add.at(sums[0], bundle, np.where(known, values, 0))
            np.add.at(sums[1], bundle, known)
            total, count = masses @ sums[..., :horizon]
            overall = total.sum(1, keepdims=True) / count.sum(1, keepdims=True).clip(min=1e-12)
            return np.where(count > 0, total / count.clip(min=1e-12), overall)

        # Beyond the longest follow-up, the last step's rates go on.
        steps = np.arange(self.goal.horizon).clip(max=horizon - 1)
        lasting = self.goal.gamma * (1 - means(terminal)[:, steps])
        weights = np.c_[np.ones(len(masses)), lasting[:, :-1]].cumprod(1)
        return (means(data.rewards)[:, steps] * weights).sum(1)

    def estimates(self, rng: np.random.Generator) -> OffPolicy:
        """The Bayesian bootstrap, over people or, if there are many, random bundles of them."""
        bundle, sums, sizes = self.bundle, self.sums, np.bincount(self.bundle)
        weights = self._weights([x.sum(0) for x in sums])
        errors, slopes, size = self._correction(weights)
        masses = rng.exponential(size=(_RESAMPLES, len(sizes)))
        masses *= len(self.data) / (masses @ sizes)[:, None]
        resampled = [np.tensordot(masses, x, 1) for x in sums]
        fqe, corrected = [], []
        for k, mass in enumerate(masses):
            refitted = self._weights([x[k] for x in resampled])
            fqe.append(resampled[-1][k] @ refitted[0] / len(self.data))
            change = mass @ np.bincount(bundle, errors) + np.sum(slopes * (refitted - weights))
            corrected.append(fqe[-1] + change / len(self.data))
        personal = weights[0] @ self._design(self.starts, self.chosen[:, self.starts])
        return OffPolicy(
            Estimate(np.array(fqe)),
            Estimate(np.array(corrected)),
            Estimate(self._care(bundle, masses)),
            size,
            pd.Series(personal, pd.Index(self.data.ids, name=self.data.schema.id), name="value"),
        )
