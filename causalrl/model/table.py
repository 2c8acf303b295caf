"""Building the table of nodes, from what the user declared and from the data's schema.

This is the one place where the schema's roles, stages and standing values become properties of
nodes. To add a kind of node, give it a line in `_roles`, with a `Phase` and a `Kind`. Unless it is
given, it must also be in the graph or in `_implied_causes`. What else it needs to say of itself is
a field of `Node`, which `_rows` sets.
"""

from __future__ import annotations

from dataclasses import replace

import networkx as nx

from causalrl.data import Schema, limits
from causalrl.data.conditions import variables_of
from causalrl.data.schema import STAGE, TIME, only_at
from causalrl.errors import ModelError, listing
from causalrl.model.graph import DROPOUT, Graph, lagged, unmeasured
from causalrl.model.mechanism import as_mechanism
from causalrl.model.nodes import (
    Kind,
    Node,
    Parent,
    Parents,
    Phase,
    Slot,
    Table,
    descendants,
    names_of,
)
from causalrl.model.spaces import NUMBER, Space
from causalrl.model.specification import INITIAL, Specification, When

_HELD = Phase.ARRIVAL, Phase.ACTION
"""The phases whose nodes keep their factual values in every world."""


def node_table(spec: Specification, schema: Schema) -> Table:
    """Every node, with its slots. A specification that does not fit the data is refused."""
    spec.graph.check_roles(schema)
    for name in set(schema.treatments) & {*spec.written, *spec.families, *spec.neural}:
        raise ModelError(
            f"{name!r} is given together with other treatments, so has no mechanism of its own. "
            f"For the logged care, write one for node={schema.action!r}, which chooses among the "
            "combinations."
        )
    nodes = _table(spec, schema)
    if _unused(spec, nodes):
        # Someone who wrote a mechanism for a state's absent stages takes its blanks to be missing.
        stages = {name: x for name, x in schema.stages.items() if name not in schema.states}
        nodes = _table(spec, replace(schema, stages=stages))
    modelled = [name for name, node in nodes.items() if node.slots]
    unknown = [x for x in (*spec.written, *spec.families, *spec.neural) if x not in modelled]
    if unknown:
        raise ModelError(
            f"{listing(unknown)} has no mechanism to set. The nodes that do are "
            f"{listing(modelled, 30)}; attributes and covariates without causes are given."
        )
    for name in _unused(spec, nodes):
        raise ModelError(
            f"A mechanism of {name!r} would never be used: there is no stage left for it at "
            "which the node and all of its parents exist. Remove it, or change the stages."
        )
    return nodes


def _table(spec: Specification, schema: Schema) -> Table:
    """The rows, each with its schedule."""
    rows = _rows(spec, schema)
    _check_edges(rows)
    _check_context(rows, schema)
    nodes = {name: _scheduled(node, name, rows, spec) for name, node in rows.items()}
    # A column called `x.initial` has its equations' names quoted, apart from those of `x`.
    taken = {slot.name for node in nodes.values() for slot in node.slots if slot.when}
    for name in taken & set(nodes):
        nodes[name] = _scheduled(rows[name], f"`{name}`", rows, spec)
    return nodes


def _unused(spec: Specification, nodes: Table) -> list[str]:
    """The nodes with a written mechanism that no slot would hold."""
    places = {(name, slot.when) for name, node in nodes.items() for slot in node.slots}
    return [name for name, when in spec.mechanisms if (name, when) not in places]


def _roles(graph: Graph, schema: Schema) -> dict[str, tuple[Phase, Kind]]:
    """The phase and the kind of every node but the latent and derived ones. A later line wins."""
    roles: list[tuple] = [
        (schema.baseline, Phase.BASELINE, "given"),
        ([TIME, STAGE], Phase.STATE, "given"),
        (filter(graph.parents, schema.covariates), Phase.BASELINE, "recorded"),
        (schema.incomplete, Phase.BASELINE, "recorded"),
        (
            [DROPOUT] if graph.has_dropout and DROPOUT not in schema.columns else [],
            Phase.OUTCOME,
            "dropout",
        ),
        (schema.timing, Phase.ARRIVAL, "recorded"),
        (schema.events, Phase.OUTCOME, "recorded"),
        (schema.states, Phase.STATE, "recorded"),
        ([schema.action], Phase.ACTION, "recorded"),
        (schema.treatments, Phase.OUTCOME, "derived"),
    ]
    return {name: (phase, kind) for names, phase, kind in roles for name in names}


