"""A short decision tree as a policy, in the columns' own names and units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.display import html_table
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.schema import STAGE
from causalrl.engine.actions import restricted
from causalrl.errors import listing
from causalrl.policies.fair_states import FairStates
from causalrl.policies.learnt import LearntPolicy
from causalrl.policies.serving.gate import Gate, reads_the_past
from causalrl.policies.splits import Known, in_words
from causalrl.policies.tree_view import View
from causalrl.policies.visit import Answer, Memory, Visit
from causalrl.storage.fields import saved_as


@saved_as("path chances=probabilities certain share agreement used")
@dataclass(frozen=True)
class Leaf:
    """One rule of a tree."""

    path: Sequence[Condition]
    """The conditions that all hold here."""
    probabilities: Sequence[float]
    """The imitated policy's mean probabilities here."""
    certain: bool
    """Whether it takes the likeliest of them that is allowed, and does not draw from them."""
    share: float = 0.0
    """Its share of the decisions that the tree was grown from."""
    agreement: float = 1.0
    """One minus the mean total variation from the imitated policy, at those decisions."""
    used: int = 1
    """How many of the likeliest actions it came to take, as others were not allowed."""

    def answer(self, choices: np.ndarray) -> np.ndarray:
        """The probabilities of rows in which these actions are allowed. Both are (..., action)."""
        probabilities = restricted(np.array(self.probabilities), choices)
        best = probabilities == probabilities.max(-1, keepdims=True)
        return best / best.sum(-1, keepdims=True) if self.certain else probabilities


def agreement_of(leaves: Sequence[Leaf]) -> float:
    """The leaves' agreement with the imitated policy, weighted by their shares."""
    return float(sum(leaf.share * leaf.agreement for leaf in leaves))


def inside(path: Sequence[Condition], known: Known) -> Any:
    """An index of the rows in which all of a path's conditions hold."""
    return holds(("and", *path), known) if path else slice(None)


@saved_as("leaves=_leaves *=_view", _leaves=Leaf, _view=View)
@dataclass(frozen=True, eq=False)
class Tree(LearntPolicy):
    """A `Policy` that is a few rules. Printing it shows them."""

    _leaves: Sequence[Leaf]
    _view: View

    _user_code = ""

    @property
    def _fair(self) -> FairStates | None:
        return self._view.fair

    @property
    def _depth(self) -> int:
        """The depth of a balanced tree with as many leaves."""
        return max((len(self._leaves) - 1).bit_length(), 1)

    @property
    def agreement(self) -> float:
        """The share of the decisions that it was grown from at which it does as the policy did.
        Where either gives chances, it is one minus their total variation. Doses agree within the
        margin."""
        return agreement_of(self._leaves)

    @property
    def rules(self) -> pd.DataFrame:
        """A row for each leaf: `where` it applies, its `choice`, its `share` of the decisions,
        and its `agreement` with the policy."""
        rows = [
            (self._where(leaf), self._choice(leaf), leaf.share, leaf.agreement)
            for leaf in self._leaves
        ]
        return pd.DataFrame(rows, columns=["where", "choice", "share", "agreement"])

    @property
    def _read(self) -> set[str]:
        """The variables that the rules read."""
        return variables_of(*(condition for leaf in self._leaves for condition in leaf.path))

    def _serving_gate(self) -> Gate:
        return self._gate(
            remembers=bool(self._fair) or reads_the_past(self.schema, self._read),
            carried=self._view.typical,
            horizon=self.schema.horizon if self.schema.finite else None,
        )

    @cached_property
    def _mark(self) -> str:
        return f"Tree {self._digest() if self._fair else sorted(self._view.typical)}"

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        sample, memory = self._view.read(visit, memory)
        choices = np.tile(visit.choices, (sample.features.shape[1], 1, 1))
        table = np.zeros(choices.shape)  # (particle, person, action)
        for leaf in self._leaves:
            rows = inside(leaf.path, sample.known)
            table[rows] = leaf.answer(choices[rows])
        return sample.average(table.transpose(2, 0, 1)).T, memory

    def _where(self, leaf: Leaf) -> str:
        """A leaf's conditions in words."""
        clauses = [in_words(self.schema, condition) for condition in leaf.path]
        for k, (lower, upper) in enumerate(pairwise(leaf.path), 1):
            # Two bounds on one variable make one clause.
            if (*lower[:2], upper[0]) != (">=", upper[1], "<"):
                continue
            if upper[1] == STAGE and upper[2] == lower[2] + 1:
                clauses[k - 1] = f"the step is {lower[2]:g}"
                clauses[k] = ""
            elif lower != (">=", STAGE, 1):
                clauses[k] = f"below {upper[2]:.15g}"
        where = " and ".join(filter(None, clauses)) or "always"
        if not variables_of(*leaf.path) & self._view.moved:
            return where
        if self._view.world is None:
            return f"{where}, on average had the person been in each group"
        return (
            f"{where}, had the person been in group {self.schema.world_names[self._view.world]!r}"
        )

    def _choice(self, leaf: Leaf) -> str:
        """A leaf's actions in words, the likeliest first, less those that would print as 0%."""
        names = [listing([action]) for action in self.schema.actions]
        ranked = [k for k in np.argsort(leaf.probabilities)[::-1] if leaf.probabilities[k] >= 0.005]
        if not leaf.certain:
            return " or ".join(f"{names[k]} ({leaf.probabilities[k]:.0%})" for k in ranked)
        return ", or if that is not allowed ".join(names[k] for k in ranked[: leaf.used])

    def _display_title(self) -> str:
        return f"A decision tree, which agrees with its policy at {self.agreement:.1%} of decisions"

    def __repr__(self) -> str:
        text = self._display_title()
        for where, choice, share, _ in self.rules.to_numpy():
            condition = where if where == "always" else f"if {where}"
            text += f"\n  {condition}: choose {choice} [{share:.0%} of decisions]"
        if self.certificate is not None:
            text += f"\nCertificate: {self.certificate._promise()}"
        return text

    def _repr_html_(self) -> str:
        rows = [
            (where, choice, f"{share:.0%}", f"{agreement:.0%}")
            for where, choice, share, agreement in self.rules.to_numpy()
        ]
        columns = "Where", "Choose", "Share of decisions", "Agreement"
        rules = html_table(self._display_title(), rows, columns)
        if self.certificate is None:
            return rules
        return rules + html_table("", [("Certificate", self.certificate._promise())])
