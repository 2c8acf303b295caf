"""What the audits of a policy and of a score have in common: a verdict, and who is affected."""

from __future__ import annotations

import html
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from causalrl.auditing.context import AuditContext
from causalrl.auditing.coupling import coupled_edges, least_floor
from causalrl.auditing.evidence import reads_group, shown_by_records
from causalrl.auditing.groups import GroupComparison
from causalrl.auditing.verdict import Figures, Ruling
from causalrl.data import Schema
from causalrl.errors import CausalRLError
from causalrl.evaluation.checks.check import Check, Checks, Decisions
from causalrl.evaluation.decomposition.attribution import attribution
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import Logged
from causalrl.evaluation.observed.group_metrics import partitions
from causalrl.policies.protocol import Policy


def table_of(estimates: dict, name: Any = None) -> pd.DataFrame:
    """A row with the mean and the 90% interval of each `Estimate`, in an index of this name."""
    rows = [estimate.summary() for estimate in estimates.values()]
    return pd.DataFrame(rows, pd.Index(list(estimates), name=name))


def summarised(draws: np.ndarray, labels: Iterable, name: Any) -> pd.DataFrame:
    """The `table_of` some draws, (draw, label)."""
    return table_of(dict(zip(labels, map(Estimate, draws.T), strict=True)), name)


