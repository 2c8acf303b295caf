"""How far an audit's conclusion rests on assumptions that the data cannot check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from causalrl._runtime.torch_state import one_thread
from causalrl.auditing.findings import PolicyAudit, is_behaviour, value_of
from causalrl.auditing.result import Printed
from causalrl.auditing.verdict import Figures
from causalrl.constants.work import MAX_MISRECORDED_SHARE
from causalrl.errors import CausalRLError
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.misrecording import misrecorded_unfairness
from causalrl.evaluation.off_policy.confounding import Confounding


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Printed):
    """A table with a row for each strength of a violation, or for each model."""

    kind: str
    """'noise', 'misrecording', 'confounding' or 'rivals'."""
    table: pd.DataFrame
    tipping_point: Any
    """The strength, or the model, at which the conclusion changes; None if it holds throughout."""
    conclusion: str
    threshold: float | None
    """What the conclusion is about: the tolerance, or the value to beat."""

    def _shown(self) -> list:
        return [self.conclusion, self.table.round(3)]


def _row(audit: PolicyAudit, figures: Figures) -> dict:
    """Logged unfairness, and the verdict that the figures would get."""
    row: dict = figures["logged"].summary()
    ruling = audit._ruling_on(figures)
    if ruling:
        row.update(probability_within=ruling.probability, verdict=ruling.verdict)
    return row


def _between(weaker: Estimate, stronger: Estimate, share: float, power: int) -> Estimate:
    """Unfairness at a share of the way between two strengths, if this power of each of its
    quantiles is linear there."""
    powers = np.sort([weaker.draws, stronger.draws]) ** power
    return Estimate(([1 - share, share] @ powers) ** (1 / power))


def _tipping(
    audit: PolicyAudit, figures: dict[float, Figures], power: int
) -> tuple[float, str] | None:
    """The least strength at which the verdict changes, and what it changes to."""
    for low, high in pairwise(figures):
        for share in np.linspace(0.02, 1, 50).tolist():
            between = {
                kind: _between(figures[low][kind], stronger, share, power)
                for kind, stronger in figures[high].items()
            }
            verdict = _row(audit, between).get("verdict")
            if verdict != audit.verdict:
                return (1 - share) * low + share * high, str(verdict)
    return None


def _by_strength(audit: PolicyAudit, figures: dict[float, Figures], name: str) -> pd.DataFrame:
    rows = [_row(audit, measured) for measured in figures.values()]
    return pd.DataFrame(rows, pd.Index(figures, name=name))


def unshared_noise(audit: PolicyAudit, strengths: Sequence[float]) -> Sensitivity:
    """The audit again, with a person's noise correlated by only 1 - strength between worlds."""
    if not all(0 <= strength <= 1 for strength in strengths):
        raise CausalRLError("A strength is one minus a correlation, so it lies between 0 and 1.")
    # Deployed unfairness is measured only if there is a verdict for it to bear on.
    kinds = audit._figures if audit.verdict else ["logged"]
    figures = {0.0: audit._figures}
    for strength in sorted(set(map(float, strengths)) - {0}):
        figures[strength] = {kind: audit._remeasured(kind, shared=1 - strength) for kind in kinds}
    table = _by_strength(audit, figures, "strength")
    tip, verdict = _tipping(audit, figures, 2) or (None, None)  # Errors add in squares.
    if tip:
        words = (
            f"The verdict tips from '{audit.verdict}' to '{verdict}' once a person's noise "
            f"has a correlation below about {1 - float(f'{tip:.1g}'):g} between worlds."
        )
    else:
        words = (
            f"With a correlation of {1 - max(figures):g} between worlds, unfairness is "
            f"{table['mean'].iloc[-1]:.1%}{', and the verdict holds' if audit.verdict else ''}."
        )
    return Sensitivity("noise", table, tip, words, audit.context.tolerance)


def check_misrecorded(shares: Sequence[float]) -> None:
    """Refuse shares of wrong labels that cannot be tried."""
    if not all(0 <= share <= MAX_MISRECORDED_SHARE for share in shares):
        raise CausalRLError(
            f"A share of wrong labels lies from 0 to {MAX_MISRECORDED_SHARE:g}, such as 0.05."
        )


