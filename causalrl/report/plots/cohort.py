"""Who was studied, and what became of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from causalrl.auditing.findings import PolicyAudit
from causalrl.auditing.result import AuditResult
from causalrl.data import Trajectories
from causalrl.data.extremes import Extent
from causalrl.data.limits import FEWEST
from causalrl.policies.serving.coarse import highest_of_several
from causalrl.report import disclosure, words
from causalrl.report.breakdown import (
    MOST_NAMED,
    Breakdown,
    Group,
    groups_of,
    hidden_among,
    recorded_actions,
)
from causalrl.report.plots import canvas
from causalrl.report.plots.canvas import COLOURS, GREY
from causalrl.report.words import WITHHELD

_MOST_LABELS = 6
_FEW_VALUES = 3  # The mean and SD of so few would give the count of each.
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
    # Hidden among the endings, a few who stayed would add to those.
    if 0 < (last & ~ended).sum() < FEWEST <= (~last & ~ended).sum():
        return found | {f"{DROPPED} or rarer": ~ended}
    return found | {DROPPED: ~ended & ~last, COMPLETED: ~ended & last}


def longest(data: Trajectories) -> int:
    """The most decisions that five people faced."""
    return int(highest_of_several(data.decisions.sum(1)))


def headings(data: Trajectories) -> list[str]:
    """A number alone would not say what it is. A lone pool of all the groups gets no column."""
    schema, groups = data.schema, groups_of(data)
    plain = isinstance(schema.world_names[0], str)
    names = [
        x.name if plain or len(x.worlds) > MOST_NAMED else f"{schema.sensitive[0]} = {x.name}"
        for x in groups
    ]
    return ["Everyone", *names * (len(groups) > 1)]


def _fates(data: Trajectories) -> tuple[Breakdown, list[str], np.ndarray]:
    found = fates(data)
    met = np.stack([*found.values()], 1)
    return Breakdown.of(groups_of(data), met), [*found], met


def flow_table(data: Trajectories) -> Iterator[Row]:
    table, labels, _ = _fates(data)
    for k, fate in enumerate(table.names(labels)):
        cells = [
            WITHHELD if np.isnan(count) else f"{count:,.0f} ({words.share(share)})"
            for count, share in zip(table.totals[:, k], table.shares[:, k], strict=True)
        ]
        yield fate[0].upper() + fate[1:], "", cells


def _summarised(groups: Sequence[Group], values: np.ndarray, say: Callable) -> list[str]:
    """`values` has people on its first axis."""
    rows = values.reshape(len(values), -1)
    known = ~np.isnan(rows)
    hidden = hidden_among(groups, np.c_[known.any(1)])
    hidden |= hidden_among(groups, np.c_[disclosure.unusual(rows).any(1)])
    everyone = np.ones(len(rows), bool)
    cells = []
    for members, secret in zip((everyone, *(x.members for x in groups)), hidden[:, 0], strict=True):
        own = rows[members][known[members]]
        cells.append(WITHHELD if secret else say(own) if len(own) else "none")
    return cells


def _moments(groups: Sequence[Group], name: str, values: np.ndarray, when: str) -> Row:
    known = ~np.isnan(values)
    extent = Extent.of(values[known])
    # A mean and SD that a few far values dominate would give those values.
    if dominated := extent.values.std() > 1.5 * extent.tamed.std():
        values = values.copy()
        values[known] = extent.inner
    scale = max(abs(np.nanmean(values)), np.nanstd(values))

    def moments(x: np.ndarray) -> str:
        return f"{words.number(x.mean(), scale)} ({words.number(x.std(ddof=1), scale)})"

    what = f"mean (SD){when}" + ", with outliers pulled in" * int(dominated)
    return name, what, _summarised(groups, values, moments)


def _share_cells(table: Breakdown, column: int) -> list[str]:
    return [words.share(row[column]) if row.any() else "none" for row in table.shares]


def _label_rows(table: Breakdown, name: str, labels: Sequence[Any], when: str) -> Iterator[Row]:
    """The commonest labels. Of two, one says all."""
    shown = [k for k, named in enumerate(table.named) if named and table.totals[0, k] > 0]
    shown = sorted(sorted(shown, key=lambda k: -table.totals[0, k])[:_MOST_LABELS])
    for k in shown[-1:] if len(labels) == 2 else shown:
        yield f"{name} = {table.names(labels)[k]}", f"share{when}", _share_cells(table, k)


def _described(data: Trajectories, name: str, values: np.ndarray, when: str) -> Iterator[Row]:
    """`values` has one for each person."""
    groups, labels = groups_of(data), data.schema.columns[name].levels
    codes, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if not len(codes):
        return
    if not labels and len(codes) > _FEW_VALUES:
        yield _moments(groups, name, values, when)
        return
    common = np.sort(codes[np.argsort(-counts, kind="stable")[:_MOST_LABELS]])
    amounts = values[:, None] == common
    names = [labels[int(x)] if labels else f"{x:.15g}" for x in common]
    if len(codes) > len(common):
        amounts = np.c_[amounts, ~np.isnan(values) & ~amounts.any(1)]
        names.append("another")
    yield from _label_rows(Breakdown.of(groups, amounts), name, names, when)


def blank_states(data: Trajectories) -> np.ndarray:
    """How many of each person's states were recorded, and how many were not: (person, 2)."""
    due = np.stack([data.followed & data.exists(name) for name in data.schema.states], -1)
    blank = np.stack([np.isnan(data.values[name]) for name in data.schema.states], -1)
    return np.c_[(due & ~blank).sum((1, 2)), (due & blank).sum((1, 2))]


