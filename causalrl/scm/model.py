"""A graph with an equation for every node, and draws of its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from causalrl.data import Schema
from causalrl.scm.equation import Equation
from causalrl.scm.graph import TIME, Graph

INITIAL = ".initial"


@dataclass(frozen=True)
class Model:
    """An SCM bound to the columns and levels of a data set."""

    schema: Schema
    graph: Graph
    equations: Mapping[str, Equation] = field(default_factory=dict)

    @cached_property
    def baseline(self) -> tuple[str, ...]:
        """Per-person nodes with an equation: latent traits, and covariates that have causes."""
        dag = self.graph.dag
        caused = [c for c in self.schema.covariates if c in dag and self.graph.parents(c)]
        return self.graph.ordered([*caused, *self.graph.latent])

    @cached_property
    def fixed(self) -> tuple[str, ...]:
        """Covariates that are taken as given, in every world."""
        return tuple(name for name in self.schema.covariates if name not in self.baseline)

    @cached_property
    def unaffected(self) -> tuple[str, ...]:
        """Covariates that no attribute causes, whether or not something else does."""
        dag = self.graph.dag
        affected = {node for name in self.graph.sensitive for node in nx.descendants(dag, name)}
        return tuple(name for name in self.schema.covariates if name not in affected)

    @cached_property
    def states(self) -> tuple[str, ...]:
        return self.graph.ordered(self.schema.states)

    @cached_property
    def outcomes(self) -> tuple[str, ...]:
        """What follows the action: the reward, unless it is a state, and termination."""
        named = {self.schema.reward, self.schema.terminal} - set(self.schema.states)
        return self.graph.ordered(named)

    @property
    def has_reward(self) -> bool:
        return self.schema.reward in (*self.states, *self.outcomes)

    @property
    def uses_time(self) -> bool:
        return any(TIME in equation.parents for equation in self.equations.values())

    def equation(self, node: str, first: bool) -> Equation:
        initial = self.equations.get(node + INITIAL) if first else None
        return initial or self.equations[node]


@dataclass(frozen=True)
class Draws:
    """A model with one or more values of its parameters, on the first axis of each."""

    model: Model
    parameters: Mapping[str, Tensor]
    shares: np.ndarray
    """The population's share of each group: (draw, world)."""
    copula: np.ndarray
    """Correlation of the states' noises, at the first step and at later ones: (2, state, state)."""

    def __len__(self) -> int:
        return len(self.shares)

    def take(self, positions: np.ndarray | slice) -> Draws:
        parameters = {site: values[positions] for site, values in self.parameters.items()}
        return replace(self, parameters=parameters, shares=self.shares[positions])

    def fresh(
        self, nodes: tuple[str, ...], first: bool, shape: tuple[int, ...], rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """Independent standard normal noise for these nodes."""
        widths = {node: self.model.equation(node, first).rule.width for node in nodes}
        return {
            node: torch.from_numpy(rng.standard_normal((*shape, width)))
            for node, width in widths.items()
        }

    def correlated(self, noise: Mapping[str, Tensor], first: bool) -> dict[str, Tensor]:
        """Independent noise for the states, given the correlation that they have in people."""
        states = self.model.states
        if len(states) == 1:
            return dict(noise)
        root = torch.from_numpy(np.linalg.cholesky(self.copula[0 if first else 1]))
        mixed = torch.stack([noise[state][..., 0] for state in states], -1) @ root.T
        return {
            state: torch.cat([mixed[..., k, None], noise[state][..., 1:]], -1)
            for k, state in enumerate(states)
        }


def independent(model: Model) -> np.ndarray:
    """The copula of states whose noises are unrelated."""
    return np.stack([np.eye(len(model.states))] * 2)
