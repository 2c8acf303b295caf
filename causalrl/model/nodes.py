"""The node table: what each variable is, what it reads, and which equation gives it at a stage."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np

from causalrl.data import Schema, limits
from causalrl.data.conditions import Condition, variables_of
from causalrl.data.schema import (
    ALWAYS,
    ELAPSED,
    PREVIOUS,
    STAGE,
    TIME,
    Presence,
    existence,
    only_at,
)
from causalrl.errors import ModelError, listing
from causalrl.model.graph import drifting, lagged
from causalrl.model.mechanism import as_mechanism
from causalrl.model.spaces import Space
from causalrl.model.specification import INITIAL, Specification, When

_LAG = re.compile(rf"(.+){PREVIOUS}([2-9]|[1-9][0-9]+)?", re.DOTALL)


class Parent(NamedTuple):
    """A node's value so many steps earlier."""

    node: str
    lag: int = 0

    @classmethod
    def named(cls, name: str) -> Parent:
        found = _LAG.fullmatch(name)
        return cls(found[1], int(found[2] or 1)) if found else cls(name)

    def __str__(self) -> str:
        return lagged(*self)


class Phase(IntEnum):
    """When a node gets its value: once for each person, or in one part of every step."""

    BASELINE = 0
    ARRIVAL = 1
    STATE = 2
    ACTION = 3
    OUTCOME = 4


@dataclass(frozen=True)
class Slot:
    """The place for one of a node's equations."""

    name: str
    """The prefix of its sites, such as `pain` or `pain.initial`."""
    parents: Mapping[str, Parent]
    """Those that exist at all of its stages."""
    when: When
    """Under what the specification would hold its mechanism."""


@dataclass(frozen=True)
class Node:
    """One row of the table."""

    name: str
    phase: Phase
    kind: Literal["given", "recorded", "latent", "derived"]
    """A given node has no mechanism: an attribute, a site, the clock, or an uncaused covariate."""
    parents: Mapping[str, Parent]
    presence: Presence = ALWAYS
    held: bool = False
    """Whether every world keeps its real value, and not just its noise."""
    schedule: tuple[Slot | None, ...] = (None,)
    """The slot at each stage. The last goes on for ever."""
    fixed: tuple[tuple[Condition, float], ...] = ()
    """The conditions on its parents under which it has one value, whatever its mechanism says."""
    stands: bool = False
    """Whether its last value stands, for others to read, at the stages where it does not exist."""
    constant: bool = False
    """Whether a value that stands acts as it did when it was new."""
    space: Space = field(default_factory=Space)
    """A recorded node's is its column's, and a latent node's is its mechanism's."""
    ends: bool = False
    """Whether any value but 0 ends the person's process, so that no node exists after it."""

    @property
    def always(self) -> bool:
        return self.presence == ALWAYS

    def exists(self, stage: int) -> bool:
        return stage >= 0 and self.presence[min(stage, len(self.presence) - 1)]

    def readable(self, stage: int) -> bool:
        """Whether it has a value at this stage, new or standing."""
        return stage >= self.presence.index(True) if self.stands else self.exists(stage)

    def existence(self, steps: int) -> np.ndarray:
        """`exists` for each of the first so many steps."""
        return existence(self.presence, steps)

    def slot(self, stage: int) -> Slot | None:
        return self.schedule[min(stage, len(self.schedule) - 1)]

    @property
    def slots(self) -> list[Slot]:
        """The main one first, since the others take their support from it."""
        distinct = {slot.name: slot for slot in self.schedule if slot}
        return sorted(distinct.values(), key=lambda slot: slot.when is not None)


def node_table(spec: Specification, schema: Schema) -> dict[str, Node]:
    """Every node, in the order in which a step gives them their values."""
    spec.graph.check_roles(schema)
    nodes = _scheduled(spec, schema)
    if _idle(spec, nodes) and set(schema.stages) & set(schema.states):
        # Someone who wrote a mechanism for those stages takes the blanks there to be missing.
        kept = {name: x for name, x in schema.stages.items() if name not in schema.states}
        nodes = _scheduled(spec, replace(schema, stages=kept))
    modelled = [name for name, node in nodes.items() if node.slots]
    named = [*(node for node, _ in spec.mechanisms), *spec.families, *spec.neural]
    if unknown := [name for name in named if name not in modelled]:
        raise ModelError(
            f"{listing(unknown)} has no mechanism to set. The nodes that do are "
            f"{listing(modelled, 30)}; attributes and covariates without causes are given."
        )
    for name in _idle(spec, nodes):
        raise ModelError(
            f"A mechanism of {name!r} would never be used: there is no stage left for it at "
            "which the node and all of its parents exist. Remove it, or change the stages."
        )
    return _named_apart(nodes)


