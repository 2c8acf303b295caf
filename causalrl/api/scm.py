"""The structural causal model that a user declares."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import networkx as nx
import pandas as pd
import torch

from causalrl._runtime.parallel import gradients, one_thread
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger
from causalrl.api import processes
from causalrl.api.posterior import Posterior, require, require_data, require_draws
from causalrl.data import Trajectories
from causalrl.data.schema import PREVIOUS
from causalrl.engine.flat_program import Likelihood
from causalrl.engine.generative_program import generate
from causalrl.errors import ModelError, listing, warn
from causalrl.evaluation.checks.proxies import proxies
from causalrl.inference import known
from causalrl.inference.choice import choose
from causalrl.inference.fit import Fit, fit
from causalrl.inference.latent.imputation import Sampler
from causalrl.inference.samples import from_samples
from causalrl.inference.sampling import Sampling
from causalrl.mechanisms.regression.family import family_of
from causalrl.model.graph import Graph, default_dag, with_covariates
from causalrl.model.mechanism import as_mechanism, check_arguments
from causalrl.model.noise.rules import NoiseRule
from causalrl.model.records import Records
from causalrl.model.specification import INITIAL, Override, Specification, When, read_stages

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Neural = Sequence[str] | Mapping[str, Sequence[int]]
_HISTORY = "history"  # The graph's attribute, by which an edited default graph keeps its memory.


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class SCM:
    """A DAG with a Pyro function for each node. Nodes without one get the default mechanism.

    A node named `x_prev` is `x` one step earlier, and `x_prev2` two. `latent` nodes are traits that
    nobody measured, one value for each person. Any other node with no column is derived: its
    mechanism computes it. `stages` maps a node to the only steps at which it exists, counted from
    0. Along `permitted` edges, every world passes on the real value. A covariate with an
    edge to an attribute is a confounder: it may go with the group, which does not move it.

    For the default mechanisms, `families` overrides a column's type, by name or by the two ends
    of a bounded column. `neural` lists the nodes that get a network as well, or maps them to its
    hidden layers. `additive` restricts the noise to one normal for everyone. With `history`, they
    may read summaries of their parents' past. It is on for a graph that came from `SCM.default`.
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
        stages: Mapping[str, int | Iterable[int]] | None = None,
        permitted: Iterable[tuple[str, str]] = (),
        families: Mapping[str, Override] | None = None,
        neural: Neural = (),
        additive: bool = False,
        history: bool | None = None,
    ) -> None:
        dag = nx.freeze(nx.DiGraph(graph)) if isinstance(graph, nx.DiGraph) else graph
        marked = isinstance(dag, nx.DiGraph) and dag.graph.pop(_HISTORY, False)
        edges: Any = tuple(permitted)
        if any(isinstance(edge, str) for edge in edges):
            raise ModelError("permitted is a list of edges, such as [('sex', 'income')].")
        edges = tuple(map(tuple, edges))
        if not isinstance(stages, Mapping | None):
            raise ModelError("stages maps nodes to their steps, such as {'adherence': [1]}.")
        steps = {node: read_stages(node, x) for node, x in (stages or {}).items()}
        checked = Graph(
            dag, _names(sensitive), action, reward, terminal, _names(latent), edges, steps
        )
        layers = neural if isinstance(neural, Mapping) else dict.fromkeys(_names(neural), (32, 16))
        sizes = {node: tuple(hidden) for node, hidden in layers.items()}
        remembers = bool(marked if history is None else history)
        self._spec = Specification(
            checked, {}, {}, dict(families or {}), sizes, additive, remembers
        )
        self._data: Trajectories | None = None
        self._program: tuple[Specification, Likelihood] | None = None

    @classmethod
    def default(
        cls,
        data: Trajectories,
        *,
        confounders: str | Sequence[str] = (),
        affected: str | Sequence[str] = (),
        permitted: Iterable[tuple[str, str]] = (),
        families: Mapping[str, Override] | None = None,
        neural: Neural = (),
        additive: bool = False,
        history: bool = True,
    ) -> SCM:
        """The standard graph: attributes, covariates, time and the last step cause each state.

        With `history`, so do summaries of the earlier steps, where the data support them. Of the
        covariates that go with the group, it moves the `affected` ones, and not the `confounders`.
        """
        require_data(data)
        schema = data.schema
        scm = cls(
            with_covariates(default_dag(data), schema, _names(confounders), _names(affected)),
            sensitive=schema.sensitive,
            action=schema.action,
            reward=schema.reward,
            terminal=schema.terminal,
            permitted=permitted,
            families=families,
            neural=neural,
            additive=additive,
            history=history,
        )
        scm._data = data
        return scm

    @property
    def graph(self) -> nx.DiGraph:
        """A copy of the DAG, to build another model from."""
        return nx.DiGraph(self._spec.graph.dag, **({_HISTORY: True} if self._spec.history else {}))

    @property
    def families(self) -> dict[str, str]:
        """The family of each default mechanism. Before a fit, only `SCM.default` knows them all."""
        spec, data = self._spec, self._data
        if data is None:
            return {
                node: name if isinstance(name, str) else "bounded"
                for node, name in spec.families.items()
            }
        schema, written = data.schema, {node for node, when in spec.mechanisms if when is None}
        outcomes = {schema.reward, schema.terminal} - set(schema.states)
        nodes = (*spec.graph.ordered(schema.states), *spec.graph.ordered(outcomes))
        return {
            node: family_of(schema.columns[node], data.values[node], spec.families.get(node)).name
            for node in nodes
            if node not in written
        }

    def _attach(self, function: Callable[..., Any] | None, node: str | None, when: When) -> Any:
        if function is None:
            return partial(self._attach, node=node, when=when)
        if isinstance(function, type) or not callable(function):
            raise ModelError("A mechanism is a function, or an instance of causalrl.Mechanism.")
        graph, node = self._spec.graph, node or getattr(function, "__name__", "")
        if node not in graph.dag and node != graph.action:
            raise ModelError(
                f"{node!r} is not in the graph, which has {listing(graph.dag, 30)}. Name the "
                "function after its node, or give node=."
            )
        if node in graph.sensitive or node.endswith(PREVIOUS):
            raise ModelError(
                f"{node!r} takes no mechanism: attributes and earlier values are given."
            )
        self._check_place(function, node, when)
        self._spec = replace(
            self._spec, mechanisms={**self._spec.mechanisms, (node, when): function}
        )
        return function

    def _check_place(self, function: Callable[..., Any], node: str, when: When) -> None:
        """What can be told before the data say which parents are lags, or what the action sees."""
        graph, parents = self._spec.graph, self._spec.graph.parents(node)
        others = [x for name, x in self._spec.mechanisms if name == node and isinstance(x, tuple)]
        taken = {stage for stages in others if stages != when for stage in stages}
        if isinstance(when, tuple) and (twice := taken.intersection(when)):
            raise ModelError(
                f"{node!r} already has a mechanism at the stages {listing(sorted(twice))}."
            )
        if parents or node != graph.action:
            offered = [p for p in parents if when != INITIAL or not p.endswith(PREVIOUS)]
            check_arguments(function, f"{node}.{INITIAL}" if when == INITIAL else node, offered)
        used = as_mechanism(function).reads(parents)
        if when is None and (unused := [parent for parent in parents if parent not in used]):
            warn(
                f"The mechanism of {node!r} ignores its parent {listing(unused)}. Use it, or "
                "remove the edge."
            )

    def mechanism(
        self,
        function: Callable[..., Any] | None = None,
        *,
        node: str | None = None,
        stages: int | Iterable[int] | None = None,
    ) -> Any:
        """Decorate a function from a node's parents to its distribution, or to its value.

        The function has the node's name, unless `node` gives it. It draws its parameters with
        `pyro.sample`, and gets each parent as a tensor with one number for each row. It may also be
        a `Mechanism`. With `stages`, it applies at those steps alone.
        """
        return self._attach(
            function, node, None if stages is None else read_stages(node or "a mechanism", stages)
        )

    def initial(
        self, function: Callable[..., Any] | None = None, *, node: str | None = None
    ) -> Any:
        """Decorate a node's mechanism for the first step, and for any other that lacks one of its
        lags. It has no lagged parents."""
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
        effort: float = 1.0,
        progress: bool | None = None,
    ) -> Posterior:
        """Infer the parameters by "laplace", "nuts" or "svi", and warn of any sign of trouble.

        `draws` is the total: by default 200, or 800 for NUTS, which shares them among `chains`
        that each take `warmup` steps first. SVI takes `steps` steps. An `effort` above 1 lifts the
        posterior's `shortcuts`. `progress` turns the bar on or off; by default, long work shows
        one on a terminal or in a notebook.
        """
        require_data(data)
        total = (800 if method == "nuts" else 200) if draws is None else draws
        sampling = Sampling(method, total, chains, warmup, steps)
        refit = partial(_fitted, self._spec, sampling, seed, effort, progress)
        return _posterior(refit(data), data, refit)

    def from_samples(self, samples: Mapping[str, Any], data: Trajectories) -> Posterior:
        """A posterior from your own guide or sampler, run on `scm.model` with these `data`.

        `samples` maps sites to their draws on the first axis, as `Predictive` and
        `MCMC.get_samples` give them. Sites that are not parameters are ignored. The groups' shares,
        the copula and a default mechanism for the action are fitted here.
        """
        require_data(data)
        require(samples, Mapping, "samples", "Give a dict from sites to their draws.")
        with one_thread(), ledger(1) as taken:
            model = self._bound(data).records.model
            found = from_samples(model, samples, data, Sampler, stream(0, Stream.FIT))
        return _posterior(replace(found, shortcuts=taken), data, None)

    def prior(self, data: Trajectories, *, draws: int = 200, seed: int = 0) -> Posterior:
        """Draws from the priors, to simulate before fitting. `data` lend columns and levels."""
        require_data(data)
        require_draws(draws)
        with one_thread():
            model = self._bound(data).records.model
            return Posterior(known.from_prior(model, data, draws, seed), data)

    @one_thread()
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

        Every node but the action needs a mechanism. Give the `levels` of the attributes, the action
        and any labelled state, and name any `covariates`; or give `data` to take the columns from.
        `shares` are the groups' sizes, by default those of the data or else equal.
        """
        if (levels is None) == (data is None):
            raise ModelError(
                "Give either levels, such as {'group': ['a', 'b'], 'dose': [0, 1]}, or data."
            )
        if data is None:
            schema = known.schema_of(self._spec, levels or {}, _names(covariates))
        else:
            require_data(data)
            schema = data.schema
            if shares is None:
                shares = data.group_sizes.tolist()
        return Posterior(known.from_values(self._spec, schema, parameters or {}, shares), data)

    def _bound(self, data: Trajectories | None) -> Likelihood:
        """Pyro calls a program many times, and the defaults need choosing only once."""
        data = self._data if data is None else data
        require_data(data)
        assert data is not None
        kept = self._program
        if not (kept and kept[0] is self._spec and kept[1].records.data is data):
            with one_thread():
                records = Records.of(choose(self._spec, data, Sampler)[0], data)
            kept = self._program = self._spec, Likelihood(records)
        return kept[1]

    def model(self, data: Trajectories | None = None, *, observe: bool = True) -> None:
        """The likelihood as a Pyro program, for `poutine.trace`, `Predictive`, `NUTS` or a guide.

        Each equation's rows are one site, such as `pain` or `pain.initial`. With `observe=False`
        they are drawn given their recorded parents. So `poutine.do` on a recorded node that has
        children is refused: use `program`.
        """
        with gradients(torch.is_grad_enabled()):  # What it keeps must serve later calls too.
            self._bound(data)(observe)

    def program(
        self, data: Trajectories | None = None, *, observe: bool = False
    ) -> dict[str, torch.Tensor]:
        """The generative Pyro program: each node reads what `do` or `condition` gave its parents.

        It has the parameters of `model`, and a site for each node and step, such as `pain[2]`, with
        a value for each person. `data` lend the people's attributes and covariates, and the number
        of steps. With `observe=True`, every recorded cell is observed. It returns each node's
        values, (person, step), with labels as level numbers.
        """
        with gradients(torch.is_grad_enabled()):
            return generate(self._bound(data).records, observe)

    def draw(self, ax: Axes | None = None) -> Axes:
        """Plot the DAG."""
        from causalrl.report.plots import dag

        return dag(self._spec.graph, ax=ax)

    def _table(self) -> pd.DataFrame:
        graph, families, rows = self._spec.graph, self.families, {}
        written = {node for node, when in self._spec.mechanisms if when != INITIAL}
        for node in graph.ordered(graph.dag):
            if graph.parents(node) or node in (*graph.latent, *written):
                kind = "latent" if node in graph.latent else f"default {families.get(node, '')}"
                kind = "attribute" if node in graph.sensitive else kind
                kind = "own" if node in written else kind.strip()
                if node in graph.stages:
                    kind += f", at stages {listing(graph.stages[node])}"
                rows[node] = kind, ", ".join(graph.parents(node))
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


def specification(scm: SCM) -> Specification:
    require(scm, SCM, "model", "Pass the SCM that was fitted.")
    return scm._spec


def _fitted(
    spec: Specification,
    sampling: Sampling,
    seed: int,
    effort: float,
    progress: bool | None,
    data: Trajectories,
) -> Fit:
    rng = stream(seed, Stream.FIT)
    with one_thread(), ledger(effort) as taken:
        model, filled = choose(spec, data, Sampler, progress)
        found = fit(model, data, filled, sampling, Sampler, rng, progress)
    return replace(found, seed=seed, shortcuts=taken)


def _posterior(
    found: Fit, data: Trajectories, refit: Callable[[Trajectories], Fit] | None
) -> Posterior:
    if not (check := proxies(found.centre.model, data)).passed:
        warn(f"{check.finding} {check.advice}")
    return Posterior(found, data, refit)


@one_thread()
def process(name: str = "linear", *, delta: float = 1.0) -> Posterior:
    """A benchmark whose equations are known: "linear", "spread" or "root".

    `simulate` gives logged data from it, and an audit against it gives a policy's true figures.
    `delta` is how strongly the group acts on states and rewards.
    """
    if name not in processes.PROCESSES:
        raise ModelError(f"Unknown process {name!r}. Choose from {listing(processes.PROCESSES)}.")
    spec = processes.PROCESSES[name](delta)
    return Posterior(known.from_values(spec, known.schema_of(spec, processes.LEVELS), {}, None))
