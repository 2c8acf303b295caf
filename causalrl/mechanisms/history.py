"""Which summaries of the past a mechanism is offered, and their rows in the node table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import stats

from causalrl._runtime.names import apart
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.work import (
    MAX_REMEMBERED_LEVELS,
    MAX_REMEMBERED_STAGES,
    MAX_WHOLE_HISTORY_STAGES,
)
from causalrl.data import Schema, Trajectories
from causalrl.data.extremes import Extent
from causalrl.data.schema import only_at
from causalrl.mechanisms.rounding import nearest_power_of_two
from causalrl.model.equation import Equation
from causalrl.model.model import Model
from causalrl.model.nodes import Node, Parent, Phase, Slot
from causalrl.model.noise.rules import Deterministic
from causalrl.model.specification import INITIAL
from causalrl.model.summaries import NEWNESS, RATES, Summary, Update


def _views(data: Trajectories, source: str) -> Iterator[tuple[str, Summary]]:
    """The numbers of a column that can be averaged, each with its words."""
    column = data.schema.columns[source]
    values = data.values[source]
    values = values[~np.isnan(values)]
    plain = Summary("last", source)
    if not len(values) or not np.ptp(values):
        return
    labels = column.levels or ()
    if len(labels) > 2 and (not column.ordered or source == data.schema.action):
        counts = np.bincount(values.astype(int))
        most = allowance(MAX_REMEMBERED_LEVELS)
        if np.count_nonzero(counts) > most:
            shortcut(f"Only the {most} commonest levels of {source!r} could be remembered.")
        for level in sorted(np.argsort(-counts, kind="stable")[:most].tolist()):
            if counts[level]:
                yield f"{source}={labels[level]}", replace(plain, level=level)
    elif values.min() > 0 and stats.skew(values) > max(1, 2 * abs(stats.skew(np.log(values)))):
        yield f"log {source}", replace(plain, floor=nearest_power_of_two(np.median(values) / 1e3))
    else:
        yield source, plain


def _kept_stages(schema: Schema, source: str) -> range:
    """The stages whose values are each kept.

    In a trial each stage may act on the outcome in its own way, which no average can follow.
    """
    horizon = schema.horizon or 0
    wanted = (
        schema.finite
        and MAX_WHOLE_HISTORY_STAGES < horizon <= MAX_REMEMBERED_STAGES
        and source != schema.reward
    )
    return range(horizon - 1 if wanted else 0)


def candidates(model: Model, data: Trajectories) -> dict[str, Summary]:
    """Every summary of the states, the action and the reward."""
    schema = data.schema
    taken = {*model.nodes, *model.equations, *model.graph.dag}
    summaries = {apart(NEWNESS, taken): Summary(NEWNESS)}
    for source in filter(None, dict.fromkeys((*schema.states, schema.action, schema.reward))):
        node = model.nodes.get(source)
        if node is None or node.constant:
            continue
        for words, view in _views(data, source):
            numbers = view.number(torch.tensor(data.values[source])).numpy()
            known = ~np.isnan(numbers)
            start = Extent.of(numbers[known], np.nonzero(known)[0]).centre
            for kind in (kind for kind, rate in RATES.items() if rate or node.always):
                name = apart(f"{kind}({words})", {*taken, *summaries})
                summaries[name] = replace(view, kind=kind, start=start, presence=node.presence)
            for stage in filter(node.exists, _kept_stages(schema, source)):
                name = apart(f"step{stage}({words})", {*taken, *summaries})
                summaries[name] = replace(view, start=start, presence=only_at([stage]), stage=stage)
    return summaries if len(summaries) > 1 and data.lengths.max() > 1 else {}


def offered(model: Model, node: Node, slot: Slot) -> dict[str, Parent]:
    """Summaries of a node's parents, and of the action's or an outcome's own past.

    A state reads them as they were a step ago, beside that step's values. So states and outcomes
    both depend on the past through what was known at one decision. A latent parent already stands
    for what lasts, and a permitted edge passes on one value alone.
    """
    lag = int(node.phase == Phase.STATE)
    latent = any(source in model.latent for source, _ in slot.parents.values())
    if node.phase < Phase.STATE or latent or (lag and slot == node.slot(0)):
        return {}
    barred = {node.parents.get(cause) for cause, to in model.graph.permitted if to == node.name}
    staged = (x for x in node.parents.values() if not model.nodes[x.node].always)
    read = (*slot.parents.values(), *staged)
    sources = {x.node for x in read if x.lag >= lag and x not in barred}
    if not lag:
        sources.add(node.name)
    if sources & {*model.schema.treatments}:
        sources.add(str(model.schema.action))
    names = [
        name
        for name, summary in model.summaries.items()
        if summary.source in sources and (summary.stage is None or node.phase == Phase.OUTCOME)
    ]
    if names:  # The newness goes with any of them.
        names += [name for name, summary in model.summaries.items() if not summary.source]
    return {apart(str(Parent(name, lag)), slot.parents): Parent(name, lag) for name in names}


def with_summaries(model: Model, summaries: Mapping[str, Summary]) -> Model:
    """The model with a derived node for each. `summaries` must begin with the newness, 1 / (step +
    1), which running means read as their rate."""
    nodes = dict(model.nodes)
    equations = dict(model.equations)
    for name, summary in summaries.items():
        parents = summary.parents(name, next(iter(summaries)))
        kept = Slot(f"{name}.kept", {"before": parents["before"]}, ())
        later = (Slot(name, parents, None) if exists else kept for exists in summary.presence)
        slots = Slot(f"{name}.{INITIAL}", {}, (0,)), *later
        nodes[name] = Node(name, Phase.STATE, "derived", parents, schedule=slots)
        for slot in slots:
            equations[slot.name] = Equation(
                name, slot.name, slot.parents, {}, Update(summary), False, {}, Deterministic()
            )
    nodes = dict(sorted(nodes.items(), key=lambda row: row[1].phase))
    return replace(model, nodes=nodes, equations=equations, summaries=dict(summaries))


def wired(model: Model) -> Model:
    """The model with each summary as a parent of its readers, and unread summaries dropped."""
    nodes = dict(model.nodes)
    for equation in model.equations.values():
        node = nodes[equation.node]
        read = {name: x for name, x in equation.parents.items() if x.node in model.summaries}
        nodes[node.name] = replace(node, parents={**node.parents, **read})
    return replace(model, nodes=nodes).trimmed()
