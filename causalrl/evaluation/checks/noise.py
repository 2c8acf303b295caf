"""Checks that the abducted noise is what the model says: new at each step, and alike for all.

Noise is on the scale of normal scores, so under a right model it is a standard normal residual
that is independent of the group, of the node's causes and of the past.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from scipy import spatial, stats

from causalrl.constants.checks import (
    MIN_CHECKED_PEOPLE,
    NOISE_CORRELATION_LIMIT,
    NOISE_DISTANCE_LIMIT,
    NOISE_FREE_SHARE,
    NOISE_SHIFT_LIMIT,
    NOISE_SIZE_CORRELATION_LIMIT,
    NOISE_SPREAD_LIMIT,
)
from causalrl.constants.work import NOISE_LAGS, NOISE_REPLICATES
from causalrl.evaluation.checks.check import Check, CheckedSample, Effect, by_group, judge
from causalrl.evaluation.checks.remedies import advised, longer_memory, remedy
from causalrl.inference.latent.noise import abducted
from causalrl.model.equation import Equation
from causalrl.model.nodes import Phase

_LARGEST_SCORE = 6
"""Noise is clipped to this, so that one far value cannot make or hide an effect."""

Noises = dict[str, np.ndarray]
"""Each node's noise: (person, step), and NaN where the node was not recorded."""


def _against_rest(noise: np.ndarray, inside: np.ndarray, what: str, where: str) -> Iterator[Effect]:
    """How the noise of the rows `inside` differs from the others': in mean, SD and distribution."""
    own = noise[inside]
    rest = noise[~inside]
    if min(len(own), len(rest)) < MIN_CHECKED_PEOPLE or not own.std() or not rest.std():
        return
    error = np.sqrt(1 / len(own) + 1 / len(rest))
    shift = (own.mean() - rest.mean()) / noise.std()
    yield Effect(
        shift,
        error,
        NOISE_SHIFT_LIMIT,
        f"{what} is {abs(shift):.2f} standard deviations {'higher' if shift > 0 else 'lower'} "
        f"{where} than in the others (the limit is {NOISE_SHIFT_LIMIT:g})",
    )

    ratio = own.std() / rest.std()
    tails = max(stats.kurtosis(noise) + 2, 1) ** 0.5 / 2  # Heavy ones make an SD less sure.
    yield Effect(
        np.log(ratio),
        tails * error,
        NOISE_SPREAD_LIMIT,
        f"{what} is {ratio:.2f} times as wide {where} as in the others (the limits are "
        f"{np.exp(-NOISE_SPREAD_LIMIT):.2f} and {np.exp(NOISE_SPREAD_LIMIT):.2f})",
    )

    # Kolmogorov's distribution has the mean 0.87 and the SD 0.26.
    jumps = np.where(inside, 1 / len(own), -1 / len(rest))[noise.argsort()]
    gap = max(abs(jumps.cumsum()).max() - 0.87 * error, 0)
    yield Effect(
        gap,
        0.26 * error,
        NOISE_DISTANCE_LIMIT,
        f"{what} is spread differently {where}: its share below some level differs from the "
        f"others' by {100 * gap:.1f} points more than chance gives (the limit is "
        f"{100 * NOISE_DISTANCE_LIMIT:g})",
    )


def _correlation(one: np.ndarray, other: np.ndarray, words: str) -> Effect:
    """Pearson's correlation, or 0 if either side is constant."""
    varies = min(np.ptp(one), np.ptp(other)) > 1e-12
    size = 1 - spatial.distance.correlation(one, other) if varies else 0.0
    words += f" (a correlation of {size:z.2f}; the limit is {NOISE_CORRELATION_LIMIT:g})"
    return Effect(size, len(one) ** -0.5, NOISE_CORRELATION_LIMIT, words)


def _by_cause(noise: np.ndarray, cause: np.ndarray, what: str, name: str) -> Iterator[Effect]:
    """How the noise goes with a cause's ranks: in a trend, in a curve, and in its spread."""
    ranks = np.sort(cause).searchsorted(cause) / len(cause) - 0.5
    yield _correlation(noise, ranks, f"{what} rises or falls with {name}")
    yield _correlation(noise, ranks**2, f"{what} curves with {name}")
    yield _correlation(abs(noise), ranks, f"{what} changes in spread with {name}")


