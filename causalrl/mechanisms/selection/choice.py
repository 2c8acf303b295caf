"""From a node's rows to a default mechanism's form, with its parameters near the mode."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import MIN_LOG_SCALE_SPREAD
from causalrl.constants.work import TERM_SEARCH_FIRST_ROWS
from causalrl.data.conditions import given_only
from causalrl.data.schema import STAGE
from causalrl.mechanisms import network
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.family import Family, family_of
from causalrl.mechanisms.regression.form import Form, Regression
from causalrl.mechanisms.regression.gauss_newton import Fit
from causalrl.mechanisms.regression.terms import INTERCEPT, Input, Term
from causalrl.mechanisms.rounding import log_offset
from causalrl.mechanisms.selection import changes, forward
from causalrl.mechanisms.selection.candidates import Candidates
from causalrl.mechanisms.selection.hurdles import dose_form
from causalrl.mechanisms.selection.inputs import empty_regression
from causalrl.model.mechanism import Observations
from causalrl.model.specification import Override

_BINARY = Family("binary", values=(0.0, 1.0), cuts=(0.0,))


def _family_with(support: Any) -> Override | None:
    """The family that has this support, so that a node's first step agrees with its later ones."""
    if support is constraints.real:
        return "real"
    low, high = (getattr(support, end, None) for end in ("lower_bound", "upper_bound"))
    if support is not None and support.is_discrete:
        return "ordinal" if support is constraints.boolean or high is not None else "count"
    if low is not None and high is not None:
        return float(low), float(high)
    return "positive" if low is not None and low >= 0 else None


def _draft(observed: Observations, override: Override | None) -> Form:
    """A form with only its family, its limits and, for the action, where each level is allowed."""
    node = observed.node
    schema = observed.schema
    column = schema.columns[node]
    conditions = schema.conditions if node == schema.action else ()
    allowed = tuple(x and given_only(x, observed.parents) for x in conditions)
    typed = partial(family_of, column, observed.recorded, person=observed.recorded_people)
    family = typed(override or (None if column.levels else _family_with(observed.support)))
    if node in schema.timing and family.name == "count":
        family = typed("positive")  # A gap is never 0.
    if allowed and family.name == "ordinal":
        family = typed("categorical")
    limits = changes.plausible(family, observed) if node in (*schema.states, schema.reward) else ()
    return Form(family, allowed=allowed, limits=limits)


def _hidden_layers(options: Candidates, rows: Rows, sizes: tuple[int, ...]) -> list:
    """Layers trained to predict the latent position. The last one is left to the posterior."""
    family = options.regression.family
    rng = np.random.default_rng(0)
    x = options.regression.features(rows.parents).matrix("bounded", options.parents)
    y = rows.value if family.values else family.point(rows.value)[0]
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


def _loadings(options: Candidates, latent: Iterable[str]) -> dict[Term, float]:
    """The terms of the latent parents, which the search cannot see, and their first weights.

    Each gets a slope, which may differ by action and by group. A slope of zero would be a saddle.
    """
    loadings = {}
    for name in latent:
        slope = Term("location", "linear", (name,))
        loadings[slope] = 0.3
        for moderator in options.moderators:
            loadings[forward.as_slab(options, slope.also_by(moderator))] = 0.0
    return loadings


def _regress(
    observed: Observations, family: Family, rows: Rows, neural: tuple[int, ...], additive: bool
) -> Fit:
    """One regression at its mode: its link first, then any network, and then its terms."""
    if not len(rows):
        return Fit(Regression(replace(family, cuts=(0.0,)), {}, (INTERCEPT,)), rows, np.zeros(1))
    few = rows.sample(allowance(TERM_SEARCH_FIRST_ROWS))
    if few is not rows:
        shortcut(
            f"The search for terms began on {len(few):,} rows, and only its last rounds read all."
        )

    def started(family: Family) -> tuple[Candidates, Fit]:
        options = Candidates(empty_regression(observed, family, rows), observed, additive)
        return options, forward.start(options, few)

    families = [family]
    recorded = observed.recorded
    positive = family.name == "positive" and not family.discrete
    if positive and not additive and recorded.std() > MIN_LOG_SCALE_SPREAD * recorded.mean():
        families.append(replace(family, link="log", offset=log_offset(recorded)))
    options, fit = max(map(started, families), key=lambda rival: rival[1].log_posterior())
    if neural and options.parents and not observed.rough:
        fit = fit.with_terms(fit.terms, layers=_hidden_layers(options, few, neural))
        options.regression = fit.regression
    fit = forward.select(options, fit, rows)

    # Drop the inputs that were offered beyond the graph's, and that no term uses.
    idle = {*options.history, STAGE}.difference(*(term.parents for term in fit.terms))
    inputs = {name: x for name, x in fit.regression.inputs.items() if name not in idle}
    latent = {x: Input(n, reach=1e6) for x, n in observed.levels.items() if x not in rows.parents}
    loadings = _loadings(options, latent)
    return fit.with_terms([*fit.terms, *loadings], loadings, inputs=inputs | latent)


def choose_form(
    observed: Observations, override: Override | None, neural: tuple[int, ...], additive: bool
) -> tuple[Form, dict[str, Tensor]]:
    """The form for these rows, and its sites near the mode. The options are those of `Default`."""
    rows = replace(Rows.of(observed), shared=observed.cache)
    form = _draft(observed, override)
    if observed.node == observed.schema.action and observed.schema.dosed:
        form = dose_form(form, observed, rows, override)
    else:
        form, stay = changes.with_holding(form, observed, rows)
    sites = {"stay": torch.from_numpy(stay)} if form.holding else {}
    families = [_BINARY] * len(form.hurdles) + [form.family]
    if form.categorical:
        families = [_BINARY] * (len(form.family.values) - 1)
    regressions = []
    for k, family in enumerate(families):
        modelled = rows.modelled(form, k, or_all=True)
        # The amounts' link must not make room for a 0 that a hurdle gives.
        seen = replace(observed, recorded=modelled.value.numpy()) if form.hurdles else observed
        fit = _regress(seen, family, modelled, neural, additive)
        regressions.append(fit.regression)
        weights = torch.from_numpy(fit.weights)
        sites |= {form.site(k, part): weights[at] for part, at in fit.regression.spans.items()}
    if observed.node in observed.schema.states and not form.categorical:
        # Any latent parent is taken to be 0.
        parents = dict.fromkeys(observed.levels, 0 * fit.rows.value) | fit.rows.parents
        form = changes.with_directions(form, observed, fit.rows, fit.regression(weights, parents))
    return replace(form, regressions=tuple(regressions)), sites
