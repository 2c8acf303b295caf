"""Who was studied, and what became of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from causalrl.data import Schema, Trajectories
from causalrl.data.limits import FEWEST
from causalrl.evaluation.findings import Findings
from causalrl.evaluation.judged import Judged
from causalrl.report import canvas, words
from causalrl.report.canvas import COLOURS, GREY

_MOST_LABELS = 6
COMPLETED, DROPPED = "followed to the end", "dropped out"

Row = tuple[str, str, list[str]]
"""A variable, what is shown of it, and that for everyone and for each group."""


def fates(data: Trajectories) -> dict[str, np.ndarray]:
    """Who met each kind of ending, who was there for the last decision, and who left before."""
    schema, found = data.schema, {}
    last, ended = data.decisions.sum(1) == data.horizon, np.zeros(len(data), bool)
    if terminal := schema.terminal:
        # A flag that everyone has at the last stage only closes the study.
        steps = (schema.horizon or 1) - 1 if schema.closed else None
        kinds = np.nan_to_num(data.values[terminal][:, :steps]).max(1, initial=0)
        labels, ended = (schema.columns[terminal].levels or ())[1:], kinds > 0
        names = [f"{terminal} = {label}" for label in labels] or [terminal]
        found = {f"ended: {name}": kinds == k for k, name in enumerate(names, 1)}
    return found | {DROPPED: ~ended & ~last, COMPLETED: ~ended & last}


def _by_group(data: Trajectories, cell: Callable[[np.ndarray], str]) -> list[str]:
    groups = (data.world == k for k in range(data.schema.worlds))
    return [cell(members) for members in (np.ones(len(data), bool), *groups)]


def headings(schema: Schema) -> list[str]:
    """A number alone would not say what it is."""
    names = schema.world_names
    return [
        "Everyone",
        *(x if isinstance(x, str) else f"{schema.sensitive[0]} = {x}" for x in names),
    ]


def flow_table(data: Trajectories) -> Iterator[Row]:
    def counted(who: np.ndarray, members: np.ndarray) -> str:
        if members.sum() < FEWEST:
            return "too few"
        return f"{who[members].sum():,} ({words.share(who[members].mean())})"

    for fate, who in fates(data).items():
        yield fate[0].upper() + fate[1:], "", _by_group(data, partial(counted, who))


def _summarised(data: Trajectories, values: np.ndarray, say: Callable) -> list[str]:
    """`values` has people on its first axis."""
    rows = values.reshape(len(values), -1)
    known = ~np.isnan(rows)

    def cell(members: np.ndarray) -> str:
        enough = known[members].any(1).sum() >= FEWEST
        return say(rows[members][known[members]]) if enough else "too few"

    return _by_group(data, cell)


def _described(data: Trajectories, name: str, values: np.ndarray, when: str) -> Iterator[Row]:
    known, labels = values[~np.isnan(values)], data.schema.columns[name].levels
    if not labels and not np.isin(known, (0, 1)).all():
        scale = max(abs(known.mean()), known.std())

        def moments(x: np.ndarray) -> str:
            return f"{words.number(x.mean(), scale)} ({words.number(x.std(ddof=1), scale)})"

        yield name, f"mean (SD){when}", _summarised(data, values, moments)
        return
    labels = labels or (0, 1)
    rows = values.reshape(len(values), -1)
    holders = np.array([(rows == k).any(1).sum() for k in range(len(labels))])
    # A label that hardly anyone has may itself say who they are.
    common = [k for k in np.argsort(-holders, kind="stable") if holders[k] >= FEWEST]
    for k in sorted(common)[-1:] if len(labels) == 2 else sorted(common[:_MOST_LABELS]):
        shares = _summarised(data, (values == k) + 0 * values, lambda x: words.share(x.mean()))
        yield f"{name} = {labels[k]}", f"share{when}", shares


def studied(data: Trajectories) -> Iterator[Row]:
    """The covariates, the first states, and how people were seen and treated. None is weighted."""
    schema, followed = data.schema, data.steps > 1
    yield "People", "", _by_group(data, lambda x: f"{x.sum():,}")
    for name in schema.covariates:
        yield from _described(data, name, data.values[name], "")
    for name in schema.states:
        step = int(data.exists(name).argmax())
        when = f" at step {step}" if step else " at entry" * followed
        yield from _described(data, name, data.values[name][:, step], when)
    if followed:
        counts = data.attended.sum(1) * 1.0
        yield "Decisions", "median", _summarised(data, counts, lambda x: f"{np.median(x):g}")
    due = np.stack([data.followed & data.exists(name) for name in schema.states], -1)
    blank = np.stack([np.isnan(data.values[name]) for name in schema.states], -1)
    if (due & blank).any():
        shares = _summarised(data, np.where(due, blank, np.nan), lambda x: words.share(x.mean()))
        yield "Missing states", "share, with any skipped visits", shares
    if schema.action:
        yield from _described(data, schema.action, data.values[schema.action], " of decisions")


def flow(audit: Judged | Mapping[str, Findings], *, ax: Axes | None = None) -> Axes:
    """How many of the audited people are still followed at each step, have ended, or have left."""
    data, ax = canvas.judged(audit).setting.data, canvas.axes(ax, 2.9)
    faced, steps = data.decisions.sum(1), np.arange(data.horizon + 1)
    gone = {
        fate: (faced[who, None] <= steps).sum(0)
        for fate, who in fates(data).items()
        if fate != COMPLETED and who.any()
    }
    counts = {"still followed": len(data) - sum(gone.values(), 0 * steps), **gone}
    colours = [GREY if fate == DROPPED else COLOURS[k % 8] for k, fate in enumerate(counts)]
    areas = ax.stackplot(steps, *counts.values(), colors=colours, alpha=0.85, lw=0)
    canvas.legend(ax, zip(areas, counts, strict=True))
    canvas.whole_steps(ax, data.horizon)
    ax.set(xlim=(0, data.horizon), ylim=(0, len(data)))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    canvas.name_axes(ax, "Decisions so far", "People")
    return ax
