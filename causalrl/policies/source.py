"""Whose records a policy was learnt from, so that an audit can tell when it meets them again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from causalrl.data import Trajectories


def _fingerprints(data: Trajectories) -> np.ndarray:
    """A number for each person, from their id and their rewards."""
    table = pd.DataFrame({"rewards": np.nan_to_num(data.rewards).cumsum(1)[:, -1]})
    if data.schema.has_id:
        table["id"] = data.ids.astype(str)
    else:
        table["state"] = data.values[min(data.schema.states)][:, 0]
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


@dataclass(frozen=True, eq=False)
class Source:
    """The training data's digest, and its people's fingerprints. Only the digest is saved."""

    digest: str
    people: np.ndarray | None = None

    @classmethod
    def of(cls, data: Trajectories) -> Source:
        return cls(data.digest, _fingerprints(data))

    def among(self, data: Trajectories) -> np.ndarray:
        """The positions of those of these people whom the policy learnt from."""
        if data.digest == self.digest:
            return np.arange(len(data))
        known = () if self.people is None else self.people
        return np.flatnonzero(np.isin(_fingerprints(data), known))
