"""Giving every node of a declared model an equation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.distributions import constraints

from causalrl.data import Schema, Trajectories
from causalrl.errors import ModelError, listing
from causalrl.inference.defaults import choose_default
from causalrl.inference.gauss_newton import Rows
from causalrl.progress import track
from causalrl.scm.default.family import Family, Override, family_of
from causalrl.scm.default.mechanism import Default, standard_trait
from causalrl.scm.default.terms import Input
from causalrl.scm.equation import Equation, Mechanism, compile_equation
from causalrl.scm.graph import PREVIOUS, TIME
from causalrl.scm.model import INITIAL, Model
from causalrl.scm.panel import Panel
from causalrl.scm.specification import Specification, arguments, first_parents
from causalrl.scm.support import check_first_step
from causalrl.scm.vetting import vet

_MOST_TRAITS = 3


def _needs_logging(model: Model, data: Trajectories) -> bool:
    """With gaps, the action taken is evidence about them, so it gets an equation too."""
    if model.schema.action is None or len(model.schema.actions) < 2:
        return False
    panel = Panel.of(model, data)
    return any(panel.gaps(node).any() for node in (*model.states, model.schema.action))


def _plan(
    spec: Specification, model: Model, logging: bool
) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each equation's node, name and parents. A node's later steps come before its first."""
    schema, graph = model.schema, model.graph
    nodes = {
        node: graph.parents(node) for node in (*model.baseline, *model.states, *model.outcomes)
    }
    if logging and schema.action:
        declared = graph.parents(schema.action) if schema.action in graph.dag else ()
        nodes[schema.action] = declared or (*schema.baseline, *schema.states)
    for node, parents in nodes.items():
        yield node, node, parents
        if first_parents(parents) != parents or node + INITIAL in spec.mechanisms:
            yield node, node + INITIAL, first_parents(parents)


def _compile(
    spec: Specification,
    model: Model,
    node: str,
    name: str,
    parents: tuple[str, ...],
    function: Mechanism,
) -> Equation:
    def size(parent: str) -> int:
        """How many labels a parent has, or 0 for a number."""
        if parent in model.graph.latent:
            return model.equations[parent].levels
        column = model.schema.columns.get(parent.removesuffix(PREVIOUS))
        return 0 if parent == TIME or column is None else len(column.levels or ())

    if isinstance(function, Default):
        parents = tuple(parent for parent in parents if parent in function.parents)
    else:
        parents = arguments(function, name, parents)
    labels = frozenset(filter(size, parents))
    equation = compile_equation(node, name, function, parents, labels, spec.rules)
    if not isinstance(function, Default):
        vet(equation, model.schema.columns.get(node), {parent: size(parent) for parent in labels})
    return equation


def _override(spec: Specification, model: Model, node: str) -> Override | None:
    """The user's choice of family, or else the support of the user's mechanism for later steps."""
    if node in spec.families or node not in spec.mechanisms:
        return spec.families.get(node)
    support = model.equations[node].support
    if support is None or model.schema.columns[node].levels is not None:
        return None
    if support is constraints.real:
        return "real"
    if support.is_discrete:
        bounded = support is constraints.boolean or hasattr(support, "upper_bound")
        return "ordinal" if bounded else "count"
    low, high = (getattr(support, end, None) for end in ("lower_bound", "upper_bound"))
    if low is not None and high is not None:
        return float(low), float(high)
    return "positive" if low is not None and low >= 0 else None


def family_for(spec: Specification, model: Model, data: Trajectories, node: str) -> Family:
    values = data.values[node].ravel()
    return family_of(data.schema.columns[node], values, _override(spec, model, node))


def _check_names(spec: Specification, model: Model) -> None:
    nodes = (*model.baseline, *model.states, *model.outcomes)
    named = [name.removesuffix(INITIAL) for name in spec.mechanisms]
    if unknown := [n for n in (*named, *spec.families, *spec.neural) if n not in nodes]:
        raise ModelError(
            f"{listing(unknown)} has no mechanism to set. The nodes that do are "
            f"{listing(nodes, 30)}; attributes, actions and covariates without causes are given."
        )
    if len(model.graph.latent) > _MOST_TRAITS:
        raise ModelError(f"A model can have at most {_MOST_TRAITS} latent traits.")


def assemble(spec: Specification, schema: Schema, saved: Mapping[str, Mechanism]) -> Model:
    """The model whose mechanisms are all at hand: the user's own, and default ones `saved`."""
    spec.graph.check(schema)
    model, functions = Model(schema, spec.graph), {**saved, **spec.mechanisms}
    _check_names(spec, model)
    for node, name, parents in _plan(spec, model, schema.action in saved):
        function = functions.get(name) or (
            _trait(node, parents) if node in spec.graph.latent else None
        )
        if function is None:
            raise ModelError(f"{name!r} has no mechanism, and a default one needs data. Write it.")
        equation = _compile(spec, model, node, name, parents, function)
        model = replace(model, equations={**model.equations, name: equation})
    return model


def _trait(node: str, parents: tuple[str, ...]) -> Mechanism:
    if parents:
        raise ModelError(
            f"The latent trait {node!r} has causes, so it needs a mechanism. Write it."
        )
    return standard_trait


def bind(
    spec: Specification, data: Trajectories, progress: bool | None = False
) -> tuple[Model, dict[str, Tensor]]:
    """The model with defaults chosen for these data, and their parameters near the mode."""
    spec.graph.check(data.schema)
    model, hints = Model(data.schema, spec.graph), dict[str, Tensor]()
    _check_names(spec, model)
    plan, panel = list(_plan(spec, model, _needs_logging(model, data))), Panel.of(model, data)
    for node, name, parents in track(plan, "Choosing mechanisms", progress):
        function = spec.mechanisms.get(name)
        if function is None and node in spec.graph.latent:
            function = _trait(node, parents)
        elif function is None:
            if node in spec.mechanisms and node not in spec.families:
                check_first_step(model, data, node)
            seen = [parent for parent in parents if parent not in spec.graph.latent]
            person, step = np.nonzero(panel.governed(name, [entry[1] for entry in plan]))
            cells = panel.known([node, *seen], (person, step))
            if not len(cells[0]):
                raise ModelError(
                    f"No row records {name!r} together with all of its parents ({listing(seen)}), "
                    "so its default mechanism cannot be chosen. Remove an edge, or write it."
                )
            rows = Rows({p: panel.pick(p, cells)[0] for p in seen}, panel.pick(node, cells)[0])
            traits = {
                parent: Input(model.equations[parent].levels, reach=1e6)
                for parent in parents
                if parent not in seen
            }
            family = family_for(spec, model, data, node)
            function, sites = choose_default(spec, data.schema, node, family, rows, traits)
            hints |= {f"{name}.{site}": value for site, value in sites.items()}
        equation = _compile(spec, model, node, name, parents, function)
        model = replace(model, equations={**model.equations, name: equation})
    return model, hints