def _rows(spec: Specification, schema: Schema) -> Table:
    """Every node, with no schedule yet."""
    graph = spec.graph
    roles = _roles(graph, schema)
    variables = {*roles, *schema.columns, *graph.latent, *spec.written} - {STAGE}
    _check_lags(graph, schema, variables)
    remembered = {Parent.named(name).node for name in graph.dag if name not in variables}
    ordered = graph.ordered(variables, spec.joints)
    given = [name for name in roles if "given" in roles[name]]
    implied = _implied_causes(spec, schema)
    # These have no causes. Their equations only say what is likely where they are blank.
    imputed = [name for name in schema.incomplete if not graph.parents(name)]
    implied |= {
        name: (*(x for x in given if x in schema.baseline), *imputed[:k])
        for k, name in enumerate(imputed)
    }
    fixed, last = _fixed_outcomes(spec, schema)

    nodes: dict[str, Node] = {}
    for name in dict.fromkeys(
        (*given, *imputed, *schema.treatments, *ordered, *filter(None, implied))
    ):
        causes = (
            () if name in given else _drawn_causes(graph, schema, name) or implied.get(name, ())
        )
        fellows = (other for joint in spec.joints if name in joint for other in joint)
        causes += tuple(cause for other in fellows for cause in graph.parents(other))
        cases = fixed.get(name, ())
        conditions = schema.conditions if name == schema.action else (x for x, _ in cases)
        causes += tuple(sorted(variables_of(*conditions)))
        # A column called `x_prev2` is that column, and not a lag.
        parents = {x: Parent(x) if x in variables else Parent.named(x) for x in causes}
        phase, kind = roles.get(name) or (_earliest(parents, nodes), "derived")
        if name in graph.latent:
            changes = phase > Phase.BASELINE or name in (*remembered, *graph.stages)
            phase = Phase.STATE if changes else Phase.BASELINE
            kind = "latent"
        column = schema.columns.get(name)
        nodes[name] = Node(
            name,
            phase,
            kind,
            parents,
            schema.presence(name),
            held=phase in _HELD or name in (*imputed, *schema.context),
            fixed=cases,
            stands=name in schema.standing,
            constant=name in schema.constants,
            space=Space(column.levels or ()) if column else NUMBER,
            ends=name == schema.terminal,
        )
    for name, stages in graph.stages.items():
        node = nodes.get(name)
        if not node or not node.has_past or node.held:
            raise ModelError(
                f"{name!r} cannot have stages. A state, an outcome or a derived node can."
            )
        nodes[name] = replace(node, presence=only_at(stages))
    return dict(sorted(nodes.items(), key=lambda row: (row[1].phase, row[0] in last)))


def _drawn_causes(graph: Graph, schema: Schema, name: str) -> tuple[str, ...]:
    """A node's parents in the graph. Treatments that are given together are parts of one action,
    which has the causes of them all."""
    if name in schema.treatments:
        return (str(schema.action),)
    parts = schema.treatments if name == schema.action else ()
    return tuple(sorted({x for node in (name, *parts) for x in graph.parents(node)} - {*parts}))


def _earliest(parents: Parents, nodes: Table) -> Phase:
    """The earliest phase that a node's parents allow, and that is not a held one."""
    phases = (Phase.STATE if lag else nodes[source].phase for source, lag in parents.values())
    phase = max(phases, default=Phase.BASELINE)
    return Phase(phase + 1) if phase in _HELD else phase


def _implied_causes(spec: Specification, schema: Schema) -> dict:
    """The causes of the nodes that the design needs, for when the user drew no edges into them."""
    # The behaviour policy may respond to all that is recorded by then, or all that it asks for.
    recorded = schema.baseline + schema.states
    seen = (*recorded, TIME) if schema.has_time else recorded
    if schema.dosed and schema.has_time and not schema.kept:  # A dose is set by changing the last.
        seen += (schema.last_action,)
    behaviour = spec.mechanisms.get((str(schema.action), None))
    causes = {schema.action: as_mechanism(behaviour).reads(seen) if behaviour else seen}
    now = *schema.states, *schema.action_names
    for gap in schema.timing:
        causes[gap] = *schema.baseline, *(lagged(name, 1) for name in now)
    if schema.terminal not in spec.graph.dag:
        causes[schema.terminal] = *schema.baseline, *now, TIME
    return causes


def _fixed_outcomes(spec: Specification, schema: Schema) -> tuple[dict, list]:
    """Each outcome's `Node.fixed`, and the nodes that must therefore come last in their phase.

    Where the design ties the reward to the ending, one follows from the other. The ending comes
    first, unless the user's own model of the reward says otherwise.
    """
    dag = spec.graph.dag
    reward = schema.reward
    terminal = schema.terminal
    fixed: dict = dict(schema.fixed)
    if reward not in dag or not schema.payoffs:
        return fixed, []
    after_reward = [reward, *nx.descendants(dag, reward)]
    # The user's own account of the reward stands, unless it is of a final outcome.
    written = reward in spec.written and schema.payoffs[:2] != (0, None)
    if not written and terminal not in (*after_reward, *spec.graph.stages):
        return fixed, after_reward if reward in fixed else []
    fixed.pop(reward, None)
    if terminal not in schema.made or schema.payoffs[1] is None:
        return fixed, []
    # Reading found that one reward ends the process, so the reward's mechanism says when it ends.
    event = "in", reward, schema.payoffs[1:2]
    fixed[terminal] = (event, 1.0), (("not", event), 0.0)
    return fixed, [terminal]


