"""The results of audits, as users hold them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from causalrl._runtime.names import apart
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.api.plain import in_full, provenance_of, records_of, verdict_record
from causalrl.api.posterior import (
    Posterior,
    accept,
    fit_of,
    population,
    require_draws,
    require_tails,
)
from causalrl.auditing import advantages, sensitivity, story
from causalrl.auditing.context import AuditContext
from causalrl.auditing.findings import (
    PolicyAudit,
    behaviour_first,
    is_behaviour,
    subject_of,
    value_of,
)
from causalrl.auditing.passes import audit_policies
from causalrl.auditing.result import Printed, table_of
from causalrl.auditing.sensitivity import Sensitivity
from causalrl.data import Trajectories, atomic, histories
from causalrl.data.ingest.codes import Real
from causalrl.data.ingest.grid import time_name
from causalrl.data.ingest.wide import as_long
from causalrl.data.subgroup import Subgroup
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.evaluation.checks.check import Checks
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.labelled.decisions import decisions
from causalrl.evaluation.plan import Plan
from causalrl.model.admissible import check_records
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.serving.request import Request
from causalrl.report import reasons, summary
from causalrl.report.reasons import Reason

Path = str | os.PathLike[str]

CARE = "logged care"
"""The name under which the behaviour policy is audited, if the user gave it none."""

_MEASURES = "unfairness", "deployed_unfairness", "shift", "value"


class Audit(PolicyAudit):
    """One policy's unfairness and value, who is affected, the model's checks, and a verdict."""

    @property
    def reasons(self) -> list[str]:
        """The verdict's grounds, and anything else that a reader must not miss."""
        return list(map(str, self._reasons))

    @cached_property
    def _reasons(self) -> list[Reason]:
        return list(reasons.of_policy(self))

    @property
    def _notes(self) -> list[str]:
        return list(map(str, reasons.notes(self)))

    @one_thread()
    def decisions(self, draws: int | None = None) -> xr.DataArray:
        """The policy's action probabilities on the recorded histories, with dims (draw, world, id,
        time, action). They are NaN where there was no decision.

        `draws` keeps only so many, or repeats them with fresh noise. The worlds are those that
        `Posterior.counterfactuals` gives for the same `draws` and the audit's seed. The coordinate
        `own_world` is each person's group, and `weight` is any sampling weight.
        """
        context = self.context
        audited = context.fit.audited
        if draws is not None:
            require_draws(draws)
            chosen = np.linspace(0, len(audited), draws, endpoint=False).astype(int)
            audited = audited.take(chosen)
        rng = stream(context.plan.seed, Stream.COUNTERFACTUALS)
        return decisions(self._asked, audited, context.data, rng)

    @one_thread()
    def story(self, person: Any) -> pd.DataFrame:
        """One person's history in every world, and what the policy would do in each.

        States are posterior means, or the likeliest labels. `p(action)`, or the `mean dose`, is
        averaged over draws.
        """
        return story.story(self, person)

    @one_thread()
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
        if isinstance(person, pd.Series | Mapping):
            person = pd.DataFrame([dict(person)])
        records, step = _decision_of(self.context.data, person, time)
        check_records(self.context.fit.posterior_mean.model, records)
        if isinstance(person, pd.DataFrame) and self.policy.schema == records.schema:
            request = Request.of(records.schema, first_visit, real)
            self.policy._serving_gate().admit_records(records, request)
        return advantages.advantages(self, records, step)

    def noise_sensitivity(
        self, strengths: Sequence[float] = (0.001, 0.01, 0.05, 0.2)
    ) -> Sensitivity:
        """Logged unfairness, and the verdict, if noise has a correlation of 1 - strength between
        worlds."""
        return sensitivity.unshared_noise(self, strengths)

    def misrecording_sensitivity(
        self, shares: float | Sequence[float] = (0.05, 0.15)
    ) -> Sensitivity:
        """Logged unfairness, and the verdict, if up to these shares of the people who are recorded
        in a group truly belong to another. Each takes some twenty fits of the model."""
        return sensitivity.misrecording(self, np.ravel(shares).tolist())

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
        own = self.context
        audits: dict = {"audited model": self}
        for name, rival in rivals.items():
            fit_of(rival, f"The rival {name!r}")
            among = own.subgroup.text if own.subgroup else None
            context = audit_context(
                rival,
                own.everyone,
                own.plan,
                own.tolerance,
                own.required,
                among,
                lambda _: own.goal,
                self.margin,
            )
            (audits[name],) = audit_policies(Audit, {self.name: self._asked}, context).values()
        return sensitivity.rival_models(audits)

    def to_dict(self) -> dict[str, Any]:
        """The headline figures as plain JSON values. Intervals are 90%. `action_shares` are in use,
        and `demographic_parity` is on the recorded histories."""
        record = in_full(self, *_MEASURES, "unfairness_floor")
        if self._schema.dosed:
            record |= {"margin": self.margin, "mean_dose": self._mean_dose}
        else:
            del record["shift"]
        if self._schema.allowed:
            record["by_source"] = self.by_source.to_dict("index")
        if is_behaviour(self):
            record["by_path"] = self.by_path.to_dict("index")
        return record | {
            "lower_is_better": self._schema.lower_is_better,
            "group_metrics": records_of(self.group_metrics),
            "reads_attributes": self.reads_attributes,
            "optimism": self.optimism,
            "constant": self.constant,
            "action_shares": {str(action): share for action, share in self.action_shares.items()},
            "demographic_parity": self.demographic_parity,
            **verdict_record(self),
        }

    @cached_property
    def _behaviour(self) -> Audit:
        """The audit of the behaviour policy, against which the report sets this one."""
        return audit_policies(Audit, {CARE: LoggedCare()}, self.context)[CARE]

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

    def _shown(self) -> list:
        return Comparison({self.name: self})._shown()