def _earlier(lag: int) -> str:
    return f"{lag} steps earlier" if lag > 1 else "1 step earlier"


def _by_past(noise: np.ndarray, past: np.ndarray, first: int, words: str) -> Iterator[Effect]:
    """How the noise goes with a table's values from `first` steps back, and with their running
    mean. Both are (person, step)."""
    with np.errstate(invalid="ignore"):
        mean = np.nancumsum(past, 1) / np.isfinite(past).cumsum(1)
    lagged = [(past, lag, _earlier(lag)) for lag in range(first, NOISE_LAGS + 1)]
    for table, lag, when in [*lagged, (mean, first, "on average so far")]:
        now = noise[:, lag:]
        before = table[:, :-lag]
        known = np.isfinite(now + before)
        if known.sum() >= MIN_CHECKED_PEOPLE:
            yield _correlation(now[known], before[known], f"{words} {when}")


def _over_time(sample: CheckedSample, noises: Noises) -> Iterator[Effect]:
    """How each node's noise goes with the step, its own past, and earlier states and actions."""
    data = sample.data
    for node, noise in noises.items():
        what = f"the unexplained part of {node!r}"
        person, step = np.nonzero(np.isfinite(noise))
        for group, rows in by_group(data, person):  # Opposite trends would cancel.
            if rows.sum() >= MIN_CHECKED_PEOPLE and np.ptp(step[rows]):
                whose = f"{what}, in the group {group!r},"
                yield from _by_cause(noise[person, step][rows], step[rows], whose, "the step")
        yield from _by_past(noise, noise, 1, f"{what} goes with itself")
        phase = sample.model.nodes[node].phase
        if phase == Phase.BASELINE:
            continue
        for source in filter(None, (*sample.model.states, data.schema.action)):
            values = data.values[source]
            # Ranks, so that one far value cannot make or hide a correlation.
            ranks = np.where(np.isnan(values), np.nan, np.sort(values, None).searchsorted(values))
            first = 2 if phase == Phase.STATE else 1  # The nearer ones are its parents.
            yield from _by_past(noise, ranks, first, f"{what} goes with {source!r}")


def _replicated(sample: CheckedSample) -> np.ndarray:
    """The noise that would be read from states drawn by the model: (copy, state, person, step).

    Abduction blurs a discrete state's noise, so replicates go through the same round trip.
    """
    states = sample.model.states
    parameters = sample.posterior_mean.parameters
    drawn = sample.rng.standard_normal((NOISE_REPLICATES, *sample.data.present.shape, len(states)))
    for later, steps in enumerate((slice(1), slice(1, None))):
        roots = sample.posterior_mean.copula.roots(later, states)[0]
        for group, root in enumerate(roots):
            drawn[:, sample.data.world % len(roots) == group, steps] @= root.T
    for k, state in enumerate(states):
        for equation in sample.model.equations_of(state):
            cells = sample.records.observed(equation)
            if len(cells[0]) and equation.rule.ordered:
                noise, fresh = torch.from_numpy(
                    sample.noise(equation, cells, 2 * NOISE_REPLICATES)
                ).chunk(2)
                noise[..., 0] = torch.from_numpy(drawn[:, *cells, k])
                parents = sample.records.rows(equation.parents, cells)
                values = equation.replay(parameters, parents, noise)
                drawn[:, *cells, k] = equation.abduct(parameters, parents, values, fresh)[..., 0]
    return drawn.transpose(0, 3, 1, 2).clip(-_LARGEST_SCORE, _LARGEST_SCORE)


