"""The default mechanism: a flexible regression whose form is chosen from a node's rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.distributions import constraints

from causalrl.data import limits
from causalrl.data.conditions import Condition, given_only
from causalrl.data.extremes import Extent
from causalrl.data.schema import STAGE, TIME
from causalrl.errors import ModelError, listing
from causalrl.mechanisms import network
from causalrl.mechanisms.regression.compiled import BoundForm, Compiled
from causalrl.mechanisms.regression.estimating import estimating_equations
from causalrl.mechanisms.regression.family import Family, family_of, log_offset
from causalrl.mechanisms.regression.form import Form, Regression
from causalrl.mechanisms.regression.gauss_newton import Rows, Weights, by_part
from causalrl.mechanisms.regression.terms import Input, Term
from causalrl.mechanisms.selection import changes
from causalrl.mechanisms.selection.candidates import Candidates
from causalrl.mechanisms.selection.forward import first_rows, plain, select, start
from causalrl.model.bound import Bound, EstimatingEquations, FittedRows, LogPosterior, Values
from causalrl.model.mechanism import Doubt, Mechanism, Observations
from causalrl.model.noise.rules import Distribution
from causalrl.model.specification import Override

_LONG_TAIL = 2.0  # The skewness of an exponential distribution.
_NEAR_ZERO = 0.02  # The least SD, as a share of the mean, at which a log scale is tried.


class Default(Mechanism):
    """The mechanism of a node that has none of yours. Subclass it, or hold one, to build on it.

    `family` is the column's type, by name or by the two ends of a bounded column; by default it
    is read from the values. `neural` gives the hidden layers of a network to add. `additive`
    restricts the noise to one normal for everyone.
    """

    repair = remembers = True

    def __init__(
        self, *, family: Override | None = None, neural: Sequence[int] = (), additive: bool = False
    ) -> None:
        self._family, self._neural, self._additive = family, tuple(neural), additive
        self._chosen: Form | None = None
        self.correlation_by_group = not additive
        self._start: dict[str, Tensor] = {}

    @property
    def _form(self) -> Form:
        if self._chosen is None:
            raise ModelError("A default mechanism takes its form from data. Fit the model.")
        return self._chosen

    @torch.no_grad()
    def adapt(self, observed: Observations) -> Default:
        if not len(observed.value):
            raise ModelError(
                f"No row records {observed.node!r} together with all of its parents "
                f"({listing(observed.parents)}), so its default mechanism cannot be chosen. "
                "Remove an edge, limit its stages, or write it."
            )
        column = observed.schema.columns[observed.node]
        implied = None if column.levels else _family_with(observed.support)
        typed = partial(family_of, column, observed.recorded, person=observed.recorded_people)
        family = typed(self._family or implied)
        if observed.node in observed.schema.timing and family.name == "count":
            family = typed("positive")  # A gap is never 0.
        if _conditions(observed) and family.name == "ordinal":
            family = typed("categorical")
        self._chosen, self._start = _choose(observed, family, self._neural, self._additive)
        vars(self).pop("_compiled", None)  # That of the form which a fitted mechanism had.
        self.family = family.name
        return self

    def __call__(self, /, **parents: Tensor) -> Distribution:
        return self._form(parents)

    @cached_property
    def _compiled(self) -> Compiled | None:
        """None where the form does not say all that the mechanism does, or has a network."""
        networked = any(regression.layers for regression in self._form.regressions)
        return Compiled(self._form) if self._plain and not networked else None

    @property
    def _plain(self) -> bool:
        return type(self).__call__ is Default.__call__

    @property
    def self_contained(self) -> bool:
        return type(self) is Default and (self._chosen is None or self._compiled is not None)

    def bind(self, parameters: Values) -> Bound:
        return BoundForm(self._compiled, parameters) if self._compiled else Bound()

    def log_posterior(self, rows: FittedRows) -> LogPosterior | None:
        return self._compiled.log_posterior(rows) if self._compiled else None

    def estimating_equations(
        self, rows: FittedRows, mode: np.ndarray
    ) -> Iterable[tuple[slice, EstimatingEquations]]:
        return estimating_equations(self._form, rows, mode) if self._plain else ()

    def reads(self, parents: Sequence[str]) -> tuple[str, ...]:
        used = parents if self._chosen is None else self._chosen.parents
        return tuple(parent for parent in parents if parent in used)

    def start(self) -> Mapping[str, Any]:
        return self._start

    def shrinkage(self) -> Mapping[str, Any]:
        return self._form.shrinkage()

    def doubts(self) -> Sequence[Doubt]:
        return self._form.doubts()

    def holds(self, values: np.ndarray) -> np.ndarray:
        return self._form.family.holds(values)

    def limits(self) -> Sequence[float]:
        return self._form.limits

    def describe(self) -> str:
        return self._form.describe()

    def labels(self) -> Mapping[str, Sequence[str]]:
        return {site: names for site, names in self._form.labels().items() if names}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self._form)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Default:
        def tuples(given: Mapping[str, Any]) -> dict[str, Any]:
            return {key: tuple(x) if isinstance(x, list) else x for key, x in given.items()}

        regressions = tuple(
            Regression(
                Family(**tuples(one["family"])),
                {name: Input(**given) for name, given in one["inputs"].items()},
                tuple(Term(**tuples(term)) for term in one["terms"]),
                one["knots"],
                one["layers"],
            )
            for one in saved["regressions"]
        )
        family, mechanism = Family(**tuples(saved["family"])), cls()
        mechanism._chosen = Form(**{**saved, "family": family, "regressions": regressions})
        mechanism.family = family.name
        return mechanism


def _conditions(observed: Observations) -> tuple[Condition | None, ...]:
    """Where each of the node's levels is allowed, if it is the action."""
    if observed.node != observed.schema.action:
        return ()
    return tuple(x and given_only(x, observed.parents) for x in observed.schema.conditions)


