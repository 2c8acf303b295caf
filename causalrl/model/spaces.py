"""Spaces: the values that a node can take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Space:
    """The values of a node, or those that a mechanism can give. By default, any one real number.

    Every value is held as a float64: a quantity as itself, and a label as its level number.
    """

    labels: tuple = ()
    """What the level numbers 0, 1, ... stand for, if the values are not quantities."""
    shape: tuple[int, ...] = ()
    """The event shape: that of one value."""
    support: Any = None
    """A torch constraint, unless the support is unknown or moves with parameters or parents."""

    @property
    def levels(self) -> int:
        """How many labels there are; 0 for a quantity."""
        return len(self.labels)

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Which of the values, (row,), lie in the support."""
        if self.support is None:
            return np.ones(len(values), bool)
        return self.support.check(torch.tensor(values)).numpy()


NUMBER = Space()
"""The space of any one real number."""
