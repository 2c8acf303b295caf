"""What the policies that were learnt from records share: their source, and any fair state."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data import Trajectories
from causalrl.policies.fair_states import FairStates
from causalrl.policies.protocol import CodedPolicy
from causalrl.policies.serving.gate import Gate
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.storage.fields import plain, saved_as


def fingerprints(data: Trajectories) -> np.ndarray:
    """A number for each person, from their id and their rewards."""
    table = pd.DataFrame({"rewards": np.nan_to_num(data.rewards).cumsum(1)[:, -1]})
    if data.schema.has_id:
        table["id"] = data.ids.astype(str)
    elif data.schema.states:
        table["state"] = data.values[min(data.schema.states)][:, 0]
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


@dataclass(frozen=True, eq=False)
class Source:
    """The records that a policy was learnt from, so that an audit can tell when it meets them."""

    digest: str
    people: ArrayLike = ()
    """Their fingerprints, which are not saved."""

    def among(self, data: Trajectories) -> np.ndarray:
        """The positions of those of these people whom the policy learnt from."""
        if data.digest == self.digest:
            return np.arange(len(data))
        return np.flatnonzero(np.isin(fingerprints(data), self.people))


plain.register(Source, lambda source: source.digest)


def short_hash(*chunks: bytes) -> str:
    """A mark for a policy's memories. Users store it, so the same bytes must always give it."""
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:16]


@saved_as(
    "familiar=_training_range source=_source",
    _training_range=TrainingRange,
    _source=lambda digest, _: Source(digest),
)
@dataclass(frozen=True, eq=False, kw_only=True)
class LearntPolicy(CodedPolicy):
    """A policy that was learnt from records."""

    _training_range: TrainingRange | None = None
    _source: Source | None = None

    @property
    def _fair(self) -> FairStates | None:
        """The fair state that it reads, if it reads one."""
        raise NotImplementedError

    @property
    def replays(self) -> int:
        return self._fair.particles if self._fair else 0

    def _digest(self, prefix: str = "") -> str:
        """A hash of some text and of the fair state's parameters, which tells fits apart."""
        parameters = self._fair.frozen.parameters if self._fair else {}
        arrays = (parameters[site].numpy().tobytes() for site in sorted(parameters))
        return short_hash(prefix.encode(), *arrays)

    def _gate(self, **needs: Any) -> Gate:
        """A gate with the training range, the fair state's model, and these other fields."""
        return Gate(self._training_range, self._fair.frozen.model if self._fair else None, **needs)
