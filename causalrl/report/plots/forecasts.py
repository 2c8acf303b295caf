"""The plot of one person's forecast."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from causalrl.auditing.story import records_of
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, require_among
from causalrl.evaluation.labelled.axes import Timeline
from causalrl.report.plots.canvas import (
    COLOURS,
    Chart,
    Style,
    label,
    require,
    series_style,
)


def _origin(data: Trajectories, time: Any) -> int:
    """The step of one person's row at this time, or of their last."""
    timeline = Timeline.of(data)
    if time is None:
        return len(timeline) - 1
    gaps = abs(timeline.axis - timeline.clock.read_one(time))
    if gaps.min() > 1e-6:
        raise CausalRLError(
            f"This person has no row at {time!r}. Theirs run from {timeline.labels[0]} to "
            f"{timeline.labels[-1]}."
        )
    return int(gaps.argmin())


def forecast(
    forecasts: xr.Dataset | Mapping[str, xr.Dataset],
    data: Trajectories,
    node: str,
    person: Any,
    time: Any = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """A person's record of a node, and its forecast from the row at `time`, by default their last.

    `forecasts` comes from `posterior.forecast`, or is a dict of several, such as one for each plan.
    Lines are means and bands are 90% intervals, among the futures in which the process goes on.
    """
    named: dict = forecasts if isinstance(forecasts, dict) else {"forecast": forecasts}
    require(data, Trajectories, "the data that were forecast")
    own = records_of(data, person)
    origin = _origin(own, time)
    when = Timeline.of(own).labels[origin]
    # What follows a decision is on that decision's row, and the states on the next.
    first = 0 if node in own.schema.events else 1
    chart = Chart(ax, 2.7)
    if node in own.values and not own.schema.column(node).levels:
        recorded = own.values[node][0, : own.lengths[0]]
        steps = np.arange(len(recorded)) - origin
        past = steps < first
        chart.line(steps[past], recorded[past], name="recorded", color="black", marker="o", ms=3.5)
        if not np.isnan(recorded[~past]).all():
            later: Style = {"color": "black", "marker": "o", "ms": 4, "mfc": "white", "ls": ""}
            chart.line(steps[~past], recorded[~past], name="recorded later", zorder=3, **later)
    for k, (name, result) in enumerate(named.items()):
        require(result, xr.Dataset, "the result of posterior.forecast")
        require_among(node, list(map(str, result.data_vars)), "The forecast has no node")
        if own.schema.column(node).levels:
            raise CausalRLError(f"{node!r} has labels, and this plot is of a number.")
        futures = result[node].sel(id=person, time=when).dropna("ahead", how="all")
        steps = futures["ahead"].to_numpy() - 1 + first
        lower, upper = (
            np.nanquantile(futures.to_numpy(), [0.05, 0.95], 0) if len(steps) else ([], [])
        )
        chart.band(steps, lower, upper, COLOURS[k % 8])
        chart.line(steps, futures.mean("draw"), name=name, **series_style(k, ms=3.5))
    chart.ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return chart.finish(f"Steps from {label(own.schema.time, 20, 1)} {when}", label(node, 26))
