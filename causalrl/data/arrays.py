"""From arrays in PyCFRL's shapes to a table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data.ingest.codes import one_or_several
from causalrl.errors import DataError

_SHAPES = "zs (n, k), states (n, T + 1, d), actions (n, T) and rewards (n, T)"


def as_frame(
    arrays: Iterable[ArrayLike],
    ids: ArrayLike | None,
    sensitive_names: Sequence[str] | None,
    state_names: Sequence[str] | None,
    action: str,
    reward: str,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A table in the decision layout, and the keywords that read it.

    The `arrays` are the attributes z, the states s, the actions a and the rewards r.
    """
    try:
        z, s, a, r = map(np.asarray, arrays)
    except ValueError:
        raise DataError(f"The arrays are ragged. Pad them with NaN to {_SHAPES}.") from None
    given = f"{z.shape}, {s.shape}, {a.shape} and {r.shape}"
    if z.ndim == 1:
        z = z[:, None]
    if s.ndim == 2:
        s = s[..., None]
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
    position = np.where(step < steps - 1, person * (steps - 1) + step, -1)
    for name, values in ((action, a), (reward, r)):
        # Nullable types, so that the last row's blank does not turn action 1 into 1.0.
        cells = pd.array(values.ravel()) if values.dtype.kind in "biu" else values.ravel()
        table[name] = pd.Series(cells).array.take(position, allow_fill=True)
    return pd.DataFrame(table), {
        "id": "id",
        "time": "time",
        "sensitive": sensitive,
        "states": measured,
        "action": action,
        "reward": reward,
    }


def _names(names: Sequence[str] | None, stem: str, count: int, keyword: str) -> list[str]:
    """The names of an array's `count` columns: those given under `keyword`, or else numbered."""
    if names is None:
        return [f"{stem}{i + 1}" for i in range(count)]
    names = list(one_or_several(names))
    if len(names) != count:
        raise DataError(f"{keyword}= has {len(names)} names, but the array has {count} columns.")
    return names
