"""The Gaussian copula that joins the noises of a step's states."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.inference.copula.correlation import Correlation, posterior
from causalrl.kernels.copula import redraw
from causalrl.model.copula import OPEN, Copula
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.records import Cells, Records

_ROUNDS, _MOST_ROWS, _FEWEST_ROWS = 120, 10_000, 10
_FIRST_AND_LATER = slice(1), slice(1, None)


def _joined(model: Model) -> list[Equation]:
    """The states' equations whose noise ranks the value, and so can be correlated."""
    return [e for e in model.equations.values() if e.node in model.states and e.rule.ordered]


def abducted(
    draws: Draws, records: Records, equation: Equation, rng: np.random.Generator
) -> tuple[Cells, np.ndarray]:
    """The noise of an equation wherever its node was recorded: (draw, row, width)."""
    cells = records.observed(equation)
    if not len(cells[0]):
        return cells, np.zeros((len(draws), 0, equation.rule.width))
    fresh = torch.from_numpy(rng.standard_normal((len(draws), len(cells[0]), equation.rule.width)))
    parents, value = records.inputs(equation, cells)
    return cells, equation.abduct(draws.parameters, parents, value, fresh).numpy()


def noise_ends(draw: Draws, records: Records, cells: Callable[[Equation], Cells]) -> Tensor:
    """Between which scores each state's noise lies: (2, state, filling of records, person, step).

    The ends meet for a continuous value. They are open outside the `cells` of each equation.
    """
    states, fillings = draw.model.states, max(map(len, records.values.values()))
    ends = torch.zeros(2, len(states), fillings, *records.data.present.shape).double()
    far = torch.tensor([-OPEN, OPEN], dtype=torch.float64)
    ends += far.view(2, 1, 1, 1, 1)
    for equation in _joined(draw.model):
        if len((at := cells(equation))[0]):
            parents, value = records.inputs(equation, at)
            fresh = far.view(1, 2, 1, 1).expand(-1, -1, len(at[0]), equation.rule.width)
            given = {name: x[:, None] for name, x in parents.items()}, value[:, None], fresh
            noise = equation.abduct(draw.parameters, *given)[..., 0]
            ends[:, states.index(equation.node)][..., at[0], at[1]] = noise.movedim(1, 0)
    return torch.stack([ends.amin(0), ends.amax(0)])


def _correlation(matrix: np.ndarray, most: float = 0.999) -> np.ndarray:
    """A positive definite correlation matrix close to this one."""
    matrix = matrix.clip(-most, most)
    np.fill_diagonal(matrix, 1.0)
    strengths, axes = np.linalg.eigh(matrix)
    matrix = (axes * strengths.clip(min=1e-3)) @ axes.T
    return matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))


