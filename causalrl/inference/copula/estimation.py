"""Estimating the copula from the states' abducted noise, as normal scores."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import MIN_COPULA_ROWS
from causalrl.constants.work import COPULA_EM_ROUNDS, MAX_COPULA_ROWS, QUICK_COPULA_EM_ROUNDS
from causalrl.inference.copula.correlation import posterior
from causalrl.inference.effects.blocks import matrix_power
from causalrl.inference.latent.noise import abducted, normal_scores
from causalrl.kernels.copula import redraw
from causalrl.model.copula import OPEN, Copula
from causalrl.model.model import Draws, Model
from causalrl.model.records import Cells, Records


def noise_ends(draw: Draws, records: Records, cells: Mapping[str, Cells]) -> np.ndarray:
    """Between which scores each state's noise lies: (2, state, filling of records, person, step).

    The ends meet for a continuous value. They are open outside the `cells` of each equation, by
    its name, and for a state whose noise does not rank its value.
    """
    states = draw.model.states
    fillings = max(map(len, records.values.values()))
    ends = np.full((2, len(states), fillings, *records.data.present.shape), OPEN)
    ends[0] = -OPEN
    for name, rows in cells.items():
        equation = draw.model.equations[name]
        if equation.node in states and equation.rule.ordered and len(rows[0]):
            far = np.tile([[-OPEN], [OPEN]], (1, 1, len(rows[0])))
            scores = normal_scores(equation, draw.parameters, far, *records.inputs(equation, rows))
            ends[:, states.index(equation.node)][..., *rows] = scores.min(1), scores.max(1)
    return ends


def _nearest_correlation(matrix: np.ndarray, most: float = 0.999) -> np.ndarray:
    """A positive definite correlation matrix close to this one."""
    matrix = matrix.clip(-most, most)
    np.fill_diagonal(matrix, 1.0)
    matrix = matrix_power(matrix, 1, least=1e-3)
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))


def _refined(
    start: np.ndarray, ends: np.ndarray, rounds: int, rng: np.random.Generator
) -> np.ndarray:
    """Maximum likelihood by stochastic EM, for noises known by their `ends`, (2, state, row).

    Each noise is drawn between its ends given the others, as in Hoff (2007), and R becomes their
    correlation. The result is the mean of the later rounds.
    """
    told = (abs(ends) < OPEN - 0.5).max(0)
    states = told.any(1)
    ends = ends[:, states][..., told.any(0)]
    if (told.sum(0) > 1).sum() < 2 or np.ptp(ends, 0).max() < 1e-9:
        return start
    most = allowance(MAX_COPULA_ROWS)
    if ends.shape[2] > most:
        shortcut(f"The correlations between states were refined on {most:,} rows.")
        ends = ends[..., rng.permutation(ends.shape[2])[:most]]
    lower, upper = np.nan_to_num(ends).clip(-OPEN, OPEN).copy()
    noise = ((lower + upper) / 2).clip(-5, 5)
    vague = np.flatnonzero((upper - lower > 1e-9).any(1))
    square = np.ix_(states, states)
    matrix = _nearest_correlation(start[square], 0.9)
    trail = [matrix]
    for _ in range(rounds):
        fresh = rng.standard_normal((len(vague), noise.shape[1]))
        redraw(np.linalg.inv(matrix), lower, upper, vague, fresh, noise)
        # The first rounds only let the noise settle, since it begins in the middle of its ends.
        if len(trail) >= 10:
            moments = noise @ noise.T / noise.shape[1]
            sizes = np.sqrt(moments.diagonal().clip(0.2))
            matrix = _nearest_correlation(moments / np.outer(sizes, sizes))
        trail.append(matrix)
    refined = np.eye(len(start))
    refined[square] = np.mean(trail[rounds // 2 :], 0)
    return refined


def _estimate(scores: np.ndarray, rounds: int, rng: np.random.Generator) -> tuple:
    """The noises' correlations, and the rows that each is worth.

    `scores`, (4, state, person, step), holds two abductions of the noise, and then its two ends.

    For continuous states that is the two-stage estimate of Joe and Xu (1996). A discrete value
    reveals only part of its noise, which weakens correlations. Two abductions z and z' of the same
    value agree by just that part, so with m = (z + z') / 2,

        R_jk = E[m_j m_k] / (a_j a_k),   a_j = E[z_j z'_j] / SD(z_j),

    which is right only while R is small, and if gaps fall by pure chance. So with discrete states
    or gaps it is the start for `_refined`.
    """
    scores = scores.reshape(*scores.shape[:2], -1)
    seen = np.isfinite(scores[0]) * 1.0
    one, other = np.nan_to_num(scores[:2])
    counts = seen @ seen.T + 2
    moments = (one + other) @ (one + other).T / 4 / counts
    variance, revealed = (((one * x).sum(1) / counts.diagonal()).clip(0.2) for x in (one, other))
    attenuation = revealed / np.sqrt(variance)
    start = _nearest_correlation(moments / np.outer(attenuation, attenuation))
    share = (revealed / variance).clip(max=1)
    rows = counts - 2 - len(counts)
    rows[rows < MIN_COPULA_ROWS] = 0
    return _refined(start, scores[2:], rounds, rng), rows * np.outer(share, share)


def _splitting(model: Model, state: str, step: int) -> list[int]:
    """The positions of the attributes by which this state's correlation with the earlier ones may
    differ."""
    equation = model.equation(state, step)
    causes = equation.parents if equation and equation.mechanism.correlation_by_group else ()
    return [
        k
        for k, name in enumerate(model.schema.sensitive)
        if name in causes and (name, state) not in model.graph.permitted
    ]


def fit_copula(draw: Draws, records: Records, rng: np.random.Generator, count: int = 0) -> Copula:
    """The copula's posterior mean and then so many draws, given one draw of the equations.

    Without draws, a quicker estimate will do. The partial correlations follow the order in which
    the user listed the states.
    """
    model = draw.model
    data = records.data
    schema = data.schema
    if len(model.states) < 2:
        return Copula.independent(model.states)
    twice = draw.take(np.zeros(2, int))
    scores = np.full((4, len(model.states), *data.present.shape), np.nan)
    cells = {}
    for equation in model.stated:
        if equation.node in model.states and equation.rule.ordered:
            rows, noise = abducted(twice, records, equation, rng)
            scores[:2, model.states.index(equation.node), *rows] = noise[..., 0].clip(-5, 5)
            cells[equation.name] = rows
    scores[2:] = noise_ends(draw, records, cells)[:, :, 0]
    scores = scores[:, list(map(model.states.index, schema.states))]
    everyone = data.representatives()
    matrices = []
    for step, stage in enumerate(np.split(scores, [1], -1)):  # The first step, and the later ones.
        splits = [_splitting(model, state, step) for state in schema.states]
        rounds = COPULA_EM_ROUNDS if count else QUICK_COPULA_EM_ROUNDS
        estimates = [_estimate(stage[:, :, everyone], rounds, rng)]
        for world in range(schema.worlds) if any(splits[1:]) else ():
            members = everyone[data.world[everyone] == world]
            estimates.append(_estimate(stage[:, :, members], QUICK_COPULA_EM_ROUNDS, rng))
        groups = [
            np.unique(schema.world_codes[:, x], axis=0, return_inverse=True)[1] for x in splits
        ]
        matrices.append(posterior(np.array(estimates), groups, count, rng))
    listed = Copula(schema.states, np.stack(np.broadcast_arrays(*matrices), 1))
    return Copula(model.states, listed.among(model.states))
