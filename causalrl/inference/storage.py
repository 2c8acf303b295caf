"""Models and their draws as plain data. A user's own mechanisms are passed in, and verified."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from causalrl.data import Schema
from causalrl.errors import ModelError, listing
from causalrl.inference.binding import assemble
from causalrl.scm.default.mechanism import Default, standard_trait
from causalrl.scm.equation import Equation, Values
from causalrl.scm.graph import PREVIOUS, Graph
from causalrl.scm.model import Draws, Model
from causalrl.scm.specification import Specification

_PROBES = 96


def _behaviour(equation: Equation, parameters: Values, probe: Mapping[str, Any]) -> np.ndarray:
    parents = {name: torch.from_numpy(probe["parents"][name]) for name in equation.parents}
    with torch.no_grad():
        return equation.replay(parameters, parents, torch.from_numpy(probe["noise"])).numpy()


def _probe(model: Model, equation: Equation, parameters: Values) -> dict[str, Any]:
    """What a mechanism gives on made-up inputs of many sizes: its fingerprint."""
    rng, parents = np.random.default_rng(0), {}
    for name in equation.parents:
        if name in equation.labelled:
            column = model.schema.columns.get(name.removesuffix(PREVIOUS))
            levels = len(column.levels or ()) if column else model.equations[name].levels
            parents[name] = rng.integers(levels, size=(1, _PROBES)) * 1.0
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
    return {"parameters": parameters, "shares": draws.shares, "copula": draws.copula}


def draws_from_dict(model: Model, saved: Mapping[str, Any]) -> Draws:
    parameters = {site: torch.from_numpy(values) for site, values in saved["parameters"].items()}
    return Draws(model, parameters, saved["shares"], saved["copula"])


def centre_to_dict(centre: Draws) -> dict[str, Any]:
    """A model with one value of its parameters."""
    model, defaults, own = centre.model, {}, {}
    for name, equation in model.equations.items():
        if isinstance(equation.function, Default):
            defaults[name] = equation.function.to_dict()
        elif equation.function is not standard_trait:
            own[name] = _probe(model, equation, centre.parameters)
    described = {"schema": model.schema.to_dict(), "graph": model.graph.to_dict()}
    return described | {"defaults": defaults, "own": own} | draws_to_dict(centre)


def centre_from_dict(saved: Mapping[str, Any], spec: Specification | None) -> Draws:
    graph, wrong = Graph.from_dict(saved["graph"]), "The model passed is not the one that was saved"
    if spec is None and saved["own"]:
        raise ModelError(
            f"This file was fitted with your own mechanisms for {listing(saved['own'])}, and files "
            "hold no code. Pass the model: load(path, model=scm), or --model FILE."
        )
    spec = spec or Specification(graph)
    if changed := [key for key, x in spec.graph.to_dict().items() if x != saved["graph"][key]]:
        raise ModelError(f"{wrong}: its graph differs in {listing(changed)}.")
    if odd := sorted(set(spec.mechanisms) ^ set(saved["own"])):
        raise ModelError(
            f"{wrong}: only one of them has a mechanism of its own for {listing(odd)}."
        )
    defaults = {name: Default.from_dict(form) for name, form in saved["defaults"].items()}
    centre = draws_from_dict(assemble(spec, Schema.from_dict(saved["schema"]), defaults), saved)
    sites = {
        name: site.shape for e in centre.model.equations.values() for name, site in e.sites.items()
    }
    stored = {name: values.shape[1:] for name, values in centre.parameters.items()}
    if odd := sorted({name for name, _ in set(sites.items()) ^ set(stored.items())}):
        raise ModelError(f"{wrong}: the sites {listing(odd)} differ.")
    for name, probe in saved["own"].items():
        equation = centre.model.equations[name]
        comparable = (
            set(equation.parents) == set(probe["parents"])
            and equation.rule.width == probe["noise"].shape[-1]
        )
        if not comparable or not np.allclose(
            _behaviour(equation, centre.parameters, probe), probe["values"], 1e-5, 1e-9, True
        ):
            raise ModelError(f"{wrong}: the mechanism of {name!r} gives other values.")
    return centre