def _refined(start: np.ndarray, ends: Tensor, rounds: int, rng: np.random.Generator) -> np.ndarray:
    """Maximum likelihood by stochastic EM, for noises known by their `ends`, (2, state, row).

    Each noise is drawn between its ends given the others, as in Hoff (2007), and R becomes their
    correlation. The result is the mean of the later rounds.
    """
    told = (ends.abs() < OPEN - 0.5).any(0)
    states, rows = np.flatnonzero(told.any(1)), np.flatnonzero(told.any(0))
    if (told.sum(0) > 1).sum() < 2 or (ends[1] - ends[0])[states][:, rows].max() < 1e-9:
        return start
    if len(rows) > (most := allowance(_MOST_ROWS)):
        shortcut(f"The correlations between states were refined on {most:,} rows.")
        rows = rng.permutation(rows)[:most]
    lower, upper = ends[:, states][..., rows].nan_to_num().clamp(-OPEN, OPEN).contiguous().numpy()
    noise = ((lower + upper) / 2).clip(-5, 5)
    trail = [_correlation(start[np.ix_(states, states)], 0.9)]
    vague = np.flatnonzero((upper - lower > 1e-9).any(1))
    for _ in range(rounds):
        fresh = rng.standard_normal((len(vague), len(rows)))
        redraw(np.linalg.inv(trail[-1]), lower, upper, vague, fresh, noise)
        moments = noise @ noise.T / noise.shape[1]
        sizes = np.sqrt(np.diag(moments).clip(min=0.2))
        # The first rounds only let the noise settle, since it begins in the middle of its ends.
        settled = len(trail) >= 10
        trail.append(_correlation(moments / np.outer(sizes, sizes)) if settled else trail[0])
    found = np.eye(len(start))
    found[np.ix_(states, states)] = np.mean(trail[rounds // 2 :], 0)
    return found


def _estimate(
    twins: np.ndarray, ends: Tensor, rounds: int, rng: np.random.Generator
) -> Correlation:
    """The correlation of the noises' normal scores, from two abductions: (2, state, row).

    For continuous states that is the two-stage estimate of Joe and Xu (1996). A discrete value
    reveals only part of its noise, which weakens correlations. Two abductions z and z' of the same
    value agree by just that part, so with m = (z + z') / 2,

        R_jk = E[m_j m_k] / (a_j a_k),   a_j = E[z_j z'_j] / SD(z_j),

    which is right only while R is small, and if gaps fall by pure chance. So with discrete states
    or gaps it is the start for `_refined`.
    """
    seen, (one, other) = np.isfinite(twins[0]) * 1.0, np.nan_to_num(twins)
    counts = seen @ seen.T + 2
    moments = (one + other) @ (one + other).T / 4 / counts
    variance = ((one**2).sum(1) / np.diag(counts)).clip(min=0.2)
    revealed = ((one * other).sum(1) / np.diag(counts)).clip(min=0.2)
    reach, share = revealed / np.sqrt(variance), (revealed / variance).clip(max=1)
    matrix = _refined(_correlation(moments / np.outer(reach, reach)), ends, rounds, rng)
    rows = counts - 2 - len(counts)
    return Correlation(matrix, rows * (rows >= _FEWEST_ROWS) * np.outer(share, share))


def _splitting(model: Model, state: str, step: int) -> tuple[str, ...]:
    """The attributes by which this state's correlation with the earlier ones may differ."""
    equation = model.equation(state, step)
    if not (equation and equation.mechanism.correlation_by_group):
        return ()
    causes = (name for name in model.schema.sensitive if name in equation.parents)
    return tuple(name for name in causes if (name, state) not in model.graph.permitted)


def fit_copula(
    centre: Draws, records: Records, rng: np.random.Generator, count: int = 0
) -> tuple[Copula, Copula]:
    """The copula's centre, and so many draws of it. Without draws, a quicker estimate will do."""
    model, data, schema = centre.model, records.data, records.data.schema
    if len(model.states) < 2:
        return Copula.independent(model.states), Copula.independent(model.states)
    order = [model.states.index(name) for name in schema.states]
    twins = np.full((2, len(order), *data.present.shape), np.nan)
    twice = centre.take(np.zeros(2, int))
    for equation in _joined(model):
        cells, values = abducted(twice, records, equation, rng)
        twins[:, schema.states.index(equation.node)][:, *cells] = values[..., 0].clip(-5, 5)
    ends, found = noise_ends(centre, records, records.observed)[:, order, 0], []
    for step, steps in enumerate(_FIRST_AND_LATER):

        def among(people: np.ndarray, rounds: int, steps: slice = steps) -> Correlation:
            rows = twins[:, :, people, steps].reshape(2, len(order), -1)
            return _estimate(rows, ends[:, :, people, steps].flatten(2), rounds, rng)

        pooled = among(everyone := data.representatives(), _ROUNDS if count else _ROUNDS // 4)
        splits = [_splitting(model, state, step) for state in schema.states]
        worlds = range(schema.worlds * any(splits[1:]))
        own = [among(everyone[data.world[everyone] == w], _ROUNDS // 4) for w in worlds]
        columns = ([schema.sensitive.index(name) for name in names] for names in splits)
        groups = [
            np.unique(schema.world_codes[:, x], axis=0, return_inverse=True)[1] for x in columns
        ]
        found.append(posterior(pooled, own, groups, count, rng))
    middle, draws = (np.stack(np.broadcast_arrays(*x), 1) for x in zip(*found, strict=True))
    middle, draws = (Copula(schema.states, x).among(model.states) for x in (middle, draws))
    return Copula(model.states, middle), Copula(model.states, draws)
