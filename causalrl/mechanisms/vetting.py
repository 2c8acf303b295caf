"""Trying a user's mechanism out, to refuse one that would give wrong numbers without failing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from causalrl.errors import ModelError, listing
from causalrl.model.bound import Values
from causalrl.model.equation import Equation, prior_draw
from causalrl.model.graph import unmeasured
from causalrl.model.handlers import seeded, unvalidated
from causalrl.model.mechanism import Function, Mechanism
from causalrl.model.nodes import Node

_ROWS = 9
"""The number of made-up rows."""


@torch.no_grad()
def vet(equation: Equation, node: Node) -> None:
    """Run a mechanism and its noise rule on made-up rows, and refuse what cannot be right."""
    name = equation.name
    rule = equation.rule
    if node.kind == "derived" and not equation.deterministic:
        if any(source == node.name for source, _ in node.parents.values()):
            raise unmeasured(node.name)
        raise ModelError(
            f"The node {node.name!r} has no column, so it is computed from its parents, and the "
            f"mechanism of {name!r} must return a tensor. Or rename it, or declare something that "
            f"nobody measured with latent=[{node.name!r}]."
        )
    support = equation.space.support
    counted = (support.is_discrete if support else not rule.exact) or equation.deterministic
    if node.kind == "latent" and counted and not equation.space.levels:
        raise ModelError(
            f"The latent node {equation.scope!r} needs a continuous, Bernoulli or categorical "
            "distribution."
        )
    if node.kind == "dropout" and equation.space.levels != 2:
        raise ModelError(f"{name!r} is 0 or 1, so its mechanism must return a Bernoulli.")
    # Small whole numbers suit a parent that is a count, or that is used as an index.
    steps = (torch.arange(_ROWS) % 3 == 1).double()[None]
    parents = {p: steps * (equation.labelled.get(p, 2) - 1) for p in equation.parents}
    noise = torch.linspace(-1, 1, _ROWS * rule.width).double().view(1, _ROWS, -1)
    with seeded(0), unvalidated():
        parameters = {site: value[None] for site, value in _trial(equation, parents, noise).items()}
        replay = partial(equation.replay, parameters)
        try:
            values = replay(parents, noise)
            # The other nodes of a joint mechanism need values that it could give.
            parents |= {other: values for other in equation.joint if other in parents}
            equation.log_density(parameters, parents, values)
            back = equation.abduct(parameters, parents, values, noise)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"The noise or the density of {name!r} cannot be computed "
                f"({type(error).__name__}: {error}). A transform needs an inverse, and a "
                "NoiseRule both `abduct` and `replay`."
            ) from error
        if values.shape != (1, _ROWS) or back.shape != noise.shape:
            raise ModelError(
                f"The NoiseRule of {name!r} must give a value for each row, and noise with one "
                f"more axis, of length {rule.width}."
            )

        _check_rows_apart(equation, replay, parents, noise)
        if type(equation.mechanism).bind is not Mechanism.bind:
            _check_bound(equation, parents, noise)
        if node.kind == "recorded" and node.space.levels and not equation.deterministic:
            _check_levels(equation, node, replay(parents, 30 * noise))


def _trial(equation: Equation, parents: Values, noise: Tensor) -> Values:
    """Parameters to try: a draw from the prior or, if that is too wild to replay, its medians."""
    drawn = prior_draw([equation])
    try:
        equation.replay({site: x[None] for site, x in drawn.items()}, parents, noise)
    except Exception:
        return equation.typical
    return drawn


def _check_rows_apart(equation: Equation, replay: Callable, parents: Values, noise: Tensor) -> None:
    """Rows are batched in many ways, so a row's value must depend on that row alone."""
    for lift in 0, 0.5:  # The second keeps clear of zero, whose log would hide everything.
        rows = {p: x if p in equation.labelled else x.clamp(min=lift) for p, x in parents.items()}
        part = replay({p: x[:, 2:4] for p, x in rows.items()}, noise[:, 2:4])
        if not replay(rows, noise)[:, 2:4].allclose(part, 1e-4, 1e-6, equal_nan=True):
            raise ModelError(
                f"The mechanism of {equation.name!r} gives a row another distribution when the "
                "other rows change, or when it is run again. Use fixed numbers in place of a mean "
                "or a scale over rows, and draw random numbers with pyro.sample only."
            )


def _check_levels(equation: Equation, node: Node, extremes: Tensor) -> None:
    """A labelled column holds level numbers, so any other value would be misread."""
    levels = node.space.levels
    stray = equation.rule.exact or ((extremes < 0) | (extremes >= levels)).any()
    if stray or equation.space.levels not in (0, levels):
        raise ModelError(
            f"{node.name!r} has the {levels} labels {listing(node.space.labels)}, so the "
            f"mechanism of {equation.name!r} must give level numbers from 0 to {levels - 1}. "
            "Return a Bernoulli, Categorical or OrderedLogistic with that many levels."
        )


def _check_bound(equation: Equation, parents: Values, noise: Tensor) -> None:
    """Refuse a mechanism whose `Bound` gives other numbers than its Pyro function."""
    plain = replace(equation, mechanism=Function(equation.mechanism))
    parameters = {site: value[None] for site, value in equation.typical.items()}
    values = plain.replay(parameters, parents, noise)
    trials: list[tuple[str, Callable[..., Tensor], list[Tensor]]] = [
        ("replay", Equation.replay, [noise]),
        ("log_prob", Equation.log_density, [values]),
        ("abduct", Equation.abduct, [values, noise]),
    ]
    for name, method, inputs in trials:
        found, expected = (method(x, parameters, parents, *inputs) for x in (equation, plain))
        if not found.isclose(expected, 1e-4, 1e-4)[expected.isfinite()].all():
            raise ModelError(
                f"The Bound of {equation.name!r} gives other numbers than its Pyro function, in "
                f"{name}. Make the two agree."
            )


@torch.no_grad()
def check_sites(equations: Sequence[Equation], nodes: Iterable[str]) -> None:
    """Two equations have a site in common only if both mean to, and then give it one prior."""
    taken = {*nodes, *(equation.name for equation in equations)}
    for site in {site: None for equation in equations for site in equation.sites}:
        users = list({e.scope: e for e in equations if site in e.sites}.values())
        meant = [equation.sites[site].shared for equation in users]
        if (len(users) > 1 and not all(meant)) or (any(meant) and site in taken):
            raise ModelError(
                f"The name {site!r}, of a site in {listing(e.name for e in users)}, also stands "
                "for something else. Rename the site or the column."
            )
        if len(users) > 1 and not _one_prior(site, users):
            raise ModelError(
                f"The mechanisms of {listing(e.name for e in users)} give the shared site "
                f"{site!r} different priors. Draw it in one function that they all call."
            )


def _one_prior(site: str, users: Sequence[Equation]) -> bool:
    """Whether these equations give a site the same shape, and the same density at a few draws."""
    if len({equation.sites[site].shape for equation in users}) > 1:
        return False
    with seeded(0), unvalidated():
        for values in (prior_draw(users) for _ in range(3)):
            priors = [e.run(values, e.example)[1].sites[site][0] for e in users]
            densities = torch.tensor([prior.log_prob(values[site]).sum() for prior in priors])
            if not densities[0].allclose(densities, 1e-5, 1e-5):
                return False
    return True
