"""Simulation studies: methods trained and scored in processes whose equations are known."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from causalrl._runtime.parallel import Workers, run
from causalrl._runtime.progress import track
from causalrl.api.audit import discount_for, goal_for
from causalrl.api.posterior import Posterior, fit_of, population, require_policy
from causalrl.api.scm import SCM, process
from causalrl.api.training import fqi, learn
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, ModelError, listing, warn
from causalrl.evaluation.checks.blind_spots import refuse_peeking
from causalrl.evaluation.deployed import deployed, values
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.policies.preprocessor import ObservedStates
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy
from causalrl.qlearning.fqi import Training
from causalrl.studies.fingerprint import Code, edited, fingerprint
from causalrl.studies.folder import FIGURES, Row, SavedRow, Source, study_folder
from causalrl.studies.installed import PACKAGE_CODE

Method = Callable[[Trajectories, int], Policy]

_METHODS = ("fair", "unaware", "full", "random")
_RESULTS = (*FIGURES, "error", "warnings")
_REPEATS = 100  # Cohorts of several hundred people each, behind every true figure.
# These depend on what a process has already imported or collected, and not on the replicate.
_INCIDENTAL = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def _built_in(name: str, gamma: float | None, data: Trajectories, seed: int) -> Policy:
    if name == "random":
        return ConstantPolicy.even(data.schema)
    if name == "fair":
        posterior = SCM.default(data).fit(data, seed=seed, progress=False)
        return fqi(data, posterior, gamma=gamma, seed=seed, progress=False)
    source = ObservedStates.of(data, aware=name == "full")
    return learn(data, [source], Training(discount_for(data, gamma), progress=False), seed)[0]


def _figures(
    truth: Posterior,
    method: Method,
    people: int,
    seed: int,
    gamma: float | None,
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
        "deployed_unfairness": deployed([policy], draws, data, goal, plan)[0].unfairness.mean,
        "value": values([policy], draws, data, goal, plan)[0][0].mean,
    }


def _check_code(package: str, users: Code, truth: Posterior, method: Method) -> None:
    """A worker imports modules for itself, and may have them from before or after an edit."""
    if package != PACKAGE_CODE:
        raise CausalRLError(
            "The worker runs other code of causalrl than the calling process. Install the same "
            "release for both, and start both again."
        )
    names = users and edited(users, fingerprint((fit_of(truth).centre, method)).code)
    if names:
        raise CausalRLError(
            f"The worker runs other code of {listing(sorted(names))} than the calling process, as "
            "it does after an edit. Start both again, or pass workers=1."
        )


def _replicate(package: str, users: Code, truth: Posterior, method: Method, *settings: Any) -> Row:
    """One row. `package` and `users` are the digests of the code that the caller has."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            _check_code(package, users, truth, method)
            row = _figures(truth, method, *settings)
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


def _method(name: Any, given: Any, gamma: float | None) -> Method:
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


def _process_source(truth: Posterior) -> Source:
    """Simulation reads only a posterior's centre, and the people whom it was fitted to."""
    people = population(truth)
    return Source.of((fit_of(truth).centre, None if people is None else people.digest))


def study(
    processes: str | Iterable[str] | Mapping[Any, str | Posterior] = "linear",
    *,
    people: int | Iterable[int] = 500,
    methods: str | Iterable[str] | Mapping[Any, str | Method] = _METHODS,
    seeds: int | Iterable[int] = 10,
    gamma: float | None = None,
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
    the same process, method, settings and code. `workers` is a number of processes or a Dask
    client, by default every local core, and never changes the table. `effort` scales the
    simulation.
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
    settings = gamma and float(gamma), horizon and int(horizon), float(effort)

    saved: list[SavedRow] = []
    if path is not None:
        folder = study_folder(path)
        of_process = {name: _process_source(truth) for name, truth in truths.items()}
        of_method = {name: Source.of(method) for name, method in learners.items()}
        saved = [
            SavedRow(folder, of_process[p], of_method[m], (n, seed, settings))
            for p, n, m, seed in grid
        ]
    rows = {k: row for k, file in enumerate(saved) if (row := file.load())}
    left = [k for k in range(len(grid)) if k not in rows]
    tasks = []
    for k in left:
        p, n, m, seed = grid[k]
        code = PACKAGE_CODE, saved[k].code if saved else Code()
        tasks.append(partial(_replicate, *code, truths[p], learners[m], n, seed, *settings))
    labels = "process", "people", "method", "seed"
    crashed = {"error": "The worker's process died. It may have run out of memory."}
    results = run(tasks, workers, crashed=crashed, unloaded=lambda reason: {"error": reason})
    with closing(results):
        for number, row in track(results, "Study", progress, len(tasks)):
            k = left[number]
            rows[k] = row
            if saved and "error" not in row:
                saved[k].save(dict(zip(labels, grid[k], strict=True)) | row)

    table = pd.DataFrame(grid, columns=labels)
    for name in _RESULTS:
        cells = [rows[k].get(name) for k in range(len(grid))]
        table[name] = pd.Series(cells, dtype=float if name in FIGURES else object)
    if len(failed := table["error"].dropna()):
        warn(f"{len(failed)} of {len(table)} rows failed; see `error`. The first: {failed.iloc[0]}")
    return table
