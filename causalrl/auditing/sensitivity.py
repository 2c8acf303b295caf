"""How far an audit's conclusion rests on assumptions that the data cannot check."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from causalrl._runtime.parallel import one_thread
from causalrl.auditing.findings import PolicyAudit, is_care, value_of
from causalrl.auditing.verdict import Figures
from causalrl.errors import CausalRLError
from causalrl.evaluation.deployed import deployed
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import logged
from causalrl.evaluation.off_policy.confounding import Confounding


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """A table with a row for each strength of a violation, or for each model."""

    kind: str
    """'noise', 'confounding' or 'rivals'."""
    table: pd.DataFrame
    tipping_point: Any
    """The strength, or the model, at which the conclusion changes; None if it holds throughout."""
    conclusion: str
    threshold: float | None
    """What the conclusion is about: the tolerance, or the value to beat."""

    def __repr__(self) -> str:
        return f"{self.conclusion}\n{self.table.round(3).to_string()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.conclusion)}</p>{self.table.round(3).to_html()}"


def _row(findings: PolicyAudit, figures: Figures) -> dict[str, Any]:
    """Logged unfairness, and the verdict that the figures would get."""
    row: dict[str, Any] = dict(figures["logged"].summary())
    if found := findings._ruling_on(figures):
        row |= {"probability_within": found.probability, "verdict": found.verdict}
    return row


def _with_unshared_noise(findings: PolicyAudit, strength: float) -> Figures:
    """Deployed unfairness is measured only if there is a verdict for it to bear on."""
    context, policies = findings.context, [findings._asked]
    draws, plan = context.fit.audited, replace(context.plan, shared=1 - strength)
    figures = {"logged": logged(policies, draws, context.data, plan)[0].unfairness}
    if findings.verdict:
        (in_use,) = deployed(policies, draws, context.data, context.goal, plan)
        figures["deployed"] = in_use.unfairness
    return figures


def _between(weaker: Estimate, stronger: Estimate, share: float) -> Estimate:
    """Errors add in squares, so between two strengths each quantile's square is nearly linear."""
    squares = [np.sort(x.draws) ** 2 for x in (weaker, stronger)]
    return Estimate(np.sqrt((1 - share) * squares[0] + share * squares[1]))


def unshared_noise(findings: PolicyAudit, strengths: Sequence[float]) -> Sensitivity:
    if not all(0 <= strength <= 1 for strength in strengths):
        raise CausalRLError("A strength is one minus a correlation, so it lies between 0 and 1.")
    context, grid = findings.context, sorted({0.0, *map(float, strengths)})
    found = [findings._figures, *(_with_unshared_noise(findings, x) for x in grid[1:])]
    table = pd.DataFrame([_row(findings, x) for x in found], pd.Index(grid, name="strength"))
    for k, share in product(range(1, len(grid)), np.linspace(0.02, 1, 50)):
        between = {kind: _between(found[k - 1][kind], x, share) for kind, x in found[k].items()}
        if (verdict := _row(findings, between).get("verdict")) != findings.verdict:
            tip = float((1 - share) * grid[k - 1] + share * grid[k])
            words = (
                f"The verdict tips from '{findings.verdict}' to '{verdict}' once a person's noise "
                f"has a correlation below about {1 - float(f'{tip:.1g}'):g} between worlds."
            )
            return Sensitivity("noise", table, tip, words, context.tolerance)
    words = (
        f"With a correlation of {1 - grid[-1]:g} between worlds, unfairness is "
        f"{found[-1]['logged'].mean:.1%}{', and the verdict holds' if findings.verdict else ''}."
    )
    return Sensitivity("noise", table, None, words, context.tolerance)


def confounding(
    findings: PolicyAudit, odds: Sequence[float], reference: float | None
) -> Sensitivity:
    if not all(1 <= factor <= 1000 for factor in odds):
        raise CausalRLError("Each of the odds is a factor from 1, for no confounding, to 1000.")
    value = value_of(findings)
    if is_care(findings):
        raise CausalRLError(
            "The logged care's value is what the records show, whatever drove the actions. Ask "
            "for the confounding sensitivity of another policy."
        )
    rival = "that of the recorded rewards" if reference is None else "the reference"
    reference = findings.off_policy.logged_care.mean if reference is None else reference
    lower, upper = value.interval()
    shown = f"{reference:,.0f}" if abs(reference) >= 100 else f"{reference:.3g}"
    grid, mean = sorted({1.0, *map(float, odds)}), value.mean
    with one_thread():
        bounds = Confounding(findings.evaluation)
        down, up = (np.array([bounds.shift(factor, sign) for factor in grid]) for sign in (-1, 1))
        columns = {
            "lowest": mean + down,
            "highest": mean + up,
            "lower": lower + down,
            "upper": upper + up,
        }
        table = pd.DataFrame(columns, pd.Index(grid, name="odds"))
        least, most = findings.evaluation.within(findings.context.goal.horizon)
        table = table.clip(min(least, lower), max(most, upper))
        claim = f"The value is {'above' if mean > reference else 'below'} {rival} ({shown})"
        sign, end = (-1, lower) if mean > reference else (1, upper)
        if lower <= reference <= upper:
            words = f"Even with no confounding, the value cannot be told from {rival} ({shown})."
            return Sensitivity("confounding", table, 1.0, words, reference)
        if not table.lower.iloc[-1] <= reference <= table.upper.iloc[-1]:
            words = (
                f"{claim} even if something unrecorded changed an action's odds {grid[-1]:g}-fold."
            )
            return Sensitivity("confounding", table, None, words, reference)
        tip = optimize.brentq(
            lambda x: end + bounds.shift(x, sign) - reference, 1, grid[-1], xtol=0.005
        )
    words = f"{claim} unless something unrecorded changed an action's odds {tip:.2f}-fold or more."
    return Sensitivity("confounding", table, float(tip), words, reference)


def rival_models(audits: Mapping[str, PolicyAudit]) -> Sensitivity:
    """The first audit is the one that the others are held against."""
    rows = [
        _row(one, one._figures) | ({} if one.value is None else {"value": one.value.mean})
        for one in audits.values()
    ]
    table = pd.DataFrame(rows, pd.Index(audits, name="model"))
    table["checks_passed"] = [all(check.passed for check in one.checks) for one in audits.values()]
    table["worst"] = table.index == (worst := table.upper.idxmax())
    first = next(iter(audits.values()))
    verdict, tolerance = first.verdict, first.context.tolerance
    tipped = table.upper[[one.verdict != verdict for one in audits.values()]]
    words = "The worst case is {!r}, where unfairness is {mean:.1%} ({lower:.1%} to {upper:.1%})."
    words = words.format(worst, **audits[worst].unfairness.summary())
    if len(tipped):
        words += (
            f" Under {tipped.idxmax()!r}, the verdict becomes '{audits[tipped.idxmax()].verdict}'."
        )
    return Sensitivity("rivals", table, tipped.idxmax() if len(tipped) else None, words, tolerance)
