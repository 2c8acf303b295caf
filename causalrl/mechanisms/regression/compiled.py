"""The kernel of a default mechanism."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causalrl.kernels.jit import operands
from causalrl.kernels.normal import log_cdf
from causalrl.mechanisms.regression.distribution import NEVER, Nominal
from causalrl.mechanisms.regression.form import Form
from causalrl.mechanisms.regression.kernels import flexible
from causalrl.mechanisms.regression.likelihood import FormPosterior
from causalrl.mechanisms.regression.tables import Tables, warps
from causalrl.model.kernel import Parents, Weights

Drawn = tuple[flexible.Changes, np.ndarray, np.ndarray]
"""What a regression's kernel needs of some draws: the changes, the tables and the warps."""


class Compiled:
    def __init__(self, form: Form) -> None:
        self.form, self.names = form, sorted(filter(None, form.parents))
        self.categorical = form.family.name == "categorical"

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.form,)

    @cached_property
    def _actions(self) -> int:
        return min(filter(None, map(len, (self.form.holding, self.form.ways))), default=1)

    @cached_property
    def _tables(self) -> list[Tables]:
        leading = 0, 0, 0, 0, 0, self._actions
        return [Tables(regression, self.names, leading) for regression in self.form.regressions]

    @cached_property
    def _drawn(self) -> Callable[[Weights], list[Drawn]]:
        """A run asks about the same draws at every step, and in turn about a policy's own."""
        return lru_cache(maxsize=6)(self._prepared)

    def _prepared(self, weights: Weights) -> list[Drawn]:
        form, found = self.form, []
        sites = [x.detach().double().numpy() for x in weights]
        stay = np.full((len(sites[0]), len(form.holding)), NEVER)
        if form.holding:
            stay[:, np.array(form.holding)] = sites.pop()
        ways, slips = np.array(form.ways, float), special.ndtri(np.array(form.slips, float))
        for regression, tables in zip(form.regressions, self._tables, strict=True):
            own = {part: sites.pop(0) for part in regression.prior_scales}
            warp = warps(regression.knots, own.get("warp", stay[:, :0]))
            found.append((flexible.Changes(ways, slips, stay), tables(list(own.values())), warp))
        return found

    def _run(
        self, task: int, weights: Weights, parents: Parents, *given: Tensor | None, k: int = 0
    ) -> Tensor | None:
        """`given` are the value and the two noises, as far as the task has them."""
        form, drawn = self.form, self._drawn(weights)[k]
        forced = form.forced(k, parents) if form.allowed else None
        known = [*given, forced, parents.get(form.previous or ""), parents.get(form.action or "")]
        if (found := operands(known + [parents[name] for name in self.names], drawn[1])) is None:
            return None
        (draws, slots, people), plan = found.shape, self._tables[k]
        width = 1 + (task == flexible.ABDUCT and bool(form.holding))
        out = np.empty((draws, slots, people * width))
        if flexible.evaluate(task, plan.plan, plan.law, *drawn, found.table, people, out):
            return None
        shape = (draws, slots, people) if found.slotted else (draws, people)
        return torch.from_numpy(out.reshape(*shape, *[width] * (task == flexible.ABDUCT)))

    def log_chances(self, weights: Weights, parents: Parents) -> Tensor | None:
        if not (self.categorical and self.names):  # Only a parent says how many axes there are.
            return None
        found, reached = [], np.zeros(())
        for k in range(len(self.form.regressions)):
            if (
                score := self._run(flexible.LOCATE, weights, parents, None, None, None, k=k)
            ) is None:
                return None
            both = np.stack([score.numpy(), -score.numpy()])
            log_cdf(both.flatten(), both.ravel())
            found.append(reached + both[0])
            reached = reached + both[1]
        return torch.from_numpy(np.stack([*found, reached], -1))

    def _nominal(self, weights: Weights, parents: Parents) -> Nominal | None:
        logits = self.log_chances(weights, parents)
        return None if logits is None else Nominal(self.form.family, logits)

    def log_density(self, weights: Weights, parents: Parents, value: Tensor) -> Tensor | None:
        if not self.categorical:
            return self._run(flexible.DENSITY, weights, parents, value, None, None)
        if (logs := self.log_chances(weights, parents)) is None:
            return None
        return logs.take_along_dim(self.form.family.level(value)[..., None], -1)[..., 0]

    def _noises(self, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        return noise[..., 0], noise[..., 1] if self.form.holding else None

    def abduct(
        self, weights: Weights, parents: Parents, value: Tensor, fresh: Tensor
    ) -> Tensor | None:
        if not self.categorical:
            return self._run(flexible.ABDUCT, weights, parents, value, *self._noises(fresh))
        found = self._nominal(weights, parents)
        return found and found.noise_rule.abduct(found, value, fresh)

    def replay(self, weights: Weights, parents: Parents, noise: Tensor) -> Tensor | None:
        if not self.categorical:
            return self._run(flexible.REPLAY, weights, parents, None, *self._noises(noise))
        found = self._nominal(weights, parents)
        return found and found.noise_rule.replay(found, noise)

    @cached_property
    def _bare_tables(self) -> list[Tables]:
        return [Tables(regression, self.names) for regression in self.form.regressions]

    def log_posterior(self, parents: Parents, value: Tensor, mass: Tensor | None) -> FormPosterior:
        own = {name: parents[name].double() for name in self.names}
        return FormPosterior(self.form, self._bare_tables, own, value.double(), mass)
