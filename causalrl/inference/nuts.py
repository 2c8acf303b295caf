"""Pyro's No-U-Turn sampler, in coordinates whitened by the Laplace approximation."""

from __future__ import annotations

import numpy as np
import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from causalrl.inference.laplace import Normal
from causalrl.inference.objective import Objective
from causalrl.scm.handlers import seeded, unvalidated


def nuts(
    objective: Objective,
    normal: Normal,
    rng: np.random.Generator,
    chains: int,
    length: int,
    warmup: int,
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Draws and whether each diverged, chain after chain, and the worst R-hat and sample size."""
    mean, root = torch.from_numpy(normal.mean), torch.from_numpy(normal.root)

    def potential(position: dict[str, Tensor]) -> Tensor:
        return -objective(mean + root @ position["offset"])

    runs, diverged = [], np.zeros((chains, length), bool)
    for chain in range(chains):
        offset = 1.5 * rng.standard_normal(len(mean))  # Spread out, so that R-hat can tell.
        while objective.height(normal.mean + normal.root @ offset) == -np.inf and offset.any():
            offset /= 2
        kernel = NUTS(potential_fn=potential, step_size=0.5, max_tree_depth=8)
        start = {"offset": torch.from_numpy(offset)}
        # Pyro leaves torch's validation as its own was; `unvalidated` puts the caller's back.
        with seeded(int(rng.integers(2**62))), unvalidated(), torch.enable_grad():
            sampler = MCMC(kernel, length, warmup, start, disable_progbar=True)
            sampler.run()
        runs.append(mean + sampler.get_samples()["offset"].detach() @ root.T)
        diverged[chain, sampler.diagnostics()["divergences"]["chain 0"]] = True
    draws = torch.stack(runs)
    figures = {
        "r_hat": float(split_gelman_rubin(draws).nan_to_num(np.inf, np.inf).max()),
        # Antithetic chains can give a negative estimate, which means better than independent.
        "ess": float(effective_sample_size(draws).abs().nan_to_num(0).min()),
        "divergences": float(diverged.sum()),
    }
    return draws.flatten(0, 1).numpy(), diverged.ravel(), figures