def _scheduled(spec: Specification, schema: Schema) -> dict[str, Node]:
    nodes = _with_design(_rows(spec, schema), spec, schema)
    _check_edges(nodes)
    return {name: replace(x, schedule=_schedule(x, nodes, spec)) for name, x in nodes.items()}


def _idle(spec: Specification, nodes: Mapping[str, Node]) -> list[str]:
    places = {(name, slot.when) for name, node in nodes.items() for slot in node.slots}
    return [name for name, when in spec.mechanisms if (name, when) not in places]


def _rows(spec: Specification, schema: Schema) -> dict[str, Node]:
    graph, written = spec.graph, {node for node, _ in spec.mechanisms}
    caused = [name for name in schema.covariates if graph.parents(name)]
    given = [name for name in schema.baseline if name not in caused]
    nodes = {name: Node(name, Phase.BASELINE, "given", {}) for name in given}
    nodes |= {name: Node(name, Phase.STATE, "given", {}) for name in (TIME, STAGE)}
    # A column called `x_prev2` is that column, and not a lag.
    own = {*schema.columns, *graph.latent, *written, TIME}
    sources = {name: Parent(name) if name in own else Parent.named(name) for name in graph.dag}
    unmeasured = {*graph.latent, *set(graph.dag) - own}
    for source in sources.values():
        if source.lag and source.node in unmeasured:
            raise drifting(source.node)
    for name, source in sources.items():
        if source.node not in own and source.lag:
            raise ModelError(
                f"The node {name!r} is an earlier value of {source.node!r}, which has no column. "
                f"The data offer {listing(sorted(schema.columns), 30)}. Rename it, or remove it."
            )
        if source.node not in own:
            raise ModelError(
                f"The node {name!r} has no column. The data offer "
                f"{listing(sorted({*schema.columns, TIME}), 30)}. Rename it, declare a trait that "
                f"nobody measured with latent=[{source.node!r}], or give it a mechanism that "
                "computes it from its parents."
            )
        if source.lag >= limits.STEPS:
            raise ModelError(f"{name!r} looks back too far: the limit is {limits.STEPS:,} steps.")
        if source.lag:
            graph.refuse_parents(name)

    phases = dict.fromkeys((schema.reward, schema.terminal), Phase.OUTCOME)
    phases |= dict.fromkeys(schema.states, Phase.STATE) | {schema.action: Phase.ACTION}
    phases |= dict.fromkeys(schema.timing, Phase.ARRIVAL)
    phases |= dict.fromkeys((*caused, *graph.latent), Phase.BASELINE)
    for name in graph.ordered(own - set(nodes)):
        parents = {parent: sources[parent] for parent in graph.parents(name)}
        if name in phases:
            kind: Literal["latent", "recorded"] = "latent" if name in graph.latent else "recorded"
            nodes[name] = Node(name, phases[name], kind, parents)
            continue
        # A derived node comes as early as its parents allow.
        after = [Phase.STATE if p.lag else nodes[p.node].phase for p in parents.values()]
        phase = max(after, default=Phase.BASELINE)
        alone = phase in (Phase.ARRIVAL, Phase.ACTION)
        nodes[name] = Node(name, Phase(phase + alone), "derived", parents)

    if action := schema.action:
        seen = graph.parents(action)
        if not seen:  # With no edges drawn, care may respond to all that is recorded by then.
            seen = (*schema.baseline, *schema.states, *[TIME] * schema.has_time)
            if (action, None) in spec.mechanisms:
                seen = as_mechanism(spec.mechanisms[action, None]).reads(seen)
        parents = {name: sources.get(name, Parent(name)) for name in seen}
        for name in sorted(variables_of(*schema.conditions)):
            parents[name] = Parent(name) if name in own else Parent.named(name)
        nodes[action] = Node(action, Phase.ACTION, "recorded", parents, held=True)
    return nodes


