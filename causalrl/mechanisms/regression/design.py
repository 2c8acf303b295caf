"""A node's rows, and the design matrices of a regression's terms on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from causalrl.constants.work import DESIGN_CHUNK_ROWS
from causalrl.mechanisms.regression.form import Form, Regression
from causalrl.mechanisms.regression.predictor import crossed
from causalrl.mechanisms.regression.terms import PREDICTED, Names, Term
from causalrl.model.bound import FittedRows
from causalrl.model.mechanism import Observations


@dataclass
class Rows:
    """A node's recorded values and their parents."""

    parents: dict[str, Tensor]
    value: Tensor
    weights: np.ndarray
    """How much each row counts: its sampling weight, or 1."""
    person: np.ndarray
    """Whose each row is."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """By the id of some inputs, the work on them that other nodes with these rows share."""
    _design: Any = field(default=None, init=False)

    @classmethod
    def of(cls, given: Observations | FittedRows) -> Rows:
        count = len(given.value)
        parents = {name: x.double() for name, x in given.parents.items()}
        weights = np.ones(count) if given.weights is None else given.weights.numpy()
        person = np.arange(count) if given.people is None else given.people
        return cls(parents, given.value, weights, person)

    def __len__(self) -> int:
        return len(self.value)

    def take(self, places: np.ndarray | slice) -> Rows:
        parents = {name: x[places] for name, x in self.parents.items()}
        return Rows(parents, self.value[places], self.weights[places], self.person[places])

    def sample(self, most: int) -> Rows:
        """All of them, or so many at random."""
        if len(self) <= most:
            return self
        return self.take(np.random.default_rng(0).choice(len(self), most, replace=False))

    def chunks(self) -> Iterator[Rows]:
        """Parts whose design matrices fit in memory. They are kept only if there is one."""
        size = DESIGN_CHUNK_ROWS
        for start in range(0, len(self), size):
            yield self if len(self) <= size else self.take(slice(start, start + size))

    def design(self, regression: Regression) -> Design:
        """The design for a regression, which is kept until one with other inputs is asked for."""
        last = self._design and self._design.regression
        if not (last and last.inputs is regression.inputs and last.layers is regression.layers):
            made = None if regression.layers else self.shared.get(id(regression.inputs))
            self._design = Design(regression, self, made)
        return self._design

    def actions(self, form: Form) -> np.ndarray:
        """The action that each row follows, or 0 if the form reads none."""
        return np.broadcast_to(form.taken(self.parents), len(self))

    def stayed(self, form: Form) -> np.ndarray:
        """The rows in which an action held the value."""
        if not form.holding:
            return np.zeros(len(self), bool)
        repeats = (self.value == self.parents[str(form.previous)]).numpy()
        return repeats & np.array(form.holding)[self.actions(form)]

    def modelled(self, form: Form, k: int, *, or_all: bool = False) -> Rows:
        """The rows in which a form's kth regression has a say, with the outcome that it models.

        With `or_all`, rows that stayed or stopped at an earlier level count if there are no others.
        """
        rows = self
        kept = ~self.stayed(form)
        if form.categorical:
            level = form.family.level(self.value)
            rows = replace(self, value=(level == k).double())
            kept = level.numpy() >= k
        hurdles = form.stops(self.parents)
        stops = hurdles.doses
        for stop in stops[:k]:
            kept &= (self.value != stop).numpy()
        if k < len(stops):
            rows = replace(self, value=(self.value == stops[k]).double())
            if k:  # After no dose, the first hurdle has had this one's say.
                kept &= (stops[0] != stops[k]).numpy()
        elif stops:
            rows = replace(self, value=hurdles.amount(self.value))
        if or_all and not kept.any():
            kept = ~kept
        if form.allowed:
            kept &= form.forced(k, self.parents).numpy() == 0
        return rows if kept.all() else rows.take(np.flatnonzero(kept))


class Design:
    """The (weight, row) design matrices of some rows, for any regression with the same inputs."""

    def __init__(self, regression: Regression, rows: Rows, made: dict | None = None) -> None:
        """What is `made` may be shared with others that have the same rows and inputs."""
        self.regression = regression
        self.features = regression.features(rows.parents)
        self.rows = len(rows)
        self._made = {} if made is None else made
        self._latest: dict[str, tuple[Sequence[Term], np.ndarray]] = {}
        self._gram: tuple[Any, Any] = None, None

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gives, or gave when it was first asked for under this key."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def basis(self, kind: str, of: Names = ()) -> np.ndarray:
        """A term's basis, (feature, row). The kind `by` is the coding of some moderators."""
        if kind == "product":  # There are too many to keep.
            return crossed(self.basis("bounded", of[:1]), self.basis("bounded", of[1:]))
        return self.once((kind, of), lambda: self._basis(kind, of))

    def _basis(self, kind: str, of: Names) -> np.ndarray:
        if not of:
            return np.ones((1, self.rows))
        if kind == "by":
            return crossed(self.basis("by", of[:-1]), self.basis("linear", of[-1:]))
        spec = self.regression.inputs[of[0]]
        if kind == "smooth":
            return abs(self.basis("bounded", of) - np.vstack(spec.knots)) - np.vstack(spec.offsets)
        if kind == "curve":
            return [spec.curve] @ self.spline(of)
        if kind == "neural":
            columns = self.features[kind, of]
        else:
            columns = self.features.matrix("linear" if kind == "past" else kind, of)
        return np.ascontiguousarray(columns.numpy().T)

    def spline(self, of: Names) -> np.ndarray:
        """One parent's bounded value, and then its smooth basis."""
        return np.vstack([self.basis("bounded", of), self.basis("smooth", of)])

    def fill(self, terms: Sequence[Term], out: np.ndarray, coding_of: Any = None) -> np.ndarray:
        """As many of the first rows of `out` as the terms have weights, holding their columns.

        `coding_of` may give something else than the coding of a term's moderators.
        """
        stop = 0
        for term in terms:
            coding = coding_of(term.by) if coding_of else self.basis("by", term.by)
            basis = self.basis(term.basis, term.of)
            start = stop
            stop += len(coding) * len(basis)
            np.multiply(coding[:, None], basis, out[start:stop].reshape(len(coding), *basis.shape))
        return out[:stop]

    def matrices(self, regression: Regression) -> dict[str, np.ndarray]:
        """Each predicted part's matrix. It is kept for as long as its terms stay the same."""
        matrices = {}
        for part, terms in regression.predicted.items():
            if part not in self._latest or self._latest[part][0] != terms:
                out = np.empty((sum(map(regression.width, terms)), self.rows))
                self._latest[part] = terms, self.fill(terms, out)
            matrices[part] = self._latest[part][1]
        return matrices

    def predictors(self, regression: Regression, weights: np.ndarray) -> np.ndarray:
        """The linear predictors that the kernels read: (part, row)."""
        predictors = np.zeros((regression.depth, self.rows))
        for part, matrix in self.matrices(regression).items():
            predictors[PREDICTED.index(part)] = weights[regression.spans[part]] @ matrix
        return predictors

    def gram(self, matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """X diag(weights) X' for a `matrix` X.

        With one scale for everyone the weights are all alike, and one X X' serves for every step.
        """
        if np.ptp(weights):
            scaled = matrix * np.sqrt(weights)
            return scaled @ scaled.T
        if self._gram[0] is not matrix:
            self._gram = matrix, matrix @ matrix.T
        return weights[0] * self._gram[1]
