"""What a check is made of: the rows that it reads, their strata, a statistic and a limit.

A check of the model reads a `CheckedSample`, and a check of a policy its recorded `Decisions`. In
each stratum it measures an `Effect`, and `judge` turns the effects into a `Check`.

A check fails when an effect exceeds a size that matters by more than chance explains. So a small
sample does not fail by luck, and a large one does not fail on a trifle. It passes when no
effect exceeds that size, and the data could have shown one. Otherwise there is too little data.
"""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special

from causalrl._runtime.display import html_table
from causalrl._runtime.shortcuts import allowance
from causalrl.constants.checks import CHECK_LEVEL, MIN_CHECKED_ROWS
from causalrl.constants.work import MIN_SAMPLED_PEOPLE
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Layer, run
from causalrl.engine.worlds import Worlds
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.records import Cells, Records

_OUTCOMES = "failed", "too little data", "passed"


class Effect(NamedTuple):
    """One statistic in one stratum, which is near 0 if all is well."""

    size: float
    error: float
    """The standard error of the size."""
    limit: float
    """The absolute size that matters."""
    words: str
    """The size and the limit for a lay reader, as a clause with no capital and no full stop."""
    advice: str = ""
    """What to do about this one, if not what its check says."""


@dataclass(frozen=True)
class Check:
    """One check, with the effect that came nearest to failing it.

    Its `outcome` is 'passed', 'failed' or 'too little data'. `passed` says whether it allows a
    pass. Too little data does, unless the check is for a flaw that no interval includes.
    """

    name: str
    passed: bool
    effect: float
    limit: float
    finding: str
    advice: str = ""
    outcome: str = ""

    def __post_init__(self) -> None:
        if not self.outcome:
            object.__setattr__(self, "outcome", "passed" if self.passed else "failed")

    @classmethod
    def of(
        cls,
        name: str,
        outcome: str,
        effect: float,
        limit: float,
        finding: str,
        advice: str = "",
        *,
        vital: bool = False,
    ) -> Check:
        passed = outcome == "passed" or (outcome != "failed" and not vital)
        advice = "" if passed else advice
        return cls(name, passed, float(abs(effect)), float(limit), finding, advice, outcome)

    @property
    def _status(self) -> str:
        """The outcome, and whether too little data bars a pass."""
        barring = not self.passed and self.outcome != "failed"
        return f"{self.outcome}, which bars a pass" if barring else self.outcome

    def __repr__(self) -> str:
        return f"<Check {self.name!r}: {self._status}. {self.finding} {self.advice}".strip() + ">"

    def _repr_html_(self) -> str:
        rows = [("Finding", self.finding), ("What to do", self.advice)]
        return html_table(f"Check {self.name!r}: {self._status}", [row for row in rows if row[1]])


