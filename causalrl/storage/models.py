"""Models and their draws as plain data. A user's own mechanisms are passed in, and verified."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import networkx as nx
import numpy as np
import torch

from causalrl.errors import ModelError, listing
from causalrl.inference.fit import Fit
from causalrl.mechanisms.binding import assemble
from causalrl.mechanisms.default import Default
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.equation import Equation
from causalrl.model.graph import Graph
from causalrl.model.mechanism import Idle, Mechanism
from causalrl.model.model import Draws, Model
from causalrl.model.specification import Specification, When
from causalrl.model.summaries import Summary
from causalrl.storage.fields import plain, restored, schema_from_dict, schema_to_dict

_WRONG = "The model passed is not the one that was saved"
_PROBES = 96


def _behaviour(equation: Equation, parameters: Values, probe: Mapping[str, Any]) -> np.ndarray:
    parents = {name: torch.from_numpy(probe["parents"][name]) for name in equation.parents}
    with torch.no_grad():
        return equation.replay(parameters, parents, torch.from_numpy(probe["noise"])).numpy()


def _probe(equation: Equation, parameters: Values) -> dict[str, Any]:
    """What a mechanism gives on made-up inputs of many sizes: its fingerprint."""
    rng, parents = np.random.default_rng(0), {}
    for name in equation.parents:
        if name in equation.labelled:
            parents[name] = rng.integers(equation.labelled[name], size=(1, _PROBES)) * 1.0
        else:
            values = np.exp(rng.normal(size=_PROBES) * np.linspace(0.3, 3, _PROBES))
            kind = np.arange(_PROBES) % 4
            parents[name] = np.select(
                [kind == 1, kind == 2, kind == 3], [-values, values % 1, (values > 1) * 1.0], values
            )[None]
    probe = {"parents": parents, "noise": rng.normal(size=(1, _PROBES, equation.rule.width))}
    try:
        return probe | {"values": _behaviour(equation, parameters, probe)}
    except ModelError:  # It uses a number as an index, and 0 and 1 are the safe ones.
        parents |= {p: (x > 1) * 1.0 for p, x in parents.items() if p not in equation.labelled}
        return probe | {"values": _behaviour(equation, parameters, probe)}


def draws_to_dict(draws: Draws) -> dict[str, Any]:
    parameters = {site: values.numpy() for site, values in draws.parameters.items()}
    return {"parameters": parameters, "shares": draws.shares, "copula": draws.copula.correlations}


def draws_from_dict(model: Model, saved: Mapping[str, Any]) -> Draws:
    parameters = {site: torch.from_numpy(values) for site, values in saved["parameters"].items()}
    copula = saved["copula"]  # One that all draws and worlds share may come without those axes.
    copula = copula[None, :, None] if copula.ndim == 3 else copula
    return Draws(model, parameters, saved["shares"], Copula(model.states, copula))


def graph_to_dict(graph: Graph) -> dict[str, Any]:
    return {
        "nodes": sorted(graph.dag),
        "edges": sorted(map(list, graph.dag.edges)),
        "sensitive": sorted(graph.sensitive),
        "action": graph.action,
        "reward": graph.reward,
        "terminal": graph.terminal,
        "latent": sorted(graph.latent),
        "permitted": sorted(map(list, graph.permitted)),
        "stages": {node: list(stages) for node, stages in graph.stages.items()},
    }


def _graph_from_dict(saved: Mapping[str, Any]) -> Graph:
    dag = nx.DiGraph(map(tuple, saved["edges"]))
    dag.add_nodes_from(saved["nodes"])
    return Graph(
        dag,
        tuple(saved["sensitive"]),
        saved["action"],
        saved["reward"],
        saved["terminal"],
        tuple(saved["latent"]),
        tuple((cause, effect) for cause, effect in saved["permitted"]),
        {node: tuple(stages) for node, stages in saved["stages"].items()},
    )


def _mechanism_to_dict(centre: Draws, equation: Equation) -> dict[str, Any]:
    kind, form = type(equation.mechanism), equation.mechanism.to_dict()
    if form is None and kind.adapt is not Mechanism.adapt:
        raise ModelError(
            f"The mechanism of {equation.name!r} adapts to the data, so it needs to_dict() and "
            "from_dict() to be saved."
        )
    slot = centre.model.slot_of(equation)
    return {
        "declared": [equation.node, slot.when] if equation.declared else None,
        "class": None if form is None else kind.__name__,
        "form": form,
        "probe": _probe(equation, centre.parameters) if equation.declared else None,
    }


def centre_to_dict(centre: Draws) -> dict[str, Any]:
    """A model with one value of its parameters."""
    model = centre.model
    return {
        "schema": schema_to_dict(model.schema),
        "graph": graph_to_dict(model.graph),
        "mechanisms": {e.name: _mechanism_to_dict(centre, e) for e in model.stated},
        "summaries": {name: plain(summary) for name, summary in model.summaries.items()},
        **draws_to_dict(centre),
    }


def _place(saved: Mapping[str, Any]) -> tuple[str, When]:
    node, when = saved["declared"]
    return node, tuple(when) if isinstance(when, list) else when


def _defined(kind: type[Mechanism] = Mechanism) -> Iterator[type[Mechanism]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _defined(subclass)


def _class_of(saved: Mapping[str, Any], spec: Specification | None) -> type[Mechanism] | None:
    """A file only names a class. It must be in the model passed, or be defined already."""
    if not saved["declared"]:
        return Idle if saved["class"] == "Idle" else Default
    kinds = _defined() if spec is None else [type(spec.mechanisms[_place(saved)])]
    found = [x for x in kinds if issubclass(x, Mechanism) and x.__name__ == saved["class"]]
    return found[-1] if found else None


def _mechanisms(
    saved: Mapping[str, Any], graph: Graph, spec: Specification | None
) -> tuple[Specification, dict[str, Mechanism]]:
    """The specification, and the mechanisms that the file holds as data."""
    declared = {_place(one): name for name, one in saved.items() if one["declared"]}
    if spec and (odd := set(spec.mechanisms) ^ set(declared)):
        names = sorted(declared.get(place, place[0]) for place in odd)
        raise ModelError(
            f"{_WRONG}: only one of them has a mechanism of its own for {listing(names)}."
        )
    kinds = {name: _class_of(one, spec) for name, one in saved.items() if one["form"] is not None}
    rebuilt = {name: kind.from_dict(saved[name]["form"]) for name, kind in kinds.items() if kind}
    if spec is None and (code := [name for name in declared.values() if name not in rebuilt]):
        raise ModelError(
            f"This file was fitted with your own mechanisms for {listing(code)}, and files "
            "hold no code. Pass the model: load(path, model=scm), or --model FILE."
        )
    if other := [name for name in kinds if name not in rebuilt]:
        raise ModelError(f"{_WRONG}: the mechanism of {listing(other)} is of another class.")
    return spec or Specification(graph, {x: rebuilt[name] for x, name in declared.items()}), rebuilt


def centre_from_dict(saved: Mapping[str, Any], spec: Specification | None) -> Draws:
    graph = _graph_from_dict(saved["graph"])
    passed = graph_to_dict(spec.graph if spec else graph)
    if changed := [key for key, x in passed.items() if x != saved["graph"][key]]:
        raise ModelError(f"{_WRONG}: its graph differs in {listing(changed)}.")
    spec, rebuilt = _mechanisms(saved["mechanisms"], graph, spec)
    summaries = {name: restored(Summary, one) for name, one in saved.get("summaries", {}).items()}
    model = assemble(spec, schema_from_dict(saved["schema"]), rebuilt, summaries)
    centre = draws_from_dict(model, saved)
    sites = {name: site.shape for name, site in centre.model.sites.items()}
    stored = {name: values.shape[1:] for name, values in centre.parameters.items()}
    if odd := sorted({name for name, _ in set(sites.items()) ^ set(stored.items())}):
        raise ModelError(f"{_WRONG}: the sites {listing(odd)} differ.")
    for name, equation in centre.model.equations.items():
        if not (probe := saved["mechanisms"].get(name, {}).get("probe")):
            continue
        comparable = (
            set(equation.parents) == set(probe["parents"])
            and equation.rule.width == probe["noise"].shape[-1]
        )
        if not comparable or not np.allclose(
            _behaviour(equation, centre.parameters, probe), probe["values"], 1e-5, 1e-9, True
        ):
            raise ModelError(f"{_WRONG}: the mechanism of {name!r} gives other values.")
    return centre


def fit_to_dict(fit: Fit) -> dict[str, Any]:
    return {
        "kind": "posterior",
        "centre": centre_to_dict(fit.centre),
        "draws": draws_to_dict(fit.draws),
        "frozen": draws_to_dict(fit.frozen),
        "fit": plain(fit),
    }


def fit_from_dict(saved: Mapping[str, Any], spec: Specification | None) -> Fit:
    centre = centre_from_dict(saved["centre"], spec)
    draws, frozen = (draws_from_dict(centre.model, saved[key]) for key in ("draws", "frozen"))
    return restored(Fit, saved["fit"], draws=draws, centre=centre, shrunk=frozen)
