"""Which of very many parents show any sign of a curve, an interaction or a memory.

The terms that could be tried grow as the square of the parents, and each costs a product with all
the present ones. So the residuals are first held against a few orthonormal features of every
parent at once, by score tests that are far laxer than a term's threshold (Fan and Lv 2008).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import special

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data.schema import STAGE
from causalrl.mechanisms.regression.design import Design
from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.gauss_newton import Rows, Weights
from causalrl.mechanisms.regression.terms import Term
from causalrl.mechanisms.selection.candidates import Candidates, Hints

_MANY, _DEGREES, _MOST_ROWS = 16, 4, 50_000
# A group's terms are averaged over on less evidence than others are kept on, and its slopes on
# very little.
_LEVEL, _GROUP_LEVEL, _SLOPE_LEVEL = 0.002, 0.03, 0.3
_LINE, _CURVE, _PAST = range(3)


@dataclass(frozen=True)
class _Probes:
    """Features with a mean square of 1, (feature, row), each of one parent and of one kind."""

    columns: np.ndarray
    parent: np.ndarray
    kind: np.ndarray

    @classmethod
    def of(cls, options: Candidates, design: Design) -> _Probes:
        found = []
        for k, name in enumerate(options.regressors):
            line, curved = design.basis("bounded", (name,)), design.regression.inputs[name].knots
            past = [design.basis("linear", (x,)) for x in options.pasts[name]]
            powers = [*np.cumprod([line] * _DEGREES, 0)[1:]] if curved else []
            kinds = [_LINE] * len(line) + [_CURVE] * len(powers) + [_PAST] * len(past)
            columns, sizes = np.linalg.qr(
                np.vstack([design.basis("by", ()), line, *powers, *past]).T
            )
            new = np.flatnonzero(np.abs(np.diag(sizes)[1:]) > 1e-6 * design.rows**0.5)
            found += [(kinds[j], k, columns[:, j + 1] * design.rows**0.5) for j in new]
        kind, parent, columns = map(np.array, zip(*sorted(found, key=lambda x: x[0]), strict=True))
        return cls(columns.astype(np.float32), parent, kind)  # A hint needs few digits.


def _residuals(
    options: Candidates, rows: Rows, regression: Regression, weights: Weights
) -> Iterator[tuple[Term, np.ndarray]]:
    """Scores, overall and by moderators, whose product with a probe is a standard normal."""
    design = rows.design(regression)
    moderators = sorted([*options.moderators, *{STAGE} & set(regression.inputs)])
    sets = [by for count in range(3) for by in combinations(moderators, count)]
    for part, (pull, information) in rows.scores(regression, weights).items():
        for by in (x for x in sets if len(x) < 2 or (part == "location" and options.action in x)):
            coding = design.basis("by", by)
            if by:
                coding = coding - (coding @ information / information.sum())[:, None]
            spread = np.sqrt(coding**2 @ information).clip(min=1e-100)
            yield Term(part, by=by), (coding * pull / spread[:, None]).astype(np.float32)


def hints(
    options: Candidates, rows: Rows, regression: Regression, weights: Weights
) -> Hints | None:
    """None if the parents are few enough for every term to be tried."""
    names = options.regressors
    if len(names) <= allowance(_MANY):
        return None
    shortcut(
        "With so many parents, further terms were tried only where a quick test hinted at one."
    )
    design = (rows := rows.sample(_MOST_ROWS)).design(regression)
    probes = design.once("probes", lambda: _Probes.of(options, design))
    scores = dict(_residuals(options, rows, regression, weights))
    squares = (np.vstack(list(scores.values())) @ probes.columns.T) ** 2
    signs: dict[str, set] = {x: set() for name in names for x in (name, *options.pasts[name])}
    tests, ends = 3 * probes.parent + probes.kind, np.cumsum(list(map(len, scores.values())))
    for term, own in zip(scores, np.split(squares, ends[:-1]), strict=True):
        probabilities = special.chdtrc(
            np.bincount(tests) * len(own), np.bincount(tests, own.sum(0))
        )
        levels = np.full(len(probabilities), _GROUP_LEVEL if options.groups(term) else _LEVEL)
        if term.main and options.groups(term):
            levels[_LINE::3] = _SLOPE_LEVEL
        for test in np.flatnonzero(probabilities < levels):
            name, kind = names[test // 3], test % 3
            for one in options.pasts[name] if kind == _PAST else [name]:
                signs[one].add((term.part, kind == _CURVE, term.by))
    lines = probes.columns[: np.count_nonzero(probes.kind == _LINE)]
    sizes = np.abs(np.triu(lines * scores[Term("location")] @ lines.T, 1))
    pairs = probes.parent[np.argwhere(sizes > -special.ndtri(_LEVEL / 2))]
    # A curve of a summary was not looked for, so one that is in use has all its terms tried.
    for name in (x for term in regression.terms if term.basis == "past" for x in term.of):
        signs.pop(name, None)
    return Hints(
        signs,
        set(names),
        {(names[a], names[b]) for a, b in pairs},
        {(x.part, x.by) for x in scores},
    )
