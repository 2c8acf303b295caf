"""Models and their draws as plain data. A user's own mechanisms are passed in, and verified."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import networkx as nx
import numpy as np
import torch

from causalrl.constants.work import PROBE_INPUTS
from causalrl.errors import ModelError, listing
from causalrl.inference.fit import Fit
from causalrl.mechanisms.binding import assemble
from causalrl.mechanisms.default import Default
from causalrl.mechanisms.treatments import Treatment
from causalrl.mechanisms.vectors import in_scalars
from causalrl.model.copula import Copula
from causalrl.model.equation import Equation
from causalrl.model.graph import Graph
from causalrl.model.mechanism import Idle, Mechanism
from causalrl.model.model import Draws, Model
from causalrl.model.specification import Specification
from causalrl.model.summaries import Summary
from causalrl.storage.fields import (
    Content,
    plain,
    restore,
    restore_each,
    saved_as,
    schema_from_dict,
    schema_to_dict,
)

_WRONG = "The model passed is not the one that was saved"

saved_as("method chains diagnostics problems diverged seed fitted_to shortcuts")(Fit)
saved_as("kind source start level floor presence stage")(Summary)
saved_as("sensitive action reward terminal latent permitted")(Graph)


@torch.no_grad()
def _replay(equation: Equation, posterior_mean: Draws, probe: Content) -> np.ndarray:
    """The equation's values for a probe's parents and noise: (1, input)."""
    parents = {name: torch.from_numpy(probe["parents"][name]) for name in equation.parents}
    return equation.replay(
        posterior_mean.parameters, parents, torch.from_numpy(probe["noise"])
    ).numpy()


def _probe(equation: Equation, posterior_mean: Draws) -> Content:
    """A mechanism's fingerprint: made-up inputs of many sizes, and what it gives for them."""
    rng = np.random.default_rng(0)
    labelled = equation.labelled
    parents = {}
    for name in equation.parents:
        if name in labelled:
            parents[name] = rng.integers(labelled[name], size=(1, PROBE_INPUTS)) * 1.0
        else:
            sizes = np.exp(rng.normal(size=(1, PROBE_INPUTS)) * np.linspace(0.3, 3, PROBE_INPUTS))
            # In turn: positive, negative, a fraction, and 0 or 1.
            kinds = sizes, -sizes, sizes % 1, sizes > 1
            parents[name] = np.choose(np.arange(PROBE_INPUTS) % 4, kinds)
    probe = {"parents": parents, "noise": rng.normal(size=(1, PROBE_INPUTS, equation.rule.width))}
    try:
        return probe | {"values": _replay(equation, posterior_mean, probe)}
    except ModelError:  # It uses a number as an index, and 0 and 1 are the safe ones.
        parents |= {name: (x > 1) * 1.0 for name, x in parents.items() if name not in labelled}
        return probe | {"values": _replay(equation, posterior_mean, probe)}


def _reproduces(equation: Equation, posterior_mean: Draws, probe: Content) -> bool:
    """Whether an equation has the fingerprint that was saved."""
    return (
        equation.parents.keys() == probe["parents"].keys()
        and equation.rule.width == probe["noise"].shape[-1]
        and np.allclose(_replay(equation, posterior_mean, probe), probe["values"], 1e-5, 1e-9, True)
    )


def _draws_to_dict(draws: Draws) -> Content:
    return {
        "parameters": draws.parameters,
        "shares": draws.shares,
        "copula": draws.copula.correlations,
    }


def _draws_from_dict(model: Model, saved: Content) -> Draws:
    parameters = {site: torch.from_numpy(values) for site, values in saved["parameters"].items()}
    copula = saved["copula"]
    if copula.ndim == 3:  # One that all draws and worlds share may come without those axes.
        copula = copula[None, :, None]
    return Draws(model, parameters, saved["shares"], Copula(model.states, copula))


def _graph_to_dict(graph: Graph) -> Content:
    """A graph in a sorted form, in which two can be compared key by key."""
    return {
        "nodes": sorted(graph.dag),
        "edges": sorted(map(list, graph.dag.edges)),
        **plain(graph),
        "sensitive": sorted(graph.sensitive),
        "latent": sorted(graph.latent),
        "permitted": sorted(map(list, graph.permitted)),
        "stages": {node: list(stages) for node, stages in graph.stages.items()},
    }


def _mechanism_to_dict(equation: Equation, posterior_mean: Draws) -> Content:
    """A mechanism's form, if it has one as data, and its fingerprint, if the user declared it."""
    kind = type(equation.mechanism)
    form = equation.mechanism.to_dict()
    if form is None and kind.adapt is not Mechanism.adapt:
        raise ModelError(
            f"The mechanism of {equation.name!r} adapts to the data, so it needs to_dict() and "
            "from_dict() to be saved."
        )
    when = posterior_mean.model.slot_of(equation).when
    return {
        "declared": [equation.node, when] if equation.declared else None,
        "class": None if form is None else kind.__name__,
        "form": form,
        "probe": _probe(equation, posterior_mean) if equation.declared else None,
    }


