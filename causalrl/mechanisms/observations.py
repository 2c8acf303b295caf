"""What a mechanism is shown of the records, to choose its form by."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from causalrl.data.schema import STAGE, TIME
from causalrl.errors import ModelError
from causalrl.mechanisms import history
from causalrl.model.mechanism import Mechanism, Observations
from causalrl.model.model import Model
from causalrl.model.nodes import Node, Parent, Phase, Slot
from causalrl.model.records import Records, View, cells_of

_KEPT = 2


def offered_to(model: Model, node: Node, slot: Slot, mechanism: Mechanism) -> dict[str, Parent]:
    if not mechanism.remembers:
        return dict(slot.parents)
    schema = model.schema
    timed = node.phase != Phase.BASELINE and (TIME in slot.parents or schema.horizon)
    design = {name: Parent(name) for name in (schema.cluster, timed and STAGE) if name}
    return {**slot.parents, **design, **history.offered(model, node, slot)}


def support_of(model: Model, node: Node) -> Any:
    """That of the node's main mechanism, if the user wrote one."""
    main = model.equations.get(node.slots[0].name)
    return main.space.support if main and main.declared and node.slots[0].when is None else None


@dataclass(frozen=True)
class Observer:
    """Self-contained mechanisms with the same rows get the same columns, and share their work."""

    records: Records
    rough: bool
    _views: dict[bytes, tuple[View, dict[Any, Any]]] = field(default_factory=dict)
    _complete: dict[tuple, np.ndarray] = field(default_factory=dict)

    def adapted(self, mechanism: Mechanism, model: Model, node: Node, slot: Slot) -> Mechanism:
        found = copy.copy(mechanism).adapt(self._observed(mechanism, model, node, slot))
        if not isinstance(found, Mechanism):
            raise ModelError(f"adapt() must return the Mechanism to fit to {slot.name!r}.")
        return found

    def _view(self, rows: np.ndarray, shared: bool) -> tuple[View, dict[Any, Any]]:
        """Only the latest are kept, since nodes with the same rows come one after another."""
        found = self._views.get(key := rows.tobytes()) if shared else None
        if found is None:
            found = View(cells_of(rows)), {}
        if shared:
            for old in list(self._views)[:-_KEPT]:
                self._views.pop(old, None)
            self._views[key] = found
        return found

    def _observed(self, mechanism: Mechanism, model: Model, node: Node, slot: Slot) -> Observations:
        records, offered = self.records, offered_to(model, node, slot, mechanism)
        data, free = records.data, records.free(node.name)
        rows, values = records.governed(node.name, slot.name) & free, data.known[node.name]
        if values.ndim > 1:
            values = np.where(free & node.existence(data.steps), values, np.nan)
        if node.phase > Phase.STATE:  # One that was filled in would only repeat the rough model.
            rows = rows & ~np.isnan(values)
        if (read := tuple(offered.items())) not in self._complete:
            self._complete[read] = records.complete(offered.values())
        rows = rows & self._complete[read] & records.complete([Parent(node.name)])
        view, work = self._view(rows, mechanism.self_contained)
        levels = {name: model.nodes[x.node].space.levels for name, x in offered.items()}
        seen = {name: x for name, x in offered.items() if x.node not in model.traits}
        parents = {
            p: x[0].long() if levels[p] else x[0] for p, x in view.rows(records, seen).items()
        }
        person = view.cells[0]
        return Observations(
            node.name,
            view.pick(records, Parent(node.name))[0],
            parents,
            levels,
            offered,
            frozenset(name for name, x in seen.items() if x.node in model.moving),
            values[~np.isnan(values)],
            support_of(model, node),
            model.schema,
            {p: model.summaries[x.node] for p, x in offered.items() if x.node in model.summaries},
            self.rough,
            None if data.weights is None else torch.from_numpy(data.evidence(offered)[person]),
            person,
            np.nonzero(~np.isnan(values))[0],
            work.setdefault(read, {}),
        )
