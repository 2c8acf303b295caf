"""Checks of the model against the data.

A check fails when an effect exceeds a size that matters by more than chance explains. So a small
sample does not fail by luck, and a large one does not fail on a trifle.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special

from causalrl.counterfactuals.layers import Chance, Recorded
from causalrl.counterfactuals.step import run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.inference.copula import abducted
from causalrl.inference.fit import Fit
from causalrl.scm.equation import Equation
from causalrl.scm.model import Draws, Model
from causalrl.scm.noise import Deterministic
from causalrl.scm.records import Records

FEWEST, _REPLICATES = 10, 20

Effect = tuple[float, float, float, str]
"""Its size, its standard error, the size that matters, and what it is in words."""


@dataclass(frozen=True)
class Check:
    """One check's outcome, with the effect that came nearest to failing it."""

    name: str
    passed: bool
    effect: float
    limit: float
    finding: str
    advice: str = ""


def judge(name: str, effects: Iterable[Effect], advice: str) -> Check:
    found = list(effects)
    if not found:
        return Check(name, True, 0.0, 0.0, "There was nothing to check, or too little data.")
    allowance = -special.ndtri(0.05 / len(found))  # The more effects, the more chance explains.
    size, error, limit, words = max(found, key=lambda e: (abs(e[0]) - allowance * e[1]) / e[2])
    passed = bool(abs(size) - allowance * error <= limit)
    finding = f"{'At worst, ' + words if passed else words[0].upper() + words[1:]}."
    return Check(name, passed, abs(float(size)), limit, finding, "" if passed else advice)


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x - x.mean(), y - y.mean()
    varies = min(np.ptp(x), np.ptp(y)) > 1e-12
    return float(x @ y / np.sqrt((x @ x) * (y @ y))) if varies else 0.0


def _by_group(noise: np.ndarray, world: np.ndarray, names: tuple, what: str) -> Iterator[Effect]:
    order = np.argsort(noise)
    for group in np.unique(world)[: 1 if len(names) == 2 else None]:
        inside = world == group
        own, rest = noise[inside], noise[~inside]
        if min(len(own), len(rest)) < FEWEST or not own.std() or not rest.std():
            continue
        error, where = np.sqrt(1 / len(own) + 1 / len(rest)), f"in the group {names[group]!r}"
        shift, ratio = (own.mean() - rest.mean()) / noise.std(), own.std() / rest.std()
        yield shift, error, 0.1, f"{what} is {shift:+.2f} SD {where}, against the others"
        heavy = np.sqrt(max(np.mean(((noise - noise.mean()) / noise.std()) ** 4) - 1, 1)) / 2
        yield (
            np.log(ratio),
            heavy * error,
            0.15,
            f"{what} is {ratio:.2f} times as wide {where} as in the others",
        )
        gap = np.abs(np.cumsum(np.where(inside[order], 1 / len(own), -1 / len(rest)))).max()
        yield (
            gap,
            0.6 * error,
            0.05,
            f"{what} has another distribution {where} (distance {gap:.2f})",
        )


def _by_parent(noise: np.ndarray, parent: np.ndarray, what: str, name: str) -> Iterator[Effect]:
    ranks = np.searchsorted(np.sort(parent), parent) / len(parent) - 0.5
    shapes = {
        "correlates": (noise, ranks),
        "curves": (noise, ranks**2),
        "changes in spread": (abs(noise), ranks),
    }
    for verb, pair in shapes.items():
        size = _correlation(*pair)
        yield size, len(noise) ** -0.5, 0.1, f"{what} {verb} with {name!r} (r = {size:.2f})"


def _checked(model: Model) -> Iterator[Equation]:
    for equation in model.stated:
        given = equation.node in (model.schema.action, *model.traits)
        if not given and not isinstance(equation.rule, Deterministic):
            yield equation


def noise_checks(centre: Draws, records: Records, rng: np.random.Generator) -> list[Check]:
    """Abducted noise should be independent of the group, of what came before, and of its past."""
    model, data, schema = centre.model, records.data, records.data.schema
    groups: list[Effect] = []
    parents: list[Effect] = []
    past: list[Effect] = []
    history: dict[str, np.ndarray] = {}
    for equation in _checked(model):
        cells, noises = abducted(centre, records, equation, rng)
        what = f"the noise of {equation.name!r}"
        # What is left of a noise-free column is too small to matter, whatever its pattern.
        if len(cells[0]) < FEWEST or _is_noise_free(centre, records, equation):
            continue
        # All that the graph offers, since the mechanism may have left out one that matters.
        slot = model.slot_of(equation)
        causes = records.rows(
            {p: x for p, x in slot.parents.items() if p not in schema.sensitive}, cells
        )
        for noise in noises[0].T[: 1 if equation.rule.ordered else None].clip(-6, 6):
            groups += _by_group(noise, data.world[cells[0]], schema.world_names, what)
            for cause, values in causes.items():
                parents += _by_parent(noise, values[0].nan_to_num().numpy(), what, cause)
        table = history.setdefault(equation.node, np.full(data.present.shape, np.nan))
        table[cells] = noises[0, :, 0]
    for node, noise in history.items():
        both = np.isfinite(noise[:, 1:] + noise[:, :-1])
        if both.sum() >= FEWEST:
            size = _correlation(noise[:, 1:][both].clip(-6, 6), noise[:, :-1][both].clip(-6, 6))
            words = (
                f"the noise of {node!r} correlates with its value a step earlier (r = {size:.2f})"
            )
            past.append((size, both.sum() ** -0.5, 0.1, words))
    return [
        judge(
            "noise by group",
            groups,
            "Let that mechanism's location, scale or shape depend on the attribute.",
        ),
        judge(
            "noise by parents",
            parents,
            "Let that mechanism bend, or its scale vary, with that parent.",
        ),
        judge(
            "noise over time",
            past,
            "Something lasting is missing: add a latent trait, or another state.",
        ),
    ]


def _is_noise_free(centre: Draws, records: Records, equation: Equation) -> bool:
    cells = records.whole(equation)
    parents, value = records.inputs(equation, cells)
    typical = equation.replay(
        centre.parameters, parents, value.new_zeros(*value.shape, equation.rule.width)
    )
    return bool((typical - value).square().mean().sqrt() <= 0.05 * value.std())


def predictive(
    centre: Draws, records: Records, rng: np.random.Generator
) -> tuple[Check, pd.DataFrame]:
    """Each group's mean at each step, against what the model predicts from the step before."""
    model, data, tables = centre.model, records.data, []
    for equation in _checked(model):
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
            f"{size:+.2f} SD from its prediction",
        )
        for row in table[table.people >= FEWEST].itertuples()
    )
    advice = "Let that mechanism depend on time, or on the attribute in another way."
    ordered = table.sort_values(["node", "step"], kind="stable", ignore_index=True)
    return judge("predictions", effects, advice), ordered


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
    for _ in run(worlds, [Recorded(records), Chance(rng)], data.lengths, outcomes=False):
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
            f"{share:.0%} of the values of {state!r} in the world {names[w]!r} lie outside "
            "all that its group showed",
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
