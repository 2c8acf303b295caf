"""The causal graph as the user draws it, and what makes one usable before any data are seen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product

import networkx as nx
import numpy as np

from causalrl.data import Schema, Trajectories
from causalrl.data.schema import PREVIOUS, STAGE, TIME
from causalrl.errors import ModelError, listing

Names = tuple[str, ...]
"""The names of some nodes, in order."""

WHOLE_HISTORY = 3
"""In a trial with at most so many stages, the default graph lets each read all the earlier ones."""
MAX_ENDING_REWARDS = 4  #: check
"""A reward with more values than this at the endings is an amount, and not the kind of ending."""
MIN_ROWS_FOR_ENDING_EDGE = 6  #: check
"""The rewards needed, with an ending and without, to see whether an ending moves the reward."""


@dataclass(frozen=True)
class Graph:
    """A DAG over one step, in which `x_prev` is `x` one step earlier and `x_prev2` two."""

    dag: nx.DiGraph
    sensitive: Names
    action: str | None = None
    reward: str | None = None
    terminal: str | None = None
    latent: Names = ()
    permitted: tuple[tuple[str, str], ...] = ()
    """The edges along which every world passes on the factual value: a path-specific effect."""
    stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The only steps at which these nodes exist."""

    def __post_init__(self) -> None:
        dag = self.dag
        if not isinstance(dag, nx.DiGraph):
            raise ModelError(
                "The graph must be a networkx.DiGraph, with edges from cause to effect."
            )
        odd = [node for node in dag if not isinstance(node, str)]
        if odd:
            raise ModelError(f"Nodes are named by text, as columns are; {listing(odd)} is not.")
        if not nx.is_directed_acyclic_graph(dag):
            cycle = [cause for cause, _ in nx.find_cycle(dag)]
            raise ModelError(
                f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. For an effect that "
                f"takes a step, use the earlier value as the cause, such as '{cycle[0]}_prev'."
            )
        if not self.sensitive:
            raise ModelError("Name at least one sensitive attribute.")
        for node in [*self.sensitive, *self.latent, self.reward, self.terminal, *self.stages]:
            if node is not None and node not in dag:
                raise ModelError(f"{node!r} is not in the graph, which has {listing(dag, 30)}.")
        for node in dag:
            if node == TIME or node.endswith(PREVIOUS):
                self.refuse_parents(node)
        for node in self.confounders:
            if self.parents(node) or node in (*self.sensitive, *self.latent):
                raise _no_confounder(node)
        for name in self.latent:
            if name.endswith(PREVIOUS):
                raise drifting(name.removesuffix(PREVIOUS))
        taken = [name for name in self.latent if name in self.sensitive]
        if taken:
            raise ModelError(f"{listing(taken)} is given, so it cannot be declared latent.")
        hidden = [node for node in self.parents(self.action) if node in self.latent]
        if hidden:
            raise ModelError(
                f"The latent trait {listing(hidden)} cannot cause the action {self.action!r}: "
                "actions are taken to depend only on what was recorded. To see what a hidden cause "
                "could do, remove the edge and use the audit's confounding_sensitivity."
            )
        for edge in self.permitted:
            if len(edge) != 2 or not dag.has_edge(*edge):
                raise ModelError(f"The permitted edge {edge!r} is not an edge of the graph.")

    def parents(self, node: str | None) -> Names:
        """A node's direct causes, in sorted order. One that is not in the graph has none."""
        return tuple(sorted(self.dag.predecessors(node))) if node in self.dag else ()

    @property
    def confounders(self) -> Names:
        """The covariates that may go with the group, and that it does not cause."""
        return tuple(sorted({node for name in self.sensitive for node in self.parents(name)}))

    @property
    def reward_causes_ending(self) -> bool:
        """Whether an edge leads from the reward to the terminal node."""
        return self.reward in self.parents(self.terminal)

    def refuse_parents(self, node: str) -> None:
        """Refuse any edge into the clock or into an earlier value."""
        if self.parents(node):
            raise ModelError(
                f"{node!r} cannot have a parent, but {listing(self.parents(node))} points to "
                "it. Time and earlier values are given; remove the edge."
            )

    def ordered(self, nodes: Iterable[str | None]) -> Names:
        """The nodes, causes first, in an order that does not depend on how the graph was typed."""
        wanted = set(nodes)
        return tuple(n for n in nx.lexicographical_topological_sort(self.dag) if n in wanted)

    def check_roles(self, schema: Schema) -> None:
        """Refuse a graph that gives the columns other roles than the data do."""
        if set(self.sensitive) != set(schema.sensitive):
            raise ModelError(
                f"The model's sensitive attributes are {listing(self.sensitive)} but the data's "
                f"are {listing(schema.sensitive)}. Name the same in both."
            )
        for role in ("action", "reward", "terminal"):
            ours = getattr(self, role)
            theirs = getattr(schema, role)
            # A graph may leave out the action, the reward, or a terminal flag that reading made.
            optional = role != "terminal" or theirs in schema.made
            if ours != theirs and (ours or not optional):
                raise ModelError(
                    f"The model has {role}={ours!r} but the data have {role}={theirs!r}. "
                    "Name the same in both."
                )
        absent = [state for state in schema.states if state not in self.dag]
        if absent:
            raise ModelError(
                f"The state {listing(absent)} is not in the graph, so it has no counterfactual. "
                "Add it to the graph, or leave it out of `states`."
            )
        seen = [node for node in self.latent if node in schema.columns]
        if seen:
            raise ModelError(f"{listing(seen)} is declared latent but has a column.")
        for node in set(self.confounders) - set(schema.baseline):
            raise _no_confounder(node)
        _check_names(schema)


