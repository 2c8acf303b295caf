"""Our side of each benchmark, with every option at its default."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from stopwatch import Stopwatch

from causalrl import SCM, Trajectories, audit, fqi, process, read

SMALL = {
    "id": "ID",
    "time": "timestamp",
    "sensitive": ["z1"],
    "states": ["state1"],
    "action": "action",
    "reward": "reward",
    "layout": "outcome",
}
METHADONE = (
    "--id who --time week --sensitive race_ethnicity --action action --reward reward "
    "--states dose_mg days_dosed opioid_pos cocaine_pos --covariates age --confounders age "
    "--json --quiet"
)


def _pipeline(load: Callable[[], Trajectories], *, fqe: bool = True) -> dict[str, float]:
    watch = Stopwatch()
    data = load()
    posterior = SCM.default(data).fit(data, progress=False)
    watch.lap("preprocessing")
    policy = fqi(data, posterior, progress=False)
    watch.lap("learning")
    result = audit(policy, posterior, data, progress=False)
    figures = {"unfairness": result.unfairness.mean}
    if fqe:  # The peer's workflow includes FQE, so ours does too.
        figures["fqe"] = result.off_policy.fqe.mean
    watch.lap("audit")
    return watch.finish() | figures


def cohort(path: Path, roles: dict) -> dict[str, float]:
    return _pipeline(lambda: read(path, **roles), fqe=False)


def small(path: Path) -> dict[str, float]:
    return _pipeline(lambda: read(path, **SMALL))


def write_small(path: Path) -> None:
    """A stand-in for PyCFRL's tutorial file: the same process, size and columns."""
    frame = process("linear").simulate(500).to_frame("outcome")
    names = {"id": "ID", "time": "timestamp", "group": "z1", "state": "state1"}
    frame.rename(columns=names).to_csv(path, index=False)


def linear(people: int, steps: int) -> dict[str, float]:
    frame = process("linear").simulate(people, horizon=steps).to_frame()
    roles = {"sensitive": "group", "states": "state", "action": "action", "reward": "reward"}
    return _pipeline(lambda: Trajectories.from_frame(frame, id="id", time="time", **roles))


def wide(people: int = 2000, states: int = 20, actions: int = 5) -> dict[str, float]:
    """Three binary attributes, so eight worlds, acting on a stable linear system."""
    rng, rows = np.random.default_rng(0), []
    attributes = rng.integers(2, size=(people, 3))
    lean, push = rng.normal(0, 0.3, (3, states)), rng.normal(0, 0.3, (actions, states))
    carry = 0.4 * np.eye(states) + rng.normal(0, 0.05, (states, states))
    names, state = [f"s{k}" for k in range(states)], np.zeros((people, states))
    for step in range(11):
        state = state + attributes @ lean + rng.normal(size=state.shape)
        action = rng.integers(actions, size=people)
        reward = (state * (0.1 + push[action])).sum(1) + rng.normal(size=people)
        frame = pd.DataFrame(state, columns=names).assign(id=range(people), time=step)
        frame[["a", "b", "c"]] = attributes
        rows.append(frame.assign(action=action, reward=reward) if step < 10 else frame)
        state = state @ carry + push[action]
    roles = {"sensitive": ["a", "b", "c"], "states": names, "action": "action", "reward": "reward"}
    table = pd.concat(rows)
    return _pipeline(lambda: Trajectories.from_frame(table, id="id", time="time", **roles))


def states(count: int, people: int = 500) -> dict[str, float]:
    """The default fit alone, over 10 steps. Each state follows its own last value and another's."""
    rng, names, rows = np.random.default_rng(0), [f"s{k}" for k in range(count)], []
    group, state = rng.integers(2, size=people), np.zeros((people, count))
    lean, push = rng.normal(0, 0.3, count), rng.normal(0, 0.3, (2, count))
    for step in range(11):
        state = state + np.outer(group, lean) + rng.normal(size=state.shape)
        action = rng.integers(2, size=people)
        reward = (state * (0.1 + push[action])).sum(1) / count**0.5 + rng.normal(size=people)
        frame = pd.DataFrame(state, columns=names).assign(id=range(people), time=step, group=group)
        rows.append(frame.assign(action=action, reward=reward) if step < 10 else frame)
        state = 0.4 * state + 0.2 * np.roll(state, 1, 1) + push[action]
    roles = {"sensitive": "group", "states": names, "action": "action", "reward": "reward"}
    data = Trajectories.from_frame(pd.concat(rows), id="id", time="time", **roles)
    watch = Stopwatch()
    SCM.default(data).fit(data, progress=False)
    return watch.finish()


def command(path: Path) -> dict[str, float]:
    """The whole command, imports included."""
    watch = Stopwatch()
    arguments = [sys.executable, "-m", "causalrl", "audit", str(path), *METHADONE.split()]
    subprocess.run(arguments, check=True, capture_output=True)
    return watch.finish()


def serving(path: Path) -> dict[str, float]:
    """The median time of a decision near step 10 and near step 1,000, taken in turn."""
    data = read(path, **SMALL)
    policy, rng = fqi(data, SCM.default(data).fit(data)), np.random.default_rng(0)

    def visit(step: int) -> dict[str, float]:
        return {"z1": 1, "timestamp": step + 1, "state1": rng.normal()}

    memories = [None]
    for step in range(1000):
        memories.append(policy.decide(visit(step), memories[-1], previous_action=0).memory)
    calls: dict[int, list[float]] = {10: [], 1000: []}
    for step in [*calls] * 300:
        watch = Stopwatch()
        policy.decide(visit(step), memories[step], previous_action=0)
        calls[step].append(watch.finish()["total"])
    return {f"step {step}": float(np.median(times)) for step, times in calls.items()}
