"""Checking that recorded values, and values that are set, are ones that the model could give.

A value is impossible if it lies outside its equation's support. It is a stray if it only lies
outside a family that a default mechanism chose from a sample, as a first negative value does.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from causalrl.constants.checks import MIN_REFUSED_STRAY_SHARE, MIN_REFUSED_STRAYS
from causalrl.data import Trajectories
from causalrl.data.trajectories import warn_of_absent
from causalrl.errors import CausalRLError, DataError, ModelError, listing, warn
from causalrl.model.equation import Equation, sources
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Phase
from causalrl.model.records import Records

_UNORDERED = "binary", "categorical"
"""The families in which no value is near another."""


@dataclass(frozen=True)
class _Seen:
    """Some recorded values of one node, (row,), and whose each is."""

    node: str
    values: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(cls, data: Trajectories, node: str, where: np.ndarray) -> _Seen:
        """The values that are not blank, within a mask that is (person, step)."""
        values = np.where(where, data.values[node].reshape(len(data), -1), np.nan)
        known = ~np.isnan(values)
        return cls(node, values[known], data.ids.repeat(known.sum(1)))

    def said(self, rows: Any = ...) -> str:
        """The values in these rows, and whose they are, to begin a message with."""
        people = [x for x in dict.fromkeys(self.ids[rows].tolist()) if x is not None]
        whose = f" for the people {listing(people, 3)}" if people else ""
        return f"{self.node!r} is {listing(np.unique(self.values[rows]).tolist(), 3)}{whose}"

    def check_absent(self, model: Model) -> None:
        """Warn of the values, which are from stages where the node does not exist.

        They are refused if it was the graph that gave the node its stages.
        """
        if not len(self.values):
            return
        if self.node in model.graph.stages:
            raise DataError(
                f"{self.said()} outside its stages ({listing(model.graph.stages[self.node])}). "
                "Leave those cells blank, or give it more stages. An outcome has the stage of the "
                "decision that it follows."
            )
        warn_of_absent(self.node)

    def refuse_impossible(self, equation: Equation) -> None:
        """Refuse values outside the equation's support."""
        impossible = ~equation.space.contains(self.values)
        if impossible.any():
            raise DataError(
                f"{self.said(impossible)}, which its mechanism cannot give "
                f"({equation.space.support}). Correct the data, or choose a distribution that "
                "allows it."
            )

    def check(self, equation: Equation, *, served: bool = False) -> bool:
        """Refuse impossible values, and many strays. Warn of a few, and say whether it did.

        Rows that are `served` each get an answer of their own, whatever the others hold.
        """
        self.refuse_impossible(equation)
        strays = ~equation.mechanism.holds(self.values)
        if not strays.any():
            return False
        outside = f"outside the {equation.mechanism.family} family that it was fitted with"
        refit = f"refit with families={{{self.node!r}: 'real'}} or another wide enough"
        problem = f"{self.said(strays)}, {outside}."
        if served:
            if equation.mechanism.family in _UNORDERED:
                raise DataError(
                    f"{problem} If it means missing, leave it blank. If it is real, say so with "
                    f"real={self.node!r}."
                )
            problem = f"{self.node!r} has a value {outside}."
        elif strays.sum() >= max(MIN_REFUSED_STRAYS, MIN_REFUSED_STRAY_SHARE * len(strays)):
            raise DataError(
                f"{problem} With {strays.mean():.0%} of its values outside, counterfactuals would "
                f"be wrong. Correct them, or {refit}."
            )
        warn(f"{problem} Its noise is read from the nearest value inside. To avoid that, {refit}.")
        return True


def refuse_impossible(equation: Equation, data: Trajectories, where: np.ndarray) -> None:
    """Refuse recorded values outside an equation's support, within a mask, (person, step)."""
    _Seen.of(data, equation.node, where).refuse_impossible(equation)


def check_stages(records: Records) -> None:
    """Refuse values that were recorded outside the stages that the graph gives their node."""
    data = records.data
    model = records.model
    for node in model.graph.stages:
        if node in data.values:
            absent = data.followed & ~model.nodes[node].existence(data.steps)
            if node in model.outcomes:  # No reward, or no ending, may also be written as 0.
                absent &= data.values[node] != 0
            _Seen.of(data, node, absent).check_absent(model)


