"""The report's comparisons of real groups and of a trial's arms, as far as they may be shown."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from causalrl.auditing.findings import PolicyAudit
from causalrl.auditing.result import AuditResult
from causalrl.constants.work import MAX_REPORT_ARMS, MAX_REPORT_DISPARITIES
from causalrl.evaluation.deployed import Performance
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.observed.group_metrics import (
    IMPACT,
    MEAN_DOSE,
    SELECTION,
    outcomes_of,
    partitions,
)
from causalrl.report.breakdown import Breakdown, Groups, counts, value_for

_MOST_ACTIONS = 6
"""The most actions whose selection rates are tabulated."""

MEANINGS = {
    SELECTION: "of all decisions, the share that were positive",
    IMPACT: "that rate, over the highest group\u2019s",
    "outcome rate": "of all, the share with the outcome",
    "false positive rate": "of those without the outcome, the share that were positive",
    "false negative rate": "of those with the outcome, the share that were not positive",
    "precision": "of the positive, the share with the outcome",
    "false omission rate": "of the rest, the share with the outcome",
}
"""What each group metric is, for a lay reader."""


class GroupTables:
    """An audit's group metrics and disparities, for the groups that are shown."""

    def __init__(self, audit: AuditResult) -> None:
        self.audit = audit
        data = audit.context.data
        self.groups = Groups(data)
        self.labels = audit._groups.labels
        self.decisions = audit._groups.decisions
        chosen = self.decisions.chosen
        self.doses = self.decisions.doses is not None
        """Whether the groups are compared by their mean dose, for which no count is shown."""
        if self.doses:
            self.labels = (MEAN_DOSE,)
            chosen = chosen.sum(1, keepdims=True)
        self.mix = Breakdown(data, counts(data, chosen), self.labels)
        pooled = len(self.mix.pools) < len(self.labels)
        self._secret = np.array([pooled or np.isnan(row).any() for row in self.mix.totals[1:]])
        """For each group, whether its shares of the decisions are withheld."""

    @property
    def has_errors(self) -> bool:
        """Whether error rates are shown. In a trial the outcome is what the action is meant to
        change, and so it is if reading made it from the endings."""
        schema = self.audit.context.data.schema
        treats = schema.randomised or schema.kept or schema.reward in schema.made
        recorded = outcomes_of(self.decisions) is not None
        return len(self.labels) == 2 and recorded and not treats

    def _without_errors(self) -> np.ndarray:
        """For each group, whether a cell of its confusion table is withheld. A blank outcome has
        cells too, or the selection rate would give them back."""
        decisions = self.decisions
        outcomes = outcomes_of(decisions)
        if outcomes is None or not self.has_errors:
            return np.ones(len(self.groups.names), bool)
        kinds = np.c_[outcomes == 0, outcomes == 1, np.isnan(outcomes)]
        cells = (decisions.chosen[:, :, None] * kinds[:, None]).reshape(len(kinds), -1)
        hidden = self.groups.hidden(counts(decisions.data, cells))
        return hidden[1:].any(1) | hidden[0].any() | self._secret

    def metrics(self) -> Iterator[tuple[Any, int, dict[str, Any]]]:
        """Each group's name, its people, and each metric's row, None if it is undefined. A metric
        that is withheld is absent. Each attribute's own levels follow, unless they would give back
        a figure of an intersection."""
        groups = self.groups
        without_errors = self._without_errors()
        shown = [dict(zip(groups.names, groups.members, strict=True))]
        secrets = [*zip(self._secret, without_errors, strict=True)]
        if not self._secret.any() and max(map(len, groups.worlds)) == 1:
            shown += partitions(self.audit.context.data)[1:]
        table = self.audit._groups.metrics(shown)
        rows = dict(zip(table.index, table.to_dict("records"), strict=True))
        members = (row for partition in shown for row in partition.items() if row[1].any())
        secret_of = dict(zip(groups.names, secrets, strict=True))
        for name, people in members:
            no_shares, no_errors = secret_of.get(name, (False, without_errors.any()))
            withheld = dict.fromkeys(MEANINGS, no_errors)
            # A ratio would give back the highest rate.
            withheld |= {SELECTION: no_shares, IMPACT: self._secret.any()}
            figures = {
                x: rows.get((x, name)) for x in self.columns if not withheld.get(x, no_shares)
            }
            yield name, int(people.sum()), figures

    @cached_property
    def rows(self) -> list[tuple[Any, int, dict[str, Any]]]:
        """The `metrics`, or none if they have one group or too many actions to tabulate."""
        rows = list(self.metrics()) if len(self.labels) <= _MOST_ACTIONS else []
        return rows if len(rows) > 1 else []

    @property
    def columns(self) -> list[str]:
        """The metrics that are shown."""
        if self.doses:
            return [MEAN_DOSE]
        if len(self.labels) != 2:
            return [f"{SELECTION}: {label}" for label in self.labels]
        return list(MEANINGS)[: None if self.has_errors else 2]

    def disparities(self) -> Iterator[tuple[Any, Any, pd.DataFrame]]:
        """Pairs of groups, with their disparity. Of more than two, the largest is held against each
        of the next few."""
        groups = self.groups
        peopled = self.audit._groups.peopled
        sizes = {
            name: members.sum()
            for name, worlds, members, secret in zip(
                groups.names, groups.worlds, groups.members, self._secret, strict=True
            )
            if len(worlds) == 1 and name in peopled and not secret
        }
        context = self.audit.context
        split = len(self.labels) == 2 or self.doses
        if not split or len(sizes) < 2 or context.picked_by_effects or context.data.schema.graded:
            return
        first, *others = sorted(sizes, key=lambda x: -sizes[x]) if len(peopled) > 2 else sizes
        for second in others[:MAX_REPORT_DISPARITIES]:
            yield first, second, self.audit.disparity_between(first, second)


def arms_of(audit: PolicyAudit) -> dict[Any, Performance]:
    """What each action would bring if everyone got it, if the study is a trial of a few."""
    schema = audit.context.data.schema
    is_trial = schema.randomised or schema.kept
    if not (audit.value and is_trial and 2 <= len(schema.actions) <= MAX_REPORT_ARMS):
        return {}
    constants = np.eye(len(schema.actions))
    return {
        x: audit.context.constant(*row) for x, row in zip(schema.actions, constants, strict=True)
    }


def effects(audit: PolicyAudit) -> Iterator[tuple[Any, Any, list[Estimate | None]]]:
    """For each pair of arms, the better one, the other, and their difference in value: for
    everyone, and then for each group that is shown."""
    data = audit.context.data
    arms = arms_of(audit)
    shown = Groups(data).worlds
    ranked = sorted(arms, key=lambda action: -data.schema.sign * arms[action].value.mean)
    for better, worse in combinations(ranked, 2):
        one = arms[better]
        other = arms[worse]
        gaps = {k: one.group_values[k] - other.group_values[k] for k in one.group_values}
        by_group = [value_for(gaps, data, worlds) for worlds in shown]
        yield better, worse, [one.value - other.value, *by_group]
