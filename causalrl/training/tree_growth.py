"""Growing a tree that imitates a policy.

scikit-learn grows a regression tree on the policy's probabilities at the recorded decisions
(Breiman et al. 1984). Its cuts are then rounded, and splits that hardly matter are undone.

A policy may have a cut for each group, yet the group alone says nothing of its decision, so greedy
growth finds the group too late. So trees that begin with such a split compete with it.

A node is known by its path: the conditions that lead to it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from causalrl.constants.checks import MIN_LEAF_DECISIONS
from causalrl.constants.work import MAX_TREE_ROWS, TREE_LOOKAHEAD_DEPTH, TREE_LOOKAHEAD_LABELS
from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.limits import FEWEST
from causalrl.data.schema import STAGE
from causalrl.policies.splits import Splits, levels_of, shortest
from causalrl.policies.tree import Leaf, Tree, agreement_of, inside
from causalrl.policies.tree_view import View
from causalrl.policies.visit import along_records

_ROUNDING = 0.005
"""The share of a node's decisions that rounding its cut may move, either way."""

_PLAINER = 0.05
"""Probabilities must add this much to a leaf's agreement, as one action is plainer."""

_SLIGHT = 0.002
"""A split must add this much to the agreement."""

Path = Sequence[Condition]


def readable(schema: Schema) -> list[str]:
    """The columns that a tree may split on, beside the step and the previous action."""
    return [*schema.sensitive, *schema.covariates, *schema.states, *schema.timing]


def _plainly(schema: Schema, path: Path) -> Iterator[Condition]:
    """The same conditions, less the bounds that others imply, and with labels in one list."""
    by_name: dict[str, list] = {}
    for side in path:
        by_name.setdefault(variables_of(side).pop(), []).append(side)
    for name, sides in by_name.items():
        count = len(levels_of(schema, name))
        if count:
            codes = np.arange(-1.0 if name == schema.last_action else 0.0, count)
            within = holds(("and", *sides), {name: codes})
            # Having no previous action has no label, so it must be on the side that is left unsaid.
            listed = not within[0] if codes[0] else within.sum() <= max((~within).sum(), 2)
            labels = "in", name, tuple(codes[within == listed].tolist())
            yield labels if listed else ("not", labels)
        else:
            yield from sorted(side for side in sides if side[0] == ">=")[-1:]
            yield from sorted(side for side in sides if side[0] == "<")[:1]
            yield from (side for side in sides if side[0] in ("in", "not"))


