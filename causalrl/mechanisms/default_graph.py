"""The graph of `SCM.default`."""

from __future__ import annotations

from itertools import product

import networkx as nx
import numpy as np

from causalrl.constants.checks import MAX_ENDING_REWARDS, MIN_ROWS_FOR_ENDING_EDGE
from causalrl.constants.work import MAX_WHOLE_HISTORY_STAGES
from causalrl.data import Schema, Trajectories
from causalrl.data.schema import TIME
from causalrl.errors import ModelError, listing
from causalrl.model.graph import Names, check_names, lagged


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


def default_dag(data: Trajectories, affected: Names = ()) -> nx.DiGraph:
    """The standard graph, in which an ending also causes the reward if it plainly moves that.

    A penalty for death would otherwise be noise of an odd shape, whose mean a regression misses.
    Where the reward tells the kind of ending, it comes first instead, so that each kind has a
    hazard of its own: no one regression is high both for the dying and for the cured.
    """
    schema = data.schema
    dag = standard_dag(data, affected)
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


def standard_dag(data: Trajectories, affected: Names = ()) -> nx.DiGraph:
    """The graph of a Markov decision process, with the baseline and the clock as further causes.

    Every state depends on the whole step before, and every outcome on the whole step. In a trial
    of two or three stages, they depend on all the steps before. The context follows only its own
    past and the baseline, less the covariates that are `affected` by the group. It comes before the
    step's states, and a recorded score after them.
    """
    schema = data.schema
    check_names(schema)
    steps = data.lengths.max()
    # Two steps have an equation each, so only a calendar says more than the step does.
    clock = [TIME] if steps > 2 or np.ptp(data.start) else []
    horizon = schema.horizon or 0
    whole_history = (schema.finite or schema.stages) and horizon <= MAX_WHOLE_HISTORY_STAGES
    lags = range(1, horizon) if whole_history else ()
    now = *schema.states, *schema.action_names
    past = [lagged(name, lag) for lag, name in product(lags, now) if name not in schema.constants]
    last = [lagged(name, 1) for name in now if steps > 1]
    before = *schema.baseline, *past, *last

    causes = dict.fromkeys(schema.states, (*before, *clock, *schema.timing))
    outcomes = (name for name in schema.events if name != schema.action)
    causes |= dict.fromkeys(outcomes, (*schema.baseline, *now, *past, *clock))
    causes |= dict.fromkeys(schema.timing, before)
    held_columns = [name for name in schema.baseline if name not in affected]
    earlier_context = [lagged(name, 1) for name in schema.context if steps > 1]
    for name in schema.states:
        if name in schema.context:
            causes[name] = *held_columns, *earlier_context, *clock
        elif name == schema.score:
            causes[name] += tuple(state for state in schema.states if state != name)
        else:
            causes[name] += schema.context
    dag = nx.DiGraph((cause, node) for node in causes for cause in causes[node])
    dag.add_nodes_from(schema.baseline)
    return dag
