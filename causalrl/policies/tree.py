"""A short decision tree that imitates a policy, in the columns' own names and units.

scikit-learn grows a regression tree on the policy's probabilities at the recorded decisions
(Breiman et al. 1984). Its cuts are then rounded, and splits that hardly matter are undone.

A fair policy has a cut for each group, yet the group alone says nothing of its decision, so greedy
growth finds the group too late. So trees that begin with such a split compete with it.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from causalrl.counterfactuals.layers import restricted
from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.limits import FEWEST
from causalrl.data.schema import STAGE
from causalrl.errors import listing
from causalrl.policies.familiar import Familiar
from causalrl.policies.gate import Gate, reads_the_past
from causalrl.policies.protocol import CodedPolicy
from causalrl.policies.source import Source
from causalrl.policies.splits import Known, Splits, in_words, levels_of, shortest
from causalrl.policies.visit import Memory, Visit, along_records

_FEWEST, _MOST_ROWS = 10, 50_000  # Decisions in a leaf, and in the search for cuts.
_LOOKAHEAD, _LEVELS = 2, 3  # So many first splits try so many of a label's commonest levels.
_SLACK = 0.005  # The share of a node's decisions that rounding its cut may move, either way.
_PLAINER = 0.05  # Chances must add this much to a leaf's agreement, as one action is plainer.
_SLIGHT = 0.002  # A split must add this much to the agreement.


@dataclass(frozen=True)
class Leaf:
    path: Sequence[Condition]
    chances: Sequence[float]
    """The imitated policy's mean probabilities here."""
    certain: bool
    """Whether it takes the likeliest of them that is allowed, and does not draw from them."""
    share: float = 0.0
    agreement: float = 1.0
    used: int = 1
    """How many of the likeliest actions it came to take, as others were not allowed."""

    def answer(self, choices: np.ndarray) -> np.ndarray:
        chances = restricted(np.array(self.chances), choices)
        best = chances == chances.max(1, keepdims=True)
        return best / best.sum(1, keepdims=True) if self.certain else chances


Grow = Callable[[np.ndarray, list[Condition]], list[Leaf]]
"""From a node's rows and its path to the leaves below it."""


def _agreement(leaves: Sequence[Leaf]) -> float:
    return float(sum(leaf.share * leaf.agreement for leaf in leaves))


def _inside(path: Sequence[Condition], known: Known) -> Any:
    return holds(("and", *path), known) if path else slice(None)


def _seen(visit: Visit, memory: Memory, typical: Mapping[str, float]) -> tuple[Known, Memory]:
    """All that a tree may read. A blank holds the last recorded value, or else the typical one."""
    earlier = memory or typical
    latest = {n: np.where(np.isnan(x := visit.values[n]), earlier[n], x) for n in typical}
    design = {
        STAGE: np.full(len(visit), float(visit.step)),
        visit.schema.last_action: np.nan_to_num(visit.previous_action, nan=-1),
    }
    return {**visit.values, **latest, **design}, latest or None


@dataclass(frozen=True, eq=False, repr=False)
class Tree(CodedPolicy):
    """A `Policy` that is a few rules. Printing it shows them."""

    schema: Schema = field()
    _leaves: Sequence[Leaf] = field()
    _typical: Mapping[str, float] = field()
    _familiar: Familiar | None = None
    _source: Source | None = None

    @property
    def _depth(self) -> int:
        """That of a balanced tree with as many leaves."""
        return max((len(self._leaves) - 1).bit_length(), 1)

    @property
    def agreement(self) -> float:
        """The share of the decisions that it was grown from at which it does as the policy did.
        Where either gives chances, it is one minus their total variation."""
        return _agreement(self._leaves)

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
            self._familiar,
            remembers=reads_the_past(schema, *paths),
            carried=self._typical,
            horizon=schema.horizon if schema.finite else None,
        )

    @property
    def _mark(self) -> str:
        return f"Tree {sorted(self._typical)}"

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        known, memory = _seen(visit, memory, self._typical)
        choices = visit.choices
        table = np.zeros(choices.shape)
        for leaf in self._leaves:
            rows = _inside(leaf.path, known)
            table[rows] = leaf.answer(choices[rows])
        return table, memory

    def _where(self, leaf: Leaf) -> str:
        parts = [in_words(self.schema, part) for part in leaf.path]
        for k, (before, part) in enumerate(pairwise(leaf.path), 1):
            if (*before[:2], part[0]) != (">=", part[1], "<"):
                continue
            if part[1] == STAGE and part[2] == before[2] + 1:
                parts[k - 1 : k + 1] = f"the step is {before[2]:g}", ""
            elif tuple(before) != (">=", STAGE, 1):
                parts[k] = f"below {part[2]:.15g}"
        return " and ".join(filter(None, parts)) or "always"

    def _choice(self, leaf: Leaf) -> str:
        names = [listing([action]) for action in self.schema.actions]
        ranked = [k for k in np.argsort(leaf.chances)[::-1] if leaf.chances[k] >= 0.005]
        if not leaf.certain:
            return " or ".join(f"{names[k]} ({leaf.chances[k]:.0%})" for k in ranked)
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