@plain.register(Draws)
def _point_estimate_to_dict(posterior_mean: Draws) -> Content:
    """A model with one value of its parameters."""
    model = posterior_mean.model
    return {
        "schema": schema_to_dict(model.schema),
        "graph": _graph_to_dict(model.graph),
        "mechanisms": {e.name: _mechanism_to_dict(e, posterior_mean) for e in model.stated},
        "summaries": model.summaries,
        **_draws_to_dict(posterior_mean),
    }


def _subclasses(kind: Any) -> Iterator[type]:
    """The classes below this one that are defined now, at any depth."""
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _class_of(saved: Content, spec: Specification | None) -> Any:
    """A mechanism's class, or None. A file only names it, and nothing is imported: it must be in
    the model passed, or be defined already."""
    place = restore(None, saved["declared"])
    if not place:
        return {"Idle": Idle, "Treatment": Treatment}.get(saved["class"], Default)
    kinds = [type(spec.mechanisms[place])] if spec else _subclasses(Mechanism)
    named = {kind.__name__: kind for kind in kinds if issubclass(kind, Mechanism)}
    return named.get(saved["class"])


def _model_from_dict(saved: Content, spec: Specification | None) -> Model:
    """The saved model. Mechanisms that are code come from `spec`, which must match the file."""
    entries = saved["mechanisms"]
    declared = {restore(None, x["declared"]): name for name, x in entries.items() if x["declared"]}
    graph = saved["graph"]
    schema = schema_from_dict(saved["schema"])
    if spec:
        spec = in_scalars(spec, schema)
        changed = [key for key, value in _graph_to_dict(spec.graph).items() if value != graph[key]]
        if changed:
            raise ModelError(f"{_WRONG}: its graph differs in {listing(changed)}.")
        names = sorted(declared.get(place, place[0]) for place in spec.mechanisms.keys() ^ declared)
        if names:
            raise ModelError(
                f"{_WRONG}: only one of them has a mechanism of its own for {listing(names)}."
            )
    kinds = {name: _class_of(x, spec) for name, x in entries.items() if x["form"] is not None}
    rebuilt = {name: kind.from_dict(entries[name]["form"]) for name, kind in kinds.items() if kind}
    absent = [name for name in (kinds if spec else declared.values()) if name not in rebuilt]
    if absent and spec:
        raise ModelError(f"{_WRONG}: the mechanism of {listing(absent)} is of another class.")
    if absent:
        raise ModelError(
            f"This file was fitted with your own mechanisms for {listing(absent)}, and files "
            "hold no code. Pass the model: load(path, model=scm), or --model FILE."
        )
    if spec is None:
        dag = nx.DiGraph(graph["edges"])
        dag.add_nodes_from(graph["nodes"])
        mechanisms = {place: rebuilt[name] for place, name in declared.items()}
        spec = Specification(
            restore(
                Graph,
                graph,
                dag=dag,
                stages=restore_each(None, graph["stages"]),
                treatments=schema.treatments,
            ),
            mechanisms,
            history=True,  # The file does not say, so no advice is to turn it on.
        )
    summaries = restore_each(Summary, saved.get("summaries", {}))
    return assemble(spec, schema, rebuilt, summaries)


def point_estimate_from_dict(saved: Content, spec: Specification | None) -> Draws:
    """A model with one value of its parameters, checked against the saved sites and probes."""
    model = _model_from_dict(saved, spec)
    posterior_mean = _draws_from_dict(model, saved)
    sites = {(name, site.shape) for name, site in model.sites.items()}
    stored = {(name, values.shape[1:]) for name, values in posterior_mean.parameters.items()}
    if sites != stored:
        raise ModelError(f"{_WRONG}: the sites {listing(sorted(dict(sites ^ stored)))} differ.")
    for name, equation in model.equations.items():
        probe = saved["mechanisms"].get(name, {}).get("probe")
        if probe and not _reproduces(equation, posterior_mean, probe):
            raise ModelError(f"{_WRONG}: the mechanism of {name!r} gives other values.")
    return posterior_mean


def fit_to_dict(fit: Fit) -> Content:
    """The content of a posterior's file. The model is saved once, with the `posterior_mean`."""
    return {
        "kind": "posterior",
        "centre": fit.posterior_mean,
        "draws": _draws_to_dict(fit.draws),
        "frozen": _draws_to_dict(fit.frozen),
        "fit": fit,
    }


def fit_from_dict(saved: Content, spec: Specification | None) -> Fit:
    """The inverse of `fit_to_dict`. `spec` is the user's model, if it has their mechanisms."""
    posterior_mean = point_estimate_from_dict(saved["centre"], spec)
    draws, frozen = (
        _draws_from_dict(posterior_mean.model, saved[key]) for key in ("draws", "frozen")
    )
    return restore(Fit, saved["fit"], draws=draws, posterior_mean=posterior_mean, shrunk=frozen)
