"""Auditing policies."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from importlib import metadata
from typing import Any, overload

import numpy as np
import pandas as pd

from causalrl.api.posterior import (
    Posterior,
    accept,
    fit_of,
    require_data,
    require_policy,
    require_tails,
)
from causalrl.counterfactuals.simulation import within_stages
from causalrl.data import Trajectories, atomic, limits
from causalrl.data.schema import existence
from causalrl.errors import CausalRLError, DataError, listing, warn
from causalrl.evaluation import sensitivity
from causalrl.evaluation.audit import Findings, Setting, measure
from causalrl.evaluation.deployed import Goal
from causalrl.evaluation.off_policy import Evaluation, OffPolicy
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.sensitivity import Sensitivity
from causalrl.evaluation.story import story
from causalrl.inference.care import propensities, summaries_for
from causalrl.parallel import Workers, one_thread
from causalrl.policies.fqi import check_gamma
from causalrl.policies.protocol import Policy, actions_of, answers
from causalrl.seeds import stream
from causalrl.shortcuts import ledger

Path = str | os.PathLike[str]
_MEASURES = ("unfairness", "deployed_unfairness", "value")


class Audit(Findings):
    """One policy's unfairness and value, who is affected, the model's checks, and a verdict."""

    def story(self, person: Any) -> pd.DataFrame:
        """One person's history in every world, and what the policy would do in each.

        States are posterior means, or the likeliest labels. `p(action)` is averaged over draws.
        """
        with one_thread():
            return story(self, person)

    def noise_sensitivity(
        self, strengths: Sequence[float] = (0.001, 0.01, 0.05, 0.2)
    ) -> Sensitivity:
        """Logged unfairness if noise has a correlation of 1 - strength between worlds."""
        return sensitivity.unshared_noise(self, strengths)

    def confounding_sensitivity(
        self, odds: Sequence[float] = (1.1, 1.25, 1.5, 2, 3), *, reference: float | None = None
    ) -> Sensitivity:
        """Bounds on value if something unrecorded changed each action's odds by these factors.

        `lowest` and `highest` bound the mean, and `lower` and `upper` the 90% interval. The
        conclusion tips when that interval reaches `reference`, by default the logged care's value.
        """
        return sensitivity.confounding(self, odds, reference)

    def model_sensitivity(self, rivals: Mapping[str, Posterior]) -> Sensitivity:
        """The same audit under each rival model, and the worst case."""
        audits: dict[str, Findings] = {"audited model": self}
        for name, rival in rivals.items():
            fit = fit_of(rival, f"The rival {name!r}")
            if self.setting.tolerance is not None:
                require_tails(fit, "A verdict")
            fit, data = accept(rival, self.setting.data)
            setting = replace(self.setting, fit=fit, data=data)
            audits[name] = _audited({self.name: self.policy}, setting)[self.name]
        return sensitivity.rival_models(audits)

    def to_dict(self) -> dict[str, Any]:
        """The headline figures as plain JSON values. Intervals are 90%."""
        found: dict[str, Any] = {
            name: (x := getattr(self, name)).summary()
            | {"mc_error": x.mc_error, "simulation_noise": x.noise}
            for name in _MEASURES
        }
        if self.setting.data.schema.allowed:
            found["by_source"] = self.by_source.to_dict("index")
        return found | {
            "verdict": self.verdict,
            "probability_within": self.probability_within,
            "reasons": self.reasons,
            "constant": self.constant,
            "action_shares": {str(action): float(x) for action, x in self.action_shares.items()},
            "demographic_parity": self.demographic_parity,
            "checks": [asdict(check) for check in self.checks],
            "shortcuts": self.shortcuts,
        }

    def table(self) -> pd.DataFrame:
        """The means and 90% intervals of unfairness and value."""
        return Comparison({self.name: self}).table()

    def to_html(self, path: Path | None = None, *, sensitivity: Sequence[Sensitivity] = ()) -> str:
        """The report, as one self-contained page. It is also written to `path`, if given."""
        return Comparison({self.name: self}).to_html(path, sensitivity=sensitivity)

    def __repr__(self) -> str:
        return repr(Comparison({self.name: self}))

    def _repr_html_(self) -> str:
        return Comparison({self.name: self})._repr_html_()


class Comparison(Mapping[str, Audit]):
    """Audits of several policies on the same draws, by name. The first is the report's subject."""

    def __init__(self, audits: Mapping[str, Audit]) -> None:
        self._audits = dict(audits)

    def __getitem__(self, name: str) -> Audit:
        return self._audits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._audits)

    def __len__(self) -> int:
        return len(self._audits)

    def table(self) -> pd.DataFrame:
        """A row for each policy, with the means and 90% intervals of unfairness and value."""
        rows = [
            {(m, key): x for m in _MEASURES for key, x in getattr(one, m).summary().items()}
            for one in self.values()
        ]
        return pd.DataFrame(
            [list(row.values()) for row in rows],
            pd.Index(self, name="policy"),
            pd.MultiIndex.from_tuples(rows[0]),
        )

    def difference(self, name: str, other: str) -> pd.DataFrame:
        """One policy minus another, paired by draw, and the probability that it is above zero."""
        if unknown := [key for key in (name, other) if key not in self]:
            raise CausalRLError(
                f"No policy is named {listing(unknown)}. Choose from {listing(self, 30)}."
            )
        gaps = [getattr(self[name], m) - getattr(self[other], m) for m in _MEASURES]
        rows = [
            gap.summary() | {"probability_above_zero": 1 - gap.probability_at_most(0)}
            for gap in gaps
        ]
        return pd.DataFrame(rows, list(_MEASURES))

    def provenance(self) -> dict[str, Any]:
        """What it takes to reproduce these figures."""
        setting = next(iter(self.values())).setting
        packages = ("causalrl-scm", "torch", "pyro-ppl", "numpy", "scipy", "pandas", "scikit-learn")
        return {
            "data_sha256": setting.data.digest,
            "people": len(setting.data),
            "decisions": int(setting.data.attended.sum()),
            "method": setting.fit.method,
            "draws": len(setting.fit.draws),
            "fit_seed": setting.fit.seed,
            "seed": setting.plan.seed,
            "effort": setting.plan.effort,
            **asdict(setting.goal),
            "tolerance": setting.tolerance,
            "probability": setting.required,
            "shortcuts": self._said(lambda one: one.shortcuts),
            "versions": {package: metadata.version(package) for package in packages},
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "policies": {name: one.to_dict() for name, one in self.items()},
            **self.provenance(),
        }

    def to_html(self, path: Path | None = None, *, sensitivity: Sequence[Sensitivity] = ()) -> str:
        """The report, as one self-contained page. It is also written to `path`, if given.

        It includes the first policy's `sensitivity` analyses that are passed in.
        """
        from causalrl.report.page import render

        page = render(self, self.provenance(), sensitivity)
        if path is not None:
            with atomic(path) as temporary:
                temporary.write_text(page, encoding="utf-8")
        return page

    def _said(self, of: Callable[[Audit], list[str]]) -> list[str]:
        """Each sentence once, after the policies that it is about, unless that is all of them."""
        notes: dict[str, list[str]] = {}
        for name, one in self.items():
            for note in of(one):
                notes.setdefault(note, []).append(name)
        return [
            note if len(names) == len(self) else f"{', '.join(names)}: {note}"
            for note, names in notes.items()
        ]

    def _shown(self) -> tuple[pd.DataFrame, list[str]]:
        rows = []
        for one in self.values():
            row = {m.removesuffix("_unfairness"): repr(getattr(one, m)) for m in _MEASURES}
            row["actions"] = ", ".join(f"{a}: {x:.0%}" for a, x in one.action_shares.items())
            rows.append(row | ({"verdict": one.verdict} if one.verdict else {}))
        said = ["Means with 90% intervals.", *self._said(lambda one: one.reasons)]
        if taken := self._said(lambda one: one.shortcuts):
            said += ["Shortcuts, which a higher effort= lifts:", *(f"  {x}" for x in taken)]
        return pd.DataFrame(rows, list(self)), said

    def __repr__(self) -> str:
        table, notes = self._shown()
        return "\n".join([table.to_string(), *notes])

    def _repr_html_(self) -> str:
        table, notes = self._shown()
        return table.to_html() + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def goal_for(data: Trajectories, gamma: float, horizon: int | None) -> Goal:
    check_gamma(gamma)
    actions_of(data.schema)
    if not data.horizon:
        raise DataError("These data hold no decision: no row has an action.")
    if horizon is not None and not (
        isinstance(horizon, int | np.integer) and 1 <= horizon <= limits.STEPS
    ):
        raise CausalRLError(
            f"horizon must be a whole number from 1 to {limits.STEPS:,}, not {horizon}."
        )
    schema = data.schema
    horizon = within_stages(schema, int(horizon or data.horizon))
    if not existence(schema.presence(str(schema.reward)), horizon + schema.reward_is_state).any():
        warn(f"The reward {schema.reward!r} does not exist within {horizon} decisions, so is 0.")
    wait = float(np.median(data.waits[data.decisions]))
    if schema.clock.irregular and gamma > 0 and gamma**wait < 0.05:
        warn(
            f"With irregular visits gamma is per unit of {schema.time!r}, and the usual gap is "
            f"{wait:.3g} units, so all but the first reward are discounted away. For {gamma:g} at "
            f"each visit, use gamma={gamma ** (1 / wait):.6g}."
        )
    return Goal(float(gamma), horizon)


