"""Record what a spread of designs gives, and how long each takes, to check a refactoring by.

    python benchmarks/reference.py --save before.json             # on the old code
    python benchmarks/reference.py --against before.json [CASE ...]

A figure is "identical", differs by "rounding", or has moved. An estimate's move is given in its
posterior SDs, and any other figure's in the SD of its own entries. Times are processor seconds.
"""

from __future__ import annotations

import argparse
import difflib
import json
import re
import runpy
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import ward

import causalrl

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from random_designs import Study  # noqa: E402

Figures = Iterator[tuple[str, Any]]
EFFORT = 0.05
RANDOM_DESIGNS = range(24)


def fitted(scm: causalrl.SCM, data: causalrl.Trajectories, **options: Any) -> causalrl.Posterior:
    return scm.fit(data, **{"draws": 60, "progress": False} | options)


def of_fit(posterior: causalrl.Posterior, data: causalrl.Trajectories) -> Figures:
    yield "mechanisms", posterior.mechanisms.to_csv()
    means = [np.ravel(x.mean(0)) for site, x in posterior.parameters.items() if site != "copula"]
    yield "parameters", np.concatenate(means)
    for name, values in posterior.counterfactuals(data, draws=20).items():
        if values.dtype == float:
            yield f"counterfactual {name}", values.mean(["draw", "id"]).to_numpy()


def of_audit(name: str, result: causalrl.Audit) -> Figures:
    yield f"{name} unfairness", result.unfairness
    yield f"{name} deployed", result.deployed_unfairness
    yield f"{name} value", result.value
    yield f"{name} verdict", "\n".join([str(result.verdict), *result.reasons])
    yield f"{name} checks", "\n".join(map(repr, result.checks))


def of_policy(name: str, policy: causalrl.Policy, data: causalrl.Trajectories) -> Figures:
    yield name, repr(policy)
    yield f"{name} decisions", policy.action_probabilities(data)


def workflow(scm: causalrl.SCM, data: causalrl.Trajectories) -> Figures:
    posterior = fitted(scm, data)
    yield from of_fit(posterior, data)
    policy = causalrl.fqi(data, posterior, effort=EFFORT)
    yield from of_policy("fair", policy, data)
    policies = {"fair": policy, "care": causalrl.LoggedCare()}
    for name, result in causalrl.audit(
        policies, posterior, data, tolerance=0.1, effort=EFFORT
    ).items():
        yield from of_audit(name, result)