class Printed:
    """A result that shows as sentences and tables, in a console and in a notebook."""

    def _shown(self) -> list:
        """The sentences and the DataFrames, in order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(x if isinstance(x, str) else x.to_string() for x in self._shown())

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{html.escape(x)}</p>" if isinstance(x, str) else x.to_html() for x in self._shown()
        )


@dataclass(frozen=True, eq=False, repr=False)
class AuditResult(Printed):
    """The figures, checks and verdict of one audit. Tables give means and 90% intervals."""

    context: AuditContext
    checks: tuple[Check, ...]
    """A tuple, which prints as a table."""
    unfairness: Estimate
    """Logged unfairness: on the audited people's own histories."""
    _asked: Policy
    """What answered in every draw's worlds."""
    _decider: Policy
    """What makes the decisions whose unfairness is judged. For a score it is its threshold."""
    _alike: bool
    """Whether everyone got the same answer at each step."""
    _logged: Logged
    _taken: list[str]
    """The shortcuts of this audit's own passes. Those that run when first asked for add theirs."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "checks", Checks(self.checks))

    @property
    def _schema(self) -> Schema:
        return self.context.data.schema

    @property
    def _figures(self) -> Figures:
        """The figures to which the tolerance applies."""
        return {"logged": self.unfairness}

    @property
    def _coupled_edges(self) -> list[tuple[str, str]]:
        """The permitted edges that make even the floor rest on the coupling."""
        return coupled_edges(self.context.fit.posterior_mean.model)

    @cached_property
    def unfairness_floor(self) -> Estimate:
        """The total variation between the worlds' action shares, step by step. It is never above
        `unfairness`, and does not rest on how a person's noise is shared between worlds."""
        return least_floor(self.context, self._asked, self._logged.floor)

    def _remeasured(self, kind: str, **changes: Any) -> Estimate:
        """One of the `_figures` again, under other draws or a changed plan."""
        return self.context.measure(kind, [self._asked], **changes)[0].unfairness

    @cached_property
    def _evidence(self) -> str:
        """How the records show a failure without the model, or nothing if they do not."""
        context = self.context
        assert context.standard
        model = context.fit.posterior_mean.model
        return shown_by_records(
            self._decider,
            model,
            context.data,
            context.standard,
            picked=bool(context.picked_by_effects),
        )

    def _ruling_on(self, figures: Figures) -> Ruling | None:
        """The ruling that these figures would get, with this audit's checks."""
        standard = self.context.standard
        floor = None if self._coupled_edges else lambda: self.unfairness_floor
        return standard and standard.ruling(
            figures, self.checks, lambda: self._evidence, self._alike, floor
        )

    @cached_property
    def _ruling(self) -> Ruling | None:
        return self._ruling_on(self._figures)

    @property
    def probability_within(self) -> float | None:
        """The posterior probability that unfairness is at most the tolerance. For a policy it is
        the lesser of logged and deployed unfairness's."""
        return self._ruling and self._ruling.probability

    @property
    def verdict(self) -> str | None:
        """'pass', 'fail' or 'inconclusive'; None without a tolerance."""
        return self._ruling and self._ruling.verdict

    @property
    def _own_shortcuts(self) -> list[str]:
        return self._taken

    @property
    def shortcuts(self) -> list[str]:
        """The work that was cut short. Each names the call whose `effort` lifts the limit."""
        by_call = {
            "fit": self.context.fit.shortcuts,
            "fqi": self._asked.shortcuts,
            "audit": [*self.context.checked.shortcuts, *self._own_shortcuts],
        }
        return [
            f"In {call}, {words[0].lower()}{words[1:]}"
            for call in by_call
            for words in dict.fromkeys(by_call[call])
        ]

    @property
    def by_pair(self) -> pd.DataFrame:
        """Logged unfairness, or a score's shift, for each pair of worlds. A dose has its `shift`
        beside it."""
        pairs = combinations(self._schema.world_names, 2)
        table = summarised(self._logged.pairs, pairs, ("world", "other"))
        if self._logged.shifts is not None:
            shifts = summarised(self._logged.shifts, table.index, table.index.names)
            table[["shift", "shift_lower", "shift_upper"]] = shifts
        return table

    @property
    def _worst_pair(self) -> tuple:
        return list(combinations(self._schema.world_names, 2))[self._shared.mean(0).argmax()]

    @property
    def _shared(self) -> np.ndarray:
        """What is shared among the variables, by pair of worlds: for a dose, its shift."""
        return self._logged.pairs if self._logged.shifts is None else self._logged.shifts

    @cached_property
    def _attribution(self) -> tuple:
        context = self.context
        with context.noting(self._taken):
            return attribution(
                self._asked, self._shared, context.fit.audited, context.data, context.plan
            )

    @property
    def by_variable(self) -> pd.DataFrame:
        """Logged unfairness, or a score's or a dose's shift, shared among the attributes,
        covariates and states. The parts add up to it, and one that offsets the others is negative.
        They are computed when first asked for."""
        parts, _ = self._attribution
        return table_of({name: Estimate(parts[name]) for name in parts}, "variable")

    @property
    def by_path(self) -> pd.DataFrame:
        """The same in two parts: `direct`, from the attributes themselves, and `indirect`, through
        the states and covariates. `alone` is how much there would be with that path alone, and
        has an interval of its own."""
        parts, alone = self._attribution
        paths = np.split([*parts.values()], [len(self._schema.sensitive)])
        table = summarised(
            np.transpose([path.sum(0) for path in paths]), ["direct", "indirect"], "path"
        )
        table[["alone", "alone_lower", "alone_upper"]] = summarised(
            alone * self._logged.dilution, table.index, "path"
        )
        return table

    @property
    def by_person(self) -> pd.DataFrame:
        """Each person's expected share of changed decisions, or shift in a score, in the world
        that changes most."""
        data = self.context.data
        names = np.array(data.schema.world_names, object)
        foreign = np.nan_to_num(self._logged.people)
        if not data.schema.graded:
            foreign[np.arange(len(data)), data.world] = -1
        columns = {
            "group": names[data.world],
            "world": names[foreign.argmax(1)],
            "unfairness": self._logged.people.max(1),
        }
        table = pd.DataFrame(columns, pd.Index(data.ids, name=data.schema.id))
        return table.sort_values("unfairness", ascending=False, kind="stable")

    @property
    def _decisions(self) -> Decisions:
        """The recorded decisions, with what was decided at each."""
        raise NotImplementedError

    @cached_property
    def _groups(self) -> GroupComparison:
        return GroupComparison(self.context, self._decider, self._decisions)

    @property
    def group_metrics(self) -> pd.DataFrame:
        """Selection rates and impact ratios on the records, by (metric, group). With two actions
        and a 0/1 reward, error rates and precision too. For a dose, its mean.
        With several attributes, the groups are their intersections, and then each one's own levels,
        such as `sex=F`.

        They compare different people, so a gap is not by itself counterfactual unfairness. An
        outcome that the action changes does not measure error.
        """
        return self._groups.metrics(partitions(self.context.data))

    def disparity_between(self, first: Any, second: Any, *, action: Any = None) -> pd.DataFrame:
        """The second group's share of an action on the records, less the first's, in parts that add
        up to that `total`. Of two actions it is by default the second, and of doses the mean.

        `direct` keeps the first group's states, `indirect` then moves them, and `spurious` is the
        rest: what comes of confounders, context and past actions.
        """
        with self.context.noting(self._taken):
            parts, heading = self._groups.disparity(first, second, action)
        return table_of(parts, "part").rename_axis(columns=heading)

    @cached_property
    def _disparity(self) -> pd.DataFrame:
        groups = self._groups.peopled
        if len(groups) < 2:
            raise CausalRLError("A disparity takes two groups, and these people are all in one.")
        return self.disparity_between(*groups[:2])

    @property
    def disparity(self) -> pd.DataFrame:
        """`disparity_between` the first two groups. It is computed when first asked for."""
        return self._disparity.copy()

    @cached_property
    def reads_attributes(self) -> bool | None:
        """Whether it answers differently on the same records if only the attributes change. A fair
        policy may, to allow for what the group does to the states."""
        return reads_group(self._answering, self.context.data)

    @property
    def _answering(self) -> Policy:
        """What can be asked about records, without a draw of the model."""
        return self._asked

    @property
    def predictions(self) -> pd.DataFrame:
        """The table behind the check of predictions: by node, group and step."""
        return self.context.checked.predictions.copy()
