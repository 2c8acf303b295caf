"""The posterior of one block of parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl.inference.effects.averaging import Placed
from causalrl.inference.effects.calibration import calibrations
from causalrl.inference.laplace import Normal
from causalrl.inference.objective import Objective


@dataclass(frozen=True)
class Block:
    """Draws of one objective's parameters, and a normal like them, on the unconstrained scale."""

    objective: Objective
    points: np.ndarray
    centre: np.ndarray
    covariance: np.ndarray
    figures: dict[str, float]
    normal: Normal | None = None
    """The posterior given the objective's own rows, which are one imputation's."""
    averaged: np.ndarray | None = None
    """The mean of the points, if they were spread over forms. `centre` is from before that."""

    @classmethod
    def of(cls, objective: Objective, points: np.ndarray, figures: dict[str, float]) -> Block:
        covariance = np.atleast_2d(np.cov(points.T, bias=True))
        return cls(objective, points, points.mean(0), covariance, figures)

    @property
    def mean(self) -> np.ndarray:
        return self.centre if self.averaged is None else self.averaged

    @cached_property
    def doubts(self) -> list[Placed]:
        places = self.objective.coordinates.places
        return [
            Placed(doubt, places(equation, doubt), (equation.node, doubt.attributes))
            for equation in self.objective.equations
            for doubt in equation.mechanism.doubts()
        ]

    def shrunk(self, but: Sequence[Placed] = ()) -> np.ndarray:
        """(I + C P)⁻¹ m: the mean of N(m, C) after a further prior N(0, P⁻¹) (Lindley and Smith
        1972). P is diagonal, and holds the mechanisms' `shrinkage` for all weights `but` these."""
        asked = (e.scoped(e.mechanism.shrinkage()) for e in self.objective.equations)
        precision = self.objective.coordinates.per_site(asked)
        for placed in but:
            precision[placed.places] = 0
        return np.linalg.solve(np.eye(len(precision)) + self.covariance * precision, self.centre)

    def calibrated(self) -> Block:
        """The block held to the records, if its mechanism is a default one."""
        block = self
        for one in calibrations(self.objective, self.normal) if self.normal else ():
            block = replace(
                block,
                points=one.points(block.points, block.centre),
                centre=one.points(block.centre, block.centre),
                covariance=one.covariance(block.covariance),
            )
        return block
