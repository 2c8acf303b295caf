"""Forecasts: from each row of a person's record, what follows, given only the rows up to it.

A filter runs along the records under each draw of the parameters. At every step one of its
particles is drawn, and simulated onwards under a plan, a policy or the behaviour policy. A row's
own action and outcomes come after its states, so they are forecast, and not taken as given.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from causalrl._runtime.shortcuts import allowance
from causalrl._runtime.slices import spans
from causalrl.constants.checks import MAX_INTRACTABLE_SHARE
from causalrl.constants.work import BOOTSTRAP_PARTICLES, FORECAST_PARTICLES, MAX_FORECAST_PATHS
from causalrl.data import Trajectories
from causalrl.engine.layers import Decide, FreshNoise, Observe
from causalrl.engine.step import Layer, Message, follow_up, from_decision, to_decision
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.labelled.axes import Timeline, coordinates, refuse_too_large
from causalrl.inference.latent.chains import choose
from causalrl.inference.latent.filtering import Belief, Filter, classes_of
from causalrl.inference.latent.marginal import Marginal
from causalrl.inference.latent.window import of_kind
from causalrl.inference.objective import blocks
from causalrl.model.admissible import settable
from causalrl.model.copula import OPEN, Copula
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Phase
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy
from causalrl.policies.runner import Follow, PolicyRunner

_DIMS = "draw", "id", "time", "ahead"

Plan = Sequence[Mapping[str, float]]
"""For each step ahead, the numbers to which some nodes are set."""


def _forecast_nodes(model: Model) -> list[str]:
    """The nodes that a forecast shows."""
    schema = model.schema
    action = [model.action.name] if model.action and not schema.treatments else []
    derived = (name for name in model.derived if model.nodes[name].has_past)
    return [
        *schema.states,
        *schema.timing,
        *model.latent_states,
        *action,
        *model.outcomes,
        *derived,
    ]


def _plan(model: Model, do: Mapping[str, Any], steps: int) -> Plan:
    """The user's `do`, in which a node has one value, or a list with one for each step ahead."""
    choices = _forecast_nodes(model)
    plan: list[dict[str, float]] = [{} for _ in range(steps)]
    for node, given in do.items():
        if node not in choices:
            raise CausalRLError(
                f"A forecast cannot set {node!r}. Choose from {listing(choices, 30)}."
            )
        values = list(given) if np.ndim(given) == 1 else [given] * steps
        if len(values) != steps or any(np.ndim(x) or isinstance(x, Mapping) for x in values):
            raise CausalRLError(
                f"Set {node!r} to one value, or to a list with one for each of the {steps} steps "
                "ahead, in which None leaves it alone."
            )
        numbers = np.array([model.schema.column(node).encode_one(x) for x in values])
        if np.isnan(numbers).all():
            raise CausalRLError(f"Set {node!r} to a value that is not blank.")
        for equation in model.equations_of(node)[:1]:
            settable(equation, numbers[~np.isnan(numbers)])
        for settings, number in zip(plan, numbers, strict=True):
            if not np.isnan(number):
                settings[node] = number
    return plan


def _filter_for(draws: Draws, records: Records, rng: np.random.Generator) -> Filter:
    """The filter that suits these records. Where it is exact, it has one particle for a class."""
    model = records.model
    if model.latent:
        first = draws.take(slice(1)).parameters
        marginal = Marginal(records.derive(first), blocks(model, model.stated)[-1])
        marginal.sample(first, 1, rng)
        if (~marginal.tractable).double().mean() > MAX_INTRACTABLE_SHARE:
            particles = allowance(BOOTSTRAP_PARTICLES)
            return Filter(model, particles, gridded=False, informed=True, bootstrap=True)
    switches = of_kind(model, model.latent_states, discrete=True)
    continuous = of_kind(model, model.latent, discrete=False)
    remembers = any(model.depths[node] > 1 for node in switches)
    sampled = records.gapped or (switches and continuous) or remembers
    particles = classes_of(model) * (allowance(FORECAST_PARTICLES) if sampled else 1)
    return Filter(model, particles, gridded=False, informed=True)


def _copula_evidence(worlds: Worlds, copula: Copula, rng: np.random.Generator) -> Tensor:
    """The copula's log density of the states' noises, (particle, person), but for a constant.

    Blank states are drawn apart from the rest, so this is what the recorded ones say of them.
    """
    scores = {}
    for state in worlds.model.states:
        equation = worlds.model.equation(state, worlds.step)
        if equation and equation.rule.ordered and worlds.model.nodes[state].exists(worlds.step):
            shape = len(worlds.draws), 1, len(worlds), equation.rule.width
            fresh = torch.from_numpy(rng.standard_normal(shape))
            inputs = worlds.parents(equation), worlds.factual[state, 0], fresh
            noise = equation.abduct(worlds.draws.parameters, *inputs)
            scores[state] = noise[:, 0, :, 0].nan_to_num().clamp(-OPEN, OPEN).expand(shape[0], -1)
    if len(scores) < 2:
        return torch.zeros(())
    noises = torch.stack(list(scores.values()), -1)
    inverses = torch.linalg.inv(torch.from_numpy(copula.roots(worlds.step, list(scores))))
    innovations = inverses[:, worlds.group % inverses.shape[1]] @ noises[..., None]
    return (noises.square().sum(-1) - innovations.square().sum((-2, -1))) / 2


