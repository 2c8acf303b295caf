"""Checks that the abducted noise is what the model says: new at each step, and alike for all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from causalrl.constants.checks import FEWEST
from causalrl.evaluation.checks.check import Check, Effect, checked_equations, judge, too_few
from causalrl.inference.copula.estimation import abducted
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Parent, Phase
from causalrl.model.records import Records

_LAGS, _REPLICATES = 4, 4


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x - x.mean(), y - y.mean()
    varies = min(np.ptp(x), np.ptp(y)) > 1e-12
    return float(x @ y / np.sqrt((x @ x) * (y @ y))) if varies else 0.0


def _by_group(noise: np.ndarray, world: np.ndarray, names: tuple, what: str) -> Iterator[Effect]:
    order = np.argsort(noise)
    for group in np.unique(world)[: 1 if len(names) == 2 else None]:
        inside = world == group
        own, rest = noise[inside], noise[~inside]
        if min(len(own), len(rest)) < FEWEST or not own.std() or not rest.std():
            continue
        error, where = np.sqrt(1 / len(own) + 1 / len(rest)), f"in the group {names[group]!r}"
        shift, ratio = (own.mean() - rest.mean()) / noise.std(), own.std() / rest.std()
        words = (
            f"{what} is {abs(shift):.2f} standard deviations {'higher' if shift > 0 else 'lower'} "
            f"{where} than in the others (the limit is 0.1)"
        )
        yield shift, error, 0.1, words
        heavy = np.sqrt(max(np.mean(((noise - noise.mean()) / noise.std()) ** 4) - 1, 1)) / 2
        words = (
            f"{what} is {ratio:.2f} times as wide {where} as in the others (the limits are 0.86 "
            "and 1.16)"
        )
        yield np.log(ratio), heavy * error, 0.15, words
        gap = np.abs(np.cumsum(np.where(inside[order], 1 / len(own), -1 / len(rest)))).max()
        gap = max(gap - 0.87 * error, 0)  # Less the mean of Kolmogorov's distribution.
        words = (
            f"{what} is spread differently {where}: its share below some level differs from the "
            f"others' by {100 * gap:.1f} points more than chance gives (the limit is 5)"
        )
        yield gap, 0.26 * error, 0.05, words


def _correlated(size: float, rows: int, words: str) -> Effect:
    return size, rows**-0.5, 0.1, f"{words} (a correlation of {size:z.2f}; the limit is 0.1)"


def _by_parent(noise: np.ndarray, parent: np.ndarray, what: str, name: str) -> Iterator[Effect]:
    ranks = np.searchsorted(np.sort(parent), parent) / len(parent) - 0.5
    shapes = {
        "rises or falls": (noise, ranks),
        "curves": (noise, ranks**2),
        "changes in spread": (abs(noise), ranks),
    }
    for verb, pair in shapes.items():
        yield _correlated(_correlation(*pair), len(noise), f"{what} {verb} with {name}")


def _is_noise_free(centre: Draws, records: Records, equation: Equation) -> bool:
    cells = records.whole(equation)
    parents, value = records.inputs(equation, cells)
    typical = equation.replay(
        centre.parameters, parents, value.new_zeros(*value.shape, equation.rule.width)
    )
    return bool((typical - value).square().mean().sqrt() <= 0.05 * value.std())


def _by_step(
    noise: np.ndarray, step: np.ndarray, world: np.ndarray, names: tuple, what: str
) -> Iterator[Effect]:
    """Within each group, since opposite trends would cancel."""
    for group in np.unique(world):
        own = world == group
        if own.sum() >= FEWEST and np.ptp(step[own]):
            where = f"{what}, in the group {names[group]!r},"
            yield from _by_parent(noise[own], step[own], where, "the step")


def _by_past(
    noise: np.ndarray, past: np.ndarray, first: int, what: str, of: str
) -> Iterator[Effect]:
    """Against another table's earlier values, and their mean. Both are (person, step)."""
    known = np.isfinite(past)
    with np.errstate(invalid="ignore"):
        mean = np.where(known, past, 0).cumsum(1) / known.cumsum(1)
    tables = {
        f"{lag} step{'s' * (lag > 1)} earlier": (past, lag) for lag in range(first, _LAGS + 1)
    }
    for when, (table, lag) in (tables | {"on average so far": (mean, first)}).items():
        now, before = noise[:, lag:], table[:, :-lag]
        if (both := np.isfinite(now + before)).sum() >= FEWEST:
            size = _correlation(now[both], before[both])
            yield _correlated(size, both.sum(), f"{what} goes with {of} {when}")