def studied(data: Trajectories) -> Iterator[Row]:
    """The covariates, the first states, and how people were seen and treated. None is weighted."""
    schema, followed, groups = data.schema, data.steps > 1, groups_of(data)
    yield "People", "", [f"{len(data):,}", *(f"{group.people:,}" for group in groups)]
    for name in schema.covariates:
        yield from _described(data, name, data.values[name], "")
    for name in schema.states:
        step = int(data.exists(name).argmax())
        when = f" at step {step}" if step else " at entry" * followed
        yield from _described(data, name, data.values[name][:, step], when)
    if followed:
        counts = data.attended.sum(1)
        medians = [np.median(counts[x.members]) if x.people else None for x in groups]
        cells = ["none" if x is None else f"{x:g}" for x in (np.median(counts), *medians)]
        yield "Decisions", "median", cells
    blanks = Breakdown.of(groups, blank_states(data))
    if len(blanks.pools) == 2 and blanks.totals[0, 1]:
        yield "Missing states", "share, with any skipped visits", _share_cells(blanks, 1)
    if schema.action:
        actions = recorded_actions(data, weighted=False)
        yield from _label_rows(actions, schema.action, schema.actions, " of decisions")


def _gone_by(faced: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How many have gone by each step. It is true at the end of each run, and straight between."""
    left = faced.clip(max=steps[-1])[:, None] == steps
    marks, counts = [], []
    for run in disclosure.runs(left):
        marks.append(run.stop - 1)
        counts.append(left[:, : run.stop].sum())
    if not marks or marks[0]:
        marks, counts = [0, *marks], [0, *counts]
    return np.interp(steps, marks, counts)


def flow(audit: AuditResult | Mapping[str, PolicyAudit], *, ax: Axes | None = None) -> Axes:
    """How many of the audited people are still followed at each step, have ended, or have left.

    Where fewer than five go at a step, they are spread over the steps until five have.
    """
    data, ax = canvas.judged(audit).context.data, canvas.axes(ax, 2.9)
    faced, last = data.decisions.sum(1), max(longest(data), 1)
    steps = np.arange(last + 1)
    table, labels, met = _fates(data)
    gone = {
        fate: _gone_by(faced[met[:, pool].any(1)], steps)
        for fate, pool in zip(table.names(labels), table.pools, strict=True)
        if labels[pool[0]] != COMPLETED and met[:, pool].any()
    }
    counts = {"still followed": len(data) - sum(gone.values(), 0 * steps), **gone}
    colours = [GREY if DROPPED in fate else COLOURS[k % 8] for k, fate in enumerate(counts)]
    areas = ax.stackplot(steps, *counts.values(), colors=colours, alpha=0.85, lw=0)
    canvas.legend(ax, zip(areas, counts, strict=True))
    canvas.whole_steps(ax, last)
    ax.set(xlim=(0, last), ylim=(0, len(data)))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    canvas.name_axes(ax, f"{words.steps(data.schema).capitalize()} so far", "People")
    return ax
