"""Checking that recorded values, and values that are set, are ones that the model could give."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.data.trajectories import warn_of_absent
from causalrl.errors import CausalRLError, DataError, ModelError, listing, warn
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.noise.rules import Deterministic
from causalrl.model.records import Records

_UNORDERED = "binary", "categorical"
"""The families in which no value is near another."""
_FEW_STRAYS, _STRAY_SHARE = 5, 0.05
"""New people stray outside a family that was guessed from a sample, but not so many as this."""
_NEAREST = "Its noise is read from the nearest value inside."


@dataclass(frozen=True)
class _Seen:
    """Some recorded values of one node, and whose they are."""

    node: str
    values: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(cls, data: Trajectories, node: str, where: np.ndarray) -> _Seen:
        values = np.broadcast_to(data.values[node].reshape(len(data), -1), where.shape)
        person, step = np.nonzero(where & ~np.isnan(values))
        return cls(node, values[person, step], data.ids[person])

    def said(self, which: Any = ...) -> str:
        people = [x for x in dict.fromkeys(self.ids[which].tolist()) if x is not None]
        whose = f" for the people {listing(people, 3)}" * bool(people)
        return f"{self.node!r} is {listing(np.unique(self.values[which]).tolist(), 3)}{whose}"

    def refuse_absent(self, stages: Collection[int]) -> None:
        """A value at a stage where its node does not exist would be dropped."""
        if len(self.values):
            raise DataError(
                f"{self.said()} outside its stages ({listing(stages)}). Leave those cells blank, "
                "or give it more stages. An outcome has the stage of the decision that it follows."
            )

    def refuse_impossible(self, equation: Equation) -> None:
        if (outside := ~equation.space.contains(self.values)).any():
            raise DataError(
                f"{self.said(outside)}, which its mechanism cannot give "
                f"({equation.space.support}). Correct the data, or choose a distribution that "
                "allows it."
            )

    def check(self, equation: Equation) -> bool:
        """Refuse values that the mechanism cannot give. Warn of a few near misses, and say so."""
        self.refuse_impossible(equation)
        if not (outside := ~equation.mechanism.holds(self.values)).any():
            return False
        found = f"{self.said(outside)}, outside {_fitted_family(equation)}."
        if outside.sum() >= max(_FEW_STRAYS, _STRAY_SHARE * len(outside)):
            raise DataError(
                f"{found} With {outside.mean():.0%} of its values outside, counterfactuals would "
                f"be wrong. Correct them, or {_refit(self.node)}."
            )
        warn(f"{found} {_NEAREST} To avoid that, {_refit(self.node)}.")
        return True

    def check_served(self, equation: Equation) -> None:
        """As `check`, for rows that each get an answer of their own, whatever the others hold."""
        self.refuse_impossible(equation)
        if not (outside := ~equation.mechanism.holds(self.values)).any():
            return
        if equation.mechanism.family in _UNORDERED:
            raise DataError(
                f"{self.said(outside)}, outside {_fitted_family(equation)}. If it means missing, "
                f"leave it blank. If it is real, say so with real={self.node!r}."
            )
        warn(
            f"{self.node!r} has a value outside {_fitted_family(equation)}. {_NEAREST} To avoid "
            f"that, {_refit(self.node)}."
        )


def _fitted_family(equation: Equation) -> str:
    return f"the {equation.mechanism.family} family that it was fitted with"


def _refit(node: str) -> str:
    return f"refit with families={{{node!r}: 'real'}} or another wide enough"


def refuse_impossible(equation: Equation, data: Trajectories, where: np.ndarray) -> None:
    _Seen.of(data, equation.node, where).refuse_impossible(equation)


def check_stages(records: Records) -> None:
    data = records.data
    for node, stages in records.model.graph.stages.items():
        if node in data.values:
            absent = data.followed & ~records.model.nodes[node].existence(data.steps)
            if node in data.schema.events:  # No reward, or no ending, may also be written as 0.
                absent &= data.values[node] != 0
            _Seen.of(data, node, absent).refuse_absent(stages)


def check_step(model: Model, step: int, ids: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
    """As `check_records`, for people's values at one step."""
    for node, given in values.items():
        seen = _Seen(node, given[~np.isnan(given)], ids[~np.isnan(given)])
        stage = 0 if node in model.schema.baseline else step
        if model.nodes[node].exists(stage):
            if (equation := model.equation(node, stage)) and node not in model.schema.timing:
                seen.check_served(equation)
        elif node in model.graph.stages:
            seen.refuse_absent(model.graph.stages[node])
        elif len(seen.values):
            warn_of_absent(node)


