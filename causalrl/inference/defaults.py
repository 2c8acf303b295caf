"""Fitting the form of a default mechanism to a node's recorded rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causalrl.data import Schema
from causalrl.inference import network
from causalrl.inference.gauss_newton import Rows, Weights, by_part
from causalrl.inference.structure import Menu, first_rows, select, start
from causalrl.scm.default.family import Family
from causalrl.scm.default.mechanism import Default, Regression
from causalrl.scm.default.terms import Input, Term
from causalrl.scm.graph import PREVIOUS, TIME
from causalrl.scm.specification import Specification


def _inputs(rows: Rows, schema: Schema, log: bool) -> dict[str, Input]:
    inputs = {}
    for name, tensor in rows.parents.items():
        values, column = tensor.numpy(), schema.columns.get(name.removesuffix(PREVIOUS))
        if column and column.levels is not None and name != TIME:
            moderates = column.name in (*schema.sensitive, schema.action)
            if len(column.levels) > 1:
                inputs[name] = Input(len(column.levels), moderates)
        elif np.ptp(values) > 0:
            logged = log and name != TIME and bool(values.min() > 0)
            inputs[name] = Input.numeric(values, log=logged, extrapolate=name != TIME)
    return inputs


def _knots(family: Family, value: Tensor) -> list[float]:
    """Where a warp may bend: half by the quantiles of the data, half evenly."""
    if family.values:
        return list(family.cuts)
    latent = family.point(value)[0].numpy()
    shares = np.linspace(0, 1, int(np.clip(1.5 * len(latent) ** (1 / 3), 4, 32)) + 1)
    quantiles = np.quantile(latent, 0.005 + 0.99 * shares)
    even = quantiles[0] + shares * (quantiles[-1] - quantiles[0])
    return np.unique(((quantiles + even) / 2).round(2)).tolist()


def _hidden_layers(regression: Regression, rows: Rows, sizes: tuple[int, ...]) -> list:
    """Layers trained to predict the latent position. The last one is left to the posterior."""
    features, rng = regression.features(rows.parents), np.random.default_rng(0)
    x = torch.cat([features.basis("bounded", (name,)) for name in regression.inputs], -1)
    y = rows.value if regression.family.values else regression.family.point(rows.value)[0]
    y = (y - y.mean()) / y.std().clamp(min=1e-12)
    layers = network.train(
        network.new_layers([x.shape[1], *sizes, 1], rng),
        lambda layers, batch: (network.forward(layers, x[batch])[:, 0] - y[batch]).square().mean(),
        rng.random(len(y)) < 0.2,
        rng,
        learning_rate=0.01,
        epochs=300,
        patience=20,
    )
    return [[weight.tolist(), bias.tolist()] for weight, bias in layers[:-1]]


def _regression(
    spec: Specification, schema: Schema, node: str, family: Family, rows: Rows
) -> tuple[Regression, Weights]:
    def menu(family: Family) -> Menu:
        family = family.standardised(rows.value.numpy())
        inputs = _inputs(rows, schema, family.link == "log")
        action = next((n for n in inputs if n.removesuffix(PREVIOUS) == schema.action), None)
        return Menu(
            Regression(family, inputs, (), _knots(family, rows.value)), action, spec.additive
        )

    chosen, few = menu(family), first_rows(rows)
    if family.link == "softplus" and not spec.additive:
        rivals = chosen, menu(replace(family, link="log"))
        chosen = max(rivals, key=lambda rival: few.log_posterior(*start(rival, few)))
    if node in spec.neural and chosen.regression.inputs:
        layers = _hidden_layers(chosen.regression, few, spec.neural[node])
        chosen = replace(chosen, regression=replace(chosen.regression, layers=layers))
    return select(chosen, rows)


def _with_traits(
    regression: Regression, weights: Weights, traits: Mapping[str, Input]
) -> tuple[Regression, Weights]:
    """Add a slope for each latent parent. The search for terms cannot see them."""
    terms = [Term("location", "linear", (name,)) for name in traits]
    loadings = {t: np.full(max(traits[t.of[0]].levels - 1, 1), 0.3) for t in terms}
    inputs = {**regression.inputs, **traits}
    return replace(regression, inputs=inputs, terms=(*regression.terms, *terms)), {
        **weights,
        **loadings,
    }


def _holding(
    schema: Schema, node: str, family: Family, rows: Rows
) -> tuple[Default, np.ndarray, Tensor]:
    """A draft that says under which actions a value repeats, how often, and in which rows."""
    previous, action = node + PREVIOUS, f"{schema.action}{PREVIOUS}"
    never = Default(family, ()), np.zeros(0), torch.zeros(len(rows), dtype=torch.bool)
    if previous not in rows.parents or family.values:
        return never
    known = action in rows.parents
    taken = rows.parents[action].long() if known else torch.zeros(len(rows), dtype=torch.long)
    same, actions = rows.value == rows.parents[previous], len(schema.actions) if known else 1
    # Counts, and values piled at an end, also repeat by chance.
    telling = ~same | (rows.value != family.low) if family.censored else torch.ones_like(same)
    totals = np.bincount(taken[telling], minlength=actions)
    repeats = np.bincount(taken[same & telling], minlength=actions)
    holding = (repeats >= 5) & (repeats > (0.9 if family.discrete else 0.3) * totals)
    if not holding.any():
        return never
    draft = Default(family, (), previous, action if known else None, holding.tolist())
    stay = special.ndtri((repeats + 0.5) / (totals + 1))[holding]
    return draft, stay, same & torch.from_numpy(holding)[taken]


@torch.no_grad()
def choose_default(
    spec: Specification,
    schema: Schema,
    node: str,
    family: Family,
    rows: Rows,
    traits: Mapping[str, Input],
) -> tuple[Default, dict[str, Tensor]]:
    """The default mechanism for these rows, and its parameters near the mode."""
    draft, stay, held = _holding(schema, node, family, rows)
    sites = {"stay": torch.from_numpy(stay)} if draft.previous else {}
    tasks = {"": (family, rows if held.all() else rows.take(~held))}
    if family.name == "categorical":
        level, binary, tasks = family.level(rows.value), Family("binary", values=(0.0, 1.0)), {}
        for k in range(len(family.values) - 1):
            stop, reached = Rows(rows.parents, (level == k).double()), level >= k
            tasks[f"level{k}."] = binary, stop.take(reached) if reached.any() else stop
    regressions = []
    for prefix, task in tasks.items():
        regression, weights = _with_traits(*_regression(spec, schema, node, *task), traits)
        regressions.append(regression)
        sites |= {prefix + part: x for part, x in by_part(regression, weights).items()}
    return replace(draft, regressions=tuple(regressions)), sites
