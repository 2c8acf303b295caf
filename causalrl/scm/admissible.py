"""Checking that recorded values, and values that are set, are ones that the model could give."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError, ModelError, listing, warn
from causalrl.scm.equation import Equation
from causalrl.scm.model import Draws, Model
from causalrl.scm.noise import Deterministic
from causalrl.scm.records import Records


def _impossible(equation: Equation, values: np.ndarray) -> np.ndarray:
    if equation.support is None:
        return np.zeros(len(values), bool)
    return ~equation.support.check(torch.tensor(values)).numpy()


def _found(node: str, data: Trajectories, values: np.ndarray, people: np.ndarray) -> str:
    return (
        f"{node!r} is {listing(np.unique(values).tolist(), 3)} for the people "
        f"{listing(data.ids[np.unique(people)].tolist(), 3)}"
    )


def _recorded(data: Trajectories, node: str, where: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A node's recorded values in these cells, and whose they are."""
    values = np.broadcast_to(data.values[node].reshape(len(data), -1), where.shape)
    person, step = np.nonzero(where & ~np.isnan(values))
    return values[person, step], person


def refuse_impossible(equation: Equation, data: Trajectories, where: np.ndarray) -> None:
    values, person = _recorded(data, equation.node, where)
    if (outside := _impossible(equation, values)).any():
        raise DataError(
            f"{_found(equation.node, data, values[outside], person[outside])}, which its "
            f"mechanism cannot give ({equation.support}). Correct the data, or choose a "
            "distribution that allows it."
        )


def check_stages(records: Records) -> None:
    """A value at a stage where its node does not exist would be dropped."""
    data = records.data
    for node, stages in records.model.graph.stages.items():
        if node in data.values:
            absent = data.followed & ~np.isin(np.arange(data.steps), stages)
            values, person = _recorded(data, node, absent)
            if len(values):
                raise DataError(
                    f"{_found(node, data, values, person)} outside its stages "
                    f"({listing(stages)}). Leave those cells blank, or give it more stages."
                )


def check_records(model: Model, data: Trajectories, nodes: Collection[str] | None = None) -> None:
    """Refuse a value outside a distribution's support; warn of one that a mechanism disowns."""
    records, warned = Records.of(model, data), set()
    check_stages(records)
    for name, equation in model.equations.items():
        node = equation.node
        if node not in data.values or node in warned or (nodes and node not in nodes):
            continue
        where = records.governed(node, name)
        if isinstance(equation.rule, Deterministic):
            known = records.known(equation.parents.values(), records.cells(equation))
            if len(known[0]) < where.sum() or set(equation.parents) & set(model.traits):
                raise ModelError(
                    f"{node!r} is deterministic, but one of its parents is latent or has missing "
                    "cells, and no filled-in value would match it exactly. Give it a little noise."
                )
            continue
        refuse_impossible(equation, data, where)
        values, person = _recorded(data, node, where)
        if (outside := ~equation.mechanism.holds(values)).any():
            warned.add(node)
            warn(
                f"{_found(node, data, values[outside], person[outside])}, outside the "
                f"{equation.mechanism.family} family that it was fitted with. Its noise is read "
                "from the nearest value inside. To avoid that, refit with "
                f"families={{{node!r}: 'real'}} or another wide enough."
            )


def check_setting(records: Records, node: str, settings: np.ndarray) -> None:
    """Refuse to set a node to a level that it lacks; warn of another value that it cannot take.

    `settings` are (person, step), with NaN where the node is left alone.
    """
    model, said = records.model, f"{node!r} cannot be {{:g}}"
    if model.nodes[node].kind == "given":
        seen = np.unique(records.data.values[node])
        if np.isin(seen, (0, 1)).all() and settings.flat[0] not in (0, 1):
            warn(f"{node!r} is set to {settings.flat[0]:g}, but is only ever 0 or 1 in the data.")
    equations = [e for e in model.equations_of(node) if not isinstance(e.rule, Deterministic)]
    for equation in equations:
        values = np.unique(settings[records.governed(node, equation.name) & ~np.isnan(settings)])
        impossible, family = _impossible(equation, values), equation.mechanism.family
        if not len(outside := values[impossible | ~equation.mechanism.holds(values)]):
            continue
        words = f"{said.format(outside[0])}: its mechanism gives " + (
            f"values in {equation.support}" if impossible.any() else f"no such {family} value"
        )
        if family in ("binary", "categorical") or (
            impossible.any() and equation.support.is_discrete
        ):
            raise CausalRLError(f"{words}. Set it to a value that it can take.")
        return warn(f"{words}. What follows from that value is an extrapolation.")


def check_deterministic(centre: Draws, data: Trajectories) -> None:
    """A deterministic node must give back the data, or its counterfactuals mean nothing."""
    records = Records.of(centre.model, data).derive(centre.parameters, check=True)
    for name, equation in centre.model.equations.items():
        if not isinstance(equation.rule, Deterministic) or equation.node not in data.values:
            continue
        if not len((cells := records.whole(equation))[0]):
            continue
        seen = records.pick(equation.node, cells)
        parents = records.rows(equation.parents, cells)
        given = equation.replay(centre.parameters, parents, torch.zeros_like(seen)[..., None])
        wrong = ~torch.isclose(given, seen, 1e-5, 1e-5 * float(seen.abs().mean()))[0].numpy()
        if wrong.any():
            raise ModelError(
                f"The mechanism of {name!r} is deterministic, but does not give the recorded value "
                f"for the people {listing(data.ids[np.unique(cells[0][wrong])].tolist(), 3)}. "
                "Correct the formula, or return a distribution."
            )
