"""The names of a study's saved rows, which must not change when the package is rearranged.

A name is a fingerprint of the process and the method, and those may hold the package's own objects.
So each of these counts in the shape that it had in format version 1, with any later feature added
only where it is used.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

import numpy as np

from causalrl.api.posterior import Posterior, fit_of, population
from causalrl.api.scm import SCM, specification
from causalrl.data import Clock, Column, Schema, Trajectories
from causalrl.data.schema import in_use
from causalrl.inference.fit import Fit
from causalrl.mechanisms.default import contents
from causalrl.mechanisms.family import SMALLEST_SCALE, Family
from causalrl.mechanisms.terms import Term
from causalrl.names import record
from causalrl.policies.rules import Rule
from causalrl.scm.equation import Equation, Site
from causalrl.scm.graph import Graph
from causalrl.scm.model import Draws, Model
from causalrl.scm.processes import logged_care
from causalrl.scm.specification import Specification
from causalrl.storage.models import graph_to_dict
from causalrl.studies.fingerprint import fingerprint

_MOVED = {
    "causalrl.scm.processes": "causalrl.simulation.processes",
    "causalrl.studies.runner": "causalrl.api.study",
    "causalrl.mechanisms.binding": "causalrl.scm.default.mechanism",
}


def _shaped(kind: str, value: Any, names: str, **changes: Any) -> Any:
    """The value with these attributes alone, in this order."""
    return record(
        kind, {x: changes[x] if x in changes else getattr(value, x) for x in names.split()}
    )


def _equations(model: Model) -> dict[str, Equation]:
    """A benchmark's care was a rule beside its model."""
    return {n: e for n, e in model.equations.items() if contents(e.mechanism) is not logged_care}


def _care(model: Model) -> Rule | None:
    return Rule(logged_care) if len(_equations(model)) < len(model.equations) else None


def _staged(model: Model) -> list[tuple[int, ...]]:
    """The stages that the user gave mechanisms for, in which alone two models may differ."""
    declared = {name for name, equation in model.equations.items() if equation.declared}
    slots = (slot for node in model.nodes.values() for slot in node.slots if slot.name in declared)
    return [slot.when for slot in slots if isinstance(slot.when, tuple)]


def _copula(draws: Draws) -> np.ndarray:
    copula = draws.copula
    return copula[0, :, 0] if copula.shape[0] == copula.shape[2] == 1 else copula


def _version_1(value: Any) -> Any:
    match value:
        case FunctionType() if value.__module__ in _MOVED:
            moved = FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
            moved.__module__ = _MOVED[value.__module__]
            return moved
        case SCM():
            return _shaped(
                "SCM", value, "_spec _data _program", _spec=specification(value), _program=None
            )
        case Specification():
            mechanisms = {
                node if when is None else f"{node}.{when}": function
                for (node, when), function in value.mechanisms.items()
                if function is not logged_care
            }
            names = "graph mechanisms rules families neural additive" + " history" * value.history
            return _shaped("Specification", value, names, mechanisms=mechanisms)
        case Graph() if not value.stages:
            return _shaped("Graph", value, "dag sensitive action reward terminal latent permitted")
        case Posterior():
            care = _care(fit_of(value).centre.model)
            return _shaped("Posterior", value, "_fit _data _refit _care", _care=care)
        case Fit():
            names = "draws centre method chains diagnostics problems diverged seed shrunk"
            return _shaped("Fit", value, names)
        case Model():
            names = "schema graph equations" + " nodes" * bool(_staged(value))
            return _shaped("Model", value, names, equations=_equations(value))
        case Equation():
            names = "node name parents labelled function sites rule trailing support levels"
            parents, labelled = tuple(value.parents), frozenset(value.labelled)
            return _shaped(
                "Equation",
                value,
                names,
                parents=parents,
                labelled=labelled,
                function=contents(value.mechanism),
            )
        case Term() if not value.attributes:
            return _shaped("Term", value, "part basis of by prior_scale shrinkage")
        case Family() if value.floor == SMALLEST_SCALE:
            names = "name link low high values cuts margin bend grid origin centre spread"
            return _shaped("Family", value, names)
        case Draws():
            names = "model parameters shares copula"
            return _shaped("Draws", value, names, copula=_copula(value))
        case Schema() | Clock() | Column():
            return record(type(value).__name__, in_use(value))
        case Trajectories():
            design = " weights sites" * (value.weights is not None or value.sites is not None)
            return _shaped("Trajectories", value, "schema ids start present values" + design)
        case Site():
            return _shaped("Site", value, "shape support")
    return value


def key(value: Any) -> str:
    return fingerprint(value, _version_1)


def process_key(truth: Posterior) -> str:
    fit, people = fit_of(truth), population(truth)
    # Care that a fit chose is never simulated. A file of version 1 counted it if it had any.
    centre = fit.centre.without_default_care() if fit.fitted_to else fit.centre
    model, equations = centre.model, _equations(centre.model)
    graph = {name: x for name, x in graph_to_dict(model.graph).items() if x != {}}
    functions = {name: (contents(e.mechanism), e.rule) for name, e in equations.items()}
    form = model.schema.to_dict(), graph, functions
    return key(
        (
            form,
            centre.parameters,
            centre.shares,
            _copula(centre),
            _care(model),
            people and people.digest,
            *_staged(model),
        )
    )