def _with_design(nodes: dict[str, Node], spec: Specification, schema: Schema) -> dict[str, Node]:
    """Add what the data say of the study: the gaps between visits, stages, and fixed outcomes."""
    graph, reward, terminal = spec.graph, str(schema.reward), str(schema.terminal)
    now = [name for name in (*schema.states, schema.action) if name]
    baseline = {name: Parent(name) for name in schema.baseline}
    if schema.clock.irregular:
        usual = baseline | {lagged(name, 1): Parent(name, 1) for name in now}
        parents = (ELAPSED in nodes and nodes[ELAPSED].parents) or usual
        nodes[ELAPSED] = Node(ELAPSED, Phase.ARRIVAL, "recorded", parents, (False, True), True)
    if terminal in schema.made and terminal not in nodes:
        parents = baseline | {name: Parent(name) for name in (*now, TIME)}
        nodes[terminal] = Node(terminal, Phase.OUTCOME, "recorded", parents)
    for name in set(schema.stages) & set(nodes):
        nodes[name] = replace(nodes[name], presence=schema.stages[name])
    for name in set(schema.standing) & set(nodes):
        nodes[name] = replace(
            nodes[name],
            presence=schema.presence(name),
            stands=True,
            constant=name in schema.constants,
        )
    for name, stages in graph.stages.items():
        node = nodes.get(name)
        if not node or node.kind == "given" or node.held or node.phase == Phase.BASELINE:
            raise ModelError(
                f"{name!r} cannot have stages. A state, an outcome or a derived node can."
            )
        nodes[name] = replace(node, presence=only_at(stages))
    later = {reward, *nx.descendants(graph.dag, reward)} if reward in graph.dag else set()
    fixed = dict(schema.fixed)
    # The user's own account of the reward stands, unless it is of a final outcome.
    own = any(name == reward for name, _ in spec.mechanisms) or terminal in later | {*graph.stages}
    final = schema.payoffs[:2] == (0, None) and terminal not in later | {*graph.stages}
    if reward not in nodes or (own and not final):
        fixed.pop(reward, None)
    # Where reading found that a reward ends the process, the user's mechanism says when it does.
    event = schema.payoffs[1] if terminal in schema.made and schema.payoffs else None
    if own and reward in nodes and event is not None:
        ends: Condition = "in", reward, (event,)
        fixed[terminal] = (ends, 1.0), (("not", ends), 0.0)
        nodes[terminal] = nodes.pop(terminal)
    for name, cases in fixed.items():
        read = {x: Parent(x) for x in sorted(variables_of(*(case[0] for case in cases)))}
        nodes[name] = replace(nodes[name], parents={**nodes[name].parents, **read}, fixed=cases)
    for name in set(schema.columns) & set(nodes):
        column = schema.columns[name]
        space = Space(column.levels or (), column.ordered)
        nodes[name] = replace(nodes[name], space=space, ends=name == schema.terminal)
    order = sorted(nodes, key=lambda name: (nodes[name].phase, reward in fixed and name in later))
    return {name: nodes[name] for name in order}


def descendants(nodes: Mapping[str, Node], sources: Collection[str]) -> set[str]:
    """The sources and all that they reach, now or at a later step, while held nodes stay put."""
    flow = nx.DiGraph(
        (parent.node, name)
        for name, node in nodes.items()
        for parent in node.parents.values()
        if not node.held
    )
    return set(sources).union(*(nx.descendants(flow, name) for name in sources if name in flow))


def unseen(nodes: Mapping[str, Node]) -> set[str]:
    """What no policy may read: the recorded outcomes, and whatever is computed from them."""
    outcomes = [n for n, x in nodes.items() if x.phase == Phase.OUTCOME and x.kind == "recorded"]
    return descendants(nodes, outcomes)