def _filtered(
    tracker: Filter, draws: Draws, records: Records, rng: np.random.Generator
) -> Iterator[Worlds]:
    """At each step's decision, the people as one particle of each draw has them."""
    model = draws.model
    data = records.data
    repeated = draws.take(np.arange(len(draws)).repeat(tracker.particles))
    worlds = Worlds.of(replace(repeated, copula=Copula.independent(model.states)), data, 0)
    belief = None

    def recorded(step: int, *phases: Phase) -> dict[str, Tensor]:
        return {
            name: records.at(name, step)[:, None, worlds.people]
            for name, node in model.nodes.items()
            if node.phase in phases and node.kind in ("recorded", "dropout")
        }

    for step, _, kept in follow_up(data.lengths):
        worlds.keep(kept)
        if belief and kept is not None:
            belief = Belief(*(x[..., kept] for x in belief))
        followed = recorded(step - 1, Phase.ACTION, Phase.OUTCOME) if step else {}
        seen = recorded(step, Phase.ARRIVAL, Phase.STATE)
        if not step:
            seen |= recorded(step, Phase.BASELINE)
        belief = tracker.advance(
            worlds, belief, followed, seen, FreshNoise(rng), outcomes=True, uniform=rng.random()
        )
        if records.gapped:
            evidence = _copula_evidence(worlds, repeated.copula, rng)
            belief = belief._replace(log_weights=belief.log_weights + evidence)
        branch = worlds.copy()
        noise = torch.from_numpy(rng.standard_normal(belief.mean.shape))
        drawn = tracker.draw(belief, noise)
        branch.factual |= {key: x for key, x in drawn.items() if key in branch.factual}
        chosen = choose(belief.log_weights.unflatten(0, (len(draws), -1)), rng)
        branch.resample(chosen + tracker.particles * torch.arange(len(draws))[:, None])
        branch.draws = draws
        branch.alive = worlds.alive[:: tracker.particles]
        yield branch


class _Set(Observe):
    """Sets some nodes in the factual world, and leaves the others to the layers before it."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        super().before(worlds, [x for x in messages if x.node.name in self.values])


def _futures(
    worlds: Worlds, plan: Plan, decide: Decide, rng: np.random.Generator
) -> Iterator[tuple[int, str, np.ndarray]]:
    """Simulate onwards, and yield each step ahead, each node, and its values: (draw, person)."""
    model = worlds.model
    schema = model.schema
    nodes = [model.nodes[name] for name in _forecast_nodes(model)]
    worlds.kept = None
    for ahead, settings in enumerate(plan):
        if schema.finite and worlds.step >= (schema.horizon or 0):
            return
        values = {node: torch.full((1, 1, len(worlds)), x).double() for node, x in settings.items()}
        # A policy is asked even where the plan overrules it, for its memory's sake.
        asked = isinstance(decide, Follow) or schema.action not in settings
        layers: list[Layer] = [*([decide] if asked else []), _Set(values), FreshNoise(rng)]
        for half, after_decision in (from_decision, True), (to_decision, False):
            half(worlds, layers)
            for node in nodes:
                if (node.phase > Phase.STATE) == after_decision and node.exists(worlds.step):
                    drawn = worlds.real(node.name, np.nan)
                    yield ahead, node.name, np.where(worlds.alive, drawn, np.nan)


def forecast(
    draws: Draws,
    data: Trajectories,
    steps: int,
    do: Mapping[str, Any],
    policy: Policy | None,
    rng: np.random.Generator,
) -> xr.Dataset:
    """Each node at each of so many steps ahead of every row: (draw, id, time, ahead)."""
    model = draws.model
    schema = data.schema
    names = _forecast_nodes(model)
    taken = [name for name in names if name in _DIMS]
    if taken:
        raise CausalRLError(
            f"Rename the column {listing(taken)}: the result has a dimension of that name."
        )
    timeline = Timeline.of(data)
    shape = len(draws), len(data), len(timeline), steps
    refuse_too_large("forecasts", *shape, len(names))
    plan = _plan(model, do, steps)
    records = Records.of(model, data)
    arrays = {name: np.full(shape, np.nan) for name in names}
    tracker = _filter_for(draws, records, rng)
    for span in spans(len(draws), MAX_FORECAST_PATHS // (len(data) * tracker.particles)):
        runner = PolicyRunner([policy] if policy else [], data)
        for worlds in _filtered(tracker, draws.take(span), records, rng):
            people = worlds.people
            times = timeline.places[people, worlds.step]
            decide = Follow(rng, runner.branch(worlds)) if policy else Decide(rng)
            for ahead, name, values in _futures(worlds, plan, decide, rng):
                arrays[name][span, people, times, ahead] = values

    variables = {}
    for name, values in arrays.items():
        column = schema.column(name)
        variables[name] = _DIMS, column.decode(values) if column.levels else values
    labels = coordinates(data, len(draws), variables) | {"ahead": np.arange(1, steps + 1)}
    del labels["world"]
    return xr.Dataset(variables, labels)