def _plainly(schema: Schema, path: Sequence[Condition]) -> list[Condition]:
    """The same conditions, less the bounds that others imply, and with labels in one list."""
    found: list[Condition] = []
    for name in dict.fromkeys(variables_of(part).pop() for part in path):
        own = [part for part in path if variables_of(part) == {name}]
        if not (count := len(levels_of(schema, name))):
            for sign, tightest in ((">=", max), ("<", min)):
                bounds = [part[2] for part in own if part[0] == sign]
                found += [(sign, name, tightest(bounds))] if bounds else []
            found += [part for part in own if part[0] in ("in", "not")]
            continue
        codes = np.arange(-1.0 * (name == schema.last_action), count)  # At first there is none.
        inside = holds(("and", *own), {name: codes})
        # No action has no label, so it must be on the side that is left unsaid.
        listed = not inside[0] if codes[0] < 0 else inside.sum() <= max((~inside).sum(), 2)
        labels = "in", name, tuple(codes[inside == listed].tolist())
        found.append(labels if listed else ("not", labels))
    return found


@dataclass(frozen=True)
class _Grower:
    schema: Schema
    known: Known
    splits: Splits
    chances: np.ndarray
    choices: np.ndarray
    weights: np.ndarray
    person: np.ndarray

    def leaf(self, rows: np.ndarray, path: list[Condition]) -> Leaf:
        """With one action or with chances, whichever agrees more with the policy."""
        chances, weights = self.chances[rows], self.weights[rows]
        mean, scored = np.average(chances, 0, weights).tolist(), []
        for certain in (True, False):
            gaps = np.abs(Leaf(path, mean, certain).answer(self.choices[rows]) - chances).sum(1)
            scored.append((1 - np.average(gaps, weights=weights) / 2, certain))
        agreement, certain = max(scored, key=lambda x: x[0] + _PLAINER * x[1])
        share = float(weights.sum() / self.weights.sum())
        used = int(self.choices[rows][:, np.argsort(mean)[::-1]].argmax(1).max()) + 1
        return Leaf(_plainly(self.schema, path), mean, certain, share, min(agreement, 1.0), used)

    def rounded(self, sides: tuple[Condition, Condition], rows: np.ndarray) -> list[Condition]:
        if sides[0][0] != "<":
            return list(sides)
        _, name, cut = sides[0]
        if np.isin(self.known[name], (0, 1)).all() and name != STAGE:
            return [("not", ("in", name, (1.0,))), ("in", name, (1.0,))]
        values = np.sort(self.known[name][rows])
        place, slack = int(values.searchsorted(cut)), int(_SLACK * len(values))
        if 0 < place < len(values):
            ends = values[max(place - 1 - slack, 0)], values[min(place + slack, len(values) - 1)]
            cut = shortest(*ends, cut)
        return [("<", name, cut), (">=", name, cut)]

    def split(
        self,
        rows: np.ndarray,
        path: list[Condition],
        sides: Sequence[Condition],
        grow: Sequence[Grow],
    ) -> list[Leaf]:
        """The leaves that grow on the two sides, unless one leaf does nearly as well."""
        whole, parts = self.leaf(rows, path), [rows & holds(side, self.known) for side in sides]
        people = (len(np.unique(self.person[part])) for part in parts)
        if not parts or min(part.sum() for part in parts) < _FEWEST or min(people) < FEWEST:
            return [whole]
        each = zip(grow, parts, sides, strict=True)
        found = [leaf for one, part, side in each for leaf in one(part, [*path, side])]
        return found if _agreement(found) > _agreement([whole]) + _SLIGHT else [whole]

    def below(self, tree: Any, node: int, rows: np.ndarray, path: list[Condition]) -> list[Leaf]:
        children = tree.children_left[node], tree.children_right[node]
        sides = children[0] >= 0 and self.splits.sides(tree.feature[node], tree.threshold[node])
        grow = [partial(self.below, tree, child) for child in children]
        return self.split(rows, path, self.rounded(sides, rows) if sides else (), grow)

    def greedy(self, depth: int, rows: np.ndarray, path: list[Condition]) -> list[Leaf]:
        if not depth:
            return [self.leaf(rows, path)]
        tree = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=_FEWEST, random_state=0)
        tree.fit(self.splits.table[rows], self.chances[rows], self.weights[rows])
        return self.below(tree.tree_, 0, rows, path)

    def contexts(self, rows: np.ndarray) -> Iterator[Condition]:
        """The splits that may only pay further down: by group, previous action or first step."""
        for name in (*self.schema.sensitive, self.schema.last_action):
            values = self.known[name][rows] if name in self.known else np.zeros(0)
            codes, counts = np.unique(values, return_counts=True)
            common = [code for code in codes[np.argsort(-counts, kind="stable")] if code >= 0]
            for code in common[: min(len(codes) - 1, 1) if len(codes) < 3 else _LEVELS]:
                yield "in", name, (float(code),)
        if STAGE in self.known:
            yield "<", STAGE, 1.0

    def best(self, depth: int, rows: np.ndarray, path: list[Condition]) -> list[Leaf]:
        rivals, grow = [self.greedy(depth, rows, path)], partial(self.best, depth - 1)
        for side in self.contexts(rows) if len(path) < _LOOKAHEAD and depth > 1 else ():
            other = (">=", *side[1:]) if side[0] == "<" else ("not", side)
            rivals.append(self.split(rows, path, (side, other), (grow, grow)))
        return max(rivals, key=lambda leaves: _agreement(leaves) - _SLIGHT * len(leaves))