class TreeGrower:
    """Grows trees for a policy's `probabilities` at the recorded decisions: (decision, action).

    They read the `columns`, or all that they may, as the view shows them in one sampled set of
    worlds.
    """

    def __init__(
        self,
        probabilities: np.ndarray,
        data: Trajectories,
        view: View,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.schema = schema = data.schema
        self.view = view
        self.probabilities = probabilities
        self.choices = data.choices[data.attended]
        self.person = np.nonzero(data.attended)[0]
        self.weights = data.mass[self.person]
        names = columns or [*readable(schema), STAGE, schema.last_action]
        hidden = schema.sensitive if view.fair else ()
        tables = {name: np.zeros(data.present.shape) for name in names if name not in hidden}
        for step, people, sample, _ in along_records(view.read, data):
            assert sample.known
            particle = people % sample.features.shape[1]
            if sample.weights is not None:
                particle = sample.weights.argmax(0)
            for name, table in tables.items():
                table[people, step] = sample.known[name][particle, np.arange(len(people))]
        self.known = {name: table[data.attended] for name, table in tables.items()}

    def grow(self, depth: int) -> Tree:
        """The cuts may come from a sample, but what is said of the leaves is of every decision."""
        rows = np.random.default_rng(0).permutation(len(self.person))[:MAX_TREE_ROWS]
        sample = copy.copy(self)
        sample.known = {name: values[rows] for name, values in self.known.items()}
        sample.probabilities = self.probabilities[rows]
        sample.choices = self.choices[rows]
        sample.person = self.person[rows]
        sample.weights = self.weights[rows]
        ordered = {name for name, column in self.schema.columns.items() if column.ordered}
        labelled = {x: bool(levels_of(self.schema, x)) and x not in ordered for x in self.known}
        splits = Splits(sample.known, labelled)
        leaves = [self._leaf(leaf.path) for leaf in sample._best(splits, depth, [])]
        read = variables_of(*(side for leaf in leaves for side in leaf.path))
        return Tree(self.schema, leaves, self.view.only(read))

    def softened(self, tree: Tree, kept: float) -> Tree:
        """The tree with the share `kept` of each decision, and the policy's mean with the rest."""
        mean = np.average(self.probabilities, 0, self.weights)
        leaves = []
        for leaf in tree._leaves:
            mixed = kept * leaf.answer(np.ones((1, len(mean)), bool))[0] + (1 - kept) * mean
            leaves.append(self._scored(replace(leaf, probabilities=mixed.tolist(), certain=False)))
        return replace(tree, _leaves=leaves)

    @property
    def _alike(self) -> np.ndarray:
        """Which candidate doses are within the margin of each other: (action, action)."""
        column = self.schema.action_column
        return 1.0 * (abs(column.values[:, None] - column.values) <= column.margin * (1 + 1e-9))

    def _scored(self, leaf: Leaf) -> Leaf:
        """The leaf with its agreement: one minus its mean total variation from the policy or, for
        a dose, how often it is within the margin of the policy's."""
        rows = inside(leaf.path, self.known)
        if self.schema.dosed:
            near = (leaf.answer(self.choices[rows]) @ self._alike * self.probabilities[rows]).sum(1)
            return replace(leaf, agreement=float(np.average(near, 0, self.weights[rows])))
        gaps = abs(leaf.answer(self.choices[rows]) - self.probabilities[rows]).sum(1)
        return replace(leaf, agreement=float(1 - np.average(gaps, 0, self.weights[rows]) / 2))

    def _leaf(self, path: Path) -> Leaf:
        """A leaf with one action or with probabilities, whichever agrees more with the policy."""
        rows = inside(path, self.known)
        mean = np.average(self.probabilities[rows], 0, self.weights[rows]).tolist()
        share = float(self.weights[rows].sum() / self.weights.sum())
        used = int(self.choices[rows][:, np.argsort(mean)[::-1]].argmax(1).max()) + 1
        path = list(_plainly(self.schema, path))
        if self.schema.dosed:  # The median.
            one = np.eye(len(mean))[np.cumsum(mean).searchsorted(0.5 - 1e-9)].tolist()
            return self._scored(Leaf(path, one, True, share))
        sharp, soft = (self._scored(Leaf(path, mean, x, share, used=used)) for x in (True, False))
        return sharp if sharp.agreement + _PLAINER >= soft.agreement else soft

    def _rounded(self, sides: Path, path: Path) -> Path:
        """The two sides of a node's split, with a cut that reads well."""
        if sides[0][0] != "<":
            return sides
        _, name, cut = sides[0]
        if np.isin(self.known[name], (0, 1)).all() and name != STAGE:
            yes = "in", name, (1.0,)
            return ("not", yes), yes
        values = np.sort(self.known[name][inside(path, self.known)])
        place = values.searchsorted(cut)
        slack = int(_ROUNDING * len(values))
        if 0 < place < len(values):
            below, above = values.take([place - 1 - slack, place + slack], mode="clip")
            cut = shortest(below, above, cut)
        return ("<", name, cut), (">=", name, cut)

    def _split(self, path: Path, sides: Path, grow: Callable[[int, Path], list]) -> list[Leaf]:
        """The leaves that `grow` gives for sides 0 and 1, unless one leaf does nearly as well."""
        whole = [self._leaf(path)]
        left, right = ([*path, side] for side in sides)
        for child in left, right:
            person = self.person[inside(child, self.known)]
            if len(person) < MIN_LEAF_DECISIONS or len(np.unique(person)) < FEWEST:
                return whole
        leaves = grow(0, left) + grow(1, right)
        return leaves if agreement_of(leaves) > agreement_of(whole) + _SLIGHT else whole

    def _pruned(self, splits: Splits, tree: Any, node: int, path: Path) -> list[Leaf]:
        """The leaves below a node of scikit-learn's tree."""
        children = tree.children_left[node], tree.children_right[node]
        sides = children[0] >= 0 and splits.sides(tree.feature[node], tree.threshold[node])
        if not sides:
            return [self._leaf(path)]
        return self._split(
            path,
            self._rounded(sides, path),
            lambda side, child: self._pruned(splits, tree, children[side], child),
        )

    def _contexts(self, rows: Any) -> Iterator[Path]:
        """The splits that may only pay further down: by group, previous action or first step."""
        for name in *self.schema.sensitive, self.schema.last_action:
            if name in self.known and levels_of(self.schema, name):
                codes, counts = np.unique(self.known[name][rows], return_counts=True)
                common = codes[np.argsort(-counts, kind="stable")]
                tried = len(codes) - 1 if len(codes) < 3 else TREE_LOOKAHEAD_LABELS
                for code in common[common >= 0][:tried]:
                    side = "in", name, (float(code),)
                    yield side, ("not", side)
        if STAGE in self.known:
            yield ("<", STAGE, 1.0), (">=", STAGE, 1.0)

    def _best(self, splits: Splits, depth: int, path: Path) -> list[Leaf]:
        """The best leaves within this depth below a node: greedy, or after a split by context."""
        rows = inside(path, self.known)
        tree = DecisionTreeRegressor(
            max_depth=depth, min_samples_leaf=MIN_LEAF_DECISIONS, random_state=0
        )
        targets = self.probabilities[rows]
        if self.schema.dosed:  # Neighbouring doses are alike.
            targets = targets.cumsum(1)
        tree.fit(splits.table[rows], targets, self.weights[rows])
        rivals = [self._pruned(splits, tree.tree_, 0, path)]
        if len(path) < TREE_LOOKAHEAD_DEPTH and depth > 1:
            rivals += [
                self._split(path, sides, lambda _, child: self._best(splits, depth - 1, child))
                for sides in self._contexts(rows)
            ]
        return max(rivals, key=lambda leaves: agreement_of(leaves) - _SLIGHT * len(leaves))