def _over_time(records: Records, noises: Mapping[str, np.ndarray]) -> Iterator[Effect]:
    model, data = records.model, records.data
    for node, noise in noises.items():
        what, seen = f"the unexplained part of {node!r}", np.isfinite(noise)
        person, step = np.nonzero(seen)
        yield from _by_step(noise[seen], step, data.world[person], data.schema.world_names, what)
        yield from _by_past(noise, noise, 1, what, "itself")
        if model.nodes[node].phase == Phase.BASELINE:
            continue
        for source in filter(None, (*model.states, data.schema.action)):
            values = data.values[source]
            # Ranks, so that one far value cannot make or hide a correlation.
            ranks = np.where(np.isnan(values), np.nan, np.sort(values, None).searchsorted(values))
            first = 1 + (model.nodes[node].phase == Phase.STATE)
            yield from _by_past(noise, ranks, first, what, repr(source))


def _replicated(centre: Draws, records: Records, rng: np.random.Generator) -> np.ndarray:
    """The noise that would be read from states drawn by the model: (copy, state, person, step)."""
    model, data = centre.model, records.data
    drawn = rng.standard_normal((_REPLICATES, *data.present.shape, len(model.states)))
    for later, steps in enumerate((slice(1), slice(1, None))):
        roots = centre.copula.roots(later, model.states)[0]
        for group, root in enumerate(roots):
            own = data.world % len(roots) == group
            drawn[:, own, steps] = drawn[:, own, steps] @ root.T
    for equation in (e for state in model.states for e in model.equations_of(state)):
        (person, step), k = (cells := records.observed(equation)), model.states.index(equation.node)
        if len(person) and equation.rule.ordered:
            shape = 2, _REPLICATES, len(person), equation.rule.width
            noise, fresh = torch.from_numpy(rng.standard_normal(shape))
            noise[..., 0] = torch.from_numpy(drawn[:, person, step, k])
            parents = records.rows(equation.parents, cells)
            values = equation.replay(centre.parameters, parents, noise)
            again = equation.abduct(centre.parameters, parents, values, fresh)
            drawn[:, person, step, k] = again[..., 0].numpy()
    return drawn.transpose(0, 3, 1, 2).clip(-6, 6)


def _between(
    centre: Draws, records: Records, noises: Mapping[str, np.ndarray], rng: np.random.Generator
) -> Iterator[Effect]:
    """How the states' noises go together in each group, against replicates from the copula."""
    model, data = centre.model, records.data
    states = [s for s in model.states if s in noises and model.equations_of(s)[0].rule.ordered]
    if len(states) < 2:
        return
    real = np.stack([noises[state] for state in states])
    copies = _replicated(centre, records, rng)[:, [model.states.index(state) for state in states]]
    shapes = {
        "goes with": (np.positive, np.positive, 0.1),
        "curves with": (np.positive, np.abs, 0.15),
        "grows in size with": (np.abs, np.abs, 0.15),
    }
    for group in np.unique(data.world):
        rows = np.concatenate([real[None], copies])[:, :, data.world == group]
        rows = rows.reshape(*rows.shape[:2], -1)
        seen = np.isfinite(rows[0]) * 1.0
        counts, rows = seen @ seen.T, np.nan_to_num(rows)
        for verb, (left, right, limit) in shapes.items():
            x, y = (_standardised(shape(rows), seen) for shape in (left, right))
            first, *rest = x @ y.swapaxes(1, 2) / counts.clip(min=1)
            sizes = first - np.mean(rest, 0)
            pairs = np.tri(len(states), k=-1) if left is right else 1 - np.eye(len(states))
            for j, k in np.argwhere(pairs * (counts >= FEWEST)):
                words = (
                    f"in the group {data.schema.world_names[group]!r}, the unexplained part of "
                    f"{states[j]!r} {verb} that of {states[k]!r} otherwise than in the model (a "
                    f"correlation that is {abs(sizes[j, k]):.2f} off; the limit is {limit:g})"
                )
                yield sizes[j, k], np.sqrt((1 + 1 / _REPLICATES) / counts[j, k]), limit, words


