"""Voids: kinds of record in which an action was all but never taken, though nobody said so.

For each action, a classification tree proposes boxes in the covariates, the states, the stage and
the previous action. A box is a void if the action is rarer there than chance explains. That is
judged by people and not by decisions, since a person's actions are often alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import Condition, holds, variables_of
from causalrl.data.extremes import Extent
from causalrl.data.schema import PREVIOUS, STAGE
from causalrl.policies.splits import Known, Splits, in_words, levels_of

_MOST_ROWS, _LEAVES = 20_000, 24
_RARE, _ENOUGH = 0.005, 10  # A void holds at most this share, and so many, of its action.
_CHANCE = 1e-6  # Small, because the tree has tried a great many boxes.


@dataclass(frozen=True)
class PositivityViolation:
    action: int
    condition: Condition
    words: str


def entered(
    violations: Sequence[PositivityViolation], known: Mapping[str, Any], actions: int
) -> list[Any]:
    """For each action, where it would be taken in a void. A blank is in none."""
    found: list[Any] = [False] * actions
    for violation in violations:
        unseen = (name for name in variables_of(violation.condition) if not name.endswith(PREVIOUS))
        inside = holds(violation.condition, {**dict.fromkeys(unseen, np.nan), **known})
        found[violation.action] = found[violation.action] | inside
    return found


def in_any_world(
    violations: Sequence[PositivityViolation], known: Known, actions: int, shape: tuple[int, ...]
) -> np.ndarray:
    """`entered` as (action, particle, person), for values that are (particle, world, person). A
    void counts if any world is in it, so that it bars the same in them all."""
    each = (x.any(1) if np.ndim(x) == 3 else x for x in entered(violations, known, actions))
    return np.stack([np.broadcast_to(x, shape) for x in each])


def decisions_of(data: Trajectories, cells: tuple[np.ndarray, np.ndarray]) -> dict[str, np.ndarray]:
    """What a void may be about, at these (person, step) cells."""
    schema, (person, step) = data.schema, cells
    known = {name: data.values[name][person] for name in schema.covariates}
    known |= {name: data.values[name][cells] for name in schema.states}
    previous = data.in_force[person, step - 1]
    return known | {STAGE: step * 1.0, schema.last_action: np.where(step, previous, -1)}


def _inner(values: np.ndarray, person: np.ndarray) -> np.ndarray:
    """The values without their extremes, so that no cut marks where a few people lie."""
    if not (known := ~np.isnan(values)).any():
        return values
    extent = Extent.of(values[known], person[known])
    return values.clip(extent.low, extent.high)


def _proposals(
    schema: Schema, known: Known, taken: np.ndarray, person: np.ndarray
) -> Iterator[list[Condition]]:
    """The conditions that lead to each node of the tree in which the action is rare."""
    labelled = {name: bool(levels_of(schema, name)) for name in known}
    inner = {name: x if labelled[name] else _inner(x, person) for name, x in known.items()}
    splits = Splits(inner, labelled)
    tree = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=_LEAVES, min_samples_leaf=10, random_state=0
    )
    tree = tree.fit(splits.table, taken).tree_
    paths: list[tuple[int, list[Condition]]] = [(0, [])]
    for node, path in paths:
        if path and tree.value[node, 0, 1] <= _RARE * tree.value[node].sum():
            yield path
        elif tree.children_left[node] >= 0:
            sides = splits.sides(tree.feature[node], tree.threshold[node])
            children = tree.children_left[node], tree.children_right[node]
            paths += [(x, [*path, sides[k]] if sides else path) for k, x in enumerate(children)]


def _is_rare(taken: np.ndarray) -> bool:
    return bool(taken.sum() <= min(_RARE * len(taken), _ENOUGH))


def _widened(schema: Schema, path: list[Condition], known: Known, taken: np.ndarray) -> Condition:
    """Without the conditions that the action's absence does not need."""
    while len(path) > 1:
        shorter = [[*path[:k], *path[k + 1 :]] for k in range(len(path))]
        inside = [holds(("and", *x), known) for x in shorter]
        sizes = [rows.sum() * _is_rare(taken[rows]) for rows in inside]
        if not max(sizes):
            break
        path = shorter[int(np.argmax(sizes))]
    inside = holds(("and", *path), known)
    same = "in", schema.last_action, (float(known[schema.last_action][inside][0]),)
    if same[2][0] >= 0 and (holds(same, known) == inside).all():
        path = [same]  # The plainer of two ways to say it.
    return "and", *path


def _void(
    schema: Schema, action: int, condition: Condition, taken: np.ndarray
) -> PositivityViolation:
    where = " and ".join(in_words(schema, part) for part in condition[1:])
    how = "was hardly ever" if taken.any() else "was never"
    words = f"the action {schema.actions[action]!r} {how} taken where {where}"
    return PositivityViolation(action, condition, words)


def _usual(
    box: Condition, known: Known, taken: np.ndarray, world: np.ndarray, left: np.ndarray
) -> float:
    """The action's rate in the box, were it no void: the lowest of that in its people's groups, and
    those beyond each of its sides. Where an action is merely uncommon, chance leaves many holes."""
    inside = holds(box, known)
    rates = np.bincount(world, taken & left) / np.bincount(world, left).clip(min=1)
    found = [rates[world[inside]].mean()]
    for k in range(1, len(box) if len(box) > 2 else 1):
        beyond = holds((*box[:k], *box[k + 1 :]), known) & ~inside & left
        found += [taken[beyond].mean()] if beyond.any() else []
    return float(min(found))


def _of_action(
    data: Trajectories, action: int, known: Known, taken: np.ndarray, person: np.ndarray
) -> Iterator[PositivityViolation]:
    schema, left = data.schema, np.ones(len(taken), bool)
    for stage in np.unique(known[STAGE]).astype(int).tolist() if schema.horizon else ():
        if not taken[inside := known[STAGE] == stage].any():
            yield _void(schema, action, ("and", ("in", STAGE, (stage,))), taken[inside])
            left &= ~inside
    if taken[left].all() or not taken.any():
        return
    proposed = _proposals(schema, known, taken, person)
    paths = (path for path in proposed if holds(("and", *path), known).any())
    boxes = [_widened(schema, path, known, taken) for path in paths]
    for box in sorted(boxes, key=lambda box: -np.sum(holds(box, known))):
        inside = holds(box, known)
        people = len(np.unique(person[inside & left]))
        usual = _usual(box, known, taken, data.world[person], left)
        if (
            _is_rare(taken[inside])
            and stats.binom.cdf(taken[inside].sum(), people, usual) < _CHANCE
        ):
            yield _void(schema, action, box, taken[inside])
            left &= ~inside


def find_violations(data: Trajectories) -> tuple[PositivityViolation, ...]:
    """Among the decisions at which each action was allowed."""
    schema, actions = data.schema, data.taken
    person, step = np.nonzero(data.attended & ~np.isnan(actions))
    if len(person) > (most := allowance(_MOST_ROWS)):
        shortcut(f"The search for what care never did read {most:,} decisions.")
        kept = np.random.default_rng(0).permutation(len(person))[:most]
        person, step = person[kept], step[kept]
    allowed, found = (
        data.allowed()[person, step] if schema.allowed else None,
        list[PositivityViolation](),
    )
    for k in range(len(schema.actions)):
        cells = (person, step) if allowed is None else (person[allowed[:, k]], step[allowed[:, k]])
        found += _of_action(data, k, decisions_of(data, cells), actions[cells] == k, cells[0])
    return tuple(found)
