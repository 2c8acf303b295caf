"""Positivity violations: kinds of record in which an action was all but never taken.

For each action, a classification tree proposes boxes in the covariates, the states, the stage and
the previous action. A box is a violation if the action is rarer there than chance explains. That is
judged by people and not by decisions, since a person's actions are often alike.

A box is a condition of the form ("and", side, side, ...).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import POSITIVITY_COUNT, POSITIVITY_LEVEL, POSITIVITY_SHARE
from causalrl.constants.work import MAX_POSITIVITY_ROWS, POSITIVITY_TREE_LEAVES
from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.extremes import Extent
from causalrl.data.schema import PREVIOUS, STAGE
from causalrl.policies.splits import Known, Splits, in_words, levels_of


@dataclass(frozen=True)
class PositivityViolation:
    """An action, the box in which it was all but never taken, and that in words for the user."""

    action: int
    condition: Condition
    words: str


def in_any_world(
    violations: Sequence[PositivityViolation], known: Known, actions: int, shape: tuple[int, ...]
) -> np.ndarray:
    """Where each action would be taken in a violation: (action, *shape). A blank is in none.

    For values that are (particle, world, person), the `shape` is (particle, person). A violation
    counts if any world is in it, so that it bars the same in them all.
    """
    entered = np.zeros((actions, *shape), bool)
    for violation in violations:
        names = variables_of(violation.condition)
        blanks = {name: np.nan for name in names if not name.endswith(PREVIOUS)}
        inside = holds(violation.condition, {**blanks, **known})
        entered[violation.action] |= inside.any(1) if np.ndim(inside) == 3 else inside
    return entered


def decisions_of(data: Trajectories, cells: tuple) -> dict[str, np.ndarray]:
    """What a violation may be about, at these (person, step) cells."""
    schema = data.schema
    person, step = cells
    known = {name: data.values[name][person] for name in schema.covariates}
    known |= {name: data.values[name][cells] for name in schema.states}
    known[STAGE] = step * 1.0
    known[schema.last_action] = np.where(step, data.in_force[person, step - 1], -1)
    return known


def _proposals(
    schema: Schema, known: Known, taken: np.ndarray, person: np.ndarray
) -> Iterator[Condition]:
    """The box of each highest node of the tree in which the action is rare."""
    labelled = {name: bool(levels_of(schema, name)) for name in known}
    inner = dict(known)
    for name, values in known.items():
        recorded = ~np.isnan(values)
        if recorded.any() and not labelled[name]:  # No cut may mark where a few people lie.
            extent = Extent.of(values[recorded], person[recorded])
            inner[name] = values.clip(extent.low, extent.high)
    splits = Splits(inner, labelled)
    classifier = DecisionTreeClassifier(
        criterion="entropy",
        max_leaf_nodes=POSITIVITY_TREE_LEAVES,
        min_samples_leaf=10,
        random_state=0,
    )
    tree = classifier.fit(splits.table, taken).tree_
    queue: list = [(0, ())]
    for node, path in queue:
        if path and tree.value[node, 0, 1] <= POSITIVITY_SHARE * tree.value[node].sum():
            yield "and", *path
        elif tree.children_left[node] >= 0:
            sides = splits.sides(tree.feature[node], tree.threshold[node]) or ()
            queue.append((tree.children_left[node], path + sides[:1]))
            queue.append((tree.children_right[node], path + sides[1:]))


def _relaxed(box: Condition) -> list[Condition]:
    """The box without each of its sides in turn, if it has several."""
    return [(*box[:k], *box[k + 1 :]) for k in range(1, len(box)) if len(box) > 2]


def _of_action(data: Trajectories, action: int, cells: tuple) -> Iterator[PositivityViolation]:
    """One action's violations at these (person, step) cells, the largest first."""
    schema = data.schema
    known = decisions_of(data, cells)
    taken = data.taken[cells] == action
    person = cells[0]
    world = data.world[person]
    left = np.ones_like(taken)  # The decisions that are in no violation yet.

    def size(box: Condition) -> int:
        return holds(box, known).sum()

    def is_rare(box: Condition) -> bool:
        inside = taken[holds(box, known)]
        return inside.sum() <= min(POSITIVITY_SHARE * len(inside), POSITIVITY_COUNT)

    def widened(box: Condition) -> Condition:
        """The box without the sides that the action's absence does not need."""
        while wider := list(filter(is_rare, _relaxed(box))):
            box = max(wider, key=size)
        inside = holds(box, known)
        previous = float(known[schema.last_action][inside][0])
        plainer = "and", ("in", schema.last_action, (previous,))
        return plainer if previous >= 0 and (holds(plainer, known) == inside).all() else box

    def p_value(box: Condition) -> float:
        """The probability of so few, at the lowest of the action's rates in these people's groups
        and beyond each side. Where an action is merely uncommon, chance leaves many holes."""
        inside = holds(box, known)
        by_group = np.bincount(world, taken & left) / np.bincount(world, left).clip(1)
        beyond = (holds(wider, known) & ~inside & left for wider in _relaxed(box))
        rates = [taken[rows].mean() for rows in beyond if rows.any()]
        rate = min([by_group[world[inside]].mean(), *rates])
        return stats.binom.cdf(taken[inside].sum(), len(np.unique(person[inside & left])), rate)

    def accept(box: Condition) -> PositivityViolation:
        inside = holds(box, known)
        left[inside] = False
        where = " and ".join(in_words(schema, side) for side in box[1:])
        how = "hardly ever" if taken[inside].any() else "never"
        words = f"the action {schema.actions[action]!r} was {how} taken where {where}"
        return PositivityViolation(action, box, words)

    if schema.horizon:  # A stage at which nobody got the action always counts.
        for stage in np.setdiff1d(cells[1], cells[1][taken]).tolist():
            yield accept(("and", ("in", STAGE, (stage,))))
    if taken.any() and not taken[left].all():
        boxes = map(widened, filter(size, _proposals(schema, known, taken, person)))
        for box in sorted(boxes, key=size, reverse=True):
            if is_rare(box) and p_value(box) < POSITIVITY_LEVEL:
                yield accept(box)


def find_violations(data: Trajectories) -> tuple[PositivityViolation, ...]:
    """Each action's positivity violations, among the decisions at which it was allowed."""
    if data.schema.dosed:  # Any one dose is rare. The support constraint says where none was near.
        return ()
    cells = np.argwhere(data.attended & ~np.isnan(data.taken))
    most = allowance(MAX_POSITIVITY_ROWS)
    if len(cells) > most:
        shortcut(f"The search for what care never did read {most:,} decisions.")
        cells = cells[np.random.default_rng(0).permutation(len(cells))[:most]]
    violations: list[PositivityViolation] = []
    for action, allowed in enumerate(data.allowed()[tuple(cells.T)].T):
        violations += _of_action(data, action, tuple(cells[allowed].T))
    return tuple(violations)