def _check_lags(graph: Graph, schema: Schema, variables: set[str]) -> None:
    """A name in the graph that is not one of the `variables` must be an earlier value of one."""
    others = {name: Parent.named(name) for name in graph.dag if name not in variables}
    for source, lag in others.values():
        if lag and source in others:
            raise unmeasured(source)
    for name, (source, lag) in others.items():
        if not lag:
            raise ModelError(
                f"The node {name!r} has no column. The data offer "
                f"{listing(sorted({*schema.columns, TIME}), 30)}. Rename it, declare something "
                f"that nobody measured with latent=[{source!r}], or give it a mechanism that "
                "computes it from its parents."
            )
        if source not in variables:
            raise ModelError(
                f"The node {name!r} is an earlier value of {source!r}, which has no column. "
                f"The data offer {listing(sorted(schema.columns), 30)}. Rename it, or remove it."
            )
        if lag >= limits.STEPS:
            raise ModelError(f"{name!r} looks back too far: the limit is {limits.STEPS:,} steps.")
        graph.refuse_parents(name)


def _check_edges(nodes: Table) -> None:
    """Refuse an edge that runs against time, or that no policy or mechanism could follow."""
    unseen = descendants(nodes, names_of(nodes, Phase.OUTCOME, "recorded"))
    states = names_of(nodes, Phase.STATE, "recorded", "latent")
    for effect, node in nodes.items():
        for cause, (source, lag) in node.parents.items():
            origin = nodes.get(source)
            if not origin or (lag and not origin.has_past):
                raise ModelError(
                    f"{cause!r} cannot be a cause: only a state, the action, an outcome in the "
                    f"graph or a derived node has earlier values. Use {source!r}."
                )
            if node.phase == Phase.BASELINE < origin.phase:
                raise ModelError(
                    f"{effect!r} is fixed at baseline, so {cause!r}, which changes, cannot "
                    "cause it."
                )
            if not lag and origin.phase > node.phase:
                hint = "" if source in unseen else f" Use '{cause}_prev'."
                raise ModelError(f"{cause!r} comes after {effect!r}, so cannot cause it.{hint}")
            if effect in states and source in unseen and source not in states:
                raise ModelError(
                    f"{cause!r} cannot be a cause of {effect!r}: a policy never reads rewards, so "
                    "it could not follow this edge. Record that outcome as a state."
                )
            if node.kind == "derived" and origin.kind == "latent":
                raise ModelError(
                    f"The derived node {effect!r} cannot read the latent node {cause!r}. Draw "
                    "the edge to the nodes that it acts on, and work it out in their mechanisms."
                )


def _check_context(nodes: Table, schema: Schema) -> None:
    """Refuse a cause of the context that the action or the group moves. An edge from an attribute
    itself is allowed: it only says that the groups' contexts differ."""
    moved = descendants(nodes, [*schema.sensitive, *filter(None, [schema.action])])
    for name in schema.context:
        for cause, (source, _) in nodes[name].parents.items():
            if source in moved and source not in schema.sensitive:
                raise ModelError(
                    f"{cause!r} cannot cause {name!r}, which is context: neither the group nor the "
                    "action affects that. Remove the edge, or read it as one of the states."
                )


def _scheduled(node: Node, prefix: str, nodes: Table, spec: Specification) -> Node:
    """The node with its schedule, in which the names of the slots begin with `prefix`.

    Stages share a slot if the user gave them one mechanism, or else if they lack the same parents.
    The main slot, of the stages that lack none, is called `x`. The others are `x.initial`, and
    `x.step2` for one that begins at stage 2.
    """
    if node.kind == "given":
        return node
    written = [when for name, when in spec.mechanisms if name == node.name]
    chosen: dict[int, When] = {x: when for when in written if isinstance(when, tuple) for x in when}
    depth = max((lag for _, lag in node.parents.values()), default=0)
    if INITIAL in written:  # It covers the stages that come too early to have all of the lags.
        own = max((lag for source, lag in node.parents.values() if source == node.name), default=1)
        early = range(max(depth, node.presence.index(True) + own))
        chosen = dict.fromkeys(early, INITIAL) | chosen
    # After so many stages, nothing changes any more.
    steps = max(*chosen, *(len(other.presence) for other in nodes.values())) + depth + 2

    groups: dict[When | frozenset, list[int]] = {}
    for stage in filter(node.exists, range(steps)):
        # An action that merely stands may have stopped acting, so it counts as lacking too.
        lacking = frozenset(
            (name, nodes[source].readable(stage - lag))
            for name, (source, lag) in node.parents.items()
            if not nodes[source].acts(stage - lag)
        )
        groups.setdefault(chosen.get(stage) or lacking or None, []).append(stage)

    slots: dict[int, Slot] = {}
    for key, stages in groups.items():
        if key is None:
            name = prefix
        elif key == INITIAL or (stages[0] == 0 and INITIAL not in groups):
            name = f"{prefix}.{INITIAL}"
        else:
            name = f"{prefix}.step{stages[0]}"
        parents = {
            cause: parent
            for cause, parent in node.parents.items()
            if all(nodes[parent.node].readable(stage - parent.lag) for stage in stages)
        }
        when = tuple(stages) if isinstance(key, frozenset) else key
        slots |= dict.fromkeys(stages, Slot(name, parents, when))
    return replace(node, schedule=tuple(map(slots.get, range(steps))))
