"""The structural causal model that a user declares."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import networkx as nx
import torch

from causalrl._runtime.shortcuts import ledger
from causalrl._runtime.torch_state import gradients, one_thread
from causalrl.api.description import describe
from causalrl.api.posterior import Posterior, require, require_data, require_draws
from causalrl.constants.priors import DEFAULT_HIDDEN_LAYERS
from causalrl.data import Trajectories
from causalrl.data.schema import PREVIOUS, joint_action
from causalrl.engine.flat_program import Likelihood
from causalrl.engine.generative_program import generate
from causalrl.errors import ModelError, listing, warn
from causalrl.evaluation.checks.proxies import proxies
from causalrl.inference import known
from causalrl.inference.fit import Fit, choose, fit
from causalrl.inference.options import Sampling
from causalrl.mechanisms.default_graph import default_dag, with_covariates
from causalrl.mechanisms.regression.family import family_of
from causalrl.model.graph import Graph
from causalrl.model.mechanism import as_mechanism, check_arguments, members
from causalrl.model.noise.rules import NoiseRule
from causalrl.model.records import Records
from causalrl.model.specification import INITIAL, Override, Specification, When, read_stages

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Neural = Sequence[str] | Mapping[str, Sequence[int]]
Nodes = str | Sequence[str] | None
_HISTORY = "history"
"""The graph's attribute, by which an edited default graph keeps its summaries of the past."""


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class SCM:
    """A DAG with a Pyro function for each node. Nodes without one get the default mechanism.

    A node named `x_prev` is `x` one step earlier, and `x_prev2` two. `latent` nodes are those that
    nobody measured: a trait if it has neither lags nor causes that change, and otherwise a state.
    The node `dropout` is 1 if follow-up stops after a step. Any other node with no column is
    derived: its mechanism computes it. `stages` maps a node to its only steps, counted from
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
        action: str | Sequence[str] | None = None,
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
        marked = False
        if isinstance(graph, nx.DiGraph):
            graph = nx.freeze(nx.DiGraph(graph))
            marked = graph.graph.pop(_HISTORY, False)
        edges: Any = tuple(permitted)
        if any(isinstance(edge, str) for edge in edges):
            raise ModelError("permitted is a list of edges, such as [('sex', 'income')].")
        if not isinstance(stages, Mapping | None):
            raise ModelError("stages maps nodes to their steps, such as {'adherence': [1]}.")
        edges = tuple(map(tuple, edges))
        steps = {node: read_stages(node, x) for node, x in (stages or {}).items()}
        if not isinstance(neural, Mapping):
            neural = dict.fromkeys(_names(neural), DEFAULT_HIDDEN_LAYERS)
        actions = _names(action or ())
        roles = _names(sensitive), joint_action(actions) or None, reward, terminal, _names(latent)
        self._spec = Specification(
            Graph(graph, *roles, edges, steps, actions if len(actions) > 1 else ()),
            families=dict(families or {}),
            neural={node: tuple(layers) for node, layers in neural.items()},
            additive=additive,
            history=bool(marked if history is None else history),
        )
        self._data: Trajectories | None = None
        self._likelihood: Likelihood | None = None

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
        affected = _names(affected)
        scm = cls(
            with_covariates(default_dag(data, affected), schema, _names(confounders), affected),
            sensitive=schema.sensitive,
            action=schema.action_names,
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
        spec = self._spec
        data = self._data
        if data is None:
            return {
                node: name if isinstance(name, str) else "bounded"
                for node, name in spec.families.items()
            }
        schema = data.schema
        outcomes = {schema.reward, schema.terminal} - set(schema.states)
        return {
            node: family_of(schema.columns[node], data.values[node], spec.families.get(node)).name
            for node in (*spec.graph.ordered(schema.states), *spec.graph.ordered(outcomes))
            if (node, None) not in spec.mechanisms
        }

    def _attach(self, function: Callable[..., Any] | None, node: Nodes, when: When) -> Any:
        """Give one node or several a mechanism, after those checks that need no data."""
        if function is None:
            return partial(self._attach, node=node, when=when)
        if isinstance(function, type) or not callable(function):
            raise ModelError("A mechanism is a function, or an instance of causalrl.Mechanism.")
        nodes = _names(node or getattr(function, "__name__", ""))
        title = ",".join(map(str, nodes))
        if len(set(nodes)) < len(nodes):
            raise ModelError(f"node={node!r} names a node twice.")
        for name in nodes:
            self._check_place(name, when)
        graph = self._spec.graph
        graph.ordered(nodes, [nodes])
        parents = sorted({parent for name in nodes for parent in graph.parents(name)})
        # Only the data can say which other parents are lags, or what an action without edges sees.
        if parents or title != graph.action:
            offered = [p for p in parents if when != INITIAL or not p.endswith(PREVIOUS)]
            check_arguments(function, f"{title}.{INITIAL}" if when == INITIAL else title, offered)
        used = as_mechanism(function).reads(parents)
        unused = [parent for parent in parents if parent not in used]
        if unused and when is None:
            warn(
                f"The mechanism of {title!r} ignores its parent {listing(unused)}. Use it, or "
                "remove the edge."
            )
        each = members(function, nodes, title) if len(nodes) > 1 else {title: function}
        written = {(name, when): mechanism for name, mechanism in each.items()}
        self._spec = replace(self._spec, mechanisms={**self._spec.mechanisms, **written})
        self._likelihood = None
        return function

    def _check_place(self, node: str, when: When) -> None:
        """Refuse a node that takes no mechanism, or that has one at some of these stages."""
        graph = self._spec.graph
        mechanisms = self._spec.mechanisms
        if node not in graph.dag and node != graph.action:
            raise ModelError(
                f"{node!r} is not in the graph, which has {listing(graph.dag, 30)}. Name the "
                "function after its node, or give node=."
            )
        if node in graph.sensitive or node.endswith(PREVIOUS):
            raise ModelError(
                f"{node!r} takes no mechanism: attributes and earlier values are given."
            )
        if isinstance(when, tuple):
            others = [
                x for name, x in mechanisms if name == node and x not in (when, None, INITIAL)
            ]
            twice = set(when) & set().union(*others)
            if twice:
                raise ModelError(
                    f"{node!r} already has a mechanism at the stages {listing(sorted(twice))}."
                )

    def mechanism(
        self,
        function: Callable[..., Any] | None = None,
        *,
        node: Nodes = None,
        stages: int | Iterable[int] | None = None,
    ) -> Any:
        """Decorate a function from a node's parents to its distribution, or to its value.

        The function has the node's name, unless `node` gives it. It draws its parameters with
        `pyro.sample`, and gets each parent as a tensor with one number for each row. It may also be
        a `Mechanism`. With `stages`, it applies at those steps alone. With several nodes, as in
        `node=("x", "y")`, it gets the parents of all and returns one distribution of them, in that
        order.
        """
        return self._attach(
            function,
            node,
            None if stages is None else read_stages(str(node or "a mechanism"), stages),
        )

    def initial(self, function: Callable[..., Any] | None = None, *, node: Nodes = None) -> Any:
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
        self._likelihood = None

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
        if draws is None:
            draws = 800 if method == "nuts" else 200
        sampling = Sampling(draws, method, chains, warmup, steps, seed, effort, progress)
        refit = partial(fit, self._spec, sampling)
        return _posterior(refit(data), data, refit)

    def from_samples(self, samples: Mapping[str, Any], data: Trajectories) -> Posterior:
        """A posterior from your own guide or sampler, run on `scm.model` with these `data`.

        `samples` maps sites to their draws on the first axis, as `Predictive` and
        `MCMC.get_samples` give them. Sites that are not parameters are ignored. The groups' shares,
        the copula and a default mechanism for the action are fitted here.
        """
        require_data(data)
        require(samples, Mapping, "samples", "Give a dict from sites to their draws.")
        with one_thread(), ledger(1) as shortcuts:
            fitted = known.from_samples(self._bound(data).records, samples)
        return _posterior(replace(fitted, shortcuts=shortcuts), data)

    def prior(self, data: Trajectories, *, draws: int = 200, seed: int = 0) -> Posterior:
        """Draws from the priors, to simulate before fitting. `data` lend columns and levels."""
        require_data(data)
        require_draws(draws)
        with one_thread():
            return Posterior(known.from_prior(self._bound(data).records, draws, seed), data)

    @one_thread()
    def given(
        self,
        parameters: Mapping[str, Any] | None = None,
        *,
        levels: Mapping[str, Sequence[Any]] | None = None,
        covariates: str | Sequence[str] = (),
        numeric: str | Sequence[str] = (),
        data: Trajectories | None = None,
        shares: Sequence[float] | None = None,
    ) -> Posterior:
        """The model with known `parameters`, such as `{"pain.carry": 0.5}`, as a single draw.

        Every node but the action needs a mechanism. Give the `levels` of the attributes, the action
        and any labelled state, and name any `covariates`; or give `data` to take the columns from.
        Those of a `numeric` action or attribute are its candidate doses, or the values to compare.
        `shares` are the groups' sizes, by default those of the data or else equal.
        """
        if (levels is None) == (data is None):
            raise ModelError(
                "Give either levels, such as {'group': ['a', 'b'], 'dose': [0, 1]}, or data."
            )
        if data is None:
            schema = known.schema_of(self._spec, levels or {}, _names(covariates), _names(numeric))
        else:
            require_data(data)
            schema = data.schema
            if shares is None:
                shares = data.group_sizes.tolist()
        return Posterior(known.from_values(self._spec, schema, parameters or {}, shares), data)

    def _bound(self, data: Trajectories | None) -> Likelihood:
        """The model for these data, or its own. It is kept, as Pyro calls a program many times."""
        data = self._data if data is None else data
        require_data(data)
        assert data is not None
        if not (self._likelihood and self._likelihood.records.data is data):
            with one_thread():
                records = Records.of(choose(self._spec, data)[0], data)
            self._likelihood = Likelihood(records)
        return self._likelihood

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

    def __repr__(self) -> str:
        return describe(self._spec, self.families)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def specification(scm: SCM) -> Specification:
    """What the user has declared in this SCM."""
    require(scm, SCM, "model", "Pass the SCM that was fitted.")
    return scm._spec


def _posterior(
    fitted: Fit, data: Trajectories, refit: Callable[..., Fit] | None = None
) -> Posterior:
    """The fit as the user gets it, with a warning if a covariate may stand in for the group."""
    check = proxies(fitted.posterior_mean.model, data)
    if not check.passed:
        warn(f"{check.finding} {check.advice}")
    return Posterior(fitted, data, refit)