def misrecording(audit: PolicyAudit, shares: Sequence[float]) -> Sensitivity:
    """Logged unfairness again, if up to these shares of each group's labels are wrong."""
    check_misrecorded(shares)
    context = audit.context
    if context.data.schema.graded:
        raise CausalRLError(
            "This analysis is of wrong labels, and an attribute is numeric. Cut it into bands."
        )
    if not context.fit.spec:
        raise CausalRLError(
            "This analysis fits the model again, so it needs a posterior from scm.fit(data), and "
            "not one that was loaded or given."
        )
    figures = {0.0: audit._figures}
    for share in sorted(set(map(float, shares)) - {0}):
        with context.noting(audit._taken):
            logged = misrecorded_unfairness(
                audit._asked, context.fit, context.everyone, context.members, share, context.plan
            )
        figures[share] = audit._figures | {"logged": logged}
    table = _by_strength(audit, figures, "share")
    tip, verdict = _tipping(audit, figures, 1) or (None, None)
    words = (
        f"If {100 * max(figures):g}% of a group's labels are wrong, unfairness is "
        f"{table['mean'].iloc[-1]:.1%}"
    )
    if tip:
        words += (
            f". The verdict tips from '{audit.verdict}' to '{verdict}' once about "
            f"{float(f'{100 * tip:.2g}'):g}% are"
        )
    elif audit.verdict:
        words += ", and the verdict holds"
    return Sensitivity("misrecording", table, tip, f"{words}.", context.tolerance)


@one_thread()
def confounding(audit: PolicyAudit, odds: Sequence[float], reference: float | None) -> Sensitivity:
    """Bounds on value if something unrecorded changed each action's odds by these factors, and the
    factor at which the value's interval reaches the `reference`."""
    if not all(1 <= factor <= 1000 for factor in odds):
        raise CausalRLError("Each of the odds is a factor from 1, for no confounding, to 1000.")
    mean, lower, upper = value_of(audit).summary().values()
    if is_behaviour(audit):
        raise CausalRLError(
            "The logged care's value is what the records show, whatever drove the actions. Ask "
            "for the confounding sensitivity of another policy."
        )
    if audit._schema.randomised:
        raise CausalRLError(
            "The study is declared randomised, so nothing unrecorded drove the actions. To see "
            "these bounds even so, read it without randomised=True."
        )
    if audit._why_confounded:
        raise CausalRLError(
            f"{audit._why_confounded} Nor do these bounds. Try other accounts of that cause, with "
            "model_sensitivity."
        )
    rival = "the reference"
    if reference is None:
        rival = "that of the recorded rewards"
        reference = audit.off_policy.logged_care.mean
    rival += f" ({reference:,.0f})" if abs(reference) >= 100 else f" ({reference:.3g})"
    grid = sorted({1.0, *map(float, odds)})
    shift = Confounding(audit.evaluation).shift
    shifts = np.array([(shift(factor, -1), shift(factor, 1)) for factor in grid])
    least, most = audit.evaluation.within(audit.context.goal.horizon)
    bounds = np.c_[mean + shifts, np.add((lower, upper), shifts)].clip(
        min(least, lower), max(most, upper)
    )
    table = pd.DataFrame(
        bounds, pd.Index(grid, name="odds"), ["lowest", "highest", "lower", "upper"]
    )
    table.columns.name = audit._schema.direction
    better = audit._schema.sign * (mean - reference) > 0
    claim = f"The value is {'better' if better else 'worse'} than {rival}"
    if lower <= reference <= upper:
        tip = 1.0
        words = f"Even with no confounding, the value cannot be told from {rival}."
    elif table.lower.iloc[-1] <= reference <= table.upper.iloc[-1]:
        sign, end = (-1, lower) if mean > reference else (1, upper)
        tip = optimize.brentq(lambda x: end + shift(x, sign) - reference, 1, grid[-1], xtol=0.005)
        words = (
            f"{claim} unless something unrecorded changed an action's odds {tip:.2f}-fold or more."
        )
    else:
        tip = None
        words = f"{claim} even if something unrecorded changed an action's odds {grid[-1]:g}-fold."
    return Sensitivity("confounding", table, tip, words, reference)


def rival_models(audits: dict[str, PolicyAudit]) -> Sensitivity:
    """One policy's audits under several models, which are held against the first."""
    rows = [
        _row(audit, audit._figures) | ({"value": audit.value.mean} if audit.value else {})
        for audit in audits.values()
    ]
    table = pd.DataFrame(rows, pd.Index(audits, name="model"))
    table["checks_passed"] = [all(check.passed for check in x.checks) for x in audits.values()]
    worst = table.upper.idxmax()
    table["worst"] = table.index == worst
    words = "The worst case is {!r}, where unfairness is {mean:.1%} ({lower:.1%} to {upper:.1%})."
    words = words.format(worst, **table.loc[worst])
    first, *_ = audits.values()
    tipped = table.upper[[audit.verdict != first.verdict for audit in audits.values()]]
    tip = None
    if len(tipped):
        tip = tipped.idxmax()
        words += f" Under {tip!r}, the verdict becomes '{audits[tip].verdict}'."
    return Sensitivity("rivals", table, tip, words, first.context.tolerance)