def _check_edges(nodes: Mapping[str, Node]) -> None:
    hidden = unseen(nodes)
    states = {n for n, x in nodes.items() if x.phase == Phase.STATE and x.kind == "recorded"}
    for effect, node in nodes.items():
        for cause, (source, lag) in node.parents.items():
            origin = nodes.get(source)
            if origin is None or (
                lag and (origin.phase == Phase.BASELINE or source in (TIME, STAGE))
            ):
                raise ModelError(
                    f"{cause!r} cannot be a cause: only a state, the action, an outcome in the "
                    f"graph or a derived node has earlier values. Use {source!r}."
                )
            if node.phase == Phase.BASELINE and origin.phase != Phase.BASELINE:
                raise ModelError(
                    f"{effect!r} is fixed at baseline, so {cause!r}, which changes, cannot "
                    "cause it."
                )
            if not lag and origin.phase > node.phase:
                hint = f" Use '{cause}_prev'." if source not in hidden else ""
                raise ModelError(f"{cause!r} comes after {effect!r}, so cannot cause it.{hint}")
            if source in hidden - states and effect in states:
                raise ModelError(
                    f"{cause!r} cannot be a cause of {effect!r}: a policy never reads rewards, so "
                    "it could not follow this edge. Record that outcome as a state."
                )
            if node.kind == "derived" and origin.kind == "latent":
                raise ModelError(
                    f"The derived node {effect!r} cannot read the latent trait {cause!r}. Draw "
                    "the edge from the trait to the nodes that it acts on."
                )


def _schedule(
    node: Node, nodes: Mapping[str, Node], spec: Specification
) -> tuple[Slot | None, ...]:
    """Stages share a slot if the user gave them one mechanism, or they have the same parents."""
    if node.kind == "given":
        return (None,)
    written = [when for name, when in spec.mechanisms if name == node.name]
    chosen = {stage: when for when in written if isinstance(when, tuple) for stage in when}
    depth = max((lag for _, lag in node.parents.values()), default=0)
    limited = [node, *(nodes[source] for source, _ in node.parents.values())]
    last = max([0, *chosen, *(len(one.presence) - 1 for one in limited)])
    own = max((lag for source, lag in node.parents.values() if source == node.name), default=1)
    early = max(depth, node.presence.index(True) + own)  # The steps before it lack a lag.
    groups: dict[When | frozenset[str], list[int]] = {}
    offered: dict[int, frozenset[str]] = {}
    for stage in filter(node.exists, range(last + depth + 2)):
        offered[stage] = frozenset(
            name
            for name, (source, lag) in node.parents.items()
            if nodes[source].readable(stage - lag)
        )
        # An action that merely stands may have stopped acting, so such stages get their own slot.
        current = frozenset(
            name
            for name, (source, lag) in node.parents.items()
            if name in offered[stage]
            and (nodes[source].constant or nodes[source].exists(stage - lag))
        )
        key: When | frozenset[str] = chosen.get(stage)
        if key is None and INITIAL in written and stage < early:
            key = INITIAL
        elif key is None and len(current) < len(node.parents):
            key = offered[stage] | {f"{name} stands" for name in offered[stage] - current}
        groups.setdefault(key, []).append(stage)

    schedule: list[Slot | None] = [None] * (last + depth + 2)
    for key, stages in groups.items():
        shared = frozenset.intersection(*(offered[stage] for stage in stages))
        first = stages[0] == 0 or key == INITIAL
        name = node.name + ("" if key is None else ".initial" if first else f".step{stages[0]}")
        if first and key not in (None, INITIAL) and INITIAL in groups:
            name = f"{node.name}.step0"
        when = tuple(stages) if isinstance(key, frozenset) else key
        slot = Slot(name, {p: x for p, x in node.parents.items() if p in shared}, when)
        for stage in stages:
            schedule[stage] = slot
    while len(schedule) > 1 and schedule[-1] is schedule[-2]:
        schedule.pop()
    return tuple(schedule)


def _named_apart(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """A column called `x.initial` has its equations' names quoted, apart from those of `x`."""
    taken = {slot.name for node in nodes.values() for slot in node.slots if slot.when is not None}
    table = dict(nodes)
    for name in taken & set(nodes):
        quoted = {
            slot.name: replace(slot, name=f"`{name}`{slot.name.removeprefix(name)}")
            for slot in nodes[name].slots
        }
        schedule = tuple(slot and quoted[slot.name] for slot in nodes[name].schedule)
        table[name] = replace(nodes[name], schedule=schedule)
    return table
