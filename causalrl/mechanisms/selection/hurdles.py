"""What the records show of a dose: that it is often the same as last time, or often none."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.constants.checks import MIN_HURDLE_ROWS
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.form import NONE, SAME, Form
from causalrl.model.mechanism import Observations


def _last_dose(observed: Observations, rows: Rows) -> str | None:
    """The parent that the dose repeats most often: its own last value, or a state that holds it."""
    repeats = {
        name: int(((rows.value == values) & (values != 0)).sum())
        for name, values in rows.parents.items()
        if not observed.levels[name]
        and observed.sources[name][0] in (observed.node, *observed.schema.states)
    }
    return max(repeats, key=repeats.__getitem__, default=None)


def hurdles_of(form: Form, observed: Observations, rows: Rows) -> Form:
    """The form with each hurdle that enough of the rows stop at, and enough pass."""
    for hurdle in SAME, NONE:
        previous = _last_dose(observed, rows) if hurdle == SAME else form.previous
        if hurdle == SAME and previous is None:
            continue
        tried = replace(form, previous=previous, hurdles=(*form.hurdles, hurdle))
        stopped = rows.modelled(tried, len(form.hurdles)).value.numpy()
        if min(np.sum(stopped == 1), np.sum(stopped == 0)) >= MIN_HURDLE_ROWS:
            form = tried
    return form
