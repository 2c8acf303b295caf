"""A default mechanism's densities, abduction and replay, from the compiled loops."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causalrl.kernels.jit import operands
from causalrl.kernels.normal import log_cdf
from causalrl.mechanisms.regression.distribution import NEVER, Nominal
from causalrl.mechanisms.regression.form import Form
from causalrl.mechanisms.regression.hurdle import Stops
from causalrl.mechanisms.regression.kernels import flexible
from causalrl.model.bound import Bound, Values


class BoundForm(Bound):
    """A form with draws of its parameters.

    A method gives None if its tensors do not suit the kernel, or hold a label that does not exist.
    The Pyro function is then run, and raises any error.
    """

    def __init__(self, form: Form, parameters: Values) -> None:
        self.form = form
        weights = torch.cat(list(parameters.values()), 1).detach().double().numpy()
        self._draws = len(weights)
        stay = np.full((self._draws, len(form.holding)), NEVER)
        stay[:, np.flatnonzero(form.holding)] = weights[:, form.spans[-1].stop :]
        changes = flexible.Changes(np.array(form.ways, float), special.ndtri(form.slips), stay)
        self._arguments = [
            (tables.plan, x.law, changes, tables(weights[:, span]), x.warp_table(weights[:, span]))
            for x, tables, span in zip(form.regressions, form.tables, form.spans, strict=True)
        ]
        """For each regression, what `flexible.evaluate` takes between the task and the operands."""

    def _run(
        self,
        task: int,
        parents: Values,
        value: Tensor | None = None,
        noise: Tensor | None = None,
        k: int = 0,
    ) -> Tensor | None:
        """One of the kernel's tasks, for the kth regression."""
        form = self.form
        leading = [
            value,
            None if noise is None else noise[..., 0],
            None if noise is None or not form.holding else noise[..., 1],
            form.forced(k, parents) if form.allowed else None,
            parents.get(form.previous or ""),
            parents.get(form.action or ""),
        ]
        given = operands(leading + [parents[name] for name in form.parents], self._draws)
        if given is None:
            return None
        shape = given.shape
        people = shape[-1]
        width = 1
        if task == flexible.ABDUCT:
            width += bool(form.holding)
            shape += (width,)
        out = np.empty(shape)
        flat = out.reshape(len(out), -1, people * width)
        invalid = flexible.evaluate(task, *self._arguments[k], given.table, people, flat)
        return None if invalid else torch.from_numpy(out)

    def _past_hurdles(
        self, join: Callable[..., Tensor], amount: Tensor | None, parents: Values, given: Tensor
    ) -> Tensor | None:
        """What `join` makes of the amount's result, the hurdles and the value or noise `given`."""
        form = self.form
        if amount is None or not form.hurdles:
            return amount
        shaped = amount.new_zeros([1] * amount.ndim)  # There may be no parent to give the axes.
        scores = [
            self._run(flexible.LOCATE, parents, shaped, k=k) for k in range(len(form.hurdles))
        ]
        return (
            None
            if any(x is None for x in scores)
            else join(form.stops(parents), amount, scores, given)
        )

    def log_probabilities(self, parents: Values) -> Tensor | None:
        if not (self.form.categorical and self.form.parents):
            return None  # Only a parent says how many axes there are.
        logs = []
        reached = np.zeros(())
        for k in range(len(self._arguments)):
            score = self._run(flexible.LOCATE, parents, k=k)
            if score is None:
                return None
            stop_or_not = np.stack([score.numpy(), -score.numpy()])
            log_cdf(stop_or_not.flatten(), stop_or_not.ravel())
            logs.append(reached + stop_or_not[0])
            reached = reached + stop_or_not[1]
        return torch.from_numpy(np.stack([*logs, reached], -1))

    def log_prob(self, parents: Values, value: Tensor) -> Tensor | None:
        if not self.form.categorical:
            amount = self.form.stops(parents).amount(value) if self.form.hurdles else value
            density = self._run(flexible.DENSITY, parents, amount, k=len(self.form.hurdles))
            return self._past_hurdles(Stops.log_prob, density, parents, value)
        logs = self.log_probabilities(parents)
        if logs is None:
            return None
        return logs.take_along_dim(self.form.family.level(value)[..., None], -1)[..., 0]

    def abduct(self, parents: Values, value: Tensor, fresh: Tensor) -> Tensor | None:
        if self.form.hurdles:
            return None  # The action is the same in every world, so this is seldom asked.
        if not self.form.categorical:
            return self._run(flexible.ABDUCT, parents, value, fresh)
        logs = self.log_probabilities(parents)
        return None if logs is None else Nominal(self.form.family, logs).abduct(value, fresh)

    def replay(self, parents: Values, noise: Tensor) -> Tensor | None:
        if not self.form.categorical:
            amount = self._run(flexible.REPLAY, parents, noise=noise, k=len(self.form.hurdles))
            return self._past_hurdles(Stops.replay, amount, parents, noise)
        logs = self.log_probabilities(parents)
        return None if logs is None else Nominal(self.form.family, logs).replay(noise)
