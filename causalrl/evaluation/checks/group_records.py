"""Whether each world gives its own group's recorded course.

A lasting gap is a small part of each step's residual, so a check of single rows misses it. This
one adds up each person's residuals, and compares the groups' sums. A default mechanism is held to
much the same moments when it is fitted, so the check matters for the user's own, and for new data.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from scipy import special

from causalrl.constants.checks import FEWEST
from causalrl.data import Column
from causalrl.evaluation.checks.check import Check, Effect, checked_equations
from causalrl.inference.fit import Fit
from causalrl.mechanisms.regression.balance import NormalScores
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Phase
from causalrl.model.records import Cells, Records

_NAME, _LIMIT, _LEVEL = "group records", 0.05, 0.05
_REPLICATES, _DRAWS, _MOST_LABELS = 12, 12, 4
_LEAST_SPREAD = 0.1  # In SDs of the node. Less is left only by a node that has no noise.


def _equations(model: Model) -> list[Equation]:
    """With the latent traits', as a trait would absorb a lasting gap that the model lacks."""
    return [*checked_equations(model), *(e for e in model.stated if e.node in model.traits)]


def _replayed(
    draws: Draws, records: Records, equation: Equation, cells: Cells, noise: np.ndarray
) -> np.ndarray:
    """(draw or copy, row)."""
    parents = records.rows(equation.parents, cells)
    return equation.replay(draws.parameters, parents, torch.from_numpy(noise)).numpy()


def _residuals(
    fit: Fit, records: Records, node: str, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """For the node, or each of its commonest labels: its words, and the residuals of its normal
    scores, (1 + draw, person, step). They are at the centre, and then under some draws."""
    model, data = records.model, records.data
    latent = node in model.traits
    recorded = records.values[node][0].numpy() if latent else data.known[node]
    recorded = recorded[~np.isnan(recorded)]
    equations = [e for e in _equations(model) if e.node == node]
    if not len(recorded) or not np.ptp(recorded):
        return
    views = {repr(node): NormalScores.of(recorded)}
    if not all(equation.rule.ordered for equation in equations):
        values, counts = np.unique(recorded, return_counts=True)
        labels = data.schema.columns.get(node, Column(node)).decode(values).tolist()
        views = {
            f"how often {node!r} is {labels[k]!r}": NormalScores(
                values, 2.0 * (values == values[k])
            )
            for k in np.argsort(-counts)[:_MOST_LABELS]
        }
    draws = fit.audited.take(np.arange(_DRAWS) * len(fit.audited) // _DRAWS)
    found = np.zeros((len(views), 1 + _DRAWS, *data.present.shape))
    for equation in equations:
        cells = records.cells(equation) if latent else records.observed(equation)
        if not len(cells[0]):
            continue
        noise = rng.standard_normal((_REPLICATES // 2, len(cells[0]), equation.rule.width))
        copies = _replayed(fit.centre, records, equation, cells, np.concatenate([noise, -noise]))
        drawn = _replayed(draws, records, equation, cells, noise[:1])
        for table, view in zip(found, views.values(), strict=True):
            central = view(records.pick(node, cells)[0].numpy()) - view(copies).mean(0)
            table[0][cells] = central
            table[1:, *cells] = central - view(drawn) + view(copies[0])
    yield from zip(views, found, strict=True)


def _contrasts(records: Records, node: str) -> Iterator[tuple[str, np.ndarray]]:
    """Weights, (person, step), for a gap that lasts, one that grows, and one under an action."""
    data, phase = records.data, records.model.nodes[node].phase
    yield "", np.ones(data.present.shape)
    if phase == Phase.BASELINE:
        return
    steps = np.broadcast_to(np.arange(data.steps), data.present.shape)
    if steps[data.followed].any():
        yield "the trend of ", (steps - steps[data.followed].mean()) / steps[data.followed].std()
    if data.schema.action:
        taken = data.taken
        if phase == Phase.STATE:
            taken = np.c_[np.full(len(data), np.nan), taken[:, :-1]]
        known = ~np.isnan(taken)
        counts = np.bincount(taken[known].astype(int))
        for k in np.argsort(-counts)[1 : min(np.count_nonzero(counts), _MOST_LABELS)]:
            words = f"the effect of the action {data.schema.actions[k]!r} on "
            yield words, 2 * known * ((taken == k) - counts[k] / counts.sum())


def _effects(fit: Fit, records: Records, rng: np.random.Generator) -> Iterator[Effect]:
    model, data = records.model, records.data
    groups = np.unique(data.world)
    for node in dict.fromkeys(equation.node for equation in _equations(model)):
        for what, residuals in _residuals(fit, records, node, rng):
            for aspect, weights in _contrasts(records, node):
                sums = (residuals * weights).sum(2)
                spread = max(sums[0].std(), _LEAST_SPREAD)
                for group in groups[: 1 if len(groups) == 2 else None]:
                    own, rest = sums[:, data.world == group], sums[:, data.world != group]
                    if min(own.shape[1], rest.shape[1]) < FEWEST:
                        continue
                    gaps = (own.mean(1) - rest.mean(1)) / spread
                    sampling = sum(max(x[0].var(), spread**2) / x.shape[1] for x in (own, rest))
                    side = "above" if gaps[0] > 0 else "below"
                    words = (
                        f"in the group {data.schema.world_names[group]!r}, {aspect}{what} is "
                        f"{abs(gaps[0]):.2f} standard deviations {side} the model's, against the "
                        f"others (the limit is {_LIMIT:g})"
                    )
                    error = np.sqrt(sampling / spread**2 + gaps[1:].var())
                    yield gaps[0], error, _LIMIT, words


def group_records(fit: Fit, records: Records, rng: np.random.Generator) -> Check:
    """Any gap that the model lacks is unfairness that the audit cannot see. So the check fails on
    a miss that is over the limit and is more than chance, however near the limit it may be."""
    effects = list(_effects(fit, records, rng))
    if not effects:
        return Check(_NAME, True, 0.0, 0.0, "There was nothing to check.")
    over = [effect for effect in effects if abs(effect[0]) > _LIMIT]
    size, error, _, words = max(over or effects, key=lambda effect: abs(effect[0]) / effect[1])
    if over and abs(size) > -special.ndtri(_LEVEL / 2 / len(effects)) * error:
        advice = (
            "The model misses a difference between the groups. Let that variable's mechanism read "
            "the group, under a wide prior, or use the default mechanism for it."
        )
        finding = f"{words[0].upper()}{words[1:]}."
        return Check.of(_NAME, "failed", abs(size), _LIMIT, finding, advice)
    chance = ", which chance explains" * bool(over)
    return Check.of(_NAME, "passed", abs(size), _LIMIT, f"At worst, {words}{chance}.")
