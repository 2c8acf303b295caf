"""Whether a policy learnt anything: what it must beat, and whether it leaves the records behind."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from sklearn.neighbors import NearestNeighbors

from causalrl.constants.checks import DOSE_SUPPORT_TAIL, RARE_STATE_SHARE, UNFAMILIAR_SHARE_LIMIT
from causalrl.constants.work import (
    ACTION_RANKING_DRAWS,
    MAX_NEIGHBOUR_ROWS,
    UNFAMILIAR_DECISIONS,
    UNFAMILIAR_DRAWS,
)
from causalrl.data import Column, Trajectories
from causalrl.engine.simulation import simulate
from causalrl.errors import listing
from causalrl.evaluation.deployed import ValueDefinition, performance
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.model.records import Records
from causalrl.policies.preprocessor import indicators, numbers
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import Follow, PolicyRunner


def _unusual_doses(data: Trajectories) -> np.ndarray:
    """Which candidates lie in a tail of the recorded doses, or of those with which people began.

    To give one of them to everyone from the start could be an overdose, whatever the model says.
    """
    column = data.schema.action_column
    unusual = np.zeros(len(column.options), bool)
    for doses in (data.taken, data.taken[:, 0]) if data.schema.dosed else ():
        if not np.isnan(doses).all():
            low, high = np.nanquantile(doses, [DOSE_SUPPORT_TAIL, 1 - DOSE_SUPPORT_TAIL])
            unusual |= ~column.within(low, high)
    return unusual


def ranked_actions(
    draws: Draws, data: Trajectories, goal: ValueDefinition, plan: Plan
) -> list[int]:
    """The actions by their value if everyone got them, the best first. Unusual doses and unseen
    actions are last."""
    constants = [ConstantPolicy(data.schema, row) for row in np.eye(len(data.schema.actions))]
    rough = performance(constants, draws.take(slice(ACTION_RANKING_DRAWS)), data, goal, plan)
    utilities = [data.schema.sign * performance.value.mean for performance in rough]
    seen = data.schema.action_column.near(np.unique(data.taken)).sum(0)
    unusual = _unusual_doses(data)
    return sorted(range(len(rough)), key=lambda k: (not seen[k], unusual[k], -utilities[k]))


def _rare_values(
    column: Column, recorded: np.ndarray, simulated: np.ndarray
) -> Iterator[tuple[float, str]]:
    """The share of a state's simulated values at its rare labels, or in each tail, with words."""
    recorded, simulated = (values[~np.isnan(values)] for values in (recorded, simulated))
    if not len(recorded) or not len(simulated):
        return
    if column.levels:
        counts = np.bincount(recorded.astype(int), minlength=len(column.levels))
        rare = np.flatnonzero(counts < RARE_STATE_SHARE * len(recorded))
        labels = " or ".join(listing([column.levels[k]]) for k in rare)
        yield np.isin(simulated, rare).mean(), f"{column.name!r} is {labels}"
        return
    low, high = np.quantile(recorded, [RARE_STATE_SHARE, 1 - RARE_STATE_SHARE], method="nearest")
    yield (simulated < low).mean(), f"{column.name!r} is below {float(f'{low:.3g}'):g}"
    yield (simulated > high).mean(), f"{column.name!r} is above {float(f'{high:.3g}'):g}"


def unfamiliar(
    policy: Policy, draws: Draws, records: Records, goal: ValueDefinition, rng: np.random.Generator
) -> tuple[float, str]:
    """The share of a policy's decisions in states that the records hardly hold, and which they are.

    Each state is tried by itself. Then all are tried together: a simulated row is unfamiliar if it
    is further from half of the people than all but a few of the other half's rows are.
    """
    data = records.data
    draws = draws.take(slice(UNFAMILIAR_DRAWS))
    people = max(UNFAMILIAR_DECISIONS // goal.horizon // len(draws), 5)
    follow = Follow(rng, PolicyRunner([policy]))
    (cohort,) = simulate(draws, follow, people, goal.horizon, data, others=False)
    shares = [(0.0, "")]
    recorded_features = []
    simulated_features = []
    for state in data.schema.states:
        column = data.schema.columns[state]
        recorded = records.values[state][0].numpy()[data.followed]
        simulated = cohort.values[state][cohort.attended]
        shares += _rare_values(column, recorded, simulated)
        recorded_features += numbers(recorded, len(indicators(column)))
        simulated_features += numbers(simulated, len(indicators(column)))
    if max(shares)[0] < UNFAMILIAR_SHARE_LIMIT and len(data.schema.states) > 1:
        table = np.nan_to_num(recorded_features).T
        spread = np.where(np.ptp(table, 0) > 0, table.std(0), 1)
        odd = np.nonzero(data.followed)[0] % 2 == 1
        known, other, new = (
            rows[rng.permutation(len(rows))[:MAX_NEIGHBOUR_ROWS]] / spread
            for rows in (table[odd], table[~odd], np.nan_to_num(simulated_features).T)
        )
        if len(known) and len(other):
            nearest = NearestNeighbors(n_neighbors=1).fit(known).kneighbors
            far = np.quantile(nearest(other)[0], 1 - RARE_STATE_SHARE) + 1e-6
            shares.append(
                (np.mean(nearest(new)[0] > far), "the states are in a mix unlike anyone's")
            )
    return max(shares)