def _audited(policies: Mapping[str, Policy], setting: Setting) -> Comparison:
    setting.fit.draws.model.require_reward("An audit shows value beside unfairness, so it")
    return Comparison({fields["name"]: Audit(**fields) for fields in measure(policies, setting)})


@overload
def audit(policy: Policy, posterior: Posterior, data: Trajectories, **options: Any) -> Audit: ...
@overload
def audit(
    policy: Mapping[str, Policy], posterior: Posterior, data: Trajectories, **options: Any
) -> Comparison: ...
def audit(  # type: ignore[misc]
    policy: Policy | Mapping[str, Policy],
    posterior: Posterior,
    data: Trajectories,
    *,
    gamma: float = 0.9,
    horizon: int | None = None,
    tolerance: float | None = None,
    probability: float = 0.95,
    seed: int = 0,
    effort: float = 1.0,
    workers: Workers = None,
    progress: bool | None = None,
) -> Audit | Comparison:
    """Measure a policy's unfairness and value under each posterior draw, and check the model.

    A dict of policies gives a `Comparison`. The people and the model need not be the ones that
    the policy was trained with. Value looks `horizon` decisions ahead, by default the most that
    anyone faced. With a `tolerance`, the verdict is a pass if logged unfairness is within it with
    this `probability` and no check bars it, and a fail if it is as surely beyond it.

    `effort` scales the simulation; raise it if an estimate's `noise` is large, or to lift the
    result's `shortcuts`. `workers` is a
    number of processes or a Dask client, and never changes the result.
    """
    policies = dict(policy) if isinstance(policy, Mapping) else {"policy": policy}
    fit = fit_of(posterior, "posterior", "The order is audit(policy, posterior, data).")
    for one in policies.values() or [None]:
        require_policy(one, "A policy")
    if not (tolerance is None or 0 <= tolerance <= 1) or not 0.5 < probability < 1:
        raise CausalRLError(
            "A tolerance is a share from 0 to 1, and its probability lies between 0.5 and 1."
        )
    if tolerance is not None:
        require_tails(fit, "A verdict")
    fit, data = accept(posterior, data)
    plan = Plan(seed, effort, workers=workers, progress=progress)
    setting = Setting(fit, data, goal_for(data, gamma, horizon), plan, tolerance, probability)
    found = _audited(policies, setting)
    return found if isinstance(policy, Mapping) else found["policy"]


def off_policy_value(
    policy: Policy,
    data: Trajectories,
    *,
    gamma: float = 0.9,
    horizon: int | None = None,
    outcome: str = "flexible",
    logging: Policy | None = None,
    seed: int = 0,
    effort: float = 1.0,
) -> OffPolicy:
    """Value by fitted Q evaluation and the doubly robust estimate, with no causal model.

    `outcome` is the Q function's form: "flexible", "linear" or "constant". `logging` is the
    policy that made the data, if it is known; otherwise it is estimated. An `effort` above 1 lifts
    the result's `shortcuts`.
    """
    require_policy(policy)
    require_data(data)
    goal = goal_for(data, gamma, horizon)
    if logging is not None:
        require_policy(logging, "logging")
    with one_thread(), ledger(effort) as taken:
        care = propensities(data) if logging is None else answers(logging, data)
        summaries = {} if outcome == "constant" else summaries_for(data)
        evaluation = Evaluation(policy, data, goal, care, summaries, effort, outcome)
        found = evaluation.estimates(stream(seed, 7))
    return replace(found, shortcuts=[*taken, *found.shortcuts])
