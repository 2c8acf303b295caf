"""Simulation-based calibration (Talts et al. 2018) of a nonlinear hidden-state model.

    python benchmarks/calibration.py --studies 200

Each study draws the parameters from their priors, simulates people in NumPy, and fits them. If the
inference is right, each true value's rank among its posterior draws is uniform over the studies.
"""

from __future__ import annotations

import argparse

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from scipy import stats
from torch import Tensor

import causalrl

PEOPLE = 100
STEPS = 5
DRAWS = 99
BINS = 10

PRIORS = {
    "severity.carry": (1.0, 0.3),
    "severity.gap": (0.0, 0.3),
    "severity.log_noise": (-0.5, 0.2),
    "score.bias": (0.0, 0.5),
    "score.log_noise": (-0.5, 0.2),
    "symptoms.base": (1.0, 0.3),
    "symptoms.loading": (0.5, 0.15),
}
"""The mean and SD of each site's normal prior."""


def model() -> causalrl.SCM:
    """A severity that saturates, read by a biased score and by a count."""
    causes = {
        "severity": ["group", "severity_prev"],
        "score": ["group", "severity"],
        "symptoms": ["severity"],
    }
    graph = nx.DiGraph((cause, node) for node in causes for cause in causes[node])
    scm = causalrl.SCM(graph, sensitive="group", latent="severity")
    scm.initial(lambda: dist.Normal(0.0, 1.0), node="severity")

    def site(node: str, name: str) -> Tensor:
        return pyro.sample(name, dist.Normal(*PRIORS[f"{node}.{name}"]))

    @scm.mechanism
    def severity(group: Tensor, severity_prev: Tensor) -> dist.Normal:
        carried = site("severity", "carry") * (1.5 * severity_prev).tanh()
        noise = site("severity", "log_noise").exp()
        return dist.Normal(carried + site("severity", "gap") * group, noise)

    @scm.mechanism
    def score(group: Tensor, severity: Tensor) -> dist.Normal:
        return dist.Normal(
            severity + site("score", "bias") * group, site("score", "log_noise").exp()
        )

    @scm.mechanism
    def symptoms(severity: Tensor) -> dist.Poisson:
        return dist.Poisson(
            (site("symptoms", "base") + site("symptoms", "loading") * severity).exp()
        )

    return scm


def simulate(true: dict[str, float], rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """The records, and the severities that they lack: (person, step)."""
    group = np.arange(PEOPLE) % 2
    severity = rng.normal(size=(PEOPLE, STEPS))
    for step in range(1, STEPS):
        carried = true["severity.carry"] * np.tanh(1.5 * severity[:, step - 1])
        noise = np.exp(true["severity.log_noise"]) * severity[:, step]
        severity[:, step] = carried + true["severity.gap"] * group + noise
    person, time = np.divmod(np.arange(severity.size), STEPS)
    flat = severity.ravel()
    frame = pd.DataFrame({"id": person, "time": time, "group": group[person]})
    mean = flat + true["score.bias"] * group[person]
    frame["score"] = rng.normal(mean, np.exp(true["score.log_noise"]))
    frame["symptoms"] = rng.poisson(np.exp(true["symptoms.base"] + true["symptoms.loading"] * flat))
    return frame, severity


def ranks(seed: int) -> dict[str, int]:
    """How many draws lie below the truth, for each site and for parts of one person's path."""
    rng = np.random.default_rng(seed)
    true = {site: rng.normal(*prior) for site, prior in PRIORS.items()}
    frame, severity = simulate(true, rng)
    data = causalrl.Trajectories.from_frame(
        frame, id="id", time="time", sensitive="group", states=["score", "symptoms"]
    )
    posterior = model().fit(data, draws=DRAWS, seed=seed, progress=False)
    worlds = posterior.counterfactuals(data.take(slice(1)), seed=seed)
    paths = worlds["severity"].sel(world=0, id=0).to_numpy()
    drawn = posterior.parameters | {
        "a severity": paths[:, 2],
        "its change": paths[:, 3] - paths[:, 2],
    }
    true |= {"a severity": severity[0, 2], "its change": severity[0, 3] - severity[0, 2]}
    return {name: int((drawn[name] < value).sum()) for name, value in true.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=200)
    found = pd.DataFrame(map(ranks, range(parser.parse_args().studies)))
    shares = (found + 0.5) / (DRAWS + 1)
    counts = shares.apply(lambda x: np.histogram(x, BINS, (0, 1))[0])
    table = {
        "90% interval held": ((shares > 0.05) & (shares < 0.95)).mean(),
        "p of uniform ranks": counts.apply(lambda x: stats.chisquare(x).pvalue),
        "ranks by tenth": counts.apply(lambda x: " ".join(map(str, x))),
    }
    print(pd.DataFrame(table).round(3).to_string())


if __name__ == "__main__":
    main()
