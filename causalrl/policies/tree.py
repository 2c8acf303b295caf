"""A short decision tree as a policy, in the columns' own names and units."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Schema
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.schema import STAGE
from causalrl.engine.layers import restricted
from causalrl.errors import listing
from causalrl.policies.fair_states import FairStates
from causalrl.policies.protocol import CodedPolicy
from causalrl.policies.serving.gate import Gate, reads_the_past
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.source import Source
from causalrl.policies.splits import Known, in_words
from causalrl.policies.tree_view import View
from causalrl.policies.visit import Memory, Visit


@dataclass(frozen=True)
class Leaf:
    path: Sequence[Condition]
    probabilities: Sequence[float]
    """The imitated policy's mean probabilities here."""
    certain: bool
    """Whether it takes the likeliest of them that is allowed, and does not draw from them."""
    share: float = 0.0
    agreement: float = 1.0
    used: int = 1
    """How many of the likeliest actions it came to take, as others were not allowed."""

    def answer(self, choices: np.ndarray) -> np.ndarray:
        probabilities = restricted(np.array(self.probabilities), choices)
        best = probabilities == probabilities.max(1, keepdims=True)
        return best / best.sum(1, keepdims=True) if self.certain else probabilities


def agreement_of(leaves: Sequence[Leaf]) -> float:
    return float(sum(leaf.share * leaf.agreement for leaf in leaves))


def inside(path: Sequence[Condition], known: Known) -> Any:
    return holds(("and", *path), known) if path else slice(None)


@dataclass(frozen=True, eq=False, repr=False)
class Tree(CodedPolicy):
    """A `Policy` that is a few rules. Printing it shows them."""

    schema: Schema = field()
    _leaves: Sequence[Leaf] = field()
    _view: View = field()
    _training_range: TrainingRange | None = None
    _source: Source | None = None

    @property
    def _fair(self) -> FairStates | None:
        return self._view.fair

    @property
    def replays(self) -> int:
        return self._fair.particles if self._fair else 0

    @property
    def _depth(self) -> int:
        """That of a balanced tree with as many leaves."""
        return max((len(self._leaves) - 1).bit_length(), 1)

    @property
    def agreement(self) -> float:
        """The share of the decisions that it was grown from at which it does as the policy did.
        Where either gives chances, it is one minus their total variation."""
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
        return variables_of(*(part for leaf in self._leaves for part in leaf.path))

    def _serving_gate(self) -> Gate:
        schema = self.schema
        paths = (part for leaf in self._leaves for part in leaf.path)
        return Gate(
            schema,
            self._training_range,
            remembers=bool(self._fair) or reads_the_past(schema, *paths),
            carried=self._view.typical,
            horizon=schema.horizon if schema.finite else None,
            model=self._fair.frozen.model if self._fair else None,
        )

    @property
    def _mark(self) -> str:
        return f"Tree {self._fair.digest if self._fair else sorted(self._view.typical)}"

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        sample, memory = self._view.read(visit, memory)
        assert sample.known is not None
        shape = sample.features.shape[1:]
        choices = np.broadcast_to(visit.choices, (*shape, len(self.schema.actions)))
        table = np.zeros(choices.shape)
        for leaf in self._leaves:
            rows = inside(leaf.path, sample.known) if leaf.path else np.ones(shape, bool)
            table[rows] = leaf.answer(choices[rows])
        return sample.average(np.moveaxis(table, -1, 0)).T, memory

    def _where(self, leaf: Leaf) -> str:
        parts = [in_words(self.schema, part) for part in leaf.path]
        for k, (before, part) in enumerate(pairwise(leaf.path), 1):
            if (*before[:2], part[0]) != (">=", part[1], "<"):
                continue
            if part[1] == STAGE and part[2] == before[2] + 1:
                parts[k - 1 : k + 1] = f"the step is {before[2]:g}", ""
            elif tuple(before) != (">=", STAGE, 1):
                parts[k] = f"below {part[2]:.15g}"
        where = " and ".join(filter(None, parts)) or "always"
        if variables_of(*leaf.path) & self._view.moved:
            world, names = self._view.world, self.schema.world_names
            if world is None:
                return f"{where}, on average had the person been in each group"
            return f"{where}, had the person been in group {names[world]!r}"
        return where

    def _choice(self, leaf: Leaf) -> str:
        names = [listing([action]) for action in self.schema.actions]
        ranked = [k for k in np.argsort(leaf.probabilities)[::-1] if leaf.probabilities[k] >= 0.005]
        if not leaf.certain:
            return " or ".join(f"{names[k]} ({leaf.probabilities[k]:.0%})" for k in ranked)
        return ", or if that is not allowed ".join(names[k] for k in ranked[: leaf.used])

    def __repr__(self) -> str:
        lines = [
            f"A decision tree, which agrees with its policy at {self.agreement:.1%} of decisions"
        ]
        lines += [
            f"  {'' if row.where == 'always' else 'if '}{row.where}: choose {row.choice} "
            f"[{row.share:.0%} of decisions]"
            for row in self.rules.itertuples()
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
