"""Who was studied, and what became of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from causalrl.data import Trajectories
from causalrl.data.extremes import Extent, highest_of_several
from causalrl.data.limits import FEWEST
from causalrl.report import disclosure, words
from causalrl.report.breakdown import Breakdown, Groups, one_hot, recorded_actions
from causalrl.report.plots.canvas import (
    COLOURS,
    GREY,
    AnyAudit,
    Chart,
    largest,
    round_ticks,
    subject_or_score,
)

_MOST_LABELS = 6
"""The most labels of one variable that get a row."""
_FEW_VALUES = 3
"""Numbers with no more distinct values are shown as labels. A mean and SD would give the counts."""
_COMPLETED = "followed to the end"
_DROPPED = "dropped out"

Row = tuple[str, str, list[str]]
"""A variable, what is shown of it, and that for everyone and for each group."""


def _fates(data: Trajectories) -> Breakdown:
    """Who met each kind of ending, who was there for the last decision, and who left before."""
    schema = data.schema
    fates = {}
    staying = np.ones(len(data), bool)
    if schema.terminal:
        # A flag that everyone has at the last stage only closes the study.
        steps = (schema.horizon or 1) - 1 if schema.closed else None
        kinds = np.nan_to_num(data.values[schema.terminal][:, :steps]).max(1, initial=0)
        staying = kinds == 0
        names = [f"{schema.terminal} = {label}" for label in words.ending_labels(schema)]
        fates = {
            f"ended: {name}": kinds == k for k, name in enumerate(names or [schema.terminal], 1)
        }
    completed = staying & (data.decisions.sum(1) == data.horizon)
    dropped = staying & ~completed
    # Hidden among the endings, a few who stayed would add to those.
    if 0 < completed.sum() < FEWEST <= dropped.sum():
        fates[f"{_DROPPED} or rarer"] = staying
    else:
        fates |= {_DROPPED: dropped, _COMPLETED: completed}
    return Breakdown(data, np.transpose(list(fates.values())), list(fates))


def longest(data: Trajectories) -> int:
    """The most decisions that five people faced."""
    return int(highest_of_several(data.decisions.sum(1)))


def headings(data: Trajectories) -> list[str]:
    """The titles of a table's columns. A lone pool of all the groups gets none."""
    groups = Groups(data)
    names = [words.group(data.schema, name) for name in groups.names]
    return ["Everyone", *names] if len(names) > 1 else ["Everyone"]


def flow_table(data: Trajectories) -> Iterator[Row]:
    """The count and the share of the people who met each fate."""
    table = _fates(data)
    for fate, counts, shares in zip(table.names, table.totals.T, table.shares.T, strict=True):
        cells = [
            words.WITHHELD if np.isnan(count) else f"{count:,.0f} ({words.share(share)})"
            for count, share in zip(counts, shares, strict=True)
        ]
        yield fate[0].upper() + fate[1:], "", cells


def _moments(data: Trajectories, name: str, values: np.ndarray, when: str) -> Row:
    """The mean and SD of one number for each person."""
    groups = Groups(data)
    known = ~np.isnan(values)
    extent = Extent.of(values[known])
    what = f"mean (SD){when}"
    # A mean and SD that a few far values dominate would give those values.
    if extent.values.std() > 1.5 * extent.tamed.std():
        values = values.clip(extent.low, extent.high)
        what += ", with outliers pulled in"
    scale = max(abs(np.nanmean(values)), np.nanstd(values))
    hidden = groups.hidden(np.c_[known]) | groups.hidden(np.c_[disclosure.unusual(values)])

    def moments(sample: np.ndarray) -> str:
        return f"{words.number(sample.mean(), scale)} ({words.number(sample.std(ddof=1), scale)})"

    cells = [
        words.WITHHELD if secret else moments(values[members]) if members.any() else "none"
        for members, secret in zip(groups.rows & known, hidden, strict=True)
    ]
    return name, what, cells


def _share_cells(table: Breakdown, column: int) -> list[str]:
    return [words.share(row[column]) if row.any() else "none" for row in table.shares]


def _label_rows(table: Breakdown, name: str, when: str) -> Iterator[Row]:
    """The shares of the commonest labels. Of two, one says all."""
    totals = table.totals[0, : table.named]
    shown = [k for k in largest(totals, _MOST_LABELS)[0] if totals[k] > 0]
    for k in shown[-1:] if sum(map(len, table.pools)) == 2 else shown:
        yield f"{name} = {table.names[k]}", f"share{when}", _share_cells(table, k)