class Comparison(Printed, Mapping[str, Audit]):
    """Audits of several policies on the same draws, by name.

    The report's subject is the first that is not the logged care.
    """

    def __init__(self, audits: Mapping[str, Audit], explained: str | None = None) -> None:
        self._audits = dict(audits)
        self._explained = explained  # Whose reasons are printed, if not the subject's.

    def __getitem__(self, name: str) -> Audit:
        return self._audits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._audits)

    def __len__(self) -> int:
        return len(self._audits)

    @property
    def _estimates(self) -> dict[str, dict]:
        """For each measure that all the audits have, each one's `Estimate` by name."""
        every = {m: {name: getattr(self[name], m) for name in self} for m in _MEASURES}
        return {measure: each for measure, each in every.items() if all(each.values())}

    def table(self) -> pd.DataFrame:
        """A row for each policy, with the means and 90% intervals of unfairness and value."""
        return pd.concat(
            {m: table_of(each, "policy") for m, each in self._estimates.items()}, axis=1
        )

    def difference(self, name: str, other: str) -> pd.DataFrame:
        """One policy minus another, paired by draw, and the probability that it is above zero."""
        unknown = [key for key in (name, other) if key not in self]
        if unknown:
            raise CausalRLError(
                f"No policy is named {listing(unknown)}. Choose from {listing(self, 30)}."
            )
        gaps = {measure: each[name] - each[other] for measure, each in self._estimates.items()}
        above_zero = [1 - gap.probability_at_most(0) for gap in gaps.values()]
        return table_of(gaps).assign(probability_above_zero=above_zero)

    def provenance(self) -> dict[str, Any]:
        """What it takes to reproduce these figures."""
        return provenance_of(self[subject_of(self)].context, self.shortcuts)

    def to_dict(self) -> dict[str, Any]:
        """Each policy's `to_dict`, and the `provenance`."""
        return {"policies": {name: self[name].to_dict() for name in self}, **self.provenance()}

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

        shown = self
        lacking = None
        if not any(map(is_behaviour, self.values())):
            try:
                shown = Comparison({**self, apart(CARE, self): self[subject_of(self)]._behaviour})
            except CausalRLError as error:
                lacking = str(error)
        return written(render(shown, shown.provenance, sensitivity, person, lacking), path)

    @property
    def shortcuts(self) -> list[str]:
        """The audits' shortcuts: each once, after the policies that it is about, unless that is all
        of them."""
        return self._said("shortcuts")

    @property
    def reasons(self) -> list[str]:
        """The audits' reasons, likewise."""
        return self._said("reasons")

    @property
    def checks(self) -> Checks:
        """The subject's checks. Each audit has its own."""
        return Checks(self[subject_of(self)].checks)

    def _said(self, attribute: str) -> list[str]:
        about: dict[str, list[str]] = {}
        for name, audit in behaviour_first(self).items():
            for sentence in getattr(audit, attribute):
                about.setdefault(sentence, []).append(str(name))
        return [
            sentence if len(names) == len(self) else f"{', '.join(names)}: {sentence}"
            for sentence, names in about.items()
        ]

    def _shown(self) -> list:
        name = self._explained or subject_of(self)
        subject = self[name]
        schema = subject._schema
        titles = {"deployed_unfairness": "deployed", "value": f"value ({schema.direction})"}
        rows = {}
        for key, audit in behaviour_first(self).items():
            row = {titles.get(m, m): repr(each[key]) for m, each in self._estimates.items()}
            if schema.dosed:
                row[f"mean {schema.action}"] = f"{audit._mean_dose:.4g}"
            else:
                row["actions"] = ", ".join(f"{a}: {x:.0%}" for a, x in audit.action_shares.items())
            rows[key] = row | ({"verdict": audit.verdict} if audit.verdict else {})
        others = {key: audit for key, audit in self.items() if key != name}
        return [
            *summary.opening(subject, name if others else ""),
            pd.DataFrame(rows).T,
            f"Means with 90% intervals. {summary.meaning(schema)}",
            *summary.closing(subject._reasons, self.shortcuts, others),
        ]


