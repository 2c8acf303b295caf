"""What the records show of how a state changes: that an action holds it, or fixes its direction."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from causalrl.data.extremes import Extent
from causalrl.mechanisms.regression.distribution import Directed, Flexible
from causalrl.mechanisms.regression.family import Family, rough
from causalrl.mechanisms.regression.form import Form
from causalrl.mechanisms.regression.gauss_newton import Rows
from causalrl.model.mechanism import Observations
from causalrl.model.noise.normal_scores import normal_cdf

_FEWEST, _SLIPS, _LEVEL = 10, 0.02, 0.05
_NONE = 1e-12  # The chance of what was never seen: new records may yet hold it.


def _parents(observed: Observations, rows: Rows) -> tuple[str | None, str | None, Tensor]:
    """The node's last value and the last action, if they are parents, and that action by row."""
    names = {source: name for name, source in observed.sources.items() if name in rows.parents}
    previous, action = names.get((observed.node, 1)), names.get((str(observed.schema.action), 1))
    taken = rows.parents[action].long() if action else torch.zeros(len(rows), dtype=torch.long)
    return previous, action, taken


def holding(observed: Observations, family: Family, rows: Rows) -> tuple[Form, np.ndarray, Tensor]:
    """A draft that says under which actions a value repeats, how often, and in which rows."""
    previous, action, taken = _parents(observed, rows)
    never = Form(family, ()), np.zeros(0), torch.zeros(len(rows), dtype=torch.bool)
    if previous is None or family.name == "categorical":
        return never
    same, actions = rows.value == rows.parents[previous], len(observed.schema.actions)
    # Counts, and values piled at an end, also repeat by chance.
    telling = ~same | (rows.value != family.low) if family.censored else torch.ones_like(same)
    totals = np.bincount(taken[telling], minlength=actions if action else 1)
    repeats = np.bincount(taken[same & telling], minlength=len(totals))
    holds = (repeats >= 5) & (repeats > (0.9 if family.discrete else 0.3) * totals)
    if family.values:
        # Grades repeat all the time. A hold is an action that never moves any, where others do.
        kinds = [len(rows.value[taken == k].unique()) > 1 for k in range(len(totals))]
        holds = (repeats == totals) & (totals >= 30) & kinds & (repeats.sum() < 0.9 * totals.sum())
    if not holds.any():
        return never
    stay = special.ndtri((repeats + 0.5) / (totals + 1))[holds]
    return (
        Form(family, (), previous, action, holds.tolist()),
        stay,
        same & torch.tensor(holds)[taken],
    )


def _strays(fitted: Flexible, previous: Tensor, value: Tensor, way: int) -> tuple[Tensor, Tensor]:
    """For each row, whether it went against the `way`, and the regression's chance of that."""
    cut = Directed(fitted, previous, torch.tensor(way), torch.zeros(()))
    return cut.strays(value), normal_cdf(cut.cut * cut.sign)


def with_directions(form: Form, observed: Observations, rows: Rows, fitted: Flexible) -> Form:
    """The form, with each action under which the value all but never went one way.

    It counts if the `fitted` regression would have had clearly more of the `rows` go that way.
    Where one action holds or directs the value, the others need only have no exception.
    """
    previous, action, taken = _parents(observed, rows)
    if previous is None or form.family.name in ("binary", "categorical"):
        return form
    # A repeat is against a way of 2, and not against one of 1. The stricter comes first.
    tried = (2, -2, 1, -1) if form.family.discrete else (1, -1)
    found = {way: _strays(fitted, rows.parents[previous], rows.value, way) for way in tried}
    count = len(observed.schema.actions) if action else 1
    ways, slips, sure = np.zeros(count, int), np.full(count, _NONE), np.zeros(count, bool)
    for k in range(count):
        size = int((own := taken == k).sum())
        for way, (strayed, chance) in found.items() if size >= _FEWEST else ():
            seen, expected = int(strayed[own].sum()), float(chance[own].sum())
            sure[k] = stats.poisson.cdf(seen, expected) < _LEVEL
            if seen <= _SLIPS * size * sure[k]:
                ways[k], slips[k] = way, max(seen / size, _NONE)
                break
    if not (action and (any(form.holding) or (sure & (ways != 0)).any())):
        ways *= sure
    if not ways.any():
        return form
    return replace(form, previous=previous, action=action, ways=ways.tolist(), slips=slips.tolist())


def plausible(family: Family, recorded: Extent) -> tuple[float, ...]:
    """The limits of the recorded values, unless the family has few values.

    A column that never reaches 0 goes no lower than about half of its least value.
    """
    low = recorded.values.min()
    if family.values or not np.ptp(recorded.values):
        return ()
    # Rounded, so that a saved model repeats nobody's value.
    unit = 10.0 ** math.floor(math.log10(recorded.width / 10))
    ends = np.round(np.array(recorded.limits) / unit) * unit
    if family.discrete:
        mark = family.grid or 1.0
        ends = (np.round((ends - family.origin) / mark) * mark + family.origin).round(10)
    elif family.name == "positive" and low > 0:
        ends[0] = max(ends[0], rough(low / 2))
    return tuple(ends.tolist())
