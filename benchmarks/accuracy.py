"""How fair the policies truly are, and how often intervals, checks and budgets are right.

python benchmarks/accuracy.py [policies] [coverage] [checks] [budgets] [sites] [trees] [agents]
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed

import causalrl
from causalrl.interop.pycfrl import to_policy

RULE = causalrl.Rule(lambda now: (now.state > 0).astype(int))
BUDGETS = (0.02, 0.05, 0.2)


def _over_seeds(replicate: Callable[[int], dict], seeds: int) -> pd.DataFrame:
    return pd.DataFrame(Parallel(-1)(delayed(replicate)(seed) for seed in range(seeds)))


def _fitted(name: str, seed: int, **options: bool) -> tuple:
    truth = causalrl.process(name)
    data = truth.simulate(500, seed=seed)
    return truth, data, causalrl.SCM.default(data, **options).fit(data, seed=seed, progress=False)


def policies() -> pd.DataFrame:
    cases = {"linear": (100, 500, 2000), "spread": (500,), "root": (1000,)}
    tables = [
        causalrl.study(name, people=people, methods=("fair", "unaware"), seeds=20, progress=False)
        for name, people in cases.items()
    ]
    figures = pd.concat(tables).groupby(["process", "people", "method"], sort=False)
    return figures[["deployed_unfairness", "value"]].mean().unstack()


def coverage() -> pd.DataFrame:
    def replicate(seed: int) -> dict:
        truth, data, posterior = _fitted("linear", seed)
        both = {"rule": RULE, "fair": causalrl.fqi(data, posterior, seed=seed)}
        found, true = (
            causalrl.audit(both, x, data, seed=seed, progress=False) for x in (posterior, truth)
        )
        row = {}
        for name in both:
            for measure in ("unfairness", "value"):
                lower, upper = getattr(found[name], measure).interval(0.9)
                row[name, measure, "held"] = lower <= getattr(true[name], measure).mean <= upper
                row[name, measure, "width"] = upper - lower
        return row

    means = _over_seeds(replicate, 100).mean()
    return means.set_axis(pd.MultiIndex.from_tuples(means.index)).unstack()


def checks() -> pd.Series:
    def replicate(seed: int) -> dict:
        failed = {}
        for name, additive in (("spread", True), ("linear", False)):
            _, data, posterior = _fitted(name, seed, additive=additive)
            policy = causalrl.fqi(data, posterior, seed=seed)
            result = causalrl.audit(policy, posterior, data, seed=seed, effort=0.1, progress=False)
            failed[name] = [check.name for check in result.checks if not check.passed]
        return {
            "additive model fails the noise check on spread": "noise by group" in failed["spread"],
            "default model fails any check on linear": bool(failed["linear"]),
        }

    return _over_seeds(replicate, 20).sum()


def budgets() -> pd.DataFrame:
    def replicate(seed: int) -> dict:
        truth, data, posterior = _fitted("linear", seed)
        trained = {
            b: causalrl.fqi(data, posterior, budget=b, seed=seed, progress=False) for b in BUDGETS
        }
        true = causalrl.audit(trained, truth, data, seed=seed, progress=False)
        return {
            b: (max(x.unfairness.mean, x.deployed_unfairness.mean) <= b, x.value.mean)
            for b, x in true.items()
        }

    found = np.array(_over_seeds(replicate, 20).to_numpy().tolist())
    return pd.DataFrame(
        {"met, of 20": found[..., 0].sum(0), "value": found[..., 1].mean(0)}, BUDGETS
    )


def sites() -> pd.Series:
    """Twenty sites that differ in size, in their people's level, and in what treatment gains."""
    treat = causalrl.Rule(lambda now: 1)
    # Under treatment the state's mean is m = 0.25 + 0.5 m_prev - 0.3, and the reward's 0.5 - m.
    means = -0.1 + 0.35 * 0.5 ** np.arange(5)
    truth = 0.9 ** np.arange(5) @ (0.5 - means)

    def replicate(seed: int) -> dict:
        rng, rows = np.random.default_rng(seed), []
        site = np.repeat(np.arange(20), rng.integers(10, 50, 20))
        level, gain = rng.normal(0, 0.4, (2, 20))[:, site]
        group, state, action = rng.integers(2, size=len(site)), 0.0, 0
        for time in range(5):
            state = 0.5 * (state + group) + level - 0.3 * action + rng.normal(size=len(site))
            action = rng.integers(2, size=len(site))
            reward = action * (0.5 + gain) - state + rng.normal(size=len(site))
            columns = {"state": state, "action": action, "reward": reward}
            rows.append(pd.DataFrame({"time": time, "site": site, "group": group, **columns}))
        frame, held = pd.concat(rows).rename_axis("id"), {}
        roles = {name: name for name in ("id", "time", "action", "reward")}
        for name, cluster in {"held with cluster=": "site", "held without": None}.items():
            data = causalrl.Trajectories.from_frame(
                frame, **roles, sensitive="group", states="state", cluster=cluster
            )
            posterior = causalrl.SCM.default(data).fit(data, seed=seed, progress=False)
            result = causalrl.audit(treat, posterior, data, seed=seed, progress=False)
            held[name] = result.value.interval()[0] <= truth <= result.value.interval()[1]
        return held

    return _over_seeds(replicate, 40).sum()


def trees() -> pd.DataFrame:
    def replicate(seed: int) -> dict:
        truth, data, posterior = _fitted("linear", seed)
        fair = causalrl.fqi(data, posterior, seed=seed)
        tree = causalrl.decision_tree(fair, data, depth=3)
        constants = {f"always {k}": causalrl.Rule(lambda now, k=k: k) for k in range(2)}
        compared = {"fair": fair, "tree": tree, **constants}
        true = causalrl.audit(compared, truth, data, seed=seed, progress=False).table()
        return true.xs("mean", axis=1, level=1).stack().to_dict() | {
            ("tree", "agreement"): tree.agreement
        }

    means = _over_seeds(replicate, 20).mean()
    return means.set_axis(pd.MultiIndex.from_tuples(means.index)).unstack()


def agents() -> pd.Series:
    """An audit of PyCFRL's own fair agent, against the truth."""

    def replicate(seed: int) -> dict:
        from pycfrl import agents, preprocessor

        truth, data, posterior = _fitted("linear", seed)
        torch.manual_seed(seed)
        with contextlib.redirect_stderr(io.StringIO()):
            fair = preprocessor.SequentialPreprocessor([[0], [1]], 2, epochs=100)
            fair.train_preprocessor(*data.to_arrays())
            agent = agents.FQI(2, "nn", preprocessor=fair, epochs=100)
            agent.train(*data.to_arrays(), max_iter=15)
        found, true = (
            causalrl.audit(to_policy(agent, data), x, data, seed=seed, progress=False).unfairness
            for x in (posterior, truth)
        )
        lower, upper = found.interval(0.9)
        return {"held": lower <= true.mean <= upper, "true": true.mean}

    rows = _over_seeds(replicate, 20)
    return pd.Series({"held, of 20": rows.held.sum(), **rows.true.agg(["min", "max"])})


if __name__ == "__main__":
    every = policies, coverage, checks, budgets, sites, trees, agents
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        print(f"{name}\n{parts[name]().round(3).to_string()}\n", flush=True)
