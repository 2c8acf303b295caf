"""Fair states and rewards as a table, for any other learner."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl._runtime.seeds import Stream, stream
from causalrl.data import Trajectories
from causalrl.data.schema import TIME
from causalrl.data.treatments import separated
from causalrl.errors import CausalRLError
from causalrl.model.model import Draws
from causalrl.policies.fair_states import FairStates
from causalrl.qlearning.transitions import fair_histories


def fair_table(frozen: Draws, data: Trajectories, seed: int) -> pd.DataFrame:
    """A row for each step, in the decision layout, indexed by (person, step) positions."""
    rng = stream(seed, Stream.FAIR_TABLE)
    schema = data.schema
    fair = FairStates.of(frozen, data, rng)
    sampled = fair_histories(fair, data, 1, rng)
    person, step = cells = np.nonzero(data.followed)
    columns = {schema.id: data.ids[person]}

    def add(name: str, values: np.ndarray) -> None:
        columns[apart(name, {*columns, *schema.action_names, str(schema.terminal)})] = values

    if schema.has_time:
        columns[schema.time] = schema.clock.column(data.times[cells])
    for name, values in zip(fair.names(), sampled.features[:, 0], strict=True):
        if not name == schema.time == TIME:  # Otherwise the time is there already.
            add(name, values[cells])
    actions = {**data.values, **separated(schema, data.values)}
    for name in schema.action_names:
        columns[name] = schema.columns[name].decode(actions[name][cells])
    decided = data.decisions[cells]
    if frozen.model.has_reward:
        add("fair_reward", np.where(decided, sampled.reward[0][cells], np.nan))
    if schema.terminal:
        flags = np.where(decided, data.values[schema.terminal][cells], np.nan)
        columns[schema.terminal] = schema.columns[schema.terminal].decode(flags)
    if schema.weights and data.weights is not None:
        add(schema.weights, data.weights[person])
    return pd.DataFrame(columns, [person, step])


def cross_fitted(
    refit: Callable[[Trajectories], Draws], data: Trajectories, folds: int, seed: int
) -> pd.DataFrame:
    """`fair_table`, with each person's rows from a fit that left their fold out (Chernozhukov et
    al. 2018). Every group is dealt evenly among the folds."""
    if not 2 <= folds <= len(data) or 1 in np.bincount(data.world):
        raise CausalRLError(
            "Cross-fitting needs from 2 folds to one per person, and two people in each group."
        )
    order = np.lexsort((stream(seed, Stream.FOLDS).random(len(data)), data.world))
    fold = order.argsort() % folds
    parts = []
    for k in range(folds):
        held_out = np.flatnonzero(fold == k)
        table = fair_table(refit(data.take(fold != k)), data.take(held_out), seed + k)
        parts.append(table.rename(held_out.__getitem__, level=0))
    return pd.concat(parts, join="inner").sort_index()
