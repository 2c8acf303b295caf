"""Stochastic variational inference: a full-rank normal, fitted on minibatches of people.

Pyro's `SVI` keeps its state in the global parameter store, and does not correct its minibatches.
"""

from __future__ import annotations

import numpy as np

from causalrl.constants.work import MAX_SVI_BATCHES, SVI_BATCH_ROWS
from causalrl.inference.laplace import Normal


def svi(normal: Normal, rng: np.random.Generator, steps: int) -> None:
    """Improve a normal in place, by natural-gradient ascent of the evidence lower bound.

    ELBO(m, R) = E log p(m + R ε | data) + log |R|, for standard normal ε (Kucukelbir et al. 2017).
    A minibatch's gradient is corrected by its known error at the start, so that its noise
    does not swamp a posterior that a large sample has made narrow (Johnson and Zhang 2013).
    The result is the mean of the later half of the steps.
    """
    objective = normal.objective
    mean = normal.mean
    root = normal.root
    people = len(objective.records.data)
    rows = max(len(person) for person, _ in objective.cells)
    count = min(-(-rows // SVI_BATCH_ROWS), MAX_SVI_BATCHES, people) or 1
    batches = [(objective, 0 * mean)]
    if count > 1:
        whole = objective.gradient(mean)[1]
        batches = []
        for members in np.array_split(rng.permutation(people), count):
            batch = objective.on(objective.records.take(members))
            batch.adapt(mean)
            batches.append((batch, whole - batch.gradient(mean, count)[1]))
    normal.mean = 0 * mean
    normal.root = 0 * root
    burn_in = steps // 2
    for step in range(steps):
        batch, correction = batches[rng.integers(count)]
        noise = rng.standard_normal(len(mean))
        up, down = (
            (batch.gradient(mean + root @ x, count)[1] + correction) @ root for x in (noise, -noise)
        )
        # The shift and the stretch both vanish when the posterior is this very normal.
        shift = (up + down) / 2
        stretch = np.outer((up - down) / 2 + noise, noise)
        stretch = (stretch + stretch.T) / 4
        if not np.isfinite(stretch).all():  # The draw went too far, so shrink in that direction.
            shift = 0 * noise
            stretch = -np.outer(noise, noise) / (noise @ noise)
        length = np.max([np.linalg.norm(shift), np.linalg.norm(stretch), 1e-9])
        rate = min(0.15 / (1 + 8 * step / steps), 0.4 / length)
        mean = mean + rate * root @ shift
        root = root + rate * root @ stretch
        if step >= burn_in:
            normal.mean += mean / (steps - burn_in)
            normal.root += root / (steps - burn_in)
