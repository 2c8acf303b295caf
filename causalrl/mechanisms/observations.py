"""What a mechanism is shown of the records, to choose its form by."""

from __future__ import annotations

import copy
from functools import cache, lru_cache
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

_KEPT_VIEWS = 3
"""How many sets of rows keep their columns. Nodes with the same rows come one after another."""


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


def _view(mask: bytes, shape: tuple[int, ...]) -> tuple[View, dict]:
    """The columns of the rows in a mask, given as bytes for a cache, and room for work on them."""
    return View(cells_of(np.frombuffer(mask, bool).reshape(shape))), {}


class Observer:
    """Shows mechanisms their rows. Self-contained ones with the same rows share their work."""

    def __init__(self, records: Records, rough: bool) -> None:
        self.records = records
        self.rough = rough
        self._shared_view = lru_cache(_KEPT_VIEWS)(_view)
        self._complete = cache(records.complete)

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

        rows = records.governed(node.name, slot.name) & free
        rows = (
            rows & self._complete(tuple(offered.values())) & records.complete([Parent(node.name)])
        )
        if node.phase > Phase.STATE:  # One that was filled in would only repeat the rough model.
            rows = rows & known
        view_of = self._shared_view if mechanism.self_contained else _view
        view, work = view_of(rows.tobytes(), rows.shape)

        levels = {name: model.nodes[x.node].space.levels for name, x in offered.items()}
        seen = {name: x for name, x in offered.items() if x.node not in model.latent}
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
            work.setdefault(tuple(offered.items()), {}),
        )
        adapted = copy.copy(mechanism).adapt(observed)
        if not isinstance(adapted, Mechanism):
            raise ModelError(f"adapt() must return the Mechanism to fit to {slot.name!r}.")
        return adapted
