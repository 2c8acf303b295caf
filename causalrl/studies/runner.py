"""Simulation studies: methods trained and scored in processes whose equations are known."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from importlib import metadata
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from causalrl.api.audit import goal_for
from causalrl.api.posterior import Posterior, fit_of, require_policy
from causalrl.api.scm import SCM, process
from causalrl.api.training import fqi, learn
from causalrl.data import Trajectories, atomic
from causalrl.errors import CausalRLError, ModelError, listing, warn
from causalrl.evaluation.blind_spots import refuse_peeking
from causalrl.evaluation.deployed import deployed_unfairness, values
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.parallel import Workers, run
from causalrl.policies.fqi import Training
from causalrl.policies.preprocessor import Observed
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import Lottery
from causalrl.progress import track
from causalrl.studies.keys import key, process_key

Method = Callable[[Trajectories, int], Policy]
Row = dict[str, Any]

_METHODS = ("fair", "unaware", "full", "random")
_FIGURES = ("unfairness", "deployed_unfairness", "value")
_RESULTS = (*_FIGURES, "error", "warnings")
_REPEATS = 100  # Cohorts of several hundred people each, behind every true figure.
# These depend on what a process has already imported or collected, and not on the replicate.
_INCIDENTAL = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def _built_in(name: str, gamma: float, data: Trajectories, seed: int) -> Policy:
    if name == "random":
        return Lottery.even(data.schema)
    if name == "fair":
        posterior = SCM.default(data).fit(data, seed=seed, progress=False)
        return fqi(data, posterior, gamma=gamma, seed=seed, progress=False)
    source = Observed.of(data, aware=name == "full")
    return learn(data, [source], Training(gamma, progress=False), seed)[0]


def _figures(
    truth: Posterior,
    people: int,
    method: Method,
    seed: int,
    gamma: float,
    horizon: int | None,
    effort: float,
) -> Row:
    data = truth.simulate(people, horizon=horizon, seed=seed)
    with torch.enable_grad():  # A method may train a network.
        policy = method(data, seed)
    require_policy(policy, "A method's result")
    refuse_peeking(repr(policy), policy, data)
    draws, goal = fit_of(truth).centre.take(np.zeros(_REPEATS, int)), goal_for(data, gamma, horizon)
    plan = Plan(seed, effort, workers=1, progress=False)
    return {
        "unfairness": logged([policy], draws, data, plan)[0].unfairness.mean,
        "deployed_unfairness": deployed_unfairness([policy], draws, data, goal, plan)[0].mean,
        "value": values([policy], draws, data, goal, plan)[0][0].mean,
    }


def _replicate(*settings: Any) -> Row:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            row = _figures(*settings)
        except (Exception, SystemExit) as error:
            row = {"error": f"{type(error).__name__}: {error}"}
    said = [str(w.message).strip() for w in caught if not issubclass(w.category, _INCIDENTAL)]
    return row | {"warnings": "\n".join(dict.fromkeys(said)) or None}


def _named(given: Any, what: str) -> dict[Any, Any]:
    if isinstance(given, Mapping):
        named = dict(given)
    else:
        names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
        names = [given] if names is None else names
        if not all(isinstance(name, str) for name in names):
            raise CausalRLError(f"Name your own {what} in a dict, such as {{'mine': ...}}.")
        named = {name: name for name in names}
    if not named:
        raise CausalRLError(f"{what} is empty. Give at least one.")
    return named


def _process(name: Any, given: Any) -> Posterior:
    truth = process(given) if isinstance(given, str) else given
    fit = fit_of(truth, f"The process {name!r}", "Use causalrl.process or scm.given.")
    if truth.schema.action is None or not fit.centre.model.has_reward:
        raise ModelError(f"The process {name!r} needs an action and a reward.")
    return truth


def _method(name: Any, given: Any, gamma: float) -> Method:
    if callable(given):
        return given
    if given not in _METHODS:
        raise CausalRLError(
            f"The method {name!r} must be one of {listing(_METHODS)}, or a function from "
            "(data, seed) to a policy."
        )
    return partial(_built_in, given, gamma)


def _counts(given: Any, what: str, least: int) -> list[int]:
    items = list(given) if isinstance(given, Iterable) else [given]
    if not items or not all(isinstance(x, Integral) and int(x) >= least for x in items):
        raise CausalRLError(f"{what} must be whole numbers of at least {least}, not {given!r}.")
    return list(dict.fromkeys(map(int, items)))


def _folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CausalRLError(f"path must be a folder, and {folder} cannot be: {error}") from error
    return folder


def _stored(file: Path) -> Row | None:
    """A finished replicate. One that is absent or damaged is run again."""
    try:
        saved = json.loads(file.read_text(encoding="utf-8"))
        return {name: float(saved[name]) for name in _FIGURES} | {"warnings": saved["warnings"]}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def study(
    processes: str | Iterable[str] | Mapping[Any, str | Posterior] = "linear",
    *,
    people: int | Iterable[int] = 500,
    methods: str | Iterable[str] | Mapping[Any, str | Method] = _METHODS,
    seeds: int | Iterable[int] = 10,
    gamma: float = 0.9,
    horizon: int | None = None,
    effort: float = 1.0,
    path: str | os.PathLike[str] | None = None,
    workers: Workers = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Train each method on samples from each process, and measure its true unfairness and value.

    `processes` are names for `causalrl.process`, or a dict from labels to posteriors. `methods`
    are among "fair", "unaware", "full" and "random", or a dict from labels to those names or to
    functions `(data, seed) -> Policy`. `people` are sample sizes. `seeds` is a count, or the seeds.

    There is a row for each `process`, `people`, `method` and `seed`. It holds `unfairness` on the
    training sample, `deployed_unfairness`, `value`, the `error` if it failed, and its `warnings`.

    With a folder as `path`, each row is saved as it finishes, and is reused only by a call with
    the same process, method and settings. `workers` is a number of processes or a Dask client, by
    default every local core, and never changes the table. `effort` scales the simulation.
    """
    truths = {name: _process(name, x) for name, x in _named(processes, "processes").items()}
    learners = {name: _method(name, x, gamma) for name, x in _named(methods, "methods").items()}
    chosen = range(seeds) if isinstance(seeds, int | np.integer) else seeds
    grid = list(
        product(truths, _counts(people, "people", 1), learners, _counts(chosen, "seeds", 0))
    )
    # A bad setting is refused here, and not once for each row.
    Plan(effort=effort)
    for truth in truths.values():
        goal_for(truth.simulate(1, horizon=1), gamma, horizon)
    settings = float(gamma), horizon and int(horizon), float(effort)

    files: list[Path] = []
    if path is not None:
        folder, version = _folder(path), metadata.version("causalrl-scm")
        marks = {name: process_key(truth) for name, truth in truths.items()}
        codes = {name: key(method) for name, method in learners.items()}
        keys = (key((version, marks[p], n, codes[m], s, settings)) for p, n, m, s in grid)
        files = [folder / f"{name[:32]}.json" for name in keys]
    rows = {k: row for k, file in enumerate(files) if (row := _stored(file))}
    left = [k for k in range(len(grid)) if k not in rows]
    tasks = [
        partial(_replicate, truths[p], n, learners[m], seed, *settings)
        for p, n, m, seed in (grid[k] for k in left)
    ]
    labels = "process", "people", "method", "seed"
    crashed = {"error": "The worker's process died. It may have run out of memory."}
    results = run(tasks, workers, crashed=crashed, unloaded=lambda reason: {"error": reason})
    with closing(results):
        for number, row in track(results, "Study", progress, len(tasks)):
            rows[k := left[number]] = row
            if files and "error" not in row:
                record = dict(zip(labels, grid[k], strict=True)) | row
                with atomic(files[k]) as temporary:
                    temporary.write_text(json.dumps(record, default=str), encoding="utf-8")

    table = pd.DataFrame(grid, columns=labels)
    for name in _RESULTS:
        cells = [rows[k].get(name) for k in range(len(grid))]
        table[name] = pd.Series(cells, dtype=float if name in _FIGURES else object)
    if len(failed := table["error"].dropna()):
        warn(f"{len(failed)} of {len(table)} rows failed; see `error`. The first: {failed.iloc[0]}")
    return table
