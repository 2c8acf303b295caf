"""What the records show of a dose: that it has few values, is often kept, or is often none."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.constants.checks import MAX_NOMINAL_DOSES, MIN_HURDLE_ROWS
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.family import Family, family_of
from causalrl.mechanisms.regression.form import NONE, SAME, Form
from causalrl.mechanisms.selection.changes import plausible
from causalrl.mechanisms.selection.heaps import heap_of
from causalrl.model.mechanism import Observations
from causalrl.model.specification import Override


def _last_dose(observed: Observations, rows: Rows) -> str | None:
    """The parent that the dose repeats most often: a state that holds it, or its own last value."""
    repeats = {
        name: (int(((rows.value == values) & (values != 0)).sum()), source != observed.node)
        for name, values in rows.parents.items()
        for source, _ in [observed.sources[name]]
        if not observed.levels[name] and source in (observed.node, *observed.schema.states)
    }
    return max(repeats, key=repeats.__getitem__, default=None)


def _with_hurdles(form: Form, observed: Observations, rows: Rows) -> Form:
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


def dose_form(draft: Form, observed: Observations, rows: Rows, override: Override | None) -> Form:
    """A numeric action's draft: a choice among a few doses, or else any hurdles and an amount."""
    column = observed.schema.action_column
    if not override and 2 < len(draft.family.values) <= MAX_NOMINAL_DOSES:
        return Form(family_of(column, observed.recorded, "categorical", observed.recorded_people))
    if draft.categorical or len(draft.family.values) == 2:
        return draft
    limits = plausible(Family("real"), observed)
    if limits and observed.recorded.min() >= 0:
        limits = max(limits[0], 0.0), limits[1]
    form = _with_hurdles(replace(draft, family=Family("real"), limits=limits), observed, rows)
    if not form.hurdles:
        return replace(draft, limits=limits)
    amounts = rows.modelled(form, len(form.hurdles))
    values = amounts.value.numpy()
    heap = heap_of(values)
    if SAME in form.hurdles or values.min() < 0:
        return replace(form, family=Family("real", grid=heap, origin=heap / 2))
    if heap:
        return replace(form, family=Family("positive", low=heap / 2, grid=heap, origin=heap / 2))
    return replace(form, family=family_of(column, values, override or "positive", amounts.person))
