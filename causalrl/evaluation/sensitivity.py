"""How far an audit's conclusion rests on assumptions that the data cannot check."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from causalrl.errors import CausalRLError
from causalrl.evaluation.audit import Findings, audit_draws, verdict_of
from causalrl.evaluation.confounding import Confounding
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import logged
from causalrl.parallel import one_thread


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """A table with a row for each strength of a violation, or for each model."""

    kind: str
    """'noise', 'confounding' or 'rivals'."""
    table: pd.DataFrame
    tipping_point: Any
    """The strength, or the model, at which the conclusion changes; None if it holds throughout."""
    conclusion: str

    def __repr__(self) -> str:
        return f"{self.conclusion}\n{self.table.round(3).to_string()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.conclusion)}</p>{self.table.round(3).to_html()}"


def _row(findings: Findings, unfairness: Estimate) -> dict[str, Any]:
    row: dict[str, Any] = dict(unfairness.summary())
    if (tolerance := findings.setting.tolerance) is not None:
        within, sound = (
            unfairness.probability_at_most(tolerance),
            all(c.passed for c in findings.checks),
        )
        row |= {
            "probability_within": within,
            "verdict": verdict_of(within, findings.setting.required, sound),
        }
    return row


def unshared_noise(findings: Findings, strengths: Sequence[float]) -> Sensitivity:
    if not all(0 <= strength <= 1 for strength in strengths):
        raise CausalRLError("A strength is one minus a correlation, so it lies between 0 and 1.")
    setting, rows = findings.setting, {0.0: _row(findings, findings.unfairness)}

    def at(strength: float) -> dict[str, Any]:
        if strength not in rows:
            plan = replace(setting.plan, shared=1 - strength)
            (found,) = logged([findings.policy], audit_draws(setting.fit), setting.data, plan)
            rows[strength] = _row(findings, found.unfairness)
        return rows[strength]

    grid = sorted({0.0, *map(float, strengths)})
    table = pd.DataFrame([at(strength) for strength in grid], pd.Index(grid, name="strength"))
    tipped = [
        k for k, strength in enumerate(grid) if at(strength).get("verdict") != findings.verdict
    ]
    if not tipped:
        words = (
            f"With a correlation of {1 - grid[-1]:g} between worlds, unfairness is "
            f"{table['mean'].iloc[-1]:.3f}"
        )
        return Sensitivity(
            "noise", table, None, words + (", and the verdict holds." if findings.verdict else ".")
        )
    # Unfairness grows about as the square root of the strength, so that is what is halved.
    low, high = np.sqrt(grid[tipped[0] - 1 : tipped[0] + 1])
    for _ in range(3):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if at(middle**2)["verdict"] == findings.verdict else (low, middle)
        )
    words = (
        f"The verdict '{findings.verdict}' tips once a person's noise has a correlation below "
        "about "
        f"{1 - high**2:.4g} between worlds."
    )
    return Sensitivity("noise", table, float(high**2), words)


def confounding(findings: Findings, odds: Sequence[float], reference: float | None) -> Sensitivity:
    if not all(1 <= factor <= 1000 for factor in odds):
        raise CausalRLError("Each of the odds is a factor from 1, for no confounding, to 1000.")
    rival = "the logged care's" if reference is None else "the reference"
    reference = findings.off_policy.logged_care.mean if reference is None else reference
    lower, upper = findings.value.interval()
    grid, mean = sorted({1.0, *map(float, odds)}), findings.value.mean
    with one_thread():
        bounds = Confounding(findings._evaluation)
        down, up = (np.array([bounds.shift(factor, sign) for factor in grid]) for sign in (-1, 1))
        columns = {
            "lowest": mean + down,
            "highest": mean + up,
            "lower": lower + down,
            "upper": upper + up,
        }
        table = pd.DataFrame(columns, pd.Index(grid, name="odds"))
        claim = f"The value is {'above' if mean > reference else 'below'} {rival} ({reference:.3g})"
        sign, end = (-1, lower) if mean > reference else (1, upper)
        if lower <= reference <= upper:
            words = (
                f"Even with no confounding, the value cannot be told from {rival} "
                f"({reference:.3g})."
            )
            return Sensitivity("confounding", table, 1.0, words)
        if not table.lower.iloc[-1] <= reference <= table.upper.iloc[-1]:
            words = (
                f"{claim} even if something unrecorded changed an action's odds {grid[-1]:g}-fold."
            )
            return Sensitivity("confounding", table, None, words)
        tip = optimize.brentq(
            lambda x: end + bounds.shift(x, sign) - reference, 1, grid[-1], xtol=0.005
        )
    words = f"{claim} unless something unrecorded changed an action's odds {tip:.2f}-fold or more."
    return Sensitivity("confounding", table, float(tip), words)


def rival_models(audits: Mapping[str, Findings]) -> Sensitivity:
    """The first audit is the one that the others are held against."""
    rows = [_row(one, one.unfairness) | {"value": one.value.mean} for one in audits.values()]
    table = pd.DataFrame(rows, pd.Index(audits, name="model"))
    table["checks_passed"] = [all(check.passed for check in one.checks) for one in audits.values()]
    table["worst"] = table.index == (worst := table.upper.idxmax())
    verdict = next(iter(audits.values())).verdict
    tipped = table.upper[[one.verdict != verdict for one in audits.values()]]
    words = f"The worst case is {worst!r}, where unfairness is {audits[worst].unfairness}."
    if len(tipped):
        words += f" The verdict '{verdict}' does not hold under {tipped.idxmax()!r}."
    return Sensitivity("rivals", table, tipped.idxmax() if len(tipped) else None, words)
