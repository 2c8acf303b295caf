"""Fair states and rewards as a table, for any other learner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl._runtime.seeds import Stream, stream
from causalrl.data import Trajectories
from causalrl.data.schema import TIME
from causalrl.errors import CausalRLError
from causalrl.model.model import Draws
from causalrl.policies.fair_states import FairStates
from causalrl.qlearning.transitions import fair_histories


def fair_table(frozen: Draws, data: Trajectories, seed: int) -> pd.DataFrame:
    """A row for each step, in the decision layout, indexed by (person, step) positions."""
    rng, schema = stream(seed, Stream.FAIR_TABLE), data.schema
    fair = FairStates.of(frozen, data, rng)
    sampled, (person, step) = fair_histories(fair, data, 1, rng), np.nonzero(data.followed)
    columns: dict[str, Any] = {schema.id: data.ids[person]}
    if schema.has_time:
        columns[schema.time] = schema.clock.column(data.times[person, step])
    events = {name for name in (schema.action, schema.terminal) if name}
    for name, values in zip(fair.names(), sampled.features[:, 0, person, step], strict=True):
        if name != TIME or schema.time != TIME:  # Otherwise the time is there already.
            columns[apart(name, {*columns, *events})] = values
    decided = data.decisions[person, step]
    if action := schema.action:
        columns[action] = schema.columns[action].decode(data.values[action][person, step])
    if frozen.model.has_reward:
        name = apart("fair_reward", {*columns, *events})
        columns[name] = np.where(decided, sampled.reward[0, person, step], np.nan)
    if terminal := schema.terminal:
        flags = np.where(decided, data.values[terminal][person, step], np.nan)
        columns[terminal] = schema.columns[terminal].decode(flags)
    if schema.weights and data.weights is not None:
        columns[apart(schema.weights, columns)] = data.weights[person]
    return pd.DataFrame(columns, pd.MultiIndex.from_arrays([person, step]))


def cross_fitted(
    refit: Callable[[Trajectories], Draws], data: Trajectories, folds: int, seed: int
) -> pd.DataFrame:
    """Each person's rows from a fit that left their fold out (Chernozhukov et al. 2018)."""
    if not 2 <= folds <= len(data) or 1 in np.bincount(data.world):
        raise CausalRLError(
            "Cross-fitting needs from 2 folds to one per person, and two people in each group."
        )
    fold, parts = np.empty(len(data), int), []
    order = np.lexsort((stream(seed, Stream.FOLDS).random(len(data)), data.world))
    fold[order] = np.arange(len(data)) % folds
    for k in range(folds):
        own = np.flatnonzero(fold == k)
        table = fair_table(refit(data.take(fold != k)), data.take(own), seed + k)
        parts.append(table.rename(own.__getitem__, level=0))
    return pd.concat(parts, join="inner").sort_index()
