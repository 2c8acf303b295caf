"""A dosing process in which the drug carries over, and the group changes how fast it is cleared.

    python benchmarks/doses.py policy [FIRST_SEED LAST_SEED]
    python benchmarks/doses.py coverage [FIRST_SEED LAST_SEED]

With k the share that a group retains, a dose d and standard normal noises,

    level' = k (level + d / 40) + 0.15 e,    need' = 0.7 need + 0.3 * 4 + 0.35 u,
    reward = -(level + d / 40 - need)² + 0.3 v.

A fair rule gives one dose to both of a person's worlds. The process is linear and its reward
quadratic in (level in A, level in B, need, 1, d), so Riccati's recursion gives the best of them.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import causalrl

RETAINED = np.array([0.55, 0.4])
VOLUME = 40
STEPS = 8
GAMMA = 0.9
PEOPLE = 500
TRUTH_PEOPLE = 40_000


def run(choose, people, seed):
    """A table of people whose doses `choose` gives, and their levels in both worlds.

    It gets the step's rows, the last doses, the levels by (world, person), and a generator.
    """
    rng = np.random.default_rng(seed)
    dice = rng.spawn(1)[0]
    group = np.arange(people) % 2
    levels = 3 * RETAINED[:, None] + 0.4 * rng.normal(size=people)
    need = 4 + 0.5 * rng.normal(size=people)
    dose = None
    rows = []
    worlds = []
    for step in range(STEPS):
        level = levels[group, np.arange(people)]
        now = pd.DataFrame(
            {"id": range(people), "week": step, "group": group, "level": level, "need": need}
        )
        dose = np.asarray(choose(now, dose, levels, dice), float)
        reward = 0.3 * rng.normal(size=people) - (level + dose / VOLUME - need) ** 2
        rows.append(now.assign(dose=dose, reward=reward))
        worlds.append(levels)
        levels = RETAINED[:, None] * (levels + dose / VOLUME) + 0.15 * rng.normal(size=people)
        need = 0.7 * need + 0.3 * 4 + 0.35 * rng.normal(size=people)
    return pd.concat(rows, ignore_index=True), np.array(worlds)


def value(choose):
    table, _ = run(choose, TRUTH_PEOPLE, 10_000)
    return (GAMMA**table.week * table.reward).sum() / TRUTH_PEOPLE


def care(now, last, levels, rng):
    """Clinicians keep the dose at a third of the visits, and otherwise prescribe in steps of 5."""
    new = 85 + 12 * (now.need - 4) - 10 * (now.level - 1.8) + 25 * rng.normal(size=len(now))
    new = (5 * np.round(new / 5)).clip(0)
    return new if last is None else np.where(rng.random(len(now)) < 1 / 3, last, new)


def rule(now):
    return 85 + 30 * (now.need - 4) - 25 * (now.level - 1.8)


def best_fair_rule():
    """The rule for `run` that is best over the steps, among those that are alike in both worlds."""
    moves = np.zeros((4, 5))
    moves[[0, 1], [0, 1]] = RETAINED
    moves[:2, 4] = RETAINED / VOLUME
    moves[2, 2:4] = 0.7, 0.3 * 4
    moves[3, 3] = 1
    misses = np.c_[np.eye(2), [-1, -1], [0, 0], [1 / VOLUME] * 2]
    loss = np.zeros((4, 4))
    gains = []
    for _ in range(STEPS):
        whole = misses.T @ misses / 2 + GAMMA * moves.T @ loss @ moves
        gains.insert(0, -whole[4, :4] / whole[4, 4])
        loss = whole[:4, :4] + np.outer(whole[4, :4], gains[0])
    return lambda now, _, levels, rng: gains[now.week[0]] @ [*levels, now.need, np.ones(len(now))]


def following(policy):
    """A learnt policy, as `run` asks it."""
    memory = None

    def choose(now, last, levels, rng):
        nonlocal memory
        previous = None if last is None else pd.Series(last)
        table, memory = policy.step(now, previous, memory, first_visit=True, real=["level", "need"])
        drawn = (table.to_numpy().cumsum(1) < rng.random((len(now), 1))).sum(1)
        return table.columns[drawn]

    return choose


def study(seed):
    frame, _ = run(care, PEOPLE, seed)
    roles = {"sensitive": "group", "states": ["level", "need"], "action": "dose"}
    data = causalrl.Trajectories.from_frame(
        frame, id="id", time="week", reward="reward", numeric="dose", **roles
    )
    return causalrl.SCM.default(data).fit(data, seed=seed), data


def policies(seeds):
    single = max(value(lambda now, *_, d=d: np.full(len(now), d)) for d in range(70, 101))
    best = value(best_fair_rule())
    print(f"The best single dose is worth {single:.3f}, and the best fair rule {best:.3f}.")
    closed = []
    for seed in seeds:
        posterior, data = study(seed)
        policy = causalrl.fqi(data, posterior, gamma=GAMMA, seed=seed)
        closed.append((value(following(policy)) - single) / (best - single))
        rows, levels = run(care, 2_000, 10_001)
        worlds = (rows.assign(group=k, level=levels[:, k].ravel()) for k in (0, 1))
        one, other = (x @ x.columns for x in map(policy.action_probabilities, worlds))
        print(f"{seed}: closes {closed[-1]:.1%}, with a shift of {abs(one - other).mean():.2f} mg")
    print(f"On average it closes {np.mean(closed):.1%} of the gap, and at least {min(closed):.1%}.")


def coverage(seeds):
    _, levels = run(care, 10 * TRUTH_PEOPLE, 10_001)
    truth = {
        "value": value(lambda now, *_: rule(now)),
        "shift": 25 * abs(levels[:, 0] - levels[:, 1]).mean(),
    }
    found = {name: [] for name in truth}
    for seed in seeds:
        result = causalrl.audit(causalrl.Rule(rule), *study(seed), gamma=GAMMA, seed=seed)
        for name in truth:
            found[name].append(getattr(result, name).interval())
    for name, intervals in found.items():
        lower, upper = np.transpose(intervals)
        held = np.sum((lower <= truth[name]) & (truth[name] <= upper))
        print(
            f"The rule's {name} is {truth[name]:.3f}. {held} of {len(lower)} intervals hold it; "
            f"they run from {lower.mean():.3f} to {upper.mean():.3f} on average."
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", causalrl.CausalRLWarning)
    task, seeds = {"policy": (policies, 10), "coverage": (coverage, 40)}[sys.argv[1]]
    task(range(*map(int, sys.argv[2:] or [seeds])))
