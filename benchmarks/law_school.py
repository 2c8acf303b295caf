"""Fair prediction of first-year grades, as in Kusner et al. (2017).

    python benchmarks/law_school.py law_school.csv

The file needs the columns race, sex, LSAT, UGPA and ZFYA. Each predictor is a least-squares line
through its own features. The causal models are fitted on the training students alone, and the test
students' ZFYA is blanked before their features are made.
"""

from __future__ import annotations

import argparse
import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from sklearn.linear_model import LinearRegression
from torch import Tensor

import causalrl

PAPER = {"full": 0.873, "unaware": 0.894, "fair, latent": 0.929, "fair, additive": 0.918}
SENSITIVE, MARKS = ["race", "sex"], ["LSAT", "UGPA"]
LATENT = runpy.run_path(str(Path(__file__).parents[1] / "models" / "law_school.py"))


def additive() -> causalrl.SCM:
    """Race and sex shift each mark, and what is left of it is the student's own."""

    def mark(race: Tensor, sex: Tensor) -> dist.Normal:
        by_race = pyro.sample("race", dist.Normal(0.0, 100.0).expand([LATENT["RACES"]]).to_event(1))
        by_sex = pyro.sample("sex", dist.Normal(0.0, 10.0))
        return dist.Normal(by_race[race] + by_sex * sex, pyro.sample("sd", dist.HalfNormal(10.0)))

    graph = nx.DiGraph((cause, name) for cause in SENSITIVE for name in MARKS)
    scm = causalrl.SCM(graph, sensitive=SENSITIVE)
    for name in MARKS:
        scm.mechanism(mark, node=name)
    return scm


def features(frame: pd.DataFrame, training: np.ndarray) -> dict[str, pd.DataFrame]:
    """Every student's features, for each predictor."""
    blanked = frame.assign(ZFYA=frame["ZFYA"].where(training))
    data = causalrl.Trajectories.from_frame(
        blanked, sensitive=SENSITIVE, states=MARKS, reward="ZFYA"
    )
    assert np.array_equal(data.values["LSAT"][:, 0], frame["LSAT"]), "rows must keep their order"
    latent, shifted = (
        scm.fit(data.take(training), progress=False).fair_table(data)
        for scm in (LATENT["scm"], additive())
    )
    # With additive noise the worlds differ by constants, so any one of them says it all.
    world = data.schema.world_names[0]
    return {
        "full": pd.get_dummies(frame[SENSITIVE + MARKS], columns=SENSITIVE, drop_first=True),
        "unaware": frame[MARKS],
        "fair, latent": latent[["knowledge"]],
        "fair, additive": shifted[[f"{name}[{world}]" for name in MARKS]],
        "constant": frame[MARKS] * 0,
    }


def errors(frame: pd.DataFrame, seed: int) -> dict[str, float]:
    """Each predictor's test RMSE on one 80/20 split."""
    training = np.random.default_rng(seed).permutation(len(frame)) < 0.8 * len(frame)
    grades, found = frame["ZFYA"].to_numpy(), {}
    for name, x in features(frame, training).items():
        predicted = LinearRegression().fit(x[training], grades[training]).predict(x[~training])
        found[name] = float(np.sqrt(np.mean((predicted - grades[~training]) ** 2)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    frame = pd.read_csv(arguments.file)[[*SENSITIVE, *MARKS, "ZFYA"]]
    runs = pd.DataFrame(errors(frame, seed) for seed in range(arguments.splits))
    table = {
        "RMSE": runs.mean(),
        "SD": runs.std(),
        "paper": pd.Series(PAPER),
        "splits better than constant": runs.lt(runs["constant"], axis=0).sum(),
    }
    print(pd.DataFrame(table).loc[runs.columns].round(3).to_string())


if __name__ == "__main__":
    main()
