"""How the real groups fare under an audited policy or score: their metrics, and the gap's parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causalrl.auditing.context import AuditContext
from causalrl.errors import CausalRLError, listing, require_among
from causalrl.evaluation.checks.check import Decisions
from causalrl.evaluation.decomposition.disparity import disparity
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.observed.group_metrics import Partition, group_metrics
from causalrl.policies.protocol import Policy, labels_of
from causalrl.policies.rules import ConstantPolicy


@dataclass(frozen=True, eq=False)
class GroupComparison:
    """What one decider chose on the records, for comparing different people."""

    context: AuditContext
    decider: Policy
    decisions: Decisions
    """With what the decider chose or, for the logged care, what was recorded."""

    @property
    def labels(self) -> tuple:
        """What the decider chooses among. Of two, the second is the positive one."""
        return labels_of(self.decider, self.context.data.schema)

    @property
    def peopled(self) -> list:
        """The names of the groups that have a decision."""
        groups = np.unique(self.decisions.group[self.decisions.chosen.any(1)])
        return [self.context.data.schema.world_names[group] for group in groups]

    def metrics(self, groups: Sequence[Partition]) -> pd.DataFrame:
        """The group metrics, under a heading that names the positive decision."""
        chosen = self.decisions.chosen
        # Any other policy that gave everyone one answer may have met too few people to show more.
        constant = isinstance(self.decider, ConstantPolicy) and not np.ptp(chosen, 0).any()
        table = group_metrics(self.decisions, self.labels, constant, groups, self.context.plan.seed)
        if len(self.labels) == 2 and self.decisions.doses is None:
            table.columns.name = f"positive: {self.labels[1]}"
        return table

    def disparity(self, first: Any, second: Any, action: Any) -> tuple[dict[str, Estimate], str]:
        """The second group's share of an action less the first's, its parts, and a heading."""
        context = self.context
        names = context.data.schema.world_names
        for name in first, second:
            require_among(name, self.peopled, "There is no audited group")
        if context.picked_by_effects:
            raise CausalRLError(
                f"These people were picked by {listing(context.picked_by_effects)}, which the "
                "group moves, and that picking would pass for confounding. Ask for the disparity "
                "among everyone, or pick by covariates."
            )
        if context.data.schema.graded:
            raise CausalRLError(
                f"A disparity is between two groups, and {listing(context.data.schema.graded)} is "
                "numeric. See by_path, or cut it into bands."
            )
        if first == second:
            raise CausalRLError(f"A disparity is between two groups, but both are {first!r}.")
        pair = names.index(first), names.index(second)
        measure = partial(
            disparity,
            self.decider,
            self.decisions,
            pair,
            draws=context.fit.audited,
            plan=context.plan,
        )
        if self.decisions.doses is not None:
            if action is not None:
                raise CausalRLError(
                    "For a numeric action the gap is in the mean dose. Leave out action=."
                )
            return measure(None), f"mean {context.data.schema.action}: {second} less {first}"
        if action is None and len(self.labels) != 2:
            raise CausalRLError(
                f"Of the actions {listing(self.labels, 30)}, none is the positive one. Name one, "
                f"as in disparity_between({first!r}, {second!r}, action={self.labels[-1]!r})."
            )
        if action is None:
            action = self.labels[1]
        require_among(action, self.labels, "There is no action")
        k = self.labels.index(action)
        return measure(k), f"share of {self.labels[k]}: {second} less {first}"
