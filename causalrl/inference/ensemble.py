"""Doubt about a network's weights, by a bootstrap ensemble.

Many different weights give a network the same function, so no normal describes their posterior, and
its mode overfits. Each member is instead trained on a bootstrap sample of the people, until it
stops gaining on those who were left out (Heskes 1997). The members stand in for posterior draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.work import (
    ENSEMBLE_MEMBERS,
    HELD_OUT_SHARE,
    MAX_NORMAL_WEIGHTS,
    MAX_TRAINING_STEPS,
    TRAINING_PATIENCE,
)
from causalrl.errors import ModelError, listing
from causalrl.inference.laplace import maximise, require_possible, starting_point
from causalrl.inference.latent.imputation import complete
from causalrl.inference.objective import Objective
from causalrl.model.bound import Values
from causalrl.model.model import Draws
from causalrl.model.records import Records

_CHECKED_EVERY = 5
"""The steps between two looks at the people who were left out."""


def has_network(objective: Objective) -> bool:
    """Whether a block has more `pyro.param` weights than a normal can be trusted with."""
    sites = {name: site for e in objective.equations for name, site in e.sites.items()}
    return sum(site.shape.numel() for site in sites.values() if site.weight) > MAX_NORMAL_WEIGHTS


def trained(objective: Objective, start: np.ndarray, people: np.ndarray) -> np.ndarray:
    """The point on L-BFGS's path for these `people`, with repeats, that best predicts the rest."""
    records = objective.records
    rest = np.setdiff1d(np.arange(len(records.data)), people)
    training, held_out = (objective.on(records.take(x)) for x in (people, rest))
    scores: list[float] = []
    best = start
    steps = 0

    @torch.no_grad()
    def look(point: np.ndarray) -> None:
        nonlocal best, steps
        steps += 1
        if steps % _CHECKED_EVERY:
            return
        training.adapt(point)
        held_out.adapt(point)
        likelihood, _ = held_out.likelihood_and_prior(objective.coordinates.parameters(point))
        scores.append(float(likelihood.nan_to_num(-np.inf)))
        since = len(scores) - 1 - np.argmax(scores)
        if not since:
            best = point.copy()
        elif since * _CHECKED_EVERY >= max(TRAINING_PATIENCE, steps / 3):
            raise StopIteration

    most = allowance(MAX_TRAINING_STEPS)
    last = maximise(training, start, look, maxiter=most, maxcor=30)
    if not scores:
        return last
    if steps >= most and np.argmax(scores) == len(scores) - 1:
        shortcut(f"The training of {listing(objective.names)} was stopped while it still gained.")
    return best


@dataclass
class Ensemble:
    """A block with a network, and one estimate of its parameters."""

    objective: Objective
    start: np.ndarray
    mean: np.ndarray
    """The estimate. Weights cannot be averaged, so it is a network of its own."""

    @classmethod
    def of(cls, objective: Objective) -> Ensemble:
        """The estimate from all but a few of the people, which depends on no seed."""
        people = len(objective.records.data)
        if people * HELD_OUT_SHARE < 2:
            raise ModelError(
                f"The network of {listing(objective.names)} needs at least "
                f"{2 / HELD_OUT_SHARE:.0f} people, so that some can say when to stop training."
            )
        start = starting_point(objective)
        require_possible(objective, start)
        kept = np.random.default_rng(0).permutation(people)[round(people * HELD_OUT_SHARE) :]
        return cls(objective, start, trained(objective, start, np.sort(kept)))

    def member(self, records: Records, rng: np.random.Generator) -> np.ndarray:
        """The parameters from one bootstrap sample of these records' people."""
        count = len(records.data)
        left_out = rng.integers(count)  # So that there is always someone to predict.
        people = rng.choice(np.delete(np.arange(count), left_out), count)
        return trained(self.objective.on(records), self.start, np.sort(people))


def ensemble_draws(
    ensembles: Sequence[Ensemble],
    mode: Draws,
    count: int,
    rng: np.random.Generator,
    progress: bool | None = False,
) -> Values:
    """So many draws of the networks' sites, in which the members take turns.

    With missing cells, each member learns from an imputation of its own, under the `mode`.
    """
    size = min(allowance(ENSEMBLE_MEMBERS), count)
    parameters: dict = {}
    for ensemble in ensembles:
        records = ensemble.objective.records
        if size < count:
            names = listing(ensemble.objective.names)
            shortcut(f"The {count} draws of {names} share {size} trained networks.")
        points = []
        for _ in track(range(size), "Training networks", progress):
            if records.gapped:
                filled = complete(mode, records.data, rng).values
                records = Records.of(
                    mode.model, records.data, {x: filled[x] for x in records.gapped}
                )
            points.append(ensemble.member(records, rng))
        parameters |= ensemble.objective.coordinates.parameters(
            np.array(points)[np.arange(count) % size]
        )
    return parameters