def _between_states(sample: CheckedSample, noises: Noises) -> Iterator[Effect]:
    """How the states' noises go together in each group, against replicates from the copula."""
    model = sample.model
    states = [x for x in model.states if x in noises and model.equations_of(x)[0].rule.ordered]
    if len(states) < 2:
        return
    copies = _replicated(sample)[:, [model.states.index(state) for state in states]]
    tables = np.array([[noises[state] for state in states], *copies])
    for group, members in by_group(sample.data):
        rows = tables[:, :, members].reshape(len(tables), len(states), -1)
        seen = np.isfinite(rows[0]) * 1.0
        counts = seen @ seen.T
        rows = np.ma.masked_invalid(rows + 0 * rows[0])  # The replicates get the records' blanks.
        level, size = (
            np.ma.filled((x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), 0)
            for x in (rows, abs(rows))
        )
        for verb, left, right, limit in (
            ("goes with", level, level, NOISE_CORRELATION_LIMIT),
            ("curves with", level, size, NOISE_SIZE_CORRELATION_LIMIT),
            ("grows in size with", size, size, NOISE_SIZE_CORRELATION_LIMIT),
        ):
            real, *replicated = left @ right.swapaxes(1, 2) / counts.clip(min=1)
            gaps = real - np.mean(replicated, 0)
            for j, k in np.argwhere(counts >= MIN_CHECKED_PEOPLE):
                if j == k or (j < k and left is right):
                    continue
                words = (
                    f"in the group {group!r}, the unexplained part of {states[j]!r} {verb} that of "
                    f"{states[k]!r} otherwise than in the model (a correlation that is "
                    f"{abs(gaps[j, k]):.2f} off; the limit is {limit:g})"
                )
                error = np.sqrt((1 + 1 / NOISE_REPLICATES) / counts[j, k])
                pair = states[j], states[k]
                linked = model.graph.dag.has_edge(*pair) or model.graph.dag.has_edge(*pair[::-1])
                advice = remedy(model, pair, "bend with the other") if linked else ""
                yield Effect(gaps[j, k], error, limit, words, advice)


def _is_noise_free(sample: CheckedSample, equation: Equation) -> bool:
    """Whether what the model leaves unexplained is too small to matter, whatever its pattern."""
    cells = sample.records.whole(equation)
    values = sample.values(equation, cells)
    typical = sample.replay(equation, cells, np.zeros((1, len(values), equation.rule.width)))
    return np.mean((typical - values) ** 2) <= NOISE_FREE_SHARE**2 * values.var(ddof=1)


def noise_checks(sample: CheckedSample) -> Iterator[Check]:
    """The checks of the noise by group, by parents, over time and between states."""
    model = sample.model
    data = sample.data
    schema = data.schema
    by_groups: list[Effect] = []
    by_parents: list[Effect] = []
    noises: Noises = {}
    for equation in sample.equations:
        cells, drawn = abducted(sample.posterior_mean, sample.records, equation, sample.rng)
        if len(cells[0]) < MIN_CHECKED_PEOPLE or _is_noise_free(sample, equation):
            continue
        slot = model.slot_of(equation)
        what = f"the unexplained part of {equation.node!r}"
        if equation.name != equation.node:
            names = [x and x.name for x in model.nodes[equation.node].schedule]
            what += f" at step {names.index(equation.name)}"
        columns = drawn[0].T.clip(-_LARGEST_SCORE, _LARGEST_SCORE)
        noises.setdefault(equation.node, np.full(data.present.shape, np.nan))[cells] = columns[0]
        by_group_advice = remedy(
            model, [equation.node], "differ by group, in level, spread or shape"
        )
        by_cause_advice = remedy(model, [equation.node], "bend with that cause, or vary in spread")
        # All that the graph offers, since the mechanism may have left out one that matters.
        causes = sample.records.rows(slot.parents, cells)
        for noise in columns[:1] if equation.rule.ordered else columns:
            for group, rows in by_group(data, cells[0])[: 1 if schema.worlds == 2 else None]:
                effects = _against_rest(noise, rows, what, f"in the group {group!r}")
                by_groups += advised(effects, by_group_advice)
            for key, (node, lag) in slot.parents.items():
                if key not in (*schema.sensitive, schema.cluster) or key in schema.graded:
                    name = f"{node!r} {_earlier(lag)}" if lag else repr(node)
                    effects = _by_cause(noise, causes[key][0].nan_to_num().numpy(), what, name)
                    by_parents += advised(effects, by_cause_advice)

    rows_by_group = np.bincount(data.world, data.lengths, schema.worlds)
    total = rows_by_group.sum()
    yield judge("noise by group", by_groups, "", rows=rows_by_group.min())
    yield judge("noise by parents", by_parents, "", rows=total)
    yield judge("noise over time", _over_time(sample, noises), longer_memory(model), rows=total)

    advice = "Draw an edge from one of these states to the other, or add what they both depend on."
    yield judge("noise between states", _between_states(sample, noises), advice, rows=total)