def random_design(seed: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        try:
            data = Study(seed).read(Path(folder))
            yield from workflow(causalrl.SCM.default(data), data)
        except causalrl.CausalRLError as error:
            yield "refusal", str(error).replace(folder, "")


def example(name: str, people: int, **options: Any) -> tuple[causalrl.SCM, causalrl.Trajectories]:
    model = runpy.run_path(str(ROOT / "models" / f"{name}.py"))
    truth = model["scm"].given(model["parameters"], levels=model["levels"])
    return model["scm"], truth.simulate(people, seed=1, **options)


def written(name: str) -> Figures:
    yield from workflow(*example(name, 150, horizon=4))


def linear(people: int = 200) -> tuple[causalrl.Posterior, causalrl.Trajectories]:
    data = causalrl.process("linear").simulate(people, horizon=5, seed=1)
    return fitted(causalrl.SCM.default(data), data), data


def curves() -> Figures:
    for name in ("root", "spread"):
        data = causalrl.process(name).simulate(300, seed=1)
        for figure, value in of_fit(fitted(causalrl.SCM.default(data), data), data):
            yield f"{name} {figure}", value


def hospital() -> Figures:
    data = causalrl.Trajectories.from_frame(ward.follow(300, 0), **ward.ROLES)
    yield from workflow(causalrl.SCM.default(data), data)


def traits() -> Figures:
    scm, data = example("law_school", 200)
    posterior = fitted(scm, data)
    yield from of_fit(posterior, data)
    yield "fair table", posterior.fair_table(data, folds=2)
    scm = lasting_trait()
    truth = scm.given({"state.effect": 1.0}, levels={"group": [0, 1], "action": [0, 1]})
    for figure, value in workflow(scm, truth.simulate(100, horizon=4, seed=1)):
        yield f"trait {figure}", value


def lasting_trait() -> causalrl.SCM:
    def state(group: Any, trait: Any) -> dist.Normal:
        return dist.Normal(pyro.sample("effect", dist.Normal(0.0, 2.0)) * group + trait, 1.0)

    edges = [("group", "state"), ("trait", "state"), ("state", "reward"), ("action", "reward")]
    roles = {"sensitive": "group", "action": "action", "reward": "reward", "latent": "trait"}
    scm = causalrl.SCM(nx.DiGraph(edges), **roles)
    scm.mechanism(state)
    scm.mechanism(lambda state, action: dist.Normal(state * action, 1.0), node="reward")
    return scm


def samplers() -> Figures:
    scm = runpy.run_path(str(ROOT / "models" / "linear.py"))["scm"]
    data = causalrl.process("linear").simulate(60, horizon=3, seed=1)
    methods = {"nuts": {"chains": 1, "warmup": 20, "draws": 20}, "svi": {"steps": 60}}
    for method, options in methods.items():
        for figure, value in of_fit(fitted(scm, data, method=method, **options), data):
            yield f"{method} {figure}", value


def training() -> Figures:
    posterior, data = linear()
    options = {
        "budget": {"budget": 0.15},
        "capacity": {"capacity": {1: 0.3}},
        "confident": {"confidence": 0.9},
        "neural": {"q": causalrl.Neural(epochs=5)},
        "simulated": {"simulate": True},
    }
    policies = {
        name: causalrl.fqi(data, posterior, effort=EFFORT, **chosen)
        for name, chosen in options.items()
    }
    policies |= causalrl.baselines(data)
    policies["tree"] = causalrl.decision_tree(policies["simulated"], data)
    for name, result in causalrl.audit(policies, posterior, data, effort=EFFORT).items():
        yield from of_policy(name, policies[name], data)
        yield from of_audit(name, result)


def explanations() -> Figures:
    posterior, data = linear()
    rule = causalrl.Rule(lambda now: (now.state > 0) * 1, data=data)
    result = causalrl.audit(rule, posterior, data, tolerance=0.1, effort=EFFORT)
    yield from of_audit("rule", result)
    tables = "by_pair by_variable by_path by_person by_step by_action value_by_group gains values"
    for name in [*tables.split(), "predictions", "action_shares"]:
        yield name, getattr(result, name)
    yield "story", result.story(0)
    yield "advantages", result.advantages(0)
    yield "noise", result.noise_sensitivity().table
    yield "confounding", result.confounding_sensitivity().table
    page = re.sub(r"<svg.*?</svg>|<style.*?</style>", "", result.to_html(), flags=re.DOTALL)
    yield "report", re.sub(r"\d{4}-\d\d-\d\d[ T\d:]*", "", page)
    score = causalrl.audit_score(lambda now: now.state, posterior, data, effort=EFFORT)
    yield "shift", score.shift
    yield "by_threshold", score.by_threshold
    what_if = posterior.counterfactuals(data, do={"action": 1}, draws=10)
    yield "do", what_if["reward"].mean(["draw", "id"]).to_numpy()
    yield "simulated", posterior.simulate(50, rule, data=data).to_frame()


CASES: dict[str, Callable[[], Figures]] = {
    **{
        case.__name__: case for case in (curves, hospital, traits, samplers, training, explanations)
    },
    **{name: partial(written, name) for name in ("clinic", "lending", "carry_over")},
    **{f"design{seed}": partial(random_design, seed) for seed in RANDOM_DESIGNS},
}


def as_json(value: Any) -> Any:
    if isinstance(value, causalrl.Estimate):
        return {"draws": np.ravel(value.draws).tolist()}
    if isinstance(value, pd.DataFrame | pd.Series):
        value = pd.DataFrame(value).select_dtypes("number").astype(float)
    if value is None or isinstance(value, str):
        return str(value)
    return np.nan_to_num(np.asarray(value, float)).ravel().tolist()


def run(name: str) -> dict[str, Any]:
    start = time.process_time()
    figures = {figure: as_json(value) for figure, value in CASES[name]()}
    return {"figures": figures, "seconds": time.process_time() - start}


def rounded(text: str) -> list[str]:
    """The lines of a text, with its long numbers cut to five decimals."""
    return re.sub(r"\d\.\d{7,}(e-\d+)?", lambda x: f"{float(x[0]):.5f}", text).splitlines()


def change(before: Any, after: Any) -> str:
    """How a figure changed, or nothing if it did not."""
    if before == after:
        return ""
    if type(before) is not type(after):
        return f"was {str(before)[:200]}, is {str(after)[:200]}"
    if isinstance(before, str):
        lines = list(difflib.unified_diff(rounded(before), rounded(after), n=0, lineterm=""))
        return "".join(f"\n      {line[:300]}" for line in lines[3:7]) or "rounding"
    estimate = isinstance(before, dict)
    old, new = (np.array(x["draws"] if estimate else x) for x in (before, after))
    if old.shape == new.shape and np.allclose(old, new, 1e-5, 1e-7, equal_nan=True):
        return "rounding"
    spread = max(old.std(), 1e-12)
    if estimate:
        move = (new.mean() - old.mean()) / spread
        return f"{old.mean():.4g} to {new.mean():.4g}, {move:+.2f} SDs"
    if old.shape != new.shape:
        return f"had {len(old)} entries, has {len(new)}"
    return f"moved by {np.abs(new - old).mean() / spread:.2g} SDs on average"


def compare(name: str, before: dict[str, Any], after: dict[str, Any]) -> None:
    old, new = before["figures"], after["figures"]
    changes = {figure: change(old.get(figure), new.get(figure)) for figure in old | new}
    moved = {figure: text for figure, text in changes.items() if text not in ("", "rounding")}
    outcome = "MOVED" if moved else "rounding" if any(changes.values()) else "identical"
    print(f"{name}: {outcome}; {before['seconds']:.1f} s to {after['seconds']:.1f} s", flush=True)
    for figure, text in moved.items():
        print(f"    {figure}: {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"by default, all: {' '.join(CASES)}")
    parser.add_argument("--save", type=Path, help="write the figures here")
    parser.add_argument("--against", type=Path, help="compare with the figures in this file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    before = json.loads(options.against.read_text()) if options.against else {}
    linear(30)  # Imports and compilation are not timed.
    found = {}
    for name in options.cases or CASES:
        found[name] = run(name)
        compare(name, before.get(name, found[name]), found[name])
        if options.save:
            options.save.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
