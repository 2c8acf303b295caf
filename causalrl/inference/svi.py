"""Stochastic variational inference: a full-rank normal, fitted on minibatches of people.

Pyro's `SVI` keeps its state in the global parameter store, and does not correct its minibatches.
"""

from __future__ import annotations

import numpy as np

from causalrl.inference.laplace import Normal
from causalrl.inference.objective import Objective

_BATCH_ROWS, _MOST_BATCHES = 10_000, 100


def svi(objective: Objective, start: Normal, rng: np.random.Generator, steps: int) -> Normal:
    """Natural-gradient ascent of the evidence lower bound, from the Laplace approximation.

    ELBO(m, R) = E log p(m + R ε | data) + log |R|, for standard normal ε (Kucukelbir et al. 2017).
    A minibatch's gradient is corrected by its known error at the start, so that its noise
    does not swamp a posterior that a large sample has made narrow (Johnson and Zhang 2013).
    """
    people, rows = len(objective.records.data), max(len(person) for person, _ in objective.cells)
    count = min(-(-rows // _BATCH_ROWS), _MOST_BATCHES, people)
    batches, corrections = [objective], [np.zeros_like(start.mean)]
    if count > 1:
        parts = np.array_split(rng.permutation(people), count)
        batches = [objective.on(objective.records.take(part)) for part in parts]
        for batch in batches:
            batch.adapt(start.mean)
        whole = objective.gradient(start.mean)[1]
        corrections = [whole - batch.gradient(start.mean, count)[1] for batch in batches]
    mean, root = start.mean, start.root
    mean_sum, root_sum, kept = 0 * mean, 0 * root, steps - steps // 2
    for step in range(steps):
        k, noise = rng.integers(len(batches)), rng.standard_normal(len(mean))
        up, down = (
            (batches[k].gradient(mean + sign * root @ noise, len(batches))[1] + corrections[k])
            @ root
            for sign in (1, -1)
        )
        # Both vanish when the posterior is this very normal.
        shift, stretch = (up + down) / 2, np.outer((up - down) / 2 + noise, noise)
        stretch = (stretch + stretch.T) / 4
        if not np.isfinite(stretch).all():  # The draw went too far, so draw in that direction.
            shift, stretch = 0 * noise, -np.outer(noise, noise) / (noise @ noise)
        rate = 0.15 / (1 + 8 * step / steps)
        rate = min(rate, 0.4 / np.max([np.linalg.norm(shift), np.linalg.norm(stretch), 1e-9]))
        mean, root = mean + rate * root @ shift, root + rate * root @ stretch
        if step >= steps // 2:
            mean_sum, root_sum = mean_sum + mean, root_sum + root
    return Normal(mean_sum / kept, root_sum / kept, start.converged)