def _no_confounder(name: str) -> ModelError:
    """The error for a cause of an attribute that cannot be a confounder."""
    return ModelError(
        f"{name!r} points to a sensitive attribute, and only a confounder may: a recorded "
        "covariate, or the site, with no causes of its own. Remove that edge, or those into it."
    )


def drifting(name: str) -> ModelError:
    """The error for an unmeasured node that has earlier values."""
    return ModelError(
        f"{name!r} has no column and yet has earlier values, but something that nobody measured "
        "cannot change over time here. For noise that is correlated over time, remove it and its "
        "lags, and pass history=True so that default mechanisms read the past; a mechanism of your "
        "own can read longer lags, such as x_prev2. For a trait that is fixed for each person, "
        f"remove its lags and pass latent=[{name!r}]. If it is computed from other nodes, write "
        "its mechanism, which returns a tensor."
    )


def _check_names(schema: Schema) -> None:
    """Refuse a column whose name means something else in a graph."""
    taken = [name for name in schema.columns if name in (TIME, STAGE) or name.endswith(PREVIOUS)]
    if taken:
        raise ModelError(
            f"Rename the column {listing(taken)}: in a graph, 'time' is the clock and a name "
            "that ends in '_prev' is an earlier value."
        )


def lagged(name: str, lag: int) -> str:
    """What a graph calls a node's value so many steps earlier: `x`, `x_prev`, `x_prev2`."""
    return f"{name}{PREVIOUS}{lag if lag > 1 else ''}" if lag else name


# The default graph.


def _rewards_by_ending(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """The known rewards of the steps that ended the process, and of those that did not."""
    rewards = data.known[str(data.schema.reward)]
    known = data.decisions & ~np.isnan(rewards)
    return rewards[known & data.ends], rewards[known & ~data.ends]


def reward_tells_ending(data: Trajectories) -> bool:
    """Whether there are several kinds of ending, each marked by a reward that it alone has."""
    schema = data.schema
    if not schema.terminal or schema.reward not in schema.events or schema.endings or schema.final:
        return False
    ended, going_on = map(np.unique, _rewards_by_ending(data))
    distinct = len(going_on) == 1 and going_on[0] not in ended
    return distinct and 2 <= len(ended) <= MAX_ENDING_REWARDS and data.horizon > 1


def default_dag(data: Trajectories) -> nx.DiGraph:
    """The standard graph, in which an ending also causes the reward if it plainly moves that.

    A penalty for death would otherwise be noise of an odd shape, whose mean a regression misses.
    Where the reward tells the kind of ending, it comes first instead, so that each kind has a
    hazard of its own: no one regression is high both for the dying and for the cured.
    """
    schema = data.schema
    dag = standard_dag(data)
    if reward_tells_ending(data):
        dag.remove_node(schema.terminal)
        dag.add_edge(schema.reward, schema.terminal)
    elif schema.terminal and schema.reward in schema.events and not schema.payoffs:
        ended, going_on = _rewards_by_ending(data)
        enough = min(len(ended), len(going_on)) >= MIN_ROWS_FOR_ENDING_EDGE
        if enough and abs(ended.mean() - going_on.mean()) > going_on.std():
            dag.add_edge(schema.terminal, schema.reward)
    return dag


def with_covariates(
    dag: nx.DiGraph, schema: Schema, confounders: Names, affected: Names
) -> nx.DiGraph:
    """With edges to the attributes from the `confounders`, and from both to the `affected`."""
    held = schema.baseline[len(schema.sensitive) :]
    for keyword, names, known in (
        ("confounders", confounders, held),
        ("affected", affected, schema.covariates),
    ):
        odd = [name for name in names if name not in known]
        if odd:
            raise ModelError(
                f"{keyword} names {listing(odd)}, which is not a covariate. The data have "
                f"{listing(known, 30) or 'none'}; name others with covariates= when reading."
            )
    both = [name for name in confounders if name in affected]
    if both:
        raise ModelError(f"{listing(both)} is either a confounder or affected. Name it once.")
    dag.add_edges_from(product(confounders, schema.sensitive))
    dag.add_edges_from(product((*schema.sensitive, *confounders), affected))
    return dag


def standard_dag(data: Trajectories) -> nx.DiGraph:
    """The graph of a Markov decision process, with the baseline and the clock as further causes.

    Every state depends on the whole step before, and every outcome on the whole step. In a trial
    of two or three stages, they depend on all the steps before.
    """
    schema = data.schema
    _check_names(schema)
    steps = data.lengths.max()
    # Two steps have an equation each, so only a calendar says more than the step does.
    clock = [TIME] if steps > 2 or np.ptp(data.start) else []
    horizon = schema.horizon or 0
    whole_history = (schema.finite or schema.stages) and horizon <= WHOLE_HISTORY
    lags = range(1, horizon) if whole_history else ()
    now = [*filter(None, (*schema.states, schema.action))]
    past = [lagged(name, lag) for lag, name in product(lags, now) if name not in schema.constants]
    last = [lagged(name, 1) for name in now if steps > 1]
    before = *schema.baseline, *past, *last

    causes = dict.fromkeys(schema.states, (*before, *clock, *schema.timing))
    outcomes = (name for name in schema.events if name != schema.action)
    causes |= dict.fromkeys(outcomes, (*schema.baseline, *now, *past, *clock))
    causes |= dict.fromkeys(schema.timing, before)
    return nx.DiGraph((cause, node) for node in causes for cause in causes[node])