def _described(data: Trajectories, name: str, values: np.ndarray, when: str) -> Iterator[Row]:
    """The rows for a variable, of which `values` has one for each person."""
    labels = data.schema.columns[name].levels
    known = ~np.isnan(values)
    codes, counts = np.unique(values[known], return_counts=True)
    if not labels and len(codes) > _FEW_VALUES:
        yield _moments(data, name, values, when)
    elif len(codes):
        common = codes[largest(counts, _MOST_LABELS)[0]]
        amounts = values[:, None] == common
        if len(codes) > len(common):
            amounts = np.c_[amounts, known & ~amounts.any(1)]
        names = [labels[int(code)] if labels else f"{code:.15g}" for code in common]
        yield from _label_rows(Breakdown(data, amounts, [*names, "another"]), name, when)


def blanks(values: np.ndarray, due: np.ndarray) -> np.ndarray:
    """How many of the values (person, step) that were `due` are recorded, and not: (person, 2)."""
    blank = np.isnan(values)
    return np.c_[(due & ~blank).sum(1), (due & blank).sum(1)]


def blank_states(data: Trajectories) -> Any:
    """The `blanks` of all the states together."""
    each = (blanks(data.values[x], data.followed & data.exists(x)) for x in data.schema.states)
    return sum(each, np.zeros((len(data), 2), int))


def studied(data: Trajectories) -> Iterator[Row]:
    """The covariates, the first states, and how people were seen and treated. None is weighted."""
    schema = data.schema
    rows = Groups(data).rows
    yield "People", "", [f"{people:,}" for people in rows.sum(1)]
    for name in schema.graded + schema.covariates:
        yield from _described(data, name, data.values[name], "")
    entry = " at entry" if data.steps > 1 else ""
    for name in schema.states:
        step = data.exists(name).argmax()
        when = f" at step {step}" if step else entry
        yield from _described(data, name, data.values[name][:, step], when)
    if data.steps > 1:
        counts = data.attended.sum(1)
        cells = [f"{np.median(counts[row]):g}" if row.any() else "none" for row in rows]
        yield "Decisions", "median", cells
    missing = Breakdown(data, blank_states(data), ["recorded", "missing"])
    if len(missing.pools) == 2 and missing.totals[0, 1]:
        yield "Missing states", "share, with any skipped visits", _share_cells(missing, 1)
    if schema.action:
        actions = recorded_actions(data, weighted=False)
        yield from _label_rows(actions, schema.action, " of decisions")


def _gone_by(left: np.ndarray) -> np.ndarray:
    """How many have gone by each step, given when each `left`: (person, step).

    It is true at the end of each run of steps in which five left, and straight between.
    """
    gone = {0: 0} | {run.stop - 1: left[:, : run.stop].sum() for run in disclosure.runs(left)}
    return np.interp(range(left.shape[1]), list(gone), list(gone.values()))


def flow(audit: AnyAudit, *, ax: Axes | None = None) -> Axes:
    """How many of the audited people are still followed at each step, have ended, or have left.

    Where fewer than five go at a step, they are spread over the steps until five have.
    """
    data = subject_or_score(audit).context.data
    last = max(longest(data), 1)
    left = one_hot(data.decisions.sum(1).clip(max=last), last + 1)
    table = _fates(data)
    gone = {
        fate: _gone_by(left[met > 0])
        for fate, commonest, met in zip(table.names, table.commonest, table.amounts.T, strict=True)
        if commonest != _COMPLETED and met.any()
    }
    counts = {"still followed": np.full(last + 1, len(data)) - sum(gone.values()), **gone}
    colours = [GREY if _DROPPED in fate else COLOURS[k % 8] for k, fate in enumerate(counts)]
    chart = Chart(ax, 2.9)
    ax = chart.ax
    areas = ax.stackplot(range(last + 1), *counts.values(), colors=colours, alpha=0.85, lw=0)
    chart.keys = dict(zip(areas, counts, strict=True))
    chart.step_axis(last)
    ax.set(xlim=(0, last), ylim=(0, len(data)))
    ax.yaxis.set_major_locator(round_ticks(6, integer=True))
    return chart.finish(f"{words.steps(data.schema).capitalize()} so far", "People")
