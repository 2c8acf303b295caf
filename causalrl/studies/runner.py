"""Simulation studies: methods trained and scored in processes whose equations are known."""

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

from causalrl._runtime.executor import Workers, run
from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import check_effort
from causalrl.api.audit import discount_for, goal_for
from causalrl.api.posterior import Posterior, fit_of, population, require_policy
from causalrl.api.processes import process
from causalrl.api.scm import SCM
from causalrl.api.training import fqi, learn
from causalrl.constants.work import STUDY_COHORTS
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, ModelError, listing, warn
from causalrl.evaluation.checks.blind_spots import refuse_peeking
from causalrl.evaluation.deployed import deployed, performance
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.policies.preprocessor import ObservedStates
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy
from causalrl.qlearning.fqi import Training
from causalrl.studies.fingerprint import Code, Fingerprint
from causalrl.studies.folder import FIGURES, Row, SavedRow, Source, study_folder
from causalrl.studies.installed import PACKAGE_CODE

Method = Callable[[Trajectories, int], Policy]


_METHODS = ("fair", "unaware", "full", "random")
_LABELS = ("process", "people", "method", "seed")
_INCIDENTAL = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)
"""Warnings that depend on what a process has imported or collected, and not on the replicate."""


def _built_in(name: str, gamma: float | None, data: Trajectories, seed: int) -> Policy:
    """Train one of the `_METHODS`."""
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
    """Train the method on one sample, and measure its policy under the true parameters."""
    data = truth.simulate(people, horizon=horizon, seed=seed)
    with torch.enable_grad():  # A method may train a network.
        policy = method(data, seed)
    require_policy(policy, "A method's result")
    refuse_peeking(repr(policy), policy, data)
    draws = fit_of(truth).posterior_mean.take(np.zeros(STUDY_COHORTS, int))
    goal = goal_for(data, gamma, horizon)
    plan = Plan(seed, effort, workers=1, progress=False)
    return {
        "unfairness": logged([policy], draws, data, plan)[0].unfairness.mean,
        "deployed_unfairness": deployed([policy], draws, data, goal, plan)[0].unfairness.mean,
        "value": performance([policy], draws, data, goal, plan)[0].value.mean,
    }


def _replicate(package: str, users: Code, truth: Posterior, method: Method, settings: tuple) -> Row:
    """One row: its `_figures` or its error, and its warnings.

    A worker imports modules for itself, and may have them from before or after an edit. So it is
    told the digests of the code that the caller has: the `package`'s and the `users`.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            if package != PACKAGE_CODE:
                raise CausalRLError(
                    "The worker runs other code of causalrl than the calling process. Install the "
                    "same release for both, and start both again."
                )
            workers = users and Fingerprint((fit_of(truth).posterior_mean, method)).code
            edited = dict(users - workers).keys() & dict(workers - users)
            if edited:
                raise CausalRLError(
                    f"The worker runs other code of {listing(sorted(edited))} than the calling "
                    "process, as it does after an edit. Start both again, or pass workers=1."
                )
            row = _figures(truth, method, *settings)
        except (Exception, SystemExit) as error:
            row = {"error": f"{type(error).__name__}: {error}"}
    said = [str(x.message).strip() for x in caught if not issubclass(x.category, _INCIDENTAL)]
    return row | {"warnings": "\n".join(dict.fromkeys(said)) or None}


def _listed(given: Any) -> list[Any]:
    """One thing or several, as a list."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _named(given: Any, what: str) -> Iterable[tuple[Any, Any]]:
    """The processes or the methods, each after its label. A name is its own label."""
    if not isinstance(given, Mapping):
        names = _listed(given)
        if not all(isinstance(name, str) for name in names):
            raise CausalRLError(f"Name your own {what} in a dict, such as {{'mine': ...}}.")
        given = {name: name for name in names}
    if not given:
        raise CausalRLError(f"{what} is empty. Give at least one.")
    return given.items()


def _process(name: Any, given: Any) -> Posterior:
    """A process's true model, from its name or as it was given."""
    truth = process(given) if isinstance(given, str) else given
    fit = fit_of(truth, f"The process {name!r}", "Use causalrl.process or scm.given.")
    if truth.schema.action is None or not fit.posterior_mean.model.has_reward:
        raise ModelError(f"The process {name!r} needs an action and a reward.")
    return truth


def _method(name: Any, given: Any, gamma: float | None) -> Method:
    """A method's function, from its name or as it was given."""
    if callable(given):
        return given
    if given not in _METHODS:
        raise CausalRLError(
            f"The method {name!r} must be one of {listing(_METHODS)}, or a function from "
            "(data, seed) to a policy."
        )
    return partial(_built_in, given, gamma)


def _counts(given: Any, what: str, least: int) -> Iterable[int]:
    """The sample sizes or the seeds, each once."""
    counts = _listed(given)
    if not counts or not all(isinstance(x, Integral) and int(x) >= least for x in counts):
        raise CausalRLError(f"{what} must be whole numbers of at least {least}, not {given!r}.")
    return dict.fromkeys(map(int, counts))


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
    truths = {name: _process(name, given) for name, given in _named(processes, "processes")}
    learners = {name: _method(name, given, gamma) for name, given in _named(methods, "methods")}
    seeds = range(seeds) if isinstance(seeds, int | np.integer) else seeds
    grid = list(product(truths, _counts(people, "people", 1), learners, _counts(seeds, "seeds", 0)))
    # A bad setting is refused here, and not once for each row.
    check_effort(effort)
    for truth in truths.values():
        goal_for(truth.simulate(1, horizon=1), gamma, horizon)
    folder = None if path is None else study_folder(path)
    if folder:
        # Simulation reads only a posterior's mean, and the people whom it was fitted to.
        process_sources = {
            name: Source((fit_of(truth).posterior_mean, getattr(population(truth), "digest", None)))
            for name, truth in truths.items()
        }
        method_sources = {name: Source(method) for name, method in learners.items()}

    rows: dict[tuple, Any] = {}
    waiting = []
    tasks = []
    for labels in grid:
        name, size, method, seed = labels
        settings = size, seed, gamma and float(gamma), horizon and int(horizon), float(effort)
        file = folder and SavedRow(folder, process_sources[name], method_sources[method], settings)
        rows[labels] = file and file.load()
        if not rows[labels]:
            code = file.code if file else Code()
            waiting.append((labels, file))
            tasks.append(
                partial(_replicate, PACKAGE_CODE, code, truths[name], learners[method], settings)
            )
    with closing(run(tasks, workers, survive=True)) as outcomes:
        for number, outcome in track(outcomes, "Study", progress, len(tasks)):
            labels, file = waiting[number]
            row = rows[labels] = outcome.result or {"error": outcome.failure}
            if file and "error" not in row:
                file.save(dict(zip(_LABELS, labels, strict=True)) | row)

    table = pd.DataFrame(grid, columns=_LABELS)
    for column in *FIGURES, "error", "warnings":
        cells = [row.get(column) for row in rows.values()]
        table[column] = pd.Series(cells, dtype=float if column in FIGURES else object)
    failed = table["error"].dropna()
    if len(failed):
        warn(f"{len(failed)} of {len(table)} rows failed; see `error`. The first: {failed.iloc[0]}")
    return table
