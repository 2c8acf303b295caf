"""The value of "always treat" and "never treat", by causalrl's default and by pygformula.

pip install pygformula==1.1.6
python benchmarks/g_formula.py [seeds]

pygformula is given the formulas that made the data, and causalrl only the columns' roles.
"""

from __future__ import annotations

import io
import sys
import time
import warnings
from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pandas as pd
from scipy.special import expit

import causalrl

with mock.patch("matplotlib.use"):  # On import it would choose the Qt back end.
    from pygformula import ParametricGformula
    from pygformula.interventions import static

PEOPLE, STEPS, RULES = 1000, 5, {"never": 0, "always": 1}
OUTCOMES = {"outcome at the end": "Y ~ L + lag1_L + A + Z", "survival": "Y ~ L + A + Z"}


def simulate(study: str, people: int, seed: int, rule: int | None = None) -> pd.DataFrame:
    """Severity L prompts treatment A, which lowers it. Y is the outcome, or death in that step."""
    rng = np.random.default_rng(seed)
    group, alive, rows = rng.integers(2, size=people), np.ones(people, bool), []
    severity, treated = np.zeros((2, people))
    for step in range(STEPS):
        before = severity
        severity = 0.6 * before - 0.5 * treated + 0.4 * group + rng.normal(size=people)
        chance = expit(-0.5 + 0.8 * severity + 0.8 * treated - 0.3 * group)
        treated = (rng.random(people) < (chance if rule is None else rule)) * 1.0
        if study == "survival":
            hazard = expit(-2.5 + 0.6 * severity - 0.4 * treated + 0.2 * group)
            outcome = (rng.random(people) < hazard) * 1.0
        else:
            outcome = 10 - severity - 0.5 * before + 0.4 * treated + 0.3 * group
            outcome = np.where(step == STEPS - 1, outcome + rng.normal(size=people), np.nan)
        columns = {"t": step, "Z": group, "L": severity, "A": treated, "Y": outcome}
        rows.append(pd.DataFrame({"id": np.arange(people), **columns})[alive])
        alive = alive & (outcome != 1)
    return pd.concat(rows).sort_values(["id", "t"], ignore_index=True)


def ours(study: str, frame: pd.DataFrame, seed: int) -> list[float]:
    ending = {"terminal": "Y", "endings": {1: 1}}  # A death counts 1, so value is the risk.
    outcome: dict = ending if study == "survival" else {"reward": "Y", "stages": {"Y": "last"}}
    data = causalrl.Trajectories.from_frame(
        frame, id="id", time="t", sensitive="Z", states="L", action="A", **outcome
    )
    posterior = causalrl.SCM.default(data).fit(data, seed=seed, progress=False)
    rules = {name: causalrl.Rule(lambda now, a=a: a) for name, a in RULES.items()}
    found = causalrl.audit(rules, posterior, data, gamma=1, seed=seed, workers=1, progress=False)
    return [one.value.mean for one in found.values()]


def peer(study: str, frame: pd.DataFrame, seed: int) -> list[float]:
    rules = {
        f"Intervention{k + 1}_A": [static, np.full(STEPS, a)] for k, a in enumerate(RULES.values())
    }
    untyped_text = pd.option_context("future.infer_string", False)  # It was written for pandas 2.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"), untyped_text:
        model = ParametricGformula(
            frame,
            id="id",
            time_name="t",
            time_points=STEPS,
            outcome_name="Y",
            outcome_type="survival" if study == "survival" else "continuous_eof",
            ymodel=OUTCOMES[study],
            covnames=["L", "A"],
            covtypes=["normal", "binary"],
            covmodels=["L ~ lag1_L + lag1_A + Z", "A ~ L + lag1_A + Z"],
            basecovs=["Z"],
            int_descript=list(RULES),
            n_simul=10_000,
            seed=seed + 1,
            **rules,
        )
        model.fit()
    return [np.ravel(result)[-1] for result in model.g_results[1:]]


def main(seeds: int = 20) -> None:
    rows = []
    for study in OUTCOMES:
        truth = [simulate(study, 10**6, 10**6, a).Y.sum() / 10**6 for a in RULES.values()]
        for seed in range(seeds):
            frame = simulate(study, PEOPLE, seed)
            for name, estimate in {"causalrl": ours, "pygformula": peer}.items():
                start, found = time.perf_counter(), estimate(study, frame.copy(), seed)
                errors = dict(zip(RULES, np.subtract(found, truth), strict=True))
                rows.append(
                    {"study": study, "by": name, **errors, "seconds": time.perf_counter() - start}
                )
    table = pd.DataFrame(rows).groupby(["study", "by"])
    errors = table[list(RULES)].agg(lambda x: np.sqrt(np.mean(x**2)))
    print("Root mean squared errors, and the mean time for both rules")
    print(errors.join(table.seconds.mean()).round(4).to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
