"""A default mechanism's numbers, from the compiled loops."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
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
from causalrl.model.bound import Bound, FittedRows, Values

Drawn = tuple[flexible.Changes, np.ndarray, np.ndarray]
"""What a regression's kernel needs of some draws: the changes, the tables and the warps."""


class Compiled:
    """A form as the kernels read it, whatever its parameters."""

    def __init__(self, form: Form) -> None:
        self.form, self.names = form, sorted(filter(None, form.parents))
        self.categorical = form.family.name == "categorical"

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.form,)

    @cached_property
    def actions(self) -> int:
        return min(filter(None, map(len, (self.form.holding, self.form.ways))), default=1)

    @cached_property
    def tables(self) -> list[Tables]:
        leading = 0, 0, 0, 0, 0, self.actions
        return [Tables(regression, self.names, leading) for regression in self.form.regressions]

    @cached_property
    def _bare_tables(self) -> list[Tables]:
        return [Tables(regression, self.names) for regression in self.form.regressions]

    def log_posterior(self, rows: FittedRows) -> FormPosterior:
        own = {name: rows.parents[name] for name in self.names}
        return FormPosterior(self.form, self._bare_tables, own, rows.value, rows.weights)


@dataclass(frozen=True)
class BoundForm(Bound):
    """A compiled form with draws of its parameters."""

    compiled: Compiled
    parameters: Values

    @property
    def form(self) -> Form:
        return self.compiled.form

    @cached_property
    def _drawn(self) -> list[Drawn]:
        form, found = self.form, []
        sites = [x.detach().double().numpy() for x in self.parameters.values()]
        stay = np.full((len(sites[0]), len(form.holding)), NEVER)
        if form.holding:
            stay[:, np.array(form.holding)] = sites.pop()
        ways, slips = np.array(form.ways, float), special.ndtri(np.array(form.slips, float))
        for regression, tables in zip(form.regressions, self.compiled.tables, strict=True):
            own = {part: sites.pop(0) for part in regression.prior_scales}
            warp = warps(regression.knots, own.get("warp", stay[:, :0]))
            found.append((flexible.Changes(ways, slips, stay), tables(list(own.values())), warp))
        return found

    def _run(self, task: int, parents: Values, *given: Tensor | None, k: int = 0) -> Tensor | None:
        """`given` are the value and the two noises, as far as the task has them."""
        form, drawn = self.form, self._drawn[k]
        forced = form.forced(k, parents) if form.allowed else None
        known = [*given, forced, parents.get(form.previous or ""), parents.get(form.action or "")]
        if (
            found := operands(known + [parents[name] for name in self.compiled.names], drawn[1])
        ) is None:
            return None
        (draws, slots, people), plan = found.shape, self.compiled.tables[k]
        width = 1 + (task == flexible.ABDUCT and bool(form.holding))
        out = np.empty((draws, slots, people * width))
        if flexible.evaluate(task, plan.plan, plan.law, *drawn, found.table, people, out):
            return None
        shape = (draws, slots, people) if found.slotted else (draws, people)
        return torch.from_numpy(out.reshape(*shape, *[width] * (task == flexible.ABDUCT)))

    def log_probabilities(self, parents: Values) -> Tensor | None:
        if not (
            self.compiled.categorical and self.compiled.names
        ):  # Only a parent says how many axes there are.
            return None
        found, reached = [], np.zeros(())
        for k in range(len(self.form.regressions)):
            if (score := self._run(flexible.LOCATE, parents, None, None, None, k=k)) is None:
                return None
            both = np.stack([score.numpy(), -score.numpy()])
            log_cdf(both.flatten(), both.ravel())
            found.append(reached + both[0])
            reached = reached + both[1]
        return torch.from_numpy(np.stack([*found, reached], -1))

    def _nominal(self, parents: Values) -> Nominal | None:
        logits = self.log_probabilities(parents)
        return None if logits is None else Nominal(self.form.family, logits)

    def log_prob(self, parents: Values, value: Tensor) -> Tensor | None:
        if not self.compiled.categorical:
            return self._run(flexible.DENSITY, parents, value, None, None)
        if (logs := self.log_probabilities(parents)) is None:
            return None
        return logs.take_along_dim(self.form.family.level(value)[..., None], -1)[..., 0]

    def _noises(self, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        return noise[..., 0], noise[..., 1] if self.form.holding else None

    def abduct(self, parents: Values, value: Tensor, fresh: Tensor) -> Tensor | None:
        if not self.compiled.categorical:
            return self._run(flexible.ABDUCT, parents, value, *self._noises(fresh))
        found = self._nominal(parents)
        return found and found.noise_rule.abduct(found, value, fresh)

    def replay(self, parents: Values, noise: Tensor) -> Tensor | None:
        if not self.compiled.categorical:
            return self._run(flexible.REPLAY, parents, None, *self._noises(noise))
        found = self._nominal(parents)
        return found and found.noise_rule.replay(found, noise)