def _standardised(rows: np.ndarray, seen: np.ndarray) -> np.ndarray:
    count = seen.sum(-1, keepdims=True).clip(min=1)
    centred = (rows - (rows * seen).sum(-1, keepdims=True) / count) * seen
    return centred / np.sqrt((centred**2).sum(-1, keepdims=True) / count).clip(min=1e-12)


def _named(model: Model, equation: Equation) -> str:
    steps = model.nodes[equation.node].schedule
    first = next(k for k, slot in enumerate(steps) if slot and slot.name == equation.name)
    main = equation.name == equation.node
    return repr(equation.node) + ("" if main else f" at step {first}")


def _cause(parent: Parent) -> str:
    return repr(parent.node) + f" {parent.lag} step{'s' * (parent.lag > 1)} earlier" * bool(
        parent.lag
    )


def _for_time(model: Model) -> str:
    """Only what the package accepts, and has not been done already."""
    longer = "a longer lag (for a state x, the node x_prev2)"
    fixes = longer if model.summaries else f"history=True if it is off, {longer}"
    return (
        "Something lasts or changes that the model lacks. Let that variable's mechanism read the "
        f"time or more of the past: by {fixes}, or a trait that is fixed for each person, as in "
        "latent=['frailty']. A latent node cannot change over time."
    )


def noise_checks(centre: Draws, records: Records, rng: np.random.Generator) -> list[Check]:
    """Noise should be independent of the group, of its causes and of the past."""
    model, data, schema = centre.model, records.data, records.data.schema
    groups: list[Effect] = []
    parents: list[Effect] = []
    tables: dict[str, np.ndarray] = {}
    for equation in checked_equations(model):
        cells, noises = abducted(centre, records, equation, rng)
        what = f"the unexplained part of {_named(model, equation)}"
        # What is left of a noise-free column is too small to matter, whatever its pattern.
        if len(cells[0]) < FEWEST or _is_noise_free(centre, records, equation):
            continue
        # All that the graph offers, since the mechanism may have left out one that matters.
        slot = model.slot_of(equation)
        causes = records.rows(
            {p: x for p, x in slot.parents.items() if p not in (*schema.sensitive, schema.cluster)},
            cells,
        )
        for noise in noises[0].T[: 1 if equation.rule.ordered else None].clip(-6, 6):
            groups += _by_group(noise, data.world[cells[0]], schema.world_names, what)
            for cause, values in causes.items():
                parents += _by_parent(
                    noise, values[0].nan_to_num().numpy(), what, _cause(slot.parents[cause])
                )
        table = tables.setdefault(equation.node, np.full(data.present.shape, np.nan))
        table[cells] = noises[0, :, 0].clip(-6, 6)
    rows = int(data.followed.sum())
    return [
        judge(
            "noise by group",
            groups or too_few(np.bincount(data.world, data.lengths, schema.worlds).min()),
            "Let that variable's mechanism differ by group, in its level, spread or shape.",
        ),
        judge(
            "noise by parents",
            parents or too_few(rows),
            "Let that variable's mechanism bend with that cause, or its spread vary with it.",
        ),
        judge(
            "noise over time",
            list(_over_time(records, tables)) or too_few(rows),
            _for_time(model),
        ),
        judge(
            "noise between states",
            list(_between(centre, records, tables, rng)) or too_few(rows),
            "Draw an edge from one of these states to the other, or add what they both depend on.",
        ),
    ]
