"""The regressions that fitted Q-iteration can use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import clone

from causalrl.errors import CausalRLError
from causalrl.mechanisms import network
from causalrl.qlearning.basis import Basis, Expansion
from causalrl.qlearning.ridge import Distinct, Ridge
from causalrl.qlearning.seeding import seeded_copy
from causalrl.qlearning.transitions import Transitions

QFunction = Callable[[np.ndarray], np.ndarray]
"""From states, (feature, row), to values, (action, row)."""


def _owners(rows: Transitions) -> np.ndarray:
    """Whose each state is. Those that no decision links count as one person's."""
    person = np.zeros(rows.states.shape[1], int)
    person[rows.then] = rows.person
    person[rows.now] = rows.person
    # Simulated people repeat the records' outliers, so together they count as one.
    return person if rows.simulated_from is None else person.clip(max=rows.simulated_from)


class BasisLearner:
    """The default. The reward and the future are fitted apart, as their noise differs."""

    def __init__(self, rows: Transitions, actions: int) -> None:
        most = int(np.clip(min(1000 / actions, 1e8 / rows.states.shape[1]), 12, 250))
        self.basis = Basis.of(rows.states, most, "the Q function", _owners(rows))
        self.fits = 0
        self.design, known = Distinct(self.basis, rows, actions), ~np.isnan(rows.reward)
        self.reward = Ridge(self.design, known * rows.reward_weight)
        self.reward.tune(np.nan_to_num(rows.reward))
        self.immediate = self.reward.solve(np.nan_to_num(rows.reward))
        self.future = Ridge(self.design, rows.weight)

    @property
    def tunes(self) -> bool:
        """Whether the next fit sets the penalties. Then they stay put, so iteration settles."""
        return self.fits in (0, 1, 5, 15)

    def fit(self, future: np.ndarray) -> tuple[Expansion, np.ndarray]:
        """The Q function for reward + `future`, and its values at every state."""
        if self.tunes:
            self.future.tune(future)
        self.fits += 1
        weights = self.immediate + self.future.solve(future)
        return Expansion(self.basis, weights), self.design.values(weights)


class _Refitted:
    """A learner that regresses the whole target afresh, and so never settles exactly."""

    def __init__(self, rows: Transitions, actions: int) -> None:
        self.rows, self.actions, self.reward = rows, actions, rows.reward
        self.usable = rows.weight > 0
        if np.isnan(rows.reward).any():
            expected = BasisLearner(rows, actions).fit(np.zeros(len(rows.now)))[1]
            self.reward = np.where(
                np.isnan(rows.reward), expected[rows.action, rows.now], rows.reward
            )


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
        if (
            min(*self.layers, self.epochs, self.patience, self.learning_rate) <= 0
            or not 0 <= self.validation < 1
        ):
            raise CausalRLError("Neural needs positive settings, and a validation share below 1.")


@dataclass(frozen=True)
class Network:
    centre: np.ndarray
    spread: np.ndarray
    layers: Sequence[Sequence[np.ndarray]]

    def __post_init__(self) -> None:
        # A saved mean and SD would give an outlier away, so the first layer absorbs them.
        (weight, bias), *later = self.layers
        weight = weight / self.spread
        first = weight, bias - self.centre[:, 0] @ weight
        object.__setattr__(self, "layers", [first, *later])
        object.__setattr__(self, "centre", np.zeros_like(self.centre))
        object.__setattr__(self, "spread", np.ones_like(self.spread))

    def __call__(self, states: np.ndarray) -> np.ndarray:
        layers = [
            (torch.from_numpy(weight), torch.from_numpy(bias)) for weight, bias in self.layers
        ]
        rows = torch.tensor(states, dtype=torch.float64).T.split(2_000)
        return torch.cat([network.forward(layers, x) for x in rows]).numpy().T


