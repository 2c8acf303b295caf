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

_KEPT_VIEWS = 2
"""How many sets of rows, beside the newest, keep their columns for other nodes to share."""


def offered_to(model: Model, node: Node, slot: Slot, mechanism: Mechanism) -> dict[str, Parent]:
    """The parents that a mechanism may read: with `remembers`, also site, stage and summaries."""
    if not mechanism.remembers:
        return dict(slot.parents)
    schema = model.schema
    timed = node.phase != Phase.BASELINE and (TIME in slot.parents or schema.horizon)
    design = {name: Parent(name) for name in (schema.cluster, timed and STAGE) if name}
    return {**slot.parents, **design, **history.offered(model, node, slot)}


def support_of(model: Model, node: Node) -> Any:
    """The support of the node's main mechanism, if the user wrote one."""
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
        """What a copy of the mechanism makes of the slot's rows."""
        records = self.records
        data = records.data
        offered = offered_to(model, node, slot, mechanism)
        free = records.free(node.name)
        values = data.known[node.name]
        if values.ndim > 1:
            values = np.where(free & node.existence(data.steps), values, np.nan)
        known = ~np.isnan(values)

        key = tuple(offered.items())
        if key not in self._complete:
            self._complete[key] = records.complete(offered.values())
        rows = records.governed(node.name, slot.name) & free
        rows = rows & self._complete[key] & records.complete([Parent(node.name)])
        if node.phase > Phase.STATE:  # One that was filled in would only repeat the rough model.
            rows = rows & known
        view, work = self._shared(rows) if mechanism.self_contained else (View(cells_of(rows)), {})

        levels = {name: model.nodes[x.node].space.levels for name, x in offered.items()}
        seen = {name: x for name, x in offered.items() if x.node not in model.traits}
        columns = view.rows(records, seen)
        person, _ = view.cells
        observed = Observations(
            node.name,
            view.pick(records, Parent(node.name))[0],
            {name: x[0].long() if levels[name] else x[0] for name, x in columns.items()},
            levels,
            offered,
            frozenset(name for name, x in seen.items() if x.node in model.moving),
            values[known],
            support_of(model, node),
            model.schema,
            {p: model.summaries[x.node] for p, x in offered.items() if x.node in model.summaries},
            self.rough,
            None if data.weights is None else torch.from_numpy(data.evidence(offered)[person]),
            person,
            np.nonzero(known)[0],
            work.setdefault(key, {}),
        )
        adapted = copy.copy(mechanism).adapt(observed)
        if not isinstance(adapted, Mechanism):
            raise ModelError(f"adapt() must return the Mechanism to fit to {slot.name!r}.")
        return adapted

    def _shared(self, rows: np.ndarray) -> tuple[View, dict[Any, Any]]:
        """The columns of some rows, and the work on them.

        Only the latest are kept, since nodes with the same rows come one after another.
        """
        key = rows.tobytes()
        shared = self._views.get(key) or (View(cells_of(rows)), {})
        for old in list(self._views)[:-_KEPT_VIEWS]:
            self._views.pop(old, None)
        self._views[key] = shared
        return shared
