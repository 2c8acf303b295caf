"""Trajectories to and from arrays in PyCFRL's shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data.cohort import Cohort
from causalrl.errors import DataError

_SHAPES = "zs (n, k), states (n, T + 1, d), actions (n, T) and rewards (n, T)"


def as_frame(
    zs: ArrayLike,
    states: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    ids: ArrayLike | None,
    sensitive_names: Sequence[str] | None,
    state_names: Sequence[str] | None,
    action_name: str,
    reward_name: str,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A table in the decision layout, and the keywords that read it."""
    try:
        z, s, a, r = (np.asarray(array) for array in (zs, states, actions, rewards))
    except ValueError:
        raise DataError(f"The arrays are ragged. Pad them with NaN to {_SHAPES}.") from None
    given = f"{z.shape}, {s.shape}, {a.shape} and {r.shape}"
    z, s = z[:, None] if z.ndim == 1 else z, s[..., None] if s.ndim == 2 else s
    if (
        (z.ndim, s.ndim) != (2, 3)
        or not a.shape == r.shape == (len(z), s.shape[1] - 1)
        or len(s) != len(z)
    ):
        raise DataError(f"The arrays must have the shapes {_SHAPES}, not {given}.")
    n, steps = s.shape[:2]
    people = np.arange(n) if ids is None else np.ravel(ids)
    if len(people) != n or len(pd.unique(people)) != n:
        raise DataError(f"ids= must hold {n} different ids, one for each person.")
    sensitive = _names(sensitive_names, "z", z.shape[1], "sensitive_names")
    measured = _names(state_names, "state", s.shape[2], "state_names")

    # Trailing NaN pads a shorter follow-up; it is not a run of missed visits.
    filled = ~pd.isna(s).all(2)
    filled[:, :-1] |= ~pd.isna(a) | ~pd.isna(r)
    filled[:, 0] = True
    person, step = np.nonzero(filled[:, ::-1].cumsum(1)[:, ::-1])
    table = {"id": people[person], "time": step}
    table |= {name: z[person, i] for i, name in enumerate(sensitive)}
    table |= {name: s[person, step, i] for i, name in enumerate(measured)}
    for name, values in ((action_name, a), (reward_name, r)):
        # Nullable types, so that the last row's blank does not turn action 1 into 1.0.
        cells = pd.array(values.ravel()) if values.dtype.kind in "biu" else values.ravel()
        position = np.where(step < steps - 1, person * (steps - 1) + step, -1)
        table[name] = pd.Series(cells).array.take(position, allow_fill=True)
    return pd.DataFrame(table), {
        "id": "id",
        "time": "time",
        "sensitive": sensitive,
        "states": measured,
        "action": action_name,
        "reward": reward_name,
    }


def _names(names: Sequence[str] | None, stem: str, count: int, keyword: str) -> list[str]:
    if names is None:
        return [f"{stem}{i + 1}" for i in range(count)]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise DataError(f"{keyword}= has {len(names)} names, but the array has {count} columns.")
    return names


def as_arrays(data: Cohort) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    schema, horizon = data.schema, data.horizon
    if schema.action is None or schema.reward is None:
        raise DataError("The arrays need an action and a reward column. Use to_frame() instead.")

    def numbers(name: str) -> np.ndarray:
        column = schema.columns[name]
        if column.levels is None or any(isinstance(level, str) for level in column.levels):
            return data.values[name].copy()
        return column.decode(data.values[name]).astype(float)

    states = np.stack([numbers(name) for name in schema.states], axis=2)
    states = np.pad(states, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)[:, : horizon + 1]
    zs = np.stack([numbers(name) for name in schema.sensitive], axis=1)
    return zs, states, numbers(schema.action)[:, :horizon], data.rewards[:, :horizon].copy()
