"""The regressions that fitted Q-iteration can use: a basis, a network, or a user's regressor."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.dummy import DummyRegressor

from causalrl.constants.work import MAX_Q_TERMS, MAX_SHARED_Q_WEIGHTS
from causalrl.errors import CausalRLError
from causalrl.mechanisms import network
from causalrl.qlearning.regression.basis import Basis, Expansion
from causalrl.qlearning.regression.coding import ActionCoding
from causalrl.qlearning.regression.ridge import ContrastRidge, Distinct, Ridge
from causalrl.qlearning.regression.seeding import seeded_copy
from causalrl.qlearning.regression.shared import Products, SharedRidge
from causalrl.qlearning.transitions import Transitions

_TUNING_FITS = 1, 2, 6, 16
"""The fits that set the ridge's penalties. Then they stay put, so that iteration settles."""

QFunction = Callable[[np.ndarray], np.ndarray]
"""From states, (feature, row), to values, (action, row)."""

Regression = Callable[[np.ndarray], tuple]
"""From each decision's discounted future to the Q function of reward + future, and its values."""


class BasisLearner:
    """The default: ridge regression on a basis. The reward and the future are fitted apart, as
    their noise differs."""

    def __init__(self, rows: Transitions, coding: ActionCoding) -> None:
        states = rows.states.shape[1]
        # States that no decision links count as one person's. So do those of all simulated people,
        # who repeat the records' outliers.
        person = np.zeros(states, int)
        person[rows.then] = person[rows.now] = np.minimum(rows.person, rows.simulated_from)
        shared = coding.orders is not None
        room = (MAX_SHARED_Q_WEIGHTS if shared else 1000) / coding.parts
        most = int(np.clip(min(room, 1e8 / states), 12, MAX_Q_TERMS))
        self.basis = Basis.of(rows.states, most, "the Q function", person)
        self.coding = coding.matrix if shared else None
        self.design: Distinct | Products
        ridge: Callable[[np.ndarray], Ridge]
        if shared:
            self.design = Products(self.basis, rows, coding)
            ridge = partial(SharedRidge, self.design)
        else:
            self.design = Distinct(self.basis, rows, coding.parts)
            ridge = partial(ContrastRidge, self.design)
        weight = rows.reward_weight * ~np.isnan(rows.reward)
        self.reward = ridge(weight)
        alike = np.array_equal(weight, rows.weight)  # Then the Gram matrices are shared.
        self.future = copy.copy(self.reward) if alike else ridge(rows.weight)
        reward = np.nan_to_num(rows.reward)
        self.reward.tune(reward)
        self.immediate = self.reward.solve(reward)
        """The weights of the reward alone: (action, term)."""
        self.expected = self.design.fitted(self.immediate)
        """Each decision's fitted reward."""
        self.fits = 0

    def __call__(self, future: np.ndarray) -> tuple[Expansion, np.ndarray]:
        """The Q function for reward + `future`, and its values: (action, state)."""
        self.fits += 1
        self.tuned = self.fits in _TUNING_FITS
        """Whether the latest fit set the penalties."""
        if self.tuned:
            self.future.tune(future)
        weights = self.immediate + self.future.solve(future)
        return Expansion(self.basis, weights, coding=self.coding), self.design.values(weights)


@dataclass(frozen=True)
class Neural:
    """A neural Q function, for `fqi(q=Neural(...))`.

    Each iteration trains for up to `epochs`, and stops once the error on the `validation` share
    of people has not fallen for `patience` epochs.
    """

    layers: Sequence[int] = (32, 32)
    learning_rate: float = 3e-3
    epochs: int = 30
    patience: int = 3
    validation: float = 0.2

    def __post_init__(self) -> None:
        least = min(*self.layers, self.epochs, self.patience, self.learning_rate)
        if least <= 0 or not 0 <= self.validation < 1:
            raise CausalRLError("Neural needs positive settings, and a validation share below 1.")


@dataclass
class Network:
    """A trained multilayer perceptron, from (feature, row) to (action, row)."""

    centre: np.ndarray
    spread: np.ndarray
    """How the features were standardised in training: each (feature, 1)."""
    layers: Sequence
    """Each layer's weight and bias."""

    def __post_init__(self) -> None:
        # A saved mean and SD would give an outlier away, so the first layer absorbs them.
        (weight, bias), *later = self.layers
        weight = weight / self.spread
        self.layers = [(weight, bias - self.centre[:, 0] @ weight), *later]
        self.centre = np.zeros_like(self.centre)
        self.spread = np.ones_like(self.spread)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        layers: Any = [tuple(map(torch.from_numpy, layer)) for layer in self.layers]
        batches = torch.tensor(states).double().T.split(2_000)
        return torch.cat([network.forward(layers, batch) for batch in batches]).numpy().T


