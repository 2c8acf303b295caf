"""Short ways to declare the models, and to make the tables, that several test files use."""

import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import causalrl

LEVELS = {"g": [0, 1], "a": [0, 1]}
ALWAYS = causalrl.Rule(lambda now: np.ones(len(now), int))
NEVER = causalrl.Rule(lambda now: np.zeros(len(now), int))


def declare(latent=(), **causes):
    """A model of the group `g` and, if they are among the nodes, the action `a` and reward `r`."""
    graph = nx.DiGraph((cause, node) for node in causes for cause in causes[node].split())
    roles = {"action": "a", "reward": "r"} if "r" in causes else {}
    return causalrl.SCM(graph, sensitive="g", latent=latent, **roles)


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def positive(name):
    return pyro.sample(name, dist.LogNormal(0.0, 0.7))


def table(**columns):
    """A long table from (person, step) arrays, in which the groups alternate."""
    people, steps = next(iter(columns.values())).shape
    ids, times = np.divmod(np.arange(people * steps), steps)
    flat = {name: values.ravel() for name, values in columns.items()}
    return pd.DataFrame({"id": ids, "time": times, "g": ids % 2, **flat})


def read(frame, states="x", **options):
    roles = {"action": "a", "reward": "r"} if "r" in frame else {}
    return causalrl.Trajectories.from_frame(
        frame, id="id", time="time", sensitive="g", states=states, **roles, **options
    )


def example(name):
    """The model of a file in `models/`, and its known version."""
    file = runpy.run_path(str(Path(__file__).parents[1] / "models" / f"{name}.py"))
    return file["scm"], file["scm"].given(file["parameters"], levels=file["levels"])
