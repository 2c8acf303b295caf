"""Which of very many parents show any sign of a curve, an interaction or a memory.

The terms that could be tried grow as the square of the parents, and each costs a product with all
the present ones. So the residuals are first held against a few orthonormal features of every
parent at once, by score tests that are far laxer than a term's threshold (Fan and Lv 2008).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import special

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import (
    GROUP_SCREENING_LEVEL,
    GROUP_SLOPE_SCREENING_LEVEL,
    SCREENING_LEVEL,
)
from causalrl.constants.work import MAX_SCREENING_ROWS, MAX_UNSCREENED_PARENTS
from causalrl.data.schema import STAGE
from causalrl.mechanisms.regression.design import Design
from causalrl.mechanisms.regression.gauss_newton import Fit, Linearisation
from causalrl.mechanisms.regression.terms import INTERCEPT, Term
from causalrl.mechanisms.selection.candidates import Candidates, Hints

_DEGREE = 4
"""The degree of the polynomials by which a curve is looked for."""
_LINE, _CURVE, _PAST = range(3)


def _probes(design: Design, pasts: dict[str, list[str]]) -> tuple[np.ndarray, ...]:
    """Features with a mean square of 1: each one's kind, its parent's number, and (feature, row).

    `pasts` gives each parent's summaries. One parent's features are orthogonal. Lines come first.
    """
    probes = []
    size = design.rows**0.5
    for k, name in enumerate(pasts):
        line = design.basis("bounded", (name,))
        curved = design.regression.inputs[name].knots
        powers = [*np.cumprod([line] * _DEGREE, 0)[1:]] if curved else []
        past = [design.basis("linear", (summary,)) for summary in pasts[name]]
        kinds = [_LINE] * len(line) + [_CURVE] * len(powers) + [_PAST] * len(past)
        columns, norms = np.linalg.qr(np.vstack([design.basis("by"), line, *powers, *past]).T)
        new = np.flatnonzero(abs(norms.diagonal()[1:]) > 1e-6 * size)
        # A hint needs few digits.
        probes += [(kinds[j], k, np.float32(columns[:, j + 1] * size)) for j in new]
    return tuple(map(np.array, zip(*sorted(probes, key=lambda x: x[0]), strict=True)))


def _residuals(options: Candidates, chunk: Linearisation) -> Iterator[tuple[Term, np.ndarray]]:
    """Scores of the location and any scale, overall and by moderators, each (contrast, row).

    The product of one with a probe is a standard normal, if there is nothing to find.
    """
    moderators = sorted([*options.moderators, *{STAGE} & {*options.regression.inputs}])
    sets = [by for count in range(3) for by in combinations(moderators, count)]
    for part in filter(chunk.matrices.__contains__, ("location", "scale")):
        information = chunk.between(part, part)
        for by in sets:
            if len(by) < 2 or (part == "location" and {*options.actions} & {*by}):
                coding = chunk.design.basis("by", by)
                if by:
                    coding = coding - (coding @ information / information.sum())[:, None]
                spread = np.sqrt(coding**2 @ information).clip(min=1e-100)[:, None]
                yield Term(part, by=by), (coding * chunk.scores[part] / spread).astype(np.float32)


def screen(options: Candidates, fit: Fit) -> Hints:
    """The hints at a mode. They rule nothing out if the parents are few enough to try all terms."""
    names = options.regressors
    if len(names) <= allowance(MAX_UNSCREENED_PARENTS):
        return Hints()
    shortcut(
        "With so many parents, further terms were tried only where a quick test hinted at one."
    )
    if len(fit.rows) > MAX_SCREENING_ROWS:
        fit = replace(fit, rows=fit.rows.sample(MAX_SCREENING_ROWS))
    chunk = next(fit.chunks())
    pasts = {name: options.summaries_of(options.observed.sources[name][0]) for name in names}
    kinds, parents, probes = chunk.design.once("probes", lambda: _probes(chunk.design, pasts))
    scores = dict(_residuals(options, chunk))
    squares = (np.vstack(list(scores.values())) @ probes.T) ** 2
    signs: dict[str, set] = {x: set() for name in names for x in (name, *pasts[name])}
    tests = 3 * parents + kinds  # A χ² test for each parent and kind.
    ends = np.cumsum(list(map(len, scores.values())))
    for term, block in zip(scores, np.split(squares, ends[:-1]), strict=True):
        p_values = special.chdtrc(np.bincount(tests) * len(block), np.bincount(tests, block.sum(0)))
        by_group = options.groups(term)
        levels = np.full(len(p_values), GROUP_SCREENING_LEVEL if by_group else SCREENING_LEVEL)
        if by_group and term.main:
            levels[_LINE::3] = GROUP_SLOPE_SCREENING_LEVEL
        for test in np.flatnonzero(p_values < levels):
            parent, kind = divmod(test, 3)
            for name in pasts[names[parent]] if kind == _PAST else [names[parent]]:
                signs[name].add((term.part, kind == _CURVE, term.by))
    # A curve of a summary was not looked for, so one that is in use has all its terms tried.
    in_use = {name for term in fit.terms if term.basis == "past" for name in term.of}
    signs = {name: x for name, x in signs.items() if name not in in_use}

    lines = probes[: np.count_nonzero(kinds == _LINE)]
    sizes = abs(np.triu(lines * scores[INTERCEPT] @ lines.T, 1))
    pairs = parents[np.argwhere(sizes > -special.ndtri(SCREENING_LEVEL / 2))]
    return Hints(signs, set(scores), {(names[a], names[b]) for a, b in pairs})
