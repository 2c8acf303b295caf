"""What the audits of a policy and of a score have in common: a verdict, and its grounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.shortcuts import ledger
from causalrl.auditing.context import AuditContext
from causalrl.auditing.evidence import shown_by_records
from causalrl.auditing.verdict import Figures, Ruling, ruling
from causalrl.errors import listing
from causalrl.evaluation.attribution import Attribution, attribution
from causalrl.evaluation.checks.check import Check
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import Logged
from causalrl.policies.protocol import Policy


def summarised(draws: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """A row for each column of draws."""
    return pd.DataFrame([Estimate(column).summary() for column in draws.T], index)


@dataclass(frozen=True, eq=False, repr=False)
class AuditResult:
    """Tables give means and 90% intervals."""

    context: AuditContext
    checks: Sequence[Check]
    unfairness: Estimate
    """Logged unfairness: on the audited people's own histories."""
    _asked: Policy = field(repr=False)
    """What answered in every draw's worlds."""
    _logged: Logged = field(repr=False)
    _taken: Sequence[str] = field(repr=False)

    @property
    def _figures(self) -> Figures:
        """Those to which the tolerance applies."""
        return {"logged": self.unfairness}

    @property
    def _decider(self) -> Policy:
        """What makes the decisions whose unfairness is judged."""
        return self._asked

    @property
    def _alike(self) -> bool:
        """Whether everyone got the same answer at each step."""
        raise NotImplementedError

    @cached_property
    def _evidence(self) -> str:
        context = self.context
        assert context.standard is not None
        with one_thread():
            model = context.fit.centre.model
            return shown_by_records(self._decider, model, context.data, context.standard)

    def _ruling_on(self, figures: Figures) -> Ruling | None:
        """The ruling that these figures would get, with this audit's checks."""
        if (standard := self.context.standard) is None:
            return None
        return ruling(standard, figures, self.checks, lambda: self._evidence, alike=self._alike)

    @cached_property
    def _ruling(self) -> Ruling | None:
        return self._ruling_on(self._figures)

    @property
    def probability_within(self) -> float | None:
        """The posterior probability that unfairness is at most the tolerance. For a policy it is
        the lesser of logged and deployed unfairness's."""
        return self._ruling.probability if self._ruling else None

    @property
    def verdict(self) -> str | None:
        """'pass', 'fail' or 'inconclusive'; None without a tolerance."""
        return self._ruling.verdict if self._ruling else None

    @property
    def _grounds(self) -> list[str]:
        said = []
        if found := self._ruling:
            others = [(kind, x) for kind, x in found.probabilities.items() if kind != found.figure]
            subject = f"{found.figure.capitalize()} unfairness" if others else "Unfairness"
            rest = "".join(f", and {kind} unfairness with {x:.2f}" for kind, x in others)
            said.append(
                f"{subject} is at most {self.context.tolerance:g} with probability "
                f"{found.probability:.2f}{rest}; a pass needs {self.context.required:g}"
                f"{' for both' * len(others)}."
            )
            said += [found.remark] * bool(found.remark)
        for check in self.checks:
            if check.outcome != "passed":
                how = "failed" if check.outcome == "failed" else "had too little data to tell"
                said.append(
                    f"The check '{check.name}' {how}. {check.finding} {check.advice}".strip()
                )
        if confounders := self.context.fit.centre.model.graph.confounders:
            said.append(
                f"The model declares {listing(confounders, 30)} a confounder, so differences "
                "between the groups that come of it are not counted as unfair."
            )
        return said

    def _cut_short(self, training: Sequence[str], own: Sequence[str]) -> list[str]:
        later = self._parts[1] if "_parts" in vars(self) else ()
        own = [*self.context.groundwork.shortcuts, *self._taken, *own, *later]
        calls: Mapping = {"fit": self.context.fit.shortcuts, "fqi": training, "audit": own}
        return [
            f"In {call}, {words[0].lower()}{words[1:]}"
            for call, some in calls.items()
            for words in dict.fromkeys(some)
        ]

    @property
    def _worlds(self) -> tuple:
        return self.context.data.schema.world_names

    @property
    def by_pair(self) -> pd.DataFrame:
        """Logged unfairness, or a score's shift, for each pair of worlds."""
        index = pd.MultiIndex.from_tuples(combinations(self._worlds, 2), names=["world", "other"])
        return summarised(self._logged.pairs, index)

    @property
    def _worst_pair(self) -> tuple:
        return list(combinations(self._worlds, 2))[self._logged.pairs.mean(0).argmax()]

    @property
    def _between(self) -> str:
        one, other = self._worst_pair
        return f"{one!r} and {other!r}" + ", or whichever two differ most" * (len(self._worlds) > 2)

    @cached_property
    def _parts(self) -> tuple[Attribution, list[str]]:
        context = self.context
        given = self._logged.pairs, context.fit.audited, context.data, context.plan
        with ledger(context.plan.effort) as taken:
            return attribution(self._asked, *given), taken

    @property
    def by_variable(self) -> pd.DataFrame:
        """Logged unfairness, or a score's shift, shared among the attributes, covariates and
        states. The parts add up to it, and one that offsets the others is negative. They are
        computed when first asked for."""
        parts = self._parts[0].parts
        return summarised(np.transpose([*parts.values()]), pd.Index(parts, name="variable"))

    @property
    def by_path(self) -> pd.DataFrame:
        """The same in two parts: `direct`, from the attributes themselves, and `indirect`, through
        the states and covariates. `alone` is how much there would be with that path alone, and
        has an interval of its own."""
        found, first = self._parts[0], len(self.context.data.schema.sensitive)
        parts = np.add.reduceat([*found.parts.values()], [0, first]).T
        table = summarised(parts, pd.Index(["direct", "indirect"], name="path"))
        alone = summarised(found.alone * self._logged.dilution, table.index)
        return table.assign(alone=alone["mean"], alone_lower=alone.lower, alone_upper=alone.upper)

    @property
    def by_person(self) -> pd.DataFrame:
        """Each person's expected share of changed decisions, or shift in a score, in the world
        that changes most."""
        data, people, names = self.context.data, self._logged.people, np.array(self._worlds, object)
        foreign = np.where(np.arange(len(names)) == data.world[:, None], -1, np.nan_to_num(people))
        columns = {
            "group": names[data.world],
            "world": names[foreign.argmax(1)],
            "unfairness": people.max(1),
        }
        table = pd.DataFrame(columns, pd.Index(data.ids, name=data.schema.id))
        return table.sort_values("unfairness", ascending=False, kind="stable")

    @property
    def predictions(self) -> pd.DataFrame:
        """The table behind the check of predictions: by node, group and step."""
        return self.context.groundwork.predictions.copy()