def check_records(model: Model, data: Trajectories) -> None:
    """Refuse, or warn of, recorded values that their equations could not have given."""
    records, warned = Records.of(model, data), set(model.schema.timing)
    check_stages(records)
    for node in set(model.schema.stages) & set(model.states):
        if not np.isnan(data.values[node][:, ~model.nodes[node].existence(data.steps)]).all():
            warn_of_absent(node)
    for name, equation in model.equations.items():
        node = equation.node
        if node not in data.values or node in warned:
            continue
        if not (where := records.governed(node, name) & records.free(node)).any():
            continue
        if isinstance(equation.rule, Deterministic):
            known = records.known(equation.parents.values(), records.cells(equation))
            if len(known[0]) < where.sum() or set(equation.parents) & set(model.traits):
                raise ModelError(
                    f"{node!r} is deterministic, but one of its parents is latent or has missing "
                    "cells, and no filled-in value would match it exactly. Give it a little noise."
                )
        elif _Seen.of(data, node, where).check(equation):
            warned.add(node)


def settable(equation: Equation, values: np.ndarray) -> bool:
    """Refuse to set a node to a level that it lacks; warn of another value that it cannot take."""
    if isinstance(equation.rule, Deterministic):
        return True
    impossible = ~equation.space.contains(values)
    family = equation.mechanism.family
    if not len(outside := values[impossible | ~equation.mechanism.holds(values)]):
        return True
    gives = f"values in {equation.space.support}" if impossible.any() else f"no such {family} value"
    words = f"{equation.node!r} cannot be {outside[0]:g}: its mechanism gives {gives}"
    if (impossible.any() and equation.space.support.is_discrete) or family in _UNORDERED:
        raise CausalRLError(f"{words}. Set it to a value that it can take.")
    warn(f"{words}. What follows from that value is an extrapolation.")
    return False


def check_setting(records: Records, node: str, settings: np.ndarray) -> None:
    """`settings` are (person, step), with NaN where the node is left alone."""
    if records.model.nodes[node].kind == "given":
        seen = np.unique(records.data.values[node])
        if np.isin(seen, (0, 1)).all() and settings.flat[0] not in (0, 1):
            raise CausalRLError(
                f"{node!r} cannot be {settings.flat[0]:g}: it is only ever 0 or 1 in the data. Set "
                "it to one of those."
            )
    for equation in records.model.equations_of(node):
        chosen = records.governed(node, equation.name) & ~np.isnan(settings)
        if not settable(equation, np.unique(settings[chosen])):
            break


def check_deterministic(centre: Draws, data: Trajectories) -> None:
    """A deterministic node must give back the data, or its counterfactuals mean nothing."""
    records = Records.of(centre.model, data).derive(centre.parameters, check=True)
    for name, equation in centre.model.equations.items():
        if not isinstance(equation.rule, Deterministic) or equation.node not in data.values:
            continue
        if not len((cells := records.whole(equation))[0]):
            continue
        parents, seen = records.inputs(equation, cells)
        given = equation.replay(centre.parameters, parents, torch.zeros_like(seen)[..., None])
        wrong = ~torch.isclose(given, seen, 1e-5, 1e-5 * float(seen.abs().mean()))[0].numpy()
        if wrong.any():
            raise ModelError(
                f"The mechanism of {name!r} is deterministic, but does not give the recorded value "
                f"for the people {listing(data.ids[np.unique(cells[0][wrong])].tolist(), 3)}. "
                "Correct the formula, or return a distribution."
            )
