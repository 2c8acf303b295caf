"""Tracing a mechanism, to find its sites, its noise rule and the values that it gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import pyro
import torch
import torch.distributions as td

from causalrl.errors import ModelError, listing
from causalrl.model.equation import Equation, Site
from causalrl.model.handlers import Parameters, seeded, unvalidated
from causalrl.model.noise import supports
from causalrl.model.noise.component import Component, ComponentRule
from causalrl.model.noise.joint import joint_rule_for
from causalrl.model.noise.rules import Distribution, NoiseRule, rule_for
from causalrl.model.spaces import Space
from causalrl.model.weights import Substituted, opened


def _rule(
    draft: Equation, distribution: Distribution, rules: Mapping[type, NoiseRule]
) -> NoiseRule:
    """The noise rule of what a mechanism returned, which must be one number for each row."""
    name = draft.scope
    if not isinstance(distribution, td.Distribution):
        raise ModelError(
            f"The mechanism of {name!r} must return a distribution, or a tensor if it is "
            f"deterministic, but it returned {type(distribution).__name__}."
        )
    rows = max(map(len, draft.example.values()), default=1)
    if distribution.batch_shape not in ((), (1,), (rows,)) or distribution.event_shape.numel() > 1:
        raise ModelError(
            f"The mechanism of {name!r} must give one number per row, but for {rows} rows it has "
            f"batch shape {tuple(distribution.batch_shape)} and event shape "
            f"{tuple(distribution.event_shape)}. For a vector, use .to_event(1) and name its "
            "columns, as in node=('x', 'y'), or declare the node latent."
        )
    if isinstance(distribution, Component):
        distribution = distribution.joint
        joint = joint_rule_for(distribution, rules)
        rule: NoiseRule | None = joint and ComponentRule(joint)
    else:
        rule = rule_for(distribution, rules)
    if rule is None:
        raise ModelError(
            f"The node {name!r} has a {type(distribution).__name__} distribution, whose noise "
            "cannot be recovered by any rule known here. Give it a cdf, use a one-to-one transform "
            "of a distribution that has one, or give a NoiseRule to `scm.register`."
        )
    return rule


def _sites(first: Parameters, second: Parameters) -> tuple[dict[str, Site], bool]:
    """The sites that two runs of a mechanism drew, and whether an end of any prior moves."""
    sites = {}
    moving_bounds = False
    for site, (prior, value) in first.sites.items():
        if site not in second.sites or second.sites[site][1].shape != value.shape:
            raise ModelError(
                f"The site {site!r} changes with the rows. A site is a parameter that everyone "
                "shares: return per-row noise as the distribution, and declare a per-person "
                "trait as a latent node."
            )
        if prior.support.is_discrete:
            raise ModelError(f"The site {site!r} is discrete; parameters must be continuous.")
        later = second.sites[site][0]
        if str(prior.support) != str(later.support):
            raise ModelError(
                f"The bounds of the site {site!r} depend on another parameter. Sample it on a "
                "fixed interval, and rescale it."
            )
        # Ends that move with another parameter are left to the density, which is zero beyond them.
        moves = not supports.agree(prior, later)
        moving_bounds |= moves
        bounds = prior.support if moves else supports.support_of(prior)
        sites[site] = Site(value.shape, bounds, site in first.shared, site in first.weights)
    return sites, moving_bounds


def _levels(distribution: Distribution) -> int:
    """How many labels a distribution chooses among, or 0 if it gives quantities."""
    if isinstance(distribution, Component):
        distribution = getattr(distribution.joint, "base_dist", None)
    labelled = isinstance(distribution, td.Bernoulli | td.Categorical)
    return len(distribution.enumerate_support()) if labelled else 0


def _traced(draft: Equation, rules: Mapping[type, NoiseRule]) -> Equation:
    """The mechanism is run twice, with other parameters, parents and numbers of rows, and whatever
    differs between the runs is taken to move."""
    example = draft.example
    other = {p: x[:1] if p in draft.labelled else x[:1] / 2 for p, x in example.items()}
    returned, first = draft.run({}, example)
    returned_again, second = draft.run({}, other)
    with opened(returned) as distribution, opened(returned_again) as again:
        rule = _rule(draft, distribution, rules)
        support = supports.fixed_support(distribution, again)
        unbounded = support is not None or not supports.is_bounded(distribution)
        space = Space(tuple(range(_levels(distribution))), distribution.event_shape, support)
        sites, moving_priors = _sites(first, second)
    moving_bounds = moving_priors or not unbounded
    return replace(draft, sites=sites, rule=rule, space=space, moving_bounds=moving_bounds)


def _exercised(equation: Equation) -> Distribution:
    """The distribution for some made-up rows, once it and its priors have given their densities."""
    distribution, used = equation.run({}, equation.example)
    equation.log_prior(used.sites)
    rows = max(map(len, equation.example.values()), default=1)
    noise = torch.zeros(rows, equation.rule.width, dtype=torch.float64)
    equation.log_prob(distribution, equation.value_of(distribution, noise))
    return distribution


def _untrained(equation: Equation) -> int:
    """How many weights ask for a gradient, and are registered nowhere."""
    distribution = _exercised(replace(equation, substituted=True))
    if not isinstance(distribution, Substituted):
        return 0
    return sum(x.numel() for x in distribution.substitution.untrained.values())


@torch.no_grad()
def compiled(draft: Equation, rules: Mapping[type, NoiseRule]) -> Equation:
    """The draft with its sites, noise rule and space. A mechanism that cannot work is refused.

    `Substitution` slows every operation, so a user's mechanism gets it only if it fails without.
    """
    with seeded(0), unvalidated():
        if not draft.declared or draft.mechanism.self_contained:
            return _traced(draft, rules)
        try:
            with pyro.get_param_store().scope():  # A PyroParam writes itself there.
                equation = _traced(draft, rules)
                _exercised(equation)
        except Exception:
            equation = _traced(replace(draft, substituted=True), rules)
        try:
            return replace(equation, untrained=_untrained(equation))
        except Exception:  # Vetting comes next, and says what is wrong.
            return equation


def refuse_untrained(equations: Mapping[str, Equation]) -> None:
    """Refuse to fit mechanisms whose networks would keep the weights that they were born with."""
    names = [name for name, equation in equations.items() if equation.untrained]
    if names:
        raise ModelError(
            f"The mechanism of {listing(names)} uses {equations[names[0]].untrained:,} weights "
            "that the fit would not train. To train them, call pyro.module('net', net) in the "
            "mechanism, before it uses them. To keep them as they are, call "
            "net.requires_grad_(False)."
        )