def _family_with(support: Any) -> Override | None:
    """The family that has this support, so that a node's first step agrees with its later ones."""
    if support is None or support is constraints.real:
        return None if support is None else "real"
    if support.is_discrete:
        bounded = support is constraints.boolean or hasattr(support, "upper_bound")
        return "ordinal" if bounded else "count"
    low, high = (getattr(support, end, None) for end in ("lower_bound", "upper_bound"))
    if low is not None and high is not None:
        return float(low), float(high)
    return "positive" if low is not None and low >= 0 else None


def _latest(observed: Observations, node: str | None) -> str | None:
    """The parent that is this node's most recent value."""
    lags = {name: lag for name, (source, lag) in observed.sources.items() if source == node}
    return min(lags, key=lags.__getitem__, default=None)


def _loggable(values: np.ndarray) -> bool:
    """Whether the values are positive, or are 0 at least and have a long tail, as costs do."""
    return bool(values.min() > 0 or (values.min() == 0 and stats.skew(values) > _LONG_TAIL))


def _on_a_calendar(observed: Observations, rows: Rows) -> bool:
    """Whether people entered at different times of a regular clock."""
    clock = observed.schema.clock
    if clock.irregular or STAGE not in rows.parents:
        return False
    entries = rows.parents[TIME] - clock.step * rows.parents[STAGE]
    return bool(np.ptp(entries.numpy()) > clock.step / 2)


def _inputs(observed: Observations, rows: Rows, log: bool) -> dict[str, Input]:
    moderators, inputs = (*observed.schema.sensitive, _latest(observed, observed.schema.action)), {}
    for name, tensor in rows.parents.items():
        values, levels = tensor.numpy(), observed.levels[name]
        if name == STAGE:
            if 0 < np.ptp(values) < limits.FEW_STAGES:
                inputs[name] = Input(int(np.ptp(values)) + 1, True, low=float(values.min()))
        elif levels > 1:
            inputs[name] = Input(levels, name in moderators)
        elif not levels and np.ptp(values) > 0:
            # What fades with time does so over orders of magnitude.
            logged = log or observed.sources[name][0] in observed.schema.timing
            logged = logged and name not in (TIME, *observed.history) and _loggable(values)
            inputs[name] = Input.numeric(values, rows.person, log=logged, extrapolate=name != TIME)
            if name == TIME and _on_a_calendar(observed, rows):
                inputs[name] = inputs[name].by_period(values)
            if name in observed.provisional:  # A curve would learn to undo its wrong parameters.
                inputs[name] = replace(inputs[name], knots=(), offsets=())
    return inputs


def _shared_inputs(observed: Observations, rows: Rows, log: bool) -> dict[str, Input]:
    work = {} if rows.shared is None else rows.shared
    if (key := ("inputs", log)) not in work:
        inputs = work.setdefault(key, _inputs(observed, rows, log))
        work.setdefault(id(inputs), {})
    return work[key]


def _knots(family: Family, rows: Rows) -> list[float]:
    """Where a warp may bend: half by the quantiles of the data, half evenly."""
    if family.values:
        return list(family.cuts)
    latent = Extent.of(family.point(rows.value)[0].numpy(), rows.person).inner
    shares = np.linspace(0, 1, int(np.clip(1.5 * len(latent) ** (1 / 3), 4, 32)) + 1)
    quantiles = np.quantile(latent, 0.005 + 0.99 * shares)
    even = quantiles[0] + shares * (quantiles[-1] - quantiles[0])
    return np.unique(((quantiles + even) / 2).round(2)).tolist()


