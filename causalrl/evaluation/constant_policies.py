"""Whether a policy learnt anything: what it must beat, and whether it leaves the records behind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.neighbors import NearestNeighbors

from causalrl.data import Trajectories
from causalrl.engine.simulation import simulate
from causalrl.errors import listing
from causalrl.evaluation.deployed import ValueDefinition, values
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.model.records import Records
from causalrl.policies.preprocessor import indicators, numbers
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import Follow, PolicyRunner

_RANKING_DRAWS, _DRAWS, _DECISIONS, _ROWS = 24, 20, 10_000, 4_000
_HARDLY, OFTEN = 0.01, 0.1


def ranked_actions(
    draws: Draws, data: Trajectories, goal: ValueDefinition, plan: Plan
) -> list[int]:
    """By their value if everyone got them, the best first. Those never taken come last."""
    taken, single = data.taken, np.eye(len(data.schema.actions))
    constants = [ConstantPolicy(data.schema, row) for row in single]
    rough = values(constants, draws.take(slice(_RANKING_DRAWS)), data, goal, plan)
    return sorted(range(len(single)), key=lambda k: (not (taken == k).any(), -rough[k][0].mean))


def best_constant_probabilities(
    ranked: Sequence[int], limits: Sequence[float]
) -> tuple[float, ...]:
    """The best action up to its capacity, then the next, and so on."""
    probabilities = np.zeros(len(limits))
    probabilities[list(ranked)] = np.diff(np.take(limits, ranked).cumsum().clip(max=1), prepend=0)
    return tuple(probabilities)


def _one_at_a_time(
    data: Trajectories, name: str, recorded: np.ndarray, simulated: np.ndarray
) -> Iterator[tuple[float, str]]:
    recorded, simulated = (x[~np.isnan(x)] for x in (recorded, simulated))
    if not len(recorded) or not len(simulated):
        return
    if levels := data.schema.columns[name].levels:
        rare = np.bincount(recorded.astype(int), minlength=len(levels)) < _HARDLY * len(recorded)
        labels = " or ".join(listing([x]) for x, y in zip(levels, rare, strict=True) if y)
        yield rare[simulated.astype(int)].mean(), f"{name!r} is {labels}"
        return
    low, high = np.quantile(recorded, [_HARDLY, 1 - _HARDLY], method="nearest")
    yield (simulated < low).mean(), f"{name!r} is below {float(f'{low:.3g}'):g}"
    yield (simulated > high).mean(), f"{name!r} is above {float(f'{high:.3g}'):g}"


def _together(
    recorded: np.ndarray, person: np.ndarray, simulated: np.ndarray, rng: np.random.Generator
) -> float:
    """The share of simulated rows that are further from half of the people than all but a few of
    the other half's rows are."""
    spread, odd = np.where(np.ptp(recorded, 0) > 0, recorded.std(0), 1), person % 2 == 1
    known, other, new = (
        x[rng.permutation(len(x))[:_ROWS]] / spread
        for x in (recorded[odd], recorded[~odd], simulated)
    )
    if not len(known) or not len(other):
        return 0.0
    nearest = NearestNeighbors(n_neighbors=1).fit(known).kneighbors
    return float(np.mean(nearest(new)[0] > np.quantile(nearest(other)[0], 1 - _HARDLY) + 1e-6))


def unfamiliar(
    policy: Policy, draws: Draws, records: Records, goal: ValueDefinition, rng: np.random.Generator
) -> tuple[float, str]:
    """The share of its decisions in states that the records hardly hold, in words too."""
    data, schema, draws = records.data, records.data.schema, draws.take(slice(_DRAWS))
    people, decide = (
        max(_DECISIONS // goal.horizon // len(draws), 5),
        Follow(rng, PolicyRunner([policy])),
    )
    (cohort,) = simulate(draws, decide, people, goal.horizon, data, others=False)
    recorded = {x: records.values[x][0].numpy()[data.followed] for x in schema.states}
    simulated = {x: cohort.values[x][cohort.attended] for x in schema.states}
    found = (y for x in schema.states for y in _one_at_a_time(data, x, recorded[x], simulated[x]))
    share, where = max(found, default=(0.0, ""))
    if share < OFTEN and len(schema.states) > 1:
        known, new = (
            np.nan_to_num(
                [y for n, x in own.items() for y in numbers(x, len(indicators(schema.columns[n])))]
            ).T
            for own in (recorded, simulated)
        )
        mixed = _together(known, np.nonzero(data.followed)[0], new, rng)
        share, where = max((share, where), (mixed, "the states are in a mix unlike anyone's"))
    return float(share), (
        f"The policy takes people to states that the records hardly hold: {where} at {share:.0%} "
        f"of its decisions, and at about {_HARDLY:.0%} or fewer of the recorded ones. Its value "
        "there is the model's guess."
    )
