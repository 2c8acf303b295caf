"""Filling each slot of the node table with an equation."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from causalrl._runtime.threads import side_by_side
from causalrl.constants.priors import DROPOUT_PRIOR_SCALE
from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import variables_of
from causalrl.errors import ModelError, listing
from causalrl.mechanisms import history
from causalrl.mechanisms.default import Default
from causalrl.mechanisms.default_graph import reward_tells_ending
from causalrl.mechanisms.level_numbers import refuse_arithmetic
from causalrl.mechanisms.observations import Observer, offered_to, support_of
from causalrl.mechanisms.tracing import compiled
from causalrl.mechanisms.treatments import Treatment
from causalrl.mechanisms.vectors import in_scalars
from causalrl.mechanisms.vetting import check_sites, vet
from causalrl.model.admissible import check_stages, refuse_impossible
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.mechanism import Idle, Mechanism, Member, as_mechanism, check_arguments
from causalrl.model.model import Model
from causalrl.model.nodes import Node, Parent, Phase, Slot
from causalrl.model.noise import supports
from causalrl.model.noise.rules import Distribution, NoiseRule
from causalrl.model.records import Records
from causalrl.model.spaces import Space
from causalrl.model.specification import Specification
from causalrl.model.summaries import Summary


def standard_trait() -> Distribution:
    """The default of a latent trait, which fixes its location and scale."""
    return dist.Normal(torch.zeros((), dtype=torch.float64), 1.0)


def logistic(levels: Mapping[str, int], **parents: Tensor) -> Distribution:
    """The default of dropout: a slope for each parent, or an effect for each of its `levels`."""
    prior = dist.Normal(torch.zeros((), dtype=torch.float64), DROPOUT_PRIOR_SCALE)
    logits = pyro.sample("(intercept)", prior)
    for name, values in parents.items():
        if levels[name] > 2:
            logits = logits + pyro.sample(name, prior.expand([levels[name]]).to_event(1))[values]
        else:
            logits = logits + pyro.sample(name, prior) * values
    return dist.Bernoulli(logits=logits)


def _slots(model: Model, *kinds: str) -> list[tuple[Node, Slot]]:
    """The slots of these kinds of node, in the table's order.

    The action comes last, as nothing else waits on it.
    """
    nodes = sorted(model.nodes.values(), key=lambda node: node.is_action)
    return [(node, slot) for node in nodes if node.kind in kinds for slot in node.slots]


def _written(spec: Specification, node: Node, slot: Slot) -> Mechanism | None:
    """The mechanism that the user gave for a slot, if any."""
    function = spec.mechanisms.get((node.name, slot.when))
    if function is None:
        return None
    check_arguments(function, slot.name, tuple(slot.parents))
    return as_mechanism(function)


def _common_space(model: Model, equation: Equation) -> Space:
    """The values of a latent node, on which all of its equations must agree."""
    spaces = [x.space for x in (*model.equations_of(equation.node), equation)]
    if len({(x.levels, *map(float, supports.ends(x.support))) for x in spaces}) > 1:
        raise ModelError(
            f"The mechanisms of the latent node {equation.node!r} give different values: "
            f"{spaces[0].support} and {equation.space.support}. Give it one support at all steps."
        )
    return equation.space


def _filled(
    spec: Specification, model: Model, node: Node, slot: Slot, mechanism: Mechanism
) -> Model:
    """The model with an equation for this mechanism in the slot."""
    offered = offered_to(model, node, slot, mechanism)
    parents = {name: offered[name] for name in mechanism.reads(tuple(offered))}
    if isinstance(mechanism, Member):
        parents |= {name: Parent(name) for name in mechanism.earlier}
    unread = variables_of(*(condition for condition, _ in node.fixed)) - set(parents)
    parents |= {name: Parent(name) for name in sorted(unread)}
    levels = {name: model.nodes[x.node].space.levels for name, x in parents.items()}
    labelled = {name: count for name, count in levels.items() if count}
    declared = (node.name, slot.when) in spec.mechanisms
    draft = Equation(node.name, slot.name, parents, labelled, mechanism, declared, {}, NoiseRule())
    equation = compiled(replace(draft, unread=frozenset(unread)), spec.rules)
    if declared:
        vet(equation, node)
    equation = replace(equation, fixed=node.fixed)
    if node.kind == "latent":
        node = replace(node, space=_common_space(model, equation))
        model = replace(model, nodes={**model.nodes, node.name: node})
    return replace(model, equations={**model.equations, slot.name: equation})


def _implied(model: Model, node: Node, slot: Slot) -> Mechanism:
    """What stands where the user wrote no mechanism for a node that has no column."""
    if node.name in model.schema.treatments:
        return Treatment(model.schema.treatment_values(node.name).tolist())
    if node.kind == "dropout":
        levels = {name: model.nodes[x.node].space.levels for name, x in slot.parents.items()}
        return as_mechanism(partial(logistic, levels))
    if node.kind == "latent" and not node.has_past and not slot.parents:
        return as_mechanism(standard_trait)
    if node.kind == "latent" and not slot.when:
        raise ModelError(
            f"The latent node {node.name!r} has causes or changes, so it needs a mechanism. "
            "Write it."
        )
    raise ModelError(
        f"The {node.kind} node {node.name!r} has no mechanism at step "
        f"{node.schedule.index(slot)}, where it lacks a parent. Write one, with "
        f"@scm.initial(node={node.name!r}) for the first steps or with stages=."
    )


def _unrecorded(spec: Specification, schema: Schema, saved: Mapping[str, Mechanism]) -> Model:
    """The table, with the equations of the nodes that have no column. Those see no data."""
    model = Model.of(spec, schema)
    slots = _slots(model, "latent", "derived", "dropout")
    # A latent node's first step says whether it has labels, which its later steps must know.
    slots.sort(key=lambda x: x[0].kind != "latent" or x[1] != next(filter(None, x[0].schedule)))
    for node, slot in slots:
        mechanism = saved.get(slot.name) or _written(spec, node, slot)
        model = _filled(spec, model, node, slot, mechanism or _implied(model, node, slot))
    return model


def _check_joint(model: Model, equation: Equation) -> None:
    """Refuse a joint mechanism whose nodes do not get their values together."""
    stages = range(max(len(node.schedule) for node in model.nodes.values()))

    def place(node: Node) -> tuple:
        equations = (model.equation(node.name, stage) for stage in stages)
        return node.phase, node.kind, *(bool(x and x.scope == equation.scope) for x in equations)

    nodes = [model.nodes[name] for name in equation.joint]
    if len(set(map(place, nodes))) > 1 or any(node.held or node.fixed for node in nodes):
        raise ModelError(
            f"{listing(equation.joint)} cannot share a mechanism. Its nodes must have one role, "
            "such as states, and exist at the same stages. Write a mechanism for each."
        )


def _checked(model: Model, *, loaded: bool = False) -> Model:
    """The finished model: its summaries wired, its sites checked and its equations in order.

    One that is `loaded` was fitted with level numbers as they are, and must still open.
    """
    model = history.wired(model)
    for equation in (e for e in model.stated if e.declared and not loaded):
        refuse_arithmetic(equation, model)
    check_sites(list(model.equations.values()), model.nodes)
    for equation in model.equations.values():
        _check_joint(model, equation)
    order = [slot.name for _, slot in _slots(model, "latent", "derived", "recorded", "dropout")]
    equations = {name: model.equations[name] for name in order if name in model.equations}
    return replace(model, equations=equations)


def assemble(
    spec: Specification,
    schema: Schema,
    saved: Mapping[str, Mechanism],
    summaries: Mapping[str, Summary] | None = None,
) -> Model:
    """The model whose mechanisms are all at hand, `saved` or written. The action needs none.

    Only a model from a file has `summaries`, even if they are empty.
    """
    spec = in_scalars(spec, schema)
    model = history.with_summaries(_unrecorded(spec, schema, saved), summaries or {})
    for node, slot in _slots(model, "recorded"):
        mechanism = saved.get(slot.name) or _written(spec, node, slot)
        if mechanism:
            model = _filled(spec, model, node, slot, mechanism)
        elif not node.is_action and not (saved and node.schedule.index(slot)):
            raise ModelError(
                f"{slot.name!r} has no mechanism, and a default one needs data. Write it."
            )
    return _checked(model, loaded=summaries is not None)


def _unreached(records: Records, node: Node, slot: Slot) -> bool:
    """Whether the slot comes after the last decision, where nothing was recorded."""
    data = records.data
    staged = data.schema.stages or data.schema.horizon or data.schema.decides
    if not staged or node.schedule.index(slot) < max(data.horizon, 1):
        return False
    return bool(np.isnan(data.known[node.name][records.governed(node.name, slot.name)]).all())


def _default(
    spec: Specification, records: Records, model: Model, node: Node, slot: Slot
) -> Mechanism | None:
    """What stands where the user wrote no mechanism, if anything need."""
    name = node.name
    data = records.data
    rows = records.governed(name, slot.name)
    if node.fixed and not (rows & records.free(name)).any():
        return Idle()
    if node.is_action and not (node.space.levels != 1 and rows.any()):
        return (
            None  # Nobody had a choice at these stages, so there is no behaviour policy to learn.
        )
    if _unreached(records, node, slot):
        return None
    family = spec.families.get(name)
    main = model.equations.get(node.slots[0].name)
    if name == data.schema.reward and spec.graph.reward_causes_ending and reward_tells_ending(data):
        family = family or "categorical"
    if main and support_of(model, node) and not family and not main.deterministic:
        # It takes the main mechanism's support, which must then hold at its stages too.
        refuse_impossible(main, data, records.exists(name))
    return Default(family=family, neural=spec.neural.get(name, ()), additive=spec.additive)


def adapted(
    spec: Specification,
    records: Records,
    nodes: Collection[str | None],
    progress: bool | None = False,
    *,
    rough: bool = False,
) -> Model:
    """The model with equations for these recorded nodes, each mechanism having seen its rows."""
    model = records.model
    check_stages(records)
    slots = [
        (node, slot)
        for node, slot in _slots(model, "recorded")
        if node.name in nodes and slot.name not in model.equations
    ]
    observer = Observer(records, rough)
    for node, slot in slots:  # Written ones come first, as a default may take its support from one.
        mechanism = _written(spec, node, slot)
        if mechanism:
            model = _filled(spec, model, node, slot, observer.adapted(mechanism, model, node, slot))
    places = []
    tasks = []
    for node, slot in slots:
        if slot.name in model.equations:
            continue
        mechanism = _default(spec, records, model, node, slot)
        if mechanism:
            places.append((node, slot))
            tasks.append(partial(observer.adapted, mechanism, model, node, slot))
    chosen = side_by_side(tasks, "Choosing mechanisms", progress)
    for (node, slot), mechanism in zip(places, chosen, strict=True):
        model = _filled(spec, model, node, slot, mechanism)
    return _checked(model, loaded=not spec.mechanisms)


def bind_roughly(spec: Specification, data: Trajectories) -> Model:
    """A plain model of the complete rows, with which to fill the gaps for `bind`."""
    model = _unrecorded(spec, data.schema, {})
    return adapted(spec, Records.of(model, data), model.nodes, rough=True)


def bind(
    spec: Specification, data: Trajectories, filled: Values, progress: bool | None = False
) -> Model:
    """The model for these data, with the default wherever the user wrote no mechanism."""
    model = _unrecorded(spec, data.schema, {})
    if spec.history:
        model = history.with_summaries(model, history.candidates(model, data))
    return adapted(spec, Records.of(model, data, filled), model.nodes, progress)


def needs_filling(spec: Specification, data: Trajectories) -> bool:
    """Whether cells are missing, and a state's or an outcome's mechanism will look at the data."""
    records = Records.of(_unrecorded(spec, data.schema, {}), data)
    slots = _slots(records.model, "recorded")
    written = [
        _written(spec, node, slot)
        for node, slot in slots
        if node.phase != Phase.BASELINE and (not node.is_action or data.schema.incomplete)
    ]
    adapts = any(x is None or type(x).adapt is not Mechanism.adapt for x in written)
    return adapts and any(records.gaps(node.name).any() for node, _ in slots)
