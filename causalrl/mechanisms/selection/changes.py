"""What the records show of how a state changes: that an action holds it, or fixes its direction."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import special, stats

from causalrl.constants.checks import DIRECTION_TEST_LEVEL, MAX_SLIP_SHARE, MIN_DIRECTED_ROWS
from causalrl.data.extremes import Extent
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.distribution import Directed, Flexible
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.form import Form
from causalrl.mechanisms.rounding import nearest_power_of_two
from causalrl.model.mechanism import Observations
from causalrl.model.noise.normal_scores import normal_cdf

_UNSEEN = 1e-12
"""The probability of a slip where none was seen: new records may yet hold one."""


def _linked(form: Form, observed: Observations) -> tuple[Form, int]:
    """The form with the value that the node may repeat and the last labelled action, as far as they
    are parents, and how many actions it then tells apart.

    That value is the node's own last one, unless it is more often the last dose.
    """
    schema = observed.schema
    names = {source: name for name, source in observed.sources.items() if name in observed.parents}
    previous = names.get((observed.node, 1))
    action = names.get((str(schema.action), 1))
    if not (action and schema.dosed):
        return replace(form, previous=previous, action=action), len(schema.actions) if action else 1
    if (observed.value == observed.parents[action]).double().mean() > 0.5:
        previous = action
    return replace(form, previous=previous), 1


def with_holding(form: Form, observed: Observations, rows: Rows) -> tuple[Form, np.ndarray]:
    """The form, with the actions under which the value often repeats, and the probit of that."""
    linked, actions = _linked(form, observed)
    family = form.family
    if linked.previous is None or form.categorical:
        return form, np.zeros(0)
    taken = rows.actions(linked)
    value = rows.value.numpy()
    same = value == rows.parents[linked.previous].numpy()
    # Counts, and values piled at an end, also repeat by chance.
    telling = ~(same & (value == family.low) & family.censored)
    totals = np.bincount(taken[telling], minlength=actions)
    repeats = np.bincount(taken[same & telling], minlength=actions)
    holds = (repeats >= 5) & (repeats > (0.9 if family.discrete else 0.3) * totals)
    if family.values and observed.sources[linked.previous][0] == observed.node:
        # Grades repeat all the time. A hold is an action that never moves any, where others do.
        varied = [len(np.unique(value[taken == k])) > 1 for k in range(actions)]
        holds = (repeats == totals) & (totals >= 30) & varied & (repeats.sum() < 0.9 * totals.sum())
    stay = special.ndtri((repeats + 0.5) / (totals + 1))[holds]
    return replace(linked, holding=holds.tolist()) if holds.any() else form, stay


def with_directions(form: Form, observed: Observations, rows: Rows, fitted: Flexible) -> Form:
    """The form, with each action under which the value all but never went one way.

    It counts if the `fitted` regression would have had clearly more of the `rows` go that way.
    Where one action holds or directs the value, the others need only have no exception.
    """
    linked, actions = _linked(form, observed)
    if linked.previous is None or form.family.name == "binary":
        return form
    taken = rows.actions(linked)
    sizes = np.bincount(taken, minlength=actions)
    ways = np.zeros(actions, int)
    slips = np.full(actions, _UNSEEN)
    sure = np.zeros(actions, bool)
    # A repeat is against a way of 2, and not against one of 1. The stricter comes first.
    for way in (2, -2, 1, -1) if form.family.discrete else (1, -1):
        tried = Directed(fitted, rows.parents[linked.previous], torch.tensor(way), torch.zeros(()))
        seen = np.bincount(taken, tried.strays(rows.value), actions)
        expected = np.bincount(taken, normal_cdf(tried.cut * tried.sign), actions)
        significant = stats.poisson.cdf(seen, expected) < DIRECTION_TEST_LEVEL
        rare = seen <= MAX_SLIP_SHARE * sizes * significant
        new = rare & (sizes >= MIN_DIRECTED_ROWS) & (ways == 0)
        ways[new] = way
        slips[new] = (seen[new] / sizes[new]).clip(min=_UNSEEN)
        sure |= new & significant
    if not (linked.action and (form.holding or sure.any())):
        ways *= sure
    return replace(linked, ways=ways.tolist(), slips=slips.tolist()) if ways.any() else form


def plausible(family: Family, observed: Observations) -> tuple[float, ...]:
    """The limits of the recorded values, unless the family has few values.

    A column that never reaches 0 goes no lower than about half of its least value.
    """
    values = observed.recorded
    if family.values or not np.ptp(values):
        return ()
    extent = Extent.of(values, observed.recorded_people)
    # Rounded, so that a saved model repeats nobody's value.
    unit = 10.0 ** math.floor(math.log10(extent.width / 10))
    ends = np.round(np.divide(extent.limits, unit)) * unit
    if family.discrete:
        mark = family.grid or 1.0
        ends = (np.round((ends - family.origin) / mark) * mark + family.origin).round(10)
    elif family.name == "positive" and values.min() > 0:
        ends[0] = max(ends[0], nearest_power_of_two(values.min() / 2))
    return tuple(ends.tolist())
