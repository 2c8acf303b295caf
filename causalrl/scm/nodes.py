"""The node table: what each variable is, what it reads, and which equation gives it at a stage."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np

from causalrl.data import Schema, limits
from causalrl.errors import ModelError, listing
from causalrl.scm.graph import PREVIOUS, TIME
from causalrl.scm.mechanism import as_mechanism
from causalrl.scm.specification import INITIAL, Specification, When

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
        return self.node + PREVIOUS * (self.lag > 0) + str(self.lag) * (self.lag > 1)


class Phase(IntEnum):
    """When a node gets its value: once for each person, or in one part of every step."""

    BASELINE = 0
    STATE = 1
    ACTION = 2
    OUTCOME = 3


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
    """A given node has no mechanism: an attribute, the time, or a covariate without causes."""
    parents: Mapping[str, Parent]
    stages: frozenset[int] | None = None
    """The only steps at which it exists."""
    held: bool = False
    """Whether every world keeps its real value, and not just its noise."""
    schedule: tuple[Slot | None, ...] = (None,)
    """The slot at each stage. The last goes on for ever."""

    def exists(self, stage: int) -> bool:
        return stage >= 0 and (self.stages is None or stage in self.stages)

    def existence(self, steps: int) -> np.ndarray:
        """`exists` for each of the first so many steps."""
        return np.isin(np.arange(steps), list(self.stages or range(steps)))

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
    nodes = _rows(spec, schema)
    _check_edges(nodes)
    nodes = {name: replace(x, schedule=_schedule(x, nodes, spec)) for name, x in nodes.items()}
    modelled = [name for name, node in nodes.items() if node.slots]
    named = [*(node for node, _ in spec.mechanisms), *spec.families, *spec.neural]
    if unknown := [name for name in named if name not in modelled]:
        raise ModelError(
            f"{listing(unknown)} has no mechanism to set. The nodes that do are "
            f"{listing(modelled, 30)}; attributes and covariates without causes are given."
        )
    for name, when in spec.mechanisms:
        if all(slot.when != when for slot in nodes[name].slots):
            raise ModelError(
                f"A mechanism of {name!r} would never be used: there is no stage left for it at "
                "which the node and all of its parents exist. Remove it, or change the stages."
            )
    return _named_apart(nodes)


def _rows(spec: Specification, schema: Schema) -> dict[str, Node]:
    graph, written = spec.graph, {node for node, _ in spec.mechanisms}
    caused = [name for name in schema.covariates if graph.parents(name)]
    given = [name for name in schema.baseline if name not in caused]
    nodes = {name: Node(name, Phase.BASELINE, "given", {}) for name in given}
    nodes[TIME] = Node(TIME, Phase.STATE, "given", {})
    # A column called `x_prev2` is that column, and not a lag.
    own = {*schema.columns, *graph.latent, *written, TIME}
    sources = {name: Parent(name) if name in own else Parent.named(name) for name in graph.dag}
    for name, source in sources.items():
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
        nodes[name] = Node(
            name, Phase.OUTCOME if phase == Phase.ACTION else phase, "derived", parents
        )

    if action := schema.action:
        seen = graph.parents(action)
        if not seen:  # With no edges drawn, care may respond to all that is recorded by then.
            seen = (*schema.baseline, *schema.states, *[TIME] * schema.has_time)
            if (action, None) in spec.mechanisms:
                seen = as_mechanism(spec.mechanisms[action, None]).reads(seen)
        parents = {name: sources.get(name, Parent(name)) for name in seen}
        nodes[action] = Node(action, Phase.ACTION, "recorded", parents, held=True)
    for name, stages in graph.stages.items():
        if name not in nodes or nodes[name].phase in (Phase.BASELINE, Phase.ACTION) or name == TIME:
            raise ModelError(
                f"{name!r} cannot have stages. A state, an outcome or a derived node can."
            )
        nodes[name] = replace(nodes[name], stages=frozenset(stages))
    return dict(sorted(nodes.items(), key=lambda row: row[1].phase))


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
            if origin is None or (lag and (origin.phase == Phase.BASELINE or source == TIME)):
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
    last = max([0, *chosen, *(max(one.stages) for one in limited if one.stages)])
    own = max((lag for source, lag in node.parents.values() if source == node.name), default=1)
    early = max(depth, min(node.stages or [0]) + own)  # The steps before it lack a lag.
    groups: dict[When | frozenset[str], list[int]] = {}
    offered: dict[int, frozenset[str]] = {}
    for stage in filter(node.exists, range(last + depth + 2)):
        offered[stage] = frozenset(
            name
            for name, (source, lag) in node.parents.items()
            if nodes[source].exists(stage - lag)
        )
        key: When | frozenset[str] = chosen.get(stage)
        if key is None and INITIAL in written and stage < early:
            key = INITIAL
        elif key is None and len(offered[stage]) < len(node.parents):
            key = offered[stage]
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
