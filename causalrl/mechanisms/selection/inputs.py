"""How each parent enters a default regression, and where its warp may bend."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import stats

from causalrl.constants.checks import LONG_TAIL_SKEWNESS
from causalrl.data.extremes import Extent
from causalrl.data.limits import FEW_STAGES
from causalrl.data.schema import STAGE, TIME
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.terms import Input
from causalrl.mechanisms.selection.heaps import heap_of
from causalrl.mechanisms.selection.jumps import with_jump
from causalrl.model.mechanism import Observations


def latest_actions(observed: Observations) -> tuple[str, ...]:
    """The parents that are the most recent value of the action, or of each of its treatments."""
    latest: list[str] = []
    if observed.node == observed.schema.action and observed.schema.dosed:
        return ()  # To the care, the last dose is one more thing that it knows.
    for action in observed.schema.action_names:
        lags = {x: lag for x, (node, lag) in observed.sources.items() if node == action}
        latest += sorted(lags, key=lags.__getitem__)[:1]
    return tuple(latest)


def _numeric(observed: Observations, rows: Rows, name: str, log: bool) -> Input:
    """The input for a parent that is a number. With `log`, it is logged if it can be."""
    values = rows.parents[name].numpy()
    # What fades with time does so over orders of magnitude.
    fades = observed.sources[name][0] in observed.schema.timing
    log = (log or fades) and name not in (TIME, *observed.history)
    if log:  # The values must be positive, or be 0 at least and have a long tail, as costs do.
        least = values.min()
        log = bool(least > 0 or (least == 0 and stats.skew(values) > LONG_TAIL_SKEWNESS))
    spec = Input.numeric(values, rows.person, log=log, extrapolate=name != TIME)
    clock = observed.schema.clock
    if name == TIME and not clock.irregular and STAGE in rows.parents:
        entries = values - clock.step * rows.parents[STAGE].numpy()
        if np.ptp(entries) > clock.step / 2:  # People entered at different times of a calendar.
            spec = spec.by_period(values)
    if name in observed.provisional:  # A curve would learn to undo its wrong parameters.
        spec = replace(spec, knots=(), offsets=())
    return spec


def _is_held_by_a_state(observed: Observations, rows: Rows, name: str) -> bool:
    """Whether a parent of the dose is its last value, and a state says just the same."""
    states = (x for x in rows.parents if observed.sources[x][0] in observed.schema.states)
    own = observed.sources[name][0] == observed.node == observed.schema.action
    return own and any(rows.parents[state].equal(rows.parents[name]) for state in states)


def _inputs(observed: Observations, rows: Rows, log: bool) -> dict[str, Input]:
    """An input for each parent that varies."""
    moderators = *observed.schema.sensitive, *latest_actions(observed)
    inputs = {}
    for name, values in rows.parents.items():
        levels = observed.levels[name]
        span = np.ptp(values.numpy())
        if name == STAGE:
            if 0 < span < FEW_STAGES:
                inputs[name] = Input(int(span) + 1, True, low=float(values.min()))
        elif levels > 1:
            inputs[name] = Input(levels, name in moderators)
        elif not levels and span > 0 and not _is_held_by_a_state(observed, rows, name):
            inputs[name] = replace(
                _numeric(observed, rows, name, log), moderates=name in moderators
            )
    return inputs


def _knots(family: Family, rows: Rows) -> list[float]:
    """Where a warp may bend: half by the quantiles of the data, half evenly."""
    if family.values:
        return list(family.cuts)
    latent = Extent.of(family.point(rows.value)[0].numpy(), rows.person).inner
    shares = np.linspace(0, 1, int(np.clip(1.5 * len(latent) ** (1 / 3), 4, 32)) + 1)
    quantiles = np.quantile(latent, 0.005 + 0.99 * shares)
    even = quantiles[0] + shares * (quantiles[-1] - quantiles[0])
    return np.unique(((quantiles + even) / 2).round(2)).tolist()


def empty_regression(observed: Observations, family: Family, rows: Rows) -> Regression:
    """A regression with no terms yet. Nodes with the same rows share its inputs."""
    family = family.standardised(rows.value.numpy(), rows.weights, rows.person)
    log = family.link == "log"
    key = "inputs", log
    if key not in rows.shared:
        inputs = rows.shared.setdefault(key, _inputs(observed, rows, log))
        rows.shared.setdefault(id(inputs), {})
    inputs = rows.shared[key]
    for name in sorted({*inputs} & {*observed.schema.graded}):
        spec = with_jump(inputs[name], name, rows)
        inputs = {**inputs, name: spec} if spec.curve else inputs
    is_dose = observed.node == observed.schema.action and not family.values
    heaped = (is_dose or not family.discrete) and heap_of(rows.value.numpy())
    return Regression(family, inputs, (), () if heaped else _knots(family, rows))
