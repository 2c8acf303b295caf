"""The default mechanism: a flexible regression whose form is chosen from a node's rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.errors import ModelError, listing
from causalrl.mechanisms.regression.compiled import BoundForm
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.estimating import estimating_equations
from causalrl.mechanisms.regression.form import Form
from causalrl.mechanisms.regression.likelihood import FormPosterior
from causalrl.mechanisms.selection.choice import choose_form
from causalrl.model.bound import Bound, EstimatingEquations, FittedRows, LogPosterior, Values
from causalrl.model.mechanism import Doubt, Mechanism, Observations
from causalrl.model.noise.rules import Distribution
from causalrl.model.specification import Override


class Default(Mechanism):
    """The mechanism of a node that has none of yours. Subclass it, or hold one, to build on it.

    `family` is the column's type, by name or by the two ends of a bounded column; by default it
    is read from the values. `neural` gives the hidden layers of a network to add. `additive`
    restricts the noise to one normal for everyone.
    """

    repair = remembers = True

    def __init__(
        self, *, family: Override | None = None, neural: Sequence[int] = (), additive: bool = False
    ) -> None:
        self._family = family
        self._neural = tuple(neural)
        self._additive = additive
        self._chosen: Form | None = None
        self.correlation_by_group = not additive
        self._start: dict[str, Tensor] = {}

    @property
    def _form(self) -> Form:
        if self._chosen is None:
            raise ModelError("A default mechanism takes its form from data. Fit the model.")
        return self._chosen

    @torch.no_grad()
    def adapt(self, observed: Observations) -> Default:
        if not len(observed.value):
            raise ModelError(
                f"No row records {observed.node!r} together with all of its parents "
                f"({listing(observed.parents)}), so its default mechanism cannot be chosen. "
                "Remove an edge, limit its stages, or write it."
            )
        form, self._start = choose_form(observed, self._family, self._neural, self._additive)
        self._chosen = form
        self.family = form.family.name
        return self

    def __call__(self, /, **parents: Tensor) -> Distribution:
        return self._form(parents)

    @property
    def _plain(self) -> bool:
        """Whether the form says all that the mechanism does."""
        return type(self).__call__ is Default.__call__

    @property
    def _compiled(self) -> bool:
        """Whether the kernels can stand in for it. They have no networks."""
        return self._plain and not any(regression.layers for regression in self._form.regressions)

    @property
    def self_contained(self) -> bool:
        return type(self) is Default and (self._chosen is None or self._compiled)

    def bind(self, parameters: Values) -> Bound:
        return BoundForm(self._form, parameters) if self._compiled else Bound()

    def log_posterior(self, rows: FittedRows) -> LogPosterior | None:
        return FormPosterior(self._form, Rows.of(rows)) if self._compiled else None

    def estimating_equations(
        self, rows: FittedRows, mode: np.ndarray
    ) -> Iterable[tuple[slice, EstimatingEquations]]:
        return estimating_equations(self._form, rows, mode) if self._plain else ()

    def reads(self, parents: Sequence[str]) -> tuple[str, ...]:
        used = parents if self._chosen is None else self._chosen.parents
        return tuple(parent for parent in parents if parent in used)

    def start(self) -> Mapping[str, Any]:
        return self._start

    def shrinkage(self) -> Mapping[str, Any]:
        return self._form.shrinkage()

    def doubts(self) -> Sequence[Doubt]:
        return list(self._form.doubts())

    def holds(self, values: np.ndarray) -> np.ndarray:
        return self._form.family.holds(values) | bool(self._form.hurdles)

    def limits(self) -> Sequence[float]:
        return self._form.limits

    def describe(self) -> str:
        return self._form.describe()

    def labels(self) -> Mapping[str, Sequence[str]]:
        return self._form.labels()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self._form)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Default:
        mechanism = cls()
        mechanism._chosen = Form.from_dict(saved)
        mechanism.family = mechanism._chosen.family.name
        return mechanism