def readable(schema: Schema) -> list[str]:
    """The columns that a tree may split on, beside the step and the previous action."""
    return [*schema.sensitive, *schema.covariates, *schema.states, *schema.timing]


def grow(
    chances: np.ndarray, data: Trajectories, depth: int, columns: Sequence[str] | None
) -> Tree:
    """`chances` are the policy's at the recorded decisions: (decision, action)."""
    schema, typical = data.schema, {}
    for name in (*schema.states, *schema.timing):
        values = data.values[name][~np.isnan(data.values[name])]
        if levels_of(schema, name):
            typical[name] = float(np.bincount(values.astype(int), minlength=1).argmax())
        else:
            middle = np.quantile(values, [0.45, 0.55, 0.5], method="lower") if len(values) else None
            typical[name] = 0.0 if middle is None else shortest(*middle)
    names = columns or [*readable(schema), STAGE, schema.last_action]
    tables = {name: np.zeros(data.present.shape) for name in names}
    for step, people, seen, _ in along_records(partial(_seen, typical=typical), data):
        for name, table in tables.items():
            table[people, step] = seen[name]
    known = {name: table[data.attended] for name, table in tables.items()}
    ordered = {name for name, column in schema.columns.items() if column.ordered}
    labelled = {name: bool(levels_of(schema, name)) and name not in ordered for name in names}
    person, choices = np.nonzero(data.attended)[0], data.choices[data.attended]
    weights = data.mass[person]
    rows = np.random.default_rng(0).permutation(len(chances))[:_MOST_ROWS]
    some = {name: x[rows] for name, x in known.items()}
    grower = _Grower(
        schema,
        some,
        Splits(some, labelled),
        *(x[rows] for x in (chances, choices, weights, person)),
    )
    paths = [list(leaf.path) for leaf in grower.best(depth, np.ones(len(rows), bool), [])]
    # The cuts may come from a sample, but what is said of the leaves is about every decision.
    everyone = replace(grower, known=known, chances=chances, choices=choices, weights=weights)
    leaves = [everyone.leaf(_inside(path, known), path) for path in paths]
    read = Tree(schema, leaves, {})._read
    return Tree(schema, leaves, {name: x for name, x in typical.items() if name in read})
