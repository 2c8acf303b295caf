"""Growing a tree that imitates a policy.

scikit-learn grows a regression tree on the policy's probabilities at the recorded decisions
(Breiman et al. 1984). Its cuts are then rounded, and splits that hardly matter are undone.

A policy may have a cut for each group, yet the group alone says nothing of its decision, so greedy
growth finds the group too late. So trees that begin with such a split compete with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.limits import FEWEST
from causalrl.data.schema import STAGE
from causalrl.policies.splits import Known, Splits, levels_of, shortest
from causalrl.policies.tree import Leaf, Tree, agreement_of, inside
from causalrl.policies.tree_view import View
from causalrl.policies.visit import along_records

_FEWEST, _MOST_ROWS = 10, 50_000  # Decisions in a leaf, and in the search for cuts.
_LOOKAHEAD, _LEVELS = 2, 3  # So many first splits try so many of a label's commonest levels.
_SLACK = 0.005  # The share of a node's decisions that rounding its cut may move, either way.
_PLAINER = 0.05  # Chances must add this much to a leaf's agreement, as one action is plainer.
_SLIGHT = 0.002  # A split must add this much to the agreement.

Grow = Callable[[np.ndarray, list[Condition]], list[Leaf]]
"""From a node's rows and its path to the leaves below it."""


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
        within = holds(("and", *own), {name: codes})
        # No action has no label, so it must be on the side that is left unsaid.
        listed = not within[0] if codes[0] < 0 else within.sum() <= max((~within).sum(), 2)
        labels = "in", name, tuple(codes[within == listed].tolist())
        found.append(labels if listed else ("not", labels))
    return found


@dataclass(frozen=True)
class _Grower:
    schema: Schema
    known: Known
    splits: Splits
    probabilities: np.ndarray
    choices: np.ndarray
    weights: np.ndarray
    person: np.ndarray

    def leaf(self, rows: np.ndarray, path: list[Condition]) -> Leaf:
        """With one action or with chances, whichever agrees more with the policy."""
        probabilities, weights = self.probabilities[rows], self.weights[rows]
        mean = np.average(probabilities, 0, weights).tolist()
        scored = [(self._agreement(Leaf(path, mean, x), rows), x) for x in (True, False)]
        agreement, certain = max(scored, key=lambda x: x[0] + _PLAINER * x[1])
        share = float(weights.sum() / self.weights.sum())
        used = int(self.choices[rows][:, np.argsort(mean)[::-1]].argmax(1).max()) + 1
        return Leaf(_plainly(self.schema, path), mean, certain, share, min(agreement, 1.0), used)

    def softened(self, leaf: Leaf, kept: float) -> Leaf:
        rows = inside(leaf.path, self.known)
        own = leaf.answer(np.ones((1, len(leaf.probabilities)), bool))[0]
        mixed = kept * own + (1 - kept) * np.average(self.probabilities, 0, self.weights)
        leaf = replace(leaf, probabilities=mixed.tolist(), certain=False)
        return replace(leaf, agreement=self._agreement(leaf, rows))

    def _agreement(self, leaf: Leaf, rows: np.ndarray) -> float:
        gaps = np.abs(leaf.answer(self.choices[rows]) - self.probabilities[rows]).sum(1)
        return float(1 - np.average(gaps, weights=self.weights[rows]) / 2)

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
        return found if agreement_of(found) > agreement_of([whole]) + _SLIGHT else [whole]

    def below(self, tree: Any, node: int, rows: np.ndarray, path: list[Condition]) -> list[Leaf]:
        children = tree.children_left[node], tree.children_right[node]
        sides = children[0] >= 0 and self.splits.sides(tree.feature[node], tree.threshold[node])
        grow = [partial(self.below, tree, child) for child in children]
        return self.split(rows, path, self.rounded(sides, rows) if sides else (), grow)

    def greedy(self, depth: int, rows: np.ndarray, path: list[Condition]) -> list[Leaf]:
        if not depth:
            return [self.leaf(rows, path)]
        tree = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=_FEWEST, random_state=0)
        tree.fit(self.splits.table[rows], self.probabilities[rows], self.weights[rows])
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
        return max(rivals, key=lambda leaves: agreement_of(leaves) - _SLIGHT * len(leaves))


def readable(schema: Schema) -> list[str]:
    """The columns that a tree may split on, beside the step and the previous action."""
    return [*schema.sensitive, *schema.covariates, *schema.states, *schema.timing]


def _on_record(view: View, data: Trajectories, names: Sequence[str]) -> Known:
    """What the view shows at each recorded decision, in one sampled set of worlds."""
    tables = {name: np.zeros(data.present.shape) for name in names}
    for step, people, sample, _ in along_records(view.read, data):
        assert sample.known is not None
        particle = people % sample.features.shape[1]
        particle = particle if sample.weights is None else sample.weights.argmax(0)
        for name, table in tables.items():
            table[people, step] = sample.known[name][particle, np.arange(len(people))]
    return {name: table[data.attended] for name, table in tables.items()}


def grow(
    probabilities: np.ndarray,
    data: Trajectories,
    depth: int,
    view: View,
    columns: Sequence[str] | None = None,
    kept: float = 1.0,
) -> Tree:
    """`probabilities` are the policy's at the recorded decisions: (decision, action).

    A leaf decides the share `kept` of a decision, and the mean chances decide the rest.
    """
    schema = data.schema
    names = columns or [*readable(schema), STAGE, schema.last_action]
    names = [name for name in names if not (view.fair and name in schema.sensitive)]
    known = _on_record(view, data, names)
    ordered = {name for name, column in schema.columns.items() if column.ordered}
    labelled = {name: bool(levels_of(schema, name)) and name not in ordered for name in names}
    person, choices = np.nonzero(data.attended)[0], data.choices[data.attended]
    weights = data.mass[person]
    rows = np.random.default_rng(0).permutation(len(probabilities))[:_MOST_ROWS]
    some = {name: x[rows] for name, x in known.items()}
    grower = _Grower(
        schema,
        some,
        Splits(some, labelled),
        *(x[rows] for x in (probabilities, choices, weights, person)),
    )
    paths = [list(leaf.path) for leaf in grower.best(depth, np.ones(len(rows), bool), [])]
    # The cuts may come from a sample, but what is said of the leaves is about every decision.
    everyone = replace(
        grower, known=known, probabilities=probabilities, choices=choices, weights=weights
    )
    leaves = [everyone.leaf(inside(path, known), path) for path in paths]
    if kept < 1:
        leaves = [everyone.softened(leaf, kept) for leaf in leaves]
    return Tree(schema, leaves, view.only(variables_of(*(x for path in paths for x in path))))
