"""Unfairness that the records show without the causal model.

There are two kinds. The gap between two real groups' shares of an action is a lower bound on the
total variation between their worlds, however the worlds are coupled, once what every world holds
fixed is allowed for. And a policy can be asked about the recorded states, with only the group
changed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import special

from causalrl.auditing.verdict import Standard
from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.evaluation.arms import first_decision, keeps_its_arm
from causalrl.model.model import Model
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, answers, replays

_MOST_ROWS = 100_000
_MOST_LEVELS = 30


@dataclass(frozen=True)
class _Decisions:
    """Recorded decisions, a row for each."""

    data: Trajectories
    cells: np.ndarray
    """Which they are: (person, step)."""
    chosen: np.ndarray
    """The probabilities of the answers: (row, answer)."""

    @property
    def person(self) -> np.ndarray:
        return np.nonzero(self.cells)[0]

    def mean(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.average(values[rows], 0, self.data.mass[self.person[rows]])


def _decisions(policy: Policy, data: Trajectories) -> _Decisions:
    """The policy's, or those that the logged care is known to have made."""
    cells = data.attended.copy()
    if keeps_its_arm(policy, data):
        cells[:, first_decision(data) + 1 :] = False
    if not isinstance(policy, LoggedCare):
        return _Decisions(data, cells, answers(policy, data)[cells])
    taken = data.taken
    cells &= ~np.isnan(taken)
    return _Decisions(data, cells, np.eye(len(data.schema.actions))[taken[cells].astype(int)])


def _indicators(codes: np.ndarray) -> Iterator[np.ndarray]:
    """One for each of the commonest values, but for the first."""
    levels, counts = np.unique(codes, return_counts=True)
    yield from (codes == level for level in levels[np.argsort(-counts)[1:_MOST_LEVELS]])


def _held(decisions: _Decisions, model: Model) -> Iterator[np.ndarray]:
    """Regressors for what is the same in every world: the step, the last action, the time of entry
    and the covariates that the group does not affect."""
    data, schema = decisions.data, decisions.data.schema
    person, step = np.nonzero(decisions.cells)
    yield from _indicators(step * min(_MOST_LEVELS, data.steps) // data.steps)
    if schema.action:
        last = np.nan_to_num(data.in_force[person, step - 1], nan=-1)
        yield from _indicators(np.where(step > 0, last, -1))
    numbers = [data.start]
    for name in schema.baseline[len(schema.sensitive) :]:
        if name not in model.affected and schema.columns[name].levels:
            yield from _indicators(data.values[name][person])
        elif name not in model.affected:
            numbers.append(data.values[name])
    yield from (((x - x.mean()) / x.std())[person] for x in numbers if np.ptp(x))


def _gap(decisions: _Decisions, model: Model, standard: Standard) -> str:
    """The largest gap between two groups' shares, if its one-sided lower bound is beyond the
    tolerance. It is by weighted least squares, with errors clustered by person (Liang and Zeger
    1986), and allows for the choice among the pairs of groups and the sets of answers."""
    data, person, chosen = decisions.data, decisions.person, decisions.chosen
    sizes = np.bincount(data.world[np.unique(person)], minlength=data.schema.worlds)
    pairs = list(combinations(np.flatnonzero(sizes >= FEWEST).tolist(), 2))
    if not pairs:
        return ""
    groups = data.world[person, None] == np.arange(data.schema.worlds)
    design = np.column_stack([groups, *_held(decisions, model)]).astype(float)
    weighted = design * data.mass[person, None]
    gram = design.T @ weighted
    inverse = np.linalg.pinv(gram, rcond=1e-10, hermitian=True)
    coefficients = inverse @ (weighted.T @ chosen)
    residuals = chosen - design @ coefficients
    tried = len(pairs) * max(2.0 ** (chosen.any(0).sum() - 1) - 1, 1)
    found: list[tuple[float, int, int]] = []
    for one, other in pairs:
        contrast = np.eye(len(gram))[one] - np.eye(len(gram))[other]
        if not np.allclose(gram @ inverse @ contrast, contrast, atol=1e-5):
            continue  # What is held fixed tells the two groups apart.
        gaps = contrast @ coefficients
        influence = np.bincount(person, weighted @ (inverse @ contrast) * (residuals @ (gaps > 0)))
        fewer = min(sizes[one], sizes[other])
        # One person's worth is added, or a small group that all got one answer would seem sure.
        error = np.sqrt(influence @ influence * fewer / (fewer - 1) + 1 / fewer**2)
        margin = -special.stdtrit(fewer - 1, (1 - standard.required) / tried) * error
        found.append((gaps.clip(min=0).sum() - margin, one, other))
    lower, one, other = max(found, default=(0.0, 0, 0))
    if lower <= standard.tolerance:
        return ""
    names = data.schema.world_names
    return (
        f"on the records, the answers for the group {names[one]!r} and for the group "
        f"{names[other]!r} differ by at least {100 * lower:.1f} points"
    )


def _direct_use(policy: Policy, decisions: _Decisions, standard: Standard) -> str:
    """The share of decisions that change with the group alone, if it is beyond the tolerance.

    A policy may read the group to undo its effect on the states. So whatever part of the change in
    shares does not show between the real groups is left out.
    """
    data, schema = decisions.data, decisions.data.schema
    world = data.world[decisions.person]
    answered = []
    for codes in schema.world_codes:
        attributes = zip(schema.sensitive, codes, strict=True)
        values = {**data.values, **{name: np.full(len(data), code) for name, code in attributes}}
        answered.append(answers(policy, replace(data, values=values))[decisions.cells])
    everyone = np.ones(len(world), bool)
    largest = 0.0
    for one, other in combinations(range(schema.worlds), 2):
        change = answered[one] - answered[other]
        direct = decisions.mean(change, everyone)
        offset = np.abs(direct)
        if (world == one).any() and (world == other).any():
            shares = [decisions.mean(decisions.chosen, world == k) for k in (one, other)]
            offset = (offset - np.sign(direct) * (shares[0] - shares[1])).clip(0, offset)
        largest = max(largest, (decisions.mean(np.abs(change), everyone) - offset).sum() / 2)
    if largest <= standard.tolerance:
        return ""
    return f"on the recorded states, at least {largest:.1%} of the decisions change with the group"


def shown_by_records(policy: Policy, model: Model, data: Trajectories, standard: Standard) -> str:
    """How the records show unfairness beyond the tolerance, or nothing if they do not."""
    data = data.take(slice(None, None, int(data.attended.sum()) // _MOST_ROWS + 1))
    decisions = _decisions(policy, data)
    # Part of a gap may pass along a permitted edge.
    found = "" if model.graph.permitted else _gap(decisions, model, standard)
    # The care is known only through a model, and a fair state is built with one.
    if found or isinstance(policy, LoggedCare) or replays(policy):
        return found
    return _direct_use(policy, decisions, standard)
