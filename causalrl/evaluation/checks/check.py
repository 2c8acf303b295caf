"""Checks of the model against the data.

A check fails when an effect exceeds a size that matters by more than chance explains. So a small
sample does not fail by luck, and a large one does not fail on a trifle. It passes when no
effect exceeds that size, and the data could have shown one. Otherwise there is too little data.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch
from scipy import special

from causalrl.constants.checks import FEWEST
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.inference.fit import Fit
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.noise.rules import Deterministic
from causalrl.model.records import Records

_REPLICATES = 20

Effect = tuple[float, float, float, str]
"""Its size, its standard error, the size that matters, and all that in words for a lay reader."""

Outcome = Literal["passed", "failed", "too little data"]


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
        outcome: Outcome,
        effect: float,
        limit: float,
        finding: str,
        advice: str = "",
        *,
        vital: bool = False,
    ) -> Check:
        passed = outcome == "passed" or (outcome != "failed" and not vital)
        advice = "" if passed else advice
        return cls(name, passed, float(effect), float(limit), finding, advice, outcome)


def too_few(rows: float) -> list[Effect]:
    """In place of no effects: was there nothing to look at, or too little to look with?"""
    return [(0.0, np.inf, 0.1, "there are too few rows to check")] * bool(rows < 3 * FEWEST)


def judge(name: str, effects: Iterable[Effect], advice: str, *, vital: bool = False) -> Check:
    found = list(effects)
    if not found:
        return Check(name, True, 0.0, 0.0, "There was nothing to check.")
    allowance = -special.ndtri(0.05 / len(found))  # The more effects, the more chance explains.

    def excess(effect: Effect) -> float:
        return (abs(effect[0]) - allowance * effect[1]) / effect[2]

    over = [effect for effect in found if abs(effect[0]) > effect[2]]
    worst = max(over, key=excess) if over else max(found, key=lambda x: abs(x[0]) / x[2])
    size, error, limit, words = worst
    finding = f"{words[0].upper()}{words[1:]}."
    if excess(worst) > 1:
        return Check.of(name, "failed", abs(size), limit, finding, advice)
    if over:
        finding += " That is over the limit, but may be chance."
    elif all(effect[1] > effect[2] for effect in found):
        finding += " Even a flaw of twice the limit could be missed." * bool(np.isfinite(error))
    else:
        return Check.of(name, "passed", abs(size), limit, f"At worst, {words}.")
    return Check.of(name, "too little data", abs(size), limit, finding, advice, vital=vital)


def checked_equations(model: Model) -> Iterator[Equation]:
    for equation in model.stated:
        given = equation.node in (model.schema.action, *model.schema.timing, *model.traits)
        if not given and not isinstance(equation.rule, Deterministic):
            yield equation


def predictive(
    centre: Draws, records: Records, rng: np.random.Generator
) -> tuple[Check, pd.DataFrame]:
    """Each group's mean at each step, against what the model predicts from the step before."""
    model, data, tables = centre.model, records.data, []
    for equation in checked_equations(model):
        cells = records.observed(equation)
        if not len(cells[0]):
            continue
        parents, value = records.inputs(equation, cells)
        seen = value[0].numpy()
        noise = torch.from_numpy(rng.standard_normal((_REPLICATES, len(seen), equation.rule.width)))
        again = equation.replay(centre.parameters, parents, noise).numpy()
        keys, cell, count = np.unique(
            data.world[cells[0]] * data.steps + cells[1], return_inverse=True, return_counts=True
        )
        observed, predicted, variance = (
            np.bincount(cell, x) / count for x in (seen, again.mean(0), again.var(0, ddof=1))
        )
        tables.append(
            pd.DataFrame(
                {
                    "node": equation.node,
                    "group": [data.schema.world_names[k] for k in keys // data.steps],
                    "step": keys % data.steps,
                    "people": count,
                    "observed": observed,
                    "predicted": predicted,
                    "error": np.sqrt(variance / count * (1 + 1 / _REPLICATES)),
                    "sd": seen.std() or 1.0,
                }
            )
        )
    columns = ["node", "group", "step", "people", "observed", "predicted", "error", "sd"]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)
    effects = (
        (
            size := (row.observed - row.predicted) / row.sd,
            row.error / row.sd,
            0.2,
            f"the mean of {row.node!r} in the group {row.group!r} at step {row.step} is "
            f"{abs(size):.2f} standard deviations {'above' if size > 0 else 'below'} the model's "
            "prediction (the limit is 0.2)",
        )
        for row in table[table.people >= FEWEST].itertuples()
    )
    advice = "Let that variable's mechanism depend on time, or on the group in another way."
    ordered = table.sort_values(["node", "step"], kind="stable", ignore_index=True)
    return judge("predictions", list(effects) or too_few(0), advice), ordered


def extrapolation(centre: Draws, records: Records, rng: np.random.Generator) -> Check:
    """How often a counterfactual state lies where nobody of that world's group ever was."""
    data, schema = records.data, records.data.schema
    names, sizes = schema.world_names, np.bincount(data.world, minlength=schema.worlds)
    ranges = np.full((len(schema.states), 2, schema.worlds, 1), np.nan)
    for k, state in enumerate(schema.states):
        for group in np.flatnonzero(sizes):
            values = data.values[state][data.world == group]
            if not np.isnan(values).all():
                slack = 0.1 * np.nanstd(values) + 1e-9 * np.nanmax(abs(values))
                ranges[k, :, group, 0] = np.nanmin(values) - slack, np.nanmax(values) + slack
    outside, total = np.zeros((2, len(schema.states), schema.worlds))
    worlds = Worlds.of(centre, data)
    for _ in run(worlds, [Recorded(records), FreshNoise(rng)], data.lengths, outcomes=False):
        foreign = np.arange(schema.worlds)[:, None] != data.world[worlds.people]
        for k, state in enumerate(schema.states):
            if (state, 0) not in worlds.factual:
                continue
            values, total[k] = worlds.everywhere(state)[0].numpy(), total[k] + foreign.sum(1)
            outside[k] += (foreign & ~((values >= ranges[k, 0]) & (values <= ranges[k, 1]))).sum(1)
    effects = (
        (
            share,
            1 / (sizes[w] + 1) if sizes[w] else 0.0,
            0.1,
            f"{share:.1%} of the values of {state!r} that others would have had in the group "
            f"{names[w]!r} lie outside all that its own people showed (the limit is 10%)",
        )
        for state, shares in zip(schema.states, outside / total.clip(min=1), strict=True)
        for w, share in enumerate(shares)
    )
    advice = (
        "These counterfactuals rest on the model's form alone. Get data in which the groups "
        "overlap, or merge rare groups."
    )
    return judge("extrapolation", effects, advice)


def inference(fit: Fit) -> Check:
    if fit.problems:
        return Check("inference", False, 1.0, 0.0, " ".join(fit.problems))
    finding = "The fit's diagnostics raised nothing."
    if fit.method == "samples":
        finding = "The draws are the analyst's own. Only their centre was checked."
    return Check("inference", True, 0.0, 0.0, finding)
