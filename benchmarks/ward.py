"""A process with five graded symptoms, eight actions and deaths, whose optimum is known exactly.

python benchmarks/ward.py
"""

from __future__ import annotations

from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtr

import causalrl

SYMPTOMS = ["pain", "breath", "nausea", "sleep", "mood"]
ROLES = {"id": "id", "time": "time", "sensitive": "group", "states": SYMPTOMS}
ROLES |= {"action": "action", "reward": "reward", "terminal": "died"}
GAMMA, HORIZON = 0.9, 8

STATES = np.array(list(product(range(3), repeat=5)))
DRUGS = np.array(list(product(range(2), repeat=3)))  # An action is a set of three drugs.
ACTIONS = ["".join(x for x, y in zip("abc", own, strict=True) if y) or "none" for own in DRUGS]


def _laws() -> tuple[np.ndarray, ...]:
    """By (group, state, action): the next state's chances, the mean reward, the risk of death."""
    group, s, drug = np.arange(2)[:, None, None, None], STATES[:, None] - 1.0, DRUGS[None]
    a, b, c = np.moveaxis(drug, -1, 0)
    pain, breath, nausea, sleep, mood = np.moveaxis(s, -1, 0)
    effects = np.broadcast_arrays(  # Each drug eases its symptom if that is bad, and stirs another.
        -a * (0.5 + 0.6 * pain),
        -b * (0.4 + 0.6 * breath) + 0.2 * a,
        a * (0.3 + 0.4 * nausea) - 0.2 * c,
        b * (0.3 + 0.4 * sleep) - 0.3 * c,
        -c * (0.3 + 0.6 * mood),
    )
    level = 0.6 * s + np.stack(effects, -1) + group * np.array([0.4, 0, 0.2, 0, -0.3])
    grades = np.diff(ndtr(np.array([-np.inf, -0.6, 0.6, np.inf]) - level[..., None]))
    moves = np.prod([grades[..., k, STATES[:, k]] for k in range(5)], 0)
    reward = 1 - s @ [0.4, 0.4, 0.3, 0.2, 0.3] - 0.08 * drug.sum(-1)
    risk = ndtr(-1.9 + 0.3 * breath + 0.2 * a * b)
    return moves, *(np.broadcast_to(x, moves.shape[:3]) for x in (reward, risk))


MOVES, REWARD, RISK = _laws()


def q_values(action: int | None = None) -> list[np.ndarray]:
    """At each step, by backward induction: under the best policy, or with one action for all."""
    found, worth = [], np.zeros(MOVES.shape[:2])
    for _ in range(HORIZON):
        found.insert(0, q := REWARD + GAMMA * (1 - RISK) * np.einsum("zsat,zt->zsa", MOVES, worth))
        worth = q.max(-1) if action is None else q[..., action]
    return found


def _pick(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random((len(chances), 1)) > chances.cumsum(1)[:, :-1]).sum(1)


def follow(people: int, seed: int, policy: causalrl.Policy | None = None) -> pd.DataFrame:
    """Records under a policy or random actions, with what each decision loses against the best."""
    rng, best, tables = np.random.default_rng(seed), q_values(), []
    group, state = rng.integers(2, size=people), rng.integers(len(STATES), size=people)
    alive, taken, memory = np.ones(people, bool), None, None
    for time in range(HORIZON + 1):
        now = pd.DataFrame(STATES[state], columns=SYMPTOMS)
        now = now.assign(id=np.arange(people), time=time, group=group)
        if time == HORIZON:
            return pd.concat([*tables, now[alive]]).sort_values(["id", "time"], ignore_index=True)
        chances = np.full((people, len(ACTIONS)), 1 / len(ACTIONS))
        if policy is not None:
            answer, memory = policy.step(now, taken, memory)
            chances = answer[ACTIONS].to_numpy()
        cell, q = (group, state, _pick(chances, rng)), best[time][group, state]
        taken, died = pd.Series(np.take(ACTIONS, cell[2])), rng.random(people) < RISK[cell]
        regret = GAMMA**time * (q.max(1) - (chances * q).sum(1))
        reward = REWARD[cell] + rng.normal(size=people)
        tables.append(now.assign(action=taken, reward=reward, died=1 * died, regret=regret)[alive])
        state, alive = _pick(MOVES[cell], rng), alive & ~died
    raise AssertionError


def records(people: int, seed: int) -> causalrl.Trajectories:
    return causalrl.Trajectories.from_frame(follow(people, seed), **ROLES)


def gap_closed(policy: causalrl.Policy, people: int = 4000) -> float:
    """The share of the way from the best constant's value to the optimum."""
    constant = max(q_values(k)[0][..., k].mean() for k in range(len(ACTIONS)))
    gap = q_values()[0].max(-1).mean() - constant
    return 1 - follow(people, 10**6, policy).regret.sum() / people / gap


if __name__ == "__main__":
    rows = []
    for seed in range(5):
        data = records(1000, seed)
        posterior = causalrl.SCM.default(data).fit(data, seed=seed, progress=False)
        rows.append(gap_closed(policy := causalrl.fqi(data, posterior, seed=seed)))
        print(f"{rows[-1]:.2f}: {policy}", flush=True)
    print(f"The mean is {np.mean(rows):.2f}.")
