"""The results of audits, as users hold them."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl._runtime.parallel import one_thread
from causalrl.api.posterior import Posterior, accept, fit_of, population, require_tails
from causalrl.auditing import sensitivity
from causalrl.auditing.advantages import advantages
from causalrl.auditing.context import AuditContext
from causalrl.auditing.findings import PolicyAudit, care_first, is_care, subject_of, value_of
from causalrl.auditing.passes import measure
from causalrl.auditing.result import AuditResult
from causalrl.auditing.sensitivity import Sensitivity
from causalrl.auditing.story import records_of, story
from causalrl.data import Trajectories, atomic, histories
from causalrl.data.ingest.codes import Real
from causalrl.data.ingest.grid import time_name
from causalrl.data.ingest.wide import as_long
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.evaluation.estimate import Estimate
from causalrl.model.admissible import check_records
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy
from causalrl.policies.serving.request import Request

Path = str | os.PathLike[str]
_MEASURES = ("unfairness", "deployed_unfairness", "value")
CARE = "logged care"


class Audit(PolicyAudit):
    """One policy's unfairness and value, who is affected, the model's checks, and a verdict."""

    def story(self, person: Any) -> pd.DataFrame:
        """One person's history in every world, and what the policy would do in each.

        States are posterior means, or the likeliest labels. `p(action)` is averaged over draws.
        """
        with one_thread():
            return story(self, person)

    def advantages(
        self, person: Any, time: Any = None, *, first_visit: bool = False, real: Real = ()
    ) -> pd.DataFrame:
        """What each allowed action would gain for one person, over what the policy does.

        `person` is an id in the audited data, or a table of one person's rows so far. The decision
        is the one at `time`, or else an id's last or that of the table's last row. The policy makes
        the later ones. `chosen` is its probability, `probability_best` the posterior's, and `noise`
        as in an `Estimate`. For a table, `first_visit` and `real` are as in `Policy.decide`.
        """
        value_of(self)
        records, step = _decision_of(self.context.data, person, time)
        with one_thread():
            check_records(self.context.fit.centre.model, records)
            new = isinstance(person, pd.DataFrame | pd.Series | Mapping)
            if new and self.policy.schema == records.schema:
                request = Request.of(records.schema, first_visit, real)
                self.policy._serving_gate().admit_records(records, request)
            return advantages(self, records, step)

    def noise_sensitivity(
        self, strengths: Sequence[float] = (0.001, 0.01, 0.05, 0.2)
    ) -> Sensitivity:
        """Logged unfairness, and the verdict, if noise has a correlation of 1 - strength between
        worlds."""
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
        audits: dict[str, PolicyAudit] = {"audited model": self}
        for name, rival in rivals.items():
            fit = fit_of(rival, f"The rival {name!r}")
            if self.context.tolerance is not None:
                require_tails(fit, "A verdict")
            fit, data = accept(rival, self.context.data)
            plan = self.context.plan.for_people(fit, data)
            context = replace(self.context, fit=fit, data=data, plan=plan, fitted=population(rival))
            audits[name] = audited({self.name: self._asked}, context)[self.name]
        return sensitivity.rival_models(audits)

    def to_dict(self) -> dict[str, Any]:
        """The headline figures as plain JSON values. Intervals are 90%. `action_shares` are in use,
        and `demographic_parity` is on the recorded histories."""
        found: dict[str, Any] = {m: (x := getattr(self, m)) and in_full(x) for m in _MEASURES}
        if self.context.data.schema.allowed:
            found["by_source"] = self.by_source.to_dict("index")
        if is_care(self):
            found["by_path"] = self.by_path.to_dict("index")
        return found | {
            "optimism": self.optimism,
            "constant": self.constant,
            "action_shares": {str(action): float(x) for action, x in self.action_shares.items()},
            "demographic_parity": self.demographic_parity,
            **verdict_record(self, self.reasons, self.shortcuts),
        }

    @cached_property
    def _care(self) -> Audit:
        return audited({CARE: LoggedCare()}, self.context)[CARE]

    def table(self) -> pd.DataFrame:
        """The means and 90% intervals of unfairness and value."""
        return Comparison({self.name: self}).table()

    def to_html(
        self,
        path: Path | None = None,
        *,
        sensitivity: Sequence[Sensitivity] = (),
        person: Any = None,
    ) -> str:
        """The report, as `Comparison.to_html` makes it."""
        return Comparison({self.name: self}).to_html(path, sensitivity=sensitivity, person=person)

    def __repr__(self) -> str:
        return repr(Comparison({self.name: self}))

    def _repr_html_(self) -> str:
        return Comparison({self.name: self})._repr_html_()


class Comparison(Mapping[str, Audit]):
    """Audits of several policies on the same draws, by name.

    The report's subject is the first that is not the logged care.
    """

    def __init__(self, audits: Mapping[str, Audit]) -> None:
        self._audits = dict(audits)

    def __getitem__(self, name: str) -> Audit:
        return self._audits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._audits)

    def __len__(self) -> int:
        return len(self._audits)

    @property
    def _measures(self) -> list[str]:
        return [m for m in _MEASURES if all(getattr(one, m) for one in self.values())]

    def table(self) -> pd.DataFrame:
        """A row for each policy, with the means and 90% intervals of unfairness and value."""
        rows = [
            {(m, key): x for m in self._measures for key, x in getattr(one, m).summary().items()}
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
        gaps = [getattr(self[name], m) - getattr(self[other], m) for m in self._measures]
        rows = [
            gap.summary() | {"probability_above_zero": 1 - gap.probability_at_most(0)}
            for gap in gaps
        ]
        return pd.DataFrame(rows, self._measures)

    def provenance(self) -> dict[str, Any]:
        """What it takes to reproduce these figures."""
        context = self[subject_of(self)].context
        return provenance_of(context, self._said(lambda one: one.shortcuts))

    def to_dict(self) -> dict[str, Any]:
        return {
            "policies": {name: one.to_dict() for name, one in self.items()},
            **self.provenance(),
        }

    def to_html(
        self,
        path: Path | None = None,
        *,
        sensitivity: Sequence[Sensitivity] = (),
        person: Any = None,
    ) -> str:
        """The report, as one self-contained page. It is also written to `path`, if given.

        It includes the subject's `sensitivity` analyses that are passed in, and the logged care,
        which is audited now if it was not before. It shows no one's id or records, unless `person`
        is an id, or True for the most affected person.
        """
        from causalrl.report.page import render

        shown, lacking = self, None
        if not any(map(is_care, self.values())):
            try:
                shown = Comparison({**self, apart(CARE, self): self[subject_of(self)]._care})
            except CausalRLError as error:
                lacking = str(error)
        return written(render(shown, shown.provenance, sensitivity, person, lacking), path)

    def _said(self, of: Callable[[Audit], list[str]]) -> list[str]:
        """Each sentence once, after the policies that it is about, unless that is all of them."""
        notes: dict[str, list[str]] = {}
        for name in care_first(self):
            for note in of(self[name]):
                notes.setdefault(note, []).append(name)
        return [
            note if len(names) == len(self) else f"{', '.join(map(str, names))}: {note}"
            for note, names in notes.items()
        ]

    def _shown(self) -> tuple[pd.DataFrame, list[str]]:
        rows, audits = [], care_first(self)
        for one in audits.values():
            row = {m.removesuffix("_unfairness"): repr(getattr(one, m)) for m in self._measures}
            row["actions"] = ", ".join(f"{a}: {x:.0%}" for a, x in one.action_shares.items())
            rows.append(row | ({"verdict": one.verdict} if one.verdict else {}))
        said = [
            "Means with 90% intervals. A policy's actions are its shares in use.",
            *self._said(lambda one: one.reasons),
        ]
        if taken := self._said(lambda one: one.shortcuts):
            said += ["Shortcuts, which a higher effort= lifts:", *(f"  {x}" for x in taken)]
        return pd.DataFrame(rows, list(audits)), said

    def __repr__(self) -> str:
        table, notes = self._shown()
        return "\n".join([table.to_string(), *notes])

    def _repr_html_(self) -> str:
        table, notes = self._shown()
        return table.to_html() + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def audited(policies: Mapping[str, Policy], context: AuditContext) -> Comparison:
    together: dict[str, Any] = {}
    together |= {x["name"]: Audit(**x, _others=together) for x in measure(policies, context)}
    return Comparison(together)


def in_full(estimate: Estimate) -> dict[str, float]:
    return estimate.summary() | {"mc_error": estimate.mc_error, "simulation_noise": estimate.noise}


def verdict_record(result: AuditResult, reasons: list[str], shortcuts: list[str]) -> dict[str, Any]:
    return {
        "verdict": result.verdict,
        "probability_within": result.probability_within,
        "reasons": reasons,
        "checks": [asdict(check) for check in result.checks],
        "shortcuts": shortcuts,
    }


def provenance_of(context: AuditContext, shortcuts: list[str]) -> dict[str, Any]:
    packages = ("causalrl-scm", "torch", "pyro-ppl", "numpy", "scipy", "pandas", "scikit-learn")
    return {
        "data_sha256": context.data.digest,
        "people": len(context.data),
        "decisions": int(context.data.attended.sum()),
        "method": context.fit.method,
        "draws": len(context.fit.draws),
        "fit_seed": context.fit.seed,
        "seed": context.plan.seed,
        "effort": context.plan.effort,
        **(asdict(context.goal) if context.acts else {}),
        "tolerance": context.tolerance,
        "probability": context.required,
        "shortcuts": shortcuts,
        "versions": {package: metadata.version(package) for package in packages},
    }


def written(page: str, path: Path | None) -> str:
    if path is not None:
        with atomic(path) as temporary:
            temporary.write_text(page, encoding="utf-8")
    return page


def _decision_of(data: Trajectories, person: Any, time: Any) -> tuple[Trajectories, int]:
    """One person's records, and the step of the decision that is asked about."""
    if isinstance(person, pd.Series | Mapping):
        person = pd.DataFrame([dict(person)])
    if isinstance(person, pd.DataFrame):
        data = histories(as_long(person, data.schema), data.schema)[0]
        if len(data) != 1:
            raise DataError(f"The table must hold one person's rows, but holds {len(data):,}.")
        due = data.present[0, : data.schema.horizon if data.schema.finite else None]
    else:
        due = (data := records_of(data, person)).attended[0]
    clock, times = data.schema.clock, data.times[0, : len(due)]
    if time is None and due.any():
        return data, int(np.flatnonzero(due)[-1])
    if time is not None:
        asked = np.array([clock.read_one(time)])
        if clock.window:  # A visit's own time stands for its window.
            asked = data.start + clock.count(data.start, asked)[0] * clock.step
        for step in np.flatnonzero(due & np.isclose(times, asked, 0, 1e-6)):
            return data, int(step)
    others = ", ".join(time_name(data.schema, x) for x in times[due][:12])
    raise DataError(
        f"This person faced no decision at {time!r}. Their first were at {others}."
        if due.any()
        else "This person faced no decision."
    )