def _network_learner(
    settings: Neural, rows: Transitions, coding: ActionCoding, rng: np.random.Generator
) -> Regression:
    """Weighted least squares by a network, each of whose fits goes on from the last."""
    centre = rows.states.mean(1)[:, None]
    spread = rows.states.std(1)[:, None]
    spread[spread == 0] = 1
    layers = network.new_layers([len(centre), *settings.layers, coding.parts], rng)
    inputs = torch.from_numpy((rows.states - centre) / spread).T[rows.now]
    weight = torch.from_numpy(rows.weight)
    taken = torch.from_numpy(coding.at(rows.action))
    held_out = (rng.random(rows.person.max() + 1) < settings.validation)[rows.person]

    def fit(future: np.ndarray) -> tuple:
        nonlocal layers
        target = rows.reward + future
        usable = target[rows.weight > 0]
        unit = usable.std() or 1.0
        outputs = torch.from_numpy((target - usable.mean()) / unit)

        def loss(layers: network.Layers, batch: np.ndarray) -> torch.Tensor:
            predicted = (network.forward(layers, inputs[batch]) * taken[batch]).sum(1)
            return (weight[batch] * (predicted - outputs[batch]) ** 2).mean()

        layers = network.train(
            layers,
            loss,
            held_out,
            rng,
            learning_rate=settings.learning_rate,
            epochs=settings.epochs,
            patience=settings.patience,
        )
        *hidden, (last, bias) = ([part.numpy() for part in layer] for layer in layers)
        last, bias = (unit * x @ coding.matrix.T for x in (last, bias))
        q = Network(centre, spread, [*hidden, (last, bias + usable.mean())])
        return q, q(rows.states)

    return fit


def _predictions(regressors: list, states: np.ndarray) -> np.ndarray:
    """The Q function of a fitted scikit-learn regressor for each action."""
    return np.stack([regressor.predict(states.T).ravel() for regressor in regressors])


def _shared_predictions(regressor: Any, inputs: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The Q function of one regressor, which reads the state and then an action's `inputs`."""
    tables = (np.c_[states.T, np.tile(x, (states.shape[1], 1))] for x in inputs)
    return np.stack([regressor.predict(table).ravel() for table in tables])


def _regressor_learner(
    regressor: Any, rows: Transitions, coding: ActionCoding, rng: np.random.Generator
) -> Regression:
    """A copy of the user's regressor for each label, or one that also reads the dose or the
    treatments.

    Not every regressor takes weights. So the survivors' weight goes into the target, and people
    with sampling weights are repeated in proportion.
    """
    regressor = seeded_copy(regressor, int(rng.integers(2**31)))

    read = np.zeros(coding.parts, bool) if coding.orders is None else coding.orders == 1
    inputs = np.c_[rows.states.T[rows.now], coding.at(rows.action)[:, read]]

    def fit_rows(which: np.ndarray | bool, future: np.ndarray) -> Any:
        usable = np.flatnonzero(which & (rows.weight > 0))
        if not len(usable):  # An action that was never taken gets the lowest target.
            return DummyRegressor().fit([[0]], [min(rows.reward + future)])
        sampling = rows.sampling_weight[usable]
        share = rows.weight[usable] / sampling if rows.going_on.min() < 1 else np.ones(len(usable))
        target = rows.reward[usable] + future[usable] * share / np.average(share, 0, sampling)
        copies = np.diff(np.rint(sampling.cumsum() / sampling.mean()), prepend=0).astype(int)
        with torch.enable_grad():  # The regressor may train a network.
            return clone(regressor).fit(inputs[usable.repeat(copies)], target.repeat(copies))

    def fit(future: np.ndarray) -> tuple:
        if read.any():
            q = partial(_shared_predictions, fit_rows(True, future), coding.matrix[:, read])
        else:
            fits = [fit_rows(rows.action == k, future) for k in range(len(coding.matrix))]
            q = partial(_predictions, fits)
        return q, q(rows.states)

    return fit


def learner_for(
    q: Any, rows: Transitions, coding: ActionCoding, rng: np.random.Generator
) -> Regression:
    """The regression that `fqi`'s `q` stands for, whose values are Q's: (action, state)."""
    if q is None:
        return BasisLearner(rows, coding)
    neural = isinstance(q, Neural)
    if not (neural or all(hasattr(q, method) for method in ("fit", "predict", "get_params"))):
        raise CausalRLError(
            f"q must be None, causalrl.Neural(...) or a scikit-learn regressor, not {q!r}."
        )
    missing = np.isnan(rows.reward)
    if missing.any():  # These learners regress the whole target, so need every reward.
        expected = BasisLearner(rows, coding).expected
        rows = replace(rows, reward=np.where(missing, expected, rows.reward))
    return (_network_learner if neural else _regressor_learner)(q, rows, coding, rng)
