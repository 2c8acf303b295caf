"""Whether the action's mechanism gives the actions that were recorded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.evaluation.checks.check import Check, Effect, judge, too_few
from causalrl.inference.diagnostics import problems
from causalrl.inference.fit import Fit

_OVERALL, _IN_PART = 0.05, 0.1


def _parts(data: Trajectories, name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The rows at each of a column's labels, or in each third of its numbers."""
    known = values[~np.isnan(values)]
    labels = data.schema.columns[name].levels if name in data.schema.columns else None
    if labels:
        yield from ((repr(labels[int(k)]), values == k) for k in np.unique(known))
    elif len(known):
        low, high = np.quantile(known, [1 / 3, 2 / 3])
        yield from (("low", values <= low), ("high", values > high))
        yield "middling", (values > low) & (values <= high)


def _kinds(data: Trajectories) -> Iterator[tuple[str, np.ndarray]]:
    """Kinds of decision, by what the care may have responded to."""
    schema, (person, step) = data.schema, np.nonzero(data.attended)
    columns = {(name, f"{name!r} was"): data.values[name][person] for name in schema.covariates}
    columns |= {(name, f"{name!r} was"): data.values[name][person, step] for name in schema.states}
    for name in (*schema.states, str(schema.action)):
        before = np.where(step, data.values[name][person, step - 1], np.nan)
        columns[name, f"{name!r} had last been"] = before
    columns["", "the step's number was"] = step * 1.0
    for (name, words), values in columns.items():
        yield from ((f" where {words} {x}", rows) for x, rows in _parts(data, name, values))


def _effects(data: Trajectories, chosen: np.ndarray) -> Iterator[Effect]:
    schema, person = data.schema, np.nonzero(data.attended)[0]
    taken, mass = data.taken[data.attended], data.mass[person]
    errors = (taken[:, None] == np.arange(len(schema.actions))) - chosen
    groups = [
        (f" in the group {x!r}", data.world[person] == k) for k, x in enumerate(schema.world_names)
    ]
    # Where a state is blank the chances are for a guess at it, and the care saw more.
    whole = ~np.isnan(taken)
    for name in schema.states:
        whole &= ~(np.isnan(data.values[name]) & data.exists(name))[data.attended]
    for where, kind in [("", whole), *_kinds(data)]:
        for who, members in [("", whole), *groups]:
            if len(rows := np.flatnonzero(kind & members & whole)) < FEWEST:
                continue
            weights = mass[rows] / mass[rows].sum()
            spread = np.maximum(chosen[rows] * (1 - chosen[rows]), 0.01)
            sizes, noise = weights @ errors[rows], np.sqrt(weights**2 @ spread)
            limit = _IN_PART if where else _OVERALL
            for k in range(len(schema.actions))[len(schema.actions) == 2 :]:
                if where and noise[k] > max(limit, abs(sizes[k])) / 3.5:
                    continue  # Among so many small sets, some would be over the limit by chance.
                words = (
                    f"the share of the action {schema.actions[k]!r}{who}{where} is "
                    f"{100 * abs(sizes[k]):.1f} points {'higher' if sizes[k] > 0 else 'lower'} "
                    f"than the model of the care expects (the limit is {100 * limit:g})"
                )
                yield sizes[k], noise[k], limit, words


def recorded_actions(fit: Fit, data: Trajectories, chosen: np.ndarray) -> Check:
    """`chosen` holds the chances that the care's mechanism gives: (decision, action)."""
    advice = (
        "The care responded to something that its mechanism misses, so its unfairness may be "
        "wrong. Let it read the past with history=True, or write the action's mechanism."
    )
    check = judge("recorded actions", list(_effects(data, chosen)) or too_few(0), advice)
    for equation in fit.centre.model.behaviour:
        figures = {} if equation.declared else fit.diagnostics.get(equation.name, {})
        if found := problems("the logged care", figures, len(fit.draws)):
            return replace(check, passed=False, outcome="failed", finding=" ".join(found))
    return check