def check_step(model: Model, step: int, ids: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
    """As `check_records`, for the values, (person,), that a policy is served at one step."""
    for name, given in values.items():
        known = ~np.isnan(given)
        seen = _Seen(name, given[known], ids[known])
        equation = model.equation(name, step)
        if not model.nodes[name].exists(step):
            seen.check_absent(model)
        elif equation and name not in model.schema.timing:
            seen.check(equation, served=True)


def _check_dropout(records: Records) -> None:
    """Refuse a cause of dropout that those who left do not have, as it would tell who they are."""
    for node in records.model.dropout:
        left = records.data.dropouts == 1
        for name, (source, lag) in records.model.nodes[node].parents.items():
            late = not lag and records.model.nodes[source].phase > Phase.STATE
            if late and (left & ~records.data.decisions).any():
                raise ModelError(
                    f"{name!r} cannot cause {node!r} here: some people's last row holds states "
                    f"alone, so they left with no {name!r}. Use '{name}_prev'."
                )


def check_records(model: Model, data: Trajectories) -> None:
    """Refuse, or warn of, recorded values that their equations could not have given."""
    records = Records.of(model, data)
    check_stages(records)
    for node in model.states:
        _Seen.of(data, node, ~model.nodes[node].existence(data.steps)).check_absent(model)
    _check_dropout(records)
    done = set(model.schema.timing)
    for equation in model.equations.values():
        node = equation.node
        if node not in data.values or node in done:
            continue
        where = records.described(equation)
        if not where.any():
            continue
        if equation.deterministic:
            known, _ = records.known(equation.parents.values(), records.cells(equation))
            if len(known) < where.sum() or sources([equation]) & set(model.latent):
                raise ModelError(
                    f"{node!r} is deterministic, but one of its parents is latent or has missing "
                    "cells, and no filled-in value would match it exactly. Give it a little noise."
                )
        elif _Seen.of(data, node, where).check(equation):
            done.add(node)  # One warning for a node is enough.


def settable(equation: Equation, values: np.ndarray) -> bool:
    """Whether an intervention's values, (row,), are all ones that the node can take.

    A level that it lacks is refused, and any other value that it cannot take is warned of.
    """
    if equation.deterministic:
        return True
    family = equation.mechanism.family
    possible = equation.space.contains(values)
    fine = possible & equation.mechanism.holds(values)
    if not fine.all():
        gives = (
            f"no such {family} value" if possible.all() else f"values in {equation.space.support}"
        )
        problem = f"{equation.node!r} cannot be {values[~fine][0]:g}: its mechanism gives {gives}."
        if family in _UNORDERED or (not possible.all() and equation.space.support.is_discrete):
            raise CausalRLError(f"{problem} Set it to a value that it can take.")
        warn(f"{problem} What follows from that value is an extrapolation.")
    return fine.all()


def check_setting(records: Records, node: str, settings: np.ndarray) -> None:
    """Check an intervention on a node: (person, step), with NaN where the node is left alone."""
    binary = records.model.nodes[node].kind == "given" and set(records.data.values[node]) <= {0, 1}
    if binary and settings.flat[0] not in (0, 1):
        raise CausalRLError(
            f"{node!r} cannot be {settings.flat[0]:g}: it is only ever 0 or 1 in the data. Set "
            "it to one of those."
        )
    for equation in records.model.equations_of(node):
        chosen = records.governed(node, equation.name) & ~np.isnan(settings)
        if not settable(equation, np.unique(settings[chosen])):
            break


def check_deterministic(estimate: Draws, data: Trajectories) -> None:
    """A deterministic node must give back the data, or its counterfactuals mean nothing."""
    records = Records.of(estimate.model, data).derive(estimate.parameters, check=True)
    for equation in estimate.model.equations.values():
        if not equation.deterministic or equation.node not in data.values:
            continue
        person, _ = cells = records.whole(equation)
        if not len(person):
            continue
        parents, seen = records.inputs(equation, cells)
        given = equation.replay(estimate.parameters, parents, 0 * seen[..., None])
        wrong = ~torch.isclose(given, seen, 1e-5, 1e-5 * float(seen.abs().mean()))[0].numpy()
        if wrong.any():
            raise ModelError(
                f"The mechanism of {equation.name!r} is deterministic, but does not give the "
                "recorded value for the people "
                f"{listing(data.ids[np.unique(person[wrong])].tolist(), 3)}. "
                "Correct the formula, or return a distribution."
            )
