"""The Laplace approximation of a whole model, under missing cells by data augmentation.

p(θ | recorded) = ∫ p(θ | recorded, missing) p(missing | recorded) d missing (Tanner and Wong 1987).
The first factor is a normal at each completed table's mode, all with one covariance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl._runtime.threads import side_by_side
from causalrl.constants.checks import MAX_EM_DRIFT
from causalrl.constants.work import (
    AUGMENTATION_CHAINS,
    AUGMENTATION_ROUNDS,
    AUGMENTATION_WARMUP,
    EM_WINDOW,
    MAX_EM_ROUNDS,
)
from causalrl.inference.copula.estimation import fit_copula
from causalrl.inference.correction import corrected
from causalrl.inference.draws import as_draws, parameters_at
from causalrl.inference.ensemble import Ensemble, ensemble_draws, has_network
from causalrl.inference.laplace import Normal, find_normal, laplace, nearby_mode
from causalrl.inference.latent.imputation import Smoother
from causalrl.inference.latent.marginal import Marginal, objectives
from causalrl.inference.options import Sampling
from causalrl.model.bound import Values
from causalrl.model.model import Draws
from causalrl.model.records import Records


def _distance(normal: Normal, point: np.ndarray) -> float:
    """How many SDs the point lies from the mean, along the axis where that is most."""
    return abs(np.linalg.solve(normal.root, point - normal.mean)).max()


class Modes:
    """A normal at the mode of each block that has parameters, at first given the `records`.

    With a `base`, only the behaviour policy is fitted, and that draw gives the other parameters.
    For missing cells, call `settle` and then `augment`.
    """

    completed: Records | None = None
    """The imputation at which the modes settled."""
    sampled = 0
    """For how many people `correct` ran a sampler."""
    _gibbs: Smoother | None = None

    def __init__(
        self, records: Records, progress: bool | None = False, base: Draws | None = None
    ) -> None:
        self.model = model = records.model
        self.data = records.data
        self.base = base
        self._run = partial(side_by_side, threads=model.compiled)
        parts = objectives(records, model.behaviour if base else model.stated)
        parts = [part for part in parts if part.coordinates.sizes]
        tasks = [partial(find_normal, part) for part in parts if not has_network(part)]
        self.normals = self._run(tasks, "Finding modes", progress)
        self.ensembles = [Ensemble.of(part) for part in parts if has_network(part)]

    @property
    def means(self) -> list[np.ndarray]:
        """Each block's mode."""
        return [normal.mean for normal in self.normals]

    def draws(self, points: Sequence = ()) -> Draws:
        """The model at each block's points, (draw, coordinate), or else at the modes."""
        parameters = {**parameters_at(self.normals, points or self.means), **self.network_estimates}
        return as_draws(self.model, parameters, self.base)

    @property
    def network_estimates(self) -> Values:
        """The one estimate of the blocks that have a network, and so no normal."""
        return parameters_at(self.ensembles, [ensemble.mean for ensemble in self.ensembles])

    def network_draws(self, sampling: Sampling, rng: np.random.Generator) -> Values:
        """The draws of those blocks."""
        return ensemble_draws(self.ensembles, self.draws(), sampling.draws, rng, sampling.progress)

    def _fit_copula(self) -> None:
        draw = self.draws()
        self.base = replace(draw, copula=fit_copula(draw, self.sampler.records, self.rng))

    def _maximise(self, k: int, records: Records, last: bool) -> None:
        """The M step for one block. The costly curvature is measured only at the `last`, or after
        a long move."""
        normal = self.normals[k]
        normal.objective = normal.objective.on(records)
        mode = nearby_mode(normal)
        if last or _distance(normal, mode) > 6:
            self.normals[k] = laplace(normal.objective, mode, near=True)
        else:
            normal.mean = mode

    def settle(self, rng: np.random.Generator, filled: Values | None = None) -> None:
        """Run stochastic EM, from any `filled` columns, until the modes stop drifting.

        The normals are then those of the last imputation, and the `base` has its copula.
        """
        self.rng = rng
        self.sampler = sampler = Smoother(self.draws(), self.data, rng, filled)
        if not sampler.gapped:
            return
        recorded = Records.of(self.model, self.data)
        self._touched = [
            k
            for k, normal in enumerate(self.normals)
            if any(
                len(sampler.records.whole(equation)[0]) > len(recorded.whole(equation)[0])
                for equation in normal.objective.equations
            )
        ]
        """The blocks that have rows with a gap."""
        trail = []
        settled = False
        while not settled:
            trail.append(self.means)
            if len(trail) % EM_WINDOW == 1:
                self._fit_copula()
            sampler.use(self.draws())
            self.completed = sampler.sweep(1).draw(0)
            # The more is missing, the more slowly the modes leave those of the complete rows.
            earlier = trail[-EM_WINDOW:][0]
            settled = len(trail) >= allowance(EM_WINDOW) and all(
                _distance(self.normals[k], earlier[k]) < MAX_EM_DRIFT for k in self._touched
            )
            if not settled and len(trail) >= allowance(MAX_EM_ROUNDS):
                shortcut(
                    f"Imputation was stopped after {len(trail)} rounds, with the fit still moving."
                )
                settled = True
            self._run([partial(self._maximise, k, self.completed, settled) for k in self._touched])
        self._fit_copula()

    def correct(self, rng: np.random.Generator) -> None:
        """Correct the latent nodes' block for the error of its particles."""
        if self.normals and isinstance(self.normals[-1].objective, Marginal):
            self.normals[-1], self.sampled = corrected(self.normals[-1], self.draws(), rng)

    def _refit(self, modes: list[np.ndarray], chain: int) -> None:
        """Move one chain's `modes`, (chain, coordinate) for each block, to its new imputation."""
        records = self.sampler.records.draw(chain)
        for k in self._touched:
            normal = self.normals[k]
            objective = normal.objective.on(records)
            objective.cells = normal.objective.cells
            modes[k][chain] = nearby_mode(Normal(objective, modes[k][chain], normal.root))

    def augment(self, sampling: Sampling) -> None:
        """Give each normal its `shifts`, by data augmentation: draw, impute, refit, and repeat.

        Their spread is the uncertainty that the missing cells add.
        """
        chains = AUGMENTATION_CHAINS
        kept = allowance(AUGMENTATION_ROUNDS)
        modes = [np.tile(mean, (chains, 1)) for mean in self.means]
        # Chains that started afresh from the past would pull the modes back to the complete rows'.
        self.sampler.use(self.draws(modes))
        self.sampler.sweep(2)
        trail = []
        for _ in track(range(allowance(AUGMENTATION_WARMUP) + kept), "Imputing", sampling.progress):
            points = [
                mode + normal.noise(chains, self.rng) @ normal.root.T
                for mode, normal in zip(modes, self.normals, strict=True)
            ]
            self.sampler.use(self.draws(points))
            self.sampler.sweep(1)
            self._run([partial(self._refit, modes, chain) for chain in range(chains)])
            trail.append(list(map(np.copy, modes)))
        for normal, *rounds in zip(self.normals, *trail[-kept:], strict=True):
            normal.shifts = np.vstack(rounds) - normal.mean
        imputations = kept * chains
        # The chains of NUTS impute for themselves.
        if self._touched and imputations < sampling.draws and sampling.method != "nuts":
            shortcut(
                f"The {sampling.draws} draws share {imputations} imputations of the missing cells."
            )

    def impute(self, points: Sequence) -> Records:
        """One Gibbs step for the missing cells, for chains at these points of each block."""
        assert self.completed
        draws = self.draws(points)
        self._gibbs = self._gibbs or Smoother(draws, self.data, self.rng, self.completed.values)
        self._gibbs.use(draws)
        return self._gibbs.sweep(1)