def audit_context(
    posterior: Posterior,
    data: Trajectories,
    plan: Plan,
    tolerance: float | None,
    probability: float,
    among: str | None,
    goal_of: Callable | None = None,
    margin: float | None = None,
) -> AuditContext:
    """Check an audit's options and data, and gather what it measures against.

    `goal_of` gives the `ValueDefinition` for the data once they are accepted. A score has none.
    """
    if not (0 <= (tolerance or 0) <= 1 and 0.5 < probability < 1):
        raise CausalRLError(
            "A tolerance is a share from 0 to 1, and its probability lies between 0.5 and 1."
        )
    if tolerance is not None:
        require_tails(fit_of(posterior), "A verdict")
    fit, data = accept(posterior, data, margin=margin)
    goal = goal_of(data) if goal_of else ValueDefinition(1.0, data.horizon)
    plan = plan.for_people(fit, data)
    subgroup = None if among is None else Subgroup.of(data, among)
    if subgroup:
        data = data.take(subgroup.members)
        plan = replace(plan, population="audited")
    fitted = population(posterior)
    return AuditContext(
        fit, data, goal, plan, tolerance, probability, bool(goal_of), fitted, subgroup
    )


def written(page: str, path: Path | None) -> str:
    """The page, which is first written to the path if there is one."""
    if path is not None:
        with atomic(path) as temporary:
            temporary.write_text(page, encoding="utf-8")
    return page


def _decision_of(data: Trajectories, person: Any, time: Any) -> tuple[Trajectories, int]:
    """One person's records, and the step of the decision that is asked about."""
    if isinstance(person, pd.DataFrame):
        data = histories(as_long(person, data.schema), data.schema)[0]
        if len(data) != 1:
            raise DataError(f"The table must hold one person's rows, but holds {len(data):,}.")
        due = data.present[0, : data.schema.horizon if data.schema.finite else None]
    else:
        data = story.records_of(data, person)
        due = data.attended[0]
    if not due.any():
        raise DataError("This person faced no decision.")
    steps = np.flatnonzero(due)
    if time is None:
        return data, int(steps[-1])
    clock = data.schema.clock
    asked = np.array([clock.read_one(time)])
    if clock.window:  # A visit's own time stands for its window.
        asked = data.start + clock.count(data.start, asked)[0] * clock.step
    times = data.times[0, steps]
    for step in steps[abs(times - asked) <= 1e-6]:
        return data, int(step)
    others = ", ".join(time_name(data.schema, x) for x in times[:12])
    raise DataError(f"This person faced no decision at {time!r}. Their first were at {others}.")