class Checks(tuple[Check, ...]):
    """An audit's checks: a tuple that shows as a table, with those that did not pass first."""

    __slots__ = ()

    def _title(self) -> str:
        counts = Counter(check.outcome for check in self)
        outcomes = [f"{counts[outcome]} {outcome}" for outcome in _OUTCOMES if counts[outcome]]
        return f"Checks: {', '.join(outcomes) or 'none'}"

    def _rows(self) -> list[tuple[str, str, str]]:
        """Each check's name, its outcome, and its finding with any advice."""
        return [
            (check.name, check._status, f"{check.finding} {check.advice}".strip())
            for check in sorted(self, key=lambda x: (x.outcome != "failed", x.outcome == "passed"))
        ]

    def __repr__(self) -> str:
        lines = [self._title()]
        for name, status, finding in self._rows():
            lines.append(f"  {name}: {status}")
            lines += textwrap.wrap(finding, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return html_table(self._title(), self._rows(), ("Check", "Outcome", "Finding"))


def critical_value(tries: float) -> float:
    """The standard errors that chance explains in the largest of so many one-sided tests, by
    Bonferroni's correction."""
    return -special.ndtri(CHECK_LEVEL / tries)


def sentence(clause: str) -> str:
    """The clause with a capital and a full stop."""
    return f"{clause[0].upper()}{clause[1:]}."


def judge(
    name: str, effects: Iterable[Effect], advice: str, *, vital: bool = False, rows: float = np.inf
) -> Check:
    """The check that these effects amount to.

    Too little data bars a pass only if the check is `vital`. Without any effects, the number of
    `rows` tells whether there was nothing to look at, or too little to look with.
    """
    effects = list(effects)
    if not effects:
        if rows >= MIN_CHECKED_ROWS:
            return Check(name, True, 0.0, 0.0, "There was nothing to check.")
        effects = [Effect(0.0, np.inf, 0.1, "there are too few rows to check")]
    critical = critical_value(len(effects))

    def excess(effect: Effect) -> float:
        return (abs(effect.size) - critical * effect.error) / effect.limit

    over = [effect for effect in effects if abs(effect.size) > effect.limit]
    worst = max(over, key=excess) if over else max(effects, key=lambda x: abs(x.size) / x.limit)
    outcome = "too little data"
    finding = sentence(worst.words)
    if excess(worst) > 1:
        outcome = "failed"
    elif over:
        finding += " That is over the limit, but may be chance."
    elif not all(effect.error > effect.limit for effect in effects):
        outcome = "passed"
        finding = f"At worst, {worst.words}."
    elif np.isfinite(worst.error):
        finding += " Even a flaw of twice the limit could be missed."
    advice = worst.advice or advice
    return Check.of(name, outcome, worst.size, worst.limit, finding, advice, vital=vital)


def by_group(data: Trajectories, person: Any = ...) -> list[tuple[Any, np.ndarray]]:
    """The name of each group that has rows, and a mask of those rows.

    `person` says whose each row is. By default there is a row for each person.
    """
    world = data.world[person]
    return [(data.schema.world_names[group], world == group) for group in np.unique(world)]


def informative(labels: tuple, noun: str) -> list[tuple[np.ndarray, str]]:
    """The answers whose shares are checked, each as a mask of them all, and in words. Of two, one's
    share says all."""
    each = zip(np.eye(len(labels)), labels, strict=True)
    return [(mask, f"the {noun} {label!r}") for mask, label in each][len(labels) == 2 :]


def high_doses(data: Trajectories) -> list[tuple[np.ndarray, str]]:
    """As `informative`, for the candidates above each quartile of the recorded doses."""
    column = data.schema.action_column
    doses = data.taken[~np.isnan(data.taken)]
    quartiles = np.quantile(doses if len(doses) else column.values, [0.25, 0.5, 0.75])
    cuts = column.values[np.unique(column.nearest(quartiles)).astype(int)]
    return [(1.0 * (column.values > cut), f"doses above {cut:g}") for cut in cuts]


def people_within(data: Trajectories, rows: int) -> int:
    """How many people have about so many rows between them, at the usual effort."""
    return max(int(allowance(rows) / data.lengths.mean()), MIN_SAMPLED_PEOPLE)


@dataclass(frozen=True)
class CheckedSample:
    """Some people's records, completed at the posterior mean, with a source of replicates."""

    posterior_mean: Draws
    """The posterior mean, as one draw."""
    records: Records
    rng: np.random.Generator
    """Shared by the checks, so that the order in which they run decides their random numbers."""

    @property
    def model(self) -> Model:
        return self.posterior_mean.model

    @property
    def data(self) -> Trajectories:
        return self.records.data

    @property
    def equations(self) -> list[Equation]:
        """The equations that can be held against the records: those of noisy, recorded nodes,
        other than the action and the gaps between visits."""
        nodes = self.model.nodes
        return [
            equation
            for equation in self.model.stated
            if nodes[equation.node].kind == "recorded"
            and not (nodes[equation.node].held or equation.deterministic)
        ]

    def values(self, equation: Equation, cells: Cells) -> np.ndarray:
        """The values of the equation's node at these cells: (row,)."""
        return self.records.pick(equation.node, cells)[0].numpy()

    def noise(self, equation: Equation, cells: Cells, copies: int) -> np.ndarray:
        """Fresh standard normal noise for an equation: (copy, row, width)."""
        return self.rng.standard_normal((copies, len(cells[0]), equation.rule.width))

    def replay(self, equation: Equation, cells: Cells, noise: np.ndarray) -> np.ndarray:
        """The values that this noise gives with the recorded parents: (copy, row)."""
        parents = self.records.rows(equation.parents, cells)
        return equation.replay(
            self.posterior_mean.parameters, parents, torch.from_numpy(noise)
        ).numpy()

    def retrace(self, worlds: Worlds, *layers: Layer) -> Iterator[int]:
        """Run these worlds along the records, without outcomes, and yield each step."""
        layers = Recorded(self.records), FreshNoise(self.rng), *layers
        return run(worlds, layers, self.data.lengths, outcomes=False)


class Decisions:
    """Recorded decisions, a row for each, and what a policy answered at them.

    `chosen` is (decision, answer). `cells` is a (person, step) mask of the decisions, by default
    all that were attended. `person`, `step`, `group` and `weights` are (decision,).
    """

    doses: np.ndarray | None = None
    """If the action is numeric, the mean dose at each, and 0 where nobody knows it."""

    def __init__(self, data: Trajectories, chosen: np.ndarray, cells: Any = None) -> None:
        self.data = data
        self.chosen = chosen
        self.cells = data.attended if cells is None else cells
        self.person, self.step = np.nonzero(self.cells)
        self.group = data.world[self.person]
        self.weights = data.mass[self.person]

    @property
    def recorded(self) -> np.ndarray:
        """The recorded actions, as weights: (decision, action). An unknown one has none."""
        return self.data.schema.action_column.spread(self.data.taken[self.cells])

    def previous(self, table: np.ndarray, at_entry: float) -> np.ndarray:
        """A (person, step) table's values a step before each decision, or else `at_entry`."""
        return np.where(self.step, table[self.person, self.step - 1], at_entry)

    def column(self, name: str) -> np.ndarray:
        """A column's recorded value at each decision, whether or not it changes."""
        values = self.data.values[name]
        return values[self.cells if values.ndim > 1 else self.person]

    def by_person(self, values: np.ndarray) -> np.ndarray:
        """Each person's weighted sums of (decision, ...) values: (person, ...)."""
        sums = np.zeros((len(self.data), *values.shape[1:]))
        np.add.at(sums, self.person, (values.T * self.weights).T)
        return sums

    def mean(self, values: np.ndarray, rows: Any = ...) -> np.ndarray:
        """The weighted mean of (decision, ...) values, in a stratum of `rows` or in all."""
        return np.average(values[rows], 0, self.weights[rows])
