"""Unfairness that the records show without the causal model.

There are two kinds. The gap between two real groups' shares of an action is a lower bound on the
total variation between their worlds, however the worlds are coupled, once what every world holds
fixed is allowed for. And a policy can be asked about the recorded states, with only the group
changed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np
from scipy import special

from causalrl._runtime.torch_state import one_thread
from causalrl.auditing.verdict import Standard
from causalrl.constants.checks import MIN_CHECKED_PEOPLE
from causalrl.constants.work import MAX_ADJUSTED_LEVELS, MAX_EVIDENCE_ROWS
from causalrl.data import Trajectories
from causalrl.engine.prescriptions import mean_dose, prescribed
from causalrl.evaluation.arms import decided_once
from causalrl.evaluation.checks.check import Decisions
from causalrl.model.model import Model
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, answers, gives_doses, replays, responses


def _indicators(codes: np.ndarray) -> list[np.ndarray]:
    """A dummy variable for each of the commonest values, but for the first."""
    levels, counts = np.unique(codes, return_counts=True)
    return [codes == level for level in levels[np.argsort(-counts)[1:MAX_ADJUSTED_LEVELS]]]


def _regressors(decisions: Decisions, model: Model) -> Iterator[np.ndarray]:
    """An indicator for each group, and then what is the same in every world: the step, the last
    action, the time of entry, the context and the covariates that the group does not affect. Each
    is (decision,)."""
    data = decisions.data
    schema = data.schema
    yield from np.eye(schema.worlds)[:, decisions.group]
    yield from _indicators(decisions.step * min(MAX_ADJUSTED_LEVELS, data.steps) // data.steps)
    numbers = [data.start[decisions.person]]
    if schema.action:
        previous = np.nan_to_num(decisions.previous(data.in_force, -1), nan=-1)
        if schema.dosed:
            numbers.append(previous)
        else:
            yield from _indicators(previous)
    for name in (*schema.baseline, *schema.context):
        if name in model.affected or name in schema.sensitive:
            continue
        values = decisions.column(name)
        blank = np.isnan(values)
        if schema.columns[name].levels:
            yield from _indicators(np.where(blank, -1, values))
        elif not blank.all():
            numbers += [np.where(blank, np.nanmean(values), values), 1.0 * blank]
    yield from ((x - x.mean()) / x.std() for x in numbers if np.ptp(x))


def _gaps(
    decisions: Decisions,
    model: Model,
    required: float,
    pairs: Sequence[tuple[int, int]],
    tries: float,
) -> Iterator[tuple[float, int, int]]:
    """A one-sided lower bound on how far one group's shares exceed another's, and those groups.

    It is by weighted least squares, with errors clustered by person (Liang and Zeger 1986), and
    allows for the choice among so many `tries`.
    """
    chosen = decisions.chosen
    sizes = np.bincount(decisions.data.world[decisions.cells.any(1)])
    design = np.array([*_regressors(decisions, model)])
    weighted = design * decisions.weights
    gram = weighted @ design.T
    inverse = np.linalg.pinv(gram, rcond=1e-10, hermitian=True)
    coefficients = inverse @ (weighted @ chosen)
    residuals = chosen - design.T @ coefficients
    for one, other in pairs:
        contrast = np.subtract(*np.eye(len(gram))[[one, other]])
        if not np.allclose(gram @ inverse @ contrast, contrast, atol=1e-5):
            continue  # What is held fixed tells the two groups apart.
        gaps = contrast @ coefficients
        scores = contrast @ inverse @ weighted * (residuals @ (gaps > 0))
        influence = np.bincount(decisions.person, scores)
        fewer = min(sizes[one], sizes[other])
        # One person's worth is added, or a small group that all got one answer would seem sure.
        error = np.sqrt(influence @ influence * fewer / (fewer - 1) + 1 / fewer**2)
        margin = -special.stdtrit(fewer - 1, (1 - required) / tries) * error
        yield gaps.clip(min=0).sum() - margin, one, other


def _shown_gaps(
    decisions: Decisions, model: Model, required: float
) -> Iterator[tuple[float, int, int]]:
    """The `_gaps` between the groups that are large enough.

    For doses, `chosen` holds prescriptions. One group's share up to a quartile is then held against
    the other's up to a margin more, as in the floor.
    """
    data = decisions.data
    sizes = np.bincount(data.world[decisions.cells.any(1)])
    groups = np.flatnonzero(sizes >= MIN_CHECKED_PEOPLE).tolist()
    pairs = list(combinations(groups, 2))
    if not pairs:
        return
    if decisions.doses is None:
        tries = len(pairs) * max(2.0 ** (decisions.chosen.any(0).sum() - 1) - 1, 1)
        yield from _gaps(decisions, model, required, pairs, tries)
        return
    cuts = np.unique(np.quantile(decisions.doses, [0.25, 0.5, 0.75], method="lower"))
    for one, cut in product(groups, cuts):
        limits = cut + data.schema.action_column.margin * (decisions.group != one)
        low = decisions.chosen[:, 1::2] * (decisions.chosen[:, ::2] <= limits[:, None] + 1e-9)
        shares = Decisions(data, low.sum(1, keepdims=True), decisions.cells)
        others = [(one, other) for other in groups if other != one]
        yield from _gaps(shares, model, required, others, 2 * len(pairs) * len(cuts))


def _in_each_group(policy: Policy, decisions: Decisions) -> list[np.ndarray]:
    """The answers at the decisions if everyone had each group in turn, with their own states."""
    data = decisions.data
    return [answers(policy, data._in_groups(k))[decisions.cells] for k in range(data.schema.worlds)]


def _thinned(data: Trajectories) -> Trajectories:
    return data.take(slice(None, None, data.attended.sum() // MAX_EVIDENCE_ROWS + 1))


@one_thread()
def reads_group(policy: Policy, data: Trajectories) -> bool:
    """Whether any answer on the recorded states changes when only the attributes do."""
    answered = _in_each_group(policy, Decisions(_thinned(data), np.zeros(0)))
    return bool(np.ptp(answered, 0).max(initial=0) > 1e-9)


def _direct_uses(policy: Policy, decisions: Decisions) -> Iterator[float]:
    """For each pair of groups, the share of decisions that change with the group alone.

    A policy may read the group to undo its effect on the states. So whatever part of the change in
    shares does not show between the real groups is left out.
    """
    answered = _in_each_group(policy, decisions)
    shares = {
        k: decisions.mean(decisions.chosen, decisions.group == k)
        for k in np.unique(decisions.group)
    }
    for one, other in combinations(range(len(answered)), 2):
        change = answered[one] - answered[other]
        direct = decisions.mean(change)
        offset = abs(direct)
        if one in shares and other in shares:
            offset -= (np.sign(direct) * (shares[one] - shares[other])).clip(0, offset)
        yield (decisions.mean(abs(change)) - offset).sum() / 2


@one_thread()
def shown_by_records(
    policy: Policy,
    model: Model,
    data: Trajectories,
    standard: Standard,
    *,
    picked: bool = False,
) -> str:
    """How the records show unfairness beyond the tolerance, or nothing if they do not. The people
    may have been `picked` by something that the group moves."""
    data = _thinned(data)
    cells = data.attended.copy()
    first = decided_once(policy, data)
    if first is not None:
        cells[:, first + 1 :] = False
    behaviour = isinstance(policy, LoggedCare)
    dosed = gives_doses(policy, data.schema)
    if behaviour:
        cells &= ~np.isnan(data.taken)
        taken = data.taken[cells]
        chosen = prescribed(taken[:, None]) if dosed else data.schema.action_column.spread(taken)
    else:
        chosen = responses(policy, data)[cells]
    decisions = Decisions(data, chosen, cells)
    decisions.doses = mean_dose(chosen) if dosed else None
    # Part of a gap may pass along a permitted edge, or come of the picking.
    if not (model.graph.permitted or picked):
        gaps = _shown_gaps(decisions, model, standard.required)
        lower, one, other = max(gaps, default=(0, 0, 0))
        names = data.schema.world_names
        if lower > standard.tolerance:
            return (
                f"on the records, the answers for the group {names[one]!r} and for the group "
                f"{names[other]!r} differ by at least {100 * lower:.1f} points"
            )
    # The behaviour policy is known only through a model, and a fair state is built with one.
    if behaviour or replays(policy) or dosed:
        return ""
    share = max(_direct_uses(policy, decisions), default=0)
    if share <= standard.tolerance:
        return ""
    return f"on the recorded states, at least {share:.1%} of the decisions change with the group"