class NeuralLearner(_Refitted):
    def __init__(self, rows: Transitions, actions: int, settings: Neural, rng: np.random.Generator):
        super().__init__(rows, actions)
        self.settings, self.rng = settings, rng
        self.centre, spread = rows.states.mean(1, keepdims=True), rows.states.std(1, keepdims=True)
        self.spread = np.where(spread > 0, spread, 1)
        self.layers = network.new_layers([len(rows.states), *settings.layers, actions], rng)
        self.x = torch.from_numpy((rows.states - self.centre) / self.spread).T[rows.now]
        self.held_out = (rng.random(rows.person.max() + 1) < settings.validation)[rows.person]

    def fit(self, future: np.ndarray) -> tuple[QFunction, np.ndarray]:
        target = self.reward + future
        level, unit = target[self.usable].mean(), target[self.usable].std() or 1.0
        y, weight = torch.from_numpy((target - level) / unit), torch.from_numpy(self.rows.weight)
        taken = torch.from_numpy(self.rows.action)[:, None]

        def loss(layers: network.Layers, batch: np.ndarray) -> torch.Tensor:
            predicted = network.forward(layers, self.x[batch]).gather(1, taken[batch])[:, 0]
            return (weight[batch] * (predicted - y[batch]).square()).mean()

        chosen = self.settings
        self.layers = network.train(
            self.layers,
            loss,
            self.held_out,
            self.rng,
            learning_rate=chosen.learning_rate,
            epochs=chosen.epochs,
            patience=chosen.patience,
        )
        *hidden, (last, bias) = ((weight.numpy(), bias.numpy()) for weight, bias in self.layers)
        q = Network(self.centre, self.spread, [*hidden, (last * unit, bias * unit + level)])
        return q, q(self.rows.states)


@dataclass(frozen=True)
class Regressors:
    """A fitted scikit-learn regressor for each action, or None for one never taken."""

    fitted: Sequence[Any]
    lowest: float

    def __call__(self, states: np.ndarray) -> np.ndarray:
        never = np.full(states.shape[1], self.lowest)
        return np.stack(
            [never if one is None else one.predict(states.T).ravel() for one in self.fitted]
        )


class RegressorLearner(_Refitted):
    def __init__(self, rows: Transitions, actions: int, regressor: Any, rng: np.random.Generator):
        super().__init__(rows, actions)
        self.regressor = seeded_copy(regressor, int(rng.integers(2**31)))

    def _fitted(self, usable: np.ndarray, future: np.ndarray) -> Any:
        """Not every regressor takes weights. So the survivors' goes into the target, and people
        with sampling weights are repeated in proportion."""
        rows, picked = self.rows, np.flatnonzero(usable)
        weight, mass = rows.weight[picked], np.broadcast_to(rows.mass, usable.shape)[picked]
        share = weight / mass / np.average(weight / mass, weights=mass)
        y = self.reward[picked] + future[picked] * (share if (rows.going_on < 1).any() else 1)
        copies = np.diff(np.rint(mass.cumsum() / mass.mean()), prepend=0).astype(int)
        x = rows.states[:, rows.now[picked]].T
        with torch.enable_grad():  # The regressor may train a network.
            return clone(self.regressor).fit(x.repeat(copies, 0), y.repeat(copies))

    def fit(self, future: np.ndarray) -> tuple[QFunction, np.ndarray]:
        rows, target, fitted = self.rows, self.reward + future, []
        for action in range(self.actions):
            own = rows.action == action
            if (usable := own & self.usable).any():
                fitted.append(self._fitted(usable, future))
            else:
                fitted.append(None)
        q = Regressors(fitted, float(target.min()))
        return q, q(rows.states)


def learner_for(q: Any, rows: Transitions, actions: int, rng: np.random.Generator) -> Any:
    if q is None:
        return BasisLearner(rows, actions)
    if isinstance(q, Neural):
        return NeuralLearner(rows, actions, q, rng)
    if all(hasattr(q, method) for method in ("fit", "predict", "get_params")):
        return RegressorLearner(rows, actions, q, rng)
    raise CausalRLError(
        f"q must be None, causalrl.Neural(...) or a scikit-learn regressor, not {q!r}."
    )