def _hidden_layers(options: Candidates, rows: Rows, sizes: tuple[int, ...]) -> list:
    """Layers trained to predict the latent position. The last one is left to the posterior."""
    regression = options.regression
    features, rng = regression.features(rows.parents), np.random.default_rng(0)
    x = torch.cat([features.basis("bounded", (name,)) for name in options.networked], -1)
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
    observed: Observations, family: Family, rows: Rows, neural: tuple[int, ...], additive: bool
) -> tuple[Regression, Weights]:
    action = observed.schema.action

    def candidates(family: Family) -> Candidates:
        family = family.standardised(rows.value.numpy(), rows.mass, rows.person)
        inputs = _shared_inputs(observed, rows, family.link == "log")
        regression = Regression(family, inputs, (), _knots(family, rows))
        return Candidates.of(regression, observed, _latest(observed, action), additive)

    chosen, few = candidates(family), first_rows(rows)
    continuous = family.name == "positive" and not family.discrete
    # Far from 0 a logarithm is all but straight, so only luck would choose it.
    if (
        continuous
        and not additive
        and observed.recorded.std() > _NEAR_ZERO * observed.recorded.mean()
    ):
        logged = replace(family, link="log", offset=log_offset(observed.recorded))
        rivals = chosen, candidates(logged)
        chosen = max(rivals, key=lambda rival: few.log_posterior(*start(rival, few)))
    if observed.rough:
        return _with_traits(*plain(chosen, few), observed)
    if neural and chosen.networked:
        layers = _hidden_layers(chosen, few, neural)
        chosen = replace(chosen, regression=replace(chosen.regression, layers=layers))
    return _with_traits(*select(chosen, rows), observed)


def _with_traits(
    regression: Regression, weights: Weights, observed: Observations
) -> tuple[Regression, Weights]:
    """Add a slope for each latent parent. The search for terms cannot see them."""
    latent = [name for name in observed.levels if name not in observed.parents]
    traits = {name: Input(observed.levels[name], reach=1e6) for name in latent}
    terms = [Term("location", "linear", (name,)) for name in traits]
    loadings = {t: np.full(max(traits[t.of[0]].levels - 1, 1), 0.3) for t in terms}
    wider = replace(regression, inputs={**regression.inputs, **traits})
    return replace(wider, terms=(*regression.terms, *terms)), {**weights, **loadings}


def _choose(
    observed: Observations, family: Family, neural: tuple[int, ...], additive: bool
) -> tuple[Form, dict[str, Tensor]]:
    """The form for these rows, and its parameters near the mode."""
    parents = {name: x.double() for name, x in observed.parents.items()}
    rows = Rows(parents, observed.value, observed.weights, observed.cache, observed.people)
    draft, stay, held = changes.holding(observed, family, rows)
    sites = {"stay": torch.from_numpy(stay)} if draft.previous else {}
    tasks = {"": (family, rows if held.all() or not held.any() else rows.take(~held))}
    if family.name == "categorical":
        level, binary, tasks = family.level(rows.value), Family("binary", values=(0.0, 1.0)), {}
        for k in range(len(family.values) - 1):
            stop, reached = replace(rows, value=(level == k).double()), level >= k
            tasks[f"level{k}."] = (
                binary,
                stop if reached.all() or not reached.any() else stop.take(reached),
            )
    regressions, draft = [], replace(draft, allowed=_conditions(observed))
    for k, (prefix, (kind, own)) in enumerate(tasks.items()):
        if draft.allowed:  # Only where there was a choice is there anything to learn.
            own = own.take((draft.forced(k, own.parents) == 0).expand(len(own)))
        if len(own):
            regression, weights = _regression(observed, kind, own, neural, additive)
        else:
            weights = {Term("location"): np.zeros(1)}
            regression = Regression(replace(kind, cuts=(0.0,)), {}, tuple(weights))
        regressions.append(regression)
        sites |= {prefix + part: x for part, x in by_part(regression, weights).items()}
    if observed.node in observed.schema.states and family.name != "categorical":
        latent = {name: 0 * own.value for name in regression.inputs if name not in own.parents}
        parts = regression.predict(sites, regression.features({**own.parents, **latent}))
        fitted = regression.distribution(parts, sites.get("warp"))
        draft = changes.with_directions(draft, observed, own, fitted)
    if observed.node in (*observed.schema.states, observed.schema.reward):
        extent = Extent.of(observed.recorded, observed.recorded_people)
        draft = replace(draft, limits=changes.plausible(family, extent))
    return replace(draft, regressions=tuple(regressions)), sites
