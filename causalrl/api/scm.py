"""The structural causal model that a user declares."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd
import torch

from causalrl.api.posterior import Posterior, require_data, require_draws
from causalrl.data import Trajectories
from causalrl.errors import ModelError, listing, warn
from causalrl.evaluation.blind_spots import proxies
from causalrl.inference import known
from causalrl.inference.binding import bind, family_for
from causalrl.inference.fit import Settings, fit
from causalrl.parallel import one_thread
from causalrl.policies.base import Rule
from causalrl.scm.default.family import Override
from causalrl.scm.equation import Mechanism
from causalrl.scm.graph import Graph, standard_dag
from causalrl.scm.model import INITIAL, Model
from causalrl.scm.noise import NoiseRule
from causalrl.scm.panel import Panel
from causalrl.scm.program import Program
from causalrl.scm.specification import Specification, arguments, first_parents
from causalrl.simulation import processes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Neural = Sequence[str] | Mapping[str, Sequence[int]]


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class SCM:
    """A DAG with a Pyro function for each node. Nodes without one get the default mechanism.

    A node named `x_prev` is `x` one step earlier. `latent` nodes are traits that nobody measured,
    one value for each person. Along `permitted` edges, every world passes on the real value.

    For the default mechanisms, `families` overrides a column's type, by name or by the two ends
    of a bounded column. `neural` lists the nodes that get a network as well, or maps them to its
    hidden layers. `additive` restricts the noise to one normal for everyone.
    """

    def __init__(
        self,
        graph: nx.DiGraph,
        *,
        sensitive: str | Sequence[str],
        action: str | None = None,
        reward: str | None = None,
        terminal: str | None = None,
        latent: str | Sequence[str] = (),
        permitted: Iterable[tuple[str, str]] = (),
        families: Mapping[str, Override] | None = None,
        neural: Neural = (),
        additive: bool = False,
    ) -> None:
        dag = nx.freeze(nx.DiGraph(graph)) if isinstance(graph, nx.DiGraph) else graph
        edges: Any = tuple(permitted)
        if any(isinstance(edge, str) for edge in edges):
            raise ModelError("permitted is a list of edges, such as [('sex', 'income')].")
        edges = tuple(map(tuple, edges))
        checked = Graph(dag, _names(sensitive), action, reward, terminal, _names(latent), edges)
        layers = neural if isinstance(neural, Mapping) else dict.fromkeys(_names(neural), (32, 16))
        sizes = {node: tuple(hidden) for node, hidden in layers.items()}
        self._spec = Specification(
            checked, families=dict(families or {}), neural=sizes, additive=additive
        )
        self._data: Trajectories | None = None
        self._program: tuple[Specification, Program] | None = None

    @classmethod
    def default(
        cls,
        data: Trajectories,
        *,
        permitted: Iterable[tuple[str, str]] = (),
        families: Mapping[str, Override] | None = None,
        neural: Neural = (),
        additive: bool = False,
    ) -> SCM:
        """The standard graph: attributes, covariates, time and the last step cause each state."""
        require_data(data)
        schema = data.schema
        scm = cls(
            standard_dag(schema, int(data.lengths.max())),
            sensitive=schema.sensitive,
            action=schema.action,
            reward=schema.reward,
            terminal=schema.terminal,
            permitted=permitted,
            families=families,
            neural=neural,
            additive=additive,
        )
        scm._data = data
        return scm

    @property
    def graph(self) -> nx.DiGraph:
        """A copy of the DAG, to build another model from."""
        return nx.DiGraph(self._spec.graph.dag)

    @property
    def families(self) -> dict[str, str]:
        """The family of each default mechanism. Before a fit, only `SCM.default` knows them all."""
        spec, data = self._spec, self._data
        if data is None:
            return {
                node: name if isinstance(name, str) else "bounded"
                for node, name in spec.families.items()
            }
        model = Model(data.schema, spec.graph)
        nodes = [n for n in (*model.states, *model.outcomes) if n not in spec.mechanisms]
        return {node: family_for(spec, model, data, node).name for node in nodes}

    def _attach(self, function: Mechanism | None, node: str | None, suffix: str) -> Any:
        if function is None:
            return partial(self._attach, node=node, suffix=suffix)
        graph, node = self._spec.graph, node or function.__name__
        if node not in graph.dag:
            raise ModelError(
                f"{node!r} is not in the graph, which has {listing(graph.dag, 30)}. Name the "
                "function after its node, or give node=."
            )
        if node in (*graph.sensitive, graph.action):
            raise ModelError(
                f"{node!r} takes no mechanism: worlds set attributes, and policies actions."
            )
        parents = first_parents(graph.parents(node)) if suffix else graph.parents(node)
        used = arguments(function, node + suffix, parents)
        if not suffix and (unused := [parent for parent in parents if parent not in used]):
            warn(
                f"The mechanism of {node!r} ignores its parent {listing(unused)}. Use it, or "
                "remove the edge."
            )
        self._spec = replace(
            self._spec, mechanisms={**self._spec.mechanisms, node + suffix: function}
        )
        return function

    def mechanism(self, function: Mechanism | None = None, *, node: str | None = None) -> Any:
        """Decorate a function from a node's parents to its distribution, or to its value.

        The function has the node's name, unless `node` gives it. It draws its parameters with
        `pyro.sample`, and gets each parent as a tensor with one number for each row.
        """
        return self._attach(function, node, "")

    def initial(self, function: Mechanism | None = None, *, node: str | None = None) -> Any:
        """Decorate a state's mechanism for the first step, which has no `_prev` parents."""
        return self._attach(function, node, INITIAL)

    def register(self, distribution: type, rule: NoiseRule) -> None:
        """Tell this model how to recover the noise of a class of distribution."""
        if not isinstance(distribution, type) or not isinstance(rule, NoiseRule):
            raise ModelError(
                "register takes a distribution's class, and an instance of a NoiseRule."
            )
        self._spec = replace(self._spec, rules={**self._spec.rules, distribution: rule})

    def fit(
        self,
        data: Trajectories,
        *,
        method: str = "laplace",
        draws: int | None = None,
        chains: int = 4,
        warmup: int = 150,
        steps: int = 600,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Posterior:
        """Infer the parameters by "laplace", "nuts" or "svi", and warn of any sign of trouble.

        `draws` is the total: by default 200, or 800 for NUTS, which shares them among `chains`
        that each take `warmup` steps first. SVI takes `steps` steps. A progress bar shows on long
        work, unless `progress` is False.
        """
        require_data(data)
        total = (800 if method == "nuts" else 200) if draws is None else draws
        spec, settings = self._spec, Settings(method, total, chains, warmup, steps)
        posterior = _fitted(spec, settings, seed, progress, data)
        if not (check := proxies(posterior._fit.draws.model, data)).passed:
            warn(f"{check.finding} {check.advice}")
        return posterior

    def prior(self, data: Trajectories, *, draws: int = 200, seed: int = 0) -> Posterior:
        """Draws from the priors, to simulate before fitting. `data` lend columns and levels."""
        require_data(data)
        require_draws(draws)
        with one_thread():
            return Posterior(known.from_prior(bind(self._spec, data)[0], data, draws, seed), data)

    def given(
        self,
        parameters: Mapping[str, Any] | None = None,
        *,
        levels: Mapping[str, Sequence[Any]] | None = None,
        covariates: str | Sequence[str] = (),
        data: Trajectories | None = None,
        shares: Sequence[float] | None = None,
    ) -> Posterior:
        """The model with known `parameters`, such as `{"pain.carry": 0.5}`, as a single draw.

        Every node needs a mechanism. Give the `levels` of the attributes, the action and any
        labelled state, and name any `covariates`; or give `data` to take the columns from.
        `shares` are the groups' sizes, by default those of the data or else equal.
        """
        if (levels is None) == (data is None):
            raise ModelError(
                "Give either levels, such as {'group': ['a', 'b'], 'dose': [0, 1]}, or data."
            )
        if data is None:
            schema = known.schema_of(self._spec.graph, levels or {}, _names(covariates))
        else:
            require_data(data)
            schema = data.schema
            if shares is None:
                shares = np.bincount(data.world, minlength=schema.worlds).tolist()
        return Posterior(known.from_values(self._spec, schema, parameters or {}, shares), data)

    def model(self, data: Trajectories | None = None, *, observe: bool = True) -> None:
        """The whole Pyro program, for `poutine.trace`, `Predictive`, `NUTS` or an autoguide.

        Each equation's rows are one site, such as `pain` or `pain.initial`. With `observe=False`
        they are drawn given their recorded parents.
        """
        data = self._data if data is None else data
        require_data(data)
        assert data is not None
        if (
            not self._program
            or self._program[0] is not self._spec
            or self._program[1].panel.data is not data
        ):
            with one_thread():
                self._program = self._spec, Program(Panel.of(bind(self._spec, data)[0], data))
        self._program[1](observe)

    def draw(self, ax: Axes | None = None) -> Axes:
        """Plot the DAG."""
        from causalrl.report.plots import dag

        return dag(self._spec.graph, ax=ax)

    def _table(self) -> pd.DataFrame:
        graph, families, rows = self._spec.graph, self.families, {}
        for node in graph.ordered(graph.dag):
            if node != graph.action and (graph.parents(node) or node in graph.latent):
                kind = (
                    "latent"
                    if node in graph.latent
                    else f"default {families.get(node, '')}".strip()
                )
                rows[node] = (
                    "own" if node in self._spec.mechanisms else kind,
                    ", ".join(graph.parents(node)),
                )
        return pd.DataFrame(rows.values(), list(rows), ["mechanism", "parents"])

    def __repr__(self) -> str:
        lines = [
            f"  {row.Index} ({row.mechanism}) <- {row.parents}"
            for row in self._table().itertuples()
        ]
        lines += [
            f"  permitted: {cause} -> {effect}" for cause, effect in self._spec.graph.permitted
        ]
        return "\n".join([f"SCM with sensitive {listing(self._spec.graph.sensitive)}", *lines])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _fitted(
    spec: Specification, settings: Settings, seed: int, progress: bool | None, data: Trajectories
) -> Posterior:
    with one_thread():
        return Posterior(
            fit(spec, data, settings, seed, progress),
            data,
            partial(_fitted, spec, settings, seed, progress),
        )


def process(name: str = "linear", *, delta: float = 1.0) -> Posterior:
    """A benchmark whose equations are known: "linear", "spread" or "root".

    `simulate` gives logged data from it, and an audit against it gives a policy's true figures.
    `delta` is how strongly the group acts on states and rewards.
    """
    if name not in processes.PROCESSES:
        raise ModelError(f"Unknown process {name!r}. Choose from {listing(processes.PROCESSES)}.")
    spec = processes.PROCESSES[name](delta)
    with torch.no_grad():
        truth = known.from_values(spec, known.schema_of(spec.graph, processes.LEVELS), {}, None)
    return Posterior(truth, _care=Rule(processes.logged_care))
